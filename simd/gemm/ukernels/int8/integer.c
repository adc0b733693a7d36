// GEMMs of quantized weights and activations that are quantized to int8 as they are packed.
#include "simd/gemm/ukernels/int8/integer.h"

#ifdef DOT_SPLITS_OUTLIERS
#include "simd/gemm/ukernels/avx2/bounded.h"
#include "simd/gemm/ukernels/avx2/outliers.h"
#endif

// Some spans of one panel, unpacked once for many rows. Each is its scales and zero points as
// floats, and then its weights.
typedef struct piece_of_b {
  const char *panel;
  size_t first, count;
  uint8_t *unpacked;
  uintptr_t prefetch;
  size_t prefetch_step;
} piece_of_b;

LW_INLINE piece_of_b first_piece(const lw_gemm_tile *tile) {
  const size_t span = tile->weights->span_qblocks * LW_QBLOCK;
  return (piece_of_b){tile->panels,       tile->k / span, tile->run_length / span,
                      (uint8_t *)tile->b, tile->prefetch, tile->prefetch_step};
}

LW_INLINE void next_piece(const lw_gemm_tile *tile, piece_of_b *piece) {
  piece->panel += tile->weights->panel_bytes;
  piece->unpacked += tile->panel_stride;
  piece->prefetch += tile->prefetch_stride;
}

LW_INLINE void unpack_as(lw_dtype format, const lw_weights *b, const piece_of_b *piece) {
  const size_t qblocks = b->span_qblocks;
  const uint8_t *group = lw_panel_group(b, piece->panel, piece->first / b->group_spans);
  size_t span = piece->first % b->group_spans;
  uint8_t *to = piece->unpacked;
  for (size_t left = piece->count; left > 0; left--) {
    *(group_header *)to = load_header(b, group);
    to += sizeof(group_header);
    const uint8_t *qblock = group + b->header_bytes + span * b->span_bytes;
    for (size_t i = 0; i < qblocks; i++, qblock += lw_qblock_bytes(format, NR)) {
      // Every load comes before any store, so that the slices share them.
      vi32 slices[2 * LW_QUADS * VECTORS];
      const int count = qblock_slices(format) * VECTORS;
      LW_UNROLL
      for (int j = 0; j < count; j++)
        slices[j] = load_slice(format, qblock, j / VECTORS, j % VECTORS);
      LW_UNROLL
      for (int j = 0; j < count; j++, to += VECTOR_BYTES)
        bytes_store(
            to, bytes_add(slices[j], bytes_set(UNPACKS_SIGNED ? (uint8_t)-dot_bias(format) : 0)));
    }
    if (++span < b->group_spans) continue;
    span = 0;
    group += b->group_bytes;
  }
}

static void unpack(const lw_gemm_tile *tile) {
  const lw_weights *b = tile->weights;
  LW_ASSERT(b->dtype != LW_FP6_E3M2 && tile->k + tile->run_length <= b->padded_k);
  piece_of_b piece = first_piece(tile);
  for (size_t column = 0; column < tile->n; column += NR, next_piece(tile, &piece))
    WITH_DOT_FORMAT(b->dtype, unpack_as, b, &piece);
}

// The accumulators fill the registers, so the totals stay in memory.
LW_INLINE void multiply_spans(shape s, int extras, size_t qblocks, const a_tile *shared_tile,
                              const piece_of_b *piece, float *totals) {
  const a_tile tile = *shared_tile;
  const size_t skipped = piece->first * qblocks * s.rows * LW_QBLOCK * dot_element_size(s.format);
  cursor at = {{piece->unpacked},
               (const uint8_t *)tile.values + skipped,
               piece->first * s.rows,
               piece->prefetch,
               piece->prefetch_step};
  for (size_t left = piece->count; left > 0; left--, at.span += s.rows) {
    const group_header *header = (const group_header *)at.weights[0];
    at.weights[0] += sizeof *header;
    dot_sum acc[DOT_MR][VECTORS];
    multiply_span(s, qblocks, tile.starts, &at, acc);
    LW_UNROLL
    for (size_t v = 0; v < VECTORS; v++) {
      forget_loads();
      const vf32 scale = header->scales[v], zero = header->zeros[v];
      LW_UNROLL
      for (size_t row = 0; row < (size_t)s.rows; row++) {
        float *total = totals + row * NC + v * LW_LANES;
        vf32_store(total, add_scaled(extras, &tile, at.span + row, dot_end(s.format, acc[row][v]),
                                     scale, zero, vf32_load(total)));
      }
    }
  }
}

