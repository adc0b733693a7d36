// Which engine is asked first. Engines say only whether they can run a node.
#ifndef LW_PARTITIONER_POLICY_H
#define LW_PARTITIONER_POLICY_H

#include "partitioner/claim.h"

#define LW_BIT(enumerator) (UINT64_C(1) << (enumerator))
_Static_assert(LW_OP_COUNT <= 64 && LW_UNARY_COUNT <= 64, "a set has 64 bits");

// The nodes and CPUs that a row of a table is about. A field that is left out admits all.
typedef struct lw_condition {
  uint64_t ops, functions, types; // sets, made with LW_BIT
  lw_features has, lacks;         // the CPU has all of the first, and none of the second
  lw_features uses;               // and our kernels may use all of these
  bool (*when)(const lw_offer *offer);
} lw_condition;

// The condition's types must include one of `types`.
bool lw_condition_holds(const lw_condition *condition, const lw_offer *offer, uint64_t types);

typedef struct lw_preference {
  // A node has the type of its float result, and LW_I8 too if its first input is dequantized.
  lw_condition condition;
  lw_engine_id first; // XNNPACK goes first only with a kernel for the condition's types
  const char *why;    // unless tuning chose it, ends by saying on what it was measured, if at all
} lw_preference;

const lw_preference *lw_preference_for(const lw_offer *offer);

#endif
