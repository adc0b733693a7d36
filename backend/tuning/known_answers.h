// Small problems in every format, whose answers plain C gives. These fail only for lack of memory.
#ifndef LW_BACKEND_TUNING_KNOWN_ANSWERS_H
#define LW_BACKEND_TUNING_KNOWN_ANSWERS_H

#include "base/error.h"
#include "simd/attention/attention.h"
#include "simd/gemm/gemm.h"

typedef __typeof__(lw_run_gemm) lw_gemm_function;

// Runs the GEMMs that reach the family's kernel on `cpu`. It passes if there are any, and all are
// exactly right.
lw_status lw_check_known_answers(lw_gemm_family family, const lw_cpu *cpu, lw_gemm_function *run,
                                 bool *passed, lw_error *error);

// Runs attention by tiles, in each type that the kernels take.
lw_status lw_check_known_attention(const lw_attention_kernels *kernels, bool is_matrix,
                                   const lw_cpu *cpu, bool *passed, lw_error *error);

#endif
