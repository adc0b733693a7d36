// The AMX microkernels' own edges: tiles of 16, steps of 64 bytes, and padding. bf16 is checked
// against float64. The int8 ones must give the bits of the VNNI kernels, from the same panels.
#include "base/attrs.h"
#include "simd/gemm/qpanels.h"
#include "tests/kernels/gemm.h"

// A is [run][row][run_length + gap].
typedef struct shape {
  size_t m, n, runs, run_length;
  size_t gap;
  bool scattered; // the runs meet every other run of B, from the last backwards
} shape;

static size_t b_depth(shape s) { return s.runs * s.run_length * (s.scattered ? 2 : 1); }
static size_t a_count(shape s) { return s.runs * s.m * (s.run_length + s.gap) - s.gap; }

static lw_gemm gemm_of(shape s, const void *a, lw_dtype dtype, const lw_quant *quant,
                       lw_weights b) {
  const ptrdiff_t length = (ptrdiff_t)s.run_length, stride = length + (ptrdiff_t)s.gap;
  lw_gemm gemm = plain_gemm(a, dtype, quant, s.m, b);
  gemm.rows = gemm.runs = (lw_loops){.operands = 2};
  gemm.run_length = s.run_length;
  gemm.scattered = s.scattered;
  gemm.first_k = (ptrdiff_t)b.k - length;
  lw_loops_add(&gemm.rows, &(lw_loop){s.m, {stride, 1}});
  lw_loops_add(&gemm.runs,
               &(lw_loop){s.runs, {(ptrdiff_t)s.m * stride, s.scattered ? -2 * length : length}});
  return gemm;
}

// Runs it again, to outputs of its own, which must have the same bits.
static lw_gemm assert_same_on(const lw_gemm *gemm, const lw_cpu *cpu, size_t threads) {
  lw_gemm again = *gemm;
  const size_t m = gemm->plan.m;
  for (size_t i = 0; i < gemm->part_count; i++) again.parts[i] = plain_part(gemm->parts[i].b, m);
  run_gemm(&again, cpu, threads);
  for (size_t i = 0; i < gemm->part_count; i++)
    assert_memory_equal(gemm->parts[i].epilogue.output, again.parts[i].epilogue.output,
                        m * gemm->parts[i].b.n * sizeof(float));
  return again;
}

// Every height, with each width and depth in turn. Lengths are multiples of `unit`.
static shape nth_shape(size_t i, size_t unit) {
  static const size_t widths[] = {1, 16, 17, 32, 33, 48, 49};
  static const size_t bytes[] = {4, 16, 60, 64, 68, 124, 128, 132, 200, 16, 48};
  const size_t length = bytes[i % LW_COUNT_OF(bytes)] / unit - (unit == 1 ? i % 4 : 0);
  return (shape){LW_GEMV_ROWS + 1 + i, widths[i % LW_COUNT_OF(widths)], 1, length, .gap = i % 3};
}

enum { SHAPES = 64 }; // each height of a last tile, twice

// bf16.

typedef struct bf16_operands {
  uint16_t *a, *b;
} bf16_operands;

static bf16_operands whole_numbers(shape s) {
  const bf16_operands o = {guarded(2 * a_count(s)), guarded(2 * s.n * b_depth(s))};
  for (size_t i = 0; i < s.runs * s.m; i++) // the gaps stay NaN
    fill_integers(o.a + i * (s.run_length + s.gap), LW_BF16, s.run_length, -4, 4);
  fill_integers(o.b, LW_BF16, s.n * b_depth(s), -4, 4);
  return o;
}

static double flushed(const uint16_t *values, size_t index) {
  const float x = lw_load_f32(values, LW_BF16, (ptrdiff_t)index);
  return fpclassify(x) == FP_SUBNORMAL ? 0 : x;
}

