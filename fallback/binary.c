// The functions of two operands.
#include <math.h>

#include "fallback/wide.h"

#define EACH(type, operand, member, result)                                                        \
  for (size_t i = 0; i < count; i++) {                                                             \
    const type a = left[i].operand, b = right[i].operand;                                          \
    left[i].member = (result);                                                                     \
  }                                                                                                \
  return

#define REALS(result) EACH(double, real, real, result)
#define WHOLES(result) EACH(int64_t, whole, whole, result)
#define WRAPPING(result) EACH(uint64_t, bits, bits, result)

#define COMPARISONS(type, operand)                                                                 \
  case LW_BINARY_EQ:                                                                               \
    EACH(type, operand, whole, a == b);                                                            \
  case LW_BINARY_NE:                                                                               \
    EACH(type, operand, whole, a != b);                                                            \
  case LW_BINARY_LT:                                                                               \
    EACH(type, operand, whole, a < b);                                                             \
  case LW_BINARY_LE:                                                                               \
    EACH(type, operand, whole, a <= b);                                                            \
  case LW_BINARY_GT:                                                                               \
    EACH(type, operand, whole, a > b);                                                             \
  case LW_BINARY_GE:                                                                               \
    EACH(type, operand, whole, a >= b)

// floor(a / b) would be one too high where the quotient rounds up to a whole number.
static inline double real_div_floor(double a, double b) {
  if (b == 0) return a / b;
  const double rest = fmod(a, b);
  const double quotient = (a - rest) / b - (rest != 0 && (rest < 0) != (b < 0));
  if (quotient == 0) return copysign(0, a / b);
  const double below = floor(quotient);
  return quotient - below > 0.5 ? below + 1 : below;
}

static void on_reals(lw_binary fn, lw_dtype dtype, size_t count, lw_wide *restrict left,
                     const lw_wide *restrict right) {
  switch (fn) {
  case LW_BINARY_ADD:
    REALS(a + b);
  case LW_BINARY_SUB:
    REALS(a - b);
  case LW_BINARY_MUL:
    REALS(a * b);
  case LW_BINARY_DIV:
    REALS(a / b);
  case LW_BINARY_DIV_FLOOR:
    REALS(real_div_floor(a, b));
  case LW_BINARY_DIV_TRUNC:
    REALS(trunc(lw_rounded_as(dtype, a / b)));
  case LW_BINARY_REMAINDER:
    REALS(lw_real_remainder(a, b));
  case LW_BINARY_FMOD:
    REALS(fmod(a, b));
  case LW_BINARY_POW:
    REALS(pow(a, b));
  case LW_BINARY_MAX:
    REALS(((a < b) | (b != b)) ? b : a);
  case LW_BINARY_MIN:
    REALS(((a > b) | (b != b)) ? b : a);
  case LW_BINARY_ATAN2:
    REALS(atan2(a, b));
  case LW_BINARY_HYPOT:
    REALS(hypot(a, b));
  case LW_BINARY_COPYSIGN:
    REALS(copysign(a, b));
  case LW_BINARY_PRELU:
    REALS(a > 0 ? a : a * b);
    COMPARISONS(double, real);
  default:
    return;
  }
}

// Dividing the least int64 by -1 would trap.
static inline int64_t div_trunc(int64_t a, int64_t b) {
  return b == -1 ? (int64_t)-(uint64_t)a : a / b;
}

static inline int64_t whole_fmod(int64_t a, int64_t b) { return b == -1 ? 0 : a % b; }

// Whether truncation moved the quotient up.
static inline bool rounds_up(int64_t a, int64_t b) {
  return whole_fmod(a, b) && (a < 0) != (b < 0);
}

static inline int64_t whole_pow(int64_t base, int64_t exponent) {
  if (exponent < 0 && base != 1 && base != -1) return 0;
  uint64_t result = 1, square = (uint64_t)base;
  for (uint64_t rest = (uint64_t)exponent; rest; rest >>= 1, square *= square)
    if (rest & 1) result *= square;
  return (int64_t)result;
}

static void on_wholes(lw_binary fn, size_t count, lw_wide *restrict left,
                      const lw_wide *restrict right) {
  switch (fn) {
  case LW_BINARY_ADD:
    WRAPPING(a + b);
  case LW_BINARY_SUB:
    WRAPPING(a - b);
  case LW_BINARY_MUL:
    WRAPPING(a * b);
  case LW_BINARY_DIV_FLOOR:
    WHOLES(div_trunc(a, b) - rounds_up(a, b));
  case LW_BINARY_DIV_TRUNC:
    WHOLES(div_trunc(a, b));
  case LW_BINARY_REMAINDER:
    WHOLES(whole_fmod(a, b) + (rounds_up(a, b) ? b : 0));
  case LW_BINARY_FMOD:
    WHOLES(whole_fmod(a, b));
  case LW_BINARY_POW:
    WHOLES(whole_pow(a, b));
  case LW_BINARY_MAX:
    WHOLES(LW_MAX(a, b));
  case LW_BINARY_MIN:
    WHOLES(LW_MIN(a, b));
  case LW_BINARY_AND:
    WRAPPING(a & b);
  case LW_BINARY_OR:
    WRAPPING(a | b);
  case LW_BINARY_XOR:
    WRAPPING(a ^ b);
  // A negative shift counts as one past the width.
  case LW_BINARY_SHIFT_LEFT:
    WRAPPING(b < 64 ? a << b : 0);
  case LW_BINARY_SHIFT_RIGHT:
    WHOLES(a >> LW_MIN((uint64_t)b, 63));
    COMPARISONS(int64_t, whole);
  default:
    return;
  }
}

void lw_wide_binary(lw_binary fn, lw_dtype dtype, size_t count, lw_wide *restrict a,
                    const lw_wide *restrict b) {
  if (lw_is_float(dtype))
    on_reals(fn, dtype, count, a, b);
  else
    on_wholes(fn, count, a, b);
}
