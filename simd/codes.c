#include "simd/codes.h"

#include "graph/codes.h"

enum { QUAD = LW_STEP / LW_QUADS, FP6_PLANES = 3 };

// Padding is wasted work, and so is ending a span, at about a third of a step.
static size_t cheapest_span(size_t steps, size_t longest) {
  size_t best = 1;
  for (size_t span = 2; span <= longest; span++) {
    if (lw_divide_up(steps, span) * (3 * span + 1) < lw_divide_up(steps, best) * (3 * best + 1))
      best = span;
  }
  return best;
}

void lw_lay_out_codes(lw_code_layout *layout, lw_code_style style) {
  const size_t steps = lw_divide_up(layout->group, LW_STEP);
  layout->width = style.width;
  layout->bias = style.bias;
  layout->panels = lw_divide_up(layout->columns, style.width);
  layout->groups = lw_divide_up(layout->depth, layout->group);
  layout->span_steps = cheapest_span(steps, style.longest_span);
  layout->group_spans = lw_divide_up(steps, layout->span_steps);
  layout->scale_bytes = style.width * lw_dtype_size(layout->scale_dtype);
  layout->header_bytes = layout->scale_bytes + (layout->asymmetric ? style.width : 0);
  layout->span_bytes = layout->span_steps * lw_step_bytes(layout->format, style.width);
  layout->group_bytes = layout->header_bytes + layout->group_spans * layout->span_bytes;
  layout->panel_bytes = style.width * sizeof(float) + layout->groups * layout->group_bytes;
}

// Packing.

// Reads up to a step of codes: integers as int8, and FP6 as it is.
static void read_codes(const lw_tensor *tensor, size_t first, size_t count, int8_t *codes) {
  const uint8_t *bytes = tensor->data;
  if (tensor->dtype == LW_I8 || tensor->dtype == LW_U8) {
    const uint8_t flip = tensor->dtype == LW_U8 ? 0x80 : 0;
    for (size_t i = 0; i < count; i++) codes[i] = (int8_t)(bytes[first + i] ^ flip);
  } else if (tensor->dtype == LW_I4) {
    for (size_t i = 0, at = first; i < count; i++, at++)
      codes[i] = (int8_t)(((bytes[at / 2] >> at % 2 * 4 & 15) ^ 8) - 8);
  } else {
    for (size_t i = 0; i < count; i++) codes[i] = (int8_t)lw_load_field(bytes, 6, first + i);
  }
}

static int32_t sum_codes(lw_dtype format, const int8_t *codes) {
  int32_t sum = 0;
  if (!lw_is_fp6(format)) {
    for (int i = 0; i < LW_STEP; i++) sum += codes[i];
    return sum;
  }
  for (int i = 0; i < LW_STEP; i++)
    sum += lw_fp6_units(format, (uint32_t)codes[i]) * (codes[i] & 32 ? -1 : 1);
  return sum;
}

#define EACH_BYTE(byte) (0x01010101U * (byte))

// `lane` is the column's place in the step's first plane.
static void write_step(const lw_code_layout *layout, const int8_t *codes, uint8_t *lane) {
  uint32_t quads[LW_QUADS];
  memcpy(quads, codes, sizeof quads);
  const size_t planes = lw_dtype_bits(layout->format) / 2;
  for (size_t i = 0; i < planes; i++) {
    // The bias is zero or the sign bit's weight, so adding it flips that bit.
    uint32_t word = quads[i] ^ EACH_BYTE(layout->bias);
    if (layout->format == LW_I4) {
      word = (quads[2 * i] & EACH_BYTE(15)) | (quads[2 * i + 1] & EACH_BYTE(15)) << 4;
      word ^= EACH_BYTE(layout->bias * 0x11);
    } else if (lw_is_fp6(layout->format)) {
      word = (quads[i] & EACH_BYTE(31)) | (quads[i] & EACH_BYTE(32)) << 2 |
             (quads[FP6_PLANES] >> 2 * i & EACH_BYTE(3)) << 5;
    }
    memcpy(lane + i * layout->width * QUAD, &word, QUAD);
  }
}

