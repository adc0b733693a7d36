// Bounds for ops that work element by element.
#include "base/quantized_values.h"
#include "simd/gemm/epilogue.h"
#include "tests/fuzz/judge/site.h"

// Errors in units of one rounding. docs/kernels.md promises six for a transcendental function.
enum { TRANSCENDENTAL = 8, FEW_ROUNDINGS = 4 };

static range bound_unary(const site *s, lw_dtype dtype, range x) {
  const lw_unary fn = (lw_unary)s->attrs.fn;
  const arithmetic a = arithmetic_of(dtype);
  range r = range_unary(&s->attrs, dtype, x);
  const bool jumps = fn == LW_UNARY_SIGN || lw_unary_is(fn, LW_GIVES_BOOL | LW_ROUNDS);
  if (jumps) return settled(fn == LW_UNARY_SIGN ? with_either_zero(r) : r, s->dtype, BY_TIE);
  if (fn == LW_UNARY_CLAMP || fn == LW_UNARY_LEAKY_RELU) r = with_either_zero(r);
  if (lw_unary_is(fn, LW_CHEAP) || fn == LW_UNARY_RECIPROCAL || fn == LW_UNARY_SQRT ||
      fn == LW_UNARY_LEAKY_RELU)
    return settled(r, dtype, BY_STEEPNESS);

  // Softplus counts on its threshold to keep the exponential finite.
  if (fn == LW_UNARY_SOFTPLUS && !(s->attrs.unary.beta < log(a.huge)) &&
      most(x) * fabs(s->attrs.unary.alpha) > log(a.huge) - 1)
    return any_value(BY_OVERFLOW);
  // With a negative input scale, ELU's exponential overflows before it is scaled, as in eager.
  if (fn == LW_UNARY_ELU && x.low < 0 && x.low * s->attrs.unary.beta > log(a.huge) - 1)
    return any_value(BY_OVERFLOW);
  // These round a product of the operand before they go on.
  if (fn == LW_UNARY_ELU || fn == LW_UNARY_SOFTPLUS)
    r = range_unary(&s->attrs, dtype, widened(x, 2 * a.unit, a.tiny));
  r = with_either_zero(widened(r, TRANSCENDENTAL * a.unit, 0));
  // The gate may underflow before it is multiplied.
  if (fn == LW_UNARY_SILU && x.low < -80) r = widened(r, 0, 256 * a.tiny);
  // These add a constant to a function of the operand, and may multiply the operand by that.
  const bool is_gate = fn == LW_UNARY_GELU || fn == LW_UNARY_GELU_TANH ||
                       fn == LW_UNARY_HARDSIGMOID || fn == LW_UNARY_HARDSWISH;
  if (is_gate) r = widened(r, 0, FEW_ROUNDINGS * a.unit * fmin(most(x), 4));
  return settled(r, dtype, is_gate && x.low < 0 ? BY_CANCELLATION : BY_STEEPNESS);
}

// What is added to a sum may be summed with its terms, as a bias is.
static range add_to_sum(range a, range b, lw_binary fn, lw_dtype dtype, double terms) {
  const range r = range_binary(fn, dtype, a, b);
  if (!terms) return r;
  if (!is_finite(a) || !is_finite(b)) return with_either_zero(r);
  return with_either_zero(widened(r, 0, sum_error(arithmetic_of(dtype), terms, most(a) + most(b))));
}

