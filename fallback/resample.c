// Resizing images. An item is one pixel of the result. Source coordinates are rounded as eager
// PyTorch rounds them, since that decides which pixel is the nearest.
#include <math.h>

#include "fallback/image.h"
#include "fallback/taps.h"
#include "fallback/wide.h"

// How one axis of the result maps onto the input's.
typedef struct mapping {
  int64_t from, to; // lengths
  double ratio;     // input pixels for each one of the result
  lw_dtype precision;
} mapping;

// Neighbouring input pixels, and their weights. Those past an edge repeat it.
typedef struct taps {
  int64_t first, count;
  double *weights;
  double peak;
} taps;

static bool is_nearest(const lw_call *call) { return lw_resample_is_nearest(call->attrs->fn); }

static bool blends_bytes(const lw_call *call) {
  return call->inputs[0]->dtype == LW_U8 && !is_nearest(call);
}

static mapping mapping_of(const lw_call *call, int32_t i) {
  const lw_resample_attrs *attrs = &call->attrs->resample;
  mapping m = {.from = call->inputs[0]->dims[i + 1],
               .to = call->outputs[0]->dims[i + 1],
               .precision =
                   call->inputs[0]->dtype == LW_F64 || blends_bytes(call) ? LW_F64 : LW_F32};
  int64_t sides = 0;
  for (int32_t k = 0; k < attrs->shape.count; k++) sides += call->outputs[0]->dims[k + 1];
  const bool snaps = sides <= attrs->snap_up_to && (m.to == m.from || m.to == 2 * m.from);
  const double scale = snaps ? 0 : attrs->scales.at[i];
  if (attrs->align_corners)
    m.ratio = m.to > 1 ? (double)(m.from - 1) / (double)(m.to - 1) : 0;
  else
    m.ratio = scale ? 1 / scale : (double)m.from / (double)m.to;
  m.ratio = lw_rounded_as(m.precision, m.ratio);
  return m;
}

static int64_t nearest(const mapping *m, int32_t fn, int64_t at) {
  const double centre = (double)at + (fn == LW_RESAMPLE_NEAREST_EXACT ? 0.5 : 0);
  return (int64_t)fmin((float)(centre * m->ratio), (double)(m->from - 1));
}

// Keys' cubic kernel. It fuses where eager does, since a weight for uint8 may lie at a tie.
static double cubic(double distance, double a) {
  const double x = fabs(distance);
  if (x <= 1) return fma(fma(a + 2, x, -(a + 3)) * x, x, 1);
  return x < 2 ? fma(fma(fma(a, x, -5 * a), x, 8 * a), x, -4 * a) : 0;
}

static void interpolating_taps(const mapping *m, const lw_attrs *attrs, int64_t at, taps *t) {
  const bool linear = attrs->fn == LW_RESAMPLE_LINEAR;
  const double shift = attrs->resample.align_corners ? 0 : 0.5;
  double source = lw_rounded_as(m->precision, ((double)at + shift) * m->ratio - shift);
  if (linear) source = m->from == m->to ? (double)at : fmax(source, 0);
  const double below = fmin(floor(source), (double)(m->from - 1));
  const double fraction = fmin(source - below, 1);
  t->first = (int64_t)below - !linear;
  t->count = linear ? 2 : LW_CUBIC_TAPS;
  for (int i = 0; i < t->count; i++)
    t->weights[i] = linear ? (i ? fraction : 1 - fraction) : cubic(fraction + 1 - i, -0.75);
}

// Eager finds the pixel in fp32 here, and adds up the weights that fall on an edge before it
// rounds.
static void taps_for_bytes(const mapping *m, const lw_attrs *attrs, int64_t at, taps *t) {
  const bool linear = attrs->fn == LW_RESAMPLE_LINEAR;
  const double shift = attrs->resample.align_corners ? 0 : 0.5;
  double source = fma((double)at + shift, m->ratio, -shift);
  if (linear) source = fmax(source, 0);
  const double below = fmin(floorf((float)source), (double)(m->from - 1));
  const double fraction = fmin(fmax(source - below, 0), 1);
  const int64_t first = (int64_t)below - !linear, count = linear ? 2 : LW_CUBIC_TAPS;
  t->first = LW_MAX(first, 0);
  t->count = LW_MIN(first + count, m->from) - t->first;
  memset(t->weights, 0, LW_CUBIC_TAPS * sizeof *t->weights);
  for (int64_t i = 0; i < count; i++) {
    double *weight = &t->weights[LW_MIN(LW_MAX(first + i - t->first, 0), t->count - 1)];
    const double distance = (double)(i - !linear) - fraction;
    *weight += linear ? 1 - fabs(distance) : cubic(distance, -0.75);
    t->peak = fmax(t->peak, *weight);
  }
}

