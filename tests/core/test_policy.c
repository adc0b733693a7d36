// Which engine has a node on each CPU, and the reason that `explain` gives.
#include "partitioner/policy.h"
#include "tests/core/trial.h"

#define NONE LW_NO_VALUE

typedef lw_value builder(trial *t);

static void expect(builder *build, const char *op, const char *options, const char *engine,
                   const char *words) {
  trial t = trial_begin(0);
  trial_output(&t, build(&t));
  trial_load(&t, options);
  const lw_node_info info = trial_info(&t, op);
  if (strcmp(info.engine, engine) != 0 || !strstr(info.reason, words))
    fail_msg("%s is on %s: %s, in%s", op, info.engine, info.reason, t.story);
  trial_end(&t);
}

static lw_value dequantize(trial *t, lw_value q, int rank, double scale) {
  return trial_node(t, "dequantize", q, trial_scalar(t, LW_F32, rank, scale), NONE, "dtype=%d",
                    LW_F32);
}

static lw_value quantize(trial *t, lw_value x) {
  return trial_node(t, "quantize", x, trial_scalar(t, LW_F32, 2, 0.5), NONE,
                    "dtype=%d min=-128 max=127", LW_I8);
}

static lw_value int8_input(trial *t) {
  return dequantize(t, trial_input(t, LW_I8, "3,64"), 2, 0.1);
}

static lw_value int8_weight(trial *t) {
  return dequantize(t, trial_constant(t, LW_I8, -127, 127, "32,64"), 2, 0.01);
}

static lw_value linear(trial *t, lw_value x, lw_value weight) {
  return trial_node(t, "linear", x, weight, NONE, " ");
}

static lw_value float_linear(trial *t, lw_dtype dtype) {
  return linear(t, trial_input(t, dtype, "3,64"), trial_constant(t, dtype, -1, 1, "32,64"));
}

static lw_value fp32_linear(trial *t) { return float_linear(t, LW_F32); }
static lw_value fp16_linear(trial *t) { return float_linear(t, LW_F16); }
static lw_value fp64_linear(trial *t) { return float_linear(t, LW_F64); }
static lw_value int8_linear(trial *t) {
  return quantize(t, linear(t, int8_input(t), int8_weight(t)));
}

static lw_value weight_only_linear(trial *t) {
  return linear(t, trial_input(t, LW_F32, "3,64"), int8_weight(t));
}

static lw_value per_token_input(trial *t) {
  const lw_value x = trial_input(t, LW_F32, "3,64");
  const lw_value scale =
      trial_node(t, "choose_scale", x, NONE, NONE,
                 "fn=asymmetric block=1,0 min=-128 max=127 epsilon=1e-7 dtype=%d", LW_F32);
  const lw_value q =
      trial_node(t, "quantize", x, scale, scale + 1, "block=1,0 min=-128 max=127 dtype=%d", LW_I8);
  return trial_node(t, "dequantize", q, scale, scale + 1, "block=1,0 dtype=%d", LW_F32);
}

static lw_value dynamic_linear(trial *t) { return linear(t, per_token_input(t), int8_weight(t)); }

static lw_value grouped_linear(trial *t) {
  const lw_value weight =
      trial_node(t, "dequantize", trial_constant(t, LW_I8, -8, 7, "32,64"),
                 trial_constant(t, LW_F32, 0.01, 0.1, "32,2"), NONE, "dtype=%d block=1,32", LW_F32);
  return linear(t, per_token_input(t), weight);
}

static lw_value sum_as_floats(trial *t) {
  return trial_node(t, "binary", int8_input(t), int8_input(t), NONE, "fn=add");
}

static lw_value int8_sum(trial *t) { return quantize(t, sum_as_floats(t)); }

static void the_first_engine_gives_the_rows_reason(void **state) {
  (void)state;
  expect(fp32_linear, "linear", "target=zen3", "simd", "measured on Zen 3");
  expect(fp32_linear, "linear", "target=apple-m1", "xnnpack", "not measured");
  expect(dynamic_linear, "linear", "target=apple-m1", "xnnpack", "not measured");
  expect(weight_only_linear, "linear", "target=apple-m1 int8_activations=1", "simd", "each block");
}

