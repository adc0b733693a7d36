// Pooling, by sliding or adaptive windows. An item is one pixel of the result.
#include <math.h>

#include "fallback/image.h"
#include "fallback/taps.h"
#include "fallback/wide.h"

// The part of a window that lies inside the image.
typedef struct window {
  lw_pixel corner;
  int64_t sides[LW_MAX_SPATIAL], spacings[LW_MAX_SPATIAL];
  int64_t taps, divisor;
} window;

// How many of a window's taps lie less than `distance` past its first.
static int64_t taps_within(int64_t distance, int64_t spacing, int64_t taps) {
  if (distance <= 0) return 0;
  return LW_MIN(spacing == 1 ? distance : (distance + spacing - 1) / spacing, taps);
}

lw_taps lw_pool_taps(const lw_call *call, int32_t i, int64_t at) {
  const int64_t length = call->inputs[0]->dims[i + 1];
  if (call->op == LW_OP_ADAPTIVE_POOL) {
    const int64_t parts = call->outputs[0]->dims[i + 1], first = at * length / parts;
    const int64_t count = ((at + 1) * length + parts - 1) / parts - first;
    return (lw_taps){.first = first, .spacing = 1, .count = count, .divisor = count};
  }
  const lw_window_attrs *attrs = &call->attrs->window;
  const int64_t start = at * attrs->stride.at[i] - attrs->before.at[i];
  const int64_t spacing = attrs->dilation.at[i], all = attrs->window.at[i];
  const int64_t skipped = taps_within(-start, spacing, all);
  lw_taps taps = {.first = start + skipped * spacing, .spacing = spacing};
  taps.divisor = taps.count = taps_within(length - start, spacing, all) - skipped;
  if (attrs->divisor)
    taps.divisor = i == 0 ? attrs->divisor : 1;
  else if (attrs->count_padding)
    taps.divisor = taps_within(length + attrs->after.at[i] - start, spacing, all);
  return taps;
}

static window window_of(const lw_call *call, const lw_pixel *target) {
  window w = {.corner.image = target->image, .taps = 1, .divisor = 1};
  for (int32_t i = 0; i < lw_spatial_rank(call->inputs[0]); i++) {
    const lw_taps taps = lw_pool_taps(call, i, target->at[i]);
    w.corner.at[i] = taps.first;
    w.spacings[i] = taps.spacing;
    w.taps *= w.sides[i] = taps.count;
    w.divisor *= taps.divisor;
  }
  return w;
}

// Loads channels of a tap, and gives its position in the image.
static int64_t load_tap(const lw_tensor *x, const window *w, const int64_t *tap, size_t channel,
                        size_t count, lw_wide *to) {
  lw_pixel source = w->corner;
  int64_t position = 0;
  for (int32_t i = 0; i < lw_spatial_rank(x); i++) {
    source.at[i] += tap[i] * w->spacings[i];
    position = position * x->dims[i + 1] + source.at[i];
  }
  lw_wide_load(x, lw_pixel_offset(x, &source, channel), lw_channel_stride(x), count, to);
  return position;
}

// The first of equal maxima stays, but the last NaN.
static void track_maxima(bool real, size_t count, const lw_wide *values, int64_t position,
                         lw_wide *maxima, lw_wide *positions) {
  for (size_t i = 0; i < count; i++) {
    const bool higher = real ? values[i].real > maxima[i].real || isnan(values[i].real)
                             : values[i].whole > maxima[i].whole;
    maxima[i] = higher ? values[i] : maxima[i];
    positions[i].whole = higher ? position : positions[i].whole;
  }
}

// Dilation can carry a window right over a small image.
static lw_wide empty_result(lw_dtype dtype, int32_t fn) {
  if (fn != LW_POOL_MAX || dtype == LW_U8) return (lw_wide){0};
  if (lw_is_float(dtype)) return (lw_wide){.real = -INFINITY};
  return (lw_wide){.bits = UINT64_MAX << (lw_dtype_bits(dtype) - 1)};
}

static void pool(const lw_tensor *x, int32_t fn, const window *w, size_t channel, size_t count,
                 lw_wide *results) {
  lw_wide values[LW_CHUNK], maxima[LW_CHUNK];
  int64_t tap[LW_MAX_SPATIAL] = {0};
  const int64_t first =
      load_tap(x, w, tap, channel, count, fn == LW_POOL_ARGMAX ? maxima : results);
  if (fn == LW_POOL_ARGMAX) lw_wide_fill(results, count, (lw_wide){.whole = first});
  while (lw_next_in_box(tap, w->sides, lw_spatial_rank(x))) {
    const int64_t position = load_tap(x, w, tap, channel, count, values);
    if (fn == LW_POOL_ARGMAX)
      track_maxima(lw_is_float(x->dtype), count, values, position, maxima, results);
    else
      lw_wide_binary(fn == LW_POOL_MAX ? LW_BINARY_MAX : LW_BINARY_ADD, x->dtype, count, results,
                     values);
  }
  if (fn != LW_POOL_AVERAGE) return;
  const bool real = lw_is_float(x->dtype);
  lw_wide_fill(values, count,
               real ? (lw_wide){.real = (double)w->divisor} : (lw_wide){.whole = w->divisor});
  lw_wide_binary(real ? LW_BINARY_DIV : LW_BINARY_DIV_TRUNC, x->dtype, count, results, values);
}

static lw_work plan_pool(const lw_call *call) {
  const lw_tensor *out = call->outputs[0];
  return (lw_work){.items = lw_pixel_count(out),
                   .cycles = 4 * lw_tensor_count(call->inputs[0]) + 16 * lw_tensor_count(out)};
}

static void run_pool(const lw_call *call, size_t begin, size_t end) {
  const lw_tensor *x = call->inputs[0], *out = call->outputs[0];
  for (size_t pixel = begin; pixel < end; pixel++) {
    const lw_pixel target = lw_pixel_of(out, pixel);
    const window w = window_of(call, &target);
    for (size_t channel = 0; channel < lw_row_width(x); channel += LW_CHUNK) {
      const size_t count = LW_MIN(lw_row_width(x) - channel, LW_CHUNK);
      lw_wide results[LW_CHUNK];
      if (w.taps)
        pool(x, call->attrs->fn, &w, channel, count, results);
      else
        lw_wide_fill(results, count, empty_result(x->dtype, call->attrs->fn));
      lw_wide_store(out, (ptrdiff_t)(pixel * lw_row_width(x) + channel), count, results);
    }
  }
}

const lw_fallback lw_fallback_pool = {.plan = plan_pool, .run = run_pool};
