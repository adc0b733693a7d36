// Bounds for softmax, norms, variance and attention, by interval arithmetic on their formulas.
#include "base/cache.h"
#include "base/quantized_values.h"
#include "tests/fuzz/judge/site.h"

static range plus(range a, range b) { return range_binary(LW_BINARY_ADD, LW_F64, a, b); }
static range times(range a, range b) { return range_binary(LW_BINARY_MUL, LW_F64, a, b); }
static range apply(lw_unary fn, range x) { return range_unary(&(lw_attrs){.fn = fn}, LW_F64, x); }

// As an operation of a kernel leaves it.
static range rounded(range r, lw_dtype dtype, cause own) {
  return settled(widened(r, arithmetic_of(dtype).unit, 0), lw_promoted(dtype, LW_F32), own);
}

static void fill(range *row, size_t count, range r) {
  for (size_t i = 0; i < count; i++) row[i] = r;
}

static void softmax(range *row, size_t count, bool logarithm, lw_dtype dtype) {
  double low_top = -INFINITY, high_top = -INFINITY, low_sum = 0, high_sum = 0;
  bool is_nan = false, may_be_nan = false;
  cause why = BY_ROUNDING;
  for (size_t i = 0; i < count; i++) {
    is_nan |= row[i].low == INFINITY;
    may_be_nan |= row[i].nan || row[i].high == INFINITY;
    low_top = LW_MAX(low_top, row[i].low);
    high_top = LW_MAX(high_top, row[i].high);
    if (row[i].cause > why && row[i].high - row[i].low > 1e-4) why = row[i].cause;
  }
  if (is_nan || (high_top == -INFINITY && !may_be_nan)) {
    fill(row, count, exactly(NAN));
    return;
  }
  if (may_be_nan || low_top == -INFINITY) {
    fill(row, count, any_value(why));
    return;
  }
  for (size_t i = 0; i < count; i++) {
    low_sum += exp(row[i].low - low_top);
    high_sum += exp(row[i].high - high_top);
  }
  const arithmetic a = arithmetic_of(dtype);
  for (size_t i = 0; i < count; i++) {
    range r = {row[i].low - high_top - log(high_sum), fmin(row[i].high - low_top - log(low_sum), 0),
               false, why};
    r = widened(r, 4 * a.unit, ((double)count + 16) * a.unit);
    if (!logarithm) r.low = exp(r.low), r.high = exp(r.high);
    // An exponential's last terms underflow before it does.
    if (!logarithm && r.high > 0 && r.low < 256 * a.tiny) r.low = 0, r.high += 2 * a.tiny;
    row[i] = settled(r, lw_promoted(dtype, LW_F32), BY_STEEPNESS);
  }
}

void bound_softmax(const site *s) {
  const bounded *out = s->out[0];
  const size_t width = (size_t)out->plain.dims[out->plain.rank - 1];
  memcpy(out->ranges, s->in[0]->ranges, out->count * sizeof(range));
  s->out[0]->past.hides_keys = s->in[0]->past.hides_keys;
  s->out[0]->past.hides_infinity = s->in[0]->past.hides_infinity;
  for (size_t at = 0; at < out->count; at += width)
    softmax(out->ranges + at, width, s->attrs.log, s->dtype);
  for (size_t i = 0; i < out->count; i++)
    out->ranges[i] = settled(out->ranges[i], s->dtype, BY_STEEPNESS);
}

static void subtract_mean(range *row, size_t count, lw_dtype dtype) {
  range_sum sum = empty_sum;
  for (size_t i = 0; i < count; i++) add_term(&sum, row[i]);
  const range less = times(total_of(&sum, dtype), exactly(-1 / (double)count));
  for (size_t i = 0; i < count; i++) row[i] = rounded(plus(row[i], less), dtype, BY_CANCELLATION);
}

static range sum_of_squares(const range *row, size_t count, lw_dtype dtype) {
  range_sum sum = empty_sum;
  for (size_t i = 0; i < count; i++) add_term(&sum, apply(LW_UNARY_SQUARE, row[i]));
  range total = total_of(&sum, dtype);
  if (is_finite(total)) {
    total.low = fmax(total.low, 0);
    if (total.high - total.low < 1e-4 * total.low) total.cause = BY_ROUNDING;
  }
  return total;
}

