// What is past a limit is refused at once, and a small graph cannot buy much time or memory.
#include <stdlib.h>

#include "backend/model.h"
#include "tests/core/sketch.h"

static lw_value repeated(lw_graph *g, lw_value x, int32_t rank, const int64_t *dims) {
  const lw_attr shape = {.name = "shape", .ints = dims, .count = (size_t)rank};
  return sketch_node(g, "broadcast", &x, 1, &shape, 1);
}

static void shapes_have_limits(void **state) {
  (void)state;
  lw_graph *g = sketch_graph();
  lw_size ones[LW_MAX_RANK + 1];
  lw_value value, many[LW_MAX_INPUTS + 1];
  for (size_t i = 0; i < LW_COUNT_OF(ones); i++) ones[i] = 1;
  sketch_input(g, LW_F32, 16, ones);
  FAILS(lw_graph_add_input(g, "x", LW_F32, 17, ones, &value, &sketch_error), LW_UNSUPPORTED,
        "from 0 to 16, not 17");
  sketch_input(g, LW_F32, DIMS(1 << 18, 1 << 18));
  const int64_t too_large[][2] = {{1 << 18, (1 << 18) + 1}, {1LL << 32, 1LL << 32}, {0, 1LL << 37}};
  for (size_t i = 0; i < LW_COUNT_OF(too_large); i++)
    FAILS(lw_graph_add_input(g, "x", LW_F32, 2, too_large[i], &value, &sketch_error),
          LW_UNSUPPORTED, "at most 68719476736 elements");
  lw_size size;
  FAILS(lw_graph_add_size(g, "mul", 1LL << 32, 1LL << 32, &size, &sketch_error), LW_INVALID,
        "overflows");

  const lw_value image = sketch_input(g, LW_F32, DIMS(1, 8, 1));
  for (size_t i = 0; i < LW_COUNT_OF(many); i++) many[i] = image;
  sketch_node(g, "concat", many, 64, ATTRS(INTS("axis", 0)));
  FAILS(lw_graph_add_node(g, "concat", "", many, 65, ATTRS(INTS("axis", 0)), &value, 1,
                          &sketch_error),
        LW_INVALID, "to 64 inputs, not 65");
  FAILS(lw_graph_add_node(g, "pool", "", VALUES(image),
                          ATTRS(FN("max"), INTS("window", 2), INTS("stride", (1 << 20) + 1)),
                          &value, 1, &sketch_error),
        LW_INVALID, "to 1048576");
  lw_graph_destroy(g);
}

static void counts_have_limits(void **state) {
  (void)state;
  lw_graph *g = sketch_graph();
  for (int i = 0; i < 8192; i++) sketch_symbol(g, 0, 1);
  lw_size size;
  FAILS(lw_graph_add_symbol(g, 0, 1, &size, &sketch_error), LW_UNSUPPORTED, "at most 8192");
  lw_value x = sketch_input(g, LW_F32, DIMS(1));
  for (int i = 0; i < 1 << 18; i++) x = sketch_node(g, "softmax", VALUES(x), NO_ATTRS);
  FAILS(lw_graph_add_node(g, "softmax", "", &x, 1, NO_ATTRS, &x, 1, &sketch_error), LW_UNSUPPORTED,
        "at most 262144 nodes");
  while (g->values.count < 1 << 20) sketch_input(g, LW_F32, DIMS(1));
  FAILS(lw_graph_add_input(g, "x", LW_F32, DIMS(1), &x, &sketch_error), LW_UNSUPPORTED,
        "at most 1048576 values");
  lw_graph_destroy(g);
}

static void a_call_of_absurd_size_is_refused(void **state) {
  (void)state;
  lw_graph *g = sketch_graph();
  const lw_size n = sketch_symbol(g, 1, 1 << 30);
  const lw_value square = repeated(g, sketch_input(g, LW_F32, DIMS(n)), DIMS(n, n));
  const lw_value product = sketch_node(g, "matmul", VALUES(square, square), NO_ATTRS);
  sketch_output(g, sketch_node(g, "reduce", VALUES(product), ATTRS(FN("sum"), INTS("axes", 0, 1))));
  lw_model *model = sketch_model(g, NULL);
  float data[] = {1, 2}, sum;
  const lw_tensor output = sketch_tensor(&sum, LW_F32, DIMS(1, 1));
  lw_tensor input = sketch_tensor(data, LW_F32, DIMS(1 << 19));
  FAILS(lw_model_run(model, &input, 1, &output, 1, &sketch_error), LW_UNSUPPORTED, "elements");
  input.dims[0] = 1 << 17;
  FAILS(lw_model_run(model, &input, 1, &output, 1, &sketch_error), LW_UNSUPPORTED, "operations");
  input.dims[0] = 2;
  GIVES(model, &input, 1, 18);
  lw_model_destroy(model);
}

