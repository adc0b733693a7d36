#include "simd/reduce/window.h"
#include "base/assert.h"

#include <math.h>

#include "simd/vec/pairs.h"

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

#define ALTERNATE_LANE(i) (2 * (i) + ((i) >= LW_LANES / 2))

// With a step of two the vector is whole, and its halves overlap so as to end at its last element.
LW_INLINE vf32 load_lanes(lw_dtype dtype, const void *x, size_t first, size_t lanes, int step) {
  if (step == 1) return vf32_load_upto(dtype, x, first, lanes);
  const vf32 low = vf32_load_as(dtype, x, 2 * first);
  const vf32 high = vf32_load_as(dtype, x, 2 * first + LW_LANES - 1);
  return __builtin_shufflevector(low, high, LW_EACH_LANE(ALTERNATE_LANE));
}

// Sums are kept a row at a time, so that a large window loses little to rounding.
LW_INLINE void gather_row(lw_dtype dtype, lw_window_mode mode, const void *row,
                          const lw_window_side *width, float weight, int vectors, size_t lanes,
                          int step, vf32 *all) {
  vf32 acc[STRIP];
  LW_UNROLL
  for (int j = 0; j < vectors; j++) acc[j] = mode == LW_WINDOW_MAX ? all[j] : vf32_zero();
  for (size_t x = 0; x < width->count; x++) {
    const void *pixel = lw_float_at(dtype, row, tap_offset(mode, width, x));
    LW_UNROLL
    for (int j = 0; j < vectors; j++)
      acc[j] = gather_in(mode, acc[j], load_lanes(dtype, pixel, j * LW_LANES, lanes, step),
                         tap_weight(mode, width, x));
  }
  LW_UNROLL
  for (int j = 0; j < vectors; j++)
    all[j] = mode == LW_WINDOW_MAX ? acc[j] : gather_in(mode, all[j], acc[j], weight);
}

LW_INLINE void gather_strip(lw_dtype dtype, lw_window_mode mode, const lw_window_line *line,
                            size_t pixel, size_t channel, int vectors, size_t lanes, int step) {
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
                 vectors, lanes, step, all);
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
      gather_strip(dtype, mode, &line, pixel, LW_MIN(c, line.channels - strip), vectors, lanes, 1);
  }
}

// Lanes run along the regular pixels, of which there are at least a strip's worth.
LW_INLINE void sweep_pixels(lw_dtype dtype, lw_window_mode mode, lw_window_line line, int vectors,
                            int step) {
  const size_t strip = (size_t)vectors * LW_LANES, last = line.regular_end - strip;
  for (size_t pixel = line.regular_begin; pixel < line.regular_end; pixel += strip)
    gather_strip(dtype, mode, &line, LW_MIN(pixel, last), 0, vectors, LW_LANES, step);
}

LW_INLINE void sweep_as(lw_dtype dtype, lw_window_mode mode, const lw_window_line *line) {
  const bool is_long = line->regular_end - line->regular_begin >= 2 * LW_LANES;
  if (line->step == 1 && is_long) sweep_pixels(dtype, mode, *line, 2, 1);
  if (line->step == 1 && !is_long) sweep_pixels(dtype, mode, *line, 1, 1);
  if (line->step == 2 && is_long) sweep_pixels(dtype, mode, *line, 2, 2);
  if (line->step == 2 && !is_long) sweep_pixels(dtype, mode, *line, 1, 2);
  for (size_t pixel = 0; pixel < line->pixels; pixel++) {
    if (pixel == line->regular_begin) pixel = line->regular_end;
    if (pixel < line->pixels) gather_strip(dtype, mode, line, pixel, 0, 1, 1, 1);
  }
}

LW_INLINE void gather_as(lw_dtype dtype, lw_window_mode mode, const lw_window_line *line) {
  const bool pools = mode == LW_WINDOW_MAX || mode == LW_WINDOW_AVERAGE;
  if (pools && line->regular_end >= line->regular_begin + LW_LANES) {
    sweep_as(dtype, mode, line);
  } else if (line->channels >= STRIP * LW_LANES) {
    gather_pixels(dtype, mode, *line, STRIP, LW_LANES);
  } else if (line->channels >= LW_LANES) {
    gather_pixels(dtype, mode, *line, 1, LW_LANES);
  } else {
    gather_pixels(dtype, mode, *line, 1, line->channels);
  }
}

LW_INLINE void copy_elements(size_t size, lw_window_line line, const char *row) {
#pragma GCC unroll 4
  for (size_t pixel = 0; pixel < line.pixels; pixel++)
    memcpy((char *)line.out + pixel * size, row + line.widths[pixel].pool.first * (ptrdiff_t)size,
           size);
}

static void copy_pixels(lw_window_line line) {
  const size_t size = lw_float_size(line.dtype), bytes = line.channels * size;
  const char *row =
      lw_float_at(line.dtype, line.image, line.depth->pool.first + line.height->pool.first);
  if (line.channels == 1 && size == 2) copy_elements(2, line, row);
  if (line.channels == 1 && size == 4) copy_elements(4, line, row);
  for (size_t pixel = 0; line.channels > 1 && pixel < line.pixels; pixel++) {
    const char *from = row + line.widths[pixel].pool.first * (ptrdiff_t)size;
    char *to = (char *)line.out + pixel * bytes;
    if (bytes < sizeof(vi32)) memcpy(to, from, bytes);
    for (size_t i = 0; bytes >= sizeof(vi32) && i < bytes; i += sizeof(vi32)) {
      const size_t at = LW_MIN(i, bytes - sizeof(vi32));
      memcpy(to + at, from + at, sizeof(vi32));
    }
  }
}

