// Elementwise functions against the fallback, which computes in float64, and the conversions.
#include <float.h>
#include <stdlib.h>

#include "fallback/fallback.h"
#include "simd/elementwise/elementwise.h"
#include "tests/kernels/harness.h"

static const float specials[] = {0.0f,   -0.0f,   1,        -1,      2,        -2,        3,
                                 -3,     0.5f,    -0.5f,    2.5f,    10,       1000,      88.5f,
                                 -87,    100,     -110,     1e-20f,  -1e-20f,  1e7f,      5e29f,
                                 -5e29f, FLT_MAX, -FLT_MAX, FLT_MIN, INFINITY, -INFINITY, NAN};

enum { SPECIALS = LW_COUNT_OF(specials), COUNT = SPECIALS * SPECIALS + 2003 };

#define NAME_OF(enumerator, name, ...) name,
static const char *const unary_names[] = {LW_UNARY_FUNCTIONS(NAME_OF)};
static const char *const binary_names[] = {LW_BINARY_FUNCTIONS(NAME_OF)};

// Operands made with `period` 1 and SPECIALS meet in every pair of special values.
static lw_tensor operand(size_t period) {
  const lw_tensor x = GUARDED_TENSOR(LW_F32, COUNT);
  float *values = x.data;
  for (size_t i = 0; i < COUNT; i++) {
    const float spread = random_uniform(-8, 8);
    values[i] = i < SPECIALS * SPECIALS ? specials[i / period % SPECIALS]
                : i % 2                 ? spread
                                        : ldexpf(spread, random_between(-25, 20));
  }
  return x;
}

typedef struct bound {
  double places; // of an fp32 result
  double absolute;
} bound;

// In 16 bits, a kernel gives its fp32 result for the same operands, rounded. The second may be an
// fp32 number. Only truncation looks at its operands' type.
static void compare_halves(lw_map_kernel *kernel, lw_map wide, int arity, int32_t fn,
                           const char *name) {
  if (arity == 2 && fn == LW_BINARY_DIV_TRUNC) return;
  for (int trial = 0; trial < 2 * arity; trial++) {
    const lw_dtype dtype = trial % 2 ? LW_F16 : LW_BF16;
    lw_map half = wide, full = wide;
    half.result_dtype = dtype;
    half.result = guarded(COUNT * sizeof(uint16_t));
    for (int j = 0; j < arity; j++) {
      const bool is_number = j == 1 && trial >= 2;
      uint16_t *halves = guarded(COUNT * sizeof *halves);
      float *floats = guarded(COUNT * sizeof *floats);
      for (ptrdiff_t i = 0; i < COUNT; i++) {
        lw_store_f32(halves, dtype, i, ((const float *)wide.operands[j])[i]);
        floats[i] = is_number ? 1.7f : lw_load_f32(halves, dtype, i);
      }
      full.operands[j] = floats;
      half.operands[j] = is_number ? (void *)floats : halves;
      half.dtypes[j] = is_number ? LW_F32 : dtype;
    }
    kernel(&full);
    kernel(&half);
    for (size_t i = 0; i < COUNT; i++)
      assert_element(half.result, dtype, i, ((float *)full.result)[i], 0, "%s in 16 bits", name);
  }
}

static void compare(lw_map_kernel *kernel, lw_op op, lw_attrs attrs, bound limit,
                    const char *name) {
  const lw_tensor a = operand(1), b = operand(SPECIALS);
  const lw_tensor expected = GUARDED_TENSOR(LW_F32, COUNT);
  const lw_call call = {op, &attrs, (const lw_tensor *[]){&a, &b}, op == LW_OP_UNARY ? 1 : 2,
                        .outputs = (const lw_tensor *[]){&expected}};
  assert_int_equal(lw_fallback_evaluate(&call, NULL), LW_OK);
  const lw_map job = {
      {a.data, b.data},         guarded(COUNT * sizeof(float)), COUNT,
      (float)attrs.unary.alpha, (float)attrs.unary.beta,        .result_dtype = LW_F32};
  kernel(&job);
  for (size_t i = 0; i < COUNT; i++) {
    const double y = ((float *)expected.data)[i];
    const double tolerance = limit.places * (fabs(y) * FLT_EPSILON + 2 * FLT_MIN) + limit.absolute;
    assert_element(job.result, LW_F32, i, y, tolerance, "%s(%.9g, %.9g)", name,
                   ((float *)a.data)[i], ((float *)b.data)[i]);
  }
  compare_halves(kernel, job, op == LW_OP_UNARY ? 1 : 2, attrs.fn, name);
  release_guarded();
}

static bound unary_bound(lw_unary fn) {
  if (lw_unary_is(fn, LW_CHEAP) || fn == LW_UNARY_RECIPROCAL || fn == LW_UNARY_SQRT)
    return (bound){0, 0};
  // In the far tail, the rounding of the argument is magnified. Eager's own results there are
  // noise.
  if (fn == LW_UNARY_GELU || fn == LW_UNARY_GELU_TANH) return (bound){3, 5e-8};
  if (fn == LW_UNARY_SILU) return (bound){3, 1e-35};
  return (bound){3, 0};
}

