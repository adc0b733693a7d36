// Quantized layers against the fallback, which dequantizes and computes in floats. XNNPACK and our
// own kernels get the same cases.
#include <math.h>

#include "tests/core/trial.h"

#define NONE LW_NO_VALUE

static const char *const engines[] = {"engines=xnnpack,fallback", "engines=simd,fallback", ""};
enum { XNNPACK_ONLY, ENGINE_CHOICES = LW_COUNT_OF(engines) };

typedef struct qparams {
  double scale;
  int zero;
} qparams;

static lw_value dequantized(trial *t, lw_value q, int rank, qparams c) {
  return trial_node(t, "dequantize", q, trial_scalar(t, LW_F32, rank, c.scale),
                    trial_scalar(t, LW_I32, rank, c.zero), "dtype=%d", LW_F32);
}

static lw_value quantized(trial *t, lw_value x, int rank, qparams c, int limit) {
  return trial_node(t, "quantize", x, trial_scalar(t, LW_F32, rank, c.scale),
                    trial_scalar(t, LW_I32, rank, c.zero), "dtype=%d min=%d max=%d", LW_I8,
                    -limit - 1, limit);
}

static lw_value image_input(trial *t, int channels, qparams c) {
  return dequantized(t, trial_input(t, LW_I8, "a,9,8,%d", channels), 4, c);
}

// Checks that `op` runs on XNNPACK's `kernel`, and that quantized results differ by at most one.
static void finish_int8(trial *t, int engine, lw_value q, const char *op, const char *kernel) {
  trial_output(t, q);
  trial_load(t, engines[engine]);
  const lw_node_info info = trial_info(t, op);
  if (engine == XNNPACK_ONLY && strcmp(info.kernel, kernel) != 0)
    fail_msg("%s ran, not %s: %s, in%s", info.kernel, kernel, info.reason, t->story);
  for (t->sizes[0] = 0; t->sizes[0] < 3; t->sizes[0]++) {
    trial_fill(t, 1);
    trial_compare(t, 0, 1);
  }
  trial_end(t);
}

static lw_value maybe_clamp(trial *t, lw_value x) {
  if (trial_pick(t, 0, 1)) return x;
  return trial_node(t, "unary", x, NONE, NONE, "fn=clamp alpha=0 beta=%s",
                    trial_pick(t, 0, 1) ? "inf" : "1.5");
}

static void static_convolutions(void **state) {
  (void)state;
  for (int i = 0; i < 20 * ENGINE_CHOICES; i++) {
    const int seed = i / ENGINE_CHOICES;
    trial t = trial_begin(seed);
    const bool depthwise = seed % 4 == 1, per_channel = seed % 5;
    const int groups = depthwise ? trial_pick(&t, 2, 20) : 1 + (seed % 4 == 2);
    const int in = depthwise ? 1 : trial_pick(&t, 1, 20), side = trial_pick(&t, 1, 3);
    const int out = groups * (depthwise ? 1 : trial_pick(&t, 1, 35));
    const lw_value x = image_input(&t, in * groups, (qparams){0.02, trial_pick(&t, -128, 127)});
    const int largest = seed % 7 ? 127 : 7;
    const lw_value w =
        trial_node(&t, "dequantize",
                   trial_constant(&t, LW_I8, -largest, largest, "%d,%d,%d,%d", out, side, side, in),
                   trial_constant(&t, LW_F32, 0.001, 0.003, "%d,1,1,1", per_channel ? out : 1),
                   NONE, "dtype=%d block=%d,0,0,0", LW_F32, per_channel);
    const lw_value bias = seed % 3 ? trial_constant(&t, LW_F32, -1, 1, "%d", out) : NONE;
    const lw_value y =
        trial_node(&t, "conv", x, w, bias, "groups=%d stride=%d,1 before=%d,1 transposed=%d",
                   groups, trial_pick(&t, 1, 2), side / 2, seed % 6 == 0);
    const qparams result = {0.03, trial_pick(&t, -60, 0)};
    finish_int8(&t, i % ENGINE_CHOICES,
                quantized(&t, maybe_clamp(&t, y), 4, result, seed % 8 ? 127 : 63), "conv",
                "conv.qs8");
  }
}

