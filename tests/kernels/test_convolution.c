#include "simd/conv/conv.h"
#include "simd/conv/depthwise.h"
#include "simd/conv/dot.h"
#include "simd/conv/patch.h"
#include "simd/conv/sparse.h"
#include "simd/conv/winograd.h"
#include "simd/conv/winograd_1d.h"
#include "tests/kernels/gemm.h"

typedef struct problem {
  const lw_conv_method *method;
  lw_dtype dtype;
  size_t images, groups, channels, columns; // the last two of one group
  lw_conv_axis axes[LW_MAX_SPATIAL];
  bool transposed, unpacked, pairs;
  bool real;      // rather than small integers
  float poison;   // for one input element, if not zero
  bool hole;      // the input is zero from its fourth row and column on
  float slope;    // of a leaky ReLU before it, if not zero
  unsigned zeros; // how many eighths of the input are
} problem;

static const lw_conv_axis no_axis = {1, 1, 1, 1, 1, 0, 0};

static lw_conv_axis padded_axis(ptrdiff_t input, ptrdiff_t taps, ptrdiff_t stride) {
  return (lw_conv_axis){input, (input - 1) / stride + 1, taps, stride, 1, taps / 2, 0};
}

// The output's length is free, as it is with any padding after the input.
static lw_conv_axis random_axis(void) {
  return (lw_conv_axis){.input = random_between(1, 6),
                        .output = random_between(1, 5),
                        .taps = random_between(1, 3),
                        .stride = random_between(1, 3),
                        .dilation = random_between(1, 2),
                        .before = random_between(0, 2)};
}

// The input element that a tap of a pixel starts at, or -1 for padding.
static ptrdiff_t source_of(const lw_convolution *conv, size_t pixel, size_t tap) {
  ptrdiff_t offset = 0;
  for (int i = LW_MAX_SPATIAL - 1; i >= 0; i--) {
    const lw_conv_axis *a = &conv->axes[i];
    const ptrdiff_t out = pixel % a->output, shift = (ptrdiff_t)(tap % a->taps) * a->dilation;
    if (conv->transposed && (out + a->before - shift) % a->stride) return -1;
    const ptrdiff_t at = conv->transposed ? (out + a->before - shift) / a->stride
                                          : out * a->stride - a->before + shift;
    if (at < 0 || at >= a->input) return -1;
    offset += at * a->input_stride;
    pixel /= a->output;
    tap /= a->taps;
  }
  return offset + (ptrdiff_t)pixel * conv->image_stride;
}

static void compare(const problem *p, const lw_convolution *conv, const lw_weights *weights,
                    size_t count) {
  const size_t columns = p->groups * p->columns, depth = weights->k;
  for (size_t i = 0; i < count; i++) {
    const size_t column = i % columns, first = column / p->columns * p->channels;
    double sum = lw_load_f32(conv->epilogue.bias.data, p->dtype, column);
    double squared_norm = 0;
    for (size_t tap = 0; tap < depth / p->channels; tap++) {
      const ptrdiff_t source = source_of(conv, i / columns, tap);
      for (size_t c = 0; source >= 0 && c < p->channels; c++) {
        double x = lw_load_f32(conv->input, p->dtype, source + first + c);
        if (p->slope != 0 && x < 0) x *= p->slope;
        sum += x * lw_load_f32(weights->data, p->dtype, column * depth + tap * p->channels + c);
        squared_norm += x * x;
      }
    }
    // A typical sum is sqrt(depth) / 3. Only a poison in the window itself may add to the error.
    const double size =
        squared_norm == 0 ? 0 : sqrt(isfinite(squared_norm) ? fmax(depth, squared_norm) : depth);
    assert_element(conv->epilogue.output, p->dtype, i, sum, p->real ? size * 4e-6 : 0,
                   "%s, %s, %zu groups of %zu to %zu", p->method->name, lw_dtype_name(p->dtype),
                   p->groups, p->channels, p->columns);
  }
}

static void *random_array(const problem *p, size_t count) {
  void *data = guarded(lw_dtype_bytes(p->dtype, count));
  if (p->real)
    fill_uniform(data, p->dtype, count, -1, 1);
  else
    fill_integers(data, p->dtype, count, -3, 3);
  return data;
}

