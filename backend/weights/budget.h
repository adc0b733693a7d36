// The limit on a model's packed weights. With zeros, and with one weight in many forms, a small
// file could otherwise fill all memory, which on most systems kills the process.
#ifndef LW_BACKEND_WEIGHTS_BUDGET_H
#define LW_BACKEND_WEIGHTS_BUDGET_H

#include "backend/step.h"
#include "base/lookup.h"

typedef struct lw_budget {
  double external_bytes, packed_bytes;
  lw_lookup counted; // the external weights, by key
} lw_budget;

// Call it before allocating `bytes` for the packed form of `sources`, which are constants or
// LW_NO_VALUE. An external one is counted on trust, so a failure to fetch it must end the loading.
lw_status lw_budget_take(const lw_env *env, const lw_value *sources, size_t count, size_t bytes,
                         lw_error *error);

#endif
