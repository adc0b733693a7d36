// Wrong answers that the differential fuzzer found, each with its right value.
#include <math.h>

#include "tests/core/sketch.h"

#define REAL(key, x) {.name = (key), .reals = ARRAY(double, x), .count = 1}

static const char *const engines[] = {"engines=fallback", "engines=xnnpack,fallback", ""};
static const float ones[] = {1, 1, 1, 1};

#define FOR_EACH_ENGINE(options)                                                                   \
  for (const char *const *options = engines; options < engines + LW_COUNT_OF(engines); options++)

#define CONSTANT(graph, dtype, array, ...) constant(graph, dtype, array, sizeof(array), __VA_ARGS__)

static lw_value constant(lw_graph *graph, lw_dtype dtype, const void *data, size_t bytes,
                         int32_t rank, const int64_t *dims) {
  lw_value value;
  SUCCEEDS(lw_graph_add_constant(graph, dtype, rank, dims, data, bytes, &value, &sketch_error));
  return value;
}

// Runs a graph of one input and one fp32 output, and requires these bits, or any NaN for NaN.
#define ANSWERS(graph, output, options, input, ...)                                                \
  answers(graph, output, options, input, ARRAY(float, __VA_ARGS__), COUNT(float, __VA_ARGS__))

static void answers(lw_graph *graph, lw_value output, const char *options, lw_tensor input,
                    const float *wanted, size_t count) {
  sketch_output(graph, output);
  lw_model *model = sketch_model(graph, options);
  lw_tensor result;
  float got[64];
  SUCCEEDS(lw_model_infer(model, &input, 1, &result, 1, &sketch_error));
  assert_int_equal(lw_tensor_count(&result), count);
  result.data = got;
  SUCCEEDS(lw_model_run(model, &input, 1, &result, 1, &sketch_error));
  for (size_t i = 0; i < count; i++)
    if (isnan(wanted[i]) ? !isnan(got[i]) : lw_f32_bits(got[i]) != lw_f32_bits(wanted[i]))
      fail_msg("with '%s', element %zu is %g, not %g", options, i, got[i], wanted[i]);
  lw_model_destroy(model);
}

static void uint8_weights_keep_their_wide_zero_points(void **state) {
  (void)state;
  static const uint8_t codes[] = {200, 0, 255, 130, 9, 140};
  static const int32_t zeros[] = {1, 128, 7};
  FOR_EACH_ENGINE(options) {
    lw_graph *graph = sketch_graph();
    const lw_value weight = sketch_node(graph, "dequantize",
                                        VALUES(CONSTANT(graph, LW_U8, codes, DIMS(3, 2)),
                                               sketch_constant(graph, ones, DIMS(3, 1)),
                                               CONSTANT(graph, LW_I32, zeros, DIMS(3, 1))),
                                        ATTRS(INTS("dtype", LW_F32), INTS("block", 1, 0)));
    const lw_value x = sketch_input(graph, LW_F32, DIMS(1, 2));
    ANSWERS(graph, sketch_node(graph, "linear", VALUES(x, weight), NO_ATTRS), *options,
            sketch_tensor(ARRAY(float, 1, 2), LW_F32, DIMS(1, 2)), 197, 131, 268);
  }
}

static void a_bound_of_nan_clamps_to_nan(void **state) {
  (void)state;
  FOR_EACH_ENGINE(options)
  for (int upper = 0; upper < 2; upper++) {
    lw_graph *graph = sketch_graph();
    const lw_value y = sketch_node(
        graph, "unary", VALUES(sketch_input(graph, LW_F32, DIMS(2))),
        ATTRS(FN("clamp"), REAL("alpha", upper ? 0 : NAN), REAL("beta", upper ? NAN : 6)));
    ANSWERS(graph, y, *options, sketch_tensor(ARRAY(float, -1, 1), LW_F32, DIMS(2)), NAN, NAN);
  }
}

static void negation_changes_the_sign_of_zero(void **state) {
  (void)state;
  FOR_EACH_ENGINE(options) {
    lw_graph *graph = sketch_graph();
    const lw_value x = sketch_input(graph, LW_F32, DIMS(3));
    ANSWERS(graph, sketch_node(graph, "unary", VALUES(x), ATTRS(FN("neg"))), *options,
            sketch_tensor(ARRAY(float, 0, -0.0F, 2), LW_F32, DIMS(3)), -0.0F, 0, -2);
  }
}

static void a_depthwise_window_sees_only_its_own_pixels(void **state) {
  (void)state;
  FOR_EACH_ENGINE(options) {
    lw_graph *graph = sketch_graph();
    const lw_value y = sketch_node(graph, "conv",
                                   VALUES(sketch_input(graph, LW_F32, DIMS(1, 4, 2)),
                                          sketch_constant(graph, ones, DIMS(2, 2, 1))),
                                   ATTRS(INTS("groups", 2)));
    float x[] = {1, 2, 3, 4, INFINITY, NAN, 5, 6};
    ANSWERS(graph, y, *options, sketch_tensor(x, LW_F32, DIMS(1, 4, 2)), 4, 6, INFINITY, NAN,
            INFINITY, NAN);
  }
}

