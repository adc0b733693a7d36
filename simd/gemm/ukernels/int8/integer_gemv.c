// Few rows of int8 activations. There are up to four accumulators for each vector: one row of four
// panels, two of two, or four of one. Where memory prefers one stream, a row takes one panel.
#include "simd/gemm/ukernels/int8/integer.h"

enum { LONE_LEAD = LW_LONE_STREAM_LEAD - PREFETCH_DISTANCE };

// `back` is how far the cursor has moved since the group's header.
LW_INLINE void add_gemv_span(shape s, int extras, lw_dtype scale_dtype, const gemv_job *job,
                             const cursor *at, size_t back, dot_sum acc[][VECTORS],
                             vf32 totals[][VECTORS]) {
  LW_UNROLL
  for (int panel = 0; panel < s.panels; panel++) {
    const group_header header =
        load_header_as(job->b, scale_dtype, extras & ZERO_POINTS, at->weights[panel] - back);
    LW_UNROLL
    for (int i = 0; i < s.rows * VECTORS; i++) {
      const int row = i / VECTORS, v = i % VECTORS, sum = panel * s.rows + row;
      totals[sum][v] =
          add_scaled(extras, &job->tile, at->span + row, dot_end(s.format, acc[sum][v]),
                     header.scales[v], header.zeros[v], totals[sum][v]);
    }
  }
}

LW_INLINE bool has_fp8_scales(shape s, const lw_weights *b) {
  return LW_PANELS_HOLD_FP8_SCALES && s.format == LW_I4 && b->quant.scale_dtype == LW_FP8_E4M3FN;
}

// A lone stream in short spans, with every test and stride known. The fewer instructions wait for
// memory, the further ahead the core asks for it.
LW_INLINE void gemv_short_spans(shape s, lw_dtype scale_dtype, size_t qblocks, size_t group_spans,
                                const gemv_job *job, cursor at, vf32 totals[][VECTORS]) {
  const lw_weights b = {.scale_unit = job->b->scale_unit};
  const a_tile tile = job->tile;
  const size_t header_bytes = NR * (scale_dtype == LW_BF16 ? 2 : 1);
  vf32 own[VECTORS] = {vf32_zero(), vf32_zero()};
  for (size_t left = job->b->groups; left > 0; left--) {
    prefetch_further(at.weights[0], s.lead, header_bytes);
    const group_header header = load_header_as(&b, scale_dtype, false, at.weights[0]);
    at.weights[0] += header_bytes;
    for (size_t span = 0; span < group_spans; span++, at.span++) {
      dot_sum acc[1][VECTORS];
      multiply_span(s, qblocks, tile.starts, &at, acc);
      LW_UNROLL
      for (int v = 0; v < VECTORS; v++)
        own[v] = add_scaled(SPAN_SCALES, &tile, at.span, dot_end(s.format, acc[0][v]),
                            header.scales[v], header.zeros[v], own[v]);
    }
  }
  memcpy(totals, own, sizeof own);
}

// The layouts that the quantizer's recipes have. Returns false for any other.
LW_INLINE bool gemv_usual_spans(shape s, lw_dtype scale_dtype, const gemv_job *job, cursor at,
                                vf32 totals[][VECTORS]) {
  const size_t qblocks = job->b->span_qblocks, group_spans = job->b->group_spans;
  if (qblocks == 2 && group_spans == 1)
    gemv_short_spans(s, scale_dtype, 2, 1, job, at, totals);
  else if (qblocks == 2)
    gemv_short_spans(s, scale_dtype, 2, group_spans, job, at, totals);
  else if (qblocks == 4)
    gemv_short_spans(s, scale_dtype, 4, group_spans, job, at, totals);
  return qblocks == 2 || qblocks == 4;
}

