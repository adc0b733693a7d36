// Small GEMMs in every format, whose answers plain C gives exactly.
#ifndef LW_BACKEND_TUNING_KNOWN_ANSWERS_H
#define LW_BACKEND_TUNING_KNOWN_ANSWERS_H

#include "base/error.h"
#include "simd/gemm/gemm.h"

typedef __typeof__(lw_run_gemm) lw_gemm_function;

// Runs those that reach the family's kernel on `cpu`. The kernel passes if there are any, and all
// are right. It fails only for lack of memory.
lw_status lw_check_known_answers(lw_gemm_family family, const lw_cpu *cpu, lw_gemm_function *run,
                                 bool *passed, lw_error *error);

#endif
