// What runs where, node by node.
#include <stdio.h>

#include "backend/model.h"
#include "base/sized.h"
#include "graph/ops/ops.h"
#include "partitioner/precision.h"

// A NULL `first`, which is what running out of memory gives, is passed on.
static const char *dotted(lw_model *model, const char *first, const char *second) {
  if (!first || !second) return first;
  const size_t size = strlen(first) + strlen(second) + 2;
  char *text = lw_arena_allocate(&model->arena, size, 1);
  if (text) (void)snprintf(text, size, "%s.%s", first, second);
  return text;
}

// NULL if out of memory.
static const char *reason_for(lw_model *model, const lw_claim *claim) {
  static const char format[] = "precision keeps its type: %s; %s";
  const char *why = lw_why_precision_is_kept(model->graph, &model->env.target, claim->covered[0]);
  if (!why) return claim->reason;
  const size_t size = sizeof format + strlen(why) + strlen(claim->reason);
  char *text = lw_arena_allocate(&model->arena, size, 1);
  if (text) (void)snprintf(text, size, format, why, claim->reason);
  return text;
}

static bool add_node(lw_model *model, const lw_node *node, lw_node_info info) {
  const lw_op_spec *spec = lw_ops[node->op];
  info.name = node->name;
  info.merged = node->merged;
  info.op = spec->functions ? dotted(model, spec->name, spec->functions[node->attrs.fn].name)
                            : spec->name;
  return info.op && LW_APPEND(model->nodes, info);
}

// `listed` marks, by node, those that some claim covers or has seen through already.
static bool add_claim(lw_model *model, const lw_claim *claim, size_t step, bool *listed) {
  lw_node_info info = {.size = sizeof info,
                       .engine = lw_engine_names[claim->engine],
                       .kernel = claim->kernel ? claim->kernel : "",
                       .reason = reason_for(model, claim),
                       .step = step};
  const char *method = model->steps[step].method ? model->steps[step].method : claim->method;
  const char *const parts[] = {claim->type, claim->scheme, method, claim->tier};
  for (size_t i = 0; i < LW_COUNT_OF(parts); i++)
    info.kernel = dotted(model, info.kernel, parts[i]);
  if (!info.kernel || !info.reason) return false;
  for (int32_t i = 0; i < claim->covered_count; i++) {
    if (!add_node(model, claim->covered[i], info)) return false;
    info.fused = true;
  }
  for (int32_t i = 0; i < claim->seen_count; i++) {
    const lw_node *node = claim->seen[i];
    if (!listed[node->index] && !add_node(model, node, info)) return false;
    listed[node->index] = true;
  }
  return true;
}

lw_status lw_list_nodes(lw_model *model, lw_error *error) {
  bool *listed = lw_arena_allocate(&model->arena, model->graph->nodes.count, sizeof *listed);
  model->first_node = lw_arena_allocate(&model->arena, model->step_count, sizeof(size_t));
  if (!listed || !model->first_node) return lw_no_memory(error);
  for (size_t i = 0; i < model->partition.claims.count; i++) {
    const lw_claim *claim = &model->partition.claims.at[i];
    for (int32_t k = 0; k < claim->covered_count; k++) listed[claim->covered[k]->index] = true;
  }
  for (size_t step = 0; step < model->step_count; step++) {
    model->first_node[step] = model->nodes.count;
    for (size_t i = 0; i < model->steps[step].claim_count; i++)
      if (!add_claim(model, &model->steps[step].claim[i], step, listed)) return lw_no_memory(error);
  }
  return LW_OK;
}

size_t lw_model_node_count(const lw_model *model) { return model ? model->nodes.count : 0; }

lw_status lw_model_describe_node(const lw_model *model, size_t index, lw_node_info *info,
                                 lw_error *error) {
  if (!model || !info) return lw_null_argument(error);
  if (index >= model->nodes.count) return lw_fail(error, LW_INVALID, "there is no node %zu", index);
  return LW_COPY_SIZED(info, &model->nodes.at[index], info->size, lw_node_info, fused, error);
}