// Returns the sum of the column's codes in the group.
static int64_t pack_codes(const lw_code_layout *layout, const lw_tensor *tensor, size_t first,
                          size_t count, uint8_t *lane) {
  int64_t sum = 0;
  for (size_t done = 0; done < count; done += LW_STEP) {
    int8_t codes[LW_STEP] = {0};
    if (count - done >= LW_STEP)
      read_codes(tensor, first + done, LW_STEP, codes);
    else
      read_codes(tensor, first + done, count - done, codes);
    sum += sum_codes(layout->format, codes);
    write_step(layout, codes, lane);
    lane += lw_step_bytes(layout->format, layout->width);
  }
  return sum;
}

static double pack_scale(const lw_code_layout *layout, const lw_code_source *source, size_t block,
                         uint8_t *header, size_t lane) {
  const lw_tensor *scales = source->scales;
  if (layout->scale_dtype == LW_E8M0) {
    header[lane] = ((const uint8_t *)scales->data)[block];
  } else {
    const double scale = lw_load_code(scales->data, scales->dtype, (ptrdiff_t)block);
    lw_store_f32(header, layout->scale_dtype, (ptrdiff_t)lane, (float)(scale / source->levels));
  }
  return lw_load_code(header, layout->scale_dtype, (ptrdiff_t)lane);
}

void lw_pack_code_panel(const lw_code_layout *layout, const lw_code_source *source, size_t index,
                        void *panel) {
  memset(panel, 0, layout->panel_bytes);
  const size_t lanes = LW_MIN(layout->columns - index * layout->width, layout->width);
  for (size_t lane = 0; lane < lanes; lane++) {
    const size_t column = index * layout->width + lane;
    const size_t first_block = column / source->row_group * layout->groups;
    double total = 0;
    for (size_t group = 0, k = 0; group < layout->groups; group++, k += layout->group) {
      uint8_t *header = (uint8_t *)lw_panel_group(layout, panel, group);
      int8_t zero = 0;
      if (layout->asymmetric) {
        read_codes(source->zeros, first_block + group, 1, &zero);
        header[layout->scale_bytes + lane] = (uint8_t)zero;
      }
      const size_t count = LW_MIN(layout->depth - k, layout->group);
      const int64_t sum = pack_codes(layout, source->codes, column * layout->depth + k, count,
                                     header + layout->header_bytes + lane * QUAD);
      total += (double)(sum - zero * (int64_t)count) *
               pack_scale(layout, source, first_block + group, header, lane);
    }
    ((float *)panel)[lane] = (float)total;
  }
}

// Unpacking.

static void read_step(const lw_code_layout *layout, const uint8_t *lane, float *values) {
  const size_t plane = layout->width * QUAD;
  for (size_t k = 0; k < LW_STEP; k++) {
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

void lw_unpack_column(const lw_code_layout *layout, const void *packed, size_t column,
                      lw_dtype dtype, void *output) {
  const uint8_t *panel = (const uint8_t *)packed + column / layout->width * layout->panel_bytes;
  const size_t lane = column % layout->width;
  for (size_t group = 0; group < layout->groups; group++) {
    const uint8_t *header = lw_panel_group(layout, panel, group);
    const float scale = (float)lw_load_code(header, layout->scale_dtype, (ptrdiff_t)lane);
    const float zero = layout->asymmetric ? (float)(int8_t)header[layout->scale_bytes + lane] : 0;
    const uint8_t *step = header + layout->header_bytes + lane * QUAD;
    const size_t end = LW_MIN((group + 1) * layout->group, layout->depth);
    for (size_t k = group * layout->group; k < end; k += LW_STEP) {
      float values[LW_STEP];
      read_step(layout, step, values);
      for (size_t i = 0; i < LW_MIN(end - k, LW_STEP); i++)
        lw_store_f32(output, dtype, (ptrdiff_t)(k + i), (values[i] - zero) * scale);
      step += lw_step_bytes(layout->format, layout->width);
    }
  }
}
