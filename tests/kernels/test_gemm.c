#include "tests/kernels/gemm.h"

typedef struct problem {
  lw_dtype dtype;
  size_t rows, runs, run_length, columns;
  bool exact;    // small integers, whose sums are exact
  bool unpacked; // the weights stay a strided matrix
  bool transposed;
  size_t threads;
  bool bf16_dot;
} problem;

static void *random_array(const problem *p, lw_dtype dtype, size_t count) {
  void *data = guarded(lw_dtype_bytes(dtype, count));
  if (p->exact)
    fill_integers(data, dtype, count, -4, 4);
  else
    fill_uniform(data, dtype, count, -1, 1);
  return data;
}

static void run(lw_gemm *product, size_t threads) {
  const lw_cpu cpu = small_cpu();
  lw_plan_gemm(product, &cpu, threads);
  assert_kernel_name(product->plan.tiles->name, "tiles");
  product->scratch = guarded(product->plan.scratch_bytes);
  for (size_t task = 0; task < product->plan.tasks; task++) lw_gemm_task(product, 0, task);
}

// The input is [run][row][run_length].
static void check(problem p) {
  const size_t depth = p.runs * p.run_length;
  const lw_dtype input_dtype = p.bf16_dot ? LW_BF16 : LW_F32;
  const size_t length = p.bf16_dot ? p.run_length / 2 : p.run_length;
  // The spare element misaligns the pairs.
  const char *input =
      (char *)random_array(&p, input_dtype, p.rows * depth + p.bf16_dot) + 2 * p.bf16_dot;
  const lw_matrix w = {random_array(&p, p.dtype, p.columns * depth),
                       p.dtype,
                       p.transposed ? 1 : depth,
                       p.transposed ? p.columns : 1,
                       p.columns,
                       depth};
  float *output = guarded(p.rows * p.columns * sizeof *output);
  lw_gemm product = {.input = (const float *)input,
                     .rows = {.operands = 2},
                     .runs = {.operands = 1},
                     .run_length = length,
                     .part_count = 1,
                     .parts = {{.weights = p.unpacked ? (lw_weights){w, .expand = lw_expand_matrix}
                                           : p.bf16_dot ? bf16_dot_weights(&w, 1)
                                                        : packed_weights(&w, 1),
                                .output_stride = p.columns,
                                .epilogue = {.activation = LW_NO_ACTIVATION, .output = output}}}};
  lw_loops_add(&product.rows, &(lw_loop){p.rows, {length, 1}});
  lw_loops_add(&product.runs, &(lw_loop){p.runs, {p.rows * length}});
  run(&product, 1);
  for (size_t i = 0; i < p.rows * p.columns; i++) {
    double sum = 0, magnitude = 0;
    for (size_t k = 0; k < depth; k++) {
      const size_t at =
          (k / p.run_length * p.rows + i / p.columns) * p.run_length + k % p.run_length;
      const double term =
          (double)lw_load_f32(input, input_dtype, at) *
          lw_load_f32(w.data, w.dtype, i % p.columns * w.column_stride + k * w.depth_stride);
      sum += term;
      magnitude += fabs(term);
    }
    assert_element(output, LW_F32, i, sum, p.exact ? 0 : magnitude * 0x1p-21, "%s %zux%zux%zux%zu",
                   lw_dtype_name(p.dtype), p.rows, p.runs, p.run_length, p.columns);
  }
  if (p.threads) {
    product.parts[0].epilogue.output = guarded(p.rows * p.columns * sizeof *output);
    const size_t alone = product.plan.tasks;
    run(&product, p.threads);
    assert_true(product.plan.tasks > alone);
    assert_memory_equal(output, product.parts[0].epilogue.output,
                        p.rows * p.columns * sizeof *output);
  }
  release_guarded();
}

static void every_tile_is_exact(void **state) {
  (void)state;
  const lw_float_kernels *kernels = lw_float_kernels_for(test_cpu());
  const size_t width = kernels->nr;
  const size_t columns[] = {1, width / 2, width / 2 + 1, width, width + 1, 5 * width - 1};
  for (lw_dtype dtype = LW_F32; dtype <= LW_BF16; dtype++) {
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
  for (lw_dtype dtype = LW_F32; dtype <= LW_BF16; dtype++) {
    check((problem){dtype, 259, 1, 70, 9, .exact = true});
    check((problem){dtype, 13, 2, 131, 150, .exact = true});
    check((problem){dtype, 9, 70, 3, 33, .exact = true});
    check((problem){dtype, 1, 1, 700, 150, .exact = true});
  }
}

static void strided_weights_need_no_packing(void **state) {
  (void)state;
  for (lw_dtype dtype = LW_F32; dtype <= LW_BF16; dtype++) {
    for (int transposed = 0; transposed < 2; transposed++)
      check((problem){dtype, 10, 1, 147, 53, true, true, .transposed = transposed});
  }
}

static void real_data_is_close_with_any_threads(void **state) {
  (void)state;
  for (lw_dtype dtype = LW_F32; dtype <= LW_BF16; dtype++)
    check((problem){dtype, 70, 1, 200, 64, .threads = 16});
}

static void pairs_are_exact(void **state) {
  (void)state;
  if (!lw_cpu_uses(test_cpu(), LW_CPU_AVX512) || !can_run(LW_CPU_BF16)) skip();
  static const size_t columns[] = {1, 16, 17, 32, 33, 159};
  for (size_t rows = 1; rows <= LW_MAX_MR + 1; rows++) {
    for (size_t i = 0; i < LW_COUNT_OF(columns); i++)
      check((problem){LW_BF16, rows, 1, 2 * random_between(1, 20), columns[i], .exact = true,
                      .bf16_dot = true});
  }
  check((problem){LW_BF16, 13, 2, 262, 150, .exact = true, .bf16_dot = true});
  check((problem){LW_BF16, 70, 1, 400, 64, .threads = 16, .bf16_dot = true});
}

int main(void) {
  const struct CMUnitTest tests[] = {cmocka_unit_test(every_tile_is_exact),
                                     cmocka_unit_test(no_depth_gives_zeros),
                                     cmocka_unit_test(blocks_join_up),
                                     cmocka_unit_test(strided_weights_need_no_packing),
                                     cmocka_unit_test(real_data_is_close_with_any_threads),
                                     cmocka_unit_test(pairs_are_exact)};
  return RUN_KERNEL_TESTS(tests, float);
}
