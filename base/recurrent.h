// The cells of LW_OP_RECURRENT. With x a step's input and a = h * weight^T + bias, each cut into
// gates in the order given, and s the sigmoid:
//
//   lstm             i, f, g, o = x + a;  c = s(f) c + s(i) tanh(g);  h = s(o) tanh(c),
//                    then times projection^T if there is one
//   gru              r, z = s(x + a);  n = tanh(x_n + r a_n);  h = n + z (h - n)
//   gru_reset_first  the same, but n = tanh(x_n + (r h) * weight_n^T + bias_n)
//   tanh, relu       h = fn(x + a)
//
// Whatever meets a matrix is first rounded to the op's dtype. c is rounded only after the last
// step.
#ifndef LW_BASE_RECURRENT_H
#define LW_BASE_RECURRENT_H

#include "base/functions.h"

#define LW_CELL_FUNCTIONS(X)                                                                       \
  X(LW_CELL_LSTM, "lstm", LW_FLOATS)                                                               \
  X(LW_CELL_GRU, "gru", LW_FLOATS)                                                                 \
  X(LW_CELL_GRU_RESET_FIRST, "gru_reset_first", LW_FLOATS)                                         \
  X(LW_CELL_TANH, "tanh", LW_FLOATS)                                                               \
  X(LW_CELL_RELU, "relu", LW_FLOATS)

enum { LW_CELL_FUNCTIONS(LW_ENUMERATOR) };

// The positions of the op's inputs.
enum {
  LW_RNN_X,
  LW_RNN_WEIGHT,
  LW_RNN_H,
  LW_RNN_C,
  LW_RNN_BIAS,
  LW_RNN_PROJECTION,
  LW_RNN_LENGTHS
};

static inline int32_t lw_cell_gates(int32_t fn) {
  return fn == LW_CELL_LSTM ? 4 : fn == LW_CELL_TANH || fn == LW_CELL_RELU ? 1 : 3;
}

// The position in time of a direction's step.
static inline size_t lw_step_time(bool reverse, size_t direction, size_t step, size_t steps) {
  return reverse != (direction == 1) ? steps - 1 - step : step;
}

#endif