static void check_bf16(shape s, bf16_operands o, double tolerance) {
  const size_t depth = b_depth(s);
  const lw_weights b = packed_floats(lw_bf16_kernels_for(test_cpu()),
                                     &(lw_weights){.data = o.b, LW_BF16, s.n, depth}, 1);
  lw_gemm gemm = gemm_of(s, o.a, LW_BF16, &unquantized, b);
  const lw_cpu cpu = s.m % 2 ? small_cpu() : *test_cpu();
  run_gemm(&gemm, &cpu, 1);
  assert_kernel_name(gemm.plan.kernel->name, "bf16_matrix");
  for (size_t i = 0; i < s.m * s.n; i++) {
    double sum = 0, magnitude = 0;
    for (size_t run = 0; run < s.runs; run++) {
      const size_t in_a = (run * s.m + i / s.n) * (s.run_length + s.gap);
      const size_t in_b =
          i % s.n * depth + (s.scattered ? 2 * (s.runs - run) - 1 : run) * s.run_length;
      for (size_t k = 0; k < s.run_length; k++) {
        const double term = flushed(o.a, in_a + k) * flushed(o.b, in_b + k);
        sum += term;
        magnitude += fabs(term);
      }
    }
    assert_element(gemm.parts[0].epilogue.output, LW_F32, i, sum, tolerance * magnitude,
                   "%zu x %zu x %zu runs of %zu", s.m, s.n, s.runs, s.run_length);
  }
  if (tolerance) assert_true(assert_same_on(&gemm, &cpu, 16).plan.tasks > 1);
  release_guarded();
}

static void every_bf16_tile_is_exact(void **state) {
  (void)state;
  for (size_t i = 0; i < SHAPES; i++)
    check_bf16(nth_shape(i, 2), whole_numbers(nth_shape(i, 2)), 0);
}

static void bf16_runs_and_blocks_join_up(void **state) {
  (void)state;
  static const shape shapes[] = {
      {33, 17, 9, 6, 1, false},  {18, 33, 70, 2, 0, false}, {7, 40, 3, 34, 3, false},
      {6, 9, 2, 430, 0, false},  {33, 17, 4, 6, 1, true},   {41, 33, 3, 32, 0, true},
      {35, 20, 2, 70, 2, true},  {8, 3, 1, 34, 0, true},    {261, 3, 1, 36, 0, false},
      {5, 330, 1, 34, 0, false}, {9, 20, 1, 0, 0, false},   {9, 20, 0, 6, 0, true}};
  for (size_t i = 0; i < LW_COUNT_OF(shapes); i++)
    check_bf16(shapes[i], whole_numbers(shapes[i]), 0);
}

static void real_bf16_is_close_with_any_threads(void **state) {
  (void)state;
  const shape s = {71, 100, 1, 210, 0, false};
  const bf16_operands o = whole_numbers(s);
  fill_uniform(o.a, LW_BF16, a_count(s), -1, 1);
  fill_uniform(o.b, LW_BF16, s.n * b_depth(s), -1, 1);
  check_bf16(s, o, 0x1p-21);
}

// They lie where a last step would reach if it ran on: in the next run, row or panel.
static void infinities_and_nan_spoil_only_their_own_sums(void **state) {
  (void)state;
  for (size_t i = 0; i < 16; i++) {
    const shape s = {18 + i % 2, 35, 2, i & 2 ? 6 : 38, 0, i & 4};
    const bf16_operands o = whole_numbers(s);
    const float poison = i & 8 ? NAN : INFINITY;
    lw_store_f32(o.a, LW_BF16, (ptrdiff_t)((s.m + 3) * s.run_length), poison);
    lw_store_f32(o.a, LW_BF16, (ptrdiff_t)(17 * s.run_length), poison);
    for (size_t column = 1; column < s.n; column += 31) {
      lw_store_f32(o.b, LW_BF16, (ptrdiff_t)(column * b_depth(s)), poison);
      lw_store_f32(o.b, LW_BF16, (ptrdiff_t)((column + 1) * b_depth(s) + 2 * s.run_length - 1),
                   poison);
      lw_store_f32(o.b, LW_BF16, (ptrdiff_t)((column + 2) * b_depth(s) + b_depth(s) / 2), poison);
    }
    check_bf16(s, o, 0);
  }
}

static void subnormals_count_as_zero(void **state) {
  (void)state;
  const shape s = {5, 3, 1, 2, 0, false};
  const bf16_operands o = whole_numbers(s);
  for (size_t i = 0; i < a_count(s); i++)
    lw_store_f32(o.a, LW_BF16, (ptrdiff_t)i, i % 2 ? 0x1p-126F : 0x1p-127F);
  for (size_t i = 0; i < s.n * b_depth(s); i++) lw_store_f32(o.b, LW_BF16, (ptrdiff_t)i, 0x1p100F);
  check_bf16(s, o, 0);
}

