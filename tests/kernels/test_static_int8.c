// The static int8 convolution and conversions, against plain integer and float64 arithmetic.
#include "base/quantized_values.h"
#include "simd/conv/conv.h"
#include "simd/conv/winograd_int8.h"
#include "simd/convert/quantize.h"
#include "simd/gemm/ukernels/avx2/outliers.h"
#include "tests/kernels/gemm.h"

static int8_t *random_int8(size_t count) {
  int8_t *values = guarded(count);
  for (size_t i = 0; i < count; i++) values[i] = (int8_t)random_between(-128, 127);
  return values;
}

// Near the zero point, but for one in a hundred.
static int8_t *mostly_small_int8(size_t count, int32_t zero) {
  int8_t *values = random_int8(count);
  for (size_t i = 0; i < count; i++) {
    const int32_t near = zero + values[i] / 4;
    if (random_between(0, 99)) values[i] = (int8_t)LW_MIN(LW_MAX(near, INT8_MIN), INT8_MAX);
  }
  return values;
}

static lw_conv_axis random_axis(int32_t longest, int32_t most_taps) {
  lw_conv_axis axis = {.output = random_between(1, longest),
                       .taps = random_between(1, most_taps),
                       .stride = random_between(1, 2),
                       .dilation = random_between(0, 3) ? 1 : 2,
                       .before = random_between(0, 1)};
  const int64_t reach = (axis.output - 1) * axis.stride + (axis.taps - 1) * axis.dilation;
  axis.input = reach + 1 - axis.before - random_between(0, 1);
  axis.input = LW_MAX(axis.input, 1);
  return axis;
}

static double exact_sum(const lw_convolution *conv, const int8_t *weights, size_t columns,
                        size_t row, size_t channel) {
  const size_t channels = conv->channels / conv->groups, outputs = columns / conv->groups;
  int64_t sum = 0;
  for (size_t k = 0; k < conv->weights.k; k++) {
    size_t tap = k / channels, rest = row, pixel = 0, pixels = 1;
    bool inside = true;
    for (int i = LW_MAX_SPATIAL - 1; i >= 0; i--) {
      const lw_conv_axis *axis = &conv->axes[i];
      const int64_t at = (int64_t)(rest % axis->output) * axis->stride +
                         (int64_t)(tap % axis->taps) * axis->dilation - axis->before;
      inside &= at >= 0 && at < axis->input;
      pixel += (size_t)at * pixels;
      pixels *= (size_t)axis->input;
      rest /= axis->output;
      tap /= axis->taps;
    }
    if (!inside) continue;
    const size_t group = (rest * pixels + pixel) * conv->groups + channel / outputs;
    sum += (((const int8_t *)conv->input)[group * channels + k % channels] - conv->quant.zero) *
           weights[channel * conv->weights.k + k];
  }
  return (double)sum;
}

// Powers of two keep every step of the epilogue exact, unless the sum is past 2^24.
static double gain_of(size_t channel) { return (channel % 2 ? 0x1p-9 : -0x1p-10); }
static double shift_of(size_t channel) { return (double)(channel % 7) - 2.75; }

static double expected_result(const lw_epilogue *e, double sum, size_t channel, size_t index) {
  const lw_requantization *r = &e->requantization;
  double y = (float)((float)sum * gain_of(channel) + shift_of(channel));
  y = fmin(fmax(y, e->activation.alpha), e->activation.beta);
  if (e->combine) {
    const double other = lw_load_number(e->operand, r->operand_dtype, (ptrdiff_t)index);
    y = ((r->rounds ? rint(y) : y) - r->zero) * r->gain +
        (other - r->operand_zero) * r->operand_gain + r->shift;
    y = fmin(fmax(y, r->low), r->high);
  }
  return e->dtype == LW_I8 ? rint(y) : y;
}

// Gives the input its strides, and returns its length.
static size_t make_dense(lw_convolution *conv) {
  conv->image_stride = (ptrdiff_t)conv->channels;
  for (int i = LW_MAX_SPATIAL - 1; i >= 0; i--) {
    conv->axes[i].input_stride = conv->image_stride;
    conv->image_stride *= conv->axes[i].input;
  }
  return conv->images * (size_t)conv->image_stride;
}

static size_t k_of(const lw_convolution *conv) {
  return conv->channels / conv->groups *
         (size_t)(conv->axes[0].taps * conv->axes[1].taps * conv->axes[2].taps);
}

