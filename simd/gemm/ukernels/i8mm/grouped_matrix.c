// SMMLA where scales change along K. A tile has only six rows, so that both a span's sums and the
// float totals stay in registers.
#include "simd/gemm/ukernels/arm_matrix/operands.h"

enum { ROW_PAIRS = 3, ROWS = ROW_PAIRS * ROW_GROUP };

// In the order of the sums. One for each span follows a strip's values.
typedef struct span_header {
  vf32 scales[COLUMN_PAIRS], zeros[COLUMN_PAIRS];
} span_header;

LW_INLINE span_header *headers_at(const lw_gemm_tile *tile, size_t column) {
  return (span_header *)(strip_at(tile, column) + tile->run_length * STRIP);
}

LW_INLINE void repeat_pairs(const vf32 columns[VECTORS], vf32 pairs[COLUMN_PAIRS]) {
  for (size_t v = 0; v < VECTORS; v++) {
    vi32 x[ROW_GROUP] = {vf32_bits(columns[v]), vf32_bits(columns[v])};
    interleave(x);
    for (size_t i = 0; i < ROW_GROUP; i++) pairs[2 * v + i] = vf32_of_bits(x[i]);
  }
}

static void unpack(const lw_gemm_tile *tile) {
  lw_unpack_strips(tile);
  const lw_weights b = *tile->weights;
  const size_t length = b.span_qblocks * LW_QBLOCK, first = tile->k / length;
  const size_t end = first + tile->run_length / length;
  for (size_t column = 0; column < tile->n; column += STRIP) {
    const uint8_t *panel = panel_at(tile, column);
    span_header *to = headers_at(tile, column);
    for (size_t span = first; span < end; span++, to++) {
      const group_header header = load_header(&b, lw_panel_group(&b, panel, span / b.group_spans));
      repeat_pairs(header.scales, to->scales);
      if (b.quant.has_zero) repeat_pairs(header.zeros, to->zeros);
    }
  }
}

// A number for each of two rows, in the order of the sums.
LW_INLINE vf32 load_by_row(const float *pair) {
  const vf32 x = vcombine_f32(vld1_f32(pair), vdup_n_f32(0));
  return vzip1q_f32(x, x);
}

// As add_scaled. `index` is that of the span's first row.
LW_INLINE void add_span(int row_pairs, int extras, const a_tile *a, size_t index,
                        const span_header *header, vi32 acc[][COLUMN_PAIRS],
                        vi32 totals[][COLUMN_PAIRS]) {
  LW_UNROLL
  for (int r = 0; r < row_pairs; r++, index += ROW_GROUP) {
    LW_UNROLL
    for (int c = 0; c < COLUMN_PAIRS; c++) {
      vf32 x = vf32_from_i32(acc[r][c]);
      if (extras & ZERO_POINTS) x = vf32_fnma(header->zeros[c], load_by_row(a->sums + index), x);
      if (extras & SPAN_SCALES) x = vf32_mul(x, load_by_row(a->scales + index));
      ORDERED("fmla %0.4s, %1.4s, %2.4s" : "+w"(totals[r][c]) : "w"(x), "w"(header->scales[c]));
    }
    if (extras) forget_loads();
  }
  forget_loads();
}

LW_INLINE void multiply_strip(int row_pairs, int extras, size_t qblocks, const lw_gemm_tile *tile,
                              const a_tile *a, size_t column) {
  const size_t rows = (size_t)row_pairs * ROW_GROUP, length = qblocks * LW_QBLOCK;
  float *to = tile->acc + column;
  vi32 totals[ROW_PAIRS][COLUMN_PAIRS] = {0};
  LW_UNROLL
  for (int r = 0; r < row_pairs; r++)
    if (tile->k) load_row_pair(to + r * ROW_GROUP * NC, NC, totals[r]);
  position at = position_of(tile, column, packed_a(tile) + tile->k * rows, strip_at(tile, column));
  const span_header *header = headers_at(tile, column), *end = header + tile->run_length / length;
  for (size_t index = tile->k / length * rows; header < end; header++, index += rows) {
    vi32 acc[ROW_PAIRS][COLUMN_PAIRS];
    LW_UNROLL
    for (int i = 0; i < row_pairs * COLUMN_PAIRS; i++)
      ORDERED("movi %0.2d, #0" : "=w"(acc[i / COLUMN_PAIRS][i % COLUMN_PAIRS]));
    if (__builtin_constant_p(qblocks) && qblocks == 2) {
      smmla_qblock(row_pairs, &at, acc);
      smmla_qblock(row_pairs, &at, acc);
    } else {
      size_t left = qblocks;
      do smmla_qblock(row_pairs, &at, acc);
      while (--left);
    }
    add_span(row_pairs, extras, a, index, header, acc, totals);
  }
  LW_UNROLL
  for (int r = 0; r < row_pairs; r++) store_row_pair(to + r * ROW_GROUP * NC, NC, totals[r]);
}

