// The static int8 convolution and conversions, against plain integer and float64 arithmetic.
#include "simd/conv/static_conv.h"
#include "tests/kernels/harness.h"

static const lw_static_int8_kernels *kernels(void) {
  const lw_static_int8_kernels *found = lw_static_int8_kernels_for(test_cpu());
  assert_kernel_name(found->name, "static_int8");
  return found;
}

static int8_t *random_codes(size_t count) {
  int8_t *codes = guarded(count);
  for (size_t i = 0; i < count; i++) codes[i] = (int8_t)random_between(-128, 127);
  return codes;
}

static lw_static_axis random_axis(int32_t longest, int32_t most_taps) {
  lw_static_axis axis = {.output = random_between(1, longest),
                         .taps = random_between(1, most_taps),
                         .stride = random_between(1, 2),
                         .dilation = random_between(0, 3) ? 1 : 2,
                         .before = random_between(0, 1)};
  const int64_t reach = (axis.output - 1) * axis.stride + (axis.taps - 1) * axis.dilation;
  axis.input = reach + 1 - axis.before - random_between(0, 1);
  axis.input = LW_MAX(axis.input, 1);
  return axis;
}

static size_t pixels_of(const lw_static_conv *conv) {
  return conv->images * (size_t)(conv->axes[0].input * conv->axes[1].input * conv->axes[2].input);
}

static double exact_sum(const lw_static_conv *conv, const int8_t *weights, size_t row,
                        size_t channel) {
  int64_t sum = 0;
  for (size_t k = 0; k < conv->depth; k++) {
    size_t tap = k / conv->channels, rest = row, pixel = 0, pixels = 1;
    bool inside = true;
    for (int i = LW_MAX_SPATIAL - 1; i >= 0; i--) {
      const lw_static_axis *axis = &conv->axes[i];
      const int64_t at = (int64_t)(rest % axis->output) * axis->stride +
                         (int64_t)(tap % axis->taps) * axis->dilation - axis->before;
      inside &= at >= 0 && at < axis->input;
      pixel += (size_t)at * pixels;
      pixels *= (size_t)axis->input;
      rest /= axis->output;
      tap /= axis->taps;
    }
    if (!inside) continue;
    const size_t group = (rest * pixels + pixel) * conv->groups + channel / conv->outputs;
    sum += (conv->input[group * conv->channels + k % conv->channels] - conv->zero) *
           weights[channel * conv->depth + k];
  }
  return (double)sum;
}

// Powers of two keep every step of the ending exact.
static double gain_of(size_t channel) { return (channel % 2 ? 0x1p-9 : -0x1p-10); }
static double shift_of(size_t channel) { return (double)(channel % 7) - 2.75; }

static double expected_result(const lw_static_conv *conv, double sum, size_t channel,
                              size_t index) {
  const lw_requantization *e = &conv->requantization;
  double y = fmin(fmax(sum * gain_of(channel) + shift_of(channel), e->low), e->high);
  if (conv->residual) {
    const double other = e->residual_dtype == LW_I8
                             ? (double)((const int8_t *)conv->residual)[index]
                             : ((const float *)conv->residual)[index];
    y = (e->rounds ? rint(y) : y) * e->gain + other * e->residual_gain + e->shift;
    y = fmin(fmax(y, e->last_low), e->last_high);
  }
  return e->dtype == LW_I8 ? rint(y) : y;
}

static void check(lw_static_conv *conv, const int8_t *weights, int variant) {
  const size_t channels = conv->groups * conv->outputs;
  const size_t bytes = lw_static_packed_bytes(conv);
  void *packed = memset(guarded(bytes), 0, bytes);
  const lw_tensor codes = {.data = (void *)weights, .dtype = LW_I8};
  for (size_t c = 0; c < channels; c++)
    lw_static_pack_channel(conv, &codes, c, (float)gain_of(c), (float)shift_of(c), packed);
  conv->packed = packed;
  lw_plan_static_conv(conv, test_cpu(), 1 + (size_t)variant % 5);

  const size_t count = conv->rows * channels;
  const lw_dtype dtype = conv->requantization.dtype;
  conv->output = guarded(count * lw_dtype_size(dtype));
  if (variant % 3 == 1) conv->residual = random_codes(count);
  if (variant % 3 == 2) {
    void *floats = guarded(count * sizeof(float));
    fill_integers(floats, LW_F32, count, -100, 100);
    conv->residual = floats;
  }
  conv->requantization.residual_dtype = variant % 3 == 1 ? LW_I8 : LW_F32;
  void *scratch = guarded(conv->scratch_bytes);
  for (size_t task = 0; task < conv->tasks; task++) lw_run_static_conv(conv, task, scratch);

  for (size_t i = 0; i < count; i++) {
    const double want = expected_result(conv, exact_sum(conv, weights, i / channels, i % channels),
                                        i % channels, i);
    const double got =
        dtype == LW_I8 ? (double)((int8_t *)conv->output)[i] : ((float *)conv->output)[i];
    if (got != want) fail_msg("case %d has %g at %zu, not %g", variant, got, i, want);
  }
  release_guarded();
}

