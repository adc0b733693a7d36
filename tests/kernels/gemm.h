// What the tests of products and convolutions share.
#ifndef LW_TESTS_KERNELS_GEMM_H
#define LW_TESTS_KERNELS_GEMM_H

#include "simd/gemm/gemm.h"
#include "tests/kernels/harness.h"

// Caches so small that modest sizes are cut along every dimension.
static inline lw_cpu small_cpu(void) {
  lw_cpu cpu = *test_cpu();
  cpu.l1_bytes = 4 << 10;
  cpu.l2_bytes = 64 << 10;
  return cpu;
}

// The panels of `groups` matrices, each of which follows the last one's columns.
static inline lw_weights packed_weights(const lw_matrix *matrix, size_t groups) {
  const lw_float_kernels *kernels = lw_float_kernels_for(test_cpu());
  const size_t size = lw_dtype_size(matrix->dtype), width = kernels->nr;
  char *panel = guarded(groups * lw_packed_count(kernels, matrix->columns, matrix->depth) * size);
  lw_weights weights = {.matrix = *matrix};
  weights.matrix.data = panel;
  for (size_t group = 0; group < groups; group++) {
    for (size_t column = 0; column < matrix->columns; column += width) {
      lw_matrix piece = *matrix;
      piece.data = (const char *)matrix->data +
                   (group * matrix->columns + column) * matrix->column_stride * size;
      piece.columns = LW_MIN(matrix->columns - column, width);
      kernels->pack(&piece, piece.dtype, panel);
      panel += width * matrix->depth * size;
    }
  }
  return weights;
}

// The same for bf16 weights with an even and contiguous depth, packed in pairs.
static inline lw_weights bf16_dot_weights(const lw_matrix *matrix, size_t groups) {
  lw_weights weights = lw_bf16_dot_weights(*matrix);
  weights.matrix = packed_weights(&weights.matrix, groups).matrix;
  return weights;
}

#endif
