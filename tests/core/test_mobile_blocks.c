// The blocks of mobile networks against the fallback: which nodes share a step, and near misses.
#include "backend/context.h"
#include "backend/model.h"
#include "tests/core/trial.h"

#define NONE LW_NO_VALUE

typedef enum variation {
  USUAL,
  EXPANSION_IS_KEPT, // as an output
  PRODUCT_IS_KEPT,
  MEAN_OF_ROWS,
  DILATED,
  VARIATIONS
} variation;

static lw_value pointwise(trial *t, lw_dtype dtype, lw_value x, int channels, int columns) {
  const double bound = 2.0 / channels;
  return trial_node(t, "conv", x,
                    trial_constant(t, dtype, -bound, bound, "%d,1,1,%d", columns, channels),
                    trial_constant(t, dtype, -1, 1, "%d", columns), "%s", "");
}

static lw_value unary(trial *t, const char *fn, lw_value x) {
  return trial_node(t, "unary", x, NONE, NONE, "fn=%s", fn);
}

static void add_block(trial *t, lw_dtype dtype, variation kind) {
  enum { NARROW = 12, WIDE = 70 };
  const lw_value x = trial_input(t, dtype, "a,b,c,%d", NARROW);
  const lw_value wide = unary(t, "hardswish", pointwise(t, dtype, x, NARROW, WIDE));
  const int dilation = kind == DILATED ? 2 : 1;
  lw_value y = trial_node(t, "conv", wide, trial_constant(t, dtype, -0.3, 0.3, "%d,3,3,1", WIDE),
                          NONE, "groups=%d dilation=%d,%d before=%d,%d after=%d,%d", WIDE, dilation,
                          dilation, dilation, dilation, dilation, dilation);
  y = unary(t, "silu", y);
  lw_value gate =
      trial_node(t, "reduce", y, NONE, NONE, "fn=mean axes=%s", kind == MEAN_OF_ROWS ? "2" : "1,2");
  gate = unary(t, "silu", pointwise(t, dtype, gate, WIDE, 6));
  gate = unary(t, "sigmoid", pointwise(t, dtype, gate, 6, WIDE));
  const lw_value product = trial_node(t, "binary", gate, y, NONE, "fn=mul");
  y = pointwise(t, dtype, product, WIDE, NARROW);
  trial_output(t, trial_node(t, "binary", y, x, NONE, "fn=add"));
  if (kind == EXPANSION_IS_KEPT) trial_output(t, wide);
  if (kind == PRODUCT_IS_KEPT) trial_output(t, product);
}

static bool has_kernel(const trial *t, const char *op, const char *part) {
  return strstr(trial_info(t, op).kernel, part);
}

static void a_block_is_four_steps(void **state) {
  (void)state;
  static const int64_t sizes[][3] = {{1, 14, 14}, {3, 5, 9}, {0, 2, 2}, {1, 1, 1}, {1, 40, 7}};
  static const size_t steps[VARIATIONS] = {4, 5, 5, 6, 6};
  for (int i = 0; i < 2 + VARIATIONS; i++) {
    const lw_dtype dtype = i < VARIATIONS ? LW_F32 : i == VARIATIONS ? LW_F16 : LW_BF16;
    const variation kind = i < VARIATIONS ? (variation)i : USUAL;
    trial t = trial_begin(1 + (uint64_t)i * (i % 2 ? 1 : 16));
    if (!lw_cpu_uses_vectors(&t.context->cpu)) {
      trial_end(&t);
      skip();
    }
    add_block(&t, dtype, kind);
    // Matrix units and Arm's 16-bit instructions keep their layers.
    trial_load(&t, lw_cpu_uses(&t.context->cpu, LW_CPU_NEON)
                       ? "engines=simd isa=-sme,-accelerate,-fhm,-bf16"
                   : lw_cpu_uses(&t.context->cpu, LW_CPU_AMX) ? "engines=simd isa=avx2"
                                                              : "engines=simd");
    assert_int_equal(trial_steps_on(&t, "simd"), steps[kind]);
    assert_int_equal(has_kernel(&t, "conv", "conv_depthwise"),
                     kind != EXPANSION_IS_KEPT && kind != DILATED);
    assert_int_equal(has_kernel(&t, "reduce.mean", "sliding"),
                     kind != MEAN_OF_ROWS && kind != DILATED);
    assert_int_equal(has_kernel(&t, "binary.mul", "scaled.direct"),
                     kind != PRODUCT_IS_KEPT && kind != MEAN_OF_ROWS);
    const double place = dtype == LW_F32 ? 2e-6 : dtype == LW_F16 ? 0x1p-10 : 0x1p-7;
    for (size_t k = 0; k < LW_COUNT_OF(sizes); k++) {
      memcpy(t.sizes, sizes[k], sizeof sizes[k]);
      trial_fill(&t, 3);
      trial_compare(&t, place, 2 * place);
    }
    trial_end(&t);
  }
}

static void a_padded_projection_is_not_scaled(void **state) {
  (void)state;
  trial t = trial_begin(0);
  // Twice the symbol's range is past where shapes are capped for choosing a method.
  const lw_value half = trial_input(&t, LW_F32, "1,a,5,8");
  const lw_value x = trial_node(&t, "concat", half, half, NONE, "axis=1");
  const lw_value gate = trial_node(&t, "reduce", x, NONE, NONE, "fn=mean axes=1,2");
  trial_output(&t, trial_node(&t, "conv", trial_node(&t, "binary", x, gate, NONE, "fn=mul"),
                              trial_constant(&t, LW_F32, -1, 1, "4,1,1,8"), NONE, "after=1,0"));
  trial_load(&t, "engines=simd,fallback");
  assert_false(has_kernel(&t, "conv", "scaled"));
  t.sizes[0] = 3;
  trial_fill(&t, 3);
  trial_compare(&t, 2e-6, 4e-6);
  trial_end(&t);
}

static void a_classifiers_weights_are_read_ahead(void **state) {
  (void)state;
  trial t = trial_begin(0);
  if (!lw_cpu_uses(&t.context->cpu, LW_CPU_AVX2)) {
    trial_end(&t);
    skip();
  }
  lw_value x = pointwise(&t, LW_F32, trial_input(&t, LW_F32, "1,14,14,64"), 64, 128);
  x = trial_node(&t, "reduce", x, NONE, NONE, "fn=mean axes=1,2");
  trial_output(&t, pointwise(&t, LW_F32, x, 128, 64));
  trial_load(&t, "engines=simd isa=avx2");
  trial_fill(&t, 3);
  trial_compare(&t, 2e-6, 4e-6);
  const lw_plan *plan = &t.model->plan;
  assert_int_equal(plan->action_count, 3);
  const lw_read_ahead *ahead = &plan->actions[0].step->read_ahead;
  assert_int_equal(ahead->bytes, 128 * 64 * sizeof(float));
  const lw_span half = lw_read_ahead_part(ahead, 0.5, 1);
  assert_int_equal(half.bytes, ahead->bytes / 2);
  assert_int_equal(half.at, plan->actions[2].step->weights.at + half.bytes);
  trial_end(&t);
}

int main(void) {
  const struct CMUnitTest tests[] = {cmocka_unit_test(a_block_is_four_steps),
                                     cmocka_unit_test(a_padded_projection_is_not_scaled),
                                     cmocka_unit_test(a_classifiers_weights_are_read_ahead)};
  return cmocka_run_group_tests(tests, NULL, NULL);
}
