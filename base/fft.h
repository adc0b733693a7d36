// The kinds of Fourier transform, and one in float64 for the fallback and for kernels' tables.
#ifndef LW_BASE_FFT_H
#define LW_BASE_FFT_H

#include "base/functions.h"

enum { LW_FFT_TYPES = 1 << LW_F32 | 1 << LW_F64, LW_MAX_FFT_LENGTH = 1 << 28 };

// By what the input is. The spectrum of a real signal is Hermitian, and only its first
// length / 2 + 1 elements are held.
#define LW_FFT_FUNCTIONS(X)                                                                        \
  X(LW_FFT_COMPLEX, "complex", LW_FFT_TYPES)                                                       \
  X(LW_FFT_REAL, "real", LW_FFT_TYPES)                                                             \
  X(LW_FFT_HERMITIAN, "hermitian", LW_FFT_TYPES)

typedef enum lw_fft_kind { LW_FFT_FUNCTIONS(LW_ENUMERATOR) } lw_fft_kind;

typedef struct lw_fft_attrs {
  lw_size length; // the input is cut to fit, or padded with zeros
  int64_t norm;   // 0, 1 or 2: the result is divided by length^(norm / 2)
  bool inverse;   // the exponent is positive
} lw_fft_attrs;

double lw_fft_scale(const lw_fft_attrs *attrs);

// The numbers in an element of the input or of the result, and how many elements that has.
static inline size_t lw_fft_parts(lw_fft_kind kind, bool of_result) {
  return kind == (of_result ? LW_FFT_HERMITIAN : LW_FFT_REAL) ? 1 : 2;
}
static inline size_t lw_fft_count(lw_fft_kind kind, bool of_result, size_t length) {
  return lw_fft_parts(kind, !of_result) == 1 ? length / 2 + 1 : length;
}

typedef struct lw_complex {
  double re, im;
} lw_complex;

// exp(-2 pi i k / n), exact at each quarter turn.
lw_complex lw_turn(uint64_t k, uint64_t n);

// exp(-pi i k^2 / n). Between two of these, a transform is a convolution (Bluestein's method).
static inline lw_complex lw_chirp(uint64_t k, uint64_t n) { return lw_turn(k * k, 2 * n); }

// A forward transform of n points: by halving, or by Bluestein's method if n is no power of two.
typedef struct lw_dft {
  size_t n, padded;
  lw_complex *x; // the first n are the operand, and then the result
  lw_complex *turns, *chirp, *filter;
} lw_dft;

size_t lw_dft_bytes(size_t n);
lw_dft lw_dft_prepare(size_t n, void *memory);
void lw_dft_run(const lw_dft *dft);

#endif
