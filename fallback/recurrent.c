// The recurrent layer. An item is one sequence in one direction.
#include "base/recurrent.h"

#include "fallback/fallback.h"
#include "fallback/wide.h"

typedef struct sequence {
  const lw_call *call;
  size_t direction, width, units, columns;
  lw_wide *h, *c, *x, *a, *middle, *row; // `row` is for whoever needs it
} sequence;

static sequence sequence_of(const lw_call *call) {
  const lw_tensor *h = call->inputs[LW_RNN_H];
  const size_t columns = (size_t)(call->inputs[LW_RNN_X]->dims[2] / h->dims[0]);
  return (sequence){.call = call,
                    .width = (size_t)h->dims[2],
                    .units = columns / (size_t)lw_cell_gates(call->attrs->fn),
                    .columns = columns};
}

static lw_work plan_recurrent(const lw_call *call) {
  const sequence s = sequence_of(call);
  const lw_tensor *h = call->inputs[LW_RNN_H];
  const size_t items = (size_t)(h->dims[0] * h->dims[1]);
  const size_t projected = lw_optional_input(call, LW_RNN_PROJECTION) ? s.units : 0;
  const uint64_t terms =
      items * (size_t)call->inputs[0]->dims[0] * (s.columns + projected) * s.width;
  return (lw_work){items, 2 * terms, 6 * LW_MAX(s.columns, s.width) * sizeof(lw_wide), 2 * terms};
}

static void load_line(const lw_tensor *t, size_t outer, size_t inner, size_t first, size_t count,
                      lw_wide *to) {
  const ptrdiff_t start = (ptrdiff_t)outer * t->strides[0] + (ptrdiff_t)inner * t->strides[1];
  lw_wide_load(t, start + (ptrdiff_t)first * t->strides[2], t->strides[2], count, to);
}

static void round_to_dtype(const sequence *s, lw_wide *values, size_t count) {
  const lw_tensor narrow = {.data = s->row, .dtype = s->call->inputs[0]->dtype};
  lw_wide_store(&narrow, 0, count, values);
  lw_wide_load(&narrow, 0, 1, count, values);
}

// `count` rows of the matrix from `first` on, times the vector, plus those elements of any bias.
static void multiply(const sequence *s, const lw_tensor *matrix, const lw_tensor *bias,
                     size_t first, size_t count, const lw_wide *vector, lw_wide *to) {
  const size_t depth = (size_t)matrix->dims[1];
  lw_wide_fill(to, count, (lw_wide){.real = 0});
  if (bias) lw_wide_load(bias, (ptrdiff_t)first * bias->strides[0], bias->strides[0], count, to);
  for (size_t i = 0; i < count; i++) {
    lw_wide_load(matrix, (ptrdiff_t)(first + i) * matrix->strides[0], matrix->strides[1], depth,
                 s->row);
    double sum = 0;
    for (size_t k = 0; k < depth; k++) sum += s->row[k].real * vector[k].real;
    to[i].real += sum;
  }
}

static void multiply_gates(const sequence *s, size_t first, size_t count, const lw_wide *vector) {
  multiply(s, s->call->inputs[LW_RNN_WEIGHT], lw_optional_input(s->call, LW_RNN_BIAS),
           s->direction * s->columns + first * s->units, count * s->units, vector,
           s->a + first * s->units);
}

static double gate(const sequence *s, size_t index, size_t unit) {
  return s->x[index * s->units + unit].real + s->a[index * s->units + unit].real;
}

static double sigmoid(double x) { return 1 / (1 + exp(-x)); }

static void step_lstm(const sequence *s) {
  const lw_tensor *projection = lw_optional_input(s->call, LW_RNN_PROJECTION);
  lw_wide *result = projection ? s->middle : s->h;
  multiply_gates(s, 0, 4, s->h);
  for (size_t i = 0; i < s->units; i++) {
    s->c[i].real =
        sigmoid(gate(s, 1, i)) * s->c[i].real + sigmoid(gate(s, 0, i)) * tanh(gate(s, 2, i));
    result[i].real = sigmoid(gate(s, 3, i)) * tanh(s->c[i].real);
  }
  if (!projection) return;
  round_to_dtype(s, result, s->units);
  multiply(s, projection, NULL, s->direction * s->width, s->width, result, s->h);
}

