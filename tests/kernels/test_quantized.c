// GEMMs with quantized weights, against the definition in float64.
#include "base/scales.h"
#include "simd/gemm/qpanels.h"
#include "simd/gemm/sharing.h"
#include "tests/kernels/gemm.h"

static const lw_quant by_block = {LW_QUANT_DYNAMIC, LW_I8, .row_group = 1, .group = 32};
static const lw_quant by_long_block = {LW_QUANT_DYNAMIC, LW_I8, .row_group = 1, .group = 64};

static lw_quant by_row(const lw_attrs *attrs) {
  return (lw_quant){LW_QUANT_DYNAMIC,
                    LW_I8,
                    .row_group = 1,
                    .min = (int32_t)attrs->quantize.min,
                    .max = (int32_t)attrs->quantize.max,
                    .choose_scale = attrs};
}

typedef struct shape {
  size_t rows, columns, depth, group;
} shape;

// Below, at and above a qblock, a span, a panel, NC, a tile and a piece.
static const shape shapes[] = {
    {1, 1, 1, 1},       {1, 16, 32, 32},     {1, 70, 96, 32},   {2, 33, 77, 77},
    {3, 9, 50, 7},      {4, 32, 160, 64},    {5, 17, 48, 16},   {6, 8, 33, 32},
    {7, 65, 64, 32},    {8, 7, 144, 48},     {11, 31, 19, 3},   {12, 32, 128, 128},
    {13, 34, 100, 40},  {1, 20, 1100, 1100}, {9, 35, 1400, 32}, {14, 5, 1405, 1405},
    {290, 3, 20, 20},   {2, 1100, 16, 16},   {1, 70, 384, 192}, {1, 33, 128, 64},
    {25, 40, 512, 256},
};

static const lw_dtype formats[] = {LW_I4, LW_I5, LW_I6, LW_I8, LW_FP6_E2M3, LW_FP6_E3M2};
enum { DOT_FORMATS = 5 }; // the first, which int8 activations can meet

typedef struct matrix {
  lw_weights b;
  double *weights; // [column][k]
} matrix;

// With `extreme`, every value is the least or the greatest, as sums that saturate would show.
static void fill_values(const lw_tensor *values, bool extreme) {
  uint8_t *bytes = values->data;
  const size_t count = lw_tensor_bytes(values), bits = lw_dtype_bits(values->dtype);
  for (size_t i = 0; i < count; i++) bytes[i] = extreme ? 0 : (uint8_t)random_bits();
  for (size_t i = 0; extreme && i < 8 * count; i++) {
    const bool least = i >= 4 * count, is_sign = i % bits == bits - 1;
    bytes[i / 8] |= (uint8_t)((is_sign ? least : !least || lw_is_fp6(values->dtype)) << i % 8);
  }
}

static void fill_scales(const lw_tensor *scales) {
  const size_t count = lw_tensor_count(scales);
  if (lw_is_float(scales->dtype)) fill_uniform(scales->data, scales->dtype, count, -0.02F, 0.05F);
  for (size_t i = 0; lw_is_fp8(scales->dtype) && i < count; i++) // any code but NaN
    ((uint8_t *)scales->data)[i] = (uint8_t)(random_between(0, 126) | (random_bits() & 128));
  for (size_t i = 0; scales->dtype == LW_E8M0 && i < count; i++)
    ((uint8_t *)scales->data)[i] = (uint8_t)random_between(120, 126);
}

