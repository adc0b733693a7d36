// The self-check passes every kernel that this CPU has, and drops a tier whose kernel is wrong.
#include <stdlib.h>

#include "backend/context.h"
#include "backend/tuning/self_check.h"
#include "tests/core/trial.h"

static struct {
  const lw_gemm_kernel *kernel; // which is made wrong
  size_t least_m, most_m;       // on so many rows
  lw_ukernel *real;
  size_t gemms;
} fault;

// Gets only the tile's last accumulator wrong, as a mistake in a tail would.
static void wrong_ukernel(const lw_gemm_tile *tile) {
  fault.real(tile);
  if (tile->last) tile->acc[(tile->m - 1) * tile->acc_stride + tile->n - 1] += 1;
}

static void run_with_fault(lw_gemm *gemm, lw_pool *pool, void *scratch) {
  lw_gemm_plan *plan = &gemm->plan;
  fault.gemms++;
  fault.real = plan->blocking.ukernel;
  if (plan->kernel == fault.kernel && plan->m >= fault.least_m && plan->m <= fault.most_m)
    plan->blocking.ukernel = wrong_ukernel;
  lw_run_gemm(gemm, pool, scratch);
}

// As a new process would, if no tier had ever run on hardware.
static void start_afresh(const lw_gemm_kernel *wrong, size_t least_m, size_t most_m) {
  lw_process_self_check = (lw_self_check){.run = run_with_fault};
  fault.kernel = wrong;
  fault.least_m = least_m;
  fault.most_m = most_m;
  fault.gemms = 0;
}

static lw_context *new_context(const char *options) {
  lw_context *context;
  assert_int_equal(lw_context_create(options, &context, NULL), LW_OK);
  return context;
}

// With every tier that the options allow.
static lw_cpu unchecked_cpu(void) {
  lw_process_self_check = (lw_self_check){.trusted = UINT32_MAX};
  lw_context *context = new_context("threads=1");
  const lw_cpu cpu = context->target.cpu;
  lw_context_destroy(context);
  if (!lw_cpu_uses_vectors(&cpu)) skip();
  return cpu;
}

static void only_tiers_that_ran_on_hardware_are_trusted(void **state) {
  (void)state;
  for (int tier = 0; tier < LW_TIER_COUNT; tier++)
    if (lw_tiers[tier].needs & (LW_CPU_NEON | LW_CPU_AMX))
      assert_false(lw_process_self_check.trusted >> tier & 1);
  lw_context *context = new_context("isa=avx2,-accelerate,-neon");
  assert_non_null(strstr(lw_context_describe(context), "self-check: not needed\n"));
  lw_context_destroy(context);
}

static void every_kernel_of_every_tier_passes(void **state) {
  (void)state;
  const lw_cpu whole = unchecked_cpu();
  for (int tier = 0; tier < LW_TIER_COUNT; tier++) {
    if (!lw_cpu_uses(&whole, lw_tiers[tier].needs)) continue;
    const lw_cpu cpu = lw_cpu_up_to_tier(whole, tier);
    for (lw_gemm_family family = 0; family < LW_GEMM_FAMILY_COUNT; family++) {
      const char *name = lw_gemm_tier(family, &cpu);
      if (!name || strcmp(name, lw_tiers[tier].name) != 0) continue;
      bool passed;
      assert_int_equal(lw_check_known_answers(family, &cpu, lw_run_gemm, &passed, NULL), LW_OK);
      if (!passed) fail_msg("%s fails in %s", name, lw_gemm_family_name(family));
    }
  }
}

static void a_process_checks_once(void **state) {
  (void)state;
  const lw_cpu whole = unchecked_cpu();
  start_afresh(NULL, 0, 0);
  lw_context *context = new_context(NULL);
  assert_int_equal(context->target.cpu.use, whole.use);
  assert_non_null(strstr(lw_context_describe(context), " passed\n"));
  const size_t gemms = fault.gemms;
  assert_true(gemms > 0);
  lw_context_destroy(context);
  lw_context_destroy(new_context(NULL));
  assert_int_equal(fault.gemms, gemms);
}

// So that `isa` is a way around a kernel that crashes.
static void what_is_masked_or_only_described_never_runs(void **state) {
  (void)state;
  start_afresh(NULL, 0, 0);
  lw_context_destroy(new_context("isa=scalar"));
  lw_context_destroy(new_context("target=apple-m4"));
  lw_context_destroy(new_context("target=zen3"));
  assert_int_equal(fault.gemms, 0);
}

