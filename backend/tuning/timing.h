// Times the two candidates of a choice against each other.
#ifndef LW_BACKEND_TUNING_TIMING_H
#define LW_BACKEND_TUNING_TIMING_H

#include "backend/options.h"
#include "backend/tuning/probe.h"

typedef enum lw_outcome {
  LW_STEADY,
  LW_UNSTEADY, // some best time was not nearly matched by a second
  LW_TOO_SLOW, // as under an emulator
  LW_NO_RIVAL, // one candidate does not take the probe
  LW_OUTCOME_COUNT
} lw_outcome;

enum { LW_PAR = 1000 }; // the speedup of equal speeds

typedef struct lw_timing {
  uint32_t outcome;
  // The first candidate's speedup over the second: the geometric mean and the extremes, by size.
  uint32_t mean, least, most;
} lw_timing;

// How long a step of a model took, in nanoseconds.
typedef uint64_t lw_clock(const lw_model *model, const lw_event *event);

// `options` are those of the model that needs the choice, with its matrix families pinned. It fails
// only for lack of memory or threads.
lw_status lw_time_choice(lw_context *context, const lw_options *options, lw_choice choice,
                         const lw_probe *probe, lw_clock *clock, lw_timing *timing,
                         lw_error *error);

// A candidate is picked if it is clearly faster, nowhere clearly slower, and no less accurate.
lw_pick lw_judge_timing(lw_choice choice, const lw_timing *timing);

// Such as "timed: our kernels are 1.32 times as fast as XNNPACK, 1.05 to 1.61 by size".
void lw_describe_timing(lw_choice choice, const lw_timing *timing, lw_text *text);

#endif
