// Whatever XNNPACK is given must be right on NaN, infinities and huge values. Every function is
// tried, so that one which it starts to take is checked too.
#include <math.h>

#include "graph/ops/ops.h"
#include "tests/core/trial.h"

#define NONE LW_NO_VALUE

static const float specials[] = {NAN,    -NAN,   INFINITY, -INFINITY, 0,      -0.0F, 3e38F,
                                 -3e38F, 5e29F,  -5e29F,   1e10F,     -1e10F, 65504, -65504,
                                 30000,  -30000, 300,      -300,      89,     -89,   20,
                                 -20,    1,      -1,       0.5F,      -2.5F,  0.01F, -0.01F};
enum { SPECIALS = LW_COUNT_OF(specials) };

static const char *const options[] = {"engines=xnnpack,fallback fp16_accumulation=0",
                                      "engines=xnnpack,fallback fp16_accumulation=1"};

static void put(const trial *t, size_t input, size_t index, float value) {
  lw_store_f32(t->inputs[input].data, t->inputs[input].dtype, (ptrdiff_t)index, value);
}

static void compare(trial *t, lw_dtype dtype, double absolute) {
  if (dtype == LW_F16)
    trial_compare(t, 0x1p-10, absolute * 0x1p12 + 0x1p-20);
  else
    trial_compare(t, 2e-6, absolute + 1e-37);
}

// Variant 0 is fp32; 1 and 2 are fp16 without and with fp16_accumulation.
static lw_dtype dtype_for(int variant) { return variant ? LW_F16 : LW_F32; }

static size_t load(trial *t, int variant, lw_value output) {
  trial_output(t, output);
  trial_load(t, options[variant == 2]);
  trial_fill(t, 1);
  return trial_steps_on(t, "xnnpack");
}

static void unary_functions(void **state) {
  (void)state;
  static const lw_function functions[] = {LW_UNARY_FUNCTIONS(LW_FUNCTION)};
  size_t taken = 0;
  for (size_t i = 0; i < LW_COUNT_OF(functions) * 3; i++) {
    const int variant = (int)(i % 3);
    const lw_function *fn = &functions[i / 3];
    if (!lw_dtype_in(fn->dtypes, LW_F32)) continue;
    trial t = trial_begin(i);
    const lw_value x = trial_input(&t, dtype_for(variant), "%d", 5 * SPECIALS + 1);
    if (load(&t, variant,
             trial_node(&t, "unary", x, NONE, NONE, "fn=%s alpha=0.25 beta=1", fn->name))) {
      taken++;
      trial_fill(&t, 8);
      for (size_t k = 0; k < SPECIALS; k++) {
        put(&t, 0, k, specials[k]);
        put(&t, 0, 5 * SPECIALS - k, specials[k]); // the loop's tail has code of its own
      }
      // GELU and hardswish subtract nearly equal numbers, in PyTorch too.
      compare(&t, dtype_for(variant), variant == 0 ? 1e-6 : 0);
    }
    trial_end(&t);
  }
  assert_true(taken >= 3 * 10); // with AVX-512, which has the most refusals
}

static void binary_functions(void **state) {
  (void)state;
  static const lw_function functions[] = {LW_BINARY_FUNCTIONS(LW_FUNCTION)};
  size_t taken = 0;
  for (size_t i = 0; i < LW_COUNT_OF(functions) * 6; i++) {
    const int variant = (int)(i % 3);
    const lw_function *fn = &functions[i / 6];
    if (!lw_dtype_in(fn->dtypes, LW_F32) || lw_binary_is(i / 6, LW_GIVES_BOOL)) continue;
    trial t = trial_begin(i);
    const lw_value a = trial_input(&t, dtype_for(variant), "%d,1", SPECIALS);
    const lw_value b = i / 6 == LW_BINARY_PRELU
                           ? trial_constant(&t, dtype_for(variant), 0.1, 2, "%d", SPECIALS)
                           : trial_input(&t, dtype_for(variant), "%d", SPECIALS);
    lw_value y = trial_node(&t, "binary", a, b, NONE, "fn=%s", fn->name);
    if (i % 6 >= 3) y = trial_node(&t, "unary", y, NONE, NONE, "fn=clamp alpha=0 beta=inf");
    if (load(&t, variant, y)) {
      taken += i % 6 < 3;
      for (size_t k = 0; k < SPECIALS * t.input_count; k++)
        put(&t, k / SPECIALS, k % SPECIALS, specials[k % SPECIALS]);
      compare(&t, dtype_for(variant), 0);
    }
    trial_end(&t);
  }
  assert_true(taken >= 3 * 4);
}

