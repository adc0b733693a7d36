// Products of quantized weights and int8 activations. Each span is summed exactly in integers, and
// then scaled and added to a float total.
#include "base/assert.h"
#include "simd/gemm/ukernels/int8/panel.h"

static lw_dot_style style(lw_dtype format) {
  return (lw_dot_style){{WIDTH, dot_longest_span(format), dot_bias(format)},
                        dot_element_size(format)};
}

LW_INLINE int step_slices(lw_dtype format) { return LW_QUADS * (int)dot_element_size(format); }

LW_INLINE vi32 load_quad(lw_dtype format, const uint8_t *step, int quad, int vector) {
  if (format == LW_I8) return load_plane(step, quad, vector);
  if (format == LW_I4) {
    const vi32 plane = load_plane(step, quad / 2, vector);
    return quad % 2 ? bytes_high_nibbles(plane) : bytes_keep(plane, 15);
  }
  return bytes_add(load_e2m3_units(step, quad, vector), bytes_set((uint8_t)dot_bias(format)));
}

LW_INLINE vi32 load_slice(lw_dtype format, const uint8_t *step, int slice, int vector) {
  const int parts = (int)dot_element_size(format);
  return dot_slice(format, load_quad(format, step, slice / parts, vector), slice % parts);
}

// Where a kernel has got to, in both operands.
typedef struct cursor {
  const uint8_t *weights[LW_GEMV_ROWS], *input;
  size_t span; // times the tile's rows
  uintptr_t prefetch;
} cursor;

typedef struct shape {
  lw_dtype format;
  int rows, panels;
  bool packed; // or else the weights are a piece, unpacked
} shape;

LW_INLINE void multiply_slice(shape s, const uint8_t *step, const uint8_t *input, int slice,
                              dot_sum acc[][VECTORS]) {
  vi32 weights[VECTORS];
  LW_UNROLL
  for (int v = 0; v < VECTORS; v++)
    weights[v] = s.packed ? load_slice(s.format, step, slice, v) : load_plane(step, slice, v);
  LW_UNROLL
  for (int i = 0; i < s.rows * VECTORS; i++) {
    const int row = i / VECTORS, v = i % VECTORS;
    const uint8_t *codes = input + (size_t)row * LW_QBLOCK * dot_element_size(s.format);
    acc[row][v] = dot_add(s.format, acc[row][v], weights[v], codes, slice);
  }
}

LW_INLINE void multiply_step(shape s, cursor *at, dot_sum acc[][VECTORS]) {
  const size_t row_bytes = LW_QBLOCK * dot_element_size(s.format);
  const size_t step_bytes = s.packed ? lw_qblock_bytes(s.format, WIDTH) : WIDTH * row_bytes;
  if (!s.packed) __builtin_prefetch((const void *)at->prefetch, 0, 2);
  // Slices go in pairs, which share their loads.
  LW_UNROLL
  for (int i = 0; i < step_slices(s.format) / 2 * s.panels; i++) {
    const int slice = i / s.panels * 2, panel = i % s.panels;
    if (s.packed && slice == 0) prefetch_after(at->weights[panel], step_bytes);
    multiply_slice(s, at->weights[panel], at->input, slice, &acc[panel * s.rows]);
    multiply_slice(s, at->weights[panel], at->input, slice + 1, &acc[panel * s.rows]);
    if (s.packed && panel == s.panels - 1) forget_loads();
  }
  LW_UNROLL
  for (int panel = 0; panel < s.panels; panel++) at->weights[panel] += step_bytes;
  at->input += s.rows * row_bytes;
  at->prefetch += LINE;
}

// The integer sums of one span: those of each panel's rows in turn.
LW_INLINE void multiply_span(shape s, size_t steps, const int32_t *starts, cursor *at,
                             dot_sum acc[][VECTORS]) {
  LW_UNROLL
  for (int i = 0; i < s.rows * s.panels; i++)
    acc[i][0] = acc[i][1] = dot_begin(starts[at->span + i % s.rows]);
  if (__builtin_constant_p(steps) && steps == 2) {
    multiply_step(s, at, acc);
    multiply_step(s, at, acc);
    return;
  }
  do multiply_step(s, at, acc);
  while (--steps);
}

