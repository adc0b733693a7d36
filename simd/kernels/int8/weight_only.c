// Products of quantized weights and float activations.
//
// An integer code becomes a float fastest from the top of its lane, where it has gained a power of
// two. The activations, or the scales, are made smaller by as much.
#include "simd/kernels/int8/panel.h"

enum { QUAD = LW_STEP / LW_QUADS, LONGEST_SPAN = 32, MAX_SUMS = 4 };

LW_INLINE float gain(lw_dtype format) {
  if (format == LW_FP6_E3M2) return 1;
  return format == LW_I8 ? 0x1p24f : format == LW_I4 ? 0x1p28f : 0x1p27f;
}

// Each value times 2^-100, as a sign, the low five bits of an fp32 exponent, and two of mantissa.
LW_INLINE vi32 load_e3m2_floats(const uint8_t *step, int quad, int vector) {
  static const uint8_t floats[32] = {0,   92,  96,  98,  100, 101, 102, 103, 104, 105, 106,
                                     107, 108, 109, 110, 111, 112, 113, 114, 115, 116, 117,
                                     118, 119, 120, 121, 122, 123, 124, 125, 126, 127};
  const fp6_quad codes = load_fp6_quad(step, quad, vector);
  return vi32_or(bytes_look_up(floats, codes.magnitudes), bytes_keep(codes.signs, 0x80));
}

LW_INLINE vi32 load_quad(lw_dtype format, const uint8_t *step, int quad, int vector) {
  if (format == LW_I8) return load_plane(step, quad, vector);
  if (format == LW_FP6_E2M3) return load_e2m3_units(step, quad, vector);
  if (format == LW_FP6_E3M2) return load_e3m2_floats(step, quad, vector);
  const vi32 plane = load_plane(step, quad / 2, vector);
  return bytes_keep(quad % 2 ? plane : vi32_shift_left(plane, 4), 0xF0);
}

// One byte of each lane, moved to the top with zeros below it.
LW_INLINE vi32 raise_byte(vi32 quad, int byte) {
  if (byte == 0) return vi32_shift_left(quad, 24);
  if (byte == 3) return vi32_and(quad, vi32_set((int32_t)0xFF000000));
  int32_t indices[LW_LANES];
  LW_UNROLL
  for (int lane = 0; lane < LW_LANES; lane++)
    indices[lane] = (lane % 4 * 4 + byte) << 24 | 0x808080;
  return bytes_shuffle(quad, vi32_load(indices));
}

// The weight at position `k` of a step, times the gain, without its scale.
LW_INLINE vf32 load_weight(lw_dtype format, bool asymmetric, const uint8_t *step, int k, int vector,
                           vf32 gained_zero) {
  const vi32 raised = raise_byte(load_quad(format, step, k / QUAD, vector), k % QUAD);
  if (format == LW_FP6_E3M2) {
    const vi32 bits = vi32_and(vi32_shift_right(raised, 3), vi32_set((int32_t)0x8FFFFFFF));
    return vf32_mul(vf32_of_bits(bits), vf32_set(0x1p100f));
  }
  return asymmetric ? vf32_sub(vf32_from_i32(raised), gained_zero) : vf32_from_i32(raised);
}

// Calls `function(format, asymmetric, ...)` with constants for the layout's.
#define WITH_FORMAT(function, layout, ...)                                                         \
  do {                                                                                             \
    const lw_dtype format = (layout)->format;                                                      \
    if (format == LW_FP6_E2M3)                                                                     \
      function(LW_FP6_E2M3, false, layout, __VA_ARGS__);                                           \
    else if (format == LW_FP6_E3M2)                                                                \
      function(LW_FP6_E3M2, false, layout, __VA_ARGS__);                                           \
    else if (format == LW_I4 && (layout)->asymmetric)                                              \
      function(LW_I4, true, layout, __VA_ARGS__);                                                  \
    else if (format == LW_I4)                                                                      \
      function(LW_I4, false, layout, __VA_ARGS__);                                                 \
    else if ((layout)->asymmetric)                                                                 \
      function(LW_I8, true, layout, __VA_ARGS__);                                                  \
    else                                                                                           \
      function(LW_I8, false, layout, __VA_ARGS__);                                                 \
  } while (0)

// Few rows.

static void prepare(const lw_code_layout *layout, const lw_input_row *row,
                    const lw_input_tile *tile) {
  const vf32 loss = vf32_set(1 / gain(layout->format));
  const size_t steps = layout->group_spans * layout->span_steps;
  float *to = (float *)tile->steps + row->index * LW_STEP;
  for (size_t group = 0; group < layout->groups; group++) {
    row_walk walk = walk_group(layout, group);
    for (size_t step = 0; step < steps; step++, to += tile->rows * LW_STEP) {
      vf32 x[STEP_VECTORS];
      load_input_step(&walk, row->dtype, row->data, x);
      for (size_t i = 0; i < STEP_VECTORS; i++) vf32_store(to + i * LW_LANES, vf32_mul(x[i], loss));
    }
  }
}

