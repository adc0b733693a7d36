// What the fuzzer does with an input. Any status is fine; only a crash, a hang or a leak is a find.
#ifndef LW_TESTS_FUZZ_EXERCISE_H
#define LW_TESTS_FUZZ_EXERCISE_H

#include "graph/constant.h"

typedef struct stored_graph {
  uint8_t *data; // release with free()
  size_t bytes;
} stored_graph;

// Stores the graph without its large constants, which would soak up the fuzzer's mutations. Unless
// it is `simplified` first, the rewrites meet it as it loads.
lw_status store_without_weights(const lw_graph *graph, bool simplified, stored_graph *stored);

// Changes one of the graph's sizes wherever it appears, and its constants' lengths to match.
void resize_stored(uint8_t *data, size_t bytes, uint64_t seed);

enum { MAX_MADE_UP_WEIGHTS = 64 };

typedef struct sealed_graph {
  stored_graph stored;
  size_t weight_count;
  lw_constant weights[MAX_MADE_UP_WEIGHTS];
} sealed_graph;

// Copies a changed graph with its lengths and checksums made right, and makes up its weights.
lw_status reseal(const uint8_t *data, size_t bytes, sealed_graph *sealed);
lw_weight_source weights_of(sealed_graph *sealed);
// Also after `reseal` has failed.
void release_sealed(sealed_graph *sealed);

// Calls the model at several shapes and strides. Gives LW_UNSUPPORTED for a call that is left out
// because its work, though honest, would take long.
lw_status exercise_model(lw_model *model);

// Running out of memory outranks success, which outranks the rest.
static inline lw_status combine(lw_status so_far, lw_status next) {
  if (so_far == LW_NO_MEMORY || next == LW_NO_MEMORY) return LW_NO_MEMORY;
  return so_far == LW_OK ? LW_OK : next;
}

// Loads the bytes, resealed, and exercises a model on each engine. Returns LW_OK if a run succeeded
// and memory never ran out.
lw_status exercise_stored(const uint8_t *data, size_t bytes);

// Reads the bytes as a recipe for a valid graph of odd shapes and attributes, with one symbol.
// Mutating a stored graph rarely gets past shape inference; this always does.
lw_status build_recipe(lw_graph *graph, const uint8_t *data, size_t bytes);
lw_status store_recipe(const uint8_t *data, size_t bytes, stored_graph *stored);
lw_status exercise_recipe(const uint8_t *data, size_t bytes);

#endif