// What a span's product needs besides the weights' scale.
enum { PLAIN = 0, ZERO_POINTS = 1, SPAN_SCALES = 2 };

static int extras_of(const lw_qpanel_layout *layout, const lw_input_tile *tile) {
  return (layout->asymmetric ? ZERO_POINTS : 0) | (tile->scales ? SPAN_SCALES : 0);
}

LW_INLINE vf32 add_scaled(int extras, const lw_input_tile *tile, size_t index, vi32 product,
                          vf32 scale, vf32 zero, vf32 total) {
  vf32 x = vf32_from_i32(product);
  if (extras & ZERO_POINTS) x = vf32_fnma(zero, vf32_set(tile->acc[index]), x);
  if (extras & SPAN_SCALES) x = vf32_mul(x, vf32_set(tile->scales[index]));
  return vf32_fma(x, scale, total);
}

// A panel starts with its columns' sums, by which the row's zero point counts.
LW_INLINE vf32 finish_by_row(const lw_input_tile *tile, size_t row, const void *panel,
                             size_t vector, vf32 total) {
  const vf32 weights = vf32_load((const float *)panel + vector * LW_LANES);
  total = vf32_fnma(vf32_set(tile->row_zeros[row]), weights, total);
  return vf32_mul(total, vf32_set(tile->row_scales[row]));
}

LW_INLINE vf32 finish_total(const lw_input_tile *tile, size_t row, const void *panel, size_t vector,
                            vf32 total) {
  if (tile->scales) return vf32_mul(total, vf32_set(tile->row_scales[row]));
  return finish_by_row(tile, row, panel, vector, total);
}

// Few rows. Up to four sums of each vector: one row of four panels, two of two, or four of one.

// `back` is how far the cursor has moved since the group's header.
LW_INLINE void add_gemv_span(shape s, int extras, lw_dtype scale_dtype, const lw_gemv_job *job,
                             const cursor *at, size_t back, dot_sum acc[][VECTORS],
                             vf32 totals[][VECTORS]) {
  LW_UNROLL
  for (int panel = 0; panel < s.panels; panel++) {
    const group_header header =
        load_header_as(scale_dtype, extras & ZERO_POINTS, at->weights[panel] - back);
    LW_UNROLL
    for (int i = 0; i < s.rows * VECTORS; i++) {
      const int row = i / VECTORS, v = i % VECTORS, sum = panel * s.rows + row;
      totals[sum][v] = add_scaled(extras, job->tile, at->span + row, dot_end(s.format, acc[sum][v]),
                                  header.scales[v], header.zeros[v], totals[sum][v]);
    }
  }
}

LW_INLINE void gemv_depth(shape s, const lw_gemv_job *job, cursor at, vf32 totals[][VECTORS]) {
  const lw_qpanel_layout layout = *job->layout;
  const int32_t *starts = job->tile->starts;
  const int extras = extras_of(&layout, job->tile);
  for (size_t left = layout.groups; left > 0; left--) {
    LW_UNROLL
    for (int panel = 0; panel < s.panels; panel++) {
      prefetch_after(at.weights[panel], WIDTH * sizeof(float));
      at.weights[panel] += layout.header_bytes;
    }
    for (size_t back = layout.header_bytes; back < layout.group_bytes; at.span += s.rows) {
      dot_sum acc[LW_GEMV_ROWS][VECTORS];
      multiply_span(s, layout.span_qblocks, starts, &at, acc);
      back += layout.span_bytes;
      // The commonest cases are spared the tests.
      if (extras == PLAIN && layout.scale_dtype == LW_F32)
        add_gemv_span(s, PLAIN, LW_F32, job, &at, back, acc, totals);
      else if (extras == PLAIN && layout.scale_dtype == LW_BF16)
        add_gemv_span(s, PLAIN, LW_BF16, job, &at, back, acc, totals);
      else if (extras == SPAN_SCALES &&
               layout.scale_dtype == (s.format == LW_FP6_E2M3 ? LW_E8M0 : LW_F32))
        add_gemv_span(s, SPAN_SCALES, s.format == LW_FP6_E2M3 ? LW_E8M0 : LW_F32, job, &at, back,
                      acc, totals);
      else
        add_gemv_span(s, extras, layout.scale_dtype, job, &at, back, acc, totals);
    }
  }
}

