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

#endif
