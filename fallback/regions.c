// Pooling over regions of an image. An item is a region.
#include "fallback/regions.h"

#include <float.h>
#include <inttypes.h>
#include <math.h>

#include "fallback/wide.h"

enum { FARTHEST = 1 << 20 }; // where fp32 still tells samples apart

// Coordinates are rounded at each step as eager rounds them, since a pixel's edge may lie between.
static double rounded(const lw_call *call, double x) {
  return call->inputs[1]->dtype == LW_F64 ? x : (float)x;
}

// The image's index, and the box in pixels.
static void load_region(const lw_call *call, size_t index, lw_wide at[5]) {
  const lw_tensor *regions = call->inputs[1];
  lw_wide_load(regions, (int64_t)index * regions->strides[0], regions->strides[1], 5, at);
  for (int i = 1; i < 5; i++)
    at[i].real = rounded(call, at[i].real * rounded(call, call->attrs->regions.scale));
}

static lw_status check_regions(const lw_call *call, lw_error *error) {
  const int64_t images = call->inputs[0]->dims[0];
  for (size_t index = 0; index < (size_t)call->inputs[1]->dims[0]; index++) {
    lw_wide at[5];
    load_region(call, index, at);
    if (!(trunc(at[0].real) >= 0 && trunc(at[0].real) < (double)images))
      return lw_fail(error, LW_BAD_DATA, "region %zu is of image %g, but there are %" PRId64, index,
                     at[0].real, images);
    for (int i = 1; i < 5; i++)
      if (!(fabs(at[i].real) <= FARTHEST))
        return lw_fail(error, LW_BAD_DATA, "region %zu has an edge at pixel %g, which is past %d",
                       index, at[i].real, FARTHEST);
  }
  return LW_OK;
}

lw_region lw_region_of(const lw_call *call, size_t index) {
  const lw_region_attrs *attrs = &call->attrs->regions;
  lw_wide at[5];
  load_region(call, index, at);
  lw_region region = {.image = (int64_t)at[0].real};
  for (int32_t axis = 0; axis < 2; axis++) {
    const double low = at[2 - axis].real, high = at[4 - axis].real;
    const double shift = attrs->aligned ? 0.5 : 0;
    const bool is_whole = call->op == LW_OP_ROI_POOL;
    const double start = is_whole ? round(low) : rounded(call, low - shift);
    const double end = is_whole ? round(high) + 1 : rounded(call, high - shift);
    const double length = rounded(call, attrs->aligned ? end - start : LW_MAX(end - start, 1));
    region.start[axis] = start;
    region.bin[axis] = rounded(call, length / (double)attrs->shape.at[axis]);
    region.samples[axis] = attrs->samples ? attrs->samples : (int64_t)ceil(region.bin[axis]);
  }
  return region;
}

size_t lw_region_most_taps(const lw_call *call, int32_t axis) {
  const int64_t length = call->inputs[0]->dims[axis + 1], samples = call->attrs->regions.samples;
  return (size_t)(samples ? LW_MIN(length, 2 * samples) : length);
}

static size_t whole_pixels(const lw_call *call, const lw_region *region, int32_t axis, int64_t bin,
                           lw_region_tap *taps) {
  const double start = region->start[axis], size = region->bin[axis];
  const int64_t first = (int64_t)(start + floor(rounded(call, (double)bin * size)));
  const int64_t end = (int64_t)(start + ceil(rounded(call, (double)(bin + 1) * size)));
  size_t count = 0;
  for (int64_t at = LW_MAX(first, 0); at < LW_MIN(end, call->inputs[0]->dims[axis + 1]); at++)
    taps[count++] = (lw_region_tap){at, 1};
  return count;
}

// Samples come in ascending order, so a pixel that is listed already is one of the last two.
static size_t add_tap(lw_region_tap *taps, size_t count, int64_t pixel, double weight) {
  if (count == 0 || pixel > taps[count - 1].pixel) {
    taps[count] = (lw_region_tap){pixel, weight};
    return count + 1;
  }
  taps[count - 1 - (pixel < taps[count - 1].pixel)].weight += weight;
  return count;
}

