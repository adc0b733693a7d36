// Which layers the `precision` option converts.
#ifndef LW_PARTITIONER_PRECISION_H
#define LW_PARTITIONER_PRECISION_H

#include "partitioner/claim.h"

// The type that our kernels run the node in. It depends on types and shapes, and never on values.
lw_precision lw_precision_of(const lw_graph *graph, const lw_target *target, const lw_node *node);

// Why the option leaves a linear layer or a convolution as it is. NULL if the option is off or
// converts the layer, and for any other node.
const char *lw_why_precision_is_kept(const lw_graph *graph, const lw_target *target,
                                     const lw_node *node);

#endif
