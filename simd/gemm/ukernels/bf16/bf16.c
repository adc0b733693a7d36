// The bf16 dot product, which has twice the rate of fp32 on AMD's AVX-512 and on Arm's Neoverse.
#include "simd/gemm/ukernels/float_tile.h"

#define DEFINE_ROWS(m)                                                                             \
  static void multiply_##m(const lw_gemm_tile *t) { multiply_rows(t, LW_BF16, LW_F32, m); }
#define LIST_ROWS(m) multiply_##m,
EACH_ROW_COUNT(DEFINE_ROWS)

static void multiply(const lw_gemm_tile *tile) {
  LW_ASSERT(tile->m >= 1 && tile->m <= ROWS && tile->run_length % 2 == 0);
  for (size_t i = 0; i < tile->run_count; i++) LW_ASSERT(tile->a_runs[i] % 2 == 0);
  static lw_ukernel *const by_rows[ROWS] = {EACH_ROW_COUNT(LIST_ROWS)};
  by_rows[tile->m - 1](tile);
}

const lw_gemm_kernel LW_TIER_SYMBOL(lw_bf16_kernels) = {
    .name = "bf16_" LW_TIER_NAME,
    .family = LW_GEMM_bf16,
    .a = LW_BF16,
    .mr = ROWS,
    .nr = COLUMNS,
    .kr = 2,
    .lay_out = lw_lay_out_panels,
    .pack_b = lw_pack_float_panel,
    .block = lw_block_floats,
    .ukernel = multiply,
};