static void run(const problem *p, lw_convolution *conv, size_t threads, size_t bytes) {
  conv->pool = serial_pool(threads);
  conv->epilogue.output = guarded(bytes);
  p->method->run(conv, guarded(p->method->scratch_bytes(conv)));
}

static void check(problem p) {
  const lw_cpu cpu = small_cpu();
  lw_convolution conv = {.cpu = &cpu,
                         .dtype = p.dtype,
                         .slope = p.slope != 0 ? &p.slope : NULL,
                         .images = p.images,
                         .channels = p.groups * p.channels,
                         .groups = p.groups,
                         .depthwise =
                             p.method == &lw_conv_depthwise || p.method == &lw_conv_sliding,
                         .transposed = p.transposed};
  const size_t gap = p.pairs ? 0 : random_bits() % 2, columns = p.groups * p.columns;
  size_t depth = p.channels, count = p.images * columns;
  conv.image_stride = conv.channels + gap;
  for (int i = LW_MAX_SPATIAL - 1; i >= 0; i--) {
    conv.axes[i] = p.axes[i];
    conv.axes[i].input_stride = conv.image_stride;
    conv.image_stride *= p.axes[i].input;
    depth *= p.axes[i].taps;
    count *= p.axes[i].output;
  }
  void *input = random_array(&p, p.images * conv.image_stride - gap);
  const lw_conv_axis *down = &conv.axes[1], *across = &conv.axes[2];
  for (size_t i = 0; p.zeros && i < p.images * conv.image_stride - gap; i++)
    if (random_bits() % 8 < p.zeros) lw_store_f32(input, p.dtype, i, 0);
  if (p.poison != 0) {
    const ptrdiff_t y = random_between(0, (int32_t)down->input - 1);
    const ptrdiff_t x = random_between(0, (int32_t)across->input - 1);
    lw_store_f32(input, p.dtype, y * down->input_stride + x * across->input_stride, p.poison);
  }
  for (ptrdiff_t y = 3; p.hole && y < down->input; y++)
    for (ptrdiff_t i = 3 * across->input_stride; i < down->input_stride - (ptrdiff_t)gap; i++)
      lw_store_f32(input, p.dtype, y * down->input_stride + i, 0);
  conv.input = input;
  const size_t matrices = conv.depthwise ? 1 : p.groups;
  const lw_weights w = {.data = random_array(&p, columns * depth),
                        p.dtype,
                        columns / matrices,
                        depth,
                        .n_stride = depth,
                        .k_stride = 1};
  const lw_gemm_family packer = !p.pairs             ? LW_GEMM_float
                                : p.dtype == LW_BF16 ? LW_GEMM_bf16
                                                     : LW_GEMM_f16_pairs;
  conv.weights = p.unpacked ? w : packed_floats(lw_gemm_kernel_for(packer, &cpu), &w, matrices);
  conv.epilogue = (lw_epilogue){.bias = {random_array(&p, columns), p.dtype, false},
                                .activation = LW_NO_ACTIVATION,
                                .dtype = p.dtype};
  if (p.hole) memset((void *)conv.epilogue.bias.data, 0, lw_dtype_bytes(p.dtype, columns));
  run(&p, &conv, 1, lw_dtype_bytes(p.dtype, count));
  compare(&p, &conv, &w, count);
  const void *alone = conv.epilogue.output;
  run(&p, &conv, 5, lw_dtype_bytes(p.dtype, count));
  assert_memory_equal(alone, conv.epilogue.output, lw_dtype_bytes(p.dtype, count));
  release_guarded();
}

static problem random_problem(const lw_conv_method *method) {
  problem p = {method,
               float_dtypes[random_bits() % 3],
               random_between(1, 2),
               random_between(1, 2),
               random_between(1, 5),
               random_between(1, 20),
               .unpacked = random_bits() % 4 == 0};
  const int spatial = random_between(1, LW_MAX_SPATIAL);
  for (int i = 0; i < LW_MAX_SPATIAL; i++)
    p.axes[i] = i < LW_MAX_SPATIAL - spatial ? no_axis : random_axis();
  return p;
}

