#include "partitioner/gemm_shape.h"

#include <math.h>

// A size may be negative at every shape, in a graph whose guards then refuse each call.
static double largest(const lw_graph *graph, const lw_type *type, int32_t from_end) {
  return (double)LW_MAX(lw_size_max(&graph->sizes, lw_dim_from_end(type, from_end)), 0);
}

static size_t capped(double size) { return (size_t)LW_MIN(size, INT32_MAX); }

lw_gemm_shape lw_largest_gemm(const lw_graph *graph, const lw_node *node) {
  const lw_type *result = lw_type_of(graph, node->outputs[0]);
  const lw_type *b = lw_type_of(graph, node->inputs[1]);
  const lw_window_attrs *window = node->op == LW_OP_CONV ? &node->attrs.window : NULL;
  double m = 1, k = largest(graph, lw_type_of(graph, node->inputs[0]), 1);
  for (int32_t position = 2; position <= result->rank; position++) {
    if (node->op == LW_OP_MATMUL && position > 2 && lw_dim_from_end(b, position) != 1) continue;
    double rows = largest(graph, result, position);
    if (window && position < result->rank) {
      k *= largest(graph, b, position);
      if (window->transposed)
        rows = ceil(rows / (double)window->stride.at[result->rank - 1 - position]);
    }
    m *= rows;
  }
  const double groups = window ? (double)window->groups : 1;
  return (lw_gemm_shape){capped(m), capped(largest(graph, result, 1) / groups), capped(k / groups)};
}
