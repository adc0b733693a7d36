// Tagging: each node goes to the first engine, in the order of policy.c, that can run it.
#include "partitioner/partition.h"

#include <stdlib.h>

#include "base/assert.h"
#include "graph/ops/ops.h"
#include "partitioner/policy.h"
#include "partitioner/tagging.h"

static lw_status add_identity(lw_graph *graph, const char *name, lw_value *value, lw_error *error) {
  lw_node *node;
  LW_TRY(lw_graph_make_node(graph, LW_OP_IDENTITY, name, value, 1, &(lw_attrs){0}, &node, error));
  *value = node->outputs[0];
  return lw_graph_append(graph, node, error);
}

static lw_status mark_all(lw_graph *graph, lw_node *const *nodes, size_t count, lw_value *marked,
                          lw_error *error) {
  for (size_t i = 0; i < graph->values.count; i++) marked[i] = (lw_value)i;
  for (size_t i = 0; i < graph->inputs.count; i++) {
    const lw_value input = graph->inputs.at[i];
    LW_TRY(add_identity(graph, lw_info(graph, input)->name, &marked[input], error));
  }
  for (size_t i = 0; i < count; i++) {
    for (int32_t k = 0; k < nodes[i]->input_count; k++)
      if (nodes[i]->inputs[k] != LW_NO_VALUE) nodes[i]->inputs[k] = marked[nodes[i]->inputs[k]];
    LW_TRY(lw_graph_append(graph, nodes[i], error));
  }
  for (size_t i = 0; i < graph->outputs.count; i++)
    LW_TRY(add_identity(graph, "output", &graph->outputs.at[i], error));
  for (size_t i = 0; i < graph->states.count; i++) {
    lw_value_info *state = lw_info(graph, graph->states.at[i]);
    if (state->update != LW_NO_VALUE)
      LW_TRY(add_identity(graph, state->name, &state->update, error));
  }
  return lw_graph_prune(graph, error);
}

lw_status lw_mark_boundary(lw_graph *graph, lw_error *error) {
  lw_value *marked = calloc(graph->values.count + 1, sizeof *marked);
  if (!marked) return lw_no_memory(error);
  lw_node **nodes = graph->nodes.at;
  const size_t count = graph->nodes.count;
  graph->nodes.at = NULL;
  graph->nodes.count = graph->nodes.capacity = 0;
  const lw_status status = mark_all(graph, nodes, count, marked, error);
  free((void *)nodes);
  free(marked);
  return status;
}

static bool is_first_mention(const lw_node *node, int32_t input) {
  for (int32_t k = 0; k < input; k++)
    if (node->inputs[k] == node->inputs[input]) return false;
  return node->inputs[input] != LW_NO_VALUE;
}

static bool start_tagging(const lw_graph *graph, lw_arena *arena, lw_tagging *tagging) {
  const size_t values = graph->values.count;
  size_t *first = tagging->first_user = lw_arena_allocate(arena, values + 1, sizeof *first);
  tagging->taken = lw_arena_allocate(arena, graph->nodes.count, sizeof(bool));
  tagging->written = lw_arena_allocate(arena, values, sizeof(bool));
  tagging->wanted = lw_arena_allocate(arena, values, sizeof(bool));
  tagging->decisive = lw_arena_allocate(arena, values, sizeof(bool));
  if (!first || !tagging->taken || !tagging->written || !tagging->wanted || !tagging->decisive)
    return false;
  lw_mark_decisive(graph, tagging->decisive);
  int32_t *segments = tagging->segments =
      lw_arena_allocate(arena, graph->nodes.count, sizeof *segments);
  if (!segments) return false;
  for (size_t i = 1; i < graph->nodes.count; i++)
    segments[i] = segments[i - 1] + (graph->nodes.at[i - 1]->op == LW_OP_SET_SIZE);
  // A counting sort: each entry starts at its range's end, and is counted down to its start.
  for (size_t i = 0; i < graph->nodes.count; i++)
    for (int32_t k = 0; k < graph->nodes.at[i]->input_count; k++)
      if (is_first_mention(graph->nodes.at[i], k)) first[graph->nodes.at[i]->inputs[k]]++;
  for (size_t i = 0; i < values; i++) first[i + 1] += first[i];
  tagging->users = (const lw_node **)lw_arena_allocate(arena, first[values], sizeof(lw_node *));
  if (!tagging->users) return false;
  for (size_t i = graph->nodes.count; i-- > 0;) {
    const lw_node *node = graph->nodes.at[i];
    for (int32_t k = 0; k < node->input_count; k++)
      if (is_first_mention(node, k)) tagging->users[--first[node->inputs[k]]] = node;
  }
  return true;
}

static const char *claim_view(const lw_offer *offer, lw_claim *claim) {
  const lw_node *node = offer->node;
  claim->kernel = "view";
  lw_claim_read(claim, node->inputs[0], node->op == LW_OP_RESTRIDE ? LW_NEED_DENSE : LW_NEED_ANY);
  lw_claim_write(claim, node->outputs[0]);
  return NULL;
}

// With its carried tensors dense from the start, a body keeps one plan.
static const char *claim_control(const lw_offer *offer, lw_claim *claim) {
  const lw_node *node = offer->node;
  claim->kernel = lw_ops[node->op]->name;
  for (int32_t i = 0; i < node->input_count; i++)
    lw_claim_read(claim, node->inputs[i],
                  (size_t)i < lw_carried_count(node) ? LW_NEED_DENSE : LW_NEED_ANY);
  for (int32_t i = 0; i < node->output_count; i++) lw_claim_write(claim, node->outputs[i]);
  return NULL;
}