static void any_window_is_exact(void **state) {
  (void)state;
  assert_kernel_name(lw_float_kernels_for(test_cpu())->name, "float");
  for (int i = 0; i < 60; i++) check(random_problem(&lw_conv_igemm));
  check((problem){&lw_conv_igemm, LW_F32, 1, 1, 3, 9,
                  .axes = {no_axis, padded_axis(35, 7, 2), padded_axis(34, 7, 2)}});
  check((problem){&lw_conv_igemm, LW_F16, 1, 1, 70, 3,
                  .axes = {no_axis, no_axis, padded_axis(250, 3, 1)}});
}

static void transposed_is_exact(void **state) {
  (void)state;
  for (int i = 0; i < 60; i++) {
    problem p = random_problem(&lw_conv_igemm);
    p.transposed = true;
    p.axes[2].output += 6;
    p.axes[2].taps += i % 3;
    check(p);
  }
}

static void sparse_is_exact(void **state) {
  (void)state;
  assert_kernel_name(lw_sparse_kernels_for(test_cpu())->name, "sparse");
  static const float poisons[] = {0, 0, NAN, INFINITY};
  for (unsigned i = 0; i < 45; i++) {
    problem p = random_problem(&lw_conv_sparse);
    p.dtype = LW_F32;
    p.groups = 1;
    p.unpacked = false;
    p.zeros = i % 9;
    p.poison = poisons[i % 4];
    if (i % 3 == 1) p.channels = random_between(60, 140), p.axes[0] = no_axis;
    if (i % 3 == 2) p.columns = random_between(30, 170);
    check(p);
  }
  check((problem){&lw_conv_sparse,
                  LW_F32,
                  2,
                  1,
                  64,
                  9,
                  {no_axis, padded_axis(27, 1, 2), padded_axis(20, 3, 1)},
                  .zeros = 5});
}

static void few_columns_are_exact(void **state) {
  (void)state;
  assert_kernel_name(lw_dot_kernels_for(test_cpu())->name, "dot");
  for (size_t i = 0; i < 24; i++) {
    problem p = random_problem(&lw_conv_dot);
    p.dtype = LW_F32;
    p.groups = 1;
    p.unpacked = false;
    p.channels = random_between(1, 40);
    p.columns = 1 + i % LW_DOT_COLUMNS;
    p.axes[2].output += i % 3 ? 0 : 40;
    check(p);
  }
}

static void bf16_dot_products_are_exact(void **state) {
  (void)state;
  assert_kernel_name(lw_bf16_kernels_for(test_cpu())->name, "bf16");
  for (int i = 0; i < 40; i++) {
    problem p = random_problem(&lw_conv_igemm);
    p.dtype = LW_BF16;
    p.channels *= 2;
    p.pairs = true;
    p.unpacked = false;
    p.transposed = i % 2;
    check(p);
  }
}

static void matrix_units_are_exact(void **state) {
  (void)state;
  assert_kernel_name(lw_float_matrix_kernels_for(test_cpu())->name, "float_matrix");
  for (int i = 0; i < 40; i++) {
    problem p = random_problem(&lw_conv_igemm);
    p.transposed = i % 2;
    p.axes[2].output += 14;
    if (i % 4 < 2) p.dtype = LW_F16, p.channels *= 2;
    p.pairs = i % 4 < 2 && !p.unpacked && lw_f16_pairs_tier(test_cpu());
    check(p);
  }
  // These are large enough for Accelerate too.
  for (int i = 0; i < 4; i++) {
    problem p = {&lw_conv_igemm,
                 float_dtypes[i % 3],
                 1,
                 1 + i / 3,
                 55,
                 34,
                 {no_axis, padded_axis(5, 3, 1), padded_axis(20, 3, 1)},
                 .transposed = i == 0,
                 .unpacked = i == 2};
    p.axes[2].stride += p.transposed;
    check(p);
  }
}

static void winograd_leaves_matrix_units_their_work(void **state) {
  (void)state;
  lw_cpu cpu = *test_cpu();
  const lw_convolution conv = {.cpu = &cpu,
                               .images = 1,
                               .channels = 64,
                               .groups = 1,
                               .axes = {no_axis, padded_axis(56, 3, 1), padded_axis(56, 3, 1)},
                               .weights = {lw_float_kernels_for(&cpu), .n = 64, .k = 9 * 64}};
  assert_ptr_equal(lw_cheapest_conv_method(&conv, 0), &lw_conv_igemm);
  cpu.use &= LW_CPU_NEON | LW_CPU_AVX2;
  assert_ptr_equal(lw_cheapest_conv_method(&conv, 0), &lw_conv_winograd);
}

