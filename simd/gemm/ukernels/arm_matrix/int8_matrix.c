// Activations that are quantized by row, times int8 weights with a scale for each column.
#include "simd/gemm/ukernels/arm_matrix/operands.h"

static void finish(const lw_gemm_tile *tile) {
  const a_tile a = quantized_tile_of(tile);
  for (size_t column = 0; column < tile->n; column += NR)
    finish_panel(INT32_SUMS, tile->weights, a, panel_at(tile, column), tile->acc + column,
                 tile->acc_stride);
}

static lw_blocking block(const lw_gemm *gemm) {
  lw_blocking blocking = block_whole_k(gemm, whole_k_ukernels());
  blocking.finish = finish;
  return blocking;
}

const lw_gemm_kernel LW_TIER_SYMBOL(lw_int8_matrix_kernels) = MATRIX_KERNEL(int8_matrix, MR);
