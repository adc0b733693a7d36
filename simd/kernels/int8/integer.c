// Products of quantized weights and int8 activations. Each span is summed exactly in integers, and
// then scaled and added to a float total.
#include "simd/kernels/int8/panel.h"

enum { MAX_SUMS = LW_MAX(DOT_TILE_ROWS, DOT_CHAINS) };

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
  const uint8_t *weights, *input;
  size_t span; // times the tile's rows
  uintptr_t ahead;
} cursor;

// The integer products of one span, of `packed` weights or of unpacked ones.
LW_INLINE void multiply_span(lw_dtype format, int rows, bool packed, size_t steps,
                             const int32_t *starts, cursor *at, vi32 products[][VECTORS]) {
  const int chains = rows == 1 ? DOT_CHAINS : 1;
  const size_t row_bytes = LW_STEP * dot_element_size(format);
  const size_t step_bytes = packed ? lw_step_bytes(format, WIDTH) : WIDTH * row_bytes;
  dot_sum sums[MAX_SUMS][VECTORS];
  LW_UNROLL
  for (int i = 0; i < rows * chains; i++)
    sums[i][0] = sums[i][1] = dot_begin(i < rows ? starts[at->span + i] : 0);
  do {
    if (packed)
      prefetch_after(at->weights, step_bytes);
    else
      __builtin_prefetch((const void *)at->ahead, 0, 2);
    LW_UNROLL
    for (int slice = 0; slice < step_slices(format); slice++) {
      vi32 weights[VECTORS];
      LW_UNROLL
      for (int v = 0; v < VECTORS; v++) {
        weights[v] =
            packed ? load_slice(format, at->weights, slice, v) : load_plane(at->weights, slice, v);
      }
      LW_UNROLL
      for (int row = 0; row < rows; row++) {
        dot_sum *sum = sums[row + slice % chains];
        LW_UNROLL
        for (int v = 0; v < VECTORS; v++)
          sum[v] = dot_add(format, sum[v], weights[v], at->input + row * row_bytes, slice);
      }
    }
    at->weights += step_bytes;
    at->input += rows * row_bytes;
    at->ahead += LINE;
  } while (--steps);
  LW_UNROLL
  for (int i = 0; i < rows * chains; i++) {
    LW_UNROLL
    for (int v = 0; v < VECTORS; v++) {
      const vi32 sum = dot_end(format, sums[i][v]);
      products[i % rows][v] = i < rows ? sum : vi32_add(products[0][v], sum);
    }
  }
}

// What a span's product needs besides the weights' scale.
enum { PLAIN = 0, ZERO_POINTS = 1, SPAN_SCALES = 2 };

static int extras_of(const lw_code_layout *layout, const lw_input_tile *tile) {
  return (layout->asymmetric ? ZERO_POINTS : 0) | (tile->scales ? SPAN_SCALES : 0);
}

LW_INLINE vf32 add_scaled(int extras, const lw_input_tile *tile, size_t index, vi32 product,
                          vf32 scale, vf32 zero, vf32 total) {
  vf32 x = vf32_from_i32(product);
  if (extras & ZERO_POINTS) x = vf32_fnma(zero, vf32_set(tile->sums[index]), x);
  if (extras & SPAN_SCALES) x = vf32_mul(x, vf32_set(tile->scales[index]));
  return vf32_fma(x, scale, total);
}

// A panel starts with its columns' sums, by which the row's zero point counts.
LW_INLINE vf32 finish_total(const lw_input_tile *tile, size_t row, const void *panel, size_t vector,
                            vf32 total) {
  if (!tile->scales) {
    const vf32 weights = vf32_load((const float *)panel + vector * LW_LANES);
    total = vf32_fnma(vf32_set(tile->row_zeros[row]), weights, total);
  }
  return vf32_mul(total, vf32_set(tile->row_scales[row]));
}

// Few rows.

