#include "simd/sample/grid.h"

#include <math.h>

#include "base/assert.h"
#include "simd/elementwise/elementwise.h"
#include "simd/vec/vec.h"

enum { BLOCK = 2 * LW_MAX_SUMMED_POINTS, MAX_AXIS_TAPS = 4, MAX_TAPS = 16 };

// The taps of a block of points: first along each axis, and then all of them.
typedef struct block {
  _Alignas(64) float coordinates[LW_MAX_SPATIAL][BLOCK];
  int32_t pixels[LW_MAX_SPATIAL][MAX_AXIS_TAPS][BLOCK]; // -1 outside the image
  float axis_weights[LW_MAX_SPATIAL][MAX_AXIS_TAPS][BLOCK];
  uintptr_t addresses[MAX_TAPS][BLOCK];
  float weights[MAX_TAPS][BLOCK];
  float factors[BLOCK], staged[LW_MAX_SPATIAL * BLOCK];
} block;

static const float *as_floats(lw_dtype dtype, const void *x, size_t first, size_t count,
                              float *to) {
  x = lw_float_at(dtype, x, (ptrdiff_t)first);
  if (dtype == LW_F32) return x;
  LW_TIER_SYMBOL(lw_cast_kernels).upcast(&(lw_slice2d){dtype, x, 1, count, 0, 1}, to);
  return to;
}

LW_INLINE void read_points(int rank, const float *restrict grid, size_t count,
                           float (*restrict coordinates)[BLOCK]) {
  for (size_t i = 0; i < count; i++) {
    LW_UNROLL
    for (int axis = 0; axis < rank; axis++) coordinates[axis][i] = grid[i * rank + axis];
  }
}

LW_INLINE vf32 in_pixels(const lw_sampling *job, float length, vf32 x) {
  if (job->in_pixels) return x;
  x = vf32_add(x, vf32_set(1.0f));
  if (job->align_corners) return vf32_mul(x, vf32_set((length - 1) / 2));
  return lw_grid_is_volume(job->rank) ? vf32_sub(vf32_mul(x, vf32_set(length / 2)), vf32_set(0.5f))
                                      : vf32_fma(x, vf32_set(length / 2), vf32_set(-0.5f));
}

LW_INLINE vf32 padded(const lw_sampling *job, float length, vf32 x) {
  if (job->padding == LW_GRID_ZEROS) return x;
  if (job->padding == LW_GRID_REFLECTION) {
    const vf32 margin = vf32_set(job->align_corners ? 0 : 0.5f);
    const vf32 period = vf32_set(2 * (length - (float)job->align_corners));
    const vf32 distance = vf32_abs(vf32_add(x, margin));
    const vf32 phase = vf32_fnma(vf32_trunc(vf32_div(distance, period)), period, distance);
    x = vf32_sub(vf32_min_fast(vf32_abs(phase), vf32_sub(period, phase)), margin);
  }
  return vf32_select(vf32_is_nan(x), vf32_set(lw_grid_is_volume(job->rank) ? length - 1 : 0),
                     vf32_clamp(x, vf32_zero(), vf32_set(length - 1)));
}

// The weights of the two taps that lie t and 1 + t from the point, where u = 1 - t.
LW_INLINE void cubic_weights(vf32 t, vf32 u, vf32 *near, vf32 *far) {
  const vf32 slope = vf32_fnma(t, vf32_set(LW_GRID_CUBIC_A + 2), vf32_set(1.0f));
  *near = vf32_mul(u, vf32_fma(slope, t, vf32_set(1.0f)));
  *far = vf32_mul(vf32_mul(t, vf32_set(LW_GRID_CUBIC_A)), vf32_mul(u, u));
}

LW_INLINE void find_axis_taps(int taps, const lw_sampling *job, int axis, size_t count, block *b) {
  const float length = (float)job->sides[axis];
  for (size_t i = 0; i < count; i += LW_LANES) {
    vf32 x = in_pixels(job, length, vf32_load_upto(LW_F32, b->coordinates[axis], i, count - i));
    if (taps < 4) x = padded(job, length, x);
    const vf32 below = taps == 1 ? vf32_round(x) : vf32_floor(x);
    const vf32 t = vf32_sub(x, below), u = vf32_sub(vf32_set(1.0f), t);
    vf32 weights[MAX_AXIS_TAPS] = {taps == 1 ? vf32_set(1.0f) : u, t};
    if (taps == 4) {
      cubic_weights(t, u, &weights[1], &weights[0]);
      cubic_weights(u, t, &weights[2], &weights[3]);
    }
    LW_UNROLL
    for (int k = 0; k < taps; k++) {
      vf32 pixel = vf32_add(below, vf32_set((float)(k - (taps == 4))));
      // Past 2^23 pixels, reflection gives halves, which eager truncates.
      if (taps == 4) pixel = vf32_trunc(padded(job, length, pixel));
      const vmask inside = vmask_and(vf32_le(vf32_zero(), pixel), vf32_lt(pixel, vf32_set(length)));
      if (lw_grid_is_volume(job->rank)) weights[k] = vf32_select(inside, weights[k], vf32_zero());
      vi32_store(&b->pixels[axis][k][i], vi32_round(vf32_select(inside, pixel, vf32_set(-1.0f))));
      vf32_store(&b->axis_weights[axis][k][i], weights[k]);
    }
  }
}

