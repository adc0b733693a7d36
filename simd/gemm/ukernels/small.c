#include "simd/gemm/small.h"

#include "simd/vec/vec.h"

enum { ROWS = 4 }; // that share each load of B

// One column: vectors run along k.
LW_INLINE void dot_rows(int rows, const float *a, const float *b, size_t k, float *out) {
  vf32 acc[ROWS];
  LW_UNROLL
  for (int r = 0; r < rows; r++) acc[r] = vf32_zero();
  for (size_t i = 0; i < k; i += LW_LANES) {
    const vf32 y = vf32_load_upto(LW_F32, b, i, k - i);
    LW_UNROLL
    for (int r = 0; r < rows; r++)
      acc[r] = vf32_fma(vf32_load_upto(LW_F32, a + r * k, i, k - i), y, acc[r]);
  }
  LW_UNROLL
  for (int r = 0; r < rows; r++) out[r] = vf32_reduce_add(acc[r]);
}

LW_INLINE void multiply_rows(int rows, const float *a, const float *b, size_t n, size_t k,
                             float *out) {
  if (n == 1) dot_rows(rows, a, b, k, out);
  for (size_t j = 0; n > 1 && j < n; j += LW_LANES) {
    vf32 acc[ROWS];
    LW_UNROLL
    for (int r = 0; r < rows; r++) acc[r] = vf32_zero();
    for (size_t i = 0; i < k; i++) {
      const vf32 y = vf32_load_upto(LW_F32, b, i * n + j, n - j);
      LW_UNROLL
      for (int r = 0; r < rows; r++) acc[r] = vf32_fma(vf32_set(a[r * k + i]), y, acc[r]);
    }
    LW_UNROLL
    for (int r = 0; r < rows; r++) vf32_store_upto(LW_F32, out, r * n + j, acc[r], n - j);
  }
}

static void multiply(const lw_small_products *shared) {
  const lw_small_products job = *shared;
  for (ptrdiff_t i = 0; i < (ptrdiff_t)job.count; i++) {
    const float *a = job.a + i * job.a_spacing, *b = job.b + i * job.b_spacing;
    float *out = job.out + i * job.m * job.n;
    size_t row = 0;
    for (; row + ROWS <= job.m; row += ROWS)
      multiply_rows(ROWS, a + row * job.k, b, job.n, job.k, out + row * job.n);
    for (; row < job.m; row++)
      multiply_rows(1, a + row * job.k, b, job.n, job.k, out + row * job.n);
  }
}

const lw_small_kernels LW_TIER_SYMBOL(lw_small_kernels) = {"small_" LW_TIER_NAME, multiply};