static void convolutions_are_exact(void **state) {
  (void)state;
  for (int variant = 0; variant < 48; variant++) {
    const bool depthwise = variant % 4 == 3, wide = variant % 8 == 0;
    lw_static_conv conv = {.kernels = kernels(),
                           .groups = depthwise ? random_between(2, 90) : 1 + (variant % 4 == 2),
                           .channels = depthwise     ? 1
                                       : variant % 5 ? random_between(1, 20)
                                                     : 16,
                           .outputs = depthwise ? 1 : random_between(1, wide ? 140 : 36),
                           .zero = random_between(-128, 127),
                           .images = random_between(1, 2),
                           .axes = {random_axis(variant % 7 ? 1 : 2, variant % 7 ? 1 : 2),
                                    random_axis(6, wide ? 1 : 2), random_axis(7, wide ? 1 : 3)},
                           .requantization = {.low = -128,
                                              .high = variant % 2 ? 127 : 40,
                                              .gain = 0.5F,
                                              .residual_gain = 0.25F,
                                              .shift = 3,
                                              .last_low = -20,
                                              .last_high = 127,
                                              .rounds = variant % 5 < 3,
                                              .dtype = variant / 4 % 2 ? LW_I8 : LW_F32}};
    conv.depth =
        conv.channels * (size_t)(conv.axes[0].taps * conv.axes[1].taps * conv.axes[2].taps);
    conv.input = random_codes(pixels_of(&conv) * conv.groups * conv.channels);
    check(&conv, random_codes(conv.groups * conv.outputs * conv.depth), variant);
  }
}

static void the_deepest_sums_of_extreme_codes_do_not_overflow(void **state) {
  (void)state;
  const lw_static_axis one = {1, 1, 1, 1, 1, 0};
  for (int code = -128; code <= 127; code += 255) {
    lw_static_conv conv = {.kernels = kernels(),
                           .groups = 1,
                           .channels = LW_MAX_STATIC_DEPTH,
                           .outputs = 2,
                           .depth = LW_MAX_STATIC_DEPTH,
                           .zero = -1 - code,
                           .images = 1,
                           .axes = {one, one, one},
                           .requantization = {.low = -INFINITY, .high = INFINITY, .dtype = LW_F32}};
    conv.input = memset(guarded(conv.depth), code, conv.depth);
    int8_t *weights = memset(guarded(2 * conv.depth), -128, 2 * conv.depth);
    memset(weights, 127, conv.depth);
    check(&conv, weights, 0);
  }
}

static void conversions_round_as_asked(void **state) {
  (void)state;
  static const float edges[] = {0.5F, -0.5F, 2.5F, -2.5F, 0x1.fffffep-2F, NAN, INFINITY, -3e38F};
  for (size_t count = 0; count < 50; count++) {
    const lw_conversion c = {.factor = count % 3 ? 1 : 0.37F,
                             .divisor = count % 4 ? 1 : 127,
                             .zero = random_between(-9, 9),
                             .min = -127,
                             .max = 100,
                             .ties_away = count % 2};
    float *x = guarded(count * sizeof *x), *back = guarded(count * sizeof *x);
    int8_t *codes = guarded(count);
    for (size_t i = 0; i < count; i++)
      x[i] = i < LW_COUNT_OF(edges) ? edges[i] : (float)random_between(-600, 600) / 4;
    kernels()->quantize(&c, x, codes, count);
    kernels()->dequantize(&c, codes, back, count);
    for (size_t i = 0; i < count; i++) {
      const double whole = (c.ties_away ? round : rint)(x[i] * c.factor) + c.zero;
      assert_int_equal(codes[i], isnan(whole) ? 0 : (int)fmin(fmax(whole, c.min), c.max));
      assert_true(back[i] == (float)(codes[i] - c.zero) * c.factor / c.divisor);
    }
    release_guarded();
  }
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(convolutions_are_exact),
      cmocka_unit_test(the_deepest_sums_of_extreme_codes_do_not_overflow),
      cmocka_unit_test(conversions_round_as_asked),
  };
  return RUN_KERNEL_TESTS(tests, static_int8);
}
