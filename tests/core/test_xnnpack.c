// XNNPACK's float ops against the fallback, on random shapes, and the life of its runtimes.
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#include "tests/core/trial.h"

#define ENGINES "engines=xnnpack,fallback"
#define NONE LW_NO_VALUE

#ifdef __aarch64__
static const bool arm = true;
#else
static const bool arm = false;
#endif

static lw_dtype dtype_for(int seed) { return seed % 2 ? LW_F16 : LW_F32; }

// For a sum of `terms` products of numbers up to one, which may be kept in fp16.
static void compare_sum(trial *t, lw_dtype dtype, int terms) {
  const double epsilon = dtype == LW_F16 ? 0x1p-10 : 0x1p-22;
  trial_fill(t, 1);
  trial_compare(t, 2 * epsilon, epsilon * (terms + 4));
}

static void assert_on_xnnpack(const trial *t, const char *op) {
  if (!trial_ran_on(t, op, "xnnpack")) fail_msg("%s, in%s", trial_info(t, op).reason, t->story);
}

static lw_value maybe_clamp(trial *t, lw_value x) {
  if (trial_pick(t, 0, 1)) return x;
  return trial_node(t, "unary", x, NONE, NONE, "fn=clamp alpha=%d beta=2", trial_pick(t, -1, 1));
}

static void linear_layers(void **state) {
  (void)state;
  for (int seed = 0; seed < 24; seed++) {
    trial t = trial_begin(seed);
    const lw_dtype dtype = dtype_for(seed);
    const int k = trial_pick(&t, 1, 70), n = trial_pick(&t, arm ? 1 : 32, 70);
    const lw_value x = trial_input(&t, dtype, "2,a,%d", k);
    const lw_value w = seed % 3 ? trial_constant(&t, dtype, -1, 1, "%d,%d", n, k)
                                : trial_input(&t, dtype, "%d,%d", n, k);
    const lw_value bias =
        seed % 5 ? trial_constant(&t, seed % 7 ? dtype : LW_F32, -1, 1, "%d", n) : NONE;
    trial_output(&t, maybe_clamp(&t, trial_node(&t, "linear", x, w, bias, " ")));
    trial_load(&t, ENGINES);
    assert_on_xnnpack(&t, "linear");
    for (const int *rows = (const int[]){1, 9, 0, 4, -1}; *rows >= 0; rows++) {
      t.sizes[0] = *rows;
      compare_sum(&t, dtype, k);
    }
    trial_end(&t);
  }
}

static void matmuls_broadcast_and_transpose(void **state) {
  (void)state;
  for (int seed = 0; seed < 16; seed++) {
    trial t = trial_begin(seed);
    const lw_dtype dtype = dtype_for(seed);
    const int k = trial_pick(&t, 2, 40), n = trial_pick(&t, 2, 40), batch = seed % 3 ? 3 : 1;
    const lw_value a = trial_input(&t, dtype, "2,%d,a,%d", seed % 5 ? 3 : 1, k);
    lw_value b = trial_input(&t, dtype, "%d,%d,%d", batch, seed < 8 ? k : n, seed < 8 ? n : k);
    if (seed >= 8) b = trial_node(&t, "permute", b, NONE, NONE, "order=0,2,1");
    trial_output(&t, trial_node(&t, "matmul", a, b, NONE, " "));
    trial_load(&t, ENGINES);
    assert_on_xnnpack(&t, "matmul");
    for (t.sizes[0] = 1; t.sizes[0] < 20; t.sizes[0] += 7) compare_sum(&t, dtype, k);
    trial_end(&t);
  }
}

typedef struct geometry {
  char attrs[128], window[16];
  int taps;
  bool too_short; // transposed, one pixel of the first axis gives too few for XNNPACK
} geometry;

