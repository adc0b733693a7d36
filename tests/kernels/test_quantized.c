// Products with quantized weights, against the definition in float64.
#include "base/scales.h"
#include "simd/gemm/quantized_gemm.h"
#include "tests/kernels/harness.h"

typedef struct shape {
  size_t rows, columns, depth, group;
} shape;

// Below, at and above a step, a span, a panel, a strip, a tile and a piece.
static const shape shapes[] = {
    {1, 1, 1, 1},      {1, 16, 32, 32},     {1, 70, 96, 32},   {2, 33, 77, 77},
    {3, 9, 50, 7},     {4, 32, 160, 64},    {5, 17, 48, 16},   {6, 8, 33, 32},
    {7, 65, 64, 32},   {8, 7, 144, 48},     {11, 31, 19, 3},   {12, 32, 128, 128},
    {13, 34, 100, 40}, {1, 20, 1100, 1100}, {9, 35, 1400, 32}, {14, 5, 1405, 1405},
    {290, 3, 20, 20},  {2, 1100, 16, 16},
};

static const lw_dtype formats[] = {LW_I4, LW_I8, LW_FP6_E2M3, LW_FP6_E3M2};

typedef struct matrix {
  lw_qpanels packed;
  double *weights; // [column][k]
} matrix;

// With `extreme`, every code is the least or the greatest, as sums that saturate would show.
static void fill_codes(const lw_tensor *codes, bool extreme) {
  static const uint8_t ends[][2] = {[LW_I4] = {0x77, 0x88}, [LW_I8] = {0x7F, 0x80}};
  static const uint8_t fp6_greatest[] = {0xDF, 0xF7, 0x7D};
  uint8_t *bytes = codes->data;
  const size_t count = lw_tensor_bytes(codes);
  for (size_t i = 0; i < count; i++) {
    const bool least = i >= count / 2;
    if (!extreme)
      bytes[i] = (uint8_t)random_bits();
    else if (lw_is_fp6(codes->dtype))
      bytes[i] = least ? 0xFF : fp6_greatest[i % 3];
    else
      bytes[i] = ends[codes->dtype][least];
  }
}

static void fill_scales(const lw_tensor *scales) {
  const size_t count = lw_tensor_count(scales);
  if (scales->dtype != LW_E8M0) fill_uniform(scales->data, scales->dtype, count, -0.02F, 0.05F);
  for (size_t i = 0; scales->dtype == LW_E8M0 && i < count; i++)
    ((uint8_t *)scales->data)[i] = (uint8_t)random_between(120, 126);
}

static matrix random_matrix(shape s, lw_dtype format, lw_activations activations, bool extreme) {
  static const lw_dtype scale_dtypes[] = {LW_F32, LW_F16, LW_BF16, LW_E8M0};
  const size_t groups = lw_divide_up(s.depth, s.group);
  const lw_tensor codes = GUARDED_TENSOR(format, s.columns, s.depth);
  const lw_tensor scales = GUARDED_TENSOR(scale_dtypes[random_bits() % 4], s.columns, groups);
  const lw_tensor zeros = GUARDED_TENSOR(format == LW_I4 ? LW_I4 : LW_I8, s.columns, groups);
  const bool asymmetric = !lw_is_fp6(format) && random_bits() % 2;
  fill_codes(&codes, extreme);
  fill_codes(&zeros, false);
  fill_scales(&scales);

  matrix m = {.packed.layout = {.format = format,
                                .scale_dtype = scales.dtype,
                                .asymmetric = asymmetric,
                                .columns = s.columns,
                                .depth = s.depth,
                                .group = s.group},
              .weights = guarded(s.columns * s.depth * sizeof(double))};
  for (size_t i = 0; i < s.columns * s.depth; i++) {
    const ptrdiff_t block = (ptrdiff_t)(i / s.depth * groups + i % s.depth / s.group);
    const double zero = asymmetric ? lw_load_number(zeros.data, zeros.dtype, block) : 0;
    m.weights[i] = (lw_load_number(codes.data, format, (ptrdiff_t)i) - zero) *
                   lw_load_number(scales.data, scales.dtype, block);
  }
  const lw_qpanel_layout *layout = &m.packed.layout;
  lw_plan_codes(&m.packed, activations, test_cpu());
  char *panels = guarded(layout->panels * layout->panel_bytes);
  const lw_code_source source = {&codes, &scales, asymmetric ? &zeros : NULL, 1, 1};
  for (size_t i = 0; i < layout->panels; i++)
    lw_pack_qpanel(layout, &source, i, panels + i * layout->panel_bytes);
  m.packed.panels = panels;
  return m;
}

static lw_epilogue plain_epilogue(size_t count) {
  return (lw_epilogue){
      .activation = LW_NO_ACTIVATION, .output = guarded(count * sizeof(float)), .dtype = LW_F32};
}

