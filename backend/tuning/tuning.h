// Timing at load. Where the policy is not measured, a model's layers say which choices it needs,
// and each of those is timed once.
#ifndef LW_BACKEND_TUNING_TUNING_H
#define LW_BACKEND_TUNING_TUNING_H

#include "backend/tuning/timing.h"
#include "base/lock.h"

enum { LW_REMEMBERED_TIMINGS = 256 };

// What this process knows, so that its models agree even if the cache cannot be written. Tests
// replace the clock, and clear the count.
typedef struct lw_tuner {
  lw_clock *clock;  // NULL for the real one
  lw_spinlock lock; // held while timing too, since two timings would disturb each other
  _Atomic size_t count;
  struct {
    uint64_t key;
    lw_timing timing;
  } known[LW_REMEMBERED_TIMINGS];
} lw_tuner;

extern lw_tuner lw_process_tuner;

// One model's choices. It starts with the option's pins.
typedef struct lw_tuning {
  lw_choices choices;
  lw_timing timings[LW_CHOICE_COUNT]; // unless pinned
} lw_tuning;

// Whether models with these options have their choices timed.
bool lw_tunes(const lw_options *options, const lw_cpu *cpu);

// Makes the choices that the model's partition needs. If that changes the model's target, it must
// be partitioned again.
lw_status lw_tune(lw_model *model, const lw_options *options, lw_tuning *tuning, bool *changed,
                  lw_error *error);

// Adds to each claim's reason the choices that bear on it, as "; tuning=CHOICE:PICK (why)".
lw_status lw_explain_tuning(lw_model *model, const lw_options *options, const lw_tuning *tuning,
                            lw_error *error);

// The pins, or else the choices that have been timed so far. It times nothing.
lw_choices lw_known_choices(const lw_options *options, const lw_cpu *cpu, size_t threads);

#endif
