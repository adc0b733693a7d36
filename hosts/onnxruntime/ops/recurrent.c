// LSTM, GRU and RNN, with their usual activations.
#include "hosts/onnxruntime/translator.h"

enum { X, INPUT_WEIGHT, STATE_WEIGHT, BIAS, LENGTHS, FIRST_H, FIRST_C, PEEPHOLES };

typedef struct cell {
  const char *op, *activations; // of one direction
  int32_t gates;
  int32_t order[4]; // ONNX's position of each of Lanewise's gates
} cell;

static const cell cells[] = {{"LSTM", "Sigmoid Tanh Tanh", 4, {0, 2, 3, 1}},
                             {"GRU", "Sigmoid Tanh", 3, {1, 0, 2}},
                             {"RNN", "Tanh", 1, {0}}};

static bool repeats(const char *text, const char *unit) {
  const size_t length = strlen(unit);
  while (strncmp(text, unit, length) == 0 && text[length] == ' ') text += length + 1;
  return same(text, unit);
}

// From [directions, gates * units, ...] to [directions * gates * units, ...], in Lanewise's order.
static lw_value reordered(translator *t, const cell *c, lw_value x, lw_size units) {
  lw_value parts[4];
  guard(t, "eq", dim_of(t, x, 1), size_mul(t, units, c->gates), "each gate needs its weights");
  for (int32_t gate = 0; gate < c->gates; gate++)
    parts[gate] = slice(t, x, 1, size_mul(t, units, c->order[gate]), units);
  const lw_size rows = size_mul(t, dim_of(t, x, 0), dim_of(t, x, 1));
  return reshape(t, concat(t, parts, (size_t)c->gates, 1),
                 rank_of(t, x) == 3 ? LIST(rows, dim_of(t, x, 2)) : LIST(rows));
}

static void translate_recurrent(translator *t) {
  const cell *c = cells;
  while (!same(c->op, t->node->op)) c++;
  const char *direction = text_attribute(t, "direction", "forward");
  const lw_size directions = same(direction, "bidirectional") ? 2 : 1;
  require(t, directions == 2 || same(direction, "forward") || same(direction, "reverse"),
          "its direction is unknown");
  require(t, repeats(text_attribute(t, "activations", c->activations), c->activations),
          "it is taken only with its usual activations");
  require(t, !operand(t, PEEPHOLES), "it is not taken with peepholes");
  const lw_value x = input(t, X), lengths = input(t, LENGTHS);
  const lw_size units = dim_of(t, input(t, STATE_WEIGHT), 2), batch = dim_of(t, x, 1);
  guard(t, "eq", int_attribute(t, "hidden_size", units), units, "the weights must fit hidden_size");

  lw_value biases[2] = {LW_NO_VALUE, LW_NO_VALUE}, states[2] = {LW_NO_VALUE, LW_NO_VALUE};
  const lw_size width = size_mul(t, units, c->gates);
  for (int i = 0; operand(t, BIAS) && i < 2; i++)
    biases[i] = reordered(t, c, slice(t, input(t, BIAS), 1, i ? width : 0, width), units);
  const size_t state_count = c->gates == 4 ? 2 : 1;
  const lw_value zero = scalar(t, dtype_of(t, x), 0);
  for (size_t i = 0; i < state_count; i++)
    states[i] = operand(t, FIRST_H + i) ? input(t, FIRST_H + i)
                                        : broadcast(t, zero, LIST(directions, batch, units));
  const lw_value projected =
      emit(t, "linear", IN(x, reordered(t, c, input(t, INPUT_WEIGHT), units), biases[0]), NULL);
  const bool resets_first = c->gates == 3 && !int_attribute(t, "linear_before_reset", 0);
  lw_value results[3];
  emit_many(t, "recurrent",
            IN(projected, reordered(t, c, input(t, STATE_WEIGHT), units), states[0], states[1],
               biases[1], LW_NO_VALUE, lengths),
            ATTRS(FN(resets_first ? "gru_reset_first" : t->row->fn),
                  INT("reverse", same(direction, "reverse"))),
            results, 1 + state_count);

  const lw_value y = reshape(t, results[0], LIST(dim_of(t, x, 0), batch, directions, units));
  set_output(t, 0, permute(t, y, LIST(0, 2, 1, 3)));
  for (size_t i = 1; i <= state_count; i++) {
    // ONNX Runtime gives zeros for an empty sequence, and not its first state.
    if (lengths != LW_NO_VALUE)
      results[i] =
          where(t, reshape(t, with_number(t, "gt", lengths, 0), LIST(batch, 1)), results[i], zero);
    set_output(t, i, results[i]);
  }
}

#define COMMON "activations direction hidden_size layout=0"

const operator_row recurrent_operators[] = {
    {"GRU", translate_recurrent, COMMON " linear_before_reset", "gru", PRODUCT},
    {"LSTM", translate_recurrent, COMMON " input_forget=0", "lstm", PRODUCT},
    {"RNN", translate_recurrent, COMMON, "tanh", PRODUCT},
    {0},
};