static range bound_binary(const site *s, lw_dtype dtype, range a, range b) {
  const lw_binary fn = (lw_binary)s->attrs.fn;
  const double unit = arithmetic_of(dtype).unit;
  if (fn == LW_BINARY_ADD || fn == LW_BINARY_SUB)
    return settled(add_to_sum(a, b, fn, dtype, s->out[0]->past.terms), s->dtype, BY_CANCELLATION);
  range r = range_binary(fn, dtype, a, b);
  if (fn == LW_BINARY_DIV_TRUNC) { // the quotient may or may not be rounded first
    const range unrounded = range_binary(fn, LW_F64, a, b);
    if (!is_only_nan(unrounded)) include(&r, unrounded.low), include(&r, unrounded.high);
  }
  if (fn == LW_BINARY_POW || fn == LW_BINARY_ATAN2 || fn == LW_BINARY_HYPOT)
    r = widened(r, TRANSCENDENTAL * unit, 0);
  if (fn == LW_BINARY_MUL && s->out[0]->past.terms)
    r = with_either_zero(widened(r, FEW_ROUNDINGS * unit, 0));
  if (fn == LW_BINARY_MAX || fn == LW_BINARY_MIN || fn == LW_BINARY_PRELU) r = with_either_zero(r);
  if (fn == LW_BINARY_COPYSIGN && b.nan) return settled(r, s->dtype, BY_ZERO_SIGN);
  const bool jumps = lw_binary_is(fn, LW_GIVES_BOOL | LW_ROUNDS);
  return settled(r, s->dtype, jumps ? BY_TIE : BY_STEEPNESS);
}

static range bound_cast(lw_dtype from, lw_dtype to, range x) {
  if (lw_is_fp8(to)) return any_value(LW_MAX(x.cause, BY_TIE));
  if (lw_is_float(to)) {
    if (!lw_is_float(from)) x = with_either_zero(widened(x, most(x) > 0x1p24 ? 0x1p-52 : 0, 0));
    return settled(x, to, BY_ROUNDING);
  }
  range r = {trunc(x.low), trunc(x.high), false, x.cause};
  if (to == LW_BOOL) r = (range){!has_zero(x), x.nan || most(x) > 0, false, x.cause};
  const range all = every_value_of(to, x.cause);
  if (to != LW_BOOL && (x.nan || r.low < all.low || r.high > all.high))
    return settled(all, to, BY_OVERFLOW);
  r.low += 0.0, r.high += 0.0; // an integer has one zero
  return settled(r, to, BY_TIE);
}

static range bound_where(range condition, range a, range b) {
  if (is_certain(condition)) return condition.low ? a : b;
  if (!is_only_nan(b)) include(&a, b.low), include(&a, b.high);
  a.nan |= b.nan;
  a.cause = condition.cause;
  return a;
}

// A layer's factor may be folded into its weights, and then multiplies each term.
static bool may_overflow_if_folded(const site *s, const range *x) {
  if (s->op != LW_OP_AFFINE && (s->op != LW_OP_BINARY || s->attrs.fn != LW_BINARY_MUL))
    return false;
  for (int k = 0; k < 2; k++)
    if (is_finite(x[!k]) && s->in[k]->past.mass * most(x[!k]) > arithmetic_of(s->dtype).huge)
      return true;
  return false;
}

static range bound_element(const site *s, const range *x, size_t index) {
  const lw_dtype from = s->in[0]->plain.dtype;
  if (s->op == LW_OP_WHERE) return bound_where(x[0], x[1], x[2]);
  const bool is_exact = !lw_is_float(from) || (s->op == LW_OP_CAST && !lw_is_float(s->dtype));
  if (is_exact && is_certain(x[0]) && is_certain(x[1]) && !lw_is_half(s->dtype) &&
      s->dtype != LW_F32)
    return exactly(lw_load_number(s->out[0]->plain.data, s->dtype, (ptrdiff_t)index));
  if (s->op == LW_OP_CAST) return bound_cast(from, s->dtype, x[0]);
  if (is_exact) return every_value_of(s->dtype, LW_MAX(x[0].cause, x[1].cause));
  if (may_overflow_if_folded(s, x)) return any_value(BY_OVERFLOW);
  if (s->op == LW_OP_UNARY) return bound_unary(s, from, x[0]);
  if (s->op == LW_OP_BINARY)
    return bound_binary(s, from == s->in[1]->plain.dtype ? from : LW_F32, x[0], x[1]);
  const range scaled = settled(range_binary(LW_BINARY_MUL, from, x[0], x[1]),
                               lw_promoted(from, LW_F32), BY_ROUNDING);
  const range r = add_to_sum(scaled, x[2], LW_BINARY_ADD, from, s->out[0]->past.terms);
  // A fused multiply-add may break a tie the other way, by a shift too small for float64.
  return settled(widened(r, arithmetic_of(from).unit, 0), from, BY_CANCELLATION);
}