// Whole tiles of the common schemes have code of their own, with no tests between spans.
LW_INLINE void multiply_as(lw_dtype format, int rows, const lw_weights *b, const a_tile *tile,
                           const piece_of_b *piece, float *acc) {
  const shape s = {format, rows, 1, .packed = false};
  const int extras = extras_of(b, tile);
  const size_t qblocks = b->span_qblocks;
  const bool whole = rows == DOT_MR;
  if (whole && qblocks == 2 && extras == SPAN_SCALES)
    multiply_spans(s, SPAN_SCALES, 2, tile, piece, acc);
  else if (whole && qblocks == 4 && extras == SPAN_SCALES && dot_longest_span(format) >= 4)
    multiply_spans(s, SPAN_SCALES, 4, tile, piece, acc);
  else if (whole && qblocks == 2 && extras == PLAIN && format != LW_FP6_E2M3)
    multiply_spans(s, PLAIN, 2, tile, piece, acc);
  else if (whole && extras == PLAIN && format == LW_I8)
    multiply_spans(s, PLAIN, qblocks, tile, piece, acc);
  else
    multiply_spans(s, extras, qblocks, tile, piece, acc);
}

// Once unpacked, formats differ only where the instruction set sums them differently.
LW_INLINE void multiply_rows(int rows, const lw_weights *b, const a_tile *tile,
                             const piece_of_b *piece, float *acc) {
  const lw_dtype format = b->dtype;
  if (rows > DOT_MR) return;
  for (size_t i = 0; piece->first == 0 && i < (size_t)rows * VECTORS; i++)
    vf32_store(acc + i / VECTORS * NC + i % VECTORS * LW_LANES, vf32_zero());
  if (format == LW_I4 && dot_longest_span(LW_I4) != dot_longest_span(LW_I8))
    multiply_as(LW_I4, rows, b, tile, piece, acc);
  else if (format != LW_I8 && dot_element_size(LW_FP6_E2M3) != dot_element_size(LW_I8))
    multiply_as(LW_FP6_E2M3, rows, b, tile, piece, acc);
  else
    multiply_as(LW_I8, rows, b, tile, piece, acc);
}

#define DEFINE_MULTIPLY(rows)                                                                      \
  static void multiply_##rows(const lw_weights *b, const a_tile *tile, const piece_of_b *piece,    \
                              float *acc) {                                                        \
    multiply_rows(rows, b, tile, piece, acc);                                                      \
  }
#define LIST_MULTIPLY(rows) multiply_##rows,
EACH_TILE_COUNT(DEFINE_MULTIPLY)

static void multiply(const lw_gemm_tile *tile) {
  LW_ASSERT(tile->m >= 1 && tile->m <= DOT_MR && tile->acc_stride == NC);
  static __typeof__(multiply_1) *const by_rows[] = {EACH_TILE_COUNT(LIST_MULTIPLY)};
  const a_tile a = a_tile_of(tile, dot_element_size(tile->weights->dtype));
  piece_of_b piece = first_piece(tile);
  for (size_t column = 0; column < tile->n; column += NR, next_piece(tile, &piece)) {
    by_rows[a.rows - 1](tile->weights, &a, &piece, tile->acc + column);
    if (tile->last) finish_panel(TOTALS, tile->weights, a, piece.panel, tile->acc + column, NC);
  }
}

static void multiply_whole_k(const lw_gemm_tile *tile) {
  const lw_weights *b = tile->weights;
  const a_tile a = a_tile_of(tile, 1);
  int32_t starts[DOT_MR] = {0};
  for (size_t span = 0; span < b->group_spans; span++)
    for (size_t row = 0; row < a.rows; row++) starts[row] += a.starts[span * a.rows + row];
  prefetch_outputs(tile, 0, tile->n);
  lw_multiply_whole_k(tile, starts, 0);
  for (size_t i = 0; i * NR < tile->n; i++)
    finish_panel(FLOAT_SUMS, b, a, tile->panels + i * b->panel_bytes, tile->acc + i * NR, NC);
}

#ifdef DOT_SPLITS_OUTLIERS

