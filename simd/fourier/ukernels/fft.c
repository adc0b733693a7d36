// Lines are transposed into a vector for each float, transformed in place, and transposed back in
// the order that the plan gives.
#include "base/assert.h"
#include "simd/fourier/ukernels/passes.h"
#include "simd/vec/pairs.h"

// Whether the lines lie side by side, so that a vector spans them as it is.
static bool adjoin(const lw_fft_lines *side, size_t lines, size_t parts) {
  for (size_t i = 1; i < lines; i++)
    if (side->starts[i] != side->starts[0] + (ptrdiff_t)(i * parts)) return false;
  return true;
}

// It writes whole tiles. The lanes past the last line repeat it.
LW_INLINE void load_tile(const float *const *rows, const float *window, size_t first, size_t count,
                         vf32 *x) {
  vf32 tile[LW_LANES];
  LW_UNROLL
  for (int i = 0; i < LW_LANES; i++) tile[i] = vf32_load_upto(LW_F32, rows[i], first, count);
  if (window) {
    const vf32 weights = vf32_load_upto(LW_F32, window, first, count);
    LW_UNROLL
    for (int i = 0; i < LW_LANES; i++) tile[i] = vf32_mul(tile[i], weights);
  }
  vf32_transpose(tile);
  LW_UNROLL
  for (int i = 0; i < LW_LANES; i++) x[first + i] = tile[i];
}

static void load(const lw_fft_job *job, vf32 *x) {
  const lw_fft_lines *from = &job->from;
  const size_t lines = job->lines, parts = lw_fft_parts(job->plan->kind, false);
  const size_t floats = from->count * parts;
  const float *window = parts == 1 ? job->window : NULL, *rows[LW_LANES];
  for (size_t i = 0; i < LW_LANES; i++) rows[i] = from->data + from->starts[LW_MIN(i, lines - 1)];
  if (from->stride == (ptrdiff_t)parts) {
    size_t f = 0;
    for (; f + LW_LANES <= floats; f += LW_LANES) load_tile(rows, window, f, LW_LANES, x);
    if (f < floats) load_tile(rows, window, f, floats - f, x);
    return;
  }
  const bool adjoins = adjoin(from, lines, parts);
  for (size_t k = 0; k < from->count; k++) {
    const ptrdiff_t at = (ptrdiff_t)k * from->stride;
    float gathered[2 * LW_LANES];
    for (size_t i = 0; !adjoins && i < lines * parts; i++)
      gathered[i] = rows[i >> (parts - 1)][at + (ptrdiff_t)(i & (parts - 1))];
    const float *elements = adjoins ? rows[0] + at : gathered;
    if (parts == 2)
      vf32_load_pairs(elements, lines, &x[2 * k], &x[2 * k + 1]);
    else
      x[k] = vf32_mul(vf32_load_upto(LW_F32, elements, 0, lines), vf32_set(window ? window[k] : 1));
  }
}

LW_INLINE void store_tile(float *const *rows, size_t lines, const uint32_t *places, vf32 factors,
                          size_t first, size_t count, const vf32 *x) {
  vf32 tile[LW_LANES];
  LW_UNROLL
  for (int i = 0; i < LW_LANES; i++) tile[i] = x[places[first + i]];
  vf32_transpose(tile);
  LW_UNROLL
  for (size_t i = 0; i < LW_LANES; i++)
    if (i < lines) vf32_store_upto(LW_F32, rows[i], first, vf32_mul(tile[i], factors), count);
}

static void store(const lw_fft_job *job, const vf32 *x) {
  const lw_fft_lines *to = &job->to;
  const size_t lines = job->lines, parts = lw_fft_parts(job->plan->kind, true);
  const size_t floats = to->count * parts;
  const uint32_t *places = job->plan->places;
  const float *window = parts == 1 ? job->window : NULL;
  float *rows[LW_LANES], scales[LW_LANES];
  for (size_t i = 0; i < LW_LANES; i++) {
    rows[i] = to->data + to->starts[LW_MIN(i, lines - 1)];
    scales[i] = job->plan->scales[i % 2];
  }
  if (to->stride == (ptrdiff_t)parts) {
    for (size_t f = 0; f < floats; f += LW_LANES) {
      vf32 factors = vf32_load(scales);
      if (window) factors = vf32_mul(factors, vf32_load_upto(LW_F32, window, f, floats - f));
      if (f + LW_LANES <= floats)
        store_tile(rows, lines, places, factors, f, LW_LANES, x);
      else
        store_tile(rows, lines, places, factors, f, floats - f, x);
    }
    return;
  }
  const bool adjoins = adjoin(to, lines, parts);
  for (size_t k = 0; k < to->count; k++) {
    const ptrdiff_t at = (ptrdiff_t)k * to->stride;
    float spread[2 * LW_LANES], *elements = adjoins ? rows[0] + at : spread;
    const vf32 first =
        vf32_mul(x[places[k * parts]], vf32_set(scales[0] * (window ? window[k] : 1)));
    if (parts == 2)
      vf32_store_pairs(elements, lines, first, vf32_mul(x[places[2 * k + 1]], vf32_set(scales[1])));
    else
      vf32_store_upto(LW_F32, elements, 0, first, lines);
    for (size_t i = 0; !adjoins && i < lines * parts; i++)
      rows[i >> (parts - 1)][at + (ptrdiff_t)(i & (parts - 1))] = spread[i];
  }
}

