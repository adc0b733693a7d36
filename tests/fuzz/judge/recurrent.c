// Follows a recurrent layer's ranges step by step.
#include "base/recurrent.h"

#include "tests/fuzz/judge/site.h"

// The gates' functions are good to a few ulps.
enum { FUNCTION_ULPS = 16 };

typedef struct sequence {
  const site *s;
  lw_dtype wide;
  size_t direction, width, units, columns;
  const range *x;
  range *h, *c, *next, *middle;
} sequence;

static range rounded(const sequence *q, range r, double ulps) {
  const arithmetic a = arithmetic_of(q->wide);
  return settled(with_either_zero(widened(r, ulps * a.unit, a.tiny)), q->wide, BY_STEEPNESS);
}

static range of_two(const sequence *q, lw_binary fn, range a, range b) {
  return rounded(q, range_binary(fn, q->wide, a, b), 2);
}

static range of_one(const sequence *q, lw_unary fn, range x) {
  const lw_attrs attrs = {.fn = (int32_t)fn, .unary = {0, INFINITY}};
  return rounded(q, range_unary(&attrs, q->wide, x), FUNCTION_ULPS);
}

static range stored(const sequence *q, range r) { return settled(r, q->s->dtype, BY_ROUNDING); }

static range row_times(const sequence *q, int input, size_t row, const range *vector) {
  const bounded *matrix = q->s->in[input], *bias = q->s->in[LW_RNN_BIAS];
  const size_t depth = (size_t)matrix->plain.dims[1];
  range_sum sum = empty_sum;
  for (size_t k = 0; k < depth; k++)
    add_term(&sum,
             range_binary(LW_BINARY_MUL, q->wide, matrix->ranges[row * depth + k], vector[k]));
  if (bias && input == LW_RNN_WEIGHT) add_term(&sum, bias->ranges[row]);
  return rounded(q, total_of(&sum, q->wide), 2);
}

static range product(const sequence *q, size_t gate, size_t unit, const range *vector) {
  return row_times(q, LW_RNN_WEIGHT, q->direction * q->columns + gate * q->units + unit, vector);
}

static range gate_of(const sequence *q, lw_unary fn, size_t gate, size_t unit, range product) {
  return of_one(q, fn, of_two(q, LW_BINARY_ADD, q->x[gate * q->units + unit], product));
}

static range gate(const sequence *q, lw_unary fn, size_t index, size_t unit) {
  return gate_of(q, fn, index, unit, product(q, index, unit, q->h));
}

static range lstm_unit(const sequence *q, size_t i) {
  const range kept = of_two(q, LW_BINARY_MUL, gate(q, LW_UNARY_SIGMOID, 1, i), q->c[i]);
  const range added =
      of_two(q, LW_BINARY_MUL, gate(q, LW_UNARY_SIGMOID, 0, i), gate(q, LW_UNARY_TANH, 2, i));
  q->c[i] = of_two(q, LW_BINARY_ADD, kept, added);
  return of_two(q, LW_BINARY_MUL, gate(q, LW_UNARY_SIGMOID, 3, i),
                of_one(q, LW_UNARY_TANH, q->c[i]));
}

static range gru_unit(const sequence *q, size_t i) {
  const range reset =
      q->s->attrs.fn == LW_CELL_GRU
          ? of_two(q, LW_BINARY_MUL, gate(q, LW_UNARY_SIGMOID, 0, i), product(q, 2, i, q->h))
          : product(q, 2, i, q->middle);
  const range n = gate_of(q, LW_UNARY_TANH, 2, i, reset);
  const range change = of_two(q, LW_BINARY_SUB, q->h[i], n);
  return of_two(q, LW_BINARY_ADD, n,
                of_two(q, LW_BINARY_MUL, gate(q, LW_UNARY_SIGMOID, 1, i), change));
}

static void step(const sequence *q) {
  const int32_t fn = q->s->attrs.fn;
  for (size_t i = 0; fn == LW_CELL_GRU_RESET_FIRST && i < q->units; i++)
    q->middle[i] = stored(q, of_two(q, LW_BINARY_MUL, gate(q, LW_UNARY_SIGMOID, 0, i), q->h[i]));
  const lw_unary plain = fn == LW_CELL_TANH ? LW_UNARY_TANH : LW_UNARY_CLAMP;
  for (size_t i = 0; i < q->units; i++)
    q->next[i] = stored(q, fn == LW_CELL_LSTM       ? lstm_unit(q, i)
                           : lw_cell_gates(fn) == 3 ? gru_unit(q, i)
                                                    : gate(q, plain, 0, i));
  for (size_t i = 0; i < q->width; i++)
    q->h[i] = q->s->in[LW_RNN_PROJECTION]
                  ? stored(q, row_times(q, LW_RNN_PROJECTION, q->direction * q->width + i, q->next))
                  : q->next[i];
}

void bound_recurrent(const site *s) {
  const bounded *x = s->in[LW_RNN_X], *lengths = s->in[LW_RNN_LENGTHS];
  for (size_t k = 0; !is_all_certain(lengths) && k < 3 && s->out[k]; k++)
    allow_everything(s->out[k], inherited_cause(s));
  if (!is_all_certain(lengths)) return;
  const int64_t *dims = s->out[1]->plain.dims;
  const size_t steps = (size_t)x->plain.dims[0], directions = (size_t)dims[0];
  const size_t batch = (size_t)dims[1];
  sequence q = {s, s->dtype == LW_F64 ? LW_F64 : LW_F32, .width = (size_t)dims[2],
                .columns = (size_t)x->plain.dims[2] / directions};
  q.units = q.columns / (size_t)lw_cell_gates(s->attrs.fn);
  q.next = must_allocate(s->arena, 2 * q.units, sizeof(range));
  q.middle = q.next + q.units;
  for (size_t k = 1; k < 3 && s->out[k]; k++)
    memcpy(s->out[k]->ranges, s->in[LW_RNN_H + k - 1]->ranges, s->out[k]->count * sizeof(range));
  for (size_t item = 0; item < directions * batch; item++) {
    q.direction = item / batch;
    q.h = s->out[1]->ranges + item * q.width;
    q.c = s->out[2] ? s->out[2]->ranges + item * q.units : NULL;
    for (size_t index = 0; index < steps; index++) {
      const size_t time = lw_step_time(s->attrs.reverse, q.direction, index, steps);
      const size_t line = (time * batch + item % batch) * directions + q.direction;
      const bool is_live = !lengths || (double)time < lengths->ranges[item % batch].low;
      q.x = x->ranges + line * q.columns;
      if (is_live) step(&q);
      for (size_t i = 0; i < q.width; i++)
        s->out[0]->ranges[line * q.width + i] = is_live ? q.h[i] : exactly(0);
    }
    for (size_t i = 0; q.c && i < q.units; i++) q.c[i] = stored(&q, q.c[i]);
  }
}
