// Products of float64. The GEMM driver's accumulators, epilogue and packed weights are all fp32, so
// these stand apart: they pack as they go, and add only a bias.
#ifndef LW_SIMD_GEMM_FLOAT64_H
#define LW_SIMD_GEMM_FLOAT64_H

#include "base/tensor.h"
#include "simd/dispatch.h"

typedef struct lw_f64_matrix {
  const double *data;
  ptrdiff_t row_stride, column_stride;
} lw_f64_matrix;

// out[m, n] += a[m, k] b[k, n]
typedef struct lw_f64_product {
  lw_f64_matrix a, b;
  double *out;
  size_t out_stride, m, n, k;
} lw_f64_product;

typedef struct lw_float64_kernels {
  const char *name;
  size_t tile_rows, tile_columns;
  // Each element is summed in an order that k alone decides.
  void (*multiply)(const lw_f64_product *job);
  // Likewise. For few rows or columns, where both operands are contiguous along k.
  void (*dot)(const lw_f64_product *job);
} lw_float64_kernels;

LW_KERNEL_FAMILY(lw_float64_kernels, float64)

#endif