static matrix random_matrix(shape s, lw_dtype format, lw_quant a, bool extreme) {
  static const lw_dtype scale_dtypes[] = {LW_F32, LW_F16, LW_BF16, LW_E8M0, LW_FP8_E4M3FN};
  const size_t groups = lw_divide_up(s.depth, s.group);
  const lw_tensor values = GUARDED_TENSOR(format, s.columns, s.depth);
  const lw_tensor scales = GUARDED_TENSOR(scale_dtypes[random_bits() % 5], s.columns, groups);
  const double levels = lw_is_fp8(scales.dtype) ? 0x1p13 : 1;
  const lw_tensor zeros = GUARDED_TENSOR(format == LW_I4 ? LW_I4 : LW_I8, s.columns, groups);
  const bool asymmetric = !lw_is_fp6(format) && random_bits() % 2;
  fill_values(&values, extreme);
  fill_values(&zeros, false);
  fill_scales(&scales);

  matrix m = {.weights = guarded(s.columns * s.depth * sizeof(double))};
  for (size_t i = 0; i < s.columns * s.depth; i++) {
    const ptrdiff_t block = (ptrdiff_t)(i / s.depth * groups + i % s.depth / s.group);
    const double zero = asymmetric ? lw_load_number(zeros.data, zeros.dtype, block) : 0;
    m.weights[i] = (lw_load_number(values.data, format, (ptrdiff_t)i) - zero) *
                   lw_load_number(scales.data, scales.dtype, block) / levels;
  }
  const lw_quant quant = {LW_QUANT_STATIC,  format,         scales.dtype,    asymmetric,
                          .levels = levels, .row_group = 1, .group = s.group};
  const lw_gemm_kernel *kernel =
      (a.kind ? lw_integer_kernels_for : lw_weight_only_kernels_for)(test_cpu());
  if (a.kind)
    assert_gemm_kernel(kernel, integer);
  else
    assert_gemm_kernel(kernel, weight_only);
  m.b = packed(lw_lay_out_weights(kernel, &a, &quant, format, s.columns, s.depth), &a, 1, &values,
               &scales, asymmetric ? &zeros : NULL);
  return m;
}

// The row as the GEMM should see it. Gives the magnitude that its rounding errors scale with.
static double expected_row(const lw_gemm *gemm, size_t row, double *x) {
  const size_t depth = gemm->plan.k;
  double low = 0, high = 0;
  for (size_t k = 0; k < depth; k++) {
    x[k] = lw_load_f32(gemm->a, gemm->a_dtype, (ptrdiff_t)(row * depth + k));
    low = fmin(low, x[k]);
    high = fmax(high, x[k]);
  }
  if (!gemm->a_quant.choose_scale) return high - low;
  const lw_dtype dtype = gemm->a_dtype;
  const lw_scale s = lw_choose_scale(gemm->a_quant.choose_scale, dtype, low, high);
  for (size_t k = 0; k < depth; k++) {
    const double code = rint(lw_rounded_as(dtype, x[k] * lw_rounded_as(dtype, 1 / s.scale)));
    x[k] = (fmin(fmax(code + s.zero, gemm->a_quant.min), gemm->a_quant.max) - s.zero) * s.scale;
  }
  return high - low;
}

static void check_part(const lw_gemm *gemm, size_t part, const matrix *m) {
  const lw_weights *b = &m->b;
  double *x = guarded(b->k * sizeof *x);
  for (size_t row = 0; row < gemm->plan.m; row++) {
    const double range = expected_row(gemm, row, x);
    for (size_t column = 0; column < b->n; column++) {
      double sum = 0, bound = 0;
      for (size_t k = 0; k < b->k; k++) {
        sum += x[k] * m->weights[column * b->k + k];
        bound += range * fabs(m->weights[column * b->k + k]);
      }
      assert_element(gemm->parts[part].epilogue.output, LW_F32, row * b->n + column, sum,
                     1e-6 * bound, "%s, %zu x %zu x %zu in groups of %zu", lw_dtype_name(b->dtype),
                     gemm->plan.m, b->n, b->k, b->quant.group);
    }
  }
}

static lw_attrs asymmetric_int8(lw_dtype dtype) {
  return (lw_attrs){.fn = LW_SCALE_ASYMMETRIC,
                    .dtype = dtype,
                    .quantize = {.min = -128, .max = 127, .epsilon = 0x1p-14}};
}

// Whole numbers with 127 in every block, times a power of two that changes with each group, lose
// nothing when they are scaled by block.
static void fill_blocks(void *data, lw_dtype dtype, shape s) {
  float power = 1;
  for (size_t i = 0; i < s.rows * s.depth; i++) {
    const size_t k = i % s.depth % s.group;
    if (k == 0) power = ldexpf(1, random_between(-3, 0));
    const int32_t code = k % LW_QBLOCK ? random_between(-127, 127) : i % 2 ? 127 : -127;
    lw_store_f32(data, dtype, (ptrdiff_t)i, power * (float)code);
  }
}

static lw_gemm gemm_of(const matrix *m, lw_quant a, const lw_tensor *input) {
  return plain_gemm(input->data, input->dtype, &a, (size_t)input->dims[0], m->b);
}

