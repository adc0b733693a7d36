// Bounds for ops that are linear in each operand. The op itself, on the operands' midpoints and
// magnitudes, gives the result's midpoint, the spread of the exact result, and the mass of the sum.
#include "base/grid.h"
#include "tests/fuzz/judge/site.h"

typedef struct survey {
  bool infinite, straddles; // some element is an infinity; may be zero, but need not be
  bool whole;               // all are certain, and whole numbers
  bool uncertain;
  double greatest, widest;
} survey;

static survey survey_of(const site *s) {
  survey v = {.whole = true};
  for (size_t k = 0; k < s->data_count; k++)
    for (size_t i = 0; s->in[k] && i < s->in[k]->count; i++) {
      const range r = s->in[k]->ranges[i];
      v.infinite |= !r.nan && r.low == r.high && isinf(r.low);
      v.straddles |= has_zero(r) && r.low < r.high;
      v.uncertain |= !is_certain(r);
      v.whole &= !r.nan && r.low == r.high && r.low == rint(r.low);
      if (is_finite(r)) v.greatest = LW_MAX(v.greatest, most(r));
      if (!is_certain(r)) v.widest = LW_MAX(v.widest, r.nan ? INFINITY : r.high - r.low);
    }
  return v;
}

// Beside an infinity, what may be zero counts as zero: so an infinite result is a certain one.
static double midpoint(range r, size_t input, size_t index, const void *user) {
  (void)input, (void)index;
  if (is_certain(r)) return r.nan ? NAN : r.low;
  if (!is_finite(r) || (((const survey *)user)->infinite && has_zero(r))) return 0;
  return r.low / 2 + r.high / 2;
}

// NaN stays, so a result that is NaN here is certainly NaN.
static double inner_magnitude(range r, size_t input, size_t index, const void *user) {
  const double x = fabs(midpoint(r, input, index, user));
  return isinf(x) ? 0 : x;
}

static double outer_magnitude(range r, size_t input, size_t index, const void *user) {
  (void)input, (void)index, (void)user;
  return is_finite(r) ? most(r) : is_certain(r) ? 0 : INFINITY;
}

static double terms_of(const site *s) {
  const lw_tensor *x = &s->in[0]->plain;
  switch (s->op) {
  case LW_OP_LINEAR:
  case LW_OP_GROUPED_LINEAR:
  case LW_OP_MATMUL:
    return (double)x->dims[x->rank - 1];
  case LW_OP_CONV:
    return (double)lw_tensor_span(&s->in[1]->plain, 1, x->rank);
  case LW_OP_REDUCE:
    return (double)s->in[0]->count / (double)s->out[0]->count;
  case LW_OP_SCAN:
    return (double)x->dims[s->attrs.axis];
  case LW_OP_INDEX_PUT:
  case LW_OP_SCATTER:
    return (double)(s->in[1]->count + s->in[2]->count);
  case LW_OP_GRID_SAMPLE:
    return pow(lw_grid_taps(s->attrs.fn), x->rank - 2) +
           4 * (x->rank - 2); // and the weights' roundings
  default:                    // the taps of a window
    return (double)lw_tensor_span(x, 1, x->rank - 1) + (s->op == LW_OP_RESAMPLE ? 16 : 0);
  }
}

// Kernels may multiply a tap by the padding's zeros, or skip it.
static void excuse_padded_filters(const site *s) {
  const lw_window_attrs *window = &s->attrs.window;
  bool pads = window->transposed;
  for (int32_t i = 0; i < window->before.count; i++)
    pads |= window->before.at[i] || window->after.at[i];
  const bounded *weight = s->in[1], *out = s->out[0];
  const size_t filters = (size_t)weight->plain.dims[0], length = weight->count / filters;
  for (size_t filter = 0; pads && filter < filters; filter++) {
    size_t i = 0;
    while (i < length && is_finite(weight->ranges[filter * length + i])) i++;
    for (size_t at = filter; i < length && at < out->count; at += filters)
      out->ranges[at] = any_value(BY_SKIPPED_TERM);
  }
}

static bool is_layer(const site *s) {
  return s->op == LW_OP_LINEAR || s->op == LW_OP_GROUPED_LINEAR || s->op == LW_OP_MATMUL ||
         s->op == LW_OP_CONV;
}