static void run_product(lw_quantized_gemm *product, size_t threads) {
  const lw_quantized_plan *plan = &product->plan;
  lw_plan_quantized_gemm(product, test_cpu(), threads);
  assert_kernel_name(plan->quantize->name, "quantize");
  assert_kernel_name(plan->integer->name, "integer");
  assert_kernel_name(product->weights[0].kernels->name, "weight_only");
  void *prepared = guarded(plan->prepared_bytes), *scratch = guarded(plan->scratch_bytes);
  for (size_t i = 0; i < plan->tiles; i++) lw_prepare_input_tile(product, i, prepared);
  for (size_t i = 0; i < plan->tasks; i++) lw_run_quantized_task(product, i, prepared, scratch);
}

static void run_expanded(const lw_quantized_gemm *like) {
  const lw_qpanel_layout *layout = &like->weights[0].layout;
  lw_gemm product = {
      .input = like->input, .rows.operands = 2, .run_length = layout->depth, .part_count = 1};
  lw_loops_add(&product.rows, &(lw_loop){like->rows, {(ptrdiff_t)layout->depth, 1}});
  lw_use_codes(&product, 0, &like->weights[0]);
  product.parts[0].output_stride = layout->columns;
  product.parts[0].epilogue = like->epilogues[0];
  lw_plan_gemm(&product, test_cpu(), 1);
  product.scratch = guarded(product.plan.scratch_bytes);
  for (size_t i = 0; i < product.plan.tasks; i++) lw_gemm_task(&product, 0, i);
}

// The row as the product should see it. Gives the magnitude that its rounding errors scale with.
static double expected_row(const lw_quantized_gemm *product, size_t row, double *x) {
  const size_t depth = product->weights[0].layout.depth;
  double low = 0, high = 0;
  for (size_t k = 0; k < depth; k++) {
    x[k] = lw_load_f32(product->input, product->dtype, (ptrdiff_t)(row * depth + k));
    low = fmin(low, x[k]);
    high = fmax(high, x[k]);
  }
  if (product->activations != LW_SCALED_BY_ROW) return high - low;
  const lw_dtype dtype = product->dtype;
  const lw_scale s = lw_choose_scale(product->choose_scale, dtype, low, high);
  for (size_t k = 0; k < depth; k++) {
    const double code = rint(lw_rounded_as(dtype, x[k] * lw_rounded_as(dtype, 1 / s.scale)));
    x[k] = (fmin(fmax(code + s.zero, product->min), product->max) - s.zero) * s.scale;
  }
  return high - low;
}

