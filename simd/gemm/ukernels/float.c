#include "simd/gemm/ukernels/float_tile.h"

#define DEFINE_SHAPE(name, dtype, m)                                                               \
  static void multiply_##name##_##m(const lw_gemm_tile *t) { multiply_rows(t, LW_F32, dtype, m); }
#define DEFINE_ROWS(m)                                                                             \
  DEFINE_SHAPE(f32, LW_F32, m) DEFINE_SHAPE(f16, LW_F16, m) DEFINE_SHAPE(bf16, LW_BF16, m)
#define LIST_ROWS(m)                                                                               \
  {[LW_F32] = multiply_f32_##m, [LW_F16] = multiply_f16_##m, [LW_BF16] = multiply_bf16_##m},
EACH_ROW_COUNT(DEFINE_ROWS)

static void multiply(const lw_gemm_tile *tile) {
  LW_ASSERT(tile->m >= 1 && tile->m <= ROWS && lw_computes_in_f32(tile->b_dtype));
  static lw_ukernel *const shapes[ROWS][LW_DTYPE_COUNT] = {EACH_ROW_COUNT(LIST_ROWS)};
  shapes[tile->m - 1][tile->b_dtype](tile);
}

const lw_gemm_kernel LW_TIER_SYMBOL(lw_float_kernels) = {
    .name = "float_" LW_TIER_NAME,
    .family = LW_GEMM_float,
    .a = LW_F32,
    .mr = ROWS,
    .nr = COLUMNS,
    .kr = 1,
    .lay_out = lw_lay_out_panels,
    .pack_b = lw_pack_float_panel,
    .block = lw_block_floats,
    .ukernel = multiply,
};
