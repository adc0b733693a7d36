#include "base/fft.h"

#include <math.h>

double lw_fft_scale(const lw_fft_attrs *attrs) {
  const double length = (double)attrs->length;
  return 1 / (attrs->norm == 2 ? length : attrs->norm == 1 ? sqrt(length) : 1);
}

lw_complex lw_turn(uint64_t k, uint64_t n) {
  k %= n;
  const uint64_t quarters = (4 * k + n / 2) / n;
  const double angle = M_PI_2 * (double)((int64_t)(4 * k) - (int64_t)(quarters * n)) / (double)n;
  lw_complex w = {cos(angle), -sin(angle)};
  for (uint64_t i = 0; i < quarters; i++) w = (lw_complex){w.im, -w.re};
  return w;
}

static lw_complex times(lw_complex a, lw_complex b) {
  return (lw_complex){a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re};
}

static size_t padded_length(size_t n) {
  size_t padded = 1;
  while (padded < (n & (n - 1) ? 2 * n - 1 : n)) padded *= 2;
  return padded;
}

static void transform_by_halves(const lw_dft *dft, lw_complex *x) {
  const size_t n = dft->padded;
  for (size_t i = 1, reversed = 0; i < n; i++) {
    for (size_t bit = n / 2; !((reversed ^= bit) & bit);) bit /= 2;
    if (i >= reversed) continue;
    const lw_complex held = x[i];
    x[i] = x[reversed];
    x[reversed] = held;
  }
  for (size_t half = 1, step = n / 2; half < n; half *= 2, step /= 2) {
    for (lw_complex *low = x; low < x + n; low += 2 * half) {
      lw_complex *high = low + half;
      for (size_t j = 0; j < half; j++) {
        const lw_complex a = low[j], b = j ? times(high[j], dft->turns[j * step]) : high[j];
        low[j] = (lw_complex){a.re + b.re, a.im + b.im};
        high[j] = (lw_complex){a.re - b.re, a.im - b.im};
      }
    }
  }
}

size_t lw_dft_bytes(size_t n) {
  const size_t padded = padded_length(n);
  return (padded + padded / 2 + (padded == n ? 0 : n + padded)) * sizeof(lw_complex);
}

lw_dft lw_dft_prepare(size_t n, void *memory) {
  lw_dft dft = {.n = n, .padded = padded_length(n), .x = memory};
  dft.turns = dft.x + dft.padded;
  for (size_t k = 0; k < dft.padded / 2; k++) dft.turns[k] = lw_turn(k, dft.padded);
  if (dft.padded == n) return dft;
  dft.chirp = dft.turns + dft.padded / 2;
  dft.filter = dft.chirp + n;
  memset(dft.filter, 0, dft.padded * sizeof *dft.filter);
  for (size_t k = 0; k < n; k++) {
    const lw_complex w = dft.chirp[k] = lw_chirp(k, n);
    dft.filter[k] = dft.filter[k ? dft.padded - k : 0] =
        (lw_complex){w.re / (double)dft.padded, -w.im / (double)dft.padded};
  }
  transform_by_halves(&dft, dft.filter);
  return dft;
}

static lw_complex conjugate(lw_complex z) { return (lw_complex){z.re, -z.im}; }

void lw_dft_run(const lw_dft *dft) {
  lw_complex *x = dft->x;
  if (!dft->chirp) {
    transform_by_halves(dft, x);
    return;
  }
  for (size_t k = 0; k < dft->n; k++) x[k] = times(x[k], dft->chirp[k]);
  memset(x + dft->n, 0, (dft->padded - dft->n) * sizeof *x);
  transform_by_halves(dft, x);
  for (size_t k = 0; k < dft->padded; k++) x[k] = conjugate(times(x[k], dft->filter[k]));
  transform_by_halves(dft, x);
  for (size_t k = 0; k < dft->n; k++) x[k] = times(conjugate(x[k]), dft->chirp[k]);
}
