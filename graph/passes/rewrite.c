// The rewriter: passes that place each node anew, after folding it or offering it to the rewrites.
#include <stdlib.h>

#include "graph/passes/rewrite_state.h"

enum { MAX_DEPTH = 24, MAX_ROUNDS = 4 };

static uint64_t hash_node(const lw_node *node) {
  uint64_t hash = lw_attrs_hash(node->op, &node->attrs);
  for (int32_t i = 0; i < node->input_count; i++)
    hash = lw_hash_mix(hash, (uint64_t)node->inputs[i]);
  return hash;
}

static const lw_node *find_repeat(const lw_rewriter *rewriter, const lw_node *node, uint64_t hash) {
  int32_t index;
  if (node->body_count) return NULL;
  for (int32_t cursor = 0; lw_lookup_next(&rewriter->state->nodes, hash, &cursor, &index);) {
    const lw_node *known = rewriter->graph->nodes.at[index];
    if (known->op == node->op && known->input_count == node->input_count &&
        memcmp(known->inputs, node->inputs, (size_t)node->input_count * sizeof(lw_value)) == 0 &&
        lw_attrs_equal(node->op, &known->attrs, &node->attrs))
      return known;
  }
  return NULL;
}

// Later nodes were checked against `old`, so what they knew of its type must stay true.
static bool can_replace(const lw_type *old, const lw_type *new) {
  if (old->dtype != new->dtype || old->rank != new->rank) return false;
  for (int32_t axis = 0; axis < old->rank; axis++)
    if (old->dims[axis] != new->dims[axis] &&
        (lw_size_is_fixed(old->dims[axis]) || lw_size_is_fixed(new->dims[axis])))
      return false;
  return true;
}

static lw_value apply_rewrites(lw_rewriter *rewriter, const lw_node *node) {
  lw_rewrite_state *state = rewriter->state;
  const lw_graph *graph = rewriter->graph;
  if (node->output_count != 1 || state->depth == MAX_DEPTH) return LW_NO_VALUE;
  const char *outer_name = state->name;
  lw_value result = LW_NO_VALUE;
  state->name = node->name;
  state->depth++;
  for (lw_rewrite *const *rewrite = state->rewrites; *rewrite && result < 0; rewrite++) {
    const size_t first_built = graph->nodes.count;
    result = (*rewrite)(rewriter, node);
    if (result < 0) continue;
    lw_node *heir = lw_info(graph, result)->producer;
    if (!can_replace(lw_type_of(graph, node->outputs[0]), lw_type_of(graph, result)))
      result = LW_NO_VALUE;
    else if (heir)
      lw_record_merged(rewriter, node, first_built, heir);
  }
  state->depth--;
  state->name = outer_name;
  state->changed |= result >= 0;
  return result;
}

// Gives the values that stand for the node's outputs. False if the graph cannot take the node.
static bool place(lw_rewriter *rewriter, lw_node *node, lw_value *results) {
  lw_rewrite_state *state = rewriter->state;
  const uint64_t hash = hash_node(node);
  const lw_node *placed = find_repeat(rewriter, node, hash);
  if (!placed) {
    if (lw_fold(rewriter, node, results)) return true;
    results[0] = apply_rewrites(rewriter, node);
    if (results[0] >= 0) return true;
    if (lw_graph_append(rewriter->graph, node, NULL) != LW_OK ||
        !lw_lookup_add(&state->nodes, hash, node->index)) {
      state->no_memory = true;
      return false;
    }
    placed = node;
  }
  memcpy(results, placed->outputs, sizeof placed->outputs);
  return true;
}

static lw_value build(lw_rewriter *rewriter, lw_op op, const lw_node *like, const lw_value *inputs,
                      size_t count, const lw_attrs *attrs) {
  static const lw_attrs none;
  lw_rewrite_state *state = rewriter->state;
  if (state->fuel == 0) return LW_FAILED;
  state->fuel--;
  lw_node *node;
  const lw_status status = lw_graph_make_node_with(
      rewriter->graph, op, like ? like->name : state->name, like ? like->bodies : NULL, inputs,
      count, attrs ? attrs : &none, &node, NULL);
  state->no_memory |= status == LW_NO_MEMORY;
  if (status != LW_OK) return LW_FAILED;
  if (like) node->merged = like->merged;
  lw_value results[LW_MAX_OUTPUTS];
  return place(rewriter, node, results) ? results[0] : LW_FAILED;
}

lw_value lw_emit(lw_rewriter *rewriter, lw_op op, const lw_value *inputs, size_t count,
                 const lw_attrs *attrs) {
  return build(rewriter, op, NULL, inputs, count, attrs);
}

lw_value lw_emit_like(lw_rewriter *rewriter, const lw_node *node, const lw_value *inputs) {
  return build(rewriter, node->op, node, inputs, (size_t)node->input_count, &node->attrs);
}

