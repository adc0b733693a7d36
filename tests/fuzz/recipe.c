// A recipe is four bytes a step: its op or idiom, and a seed for guessing operands and attributes
// until the rules accept them. The guesses come from the op table, so a new op needs nothing here.
#include <math.h>

#include "tests/fuzz/exercise.h"
#include "tests/fuzz/guess.h"

enum { MAX_NODES = 8, MAX_GUESSES = 200, MAX_OPERANDS = 6 };

static int64_t guess_int(guess *g) {
  if (one_in(g, 16)) return PICK(g, int64_t, -1, -128, 127, 255, 1 << 16, INT32_MIN, INT32_MAX);
  return PICK(g, int64_t, 0, 0, 1, 1, 1, 2, 2, 3, 4);
}

static int64_t guess_item(guess *g, lw_attr_kind kind) {
  switch (kind) {
  case LW_ATTR_AXIS:
    return below(g, LW_MAX(g->first.rank, 1));
  case LW_ATTR_DTYPE:
    return below(g, LW_DTYPE_COUNT);
  case LW_ATTR_FLAG:
    return below(g, 2);
  case LW_ATTR_SIZE:
    return guess_size(g);
  default:
    return guess_int(g);
  }
}

static void guess_attrs(guess *g, const lw_op_spec *op, lw_attr_listing *listing) {
  listing->count = 0;
  for (const lw_attr_spec *spec = op->attrs; spec && spec->name; spec++) {
    if (!spec->required && one_in(g, 2)) continue;
    int64_t *ints = listing->ints[listing->count];
    double *reals = listing->reals[listing->count];
    lw_attr *attr = &listing->attrs[listing->count++];
    *attr = (lw_attr){.name = spec->name, .ints = ints, .reals = reals, .count = 1};
    if (spec->capacity == LW_MAX_SPATIAL) attr->count = LW_MIN(LW_MAX(g->first.rank - 2, 0), 3);
    if (spec->capacity == LW_MAX_RANK) attr->count = one_in(g, 2) ? g->first.rank : below(g, 4);
    for (size_t i = 0; i < attr->count; i++) {
      if (strcmp(spec->name, "groups") == 0 && one_in(g, 2))
        ints[i] = lw_dim_from_end(&g->first, 1);
      else if (spec->kind != LW_ATTR_REAL)
        ints[i] = i > 0 && spec->capacity == LW_MAX_SPATIAL && one_in(g, 2)
                      ? ints[0]
                      : guess_item(g, spec->kind);
      else if (!one_in(g, 8))
        reals[i] = PICK(g, double, 0, 1e-5, 0.5, 1, 6);
      else
        reals[i] = PICK(g, double, -1, 1e-300, 1e300, INFINITY, NAN);
    }
    if (spec->kind != LW_ATTR_FN) continue;
    size_t functions = 0;
    while (op->functions[functions].name) functions++;
    attr->text = op->functions[below(g, functions)].name;
  }
}

// Makes the value the next content of a state that it fits, if there is one.
static lw_status offer_to_states(guess *g, lw_value value) {
  for (size_t i = 0; i < g->graph->states.count; i++) {
    const lw_value state = g->graph->states.at[i];
    if (!lw_same_dims(lw_type_of(g->graph, state), lw_type_of(g->graph, value)) || one_in(g, 3))
      continue;
    if (lw_graph_update_state(g->graph, state, value, NULL) == LW_NO_MEMORY) return LW_NO_MEMORY;
  }
  return LW_OK;
}

static lw_status guess_node(guess *g, lw_op op, lw_value *first, lw_value *result) {
  const lw_op_spec *spec = lw_ops[op];
  lw_value inputs[MAX_OPERANDS] = {LW_NO_VALUE}, outputs[LW_MAX_OUTPUTS];
  const int32_t count =
      spec->required_inputs + below(g, spec->optional_inputs + spec->variadic + 1);
  g->first = (lw_type){0};
  for (int32_t i = 0; i < count; i++) {
    LW_TRY(guess_operand(g, op, i, &inputs[i]));
    if (i == 0) g->first = *lw_type_of(g->graph, inputs[0]);
  }
  lw_attr_listing listing;
  guess_attrs(g, spec, &listing);
  const size_t output_count = 1 + spec->two_outputs;
  LW_TRY(lw_graph_add_node(g->graph, spec->name, "node", inputs, count, listing.attrs,
                           listing.count, outputs, output_count, NULL));
  *first = inputs[0];
  *result = outputs[below(g, output_count)];
  if (op == LW_OP_LINEAR && one_in(g, 3)) LW_TRY(add_sibling(g, inputs[0], inputs[1], result));
  const bool takes_codes = lw_made_by(g->graph, inputs[0], LW_OP_DEQUANTIZE) &&
                           lw_is_float(lw_dtype_of(g->graph, *result));
  return takes_codes && one_in(g, 2) ? round_to_codes(g, result) : LW_OK;
}