// A fifth of the variants pack the weights from int4.
static void check(const lw_conv_method *method, lw_convolution *conv, size_t columns,
                  int8_t *weights, int variant) {
  const bool depthwise =
      conv->groups > 1 && conv->groups == conv->channels && conv->groups == columns;
  const lw_gemm_kernel *kernel =
      (depthwise ? lw_depthwise_int8_kernels_for : lw_static_int8_kernels_for)(test_cpu());
  if (depthwise)
    assert_gemm_kernel(kernel, depthwise_int8);
  else
    assert_gemm_kernel(kernel, static_int8);
  const size_t matrices = depthwise ? 1 : conv->groups, k = k_of(conv);
  lw_tensor source = {.data = weights, .dtype = LW_I8};
  if (variant % 5 == 4) {
    source = (lw_tensor){.data = random_int8(lw_divide_up(columns * k, 2)), .dtype = LW_I4};
    for (size_t i = 0; i < columns * k; i++)
      weights[i] = (int8_t)lw_load_number(source.data, LW_I4, (ptrdiff_t)i);
  }
  const lw_quant scheme = {LW_QUANT_STATIC, source.dtype, .levels = 1};
  conv->weights =
      packed(lw_lay_out_weights(kernel, &conv->quant, &scheme, LW_I8, columns / matrices, k),
             &conv->quant, matrices, &source, NULL, NULL);
  conv->cpu = test_cpu();
  conv->pool = serial_pool(1 + (size_t)variant % 5);
  conv->dtype = LW_I8;

  const size_t count = conv->images * columns *
                       (size_t)(conv->axes[0].output * conv->axes[1].output * conv->axes[2].output);
  float *gains = guarded(columns * sizeof *gains), *shifts = guarded(columns * sizeof *shifts);
  for (size_t c = 0; c < columns; c++) gains[c] = (float)gain_of(c), shifts[c] = (float)shift_of(c);
  lw_epilogue *e = &conv->epilogue;
  e->scale.data = gains;
  e->shift.data = shifts;
  e->output = guarded(count * lw_dtype_size(e->dtype));
  if (variant % 3) e->combine = LW_ADD_REQUANTIZED;
  if (variant % 3 == 1) e->operand = random_int8(count);
  if (variant % 3 == 2) {
    void *floats = guarded(count * sizeof(float));
    fill_integers(floats, LW_F32, count, -100, 100);
    e->operand = floats;
  }
  e->requantization.operand_dtype = variant % 3 == 1 ? LW_I8 : LW_F32;
  conv->depthwise = depthwise;
  assert_true(method->applies(conv));
  method->run(conv, guarded(method->scratch_bytes(conv)));

  for (size_t i = 0; i < count; i++) {
    const double want = expected_result(
        e, exact_sum(conv, weights, columns, i / columns, i % columns), i % columns, i);
    const double got = lw_load_number(e->output, e->dtype, (ptrdiff_t)i);
    if (got != want) fail_msg("case %d has %g at %zu, not %g", variant, got, i, want);
  }
  release_guarded();
}

static void convolutions_are_exact(void **state) {
  (void)state;
  for (int variant = 0; variant < 96; variant++) {
    const bool depthwise = variant % 4 == 3, wide = variant % 8 == 0;
    const size_t groups = depthwise ? random_between(2, 90) : 1 + (variant % 4 == 2);
    const size_t columns = groups * (depthwise ? 1 : random_between(2, wide ? 140 : 36));
    // More taps than one piece of K holds.
    const int32_t most_taps = variant % 32 == 31 ? 40 : wide ? 1 : 3;
    lw_convolution conv = {
        .quant = {LW_QUANT_STATIC, LW_I8, .zero = random_between(-128, 127)},
        .images = random_between(1, 2),
        .channels = groups * (depthwise         ? 1
                              : variant % 7 > 1 ? random_between(1, 20)
                                                : 16),
        .groups = groups,
        .axes = {random_axis(variant % 7 ? 1 : 2, variant % 7 ? 1 : 2),
                 random_axis(6, wide ? 1 : 2), random_axis(7, most_taps)},
        .epilogue = {.activation = {LW_UNARY_CLAMP, -128, variant % 2 ? 127 : 40},
                     .dtype = variant / 4 % 2 ? LW_I8 : LW_F32,
                     .requantization = {.rounds = variant % 5 < 3,
                                        .zero = variant % 11 < 4 ? 2 : 0,
                                        .operand_zero = variant % 11 < 2 ? -3 : 0,
                                        .gain = 0.5F,
                                        .operand_gain = 0.25F,
                                        .shift = 3,
                                        .low = -20,
                                        .high = 127}}};
    if (most_taps > 3) conv.axes[2].taps = 70;
    const size_t count = make_dense(&conv);
    conv.input = variant / 8 % 2 ? mostly_small_int8(count, conv.quant.zero) : random_int8(count);
    check(&lw_conv_igemm, &conv, columns, random_int8(columns * k_of(&conv)), variant);
  }
}

