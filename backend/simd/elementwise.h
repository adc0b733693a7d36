// A chain of elementwise nodes as one step: elementwise_claim.c forms it, elementwise.c runs it.
#ifndef LW_BACKEND_SIMD_ELEMENTWISE_H
#define LW_BACKEND_SIMD_ELEMENTWISE_H

#include "backend/step.h"

enum { LW_MAX_CHAIN_NODES = 16, LW_MAX_CHAIN_READS = 8, LW_MAX_CHAIN_WRITES = 8 };

// Covered nodes have results of one shape, and each comes after those that it reads.
extern const lw_runner lw_elementwise_runner;

#endif
