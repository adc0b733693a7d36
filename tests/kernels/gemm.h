// What the tests of GEMMs and convolutions share.
#ifndef LW_TESTS_KERNELS_GEMM_H
#define LW_TESTS_KERNELS_GEMM_H

#include <stdio.h>

#include "simd/gemm/gemm.h"
#include "tests/kernels/harness.h"

static const lw_quant unquantized = {.kind = LW_QUANT_NONE};

// Caches so small that modest sizes are cut along every dimension.
static inline lw_cpu small_cpu(void) {
  lw_cpu cpu = *test_cpu();
  cpu.l1_bytes = 4 << 10;
  cpu.l2_bytes = 64 << 10;
  return cpu;
}

// As assert_kernel_name, for a family that the tier under test may inherit from an earlier one.
#define assert_gemm_kernel(kernel, family)                                                         \
  do {                                                                                             \
    char expected[128];                                                                            \
    snprintf(expected, sizeof expected, #family "_%s", lw_##family##_tier(test_cpu()));            \
    assert_string_equal((kernel)->name, expected);                                                 \
  } while (0)

// Packs what lw_lay_out_weights described, into guarded memory. `scales` and `zeros` may be NULL.
static inline lw_weights packed(lw_weights b, const lw_quant *a, size_t groups,
                                const lw_tensor *values, const lw_tensor *scales,
                                const lw_tensor *zeros) {
  void *panels = guarded(groups * b.panels * b.panel_bytes);
  lw_pack_weights(&b, test_cpu(), NULL, (const lw_tensor *[]){values, scales, zeros}, groups,
                  panels);
  b.data = panels;
  lw_measure_weights(&b, a, groups);
  return b;
}

// The panels of `groups` dense float matrices, each of which follows the last one's columns.
static inline lw_weights packed_floats(const lw_gemm_kernel *kernel, const lw_weights *matrix,
                                       size_t groups) {
  return packed(
      lw_lay_out_weights(kernel, &unquantized, &unquantized, matrix->dtype, matrix->n, matrix->k),
      &unquantized, groups, &(lw_tensor){.data = (void *)matrix->data, matrix->dtype}, NULL, NULL);
}

// With a guarded fp32 output.
static inline lw_gemm_part plain_part(lw_weights b, size_t m) {
  return (lw_gemm_part){
      b, b.n, {.activation = LW_NO_ACTIVATION, .output = guarded(m * b.n * sizeof(float))}};
}

// Of a dense A.
static inline lw_gemm plain_gemm(const void *a, lw_dtype dtype, const lw_quant *quant, size_t m,
                                 lw_weights b) {
  lw_gemm gemm = {a,
                  dtype,
                  *quant,
                  .rows.operands = 2,
                  .run_length = b.k,
                  .part_count = 1,
                  .parts = {plain_part(b, m)}};
  lw_loops_add(&gemm.rows, &(lw_loop){m, {(ptrdiff_t)b.k, 1}});
  return gemm;
}

// Returns the scratch.
static inline void *run_gemm(lw_gemm *gemm, const lw_cpu *cpu, size_t threads) {
  lw_plan_gemm(gemm, cpu, threads);
  void *scratch = guarded(gemm->plan.scratch_bytes);
  lw_run_gemm(gemm, serial_pool(threads), scratch);
  return scratch;
}

#endif