// Bluestein's method, which leaves the frequencies in order.
static void convolve(const lw_fft_plan *plan, point *x) {
  const size_t n = plan->padded;
  point *y = x + n;
  for (size_t k = 0; k < plan->points; k++) x[k] = times(x[k], entry(plan->bluestein.chirp, k));
  memset(x + plan->points, 0, (n - plan->points) * sizeof *x);
  run_passes(plan, 0, x, n);
  for (size_t k = 0; k < n; k++) y[k] = times(x[plan->order[k]], entry(plan->bluestein.filter, k));
  run_passes(plan, 0, y, n);
  for (size_t k = 0; k < plan->points; k++)
    x[k] = times(y[plan->order[k ? n - k : 0]], entry(plan->bluestein.chirp, k));
}

// Between a real signal's spectrum and that of its pairs of samples taken as complex numbers,
// either way, with a gain of two. Frequency k is at order[k], or at k if that is NULL.
static void exchange_halves(const lw_fft_plan *plan, const uint32_t *order, point *x) {
  const size_t points = plan->points;
  for (size_t k = 1; k <= points / 2; k++) {
    point *low = x + (order ? order[k] : k), *high = x + (order ? order[points - k] : points - k);
    const point a = *low, b = conjugate(*high);
    const point even = plus(a, b), odd = times(minus(a, b), entry(plan->halves, k));
    *low = plus(even, odd);
    *high = (point){vf32_sub(even.re, odd.re), vf32_sub(odd.im, even.im)};
  }
}

static void before_passes(const lw_fft_plan *plan, point *x) {
  const size_t points = plan->points;
  if (plan->kind == LW_FFT_HERMITIAN && plan->halves) {
    x[0] = (point){vf32_add(x[0].re, x[points].re), vf32_sub(x[0].re, x[points].re)};
    exchange_halves(plan, NULL, x);
  } else if (plan->kind == LW_FFT_HERMITIAN) {
    x[0].im = vf32_zero();
    for (size_t k = 1; k <= points / 2; k++) x[points - k] = conjugate(x[k]);
  } else if (plan->kind == LW_FFT_REAL && !plan->halves) {
    for (size_t k = points; k-- > 0;) {
      const vf32 sample = k % 2 ? x[k / 2].im : x[k / 2].re;
      x[k] = (point){sample, vf32_zero()};
    }
  }
}

static void after_real_passes(const lw_fft_plan *plan, point *x) {
  if (plan->halves) {
    const point twice = plus(x[0], x[0]);
    x[0].re = vf32_add(twice.re, twice.im);
    x[plan->points] = (point){vf32_sub(twice.re, twice.im), vf32_zero()};
    exchange_halves(plan, plan->bluestein.chirp ? NULL : plan->order, x);
  }
  x[0].im = vf32_zero();
}

static void transform(const lw_fft_job *job) {
  const lw_fft_plan *plan = job->plan;
  const size_t parts = lw_fft_parts(plan->kind, false);
  const size_t wanted = lw_fft_count(plan->kind, false, plan->length);
  LW_ASSERT(job->lines >= 1 && job->lines <= LW_LANES && job->from.count <= wanted);
  LW_ASSERT((uintptr_t)job->scratch % sizeof(vf32) == 0);
  vf32 *floats = job->scratch;
  point *x = job->scratch;
  load(job, floats);
  memset(floats + job->from.count * parts, 0, (wanted - job->from.count) * parts * sizeof *floats);
  before_passes(plan, x);
  if (plan->bluestein.chirp)
    convolve(plan, x);
  else
    run_passes(plan, 0, x, plan->points);
  if (plan->kind == LW_FFT_REAL) after_real_passes(plan, x);
  store(job, floats);
}

static void multiply(float *x, const float *factors, size_t count) {
  for (size_t i = 0; i < count; i += LW_LANES) {
    point a, b;
    vf32_load_pairs(x + 2 * i, count - i, &a.re, &a.im);
    vf32_load_pairs(factors + 2 * i, count - i, &b.re, &b.im);
    a = times(a, b);
    vf32_store_pairs(x + 2 * i, count - i, a.re, a.im);
  }
}

static void interleave(const float *re, const float *im, float *to, size_t count) {
  for (size_t i = 0; i < count; i += LW_LANES)
    vf32_store_pairs(to + 2 * i, count - i, vf32_load_upto(LW_F32, re, i, count - i),
                     vf32_load_upto(LW_F32, im, i, count - i));
}

const lw_fft_kernels LW_TIER_SYMBOL(lw_fft_kernels) = {"fft_" LW_TIER_NAME, LW_LANES, transform,
                                                       multiply, interleave};