// Random strides, dilations and padding that fit an image with sides of 9 or more.
static geometry pick_geometry(trial *t, int axes, bool transposed) {
  int size[2], stride[2], dilation[2], before[2], after[2];
  for (int i = 0; i < 2; i++) {
    size[i] = trial_pick(t, 1, 5);
    stride[i] = trial_pick(t, 1, 3);
    dilation[i] = trial_pick(t, 0, 3) ? 1 : 2;
    before[i] = trial_pick(t, 0, size[i] / 2);
    after[i] = trial_pick(t, transposed ? 1 - stride[i] : 0, size[i] / 2);
  }
  geometry g = {.taps = axes == 1 ? size[0] : size[0] * size[1]};
  const int least = (size[0] - 1) * dilation[0] + 1 - before[0] - after[0];
  g.too_short = transposed && stride[0] <= size[0] && least < stride[0] - 1 && stride[0] > 2;
  if (axes == 1) {
    snprintf(g.window, sizeof g.window, "%d", size[0]);
    snprintf(g.attrs, sizeof g.attrs, "stride=%d dilation=%d before=%d after=%d", stride[0],
             dilation[0], before[0], after[0]);
    return g;
  }
  snprintf(g.window, sizeof g.window, "%d,%d", size[0], size[1]);
  snprintf(g.attrs, sizeof g.attrs, "stride=%d,%d dilation=%d,%d before=%d,%d after=%d,%d",
           stride[0], stride[1], dilation[0], dilation[1], before[0], before[1], after[0],
           after[1]);
  return g;
}

static void convolutions(void **state) {
  (void)state;
  for (int seed = 0; seed < 60; seed++) {
    trial t = trial_begin(seed);
    const lw_dtype dtype = dtype_for(seed);
    const bool transposed = seed % 3 == 0, depthwise = seed % 3 == 1;
    const int axes = seed % 5 ? 2 : 1;
    const int groups = depthwise ? trial_pick(&t, 2, 19) : trial_pick(&t, 1, 2);
    const int in = depthwise ? 1 : trial_pick(&t, 2, 5);
    const int out = depthwise            ? 1 + (seed % 7 == 0)
                    : transposed && !arm ? 33
                                         : trial_pick(&t, 1, 18);
    const geometry g = pick_geometry(&t, axes, transposed);
    const lw_value x = trial_input(&t, dtype, "a,%s,%d", axes == 1 ? "b" : "b,9", in * groups);
    const lw_value w = trial_constant(&t, dtype, -1, 1, "%d,%s,%d", out * groups, g.window, in);
    const lw_value bias = seed % 4 ? trial_constant(&t, dtype, -1, 1, "%d", out * groups) : NONE;
    trial_output(&t,
                 maybe_clamp(&t, trial_node(&t, "conv", x, w, bias, "%s groups=%d transposed=%d",
                                            g.attrs, groups, transposed)));
    trial_load(&t, ENGINES);
    const bool fills_kernel = g.taps == 3 || g.taps == 4 || g.taps == 9 || g.taps >= 25;
    if ((in * out > 1 || fills_kernel) && !g.too_short) assert_on_xnnpack(&t, "conv");
    for (int call = 0; call < 3; call++) {
      t.sizes[0] = (call + 1) % 3;
      t.sizes[1] = 9 + call % 2 * 3;
      compare_sum(&t, dtype, g.taps * in);
    }
    trial_end(&t);
  }
}

// With a stride of 4, XNNPACK is left the results of 3 pixels and more.
static void transposed_convolutions_cropped_below_their_stride(void **state) {
  (void)state;
  for (int i = 0; i < 32; i++) {
    const int before = i % 4, after = i / 4 % 4, length = 4 - before - after;
    const bool tall = i < 16;
    if (length < 1) continue;
    trial t = trial_begin(i);
    const lw_value x = trial_input(&t, LW_F32, "2,1,1,3");
    const lw_value w = trial_constant(&t, LW_F32, -1, 1, "33,4,4,3");
    trial_output(&t, trial_node(&t, "conv", x, w, NONE,
                                "transposed=1 stride=4,4 before=%d,%d after=%d,%d", tall * before,
                                !tall * before, tall * after, !tall * after));
    trial_load(&t, ENGINES);
    assert_int_equal(trial_ran_on(&t, "conv", "xnnpack"), length >= 3);
    compare_sum(&t, LW_F32, 3);
    trial_end(&t);
  }
}