void bound_norm(const site *s) {
  const bounded *out = s->out[0];
  const size_t width = (size_t)out->plain.dims[out->plain.rank - 1];
  const lw_dtype dtype = s->dtype;
  const double unit = arithmetic_of(dtype).unit;
  memcpy(out->ranges, s->in[0]->ranges, out->count * sizeof(range));
  for (range *row = out->ranges; row < out->ranges + out->count; row += width) {
    if (s->attrs.fn == LW_NORM_LAYER) subtract_mean(row, width, dtype);
    const range variance = rounded(
        times(sum_of_squares(row, width, dtype), exactly(1 / (double)width)), dtype, BY_ROUNDING);
    const range epsilon = rounded(exactly(s->attrs.epsilon), dtype, BY_ROUNDING);
    const range under_root = rounded(plus(variance, epsilon), dtype, BY_CANCELLATION);
    range scale = widened(apply(LW_UNARY_RSQRT, under_root), 8 * unit, 0);
    if (has_zero(under_root)) scale = any_value(LW_MAX(under_root.cause, BY_UNDERFLOW));
    for (size_t i = 0; i < width; i++) {
      range y = rounded(times(row[i], scale), dtype, BY_STEEPNESS);
      if (s->in[1]) y = times(y, rounded(s->in[1]->ranges[i], dtype, BY_ROUNDING));
      y = rounded(y, dtype, BY_ROUNDING);
      if (s->in[2]) y = plus(y, rounded(s->in[2]->ranges[i], dtype, BY_ROUNDING));
      row[i] = settled(with_either_zero(widened(y, unit, 0)), dtype, BY_CANCELLATION);
    }
  }
}

void bound_variance(const site *s) {
  const bounded *x = s->in[0], *out = s->out[0];
  const size_t length = x->count / out->count;
  if (!length) {
    take_plain(s->out[0]);
    return;
  }
  uint32_t axes = 0;
  for (int32_t i = 0; i < s->attrs.reduce.axes.count; i++) axes |= 1U << s->attrs.reduce.axes.at[i];
  const range divisor = exactly(fmax(0, (double)length - s->attrs.reduce.correction));
  range *row = must_allocate(s->arena, length, sizeof *row);
  lw_walk kept, reduced;
  lw_walk_start(&kept, &x->plain, ~axes, 0);
  for (size_t i = 0; i < out->count; i++) {
    const ptrdiff_t start = lw_walk_next(&kept);
    lw_walk_start(&reduced, &x->plain, axes, 0);
    for (size_t k = 0; k < length; k++) row[k] = x->ranges[start + lw_walk_next(&reduced)];
    subtract_mean(row, length, s->dtype);
    const range r =
        range_binary(LW_BINARY_DIV, LW_F64, sum_of_squares(row, length, s->dtype), divisor);
    out->ranges[i] = settled(rounded(r, s->dtype, BY_CANCELLATION), s->dtype, BY_ROUNDING);
  }
}

enum { BATCH, SEQUENCE, HEAD, FEATURE };
enum { QUERY, KEY, VALUE, MASK, POSITIONS, SINKS }; // bound_cache_attention puts them in this order

typedef struct query {
  int64_t batch, position, head;
} query;

// The features at one position, for the query's batch and head.
static range *features(const site *s, const bounded *b, const query *q, int64_t position) {
  const int64_t *strides = b->plain.strides;
  const int64_t sharing = s->in[QUERY]->plain.dims[HEAD] / b->plain.dims[HEAD];
  return b->ranges + q->batch * strides[BATCH] + position * strides[SEQUENCE] +
         q->head / sharing * strides[HEAD];
}

static range mask_at(const site *s, const query *q, int64_t key) {
  if (s->attrs.attention.causal && key > q->position) return exactly(-INFINITY);
  const int64_t own = s->in[POSITIONS] ? lw_position_at(&s->in[POSITIONS]->plain, q->position) : 0;
  const int64_t window = s->attrs.attention.window;
  if (s->in[POSITIONS] && (key > own || (window && own - key >= window))) return exactly(-INFINITY);
  if (!s->in[MASK]) return exactly(0);
  const lw_tensor *mask = &s->in[MASK]->plain;
  if (s->attrs.attention.relative) key += mask->dims[3] - 1 - own;
  const int64_t at[] = {q->batch, q->head, q->position, key};
  int64_t offset = 0;
  for (int32_t axis = 0; axis < mask->rank; axis++)
    if (mask->dims[axis] != 1) offset += at[axis + 4 - mask->rank] * mask->strides[axis];
  const range r = s->in[MASK]->ranges[offset];
  if (mask->dtype != LW_BOOL) return r;
  return (range){r.low ? 0 : -INFINITY, r.high ? 0 : -INFINITY, false, r.cause};
}

static bool may_hide(const site *s, range mask) {
  static const double lowest[] = {
      [LW_F32] = -0x1.FFFFFEp127, [LW_F16] = -65504, [LW_BF16] = -0x1.FEp127, [LW_F64] = -0x1p128};
  const lw_dtype dtype = s->in[MASK] ? s->in[MASK]->plain.dtype : LW_BOOL;
  return mask.low <= (lw_is_float(dtype) ? lowest[dtype] : -INFINITY);
}

