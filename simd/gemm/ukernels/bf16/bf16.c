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

// Some columns of a B that is not packed, from some element of K on.
typedef struct piece {
  const uint16_t *data;
  ptrdiff_t n_stride, k_stride;
  size_t n, k;
} piece;

static void pair_rows(piece p, int32_t *panel) {
  for (size_t k = 0; k < p.k; k += 2, panel += COLUMNS) {
    const uint16_t *even = p.data + (ptrdiff_t)k * p.k_stride, *odd = even + p.k_stride;
    LW_UNROLL
    for (size_t c = 0; c < COLUMNS; c += LW_LANES) {
      vi32 pairs = vi32_set(0);
      if (c < p.n)
        pairs = vi32_interleave_high(vf32_bits(vf32_load_upto(LW_BF16, even, c, p.n - c)),
                                     vf32_bits(vf32_load_upto(LW_BF16, odd, c, p.n - c)));
      vi32_store(panel + c, pairs);
    }
  }
}

static void pair_elements(piece p, int32_t *panel) {
  for (size_t k = 0; k < p.k; k += 2, panel += COLUMNS) {
    memset(panel, 0, COLUMNS * sizeof *panel);
    for (size_t c = 0; c < p.n; c++) {
      const uint16_t *even = p.data + (ptrdiff_t)k * p.k_stride + (ptrdiff_t)c * p.n_stride;
      panel[c] = (int32_t)(even[0] | (uint32_t)even[p.k_stride] << 16);
    }
  }
}

static void pair_b(const lw_gemm_tile *tile) {
  const lw_weights *b = tile->weights;
  for (size_t i = 0; i < tile->n; i += COLUMNS) {
    const size_t column = tile->column + i;
    const piece p = {(const uint16_t *)tile->panels + (ptrdiff_t)column * b->n_stride +
                         (ptrdiff_t)tile->k * b->k_stride,
                     b->n_stride, b->k_stride, LW_MIN(b->n - column, COLUMNS), tile->run_length};
    int32_t *panel = (int32_t *)tile->b + i * p.k / 2;
    if (p.k_stride == 1 && p.n_stride % 2 == 0) // each pair moves as one fp32
      lw_pack_kernels_for(tile->gemm->plan.cpu)
          ->pack(&(lw_weights){.data = p.data, LW_F32, p.n, p.k / 2, p.n_stride / 2, 1}, LW_F32,
                 panel);
    else if (p.n_stride == 1)
      pair_rows(p, panel);
    else
      pair_elements(p, panel);
  }
}

static lw_blocking block(const lw_gemm *gemm) {
  lw_blocking blocking = lw_block_floats(gemm);
  if (gemm->parts[0].b.kernel) return blocking;
  blocking.unpack_b = pair_b;
  blocking.unpacked_size = sizeof(uint16_t);
  return blocking;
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
    .block = block,
    .ukernel = multiply,
};