static void replace(const lw_graph *graph, lw_value *replacements, lw_value old, lw_value new) {
  replacements[old] = new;
  if (new == old) return;
  int32_t *uses = &lw_info(graph, new)->uses;
  *uses = LW_MIN(*uses + lw_info(graph, old)->uses, LW_MAX_VALUES);
}

static void place_all(lw_rewriter *rewriter, lw_node *const *nodes, size_t count,
                      lw_value *replacements) {
  lw_graph *graph = rewriter->graph;
  const lw_value value_count = (lw_value)graph->values.count;
  for (lw_value value = 0; value < value_count; value++)
    replace(graph, replacements, value,
            lw_is_constant(graph, value) ? lw_intern_constant(rewriter, value) : value);
  for (size_t i = 0; i < count && !rewriter->state->no_memory; i++) {
    lw_node *node = nodes[i];
    lw_value results[LW_MAX_OUTPUTS];
    lw_substitute(replacements, node->inputs, (size_t)node->input_count);
    if (!place(rewriter, node, results)) return;
    for (int32_t k = 0; k < node->output_count; k++)
      replace(graph, replacements, node->outputs[k], results[k]);
  }
  lw_substitute(replacements, graph->outputs.at, graph->outputs.count);
  for (size_t i = 0; i < graph->states.count; i++)
    lw_substitute(replacements, &lw_info(graph, graph->states.at[i])->update, 1);
}

static lw_status run_pass(lw_rewriter *rewriter, lw_error *error) {
  lw_graph *graph = rewriter->graph;
  lw_rewrite_state *state = rewriter->state;
  lw_node **nodes = graph->nodes.at;
  const size_t count = graph->nodes.count;
  graph->nodes.at = NULL;
  graph->nodes.count = graph->nodes.capacity = 0;
  // The fuel bounds the work on any graph, and leaves room for every original node.
  state->fuel = LW_MIN(16 * count + 256, LW_MAX_NODES - count);
  state->changed = false;
  lw_value *replacements = calloc(graph->values.count + 1, sizeof *replacements);
  state->no_memory = !replacements || !lw_lookup_init(&state->nodes, count) ||
                     !lw_lookup_init(&state->constants, graph->values.count);
  if (!state->no_memory) place_all(rewriter, nodes, count, replacements);
  lw_lookup_free(&state->nodes);
  lw_lookup_free(&state->constants);
  free(replacements);
  free((void *)nodes);
  if (state->no_memory) return lw_no_memory(error);
  LW_TRY(lw_sizes_take_status(&graph->sizes, error));
  return lw_graph_prune(graph, error);
}

#define CANONICALIZATION                                                                           \
  lw_rewrite_views, lw_rewrite_quantized_weights, lw_rewrite_rotated_weights,                      \
      lw_rewrite_int8_activations, lw_rewrite_int8_matmul, lw_rewrite_pairs,                       \
      lw_rewrite_arithmetic, lw_rewrite_layout

static lw_status simplify(lw_graph *graph, lw_rewrite_state *state, lw_error *error) {
  static lw_rewrite *const canonicalization[] = {CANONICALIZATION, NULL};
  static lw_rewrite *const patterns[] = {
      lw_rewrite_attention, lw_rewrite_decoder,     lw_rewrite_sampling,
      lw_rewrite_norms,     lw_rewrite_activations, lw_rewrite_layers,
      lw_rewrite_experts,   CANONICALIZATION,       NULL};
  static lw_rewrite *const packing[] = {lw_rewrite_downcast_weights, lw_rewrite_int8_layer_inputs,
                                        NULL};
  lw_rewriter rewriter = {graph, state};
  for (size_t i = 0; i < graph->bodies.count; i++)
    LW_TRY(simplify(graph->bodies.at[i], state, error));
  LW_TRY(lw_graph_prune(graph, error));
  state->rewrites = canonicalization;
  LW_TRY(run_pass(&rewriter, error));
  state->rewrites = patterns;
  for (int round = 0; round < MAX_ROUNDS && (round == 0 || state->changed); round++)
    LW_TRY(run_pass(&rewriter, error));
  state->rewrites = packing;
  return run_pass(&rewriter, error);
}

lw_status lw_simplify(lw_graph *graph, lw_evaluator *evaluate, lw_copier *deferred_copy,
                      lw_error *error) {
  // Folding takes time in proportion to the weights, so a small file cannot make loading slow.
  lw_rewrite_state state = {.evaluate = evaluate,
                            .deferred_copy = deferred_copy,
                            .room = (size_t)256 << 20,
                            .work = 0x1p26 + 64 * graph->given_bytes};
  return simplify(graph, &state, error);
}