static range score(const site *s, const query *q, int64_t key) {
  const range *left = features(s, s->in[QUERY], q, q->position);
  const range *right = features(s, s->in[KEY], q, key);
  range_sum sum = empty_sum;
  // A kernel may scale the query first, and work in powers of two.
  const double factor = fabs(s->attrs.attention.scale) * M_LOG2E;
  const double huge = arithmetic_of(s->dtype).huge;
  bool overflows = !(factor <= huge);
  for (int64_t i = 0; i < s->in[KEY]->plain.dims[FEATURE]; i++) {
    add_term(&sum, times(left[i], right[i]));
    overflows |= is_finite(left[i]) && most(left[i]) * factor > huge;
  }
  if (overflows || sum.mass * factor > huge) return any_value(BY_OVERFLOW);
  const range scale = rounded(exactly(s->attrs.attention.scale), s->dtype, BY_ROUNDING);
  return rounded(times(total_of(&sum, s->dtype), scale), s->dtype, BY_CANCELLATION);
}

static range capped(const site *s, range raw) {
  const double cap = s->attrs.attention.softcap;
  if (cap == 0) return raw;
  const range ratio = rounded(times(raw, exactly(1 / cap)), s->dtype, BY_ROUNDING);
  const range result = times(apply(LW_UNARY_TANH, ratio), exactly(cap));
  const arithmetic a = arithmetic_of(s->dtype);
  return rounded(widened(result, 12 * a.unit, 2 * cap * a.tiny), s->dtype, BY_ROUNDING);
}

static void attend(const site *s, const query *q, range *weights, bool *hidden) {
  const int64_t keys = s->in[KEY]->plain.dims[SEQUENCE], width = s->out[0]->plain.dims[FEATURE];
  range *out = features(s, s->out[0], q, q->position);
  bool is_empty = true, skips = false, hides_by_number = false, has_infinity = false;
  for (int64_t key = 0; key < keys; key++) {
    const range mask = mask_at(s, q, key), raw = capped(s, score(s, q, key));
    hidden[key] = may_hide(s, mask);
    skips |= hidden[key] && !is_finite(raw);
    hides_by_number |= hidden[key] && is_finite(mask);
    has_infinity |= !is_finite(raw);
    weights[key] = rounded(plus(raw, mask), s->dtype, BY_CANCELLATION);
    hidden[key] |= weights[key].low == -INFINITY;
    is_empty &= !weights[key].nan && weights[key].high == -INFINITY;
  }
  // The lowest number hides a key, although it would outweigh scores of -inf.
  skips |= hides_by_number && has_infinity;
  if (s->in[SINKS]) {
    const range sink = weights[keys] = s->in[SINKS]->ranges[q->head];
    is_empty &= !sink.nan && sink.high == -INFINITY;
    skips |= !is_finite(sink);
  }
  softmax(weights, (size_t)keys + (s->in[SINKS] != NULL), false, s->dtype);
  if (is_empty && !s->attrs.attention.empty_is_nan) fill(weights, (size_t)keys, exactly(0));
  for (int64_t i = 0; i < width; i++) {
    range_sum sum = empty_sum;
    bool skips_value = false;
    double unweighted = 0; // a kernel may divide by the weights' sum last
    for (int64_t key = 0; key < keys; key++) {
      const range value = features(s, s->in[VALUE], q, key)[i];
      skips_value |= hidden[key] && !is_finite(value);
      unweighted += is_finite(value) ? most(value) : 0;
      add_term(&sum, times(weights[key], value));
    }
    range r = total_of(&sum, s->dtype);
    if (unweighted > arithmetic_of(s->dtype).huge) r = any_value(BY_OVERFLOW);
    if (skips || skips_value) r = any_value(BY_SKIPPED_TERM);
    out[i] = settled(r, s->dtype, BY_CANCELLATION);
  }
}

void bound_attention(const site *s) {
  const int64_t *dims = s->in[QUERY]->plain.dims;
  const size_t keys = (size_t)s->in[KEY]->plain.dims[SEQUENCE];
  range *weights = must_allocate(s->arena, keys + 1, sizeof *weights);
  bool *hidden = must_allocate(s->arena, keys, sizeof *hidden);
  for (int64_t batch = 0; batch < dims[BATCH]; batch++)
    for (int64_t position = 0; position < dims[SEQUENCE]; position++)
      for (int64_t head = 0; head < dims[HEAD]; head++)
        attend(s, &(query){batch, position, head}, weights, hidden);
}

void bound_cache_attention(const site *s) {
  if (!is_all_certain(s->in[LW_ATTEND_POSITIONS])) {
    allow_everything(s->out[0], inherited_cause(s));
    return;
  }
  bounded keys = *s->in[KEY], values = *s->in[VALUE];
  keys.plain = lw_attended(&keys.plain, true);
  values.plain = lw_attended(&values.plain, true);
  site plain = *s;
  plain.in[KEY] = &keys;
  plain.in[VALUE] = &values;
  plain.in[MASK] = s->in[LW_ATTEND_MASK];
  plain.in[POSITIONS] = s->in[LW_ATTEND_POSITIONS];
  bound_attention(&plain);
}
