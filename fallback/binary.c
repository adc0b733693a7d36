// The functions of two operands.
#include <math.h>

#include "base/arithmetic.h"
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
    REALS(lw_real_div_floor(a, b));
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
    WHOLES(lw_whole_div_trunc(a, b) - lw_whole_rounds_up(lw_whole_fmod(a, b), b));
  case LW_BINARY_DIV_TRUNC:
    WHOLES(lw_whole_div_trunc(a, b));
  case LW_BINARY_REMAINDER:
    WHOLES(lw_whole_fmod(a, b) + (lw_whole_rounds_up(lw_whole_fmod(a, b), b) ? b : 0));
  case LW_BINARY_FMOD:
    WHOLES(lw_whole_fmod(a, b));
  case LW_BINARY_POW:
    WHOLES(lw_whole_pow(a, b));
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
