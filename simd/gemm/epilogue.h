// The last step of a matrix product or a convolution, from fp32 sums to the stored result:
//
//   output = activation((sum + bias) * scale + shift [+ operand]) [+ or * operand]
#ifndef LW_SIMD_GEMM_EPILOGUE_H
#define LW_SIMD_GEMM_EPILOGUE_H

#include "base/activation.h"
#include "simd/dispatch.h"

// A number for each column, in fp32, fp16 or bf16. It is left out if `data` is NULL.
typedef struct lw_by_column {
  const void *data;
  lw_dtype dtype;
  bool uniform; // one element serves every column
} lw_by_column;

typedef struct lw_epilogue {
  lw_by_column bias, scale, shift;
  lw_activation activation;
  lw_combine combine;
  const void *operand; // of the output's type and layout; it may be the output itself
  void *output;
  lw_dtype dtype;
} lw_epilogue;

// sums[r * stride + c] belongs to column `column + c`, and to element offsets[r] + column + c of
// the output. Nothing outside the rectangle is touched.
typedef struct lw_accumulators {
  const float *acc;
  size_t stride;
  const ptrdiff_t *offsets;
  size_t rows, column, columns;
} lw_accumulators;

typedef struct lw_epilogue_kernels {
  const char *name;
  // Fastest on a few rows of many columns, while the sums are still in the first-level cache.
  void (*finish)(const lw_epilogue *epilogue, const lw_accumulators *acc);
} lw_epilogue_kernels;

LW_KERNEL_FAMILY(lw_epilogue_kernels, epilogue)

#endif