static void the_deepest_sums_of_extreme_values_do_not_overflow(void **state) {
  (void)state;
  const lw_conv_axis one = {1, 1, 1, 1, 1, 0, 0};
  const size_t k = LW_MAX_STATIC_K;
  for (int value = -128; value <= 127; value += 255) {
    lw_convolution conv = {.quant = {LW_QUANT_STATIC, LW_I8, .zero = -1 - value},
                           .images = 1,
                           .channels = k,
                           .groups = 1,
                           .axes = {one, one, one},
                           .epilogue = {.activation = LW_NO_ACTIVATION}};
    conv.input = memset(guarded(make_dense(&conv)), value, k);
    int8_t *weights = memset(guarded(2 * k), -128, 2 * k);
    memset(weights, 127, k);
    check(&lw_conv_igemm, &conv, 2, weights, 0);
  }
}

static lw_gemm gemm_of(const int8_t *a, const lw_quant *quant, size_t m, int8_t *b, size_t n,
                       size_t k) {
  const lw_weights weights =
      packed(lw_lay_out_weights(lw_static_int8_kernels_for(test_cpu()), quant,
                                &(lw_quant){LW_QUANT_STATIC, LW_I8, .levels = 1}, LW_I8, n, k),
             quant, 1, &(lw_tensor){.data = b, .dtype = LW_I8}, NULL, NULL);
  return plain_gemm(a, LW_I8, quant, m, weights);
}

static void check_sums(const lw_gemm *gemm, const int8_t *b) {
  const size_t m = gemm->plan.m, n = gemm->plan.n, k = gemm->plan.k;
  const int8_t *a = gemm->a;
  for (size_t at = 0; at < m * n; at++) {
    int64_t sum = 0;
    for (size_t j = 0; j < k; j++)
      sum += (a[at / n * k + j] - gemm->a_quant.zero) * b[at % n * k + j];
    assert_element(gemm->parts[0].epilogue.output, LW_F32, at, (double)sum, 0, "%zu x %zu x %zu", m,
                   n, k);
  }
}

// Each case puts `count` inputs of one value into a 16-bit sum, just either side of some rule.
static void only_inputs_that_could_overflow_are_split_off(void **state) {
  (void)state;
  static const struct {
    int32_t zero, value, count, weight, outliers;
  } cases[] = {{-128, 32, 8, 127, 0}, {-128, 33, 8, 127, 1},  {5, -32, 8, 127, 0},
               {5, -33, 8, 127, 1},   {-128, 64, 2, 9, 0},    {-128, 65, 2, 9, 1},
               {0, -64, 2, 9, 0},     {0, -65, 2, 9, 1},      {-128, 127, 1, 9, 0},
               {-128, 128, 1, 9, 1},  {-128, 255, 2, 127, 2}, {127, -127, 1, 9, 0},
               {127, -128, 1, 9, 1},  {127, -255, 2, 127, 2}};
  for (size_t i = 0; i < LW_COUNT_OF(cases); i++) {
    const size_t m = 1 + i % 6, n = 19, k = i % 2 ? 320 : 315;
    const lw_quant quant = {LW_QUANT_STATIC, LW_I8, .zero = cases[i].zero};
    int8_t *a = memset(guarded(m * k), quant.zero, m * k), *b = guarded(n * k);
    for (size_t j = 0; j < n * k; j++)
      b[j] = (int8_t)(j / k % 2 ? cases[i].weight : -cases[i].weight);
    for (size_t row = 0; row < m; row++) {
      int8_t *half = a + row * k + (18 - row) * LW_QBLOCK + row % 2 * 2;
      for (int32_t j = 0; j < cases[i].count; j++)
        half[j / 2 * LW_QUAD + j % 2] = (int8_t)(quant.zero + cases[i].value);
    }
    lw_gemm gemm = gemm_of(a, &quant, m, b, n, k);
    const void *tile = run_gemm(&gemm, test_cpu(), 1);
    check_sums(&gemm, b);
    if (strcmp(gemm.plan.kernel->name, "static_int8_avx2") == 0) {
      assert_true(lw_outliers_of(&gemm, tile, m)->split);
      assert_int_equal(lw_outliers_of(&gemm, tile, m)->count, m * cases[i].outliers);
    }
    release_guarded();
  }
}

