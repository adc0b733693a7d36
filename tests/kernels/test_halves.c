// The rounding and the special values of the GEMM kernels that take A in fp16 or bf16.
#include "base/subnormals.h"
#include "tests/kernels/gemm.h"

typedef struct operands {
  lw_tensor a, b; // [row][k] and [column][k]
} operands;

static operands random_operands(lw_dtype dtype, size_t m, size_t n, size_t k, float low) {
  const operands o = {GUARDED_TENSOR(dtype, m, k), GUARDED_TENSOR(dtype, n, k)};
  fill_uniform(o.a.data, dtype, m * k, low, 1);
  fill_uniform(o.b.data, dtype, n * k, low, 1);
  return o;
}

// Without a packer, B stays a strided matrix.
static lw_gemm multiply(const operands *o, const lw_gemm_kernel *packer, const lw_cpu *cpu) {
  const lw_weights b = {.data = o->b.data, o->b.dtype, o->b.dims[0], o->b.dims[1], o->b.dims[1], 1};
  lw_gemm gemm = plain_gemm(o->a.data, o->a.dtype, &unquantized, o->a.dims[0],
                            packer ? packed_floats(packer, &b, 1) : b);
  run_gemm(&gemm, cpu, 1);
  return gemm;
}

// To within `error` of the sum of the terms' magnitudes.
static void assert_product(const operands *o, const lw_gemm *gemm, double error) {
  const size_t n = gemm->plan.n, depth = gemm->plan.k;
  for (size_t i = 0; i < gemm->plan.m * n; i++) {
    double sum = 0, mass = 0;
    for (size_t k = 0; k < depth; k++) {
      const double term = (double)lw_load_f32(o->a.data, o->a.dtype, i / n * depth + k) *
                          lw_load_f32(o->b.data, o->b.dtype, i % n * depth + k);
      sum += term;
      mass += fabs(term);
    }
    assert_element(gemm->parts[0].epilogue.output, LW_F32, i, sum, error * mass, "%zu x %zu x %zu",
                   gemm->plan.m, n, depth);
  }
}

static void fp16_has_the_float_kernels_bits(void **state) {
  (void)state;
  static const size_t rows[] = {1, 5, 23};
  for (size_t i = 0; i < 2 * LW_COUNT_OF(rows); i++) {
    const operands o = random_operands(LW_F16, rows[i / 2], 19, 1301, -1);
    lw_cpu upcasting = *test_cpu();
    upcasting.use &= ~(lw_features)LW_CPU_FHM;
    const lw_gemm_kernel *packer = i % 2 ? lw_float_kernels_for(test_cpu()) : NULL;
    const lw_gemm own = multiply(&o, packer, test_cpu()), plain = multiply(&o, packer, &upcasting);
    assert_kernel_name(own.plan.kernel->name, "f16");
    assert_ptr_equal(plain.plan.kernel, lw_float_kernels_for(&upcasting));
    assert_product(&o, &own, 0x1p-21);
    assert_memory_equal(own.parts[0].epilogue.output, plain.parts[0].epilogue.output,
                        own.plan.m * own.plan.n * sizeof(float));
    release_guarded();
  }
}

// Even if the caller has set Arm's FZ16.
static void fp16_subnormals_are_kept(void **state) {
  (void)state;
  const operands o = random_operands(LW_F16, 6, 17, 9, 0);
  fill_uniform(o.a.data, LW_F16, lw_tensor_count(&o.a), 0x1p-24F, 0x1p-15F);
  fill_uniform(o.b.data, LW_F16, lw_tensor_count(&o.b), 0x1p-24F, 0x1p-15F);
  const uint64_t mode = lw_flush_subnormals(), fz16 = 1 << 19;
  lw_set_float_mode(mode | fz16);
  const lw_gemm gemm = multiply(&o, lw_float_kernels_for(test_cpu()), test_cpu());
  lw_set_float_mode(mode);
  assert_kernel_name(gemm.plan.kernel->name, "f16");
  assert_product(&o, &gemm, 0x1p-22);
}

static lw_gemm multiply_bf16(const operands *o) {
  const lw_gemm gemm = multiply(o, lw_bf16_kernels_for(test_cpu()), test_cpu());
  const bool by_matrix = gemm.plan.m > LW_GEMV_ROWS && lw_bf16_matrix_tier(test_cpu());
  assert_kernel_name(gemm.plan.kernel->name, by_matrix ? "bf16_matrix" : "bf16");
  return gemm;
}

// Terms of one sign would show a biased rounding. A bf16 result is itself rounded to 2^-8.
static void bf16_is_accumulated_in_fp32(void **state) {
  (void)state;
  for (int i = 0; i < 4; i++) {
    const operands o = random_operands(LW_BF16, i % 2 ? 7 : 1, 9, 4096, i < 2 ? 0 : -1);
    const lw_gemm gemm = multiply_bf16(&o);
    assert_product(&o, &gemm, i < 2 ? 0x1p-17 : 0x1p-21);
  }
}

// Whatever lies next to the end of K, in the next row, the next column or the last pair.
static void bf16_special_values_stay_in_their_sums(void **state) {
  (void)state;
  static const float specials[] = {INFINITY, -INFINITY, NAN};
  for (size_t depth = 2; depth <= 8; depth += 2) {
    for (size_t i = 0; i < 6 * depth; i++) {
      const operands o = random_operands(LW_BF16, i % 2 ? 7 : 3, 18, depth, 0.5F);
      lw_store_f32(o.a.data, LW_BF16, depth + i / 6, specials[i % 3]);
      lw_store_f32(o.b.data, LW_BF16, 17 * depth - 1 - i / 6, specials[i / 2 % 3]);
      const lw_gemm gemm = multiply_bf16(&o);
      assert_product(&o, &gemm, 0x1p-21);
      release_guarded();
    }
  }
}

int main(void) {
  const struct CMUnitTest f16_tests[] = {cmocka_unit_test(fp16_has_the_float_kernels_bits),
                                         cmocka_unit_test(fp16_subnormals_are_kept)};
  const struct CMUnitTest bf16_tests[] = {cmocka_unit_test(bf16_is_accumulated_in_fp32),
                                          cmocka_unit_test(bf16_special_values_stay_in_their_sums)};
  return RUN_KERNEL_TESTS(f16_tests, f16) | RUN_KERNEL_TESTS(bf16_tests, bf16);
}
