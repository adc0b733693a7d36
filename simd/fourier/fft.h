// The driver of Fourier transforms along one axis of an fp32 tensor.
#ifndef LW_SIMD_FOURIER_FFT_H
#define LW_SIMD_FOURIER_FFT_H

#include "base/loops.h"
#include "base/parallel.h"
#include "simd/fourier/kernel.h"

// A line as a matrix, whose columns fill the lanes and then its rows (the four-step method).
typedef struct lw_fft_split {
  lw_fft_plan columns, rows;
  const float *twiddles;
  lw_bluestein bluestein;
} lw_fft_split;

// Start it zeroed, but for the first three.
typedef struct lw_fft {
  const lw_fft_kernels *kernels;
  lw_fft_kind kind;
  int32_t axis;

  lw_fft_attrs attrs; // that the tables are for
  bool is_split;
  lw_arena tables;
  lw_fft_plan plan;
  lw_fft_split split;

  // Each plane's lines are cut into groups, which are the items of work.
  lw_loops loops;
  size_t plane_lines, group_lines, groups;
  size_t thread_bytes; // of scratch memory
  uint64_t flops;
} lw_fft;

// The result is dense and not empty, and the input has a unit stride on its last axis. The tables
// are kept while they fit. False if out of memory.
bool lw_fft_reshape(lw_fft *fft, const lw_fft_attrs *attrs, const lw_tensor *x,
                    const lw_tensor *result);
// `window` is dense, or NULL.
void lw_fft_run(const lw_fft *fft, lw_pool *pool, const lw_tensor *x, const float *window,
                const lw_tensor *result, void *scratch);
void lw_fft_release(lw_fft *fft);

#endif
