// The steps of the row kernels against the fallback: views, broadcasting, fusion and threads.
#include "backend/context.h"
#include "tests/core/trial.h"

#define NONE LW_NO_VALUE

// The two engines may round a 16-bit result to neighbouring values.
static double one_place(lw_dtype dtype) {
  return dtype == LW_F32 ? 2e-6 : dtype == LW_F16 ? 0x1p-10 : 0x1p-7;
}

static trial begin(int index) {
  trial t = trial_begin(1 + (uint64_t)index * (index % 3 == 2 ? 1 : 16));
  if (!lw_cpu_uses_vectors(&t.context->cpu)) {
    trial_end(&t);
    skip();
  }
  return t;
}

static void compare_at(trial *t, int64_t size, double relative, double absolute) {
  t->sizes[0] = size;
  trial_fill(t, 3);
  trial_compare(t, relative, absolute);
}

// Runs with "a" at each size, in that many steps of our kernels.
static void finish(trial *t, lw_dtype dtype, size_t steps, int64_t large, double absolute) {
  trial_load(t, "engines=simd");
  assert_int_equal(trial_steps_on(t, "simd"), steps);
  const int64_t sizes[] = {3, large, 0, 1};
  for (size_t i = 0; i < LW_COUNT_OF(sizes); i++)
    compare_at(t, sizes[i], one_place(dtype), absolute);
  trial_end(t);
}

static lw_value unary(trial *t, const char *fn, lw_value x) {
  return trial_node(t, "unary", x, NONE, NONE, "fn=%s", fn);
}
static lw_value binary(trial *t, const char *fn, lw_value a, lw_value b) {
  return trial_node(t, "binary", a, b, NONE, "fn=%s", fn);
}
static lw_value permute(trial *t, lw_value x, const char *order) {
  return trial_node(t, "permute", x, NONE, NONE, "order=%s", order);
}

static lw_value slice(trial *t, lw_value x, int axis, int start, int length, int step) {
  return trial_node(t, "slice", x, NONE, NONE, "axis=%d start=%d length=%d step=%d", axis, start,
                    length, step);
}

static void a_residual_sum_joins_its_norm(void **state) {
  (void)state;
  for (int i = 0; i < 12; i++) {
    trial t = begin(i);
    const lw_dtype dtype = i % 3;
    const lw_value x = slice(&t, trial_input(&t, dtype, "a,5,110"), 2, 3, 100, 1);
    const lw_value sum =
        binary(&t, "add", x, trial_input(&t, dtype, i / 3 % 2 ? "5,100" : "a,5,100"));
    const lw_value weight = trial_constant(&t, i % 4 ? dtype : LW_F32, -2, 2, "100");
    const lw_value bias = i % 2 ? trial_input(&t, dtype, "100") : NONE;
    trial_output(&t, trial_node(&t, "norm", sum, weight, bias, "fn=%s epsilon=1e-5",
                                i % 2 ? "layer" : "rms"));
    if (i >= 6) trial_output(&t, sum);
    finish(&t, dtype, 1, 200, 2e-6);
  }
}

static void softmax_and_rope_read_views(void **state) {
  (void)state;
  for (int i = 0; i < 6; i++) {
    trial t = begin(i);
    const lw_dtype dtype = i % 3;
    const int width = i < 3 ? 20 : 2;
    const lw_value x = permute(&t, trial_input(&t, dtype, "3,a,13,%d", width), "1,0,2,3");
    const lw_value cosines = trial_input(&t, dtype, "a,1,13,%d", width);
    trial_output(
        &t, trial_node(&t, "rope", x, cosines, trial_input(&t, dtype, "13,%d", width), "%s", ""));
    trial_output(&t, trial_node(&t, "softmax", x, NONE, NONE, "log=%d", i % 2));
    finish(&t, dtype, 2, 150, 2e-6);
  }
}

static void hadamard_reads_views(void **state) {
  (void)state;
  for (int i = 0; i < 6; i++) {
    trial t = begin(i);
    const lw_dtype dtype = i % 3;
    const lw_value x = permute(&t, trial_input(&t, dtype, "3,a,192"), "1,0,2");
    const lw_value factors = slice(&t, trial_input(&t, dtype, "384"), 0, 383, 192, -2);
    trial_output(&t, trial_node(&t, "hadamard", x, factors, NONE, "transposed=%d", i % 2));
    finish(&t, dtype, 1, 150, 2e-5); // six levels of sums, which reach about 50
  }
}

