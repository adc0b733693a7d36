// What a product's step takes over from the nodes around it: its epilogue, and sibling products.
#ifndef LW_PARTITIONER_EPILOGUE_H
#define LW_PARTITIONER_EPILOGUE_H

#include "base/activation.h"
#include "partitioner/claim.h"

// An lw_epilogue in terms of the graph. What is left out is LW_NO_VALUE.
typedef struct lw_fusion {
  const lw_node *node; // the linear, conv or matmul
  lw_value bias, scale, shift, operand, output;
  lw_activation activation;
  lw_combine combine;
} lw_fusion;

// Covers what can be fused after the offered linear, conv or matmul. Declares the step's output and
// all that the epilogue reads, the bias included, but neither the input nor the weight.
lw_fusion lw_claim_fusion(const lw_offer *offer, lw_claim *claim);

// Lets the result take the operand's memory, for a step that finishes each element only once and
// reads nothing else but the node's inputs. Call it straight after claiming the fusion.
void lw_claim_operand_in_place(lw_claim *claim, const lw_fusion *fusion);

enum { LW_MAX_PROJECTIONS = 4 };

// Linear layers that read one input. In a gated pair, act(first) * second, both have the same
// output: for each piece of it, the first must be finished before the second, which multiplies it.
typedef struct lw_projections {
  int32_t count;
  bool gated;
  lw_fusion at[LW_MAX_PROJECTIONS];
} lw_projections;

// Whether a linear node that shares the offered one's input can share its step. It must refuse a
// weight that could depend on another sibling's result. It may be asked about nodes that stay out.
typedef bool lw_projection_test(const lw_offer *offer, const lw_node *projection);

// As lw_claim_fusion, for the offered linear and its siblings. A NULL `test` admits none.
lw_projections lw_claim_projections(const lw_offer *offer, lw_claim *claim,
                                    lw_projection_test *test);

#endif
