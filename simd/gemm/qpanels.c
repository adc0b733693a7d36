#include "simd/gemm/qpanels.h"

#include "base/assert.h"
#include "base/quantized_values.h"

enum { QUAD = LW_QBLOCK / LW_QUADS, FP6_PLANES = 3 };

// Padding is wasted work, and so is ending a span, at about a third of a step.
static size_t cheapest_span(size_t steps, size_t longest) {
  size_t best = 1;
  for (size_t span = 2; span <= longest; span++) {
    if (lw_divide_up(steps, span) * (3 * span + 1) < lw_divide_up(steps, best) * (3 * best + 1))
      best = span;
  }
  return best;
}

void lw_lay_out_qpanels(lw_qpanel_layout *layout, lw_qpanel_style style) {
  const size_t steps = lw_divide_up(layout->group, LW_QBLOCK);
  layout->width = style.width;
  layout->bias = style.bias;
  layout->panels = lw_divide_up(layout->columns, style.width);
  layout->groups = lw_divide_up(layout->depth, layout->group);
  layout->span_qblocks = cheapest_span(steps, style.longest_span);
  layout->group_spans = lw_divide_up(steps, layout->span_qblocks);
  layout->scale_bytes = style.width * lw_dtype_size(layout->scale_dtype);
  layout->header_bytes = layout->scale_bytes + (layout->asymmetric ? style.width : 0);
  layout->span_bytes = layout->span_qblocks * lw_qblock_bytes(layout->format, style.width);
  layout->group_bytes = layout->header_bytes + layout->group_spans * layout->span_bytes;
  layout->panel_bytes = style.width * sizeof(float) + layout->groups * layout->group_bytes;
}

// Packing.

// This file is built for the baseline CPU, whose vectors the compiler finds by itself.
typedef uint32_t quads __attribute__((vector_size(LW_QBLOCK)));
#define SPECIALIZED static inline __attribute__((always_inline))
#define EACH_BYTE(byte) (0x01010101U * (byte))

// Moves four fields of `bits` each into the bytes of a lane, and drops what lies above them.
SPECIALIZED quads spread(quads x, int bits) {
  const uint32_t pair = (1U << 2 * bits) - 1, one = ((1U << bits) - 1) * 0x10001;
  x = (x & pair) | (x >> 2 * bits & pair) << 16;
  return (x & one) | (x >> bits & one) << 8;
}

// Up to a step of codes, then zeros. Each has a byte, with its sign not extended.
SPECIALIZED quads read_codes(int bits, const void *data, size_t first, size_t count) {
  quads x = {0};
  const uint8_t *at = (const uint8_t *)data + first * bits / 8;
  if (count < LW_QBLOCK || first * bits % 8) {
    for (size_t i = 0; i < count; i++)
      x[i / QUAD] |= lw_load_field(data, bits, first + i) << i % QUAD * 8;
    return x;
  }
  if (bits == 8) return memcpy(&x, at, sizeof x), x;
  uint64_t low, high; // which overlap
  memcpy(&low, at, sizeof low);
  memcpy(&high, at + LW_QBLOCK * bits / 8 - sizeof high, sizeof high);
  high >>= 64 - 2 * QUAD * bits;
  return spread((quads){(uint32_t)low, (uint32_t)(low >> QUAD * bits), (uint32_t)high,
                        (uint32_t)(high >> QUAD * bits)},
                bits);
}

// `values` has that of each FP6 code, in units.
SPECIALIZED int32_t sum_codes(int bits, const int16_t *values, quads x) {
  if (bits == 6) {
    int32_t sum = 0;
    uint8_t codes[LW_QBLOCK];
    memcpy(codes, &x, sizeof x);
#pragma GCC unroll 16
    for (int i = 0; i < LW_QBLOCK; i++) sum += values[codes[i]];
    return sum;
  }
  const int32_t sign = 1 << (bits - 1);
  x ^= EACH_BYTE(sign);
  x = (x & 0xFF00FF) + (x >> 8 & 0xFF00FF);
  const uint32_t halves = x[0] + x[1] + x[2] + x[3];
  return (int32_t)(halves * 0x10001 >> 16) - LW_QBLOCK * sign;
}