// A tile whose outliers were split off takes all of K at once, from the panels as they lie.
static void multiply_split_or_whole(const lw_gemm_tile *tile) {
  if (!lw_outliers_of(tile->gemm, (const char *)tile->a + tile->a_rows[0], tile->m)->split)
    multiply(tile);
  else if (tile->last)
    lw_multiply_split(tile);
}

static void unpack_unless_split(const lw_gemm_tile *tile) {
  bool split = true;
  for (size_t row = 0; split && row < tile->m; row += DOT_MR)
    split = lw_outliers_of(tile->gemm, (const char *)tile->a + tile->a_rows[row],
                           LW_MIN(tile->m - row, DOT_MR))
                ->split;
  if (!split) unpack(tile);
}

static int32_t measure_b(const lw_weights *b, const lw_quant *a) {
  return lw_has_one_sum(a, b) && !b->quant.rotation ? lw_largest_squared_norm(b) : 0;
}

#endif

static void lay_out(lw_weights *b, const lw_quant *a) {
  const size_t longest = dot_longest_span(b->dtype);
  lw_lay_out_qpanels(b, a->group ? LW_MIN(a->group / LW_QBLOCK, longest) : longest,
                     dot_bias(b->dtype), !a->group);
}

static void pack_b(const lw_weights *b, const lw_cpu *cpu, const lw_tensor *const *sources,
                   size_t first, size_t count, void *panel) {
  if (b->quant.rotation)
    lw_pack_rotated(b, sources[0], first, count, panel);
  else
    lw_pack_qpanel(b, cpu, sources, first, count, panel);
}

static lw_blocking block(const lw_gemm *gemm) {
  const lw_weights *b = &gemm->parts[0].b;
  const size_t element_size = dot_element_size(b->dtype), span = b->span_qblocks * LW_QBLOCK;
  lw_blocking blocking = {.ukernel = multiply,
                          .kc = LW_MAX(gemm->plan.cpu->l2_bytes / 4 / (NC * element_size), span),
                          .k_unit = span,
                          .mc = LW_MAX_MC,
                          .least_m = 4 * DOT_MR,
                          .nc = NC,
                          .n_unit = NR,
                          .prefetch_k = LW_QBLOCK,
                          .task_work = 1 << 18,
                          .whole_tiles = true,
                          .unpack_b = unpack,
                          .unpacked_size = element_size + 1};
  const bool is_gemv = gemm->plan.m <= LW_GEMV_ROWS;
  if (is_gemv) blocking = lw_block_qpanel_gemv(gemm, lw_integer_gemv, lw_reads_one_stream(gemm));
  blocking.pack_a = lw_quantize_a;
  blocking.a_row_bytes = a_row_bytes(b, element_size);
  // Tall inputs, such as the windows of a convolution, would not stay in the cache.
  blocking.packs_by_block = b->quant.rotation && !is_gemv && gemm->plan.m > 4 * gemm->plan.n;
  const bool one_sum = !is_gemv && lw_gemm_has_one_sum(gemm);
  if (one_sum && element_size == 1) {
    blocking.ukernel = multiply_whole_k;
    blocking.kc = b->padded_k;
    blocking.unpack_b = NULL;
  }
#ifdef DOT_SPLITS_OUTLIERS
  if (one_sum && b->quant.rotation) {
    blocking.ukernel = lw_multiply_bounded;
    blocking.kc = b->padded_k;
    blocking.prefetch_k = BOUNDED_K;
    blocking.a_row_bytes = bounded_row_bytes(b);
    blocking.unpack_b = NULL;
  } else if (one_sum) {
    blocking.ukernel = multiply_split_or_whole;
    blocking.n_unit = NC; // whose panels share the walk over the outliers
    blocking.pack_a = lw_quantize_and_split;
    blocking.a_row_bytes += lw_outlier_row_bytes(b->k);
    blocking.unpack_b = unpack_unless_split;
  }
#endif
  return blocking;
}

const lw_gemm_kernel LW_TIER_SYMBOL(lw_integer_kernels) = {
    .name = "integer_" LW_TIER_NAME,
    .family = LW_GEMM_integer,
    .a = LW_I8,
    .mr = DOT_MR,
    .nr = NR,
    .kr = LW_QUAD,
    .lay_out = lay_out,
    .pack_b = pack_b,
    .block = block,
    .range = lw_range_of,
    .quantize_a = lw_quantize_a,
#ifdef DOT_SPLITS_OUTLIERS
    .measure_b = measure_b,
#endif
};
