// The polynomials are evaluated at A, -A, B, -B, C, 0 and infinity, in that order. Among points
// with few bits, these have the least rounding error. Lagrange's denominators go into the weights.
#include "simd/conv/winograd_1d.h"

#include "base/assert.h"
#include "base/tensor.h"
#include "simd/conv/ukernels/winograd_lines.h"

#define A 0.9375f
#define B 1.875f
#define C 0.375f

enum { TILE = LW_LINE_TILE, POINTS = LW_LINE_POINTS, FLOOR = TILE };

LW_INLINE vf32 rectify(vf32 x, vf32 slope) {
  return vf32_select(vf32_lt(vf32_zero(), x), x, vf32_mul(x, slope));
}

// What the loops over the input are specialized for.
typedef struct variant {
  lw_dtype dtype;
  bool rectifies, inside;
} variant;

LW_INLINE void input_vector(variant as, const lw_line_tiles *t, ptrdiff_t position, size_t channel,
                            size_t count, vf32 slope, float *to, size_t stride) {
  vf32 d[POINTS], factored[POINTS - 1], points[POINTS - 1];
  LW_UNROLL
  for (int i = 0; i < POINTS; i++) {
    const ptrdiff_t at = position + i * t->dilation;
    d[i] = vf32_zero();
    if (as.inside || (at >= 0 && at < t->length))
      d[i] =
          vf32_load_upto(as.dtype, lw_float_at(as.dtype, t->line, at * t->stride), channel, count);
    if (as.rectifies) d[i] = rectify(d[i], slope);
  }
  // Every other point's polynomial has a root at C.
  LW_UNROLL
  for (int i = 0; i < POINTS - 1; i++) factored[i] = less_times(d[i + 1], C, d[i]);
  transform_six(A, B, factored, points);
  LW_UNROLL
  for (int i = 0; i < 4; i++) vf32_store(to + i * stride, points[i + 1]);
  vf32_store(to + LW_FIRST_TAP_POINT * stride, points[0]);
  vf32_store(to + LW_LAST_TAP_POINT * stride, points[5]);
  transform_six(A, B, d, points);
  vf32_store(to + 4 * stride, points[5]);
}

LW_INLINE void input_tiles(lw_dtype dtype, bool rectifies, lw_line_tiles t, float *to,
                           size_t point_stride, size_t tile_stride) {
  const vf32 slope = vf32_set(t.slope ? *t.slope : 1);
  for (; t.count; t.count--, to += tile_stride) {
    size_t i = 0;
    if (t.position >= 0 && t.position + (POINTS - 1) * t.dilation < t.length) {
      for (; i + LW_LANES <= t.channels; i += LW_LANES)
        input_vector((variant){dtype, rectifies, true}, &t, t.position, i, LW_LANES, slope, to + i,
                     point_stride);
    }
    for (; i < t.channels; i += LW_LANES)
      input_vector((variant){dtype, rectifies, false}, &t, t.position, i, t.channels - i, slope,
                   to + i, point_stride);
    t.position++;
    if (++t.sequence < t.dilation) continue;
    t.sequence = 0;
    t.position += (TILE - 1) * t.dilation;
  }
}

static void transform_input(const lw_line_tiles *tiles, float *to, size_t point_stride,
                            size_t tile_stride) {
  LW_ASSERT(!tiles->slope || tiles->dtype == LW_F32);
  if (tiles->slope)
    input_tiles(LW_F32, true, *tiles, to, point_stride, tile_stride);
  else
    LW_WITH_DTYPE(tiles->dtype, input_tiles, false, *tiles, to, point_stride, tile_stride);
}

// At `point` and its negative, where the other pair is at `other`.
LW_INLINE void weights_pair(const vf32 g[TILE], float point, float other, float *to,
                            size_t stride) {
  const vf32 even = add_times(g[0], point * point, g[2]),
             odd = add_times(g[1], point * point, g[3]);
  const double shared = 2.0 * point * point * (point * point - other * other);
  vf32_store(to,
             vf32_mul(add_times(even, point, odd), vf32_set((float)(1 / (shared * (point - C))))));
  vf32_store(to + stride, vf32_mul(less_times(even, point, odd),
                                   vf32_set((float)(1 / (shared * (-point - C))))));
}