static bool may_be_mask(const bounded *b) {
  for (size_t i = 0; i < b->count; i++)
    if (b->ranges[i].low <= -65504) return true; // the lowest fp16
  return b->past.hides_keys;
}

static history history_after(const site *s) {
  if (s->op == LW_OP_CAST) return s->in[0]->past;
  // A written-out GELU or SiLU becomes one function.
  if (s->op == LW_OP_UNARY)
    return (history){.terms = s->attrs.fn == LW_UNARY_ERF ||
                              (lw_is_activation(s->attrs.fn) && s->attrs.fn != LW_UNARY_CLAMP)};
  const int32_t fn = s->op == LW_OP_BINARY ? s->attrs.fn : LW_BINARY_ADD;
  history past = {0};
  const bool carries = fn == LW_BINARY_ADD || fn == LW_BINARY_SUB || fn == LW_BINARY_MUL;
  for (size_t k = 0; k < s->input_count && carries; k++) {
    past.terms = fmax(past.terms, s->in[k]->past.terms);
    past.mass = fmax(past.mass, s->in[k]->past.mass);
    past.hides_keys |= fn == LW_BINARY_ADD && may_be_mask(s->in[k]);
  }
  for (size_t k = 0; past.hides_keys && s->op == LW_OP_BINARY && k < 2; k++)
    for (size_t i = 0; s->in[k]->past.terms && i < s->in[k]->count; i++)
      past.hides_infinity |= !is_finite(s->in[k]->ranges[i]);
  return past;
}

void bound_elementwise(const site *s) {
  bounded *out = s->out[0];
  out->past = history_after(s);
  lw_walk walks[3];
  for (size_t k = 0; k < s->input_count; k++) walk_as(&walks[k], s->in[k], &out->plain);
  for (size_t i = 0; i < out->count; i++) {
    range x[3] = {exactly(0), exactly(0), exactly(0)};
    for (size_t k = 0; k < s->input_count; k++) x[k] = s->in[k]->ranges[lw_walk_next(&walks[k])];
    out->ranges[i] = bound_element(s, x, i);
  }
}

void bound_rope(const site *s) {
  const bounded *out = s->out[0];
  const size_t half = (size_t)out->plain.dims[out->plain.rank - 1] / 2;
  lw_walk cosines, sines;
  walk_as(&cosines, s->in[1], &out->plain);
  walk_as(&sines, s->in[2], &out->plain);
  for (size_t i = 0; i < out->count; i++) {
    const bool is_first = i / half % 2 == 0;
    const range partner = range_binary(LW_BINARY_MUL, LW_F64, exactly(is_first ? -1 : 1),
                                       s->in[0]->ranges[is_first ? i + half : i - half]);
    range_sum sum = empty_sum;
    add_term(&sum, range_binary(LW_BINARY_MUL, LW_F64, s->in[0]->ranges[i],
                                s->in[1]->ranges[lw_walk_next(&cosines)]));
    add_term(&sum,
             range_binary(LW_BINARY_MUL, LW_F64, partner, s->in[2]->ranges[lw_walk_next(&sines)]));
    out->ranges[i] = settled(total_of(&sum, s->dtype), s->dtype, BY_CANCELLATION);
  }
}

// The bits of a NaN are not defined.
void bound_bitcast(const site *s) {
  take_plain(s->out[0]);
  const size_t from = lw_dtype_size(s->in[0]->plain.dtype), to = lw_dtype_size(s->dtype);
  for (size_t byte = 0; byte < s->out[0]->count * to; byte += LW_MIN(from, to)) {
    const range x = s->in[0]->ranges[byte / from];
    if (x.nan || !is_certain(x))
      s->out[0]->ranges[byte / to] = every_value_of(s->dtype, x.cause ? x.cause
                                                              : x.nan ? BY_ZERO_SIGN
                                                                      : BY_STEEPNESS);
  }
}