static void every_group_bounds_the_sums(void **state) {
  (void)state;
  const lw_conv_axis one = {1, 1, 1, 1, 1, 0, 0};
  lw_convolution conv = {.quant = {LW_QUANT_STATIC, LW_I8, .zero = 0},
                         .images = 1,
                         .channels = 128,
                         .groups = 2,
                         .axes = {one, one, one},
                         .epilogue = {.activation = LW_NO_ACTIVATION}};
  conv.input = memset(guarded(make_dense(&conv)), 60, conv.channels);
  int8_t *weights = memset(guarded(128), 127, 128);
  memset(weights, 1, 64);
  check(&lw_conv_igemm, &conv, 2, weights, 0);
}

static lw_conv_axis axis_of_three_taps(ptrdiff_t output, ptrdiff_t before, ptrdiff_t after) {
  return (lw_conv_axis){LW_MAX(output + 2 - before - after, 1), output, 3, 1, 1, before, 0};
}

// Tiles at the edges, several blocks of them, slabs that are not whole, and several sums of slabs.
static void winograd_is_exact(void **state) {
  (void)state;
  assert_kernel_name(lw_winograd_int8_kernels_for(test_cpu())->name, "winograd_int8");
  for (int variant = 0; variant < 18; variant++) {
    const bool deep = variant % 6 == 0, large = variant % 6 == 1;
    const size_t columns = random_between(1, large || deep ? 36 : 70);
    lw_convolution conv = {
        .quant = {LW_QUANT_STATIC, LW_I8, .zero = random_between(-128, 127)},
        .images = random_between(1, 2),
        .channels = 4 * (size_t)random_between(deep ? 48 : 1, deep    ? 110
                                                              : large ? 2
                                                                      : 20),
        .groups = 1,
        .axes = {{1, 1, 1, 1, 1, 0, 0}},
        .epilogue = {.activation = {LW_UNARY_CLAMP, -0x1p30F, 0x1p30F},
                     .requantization = {.gain = 1, .low = -0x1p30F, .high = 0x1p30F}}};
    for (int i = 1; i < LW_MAX_SPATIAL; i++) {
      conv.axes[i] =
          axis_of_three_taps(large ? random_between(20, 34) : random_between(1, deep ? 5 : 9),
                             random_between(-1, 2), random_between(0, 2));
    }
    conv.input = random_int8(make_dense(&conv));
    check(&lw_conv_winograd_int8, &conv, columns, random_int8(columns * k_of(&conv)), variant);
  }
}

// The greatest sums, and the signs that take each transform of the input furthest from zero.
static void winograd_is_exact_at_extreme_values(void **state) {
  (void)state;
  static const char *const signs[] = {"------", "++++++", "++--++", "-+--++", "+--++-"};
  for (size_t i = 0; i < LW_COUNT_OF(signs); i++) {
    const size_t channels = i < 2 ? LW_MAX_STATIC_K / 36 * 4 : 256, k = 9 * channels;
    lw_convolution conv = {
        .quant = {LW_QUANT_STATIC, LW_I8, .zero = i ? -128 : 127},
        .images = 1,
        .channels = channels,
        .groups = 1,
        .axes = {{1, 1, 1, 1, 1, 0, 0}, axis_of_three_taps(4, 0, 0), axis_of_three_taps(4, 0, 0)},
        .epilogue = {.activation = LW_NO_ACTIVATION}};
    int8_t *input = guarded(make_dense(&conv)), *weights = memset(guarded(2 * k), -128, 2 * k);
    for (size_t at = 0; at < 36; at++) {
      const bool high = i < 2 ? i : signs[i][at / 6] == signs[i][at % 6];
      memset(input + at * channels, high ? 127 : -128, channels);
    }
    conv.input = input;
    memset(weights, 127, k);
    check(&lw_conv_winograd_int8, &conv, 2, weights, 0);
  }
}

