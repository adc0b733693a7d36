// Made-up contents for a recipe's constants and inputs.
#ifndef LW_TESTS_FUZZ_CONTENTS_H
#define LW_TESTS_FUZZ_CONTENTS_H

#include "tests/fuzz/guess.h"

#define FLAVORS(X)                                                                                 \
  X(ORDINARY, "ordinary")                                                                          \
  X(WHOLE, "whole")                                                                                \
  X(SMALL, "small")                                                                                \
  X(OFFSET, "offset")                                                                              \
  X(OUTLIERS, "outliers")                                                                          \
  X(SPECIAL, "special")

#define FLAVOR_ENUMERATOR(enumerator, name) enumerator,
typedef enum flavor { FLAVORS(FLAVOR_ENUMERATOR) FLAVOR_COUNT } flavor;

// Fills the dense tensor that stands for a value. Indices mostly fit, and scales are positive.
void make_up(guess *g, lw_value value, flavor kind, const lw_tensor *tensor);

// Gives each constant that holds `modest_bytes` contents of its own.
void make_up_constants(guess *g, flavor kind);

#endif