static void assert_right_kernel(const lw_gemm *gemm) {
  const lw_gemm_kernel *kernel = gemm->plan.kernel;
  const bool many = gemm->plan.m > LW_GEMV_ROWS, one_sum = lw_gemm_has_one_sum(gemm);
  if (many && !gemm->a_quant.kind)
    assert_gemm_kernel(kernel, float);
  else if (many && (one_sum ? lw_int8_matrix_tier : lw_grouped_matrix_tier)(test_cpu()))
    assert_kernel_name(kernel->name, one_sum ? "int8_matrix" : "grouped_matrix");
  else
    assert_ptr_equal(kernel, gemm->parts[0].b.kernel);
}

// `a` gives the kind of scheme.
static void check_shapes(lw_quant a) {
  for (size_t f = 0; f < LW_COUNT_OF(formats) - (a.kind != LW_QUANT_NONE); f++) {
    for (size_t i = 0; i < LW_COUNT_OF(shapes); i++) {
      const shape s = shapes[i];
      const lw_dtype dtype = float_dtypes[(i + f) % 3];
      const lw_tensor input = GUARDED_TENSOR(dtype, s.rows, s.depth);
      if (a.group)
        fill_blocks(input.data, dtype, s);
      else
        fill_uniform(input.data, dtype, s.rows * s.depth, i % 2 ? -3 : -0.1F, 2);
      lw_attrs attrs = asymmetric_int8(dtype);
      if (i % 4 == 3) attrs.fn = LW_SCALE_SYMMETRIC;
      if (i % 5 == 4) attrs.quantize = (lw_quantize_attrs){.min = 0, .max = 255};
      const lw_quant own = a.kind && !a.group ? by_row(&attrs) : a;
      const matrix m = random_matrix(s, formats[f], own, false);
      lw_gemm gemm = gemm_of(&m, own, &input);
      const lw_cpu cpu = i % 2 ? small_cpu() : *test_cpu();
      run_gemm(&gemm, &cpu, 1);
      assert_right_kernel(&gemm);
      check_part(&gemm, 0, &m);
      release_guarded();
    }
  }
}

static void float_activations(void **state) {
  (void)state;
  check_shapes(unquantized);
}

static void activations_scaled_by_row(void **state) {
  (void)state;
  check_shapes((lw_quant){.kind = LW_QUANT_DYNAMIC});
}

static void activations_scaled_by_block(void **state) {
  (void)state;
  check_shapes(by_block);
  check_shapes(by_long_block);
}

static void extreme_values_do_not_saturate(void **state) {
  (void)state;
  for (size_t i = 0; i < (size_t)4 * DOT_FORMATS; i++) {
    const shape s = {i % 2 ? 2 : 6, 4, 512, i % 4 < 2 ? 32 : 512};
    const lw_tensor input = GUARDED_TENSOR(LW_F32, s.rows, s.depth);
    // These become rows of -128 and of 127.
    for (size_t k = 0; k < s.rows * s.depth; k++)
      ((float *)input.data)[k] = k / s.depth % 2 ? 1 : -1;
    const lw_attrs attrs = asymmetric_int8(LW_F32);
    const matrix m = random_matrix(s, formats[i / 4], by_row(&attrs), true);
    lw_gemm gemm = gemm_of(&m, by_row(&attrs), &input);
    run_gemm(&gemm, test_cpu(), 1);
    check_part(&gemm, 0, &m);
  }
}

// Every height of tile, over several spans, and then the deepest sum with the largest values.
static void int8_by_column_is_summed_whole(void **state) {
  (void)state;
  const lw_attrs attrs = asymmetric_int8(LW_F32);
  for (size_t rows = 13; rows <= 25; rows++) {
    const bool deepest = rows == 25;
    const size_t depth = deepest ? 1 << 16 : 1030;
    const shape s = {deepest ? 5 : rows, deepest ? 2 : 35, depth, depth};
    const lw_tensor input = GUARDED_TENSOR(LW_F32, s.rows, s.depth);
    fill_uniform(input.data, LW_F32, s.rows * s.depth, deepest ? 1 : -3, 1);
    matrix m;
    do m = random_matrix(s, LW_I8, by_row(&attrs), deepest);
    while (m.b.quant.has_zero);
    lw_gemm gemm = gemm_of(&m, by_row(&attrs), &input);
    run_gemm(&gemm, test_cpu(), 1);
    assert_right_kernel(&gemm);
    if (gemm.plan.kernel == m.b.kernel)
      assert_int_equal(!gemm.plan.blocking.unpack_b, test_cpu()->use != LW_CPU_AVX2);
    check_part(&gemm, 0, &m);
    release_guarded();
  }
}