LW_INLINE void gemv_as(lw_dtype format, int rows, const lw_gemv_job *job) {
  // FP6 needs the registers for unpacking.
  const int most = format == LW_FP6_E2M3 && LW_LANES < 16 ? 2 : LW_GEMV_ROWS;
  const shape s = {format, rows, LW_MAX(most / rows, 1), true};
  const size_t panel_bytes = job->layout->panel_bytes;
  for (size_t turn = 0; turn * s.panels < job->count; turn++) {
    cursor at = {.input = job->tile->steps};
    LW_UNROLL
    for (int panel = 0; panel < s.panels; panel++) {
      const uint8_t *start = job->panels + gemv_panel(job, s.panels, panel, turn) * panel_bytes;
      prefetch_after(start, WIDTH * sizeof(float));
      at.weights[panel] = lw_panel_group(job->layout, start, 0);
    }
    vf32 totals[LW_GEMV_ROWS][VECTORS];
    for (int i = 0; i < rows * s.panels; i++) totals[i][0] = totals[i][1] = vf32_zero();
    keep_in_memory(totals);
    gemv_depth(s, job, at, totals);
    for (size_t i = 0; i < (size_t)rows * s.panels * VECTORS; i++) {
      const size_t sum = i / VECTORS, v = i % VECTORS, row = sum % rows;
      const size_t index = gemv_panel(job, s.panels, sum / rows, turn);
      vf32_store(
          job->acc + (row * job->count + index) * WIDTH + v * LW_LANES,
          finish_total(job->tile, row, job->panels + index * panel_bytes, v, totals[sum][v]));
    }
  }
}

LW_INLINE void gemv_rows(int rows, const lw_gemv_job *job) {
  if (job->layout->format == LW_I4)
    gemv_as(LW_I4, rows, job);
  else if (job->layout->format == LW_I8)
    gemv_as(LW_I8, rows, job);
  else
    gemv_as(LW_FP6_E2M3, rows, job);
}

static void gemv_one(const lw_gemv_job *job) { gemv_rows(1, job); }
static void gemv_two(const lw_gemv_job *job) { gemv_rows(2, job); }
static void gemv_four(const lw_gemv_job *job) { gemv_rows(4, job); }

// Many rows.

LW_INLINE void unpack_as(lw_dtype format, const lw_qpanel_layout *layout, const lw_piece *piece) {
  const size_t steps = layout->span_qblocks;
  const uint8_t *group = lw_panel_group(layout, piece->panel, piece->first / layout->group_spans);
  size_t span = piece->first % layout->group_spans;
  uint8_t *to = piece->unpacked;
  for (size_t left = piece->count; left > 0; left--) {
    *(group_header *)to = load_header(layout, group);
    to += sizeof(group_header);
    const uint8_t *step = group + layout->header_bytes + span * layout->span_bytes;
    for (size_t i = 0; i < steps; i++, step += lw_qblock_bytes(format, WIDTH)) {
      // Every load comes before any store, so that the slices share them.
      vi32 slices[2 * LW_QUADS * VECTORS];
      const int count = step_slices(format) * VECTORS;
      LW_UNROLL
      for (int j = 0; j < count; j++)
        slices[j] = load_slice(format, step, j / VECTORS, j % VECTORS);
      LW_UNROLL
      for (int j = 0; j < count; j++, to += VECTOR_BYTES) bytes_store(to, slices[j]);
    }
    if (++span < layout->group_spans) continue;
    span = 0;
    group += layout->group_bytes;
  }
}

