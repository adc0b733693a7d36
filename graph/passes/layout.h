// Questions about permutations.
#ifndef LW_GRAPH_PASSES_LAYOUT_H
#define LW_GRAPH_PASSES_LAYOUT_H

#include "graph/ops/ops.h"
#include "graph/passes/rewrite.h"

// Whether permuting a tensor of this type, with leading ones added, moves only dimensions of one
// element, and so is a reshape.
bool lw_keeps_order(const lw_type *type, const lw_list *order);

#endif