// The first of equal maxima stays, but the last NaN. A lane keeps its tap's distance from the
// window's first position, in two halves if the window reaches so far.
LW_INLINE void locate_maxima(lw_dtype dtype, const lw_window_line *line, size_t pixel,
                             size_t channel, int vectors, size_t lanes, bool is_far) {
  const lw_window_side *depth = line->depth, *height = line->height, *width = &line->widths[pixel];
  vf32 best[STRIP], low[STRIP], high[STRIP];
  LW_UNROLL
  for (int j = 0; j < vectors; j++) best[j] = vf32_set(-INFINITY), low[j] = high[j] = vf32_zero();
  for (size_t z = 0; z < depth->count; z++) {
    for (size_t y = 0; y < height->count; y++) {
      const ptrdiff_t row =
          tap_offset(LW_WINDOW_MAX, depth, z) + tap_offset(LW_WINDOW_MAX, height, y);
      uint64_t distance = z * depth->pool.position_step + y * height->pool.position_step;
      for (size_t x = 0; x < width->count; x++, distance += width->pool.position_step) {
        const void *tap =
            lw_float_at(dtype, line->image, row + tap_offset(LW_WINDOW_MAX, width, x));
        LW_UNROLL
        for (int j = 0; j < vectors; j++) {
          const vf32 value = vf32_load_upto(dtype, tap, channel + j * LW_LANES, lanes);
          const vmask higher = vmask_or(vf32_lt(best[j], value), vf32_is_nan(value));
          best[j] = vf32_select(higher, value, best[j]);
          low[j] = vf32_select(higher, vf32_of_bits(vi32_set((int32_t)distance)), low[j]);
          if (is_far)
            high[j] =
                vf32_select(higher, vf32_of_bits(vi32_set((int32_t)(distance >> 32))), high[j]);
        }
      }
    }
  }
  int32_t lows[STRIP * LW_LANES], highs[STRIP * LW_LANES];
  LW_UNROLL
  for (int j = 0; j < vectors; j++) {
    vi32_store(lows + j * LW_LANES, vf32_bits(low[j]));
    vi32_store(highs + j * LW_LANES, vf32_bits(high[j]));
  }
  const int64_t first = depth->count && height->count && width->count
                            ? depth->pool.position + height->pool.position + width->pool.position
                            : 0;
  int64_t *out = (int64_t *)line->out + pixel * line->channels + channel;
  for (size_t i = 0; i < (size_t)vectors * lanes; i++)
    out[i] = first + ((is_far ? (int64_t)highs[i] << 32 : 0) | (uint32_t)lows[i]);
}

LW_INLINE uint64_t reach_of(const lw_window_side *side) {
  return side->count * (uint64_t)side->pool.position_step;
}

LW_INLINE void locate_as(lw_dtype dtype, const lw_window_line *shared) {
  const lw_window_line line = *shared;
  for (size_t pixel = 0; pixel < line.pixels; pixel++) {
    const bool is_far =
        (reach_of(line.depth) + reach_of(line.height) + reach_of(&line.widths[pixel])) >> 32;
    size_t c = 0;
    for (; !is_far && c + STRIP * LW_LANES <= line.channels; c += STRIP * LW_LANES)
      locate_maxima(dtype, &line, pixel, c, STRIP, LW_LANES, false);
    for (; !is_far && c + LW_LANES <= line.channels; c += LW_LANES)
      locate_maxima(dtype, &line, pixel, c, 1, LW_LANES, false);
    for (; c < line.channels; c += LW_LANES)
      locate_maxima(dtype, &line, pixel, c, 1, LW_MIN(line.channels - c, LW_LANES), true);
  }
}

static void gather(const lw_window_line *line) {
  LW_ASSERT(lw_computes_in_f32(line->dtype));
  LW_ASSERT(line->mode != LW_WINDOW_BLEND ||
            LW_MAX(line->depth->count, line->height->count) <= LW_MAX_BLENDED);
  if (line->mode == LW_WINDOW_NEAREST) copy_pixels(*line);
  if (line->mode == LW_WINDOW_ARGMAX) LW_WITH_DTYPE(line->dtype, locate_as, line);
  if (line->mode == LW_WINDOW_MAX) LW_WITH_DTYPE(line->dtype, gather_as, LW_WINDOW_MAX, line);
  if (line->mode == LW_WINDOW_AVERAGE)
    LW_WITH_DTYPE(line->dtype, gather_as, LW_WINDOW_AVERAGE, line);
  if (line->mode == LW_WINDOW_BLEND) LW_WITH_DTYPE(line->dtype, gather_as, LW_WINDOW_BLEND, line);
  if (line->mode == LW_WINDOW_LIST) LW_WITH_DTYPE(line->dtype, gather_as, LW_WINDOW_LIST, line);
}

const lw_window_kernels LW_TIER_SYMBOL(lw_window_kernels) = {.name = "window_" LW_TIER_NAME,
                                                             .gather = gather};
