#include "graph/work.h"

#include "graph/ops/ops.h"

double lw_work_span(const lw_sized_node *n, lw_value value, int32_t begin, int32_t end) {
  const lw_type *type = lw_type_of(n->graph, value);
  double count = 1;
  for (int32_t axis = LW_MAX(begin, 0); axis < end; axis++)
    count *= (double)LW_MAX(lw_size_value(n->numbers, type->dims[axis]), 1);
  return count;
}

double lw_node_work(const lw_graph *graph, const lw_node *node, const int64_t *numbers) {
  const lw_sized_node n = {graph, node, numbers};
  double work = lw_ops[node->op]->terms ? lw_ops[node->op]->terms(&n) : 0;
  for (int32_t i = 0; i < node->input_count; i++) work += lw_work_count(&n, node->inputs[i]);
  for (int32_t i = 0; i < node->output_count; i++) work += lw_work_count(&n, node->outputs[i]);
  return work;
}

double lw_graph_work(const lw_graph *graph, const int64_t *numbers) {
  double work = 0;
  for (size_t i = 0; i < graph->nodes.count; i++)
    work += lw_node_work(graph, graph->nodes.at[i], numbers);
  return work;
}