LW_INLINE void gemv_depth(shape s, const gemv_job *job, cursor at, vf32 totals[][VECTORS]) {
  const lw_weights b = *job->b;
  const int32_t *starts = job->tile.starts;
  const int extras = extras_of(&b, &job->tile);
  if (s.lead && s.format != LW_I8 && extras == SPAN_SCALES) {
    if (has_fp8_scales(s, &b) && gemv_usual_spans(s, LW_FP8_E4M3FN, job, at, totals)) return;
    if (b.quant.scale_dtype == LW_BF16 && gemv_usual_spans(s, LW_BF16, job, at, totals)) return;
  }
  for (size_t left = b.groups; left > 0; left--) {
    LW_UNROLL
    for (int panel = 0; panel < s.panels; panel++) {
      prefetch_further(at.weights[panel], s.lead, NR * sizeof(float));
      at.weights[panel] += b.header_bytes;
    }
    for (size_t back = b.header_bytes; back < b.group_bytes; at.span += s.rows) {
      dot_sum acc[LW_GEMV_ROWS][VECTORS];
      multiply_span(s, b.span_qblocks, starts, &at, acc);
      back += b.span_bytes;
      // The commonest cases are spared the tests.
      if (extras == PLAIN && b.quant.scale_dtype == LW_F32)
        add_gemv_span(s, PLAIN, LW_F32, job, &at, back, acc, totals);
      else if (extras == PLAIN && b.quant.scale_dtype == LW_BF16)
        add_gemv_span(s, PLAIN, LW_BF16, job, &at, back, acc, totals);
      else if (extras == SPAN_SCALES && b.quant.scale_dtype == LW_BF16)
        add_gemv_span(s, SPAN_SCALES, LW_BF16, job, &at, back, acc, totals);
      else if (extras == SPAN_SCALES && has_fp8_scales(s, &b))
        add_gemv_span(s, SPAN_SCALES, LW_FP8_E4M3FN, job, &at, back, acc, totals);
      else if (extras == SPAN_SCALES &&
               b.quant.scale_dtype == (s.format == LW_FP6_E2M3 ? LW_E8M0 : LW_F32))
        add_gemv_span(s, SPAN_SCALES, s.format == LW_FP6_E2M3 ? LW_E8M0 : LW_F32, job, &at, back,
                      acc, totals);
      else
        add_gemv_span(s, extras, b.quant.scale_dtype, job, &at, back, acc, totals);
    }
  }
}

LW_INLINE void gemv_as(lw_dtype format, int rows, bool alone, const gemv_job *job) {
  // Five and six bits need the registers for unpacking.
  const int most = format != LW_I4 && format != LW_I8 && LW_LANES < 16 ? 2 : LW_GEMV_ROWS;
  const shape s = {format, rows, alone ? 1 : LW_MAX(most / rows, 1), true, alone ? LONE_LEAD : 0};
  const size_t panel_bytes = job->b->panel_bytes;
  for (size_t turn = 0; turn * s.panels < job->count; turn++) {
    cursor at = {.input = job->tile.values};
    LW_UNROLL
    for (int panel = 0; panel < s.panels; panel++) {
      const uint8_t *start = job->panels + gemv_panel(job, s.panels, panel, turn) * panel_bytes;
      if (job->b->sums_bytes) prefetch_further(start, s.lead, NR * sizeof(float));
      at.weights[panel] = lw_panel_group(job->b, start, 0);
    }
    vf32 totals[LW_GEMV_ROWS][VECTORS];
    for (int i = 0; i < rows * s.panels; i++) totals[i][0] = totals[i][1] = vf32_zero();
    keep_in_memory(totals);
    gemv_depth(s, job, at, totals);
    for (size_t i = 0; i < (size_t)rows * s.panels * VECTORS; i++) {
      const size_t sum = i / VECTORS, v = i % VECTORS, row = sum % rows;
      const size_t index = gemv_panel(job, s.panels, sum / rows, turn);
      vf32_store(
          job->acc + row * job->acc_stride + index * NR + v * LW_LANES,
          finish_total(&job->tile, row, job->panels + index * panel_bytes, v, totals[sum][v]));
    }
  }
}

LW_INLINE void gemv_rows(int rows, bool alone, const gemv_job *job) {
  WITH_DOT_FORMAT(job->b->dtype, gemv_as, rows, alone, job);
}

static void gemv_one(const gemv_job *job) { gemv_rows(1, false, job); }
static void gemv_two(const gemv_job *job) { gemv_rows(2, false, job); }
static void gemv_four(const gemv_job *job) { gemv_rows(4, false, job); }

static void gemv_one_stream(const gemv_job *job) { gemv_rows(1, true, job); }

void lw_integer_gemv(const lw_gemm_tile *tile) {
  LW_ASSERT(tile->m >= 1 && tile->m <= LW_GEMV_ROWS && tile->k == 0 && tile->last);
  static void (*const by_rows[])(const gemv_job *) = {gemv_one, gemv_two, gemv_four};
  const gemv_job job = gemv_job_of(tile, dot_element_size(tile->weights->dtype));
  if (lw_reads_one_stream(tile->gemm))
    gemv_one_stream(&job);
  else
    by_rows[job.tile.rows / 2](&job);
}
