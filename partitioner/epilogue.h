// The one matcher of what a step takes over from the nodes after its own. The whole pattern is
//
//   node, scale and shift?, first stage, (dequantize?, sum or product with an operand, last stage)?
//
// where a stage is an activation and then a quantize, either of which may be missing. Each engine
// says through a test how much of that its kernels can do.
#ifndef LW_PARTITIONER_EPILOGUE_H
#define LW_PARTITIONER_EPILOGUE_H

#include "partitioner/claim.h"

typedef struct lw_stage {
  const lw_node *activation, *quantize;
} lw_stage;

// What is left out is NULL or LW_NO_VALUE.
typedef struct lw_fusion {
  const lw_node *node;
  lw_stage first, last;
  const lw_node *dequantize;         // of the first stage's result
  const lw_node *operand_dequantize; // seen through, so that `operand` is its input
  lw_value scale, shift;             // each has a number for each column, or one for all
  lw_value operand, output;
  bool multiplies; // by the operand, rather than adding it
} lw_fusion;

typedef enum lw_epilogue_role {
  LW_SCALES,    // an `affine`, or a multiplication or an addition by column
  LW_ACTIVATES, // a `unary`
  LW_QUANTIZES, // a `quantize`
  LW_DEQUANTIZES,
  LW_COMBINES, // an addition or a multiplication
} lw_epilogue_role;

// Whether the engine's epilogue, having done `so_far`, can do `next` too.
typedef bool lw_epilogue_test(const lw_offer *offer, const lw_claim *claim, const lw_fusion *so_far,
                              lw_epilogue_role role, const lw_node *next);

// Covers the offered node's epilogue. The engine declares what it reads and writes.
lw_fusion lw_cover_epilogue(const lw_offer *offer, lw_claim *claim, lw_epilogue_test *test);

// The unary `fn` that makes the offered node's first input, if a claim can see through it; or NULL.
const lw_node *lw_match_prologue(const lw_offer *offer, lw_unary fn);

enum { LW_MAX_PROJECTIONS = 4 };

// Linear layers that read one input. In a gated pair, act(first) * second, both have the same
// output: for each piece of it, the first must be finished before the second, which multiplies it.
typedef struct lw_projections {
  int32_t count;
  bool gated;
  lw_fusion at[LW_MAX_PROJECTIONS];
} lw_projections;

// Whether a linear node that shares the offered one's input can share its step. It must refuse a
// weight that could depend on another projection's result. It may be asked about nodes that stay
// out.
typedef bool lw_projection_test(const lw_offer *offer, const lw_node *projection);

// As lw_cover_epilogue, for the offered node and those that `joins` admits, if it is not NULL.
lw_projections lw_cover_projections(const lw_offer *offer, lw_claim *claim, lw_epilogue_test *test,
                                    lw_projection_test *joins);

#endif