size_t lw_region_taps(const lw_call *call, const lw_region *region, int32_t axis, int64_t bin,
                      lw_region_tap *taps) {
  if (call->op == LW_OP_ROI_POOL) return whole_pixels(call, region, axis, bin, taps);
  const int64_t length = call->inputs[0]->dims[axis + 1], samples = region->samples[axis];
  const double size = region->bin[axis], share = 1 / (double)LW_MAX(samples, 1);
  const double start = rounded(call, region->start[axis] + rounded(call, (double)bin * size));
  // A huge region is mostly outside the image. The margin is for rounding.
  const double outside = size > 1 ? (-3 - start) / (size * share) - 1 : 0;
  size_t count = 0;
  for (int64_t i = (int64_t)LW_MAX(outside, 0); i < samples; i++) {
    const double middle = (double)(size < 0 ? samples - 1 - i : i) + 0.5;
    const double offset = rounded(call, rounded(call, middle * size) / (double)samples);
    const double place = rounded(call, start + offset);
    if (place < -1) continue;
    if (place > (double)length) break;
    const double inside = LW_MIN(LW_MAX(place, 0), (double)(length - 1));
    const int64_t pixel = (int64_t)inside;
    const double fraction = inside - (double)pixel;
    count = add_tap(taps, count, pixel, (1 - fraction) * share);
    if (pixel + 1 < length) count = add_tap(taps, count, pixel + 1, fraction * share);
  }
  return count;
}

typedef struct bin_taps {
  lw_region_tap *along[2];
  size_t counts[2];
} bin_taps;

// `count` channels of a bin, which lie `stride` apart from `first` on in the image's first pixel.
static void pool_bin(const lw_call *call, const bin_taps *taps, ptrdiff_t first, ptrdiff_t stride,
                     size_t count, lw_wide *results) {
  const lw_tensor *x = call->inputs[0];
  const bool is_max = call->op == LW_OP_ROI_POOL && taps->counts[0] && taps->counts[1];
  lw_wide_fill(results, count, (lw_wide){.real = is_max ? -FLT_MAX : 0});
  for (const lw_region_tap *row = taps->along[0]; row < taps->along[0] + taps->counts[0]; row++)
    for (const lw_region_tap *at = taps->along[1]; at < taps->along[1] + taps->counts[1]; at++) {
      const double weight = row->weight * at->weight;
      lw_wide pixel[LW_CHUNK];
      lw_wide_load(x, first + row->pixel * x->strides[1] + at->pixel * x->strides[2], stride, count,
                   pixel);
      if (is_max)
        for (size_t c = 0; c < count; c++)
          results[c].real = pixel[c].real > results[c].real ? pixel[c].real : results[c].real;
      else
        for (size_t c = 0; c < count; c++) results[c].real += weight * pixel[c].real;
    }
}

static void pool_region(const lw_call *call, size_t index) {
  const lw_tensor *x = call->inputs[0], *out = call->outputs[0];
  const lw_region region = lw_region_of(call, index);
  const bool by_position = call->attrs->regions.by_position;
  const int64_t bins = out->dims[1] * out->dims[2], channels = out->dims[3];
  const ptrdiff_t stride = x->strides[3] * (by_position ? bins : 1);
  bin_taps taps = {.along = {call->scratch}};
  taps.along[1] = taps.along[0] + lw_region_most_taps(call, 0);
  for (int64_t bin = 0; bin < bins; bin++) {
    if (bin % out->dims[2] == 0)
      taps.counts[0] = lw_region_taps(call, &region, 0, bin / out->dims[2], taps.along[0]);
    taps.counts[1] = lw_region_taps(call, &region, 1, bin % out->dims[2], taps.along[1]);
    const ptrdiff_t first = region.image * x->strides[0] + (by_position ? bin * x->strides[3] : 0);
    for (int64_t c = 0; c < channels; c += LW_CHUNK) {
      const size_t count = (size_t)LW_MIN(channels - c, LW_CHUNK);
      lw_wide results[LW_CHUNK];
      pool_bin(call, &taps, first + c * stride, stride, count, results);
      if (by_position && !(region.samples[0] && region.samples[1]))
        lw_wide_fill(results, count, (lw_wide){.real = NAN});
      lw_wide_store(out, ((int64_t)index * bins + bin) * channels + c, count, results);
    }
  }
}

static lw_work plan_regions(const lw_call *call) {
  const size_t taps = lw_region_most_taps(call, 0) + lw_region_most_taps(call, 1);
  return (lw_work){.items = (size_t)call->outputs[0]->dims[0],
                   .cycles = 16 * lw_tensor_count(call->outputs[0]),
                   .scratch_bytes = taps * sizeof(lw_region_tap)};
}

static void run_regions(const lw_call *call, size_t begin, size_t end) {
  for (size_t index = begin; index < end; index++) pool_region(call, index);
}

const lw_fallback lw_fallback_regions = {
    .plan = plan_regions, .run = run_regions, .check = check_regions};