// `lane` is the column's place in the step's first plane.
SPECIALIZED void write_step(int bits, int32_t bias, quads x, uint8_t *lane, size_t plane_bytes) {
  // The bias is zero or the sign bit's weight, so adding it flips that bit.
  if (bits != 6) x ^= EACH_BYTE(bias);
  if (bits == 4) x = (quads){x[0] | x[1] << 4, x[2] | x[3] << 4};
  if (bits == 6) {
    const quads last = {x[FP6_PLANES], x[FP6_PLANES] >> 2, x[FP6_PLANES] >> 4};
    x = (x & EACH_BYTE(31)) | (x & EACH_BYTE(32)) << 2 | (last & EACH_BYTE(3)) << 5;
  }
#pragma GCC unroll 4
  for (int i = 0; i < bits / 2; i++) memcpy(lane + i * plane_bytes, &(uint32_t){x[i]}, QUAD);
}

// One column's codes in one group.
typedef struct run {
  const lw_tensor *codes;
  size_t first, count;
  const int16_t *fp6_values;
  uint8_t *lane;
} run;

SPECIALIZED int64_t pack_run_as(int bits, const lw_qpanel_layout *layout, run r) {
  static const uint32_t signs[LW_QUADS] = {EACH_BYTE(128), EACH_BYTE(128), EACH_BYTE(128),
                                           EACH_BYTE(128)};
  const size_t plane_bytes = layout->width * QUAD;
  const int32_t bias = layout->bias;
  const void *data = r.codes->data;
  const bool is_unsigned = r.codes->dtype == LW_U8;
  int64_t sum = 0;
  for (size_t done = 0; done < r.count; done += LW_QBLOCK, r.lane += bits / 2 * plane_bytes) {
    const size_t count = LW_MIN(r.count - done, LW_QBLOCK);
    quads x = read_codes(bits, data, r.first + done, count);
    if (bits == 8 && is_unsigned) x ^= read_codes(8, signs, 0, count);
    sum += sum_codes(bits, r.fp6_values, x);
    write_step(bits, bias, x, r.lane, plane_bytes);
  }
  return sum;
}

// Returns the sum of the codes.
static int64_t pack_run(const lw_qpanel_layout *layout, const run *r) {
  if (layout->format == LW_I4) return pack_run_as(4, layout, *r);
  return layout->format == LW_I8 ? pack_run_as(8, layout, *r) : pack_run_as(6, layout, *r);
}

static double pack_scale(const lw_qpanel_layout *layout, const lw_code_source *source, size_t block,
                         uint8_t *header, size_t lane) {
  const lw_tensor *scales = source->scales;
  if (layout->scale_dtype == LW_E8M0) {
    header[lane] = ((const uint8_t *)scales->data)[block];
    return lw_e8m0_to_f32(header[lane]);
  }
  const float scale =
      scales->dtype == layout->scale_dtype && source->levels == 1
          ? lw_load_f32(scales->data, scales->dtype, (ptrdiff_t)block)
          : (float)(lw_load_number(scales->data, scales->dtype, (ptrdiff_t)block) / source->levels);
  lw_store_f32(header, layout->scale_dtype, (ptrdiff_t)lane, scale);
  return scale;
}

