// Composite ops, which front ends share. The builder expands each into ordinary nodes that all bear
// its name, so no pass, engine or file ever sees one. docs/c-api.md gives their meaning.
#ifndef LW_GRAPH_LOWER_COMPOSITE_H
#define LW_GRAPH_LOWER_COMPOSITE_H

#include "graph/graph.h"

typedef struct lw_composite lw_composite;

// NULL if the node is an ordinary one.
const lw_composite *lw_find_composite(const char *op, const lw_attr *attrs, size_t attr_count);

// A failure leaves part of the expansion in the graph, for the caller to roll back.
lw_status lw_expand(lw_graph *graph, const lw_composite *composite, const char *name,
                    const lw_value *inputs, size_t input_count, const lw_attr *attrs,
                    size_t attr_count, lw_value *output, lw_error *error);

#endif