static void pooling(void **state) {
  (void)state;
  if (!arm) skip();
  int taken = 0;
  for (int seed = 0; seed < 120; seed++) {
    trial t = trial_begin(seed);
    const lw_dtype dtype = dtype_for(seed);
    const int axes = seed % 5 ? 2 : 1;
    const bool average = seed % 4 < 2;
    const geometry g = pick_geometry(&t, axes, false);
    const lw_value x =
        trial_input(&t, dtype, "2,%s,%d", axes == 1 ? "11" : "9,10", trial_pick(&t, 1, 9));
    trial_output(&t, trial_node(&t, "pool", x, NONE, NONE,
                                "fn=%s window=%s %s ceil=%d count_padding=%d",
                                average ? "average" : "max", g.window, g.attrs, seed % 3 == 0,
                                seed % 7 == 0));
    trial_load(&t, ENGINES);
    taken += (int)trial_steps_on(&t, "xnnpack");
    compare_sum(&t, dtype, 0);
    trial_end(&t);
  }
  assert_true(taken >= 30);
}

static void sums_and_means_over_any_axes(void **state) {
  (void)state;
  for (int seed = 0; seed < 60; seed++) {
    trial t = trial_begin(seed);
    const lw_dtype dtype = dtype_for(seed);
    char axes[16] = "";
    for (int axis = 0, mask = seed % 15 + 1; axis < 4; axis++)
      if (mask >> axis & 1) snprintf(axes + strlen(axes), 3, ",%d", axis + 1);
    const lw_value x =
        trial_input(&t, dtype, "a,%d,%d,%d,%d", trial_pick(&t, 2, 3), trial_pick(&t, 2, 9),
                    trial_pick(&t, 2, 3), trial_pick(&t, 2, 35));
    trial_output(&t, trial_node(&t, "reduce", x, NONE, NONE, "fn=%s axes=%s",
                                seed < 30 ? "sum" : "mean", axes + 1));
    trial_load(&t, ENGINES);
    assert_on_xnnpack(&t, seed < 30 ? "reduce.sum" : "reduce.mean");
    for (t.sizes[0] = 0; t.sizes[0] < 3; t.sizes[0]++) {
      trial_fill(&t, 1);
      trial_compare(&t, dtype == LW_F16 ? 0x1p-10 : 0x1p-20, 3e-5);
    }
    trial_end(&t);
  }
}

// A convolution with a batch norm and ReLU, a residual, a mean, a linear layer and softmax.
static trial small_network(lw_dtype dtype) {
  trial t = trial_begin(1);
  const lw_value x = trial_input(&t, dtype, "a,6,6,8");
  lw_value y = trial_node(&t, "conv", x, trial_constant(&t, dtype, -0.2, 0.2, "8,3,3,8"), NONE,
                          "before=1,1 after=1,1");
  y = trial_node(&t, "affine", y, trial_constant(&t, LW_F32, -2, 2, "8"),
                 trial_constant(&t, LW_F32, -1, 1, "8"), " ");
  y = trial_node(&t, "unary", y, NONE, NONE, "fn=clamp alpha=0 beta=inf");
  y = trial_node(&t, "conv", y, trial_constant(&t, dtype, -0.3, 0.3, "8,3,3,1"), NONE,
                 "before=1,1 after=1,1 groups=8");
  trial_output(&t, y = trial_node(&t, "binary", y, x, NONE, "fn=add"));
  y = trial_node(&t, "reduce", y, NONE, NONE, "fn=mean axes=1,2");
  y = trial_node(&t, "linear", y, trial_constant(&t, dtype, -1, 1, "33,8"), NONE, " ");
  trial_output(&t, trial_node(&t, "softmax", y, NONE, NONE, " "));
  t.sizes[0] = 2;
  return t;
}

static void neighbours_form_one_subgraph(void **state) {
  (void)state;
  for (int seed = 0; seed < 2; seed++) {
    trial t = small_network(dtype_for(seed));
    trial_load(&t, ENGINES);
    assert_int_equal(trial_steps_on(&t, "xnnpack"), 1);
    assert_int_equal(trial_steps_on(&t, "fallback"), 0);
    for (t.sizes[0] = 0; t.sizes[0] < 4; t.sizes[0]++) compare_sum(&t, dtype_for(seed), 16);
    trial_end(&t);
  }
}

static void a_child_process_makes_its_runtimes_again(void **state) {
  (void)state;
  if (getenv("QEMU_CPU")) skip(); // qemu aborts when a forked child starts a thread
  trial t = small_network(LW_F32);
  trial_load(&t, ENGINES);
  compare_sum(&t, LW_F32, 16);
  const pid_t child = fork();
  if (child == 0) {
    setenv("CMOCKA_TEST_ABORT", "1", 1);
    alarm(60);
    compare_sum(&t, LW_F32, 16);
    _exit(0);
  }
  int status = -1;
  waitpid(child, &status, 0);
  assert_int_equal(status, 0);
  trial_end(&t);
}

