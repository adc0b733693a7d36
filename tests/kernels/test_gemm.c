#include "tests/kernels/gemm.h"

typedef struct problem {
  lw_dtype dtype;
  size_t rows, runs, run_length, columns;
  bool exact;    // small integers, whose sums are exact
  bool unpacked; // the weights stay a strided matrix
  bool transposed;
  size_t threads;
  bool same_types; // or else A is fp32
} problem;

// The family under test.
static const char *family;
static const lw_gemm_kernel *(*kernel_for)(const lw_cpu *cpu);

static void *random_array(const problem *p, lw_dtype dtype, size_t count) {
  void *data = guarded(lw_dtype_bytes(dtype, count));
  if (p->exact)
    fill_integers(data, dtype, count, -4, 4);
  else
    fill_uniform(data, dtype, count, -1, 1);
  return data;
}

static void run(lw_gemm *gemm, size_t threads) {
  const lw_cpu cpu = small_cpu();
  run_gemm(gemm, &cpu, threads);
  const bool by_matrix =
      kernel_for == lw_bf16_kernels_for && lw_bf16_matrix_tier(&cpu) && gemm->plan.m > LW_GEMV_ROWS;
  assert_kernel_name(gemm->plan.kernel->name, by_matrix ? "bf16_matrix" : family);
}

// The input is [run][row][run_length].
static void check(problem p) {
  const size_t depth = p.runs * p.run_length;
  const lw_dtype input_dtype = p.same_types ? p.dtype : LW_F32;
  // The spare element misaligns pairs.
  const char *input =
      (char *)random_array(&p, input_dtype, p.rows * depth + 1) + lw_dtype_size(input_dtype);
  const lw_weights w = {.data = random_array(&p, p.dtype, p.columns * depth),
                        p.dtype,
                        p.columns,
                        depth,
                        .n_stride = p.transposed ? 1 : depth,
                        .k_stride = p.transposed ? p.columns : 1};
  lw_gemm gemm = plain_gemm(input, input_dtype, &unquantized, p.rows,
                            p.unpacked ? w : packed_floats(kernel_for(test_cpu()), &w, 1));
  const float *output = gemm.parts[0].epilogue.output;
  gemm.rows = gemm.runs = (lw_loops){.operands = 2};
  gemm.run_length = p.run_length;
  lw_loops_add(&gemm.rows, &(lw_loop){p.rows, {p.run_length, 1}});
  lw_loops_add(&gemm.runs, &(lw_loop){p.runs, {p.rows * p.run_length}});
  run(&gemm, 1);
  for (size_t i = 0; i < p.rows * p.columns; i++) {
    double sum = 0, magnitude = 0;
    for (size_t k = 0; k < depth; k++) {
      const size_t at =
          (k / p.run_length * p.rows + i / p.columns) * p.run_length + k % p.run_length;
      const double term = (double)lw_load_f32(input, input_dtype, at) *
                          lw_load_f32(w.data, w.dtype, i % p.columns * w.n_stride + k * w.k_stride);
      sum += term;
      magnitude += fabs(term);
    }
    assert_element(output, LW_F32, i, sum, p.exact ? 0 : magnitude * 0x1p-21, "%s %zux%zux%zux%zu",
                   lw_dtype_name(p.dtype), p.rows, p.runs, p.run_length, p.columns);
  }
  if (p.threads) {
    gemm.parts[0].epilogue.output = guarded(p.rows * p.columns * sizeof *output);
    const size_t alone = gemm.plan.tasks;
    run(&gemm, p.threads);
    assert_true(gemm.plan.tasks > alone);
    assert_memory_equal(output, gemm.parts[0].epilogue.output, p.rows * p.columns * sizeof *output);
  }
  release_guarded();
}

static void every_tile_is_exact(void **state) {
  (void)state;
  const lw_gemm_kernel *kernels = lw_float_kernels_for(test_cpu());
  const size_t width = kernels->nr;
  const size_t columns[] = {1, width / 2, width / 2 + 1, width, width + 1, 5 * width - 1};
  FOR_EACH_FLOAT (dtype) {
    for (size_t rows = 1; rows <= kernels->mr + 1; rows++) {
      for (size_t i = 0; i < LW_COUNT_OF(columns); i++)
        check((problem){dtype, rows, 1, random_between(1, 20), columns[i], .exact = true});
    }
  }
}

static void no_depth_gives_zeros(void **state) {
  (void)state;
  check((problem){LW_F32, 7, 1, 0, 19, .exact = true});
  check((problem){LW_F16, 70, 0, 3, 19, .exact = true, .unpacked = true});
}