// Whole tiles of the common schemes have code of their own, with no tests between spans.
LW_INLINE void multiply_rows(int row_pairs, const lw_gemm_tile *tile) {
  const a_tile a = quantized_tile_of(tile);
  const int extras = extras_of(tile->weights, &a);
  const size_t qblocks = tile->weights->span_qblocks;
  const bool whole = row_pairs == ROW_PAIRS;
  for (size_t column = 0; column < tile->n; column += STRIP) {
    if (whole && qblocks == 2 && extras == PLAIN)
      multiply_strip(row_pairs, PLAIN, 2, tile, &a, column);
    else if (whole && qblocks == 2 && extras == SPAN_SCALES)
      multiply_strip(row_pairs, SPAN_SCALES, 2, tile, &a, column);
    else if (extras == PLAIN)
      multiply_strip(row_pairs, PLAIN, qblocks, tile, &a, column);
    else if (extras == SPAN_SCALES)
      multiply_strip(row_pairs, SPAN_SCALES, qblocks, tile, &a, column);
    else if (extras == ZERO_POINTS)
      multiply_strip(row_pairs, ZERO_POINTS, qblocks, tile, &a, column);
    else
      multiply_strip(row_pairs, ZERO_POINTS | SPAN_SCALES, qblocks, tile, &a, column);
    if (tile->last)
      finish_panel(TOTALS, tile->weights, a, panel_at(tile, column), tile->acc + column, NC);
  }
}

static void multiply_two(const lw_gemm_tile *tile) { multiply_rows(1, tile); }
static void multiply_four(const lw_gemm_tile *tile) { multiply_rows(2, tile); }
static void multiply_six(const lw_gemm_tile *tile) { multiply_rows(3, tile); }

static void multiply(const lw_gemm_tile *tile) {
  LW_ASSERT(tile->m >= 1 && tile->m <= ROWS && tile->acc_stride == NC);
  static lw_ukernel *const by_row_pairs[] = {multiply_two, multiply_four, multiply_six};
  by_row_pairs[(tile->m - 1) / ROW_GROUP](tile);
}

// So short a tile reads B faster than the second-level cache delivers, so a piece fits the first.
static lw_blocking block(const lw_gemm *gemm) {
  _Static_assert(sizeof(span_header) <= STRIP * LW_QBLOCK, "a header is no larger than a span");
  const lw_weights *b = &gemm->parts[0].b;
  const size_t span = b->span_qblocks * LW_QBLOCK;
  return (lw_blocking){.ukernel = multiply,
                       .kc = LW_MAX(gemm->plan.cpu->l1_bytes / 2 / NC, span),
                       .k_unit = span,
                       .mc = LW_MAX_MC / ROWS * ROWS,
                       .least_m = 8 * ROWS,
                       .nc = NC,
                       .n_unit = STRIP,
                       .prefetch_k = LW_QBLOCK,
                       .task_work = TASK_WORK,
                       .pack_a = lw_quantize_interleaved,
                       .a_row_bytes = a_row_bytes(b, 1),
                       .whole_tiles = true,
                       .pads_rows = true,
                       .unpack_b = unpack,
                       .unpacked_size = 2};
}

const lw_gemm_kernel LW_TIER_SYMBOL(lw_grouped_matrix_kernels) = MATRIX_KERNEL(grouped_matrix,
                                                                               ROWS);
