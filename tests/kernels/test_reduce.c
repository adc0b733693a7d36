// Reductions against the fallback, which computes in float64.
#include "fallback/fallback.h"
#include "simd/reduce/reduce.h"
#include "tests/kernels/harness.h"

// Of x [runs, a, b], axis 0 is reduced with axis 2 in rows, or with axis 1 in columns.
static void check(lw_reduce fn, const lw_tensor *x, bool in_rows, double tolerance) {
  const lw_reduce_kernels *kernels = lw_reduce_kernels_of(test_cpu(), x->dtype);
  assert_kernel_name(kernels->name, lw_is_float(x->dtype) ? "reduce" : "reduce_whole");
  const int kept = in_rows ? 1 : 2, reduced = 3 - kept;
  const size_t count = (size_t)x->dims[kept];
  const lw_dtype dtype = fn == LW_REDUCE_ARGMAX || fn == LW_REDUCE_ARGMIN ? LW_I64 : x->dtype;
  const lw_tensor expected =
      GUARDED_TENSOR(dtype, 1, in_rows ? x->dims[1] : 1, in_rows ? 1 : x->dims[2]);
  const lw_attrs attrs = {.fn = fn, .reduce = {{2, {0, reduced}}, 1}};
  const lw_call call = {LW_OP_REDUCE, &attrs, &x, 1, .outputs = (const lw_tensor *[]){&expected}};
  assert_int_equal(lw_fallback_evaluate(&call, NULL), LW_OK);

  const lw_reduction job = {fn,
                            x->dtype,
                            1,
                            {x->dims[0] > 1, 1, {{(size_t)x->dims[0], {x->strides[0]}}}},
                            .run = {(size_t)x->dims[reduced], {x->strides[reduced]}}};
  void *out = guarded(lw_tensor_bytes(&expected));
  if (in_rows) kernels->reduce_rows(&job, x->data, x->strides[1], count, out);
  if (!in_rows) kernels->reduce_columns(&job, x->data, count, out);
  if (!lw_is_float(dtype)) assert_memory_equal(out, expected.data, lw_tensor_bytes(&expected));
  for (size_t i = 0; lw_is_float(dtype) && i < count; i++) {
    // The reference has been rounded too, and may lie one place away.
    const double y = lw_load_f32(expected.data, dtype, i), place = dtype == LW_F32   ? 0
                                                                   : dtype == LW_F16 ? 0x1p-10
                                                                                     : 0x1p-7;
    assert_element(out, dtype, i, y, tolerance == 0 ? 0 : fabs(y) * fmax(tolerance, place),
                   "function %d over %d x %d", fn, (int)x->dims[1], (int)x->dims[2]);
  }
}

static void check_every_function(const lw_tensor *x, bool in_rows) {
  for (lw_reduce fn = 0; fn < LW_REDUCE_COUNT; fn++) {
    const bool rounds =
        fn == LW_REDUCE_LOGSUMEXP || fn == LW_REDUCE_MEAN || fn == LW_REDUCE_VARIANCE;
    if (lw_is_float(x->dtype) ? fn != LW_REDUCE_PROD : !rounds)
      check(fn, x, in_rows, rounds ? 5e-7 : 0);
  }
}

static void small_integers_reduce_exactly(void **state) {
  (void)state;
  static const int64_t shapes[][3] = {{1, 1, 1},   {1, 3, 7},   {2, 33, 16}, {3, 5, 65},
                                      {1, 70, 33}, {1, 3, 256}, {1, 260, 3}, {1, 2, 2100}};
  for (size_t i = 0; i < 3 * LW_COUNT_OF(shapes); i++) {
    const lw_tensor x = guarded_tensor(float_dtypes[i % 3], 3, shapes[i / 3]);
    fill_integers(x.data, x.dtype, lw_tensor_count(&x), 1, 25);
    check_every_function(&x, true);
    if (x.dims[2] <= LW_MAX_REDUCED_COLUMNS) check_every_function(&x, false);
    for (size_t k = 0; k < lw_tensor_count(&x); k++)
      lw_store_f32(x.data, x.dtype, (ptrdiff_t)k, k % 499 == 1 ? 2 : random_bits() % 2 ? 1 : -1);
    check(LW_REDUCE_PROD, &x, x.dims[2] > LW_MAX_REDUCED_COLUMNS || i % 2, 0);
    release_guarded();
  }
}

static void integers_wrap(void **state) {
  (void)state;
  static const lw_dtype dtypes[] = {LW_I64, LW_I32, LW_U8, LW_BOOL};
  static const int64_t shapes[][3] = {{1, 1, 1}, {2, 3, 7}, {3, 70, 131}};
  for (size_t i = 0; i < 4 * LW_COUNT_OF(shapes); i++) {
    const lw_tensor x = guarded_tensor(dtypes[i % 4], 3, shapes[i / 4]);
    for (size_t k = 0; k < lw_tensor_bytes(&x); k++)
      ((uint8_t *)x.data)[k] =
          (uint8_t)(x.dtype == LW_BOOL ? random_bits() % 64 : random_bits() | 1);
    check_every_function(&x, true);
    check_every_function(&x, false);
    release_guarded();
  }
}

static void special_values_carry_through(void **state) {
  (void)state;
  static const float specials[] = {NAN, INFINITY, -INFINITY};
  for (size_t i = 0; i < 6; i++) {
    const lw_tensor x = GUARDED_TENSOR(float_dtypes[i % 3], 1, 37, 37);
    fill_integers(x.data, x.dtype, lw_tensor_count(&x), 1, 25);
    for (int j = 0; j < 37; j++) lw_store_f32(x.data, x.dtype, i % 2 ? j : 37 * j, -INFINITY);
    for (int j = 0; j < 40; j++)
      lw_store_f32(x.data, x.dtype, random_between(1, 36) * 37 + random_between(1, 36),
                   specials[j % 3]);
    check_every_function(&x, i % 2);
  }
}

static void long_sums_and_large_means_keep_their_digits(void **state) {
  (void)state;
  for (int in_rows = 0; in_rows < 2; in_rows++) {
    const lw_tensor x = GUARDED_TENSOR(LW_F32, 1, in_rows ? 2 : 50000, in_rows ? 50000 : 2);
    fill_uniform(x.data, LW_F32, lw_tensor_count(&x), 9999.99f, 10000.01f);
    check(LW_REDUCE_MEAN, &x, in_rows, 3e-7);
    check(LW_REDUCE_VARIANCE, &x, in_rows, 1e-6);
  }
}

int main(void) {
  const struct CMUnitTest tests[] = {cmocka_unit_test(small_integers_reduce_exactly),
                                     cmocka_unit_test(integers_wrap),
                                     cmocka_unit_test(special_values_carry_through),
                                     cmocka_unit_test(long_sums_and_large_means_keep_their_digits)};
  return RUN_KERNEL_TESTS(tests, reduce);
}
