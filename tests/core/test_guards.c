// Guards on sizes and on data, and sizes that are computed with reals: as built, and as stored.
#include <math.h>

#include "tests/core/sketch.h"

// Destroys the graph. Storing it twice over must not make it grow.
static lw_model *stored_model(lw_graph *graph) {
  sketch_store stores[2] = {0};
  for (sketch_store *s = stores; s < stores + 2; s++) {
    SUCCEEDS(lw_graph_save(graph, &(lw_writer){sizeof(lw_writer), s, sketch_append, NULL},
                           &sketch_error));
    lw_graph_destroy(graph);
    SUCCEEDS(lw_graph_load(s->bytes, s->size, NULL, &graph, &sketch_error));
  }
  assert_int_equal(stores[0].size, stores[1].size);
  return sketch_model(graph, NULL);
}

static lw_size apply(lw_graph *g, const char *op, lw_size a, lw_size b) {
  lw_size size;
  SUCCEEDS(lw_graph_add_size(g, op, a, b, &size, &sketch_error));
  return size;
}

// Gives the status, and the length of the model's one output.
static lw_status infer(lw_model *model, int64_t count, int64_t *length) {
  const lw_tensor input = sketch_tensor(NULL, LW_F32, DIMS(count));
  lw_tensor output = {0};
  const lw_status status = lw_model_infer(model, &input, 1, &output, 1, &sketch_error);
  *length = output.dims[0];
  return status;
}

static void each_relation_is_checked_in_order(void **state) {
  (void)state;
  lw_graph *g = sketch_graph();
  const lw_size n = sketch_symbol(g, 0, 99);
  char text[] = "it must be even";
  SUCCEEDS(lw_graph_add_guard(g, "eq", apply(g, "mod", n, 2), 0, text, &sketch_error));
  text[0] = 0;
  SUCCEEDS(lw_graph_add_guard(g, "ne", n, 0, "it must not be empty", &sketch_error));
  SUCCEEDS(lw_graph_add_guard(g, "le", apply(g, "div", 40, n), 10, NULL, &sketch_error));
  sketch_output(g, sketch_input(g, LW_F32, DIMS(n)));
  lw_model *model = stored_model(g);
  int64_t length;
  FAILS(infer(model, 3, &length), LW_INVALID, "it must be even. The input shapes are [3]");
  FAILS(infer(model, 0, &length), LW_INVALID, "it must not be empty");
  FAILS(infer(model, 2, &length), LW_INVALID, "breaks a guard");
  SUCCEEDS(infer(model, 4, &length));
  lw_model_destroy(model);
}

static void a_bad_guard_is_refused(void **state) {
  (void)state;
  lw_graph *g = sketch_graph();
  const lw_size n = sketch_symbol(g, 0, 9);
  const lw_value x = sketch_input(g, LW_F32, DIMS(n));
  const lw_size half = apply(g, "true_div", n, 2);
  lw_value unused;
  FAILS(lw_graph_add_guard(g, "lt", n, 1, "", &sketch_error), LW_UNSUPPORTED, "'lt'");
  FAILS(lw_graph_add_guard(g, "eq", 1, 2, "never", &sketch_error), LW_INVALID, "never");
  FAILS(lw_graph_add_guard(g, "eq", n + 9, 2, "", &sketch_error), LW_INVALID, "not a size");
  FAILS(lw_graph_add_guard(g, "eq", half, 2, "", &sketch_error), LW_INVALID, "not a size");
  FAILS(lw_graph_add_guard(g, "all", x, 0, "", &sketch_error), LW_INVALID, "must be bool");
  FAILS(lw_graph_add_guard(g, "all", n, 0, "", &sketch_error), LW_INVALID, "takes a value");
  lw_size bits;
  FAILS(lw_graph_add_size(g, "and", half, 1, &bits, &sketch_error), LW_INVALID, "whole numbers");
  FAILS(lw_graph_add_guard(NULL, "eq", 0, 0, "", &sketch_error), LW_INVALID, "NULL");
  FAILS(lw_graph_add_input(g, "", LW_F32, DIMS(half), &unused, &sketch_error), LW_INVALID,
        "not a size");
  lw_graph_destroy(g);
}

static void a_guard_on_data_runs_although_nothing_reads_it(void **state) {
  (void)state;
  lw_graph *g = sketch_graph();
  const lw_value x = sketch_input(g, LW_F32, DIMS(sketch_symbol(g, 0, 9)));
  const lw_value positive = sketch_binary(g, "gt", x, sketch_constant(g, ARRAY(float, 0), DIMS(1)));
  SUCCEEDS(lw_graph_add_guard(g, "all", positive, 0, "100% must be positive", &sketch_error));
  sketch_output(g, sketch_binary(g, "add", x, x));
  lw_model *model = stored_model(g);
  float data[] = {1, 2, NAN};
  lw_tensor input = sketch_tensor(data, LW_F32, DIMS(3));
  const lw_tensor output = sketch_tensor(ARRAY(float, 0, 0, 0), LW_F32, DIMS(3));
  assert_int_equal(lw_model_run(model, &input, 1, &output, 1, &sketch_error), LW_BAD_DATA);
  assert_string_equal(sketch_error.message, "100% must be positive");
  input.dims[0] = 2;
  GIVES(model, &input, 1, 2, 4);
  lw_model_destroy(model);
}

static lw_size there_and_back(lw_graph *g, lw_size n) {
  return apply(g, "floor", apply(g, "mul", n, apply(g, "true_div", 224, n)), 0);
}

static lw_size tenths(lw_graph *g, lw_size n) {
  return apply(g, "floor", apply(g, "div", n, apply(g, "ldexp", 0xCCCCCCCCCCCCD, -55)), 0);
}

static lw_size half(lw_graph *g, lw_size n) {
  return apply(g, "round", apply(g, "ldexp", n, -1), 0);
}

static lw_size root_is_under_three(lw_graph *g, lw_size n) {
  return apply(g, "less", apply(g, "pow", n, apply(g, "ldexp", 1, -1)), 3);
}

// The lengths are Python's: int(n * (224 / n)), int(n // 0.1), round(n / 2) and n**0.5 < 3.
static void reals_round_as_in_python(void **state) {
  (void)state;
  const struct {
    lw_size (*build)(lw_graph *, lw_size);
    int64_t counts[2], lengths[2];
  } cases[] = {{there_and_back, {55, 56}, {223, 224}},
               {tenths, {1, 7}, {9, 69}},
               {half, {5, 7}, {2, 4}},
               {root_is_under_three, {8, 9}, {1, 0}}};
  for (size_t i = 0; i < LW_COUNT_OF(cases); i++) {
    lw_graph *g = sketch_graph();
    const lw_size n = sketch_symbol(g, 0, 999);
    sketch_input(g, LW_F32, DIMS(n));
    sketch_output(g, sketch_node(g, "iota", NULL, 0, ATTRS(INTS("size", cases[i].build(g, n)))));
    lw_model *model = stored_model(g);
    int64_t length;
    for (int k = 0; k < 2; k++) {
      SUCCEEDS(infer(model, cases[i].counts[k], &length));
      assert_int_equal(length, cases[i].lengths[k]);
    }
    if (i == 0) FAILS(infer(model, 0, &length), LW_INVALID, "divided by zero");
    lw_model_destroy(model);
  }
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(each_relation_is_checked_in_order),
      cmocka_unit_test(a_bad_guard_is_refused),
      cmocka_unit_test(a_guard_on_data_runs_although_nothing_reads_it),
      cmocka_unit_test(reals_round_as_in_python),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
