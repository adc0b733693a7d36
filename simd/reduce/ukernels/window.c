#include "simd/reduce/window.h"
#include "base/assert.h"

#include <math.h>

#include "simd/vec/vec.h"

enum { STRIP = 4 }; // vectors of channels

LW_INLINE ptrdiff_t tap_offset(lw_window_mode mode, const lw_window_side *side, size_t tap) {
  if (mode == LW_WINDOW_LIST) return side->list[tap].offset;
  return mode == LW_WINDOW_BLEND ? side->blend.offsets[tap]
                                 : side->pool.first + (ptrdiff_t)tap * side->pool.spacing;
}

LW_INLINE float tap_weight(lw_window_mode mode, const lw_window_side *side, size_t tap) {
  if (mode == LW_WINDOW_LIST) return side->list[tap].weight;
  return mode == LW_WINDOW_BLEND ? side->blend.weights[tap] : 1.0f;
}

LW_INLINE vf32 gather_in(lw_window_mode mode, vf32 so_far, vf32 x, float weight) {
  if (mode == LW_WINDOW_BLEND || mode == LW_WINDOW_LIST)
    return vf32_fma(x, vf32_set(weight), so_far);
  return mode == LW_WINDOW_MAX ? vf32_max(x, so_far) : vf32_add(so_far, x);
}

// Sums are kept a row at a time, so that a large window loses little to rounding.
LW_INLINE void gather_row(lw_dtype dtype, lw_window_mode mode, const void *row,
                          const lw_window_side *width, float weight, int vectors, size_t lanes,
                          vf32 *all) {
  vf32 acc[STRIP];
  LW_UNROLL
  for (int j = 0; j < vectors; j++) acc[j] = mode == LW_WINDOW_MAX ? all[j] : vf32_zero();
  for (size_t x = 0; x < width->count; x++) {
    const void *pixel = lw_float_at(dtype, row, tap_offset(mode, width, x));
    LW_UNROLL
    for (int j = 0; j < vectors; j++)
      acc[j] = gather_in(mode, acc[j], vf32_load_upto(dtype, pixel, j * LW_LANES, lanes),
                         tap_weight(mode, width, x));
  }
  LW_UNROLL
  for (int j = 0; j < vectors; j++)
    all[j] = mode == LW_WINDOW_MAX ? acc[j] : gather_in(mode, all[j], acc[j], weight);
}

LW_INLINE void gather_strip(lw_dtype dtype, lw_window_mode mode, const lw_window_line *line,
                            size_t pixel, size_t channel, int vectors, size_t lanes) {
  const lw_window_side *depth = line->depth, *height = line->height, *width = &line->widths[pixel];
  vf32 all[STRIP];
  LW_UNROLL
  for (int j = 0; j < vectors; j++) all[j] = vf32_set(mode == LW_WINDOW_MAX ? -INFINITY : 0.0f);
  for (size_t z = 0; z < depth->count; z++) {
    for (size_t y = 0; y < height->count; y++) {
      const void *row = lw_float_at(dtype, line->image,
                                    tap_offset(mode, depth, z) + tap_offset(mode, height, y) +
                                        (ptrdiff_t)channel);
      gather_row(dtype, mode, row, width, tap_weight(mode, depth, z) * tap_weight(mode, height, y),
                 vectors, lanes, all);
    }
  }
  LW_UNROLL
  for (int j = 0; j < vectors; j++) {
    if (mode == LW_WINDOW_AVERAGE)
      all[j] = vf32_div(all[j],
                        vf32_set(depth->pool.divisor * height->pool.divisor * width->pool.divisor));
    vf32_store_upto(dtype, line->out, pixel * line->channels + channel + j * LW_LANES, all[j],
                    lanes);
  }
}

// A last strip that would be short moves back over channels that are already done.
LW_INLINE void gather_pixels(lw_dtype dtype, lw_window_mode mode, lw_window_line line, int vectors,
                             size_t lanes) {
  const size_t strip = (size_t)vectors * lanes;
  for (size_t pixel = 0; pixel < line.pixels; pixel++) {
    for (size_t c = 0; c < line.channels; c += strip)
      gather_strip(dtype, mode, &line, pixel, LW_MIN(c, line.channels - strip), vectors, lanes);
  }
}

LW_INLINE void gather_as(lw_dtype dtype, lw_window_mode mode, const lw_window_line *line) {
  if (line->channels >= STRIP * LW_LANES) {
    gather_pixels(dtype, mode, *line, STRIP, LW_LANES);
  } else if (line->channels >= LW_LANES) {
    gather_pixels(dtype, mode, *line, 1, LW_LANES);
  } else {
    gather_pixels(dtype, mode, *line, 1, line->channels);
  }
}

static void gather(const lw_window_line *line) {
  LW_ASSERT(lw_computes_in_f32(line->dtype));
  LW_ASSERT(line->mode != LW_WINDOW_BLEND ||
            LW_MAX(line->depth->count, line->height->count) <= LW_MAX_BLENDED);
  if (line->mode == LW_WINDOW_MAX) LW_WITH_DTYPE(line->dtype, gather_as, LW_WINDOW_MAX, line);
  if (line->mode == LW_WINDOW_AVERAGE)
    LW_WITH_DTYPE(line->dtype, gather_as, LW_WINDOW_AVERAGE, line);
  if (line->mode == LW_WINDOW_BLEND) LW_WITH_DTYPE(line->dtype, gather_as, LW_WINDOW_BLEND, line);
  if (line->mode == LW_WINDOW_LIST) LW_WITH_DTYPE(line->dtype, gather_as, LW_WINDOW_LIST, line);
}

const lw_window_kernels LW_TIER_SYMBOL(lw_window_kernels) = {.name = "window_" LW_TIER_NAME,
                                                             .gather = gather};
