// Depthwise convolution of int8 values, as a GEMM whose columns each have their own inputs.
#include "base/assert.h"
#include "base/quantized_values.h"
#include "simd/gemm/float.h"
#include "simd/vec/vec.h"

enum { MR = 8, NR = 16, VECTORS = NR / LW_LANES };

static void pack_b(const lw_weights *b, const lw_cpu *cpu, const lw_tensor *const *sources,
                   size_t first, size_t count, void *panel) {
  (void)cpu;
  int8_t *to = memset(panel, 0, b->panel_bytes);
  for (size_t i = 0; i < count * b->k; i++)
    to[i % b->k * NR + i / b->k] =
        (int8_t)lw_load_number(sources[0]->data, sources[0]->dtype, (ptrdiff_t)(first * b->k + i));
}

// One row of one panel. Until the last piece, the accumulators are int32.
LW_INLINE void multiply_row(const lw_gemm_tile *tile, const int8_t *row, const int8_t *weights,
                            size_t count, float *to) {
  const vi32 zero = vi32_set(tile->gemm->a_quant.zero);
  vi32 acc[VECTORS];
  LW_UNROLL
  for (int v = 0; v < VECTORS; v++)
    acc[v] = tile->k ? vf32_bits(vf32_load(to + v * LW_LANES)) : vi32_set(0);
  for (size_t tap = 0; tap < tile->run_count; tap++, weights += NR) {
    int8_t tail[NR] = {0};
    const int8_t *x =
        count < NR ? memcpy(tail, row + tile->a_runs[tap], count) : row + tile->a_runs[tap];
    LW_UNROLL
    for (int v = 0; v < VECTORS; v++)
      acc[v] = vi32_add(acc[v], vi32_mul(vi32_sub(vi32_load_i8(x + v * LW_LANES), zero),
                                         vi32_load_i8(weights + v * LW_LANES)));
  }
  LW_UNROLL
  for (int v = 0; v < VECTORS; v++)
    vf32_store(to + v * LW_LANES, tile->last ? vf32_from_i32(acc[v]) : vf32_of_bits(acc[v]));
}

static void multiply(const lw_gemm_tile *tile) {
  LW_ASSERT(tile->run_length == 1 && tile->b_dtype == LW_I8);
  for (size_t r = 0; r < tile->m; r++) {
    const int8_t *row = (const int8_t *)tile->a + tile->a_rows[r] + tile->column;
    const int8_t *weights = tile->b;
    float *to = tile->acc + r * tile->acc_stride;
    size_t i = 0;
    for (; i + NR <= tile->n; i += NR, weights += tile->panel_stride)
      multiply_row(tile, row + i, weights, NR, to + i);
    if (i < tile->n) multiply_row(tile, row + i, weights, tile->n - i, to + i);
  }
}

static lw_blocking block(const lw_gemm *gemm) {
  (void)gemm;
  return (lw_blocking){multiply,
                       .kc = LW_MAX_PIECE_RUNS,
                       .k_unit = 1,
                       .mc = 4 * MR,
                       .least_m = MR,
                       .nc = 4 * NR,
                       .n_unit = 4 * NR,
                       .prefetch_k = 1,
                       .task_work = 1 << 16,
                       .late_epilogue = true};
}

const lw_gemm_kernel LW_TIER_SYMBOL(lw_depthwise_int8_kernels) = {
    .name = "depthwise_int8_" LW_TIER_NAME,
    .family = LW_GEMM_depthwise_int8,
    .a = LW_I8,
    .mr = MR,
    .nr = NR,
    .kr = 1,
    .lay_out = lw_lay_out_panels,
    .pack_b = pack_b,
    .block = block,
};
