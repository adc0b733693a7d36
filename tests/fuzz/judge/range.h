// The values that one element may rightly have, and interval arithmetic on them.
#ifndef LW_TESTS_FUZZ_JUDGE_RANGE_H
#define LW_TESTS_FUZZ_JUDGE_RANGE_H

#include <math.h>

#include "base/attrs.h"

// Why a range is wide: what happened at the first node that made it so.
#define CAUSES(X)                                                                                  \
  X(BY_ROUNDING, "roundings that add up, or that fusion leaves out")                               \
  X(BY_CANCELLATION, "a sum far smaller than its terms")                                           \
  X(BY_STEEPNESS, "a function that magnifies its operand's rounding")                              \
  X(BY_TIE, "a comparison or rounding within error of a tie")                                      \
  X(BY_ZERO_SIGN, "a zero or a NaN of either sign")                                                \
  X(BY_UNDERFLOW, "a subnormal, which may be flushed")                                             \
  X(BY_OVERFLOW, "an intermediate that may overflow")                                              \
  X(BY_SKIPPED_TERM, "NaN or infinity times padding or a hidden key")                              \
  X(BY_NO_CODE, "NaN, infinity or a scale of zero in quantization")                                \
  X(BY_GROUP_SCALE, "XNNPACK's bf16 scales for groups of int4")                                    \
  X(BY_WINOGRAD, "an outlier in a convolution that suits Winograd's method")

#define CAUSE_ENUMERATOR(enumerator, text) enumerator,
typedef enum cause { CAUSES(CAUSE_ENUMERATOR) CAUSE_COUNT } cause;

// -0 counts as less than +0. With `low` above `high` there is no number in it.
typedef struct range {
  double low, high;
  bool nan; // it may be NaN
  cause cause;
} range;

static const range no_value = {INFINITY, -INFINITY, false, BY_ROUNDING};

static inline range any_value(cause why) { return (range){-INFINITY, INFINITY, true, why}; }

static inline bool precedes(double a, double b) {
  return a < b || (a == b && signbit(a) && !signbit(b));
}

static inline void include(range *r, double x) {
  r->nan |= isnan(x);
  if (precedes(x, r->low)) r->low = x;
  if (precedes(r->high, x)) r->high = x;
}

static inline range exactly(double x) {
  return isnan(x) ? (range){INFINITY, -INFINITY, true, BY_ROUNDING}
                  : (range){x, x, false, BY_ROUNDING};
}

static inline bool holds(range r, double x) {
  return isnan(x) ? r.nan : !precedes(x, r.low) && !precedes(r.high, x);
}

static inline bool is_only_nan(range r) { return r.low > r.high; }
static inline bool is_certain(range r) { return r.nan ? is_only_nan(r) : !precedes(r.low, r.high); }
static inline bool is_finite(range r) { return !r.nan && isfinite(r.low) && isfinite(r.high); }
static inline bool has_zero(range r) { return r.low <= 0 && r.high >= 0; }

// The greatest and the least magnitude.
static inline double most(range r) {
  return is_only_nan(r) ? 0 : -r.low > r.high ? -r.low : r.high;
}
static inline double least(range r) { return has_zero(r) ? 0 : fmin(fabs(r.low), fabs(r.high)); }

// The arithmetic that a type is computed in: fp32, or float64.
typedef struct arithmetic {
  double unit; // the relative error of one operation, the judge's own included
  double tiny, huge;
} arithmetic;

arithmetic arithmetic_of(lw_dtype dtype);
// The same for arithmetic that rounds to the type at each operation.
arithmetic storage_of(lw_dtype dtype);

// Whether two answers are as close as a plain comparison would ask. This excuses nothing: it only
// decides which differences are counted, and given a cause.
bool are_close(double a, double b, lw_dtype dtype);

range every_value_of(lw_dtype dtype, cause why);
range widened(range r, double relative, double absolute);
range with_either_zero(range r);

// Adds what storing may make of the values: rounded to the type or not, flushed or not. If the
// result is wide, its cause is the one in `r`, or failing that `own`.
range settled(range r, lw_dtype dtype, cause own);

// These are exact, and pass on their operands' cause. A result that is a bool is 0 or 1.
range range_unary(const lw_attrs *attrs, lw_dtype dtype, range x);
range range_binary(lw_binary fn, lw_dtype dtype, range a, range b);

// A sum in any order. Start it as `empty_sum`.
typedef struct range_sum {
  range exact;
  double mass; // of the finite terms
  size_t terms;
} range_sum;

static const range_sum empty_sum = {{0, 0, false, BY_ROUNDING}, 0, 0};

void add_term(range_sum *sum, range term);
range total_of(const range_sum *sum, lw_dtype dtype);

// The error of a sum of products in any order, where `mass` is the sum of their magnitudes. The
// few extra roundings are those of a bias, a scale or a divisor.
static inline double sum_error(arithmetic a, double terms, double mass) {
  return mass ? (terms + 4) * (a.unit * mass + a.tiny) : 0;
}

#endif
