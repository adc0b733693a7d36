// GEMMs whose rows lie in groups, each with a B of its own. How many rows a group has is known only
// as it runs, and the B of a group with none is not read.
#ifndef LW_SIMD_GEMM_GROUPED_H
#define LW_SIMD_GEMM_GROUPED_H

#include "simd/gemm/gemm.h"

typedef struct lw_grouped_gemm {
  // Has one part, whose B is the first group's, and no loops. A dynamic A has scales by row.
  lw_gemm gemm;
  size_t m, groups;
  ptrdiff_t a_stride; // elements from one row to the next
  ptrdiff_t b_stride; // bytes from one group's B to the next

  // The plan.
  const lw_cpu *cpu;
  size_t band_bytes, thread_bytes, scratch_bytes;
} lw_grouped_gemm;

// As lw_plan_gemm, for any way of grouping the rows.
void lw_plan_grouped_gemm(lw_grouped_gemm *grouped, const lw_cpu *cpu, size_t threads);
// As lw_run_gemm. `ends` has passed lw_check_group_ends, and a row of no group has sums of zero.
// Returns how many groups have rows.
size_t lw_run_grouped_gemm(const lw_grouped_gemm *grouped, const lw_tensor *ends, lw_pool *pool,
                           void *scratch);

#endif
