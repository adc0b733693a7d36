// Division and powers as PyTorch defines them, for the fallback and for a kernel's odd elements.
#ifndef LW_BASE_ARITHMETIC_H
#define LW_BASE_ARITHMETIC_H

#include <math.h>
#include <stdbool.h>
#include <stdint.h>

// floor(a / b) would be one too high where the quotient rounds up to a whole number.
static inline double lw_real_div_floor(double a, double b) {
  if (b == 0) return a / b;
  const double rest = fmod(a, b);
  const double quotient = (a - rest) / b - (rest != 0 && (rest < 0) != (b < 0));
  if (quotient == 0) return copysign(0, a / b);
  const double below = floor(quotient);
  return quotient - below > 0.5 ? below + 1 : below;
}

// Dividing the least int64 by -1 would trap.
static inline int64_t lw_whole_div_trunc(int64_t a, int64_t b) {
  return b == -1 ? (int64_t)-(uint64_t)a : a / b;
}

static inline int64_t lw_whole_fmod(int64_t a, int64_t b) { return b == -1 ? 0 : a % b; }

// Whether truncation moved the quotient up, given what it left over.
static inline bool lw_whole_rounds_up(int64_t rest, int64_t b) {
  return (rest != 0) & ((rest ^ b) < 0);
}

static inline int64_t lw_whole_pow(int64_t base, int64_t exponent) {
  if (exponent < 0 && base != 1 && base != -1) return 0;
  uint64_t result = 1, square = (uint64_t)base;
  for (uint64_t rest = (uint64_t)exponent; rest; rest >>= 1, square *= square)
    if (rest & 1) result *= square;
  return (int64_t)result;
}

#endif
