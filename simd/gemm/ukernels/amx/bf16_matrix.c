// bf16 on AMX, from the `bf16` family's pairs.
#include "simd/gemm/ukernels/amx/tiles.h"

static void multiply(const lw_gemm_tile *tile) {
  LW_ASSERT(tile->b_dtype == LW_BF16);
  const size_t length = tile->gemm->run_length, step = AMX_ROW_BYTES / sizeof(uint16_t);
  size_t k = tile->k;
  if (k && tile->gemm->scattered) k = k / length * lw_round_up(length, step) + k % length;
  lw_amx_multiply(tile, (const uint16_t *)tile->a + tile->a_rows[0] + k, tile->b);
}

static lw_blocking block(const lw_gemm *gemm) {
  lw_blocking blocking = lw_amx_block(gemm);
  blocking.ukernel = multiply;
  blocking.pack_a = lw_amx_gather;
  return blocking;
}

const lw_gemm_kernel LW_TIER_SYMBOL(lw_bf16_matrix_kernels) = {
    .name = "bf16_matrix_" LW_TIER_NAME,
    .a = LW_BF16,
    .mr = SIDE,
    .nr = SIDE,
    .kr = 2,
    .block = block,
};
