// What the fuzzer does with an input. Any status is fine; only a crash, a hang or a leak is a find.
#ifndef LW_TESTS_FUZZ_EXERCISE_H
#define LW_TESTS_FUZZ_EXERCISE_H

#include "lanewise.h"

typedef struct stored_graph {
  uint8_t *data; // release with free()
  size_t bytes;
} stored_graph;

// Stores the graph without its large constants, which would soak up the fuzzer's mutations.
lw_status store_without_weights(const lw_graph *graph, stored_graph *stored);

// Copies a changed graph, with its lengths and checksums made right.
lw_status reseal(const uint8_t *data, size_t bytes, stored_graph *sealed);

// Loads the bytes, resealed, with made-up weights, then runs the graph on each engine at two
// shapes. Returns LW_OK if a run succeeded and memory never ran out.
lw_status exercise_stored(const uint8_t *data, size_t bytes);

// Reads the bytes as a recipe for a valid graph of odd shapes and attributes, then builds, stores
// and exercises that. Mutating a stored graph rarely gets past the shape rules; this always does.
lw_status exercise_recipe(const uint8_t *data, size_t bytes);

#endif