// A wrong guess must leave no operands behind.
static void roll_back(lw_graph *graph, const lw_graph *before) {
  while (graph->bodies.count > before->bodies.count)
    lw_graph_destroy(graph->bodies.at[--graph->bodies.count]);
  graph->nested = before->nested;
  graph->values.count = before->values.count;
  graph->nodes.count = before->nodes.count;
  graph->inputs.count = before->inputs.count;
  graph->states.count = before->states.count;
  graph->sizes.expressions.count = before->sizes.expressions.count;
  graph->sizes.guards.count = before->sizes.guards.count;
}

// A quarter of the bytes name idioms, and as many name the ops with the most kernels and fusions.
lw_status guess_step(guess *g, uint8_t byte, lw_value *first, lw_value *result) {
  static const lw_op common[] = {LW_OP_LINEAR, LW_OP_LINEAR, LW_OP_CONV,  LW_OP_CONV,
                                 LW_OP_BINARY, LW_OP_BINARY, LW_OP_UNARY, LW_OP_ATTENTION};
  if (byte >= FIRST_IDIOM) return guess_idiom(g, byte, first, result);
  lw_op op = (lw_op)(1 + byte % (LW_OP_COUNT - 1));
  // The judge needs every size before a call, so set_size comes only from stored seeds.
  if (byte >= 128 || lw_ops[op]->is_private || op == LW_OP_SET_SIZE)
    op = common[byte % LW_COUNT_OF(common)];
  if (lw_ops[op]->body_count) return guess_control(g, op, first, result);
  return op == LW_OP_RECURRENT ? guess_recurrent(g, first, result)
                               : guess_node(g, op, first, result);
}

static lw_status add_step(guess *g, uint8_t byte) {
  const lw_graph before = *g->graph;
  for (int attempt = 0; attempt < MAX_GUESSES; attempt++) {
    lw_value first, result;
    const lw_status status = guess_step(g, byte, &first, &result);
    if (status == LW_NO_MEMORY) return status;
    if (status != LW_OK) {
      roll_back(g->graph, &before);
      continue;
    }
    if (g->latest != LW_NO_VALUE && one_in(g, first == g->latest ? 8 : 2))
      LW_TRY(lw_graph_add_output(g->graph, g->latest, NULL));
    g->latest = result;
    return offer_to_states(g, result);
  }
  return LW_OK;
}

lw_status build_recipe(lw_graph *graph, const uint8_t *data, size_t bytes) {
  guess g = {.graph = graph, .latest = LW_NO_VALUE};
  lw_value anchor;
  LW_TRY(lw_graph_add_symbol(graph, bytes % 2, bytes % 4 == 3 ? INT64_MAX : 40, &g.symbol, NULL));
  LW_TRY(lw_graph_add_input(graph, "anchor", LW_F32, 1, &g.symbol, &anchor, NULL));
  for (size_t i = 0; i < LW_MIN(bytes / 4, MAX_NODES); i++, data += 4) {
    g.random = data[1] | data[2] << 8 | data[3] << 16;
    LW_TRY(add_step(&g, data[0]));
  }
  return lw_graph_add_output(graph, g.latest, NULL);
}

lw_status store_recipe(const uint8_t *data, size_t bytes, stored_graph *stored) {
  *stored = (stored_graph){0};
  lw_graph *graph;
  LW_TRY(lw_graph_create(&graph, NULL));
  lw_status status = build_recipe(graph, data, bytes);
  if (status == LW_OK) status = store_without_weights(graph, bytes % 4 < 2, stored);
  lw_graph_destroy(graph);
  return status;
}