static void nan_spoils_only_its_row(void **state) {
  (void)state;
  const lw_attrs attrs = asymmetric_int8(LW_F32);
  for (size_t k = 0; k < 70; k += 23) {
    const shape s = {k % 2 ? 7 : 3, 5, 70, 32};
    const lw_quant modes[] = {unquantized, by_block, by_row(&attrs)};
    for (const lw_quant *mode = modes; mode < modes + LW_COUNT_OF(modes); mode++) {
      const lw_tensor input = GUARDED_TENSOR(LW_F32, s.rows, s.depth);
      fill_uniform(input.data, LW_F32, s.rows * s.depth, -1, 1);
      ((float *)input.data)[s.depth + k] = NAN;
      const matrix m = random_matrix(s, LW_I4, *mode, false);
      lw_gemm gemm = gemm_of(&m, *mode, &input);
      run_gemm(&gemm, test_cpu(), 1);
      const float *output = gemm.parts[0].epilogue.output;
      for (size_t i = 0; i < s.rows * s.columns; i++)
        assert_int_equal(isnan(output[i]) != 0, i / s.columns == 1);
    }
  }
}

static void parts_are_the_same_on_any_threads(void **state) {
  (void)state;
  const size_t columns[] = {100, 9, 70};
  const lw_attrs attrs = asymmetric_int8(LW_F32);
  const lw_tensor input = GUARDED_TENSOR(LW_F32, 100, 160);
  fill_uniform(input.data, LW_F32, lw_tensor_count(&input), -1, 1);
  matrix parts[3];
  for (size_t i = 0; i < 3; i++)
    parts[i] = random_matrix((shape){0, columns[i], 160, 32}, LW_I4, by_row(&attrs), false);
  lw_gemm runs[2];
  for (size_t run = 0; run < 2; run++) {
    runs[run] = gemm_of(&parts[0], by_row(&attrs), &input);
    runs[run].part_count = 3;
    for (size_t i = 1; i < 3; i++) {
      runs[run].parts[i] = plain_part(parts[i].b, 100);
    }
    run_gemm(&runs[run], test_cpu(), run ? 16 : 1);
  }
  assert_true(runs[1].plan.tasks > 1);
  for (size_t i = 0; i < 3; i++) {
    check_part(&runs[0], i, &parts[i]);
    assert_memory_equal(runs[0].parts[i].epilogue.output, runs[1].parts[i].epilogue.output,
                        100 * columns[i] * sizeof(float));
  }
}

// After its first call, it is as if other threads had the unit.
static lw_ukernel *unit_ukernel;

static void lose_unit(const lw_gemm_tile *tile) {
  unit_ukernel(tile);
  lw_take_unit(tile->gemm, true);
}

// Runs it with a matrix kernel, with that kernel's vector code, on many threads, and with the
// kernel that packed B. A later part may differ in its zero points and the type of its scales.
static void check_same_bits(shape s, lw_dtype format, lw_quant a, size_t parts, bool extreme) {
  enum { MATRIX, VECTORS, THREADS, PACKER, WAYS };
  const lw_tensor input = GUARDED_TENSOR(LW_F32, s.rows, s.depth);
  fill_uniform(input.data, LW_F32, s.rows * s.depth, -1, 2);
  for (size_t i = 0; extreme && i < s.rows * s.depth; i++)
    ((float *)input.data)[i] = i / s.depth % 2 ? 1 : -1;
  matrix m[LW_MAX_PARTS];
  for (size_t i = 0; i < parts; i++) m[i] = random_matrix(s, format, a, extreme);
  lw_gemm runs[WAYS];
  for (int way = 0; way < WAYS; way++) {
    lw_gemm *gemm = &runs[way];
    *gemm = gemm_of(&m[0], a, &input);
    gemm->gated = parts == 2;
    for (; gemm->part_count < parts; gemm->part_count++)
      gemm->parts[gemm->part_count] = plain_part(m[gemm->part_count].b, s.rows);
    lw_cpu cpu = s.rows % 2 ? small_cpu() : *test_cpu();
    if (way == PACKER) cpu.use &= ~(lw_features)(LW_CPU_I8MM | LW_CPU_SME2 | LW_CPU_AMX);
    lw_plan_gemm(gemm, &cpu, way == THREADS ? 5 : 1);
    lw_blocking *blocking = &gemm->plan.blocking;
    if (way == VECTORS && blocking->vector_ukernel) blocking->ukernel = blocking->vector_ukernel;
    if (way == THREADS) {
      unit_ukernel = blocking->ukernel;
      blocking->ukernel = lose_unit;
      blocking->vector_slowdown = 1;
    }
    lw_run_gemm(gemm, serial_pool(gemm->plan.threads), guarded(gemm->plan.scratch_bytes));
    if (way == PACKER)
      assert_ptr_equal(gemm->plan.kernel, m[0].b.kernel);
    else
      assert_right_kernel(gemm);
    for (size_t i = 0; i < parts; i++)
      assert_memory_equal(gemm->parts[i].epilogue.output, runs[0].parts[i].epilogue.output,
                          s.rows * s.columns * sizeof(float));
  }
  release_guarded();
}

