// fp16 panels as SME takes them, with neighbours in K together. This kernel is for the GEMMs that
// have too few rows for the unit. It sums even and odd K apart, since FMLAL works lane by lane.
#include "base/assert.h"
#include "simd/gemm/float.h"
#include "simd/vec/tile.h"

enum { MR = 2, PAIR_VECTORS = COLUMNS / LW_LANES };

LW_INLINE void add_products(vf32 sums[2], uint16x8_t w, uint16x8_t x) {
  __asm__ volatile("fmlal %0.4s, %1.4h, %2.4h" : "+w"(sums[0]) : "w"(w), "w"(x));
  __asm__ volatile("fmlal2 %0.4s, %1.4h, %2.4h" : "+w"(sums[1]) : "w"(w), "w"(x));
}

LW_INLINE void multiply_panel(int rows, const lw_gemm_tile *tile, size_t panel) {
  const uint16_t *b = (const uint16_t *)((const char *)tile->b + panel * tile->panel_stride);
  vf32 sums[MR][PAIR_VECTORS][2] = {0};
  for (size_t run = 0; run < tile->run_count; run++) {
    const uint16_t *a[MR];
    for (int r = 0; r < rows; r++)
      a[r] = (const uint16_t *)tile->a + (tile->a_rows[r] + tile->a_runs[run]);
    for (size_t k = 0, length = tile->run_length; k < length; k += 2, b += 2 * COLUMNS) {
      uint16x8_t x[MR], w[PAIR_VECTORS];
      LW_UNROLL
      for (int r = 0; r < rows; r++) {
        uint32_t pair;
        memcpy(&pair, a[r] + k, sizeof pair);
        x[r] = vreinterpretq_u16_u32(vdupq_n_u32(pair));
      }
      LW_UNROLL
      for (int v = 0; v < PAIR_VECTORS; v++) w[v] = vld1q_u16(b + v * 2 * LW_LANES);
      LW_UNROLL
      for (int i = 0; i < rows * PAIR_VECTORS; i++) {
        const int r = i / PAIR_VECTORS, v = i % PAIR_VECTORS;
        add_products(sums[r][v], w[v], x[r]);
      }
    }
  }
  LW_UNROLL
  for (int i = 0; i < rows * PAIR_VECTORS; i++) {
    const int r = i / PAIR_VECTORS, v = i % PAIR_VECTORS;
    float *acc = tile->acc + r * tile->acc_stride + panel * COLUMNS + v * LW_LANES;
    const vf32 sum = vpaddq_f32(sums[r][v][0], sums[r][v][1]);
    vf32_store(acc, tile->k ? vf32_add(sum, vf32_load(acc)) : sum);
  }
}

static void multiply(const lw_gemm_tile *tile) {
  LW_ASSERT(tile->m >= 1 && tile->m <= MR && tile->run_length % 2 == 0);
  for (size_t panel = 0; panel * COLUMNS < tile->n; panel++) {
    if (tile->m == 1)
      multiply_panel(1, tile, panel);
    else
      multiply_panel(MR, tile, panel);
  }
}

const lw_gemm_kernel LW_TIER_SYMBOL(lw_f16_pairs_kernels) = {
    .name = "f16_pairs_" LW_TIER_NAME,
    .family = LW_GEMM_f16_pairs,
    .a = LW_F16,
    .mr = MR,
    .nr = COLUMNS,
    .kr = 2,
    .lay_out = lw_lay_out_panels,
    .pack_b = lw_pack_float_panel,
    .block = lw_block_floats,
    .ukernel = multiply,
};
