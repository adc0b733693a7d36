// Data that an op cannot take is an error on every engine, and the next call is answered.
#include "tests/core/sketch.h"

static const char *const engines[] = {"", "engines=xnnpack,fallback", "engines=fallback"};

static lw_value as_float(lw_graph *g, lw_value x) {
  return sketch_node(g, "cast", VALUES(x), ATTRS(INTS("dtype", LW_F32)));
}

static void refuses(lw_model *model, const lw_tensor *input, const char *words) {
  float room[8];
  lw_tensor output = {.data = room};
  SUCCEEDS(lw_model_infer(model, input, 1, &output, 1, &sketch_error));
  FAILS(lw_model_run(model, input, 1, &output, 1, &sketch_error), LW_BAD_DATA, words);
}

static void integers_are_not_divided_by_zero(void **state) {
  (void)state;
  const struct {
    const char *fn;
    float of_seven, of_least; // by 2, and by -1, where the quotient wraps round
  } cases[] = {{"div_floor", -4, -0x1p63F},
               {"div_trunc", -3, -0x1p63F},
               {"remainder", 1, 0},
               {"fmod", -1, 0}};
  for (size_t i = 0; i < LW_COUNT_OF(cases); i++) {
    lw_graph *g = sketch_graph();
    const int64_t dividends[] = {-7, INT64_MIN};
    lw_value x;
    SUCCEEDS(lw_graph_add_constant(g, LW_I64, DIMS(2), dividends, 16, &x, &sketch_error));
    x = sketch_binary(g, cases[i].fn, x, sketch_input(g, LW_I64, DIMS(2)));
    sketch_output(g, as_float(g, x));
    lw_model *model = sketch_model(g, NULL);
    lw_tensor divisors = sketch_tensor(ARRAY(int64_t, 2, 0), LW_I64, DIMS(2));
    refuses(model, &divisors, "zero");
    divisors.data = ARRAY(int64_t, 2, -1);
    GIVES(model, &divisors, 1, cases[i].of_seven, cases[i].of_least);
    lw_model_destroy(model);
  }
}

static void an_integer_layer_casts_its_fp32_bias(void **state) {
  (void)state;
  for (int conv = 0; conv < 2; conv++) {
    lw_graph *g = sketch_graph();
    const int64_t dims[] = {1, 1, 2}, weights[] = {3, 4};
    const float bias = -2.75F;
    const int32_t rank = conv ? 3 : 2;
    lw_value w, x = sketch_input(g, LW_I64, rank, dims + 3 - rank);
    SUCCEEDS(
        lw_graph_add_constant(g, LW_I64, rank, dims + 3 - rank, weights, 16, &w, &sketch_error));
    x = sketch_node(g, conv ? "conv" : "linear", VALUES(x, w, sketch_constant(g, &bias, DIMS(1))),
                    NO_ATTRS);
    sketch_output(g, as_float(g, x));
    lw_model *model = sketch_model(g, NULL);
    const lw_tensor input = sketch_tensor(ARRAY(int64_t, 10, 100), LW_I64, rank, dims + 3 - rank);
    GIVES(model, &input, 1, 428);
    lw_model_destroy(model);
  }
}

// Each gives one element, which is 30 for the index 2.
static lw_value look_up(lw_graph *g, const char *how, lw_value index) {
  static const float table[] = {10, 20, 30}, ten = 10;
  const lw_attr axis = INTS("axis", 0);
  lw_value x = sketch_constant(g, table, DIMS(3));
  if (strcmp(how, "index") == 0 || strcmp(how, "gather") == 0)
    return sketch_node(g, how, VALUES(x, index), &axis, 1);
  if (strcmp(how, "codes") != 0) {
    x = sketch_node(g, how, VALUES(x, sketch_constant(g, table + 2, DIMS(1)), index), &axis, 1);
    return sketch_node(g, "reduce", VALUES(x), ATTRS(FN("max"), INTS("axes", 0)));
  }
  SUCCEEDS(lw_graph_add_constant(g, LW_I8, DIMS(3, 1), "\1\2\3", 3, &x, &sketch_error));
  x = sketch_node(g, "dequantize", VALUES(x, sketch_constant(g, &ten, DIMS(1, 1))),
                  ATTRS(INTS("dtype", LW_F32)));
  return sketch_node(g, "index", VALUES(x, index), &axis, 1);
}

static void indices_are_checked(void **state) {
  (void)state;
  const char *const ways[] = {"index", "gather", "index_put", "scatter", "codes"};
  const int64_t wrong[] = {3, -1, INT64_MIN, INT64_MAX, INT64_C(1) << 32};
  for (size_t i = 0; i < LW_COUNT_OF(ways) * LW_COUNT_OF(engines); i++) {
    lw_graph *g = sketch_graph();
    sketch_output(g, look_up(g, ways[i / LW_COUNT_OF(engines)], sketch_input(g, LW_I64, DIMS(1))));
    lw_model *model = sketch_model(g, engines[i % LW_COUNT_OF(engines)]);
    int64_t index;
    const lw_tensor input = sketch_tensor(&index, LW_I64, DIMS(1));
    for (size_t k = 0; k < LW_COUNT_OF(wrong); k++) {
      index = wrong[k];
      refuses(model, &input, "out of range");
      index = 2;
      GIVES(model, &input, 1, 30);
    }
    lw_model_destroy(model);
  }
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(integers_are_not_divided_by_zero),
      cmocka_unit_test(an_integer_layer_casts_its_fp32_bias),
      cmocka_unit_test(indices_are_checked),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