LW_INLINE void weights_as(lw_dtype dtype, const void *const taps[TILE], size_t count, float *to,
                          size_t stride) {
  const void *const from[TILE] = {taps[0], taps[1], taps[2], taps[3]};
  const float over_c = (float)(1 / ((double)C * (C * C - A * A) * (C * C - B * B)));
  const float over_zero = (float)(-1 / ((double)C * A * A * B * B));
  for (size_t i = 0; i < count; i += LW_LANES, to += LW_LANES) {
    vf32 g[TILE];
    LW_UNROLL
    for (int j = 0; j < TILE; j++) g[j] = from[j] ? vf32_load_as(dtype, from[j], i) : vf32_zero();
    weights_pair(g, A, B, to, stride);
    weights_pair(g, B, A, to + 2 * stride, stride);
    const vf32 at_c = add_times(g[0], C, add_times(g[1], C, add_times(g[2], C, g[3])));
    vf32_store(to + 4 * stride, vf32_mul(at_c, vf32_set(over_c)));
    if (from[0]) vf32_store(to + LW_FIRST_TAP_POINT * stride, vf32_mul(g[0], vf32_set(over_zero)));
    if (from[3]) vf32_store(to + LW_LAST_TAP_POINT * stride, g[3]);
  }
}

static void transform_weights(const void *const taps[TILE], lw_dtype dtype, size_t count, float *to,
                              size_t stride) {
  LW_WITH_DTYPE(dtype, weights_as, taps, count, to, stride);
}

// The mass is the sum of the seven points' magnitudes, each by about its largest factor in a
// result; or NaN if that is not finite. As shares of it, a typical result is 2^-3, and its error
// 2^-25. A result is in doubt below a floor: FAINT, which one in 100 is by chance; or the mass
// itself, if that is a JUMP above a neighbour's, as an outlier makes it. Its error is harmless even
// so if the products in its own window are AMPLE times the floor.
#define FAINT 0x1p-10f
#define JUMP 32.0f
#define AMPLE 2.0f

// Gives the mass, and the smallest magnitude of a result.
LW_INLINE vf32 output_vector(float *at, size_t stride, vf32 *least) {
  vf32 m[POINTS], y[TILE];
  LW_UNROLL
  for (int i = 0; i < POINTS; i++) m[i] = vf32_load(at + i * stride);
  const vf32 even_a = vf32_add(m[0], m[1]), odd_a = vf32_sub(m[0], m[1]);
  const vf32 even_b = vf32_add(m[2], m[3]), odd_b = vf32_sub(m[2], m[3]);
  y[0] = vf32_add(vf32_add(even_a, even_b), vf32_add(m[4], m[LW_FIRST_TAP_POINT]));
  y[1] = add_times(add_times(vf32_mul(m[4], vf32_set(C)), B, odd_b), A, odd_a);
  y[2] = add_times(add_times(vf32_mul(m[4], vf32_set(C * C)), B * B, even_b), A * A, even_a);
  y[3] = add_times(add_times(add_times(m[LW_LAST_TAP_POINT], C * C * C, m[4]), B * B * B, odd_b),
                   A * A * A, odd_a);
  vf32 mass = vf32_add(add_magnitudes(m[0], m[1]), add_magnitudes(m[4], m[5]));
  mass = add_times(vf32_add(mass, vf32_abs(m[6])), B * B * B, add_magnitudes(m[2], m[3]));
  // With room to spare, so that no result overflows unnoticed.
  mass = add_times(mass, 0, vf32_add(mass, mass));
  LW_UNROLL
  for (int i = 0; i < TILE; i++) vf32_store(at + i * stride, y[i]);
  *least = vf32_min_fast(vf32_min_fast(vf32_abs(y[0]), vf32_abs(y[1])),
                         vf32_min_fast(vf32_abs(y[2]), vf32_abs(y[3])));
  return mass;
}