LW_INLINE void find_taps(int rank, int taps, const lw_sampling *shared, size_t first, size_t count,
                         block *b) {
  lw_sampling job = *shared; // which no store can then change
  job.rank = rank;
  read_points(rank, as_floats(job.grid_dtype, job.grid, first * rank, count * rank, b->staged),
              count, b->coordinates);
  for (int axis = 0; axis < rank; axis++) find_axis_taps(taps, &job, axis, count, b);
  const uintptr_t size = lw_float_size(job.dtype);
  for (int tap = 0; tap < (rank == 3 ? taps : 1) * taps * taps; tap++) {
    const int along[] = {tap % taps, tap / taps % taps, tap / taps / taps};
    for (size_t i = 0; i < lw_round_up(count, LW_LANES); i++) {
      uintptr_t address = (uintptr_t)job.image;
      int32_t outside = 0;
      float weight = 1;
      LW_UNROLL
      for (int axis = 0; axis < rank; axis++) {
        const int32_t pixel = b->pixels[axis][along[axis]][i];
        address += (uint32_t)pixel * ((uintptr_t)job.strides[axis] * size);
        outside |= pixel;
        weight *= b->axis_weights[axis][along[axis]][i];
      }
      b->addresses[tap][i] = outside < 0 ? (uintptr_t)job.zeros : address;
      b->weights[tap][i] = weight;
    }
  }
}

LW_INLINE const void *tap_at(const block *b, int tap, size_t point) {
  return (const void *)b->addresses[tap][point]; // NOLINT(performance-no-int-to-ptr)
}

LW_INLINE vf32 blend(lw_dtype dtype, int taps, const block *b, size_t point, size_t channel,
                     size_t lanes) {
  vf32 sum = vf32_mul(vf32_load_upto(dtype, tap_at(b, 0, point), channel, lanes),
                      vf32_set(b->weights[0][point]));
#pragma GCC unroll 4
  for (int tap = 1; tap < taps; tap++)
    sum = vf32_fma(vf32_load_upto(dtype, tap_at(b, tap, point), channel, lanes),
                   vf32_set(b->weights[tap][point]), sum);
  return sum;
}

// A last vector that would be short moves back over channels that are already done.
LW_INLINE void blend_results(lw_dtype dtype, int taps, const lw_sampling *job, const block *b,
                             const float *factors, size_t results, void *out, size_t lanes) {
  const size_t channels = job->channels, summed = job->summed;
  for (size_t i = 0; i < results; i++) {
    for (size_t c = 0; c < channels; c += lanes) {
      const size_t channel = LW_MIN(c, channels - lanes);
      vf32 y = blend(dtype, taps, b, i * summed, channel, lanes);
      if (factors) y = vf32_mul(y, vf32_set(factors[i * summed]));
      for (size_t point = i * summed + 1; factors && point < (i + 1) * summed; point++)
        y = vf32_fma(blend(dtype, taps, b, point, channel, lanes), vf32_set(factors[point]), y);
      vf32_store_upto(dtype, out, i * channels + channel, y, lanes);
    }
  }
}

// With one channel, the taps are gathered first, and vectors run across the points.
LW_INLINE void blend_plane(int taps, const block *b, size_t results, float *out) {
  float pixels[MAX_TAPS][BLOCK];
  for (size_t i = 0; i < results; i++) {
#pragma GCC unroll 4
    for (int tap = 0; tap < taps; tap++) memcpy(&pixels[tap][i], tap_at(b, tap, i), sizeof(float));
  }
  for (size_t i = 0; i < results; i += LW_LANES) {
    const size_t lanes = results - i;
    vf32 sum = vf32_mul(vf32_load_upto(LW_F32, pixels[0], i, lanes), vf32_load(&b->weights[0][i]));
#pragma GCC unroll 4
    for (int tap = 1; tap < taps; tap++)
      sum = vf32_fma(vf32_load_upto(LW_F32, pixels[tap], i, lanes), vf32_load(&b->weights[tap][i]),
                     sum);
    vf32_store_upto(LW_F32, out, i, sum, lanes);
  }
}