// When shrinking, the kernel widens to cover every input pixel.
static void antialiasing_taps(const mapping *m, const lw_attrs *attrs, int64_t at, taps *t) {
  const bool linear = attrs->fn == LW_RESAMPLE_LINEAR;
  const double stretch = fmax(m->ratio, 1), reach = stretch * (linear ? 1 : 2);
  const double centre = lw_rounded_as(m->precision, ((double)at + 0.5) * m->ratio);
  t->first = LW_MAX((int64_t)(centre - reach + 0.5), 0);
  t->count = LW_MIN((int64_t)(centre + reach + 0.5), m->from) - t->first;
  if (t->count < 1) {
    t->count = 1;
    t->weights[0] = 0;
    return;
  }
  double total = 0;
  for (int64_t i = 0; i < t->count; i++) {
    const double distance = ((double)(t->first + i) - centre + 0.5) * (1 / stretch);
    total += t->weights[i] = linear ? fmax(1 - fabs(distance), 0) : cubic(distance, -0.5);
  }
  for (int64_t i = 0; total != 0 && i < t->count; i++)
    t->peak = fmax(t->peak, t->weights[i] /= total);
}

// With antialiasing and for uint8, eager leaves alone an axis that keeps its length.
static void find_taps(const lw_call *call, const mapping *m, int64_t at, taps *t) {
  const bool antialias = call->attrs->resample.antialias;
  t->peak = 0;
  if (is_nearest(call) || (m->from == m->to && (antialias || blends_bytes(call)))) {
    t->first = is_nearest(call) ? nearest(m, call->attrs->fn, at) : at;
    t->count = 1;
    t->peak = t->weights[0] = 1;
  } else if (antialias) {
    antialiasing_taps(m, call->attrs, at, t);
  } else {
    (blends_bytes(call) ? taps_for_bytes : interpolating_taps)(m, call->attrs, at, t);
  }
}

size_t lw_resample_most_taps(const lw_call *call, int32_t i) {
  const int64_t length = call->attrs->resample.antialias ? call->inputs[0]->dims[i + 1] : 0;
  return (size_t)LW_MAX(length, LW_CUBIC_TAPS);
}

lw_filter_span lw_resample_filter(const lw_call *call, int32_t i, int64_t at, double *weights) {
  const mapping m = mapping_of(call, i);
  taps found = {.weights = weights};
  find_taps(call, &m, at, &found);
  return (lw_filter_span){found.first, found.count, found.peak};
}

int lw_resample_bits(const lw_call *call, int32_t i, double *scratch) {
  enum { MOST_BITS = 22 };
  double peak = 0;
  for (int64_t at = 0; at < call->outputs[0]->dims[i + 1]; at++)
    peak = fmax(peak, lw_resample_filter(call, i, at, scratch).peak);
  int bits = 0;
  while (bits < MOST_BITS && lw_whole_weight(peak, bits + 1) <= INT16_MAX) bits++;
  return bits;
}

static int64_t as_byte(int64_t sum, int bits) {
  return LW_MIN(LW_MAX((sum + (1 << bits >> 1)) >> bits, 0), UINT8_MAX);
}

static void blend_bytes(const lw_tensor *x, int64_t image, const taps *axes, const int *bits,
                        size_t channel, size_t count, lw_wide *acc) {
  memset(acc, 0, count * sizeof *acc);
  for (int64_t row = 0; row < axes[0].count; row++) {
    lw_wide values[LW_CHUNK], sums[LW_CHUNK];
    memset(sums, 0, count * sizeof *sums);
    for (int64_t column = 0; column < axes[1].count; column++) {
      const lw_pixel source = {image,
                               {LW_MIN(axes[0].first + row, x->dims[1] - 1),
                                LW_MIN(axes[1].first + column, x->dims[2] - 1)}};
      const int64_t weight = lw_whole_weight(axes[1].weights[column], bits[1]);
      lw_wide_load(x, lw_pixel_offset(x, &source, channel), lw_channel_stride(x), count, values);
      for (size_t i = 0; i < count; i++) sums[i].whole += weight * values[i].whole;
    }
    const int64_t weight = lw_whole_weight(axes[0].weights[row], bits[0]);
    for (size_t i = 0; i < count; i++) acc[i].whole += weight * as_byte(sums[i].whole, bits[1]);
  }
  for (size_t i = 0; i < count; i++) acc[i].whole = as_byte(acc[i].whole, bits[0]);
}