static unsigned transform_output(float *points, size_t point_stride, size_t tile_stride,
                                 size_t tiles) {
  LW_ASSERT(tiles <= LW_LINE_NEIGHBOURS);
  unsigned doubtful = 0;
  for (int v = 0; v < VECTORS; v++, points += LW_LANES) {
    vf32 mass[LW_LINE_NEIGHBOURS], least[LW_LINE_NEIGHBOURS], lightest = vf32_set(__builtin_inff());
    for (size_t i = 0; i < tiles; i++) {
      mass[i] = output_vector(points + i * tile_stride, point_stride, &least[i]);
      lightest = vf32_select(vf32_lt(mass[i], lightest), mass[i], lightest);
    }
    const vf32 usual = vf32_mul(lightest, vf32_set(JUMP));
    for (size_t i = 0; i < tiles; i++) {
      const vf32 bound =
          vf32_select(vf32_lt(usual, mass[i]), mass[i], vf32_mul(mass[i], vf32_set(FAINT)));
      vf32_store(points + i * tile_stride + FLOOR * point_stride, bound);
      doubtful |= (unsigned)!vmask_all(vf32_le(bound, least[i])) << i;
    }
  }
  return doubtful;
}

// Adds up magnitudes until they are ample for every result in doubt. All results go side by side,
// because a branch for each could not be predicted.
LW_INLINE bool vouches_as(lw_dtype dtype, const float *points, size_t stride, const lw_witness *w) {
  enum { STEP = LW_LANES < 8 ? LW_LANES : 8 };
  vf32 lacking[TILE][VECTORS];
  LW_UNROLL
  for (size_t i = 0; i < TILE * VECTORS; i++) {
    const size_t result = i / VECTORS, v = i % VECTORS;
    const vf32 floor = vf32_load(points + FLOOR * stride + v * LW_LANES);
    const vmask clear =
        vf32_le(floor, vf32_abs(vf32_load(points + result * stride + v * LW_LANES)));
    lacking[result][v] = vf32_zero();
    if (result < w->count)
      lacking[result][v] = vf32_select(clear, vf32_zero(), vf32_mul(floor, vf32_set(AMPLE)));
  }
  for (size_t first = 0; first + STEP <= w->channels; first += STEP) {
    float inputs[TILE][LW_LANES];
    LW_UNROLL
    for (size_t i = 0; i < TILE; i++) {
      vf32 x = w->pixels[i] ? vf32_load_upto(w->dtype, w->pixels[i], first, STEP) : vf32_zero();
      vf32_store(inputs[i], vf32_abs(w->slope ? rectify(x, vf32_set(*w->slope)) : x));
    }
    LW_UNROLL
    for (size_t j = 0; j < STEP * VECTORS; j++) {
      const size_t k = j / VECTORS, v = j % VECTORS;
      const vf32 weight =
          vf32_abs(vf32_load_as(dtype, w->weights, (first + k) * COLUMNS + v * LW_LANES));
      LW_UNROLL
      for (size_t i = 0; i < TILE; i++)
        lacking[i][v] = vf32_fnma(vf32_set(inputs[i][k]), weight, lacking[i][v]);
    }
    vmask ample = vmask_first(LW_LANES);
    LW_UNROLL
    for (size_t i = 0; i < TILE * VECTORS; i++)
      ample = vmask_and(ample, vf32_le(lacking[i / VECTORS][i % VECTORS], vf32_zero()));
    if (vmask_all(ample)) return true;
  }
  return false;
}

static bool vouches(const float *points, size_t point_stride, const lw_witness *witness) {
  return LW_WITH_DTYPE(witness->weight_dtype, vouches_as, points, point_stride, witness);
}

const lw_winograd_1d_kernels LW_TIER_SYMBOL(lw_winograd_1d_kernels) = {
    "winograd_1d_" LW_TIER_NAME, transform_input, transform_weights, transform_output, vouches};