// With three, vectors across them would be mostly empty.
LW_INLINE void blend_colors(int taps, const block *b, size_t results, float *out) {
  enum { COLORS = 3 };
  for (size_t i = 0; i < results; i++) {
    float sums[COLORS] = {0};
#pragma GCC unroll 4
    for (int tap = 0; tap < taps; tap++) {
      const float *pixel = tap_at(b, tap, i), weight = b->weights[tap][i];
      LW_UNROLL
      for (int c = 0; c < COLORS; c++)
        sums[c] = tap ? fmaf(pixel[c], weight, sums[c]) : pixel[c] * weight;
    }
    LW_UNROLL
    for (int c = 0; c < COLORS; c++) out[i * COLORS + c] = sums[c];
  }
}

LW_INLINE void blend_as(lw_dtype dtype, int taps, const lw_sampling *job, const block *b,
                        const float *factors, size_t results, void *out) {
  const bool is_plain = dtype == LW_F32 && !factors;
  if (job->channels >= LW_LANES)
    blend_results(dtype, taps, job, b, factors, results, out, LW_LANES);
  else if (is_plain && job->channels == 1)
    blend_plane(taps, b, results, out);
  else if (is_plain && job->channels == 3)
    blend_colors(taps, b, results, out);
  else
    blend_results(dtype, taps, job, b, factors, results, out, job->channels);
}

static void blend_block(const lw_sampling *job, int taps, const block *b, const float *factors,
                        size_t results, void *out) {
  if (job->dtype == LW_F32 && taps == 4)
    blend_as(LW_F32, 4, job, b, factors, results, out);
  else if (job->dtype == LW_F32 && taps == 1)
    blend_as(LW_F32, 1, job, b, factors, results, out);
  else
    LW_WITH_DTYPE(job->dtype, blend_as, taps, job, b, factors, results, out);
}

static void next_plane(const lw_sampling *job, int taps, size_t count, block *b) {
  const uintptr_t zeros = (uintptr_t)job->zeros;
  const uintptr_t bytes = (uintptr_t)job->image_spacing * lw_float_size(job->dtype);
  for (int tap = 0; tap < taps; tap++)
    for (size_t i = 0; i < lw_round_up(count, LW_LANES); i++)
      b->addresses[tap][i] += b->addresses[tap][i] == zeros ? 0 : bytes;
}

static void sample(const lw_sampling *job) {
  LW_ASSERT(lw_computes_in_f32(job->dtype) && lw_computes_in_f32(job->grid_dtype));
  LW_ASSERT(lw_grid_has_kernel(job->rank, job->fn) && job->channels > 0);
  LW_ASSERT(job->summed >= 1 && job->summed <= (job->factors ? LW_MAX_SUMMED_POINTS : 1));
  const int side = lw_grid_taps(job->fn), taps = (job->rank == 3 ? side : 1) * side * side;
  const size_t most = BLOCK / job->summed;
  block b;
  for (size_t done = 0; done < job->results; done += most) {
    const size_t results = LW_MIN(job->results - done, most);
    const size_t first = done * job->summed, count = results * job->summed;
    if (job->rank == 2 && side == 1) find_taps(2, 1, job, first, count, &b);
    if (job->rank == 2 && side == 2) find_taps(2, 2, job, first, count, &b);
    if (job->rank == 2 && side == 4) find_taps(2, 4, job, first, count, &b);
    if (job->rank == 3 && side == 1) find_taps(3, 1, job, first, count, &b);
    if (job->rank == 3 && side == 2) find_taps(3, 2, job, first, count, &b);
    const float *factors =
        job->factors ? as_floats(job->dtype, job->factors, first, count, b.factors) : NULL;
    for (size_t plane = 0; plane <= job->more_planes; plane++) {
      if (plane) next_plane(job, taps, count, &b);
      const ptrdiff_t at = (ptrdiff_t)(done * job->channels) + (ptrdiff_t)plane * job->out_spacing;
      blend_block(job, taps, &b, factors, results, lw_float_at(job->dtype, job->out, at));
    }
  }
}

const lw_grid_kernels LW_TIER_SYMBOL(lw_grid_kernels) = {"grid_" LW_TIER_NAME, sample};
