// Timing at load on a fake clock, with a cache in a folder of the test's own.
#ifndef LW_TESTS_CORE_FAKE_TIMING_H
#define LW_TESTS_CORE_FAKE_TIMING_H

#include <limits.h>

#include "backend/tuning/tuning.h"
#include "tests/core/sketch.h"

typedef struct fake_clock {
  // By a probe's size: how much faster our kernels are than XNNPACK, and matrix tiers than vectors.
  double ours[LW_PROBE_SIZES], matrix[LW_PROBE_SIZES];
  double drift;    // each call of a model takes so much longer than its last, as a fraction
  double slowness; // a factor on every time
  size_t readings; // so far
} fake_clock;

extern fake_clock fake;
extern char fake_cache[PATH_MAX]; // what LANEWISE_CACHE is set to

// A cmocka set-up, which gives equal speeds and an empty cache, and its teardown.
int fake_begin(void **state);
int fake_end(void **state);
#define FAKE_TEST(test) cmocka_unit_test_setup_teardown(test, fake_begin, fake_end)

// Forgets what a new process would not know.
void fake_restart(void);
// Forgets the cache too.
void fake_forget(void);

// A model of one layer of the kind. The options are both the context's and the model's.
lw_model *fake_load(lw_layer_kind kind, const char *options);
lw_node_info fake_layer(const lw_model *model);
// Loads such a model, and requires the layer's engine, and these words in its reason.
void fake_expect(lw_layer_kind kind, const char *options, const char *engine, const char *words);

#endif