// These functions are all exactly rounded, so fusing them must change no bit.
static void a_chain_is_one_step_with_any_operands(void **state) {
  (void)state;
  static const int widths[] = {1, 3, 16, 100, 513, 1100};
  for (int i = 0; i < 18; i++) {
    trial t = begin(i / 3 + i % 3);
    const lw_dtype dtype = i % 3;
    const int width = widths[i / 3];
    const lw_value dense = trial_input(&t, dtype, "a,4,%d", width);
    const lw_value reversed =
        slice(&t, trial_input(&t, dtype, "a,4,%d", 2 * width), 2, 2 * width - 1, width, -2);
    const lw_value product = binary(&t, "mul", dense, trial_input(&t, dtype, "%d", width));
    const lw_value sum = binary(&t, "sub", product, trial_input(&t, dtype, "a,1,1"));
    const lw_value above = binary(&t, "gt", sum, reversed);
    const lw_value chosen = trial_node(&t, "where", above, unary(&t, "floor", product),
                                       trial_scalar(&t, dtype, 0, 0.25), "%s", "");
    trial_output(&t, binary(&t, "max", chosen, trial_input(&t, dtype, "4,1")));
    if (i % 2) trial_output(&t, above);
    if (i % 2) trial_output(&t, product);
    trial_load(&t, "engines=simd");
    assert_int_equal(trial_steps_on(&t, "simd"), 1);
    for (int size = 0; size <= 40; size += 20) compare_at(&t, size, 0, 0);
    trial_end(&t);
  }
}

static void a_chain_stops_short_of_a_cycle(void **state) {
  (void)state;
  trial t = begin(0);
  const lw_value size = unary(&t, "abs", trial_input(&t, LW_F32, "a,40"));
  const lw_value largest = trial_node(&t, "reduce", size, NONE, NONE, "fn=max axes=1");
  trial_output(&t, unary(&t, "sqrt", binary(&t, "div", size, largest)));
  finish(&t, LW_F32, 3, 50, 0);
}

static void reductions_take_any_axes(void **state) {
  (void)state;
  static const char *const functions[] = {"sum", "max", "mean", "variance", "argmin", "logsumexp"};
  static const char *const axes[] = {"3", "2", "1,2", "1,3", "1,2,3", "0", "0,2", "0,1,2,3"};
  for (int i = 0; i < 48; i++) {
    const char *fn = functions[i % 6], *over = axes[i / 6];
    const lw_dtype dtype = (i + i / 6) % 3;
    const bool may_be_empty = i % 6 != 1 && i % 6 != 4;
    trial t = begin(i / 2);
    const lw_value x =
        trial_input(&t, dtype, "%s,3,%d,%d", over[0] != '0' || may_be_empty ? "a" : "9", 1 + i % 5,
                    i % 4 ? 70 : 300);
    trial_output(&t, trial_node(&t, "reduce", x, NONE, NONE, "fn=%s axes=%s", fn, over));
    finish(&t, dtype, 1, 60, i % 6 == 0 ? 2e-4 : 2e-6);
  }
}

static void images_pool_and_resample(void **state) {
  (void)state;
  static const char *const cases[][3] = {
      {"pool", "a,9,11", "fn=max window=3,3 stride=2,2 before=1,1 after=1,1"},
      {"pool", "a,9,11", "fn=max window=2,3 stride=2,2 dilation=2,1 ceil=1"},
      {"pool", "a,14", "fn=average window=4 stride=3 before=2 after=2 ceil=1 count_padding=1"},
      {"pool", "a,4,5,6", "fn=average window=3,2,3 before=1,0,1 after=1,0,1"},
      {"pool", "a,9,11", "fn=average window=2,2 divisor=3"},
      {"adaptive_pool", "a,9,11", "fn=average shape=4,7"},
      {"adaptive_pool", "a,9,11", "fn=max shape=10,2"},
      {"resample", "a,5,7", "fn=nearest shape=11,4"},
      {"resample", "a,5,7", "fn=linear shape=11,4"},
      {"resample", "a,3,4,2", "fn=linear shape=4,3,5 align_corners=1"},
      {"resample", "a,5,7", "fn=cubic shape=8,9"},
  };
  for (int i = 0; i < 3 * (int)LW_COUNT_OF(cases); i++) {
    trial t = begin(i / 3 + i % 3);
    const char *const *c = cases[i / 3];
    const lw_dtype dtype = (i + i / 3) % 3;
    trial_output(&t, trial_node(&t, c[0], trial_input(&t, dtype, "%s,%d", c[1], 3 + i % 3 * 17),
                                NONE, NONE, "%s", c[2]));
    finish(&t, dtype, 1, 20, 2e-6);
  }
}