static void static_linear_layers(void **state) {
  (void)state;
  for (int i = 0; i < 6 * ENGINE_CHOICES; i++) {
    const int seed = i / ENGINE_CHOICES;
    trial t = trial_begin(seed);
    const int k = trial_pick(&t, 1, 70), n = trial_pick(&t, 1, 40);
    const lw_value x = image_input(&t, k, (qparams){0.02, trial_pick(&t, -128, 127)});
    const lw_value w = trial_node(
        &t, "dequantize", trial_constant(&t, LW_I8, -128, 127, "%d,%d", n, k),
        trial_constant(&t, LW_F32, 0.001, 0.003, "%d,1", n), NONE, "dtype=%d block=1,0", LW_F32);
    const lw_value bias = seed % 2
                              ? trial_constant(&t, LW_F32, -1, 1, "%d", n)
                              : dequantized(&t, trial_constant(&t, LW_I32, -9999, 9999, "%d", n), 1,
                                            (qparams){1e-4, 0});
    const lw_value y = maybe_clamp(&t, trial_node(&t, "linear", x, w, bias, " "));
    finish_int8(&t, i % ENGINE_CHOICES, quantized(&t, y, 4, (qparams){0.05, 3}, 127), "linear",
                "linear.qs8");
  }
}

// Variants differ in which of the convolution's result, the residual and the sum are quantized.
static void a_residual_block_is_one_step_of_our_own(void **state) {
  (void)state;
  for (int variant = 0; variant < 8; variant++) {
    trial t = trial_begin(variant);
    const lw_value w =
        trial_node(&t, "dequantize", trial_constant(&t, LW_I8, -127, 127, "21,3,3,5"),
                   trial_constant(&t, LW_F32, 0.1, 0.3, "21,1,1,1"), NONE,
                   "dtype=%d block=1,0,0,0 levels=127", LW_F32);
    lw_value y = trial_node(&t, "conv", image_input(&t, 5, (qparams){0.02, 7}), w, NONE,
                            "before=1,1 after=1,1");
    y = trial_node(&t, "affine", y, trial_constant(&t, LW_F32, -1, 1, "21"),
                   trial_constant(&t, LW_F32, -1, 1, "21"), " ");
    if (variant & 1)
      y = dequantized(&t, quantized(&t, y, 4, (qparams){0.03, -5}, 127), 4, (qparams){0.03, -5});
    const lw_value other = variant & 2 ? image_input(&t, 21, (qparams){0.017, 40})
                                       : trial_input(&t, LW_F32, "a,9,8,21");
    y = maybe_clamp(&t, trial_node(&t, "binary", other, y, NONE, "fn=add"));
    trial_output(&t, variant & 4 ? quantized(&t, y, 4, (qparams){0.04, -99}, 127) : y);
    trial_load(&t, "engines=simd,fallback");
    assert_non_null(strstr(trial_info(&t, "conv").kernel, "conv.int8"));
    assert_int_equal(trial_steps_on(&t, "simd") + trial_steps_on(&t, "fallback"), 1);
    t.sizes[0] = 2;
    trial_fill(&t, 1);
    trial_compare(&t, 0, variant & 4 ? 1 : variant & 1 ? 0.0301 : 1e-5);
    trial_end(&t);
  }
}

static void quantized_values_pass_through_views_and_concatenation(void **state) {
  (void)state;
  const qparams shared = {0.02, 9};
  trial t = trial_begin(0);
  lw_value y = trial_node(&t, "concat", image_input(&t, 3, shared), image_input(&t, 4, shared),
                          NONE, "axis=3");
  y = dequantized(&t, quantized(&t, y, 4, shared, 127), 4, shared);
  y = trial_node(&t, "permute", y, NONE, NONE, "order=0,3,1,2");
  y = trial_node(&t, "slice", y, NONE, NONE, "axis=1 start=1 length=5");
  trial_output(&t, quantized(&t, y, 4, shared, 127));
  trial_load(&t, "");
  for (size_t i = 0; i < lw_model_node_count(t.model); i++) {
    lw_node_info info = {.size = sizeof info};
    assert_int_equal(lw_model_describe_node(t.model, i, &info, NULL), LW_OK);
    assert_null(strstr(info.op, "quantize"));
  }
  t.sizes[0] = 1;
  trial_fill(&t, 1);
  trial_compare(&t, 0, 0);
  trial_end(&t);
}

