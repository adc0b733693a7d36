// Adding the conditions that a call must meet, beyond those of shape inference.
#include <inttypes.h>

#include "graph/ops/ops.h"

bool lw_graph_own_texts(lw_graph *graph, lw_guard *guard) {
  guard->what = lw_graph_name(graph, guard->what);
  if (!guard->node) return guard->what;
  guard->node = lw_graph_name(graph, guard->node);
  return guard->what && guard->node;
}

lw_status lw_graph_require(lw_graph *graph, const char *relation, lw_guard guard, lw_error *error) {
  if (!lw_size_is_valid(&graph->sizes, guard.a) || !lw_size_is_valid(&graph->sizes, guard.b))
    return lw_fail(error, LW_INVALID, "a guard's operand is not a size of this graph");
  for (guard.relation = LW_EQUAL; guard.relation < LW_RELATION_COUNT; guard.relation++) {
    if (strcmp(relation, lw_relation_names[guard.relation]) != 0) continue;
    if (!lw_graph_own_texts(graph, &guard)) return lw_no_memory(error);
    return lw_sizes_require(&graph->sizes, guard, error);
  }
  return lw_fail(error, LW_UNSUPPORTED, "'%s' is not a guard's relation", relation);
}

lw_status lw_graph_add_guard(lw_graph *graph, const char *relation, lw_size a, lw_size b,
                             const char *text, lw_error *error) {
  if (!graph || !relation) return lw_null_argument(error);
  if (!text || !*text) text = "the call breaks a guard of the graph";
  if (strcmp(relation, "all") != 0)
    return lw_graph_require(graph, relation, (lw_guard){.a = a, .b = b, .what = text}, error);
  const lw_value condition = (lw_value)a;
  lw_value unused;
  if (condition != a || b != 0)
    return lw_fail(error, LW_INVALID, "'all' takes a value and 0, not %" PRId64 " and %" PRId64, a,
                   b);
  return lw_graph_add_node(graph, lw_ops[LW_OP_ASSERT]->name, text, &condition, 1, NULL, 0, &unused,
                           1, error);
}
