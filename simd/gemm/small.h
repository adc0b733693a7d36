// fp32 products too thin or too small to repay the GEMM driver's packing.
#ifndef LW_SIMD_GEMM_SMALL_H
#define LW_SIMD_GEMM_SMALL_H

#include "simd/dispatch.h"

// `count` dense products [m, k] by [k, n], whose operands lie the given number of elements apart.
typedef struct lw_small_products {
  const float *a, *b;
  float *out;
  ptrdiff_t a_spacing, b_spacing;
  size_t count, m, n, k;
} lw_small_products;

typedef struct lw_small_kernels {
  const char *name;
  void (*multiply)(const lw_small_products *job);
} lw_small_kernels;

LW_KERNEL_FAMILY(lw_small_kernels, small)

#endif