static void expect_gemm(const char *options, const char *op, const char *x, const char *weight,
                        const char *attrs, const char *kernel) {
  trial t = trial_begin(0);
  const lw_value a = trial_input(&t, LW_F32, "%s", x);
  const lw_value b = strcmp(op, "matmul") == 0 ? trial_input(&t, LW_F32, "%s", weight)
                                               : trial_constant(&t, LW_F32, -1, 1, "%s", weight);
  trial_output(&t, trial_node(&t, op, a, b, NONE, "%s", attrs));
  trial_load(&t, options);
  const lw_node_info info = trial_info(&t, op);
  assert_string_equal(strcmp(info.engine, "simd") == 0 ? info.kernel : info.engine, kernel);
  trial_end(&t);
}

static void float_gemms_go_to_matrix_units(void **state) {
  (void)state;
  const char *m1 = "target=apple-m1", *m4 = "target=apple-m4";
  expect_gemm(m4, "linear", "5,8", "8,8", " ", "linear.f32.gemm.sme");
  expect_gemm(m4, "linear", "4,8", "8,8", " ", "linear.f32.gemv.neon");
  expect_gemm(m4, "matmul", "2,9,8", "2,8,3", " ", "matmul.f32.gemm.sme");
  expect_gemm("target=apple-m4 isa=-sme", "linear", "5,8", "8,8", " ", "xnnpack");
  expect_gemm("target=apple-m4 isa=-sme", "linear", "48,128", "128,128", " ",
              "linear.f32.gemm.accelerate");
  expect_gemm(m1, "linear", "2,24,128", "128,128", " ", "linear.f32.gemm.accelerate");
  expect_gemm(m1, "linear", "47,128", "128,128", " ", "xnnpack");
  expect_gemm("target=apple-m1 isa=-accelerate", "linear", "48,128", "128,128", " ", "xnnpack");
  const char *ours = "target=apple-m1 engines=simd";
  expect_gemm(ours, "matmul", "2,24,128", "2,128,128", " ", "matmul.f32.gemm.neon");
  const char *plain = "stride=1,1 dilation=1,1 before=1,1 after=1,1";
  expect_gemm(m4, "conv", "1,28,28,64", "64,3,3,64", plain, "conv.f32.igemm.sme");
  expect_gemm(m1, "conv", "1,28,28,64", "64,3,3,64", plain, "conv.f32.igemm.accelerate");
  const char *transposed = "stride=2,2 dilation=1,1 before=0,0 after=0,0 transposed=1";
  expect_gemm(ours, "conv", "1,7,7,64", "64,2,2,64", transposed, "conv.f32.igemm.accelerate");
  expect_gemm(ours, "conv", "1,6,7,64", "64,2,2,64", transposed, "conv.f32.igemm.neon");
  expect(fp16_linear, "linear", "target=apple-m4 fp16_accumulation=1", "simd", "SME");
}

static void a_later_engine_gives_the_refusal_before_it(void **state) {
  (void)state;
  expect(weight_only_linear, "linear", "target=zen3 isa=scalar int8_activations=1", "xnnpack",
         "no vector instruction set");
  expect(fp32_linear, "linear", "target=apple-m1 engines=simd", "simd", "leaves XNNPACK out");
  expect(fp32_linear, "linear", "target=scalar", "fallback", "without AVX2");
  expect(fp64_linear, "linear", "target=apple-m1", "simd", "float64");
}

static void xnnpack_goes_first_only_in_the_rows_type(void **state) {
  (void)state;
  expect(fp16_linear, "linear", "target=apple-m1 fp16_accumulation=1", "xnnpack", "in fp16");
  expect(fp16_linear, "linear", "target=apple-m1", "simd", "fp16_accumulation is off");
  expect(fp16_linear, "linear", "target=apple-m1 engines=xnnpack", "xnnpack", "our kernels out");
  expect(int8_sum, "binary.add", "target=zen3", "xnnpack", "stays in int8");
  expect(sum_as_floats, "binary.add", "target=zen3", "simd", "needed as floats");
}

