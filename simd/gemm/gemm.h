// The one GEMM driver. It cuts the work into blocks that fit the caches and tasks for any threads,
// as the kernel's descriptor asks. No result depends on the number of threads.
#ifndef LW_SIMD_GEMM_GEMM_H
#define LW_SIMD_GEMM_GEMM_H

#include "base/parallel.h"
#include "simd/gemm/families.h"

enum { LW_ROWS_PER_LOAD = 8 }; // the rows that a weight's trip from memory is worth

// Describes panels for a kernel. Their data is `panels * panel_bytes` for each group.
lw_weights lw_lay_out_weights(const lw_gemm_kernel *kernel, const lw_quant *a, const lw_quant *b,
                              lw_dtype dtype, size_t n, size_t k);
// Packs `groups` such matrices, each of which follows the last one's columns in the sources.
void lw_pack_weights(const lw_weights *b, const lw_cpu *cpu, lw_pool *pool,
                     const lw_tensor *const *sources, size_t groups, void *packed);
// Once they have their data, sets `squared_norm` for all of those matrices.
void lw_measure_weights(lw_weights *b, const lw_quant *a, size_t groups);

// Whether the bf16 family takes a product whose B is not packed, and pairs it a piece at a time. A
// matrix unit would leave vectors behind, and reads such a B only as fp32.
static inline bool lw_pairs_unpacked_b(const lw_cpu *cpu, lw_dtype a, lw_dtype b, size_t k) {
  return a == LW_BF16 && b == LW_BF16 && k % 2 == 0 && lw_gemm_tier(LW_GEMM_bf16, cpu) &&
         !lw_bf16_matrix_tier(cpu) && !lw_float_matrix_tier(cpu);
}

// Needs no data. There must be at least one row and one batch, and `cpu` must outlive the plan.
void lw_plan_gemm(lw_gemm *gemm, const lw_cpu *cpu, size_t threads);
// `pool` has the planned threads, and `scratch` is aligned and has plan.scratch_bytes.
void lw_run_gemm(lw_gemm *gemm, lw_pool *pool, void *scratch);
// Does only shares [begin, end) of the columns, out of `shares` that are about equal, within a task
// of the caller's. The GEMM has one batch and a plan for one thread, and the caller sets `sharing`.
void lw_run_gemm_shares(lw_gemm *gemm, size_t begin, size_t end, size_t shares, void *scratch);

static inline uint64_t lw_gemm_flops(const lw_gemm *gemm) {
  return 2 * (uint64_t)lw_loops_count(&gemm->batches) * gemm->plan.m * gemm->plan.n * gemm->plan.k;
}

#endif