static void unpack(const lw_qpanel_layout *layout, const lw_piece *piece) {
  LW_ASSERT(layout->format != LW_FP6_E3M2 &&
            piece->first + piece->count <= lw_layout_spans(layout));
  if (layout->format == LW_I4)
    unpack_as(LW_I4, layout, piece);
  else if (layout->format == LW_I8)
    unpack_as(LW_I8, layout, piece);
  else
    unpack_as(LW_FP6_E2M3, layout, piece);
}

// The integer sums fill the registers, so the totals stay in memory.
LW_INLINE void multiply_spans(shape s, int extras, size_t steps, const lw_input_tile *shared_tile,
                              const lw_piece *piece, float *totals) {
  const lw_input_tile tile = *shared_tile;
  const size_t skipped = piece->first * steps * s.rows * LW_QBLOCK * dot_element_size(s.format);
  cursor at = {{piece->unpacked},
               (const uint8_t *)tile.steps + skipped,
               piece->first * s.rows,
               piece->prefetch};
  for (size_t left = piece->count; left > 0; left--, at.span += s.rows) {
    const group_header *header = (const group_header *)at.weights[0];
    at.weights[0] += sizeof *header;
    dot_sum acc[DOT_MR][VECTORS];
    multiply_span(s, steps, tile.starts, &at, acc);
    LW_UNROLL
    for (size_t v = 0; v < VECTORS; v++) {
      forget_loads();
      const vf32 scale = header->scales[v], zero = header->zeros[v];
      LW_UNROLL
      for (size_t row = 0; row < (size_t)s.rows; row++) {
        float *total = totals + row * LW_STRIP + v * LW_LANES;
        vf32_store(total, add_scaled(extras, &tile, at.span + row, dot_end(s.format, acc[row][v]),
                                     scale, zero, vf32_load(total)));
      }
    }
  }
}

// Whole tiles of the common schemes have code of their own, with no tests between spans.
LW_INLINE void multiply_as(lw_dtype format, int rows, const lw_qpanel_layout *layout,
                           const lw_input_tile *tile, const lw_piece *piece, float *acc) {
  const shape s = {format, rows, 1, false};
  const int extras = extras_of(layout, tile);
  const size_t steps = layout->span_qblocks;
  const bool whole = rows == DOT_MR;
  if (whole && steps == 2 && extras == SPAN_SCALES)
    multiply_spans(s, SPAN_SCALES, 2, tile, piece, acc);
  else if (whole && steps == 2 && extras == PLAIN && format != LW_FP6_E2M3)
    multiply_spans(s, PLAIN, 2, tile, piece, acc);
  else if (whole && extras == PLAIN && format == LW_I8)
    multiply_spans(s, PLAIN, steps, tile, piece, acc);
  else
    multiply_spans(s, extras, steps, tile, piece, acc);
}

// Once unpacked, formats differ only where the instruction set sums them differently.
LW_INLINE void multiply_rows(int rows, const lw_qpanel_layout *layout, const lw_input_tile *tile,
                             const lw_piece *piece, float *acc) {
  const lw_dtype format = layout->format;
  if (rows > DOT_MR) return;
  for (size_t i = 0; piece->first == 0 && i < (size_t)rows * VECTORS; i++)
    vf32_store(acc + i / VECTORS * LW_STRIP + i % VECTORS * LW_LANES, vf32_zero());
  if (format == LW_I4 && dot_longest_span(LW_I4) != dot_longest_span(LW_I8))
    multiply_as(LW_I4, rows, layout, tile, piece, acc);
  else if (format == LW_FP6_E2M3 && dot_element_size(LW_FP6_E2M3) != dot_element_size(LW_I8))
    multiply_as(LW_FP6_E2M3, rows, layout, tile, piece, acc);
  else
    multiply_as(LW_I8, rows, layout, tile, piece, acc);
}