// int8.

// `fill` is every byte, unless it is zero.
static void *some_bytes(size_t count, int fill) {
  uint8_t *bytes = guarded(count);
  for (size_t i = 0; i < count; i++) bytes[i] = (uint8_t)(fill ? (uint32_t)fill : random_bits());
  return bytes;
}

// Returns the tasks that 16 threads get.
static size_t assert_as_vnni(lw_gemm *gemm, const char *family) {
  const lw_cpu cpu = lw_loops_count(&gemm->rows) % 2 ? small_cpu() : *test_cpu();
  lw_cpu without = cpu;
  without.use &= ~(lw_features)LW_CPU_AMX;
  run_gemm(gemm, &cpu, 1);
  assert_kernel_name(gemm->plan.kernel->name, family);
  assert_non_null(strstr(assert_same_on(gemm, &without, 1).plan.kernel->name, "avx512vnni"));
  const size_t tasks = gemm->part_count > 1 ? assert_same_on(gemm, &cpu, 16).plan.tasks : 0;
  release_guarded();
  return tasks;
}

static void check_static(shape s, int32_t zero, int a_fill, int b_fill) {
  const lw_quant a = {LW_QUANT_STATIC, LW_I8, .zero = zero, .levels = 1};
  const lw_tensor values = {.data = some_bytes(s.n * b_depth(s), b_fill), LW_I8};
  const lw_weights b =
      lw_lay_out_weights(lw_static_int8_kernels_for(test_cpu()), &a, &a, LW_I8, s.n, b_depth(s));
  lw_gemm gemm =
      gemm_of(s, some_bytes(a_count(s), a_fill), LW_I8, &a, packed(b, &a, 1, &values, NULL, NULL));
  assert_as_vnni(&gemm, "static_matrix");
}

static void static_sums_are_exact(void **state) {
  (void)state;
  for (size_t i = 0; i < SHAPES; i++) {
    shape s = nth_shape(i, 1);
    s.runs += i % 5 / 2;
    check_static(s, random_between(-128, 127), 0, 0);
  }
  check_static((shape){37, 20, 49, 3, 1, false}, 5, 0, 0);
  check_static((shape){261, 3, 1, 70, 0, false}, 0, 0, 0);
  check_static((shape){5, 330, 1, 70, 0, false}, -9, 0, 0);
  for (int i = 0; i < 4; i++) {
    const int value = i & 1 ? INT8_MIN : INT8_MAX;
    check_static((shape){6, 2, 1, LW_MAX_STATIC_K, 0, false}, -1 - value, value,
                 i & 2 ? INT8_MIN : INT8_MAX);
  }
}

typedef struct scheme {
  lw_dtype format;
  size_t group; // or zero for all of K
  bool has_zero;
  size_t a_group;
  int fill; // for B; and unless it is zero, A is all -1
} scheme;

static lw_weights quantized_weights(scheme q, const lw_quant *a, size_t n, size_t k) {
  const size_t groups = q.group ? lw_divide_up(k, q.group) : 1;
  const lw_tensor values = {.data = some_bytes(lw_dtype_bytes(q.format, n * k), q.fill), q.format};
  const lw_tensor scales = GUARDED_TENSOR(float_dtypes[random_bits() % 3], n, groups);
  const lw_tensor zeros = {.data = some_bytes(n * groups, 0), LW_I8};
  fill_uniform(scales.data, scales.dtype, n * groups, -0.02F, 0.05F);
  const lw_quant quant = {LW_QUANT_STATIC, q.format,       scales.dtype,    q.has_zero,
                          .levels = 1,     .row_group = 1, .group = q.group};
  return packed(lw_lay_out_weights(lw_integer_kernels_for(test_cpu()), a, &quant, q.format, n, k),
                a, 1, &values, &scales, q.has_zero ? &zeros : NULL);
}

