#include "tests/fuzz/judge/range.h"

#include <float.h>

#include "fallback/wide.h"

arithmetic arithmetic_of(lw_dtype dtype) {
  return dtype == LW_F64 ? (arithmetic){0x1p-51, DBL_MIN, DBL_MAX}
                         : (arithmetic){0x1p-24, FLT_MIN, FLT_MAX};
}

arithmetic storage_of(lw_dtype dtype) {
  if (dtype == LW_F16) return (arithmetic){0x1p-11, 0x1p-14, 65504};
  return dtype == LW_BF16 ? (arithmetic){0x1p-8, FLT_MIN, 0x1.FEp127} : arithmetic_of(dtype);
}

bool are_close(double a, double b, lw_dtype dtype) {
  static const double tolerances[LW_DTYPE_COUNT] = {
      [LW_F32] = 1e-4, [LW_F16] = 1e-2, [LW_BF16] = 5e-2, [LW_F64] = 1e-12};
  return a == b || (isnan(a) && isnan(b)) ||
         fabs(a - b) < tolerances[dtype] * LW_MIN(fabs(a), fabs(b));
}

range every_value_of(lw_dtype dtype, cause why) {
  if (lw_is_float(dtype) || lw_is_fp8(dtype)) return any_value(why);
  if (dtype == LW_BOOL || dtype == LW_U8) return (range){0, dtype == LW_U8 ? 255 : 1, false, why};
  const double half = ldexp(1, (int)lw_dtype_bits(dtype) - 1);
  return (range){-half, half - 1, false, why};
}

range widened(range r, double relative, double absolute) {
  const double below = relative * fabs(r.low) + absolute;
  const double above = relative * fabs(r.high) + absolute;
  if (isfinite(r.low) && below > 0) r.low -= below;
  if (isfinite(r.high) && above > 0) r.high += above;
  return r;
}

range with_either_zero(range r) {
  if (r.low == 0) r.low = -0.0;
  if (r.high == 0) r.high = 0.0;
  return r;
}

static bool is_narrow(range r, lw_dtype dtype) {
  return is_certain(r) || (!r.nan && r.low != r.high && are_close(r.low, r.high, dtype));
}

range settled(range r, lw_dtype dtype, cause own) {
  if (is_only_nan(r)) return exactly(NAN);
  if (lw_is_float(dtype)) {
    const range before = r;
    include(&r, lw_rounded_as(dtype, before.low));
    include(&r, lw_rounded_as(dtype, before.high));
    if (lw_is_half(dtype)) { // fusion may keep it in fp32
      include(&r, lw_rounded_as(LW_F32, before.low));
      include(&r, lw_rounded_as(LW_F32, before.high));
    }
    if (lw_computes_in_f32(dtype) && r.low > 0 && r.low < FLT_MIN) r.low = 0.0;
    if (lw_computes_in_f32(dtype) && r.high < 0 && r.high > -FLT_MIN) r.high = -0.0;
    if (is_finite(before) && !is_finite(r)) own = BY_OVERFLOW;
    if (!r.nan && most(r) < (dtype == LW_F16 ? 0x1p-14 : 0x1p13 * arithmetic_of(dtype).tiny))
      own = most(r) > 0 ? BY_UNDERFLOW : BY_ZERO_SIGN;
  }
  if (is_narrow(r, dtype))
    r.cause = BY_ROUNDING;
  else if (r.cause == BY_ROUNDING)
    r.cause = own;
  return r;
}

// A function's extremes lie at the ends of a range, or where it turns, jumps or ends.
enum { MAX_POINTS = 24 };

typedef struct points {
  size_t count;
  lw_wide at[MAX_POINTS];
} points;

static void add_if_inside(points *p, range r, double x) {
  if (precedes(r.low, x) && precedes(x, r.high)) p->at[p->count++].real = x;
}

static void find_points(points *p, range r) {
  static const double edges[] = {-DBL_MAX, -1, -DBL_TRUE_MIN, -0.0, 0.0, DBL_TRUE_MIN, 1, DBL_MAX};
  p->count = 0;
  if (r.nan) p->at[p->count++].real = NAN;
  if (r.nan) p->at[p->count++].real = -NAN;
  if (is_only_nan(r)) return;
  p->at[p->count++].real = r.low;
  if (!precedes(r.low, r.high)) return;
  p->at[p->count++].real = r.high;
  for (size_t i = 0; i < LW_COUNT_OF(edges); i++) add_if_inside(p, r, edges[i]);
}

static range hull(const lw_wide *results, size_t count, bool are_bools, cause why) {
  range r = no_value;
  for (size_t i = 0; i < count; i++)
    include(&r, are_bools ? (double)results[i].whole : results[i].real);
  r.cause = why;
  return r;
}

