// Composite ops against their definitions in float64, with a batch and a width that vary.
#include <math.h>
#include <stdlib.h>

#include "graph/graph.h"
#include "tests/core/sketch.h"

#define FIRST INTS("channels_first", 1)
#define EPSILON {.name = "epsilon", .reals = ARRAY(double, 0.125), .count = 1}

enum { C = 6, H = 4, MAX_N = 3, MAX_W = 7, ROOM = 4096 };

static float pixels[ROOM], weights[ROOM], biases[ROOM], means[C], variances[C];
static int64_t N, W; // of the call at hand
static bool last;    // whether the input is [N, H, W, C]

// An element of the result, by its position.
typedef double definition(int64_t i, int64_t j, int64_t k, int64_t l);

static int fill(void **state) {
  (void)state;
  for (int i = 0; i < ROOM; i++) {
    pixels[i] = (float)(2 * sin(i * 1.7) + 0.5);
    weights[i] = (float)cos(i * 2.3);
    biases[i] = (float)sin(i * 0.9 + 1);
  }
  for (int c = 0; c < C; c++) {
    means[c] = 0.25F * (float)c - 1;
    variances[c] = 0.5F + (float)c;
  }
  return 0;
}

static bool is_inside(int64_t h, int64_t w) { return h >= 0 && h < H && w >= 0 && w < W; }

static double x_at(int64_t n, int64_t c, int64_t h, int64_t w) {
  if (!is_inside(h, w)) return 0;
  return pixels[last ? ((n * H + h) * W + w) * C + c : ((n * C + c) * H + h) * W + w];
}

static lw_value image(lw_graph *g, bool channels_last) {
  const lw_size n = sketch_symbol(g, 1, MAX_N), w = sketch_symbol(g, 3, MAX_W);
  last = channels_last;
  return last ? sketch_input(g, LW_F32, DIMS(n, H, w, C))
              : sketch_input(g, LW_F32, DIMS(n, C, H, w));
}

// `dims` are those of the result for the largest input.
static void check(lw_graph *g, lw_value y, definition *wanted, int32_t rank, const int64_t *dims) {
  static float results[ROOM];
  sketch_output(g, y);
  lw_model *model = sketch_model(g, NULL);
  for (N = MAX_N, W = MAX_W; N > 0; N--, W -= 2) {
    const lw_tensor x = last ? sketch_tensor(pixels, LW_F32, DIMS(N, H, W, C))
                             : sketch_tensor(pixels, LW_F32, DIMS(N, C, H, W));
    lw_tensor output = {.data = results};
    SUCCEEDS(lw_model_infer(model, &x, 1, &output, 1, &sketch_error));
    assert_int_equal(output.rank, rank);
    if (N == MAX_N) assert_memory_equal(output.dims, dims, 4 * sizeof *dims);
    SUCCEEDS(lw_model_run(model, &x, 1, &output, 1, &sketch_error));
    const int64_t *d = output.dims;
    for (int64_t i = 0; i < d[0] * d[1] * d[2] * d[3]; i++) {
      const int64_t n = i / d[3] / d[2] / d[1], j = i / d[3] / d[2] % d[1], k = i / d[3] % d[2];
      const double want = last ? wanted(n, i % d[3], j, k) : wanted(n, j, k, i % d[3]);
      if (!(fabs(results[i] - want) <= 1e-5))
        fail_msg("element %d is %g, not %g", (int)i, results[i], want);
    }
  }
  lw_model_destroy(model);
}

// Weights [4, 3, 2, 3] in two groups, with a stride of 2 across and padding of 1 on the left.
static double convolved(int64_t n, int64_t o, int64_t h, int64_t w) {
  double sum = biases[o];
  for (int64_t tap = 0; tap < 18; tap++)
    sum +=
        weights[o * 18 + tap] * x_at(n, o / 2 * 3 + tap / 6, h + tap / 3 % 2, 2 * w + tap % 3 - 1);
  return sum;
}

// Weights [6, 2, 2, 3] in two groups, with a stride of 2 across.
static double transposed(int64_t n, int64_t o, int64_t h, int64_t w) {
  double sum = 0;
  for (int64_t c = o / 2 * 3; c < o / 2 * 3 + 3; c++)
    for (int64_t tap = 0; tap < 6; tap++)
      if ((w - tap % 3) % 2 == 0)
        sum += weights[(c * 2 + o % 2) * 6 + tap] * x_at(n, c, h - tap / 3, (w - tap % 3) / 2);
  return sum;
}