static void matrix_kernels_give_the_same_bits(void **state) {
  (void)state;
  static const size_t groups[] = {32, 7, 16, 48, 128, 272, 600};
  const lw_attrs attrs = asymmetric_int8(LW_F32);
  for (size_t rows = LW_GEMV_ROWS + 1; rows <= 70; rows++) {
    const size_t columns = rows % 16 ? random_between(1, 70) : 300, depth = random_between(1, 90);
    check_same_bits((shape){rows, columns, depth, depth}, LW_I8, by_row(&attrs), 1, false);
    const size_t group = groups[rows % LW_COUNT_OF(groups)];
    const shape s = {rows, columns, group > 200 ? group * 2 - 9 : depth * 4, group};
    const lw_quant blocks = rows % 8 == 1 ? by_block : by_long_block;
    check_same_bits(s, formats[rows % DOT_FORMATS], rows % 4 == 1 ? blocks : by_row(&attrs),
                    rows % 10 ? 1 : 2 + rows / 10 % 2, false);
  }
  // The longest spans of each format, and those on either side of what a float's mantissa holds.
  for (size_t i = 0; i < (size_t)3 * DOT_FORMATS; i++) {
    const size_t group = i % 3 == 0 ? 240 : 256 * (i % 3);
    check_same_bits((shape){6, 4, 9 * group, group}, formats[i / 3], by_row(&attrs), 1, true);
  }
}

static void columns_unpack_from_every_layout(void **state) {
  (void)state;
  for (size_t i = 0; i < 12 * LW_COUNT_OF(formats); i++) {
    const shape s = shapes[i % 12];
    const lw_dtype format = formats[i / 12], dtype = float_dtypes[i % 3];
    const lw_quant modes[] = {unquantized, by_block, {.kind = LW_QUANT_DYNAMIC}};
    const lw_quant mode = modes[format == LW_FP6_E3M2 ? 0 : random_bits() % 3];
    const matrix m = random_matrix(s, format, mode, false);
    void *row = guarded(s.depth * lw_dtype_size(dtype));
    for (size_t column = 0; column < s.columns; column++) {
      lw_dequantize_column(&m.b, column, dtype, row);
      for (size_t k = 0; k < s.depth; k++)
        assert_element(row, dtype, k, m.weights[column * s.depth + k], 0, "case %zu", i);
    }
    release_guarded();
  }
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(float_activations),
      cmocka_unit_test(activations_scaled_by_row),
      cmocka_unit_test(activations_scaled_by_block),
      cmocka_unit_test(extreme_values_do_not_saturate),
      cmocka_unit_test(int8_by_column_is_summed_whole),
      cmocka_unit_test(nan_spoils_only_its_row),
      cmocka_unit_test(parts_are_the_same_on_any_threads),
      cmocka_unit_test(columns_unpack_from_every_layout),
  };
  const struct CMUnitTest matrix_tests[] = {
      cmocka_unit_test(activations_scaled_by_row),
      cmocka_unit_test(activations_scaled_by_block),
      cmocka_unit_test(extreme_values_do_not_saturate),
      cmocka_unit_test(int8_by_column_is_summed_whole),
      cmocka_unit_test(nan_spoils_only_its_row),
      cmocka_unit_test(parts_are_the_same_on_any_threads),
      cmocka_unit_test(matrix_kernels_give_the_same_bits),
  };
  return RUN_KERNEL_TESTS(tests, integer) | RUN_KERNEL_TESTS(matrix_tests, int8_matrix);
}