static void where_hides_a_score_of_nan_from_attention(void **state) {
  (void)state;
  static const bool shown[] = {true, false};
  static const float keys[] = {1, NAN, 2, NAN}, values[] = {3, 4, 5, 6}, hidden = -INFINITY;
  FOR_EACH_ENGINE(options) {
    lw_graph *graph = sketch_graph();
    const lw_value queries = sketch_input(graph, LW_F32, DIMS(1, 1, 2));
    const lw_value computed_keys =
        sketch_binary(graph, "add", sketch_constant(graph, keys, DIMS(1, 2, 2)), queries);
    lw_value y = sketch_node(graph, "matmul", VALUES(queries, computed_keys), NO_ATTRS);
    y = sketch_node(graph, "where",
                    VALUES(CONSTANT(graph, LW_BOOL, shown, DIMS(2)), y,
                           sketch_constant(graph, &hidden, 0, NULL)),
                    NO_ATTRS);
    y = sketch_node(graph, "softmax", VALUES(y), NO_ATTRS);
    y = sketch_node(graph, "matmul", VALUES(y, sketch_constant(graph, values, DIMS(1, 2, 2))),
                    NO_ATTRS);
    ANSWERS(graph, y, *options, sketch_tensor(ARRAY(float, 1, 1), LW_F32, DIMS(1, 1, 2)), 3, 4);
  }
}

static void a_window_that_misses_the_image_averages_to_zero(void **state) {
  (void)state;
  FOR_EACH_ENGINE(options) {
    lw_graph *graph = sketch_graph();
    const lw_value y =
        sketch_node(graph, "pool", VALUES(sketch_input(graph, LW_F32, DIMS(1, 2, 1))),
                    ATTRS(FN("average"), INTS("window", 2), INTS("dilation", 3), INTS("before", 2),
                          INTS("after", 2)));
    ANSWERS(graph, y, *options, sketch_tensor(ARRAY(float, 5, 7), LW_F32, DIMS(1, 2, 1)), 7, 0, 5);
  }
}

// Scales and zero points of rank 2.
static lw_value through_int8(lw_graph *graph, lw_value x, const float *scale, const int8_t *zero) {
  const lw_value coding[] = {sketch_constant(graph, scale, DIMS(1, 1)),
                             constant(graph, LW_I8, zero, 1, DIMS(1, 1))};
  const lw_value codes =
      sketch_node(graph, "quantize", VALUES(x, coding[0], coding[1]),
                  ATTRS(INTS("dtype", LW_I8), INTS("min", INT8_MIN), INTS("max", INT8_MAX)));
  return sketch_node(graph, "dequantize", VALUES(codes, coding[0], coding[1]),
                     ATTRS(INTS("dtype", LW_F32)));
}

static const float scales[] = {0.0273F, 0.0281F};
static const int8_t zero_points[] = {-11, 6};

static lw_value int8_layer(lw_graph *graph, lw_value x) {
  static const int8_t codes[] = {100, -90, 80, 70};
  const lw_value weight = sketch_node(
      graph, "dequantize",
      VALUES(CONSTANT(graph, LW_I8, codes, DIMS(2, 2)), sketch_constant(graph, scales, DIMS(1, 1))),
      ATTRS(INTS("dtype", LW_F32)));
  return sketch_node(graph, "linear", VALUES(x, weight), NO_ATTRS);
}

static void int8_zeros_add_up_to_zero(void **state) {
  (void)state;
  FOR_EACH_ENGINE(options) {
    lw_graph *graph = sketch_graph();
    const lw_value x =
        through_int8(graph, sketch_input(graph, LW_F32, DIMS(1, 2)), scales, zero_points);
    const lw_value y = through_int8(graph, int8_layer(graph, x), scales + 1, zero_points + 1);
    ANSWERS(graph, sketch_binary(graph, "add", y, x), *options,
            sketch_tensor(ARRAY(float, 0, 0), LW_F32, DIMS(1, 2)), 0, 0);
  }
}

static void an_int8_layer_times_infinity_is_infinite(void **state) {
  (void)state;
  static const float gains[] = {INFINITY, -INFINITY};
  FOR_EACH_ENGINE(options) {
    lw_graph *graph = sketch_graph();
    const lw_value x =
        through_int8(graph, sketch_input(graph, LW_F32, DIMS(1, 2)), scales, zero_points);
    const lw_value y =
        sketch_node(graph, "affine",
                    VALUES(int8_layer(graph, x), sketch_constant(graph, gains, DIMS(2)),
                           sketch_constant(graph, ones, DIMS(2))),
                    NO_ATTRS);
    ANSWERS(graph, y, *options, sketch_tensor(ARRAY(float, 1, 0), LW_F32, DIMS(1, 2)), INFINITY,
            -INFINITY);
  }
}