// It needs no scratch for a copy of the input, unless that is padded.
static void fp16_is_read_in_place(void **state) {
  (void)state;
  assert_kernel_name(lw_f16_kernels_for(test_cpu())->name, "f16");
  const lw_conv_axis line = {.input = 4096, .output = 4096, 1, 1, 1, .input_stride = 64};
  const lw_convolution conv = {.cpu = test_cpu(),
                               .dtype = LW_F16,
                               .images = 1,
                               .channels = 64,
                               .groups = 1,
                               .axes = {no_axis, no_axis, line},
                               .weights = {.dtype = LW_F16, 16, 64, 64, 1}};
  assert_true(lw_conv_igemm.scratch_bytes(&conv) < 4096 * 64);
  for (int i = 0; i < 40; i++) {
    problem p = random_problem(&lw_conv_igemm);
    p.dtype = LW_F16;
    p.transposed = i % 2;
    check(p);
  }
}

static void depthwise_is_exact(void **state) {
  (void)state;
  assert_kernel_name(lw_depthwise_kernels_for(test_cpu())->name, "depthwise");
  static const size_t groups[][2] = {{1, 1},  {1, 1}, {1, 2}, {1, 3},
                                     {1, 19}, {2, 2}, {3, 4}, {4, 4}};
  for (size_t i = 0; i < 72; i++) {
    problem p = random_problem(&lw_conv_depthwise);
    p.channels = groups[i % LW_COUNT_OF(groups)][0];
    p.columns = groups[i % LW_COUNT_OF(groups)][1];
    p.groups = random_between(2, (int32_t)(130 / p.columns));
    p.transposed = i % 3 == 0;
    assert_true(lw_suits_depthwise(p.groups, p.channels, p.columns));
    check(p);
  }
  for (ptrdiff_t taps = 3; taps <= 7; taps += 2) {
    check((problem){
        &lw_conv_depthwise, LW_F32, 1, 17, 1, 1,
        .axes = {no_axis, padded_axis(15, taps, taps == 5 ? 2 : 1), padded_axis(14, taps, 1)}});
  }
  check((problem){&lw_conv_depthwise, LW_BF16, 1, 5, 1, 1,
                  .axes = {no_axis, no_axis, padded_axis(700, 4, 1)}});
}

static void direct_is_exact(void **state) {
  (void)state;
  assert_kernel_name(lw_patch_kernels_for(test_cpu())->name, "patch");
  for (int i = 0; i < 60; i++) {
    problem p = random_problem(&lw_conv_direct);
    p.groups = 1;
    p.columns += i % 3 * 16;
    p.unpacked = false;
    p.axes[0] = no_axis;
    if (i % 6 == 0) p.axes[2] = padded_axis(random_between(20, 300), 1 + i % 4, 1);
    check(p);
  }
}

static void sliding_is_exact(void **state) {
  (void)state;
  for (int i = 0; i < 72; i++) {
    problem p = random_problem(&lw_conv_sliding);
    p.dtype = float_dtypes[i % 3];
    p.channels = p.columns = 1;
    p.groups = random_between(2, i % 4 ? 40 : 150);
    p.unpacked = false;
    if (i % 4 == 0) p.axes[0] = no_axis;
    p.axes[1].dilation = 1;
    p.axes[2] = (lw_conv_axis){.input = random_between(1, 40),
                               .output = random_between(1, i % 5 ? 12 : 40),
                               .taps = 3 + i / 3 % 3 * 2,
                               .stride = 1 + i / 9 % 2,
                               .dilation = 1,
                               .before = random_between(0, i % 7 ? 3 : 30)};
    check(p);
  }
}

static problem winograd(lw_dtype dtype, ptrdiff_t height, ptrdiff_t width, size_t channels,
                        size_t columns) {
  return (problem){&lw_conv_winograd,
                   dtype,
                   1,
                   1,
                   channels,
                   columns,
                   {no_axis, padded_axis(height, 3, 1), padded_axis(width, 3, 1)},
                   .real = true};
}