static lw_value attend(trial *t, lw_dtype dtype, int keys, const char *mask_dims) {
  lw_value inputs[4] = {trial_input(t, dtype, "2,a,4,12")}, result;
  for (int i = 1; i <= 2; i++)
    inputs[i] = permute(t, trial_input(t, dtype, "2,2,%d,12", keys), "0,2,1,3");
  inputs[3] = mask_dims ? trial_input(t, dtype, "%s%d", mask_dims, keys) : NONE;
  const lw_attr attrs[] = {{"scale", .reals = (double[]){0.2}, .count = 1},
                           {"causal", .ints = (int64_t[]){keys == 9}, .count = 1}};
  assert_int_equal(
      lw_graph_add_node(t->graph, "attention", "attention", inputs, 4, attrs, 2, &result, 1, NULL),
      LW_OK);
  return result;
}

// One query cuts the keys into parts, and many go in tiles.
static void attention_reads_a_cache(void **state) {
  (void)state;
  static const char *const masks[] = {NULL, "a,", "2,1,1,", "4,a,"};
  for (int i = 0; i < 12; i++) {
    trial t = begin(i / 3 + i % 3);
    trial_output(&t, attend(&t, i % 3, i % 5 == 0 ? 9 : 290, masks[i / 3]));
    finish(&t, i % 3, 1, 60, 6e-6);
  }
}

// Random orders, directions and gaps, checked element by element.
static void copy_once(trial *t, const lw_env *env, lw_dtype dtype) {
  static const int lengths[] = {1, 2, 3, 8, 17, 40, 70, 300};
  static uint8_t memory[2][1 << 20];
  const size_t size = lw_dtype_size(dtype);
  lw_tensor sides[2] = {{.dtype = dtype, .rank = trial_pick(t, 0, 4)}};
  for (int32_t axis = 0; axis < sides[0].rank; axis++) {
    sides[0].dims[axis] = lengths[trial_pick(t, 0, 7)];
    if (lw_tensor_span(&sides[0], 0, axis + 1) > 22000) sides[0].dims[axis] = 1;
  }
  sides[1] = sides[0];
  size_t used = 0;
  for (int side = 0; side < 2; side++) {
    lw_tensor *x = &sides[side];
    int64_t stride = trial_pick(t, 0, 5) ? 1 : 2, origin = 0;
    for (int32_t i = 0, first = trial_pick(t, 0, 3), way = trial_pick(t, 0, 1) ? 1 : x->rank - 1;
         i < x->rank; i++) {
      const int32_t axis = (first + i * way) % x->rank, kind = trial_pick(t, 0, 7);
      x->strides[axis] = kind == 0 ? -stride : kind == 1 && side == 0 ? 0 : stride;
      if (kind == 0) origin += (x->dims[axis] - 1) * stride;
      stride *= x->dims[axis];
    }
    x->data = memory[side] + origin * size;
    used = LW_MAX(used, stride * size);
  }
  for (size_t i = 0; i < used; i++) memory[0][i] = (uint8_t)(1 + i * i % 251);
  memset(memory[1], 0, used + 64);
  lw_copy_run(env, &sides[0], &sides[1]);
  for (size_t i = 0; i < lw_tensor_count(&sides[0]); i++) {
    void *copied = lw_tensor_at(&sides[1], lw_tensor_offset(&sides[1], sides[1].rank, i));
    assert_memory_equal(
        copied, lw_tensor_at(&sides[0], lw_tensor_offset(&sides[0], sides[0].rank, i)), size);
    memset(copied, 0, size);
  }
  assert_int_equal(memory[1][0], 0);
  assert_int_equal(memcmp(memory[1], memory[1] + 1, used + 63), 0);
}

static void copies_take_any_strides(void **state) {
  (void)state;
  static const lw_dtype dtypes[] = {LW_U8, LW_F16, LW_F32, LW_I64};
  trial t = trial_begin(1);
  lw_env env = {0};
  assert_int_equal(lw_context_enter(t.context, &env, NULL), LW_OK);
  for (int i = 0; i < 600; i++) copy_once(&t, &env, dtypes[i % 4]);
  trial_end(&t);
}

int main(void) {
  const struct CMUnitTest tests[] = {cmocka_unit_test(a_residual_sum_joins_its_norm),
                                     cmocka_unit_test(softmax_and_rope_read_views),
                                     cmocka_unit_test(hadamard_reads_views),
                                     cmocka_unit_test(a_chain_is_one_step_with_any_operands),
                                     cmocka_unit_test(a_chain_stops_short_of_a_cycle),
                                     cmocka_unit_test(reductions_take_any_axes),
                                     cmocka_unit_test(images_pool_and_resample),
                                     cmocka_unit_test(attention_reads_a_cache),
                                     cmocka_unit_test(copies_take_any_strides)};
  return cmocka_run_group_tests(tests, NULL, NULL);
}