static void blocks_join_up(void **state) {
  (void)state;
  FOR_EACH_FLOAT (dtype) {
    check((problem){dtype, 259, 1, 70, 9, .exact = true});
    check((problem){dtype, 13, 2, 131, 150, .exact = true});
    check((problem){dtype, 9, 70, 3, 33, .exact = true});
    check((problem){dtype, 1, 1, 700, 150, .exact = true});
  }
}

static void strided_weights_need_no_packing(void **state) {
  (void)state;
  FOR_EACH_FLOAT (dtype) {
    for (int transposed = 0; transposed < 2; transposed++)
      check((problem){dtype, 10, 1, 147, 53, true, true, .transposed = transposed});
  }
}

static void a_is_upcast_once(void **state) {
  (void)state;
  FOR_EACH_FLOAT (dtype) {
    check((problem){dtype, 1, 1, 37, 20, .exact = true, .same_types = true});
    check((problem){dtype, 300, 1, 150, 40, .exact = true, .threads = 5, .same_types = true});
  }
}

static void real_data_is_close_with_any_threads(void **state) {
  (void)state;
  FOR_EACH_FLOAT (dtype) check((problem){dtype, 70, 1, 200, 64, .threads = 16});
}

static void bf16_dot_products_are_exact(void **state) {
  (void)state;
  static const size_t columns[] = {1, 16, 17, 32, 33, 159};
  for (size_t rows = 1; rows <= 13; rows++) {
    for (size_t i = 0; i < LW_COUNT_OF(columns); i++)
      check((problem){LW_BF16, rows, 1, 2 * random_between(1, 20), columns[i], .exact = true,
                      .same_types = true});
  }
  check((problem){LW_BF16, 13, 2, 262, 150, .exact = true, .same_types = true});
  check((problem){LW_BF16, 9, 70, 2, 33, .exact = true, .same_types = true});
  check((problem){LW_BF16, 259, 3, 6, 9, .exact = true, .same_types = true});
  check((problem){LW_BF16, 7, 1, 0, 19, .exact = true, .same_types = true});
  check((problem){LW_BF16, 70, 1, 400, 64, .threads = 16, .same_types = true});
}

static void fp16_products_are_exact(void **state) {
  (void)state;
  static const size_t columns[] = {1, 8, 9, 16, 17, 33, 79};
  for (size_t rows = 1; rows <= 6; rows++) {
    for (size_t i = 0; i < 3 * LW_COUNT_OF(columns); i++)
      check((problem){LW_F16, rows, 1, random_between(0, 20), columns[i / 3], .exact = true,
                      .unpacked = i % 3 > 0, .transposed = i % 3 > 1, .same_types = true});
  }
  for (int i = 0; i < 3; i++) {
    check((problem){LW_F16, 13, 2, 131, 150, true, i > 0, i > 1, .same_types = true});
    check((problem){LW_F16, 9, 70, 3, 33, true, i > 0, i > 1, .same_types = true});
  }
  check((problem){LW_F16, 270, 1, 200, 33, .threads = 16, .same_types = true});
}

static void fp16_pairs_are_exact(void **state) {
  (void)state;
  static const size_t columns[] = {1, 15, 16, 17, 79};
  for (size_t rows = 1; rows <= LW_GEMV_ROWS; rows++) {
    for (size_t i = 0; i < LW_COUNT_OF(columns); i++)
      check((problem){LW_F16, rows, 1 + i % 2, 2 * random_between(0, 20), columns[i], .exact = true,
                      .same_types = true});
  }
  check((problem){LW_F16, 3, 2, 2062, 50, .exact = true, .same_types = true});
  check((problem){LW_F16, 4, 1, 400, 300, .threads = 16, .same_types = true});
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(every_tile_is_exact), cmocka_unit_test(no_depth_gives_zeros),
      cmocka_unit_test(blocks_join_up),      cmocka_unit_test(strided_weights_need_no_packing),
      cmocka_unit_test(a_is_upcast_once),    cmocka_unit_test(real_data_is_close_with_any_threads)};
  const struct CMUnitTest bf16_tests[] = {cmocka_unit_test(bf16_dot_products_are_exact)};
  family = "float", kernel_for = lw_float_kernels_for;
  int failed = RUN_KERNEL_TESTS(tests, float);
  const struct CMUnitTest f16_tests[] = {cmocka_unit_test(fp16_products_are_exact)};
  family = "f16";
  failed |= RUN_KERNEL_TESTS(f16_tests, f16);
  const struct CMUnitTest pair_tests[] = {cmocka_unit_test(fp16_pairs_are_exact)};
  family = "f16_pairs", kernel_for = lw_f16_pairs_kernels_for;
  failed |= RUN_KERNEL_TESTS(pair_tests, f16_pairs);
  family = "bf16", kernel_for = lw_bf16_kernels_for;
  return failed | RUN_KERNEL_TESTS(bf16_tests, bf16);
}