// An average is a sum first. Quantized layers, and products in attention, scale in another order.
static double greatest_partial_sum(const site *s, const survey *v, double terms, double mass) {
  const bool averages = s->op == LW_OP_POOL || s->op == LW_OP_ADAPTIVE_POOL ||
                        (s->op == LW_OP_REDUCE && s->attrs.fn == LW_REDUCE_MEAN);
  const bool rescales = s->op == LW_OP_MATMUL || (is_layer(s) && s->in[1]->past.is_quantized);
  return LW_MAX(averages ? mass * terms : mass, rescales ? v->greatest * terms * 0x1p9 : 0);
}

static bool rounds_group_scales(const site *s) {
  return is_layer(s) && s->in[0]->past.is_quantized && s->in[1]->past.has_fine_groups;
}

// What a product of two sets of quantized values adds to the error of result `index`.
static double error_of_quantized(const site *s, size_t index, double mass) {
  if (!is_layer(s) || !s->in[0]->past.is_quantized || !s->in[1]->past.is_quantized) return 0;
  const history *x = &s->in[0]->past, *weight = &s->in[1]->past;
  double error = rounds_group_scales(s) ? storage_of(LW_BF16).unit * mass : 0;
  // The bias may be rounded to a unit of the integer accumulators.
  if (x->has_one_scale) error += x->quantum * weight->quantum / 2;
  if (s->op == LW_OP_CONV) return error;
  // The zero point, which the extent of the quantized values bounds, may be taken off after the
  // sums are scaled.
  const lw_tensor *out = &s->out[0]->plain;
  const size_t depth = (size_t)terms_of(s), row = index / (size_t)out->dims[out->rank - 1];
  double extent = x->has_one_scale && isfinite(x->quantum) ? 256 * x->quantum : 0;
  for (size_t i = row * depth; i < LW_MIN((row + 1) * depth, s->in[0]->count); i++)
    if (is_finite(s->in[0]->ranges[i])) extent = LW_MAX(extent, most(s->in[0]->ranges[i]));
  return error + 2 * arithmetic_of(s->dtype).unit * extent * (double)depth * 128 * weight->quantum;
}

static bool has_outlier(const bounded *b) {
  double greatest = 0, total = 0;
  for (size_t i = 0; i < b->count; i++) {
    if (!is_finite(b->ranges[i])) continue;
    greatest = LW_MAX(greatest, most(b->ranges[i]));
    total += most(b->ranges[i]);
  }
  return greatest * (double)b->count > 16 * total;
}

// Winograd's method is held to the direct one's bound, except beside an outlier that is too mild
// for it to notice. This is the share of a window's mass that docs/kernels.md then allows.
static double winograd_allowance(const site *s) {
  const lw_tensor *filter = s->op == LW_OP_CONV ? &s->in[1]->plain : NULL;
  if (!filter || s->is_compared || filter->dims[filter->rank - 1] < 8) return 0;
  // It needs an axis with several taps at stride 1, as each phase of a transposed layer has.
  const lw_window_attrs *window = &s->attrs.window;
  bool has_axis = false;
  for (int32_t i = 0; i < window->stride.count; i++)
    has_axis |= filter->dims[i + 1] > 1 && (window->transposed || window->stride.at[i] == 1);
  if (!has_axis) return 0;
  return has_outlier(s->in[0]) || has_outlier(s->in[1]) ? 5e-4 : 0;
}

// Puts round to the result's type at each write. Front ends widen 16-bit operands first.
static arithmetic arithmetic_at(const site *s) {
  return s->op == LW_OP_INDEX_PUT || s->op == LW_OP_SCATTER ? storage_of(s->dtype)
                                                            : arithmetic_of(s->dtype);
}

