// Bounds for ops that move elements, or choose among them by order.
#include "tests/fuzz/judge/site.h"

// Elements are numbered from one across the inputs, which leaves zero for the default padding.
static double number_of(range r, size_t input, size_t index, const void *user) {
  (void)r;
  const site *s = user;
  for (size_t k = 0; k < input; k++) index += s->in[k]->count;
  return (double)(index + 1);
}

void bound_movement(const site *s) {
  const double *numbers = evaluate_with(s, 0, number_of, s);
  s->out[0]->past = s->in[0]->past;
  for (size_t i = 0; i < s->out[0]->count; i++) {
    size_t index = (size_t)numbers[i], k = 0;
    while (index > s->in[k]->count) index -= s->in[k++]->count;
    s->out[0]->ranges[i] = index ? s->in[k]->ranges[index - 1] : exactly(0);
  }
}

typedef enum end { LOW, HIGH, HIGH_OR_NAN } end;

static double end_of(range r, size_t input, size_t index, const void *user) {
  (void)input, (void)index;
  const end which = *(const end *)user;
  if (is_only_nan(r) || (r.nan && which == HIGH_OR_NAN)) return NAN;
  return which == LOW ? r.low : r.high;
}

// The result does not fall when an operand rises.
void bound_monotone(const site *s) {
  bounded *out = s->out[0];
  const bool is_sort = s->op == LW_OP_SORT;
  if (is_sort) bound_positions(s);
  if (!lw_is_float(s->dtype)) {
    if (has_certain_inputs(s))
      take_plain(out);
    else
      allow_everything(out, inherited_cause(s));
    return;
  }
  const double *lows = evaluate_with(s, 0, end_of, &(end){LOW});
  const double *highs = evaluate_with(s, 0, end_of, &(end){HIGH});
  const double *nans = evaluate_with(s, 0, end_of, &(end){HIGH_OR_NAN});
  const bool sums =
      (s->op == LW_OP_REDUCE || s->op == LW_OP_SCAN) && s->attrs.fn == LW_REDUCE_LOGSUMEXP;
  const double unit = sums ? arithmetic_of(s->dtype).unit : 0;
  const double terms = s->op == LW_OP_SCAN ? (double)out->plain.dims[s->attrs.axis]
                                           : (double)s->in[0]->count / (double)out->count;
  const cause inherited = inherited_cause(s);
  for (size_t i = 0; i < out->count; i++) {
    range r = {lows[i], highs[i], isnan(nans[i]), inherited};
    if (is_sort) r.high = r.nan ? INFINITY : nans[i]; // NaN sorts last, and moves the others
    if (isnan(lows[i])) r = exactly(NAN);
    r = widened(r, (s->op == LW_OP_SCAN ? terms : 4) * unit, (terms + 16) * unit);
    out->ranges[i] = settled(with_either_zero(r), s->dtype, BY_CANCELLATION);
  }
}

typedef struct split {
  size_t bit; // of an element's index
  bool raised;
  end high;
} split;

static double end_by_bit(range r, size_t input, size_t index, const void *user) {
  const split *by = user;
  const bool raised = ((index & by->bit) != 0) == by->raised;
  return end_of(r, input, index, &(end){raised ? by->high : LOW});
}

// Two elements differ in some bit of their index, so one of these trials raises the one and lowers
// the other. A position that no trial moves is certain; one that moves is a proven tie. What may
// be NaN is also tried as its greatest number, since NaN is the least too.
void bound_positions(const site *s) {
  const int32_t result = s->op == LW_OP_SORT;
  bounded *out = s->out[result];
  take_plain(out);
  if (has_certain_inputs(s)) return;
  const cause inherited = inherited_cause(s);
  const cause why = inherited > BY_TIE ? inherited : BY_TIE;
  for (size_t bit = 1; bit < 2 * s->in[0]->count; bit *= 2)
    for (int trial = 0; trial < 4; trial++) {
      const split by = {bit, trial % 2, trial < 2 ? HIGH_OR_NAN : HIGH};
      const double *positions = evaluate_with(s, result, end_by_bit, &by);
      for (size_t i = 0; i < out->count; i++)
        if (positions[i] != out->ranges[i].low)
          out->ranges[i] = (range){0, (double)s->in[0]->count, false, why};
    }
}