static void unary_functions_match_the_fallback(void **state) {
  (void)state;
  const lw_unary_kernels *kernels = lw_unary_kernels_for(test_cpu());
  assert_kernel_name(kernels->name, "unary");
  for (lw_unary fn = 0; fn < LW_UNARY_COUNT; fn++) {
    assert_int_equal(kernels->of[fn] != NULL, lw_simd_has_unary(fn));
    if (!kernels->of[fn]) continue;
    const lw_attrs attrs = {.fn = fn, .unary = {0.25, fn == LW_UNARY_SOFTPLUS ? 20 : 2}};
    compare(kernels->of[fn], LW_OP_UNARY, attrs, unary_bound(fn), unary_names[fn]);
  }
}

static void binary_functions_match_the_fallback(void **state) {
  (void)state;
  const lw_binary_kernels *kernels = lw_binary_kernels_for(test_cpu());
  assert_kernel_name(kernels->name, "binary");
  for (lw_binary fn = 0; fn < LW_BINARY_COUNT; fn++) {
    assert_int_equal(kernels->of[fn] != NULL, lw_simd_has_binary(fn));
    if (!kernels->of[fn]) continue;
    compare(kernels->of[fn], LW_OP_BINARY, (lw_attrs){.fn = fn},
            (bound){fn == LW_BINARY_ATAN2 ? 3 : fn == LW_BINARY_POW || fn == LW_BINARY_HYPOT, 0},
            binary_names[fn]);
  }
}

// Bit for bit, an operand that repeats along each row gives what an array of its copies does.
static void compare_repeats(lw_map_kernel *kernel, int arity, lw_dtype dtype, unsigned repeated) {
  enum { WIDTH = 85, ROWS = 3, LENGTH = ROWS * WIDTH };
  lw_map arrays = {
      .result = guarded(lw_dtype_bytes(dtype, LENGTH)), .count = LENGTH, .result_dtype = dtype};
  lw_map singles = arrays;
  singles.result = guarded(lw_dtype_bytes(dtype, LENGTH));
  singles.result_ahead = 2048;
  singles.count = WIDTH;
  singles.more_rows = ROWS - 1;
  for (int j = 0; j < arity; j++) {
    const lw_dtype own = arity == 3 && j > 0 ? LW_F32 : dtype;
    void *all = guarded(lw_dtype_bytes(own, LENGTH));
    const bool repeats = repeated >> j & 1;
    const size_t size = lw_dtype_size(own);
    void *firsts = guarded(ROWS * size);
    float number = 0;
    for (ptrdiff_t i = 0; i < LENGTH; i++) {
      if (!repeats || i % WIDTH == 0) number = random_uniform(0.5f, 4);
      lw_store_f32(all, own, i, number);
      lw_store_f32(firsts, own, i / WIDTH, number);
    }
    arrays.operands[j] = all;
    singles.operands[j] = repeats ? firsts : all;
    singles.row_bytes[j] = (ptrdiff_t)(repeats ? size : WIDTH * size);
    arrays.dtypes[j] = singles.dtypes[j] = own;
    singles.repeats[j] = repeats;
  }
  kernel(&arrays);
  kernel(&singles);
  assert_memory_equal(singles.result, arrays.result, lw_dtype_bytes(dtype, LENGTH));
  release_guarded();
}

static void an_operand_may_be_one_element(void **state) {
  (void)state;
  static const lw_dtype dtypes[] = {LW_F32, LW_F16, LW_BF16};
  const lw_binary_kernels *kernels = lw_binary_kernels_for(test_cpu());
  for (size_t i = 0; i < LW_COUNT_OF(dtypes); i++) {
    for (unsigned repeated = 1; repeated < 8; repeated++) {
      compare_repeats(kernels->affine, 3, dtypes[i], repeated);
      for (lw_binary fn = 0; repeated < 4 && fn < LW_BINARY_COUNT; fn++)
        if (kernels->of[fn]) compare_repeats(kernels->of[fn], 2, dtypes[i], repeated);
    }
  }
}

static float apply(lw_map_kernel *kernel, float a, float b, float c) {
  float *x = guarded(4 * sizeof *x);
  memcpy(x, (float[]){a, b, c}, 3 * sizeof *x);
  kernel(&(lw_map){.operands = {x, x + 1, x + 2}, .result = x + 3, .count = 1});
  return x[3];
}