void bound_sum(const site *s) {
  bounded *out = s->out[0];
  const arithmetic a = arithmetic_at(s);
  const survey v = survey_of(s);
  const cause inherited = v.uncertain ? inherited_cause(s) : BY_ROUNDING;
  const double *centres = evaluate_with(s, 0, midpoint, &v);
  const double *outer = evaluate_with(s, 0, outer_magnitude, &v);
  const double *inner = v.uncertain ? evaluate_with(s, 0, inner_magnitude, &v) : outer;
  const double terms = out->past.terms = fmax(terms_of(s), 1);
  const double winograd = winograd_allowance(s);
  const cause own = rounds_group_scales(s) ? BY_GROUP_SCALE
                    : winograd             ? BY_WINOGRAD
                                           : BY_CANCELLATION;
  const bool skips_keys = s->op == LW_OP_MATMUL && s->in[0]->past.hides_keys;
  // Some of a cubic's weights are negative, and their magnitudes sum to under two on each axis.
  const double cubic = (s->op == LW_OP_RESAMPLE && s->attrs.fn == LW_RESAMPLE_CUBIC) ||
                               (s->op == LW_OP_GRID_SAMPLE && s->attrs.fn == LW_GRID_CUBIC)
                           ? ldexp(1, out->plain.rank - 2)
                           : 0;
  for (size_t i = 0; i < out->count; i++) {
    const double mass = cubic ? cubic * v.greatest : fabs(outer[i]);
    const double spread = cubic ? cubic * v.widest : fmax(mass - fabs(inner[i]), 0);
    if (is_layer(s) && isfinite(mass)) out->past.mass = LW_MAX(out->past.mass, mass);
    // Whole numbers must sum exactly where the model would notice.
    const bool is_exact = is_layer(s) && s->is_compared && v.whole && mass < 0x1p24;
    const double error = is_exact ? 0
                                  : fmax(sum_error(a, terms, mass), winograd * mass) +
                                        error_of_quantized(s, i, mass);
    range r = with_either_zero(widened(exactly(centres[i]), 0, spread + error));
    // Products that overflow float64 itself make a NaN that a fused multiply-add does not.
    const bool is_surely_nan = isnan(centres[i]) && (v.uncertain ? isnan(inner[i]) : !isinf(mass));
    if (skips_keys && (!isfinite(centres[i]) || s->in[0]->past.hides_infinity))
      r = any_value(BY_SKIPPED_TERM);
    else if (is_surely_nan)
      r = exactly(NAN);
    else if (!isfinite(mass + spread) || (isnan(centres[i]) && v.straddles))
      r = any_value(inherited ? inherited : BY_OVERFLOW);
    else if (greatest_partial_sum(s, &v, terms, mass + error) > a.huge)
      r = any_value(BY_OVERFLOW);
    else if (spread > error)
      r.cause = inherited;
    out->ranges[i] = settled(r, s->dtype, own);
  }
  if (s->op == LW_OP_CONV) excuse_padded_filters(s);
}

static double least_magnitude(range r, size_t input, size_t index, const void *user) {
  (void)input, (void)index, (void)user;
  return is_finite(r) ? least(r) : NAN;
}

// A product of some of the factors lies between the products of these two.
static double at_least_one(range r, size_t input, size_t index, const void *user) {
  return fmax(outer_magnitude(r, input, index, user), 1);
}

static double at_most_one(range r, size_t input, size_t index, const void *user) {
  return r.low == 0 && r.high == 0 ? 1 : fmin(least_magnitude(r, input, index, user), 1);
}

void bound_product(const site *s) {
  const survey v = survey_of(s);
  const cause inherited = inherited_cause(s);
  const double *centres = evaluate_with(s, 0, midpoint, &v);
  const double *inner = evaluate_with(s, 0, least_magnitude, NULL);
  const double *outer = evaluate_with(s, 0, outer_magnitude, NULL);
  const double *largest = evaluate_with(s, 0, at_least_one, NULL);
  const double *smallest = evaluate_with(s, 0, at_most_one, NULL);
  const arithmetic a = arithmetic_at(s);
  const double error = expm1(terms_of(s) * a.unit);
  for (size_t i = 0; i < s->out[0]->count; i++) {
    range r = {-outer[i], outer[i], false, inherited};
    if (inner[i] > 0) *(centres[i] > 0 ? &r.low : &r.high) = copysign(inner[i], centres[i]);
    if (!isfinite(inner[i] + outer[i]))
      r = v.uncertain ? any_value(inherited) : exactly(centres[i]);
    if (smallest[i] < a.tiny)
      r = with_either_zero(widened(r, 0, terms_of(s) * a.tiny * largest[i]));
    if (largest[i] > a.huge || (smallest[i] < a.tiny && !is_finite(r))) r = any_value(BY_OVERFLOW);
    s->out[0]->ranges[i] = settled(widened(r, error, 0), s->dtype, BY_STEEPNESS);
  }
}
