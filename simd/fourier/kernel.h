// Fourier transforms of a few lines at once, one to a lane. No butterfly then crosses lanes, every
// twiddle is a scalar, and one body serves each length and instruction set.
#ifndef LW_SIMD_FOURIER_KERNEL_H
#define LW_SIMD_FOURIER_KERNEL_H

#include "base/fft.h"
#include "base/memory.h"
#include "simd/dispatch.h"

enum { LW_FFT_MAX_LANES = 16, LW_FFT_MAX_RADIX = 61, LW_FFT_MAX_PASSES = 20 };

// Decimation in frequency, in place, on blocks of radix * span points. Tables hold complex numbers.
typedef struct lw_fft_pass {
  size_t radix, span;
  const float *twiddles; // [span][radix - 1]
  const float *roots;    // [radix]
} lw_fft_pass;

// The chirp of Bluestein's method, and the spectrum by which it convolves. NULL if it is not used.
typedef struct lw_bluestein {
  const float *chirp, *filter;
} lw_bluestein;

typedef struct lw_fft_plan {
  lw_fft_kind kind;
  size_t length;
  size_t points; // of the complex transform: half of an even real length
  size_t padded; // of the passes: more than `points` in Bluestein's method
  size_t pass_count;
  lw_fft_pass passes[LW_FFT_MAX_PASSES];
  const uint32_t *order; // where the passes leave each frequency
  lw_bluestein bluestein;
  const float *halves;    // the twiddles between a real transform and the one of half its length
  const uint32_t *places; // the vector that holds each float of the result
  float scales[2];        // of its even and odd floats
  size_t vectors;         // of scratch memory
} lw_fft_plan;

// Its tables live in the arena. False if out of memory.
bool lw_fft_plan_lanes(lw_fft_plan *plan, lw_arena *arena, lw_fft_kind kind,
                       const lw_fft_attrs *attrs);
// The length at which to convolve for a transform of `points`.
size_t lw_bluestein_length(size_t points);
bool lw_bluestein_plan(lw_bluestein *tables, lw_arena *arena, size_t points, size_t padded);

// Lines of `count` elements, each a float or two neighbours. Distances are in floats.
typedef struct lw_fft_lines {
  float *data;
  size_t count;
  ptrdiff_t stride;
  ptrdiff_t starts[LW_FFT_MAX_LANES];
} lw_fft_lines;

typedef struct lw_fft_job {
  const lw_fft_plan *plan;
  size_t lines;
  lw_fft_lines from, to; // the input has at most the elements that the transform reads
  const float *window;   // multiplies the real side; may be NULL
  void *scratch;         // aligned
} lw_fft_job;

typedef struct lw_fft_kernels {
  const char *name;
  size_t lanes;
  void (*transform)(const lw_fft_job *job);
  // Of `count` complex numbers: x *= factors, and making them from their parts.
  void (*multiply)(float *x, const float *factors, size_t count);
  void (*interleave)(const float *re, const float *im, float *to, size_t count);
} lw_fft_kernels;

LW_KERNEL_FAMILY(lw_fft_kernels, fft)

#endif
