// Recurrent layers and control flow, whose operands must fit each other too well for chance.
#include "base/recurrent.h"
#include "tests/fuzz/guess.h"

lw_status guess_recurrent(guess *g, lw_value *first, lw_value *result) {
  const lw_dtype dtype = PICK(g, lw_dtype, LW_F32, LW_F32, LW_F16, LW_BF16, LW_F64);
  const lw_attrs attrs = {.fn = below(g, LW_CELL_RELU + 1), .reverse = one_in(g, 2)};
  const bool is_lstm = attrs.fn == LW_CELL_LSTM, projects = is_lstm && one_in(g, 2);
  const lw_size steps = PICK(g, lw_size, 1, 2, 3, g->symbol), directions = 1 + below(g, 2);
  const lw_size batch = PICK(g, lw_size, 0, 1, 1, 2, 5, 17, g->symbol);
  const lw_size units = PICK(g, lw_size, 1, 2, 3, 8, 18, 33);
  const lw_size width = projects ? PICK(g, lw_size, 1, 4, 35) : units;
  const lw_size columns = directions * lw_cell_gates(attrs.fn) * units;
  const lw_type types[] = {{dtype, 3, {steps, batch, columns}},
                           {dtype, 2, {columns, width}},
                           {dtype, 3, {directions, batch, width}},
                           {dtype, 3, {directions, batch, units}},
                           {dtype, 1, {columns}},
                           {dtype, 2, {directions * width, units}},
                           {one_in(g, 2) ? LW_I32 : LW_I64, 1, {batch}}};
  const bool biased = one_in(g, 2), has_lengths = one_in(g, 3);
  const bool given[] = {true, true, true, is_lstm, biased, projects, has_lengths};
  lw_value inputs[LW_COUNT_OF(types)];
  for (size_t i = 0; i < LW_COUNT_OF(types); i++) {
    const size_t constant_odds = types[i].rank == 2 ? 1 + one_in(g, 2) : 8;
    inputs[i] = LW_NO_VALUE;
    if (given[i]) LW_TRY(add_source(g, &types[i], constant_odds, &inputs[i]));
  }
  *first = inputs[0];
  LW_TRY(emit(g, LW_OP_RECURRENT, inputs, LW_COUNT_OF(inputs), &attrs, result));
  *result += below(g, 2 + is_lstm);
  return LW_OK;
}

static lw_status add_input(guess *g, lw_type type, lw_value *value) {
  return lw_graph_add_input(g->graph, "x", type.dtype, type.rank, type.dims, value, NULL);
}

static lw_status binary(guess *g, lw_binary fn, lw_value a, lw_value b, lw_value *result) {
  return emit(g, LW_OP_BINARY, (lw_value[]){a, b}, 2, &(lw_attrs){.fn = (int32_t)fn}, result);
}

static lw_status number(guess *g, lw_size size, lw_value *value) {
  return emit(g, LW_OP_SIZE, NULL, 0, &(lw_attrs){.size = size}, value);
}

// The inputs of a `while` are its condition, a count down, and then those of any other body: a
// tensor that loops carry, the vector that gives the symbol, and what the steps have added.
static lw_status fill_body(guess *body, lw_op op, lw_dtype dtype) {
  lw_value test = LW_NO_VALUE, left = LW_NO_VALUE, x, anchor, one;
  LW_TRY(lw_graph_add_symbol(body->graph, 0, 40, &body->symbol, NULL));
  if (op == LW_OP_WHILE) {
    LW_TRY(add_input(body, (lw_type){.dtype = LW_BOOL}, &test));
    LW_TRY(add_input(body, (lw_type){.dtype = LW_I64}, &left));
  }
  LW_TRY(add_input(body, (lw_type){dtype, 2, {PICK(body, lw_size, 1, 3, body->symbol), 8}}, &x));
  LW_TRY(add_input(body, (lw_type){LW_F32, 1, {body->symbol}}, &anchor));
  lw_value result = body->latest = x, next = x;
  for (int step = below(body, 2); step < 2; step++) {
    lw_value first;
    LW_TRY(guess_step(body, (uint8_t)below(body, 256), &first, &result));
    body->latest = result;
    const lw_type *type = lw_type_of(body->graph, result);
    if (type->dtype == dtype && lw_same_dims(type, lw_type_of(body->graph, x))) next = result;
  }
  if (op == LW_OP_WHILE) {
    LW_TRY(number(body, 1, &one));
    LW_TRY(binary(body, LW_BINARY_GT, left, one, &test));
    LW_TRY(binary(body, LW_BINARY_SUB, left, one, &left));
    LW_TRY(lw_graph_add_output(body->graph, test, NULL));
    LW_TRY(lw_graph_add_output(body->graph, left, NULL));
  }
  LW_TRY(lw_graph_add_output(body->graph, next, NULL));
  if (op != LW_OP_WHILE) LW_TRY(lw_graph_add_output(body->graph, result, NULL));
  return lw_graph_prune(body->graph, NULL);
}

