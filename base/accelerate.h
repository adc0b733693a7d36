// Apple's Accelerate, which is the only public way to the matrix units of the M1 to M3. It is
// loaded at run time, so nothing links to it.
#ifndef LW_BASE_ACCELERATE_H
#define LW_BASE_ACCELERATE_H

#include <stdbool.h>
#include <stddef.h>

// The first call loads it. False in a child of fork(), where its threads no longer exist.
bool lw_has_accelerate(void);

// C[m, n] += A[m, k] * B[k, n], all by rows. Sizes and strides are positive, and fit an int. The
// bits may depend on every one of them. Any number of threads may call this at once.
void lw_accelerate_sgemm(size_t m, size_t n, size_t k, const float *a, size_t a_stride,
                         const float *b, size_t b_stride, float *c, size_t c_stride);

// Each call copies B twice, once here and once inside, and one unit serves four cores. So it needs
// many rows to beat their vectors. These limits are estimates.
static inline bool lw_accelerate_pays(size_t m, size_t n, size_t k) {
  return m >= 48 && n >= 32 && k >= 32 && (double)n * (double)k >= 1 << 14;
}

#endif