static void static_ops_without_weights(void **state) {
  (void)state;
  static const struct {
    const char *op, *attrs, *name, *kernel;
    qparams result;
  } cases[] = {
      {"binary", "fn=add", "binary.add", "binary.qs8", {0.05, -20}},
      {"binary", "fn=sub", "binary.sub", "binary.qs8", {0.05, 20}},
      {"binary", "fn=mul", "binary.mul", "binary.qs8", {0.07, 1}},
      {"unary", "fn=sigmoid", "unary.sigmoid", "unary.qs8", {0.004, -128}},
      {"unary", "fn=hardswish", "unary.hardswish", "unary.qs8", {0.013, -90}},
      {"unary", "fn=clamp alpha=0 beta=2", "unary.clamp", "unary.qs8", {0.011, -128}},
      {"unary", "fn=clamp alpha=0 beta=inf", "unary.clamp", "unary.qs8", {0.02, 9}},
      {"pool",
       "fn=max window=3,3 stride=2,2 before=1,1 after=1,1",
       "pool.max",
       "pool.qs8",
       {0.02, 9}},
      {"pool", "fn=max window=4,3 stride=2,2 ceil=1", "pool.max", "pool.qs8", {0.02, 9}},
      {"reduce", "fn=mean axes=1,2", "reduce.mean", "reduce.qs8", {0.004, 30}},
      {"reduce", "fn=mean axes=3", "reduce.mean", "reduce.qs8", {0.01, -30}},
      {"reduce", "fn=sum axes=2", "reduce.sum", "reduce.qs8", {0.1, 5}},
      {NULL, NULL, "quantize", "requantize.qs8", {0.0171, -4}},
  };
  for (size_t i = 0; i < LW_COUNT_OF(cases) * ENGINE_CHOICES; i++) {
    const size_t c = i / ENGINE_CHOICES;
    trial t = trial_begin(c);
    lw_value y = image_input(&t, 37, (qparams){0.02, 9});
    const bool binary = cases[c].op && strcmp(cases[c].op, "binary") == 0;
    const lw_value other = binary ? image_input(&t, c == 2 ? 1 : 37, (qparams){0.031, -77}) : NONE;
    if (cases[c].op) y = trial_node(&t, cases[c].op, y, other, NONE, "%s", cases[c].attrs);
    if (binary) y = maybe_clamp(&t, y);
    finish_int8(&t, (int)(i % ENGINE_CHOICES), quantized(&t, y, 4, cases[c].result, 127),
                cases[c].name, cases[c].kernel);
  }
}

static void quantized_values_may_be_read_under_another_scale(void **state) {
  (void)state;
  trial t = trial_begin(0);
  const lw_value q = quantized(&t, trial_input(&t, LW_F32, "50"), 1, (qparams){0.01, 3}, 127);
  trial_output(&t, dequantized(&t, q, 1, (qparams){0.5, -7}));
  trial_output(&t, dequantized(&t, q, 1, (qparams){0.01, 3}));
  trial_load(&t, engines[XNNPACK_ONLY]);
  assert_int_equal(trial_steps_on(&t, "fallback"), 0);
  trial_fill(&t, 2);
  ((float *)t.inputs[0].data)[0] = INFINITY;
  ((float *)t.inputs[0].data)[49] = -3e38F;
  trial_compare(&t, 1e-7, 0);
  trial_end(&t);
}

static lw_value per_token(trial *t, lw_value x) {
  const lw_value scale =
      trial_node(t, "choose_scale", x, NONE, NONE,
                 "fn=asymmetric block=1,0 min=-128 max=127 epsilon=1e-7 dtype=%d", LW_F32);
  const lw_value q =
      trial_node(t, "quantize", x, scale, scale + 1, "block=1,0 min=-128 max=127 dtype=%d", LW_I8);
  return trial_node(t, "dequantize", q, scale, scale + 1, "block=1,0 dtype=%d", LW_F32);
}

static void float_activations_with_quantized_weights(void **state) {
  (void)state;
  static const struct {
    bool dynamic;
    int largest, depth, group;
    double least_scale;
    const char *kernel; // NULL if XNNPACK must refuse
  } cases[] = {
      {true, 127, 67, 0, 0.004, "linear.qd8_qc8w"},
      {true, 7, 66, 0, 0.06, "linear.qd8_qc4w"},
      {true, 7, 33, 0, 0.06, "linear.qd8_qc8w"},
      {true, 7, 96, 32, 0.06, "linear.qd8_qb4w"},
      {true, 7, 128, 64, 0.06, "linear.qd8_qb4w"},
      {true, 7, 96, 16, 0.06, NULL},
      {true, 7, 96, 32, -0.06, NULL},
      {true, 127, 64, 32, 0.004, NULL},
      {false, 127, 67, 0, 0.004, "linear.f32_qc8w"},
      {false, 7, 66, 0, 0.06, "linear.f32_qc4w"},
      {false, 7, 64, 32, 0.06, NULL},
  };
  for (size_t i = 0; i < LW_COUNT_OF(cases) * ENGINE_CHOICES; i++) {
    const size_t c = i / ENGINE_CHOICES;
    const int k = cases[c].depth, group = cases[c].group, largest = cases[c].largest;
    trial t = trial_begin(c);
    const int n = trial_pick(&t, 1, 40);
    const lw_value x = trial_input(&t, LW_F32, "a,%d", k);
    const lw_value scales = trial_constant(&t, LW_BF16, cases[c].least_scale, 1.0 / largest,
                                           "%d,%d", n, group ? k / group : 1);
    const lw_value w = trial_node(&t, "dequantize",
                                  trial_constant(&t, LW_I8, -largest - 1, largest, "%d,%d", n, k),
                                  scales, NONE, "dtype=%d block=1,%d", LW_F32, group);
    trial_output(&t, trial_node(&t, "linear", cases[c].dynamic ? per_token(&t, x) : x, w,
                                trial_constant(&t, LW_F32, -1, 1, "%d", n), " "));
    trial_load(&t, engines[i % ENGINE_CHOICES]);
    if (i % ENGINE_CHOICES == XNNPACK_ONLY) {
      if (cases[c].kernel)
        assert_string_equal(trial_info(&t, "linear").kernel, cases[c].kernel);
      else
        assert_false(trial_ran_on(&t, "linear", "xnnpack"));
    }
    // Every remainder of the tallest tile.
    for (t.sizes[0] = 1; t.sizes[0] <= 20; t.sizes[0]++) {
      trial_fill(&t, 1);
      if (t.sizes[0] > 6) ((float *)t.inputs[0].data)[k + 1] = NAN;
      // An activation near a tie may land on either value, which is worth 2 / 255 of a weight.
      trial_compare(&t, 1e-5, cases[c].dynamic ? 0.01 : 1e-5);
    }
    trial_end(&t);
  }
}