static void int8_layers_stay_ours_on_intel(void **state) {
  (void)state;
  builder *const layers[] = {int8_linear, dynamic_linear, grouped_linear};
  for (size_t i = 0; i < LW_COUNT_OF(layers); i++) {
    expect(layers[i], "linear", "target=alderlake", "simd", "AVX-VNNI (measured on Zen 5)");
    expect(layers[i], "linear", "target=sapphirerapids", "simd", "AMX (not measured)");
    expect(layers[i], "linear", "target=sapphirerapids isa=-amx", "simd", "most layers");
    expect(layers[i], "linear", "target=zen4", "simd", "most layers");
  }
  expect(weight_only_linear, "linear", "target=alderlake", "simd", "Zen");
}

static lw_value static_linear_of(trial *t, int m, int n, int k) {
  const lw_value x = dequantize(t, trial_input(t, LW_I8, "%d,%d", m, k), 2, 0.1);
  const lw_value weight =
      dequantize(t, trial_constant(t, LW_I8, -127, 127, "%d,%d", n, k), 2, 0.01);
  return quantize(t, linear(t, x, weight));
}

static void expect_static(const char *options, int m, int n, int k, const char *engine,
                          const char *kernel) {
  trial t = trial_begin(0);
  trial_output(&t, static_linear_of(&t, m, n, k));
  trial_load(&t, options);
  assert_string_equal(trial_info(&t, "linear").engine, engine);
  assert_non_null(strstr(trial_info(&t, "linear").kernel, kernel));
  trial_end(&t);
}

static void integer_layers_go_to_arms_matrix_instructions(void **state) {
  (void)state;
  builder *const layers[] = {int8_linear, dynamic_linear, grouped_linear};
  for (size_t i = 0; i < LW_COUNT_OF(layers); i++)
    expect(layers[i], "linear", "target=apple-m4", "simd", "integer GEMM uses SME");
  expect(grouped_linear, "linear", "target=graviton3", "simd", "i8mm");
  expect(dynamic_linear, "linear", "target=graviton3", "xnnpack", "on Arm");
  expect_static("target=apple-m4", 32, 64, 256, "simd", "sme");
  expect_static("target=apple-m4 isa=-sme", 32, 64, 256, "xnnpack", "qs8");
  expect_static("target=apple-m4 isa=-sme engines=simd", 32, 64, 256, "simd", "neondot");
  expect_static("target=graviton3", 32, 64, 256, "simd", "i8mm");
  expect_static("target=graviton3", 31, 64, 256, "xnnpack", "qs8");
  expect_static("target=graviton3", 32, 63, 256, "xnnpack", "qs8");
  expect_static("target=graviton3", 32, 64, 255, "xnnpack", "qs8");
}

static void neon_keeps_the_layers_that_count_less(void **state) {
  (void)state;
  expect(grouped_linear, "linear", "target=apple-m1", "simd", "keeps the scales exact");
  expect(grouped_linear, "linear", "target=apple-m4 isa=-sme", "simd", "keeps the scales exact");
  expect(grouped_linear, "linear", "target=neon isa=-dot", "xnnpack", "on Arm");
  expect(weight_only_linear, "linear", "target=apple-m1", "simd", "weight-only kernels");
  expect(weight_only_linear, "linear", "target=neon isa=-dot", "xnnpack", "on Arm");

  const char *plain = "stride=1,1 dilation=1,1 before=1,1 after=1,1";
  const char *strided = "stride=2,2 dilation=1,1 before=1,1 after=1,1";
  const char *dilated = "stride=1 dilation=3 before=9 after=9";
  const char *const targets[] = {"target=neon", "target=apple-m1 isa=-accelerate"};
  for (size_t i = 0; i < LW_COUNT_OF(targets); i++) {
    expect_gemm(targets[i], "conv", "1,7,7,32", "32,3,3,32", plain, "conv.f32.winograd.neon");
    expect_gemm(targets[i], "conv", "1,28,28,16", "16,3,3,16", plain, "conv.f32.winograd.neon");
    expect_gemm(targets[i], "conv", "1,500,64", "64,7,64", dilated, "conv.f32.winograd_1d.neon");
    expect_gemm(targets[i], "conv", "1,500,8", "8,7,8", dilated, "xnnpack");
    expect_gemm(targets[i], "conv", "1,9,9,32", "32,3,3,32", plain, "xnnpack");
    expect_gemm(targets[i], "conv", "1,28,28,3", "32,3,3,3", plain, "xnnpack");
    expect_gemm(targets[i], "conv", "1,28,28,32", "32,3,3,32", strided, "xnnpack");
  }
  expect_gemm("target=neon winograd=0", "conv", "1,7,7,32", "32,3,3,32", plain, "xnnpack");
}

