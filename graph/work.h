// How much arithmetic a node asks for. Sizes alone do not bound it: broadcasts are free to state.
#ifndef LW_GRAPH_WORK_H
#define LW_GRAPH_WORK_H

#include "graph/graph.h"

// Of one call: hours on a laptop.
#define LW_MAX_WORK 0x1p50

// Roughly, the elements read and written plus the terms summed. `numbers` may be NULL if no
// dimension varies.
double lw_node_work(const lw_graph *graph, const lw_node *node, const int64_t *numbers);

// Of all the nodes.
double lw_graph_work(const lw_graph *graph, const int64_t *numbers);

// A node at one call's sizes, as an op's `terms` sees it.
typedef struct lw_sized_node {
  const lw_graph *graph;
  const lw_node *node;
  const int64_t *numbers;
} lw_sized_node;

// The product of dims [begin, end). An empty one counts as one, since a loop may go round it.
double lw_work_span(const lw_sized_node *n, lw_value value, int32_t begin, int32_t end);

static inline int32_t lw_work_rank(const lw_sized_node *n, lw_value value) {
  return lw_type_of(n->graph, value)->rank;
}
static inline double lw_work_dim(const lw_sized_node *n, lw_value value, int32_t axis) {
  return lw_work_span(n, value, axis, axis + 1);
}
static inline double lw_work_count(const lw_sized_node *n, lw_value value) {
  return value == LW_NO_VALUE ? 0 : lw_work_span(n, value, 0, lw_work_rank(n, value));
}

#endif