// A row of two, quantized and dequantized.
static lw_value quantized_input(lw_graph *graph) {
  const lw_attr coding[] = {INTS("dtype", LW_I8), INTS("min", INT8_MIN), INTS("max", INT8_MAX)};
  lw_value x = sketch_input(graph, LW_F32, DIMS(1, 2)), chosen[2];
  SUCCEEDS(lw_graph_add_node(
      graph, "choose_scale", NULL, VALUES(x),
      ATTRS(FN("asymmetric"), INTS("dtype", LW_F32), INTS("block", 1, 0), coding[1], coding[2]),
      chosen, 2, &sketch_error));
  x = sketch_node(graph, "quantize", VALUES(x, chosen[0], chosen[1]),
                  ATTRS(INTS("block", 1, 0), coding[0], coding[1], coding[2]));
  return sketch_node(graph, "dequantize", VALUES(x, chosen[0], chosen[1]),
                     ATTRS(INTS("block", 1, 0), INTS("dtype", LW_F32)));
}

static void a_dynamic_layer_keeps_a_bias_of_nan(void **state) {
  (void)state;
  static const int8_t codes[] = {1, 2, 3, 4};
  static const float bias[] = {NAN, 2};
  FOR_EACH_ENGINE(options) {
    lw_graph *graph = sketch_graph();
    lw_value x = quantized_input(graph);
    const lw_value weight = sketch_node(
        graph, "dequantize",
        VALUES(CONSTANT(graph, LW_I8, codes, DIMS(2, 2)), sketch_constant(graph, ones, DIMS(1, 1))),
        ATTRS(INTS("dtype", LW_F32)));
    x = sketch_node(graph, "linear", VALUES(x, weight, sketch_constant(graph, bias, DIMS(2))),
                    NO_ATTRS);
    ANSWERS(graph, x, *options, sketch_tensor(ARRAY(float, 255, 0), LW_F32, DIMS(1, 2)), NAN, 767);
  }
}

static void an_empty_quotient_divides_by_nothing(void **state) {
  (void)state;
  FOR_EACH_ENGINE(options) {
    lw_graph *graph = sketch_graph();
    const lw_value x = sketch_input(graph, LW_I64, DIMS(2, 1));
    const lw_value none = sketch_node(graph, "broadcast", VALUES(x), ATTRS(INTS("shape", 2, 0)));
    const lw_value y = sketch_binary(graph, "div_floor", x, none);
    answers(graph, y, *options, sketch_tensor(ARRAY(int64_t, 0, 1), LW_I64, DIMS(2, 1)), NULL, 0);
  }
}

static void a_dimension_that_must_be_one_still_stretches(void **state) {
  (void)state;
  lw_graph *graph = sketch_graph();
  const lw_value x = sketch_input(graph, LW_F32, DIMS(sketch_symbol(graph, 1, 9), 1));
  const lw_value row = sketch_node(graph, "broadcast", VALUES(x), ATTRS(INTS("shape", 1, 2)));
  const lw_value y = sketch_node(graph, "broadcast", VALUES(row), ATTRS(INTS("shape", 2, 2)));
  ANSWERS(graph, y, "", sketch_tensor(ARRAY(float, 3), LW_F32, DIMS(1, 1)), 3, 3, 3, 3);
}

static void a_flushed_scale_leaves_no_zero_point_behind(void **state) {
  (void)state;
  static const int8_t codes[] = {0, 100};
  static const uint8_t least_scale[] = {0};
  FOR_EACH_ENGINE(options) {
    lw_graph *graph = sketch_graph();
    const lw_value weight = sketch_node(graph, "dequantize",
                                        VALUES(CONSTANT(graph, LW_I8, codes, DIMS(1, 2)),
                                               CONSTANT(graph, LW_E8M0, least_scale, DIMS(1, 1))),
                                        ATTRS(INTS("dtype", LW_F32), INTS("block", 1, 0)));
    const lw_value x = quantized_input(graph);
    ANSWERS(graph, sketch_node(graph, "linear", VALUES(x, weight), NO_ATTRS), *options,
            sketch_tensor(ARRAY(float, 255 << 20, 0), LW_F32, DIMS(1, 2)), 0);
  }
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(uint8_weights_keep_their_wide_zero_points),
      cmocka_unit_test(a_bound_of_nan_clamps_to_nan),
      cmocka_unit_test(negation_changes_the_sign_of_zero),
      cmocka_unit_test(a_depthwise_window_sees_only_its_own_pixels),
      cmocka_unit_test(where_hides_a_score_of_nan_from_attention),
      cmocka_unit_test(a_window_that_misses_the_image_averages_to_zero),
      cmocka_unit_test(int8_zeros_add_up_to_zero),
      cmocka_unit_test(an_int8_layer_times_infinity_is_infinite),
      cmocka_unit_test(a_dynamic_layer_keeps_a_bias_of_nan),
      cmocka_unit_test(an_empty_quotient_divides_by_nothing),
      cmocka_unit_test(a_dimension_that_must_be_one_still_stretches),
      cmocka_unit_test(a_flushed_scale_leaves_no_zero_point_behind),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
