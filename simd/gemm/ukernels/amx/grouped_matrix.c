// Quantized weights in groups on AMX. Tiles sum each span exactly, and vectors scale it and add it
// to the totals, as in the `integer` family.
#include "simd/gemm/ukernels/amx/dynamic.h"

// Vectors scale a span while the tiles work so many ahead, by when its sums have been stored.
enum { LAG = 2 };
enum { PREFETCH_K = 2 }; // of the widest weights, which fill a cache line

// The longest step that divides a span, so that no span has a partial one.
static size_t step_of(const lw_weights *b) {
  size_t qblocks = AMX_ROW_BYTES / LW_QBLOCK;
  while (b->span_qblocks % qblocks) qblocks--;
  return qblocks * LW_QBLOCK;
}

static void enter(const lw_gemm *gemm) { lw_amx_configure(step_of(&gemm->parts[0].b)); }

// Unpacked, a span is its group_header, and then its weights as signed bytes.
LW_INLINE void unpack_panel(lw_dtype format, const lw_weights *shared, const void *panel,
                            size_t first, size_t count, uint8_t *restrict to) {
  const lw_weights b = *shared;
  const uint8_t *group = lw_panel_group(&b, panel, first / b.group_spans);
  for (size_t span = first % b.group_spans; count > 0; count--) {
    *(group_header *)to = load_header(&b, group);
    to += sizeof(group_header);
    const uint8_t *qblock = group + b.header_bytes + span * b.span_bytes;
    for (size_t i = 0; i < b.span_qblocks; i++, qblock += lw_qblock_bytes(format, NR)) {
      LW_UNROLL
      for (int j = 0; j < LW_QUADS * VECTORS; j++, to += VECTOR_BYTES)
        bytes_store(to, bytes_add(load_quad(format, qblock, j / VECTORS, j % VECTORS),
                                  bytes_set((uint8_t)-dot_bias(format))));
    }
    if (++span < b.group_spans) continue;
    span = 0;
    group += b.group_bytes;
  }
}

static void unpack(const lw_gemm_tile *tile) {
  const lw_weights *b = tile->weights;
  LW_ASSERT(b->dtype != LW_FP6_E3M2 && b->nr == NR && b->bias == dot_bias(b->dtype));
  const size_t length = b->span_qblocks * LW_QBLOCK;
  const size_t first = tile->k / length, count = tile->run_length / length;
  for (size_t i = 0; i * NR < tile->n; i++) {
    const char *panel = tile->panels + i * b->panel_bytes;
    uint8_t *to = (uint8_t *)tile->b + i * tile->panel_stride;
    WITH_DOT_FORMAT(b->dtype, unpack_panel, b, panel, first, count, to);
  }
}

LW_INLINE void scale_span(int extras, quantized_rows a, size_t span, const group_header *shared,
                          const int32_t *sums, float *totals, size_t stride) {
  const group_header header = *shared;
  for (size_t row = 0; row < a.count; row++, span += a.pitch, sums += SIDE, totals += stride) {
    vf32 x[VECTORS];
    LW_UNROLL
    for (size_t v = 0; v < VECTORS; v++)
      x[v] = add_scaled(extras, &a.first, span, vi32_load(sums + v * LW_LANES), header.scales[v],
                        header.zeros[v], vf32_load(totals + v * LW_LANES));
    LW_UNROLL
    for (size_t v = 0; v < VECTORS; v++) vf32_store(totals + v * LW_LANES, x[v]);
  }
}

LW_INLINE void multiply_panel(int extras, const lw_gemm_tile *tile, quantized_rows a, size_t panel,
                              int32_t sums[LAG][SIDE * SIDE]) {
  const size_t length = tile->weights->span_qblocks * LW_QBLOCK, step = step_of(tile->weights);
  const size_t first = tile->k / length, count = tile->run_length / length;
  const size_t span_bytes = sizeof(group_header) + length * NR, stride = tile->acc_stride;
  const uint8_t *input = (const uint8_t *)a.first.values + tile->k;
  const uint8_t *spans = (const uint8_t *)tile->b + panel * tile->panel_stride;
  float *totals = tile->acc + panel * NR;
  const extent e = extent_at(tile, panel * NR);
  prefetcher ahead = prefetcher_at(tile, panel);
  for (size_t i = 0; i < count + LAG; i++) {
    if (i < count) {
      const uint8_t *weights = spans + i * span_bytes + sizeof(group_header);
      zero_accumulators();
      for (size_t k = 0; k < length; k += step)
        multiply_step(S8_BY_S8, e, input + i * length + k, a.pitch * sizeof(float),
                      weights + k * NR);
      prefetch_for(&ahead, length / PREFETCH_K);
    }
    if (i >= LAG)
      scale_span(extras, a, first + i - LAG, (const group_header *)(spans + (i - LAG) * span_bytes),
                 sums[i % LAG], totals, stride);
    if (i < count) MOVE_ACCUMULATORS(amx_store, e, sums[i % LAG], SIDE);
  }
}

static void multiply(const lw_gemm_tile *tile) {
  LW_ASSERT(tile->m >= 1 && tile->m <= SIDE);
  const quantized_rows a = rows_of(tile);
  const int extras = extras_of(tile->weights, &a.first);
  const size_t stride = tile->acc_stride;
  _Alignas(AMX_ROW_BYTES) int32_t sums[LAG][SIDE * SIDE];
  for (size_t panel = 0; panel * NR < tile->n; panel++) {
    float *totals = tile->acc + panel * NR;
    for (size_t i = 0; tile->k == 0 && i < a.count * VECTORS; i++)
      vf32_store(totals + i / VECTORS * stride + i % VECTORS * LW_LANES, vf32_zero());
    if (extras == PLAIN)
      multiply_panel(PLAIN, tile, a, panel, sums);
    else if (extras == SPAN_SCALES)
      multiply_panel(SPAN_SCALES, tile, a, panel, sums);
    else
      multiply_panel(extras, tile, a, panel, sums);
    const char *packed = tile->panels + panel * tile->weights->panel_bytes;
    for (size_t row = 0; tile->last && row < a.count; row++, totals += stride) {
      for (size_t v = 0; v < VECTORS; v++)
        vf32_store(totals + v * LW_LANES, finish_total(&a.first, row * a.pitch, packed, v,
                                                       vf32_load(totals + v * LW_LANES)));
    }
  }
}

static lw_blocking block(const lw_gemm *gemm) {
  lw_blocking blocking = block_dynamic(gemm, multiply);
  blocking.k_unit = gemm->parts[0].b.span_qblocks * LW_QBLOCK;
  blocking.kc = LW_MAX(blocking.kc, blocking.k_unit);
  blocking.prefetch_k = PREFETCH_K;
  blocking.task_work /= 4;
  blocking.unpack_b = unpack;
  blocking.unpacked_size = 2; // which leaves room for the headers
  blocking.enter = enter;
  return blocking;
}

const lw_gemm_kernel LW_TIER_SYMBOL(lw_grouped_matrix_kernels) = {
    .name = "grouped_matrix_" LW_TIER_NAME,
    .a = LW_I8,
    .mr = SIDE,
    .nr = SIDE,
    .kr = LW_QUAD,
    .block = block,
};