static void convolutions_take_channels_first(void **state) {
  (void)state;
  lw_graph *g = sketch_graph();
  lw_value x = image(g, false);
  lw_value y = sketch_node(
      g, "conv",
      VALUES(x, sketch_constant(g, weights, DIMS(4, 3, 2, 3)), sketch_constant(g, biases, DIMS(4))),
      ATTRS(INTS("groups", 2), FIRST, INTS("stride", 1, 2), INTS("before", 0, 1)));
  check(g, y, convolved, DIMS(MAX_N, 4, 3, 3));
  g = sketch_graph();
  x = image(g, false);
  y = sketch_node(g, "conv", VALUES(x, sketch_constant(g, weights, DIMS(C, 2, 2, 3))),
                  ATTRS(FIRST, INTS("groups", 2), INTS("stride", 1, 2), INTS("transposed", 1)));
  check(g, y, transposed, DIMS(MAX_N, 4, 5, 15));
}

static double pooled(int64_t n, int64_t c, int64_t h, int64_t w) {
  return fmax(x_at(n, c, h, w), x_at(n, c, h, w + 1));
}

static double halves_averaged(int64_t n, int64_t c, int64_t h, int64_t w) {
  double sum = 0;
  for (int64_t i = 0; i < 2 * W; i++) sum += x_at(n, c, 2 * h + i / W, w + i % W);
  return sum / (double)(2 * W);
}

static double resampled(int64_t n, int64_t c, int64_t h, int64_t w) {
  return x_at(n, c, h / 2, w * W / 2);
}

static void pools_and_resampling_take_channels_first(void **state) {
  (void)state;
  for (int first = 0; first < 2; first++) {
    lw_graph *g = sketch_graph();
    const lw_value y =
        sketch_node(g, "pool", ARRAY(lw_value, image(g, !first)), 1,
                    ATTRS(FN("max"), INTS("window", 1, 2), INTS("channels_first", first)));
    check(g, y, pooled, 4, first ? ARRAY(int64_t, MAX_N, C, H, 6) : ARRAY(int64_t, MAX_N, H, 6, C));
  }
  lw_graph *g = sketch_graph();
  lw_value x = image(g, false);
  x = sketch_node(g, "adaptive_pool", VALUES(x), ATTRS(FN("average"), INTS("shape", 2, 1), FIRST));
  check(g, x, halves_averaged, DIMS(MAX_N, C, 2, 1));
  g = sketch_graph();
  x = image(g, false);
  x = sketch_node(g, "resample", VALUES(x), ATTRS(FN("nearest"), INTS("shape", 8, 2), FIRST));
  check(g, x, resampled, DIMS(MAX_N, C, 8, 2));
}

static int64_t softmax_axis;

static double log_softmax(int64_t n, int64_t c, int64_t h, int64_t w) {
  int64_t at[] = {n, c, h, w};
  double sum = 0;
  for (at[softmax_axis] = 0; at[softmax_axis] < ARRAY(int64_t, N, C, H, W)[softmax_axis];
       at[softmax_axis]++)
    sum += exp(x_at(at[0], at[1], at[2], at[3]));
  return x_at(n, c, h, w) - log(sum);
}

static double softmax(int64_t n, int64_t c, int64_t h, int64_t w) {
  return exp(log_softmax(n, c, h, w));
}

static void softmax_takes_any_axis(void **state) {
  (void)state;
  for (int i = 0; i < 8; i++) {
    lw_graph *g = sketch_graph();
    const lw_value x = image(g, false);
    softmax_axis = i / 2;
    const lw_value y =
        sketch_node(g, "softmax", VALUES(x), ATTRS(INTS("axis", softmax_axis), INTS("log", i % 2)));
    check(g, y, i % 2 ? log_softmax : softmax, DIMS(MAX_N, C, H, MAX_W));
  }
}

// The element, normalized over the `group` channels that include its own.
static double normal(int64_t n, int64_t c, int64_t h, int64_t w, int64_t group, bool centre) {
  const int64_t count = group * H * W;
  double mean = 0, square = 0;
  for (int64_t i = 0; i < count; i++) {
    const double x = x_at(n, c / group * group + i / W / H, i / W % H, i % W);
    mean += centre ? x / (double)count : 0;
    square += x * x / (double)count;
  }
  return (x_at(n, c, h, w) - mean) / sqrt(square - mean * mean + 0.125);
}

