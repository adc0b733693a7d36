// Drops the tiers that have never run on hardware, if they give wrong answers on this CPU.
#ifndef LW_BACKEND_TUNING_SELF_CHECK_H
#define LW_BACKEND_TUNING_SELF_CHECK_H

#include <stdatomic.h>

#include "backend/tuning/known_answers.h"
#include "backend/tuning/tiers.h"
#include "base/text.h"

// The families that are checked: each lw_gemm_family, and then these.
enum { LW_CHECK_ATTENTION = LW_GEMM_FAMILY_COUNT, LW_CHECK_ATTENTION_MATRIX, LW_CHECK_COUNT };

// What this process knows. Tests replace the first two fields, and clear the third.
typedef struct lw_self_check {
  uint32_t trusted; // a bit for each tier that needs no check
  lw_gemm_function *run;
  _Atomic uint8_t verdicts[LW_TIER_COUNT][LW_CHECK_COUNT];
} lw_self_check;

extern lw_self_check lw_process_self_check;

// Checks each kernel that `cpu` would use, unless the process has done so, and takes the features
// of the tiers that fail out of `cpu->use`. So a tier that the `isa` option masks never runs. It
// fails only for lack of memory.
lw_status lw_drop_wrong_tiers(lw_cpu *cpu, lw_error *error);

// Such as "neon passed, sme failed in float_matrix and is dropped". `cpu` is from before the drop.
void lw_describe_self_check(const lw_cpu *cpu, lw_text *text);

#endif
