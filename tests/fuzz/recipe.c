// A recipe is four bytes a node: its op, and a seed for guessing operands and attributes until the
// op's rule accepts them. The guesses come from the op table, so a new op needs nothing here.
#include <math.h>
#include <stdlib.h>

#include "graph/ops.h"
#include "tests/fuzz/exercise.h"

enum { MAX_NODES = 8, MAX_GUESSES = 200, MAX_OPERANDS = 5 };

typedef struct guess {
  lw_graph *graph;
  uint64_t random;
  lw_size symbol;
  lw_value latest; // the last node's result
  lw_tensor first; // the first operand's type
} guess;

static int32_t below(guess *g, size_t limit) {
  g->random = g->random * 6364136223846793005U + 1442695040888963407U;
  return (int32_t)((g->random >> 33) % limit);
}

static bool one_in(guess *g, size_t odds) { return below(g, odds) == 0; }

#define PICK(g, type, ...) ((type[]){__VA_ARGS__})[below(g, LW_COUNT_OF(((type[]){__VA_ARGS__})))]

static lw_size guess_size(guess *g) {
  if (g->first.rank > 0 && one_in(g, 2)) return g->first.dims[below(g, g->first.rank)];
  if (one_in(g, 64)) return PICK(g, int64_t, 1 << 16, INT32_MAX, INT64_C(1) << 33);
  return PICK(g, lw_size, 0, 1, 1, 1, 2, 2, 3, 4, 5, 8, 17, 32, 65, g->symbol);
}

static int64_t guess_int(guess *g) {
  if (one_in(g, 16)) return PICK(g, int64_t, -1, -128, 127, 255, 1 << 16, INT32_MIN, INT32_MAX);
  return PICK(g, int64_t, 0, 0, 1, 1, 1, 2, 2, 3, 4);
}

// A later operand mostly resembles the first.
static lw_tensor guess_type(guess *g, bool is_first) {
  lw_tensor type = {.dtype = g->first.dtype, .rank = g->first.rank};
  if (is_first || one_in(g, 3))
    type.dtype =
        PICK(g, lw_dtype, LW_F32, LW_F32, LW_F16, LW_BF16, LW_I64, below(g, LW_DTYPE_COUNT));
  if (is_first || one_in(g, 3)) type.rank = one_in(g, 16) ? below(g, 9) : below(g, 5);
  for (int32_t axis = 0; axis < type.rank; axis++) {
    const int32_t twin = axis + g->first.rank - type.rank;
    type.dims[axis] = twin >= 0 && !one_in(g, 4) ? g->first.dims[twin] : guess_size(g);
  }
  return type;
}

static lw_status guess_operand(guess *g, bool is_first, lw_value *value) {
  static const int64_t zeros[4096];
  *value = g->latest;
  if (g->latest != LW_NO_VALUE && one_in(g, is_first ? 1 + one_in(g, 2) : 8)) return LW_OK;
  const lw_tensor t = guess_type(g, is_first);
  double count = 1;
  for (int32_t axis = 0; axis < t.rank; axis++) count *= t.dims[axis] < 0 ? INFINITY : t.dims[axis];
  if (!(count <= (int)LW_COUNT_OF(zeros)) || !one_in(g, is_first ? 8 : 2))
    return lw_graph_add_input(g->graph, "x", t.dtype, t.rank, t.dims, value, NULL);
  return lw_graph_add_constant(g->graph, t.dtype, t.rank, t.dims, zeros, lw_tensor_bytes(&t), value,
                               NULL);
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
      if (spec->kind != LW_ATTR_REAL)
        ints[i] = guess_item(g, spec->kind);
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

static lw_status guess_node(guess *g, const lw_op_spec *op) {
  lw_value inputs[MAX_OPERANDS], outputs[LW_MAX_OUTPUTS];
  const int32_t count = op->required_inputs + below(g, op->optional_inputs + op->variadic + 1);
  g->first = (lw_tensor){0};
  for (int32_t i = 0; i < count; i++) {
    LW_TRY(guess_operand(g, i == 0, &inputs[i]));
    if (i == 0) LW_TRY(lw_graph_describe(g->graph, inputs[0], &g->first, NULL));
  }
  lw_attr_listing listing;
  guess_attrs(g, op, &listing);
  const size_t output_count = 1 + one_in(g, 4);
  LW_TRY(lw_graph_add_node(g->graph, op->name, "node", inputs, count, listing.attrs, listing.count,
                           outputs, output_count, NULL));
  const lw_value earlier = g->latest;
  g->latest = outputs[0];
  if (earlier == LW_NO_VALUE || (count > 0 && inputs[0] == earlier && !one_in(g, 8))) return LW_OK;
  return lw_graph_add_output(g->graph, earlier, NULL);
}

// Each guess is tried on a copy, so that wrong ones leave no operands behind.
static lw_status add_node(guess *g, const lw_op_spec *op) {
  for (int attempt = 0; attempt < MAX_GUESSES; attempt++) {
    guess trial = *g;
    LW_TRY(lw_graph_clone(g->graph, &trial.graph, NULL));
    const lw_status status = guess_node(&trial, op);
    lw_graph_destroy(trial.graph);
    if (status == LW_OK) return guess_node(g, op);
    if (status == LW_NO_MEMORY) return status;
    g->random = trial.random;
  }
  return LW_OK;
}

static lw_status build(lw_graph *graph, const uint8_t *data, size_t bytes) {
  guess g = {.graph = graph, .latest = LW_NO_VALUE};
  lw_value anchor;
  LW_TRY(lw_graph_add_symbol(graph, bytes % 2, 9, &g.symbol, NULL));
  LW_TRY(lw_graph_add_input(graph, "anchor", LW_F32, 1, &g.symbol, &anchor, NULL));
  for (size_t i = 0; i < LW_MIN(bytes / 4, MAX_NODES); i++, data += 4) {
    g.random = data[1] | data[2] << 8 | data[3] << 16;
    LW_TRY(add_node(&g, &lw_ops[data[0] % LW_OP_COUNT]));
  }
  return lw_graph_add_output(graph, g.latest, NULL);
}

lw_status exercise_recipe(const uint8_t *data, size_t bytes) {
  lw_graph *graph;
  LW_TRY(lw_graph_create(&graph, NULL));
  stored_graph stored = {0};
  lw_status status = build(graph, data, bytes);
  if (status == LW_OK) status = store_without_weights(graph, &stored);
  lw_graph_destroy(graph);
  if (status == LW_OK) status = exercise_stored(stored.data, stored.bytes);
  free(stored.data);
  return status;
}