static void blend(const lw_tensor *x, int64_t image, const taps *axes, size_t channel, size_t count,
                  lw_wide *acc) {
  int64_t tap[LW_MAX_SPATIAL] = {0}, sides[LW_MAX_SPATIAL];
  for (int32_t i = 0; i < LW_MAX_SPATIAL; i++) sides[i] = axes[i].count;
  memset(acc, 0, count * sizeof *acc);
  do {
    lw_pixel source = {.image = image};
    double weight = 1;
    for (int32_t i = 0; i < lw_spatial_rank(x); i++) {
      source.at[i] = LW_MIN(LW_MAX(axes[i].first + tap[i], 0), x->dims[i + 1] - 1);
      weight *= axes[i].weights[tap[i]];
    }
    lw_wide values[LW_CHUNK];
    lw_wide_load(x, lw_pixel_offset(x, &source, channel), lw_channel_stride(x), count, values);
    for (size_t i = 0; i < count; i++) acc[i].real += weight * values[i].real;
  } while (lw_next_in_box(tap, sides, lw_spatial_rank(x)));
}

static void interpolate(const lw_call *call, const mapping *mappings, const int *bits, size_t pixel,
                        double *weights) {
  const lw_tensor *x = call->inputs[0], *out = call->outputs[0];
  const lw_pixel target = lw_pixel_of(out, pixel);
  taps axes[LW_MAX_SPATIAL] = {0};
  for (int32_t i = 0; i < lw_spatial_rank(x); weights += lw_resample_most_taps(call, i++)) {
    axes[i].weights = weights;
    find_taps(call, &mappings[i], target.at[i], &axes[i]);
  }
  for (size_t channel = 0; channel < lw_row_width(x); channel += LW_CHUNK) {
    const size_t count = LW_MIN(lw_row_width(x) - channel, LW_CHUNK);
    lw_wide acc[LW_CHUNK];
    if (blends_bytes(call))
      blend_bytes(x, target.image, axes, bits, channel, count, acc);
    else
      blend(x, target.image, axes, channel, count, acc);
    lw_wide_store(out, (ptrdiff_t)(pixel * lw_row_width(x) + channel), count, acc);
  }
}

static void copy_nearest(const lw_call *call, const mapping *mappings, size_t pixel) {
  const lw_tensor *x = call->inputs[0], *out = call->outputs[0];
  lw_pixel source = lw_pixel_of(out, pixel);
  for (int32_t i = 0; i < lw_spatial_rank(x); i++)
    source.at[i] = nearest(&mappings[i], call->attrs->fn, source.at[i]);
  lw_move(lw_tensor_at(out, (ptrdiff_t)(pixel * lw_row_width(x))), 1,
          lw_tensor_at(x, lw_pixel_offset(x, &source, 0)), lw_channel_stride(x), lw_row_width(x),
          lw_dtype_size(x->dtype));
}

lw_taps lw_resample_taps(const lw_call *call, int32_t i, int64_t at) {
  lw_taps result = {.spacing = 1};
  const lw_filter_span span = lw_resample_filter(call, i, at, result.weights);
  result.first = span.first;
  result.count = span.count;
  return result;
}

static lw_work plan_resample(const lw_call *call) {
  const lw_tensor *out = call->outputs[0];
  lw_work work = {.items = lw_pixel_count(out)};
  work.cycles = (40 * work.items + lw_tensor_count(out)) * (is_nearest(call) ? 1 : 8);
  for (int32_t i = 0; i < lw_spatial_rank(out); i++)
    work.scratch_bytes += lw_resample_most_taps(call, i) * sizeof(double);
  return work;
}

static void run_resample(const lw_call *call, size_t begin, size_t end) {
  mapping mappings[LW_MAX_SPATIAL] = {0};
  for (int32_t i = 0; i < lw_spatial_rank(call->inputs[0]); i++) mappings[i] = mapping_of(call, i);
  int bits[2] = {0};
  for (int32_t i = 0; i < 2 && blends_bytes(call); i++)
    bits[i] = lw_resample_bits(call, i, call->scratch);
  for (size_t pixel = begin; pixel < end; pixel++) {
    if (is_nearest(call))
      copy_nearest(call, mappings, pixel);
    else
      interpolate(call, mappings, bits, pixel, call->scratch);
  }
}

const lw_fallback lw_fallback_resample = {.plan = plan_resample, .run = run_resample};
