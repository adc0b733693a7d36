// What the methods of convolution share: padding, and the phases of a transposed one.
#include "simd/conv/conv.h"

static void rectify(float *x, size_t count, float slope) {
  // A table, because a branch on the sign cannot be predicted.
  const float factors[] = {slope, 1};
  for (size_t i = 0; i < count; i++) x[i] *= factors[x[i] > 0];
}

void lw_stage_pixels(const lw_convolution *conv, const lw_pixels *pixels, void *to,
                     size_t to_stride) {
  const lw_conv_axis *last = &conv->axes[LW_MAX_SPATIAL - 1];
  const ptrdiff_t start = pixels->at[LW_MAX_SPATIAL - 1], count = (ptrdiff_t)pixels->count;
  const ptrdiff_t begin = LW_MIN(LW_MAX(-start, 0), count);
  ptrdiff_t end = LW_MAX(LW_MIN(last->input - start, count), begin);
  ptrdiff_t offset = (ptrdiff_t)pixels->image * conv->image_stride + (ptrdiff_t)pixels->channel;
  for (int i = 0; i < LW_MAX_SPATIAL - 1; i++) {
    if (pixels->at[i] < 0 || pixels->at[i] >= conv->axes[i].input)
      end = begin;
    else
      offset += pixels->at[i] * conv->axes[i].input_stride;
  }
  const size_t size = lw_dtype_size(pixels->dtype), pixel_bytes = to_stride * size;
  char *inside = (char *)to + begin * pixel_bytes;
  memset(to, conv->quant.zero, begin * pixel_bytes);
  memset((char *)to + end * pixel_bytes, conv->quant.zero, (count - end) * pixel_bytes);
  if (begin == end) return;
  offset += (start + begin) * last->input_stride;
  const char *from = (const char *)conv->input + offset * (ptrdiff_t)lw_dtype_size(conv->dtype);
  const bool joined = to_stride == pixels->channels && last->input_stride == (ptrdiff_t)to_stride;
  const ptrdiff_t rows = joined ? 1 : end - begin;
  const size_t length = (joined ? end - begin : 1) * pixels->channels;
  if (size == sizeof(float)) {
    lw_pack_kernels_for(conv->cpu)->upcast(from, conv->dtype, last->input_stride, (float *)inside,
                                           to_stride, rows, length);
    for (ptrdiff_t i = 0; conv->slope && i < rows; i++)
      rectify((float *)(inside + i * pixel_bytes), length, *conv->slope);
    return;
  }
  const ptrdiff_t from_bytes = last->input_stride * (ptrdiff_t)lw_dtype_size(conv->dtype);
  for (ptrdiff_t i = 0; i < rows; i++) {
    if (pixels->dtype == conv->dtype)
      memcpy(inside + i * pixel_bytes, from + i * from_bytes, length * size);
    else
      lw_pack_kernels_for(conv->cpu)->to_bf16(from + i * from_bytes, conv->dtype,
                                              inside + i * pixel_bytes, length);
  }
}

void lw_find_rows(const lw_convolution *conv, size_t first, size_t count, size_t tap,
                  const float **rows) {
  const lw_conv_axis *last = &conv->axes[LW_MAX_SPATIAL - 1];
  for (size_t row = 0; row < count;) {
    size_t pixel = first + row, taps = tap;
    ptrdiff_t at[LW_MAX_SPATIAL], offset = 0;
    bool inside = true;
    for (int i = LW_MAX_SPATIAL - 1; i >= 0; i--) {
      const lw_conv_axis *a = &conv->axes[i];
      at[i] = (ptrdiff_t)(pixel % a->output) * a->stride +
              (ptrdiff_t)(taps % a->taps) * a->dilation - a->before;
      pixel /= a->output;
      taps /= a->taps;
      if (a == last) continue;
      inside &= at[i] >= 0 && at[i] < a->input;
      if (inside) offset += at[i] * a->input_stride;
    }
    offset += (ptrdiff_t)pixel * conv->image_stride;
    const size_t end = LW_MIN(row + last->output - (first + row) % last->output, count);
    for (ptrdiff_t i = 0; row < end; row++, i++) {
      const ptrdiff_t x = at[LW_MAX_SPATIAL - 1] + i * last->stride;
      const bool meets = inside && x >= 0 && x < last->input;
      rows[row] = meets ? (const float *)conv->input + offset + x * last->input_stride : NULL;
    }
  }
}

static ptrdiff_t phase_count(const lw_convolution *conv, int axis) {
  return conv->transposed ? LW_MIN(conv->axes[axis].stride, conv->axes[axis].output) : 1;
}

static lw_conv_phase phase_of(const lw_convolution *conv, int axis, ptrdiff_t index) {
  const lw_conv_axis *a = &conv->axes[axis];
  if (!conv->transposed)
    return (lw_conv_phase){a->output, 0, 1, -a->before, a->stride, a->taps, 0, 1, a->dilation};
  lw_conv_phase p = {.outputs = (ptrdiff_t)lw_divide_up(a->output - index, a->stride),
                     .first_output = index,
                     .output_step = a->stride,
                     .input_step = 1};
  for (ptrdiff_t tap = 0; tap < a->taps; tap++) {
    const ptrdiff_t position = index + a->before - tap * a->dilation;
    if (position % a->stride) continue;
    if (p.taps == 0) p.first_tap = tap, p.first_input = position / a->stride;
    if (p.taps == 1) p.tap_step = tap - p.first_tap;
    p.taps++;
  }
  p.tap_input_step = -p.tap_step * a->dilation / a->stride;
  return p;
}

size_t lw_conv_phase_count(const lw_convolution *conv) {
  size_t count = 1;
  for (int i = 0; i < LW_MAX_SPATIAL; i++) count *= (size_t)phase_count(conv, i);
  return count;
}

void lw_conv_phases(const lw_convolution *conv, size_t index, lw_conv_phase *phases) {
  for (int i = 0; i < LW_MAX_SPATIAL; i++) {
    phases[i] = phase_of(conv, i, (ptrdiff_t)(index % phase_count(conv, i)));
    index /= phase_count(conv, i);
    // A step that is never taken may be too long to multiply by a stride.
    if (phases[i].outputs == 1) phases[i].input_step = 0;
    if (phases[i].taps == 1) phases[i].tap_input_step = 0;
  }
}
