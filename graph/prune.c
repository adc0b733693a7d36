// Passes over a whole graph that keep its meaning: copying it, and dropping what it does not need.
#include <stdlib.h>

#include "graph/ops/ops.h"

#define COPY_ARRAY(to, from) LW_EXTEND(to, (from).at, (from).count)

static bool copy_values(const lw_graph *graph, lw_graph *copy) {
  if (!COPY_ARRAY(copy->values, graph->values)) return false;
  for (size_t i = 0; i < copy->values.count; i++) {
    lw_value_info *info = copy->values.at[i] =
        lw_arena_copy(&copy->arena, graph->values.at[i], sizeof *info);
    if (!info) return false;
    info->name = lw_graph_name(copy, info->name);
    if (!info->name) return false;
    if (!info->constant) continue;
    lw_constant borrowed = *info->constant;
    borrowed.owned = NULL;
    info->constant = lw_graph_hold(copy, borrowed);
    if (!info->constant) return false;
  }
  return true;
}

static bool copy_nodes(const lw_graph *graph, lw_graph *copy) {
  if (!COPY_ARRAY(copy->nodes, graph->nodes)) return false;
  for (size_t i = 0; i < copy->nodes.count; i++) {
    lw_node *node = copy->nodes.at[i] =
        lw_arena_copy(&copy->arena, graph->nodes.at[i], sizeof *node);
    if (!node) return false;
    node->inputs =
        lw_arena_copy(&copy->arena, node->inputs, (size_t)node->input_count * sizeof(lw_value));
    node->name = lw_graph_name(copy, node->name);
    node->merged = lw_graph_name(copy, node->merged);
    if (!node->inputs || !node->name || !node->merged) return false;
    for (int32_t k = 0; k < node->output_count; k++)
      lw_info(copy, node->outputs[k])->producer = node;
  }
  return true;
}

static bool copy_sizes(const lw_graph *graph, lw_graph *copy) {
  lw_sizes *sizes = &copy->sizes;
  if (!COPY_ARRAY(sizes->expressions, graph->sizes.expressions)) return false;
  if (!COPY_ARRAY(sizes->guards, graph->sizes.guards)) return false;
  for (size_t i = 0; i < sizes->guards.count; i++)
    if (!lw_graph_own_texts(copy, &sizes->guards.at[i])) return false;
  return true;
}

static lw_status clone_within(const lw_graph *graph, const lw_weight_source *outer, lw_graph **copy,
                              lw_error *error);

// The copy's nodes still have the original's.
static bool copy_bodies(lw_graph *copy) {
  for (size_t i = 0; i < copy->nodes.count; i++) {
    lw_node *node = copy->nodes.at[i];
    for (lw_graph **body = node->bodies; body < node->bodies + node->body_count; body++) {
      if (!LW_RESERVE(copy->bodies, 1) || clone_within(*body, &copy->weights, body, NULL) != LW_OK)
        return false;
      copy->bodies.at[copy->bodies.count++] = *body;
    }
  }
  return true;
}

lw_status lw_graph_clone(const lw_graph *graph, lw_graph **copy, lw_error *error) {
  return clone_within(graph, &graph->weights, copy, error);
}

// A body that was loaded with the graph around it gets its weights from the same source.
static lw_status clone_within(const lw_graph *graph, const lw_weight_source *outer, lw_graph **copy,
                              lw_error *error) {
  *copy = NULL;
  LW_TRY(lw_file_check_unchanged(&graph->file, error));
  LW_TRY(lw_graph_create(copy, error));
  lw_graph *to = *copy;
  to->weights = graph->weights.acquire ? graph->weights : *outer;
  to->nested = graph->nested;
  to->given_bytes = graph->given_bytes;
  if (copy_sizes(graph, to) && copy_values(graph, to) && copy_nodes(graph, to) && copy_bodies(to) &&
      COPY_ARRAY(to->inputs, graph->inputs) && COPY_ARRAY(to->outputs, graph->outputs) &&
      COPY_ARRAY(to->states, graph->states))
    return LW_OK;
  lw_graph_destroy(to);
  *copy = NULL;
  return lw_no_memory(error);
}

static void use(const lw_graph *graph, lw_value value) {
  if (value != LW_NO_VALUE) lw_info(graph, value)->uses++;
}

static bool is_needed(const lw_graph *graph, const lw_node *node) {
  if (lw_ops[node->op]->always_runs) return true;
  for (int32_t k = 0; k < node->output_count; k++)
    if (lw_info(graph, node->outputs[k])->uses) return true;
  return false;
}

static void count_uses(const lw_graph *graph) {
  for (size_t i = 0; i < graph->values.count; i++) graph->values.at[i]->uses = 0;
  for (size_t i = 0; i < graph->outputs.count; i++) use(graph, graph->outputs.at[i]);
  for (size_t i = 0; i < graph->states.count; i++)
    use(graph, lw_info(graph, graph->states.at[i])->update);
  for (size_t i = graph->nodes.count; i-- > 0;) {
    const lw_node *node = graph->nodes.at[i];
    if (!is_needed(graph, node)) continue;
    for (int32_t k = 0; k < node->input_count; k++) use(graph, node->inputs[k]);
  }
}

static void drop_unused_constants(lw_graph *graph) {
  for (size_t i = 0; i < graph->constants.count; i++) graph->constants.at[i]->mark = 0;
  for (size_t i = 0; i < graph->values.count; i++)
    if (graph->values.at[i]->constant) graph->values.at[i]->constant->mark = 1;
  size_t kept = 0;
  for (size_t i = 0; i < graph->constants.count; i++) {
    lw_constant *constant = graph->constants.at[i];
    if (constant->mark)
      graph->constants.at[kept++] = constant;
    else
      free(constant->owned);
  }
  graph->constants.count = kept;
}

lw_status lw_graph_prune(lw_graph *graph, lw_error *error) {
  lw_value *numbers = calloc(graph->values.count + 1, sizeof *numbers);
  if (!numbers) return lw_no_memory(error);
  count_uses(graph);
  size_t kept = 0;
  for (size_t i = 0; i < graph->nodes.count; i++) {
    lw_node *node = graph->nodes.at[i];
    if (!is_needed(graph, node)) continue;
    for (int32_t k = 0; k < node->output_count; k++) numbers[node->outputs[k]] = 1;
    node->index = (int32_t)kept;
    graph->nodes.at[kept++] = node;
  }
  graph->nodes.count = kept;

  kept = 0;
  for (size_t i = 0; i < graph->values.count; i++) {
    lw_value_info *info = graph->values.at[i];
    if (!numbers[i] && !info->uses && info->kind != LW_INPUT && info->kind != LW_STATE) continue;
    numbers[i] = (lw_value)kept;
    graph->values.at[kept++] = info;
  }
  graph->values.count = kept;

  for (size_t i = 0; i < graph->nodes.count; i++) {
    lw_node *node = graph->nodes.at[i];
    lw_substitute(numbers, node->inputs, (size_t)node->input_count);
    lw_substitute(numbers, node->outputs, (size_t)node->output_count);
  }
  for (size_t i = 0; i < graph->values.count; i++)
    lw_substitute(numbers, &graph->values.at[i]->update, 1);
  lw_substitute(numbers, graph->inputs.at, graph->inputs.count);
  lw_substitute(numbers, graph->outputs.at, graph->outputs.count);
  lw_substitute(numbers, graph->states.at, graph->states.count);
  free(numbers);
  drop_unused_constants(graph);
  return LW_OK;
}
