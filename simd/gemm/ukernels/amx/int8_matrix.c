// Dynamic int8 on AMX, where all of K goes into one 32-bit sum.
#include "simd/gemm/ukernels/amx/dynamic.h"

// Takes off the weights' bias, and applies the scales and the rows' zero points.
static void finish(const lw_gemm_tile *tile, quantized_rows a) {
  const lw_weights *b = tile->weights;
  const size_t acc_stride = tile->acc_stride;
  int32_t starts[SIDE] = {0};
  for (size_t span = 0; span < b->group_spans; span++)
    for (size_t row = 0; row < a.count; row++) starts[row] += a.first.starts[row * a.pitch + span];
  const char *panel = tile->panels;
  for (size_t column = 0; column < tile->n; column += NR, panel += b->panel_bytes) {
    const group_header header = load_header(b, lw_panel_group(b, panel, 0));
    float *acc = tile->acc + column;
    for (size_t row = 0; row < a.count; row++, acc += acc_stride) {
      LW_UNROLL
      for (size_t v = 0; v < VECTORS; v++) {
        const vi32 sum = vi32_add(vf32_bits(vf32_load(acc + v * LW_LANES)), vi32_set(starts[row]));
        const vf32 total = vf32_mul(vf32_from_i32(sum), header.scales[v]);
        vf32_store(acc + v * LW_LANES, finish_by_row(&a.first, row * a.pitch, panel, v, total));
      }
    }
  }
}

static void multiply(const lw_gemm_tile *tile) {
  const lw_weights *b = tile->weights;
  LW_ASSERT(lw_has_one_sum(&tile->gemm->a_quant, b) && b->bias == 128);
  const quantized_rows a = rows_of(tile);
  lw_amx_multiply(tile, (const char *)a.first.values + tile->k,
                  lw_panel_group(b, tile->panels, 0) + b->header_bytes + tile->k * NR);
  if (tile->last) finish(tile, a);
}

static lw_blocking block(const lw_gemm *gemm) { return block_dynamic(gemm, multiply); }

const lw_gemm_kernel LW_TIER_SYMBOL(lw_int8_matrix_kernels) = {
    .name = "int8_matrix_" LW_TIER_NAME,
    .a = LW_I8,
    .mr = SIDE,
    .nr = SIDE,
    .kr = LW_QUAD,
    .block = block,
};