// The input is its own weight, so that the weight's shape varies too.
static double layer_normed(int64_t n, int64_t c, int64_t h, int64_t w) {
  return normal(n, c, h, w, 1, true) * x_at(0, 0, h, w) + x_at(0, 0, h, w);
}

static double rms_normed(int64_t n, int64_t c, int64_t h, int64_t w) {
  return normal(n, c, h, w, C, false);
}

static void norms_take_several_axes(void **state) {
  (void)state;
  lw_graph *g = sketch_graph();
  lw_value x = image(g, false);
  const lw_size w = lw_type_of(g, x)->dims[3];
  const lw_value plane =
      sketch_node(g, "restride", VALUES(x), ATTRS(INTS("shape", H, w), INTS("strides", w, 1)));
  x = sketch_node(g, "norm", VALUES(x, plane, plane), ATTRS(FN("layer"), EPSILON, INTS("axis", 2)));
  check(g, x, layer_normed, DIMS(MAX_N, C, H, MAX_W));
  g = sketch_graph();
  x = image(g, false);
  x = sketch_node(g, "norm", VALUES(x), ATTRS(FN("rms"), EPSILON, INTS("axis", 1)));
  check(g, x, rms_normed, DIMS(MAX_N, C, H, MAX_W));
}

static bool has_weight, has_bias;
static int64_t groups; // or zero, for a batch norm

static double channel_normed(int64_t n, int64_t c, int64_t h, int64_t w) {
  const double y = groups ? normal(n, c, h, w, C / groups, true)
                          : (x_at(n, c, h, w) - means[c]) / sqrt(variances[c] + 0.125);
  return y * (has_weight ? weights[c] : 1) + (has_bias ? biases[c] : 0);
}

static void batch_group_and_instance_norms(void **state) {
  (void)state;
  for (int i = 0; i < 32; i++) {
    lw_graph *g = sketch_graph();
    const lw_value x = image(g, i & 1);
    has_weight = i & 2;
    has_bias = i & 4;
    groups = ARRAY(int64_t, 0, 1, 2, C)[i / 8];
    const lw_value weight = has_weight ? sketch_constant(g, weights, DIMS(C)) : LW_NO_VALUE;
    const lw_value bias = has_bias ? sketch_constant(g, biases, DIMS(C)) : LW_NO_VALUE;
    const lw_value mean = sketch_constant(g, means, DIMS(C));
    const lw_value variance = sketch_constant(g, variances, DIMS(C));
    const lw_attr attrs[] = {EPSILON, INTS("channels_first", !last), INTS("groups", groups)};
    const lw_value y =
        groups ? sketch_node(g, "group_norm", VALUES(x, weight, bias), attrs, 3)
               : sketch_node(g, "batch_norm", VALUES(x, mean, variance, weight, bias), attrs, 2);
    check(g, y, channel_normed, 4,
          last ? ARRAY(int64_t, MAX_N, H, MAX_W, C) : ARRAY(int64_t, MAX_N, C, H, MAX_W));
  }
}

// Requires that the graph is as it was.
static lw_status refuse(lw_graph *g, const char *op, size_t output_count, const lw_value *inputs,
                        size_t input_count, const lw_attr *attrs, size_t attr_count) {
  const lw_graph before = *g;
  lw_value outputs[2];
  const lw_status status = lw_graph_add_node(g, op, "suspect", inputs, input_count, attrs,
                                             attr_count, outputs, output_count, &sketch_error);
  assert_int_equal(g->nodes.count, before.nodes.count);
  assert_int_equal(g->values.count, before.values.count);
  assert_int_equal(g->constants.count, before.constants.count);
  assert_int_equal(g->sizes.expressions.count, before.sizes.expressions.count);
  assert_int_equal(g->sizes.guards.count, before.sizes.guards.count);
  return status;
}