static void step_gru(const sequence *s, bool reset_first) {
  multiply_gates(s, 0, reset_first ? 2 : 3, s->h);
  const lw_wide *from = reset_first ? s->h : s->a + 2 * s->units;
  lw_wide *reset = reset_first ? s->middle : s->a + 2 * s->units;
  for (size_t i = 0; i < s->units; i++) reset[i].real = sigmoid(gate(s, 0, i)) * from[i].real;
  if (reset_first) {
    round_to_dtype(s, reset, s->units);
    multiply_gates(s, 2, 1, reset);
  }
  for (size_t i = 0; i < s->units; i++) {
    const double candidate = tanh(gate(s, 2, i));
    s->h[i].real = candidate + sigmoid(gate(s, 1, i)) * (s->h[i].real - candidate);
  }
}

static void step_plain(const sequence *s, int32_t fn) {
  multiply_gates(s, 0, 1, s->h);
  for (size_t i = 0; i < s->units; i++) {
    const double sum = gate(s, 0, i);
    s->h[i].real = fn == LW_CELL_TANH ? tanh(sum) : sum < 0 ? 0 : sum;
  }
}

static void run_sequence(const sequence *s, size_t row) {
  const lw_call *call = s->call;
  const int32_t fn = call->attrs->fn;
  const lw_tensor *x = call->inputs[LW_RNN_X], *y = call->outputs[0];
  const lw_tensor *lengths = lw_optional_input(call, LW_RNN_LENGTHS);
  const size_t steps = (size_t)x->dims[0], item = s->direction * (size_t)x->dims[1] + row;
  lw_wide length = {.whole = x->dims[0]};
  if (lengths) lw_wide_load(lengths, (ptrdiff_t)row * lengths->strides[0], 1, 1, &length);
  load_line(call->inputs[LW_RNN_H], s->direction, row, 0, s->width, s->h);
  if (fn == LW_CELL_LSTM) load_line(call->inputs[LW_RNN_C], s->direction, row, 0, s->units, s->c);
  for (size_t step = 0; step < steps; step++) {
    const size_t time = lw_step_time(call->attrs->reverse, s->direction, step, steps);
    const ptrdiff_t place = (ptrdiff_t)((time * (size_t)y->dims[1] + row) * (size_t)y->dims[2] +
                                        s->direction * s->width);
    if ((int64_t)time >= length.whole) {
      memset(lw_tensor_at(y, place), 0, lw_dtype_bytes(y->dtype, s->width));
      continue;
    }
    load_line(x, time, row, s->direction * s->columns, s->columns, s->x);
    if (fn == LW_CELL_LSTM)
      step_lstm(s);
    else if (lw_cell_gates(fn) == 3)
      step_gru(s, fn == LW_CELL_GRU_RESET_FIRST);
    else
      step_plain(s, fn);
    round_to_dtype(s, s->h, s->width);
    lw_wide_store(y, place, s->width, s->h);
  }
  lw_wide_store(call->outputs[1], (ptrdiff_t)(item * s->width), s->width, s->h);
  if (fn == LW_CELL_LSTM)
    lw_wide_store(call->outputs[2], (ptrdiff_t)(item * s->units), s->units, s->c);
}

static void run_recurrent(const lw_call *call, size_t begin, size_t end) {
  sequence s = sequence_of(call);
  lw_wide **const lines[] = {&s.h, &s.c, &s.x, &s.a, &s.middle, &s.row};
  for (size_t i = 0; i < LW_COUNT_OF(lines); i++)
    *lines[i] = (lw_wide *)call->scratch + i * LW_MAX(s.columns, s.width);
  const size_t batch = (size_t)call->inputs[LW_RNN_X]->dims[1];
  for (size_t item = begin; item < end; item++) {
    s.direction = item / batch;
    run_sequence(&s, item % batch);
  }
}

const lw_fallback lw_fallback_recurrent = {.plan = plan_recurrent, .run = run_recurrent};
