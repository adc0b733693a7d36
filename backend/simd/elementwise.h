// A chain of elementwise nodes as one step: elementwise_claim.c forms it, elementwise.c runs it.
#ifndef LW_BACKEND_SIMD_ELEMENTWISE_H
#define LW_BACKEND_SIMD_ELEMENTWISE_H

#include "backend/step.h"

enum { LW_MAX_CHAIN_NODES = 16, LW_MAX_CHAIN_READS = 8, LW_MAX_CHAIN_WRITES = 8 };
enum { LW_MAX_CHAIN_ROW = 16384 };

// Covered nodes have results of one shape, and each comes after those that it reads. After them may
// come a reduction of the last one's rows, of 1 to LW_MAX_CHAIN_ROW elements: it is the only write.
extern const lw_runner lw_elementwise_runner;

// Whether the node gets a kernel of simd/elementwise/typed.h, rather than one that computes in
// fp32.
bool lw_is_typed(const lw_graph *graph, const lw_node *node);

#endif