static bool is_left_for_the_call(lw_graph *g, lw_value value, const char *op) {
  sketch_output(g, value);
  lw_model *model = sketch_model(g, "engines=fallback");
  bool left = false;
  for (size_t i = 0; i < model->nodes.count; i++) left |= strstr(model->nodes.at[i].op, op) != NULL;
  lw_model_destroy(model);
  return left;
}

// Each result is small enough to fold, but would take minutes to work out.
static void costly_constants_are_not_folded(void **state) {
  (void)state;
  static const float one = 1;
  const int64_t sides[] = {4, 1 << 17};
  for (size_t costly = 0; costly < 2; costly++) {
    const int64_t side = sides[costly];
    lw_graph *g = sketch_graph();
    const lw_value unit = sketch_constant(g, &one, DIMS(1));
    lw_value x = repeated(g, unit, DIMS(1, 2 * side, 1));
    x = sketch_node(g, "conv", VALUES(x, repeated(g, unit, DIMS(1, side, 1))), NO_ATTRS);
    assert_int_equal(is_left_for_the_call(g, x, "conv"), costly);

    g = sketch_graph();
    x = repeated(g, sketch_constant(g, &one, DIMS(1)), DIMS(1, 1, side, 1));
    x = sketch_node(g, "adaptive_pool", VALUES(x), ATTRS(FN("max"), INTS("shape", side, 1)));
    assert_int_equal(is_left_for_the_call(g, x, "adaptive_pool"), costly);

    g = sketch_graph();
    x = repeated(g, sketch_constant(g, &one, DIMS(1)), DIMS(1, side, 1, 1));
    x = sketch_node(g, "attention", VALUES(x, x, x), ATTRS(INTS("scale", 1)));
    assert_int_equal(is_left_for_the_call(g, x, "attention"), costly);
  }
}

// No step is larger than its inputs, yet the last has 2^36 elements.
static void folding_does_not_multiply_a_constant(void **state) {
  (void)state;
  lw_graph *g = sketch_graph();
  lw_value x, copies[64];
  SUCCEEDS(lw_graph_add_constant(g, LW_U8, DIMS(1), "x", 1, &x, &sketch_error));
  for (int round = 0; round < 6; round++) {
    for (size_t i = 0; i < LW_COUNT_OF(copies); i++) copies[i] = x;
    x = sketch_node(g, "concat", copies, LW_COUNT_OF(copies), ATTRS(INTS("axis", 0)));
  }
  assert_true(is_left_for_the_call(g, x, "concat"));
}

// A file states an all-zero weight in a few bytes.
static void weights_that_were_never_supplied_have_a_limit(void **state) {
  (void)state;
  lw_graph *g = sketch_graph();
  const lw_type type = {LW_F32, 2, {1 << 16, 1 << 16}};
  lw_value weight;
  SUCCEEDS(lw_graph_add_held(g, &type, lw_graph_hold(g, lw_constant_zeros((size_t)4 << 32)),
                             &weight, &sketch_error));
  const lw_value x = sketch_input(g, LW_F32, DIMS(1, 1 << 16));
  sketch_output(g, sketch_node(g, "linear", VALUES(x, weight), NO_ATTRS));
  lw_context *context;
  lw_model *model;
  SUCCEEDS(lw_context_create("threads=1", &context, &sketch_error));
  const char *const engines[] = {"", "engines=xnnpack,fallback", "engines=fallback"};
  for (size_t i = 0; i < LW_COUNT_OF(engines); i++)
    FAILS(lw_model_create(context, g, engines[i], &model, &sketch_error), LW_UNSUPPORTED,
          "to hold them");
  lw_context_destroy(context);
  lw_graph_destroy(g);
}

// XNNPACK's work on a subgraph is quadratic in its length.
static void a_long_chain_is_cut_into_subgraphs(void **state) {
  (void)state;
  enum { LENGTH = 3001 };
  lw_graph *g = sketch_graph();
  const lw_value x = sketch_input(g, LW_F32, DIMS(1));
  lw_value sum = x;
  for (int i = 1; i < LENGTH; i++) sum = sketch_binary(g, "add", sum, x);
  sketch_output(g, sum);
  lw_model *model = sketch_model(g, "engines=xnnpack");
  for (size_t i = 0; i < model->step_count; i++)
    assert_in_range(model->steps[i].claim_count, 1, LENGTH / 2);
  const lw_tensor input = sketch_tensor(ARRAY(float, 1), LW_F32, DIMS(1));
  GIVES(model, &input, 1, LENGTH);
  lw_model_destroy(model);
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(shapes_have_limits),
      cmocka_unit_test(counts_have_limits),
      cmocka_unit_test(a_call_of_absurd_size_is_refused),
      cmocka_unit_test(costly_constants_are_not_folded),
      cmocka_unit_test(folding_does_not_multiply_a_constant),
      cmocka_unit_test(weights_that_were_never_supplied_have_a_limit),
      cmocka_unit_test(a_long_chain_is_cut_into_subgraphs),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