static const char *ask(lw_claim_function *engine, const lw_offer *offer, lw_claim *claim) {
  *claim = (lw_claim){.covered_count = 1, .covered = {offer->node}};
  const char *refusal = engine(offer, claim);
  if (refusal || lw_claim_is_sound(offer, claim)) return refusal;
  if (!offer->target->fusion) return "another step keeps a value that it needs";
  lw_target unfused = *offer->target;
  lw_offer alone = *offer;
  unfused.fusion = false;
  alone.target = &unfused;
  return ask(engine, &alone, claim);
}

// Otherwise it leaves the engine's reason in refusals[id].
static bool accepts(lw_claim_function *const *engines, lw_engine_id id, const lw_offer *offer,
                    lw_claim *claim, const char **refusals) {
  refusals[id] = offer->target->engines >> id & 1 ? ask(engines[id], offer, claim)
                 : id == LW_XNNPACK               ? "the `engines` option leaves XNNPACK out"
                                                  : "the `engines` option leaves our kernels out";
  claim->engine = id;
  return !refusals[id];
}

static lw_status tag_node(const lw_offer *offer, lw_claim_function *const *engines, lw_claim *claim,
                          lw_error *error) {
  const lw_node *node = offer->node;
  if (lw_op_is_view(node->op) || node->body_count) {
    (void)ask(node->body_count ? claim_control : claim_view, offer, claim);
    claim->engine = LW_VIEW;
    claim->reason =
        node->body_count ? "its bodies do the arithmetic" : "a view needs no arithmetic";
    return LW_OK;
  }
  const lw_preference *row = lw_preference_for(offer);
  const lw_engine_id second = row->first == LW_SIMD ? LW_XNNPACK : LW_SIMD;
  lw_offer typed = *offer;
  typed.types = row->condition.types;
  const char *refusals[LW_VIEW];
  if (accepts(engines, row->first, &typed, claim, refusals))
    claim->reason = row->why;
  else if (accepts(engines, second, offer, claim, refusals))
    claim->reason = refusals[row->first];
  else if (typed.types && accepts(engines, row->first, offer, claim, refusals))
    claim->reason = refusals[second];
  else if (accepts(engines, LW_FALLBACK, offer, claim, refusals))
    claim->reason = refusals[LW_XNNPACK];
  else
    return lw_fail(error, LW_UNSUPPORTED,
                   "%s '%s': no engine takes it (xnnpack: %s; simd: %s); add fallback to `engines`",
                   lw_ops[node->op]->name, node->name, refusals[LW_XNNPACK], refusals[LW_SIMD]);
  return LW_OK;
}

// `alone` marks, by node, those that are offered with fusion off.
static lw_status tag_all(const lw_graph *graph, const lw_target *target,
                         lw_claim_function *const *engines, const bool *alone, lw_tagging *tagging,
                         lw_partition *partition, lw_error *error) {
  lw_target unfused = *target;
  unfused.fusion = false;
  for (size_t i = 0; i < graph->nodes.count; i++) {
    if (tagging->taken[i]) continue;
    if (!LW_RESERVE(partition->claims, 1)) return lw_no_memory(error);
    const lw_offer offer = {graph, alone[i] ? &unfused : target, graph->nodes.at[i], tagging, 0};
    lw_claim *claim = &partition->claims.at[partition->claims.count++];
    LW_TRY(tag_node(&offer, engines, claim, error));
    if (alone[i]) claim->reason = "not fused, because the fused steps would wait for each other";
    for (int32_t k = 0; k < claim->covered_count; k++)
      tagging->taken[claim->covered[k]->index] = true;
    for (int32_t k = 0; k < claim->read_count; k++) tagging->wanted[claim->reads[k]] = true;
    for (int32_t k = 0; k < claim->write_count; k++) tagging->written[claim->writes[k]] = true;
  }
  return lw_schedule(graph, partition, error);
}

// Returns whether any claim was fused. Single nodes form no cycle.
static bool unfuse(const lw_partition *cycle, bool *alone) {
  bool any = false;
  for (size_t i = 0; i < cycle->claims.count; i++) {
    const lw_claim *claim = &cycle->claims.at[i];
    if (claim->covered_count == 1 || alone[claim->covered[0]->index]) continue;
    any = alone[claim->covered[0]->index] = true;
  }
  LW_ASSERT(any);
  return any;
}

lw_status lw_partition_graph(const lw_graph *graph, const lw_target *target,
                             lw_claim_function *const engines[LW_VIEW], lw_partition *partition,
                             lw_error *error) {
  bool *alone = calloc(graph->nodes.count + 1, sizeof *alone);
  if (!alone) return lw_no_memory(error);
  lw_status status;
  int attempts = 0;
  // Claims that are each sound can still wait for one another.
  do {
    lw_partition_free(partition);
    lw_arena arena = {0};
    lw_tagging tagging;
    status = start_tagging(graph, &arena, &tagging)
                 ? tag_all(graph, target, engines, alone, &tagging, partition, error)
                 : lw_no_memory(error);
    lw_arena_free(&arena);
    partition->had_cycle = attempts++ > 0;
  } while (status == LW_INVALID && unfuse(partition, alone));
  free(alone);
  return status;
}

void lw_partition_free(lw_partition *partition) {
  free(partition->claims.at);
  *partition = (lw_partition){0};
}