static void expect_drop(const lw_cpu *whole, lw_gemm_family family, size_t least_m, size_t most_m) {
  const char *tier = lw_gemm_tier(family, whole);
  start_afresh(lw_gemm_kernel_for(family, whole), least_m, most_m);
  trial t = trial_begin(0);
  char words[64];
  (void)snprintf(words, sizeof words, "%s failed in ", tier);
  if (!strstr(lw_context_describe(t.context), words))
    fail_msg("a wrong %s is missed: %s", lw_gemm_family_name(family),
             lw_context_describe(t.context));
  const char *left = lw_gemm_tier(family, &t.context->target.cpu);
  assert_true(!left || strcmp(left, tier) != 0);
  // The first tier is what the others build on, so it outlasts them.
  const lw_cpu oldest = {.use = whole->use & (LW_CPU_AVX2 | LW_CPU_NEON)};
  assert_int_equal(lw_cpu_uses_vectors(&t.context->target.cpu),
                   strcmp(tier, lw_float_tier(&oldest)) != 0);

  const lw_value x = trial_input(&t, LW_F32, "9,40"),
                 w = trial_constant(&t, LW_F32, -1, 1, "33,40");
  trial_output(&t, trial_node(&t, "linear", x, w, LW_NO_VALUE, " "));
  trial_load(&t, "engines=simd,fallback");
  const char *used = strrchr(trial_info(&t, "linear").kernel, '.');
  assert_true(!used || strcmp(used + 1, tier) != 0);
  trial_fill(&t, 1);
  trial_compare(&t, 0, 1e-5);
  trial_end(&t);
}

static void a_wrong_kernel_drops_its_tier(void **state) {
  (void)state;
  const lw_cpu whole = unchecked_cpu();
  for (lw_gemm_family family = 0; family < LW_GEMM_FAMILY_COUNT; family++)
    if (lw_gemm_tier(family, &whole)) expect_drop(&whole, family, 1, SIZE_MAX);
}

static void few_and_many_rows_are_both_checked(void **state) {
  (void)state;
  const lw_cpu whole = unchecked_cpu();
  expect_drop(&whole, LW_GEMM_integer, 1, 1);
  expect_drop(&whole, LW_GEMM_integer, 2, LW_GEMV_ROWS);
  expect_drop(&whole, LW_GEMM_float, LW_GEMV_ROWS + 1, SIZE_MAX);
}

static const lw_attention_kernels *real_attention;

static void attend_without_the_last_key(const lw_attention *job, size_t group, size_t first_tile,
                                        size_t tiles, void *scratch) {
  lw_tensor k = *job->k, v = *job->v;
  k.dims[1]--, v.dims[1]--;
  lw_attention wrong = *job;
  wrong.k = &k, wrong.v = &v;
  real_attention->attend_tiles(&wrong, group, first_tile, tiles, scratch);
}

static void attention_is_checked_too(void **state) {
  (void)state;
  const lw_cpu cpu = unchecked_cpu();
  const lw_attention_kernels *const kernels[] = {lw_attention_kernels_for(&cpu),
                                                 lw_attention_matrix_kernels_for(&cpu)};
  for (int matrix = 0; matrix < 2 && kernels[matrix]; matrix++) {
    lw_attention_kernels wrong = *(real_attention = kernels[matrix]);
    wrong.attend_tiles = attend_without_the_last_key;
    bool passed;
    assert_true(lw_check_known_attention(real_attention, matrix, &cpu, &passed, NULL) == LW_OK &&
                passed);
    assert_true(lw_check_known_attention(&wrong, matrix, &cpu, &passed, NULL) == LW_OK && !passed);
  }
  start_afresh(NULL, 0, 0);
  lw_context_destroy(new_context(NULL));
  int checked = 0;
  for (int tier = 0; tier < LW_TIER_COUNT; tier++)
    for (int family = LW_CHECK_ATTENTION; family < LW_CHECK_COUNT; family++)
      checked += lw_process_self_check.verdicts[tier][family] != 0;
  assert_int_equal(checked, kernels[1] ? 2 : 1);
}

static void a_model_that_lifts_a_mask_is_checked_too(void **state) {
  (void)state;
  const lw_cpu whole = unchecked_cpu();
  start_afresh(lw_gemm_kernel_for(LW_GEMM_float, &whole), 1, SIZE_MAX);
  lw_context *context = new_context("isa=scalar");
  lw_target target;
  assert_int_equal(lw_context_target(context, &lw_default_options, &target, NULL), LW_OK);
  assert_ptr_not_equal(lw_gemm_kernel_for(LW_GEMM_float, &target.cpu), fault.kernel);
  lw_context_destroy(context);
}

int main(void) {
  (void)setenv("LW_BLAS_STAND_IN", "libopenblas.so.0", 0); // for Accelerate, if it is installed
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(only_tiers_that_ran_on_hardware_are_trusted),
      cmocka_unit_test(every_kernel_of_every_tier_passes),
      cmocka_unit_test(a_process_checks_once),
      cmocka_unit_test(what_is_masked_or_only_described_never_runs),
      cmocka_unit_test(a_wrong_kernel_drops_its_tier),
      cmocka_unit_test(few_and_many_rows_are_both_checked),
      cmocka_unit_test(attention_is_checked_too),
      cmocka_unit_test(a_model_that_lifts_a_mask_is_checked_too),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