LW_INLINE void stream_panel(lw_dtype format, int rows, const lw_code_layout *layout,
                            const lw_input_tile *tile, const uint8_t *panel, float *sums) {
  const int extras = extras_of(layout, tile);
  cursor at = {.weights = lw_panel_group(layout, panel, 0), .input = tile->steps};
  vf32 totals[LW_STREAMED_ROWS][VECTORS];
  for (int row = 0; row < rows; row++) totals[row][0] = totals[row][1] = vf32_zero();
  prefetch_after(panel, WIDTH * sizeof(float));
  for (size_t group = 0; group < layout->groups; group++) {
    const uint8_t *group_start = at.weights;
    prefetch_after(group_start, WIDTH * sizeof(float));
    at.weights += layout->header_bytes;
    for (size_t span = 0; span < layout->group_spans; span++, at.span += rows) {
      vi32 products[LW_STREAMED_ROWS][VECTORS];
      multiply_span(format, rows, true, layout->span_steps, tile->starts, &at, products);
      const group_header header = load_header(layout, group_start);
      LW_UNROLL
      for (int i = 0; i < rows * VECTORS; i++) {
        const int row = i / VECTORS, v = i % VECTORS;
        totals[row][v] = add_scaled(extras, tile, at.span + row, products[row][v], header.scales[v],
                                    header.zeros[v], totals[row][v]);
      }
    }
  }
  LW_UNROLL
  for (size_t i = 0; i < (size_t)rows * VECTORS; i++) {
    const size_t row = i / VECTORS, v = i % VECTORS;
    vf32_store(sums + row * LW_STRIP + v * LW_LANES,
               finish_total(tile, row, panel, v, totals[row][v]));
  }
}

LW_INLINE void stream_rows(int rows, const lw_code_layout *layout, const lw_input_tile *tile,
                           const uint8_t *panel, size_t count, float *sums) {
  for (; count > 0; count--, panel += layout->panel_bytes, sums += WIDTH) {
    if (layout->format == LW_I4)
      stream_panel(LW_I4, rows, layout, tile, panel, sums);
    else if (layout->format == LW_I8)
      stream_panel(LW_I8, rows, layout, tile, panel, sums);
    else
      stream_panel(LW_FP6_E2M3, rows, layout, tile, panel, sums);
  }
}

EACH_STREAMED_COUNT(DEFINE_STREAM)

// Many rows.

