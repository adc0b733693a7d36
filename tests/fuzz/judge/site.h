// One node at one call, as the functions that bound its results see it.
#ifndef LW_TESTS_FUZZ_JUDGE_SITE_H
#define LW_TESTS_FUZZ_JUDGE_SITE_H

#include "fallback/walk.h"
#include "tests/fuzz/judge/judge.h"

enum { MAX_SITE_INPUTS = 8 };

typedef struct site {
  lw_arena *arena;
  lw_op op;
  lw_attrs attrs;
  size_t input_count;
  size_t data_count;                  // the inputs before any indices
  const bounded *in[MAX_SITE_INPUTS]; // NULL where left out
  bounded *out[LW_MAX_OUTPUTS];       // their plain tensors are done
  lw_dtype dtype;                     // of the first result
  bool is_compared;                   // a node compares or rounds the result
} site;

// One number for element `index` of input `input`.
typedef double choice(range r, size_t input, size_t index, const void *user);

// A result of the op in float64, on numbers that are chosen from its operands' ranges.
double *evaluate_with(const site *s, int32_t result, choice *choose, const void *user);

bool is_all_certain(const bounded *b);
bool has_certain_inputs(const site *s);
// That of the widest range among the inputs.
cause inherited_cause(const site *s);
// Makes the plain result the only one.
void take_plain(bounded *b);
void allow_everything(bounded *b, cause why);

// Each gives ranges to a result that is not empty.
typedef void bounding(const site *s);
bounding bound_elementwise, bound_rope, bound_bitcast;               // elementwise.c
bounding bound_sum, bound_product;                                   // sums.c
bounding bound_fft, bound_hadamard;                                  // fourier.c
bounding bound_movement, bound_monotone, bound_positions;            // selections.c
bounding bound_softmax, bound_norm, bound_variance, bound_attention; // rows.c
bounding bound_cache_attention;                                      // rows.c
bounding bound_quantize, bound_dequantize, bound_choose_scale;       // quantized.c
bounding bound_recurrent;                                            // recurrent.c

lw_tensor tensor_like(lw_arena *arena, lw_tensor tensor, lw_dtype dtype);
bounded start_value(lw_arena *arena, lw_tensor plain);
// Bounds every node, once the inputs are. LW_UNSUPPORTED if it cannot tell what would run.
lw_status judge_nodes(judge *j, const int64_t *numbers);
lw_status judge_control(judge *j, const lw_node *node, const int64_t *numbers);

// Walks an operand as it broadcasts to `result`.
static inline void walk_as(lw_walk *walk, const bounded *operand, const lw_tensor *result) {
  const lw_tensor stretched = lw_tensor_broadcast(&operand->plain, result->rank, result->dims);
  lw_walk_start(walk, &stretched, LW_ALL_AXES, 0);
}

#endif