static void check_part(const lw_quantized_gemm *product, size_t part, const matrix *m) {
  const lw_qpanel_layout *layout = &m->packed.layout;
  double *x = guarded(layout->depth * sizeof *x);
  for (size_t row = 0; row < product->rows; row++) {
    const double range = expected_row(product, row, x);
    for (size_t column = 0; column < layout->columns; column++) {
      double sum = 0, bound = 0;
      for (size_t k = 0; k < layout->depth; k++) {
        sum += x[k] * m->weights[column * layout->depth + k];
        bound += range * fabs(m->weights[column * layout->depth + k]);
      }
      assert_element(product->epilogues[part].output, LW_F32, row * layout->columns + column, sum,
                     1e-6 * bound, "%s, %zu x %zu x %zu in groups of %zu",
                     lw_dtype_name(layout->format), product->rows, layout->columns, layout->depth,
                     layout->group);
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

static lw_quantized_gemm product_of(const matrix *m, lw_activations activations,
                                    const lw_attrs *attrs, const lw_tensor *input) {
  const size_t rows = (size_t)input->dims[0];
  return (lw_quantized_gemm){.activations = activations,
                             .choose_scale = attrs,
                             .min = (int32_t)attrs->quantize.min,
                             .max = (int32_t)attrs->quantize.max,
                             .input = input->data,
                             .dtype = input->dtype,
                             .rows = rows,
                             .part_count = 1,
                             .weights = {m->packed},
                             .epilogues = {plain_epilogue(rows * m->packed.layout.columns)}};
}

static void check_shapes(lw_activations activations) {
  const bool floats = activations == LW_FLOAT_ACTIVATIONS;
  for (size_t f = 0; f < LW_COUNT_OF(formats) - !floats; f++) {
    for (size_t i = 0; i < LW_COUNT_OF(shapes); i++) {
      const shape s = shapes[i];
      const bool expands = floats && s.rows > LW_GEMV_ROWS;
      const lw_dtype dtype = expands ? LW_F32 : float_dtypes[(i + f) % 3];
      const lw_tensor input = GUARDED_TENSOR(dtype, s.rows, s.depth);
      if (activations == LW_SCALED_BY_BLOCK)
        fill_blocks(input.data, dtype, s);
      else
        fill_uniform(input.data, dtype, s.rows * s.depth, i % 2 ? -3 : -0.1F, 2);
      lw_attrs attrs = asymmetric_int8(dtype);
      if (i % 4 == 3) attrs.fn = LW_SCALE_SYMMETRIC;
      if (i % 5 == 4) attrs.quantize = (lw_quantize_attrs){.min = 0, .max = 255};
      const matrix m = random_matrix(s, formats[f], activations, false);
      lw_quantized_gemm product = product_of(&m, activations, &attrs, &input);
      if (expands)
        run_expanded(&product);
      else
        run_product(&product, 1);
      check_part(&product, 0, &m);
      release_guarded();
    }
  }
}

static void float_activations(void **state) {
  (void)state;
  check_shapes(LW_FLOAT_ACTIVATIONS);
}

static void activations_scaled_by_row(void **state) {
  (void)state;
  check_shapes(LW_SCALED_BY_ROW);
}

static void activations_scaled_by_block(void **state) {
  (void)state;
  check_shapes(LW_SCALED_BY_BLOCK);
}

static void extreme_codes_do_not_saturate(void **state) {
  (void)state;
  for (size_t i = 0; i < 12; i++) {
    const shape s = {i % 2 ? 2 : 6, 4, 512, i % 4 < 2 ? 32 : 512};
    const lw_tensor input = GUARDED_TENSOR(LW_F32, s.rows, s.depth);
    // These become rows of -128 and of 127.
    for (size_t k = 0; k < s.rows * s.depth; k++)
      ((float *)input.data)[k] = k / s.depth % 2 ? 1 : -1;
    const lw_attrs attrs = asymmetric_int8(LW_F32);
    const matrix m = random_matrix(s, formats[i / 4], LW_SCALED_BY_ROW, true);
    lw_quantized_gemm product = product_of(&m, LW_SCALED_BY_ROW, &attrs, &input);
    run_product(&product, 1);
    check_part(&product, 0, &m);
  }
}

// Every height of tile, over several spans, and then the deepest sum with the largest codes.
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
    do m = random_matrix(s, LW_I8, LW_SCALED_BY_ROW, deepest);
    while (m.packed.layout.asymmetric);
    lw_quantized_gemm product = product_of(&m, LW_SCALED_BY_ROW, &attrs, &input);
    run_product(&product, 1);
    assert_int_equal(product.plan.whole, test_cpu()->use != LW_CPU_AVX2);
    check_part(&product, 0, &m);
    release_guarded();
  }
}

static void nan_spoils_only_its_row(void **state) {
  (void)state;
  const shape s = {3, 5, 70, 32};
  const lw_attrs attrs = asymmetric_int8(LW_F32);
  for (size_t k = 0; k < s.depth; k += 23) {
    for (lw_activations mode = LW_FLOAT_ACTIVATIONS; mode <= LW_SCALED_BY_ROW; mode++) {
      const lw_tensor input = GUARDED_TENSOR(LW_F32, s.rows, s.depth);
      fill_uniform(input.data, LW_F32, s.rows * s.depth, -1, 1);
      ((float *)input.data)[s.depth + k] = NAN;
      const matrix m = random_matrix(s, LW_I4, mode, false);
      lw_quantized_gemm product = product_of(&m, mode, &attrs, &input);
      run_product(&product, 1);
      const float *output = product.epilogues[0].output;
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
    parts[i] = random_matrix((shape){0, columns[i], 160, 32}, LW_I4, LW_SCALED_BY_ROW, false);
  lw_quantized_gemm runs[2];
  for (size_t run = 0; run < 2; run++) {
    runs[run] = product_of(&parts[0], LW_SCALED_BY_ROW, &attrs, &input);
    runs[run].part_count = 3;
    for (size_t i = 1; i < 3; i++) {
      runs[run].weights[i] = parts[i].packed;
      runs[run].epilogues[i] = plain_epilogue(100 * columns[i]);
    }
    run_product(&runs[run], run ? 16 : 1);
  }
  assert_true(runs[1].plan.tasks > 1);
  for (size_t i = 0; i < 3; i++) {
    check_part(&runs[0], i, &parts[i]);
    assert_memory_equal(runs[0].epilogues[i].output, runs[1].epilogues[i].output,
                        100 * columns[i] * sizeof(float));
  }
}

static void columns_unpack_from_every_layout(void **state) {
  (void)state;
  for (size_t i = 0; i < 12 * LW_COUNT_OF(formats); i++) {
    const shape s = shapes[i % 12];
    const lw_dtype format = formats[i / 12], dtype = float_dtypes[i % 3];
    const lw_activations mode = format == LW_FP6_E3M2 ? LW_FLOAT_ACTIVATIONS : random_bits() % 3;
    const matrix m = random_matrix(s, format, mode, false);
    void *row = guarded(s.depth * lw_dtype_size(dtype));
    for (size_t column = 0; column < s.columns; column++) {
      lw_unpack_column(&m.packed.layout, m.packed.panels, column, dtype, row);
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
      cmocka_unit_test(extreme_codes_do_not_saturate),
      cmocka_unit_test(int8_by_column_is_summed_whole),
      cmocka_unit_test(nan_spoils_only_its_row),
      cmocka_unit_test(parts_are_the_same_on_any_threads),
      cmocka_unit_test(columns_unpack_from_every_layout),
  };
  return RUN_KERNEL_TESTS(tests, integer);
}
