// The bodies of control flow, which their graph owns.
#include "graph/ops/ops.h"

static lw_status check_body(const lw_graph *graph, const lw_graph *body, lw_error *error) {
  if (body->states.count)
    return lw_fail(error, LW_INVALID, "a body may have no state: carry it, or return it");
  LW_TRY(lw_check_nesting(body->nested.depth + 1, graph->nested.bodies + body->nested.bodies + 1,
                          error));
  if (graph->nested.nodes + body->nested.nodes + body->nodes.count <= LW_MAX_NODES) return LW_OK;
  return lw_fail(error, LW_UNSUPPORTED, "a graph's bodies may have at most %d nodes", LW_MAX_NODES);
}

lw_status lw_check_nesting(size_t depth, size_t bodies, lw_error *error) {
  if (depth > LW_MAX_NESTING)
    return lw_fail(error, LW_UNSUPPORTED, "control flow may nest at most %d deep", LW_MAX_NESTING);
  if (bodies <= LW_MAX_BODIES) return LW_OK;
  return lw_fail(error, LW_UNSUPPORTED, "a graph may have at most %d bodies", LW_MAX_BODIES);
}

lw_status lw_graph_adopt(lw_graph *graph, lw_graph *body, lw_error *error) {
  lw_status status = check_body(graph, body, error);
  if (status == LW_OK && !LW_APPEND(graph->bodies, body)) status = lw_no_memory(error);
  if (status != LW_OK) {
    lw_graph_destroy(body);
    return status;
  }
  graph->nested.depth = LW_MAX(graph->nested.depth, body->nested.depth + 1);
  graph->nested.bodies += body->nested.bodies + 1;
  graph->nested.nodes += body->nested.nodes + body->nodes.count;
  return LW_OK;
}

static lw_status adopt_copies(lw_graph *graph, const lw_graph *const *bodies, size_t count,
                              lw_error *error) {
  for (size_t i = 0; i < count; i++) {
    lw_graph *copy;
    if (!bodies[i]) return lw_null_argument(error);
    if (bodies[i] == graph) return lw_fail(error, LW_INVALID, "a graph cannot be its own body");
    LW_TRY(lw_graph_clone(bodies[i], &copy, error));
    LW_TRY(lw_graph_adopt(graph, copy, error));
  }
  return LW_OK;
}

lw_status lw_graph_add_control(lw_graph *graph, const char *op, const char *name,
                               const lw_graph *const *bodies, size_t body_count,
                               const lw_value *inputs, size_t input_count, const lw_attr *attrs,
                               size_t attr_count, lw_value *outputs, size_t output_count,
                               lw_error *error) {
  if (!graph || !op || !bodies) return lw_null_argument(error);
  if (body_count == 0 || body_count != lw_body_count(op))
    return lw_fail(error, LW_INVALID, "'%s' is no op with %zu bodies", op, body_count);
  const size_t first = graph->bodies.count;
  const lw_nesting before = graph->nested;
  lw_status status = adopt_copies(graph, bodies, body_count, error);
  if (status == LW_OK)
    status = lw_graph_add_node_with(graph, op, name, graph->bodies.at + first, inputs, input_count,
                                    attrs, attr_count, outputs, output_count, error);
  for (size_t i = 0; status == LW_OK && i < body_count; i++)
    graph->given_bytes += bodies[i]->given_bytes;
  if (status == LW_OK) return LW_OK;
  while (graph->bodies.count > first) lw_graph_destroy(graph->bodies.at[--graph->bodies.count]);
  graph->nested = before;
  return status;
}

size_t lw_body_count(const char *op) {
  for (int known = 0; known < LW_OP_COUNT; known++)
    if (lw_ops[known]->body_count && strcmp(lw_ops[known]->name, op) == 0)
      return (size_t)lw_ops[known]->body_count;
  return 0;
}
