// The passes and tables of a transform. Each entry is computed in float64, and rounded once.
#include <stdlib.h>

#include "simd/fourier/kernel.h"

static float *allocate_complex(lw_arena *arena, size_t count) {
  return lw_arena_allocate(arena, count + 1, 2 * sizeof(float));
}

static void put(float *table, size_t index, lw_complex z) {
  table[2 * index] = (float)z.re;
  table[2 * index + 1] = (float)z.im;
}

// Zero if n has only factors that are too large. Sixteen is four by four rather than eight by two.
static size_t first_radix(size_t n) {
  if (n % 8 == 0 && n % 32 != 16) return 8;
  if (n % 4 == 0) return 4;
  for (size_t radix = 2; radix <= LW_FFT_MAX_RADIX; radix++)
    if (n % radix == 0) return radix;
  return 0;
}

static bool splits_into_passes(size_t n) {
  while (n > 1 && first_radix(n)) n /= first_radix(n);
  return n == 1;
}

size_t lw_bluestein_length(size_t points) {
  size_t best = SIZE_MAX;
  for (size_t odd = 1; odd <= 5; odd += 2) {
    size_t length = odd;
    while (length < 2 * points - 1) length *= 2;
    best = LW_MIN(best, length);
  }
  return best;
}

bool lw_bluestein_plan(lw_bluestein *tables, lw_arena *arena, size_t points, size_t padded) {
  float *chirp = allocate_complex(arena, points), *filter = allocate_complex(arena, padded);
  void *memory = chirp && filter ? malloc(lw_dft_bytes(padded)) : NULL;
  if (!memory) return false;
  const lw_dft dft = lw_dft_prepare(padded, memory);
  memset(dft.x, 0, padded * sizeof *dft.x);
  for (size_t k = 0; k < points; k++) {
    const lw_complex w = lw_chirp(k, points);
    put(chirp, k, w);
    dft.x[k] = dft.x[k ? padded - k : 0] =
        (lw_complex){w.re / (double)padded, -w.im / (double)padded};
  }
  lw_dft_run(&dft);
  for (size_t k = 0; k < padded; k++) put(filter, k, dft.x[k]);
  free(memory);
  *tables = (lw_bluestein){chirp, filter};
  return true;
}

static bool plan_passes(lw_fft_plan *plan, lw_arena *arena) {
  for (size_t block = plan->padded; block > 1;) {
    const size_t radix = first_radix(block), span = block / radix;
    float *twiddles = allocate_complex(arena, block), *roots = allocate_complex(arena, radix);
    if (!twiddles || !roots) return false;
    for (size_t j = 0, at = 0; j < span; j++)
      for (size_t q = 1; q < radix; q++) put(twiddles, at++, lw_turn(j * q, block));
    for (size_t q = 0; q < radix; q++) put(roots, q, lw_turn(q, radix));
    plan->passes[plan->pass_count++] = (lw_fft_pass){radix, span, twiddles, roots};
    block = span;
  }
  uint32_t *order = lw_arena_allocate(arena, plan->padded, sizeof *order);
  for (size_t k = 0; order && k < plan->padded; k++) {
    for (size_t i = 0, rest = k; i < plan->pass_count; rest /= plan->passes[i++].radix)
      order[k] += (uint32_t)(rest % plan->passes[i].radix * plan->passes[i].span);
  }
  plan->order = order;
  return order;
}

static bool plan_halves(lw_fft_plan *plan, lw_arena *arena) {
  float *halves = allocate_complex(arena, plan->points / 2 + 1);
  for (size_t k = 0; halves && k <= plan->points / 2; k++) {
    const lw_complex w = lw_turn(k, plan->length);
    put(halves, k, (lw_complex){w.im, plan->kind == LW_FFT_REAL ? -w.re : w.re});
  }
  plan->halves = halves;
  return halves;
}

static size_t negated(size_t k, size_t n) { return k ? n - k : 0; }

// The passes only go forward. The inverse transform has the same numbers at negated frequencies.
static size_t place_of(const lw_fft_plan *plan, bool inverse, size_t index) {
  size_t k = index / 2, part = index % 2;
  if (plan->kind == LW_FFT_HERMITIAN && plan->halves) {
    const size_t sample = inverse ? index : negated(index, plan->length);
    k = negated(sample / 2, plan->points);
    part = sample % 2;
  } else if (plan->kind == LW_FFT_HERMITIAN) {
    k = inverse ? negated(index, plan->length) : index;
    part = 0;
  } else if (plan->kind == LW_FFT_COMPLEX && inverse) {
    k = negated(k, plan->length);
  }
  return 2 * (k == plan->points || plan->bluestein.chirp ? k : plan->order[k]) + part;
}

bool lw_fft_plan_lanes(lw_fft_plan *plan, lw_arena *arena, lw_fft_kind kind,
                       const lw_fft_attrs *attrs) {
  const size_t length = (size_t)attrs->length;
  const bool is_halved = kind != LW_FFT_COMPLEX && length % 2 == 0;
  const size_t points = is_halved ? length / 2 : length;
  const size_t padded = splits_into_passes(points) ? points : lw_bluestein_length(points);
  const float scale = (float)(lw_fft_scale(attrs) * (is_halved && kind == LW_FFT_REAL ? 0.5 : 1));
  *plan = (lw_fft_plan){.kind = kind,
                        .length = length,
                        .points = points,
                        .padded = padded,
                        .scales = {scale, kind == LW_FFT_REAL && attrs->inverse ? -scale : scale},
                        .vectors = (padded == points ? 2 : 4) * padded + 2 + LW_FFT_MAX_LANES};
  const size_t floats = lw_fft_count(kind, true, length) * lw_fft_parts(kind, true);
  uint32_t *places = lw_arena_allocate(arena, floats + LW_FFT_MAX_LANES, sizeof *places);
  if (!places || !plan_passes(plan, arena) || (is_halved && !plan_halves(plan, arena)) ||
      (padded != points && !lw_bluestein_plan(&plan->bluestein, arena, points, padded)))
    return false;
  for (size_t i = 0; i < floats; i++) places[i] = (uint32_t)place_of(plan, attrs->inverse, i);
  plan->places = places;
  return true;
}