static size_t check_dynamic(shape s, scheme q, size_t parts, const char *family) {
  const lw_dtype dtype = float_dtypes[s.m % 3];
  const lw_attrs attrs = {.fn = LW_SCALE_ASYMMETRIC, .quantize = {.min = -128, .max = 127}};
  lw_quant a = {LW_QUANT_DYNAMIC, LW_I8, .row_group = 1, .group = q.a_group};
  if (!q.a_group) a.min = -128, a.max = 127, a.choose_scale = &attrs;
  void *input = guarded(lw_dtype_bytes(dtype, a_count(s)));
  fill_uniform(input, dtype, a_count(s), -1, q.fill ? -1 : 2);
  lw_gemm gemm = gemm_of(s, input, dtype, &a, quantized_weights(q, &a, s.n, s.run_length));
  for (; gemm.part_count < parts; gemm.part_count++)
    gemm.parts[gemm.part_count] = plain_part(quantized_weights(q, &a, s.n, s.run_length), s.m);
  gemm.gated = parts == 2;
  return assert_as_vnni(&gemm, family);
}

static void one_sum_has_the_bits_of_vnni(void **state) {
  (void)state;
  const scheme q = {.format = LW_I8};
  for (size_t i = 0; i < SHAPES; i++) check_dynamic(nth_shape(i, 1), q, 1, "int8_matrix");
  check_dynamic((shape){34, 35, 1, 1030, 0, false}, q, 1, "int8_matrix");
  check_dynamic((shape){261, 3, 1, 70, 0, false}, q, 1, "int8_matrix");
  check_dynamic((shape){5, 330, 1, 70, 0, false}, q, 1, "int8_matrix");
  check_dynamic((shape){6, 2, 1, 1 << 16, 0, false}, (scheme){LW_I8, .fill = INT8_MAX}, 1,
                "int8_matrix");
  for (size_t parts = 2; parts <= 3; parts++)
    assert_true(check_dynamic((shape){71, 70, 1, 200, 0, false}, q, parts, "int8_matrix") > 1);
}

// The groups give steps of each length, and spans of one step and of several.
static void groups_have_the_bits_of_vnni(void **state) {
  (void)state;
  static const lw_dtype formats[] = {LW_I4, LW_I5, LW_I6, LW_I8, LW_FP6_E2M3};
  static const size_t groups[] = {7, 16, 32, 48, 64, 80, 96, 128};
  for (size_t i = 0; i < SHAPES; i++) {
    scheme q = {formats[i % LW_COUNT_OF(formats)], groups[i % LW_COUNT_OF(groups)],
                .a_group = i % 5 < 2 ? 32 : 0};
    q.has_zero = q.format != LW_FP6_E2M3 && random_bits() % 2;
    shape s = nth_shape(i, 1);
    s.run_length += q.group;
    check_dynamic(s, q, 1, "grouped_matrix");
  }
  const scheme q = {.format = LW_I4, .group = 32};
  check_dynamic((shape){34, 35, 1, 1030, 0, false}, (scheme){.format = LW_I4}, 1, "grouped_matrix");
  check_dynamic((shape){6, 5, 1, 1024, 0, false}, (scheme){LW_I8, 512, .fill = INT8_MIN}, 1,
                "grouped_matrix");
  check_dynamic((shape){261, 3, 1, 70, 0, false}, q, 1, "grouped_matrix");
  check_dynamic((shape){5, 330, 1, 70, 0, false}, q, 1, "grouped_matrix");
  for (size_t parts = 2; parts <= 3; parts++)
    assert_true(check_dynamic((shape){71, 40, 1, 160, 0, false}, q, parts, "grouped_matrix") > 1);
}

static const char *lw_amx_tier(const lw_cpu *cpu) {
  return lw_cpu_uses(cpu, LW_CPU_AMX) ? lw_bf16_matrix_tier(cpu) : NULL;
}

int main(void) {
  const struct CMUnitTest tests[] = {cmocka_unit_test(every_bf16_tile_is_exact),
                                     cmocka_unit_test(bf16_runs_and_blocks_join_up),
                                     cmocka_unit_test(real_bf16_is_close_with_any_threads),
                                     cmocka_unit_test(infinities_and_nan_spoil_only_their_own_sums),
                                     cmocka_unit_test(subnormals_count_as_zero),
                                     cmocka_unit_test(static_sums_are_exact),
                                     cmocka_unit_test(one_sum_has_the_bits_of_vnni),
                                     cmocka_unit_test(groups_have_the_bits_of_vnni)};
  return RUN_KERNEL_TESTS(tests, amx);
}
