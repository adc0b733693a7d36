// Builds a small graph, runs it on the engines under test and on the fallback alone, and compares.
// Every function fails the running test rather than return an error.
#ifndef LW_TESTS_CORE_TRIAL_H
#define LW_TESTS_CORE_TRIAL_H

// clang-format off
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <cmocka.h>
// clang-format on

#include "base/tensor.h"

enum { TRIAL_MAX_TENSORS = 24, TRIAL_SYMBOLS = 4 };

typedef struct trial {
  lw_graph *graph;
  lw_context *context;
  lw_model *model, *reference;
  uint64_t random;
  char story[1024]; // what was built, for failures
  lw_size symbols[TRIAL_SYMBOLS];
  int64_t sizes[TRIAL_SYMBOLS]; // of the dimensions "a" to "d" in the next call
  size_t input_count, output_count, constant_count;
  lw_tensor declared[TRIAL_MAX_TENSORS], inputs[TRIAL_MAX_TENSORS];
  void *constants[TRIAL_MAX_TENSORS];
} trial;

#define TRIAL_PRINTF(index) __attribute__((format(printf, (index), (index) + 1)))

// Seed 1, and every sixteenth after it, gets two threads.
trial trial_begin(uint64_t seed);
void trial_end(trial *t);
// From low to high, both included.
int trial_pick(trial *t, int low, int high);

// Dims are text such as "a,7,7,3", where a letter varies from 0 to 1000.
TRIAL_PRINTF(3) lw_value trial_input(trial *t, lw_dtype dtype, const char *dims, ...);
TRIAL_PRINTF(5)
lw_value trial_constant(trial *t, lw_dtype dtype, double low, double high, const char *dims, ...);
// One element, in a tensor of that rank.
lw_value trial_scalar(trial *t, lw_dtype dtype, int32_t rank, double value);
// Attributes are text such as "fn=max window=3,3". Gives the first output; any second one follows.
TRIAL_PRINTF(6)
lw_value trial_node(trial *t, const char *op, lw_value a, lw_value b, lw_value c, const char *attrs,
                    ...);
void trial_output(trial *t, lw_value value);

// Makes both models, then frees the graph and its constants.
void trial_load(trial *t, const char *options);
// The first node of that op, such as "unary.clamp".
lw_node_info trial_info(const trial *t, const char *op);
bool trial_ran_on(const trial *t, const char *op, const char *engine);
size_t trial_steps_on(const trial *t, const char *engine);

// Gives the inputs the current sizes and random contents: floats within `bound`, or any codes.
void trial_fill(trial *t, double bound);
// Each result must be within relative * |reference| + absolute, or the same NaN or infinity.
void trial_compare(trial *t, double relative, double absolute);

#endif