LW_INLINE void multiply_whole_rows(int rows, const lw_qpanel_layout *layout,
                                   const lw_input_tile *shared_tile, const lw_piece *piece,
                                   float *totals) {
  if (rows > DOT_MR || dot_element_size(LW_I8) != 1) return;
  const lw_input_tile tile = *shared_tile;
  const uint8_t *group = lw_panel_group(layout, piece->panel, 0);
  int32_t starts[DOT_MR] = {0};
  for (size_t span = 0; span < layout->group_spans; span++) {
    for (int row = 0; row < rows; row++) starts[row] += tile.starts[span * rows + row];
  }
  cursor at = {{group + layout->header_bytes}, tile.steps, 0, piece->prefetch};
  dot_sum acc[DOT_MR][VECTORS];
  multiply_span((shape){LW_I8, rows, 1, false}, lw_layout_qblocks(layout), starts, &at, acc);
  // Through memory, or GCC spills the sums in every step to make room for what follows.
  LW_UNROLL
  for (size_t i = 0; i < (size_t)rows * VECTORS; i++)
    vf32_store(totals + i / VECTORS * LW_STRIP + i % VECTORS * LW_LANES,
               vf32_from_i32(dot_end(LW_I8, acc[i / VECTORS][i % VECTORS])));
}

// Each count of rows has a function of its own: in one with all the others, GCC allocates its
// registers badly.
#define EACH_TILE_COUNT(X) X(1) X(2) X(3) X(4) X(5) X(6) X(7) X(8) X(9) X(10) X(11) X(12)
#define DEFINE_MULTIPLY(rows)                                                                      \
  static void multiply_##rows(const lw_qpanel_layout *layout, const lw_input_tile *tile,           \
                              const lw_piece *piece, float *acc) {                                 \
    multiply_rows(rows, layout, tile, piece, acc);                                                 \
  }                                                                                                \
  static void multiply_whole_##rows(const lw_qpanel_layout *layout, const lw_input_tile *tile,     \
                                    const lw_piece *piece, float *acc) {                           \
    multiply_whole_rows(rows, layout, tile, piece, acc);                                           \
  }
#define NAME_MULTIPLY_WHOLE(rows) multiply_whole_##rows,
#define NAME_MULTIPLY(rows) multiply_##rows,
EACH_TILE_COUNT(DEFINE_MULTIPLY)

static void multiply(const lw_qpanel_layout *layout, const lw_input_tile *tile,
                     const lw_piece *piece, float *acc) {
  static __typeof__(multiply) *const by_rows[] = {EACH_TILE_COUNT(NAME_MULTIPLY)};
  const size_t rows = tile->rows;
  by_rows[rows - 1](layout, tile, piece, acc);
  if (piece->first + piece->count < lw_layout_spans(layout)) return;
  const lw_input_tile input = *tile;
  const void *panel = piece->panel;
  for (size_t row = 0; row < rows; row++) {
    for (size_t v = 0; v < VECTORS; v++) {
      float *total = acc + row * LW_STRIP + v * LW_LANES;
      vf32_store(total, finish_total(&input, row, panel, v, vf32_load(total)));
    }
  }
}

static void multiply_whole(const lw_qpanel_layout *layout, const lw_input_tile *tile,
                           const lw_piece *piece, float *acc) {
  LW_ASSERT(lw_accumulates_whole_k(layout, style(layout->format).element_size));
  static __typeof__(multiply) *const by_rows[] = {EACH_TILE_COUNT(NAME_MULTIPLY_WHOLE)};
  by_rows[tile->rows - 1](layout, tile, piece, acc);
  const lw_input_tile input = *tile;
  const void *panel = piece->panel;
  const group_header header = load_header(layout, lw_panel_group(layout, panel, 0));
  for (size_t row = 0; row < input.rows; row++) {
    for (size_t v = 0; v < VECTORS; v++) {
      float *total = acc + row * LW_STRIP + v * LW_LANES;
      vf32_store(total, finish_by_row(&input, row, panel, v,
                                      vf32_mul(vf32_load(total), header.scales[v])));
    }
  }
}

const lw_integer_kernels LW_TIER_SYMBOL(lw_integer_kernels) = {
    .name = "integer_" LW_TIER_NAME,
    .mr = DOT_MR,
    .style = style,
    .stream = {gemv_one, gemv_two, gemv_four},
    .unpack = unpack,
    .multiply = multiply,
    .multiply_whole = multiply_whole};