static void winograd_is_close(void **state) {
  (void)state;
  assert_kernel_name(lw_winograd_kernels_for(test_cpu())->name, "winograd");
  FOR_EACH_FLOAT (dtype) {
    problem p = winograd(dtype, 5 + dtype, 8 - dtype, 19, 35);
    p.images = 2;
    p.axes[1].before = dtype;
    check(p);
  }
  check(winograd(LW_F32, 4, 7, 300, 5));
  check(winograd(LW_F32, 43, 41, 2, 3));
}

static void winograd_keeps_outliers_in_their_windows(void **state) {
  (void)state;
  static const float poisons[] = {INFINITY, NAN, 1e20F, -1e8F, 1e6F, 1e4F};
  for (size_t i = 0; i < 6 * LW_COUNT_OF(poisons); i++) {
    problem p = winograd(float_dtypes[i % 3], 9, 10, 8, i % 2 ? 8 : 35);
    p.poison = poisons[i / 6];
    check(p);
  }
}

static void winograd_sums_zeros_to_zero(void **state) {
  (void)state;
  for (size_t i = 0; i < 9; i++) {
    problem p = winograd(float_dtypes[i % 3], 5 + i / 3, 9 - i / 3 * 2, 9, 35);
    p.hole = true;
    check(p);
  }
}

static void winograd_trusts_ordinary_tiles(void **state) {
  (void)state;
  enum { TILES = 200 };
  const size_t width = lw_float_kernels_for(test_cpu())->nr;
  float *points = guarded(LW_WINOGRAD_POINTS * width * sizeof *points);
  float *pixels = guarded(LW_WINOGRAD_OUTPUT * LW_WINOGRAD_OUTPUT * width * sizeof *pixels);
  int doubted = 0;
  for (size_t i = 0; i < TILES; i++) {
    fill_uniform(points, LW_F32, LW_WINOGRAD_POINTS * width, -1, 1);
    doubted += lw_winograd_kernels_for(test_cpu())
                   ->transform_output(points, width, 1 + i % 4, pixels, width) != 0;
  }
  assert_in_range(doubted, 0, TILES / 50);
  release_guarded();
}

static problem winograd_1d(lw_dtype dtype, ptrdiff_t length, ptrdiff_t taps, ptrdiff_t dilation,
                           size_t channels, size_t columns) {
  const lw_conv_axis line = {length, length, taps, 1, dilation, taps / 2 * dilation, 0};
  return (problem){&lw_conv_winograd_1d,     dtype,       1, 1, channels, columns,
                   {no_axis, no_axis, line}, .real = true};
}

static void winograd_1d_is_close(void **state) {
  (void)state;
  assert_kernel_name(lw_winograd_1d_kernels_for(test_cpu())->name, "winograd_1d");
  for (ptrdiff_t taps = 2; taps < 22; taps++) {
    problem p = winograd_1d(float_dtypes[taps % 3], random_between(1, 40), taps,
                            random_between(1, 5), random_between(1, 20), random_between(1, 36));
    if (taps % 6 == 0) p.slope = 0.25F;
    check(p);
  }
  // Many blocks that share their weights; and pieces, of which the weights are too many to keep.
  check(winograd_1d(LW_F32, 700, 7, 3, 3, 5));
  check(winograd_1d(LW_F32, 9, 6, 1, 150, 70));
  check(winograd_1d(LW_F32, 30, 3, 64, 4, 130));
}

static void winograd_1d_takes_any_axis_and_phases(void **state) {
  (void)state;
  for (int i = 0; i < 48; i++) {
    problem p = random_problem(&lw_conv_winograd_1d);
    p.real = true;
    p.unpacked = false;
    p.transposed = i % 2;
    for (int j = 0; p.transposed && j < LW_MAX_SPATIAL; j++) p.axes[j].stride = 1;
    lw_conv_axis *axis = &p.axes[i % 3];
    *axis = random_axis();
    axis->output += 6;
    axis->stride = p.transposed ? 1 + i / 6 % 2 * 2 : 1;
    axis->taps += 2 * axis->stride;
    check(p);
  }
}

static void winograd_1d_keeps_outliers_in_their_windows(void **state) {
  (void)state;
  static const float poisons[] = {INFINITY, NAN, 1e20F, -1e8F, 1e6F, 1e4F};
  for (size_t i = 0; i < 9 * LW_COUNT_OF(poisons); i++) {
    problem p = winograd_1d(float_dtypes[i % 3], 30, 2 + i % 9, 1 + i % 2, 8, i % 4 ? 8 : 35);
    p.poison = poisons[i / 9];
    check(p);
  }
}