range range_unary(const lw_attrs *attrs, lw_dtype dtype, range x) {
  static const double minima[LW_UNARY_COUNT] = {[LW_UNARY_SILU] = -1.278464542761074,
                                                [LW_UNARY_GELU] = -0.751791524693564,
                                                [LW_UNARY_GELU_TANH] = -0.752461422071016,
                                                [LW_UNARY_HARDSWISH] = -1.5};
  const int32_t fn = attrs->fn;
  points p;
  find_points(&p, x);
  if (minima[fn]) add_if_inside(&p, x, minima[fn]);
  if (fn == LW_UNARY_SOFTPLUS) {
    const double threshold = attrs->unary.beta / attrs->unary.alpha;
    add_if_inside(&p, x, threshold * (1 - 0x1p-40) - 0x1p-900);
    add_if_inside(&p, x, threshold * (1 + 0x1p-40) + 0x1p-900);
  }
  if ((fn == LW_UNARY_SIN || fn == LW_UNARY_COS || fn == LW_UNARY_TAN) && x.low < x.high) {
    const size_t plain = p.count;
    const double first = floor(x.low / M_PI_2);
    for (int i = 0; i < 6; i++) add_if_inside(&p, x, (first + i) * M_PI_2);
    const bool turns = most(x) > 0x1p30 ||
                       (p.count > plain && fn == LW_UNARY_TAN && (x.low < -1.5 || x.high > 1.5));
    const double top = fn == LW_UNARY_TAN ? INFINITY : 1;
    if (turns) return (range){-top, top, !is_finite(x), x.cause};
  }
  lw_wide_unary(attrs, dtype, p.count, p.at);
  return hull(p.at, p.count, lw_unary_is(fn, LW_GIVES_BOOL), x.cause);
}

static range at_corners(lw_binary fn, lw_dtype dtype, range a, range b) {
  points left, right;
  find_points(&left, a);
  find_points(&right, b);
  if (fn == LW_BINARY_EQ || fn == LW_BINARY_NE) {
    add_if_inside(&left, a, b.low);
    add_if_inside(&right, b, a.low);
  }
  lw_wide x[MAX_POINTS * MAX_POINTS], y[MAX_POINTS * MAX_POINTS];
  size_t count = 0;
  for (size_t i = 0; i < left.count; i++)
    for (size_t j = 0; j < right.count; j++, count++) x[count] = left.at[i], y[count] = right.at[j];
  lw_wide_binary(fn, dtype, count, x, y);
  return hull(x, count, lw_binary_is(fn, LW_GIVES_BOOL), LW_MAX(a.cause, b.cause));
}

range range_binary(lw_binary fn, lw_dtype dtype, range a, range b) {
  const cause why = LW_MAX(a.cause, b.cause);
  if (is_finite(a) && is_finite(b)) {
    if (fn == LW_BINARY_ADD) return (range){a.low + b.low, a.high + b.high, false, why};
    if (fn == LW_BINARY_MUL) {
      range r = {a.low * b.low, a.low * b.low, false, why};
      include(&r, a.low * b.high);
      include(&r, a.high * b.low);
      include(&r, a.high * b.high);
      return r;
    }
  }
  if (is_certain(a) && is_certain(b)) return at_corners(fn, dtype, a, b);
  if (fn == LW_BINARY_POW && signbit(a.low) && !is_certain(b)) return any_value(why);
  const bool is_rest = fn == LW_BINARY_REMAINDER || fn == LW_BINARY_FMOD;
  if (is_rest || fn == LW_BINARY_DIV_FLOOR) {
    if (!is_finite(a) || !is_finite(b) || has_zero(b)) return any_value(why);
    const range quotient = widened(at_corners(LW_BINARY_DIV, LW_F64, a, b), 0x1p-50, 0);
    if (is_rest && (floor(quotient.high) >= quotient.low))
      return (range){-most(b), most(b), false, why};
  }
  return at_corners(fn, dtype, a, b);
}

void add_term(range_sum *sum, range term) {
  sum->exact = range_binary(LW_BINARY_ADD, LW_F64, sum->exact, term);
  if (is_finite(term) || !is_certain(term)) sum->mass += most(term);
  sum->terms++;
}

range total_of(const range_sum *sum, lw_dtype dtype) {
  const arithmetic a = arithmetic_of(dtype);
  const double error = sum_error(a, (double)sum->terms, sum->mass);
  if (is_only_nan(sum->exact)) return sum->exact;
  if (sum->mass + error > a.huge) return any_value(LW_MAX(sum->exact.cause, BY_OVERFLOW));
  return with_either_zero(widened(sum->exact, 0, error));
}