static void a_chain_may_feed_only_an_empty_result(void **state) {
  (void)state;
  trial t = trial_begin(0);
  const lw_value x = trial_input(&t, LW_F32, "5"), rows = trial_input(&t, LW_F32, "a,5");
  lw_value y = trial_node(&t, "unary", x, NONE, NONE, "fn=abs");
  const lw_value kept = trial_node(&t, "binary", y, x, NONE, "fn=add");
  y = trial_node(&t, "unary", y, NONE, NONE, "fn=square");
  y = trial_node(&t, "unary", y, NONE, NONE, "fn=floor");
  y = trial_node(&t, "binary", rows, y, NONE, "fn=mul");
  trial_output(&t, kept);
  trial_output(&t, y);
  trial_load(&t, ENGINES);
  assert_int_equal(trial_steps_on(&t, "xnnpack"), 1);
  for (int call = 0; call < 4; call++) {
    t.sizes[0] = call % 2 * 3;
    trial_fill(&t, 4);
    trial_compare(&t, 0, 0);
  }
  trial_end(&t);
}

static void one_branch_may_be_empty_while_the_workspace_moves(void **state) {
  (void)state;
  trial t = trial_begin(2);
  const lw_value gain = trial_node(&t, "unary", trial_input(&t, LW_F32, "4"), NONE, NONE, "fn=abs");
  for (int branch = 0; branch < 2; branch++) {
    lw_value y = trial_input(&t, LW_F32, "%c,5,5,4", 'a' + branch);
    for (int layer = 0; layer < 3; layer++) {
      y = trial_node(&t, "binary", y, gain, NONE, "fn=mul");
      y = trial_node(&t, "conv", y, trial_constant(&t, LW_F32, -0.5, 0.5, "4,2,2,4"), NONE, " ");
      if (layer == 1) y = trial_node(&t, "unary", y, NONE, NONE, "fn=sin");
    }
    trial_output(&t, y);
  }
  trial_load(&t, ENGINES);
  assert_true(trial_steps_on(&t, "xnnpack") >= 2);
  static const int64_t sizes[][2] = {{1, 1}, {0, 3}, {50, 0}, {2, 200}, {0, 0}, {1, 1}};
  for (size_t i = 0; i < LW_COUNT_OF(sizes); i++) {
    memcpy(t.sizes, sizes[i], sizeof sizes[i]);
    compare_sum(&t, LW_F32, 16);
  }
  trial_end(&t);
}

static void a_broadcast_operand_is_not_overwritten_when_shapes_change(void **state) {
  (void)state;
  trial t = trial_begin(3);
  const lw_value row =
      trial_node(&t, "unary", trial_input(&t, LW_F32, "1,b"), NONE, NONE, "fn=tanh");
  const lw_value sum =
      trial_node(&t, "binary", row, trial_input(&t, LW_F32, "a,b"), NONE, "fn=add");
  trial_output(&t, trial_node(&t, "unary", sum, NONE, NONE, "fn=abs"));
  trial_load(&t, ENGINES);
  assert_int_equal(trial_steps_on(&t, "xnnpack"), 1);
  static const int64_t sizes[][2] = {{64, 4}, {1, 32}, {4, 32}};
  for (size_t i = 0; i < LW_COUNT_OF(sizes); i++) {
    memcpy(t.sizes, sizes[i], sizeof sizes[i]);
    compare_sum(&t, LW_F32, 0);
  }
  trial_end(&t);
}

static void a_second_clamp_leaves_the_padding_alone(void **state) {
  (void)state;
  trial t = trial_begin(4);
  lw_value y =
      trial_node(&t, "conv", trial_input(&t, LW_F32, "1,5,5,3"),
                 trial_constant(&t, LW_F32, -1, 1, "4,3,3,3"), NONE, "before=1,1 after=1,1");
  y = trial_node(&t, "unary", y, NONE, NONE, "fn=clamp alpha=-3 beta=3");
  trial_output(&t, trial_node(&t, "unary", y, NONE, NONE, "fn=clamp alpha=0.5 beta=1"));
  trial_load(&t, ENGINES);
  assert_on_xnnpack(&t, "conv");
  compare_sum(&t, LW_F32, 27);
  trial_end(&t);
}