static void expect_halves(const char *options, lw_dtype dtype, int rows, const char *kernel) {
  trial t = trial_begin(0);
  trial_output(&t, linear(&t, trial_input(&t, dtype, "%d,64", rows),
                          trial_constant(&t, dtype, -1, 1, "32,64")));
  trial_load(&t, options);
  assert_string_equal(trial_info(&t, "linear").kernel, kernel);
  trial_end(&t);
}

static void halves_get_their_own_instructions_on_arm(void **state) {
  (void)state;
  expect_halves("target=graviton3", LW_F16, 9, "linear.f16.gemm.neonfhm");
  expect_halves("target=graviton3 isa=-fhm", LW_F16, 9, "linear.f16.gemm.neon");
  expect_halves("target=apple-m4", LW_F16, 4, "linear.f16.gemv.sme");
  expect_halves("target=apple-m4", LW_F16, 5, "linear.f16.gemm.sme");
  expect_halves("target=graviton3", LW_BF16, 1, "linear.bf16.gemv.neonbf16");
  expect_halves("target=graviton3", LW_BF16, 9, "linear.bf16.gemm.neonbf16");
  expect_halves("target=apple-m4", LW_BF16, 1, "linear.bf16.gemv.neon");
}

// tanh(x), a convolution, the activation if any, and pooling.
static void expect_conv(const char *target, int side, int channels, const char *weight, int groups,
                        const char *activation, const char *engine) {
  trial t = trial_begin(0);
  lw_value x = trial_input(&t, LW_F32, "1,%d,%d,%d", side, side, channels);
  x = trial_node(&t, "unary", x, NONE, NONE, "fn=tanh");
  x = trial_node(&t, "conv", x, trial_constant(&t, LW_F32, -1, 1, "%s", weight), NONE, "groups=%d",
                 groups);
  if (activation) x = trial_node(&t, "unary", x, NONE, NONE, "fn=%s alpha=0 beta=6", activation);
  trial_output(&t, trial_node(&t, "pool", x, NONE, NONE, "fn=max window=2,2 stride=2,2"));
  trial_load(&t, target);
  assert_string_equal(trial_info(&t, "conv").engine, engine);
  assert_non_null(strstr(trial_info(&t, "conv").reason, "measured on Zen 3"));
  trial_end(&t);
}

static void shallow_and_depthwise_layers_are_ours(void **state) {
  (void)state;
  expect_conv("target=zen3", 56, 16, "64,1,1,16", 1, NULL, "simd");
  expect_conv("target=zen4", 56, 64, "256,1,1,64", 1, "clamp", "simd");
  expect_conv("target=zen3", 58, 144, "144,3,3,1", 144, "clamp", "simd");
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(the_first_engine_gives_the_rows_reason),
      cmocka_unit_test(float_gemms_go_to_matrix_units),
      cmocka_unit_test(a_later_engine_gives_the_refusal_before_it),
      cmocka_unit_test(xnnpack_goes_first_only_in_the_rows_type),
      cmocka_unit_test(int8_layers_stay_ours_on_intel),
      cmocka_unit_test(integer_layers_go_to_arms_matrix_instructions),
      cmocka_unit_test(neon_keeps_the_layers_that_count_less),
      cmocka_unit_test(halves_get_their_own_instructions_on_arm),
      cmocka_unit_test(shallow_and_depthwise_layers_are_ours),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