static const struct {
  const char *op, *weight, *attrs;
} layers[] = {
    {"linear", "35,35", " "},
    {"linear", "2,35", " "},
    {"linear", "20,35", " "},
    {"conv", "35,1,1,35", " "},
    {"conv", "2,3,3,35", "before=1,1 after=1,1"},
    {"conv", "35,1,1,1", "groups=35"},
    {"conv", "35,2,2,1", "groups=35"},
    {"conv", "35,2,3,1", "groups=35"},
    {"conv", "35,3,3,1", "groups=35 before=1,1 after=1,1"},
    {"conv", "35,5,5,1", "groups=35"},
    {"conv", "35,7,7,1", "groups=35"},
    {"conv", "35,2,2,35", "transposed=1 stride=2,2"},
    {"conv", "2,3,3,35", "transposed=1"},
    {"matmul", "7,35,3", " "},
    {"pool", NULL, "fn=max window=3,3 before=1,1 after=1,1"},
    {"pool", NULL, "fn=max window=5,5"},
    {"pool", NULL, "fn=average window=3,3"},
    {"pool", NULL, "fn=average window=5,5 before=1,1 after=1,1"},
    {"reduce", NULL, "fn=mean axes=1,2"},
    {"reduce", NULL, "fn=sum axes=3"},
    {"softmax", NULL, " "},
};

static void layers_with_and_without_a_clamp(void **state) {
  (void)state;
  size_t taken = 0;
  for (size_t i = 0; i < LW_COUNT_OF(layers) * 6; i++) {
    const int variant = (int)(i % 3);
    const lw_dtype dtype = dtype_for(variant);
    const size_t layer = i / 6;
    trial t = trial_begin(i);
    const lw_value x = trial_input(&t, dtype, "1,7,7,35");
    const char *dims = layers[layer].weight;
    const lw_value w = dims ? trial_constant(&t, dtype, 0.0625, 0.0625, "%s", dims) : NONE;
    lw_value y = trial_node(&t, layers[layer].op, x, w, NONE, "%s", layers[layer].attrs);
    if (i % 6 >= 3) y = trial_node(&t, "unary", y, NONE, NONE, "fn=clamp alpha=0 beta=inf");
    const bool on_xnnpack = load(&t, variant, y);
    taken += on_xnnpack && i % 6 < 3;
    for (size_t k = 0; on_xnnpack && k < 4; k++) {
      // Whole numbers keep the accumulators exact, even in fp16.
      for (size_t at = 0; at < 49 * 35; at++) put(&t, 0, at, (float)trial_pick(&t, -2, 2));
      put(&t, 0, 24 * 35 + 3, specials[k]);
      put(&t, 0, 49 * 35 - 1, specials[k]);
      compare(&t, dtype, variant == 0 ? 1e-6 : 0);
    }
    trial_end(&t);
  }
  assert_true(taken >= 3 * 12);
}

static void softmax_of_masked_and_huge_scores(void **state) {
  (void)state;
  trial t = trial_begin(0);
  const lw_value x = trial_input(&t, LW_F32, "%d,70", SPECIALS + 1);
  assert_int_equal(load(&t, 0, trial_node(&t, "softmax", x, NONE, NONE, " ")), 1);
  for (size_t k = 0; k < SPECIALS; k++) put(&t, 0, k * 70 + (k % 2 ? 69 : 5), specials[k]);
  for (size_t k = 0; k < 70; k++) put(&t, 0, SPECIALS * 70 + k, -INFINITY);
  trial_compare(&t, 1e-5, 1e-37);
  trial_end(&t);
}