void lw_pack_qpanel(const lw_qpanel_layout *layout, const lw_code_source *source, size_t index,
                    void *panel) {
  LW_ASSERT(index < layout->panels && (source->zeros || !layout->asymmetric));
  memset(panel, 0, layout->panel_bytes);
  int16_t fp6_values[64];
  for (uint32_t code = 0; lw_is_fp6(layout->format) && code < LW_COUNT_OF(fp6_values); code++)
    fp6_values[code] = (int16_t)(lw_fp6_units(layout->format, code) * (code & 32 ? -1 : 1));
  const size_t lanes = LW_MIN(layout->columns - index * layout->width, layout->width);
  for (size_t lane = 0; lane < lanes; lane++) {
    const size_t column = index * layout->width + lane;
    const size_t first_block = column / source->row_group * layout->groups;
    double total = 0;
    for (size_t group = 0, k = 0; group < layout->groups; group++, k += layout->group) {
      uint8_t *header = (uint8_t *)lw_panel_group(layout, panel, group);
      int8_t zero = 0;
      if (layout->asymmetric) {
        const lw_tensor *zeros = source->zeros;
        zero =
            (int8_t)(lw_load_number(zeros->data, zeros->dtype, (ptrdiff_t)(first_block + group)) +
                     (zeros->dtype == LW_U8 ? INT8_MIN : 0));
        header[layout->scale_bytes + lane] = (uint8_t)zero;
      }
      const size_t count = LW_MIN(layout->depth - k, layout->group);
      const int64_t sum =
          pack_run(layout, &(run){source->codes, column * layout->depth + k, count, fp6_values,
                                  header + layout->header_bytes + lane * QUAD});
      total += (double)(sum - zero * (int64_t)count) *
               pack_scale(layout, source, first_block + group, header, lane);
    }
    ((float *)panel)[lane] = (float)total;
  }
}

// Unpacking.

static void read_step(const lw_qpanel_layout *layout, const uint8_t *lane, float *values) {
  const size_t plane = layout->width * QUAD;
  for (size_t k = 0; k < LW_QBLOCK; k++) {
    const size_t quad = k / QUAD;
    const uint8_t *at = lane + k % QUAD;
    if (layout->format == LW_I8) {
      values[k] = (int8_t)(at[quad * plane] ^ layout->bias);
    } else if (layout->format == LW_I4) {
      values[k] = (float)(((at[quad / 2 * plane] >> quad % 2 * 4 & 15) ^ layout->bias ^ 8) - 8);
    } else if (quad < FP6_PLANES) {
      const uint32_t byte = at[quad * plane];
      values[k] = lw_fp6_to_f32(layout->format, (byte & 31) | (byte >> 2 & 32));
    } else {
      const uint32_t code = (at[0] >> 5 & 3) | (at[plane] >> 3 & 12) | (at[2 * plane] >> 1 & 48);
      values[k] = lw_fp6_to_f32(layout->format, code);
    }
  }
}

void lw_unpack_column(const lw_qpanel_layout *layout, const void *packed, size_t column,
                      lw_dtype dtype, void *output) {
  LW_ASSERT(column < layout->columns && lw_computes_in_f32(dtype));
  const uint8_t *panel = (const uint8_t *)packed + column / layout->width * layout->panel_bytes;
  const size_t lane = column % layout->width;
  for (size_t group = 0; group < layout->groups; group++) {
    const uint8_t *header = lw_panel_group(layout, panel, group);
    const float scale = (float)lw_load_number(header, layout->scale_dtype, (ptrdiff_t)lane);
    const float zero = layout->asymmetric ? (float)(int8_t)header[layout->scale_bytes + lane] : 0;
    const uint8_t *step = header + layout->header_bytes + lane * QUAD;
    const size_t end = LW_MIN((group + 1) * layout->group, layout->depth);
    for (size_t k = group * layout->group; k < end; k += LW_QBLOCK) {
      float values[LW_QBLOCK];
      read_step(layout, step, values);
      for (size_t i = 0; i < LW_MIN(end - k, LW_QBLOCK); i++)
        lw_store_f32(output, dtype, (ptrdiff_t)(k + i), (values[i] - zero) * scale);
      step += lw_qblock_bytes(layout->format, layout->width);
    }
  }
}