static void whole_results_are_exact(void **state) {
  (void)state;
  const lw_unary_kernels *unary = lw_unary_kernels_for(test_cpu());
  const lw_binary_kernels *binary = lw_binary_kernels_for(test_cpu());
  for (int n = 0; n <= 10; n++) {
    assert_true(apply(unary->of[LW_UNARY_LOG10], (float)pow(10, n), 0, 0) == (float)n);
    assert_true(apply(unary->of[LW_UNARY_LOG2], ldexpf(1, 11 * n - 50), 0, 0) ==
                (float)(11 * n - 50));
    assert_true(apply(unary->of[LW_UNARY_EXP2], (float)(11 * n - 50), 0, 0) ==
                ldexpf(1, 11 * n - 50));
    assert_true(apply(binary->of[LW_BINARY_POW], -3, (float)n, 0) == (float)pow(-3, n));
  }
  for (int i = 0; i < 4; i++) assert_true(apply(binary->affine, 3, i, 5) == 3 * i + 5);
}

static const lw_cast_kernels *cast_kernels(void) {
  const lw_cast_kernels *kernels = lw_cast_kernels_for(test_cpu());
  assert_kernel_name(kernels->name, "cast");
  return kernels;
}

// Every 16-bit value, and the fp32 values at and beside each midpoint between two.
static void halves_convert_exactly(void **state) {
  (void)state;
  enum { ALL = 1 << 16 };
  for (lw_dtype dtype = LW_F16; dtype <= LW_BF16; dtype++) {
    uint16_t *halves = guarded(ALL * sizeof *halves);
    float *wide = guarded((ALL + LW_UPCAST_SLACK) * sizeof *wide);
    for (size_t i = 0; i < ALL; i++) halves[i] = (uint16_t)i;
    cast_kernels()->upcast(&(lw_slice2d){dtype, halves, 1, ALL, 0, 1}, wide);
    for (size_t i = 0; i < ALL; i++) {
      assert_element(halves, dtype, i, wide[i], 0, "widening");
      const uint32_t half_place = dtype == LW_F16 ? 0x1000 : 0x8000;
      wide[i] = lw_f32_from_bits(lw_f32_bits(wide[i]) + half_place + (uint32_t)(i % 3) - 1);
    }
    cast_kernels()->downcast(dtype, wide, halves, ALL);
    for (size_t i = 0; i < ALL; i++) {
      assert_element(halves, dtype, i, wide[i], 0, "narrowing");
    }
  }
}

static void check_block(lw_dtype dtype, size_t columns, ptrdiff_t column_stride) {
  const size_t row_stride = 2 * columns + 1,
               count = row_stride + (columns - 1) * labs(column_stride) + 1;
  const size_t size = lw_dtype_size(dtype), first = column_stride < 0 ? columns - 1 : 0;
  uint8_t *data = guarded(count * size);
  for (size_t i = 0; i < count * size; i++)
    data[i] = (uint8_t)random_between(0, dtype == LW_BOOL ? 2 : 255);
  float *wide = guarded((2 * columns + LW_UPCAST_SLACK) * sizeof *wide);
  cast_kernels()->upcast(
      &(lw_slice2d){dtype, data + first * size, 2, columns, row_stride, column_stride}, wide);
  const lw_dtype downcast = size == 1 ? LW_BOOL : dtype;
  uint8_t *back = guarded(2 * columns * size);
  cast_kernels()->downcast(downcast, wide, back, 2 * columns);
  for (size_t i = 0; i < 2 * columns; i++) {
    const size_t at = first + i / columns * row_stride + i % columns * column_stride;
    const int byte = dtype == LW_I8     ? (int8_t)data[at]
                     : dtype == LW_BOOL ? data[at] != 0
                                        : data[at];
    const double expected = size == 1 ? (double)byte : lw_load_f32(data, dtype, at);
    assert_element(wide, LW_F32, i, expected, 0, "%s, %zu columns", lw_dtype_name(dtype), columns);
    if (size == 1) assert_int_equal(back[i], byte != 0);
    if (size > 1) assert_element(back, dtype, i, expected, 0, "%zu columns", columns);
  }
  release_guarded();
}

static void blocks_take_any_length_and_stride(void **state) {
  (void)state;
  static const lw_dtype dtypes[] = {LW_F32, LW_F16, LW_BF16, LW_I8, LW_U8, LW_BOOL};
  for (size_t type = 0; type < LW_COUNT_OF(dtypes); type++) {
    for (size_t columns = 1; columns <= 35; columns++) check_block(dtypes[type], columns, 1);
    for (ptrdiff_t stride = -1; stride <= 2; stride++) check_block(dtypes[type], 19, stride);
  }
}

int main(void) {
  const struct CMUnitTest tests[] = {cmocka_unit_test(unary_functions_match_the_fallback),
                                     cmocka_unit_test(binary_functions_match_the_fallback),
                                     cmocka_unit_test(an_operand_may_be_one_element),
                                     cmocka_unit_test(whole_results_are_exact),
                                     cmocka_unit_test(halves_convert_exactly),
                                     cmocka_unit_test(blocks_take_any_length_and_stride)};
  return RUN_KERNEL_TESTS(tests, unary);
}
