// The GEMM that a linear layer, a convolution or a matmul amounts to.
#ifndef LW_PARTITIONER_GEMM_SHAPE_H
#define LW_PARTITIONER_GEMM_SHAPE_H

#include "graph/graph.h"

typedef struct lw_gemm_shape {
  size_t m, n, k;
} lw_gemm_shape;

// At the node's largest shapes, for one batch or group. No size exceeds INT32_MAX. A transposed
// convolution has the rows of its largest phase, and the K of all its taps.
lw_gemm_shape lw_largest_gemm(const lw_graph *graph, const lw_node *node);

#endif