LW_INLINE void unpack_as(lw_dtype format, const lw_code_layout *layout, const lw_piece *piece) {
  const size_t steps = layout->span_steps;
  const uint8_t *group = lw_panel_group(layout, piece->panel, piece->first / layout->group_spans);
  size_t span = piece->first % layout->group_spans;
  uint8_t *to = piece->unpacked;
  for (size_t left = piece->count; left > 0; left--) {
    *(group_header *)to = load_header(layout, group);
    to += sizeof(group_header);
    const uint8_t *step = group + layout->header_bytes + span * layout->span_bytes;
    for (size_t i = 0; i < steps; i++, step += lw_step_bytes(format, WIDTH)) {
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

static void unpack(const lw_code_layout *layout, const lw_piece *piece) {
  if (layout->format == LW_I4)
    unpack_as(LW_I4, layout, piece);
  else if (layout->format == LW_I8)
    unpack_as(LW_I8, layout, piece);
  else
    unpack_as(LW_FP6_E2M3, layout, piece);
}

// The integer sums fill the registers, so the totals stay in memory.
LW_INLINE void add_span(int extras, int rows, const lw_input_tile *tile, size_t span,
                        const group_header *header, vi32 products[][VECTORS], float *sums) {
  LW_UNROLL
  for (size_t v = 0; v < VECTORS; v++) {
    const vf32 scale = header->scales[v], zero = header->zeros[v];
    LW_UNROLL
    for (size_t row = 0; row < (size_t)rows; row++) {
      float *total = sums + row * LW_STRIP + v * LW_LANES;
      vf32_store(total, add_scaled(extras, tile, span + row, products[row][v], scale, zero,
                                   vf32_load(total)));
    }
  }
}

LW_INLINE void multiply_as(lw_dtype format, int rows, const lw_code_layout *layout,
                           const lw_input_tile *shared_tile, const lw_piece *piece, float *sums) {
  const lw_input_tile tile = *shared_tile;
  const int extras = extras_of(layout, &tile);
  const size_t steps = layout->span_steps;
  const size_t skipped = piece->first * steps * rows * LW_STEP * dot_element_size(format);
  cursor at = {piece->unpacked, (const uint8_t *)tile.steps + skipped, piece->first * rows,
               piece->ahead};
  for (size_t left = piece->count; left > 0; left--, at.span += rows) {
    const group_header *header = (const group_header *)at.weights;
    at.weights += sizeof *header;
    vi32 products[DOT_TILE_ROWS][VECTORS];
    multiply_span(format, rows, false, steps, tile.starts, &at, products);
    if (extras == PLAIN)
      add_span(PLAIN, rows, &tile, at.span, header, products, sums);
    else if (extras == SPAN_SCALES)
      add_span(SPAN_SCALES, rows, &tile, at.span, header, products, sums);
    else if (extras == ZERO_POINTS)
      add_span(ZERO_POINTS, rows, &tile, at.span, header, products, sums);
    else
      add_span(ZERO_POINTS | SPAN_SCALES, rows, &tile, at.span, header, products, sums);
  }
}

// Once unpacked, formats differ only where the instruction set sums them differently.
LW_INLINE void multiply_rows(int rows, const lw_code_layout *layout, const lw_input_tile *tile,
                             const lw_piece *piece, float *sums) {
  const lw_dtype format = layout->format;
  if (rows > DOT_TILE_ROWS) return;
  for (size_t i = 0; piece->first == 0 && i < (size_t)rows * VECTORS; i++)
    vf32_store(sums + i / VECTORS * LW_STRIP + i % VECTORS * LW_LANES, vf32_zero());
  if (format == LW_I4 && dot_longest_span(LW_I4) != dot_longest_span(LW_I8))
    multiply_as(LW_I4, rows, layout, tile, piece, sums);
  else if (format == LW_FP6_E2M3 && dot_element_size(LW_FP6_E2M3) != dot_element_size(LW_I8))
    multiply_as(LW_FP6_E2M3, rows, layout, tile, piece, sums);
  else
    multiply_as(LW_I8, rows, layout, tile, piece, sums);
}

#define DEFINE_MULTIPLY(rows)                                                                      \
  static void multiply_##rows(const lw_code_layout *layout, const lw_input_tile *tile,             \
                              const lw_piece *piece, float *sums) {                                \
    multiply_rows(rows, layout, tile, piece, sums);                                                \
  }
#define NAME_MULTIPLY(rows) multiply_##rows,
EACH_TILE_COUNT(DEFINE_MULTIPLY)

static void multiply(const lw_code_layout *layout, const lw_input_tile *tile, const lw_piece *piece,
                     float *sums) {
  static __typeof__(multiply) *const by_rows[] = {EACH_TILE_COUNT(NAME_MULTIPLY)};
  const size_t rows = tile->rows;
  by_rows[rows - 1](layout, tile, piece, sums);
  if (piece->first + piece->count < lw_layout_spans(layout)) return;
  const lw_input_tile input = *tile;
  const void *panel = piece->panel;
  for (size_t row = 0; row < rows; row++) {
    for (size_t v = 0; v < VECTORS; v++) {
      float *total = sums + row * LW_STRIP + v * LW_LANES;
      vf32_store(total, finish_total(&input, row, panel, v, vf32_load(total)));
    }
  }
}

const lw_integer_kernels LW_ISA_SYMBOL(lw_integer_kernels) = {
    .name = "integer_" LW_ISA_NAME,
    .tile_rows = DOT_TILE_ROWS,
    .style = style,
    .stream = {EACH_STREAMED_COUNT(NAME_STREAM)},
    .unpack = unpack,
    .multiply = multiply};