static void siblings_may_differ_in_having_zero_points(void **state) {
  (void)state;
  for (int i = 0; i < 2 * ENGINE_CHOICES; i++) {
    trial t = trial_begin(0);
    const lw_value x = per_token(&t, trial_input(&t, LW_F32, "a,48"));
    for (int sibling = 0; sibling < 2; sibling++) {
      const lw_value q = trial_constant(&t, LW_I8, -127, 127, "20,48");
      const lw_value scales = trial_constant(&t, LW_F32, 0.002, 0.004, "20,1");
      const lw_value zeros = sibling == i % 2 ? trial_constant(&t, LW_I8, 20, 60, "20,1") : NONE;
      const lw_value w =
          trial_node(&t, "dequantize", q, scales, zeros, "dtype=%d block=1,0", LW_F32);
      trial_output(&t, trial_node(&t, "linear", x, w, NONE, " "));
    }
    trial_load(&t, engines[i / 2]);
    for (t.sizes[0] = 1; t.sizes[0] < 14; t.sizes[0] += 12) {
      trial_fill(&t, 1);
      trial_compare(&t, 1e-5, 0.01);
    }
    trial_end(&t);
  }
}

// Without its zero point, a row is clamped where the chosen range would not be.
static void a_zero_point_that_is_left_out_is_zero(void **state) {
  (void)state;
  static const struct {
    const char *fn;
    lw_dtype dtype;
    int min;
  } cases[] = {{"asymmetric", LW_I8, -128}, {"symmetric", LW_U8, 0}, {"symmetric", LW_I8, -128}};
  for (size_t i = 0; i < LW_COUNT_OF(cases) * ENGINE_CHOICES; i++) {
    const size_t c = i / ENGINE_CHOICES;
    const int min = cases[c].min, max = min + 255;
    trial t = trial_begin(c);
    lw_value x = trial_input(&t, LW_F32, "6,64");
    const lw_value scale =
        trial_node(&t, "choose_scale", x, NONE, NONE, "fn=%s block=1,0 min=%d max=%d dtype=%d",
                   cases[c].fn, min, max, LW_F32);
    x = trial_node(&t, "quantize", x, scale, NONE, "block=1,0 min=%d max=%d dtype=%d", min, max,
                   cases[c].dtype);
    x = trial_node(&t, "dequantize", x, scale, NONE, "block=1,0 dtype=%d", LW_F32);
    const lw_value w = trial_node(&t, "dequantize", trial_constant(&t, LW_I8, -127, 127, "40,64"),
                                  trial_scalar(&t, LW_F32, 2, 0.004), NONE, "dtype=%d", LW_F32);
    trial_output(&t, trial_node(&t, "linear", x, w, NONE, " "));
    trial_load(&t, engines[i % ENGINE_CHOICES]);
    if (c == 2 && i % ENGINE_CHOICES != XNNPACK_ONLY && trial_ran_on(&t, "linear", "simd"))
      assert_non_null(strstr(trial_info(&t, "linear").kernel, "dynamic"));
    trial_fill(&t, 1);
    for (int k = 0; k < 6 * 64; k++) ((float *)t.inputs[0].data)[k] += 0.7F;
    trial_compare(&t, 1e-5, 0.01);
    trial_end(&t);
  }
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(static_convolutions),
      cmocka_unit_test(static_linear_layers),
      cmocka_unit_test(a_residual_block_is_one_step_of_our_own),
      cmocka_unit_test(quantized_values_pass_through_views_and_concatenation),
      cmocka_unit_test(static_ops_without_weights),
      cmocka_unit_test(quantized_values_may_be_read_under_another_scale),
      cmocka_unit_test(float_activations_with_quantized_weights),
      cmocka_unit_test(siblings_may_differ_in_having_zero_points),
      cmocka_unit_test(a_zero_point_that_is_left_out_is_zero),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
