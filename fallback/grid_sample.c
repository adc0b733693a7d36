// Sampling an image at the points of a grid. An item is one point.
#include <math.h>

#include "base/grid.h"
#include "fallback/fallback.h"
#include "fallback/image.h"
#include "fallback/wide.h"

typedef struct axis_taps {
  int64_t pixels[4]; // -1 outside the image
  double weights[4];
} axis_taps;

typedef struct axis {
  const lw_attrs *attrs;
  lw_dtype precision;
  double length;
  bool is_volume;
} axis;

static double rounded(const axis *a, double x) { return lw_rounded_as(a->precision, x); }

static double fused(const axis *a, double x, double y, double z) {
  return a->precision == LW_F64 ? fma(x, y, z) : fmaf((float)x, (float)y, (float)z);
}

static double in_pixels(const axis *a, double x) {
  if (a->attrs->grid.in_pixels) return x;
  x = rounded(a, x + 1);
  if (a->attrs->grid.align_corners) return rounded(a, x * ((a->length - 1) / 2));
  return a->is_volume ? rounded(a, rounded(a, x * (a->length / 2)) - 0.5)
                      : fused(a, x, a->length / 2, -0.5);
}

static double padded(const axis *a, double x) {
  if (a->attrs->grid.padding == LW_GRID_ZEROS) return x;
  if (a->attrs->grid.padding == LW_GRID_REFLECTION) {
    const double margin = a->attrs->grid.align_corners ? 0 : 0.5;
    const double period = 2 * (a->length - 1 + 2 * margin), distance = fabs(rounded(a, x + margin));
    const double phase = fused(a, -trunc(rounded(a, distance / period)), period, distance);
    x = rounded(a, fmin(fabs(phase), rounded(a, period - phase)) - margin);
  }
  if (isnan(x)) return a->is_volume ? a->length - 1 : 0;
  return fmin(fmax(x, 0), a->length - 1);
}

static axis_taps taps_of(const axis *a, double coordinate) {
  const int count = lw_grid_taps(a->attrs->fn);
  const bool is_cubic = a->attrs->fn == LW_GRID_CUBIC;
  const double x = is_cubic ? in_pixels(a, coordinate) : padded(a, in_pixels(a, coordinate));
  const double below = count == 1 ? rint(x) : floor(x);
  const double t = rounded(a, x - below), u = rounded(a, 1 - t), k = LW_GRID_CUBIC_A;
  axis_taps taps = {.weights = {count == 1 ? 1 : u, t}};
  if (is_cubic)
    taps = (axis_taps){.weights = {k * t * u * u, u * (1 + t - (k + 2) * t * t),
                                   t * (1 + u - (k + 2) * u * u), k * u * t * t}};
  for (int i = 0; i < count; i++) {
    const double pixel = is_cubic ? padded(a, rounded(a, below + (i - 1))) : rounded(a, below + i);
    const bool is_inside = pixel >= 0 && pixel < a->length;
    taps.pixels[i] = is_inside ? (int64_t)pixel : -1;
    if (!is_inside && a->is_volume) taps.weights[i] = 0;
  }
  return taps;
}

static void blend(const lw_call *call, int64_t image, const axis_taps *axes, size_t channel,
                  size_t count, lw_wide *acc) {
  const lw_tensor *x = call->inputs[0];
  const int64_t side = lw_grid_taps(call->attrs->fn);
  int64_t tap[LW_MAX_SPATIAL] = {0};
  lw_wide_fill(acc, count, (lw_wide){.real = -0.0});
  do {
    lw_pixel source = {.image = image};
    double weight = 1;
    bool is_inside = true;
    for (int32_t i = 0; i < lw_spatial_rank(x); i++) {
      source.at[i] = axes[i].pixels[tap[i]];
      weight *= axes[i].weights[tap[i]];
      is_inside &= source.at[i] >= 0;
    }
    lw_wide values[LW_CHUNK];
    if (is_inside)
      lw_wide_load(x, lw_pixel_offset(x, &source, channel), lw_channel_stride(x), count, values);
    else
      lw_wide_fill(values, count, (lw_wide){.real = 0});
    for (size_t i = 0; i < count; i++) acc[i].real += weight * values[i].real;
  } while (lw_next_in_box(tap, (const int64_t[]){side, side, side}, lw_spatial_rank(x)));
}

static void sample(const lw_call *call, size_t point) {
  const lw_tensor *x = call->inputs[0], *grid = call->inputs[1], *out = call->outputs[0];
  const int32_t rank = lw_spatial_rank(x);
  lw_wide coordinates[LW_MAX_SPATIAL];
  lw_wide_load(grid, lw_tensor_offset(grid, grid->rank - 1, point), lw_channel_stride(grid),
               (size_t)rank, coordinates);
  axis_taps axes[LW_MAX_SPATIAL];
  for (int32_t i = 0; i < rank; i++) {
    const axis a = {call->attrs, lw_promoted(x->dtype, LW_F32), (double)x->dims[i + 1],
                    lw_grid_is_volume(rank)};
    axes[i] = taps_of(&a, coordinates[rank - 1 - i].real);
  }
  for (size_t channel = 0; channel < lw_row_width(x); channel += LW_CHUNK) {
    const size_t count = LW_MIN(lw_row_width(x) - channel, LW_CHUNK);
    lw_wide acc[LW_CHUNK];
    blend(call, lw_pixel_of(out, point).image, axes, channel, count, acc);
    lw_wide_store(out, (ptrdiff_t)(point * lw_row_width(x) + channel), count, acc);
  }
}

static lw_work plan_samples(const lw_call *call) {
  const lw_tensor *out = call->outputs[0];
  return (lw_work){.items = lw_pixel_count(out),
                   .cycles = 400 * lw_pixel_count(out) + 8 * lw_tensor_count(out)};
}

static void run_samples(const lw_call *call, size_t begin, size_t end) {
  for (size_t point = begin; point < end; point++) sample(call, point);
}

const lw_fallback lw_fallback_grid_sample = {.plan = plan_samples, .run = run_samples};