// Kept in fp16, these accumulators would stop growing at 2048 terms.
static void no_sum_is_kept_in_fp16_by_default(void **state) {
  (void)state;
  trial t = trial_begin(5);
  const lw_value x =
      trial_node(&t, "unary", trial_input(&t, LW_F16, "1,1,6000,1"), NONE, NONE, "fn=abs");
  const lw_value row = trial_node(&t, "reshape", x, NONE, NONE, "shape=1,6000");
  trial_output(
      &t, trial_node(&t, "linear", row, trial_constant(&t, LW_F16, 0.9, 1, "32,6000"), NONE, " "));
  trial_output(&t, trial_node(&t, "conv", x, trial_constant(&t, LW_F16, 0.9, 1, "1,1,4000,1"), NONE,
                              "stride=1,1000"));
  trial_output(&t, trial_node(&t, "reduce", row, NONE, NONE, "fn=sum axes=1"));
  trial_output(&t, trial_node(&t, "softmax", row, NONE, NONE, " "));
  trial_load(&t, ENGINES);
  assert_int_equal(trial_steps_on(&t, "fallback"), 0);
  trial_fill(&t, 1);
  trial_compare(&t, 0x1p-10, 0);
  trial_end(&t);
}

static void an_fp32_number_may_come_before_or_after_a_narrow_tensor(void **state) {
  (void)state;
  static const char *const engines[] = {"engines=xnnpack,fallback", ""};
  for (int i = 0; i < 8; i++) {
    trial t = trial_begin(0);
    const lw_dtype dtype = i % 2 ? LW_BF16 : LW_F16;
    const lw_value operands[] = {trial_scalar(&t, LW_F32, 0, 1.5), trial_input(&t, dtype, "103")};
    const int first = i / 2 % 2;
    trial_output(&t, trial_node(&t, "binary", operands[first], operands[!first], NONE, "fn=sub"));
    trial_load(&t, engines[i / 4]);
    if (dtype == LW_BF16) assert_false(trial_ran_on(&t, "binary.sub", "xnnpack"));
    trial_fill(&t, 4);
    trial_compare(&t, 0, 0);
    trial_end(&t);
  }
}

static void refusals_give_their_reason(void **state) {
  (void)state;
  static const struct {
    lw_dtype dtype;
    const char *dims, *reason;
  } cases[] = {{LW_BF16, "4", "bfloat16"},
               {LW_I32, "4", "integers"},
               {LW_F32, "2,1,2,1,2,1,2", "6 dimensions"}};
  for (size_t i = 0; i < LW_COUNT_OF(cases); i++) {
    trial t = trial_begin(6);
    const lw_value x = trial_input(&t, cases[i].dtype, "%s", cases[i].dims);
    trial_output(&t, trial_node(&t, "binary", x, x, NONE, "fn=add"));
    trial_load(&t, ENGINES);
    assert_true(trial_ran_on(&t, "binary.add", "fallback"));
    assert_non_null(strstr(trial_info(&t, "binary.add").reason, cases[i].reason));
    trial_end(&t);
  }
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(linear_layers),
      cmocka_unit_test(matmuls_broadcast_and_transpose),
      cmocka_unit_test(convolutions),
      cmocka_unit_test(transposed_convolutions_cropped_below_their_stride),
      cmocka_unit_test(pooling),
      cmocka_unit_test(sums_and_means_over_any_axes),
      cmocka_unit_test(neighbours_form_one_subgraph),
      cmocka_unit_test(a_child_process_makes_its_runtimes_again),
      cmocka_unit_test(a_chain_may_feed_only_an_empty_result),
      cmocka_unit_test(one_branch_may_be_empty_while_the_workspace_moves),
      cmocka_unit_test(a_broadcast_operand_is_not_overwritten_when_shapes_change),
      cmocka_unit_test(a_second_clamp_leaves_the_padding_alone),
      cmocka_unit_test(no_sum_is_kept_in_fp16_by_default),
      cmocka_unit_test(an_fp32_number_may_come_before_or_after_a_narrow_tensor),
      cmocka_unit_test(refusals_give_their_reason),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
