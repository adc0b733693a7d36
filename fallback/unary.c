// The functions of one operand.
#include <math.h>

#include "fallback/wide.h"

#define EACH_REAL(member, result)                                                                  \
  for (size_t i = 0; i < count; i++) {                                                             \
    const double x = values[i].real;                                                               \
    values[i].member = (result);                                                                   \
  }                                                                                                \
  return

#define EACH_WHOLE(result)                                                                         \
  for (size_t i = 0; i < count; i++) {                                                             \
    const lw_wide x = values[i];                                                                   \
    values[i].bits = (uint64_t)(result);                                                           \
  }                                                                                                \
  return

// Keeps NaN, in a bound too, and gives `high` if the bounds cross.
static inline double clamp(double x, double low, double high) {
  const double raised = x < low || isnan(low) ? low : x;
  return raised > high || isnan(high) ? high : raised;
}

static inline double gelu_tanh(double x) {
  return 0.5 * x * (1 + tanh(M_SQRT2 * M_2_SQRTPI * 0.5 * (x + 0.044715 * x * x * x)));
}

static double (*const c_functions[LW_UNARY_COUNT])(double) = {
    [LW_UNARY_EXP] = exp,     [LW_UNARY_EXP2] = exp2,   [LW_UNARY_EXPM1] = expm1,
    [LW_UNARY_LOG] = log,     [LW_UNARY_LOG2] = log2,   [LW_UNARY_LOG10] = log10,
    [LW_UNARY_LOG1P] = log1p, [LW_UNARY_SIN] = sin,     [LW_UNARY_COS] = cos,
    [LW_UNARY_TAN] = tan,     [LW_UNARY_ASIN] = asin,   [LW_UNARY_ACOS] = acos,
    [LW_UNARY_ATAN] = atan,   [LW_UNARY_SINH] = sinh,   [LW_UNARY_COSH] = cosh,
    [LW_UNARY_TANH] = tanh,   [LW_UNARY_ASINH] = asinh, [LW_UNARY_ACOSH] = acosh,
    [LW_UNARY_ATANH] = atanh, [LW_UNARY_ERF] = erf,     [LW_UNARY_ERFC] = erfc};

static void on_reals(lw_unary fn, double alpha, double beta, size_t count, lw_wide *values) {
  switch (fn) {
  case LW_UNARY_ABS:
    EACH_REAL(real, fabs(x));
  case LW_UNARY_NEG:
    EACH_REAL(real, -x);
  case LW_UNARY_SIGN:
    EACH_REAL(real, (x > 0) - (x < 0));
  case LW_UNARY_SQUARE:
    EACH_REAL(real, x * x);
  case LW_UNARY_CLAMP:
    EACH_REAL(real, clamp(x, alpha, beta));
  case LW_UNARY_FLOOR:
    EACH_REAL(real, floor(x));
  case LW_UNARY_CEIL:
    EACH_REAL(real, ceil(x));
  case LW_UNARY_ROUND:
    EACH_REAL(real, rint(x));
  case LW_UNARY_TRUNC:
    EACH_REAL(real, trunc(x));
  case LW_UNARY_RECIPROCAL:
    EACH_REAL(real, 1 / x);
  case LW_UNARY_SQRT:
    EACH_REAL(real, sqrt(x));
  case LW_UNARY_RSQRT:
    EACH_REAL(real, 1 / sqrt(x));
  case LW_UNARY_SIGMOID:
    EACH_REAL(real, 1 / (1 + exp(-x)));
  case LW_UNARY_SILU:
    EACH_REAL(real, x / (1 + exp(-x)));
  case LW_UNARY_GELU:
    EACH_REAL(real, 0.5 * x * erfc(-x * M_SQRT1_2));
  case LW_UNARY_GELU_TANH:
    EACH_REAL(real, gelu_tanh(x));
  case LW_UNARY_HARDSIGMOID:
    EACH_REAL(real, clamp(x + 3, 0, 6) / 6);
  case LW_UNARY_HARDSWISH:
    EACH_REAL(real, x * clamp(x + 3, 0, 6) / 6);
  case LW_UNARY_LEAKY_RELU:
    EACH_REAL(real, x > 0 ? x : x * alpha);
  case LW_UNARY_ELU:
    EACH_REAL(real, x > 0 ? x : alpha * expm1(x * beta));
  case LW_UNARY_SOFTPLUS:
    EACH_REAL(real, x * alpha > beta ? x : log1p(exp(x * alpha)) / alpha);
  case LW_UNARY_ISNAN:
    EACH_REAL(whole, x != x);
  case LW_UNARY_ISINF:
    EACH_REAL(whole, fabs(x) == INFINITY);
  default:
    EACH_REAL(real, c_functions[fn](x));
  }
}

static void on_wholes(lw_unary fn, lw_dtype dtype, size_t count, lw_wide *values) {
  const uint64_t all_bits = dtype == LW_BOOL ? 1 : UINT64_MAX;
  switch (fn) {
  case LW_UNARY_ABS:
    EACH_WHOLE(x.whole < 0 ? -x.bits : x.bits);
  case LW_UNARY_NEG:
    EACH_WHOLE(-x.bits);
  case LW_UNARY_SIGN:
    EACH_WHOLE((x.whole > 0) - (x.whole < 0));
  case LW_UNARY_SQUARE:
    EACH_WHOLE(x.bits * x.bits);
  case LW_UNARY_NOT:
    EACH_WHOLE(x.bits ^ all_bits);
  default:
    return;
  }
}

void lw_wide_unary(const lw_attrs *attrs, lw_dtype dtype, size_t count, lw_wide *x) {
  const lw_dtype parameters = dtype == LW_F64 ? LW_F64 : LW_F32;
  if (lw_is_float(dtype))
    on_reals(attrs->fn, lw_rounded_as(parameters, attrs->unary.alpha),
             lw_rounded_as(parameters, attrs->unary.beta), count, x);
  else
    on_wholes(attrs->fn, dtype, count, x);
}
