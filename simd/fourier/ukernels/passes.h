// The butterflies and passes of a complex transform whose points are vectors.
#ifndef LW_SIMD_FOURIER_UKERNELS_PASSES_H
#define LW_SIMD_FOURIER_UKERNELS_PASSES_H

#include "simd/fourier/kernel.h"
#include "simd/vec/vec.h"

// A block of at most this size stays in the first-level cache through all its passes.
enum { CACHED_BYTES = 24 << 10 };

typedef struct point {
  vf32 re, im;
} point;

LW_INLINE point plus(point a, point b) {
  return (point){vf32_add(a.re, b.re), vf32_add(a.im, b.im)};
}
LW_INLINE point minus(point a, point b) {
  return (point){vf32_sub(a.re, b.re), vf32_sub(a.im, b.im)};
}
// a + i b, and a - i b
LW_INLINE point plus_i(point a, point b) {
  return (point){vf32_sub(a.re, b.im), vf32_add(a.im, b.re)};
}
LW_INLINE point minus_i(point a, point b) {
  return (point){vf32_add(a.re, b.im), vf32_sub(a.im, b.re)};
}
LW_INLINE point conjugate(point a) { return (point){a.re, vf32_neg(a.im)}; }
LW_INLINE point times(point a, point b) {
  return (point){vf32_fnma(a.im, b.im, vf32_mul(a.re, b.re)),
                 vf32_fma(a.im, b.re, vf32_mul(a.re, b.im))};
}
// a + b * factor
LW_INLINE point plus_scaled(point a, point b, float factor) {
  return (point){vf32_fma(b.re, vf32_set(factor), a.re), vf32_fma(b.im, vf32_set(factor), a.im)};
}
LW_INLINE point entry(const float *table, size_t index) {
  return (point){vf32_set(table[2 * index]), vf32_set(table[2 * index + 1])};
}

// A butterfly's points, and the twiddles of all but its first result, which may be NULL.
typedef struct column {
  point *x;
  size_t span;
  const float *twiddles;
} column;

LW_INLINE point get(column c, size_t q) { return c.x[q * c.span]; }
LW_INLINE void put(column c, size_t q, point y) {
  c.x[q * c.span] = c.twiddles && q ? times(y, entry(c.twiddles, q - 1)) : y;
}

LW_INLINE void four_points(point *y, point a, point b, point c, point d) {
  const point even_sum = plus(a, c), even_rest = minus(a, c);
  const point odd_sum = plus(b, d), odd_rest = minus(b, d);
  y[0] = plus(even_sum, odd_sum);
  y[1] = minus_i(even_rest, odd_rest);
  y[2] = minus(even_sum, odd_sum);
  y[3] = plus_i(even_rest, odd_rest);
}

LW_INLINE void radix_2(column c) {
  const point a = get(c, 0), b = get(c, 1);
  put(c, 0, plus(a, b));
  put(c, 1, minus(a, b));
}

LW_INLINE void radix_4(column c) {
  point y[4];
  four_points(y, get(c, 0), get(c, 1), get(c, 2), get(c, 3));
  LW_UNROLL
  for (size_t q = 0; q < 4; q++) put(c, q, y[q]);
}

LW_INLINE void radix_8(column c) {
  const float root = 0.70710678118654752F;
  point even[4], odd[4];
  four_points(even, get(c, 0), get(c, 2), get(c, 4), get(c, 6));
  four_points(odd, get(c, 1), get(c, 3), get(c, 5), get(c, 7));
  const point first = minus_i(odd[1], odd[1]), third = plus_i(odd[3], odd[3]);
  put(c, 0, plus(even[0], odd[0]));
  put(c, 4, minus(even[0], odd[0]));
  put(c, 1, plus_scaled(even[1], first, root));
  put(c, 5, plus_scaled(even[1], first, -root));
  put(c, 2, minus_i(even[2], odd[2]));
  put(c, 6, plus_i(even[2], odd[2]));
  put(c, 3, plus_scaled(even[3], third, -root));
  put(c, 7, plus_scaled(even[3], third, root));
}

// Results q and radix - q share their products: cosines of sums, and sines of differences.
LW_INLINE void odd_radix(size_t radix, column c, const float *roots) {
  const size_t half = radix / 2;
  const point first = get(c, 0);
  point sums[LW_FFT_MAX_RADIX / 2], rests[LW_FFT_MAX_RADIX / 2], total = first;
  for (size_t j = 0; j < half; j++) {
    const point a = get(c, j + 1), b = get(c, radix - 1 - j);
    sums[j] = plus(a, b);
    rests[j] = minus(a, b);
    total = plus(total, sums[j]);
  }
  put(c, 0, total);
  for (size_t q = 1; q <= half; q++) {
    point cosines = first, sines = {vf32_zero(), vf32_zero()};
    for (size_t j = 0, turn = q; j < half; j++, turn += turn + q < radix ? q : q - radix) {
      cosines = plus_scaled(cosines, sums[j], roots[2 * turn]);
      sines = plus_scaled(sines, rests[j], roots[2 * turn + 1]);
    }
    put(c, q, plus_i(cosines, sines));
    put(c, radix - q, minus_i(cosines, sines));
  }
}

LW_INLINE void butterfly(size_t radix, column c, const float *roots) {
  if (radix == 2) radix_2(c);
  if (radix == 4) radix_4(c);
  if (radix == 8) radix_8(c);
  if (radix % 2) odd_radix(radix, c, roots);
}

LW_INLINE void pass_as(size_t radix, lw_fft_pass pass, point *x, size_t count) {
  for (const point *end = x + count; x < end; x += radix * pass.span) {
    butterfly(radix, (column){x, pass.span, NULL}, pass.roots);
    for (size_t j = 1; j < pass.span; j++)
      butterfly(radix, (column){x + j, pass.span, pass.twiddles + 2 * j * (radix - 1)}, pass.roots);
  }
}

static void run_pass(const lw_fft_pass *pass, point *x, size_t count) {
  switch (pass->radix) {
  case 2:
    pass_as(2, *pass, x, count);
    break;
  case 3:
    pass_as(3, *pass, x, count);
    break;
  case 4:
    pass_as(4, *pass, x, count);
    break;
  case 5:
    pass_as(5, *pass, x, count);
    break;
  case 8:
    pass_as(8, *pass, x, count);
    break;
  default:
    pass_as(pass->radix | 1, *pass, x, count);
  }
}

// Depth first, so that only the passes over the largest blocks leave the first-level cache.
// NOLINTNEXTLINE(misc-no-recursion): as deep as there are passes
static void run_passes(const lw_fft_plan *plan, size_t first, point *x, size_t count) {
  if (count * sizeof *x <= CACHED_BYTES) {
    for (size_t i = first; i < plan->pass_count; i++) run_pass(&plan->passes[i], x, count);
    return;
  }
  const lw_fft_pass *pass = &plan->passes[first];
  run_pass(pass, x, count);
  for (size_t q = 0; q < pass->radix; q++)
    run_passes(plan, first + 1, x + q * pass->span, pass->span);
}

#endif
