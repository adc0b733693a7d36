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

static void copy_pixels(lw_window_line line) {
  const size_t size = lw_float_size(line.dtype), bytes = line.channels * size;
  const char *row =
      lw_float_at(line.dtype, line.image, line.depth->pool.first + line.height->pool.first);
  for (size_t pixel = 0; pixel < line.pixels; pixel++) {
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
// window's first position, in two halves.
LW_INLINE void locate_maxima(lw_dtype dtype, const lw_window_line *line, size_t pixel,
                             size_t channel) {
  const lw_window_side *depth = line->depth, *height = line->height, *width = &line->widths[pixel];
  const size_t lanes = LW_MIN(line->channels - channel, LW_LANES);
  vf32 best = vf32_set(-INFINITY), low = vf32_zero(), high = vf32_zero();
  for (size_t z = 0; z < depth->count; z++) {
    for (size_t y = 0; y < height->count; y++) {
      const ptrdiff_t row =
          tap_offset(LW_WINDOW_MAX, depth, z) + tap_offset(LW_WINDOW_MAX, height, y);
      uint64_t distance = z * depth->pool.position_step + y * height->pool.position_step;
      for (size_t x = 0; x < width->count; x++, distance += width->pool.position_step) {
        const void *tap =
            lw_float_at(dtype, line->image, row + tap_offset(LW_WINDOW_MAX, width, x));
        const vf32 value = vf32_load_upto(dtype, tap, channel, lanes);
        const vmask higher = vmask_or(vf32_lt(best, value), vf32_is_nan(value));
        best = vf32_select(higher, value, best);
        low = vf32_select(higher, vf32_of_bits(vi32_set((int32_t)distance)), low);
        if (distance >> 32)
          high = vf32_select(higher, vf32_of_bits(vi32_set((int32_t)(distance >> 32))), high);
      }
    }
  }
  int32_t lows[LW_LANES], highs[LW_LANES];
  vi32_store(lows, vf32_bits(low));
  vi32_store(highs, vf32_bits(high));
  const int64_t first = depth->count && height->count && width->count
                            ? depth->pool.position + height->pool.position + width->pool.position
                            : 0;
  int64_t positions[LW_LANES], *out = (int64_t *)line->out + pixel * line->channels + channel;
  for (int i = 0; i < LW_LANES; i++)
    positions[i] = first + ((int64_t)highs[i] << 32 | (uint32_t)lows[i]);
  if (lanes == LW_LANES)
    memcpy(out, positions, sizeof positions);
  else
    memcpy(out, positions, lanes * sizeof *positions);
}

LW_INLINE void locate_as(lw_dtype dtype, const lw_window_line *line) {
  for (size_t pixel = 0; pixel < line->pixels; pixel++)
    for (size_t c = 0; c < line->channels; c += LW_LANES) locate_maxima(dtype, line, pixel, c);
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