// Adds one span's products to the totals, and moves both operands past it.
LW_INLINE void stream_span(lw_dtype format, bool asymmetric, int rows, size_t steps,
                           const group_header *header, const uint8_t **weights, const float **input,
                           vf32 totals[][VECTORS]) {
  // Enough sums to hide the latency of a multiply-add.
  const int chains = rows == 1 ? (LW_VECTOR_REGISTERS > 16 ? 4 : 3) : rows == 2 ? 2 : 1;
  vf32 sums[MAX_SUMS][VECTORS], zeros[VECTORS];
  for (int v = 0; v < VECTORS; v++) zeros[v] = vf32_mul(header->zeros[v], vf32_set(gain(format)));
  for (int i = 0; i < rows * chains; i++) sums[i][0] = sums[i][1] = vf32_zero();
  do {
    prefetch_after(*weights, lw_step_bytes(format, WIDTH));
    LW_UNROLL
    for (int i = 0; i < LW_STEP * VECTORS; i++) {
      const int k = i / VECTORS, v = i % VECTORS;
      const vf32 weight = load_weight(format, asymmetric, *weights, k, v, zeros[v]);
      LW_UNROLL
      for (int row = 0; row < rows; row++) {
        vf32 *sum = &sums[k % chains * rows + row][v];
        *sum = vf32_fma(weight, vf32_set((*input)[row * LW_STEP + k]), *sum);
      }
    }
    *weights += lw_step_bytes(format, WIDTH);
    *input += (size_t)rows * LW_STEP;
  } while (--steps);
  LW_UNROLL
  for (int i = 0; i < rows * VECTORS; i++) {
    const int row = i / VECTORS, v = i % VECTORS;
    vf32 sum = sums[row][v];
    for (int chain = 1; chain < chains; chain++) sum = vf32_add(sum, sums[chain * rows + row][v]);
    totals[row][v] = vf32_fma(sum, header->scales[v], totals[row][v]);
  }
}

LW_INLINE void stream_panel(lw_dtype format, bool asymmetric, const lw_code_layout *layout,
                            int rows, const float *input, const uint8_t *panel, float *sums) {
  const uint8_t *weights = lw_panel_group(layout, panel, 0);
  vf32 totals[LW_STREAMED_ROWS][VECTORS];
  for (int row = 0; row < rows; row++) totals[row][0] = totals[row][1] = vf32_zero();
  for (size_t group = 0; group < layout->groups; group++) {
    const group_header header = load_header(layout, weights);
    prefetch_after(weights, WIDTH * sizeof(float));
    weights += layout->header_bytes;
    for (size_t span = 0; span < layout->group_spans; span++)
      stream_span(format, asymmetric, rows, layout->span_steps, &header, &weights, &input, totals);
  }
  for (size_t row = 0; row < (size_t)rows; row++)
    for (size_t v = 0; v < VECTORS; v++)
      vf32_store(sums + row * LW_STRIP + v * LW_LANES, totals[row][v]);
}

LW_INLINE void stream_rows(int rows, const lw_code_layout *layout, const lw_input_tile *tile,
                           const uint8_t *panel, size_t count, float *sums) {
  for (; count > 0; count--, panel += layout->panel_bytes, sums += WIDTH)
    WITH_FORMAT(stream_panel, layout, rows, tile->steps, panel, sums);
}

EACH_STREAMED_COUNT(DEFINE_STREAM)

// Many rows.

LW_INLINE void dequantize_step(lw_dtype format, bool asymmetric, const group_header *header,
                               const uint8_t *restrict step, float *restrict to, size_t stride) {
  LW_UNROLL
  for (int i = 0; i < LW_STEP * VECTORS; i++) {
    const int k = i / VECTORS, v = i % VECTORS;
    const vf32 weight = load_weight(format, asymmetric, step, k, v, header->zeros[v]);
    vf32_store(to + k * stride + (size_t)v * LW_LANES, vf32_mul(weight, header->scales[v]));
  }
}

LW_INLINE void dequantize_as(lw_dtype format, bool asymmetric, const lw_code_layout *layout,
                             const void *panel, size_t k, size_t end, float *to, size_t stride) {
  const size_t step_bytes = lw_step_bytes(format, WIDTH);
  for (size_t group = k / layout->group; k < end; group++) {
    const uint8_t *step = lw_panel_group(layout, panel, group);
    group_header header = load_header(layout, step);
    for (int v = 0; v < VECTORS; v++) {
      header.scales[v] = vf32_mul(header.scales[v], vf32_set(1 / gain(format)));
      header.zeros[v] = vf32_mul(header.zeros[v], vf32_set(gain(format)));
    }
    step += layout->header_bytes + (k - group * layout->group) / LW_STEP * step_bytes;
    for (const size_t stop = LW_MIN((group + 1) * layout->group, end); k < stop;) {
      const size_t count = LW_MIN(stop - k, LW_STEP);
      const bool whole = count == LW_STEP;
      float spare[LW_STEP][WIDTH];
      prefetch_after(step, step_bytes);
      dequantize_step(format, asymmetric, &header, step, whole ? to : spare[0],
                      whole ? stride : WIDTH);
      for (size_t i = 0; !whole && i < count; i++) memcpy(to + i * stride, spare[i], sizeof *spare);
      step += step_bytes;
      to += count * stride;
      k += count;
    }
  }
}

static void dequantize(const lw_code_layout *layout, const void *panel, size_t k, size_t depth,
                       float *weights, size_t stride) {
  WITH_FORMAT(dequantize_as, layout, panel, k, k + depth, weights, stride);
}

const lw_weight_only_kernels LW_ISA_SYMBOL(lw_weight_only_kernels) = {
    .name = "weight_only_" LW_ISA_NAME,
    .style = {WIDTH, LONGEST_SPAN, 0},
    .prepare = prepare,
    .stream = {EACH_STREAMED_COUNT(NAME_STREAM)},
    .dequantize = dequantize};