// The first branch, with its last result squared.
static lw_status add_other_branch(guess *g, const lw_graph *first) {
  guess other = *g;
  LW_TRY(lw_graph_clone(first, &other.graph, NULL));
  lw_value *result = &other.graph->outputs.at[1];
  const lw_status status = binary(&other, LW_BINARY_MUL, *result, *result, result);
  if (status == LW_OK) return lw_graph_adopt(g->graph, other.graph, NULL);
  lw_graph_destroy(other.graph);
  return status;
}

static lw_status add_operands(guess *g, lw_op op, const guess *body, lw_value *inputs) {
  for (size_t i = 0; i < body->graph->inputs.count; i++) {
    lw_type type = *lw_type_of(body->graph, body->graph->inputs.at[i]);
    for (int32_t axis = 0; axis < type.rank; axis++) {
      if (!lw_size_is_fixed(type.dims[axis]) && type.dims[axis] != body->symbol) return LW_INVALID;
      if (type.dims[axis] == body->symbol) type.dims[axis] = g->symbol;
    }
    if (op == LW_OP_FOR && i == 1) type = (lw_type){LW_F32, 2, {below(g, 4), g->symbol}};
    LW_TRY(op == LW_OP_WHILE && i == 1 ? number(g, below(g, 4), &inputs[i])
                                       : add_source(g, &type, 8, &inputs[i]));
  }
  return LW_OK;
}

lw_status guess_control(guess *g, lw_op op, lw_value *first, lw_value *result) {
  enum { MAX_DEPTH = 2 };
  if (g->depth == MAX_DEPTH) return LW_INVALID;
  const size_t earlier = g->graph->bodies.count, tests = op == LW_OP_IF;
  guess body = {.random = (uint64_t)below(g, 1 << 30), .depth = g->depth + 1};
  LW_TRY(lw_graph_create(&body.graph, NULL));
  lw_status status = fill_body(&body, op, PICK(g, lw_dtype, LW_F32, LW_F32, LW_F16, LW_I64));
  if (status == LW_OK && body.graph->inputs.count >= LW_MAX_INPUTS) status = LW_INVALID;
  if (status != LW_OK) {
    lw_graph_destroy(body.graph);
    return status;
  }
  LW_TRY(lw_graph_adopt(g->graph, body.graph, NULL));
  lw_value inputs[LW_MAX_INPUTS] = {0};
  if (tests) {
    LW_TRY(add_other_branch(g, body.graph));
    LW_TRY(add_source(g, &(lw_type){.dtype = LW_BOOL}, 8, inputs));
  }
  LW_TRY(add_operands(g, op, &body, inputs + tests));
  lw_node *node;
  LW_TRY(lw_graph_make_node_with(g->graph, op, "control", g->graph->bodies.at + earlier, inputs,
                                 tests + body.graph->inputs.count, &(lw_attrs){.loop = {1, 1}},
                                 &node, NULL));
  *first = inputs[0];
  *result = node->outputs[node->output_count - 1 - (op != LW_OP_WHILE && one_in(g, 3))];
  return lw_graph_append(g->graph, node, NULL);
}