static void a_refused_composite_leaves_nothing_behind(void **state) {
  (void)state;
  lw_graph *g = sketch_graph();
  const lw_value x = image(g, false);
  const lw_value v = sketch_constant(g, variances, DIMS(C));
  const lw_value w = sketch_constant(g, weights, DIMS(4, 5, 1, 1));
  const lw_value turned = sketch_constant(g, weights, DIMS(5, H));
  const lw_value whole = sketch_input(g, LW_I32, DIMS(2, C));
  FAILS(refuse(g, "conv", 1, VALUES(x, w), ATTRS(FIRST)), LW_INVALID,
        "conv 'suspect': the image's channels must match the weight's");
  FAILS(refuse(g, "conv", 1, VALUES(x, v), ATTRS(FIRST)), LW_INVALID, "input 1 has rank 1");
  FAILS(refuse(g, "conv", 1, VALUES(x), ATTRS(FIRST)), LW_INVALID, "inputs, not 1");
  FAILS(refuse(g, "conv", 1, VALUES(x, w), ATTRS(FIRST, INTS("transposed", 1), INTS("groups", 0))),
        LW_INVALID, "'groups' must be positive");
  FAILS(refuse(g, "conv", 1, VALUES(x, w), ATTRS(FIRST, INTS("transposed", 1), INTS("groups", 3))),
        LW_INVALID, "'groups' must divide the input channels");
  FAILS(refuse(g, "pool", 1, VALUES(v), ATTRS(FIRST, FN("max"), INTS("window", 1))), LW_INVALID,
        "at least 3");
  FAILS(refuse(g, "pool", 1, VALUES(x), ATTRS(INTS("channels_first", 2))), LW_INVALID,
        "attribute 'channels_first': 2 is out of range");
  FAILS(refuse(g, "softmax", 1, VALUES(x), ATTRS(INTS("axis", 4))), LW_INVALID, "no axis 4");
  FAILS(refuse(g, "softmax", 1, VALUES(x), ATTRS(FIRST)), LW_UNSUPPORTED, "no attribute");
  FAILS(refuse(g, "norm", 1, VALUES(x, turned), ATTRS(FN("rms"), EPSILON, INTS("axis", 2))),
        LW_INVALID, "the normalized axes' shape (5 is not 4)");
  FAILS(refuse(g, "batch_norm", 1, VALUES(x, v, v), ATTRS(FIRST)), LW_INVALID, "'epsilon' is miss");
  FAILS(refuse(g, "batch_norm", 1, VALUES(x, v, w), ATTRS(FIRST, EPSILON)), LW_INVALID,
        "input 2 has rank 4");
  FAILS(refuse(g, "batch_norm", 1, VALUES(x, v, LW_NO_VALUE), ATTRS(FIRST, EPSILON)), LW_INVALID,
        "input 2 is not a value");
  FAILS(refuse(g, "batch_norm", 1, VALUES(whole, v, v), ATTRS(EPSILON)), LW_INVALID, "be int32");
  // These two are refused only once they are wholly built.
  FAILS(refuse(g, "batch_norm", 2, VALUES(x, v, v), ATTRS(FIRST, EPSILON)), LW_INVALID,
        "1 outputs, not 2");
  FAILS(refuse(g, "group_norm", 2, VALUES(x, v), ATTRS(EPSILON, INTS("groups", 2))), LW_INVALID,
        "1 outputs, not 2");
  FAILS(refuse(g, "group_norm", 1, VALUES(x), ATTRS(FIRST, EPSILON, INTS("groups", 4))), LW_INVALID,
        "'groups' must divide the channels");
  FAILS(refuse(g, "group_norm", 1, VALUES(x), ATTRS(FIRST, EPSILON, INTS("groups", 0))), LW_INVALID,
        "'groups' must be positive");
  lw_graph_destroy(g);
}

static void every_part_bears_the_name(void **state) {
  (void)state;
  lw_graph *g = sketch_graph();
  const lw_value x = image(g, false), v = sketch_constant(g, variances, DIMS(C));
  sketch_node(g, "batch_norm", VALUES(x, v, v), ATTRS(FIRST, EPSILON));
  assert_true(g->nodes.count > 1);
  for (size_t i = 0; i < g->nodes.count; i++) assert_string_equal(g->nodes.at[i]->name, "layer");
  lw_graph_destroy(g);
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(convolutions_take_channels_first),
      cmocka_unit_test(pools_and_resampling_take_channels_first),
      cmocka_unit_test(softmax_takes_any_axis),
      cmocka_unit_test(norms_take_several_axes),
      cmocka_unit_test(batch_group_and_instance_norms),
      cmocka_unit_test(a_refused_composite_leaves_nothing_behind),
      cmocka_unit_test(every_part_bears_the_name),
  };
  return cmocka_run_group_tests(tests, fill, NULL);
}
