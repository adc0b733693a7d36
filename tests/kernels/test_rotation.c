// int8 GEMMs of float operands that are rotated, against products in float64.
#include "simd/gemm/rotation.h"
#include "tests/kernels/gemm.h"

static const lw_quant by_row = {LW_QUANT_DYNAMIC, LW_I8, .row_group = 1};

static lw_weights convert(const lw_tensor *weights) {
  const size_t n = (size_t)weights->dims[0], k = (size_t)weights->dims[1];
  lw_rotation *rotation = guarded(lw_rotation_bytes(k));
  lw_choose_rotation(&(lw_rotation_sources){.weights = weights}, test_cpu(), NULL,
                     guarded(lw_rotation_scratch_bytes(k)), rotation);
  const lw_quant by_column = {LW_QUANT_STATIC, LW_I8,          LW_F32,
                              .levels = 1,     .row_group = 1, .rotation = rotation};
  return packed(lw_lay_out_weights(lw_integer_kernels_for(test_cpu()), &by_row, &by_column, LW_I8,
                                   n, rotation->padded_k),
                &by_row, 1, weights, NULL, NULL);
}

static double element(const lw_tensor *matrix, size_t row, size_t k) {
  return lw_load_f32(matrix->data, matrix->dtype, (ptrdiff_t)(row * (size_t)matrix->dims[1] + k));
}

// Each row's error must be within 2.5% of its length, unless it is not finite.
static void check(const lw_tensor *input, const lw_tensor *weights) {
  const size_t m = (size_t)input->dims[0], n = (size_t)weights->dims[0], k = (size_t)input->dims[1];
  lw_gemm gemm = plain_gemm(input->data, input->dtype, &by_row, m, convert(weights));
  gemm.run_length = k;
  gemm.rows.at[0].strides[LW_A_STRIDE] = (ptrdiff_t)k;
  run_gemm(&gemm, test_cpu(), 3);
  if (m > LW_GEMV_ROWS && lw_int8_matrix_tier(test_cpu()))
    assert_gemm_kernel(gemm.plan.kernel, int8_matrix);
  else
    assert_gemm_kernel(gemm.plan.kernel, integer);
  const float *output = gemm.parts[0].epilogue.output;
  for (size_t row = 0; row < m; row++) {
    double errors = 0, squares = 0;
    for (size_t column = 0; column < n; column++) {
      double sum = 0;
      for (size_t i = 0; i < k; i++) sum += element(input, row, i) * element(weights, column, i);
      const double actual = output[row * n + column];
      assert_int_equal(!isfinite(actual), !isfinite(sum));
      if (!isfinite(sum)) continue;
      errors += (actual - sum) * (actual - sum);
      squares += sum * sum;
    }
    if (errors > 0.025 * 0.025 * squares)
      fail_msg("row %zu of %zu x %zu x %zu is off by %g", row, m, n, k, sqrt(errors / squares));
  }
  release_guarded();
}

static lw_tensor random_matrix(lw_dtype dtype, int64_t rows, int64_t columns) {
  const lw_tensor matrix = GUARDED_TENSOR(dtype, rows, columns);
  fill_uniform(matrix.data, dtype, lw_tensor_count(&matrix), -1, 1);
  return matrix;
}

static void scale_channel(const lw_tensor *matrix, size_t k, float factor) {
  for (size_t row = 0; row < (size_t)matrix->dims[0]; row++)
    lw_store_f32(matrix->data, matrix->dtype, (ptrdiff_t)(row * (size_t)matrix->dims[1] + k),
                 (float)element(matrix, row, k) * factor);
}

static void every_block_length_and_tile_height(void **state) {
  (void)state;
  static const int64_t depths[] = {32, 33, 64, 100, 128, 256, 500, 1024, 1184, 8300};
  for (int64_t m = 1; m <= 14; m++) {
    const int64_t k = depths[(size_t)(m + 2) % LW_COUNT_OF(depths)];
    const lw_dtype dtype = float_dtypes[m % 3];
    const lw_tensor input = random_matrix(dtype, m, k), weights = random_matrix(dtype, 67 + m, k);
    check(&input, &weights);
  }
}

static void outliers_do_no_harm(void **state) {
  (void)state;
  const lw_tensor input = random_matrix(LW_F32, 35, 256), weights = random_matrix(LW_F32, 70, 256);
  scale_channel(&input, 3, 1e6F);
  scale_channel(&weights, 3, 0);
  scale_channel(&input, 77, 1000);
  scale_channel(&weights, 77, 0.001F);
  scale_channel(&input, 200, 0.001F);
  scale_channel(&weights, 200, 1000);
  ((float *)input.data)[5 * 256 + 9] = 1000;
  ((float *)input.data)[6 * 256 + 3] = INFINITY;
  ((float *)input.data)[7 * 256 + 255] = NAN;
  ((float *)weights.data)[8 * 256] = -INFINITY;
  check(&input, &weights);
}

// Rotated, a lone one becomes values that all have the largest magnitude, and these line up.
static void aligned_operands_do_not_overflow(void **state) {
  (void)state;
  enum { SIZE = 128 };
  const lw_tensor input = GUARDED_TENSOR(LW_F32, SIZE, SIZE),
                  weights = GUARDED_TENSOR(LW_F32, SIZE, SIZE);
  for (size_t i = 0; i < (size_t)SIZE * SIZE; i++) {
    ((float *)weights.data)[i] = i / SIZE == i % SIZE ? 1 : 0;
    ((float *)input.data)[i] = i / SIZE != i % SIZE ? 0 : i % 2 ? 1 : -1;
  }
  check(&input, &weights);
}

static void columns_are_restored(void **state) {
  (void)state;
  FOR_EACH_FLOAT (dtype) {
    const lw_tensor weights = random_matrix(dtype, 40, 250);
    const lw_weights b = convert(&weights);
    void *row = guarded(250 * lw_dtype_size(dtype));
    for (size_t column = 0; column < b.n; column++) {
      lw_restore_column(&b, column, dtype, row);
      for (size_t k = 0; k < 250; k++)
        assert_element(row, dtype, k, element(&weights, column, k), 0.03, "column %zu", column);
    }
  }
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(every_block_length_and_tile_height),
      cmocka_unit_test(outliers_do_no_harm),
      cmocka_unit_test(aligned_operands_do_not_overflow),
      cmocka_unit_test(columns_are_restored),
  };
  return RUN_KERNEL_TESTS(tests, integer) | RUN_KERNEL_TESTS(tests, int8_matrix);
}