// Every product and every result is subnormal in fp16, and exact.
static void fp16_subnormals_are_kept(void **state) {
  (void)state;
  static const char *const choices[] = {"", "engines=xnnpack,fallback", "fp16_accumulation=1",
                                        "engines=xnnpack,fallback fp16_accumulation=1"};
  for (size_t i = 0; i < 2 * LW_COUNT_OF(choices); i++) {
    trial t = trial_begin(i % 2); // on one thread, and on two
    const lw_value x = trial_input(&t, LW_F16, "64,32");
    const lw_value w = trial_constant(&t, LW_F16, 0x1p-11, 0x1p-11, "64,32");
    trial_output(&t, trial_node(&t, "linear", x, w, NONE, " "));
    trial_output(&t, trial_node(&t, "unary", x, NONE, NONE, "fn=square"));
    trial_load(&t, choices[i / 2]);
    assert_int_equal(trial_steps_on(&t, "fallback"), 0);
    trial_fill(&t, 1);
    for (size_t at = 0; at < 64 * 32; at++) put(&t, 0, at, (float)trial_pick(&t, 1, 3) * 0x1p-10F);
    trial_compare(&t, 0, 0);
    trial_end(&t);
  }
}

// In fp16, a weight of 1 times this gain is 1 again, but a sum of 3 times it is more than 3.
static void a_gain_is_not_rounded_into_fp16_weights(void **state) {
  (void)state;
  for (int variant = 1; variant <= 2; variant++) {
    trial t = trial_begin(0);
    const lw_value x = trial_input(&t, LW_F16, "1,32");
    lw_value y = trial_node(&t, "linear", x, trial_constant(&t, LW_F16, 1, 1, "32,32"), NONE, " ");
    y = trial_node(&t, "affine", y, trial_constant(&t, LW_F32, 1.0004, 1.0004, "32"),
                   trial_constant(&t, LW_F32, 0, 0, "32"), " ");
    assert_int_equal(load(&t, variant, y), 1);
    for (size_t at = 0; at < 32; at++) put(&t, 0, at, at < 3);
    trial_compare(&t, 0, 0);
    trial_end(&t);
  }
}

// 41 and 55 times their rounded reciprocals are less than one.
static void an_average_that_is_rounded_is_exact(void **state) {
  (void)state;
  trial t = trial_begin(0);
  const lw_value x = trial_input(&t, LW_F32, "1,5,41,8");
  const lw_value mean = trial_node(&t, "reduce", x, NONE, NONE, "fn=mean axes=2");
  const lw_value pool = trial_node(&t, "pool", x, NONE, NONE, "fn=average window=5,11");
  trial_output(&t, trial_node(&t, "unary", mean, NONE, NONE, "fn=floor"));
  load(&t, 0, trial_node(&t, "unary", pool, NONE, NONE, "fn=floor"));
  for (size_t at = 0; at < 5 * 41 * 8; at++) put(&t, 0, at, 1);
  trial_compare(&t, 0, 0);
  trial_end(&t);
}

// Dividing by a zero shows its sign.
static void zeros_are_negated_and_meet_a_slope_of_nan(void **state) {
  (void)state;
  trial t = trial_begin(0);
  const lw_value x = trial_input(&t, LW_F32, "40"), y = trial_input(&t, LW_F32, "40");
  const lw_value negated = trial_node(&t, "unary", x, NONE, NONE, "fn=neg");
  trial_output(&t, trial_node(&t, "binary", y, negated, NONE, "fn=div"));
  load(&t, 0, trial_node(&t, "binary", x, y, NONE, "fn=prelu"));
  for (size_t at = 0; at < 40; at++) {
    put(&t, 0, at, 0);
    put(&t, 1, at, at % 2 ? NAN : 1);
  }
  trial_compare(&t, 0, 0);
  trial_end(&t);
}

static void a_zero_meets_a_constant_slope_of_nan(void **state) {
  (void)state;
  trial t = trial_begin(0);
  const lw_value x = trial_input(&t, LW_F16, "40"), slope = trial_scalar(&t, LW_F16, 1, NAN);
  load(&t, 0, trial_node(&t, "binary", x, slope, NONE, "fn=prelu"));
  for (size_t at = 0; at < 40; at++) put(&t, 0, at, 0);
  trial_compare(&t, 0, 0);
  trial_end(&t);
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(unary_functions),
      cmocka_unit_test(binary_functions),
      cmocka_unit_test(layers_with_and_without_a_clamp),
      cmocka_unit_test(softmax_of_masked_and_huge_scores),
      cmocka_unit_test(fp16_subnormals_are_kept),
      cmocka_unit_test(a_gain_is_not_rounded_into_fp16_weights),
      cmocka_unit_test(an_average_that_is_rounded_is_exact),
      cmocka_unit_test(zeros_are_negated_and_meet_a_slope_of_nan),
      cmocka_unit_test(a_zero_meets_a_constant_slope_of_nan),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