static void winograd_1d_sums_zeros_to_zero(void **state) {
  (void)state;
  for (ptrdiff_t taps = 2; taps < 12; taps++) {
    problem p = winograd_1d(float_dtypes[taps % 3], 20, taps, 1 + taps % 2, 9, 35);
    p.axes[1] = padded_axis(4, 1, 1);
    p.hole = true;
    check(p);
  }
}

static void igemm_applies_a_leaky_relu(void **state) {
  (void)state;
  for (int i = 0; i < 10; i++) {
    problem p = random_problem(&lw_conv_igemm);
    p.dtype = LW_F32;
    p.slope = 0.25F;
    check(p);
  }
}

static void winograd_suits_only_learned_weights(void **state) {
  (void)state;
  enum { COLUMNS = 37, DEPTH = 9 * 16, LAST = (COLUMNS - 1) * DEPTH };
  enum { LEARNED, DEAD, WHOLE, DOMINATED, KINDS };
  for (size_t i = 0; i < 3 * KINDS; i++) {
    const lw_dtype dtype = float_dtypes[i % 3];
    const size_t kind = i / 3;
    char *data = guarded(lw_dtype_bytes(dtype, COLUMNS * DEPTH));
    char *last = data + lw_dtype_bytes(dtype, LAST);
    fill_uniform(data, dtype, COLUMNS * DEPTH, -0.03F, 0.03F);
    if (kind == DEAD) fill_integers(last, dtype, DEPTH, 0, 0);
    if (kind == WHOLE) fill_integers(last, dtype, DEPTH, -3, 3);
    if (kind == DOMINATED) lw_store_f32(last, dtype, DEPTH - 1, -1000);
    const lw_weights weights = packed_floats(lw_float_kernels_for(test_cpu()),
                                             &(lw_weights){.data = data, dtype, COLUMNS, DEPTH}, 1);
    const lw_convolution conv = {.cpu = test_cpu(),
                                 .groups = 1,
                                 .axes = {no_axis, padded_axis(8, 3, 1), padded_axis(8, 3, 1)},
                                 .weights = weights};
    assert_int_equal(lw_conv_winograd.suits_weights(&conv), kind <= DEAD);
    release_guarded();
  }
}

int main(void) {
  ask_for_openblas();
  const struct CMUnitTest tests[] = {cmocka_unit_test(any_window_is_exact),
                                     cmocka_unit_test(transposed_is_exact),
                                     cmocka_unit_test(sparse_is_exact),
                                     cmocka_unit_test(few_columns_are_exact),
                                     cmocka_unit_test(depthwise_is_exact),
                                     cmocka_unit_test(direct_is_exact),
                                     cmocka_unit_test(sliding_is_exact),
                                     cmocka_unit_test(winograd_is_close),
                                     cmocka_unit_test(winograd_keeps_outliers_in_their_windows),
                                     cmocka_unit_test(winograd_sums_zeros_to_zero),
                                     cmocka_unit_test(winograd_trusts_ordinary_tiles),
                                     cmocka_unit_test(winograd_1d_is_close),
                                     cmocka_unit_test(winograd_1d_takes_any_axis_and_phases),
                                     cmocka_unit_test(winograd_1d_keeps_outliers_in_their_windows),
                                     cmocka_unit_test(winograd_1d_sums_zeros_to_zero),
                                     cmocka_unit_test(igemm_applies_a_leaky_relu),
                                     cmocka_unit_test(winograd_suits_only_learned_weights)};
  const struct CMUnitTest bf16_tests[] = {cmocka_unit_test(bf16_dot_products_are_exact)};
  const struct CMUnitTest f16_tests[] = {cmocka_unit_test(fp16_is_read_in_place)};
  const struct CMUnitTest matrix_tests[] = {
      cmocka_unit_test(matrix_units_are_exact),
      cmocka_unit_test(winograd_leaves_matrix_units_their_work)};
  return RUN_KERNEL_TESTS(tests, float) | RUN_KERNEL_TESTS(matrix_tests, float_matrix) |
         RUN_KERNEL_TESTS(bf16_tests, bf16) | RUN_KERNEL_TESTS(f16_tests, f16);
}
