#include "graph/work.h"

typedef struct sized_node {
  const lw_graph *graph;
  const lw_node *node;
  const int64_t *numbers;
} sized_node;

static int32_t rank_of(const sized_node *n, lw_value value) {
  return lw_type_of(n->graph, value)->rank;
}

// The product of dims [begin, end). An empty one counts as one, since a loop may go round it.
static double span(const sized_node *n, lw_value value, int32_t begin, int32_t end) {
  const lw_type *type = lw_type_of(n->graph, value);
  double count = 1;
  for (int32_t axis = LW_MAX(begin, 0); axis < end; axis++)
    count *= (double)LW_MAX(lw_size_value(n->numbers, type->dims[axis]), 1);
  return count;
}

static double dim(const sized_node *n, lw_value value, int32_t axis) {
  return span(n, value, axis, axis + 1);
}

static double count_of(const sized_node *n, lw_value value) {
  return value == LW_NO_VALUE ? 0 : span(n, value, 0, rank_of(n, value));
}

// How many pixels along spatial axis `i` go into one result.
static double taps(const sized_node *n, int32_t i) {
  const lw_attrs *attrs = &n->node->attrs;
  const double side = dim(n, n->node->inputs[0], i + 1);
  const double step = side / dim(n, n->node->outputs[0], i + 1);
  if (n->node->op == LW_OP_POOL) return LW_MIN((double)attrs->window.window.at[i], side);
  if (n->node->op == LW_OP_ADAPTIVE_POOL) return step + 1;
  if (!attrs->resample.antialias) return 4;
  const double scale = attrs->resample.scales.at[i];
  return LW_MIN(4 * LW_MAX(step, scale ? 1 / scale : 1), side);
}

// The indices broadcast together, and each of their places takes all the other axes with it.
static double elements_put(const sized_node *n) {
  const lw_node *node = n->node;
  const lw_value x = node->inputs[0];
  const int32_t axis = node->attrs.axis;
  double count = count_of(n, x) / span(n, x, axis, axis + node->input_count - 2);
  for (int32_t position = 1; position <= LW_MAX_RANK; position++) {
    double longest = 1;
    for (int32_t i = 2; i < node->input_count; i++)
      longest = LW_MAX(longest, dim(n, node->inputs[i], rank_of(n, node->inputs[i]) - position));
    count *= longest;
  }
  return count;
}

static double terms(const sized_node *n) {
  const lw_value *in = n->node->inputs;
  double results = count_of(n, n->node->outputs[0]);
  switch (n->node->op) {
  case LW_OP_LINEAR:
  case LW_OP_MATMUL:
    return results * dim(n, in[0], rank_of(n, in[0]) - 1);
  case LW_OP_CONV:
    return results * span(n, in[1], 1, rank_of(n, in[1]));
  case LW_OP_POOL:
  case LW_OP_ADAPTIVE_POOL:
  case LW_OP_RESAMPLE:
    for (int32_t i = 0; i < rank_of(n, in[0]) - 2; i++) results *= taps(n, i);
    return results;
  case LW_OP_ATTENTION:
    return (count_of(n, in[0]) + results) * dim(n, in[1], 1);
  case LW_OP_SORT:
    return 16 * count_of(n, in[0]);
  case LW_OP_INDEX_PUT:
    return elements_put(n);
  default:
    return 0;
  }
}

double lw_node_work(const lw_graph *graph, const lw_node *node, const int64_t *numbers) {
  const sized_node n = {graph, node, numbers};
  double work = terms(&n);
  for (int32_t i = 0; i < node->input_count; i++) work += count_of(&n, node->inputs[i]);
  for (int32_t i = 0; i < node->output_count; i++) work += count_of(&n, node->outputs[i]);
  return work;
}

double lw_graph_work(const lw_graph *graph, const int64_t *numbers) {
  double work = 0;
  for (size_t i = 0; i < graph->nodes.count; i++)
    work += lw_node_work(graph, graph->nodes.at[i], numbers);
  return work;
}
