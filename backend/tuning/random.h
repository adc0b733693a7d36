// Repeatable filler for operands.
#ifndef LW_BACKEND_TUNING_RANDOM_H
#define LW_BACKEND_TUNING_RANDOM_H

#include <stdint.h>

// From `low` to `high`, both included. The constants are Numerical Recipes' linear congruence.
static inline int32_t lw_random_between(uint32_t *state, int32_t low, int32_t high) {
  *state = *state * 1664525U + 1013904223U;
  return low + (int32_t)((uint64_t)*state * (uint32_t)(high - low + 1) >> 32);
}

#endif
