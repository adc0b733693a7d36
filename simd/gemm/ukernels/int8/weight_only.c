// Products of quantized weights and float activations.
//
// An integer code becomes a float fastest from the top of its lane, where it has gained a power of
// two. The activations, or the scales, are made smaller by as much.
#include "base/assert.h"
#include "simd/gemm/ukernels/int8/panel.h"

enum { QUAD = LW_QBLOCK / LW_QUADS, LONGEST_SPAN = 32, SUMS = 4, MAX_PANELS = 2 };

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
  return vi32_or(bytes_look_up(floats, false, codes.magnitudes), bytes_keep(codes.signs, 0x80));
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

// One weight of a quad, times the gain, without its scale.
LW_INLINE vf32 weight_in(lw_dtype format, bool asymmetric, vi32 quad, int byte, vf32 gained_zero) {
  const vi32 raised = raise_byte(quad, byte);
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

static void prepare(const lw_qpanel_layout *layout, const lw_input_row *row,
                    const lw_input_tile *tile) {
  const vf32 loss = vf32_set(1 / gain(layout->format));
  const size_t steps = layout->group_spans * layout->span_qblocks;
  float *to = (float *)tile->steps + row->index * LW_QBLOCK;
  for (size_t group = 0; group < layout->groups; group++) {
    row_walk walk = walk_group(layout, group);
    for (size_t step = 0; step < steps; step++, to += tile->rows * LW_QBLOCK) {
      vf32 x[QBLOCK_VECTORS];
      load_input_qblock(&walk, row->dtype, row->data, x);
      for (size_t i = 0; i < QBLOCK_VECTORS; i++)
        vf32_store(to + i * LW_LANES, vf32_mul(x[i], loss));
    }
  }
}

// One row takes two panels at a time.
typedef struct shape {
  lw_dtype format;
  bool asymmetric;
  int rows, panels;
} shape;

// Where registers allow, even and odd positions are summed apart, to hide the latency.
LW_INLINE int chains(shape s) { return LW_VECTOR_REGISTERS > 16 ? SUMS / (s.rows * s.panels) : 1; }

// A quad of one row's inputs. NEON holds them in a register, and multiplies by one lane at a time.
// The products go in order and in place, or compilers unpack many weights first, and spill them.
#ifdef LW_ISA_NEON
typedef vf32 inputs;
LW_INLINE inputs load_inputs(const float *at) { return vf32_load(at); }
LW_INLINE vf32 add_product(vf32 sum, vf32 weight, inputs x, int k) {
  return vf32_fma_lane(weight, x, k, sum);
}
#else
typedef const float *inputs;
LW_INLINE inputs load_inputs(const float *at) { return at; }
LW_INLINE vf32 add_product(vf32 sum, vf32 weight, inputs x, int k) {
#ifdef LW_ISA_AVX2
  __asm__ volatile("vfmadd231ps %2, %1, %0" : "+x"(sum) : "x"(weight), "x"(vf32_set(x[k])));
  return sum;
#else
  return vf32_fma(weight, vf32_set(x[k]), sum);
#endif
}
#endif

LW_INLINE void gemv_quad(shape s, const uint8_t *step, int quad, const vf32 *zeros,
                         const float *input, vf32 acc[][VECTORS]) {
  const int cells = s.rows * s.panels;
  const vi32 codes[VECTORS] = {load_quad(s.format, step, quad, 0),
                               load_quad(s.format, step, quad, 1)};
  inputs x[LW_GEMV_ROWS];
  LW_UNROLL
  for (int row = 0; row < s.rows; row++)
    x[row] = load_inputs(&input[row * LW_QBLOCK + quad * QUAD]);
  LW_UNROLL
  for (int i = 0; i < QUAD * VECTORS; i++) {
    const int k = i / VECTORS, v = i % VECTORS;
    const vf32 weight = weight_in(s.format, s.asymmetric, codes[v], k, zeros[v]);
    LW_UNROLL
    for (int row = 0; row < s.rows; row++) {
      vf32 *sum = &acc[k % chains(s) * cells + row][v];
      *sum = add_product(*sum, weight, x[row], k);
    }
  }
}

// Adds the products of the span at `offset` in each group to the totals.
LW_INLINE void gemv_span(shape s, const lw_qpanel_layout *layout, const uint8_t *const *groups,
                         size_t offset, const float *input, vf32 totals[][VECTORS]) {
  const size_t step_bytes = lw_qblock_bytes(s.format, WIDTH), end = offset + layout->span_bytes;
  const int cells = s.rows * s.panels;
  vf32 acc[SUMS][VECTORS] = {0}, zeros[MAX_PANELS][VECTORS] = {0};
  for (int i = 0; s.asymmetric && i < s.panels * VECTORS; i++) {
    const group_header header = load_header_as(layout->scale_dtype, true, groups[i / VECTORS]);
    zeros[i / VECTORS][i % VECTORS] = vf32_mul(header.zeros[i % VECTORS], vf32_set(gain(s.format)));
  }
  do {
    LW_UNROLL
    for (int i = 0; i < LW_QUADS * s.panels; i++) {
      const int quad = i / s.panels, panel = i % s.panels;
      if (quad == 0) prefetch_after(groups[panel] + offset, step_bytes);
      gemv_quad(s, groups[panel] + offset, quad, zeros[panel], input, &acc[panel * s.rows]);
      if (panel == s.panels - 1) forget_loads();
    }
    input += (size_t)s.rows * LW_QBLOCK;
  } while ((offset += step_bytes) < end);
  LW_UNROLL
  for (int cell = 0; cell < cells; cell++) {
    const group_header header = load_header_as(layout->scale_dtype, false, groups[cell / s.rows]);
    LW_UNROLL
    for (int v = 0; v < VECTORS; v++) {
      const vf32 sum = chains(s) > 1 ? vf32_add(acc[cell][v], acc[cell + cells][v]) : acc[cell][v];
      totals[cell][v] = vf32_fma(sum, header.scales[v], totals[cell][v]);
    }
  }
}

LW_INLINE void gemv_turn(lw_dtype format, bool asymmetric, const lw_qpanel_layout *layout, int rows,
                         const lw_gemv_job *job, size_t turn) {
  const shape s = {format, asymmetric, rows, rows == 1 ? MAX_PANELS : 1};
  const uint8_t *groups[MAX_PANELS];
  for (int panel = 0; panel < s.panels; panel++) {
    const size_t index = gemv_panel(job, s.panels, panel, turn);
    groups[panel] = lw_panel_group(layout, job->panels + index * layout->panel_bytes, 0);
  }
  const float *input = job->tile->steps;
  vf32 totals[SUMS][VECTORS];
  for (int i = 0; i < rows * s.panels; i++) totals[i][0] = totals[i][1] = vf32_zero();
  keep_in_memory(totals);
  for (size_t left = layout->groups; left > 0; left--) {
    for (int panel = 0; panel < s.panels; panel++)
      prefetch_after(groups[panel], WIDTH * sizeof(float));
    for (size_t at = layout->header_bytes; at < layout->group_bytes; at += layout->span_bytes) {
      gemv_span(s, layout, groups, at, input, totals);
      input += layout->span_qblocks * rows * LW_QBLOCK;
    }
    for (int panel = 0; panel < s.panels; panel++) groups[panel] += layout->group_bytes;
  }
  for (size_t i = 0; i < (size_t)rows * s.panels * VECTORS; i++) {
    const size_t cell = i / VECTORS, v = i % VECTORS;
    const size_t index = gemv_panel(job, s.panels, cell / rows, turn);
    vf32_store(job->acc + (cell % rows * job->count + index) * WIDTH + v * LW_LANES,
               totals[cell][v]);
  }
}

LW_INLINE void gemv_rows(int rows, const lw_gemv_job *job) {
  const lw_qpanel_layout layout = *job->layout;
  for (size_t turn = 0; turn * (rows == 1 ? MAX_PANELS : 1) < job->count; turn++)
    WITH_FORMAT(gemv_turn, &layout, rows, job, turn);
}

static void gemv_one(const lw_gemv_job *job) { gemv_rows(1, job); }
static void gemv_two(const lw_gemv_job *job) { gemv_rows(2, job); }
static void gemv_four(const lw_gemv_job *job) { gemv_rows(4, job); }

// Many rows.

LW_INLINE void dequantize_step(lw_dtype format, bool asymmetric, const group_header *header,
                               const uint8_t *restrict step, float *restrict to, size_t stride) {
  LW_UNROLL
  for (int i = 0; i < LW_QBLOCK * VECTORS; i++) {
    const int k = i / VECTORS, v = i % VECTORS;
    const vi32 quad = load_quad(format, step, k / QUAD, v);
    const vf32 weight = weight_in(format, asymmetric, quad, k % QUAD, header->zeros[v]);
    vf32_store(to + k * stride + (size_t)v * LW_LANES, vf32_mul(weight, header->scales[v]));
  }
}

LW_INLINE void dequantize_as(lw_dtype format, bool asymmetric, const lw_qpanel_layout *layout,
                             const void *panel, size_t k, size_t end, float *to, size_t stride) {
  const size_t step_bytes = lw_qblock_bytes(format, WIDTH);
  for (size_t group = k / layout->group; k < end; group++) {
    const uint8_t *step = lw_panel_group(layout, panel, group);
    group_header header = load_header(layout, step);
    for (int v = 0; v < VECTORS; v++) {
      header.scales[v] = vf32_mul(header.scales[v], vf32_set(1 / gain(format)));
      header.zeros[v] = vf32_mul(header.zeros[v], vf32_set(gain(format)));
    }
    step += layout->header_bytes + (k - group * layout->group) / LW_QBLOCK * step_bytes;
    for (const size_t stop = LW_MIN((group + 1) * layout->group, end); k < stop;) {
      const size_t count = LW_MIN(stop - k, LW_QBLOCK);
      const bool whole = count == LW_QBLOCK;
      float spare[LW_QBLOCK][WIDTH];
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

static void dequantize(const lw_qpanel_layout *layout, const void *panel, size_t k, size_t depth,
                       float *weights, size_t stride) {
  LW_ASSERT(k % layout->group % LW_QBLOCK == 0 && k + depth <= layout->depth);
  WITH_FORMAT(dequantize_as, layout, panel, k, k + depth, weights, stride);
}

const lw_weight_only_kernels LW_TIER_SYMBOL(lw_weight_only_kernels) = {
    .name = "weight_only_" LW_TIER_NAME,
    .style = {WIDTH, LONGEST_SPAN, 0},
    .prepare = prepare,
    .stream = {gemv_one, gemv_two, gemv_four},
    .dequantize = dequantize};