// Every height of tile, and then several blocks. The deepest GEMM has extreme values.
static void matrix_kernels_are_exact(void **state) {
  (void)state;
  for (size_t i = LW_GEMV_ROWS + 1; i <= 42; i++) {
    const bool deepest = i == 42;
    const size_t m = i == 41 ? 600 : deepest ? 5 : i;
    const size_t n = deepest ? 2 : i % 16 ? random_between(1, 70) : 300;
    const size_t k = deepest ? LW_MAX_STATIC_K : i % 2 ? 1 + random_bits() % 70 : i % 3 * 16 + 16;
    const lw_quant quant = {LW_QUANT_STATIC, LW_I8,
                            .zero = deepest ? 127 : random_between(-128, 127)};
    int8_t *a = random_int8(m * k), *b = random_int8(n * k);
    if (deepest) memset(a, -128, m * k), memset(b, -128, k), memset(b + k, 127, k);
    lw_gemm gemm = gemm_of(a, &quant, m, b, n, k);
    const lw_cpu cpu = i % 4 < 2 ? small_cpu() : *test_cpu();
    lw_plan_gemm(&gemm, &cpu, 1 + i % 3);
    assert_kernel_name(gemm.plan.kernel->name, "static_matrix");
    lw_blocking *blocking = &gemm.plan.blocking;
    if (i % 5 == 0 && blocking->vector_ukernel) blocking->ukernel = blocking->vector_ukernel;
    lw_run_gemm(&gemm, serial_pool(gemm.plan.threads), guarded(gemm.plan.scratch_bytes));
    check_sums(&gemm, b);
    release_guarded();
  }
}

static void conversions_round_as_asked(void **state) {
  (void)state;
  const lw_quantize_kernels *kernels = lw_quantize_kernels_for(test_cpu());
  assert_kernel_name(kernels->name, "quantize");
  static const float edges[] = {0.5F, -0.5F, 2.5F, -2.5F, 0x1.fffffep-2F, NAN, INFINITY, -3e38F};
  for (size_t count = 0; count < 50; count++) {
    const lw_quant c = {LW_QUANT_STATIC,
                        LW_I8,
                        .scale = count % 3 ? 1 : 0.37F,
                        .levels = count % 4 ? 1 : 127,
                        .zero = random_between(-9, 9),
                        .min = -127,
                        .max = 100,
                        .ties_away = count % 2};
    float *x = guarded(count * sizeof *x), *back = guarded(count * sizeof *x);
    int8_t *values = guarded(count);
    for (size_t i = 0; i < count; i++)
      x[i] = i < LW_COUNT_OF(edges) ? edges[i] : (float)random_between(-600, 600) / 4;
    kernels->quantize(&c, x, values, count);
    kernels->dequantize(&c, values, back, count);
    for (size_t i = 0; i < count; i++) {
      const double whole =
          (c.ties_away ? round : rint)(x[i] * ((float)c.levels * (1 / c.scale))) + c.zero;
      assert_int_equal(values[i], isnan(whole) ? 0 : (int)fmin(fmax(whole, c.min), c.max));
      assert_true(back[i] == (float)(values[i] - c.zero) * c.scale / (float)c.levels);
    }
    release_guarded();
  }
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(convolutions_are_exact),
      cmocka_unit_test(the_deepest_sums_of_extreme_values_do_not_overflow),
      cmocka_unit_test(only_inputs_that_could_overflow_are_split_off),
      cmocka_unit_test(every_group_bounds_the_sums),
  };
  const struct CMUnitTest matrix_tests[] = {
      cmocka_unit_test(convolutions_are_exact),
      cmocka_unit_test(matrix_kernels_are_exact),
  };
  const struct CMUnitTest winograd_tests[] = {
      cmocka_unit_test(winograd_is_exact),
      cmocka_unit_test(winograd_is_exact_at_extreme_values),
  };
  const struct CMUnitTest conversions[] = {cmocka_unit_test(conversions_round_as_asked)};
  return RUN_KERNEL_TESTS(tests, static_int8) | RUN_KERNEL_TESTS(matrix_tests, static_matrix) |
         RUN_KERNEL_TESTS(winograd_tests, winograd_int8) | RUN_KERNEL_TESTS(conversions, quantize);
}
