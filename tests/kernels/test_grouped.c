// Grouped GEMMs in each family, on small integers, whose sums are exact.
#include "base/attrs.h"
#include "simd/gemm/grouped.h"
#include "tests/kernels/gemm.h"

enum { GROUPS = 7, UNGROUPED = 2, N = 75, K = 64 };

static lw_gemm_family family;

static lw_weights pack_all(const lw_quant *a, const lw_tensor *values) {
  const lw_gemm_kernel *kernel = lw_gemm_kernel_for(family, test_cpu());
  const lw_quant by_row = {LW_QUANT_STATIC, LW_I8, LW_F32, .levels = 1, .row_group = 1};
  const lw_quant *b = values->dtype == LW_I8 ? &by_row : &unquantized;
  return packed(lw_lay_out_weights(kernel, a, b, values->dtype, N, K), a, GROUPS, values, NULL,
                NULL);
}

static void check(const int32_t *heights, size_t threads) {
  const bool is_quantized = family == LW_GEMM_weight_only || family == LW_GEMM_integer;
  const lw_dtype dtype = family == LW_GEMM_bf16 ? LW_BF16 : LW_F32;
  const lw_tensor ends = GUARDED_TENSOR(LW_I32, GROUPS);
  int32_t *end = ends.data;
  size_t active = 0;
  for (size_t i = 0; i < GROUPS; i++) {
    end[i] = heights[i] + (i ? end[i - 1] : 0);
    active += heights[i] > 0;
  }
  const size_t m = (size_t)end[GROUPS - 1] + UNGROUPED;

  // With a 127 in each row, a dynamic scale is one.
  const lw_tensor x = GUARDED_TENSOR(dtype, m, K);
  fill_integers(x.data, dtype, m * K, -4, 4);
  for (size_t row = 0; row < m; row++) lw_store_f32(x.data, dtype, row * K + row % K, 127);
  const lw_tensor values = GUARDED_TENSOR(is_quantized ? LW_I8 : dtype, GROUPS * N, K);
  float *weights = guarded(sizeof(float) * GROUPS * N * K);
  for (size_t i = 0; i < (size_t)GROUPS * N * K; i++) {
    weights[i] = (float)random_between(-100, 100);
    if (is_quantized)
      ((int8_t *)values.data)[i] = (int8_t)weights[i];
    else
      lw_store_f32(values.data, dtype, i, weights[i]);
  }

  const lw_attrs symmetric = {.fn = LW_SCALE_SYMMETRIC, .quantize = {.min = -127, .max = 127}};
  const lw_quant dynamic = {LW_QUANT_DYNAMIC, LW_I8,      .row_group = 1,
                            .min = -127,      .max = 127, .choose_scale = &symmetric};
  const lw_quant a = family == LW_GEMM_integer ? dynamic : unquantized;
  const lw_weights b = pack_all(&a, &values);
  assert_kernel_name(b.kernel->name, lw_gemm_family_name(family));
  lw_grouped_gemm grouped = {.gemm = plain_gemm(x.data, dtype, &a, m, b),
                             .m = m,
                             .groups = GROUPS,
                             .a_stride = K,
                             .b_stride = b.panels * b.panel_bytes};
  const lw_cpu cpu = small_cpu();
  lw_plan_grouped_gemm(&grouped, &cpu, threads);
  assert_int_equal(
      lw_run_grouped_gemm(&grouped, &ends, serial_pool(threads), guarded(grouped.scratch_bytes)),
      active);

  for (size_t row = 0, group = 0; row < m; row++) {
    while (group < GROUPS && row >= (size_t)end[group]) group++;
    for (size_t column = 0; column < N; column++) {
      double sum = 0;
      for (size_t k = 0; group < GROUPS && k < K; k++)
        sum += lw_load_f32(x.data, dtype, row * K + k) * weights[(group * N + column) * K + k];
      assert_element(grouped.gemm.parts[0].epilogue.output, LW_F32, row * N + column, sum, 0,
                     "row %zu, of group %zu", row, group);
    }
  }
  release_guarded();
}

static void groups_of_any_height_are_exact(void **state) {
  (void)state;
  static const int32_t heights[][GROUPS] = {
      {0}, {0, 1}, {1, 2, 3, 4, 5, 0, 13}, {0, 0, LW_MAX_MC + 1, 0, 3, 40}};
  for (size_t i = 0; i < LW_COUNT_OF(heights); i++) check(heights[i], 1 + i);
}

int main(void) {
  const struct CMUnitTest tests[] = {cmocka_unit_test(groups_of_any_height_are_exact)};
  family = LW_GEMM_float;
  int failed = RUN_KERNEL_TESTS(tests, float);
  family = LW_GEMM_bf16;
  failed |= RUN_KERNEL_TESTS(tests, bf16);
  family = LW_GEMM_weight_only;
  failed |= RUN_KERNEL_TESTS(tests, weight_only);
  family = LW_GEMM_integer;
  return failed | RUN_KERNEL_TESTS(tests, integer);
}
