// One row of float activations times quantized weights. Each result must be as close to float64 as
// a sum in fp32 is, however unlike the activations' magnitudes are.
#include "base/quantized_values.h"
#include "tests/kernels/gemm.h"

typedef struct problem {
  lw_dtype format;
  bool has_zero;
  size_t n, k, group;
  lw_tensor input, values, scales, zeros;
} problem;

static const struct {
  lw_dtype format;
  bool has_zero;
} kinds[] = {{LW_I4, false},       {LW_I4, true},       {LW_I5, false}, {LW_I5, true},
             {LW_I6, false},       {LW_I6, true},       {LW_I8, false}, {LW_I8, true},
             {LW_FP6_E2M3, false}, {LW_FP6_E3M2, false}};

static void fill_bytes(const lw_tensor *tensor, bool sparse) {
  for (size_t i = 0; i < lw_tensor_bytes(tensor); i++)
    ((uint8_t *)tensor->data)[i] = sparse && random_bits() % 8 ? 0 : (uint8_t)random_bits();
}

// With few weights that are not zero, a small activation is often all that a result has.
static problem random_problem(size_t kind, lw_dtype dtype, size_t k, size_t group, bool sparse) {
  problem p = {kinds[kind].format, kinds[kind].has_zero, 19, k, .group = group};
  const size_t groups = lw_divide_up(k, group);
  p.input = GUARDED_TENSOR(dtype, 1, k);
  p.values = GUARDED_TENSOR(p.format, p.n, k);
  p.scales = GUARDED_TENSOR(LW_F32, p.n, groups);
  p.zeros = GUARDED_TENSOR(LW_I8, p.n, groups);
  fill_uniform(p.input.data, dtype, k, -1, 1);
  fill_bytes(&p.values, sparse);
  fill_bytes(&p.zeros, sparse);
  fill_uniform(p.scales.data, LW_F32, p.n * groups, 0.5F, 1);
  return p;
}

static const float *multiply(const problem *p) {
  const lw_quant quant = {LW_QUANT_STATIC, p->format,      LW_F32,           p->has_zero,
                          .levels = 1,     .row_group = 1, .group = p->group};
  const lw_weights b =
      packed(lw_lay_out_weights(lw_weight_only_kernels_for(test_cpu()), &unquantized, &quant,
                                p->format, p->n, p->k),
             &unquantized, 1, &p->values, &p->scales, p->has_zero ? &p->zeros : NULL);
  lw_gemm gemm = plain_gemm(p->input.data, p->input.dtype, &unquantized, 1, b);
  run_gemm(&gemm, test_cpu(), 1);
  assert_kernel_name(gemm.plan.kernel->name, "weight_only");
  return gemm.parts[0].epilogue.output;
}

static void check(const problem *p) {
  const float *output = multiply(p);
  for (size_t column = 0; column < p->n; column++) {
    double sum = 0, mass = 0;
    for (size_t k = 0; k < p->k; k++) {
      const size_t block = column * lw_divide_up(p->k, p->group) + k / p->group;
      const double zero = p->has_zero ? lw_load_number(p->zeros.data, LW_I8, block) : 0;
      const double term = (lw_load_number(p->values.data, p->format, column * p->k + k) - zero) *
                          lw_load_f32(p->scales.data, LW_F32, block) *
                          lw_load_f32(p->input.data, p->input.dtype, k);
      sum += term;
      mass += fabs(term);
    }
    assert_element(output, LW_F32, column, sum, 0x1p-21 * mass, "%s, K of %zu in groups of %zu",
                   lw_dtype_name(p->format), p->k, p->group);
  }
  release_guarded();
}

static void any_groups_are_close(void **state) {
  (void)state;
  static const size_t shapes[][2] = {{1, 1},    {16, 16}, {33, 16},   {64, 32},    {50, 7},
                                     {100, 48}, {80, 80}, {256, 128}, {1100, 1100}};
  for (size_t kind = 0; kind < LW_COUNT_OF(kinds); kind++) {
    for (size_t i = 0; i < LW_COUNT_OF(shapes); i++) {
      const problem p =
          random_problem(kind, float_dtypes[(kind + i) % 3], shapes[i][0], shapes[i][1], false);
      check(&p);
    }
  }
}

// From a few powers of two apart, to more than limbs are worth.
static void small_activations_survive_beside_large_ones(void **state) {
  (void)state;
  for (size_t kind = 0; kind < LW_COUNT_OF(kinds); kind++) {
    for (int spread = 4; spread <= 64; spread += 6) {
      const problem p = random_problem(kind, LW_F32, 40, 32, true);
      float *x = p.input.data;
      for (size_t k = 0; k < p.k; k++) x[k] = ldexpf(x[k] / 3, random_between(-spread, spread) / 2);
      check(&p);
    }
  }
}

static void extreme_activations_are_close(void **state) {
  (void)state;
  static const float values[] = {0,        0x1.FFFFFEp0F, -0x1.FFFFFEp0F, 0x1p100F, 0x1p110F,
                                 0x1p-90F, INFINITY,      -INFINITY,      NAN};
  for (size_t kind = 0; kind < LW_COUNT_OF(kinds); kind++) {
    for (size_t i = 0; i < 2 * LW_COUNT_OF(values); i++) {
      const problem p = random_problem(kind, LW_F32, 70, 32, false);
      for (size_t k = 33; k < (i % 2 ? p.k : 34); k++) ((float *)p.input.data)[k] = values[i / 2];
      check(&p);
    }
  }
}

// Tells which way the row went: 127 * 2^-30 is lost beside 127 in fp32, but has a limb of its own.
static void only_limbs_are_multiplied_exactly(void **state) {
  (void)state;
  size_t int8 = 0;
  while (kinds[int8].format != LW_I8) int8++;
  const problem p = random_problem(int8, LW_F32, 16, 16, false);
  memset(p.values.data, 127, lw_tensor_bytes(&p.values));
  fill_integers(p.scales.data, LW_F32, p.n, 1, 1);
  memcpy(p.input.data, (float[16]){[0] = 1, [4] = 0x1p-30F, [8] = -1}, 16 * sizeof(float));
  const bool has_limbs = lw_cpu_uses(test_cpu(), LW_CPU_DOT);
  assert_element(multiply(&p), LW_F32, 0, has_limbs ? 127 * 0x1p-30 : 0, 0, "one column");
}

int main(void) {
  const struct CMUnitTest tests[] = {cmocka_unit_test(any_groups_are_close),
                                     cmocka_unit_test(small_activations_survive_beside_large_ones),
                                     cmocka_unit_test(extreme_activations_are_close),
                                     cmocka_unit_test(only_limbs_are_multiplied_exactly)};
  return RUN_KERNEL_TESTS(tests, weight_only);
}
