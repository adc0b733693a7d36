// Bad graphs, options and calls get errors that name the cause, and leave everything usable.
#include <stdlib.h>

#include "tests/core/sketch.h"

static lw_status try_node(lw_graph *graph, const char *op, const lw_value *inputs,
                          size_t input_count, const lw_attr *attrs, size_t attr_count) {
  lw_value value;
  return lw_graph_add_node(graph, op, "suspect", inputs, input_count, attrs, attr_count, &value, 1,
                           &sketch_error);
}

static void bad_nodes_are_refused(void **state) {
  (void)state;
  lw_graph *g = sketch_graph();
  const lw_value x = sketch_input(g, LW_F32, DIMS(2, 3));
  const lw_value y = sketch_input(g, LW_F32, DIMS(2, 4));
  const lw_value n = sketch_input(g, LW_I64, DIMS(2, 3));
  FAILS(try_node(g, "svd", VALUES(x), NO_ATTRS), LW_UNSUPPORTED, "svd 'suspect': there is no such");
  FAILS(try_node(g, "identity", VALUES(x), NO_ATTRS), LW_UNSUPPORTED, "no such op");
  FAILS(try_node(g, "unary", VALUES(x), NO_ATTRS), LW_INVALID, "'fn' is missing");
  FAILS(try_node(g, "unary", VALUES(x), ATTRS(FN("zeta"))), LW_UNSUPPORTED, "'zeta' is unknown");
  FAILS(try_node(g, "unary", VALUES(n), ATTRS(FN("exp"))), LW_INVALID, "cannot be int64");
  FAILS(try_node(g, "unary", VALUES(99), ATTRS(FN("exp"))), LW_INVALID, "not a value");
  FAILS(try_node(g, "binary", VALUES(x), ATTRS(FN("add"))), LW_INVALID, "inputs, not 1");
  FAILS(try_node(g, "binary", VALUES(x, y), ATTRS(FN("add"))), LW_INVALID, "(3 is not 4)");
  FAILS(try_node(g, "binary", VALUES(x, n), ATTRS(FN("add"))), LW_INVALID, "must be float32");
  FAILS(try_node(g, "linear", VALUES(x, y), NO_ATTRS), LW_INVALID, "inner dimensions");
  FAILS(try_node(g, "reshape", VALUES(x), ATTRS(INTS("shape", 7))), LW_INVALID, "(7 is not 6)");
  FAILS(try_node(g, "reshape", VALUES(x), ATTRS(INTS("shape", -2, -3))), LW_INVALID, "negative");
  FAILS(try_node(g, "permute", VALUES(x), ATTRS(INTS("order", 1, 1))), LW_INVALID, "once");
  FAILS(try_node(g, "concat", VALUES(x, y), ATTRS(INTS("axis", 2))), LW_INVALID, "no axis 2");
  FAILS(
      try_node(g, "slice", VALUES(x), ATTRS(INTS("axis", 1), INTS("start", 2), INTS("length", 2))),
      LW_INVALID, "within its axis");
  FAILS(try_node(g, "restride", VALUES(x), ATTRS(INTS("shape", 2, 3), INTS("strides", 4, 1))),
        LW_INVALID, "within its input");
  FAILS(try_node(g, "broadcast", VALUES(x), ATTRS(INTS("shape", INT64_C(1) << 59, 64, 2, 3))),
        LW_UNSUPPORTED, "at most");
  FAILS(try_node(g, "dequantize", VALUES(n, y), ATTRS(INTS("dtype", LW_F32), INTS("block", 1, 0))),
        LW_INVALID, "scale's shape");
  lw_value value;
  FAILS(lw_graph_add_constant(g, LW_FP6_E2M3, DIMS(8), "12345", 5, &value, &sketch_error),
        LW_INVALID, "take 6 bytes, not 5");
  lw_graph_destroy(g);
}

static void a_refused_node_leaves_no_condition_behind(void **state) {
  (void)state;
  lw_graph *g = sketch_graph();
  const lw_value x = sketch_input(g, LW_F32, DIMS(2, sketch_symbol(g, 1, 8)));
  const lw_value other = sketch_constant(g, (const float[15]){0}, DIMS(3, 5));
  // The last axes are matched first, which would tie the symbol to 5.
  FAILS(try_node(g, "binary", VALUES(x, other), ATTRS(FN("add"))), LW_INVALID, "(2 is not 3)");
  sketch_output(g, sketch_binary(g, "add", x, x));
  lw_model *model = sketch_model(g, NULL);
  const lw_tensor input = sketch_tensor(ARRAY(float, 1, 2), LW_F32, DIMS(2, 1));
  GIVES(model, &input, 1, 2, 4);
  lw_model_destroy(model);
}

static void bad_calls_are_refused(void **state) {
  (void)state;
  lw_graph *g = sketch_graph();
  const lw_size rows = sketch_symbol(g, 1, 4);
  const lw_value x = sketch_input(g, LW_F32, DIMS(rows, 2));
  const lw_value y = sketch_input(g, LW_F32, DIMS(rows, sketch_symbol(g, 1, 4)));
  sketch_output(g, sketch_binary(g, "sub", x, y));
  lw_model *model = sketch_model(g, NULL);
  float data[16] = {5, 7, 1, 2};
  const lw_tensor good[] = {sketch_tensor(data, LW_F32, DIMS(1, 2)),
                            sketch_tensor(data + 2, LW_F32, DIMS(1, 2))};
  const struct {
    lw_tensor second;
    const char *words;
  } cases[] = {
      {sketch_tensor(data, LW_F16, DIMS(1, 2)), "input 1 'x': its type is float16, but must be"},
      {sketch_tensor(data, LW_F32, DIMS(2)), "has 1 dimensions, but must have 2"},
      {sketch_tensor(data, LW_F32, DIMS(5, 2)), "is 5, but must be from 1 to 4"},
      {sketch_tensor(data, LW_F32, DIMS(2, 2)), "dimension 0 of its shape is 2, but must be 1"},
      {sketch_tensor(data, LW_F32, DIMS(1, 3)), "do not suit 'layer': the shapes must broadcast"},
      {sketch_tensor(NULL, LW_F32, DIMS(1, 2)), "input 1 has no data"},
      {sketch_tensor((char *)data + 1, LW_F32, DIMS(1, 2)), "not aligned"},
  };
  lw_tensor output = sketch_tensor(data + 8, LW_F32, DIMS(1, 2));
  for (size_t i = 0; i < LW_COUNT_OF(cases); i++) {
    FAILS(lw_model_run(model, ARRAY(lw_tensor, good[0], cases[i].second), 2, &output, 1,
                       &sketch_error),
          LW_INVALID, cases[i].words);
    GIVES(model, good, 2, 4, 5);
  }
  FAILS(lw_model_run(model, good, 1, &output, 1, &sketch_error), LW_INVALID, "2 inputs, not 1");
  output.dims[1] = 1;
  FAILS(lw_model_run(model, good, 2, &output, 1, &sketch_error), LW_INVALID, "output 0");
  lw_model_destroy(model);
}

static void options_are_checked_and_the_environment_wins(void **state) {
  (void)state;
  lw_context *context;
  FAILS(lw_context_create("thread=2", &context, &sketch_error), LW_INVALID, "no option 'thread'");
  FAILS(lw_context_create("threads=2x", &context, &sketch_error), LW_INVALID, "not '2x'");
  FAILS(lw_context_create("engines=simd,gpu", &context, &sketch_error), LW_INVALID, "engines must");
  setenv("LANEWISE_THREADS", "3", 1);
  SUCCEEDS(lw_context_create(" threads=2  isa=scalar ", &context, &sketch_error));
  assert_non_null(strstr(lw_context_describe(context), "threads: 3\n"));
  assert_non_null(strstr(lw_context_describe(context), "kernels: scalar\n"));
  lw_context_destroy(context);
  setenv("LANEWISE_THREADS", "many", 1);
  FAILS(lw_context_create(NULL, &context, &sketch_error), LW_INVALID, "LANEWISE_THREADS must");
  unsetenv("LANEWISE_THREADS");
}

static void isa_masks_features_and_target_replaces_the_cpu(void **state) {
  (void)state;
  static const char *const cases[][2] = {
      {"target=zen4", "kernels: avx512\nint8 dot product: yes"},
      {"target=zen4 isa=avx512,-vnni", "kernels: avx512\nint8 dot product: no"},
      {"target=zen4 isa=avx2", "kernels: avx2\nint8 dot product: no"},
      {"target=alderlake", "kernels: avx2\nint8 dot product: yes"},
      {"target=zen3 isa=avx512", "kernels: avx2\n"},
      {"target=graviton3 isa=avx2", "kernels: neon\nint8 dot product: yes"},
      {"target=apple-m1 isa=-dot,-bf16", "kernels: neon\nint8 dot product: no"},
      {"target=apple-m4 isa=scalar", "kernels: scalar\n"},
      {"target=sapphirerapids", "cache per core: 48 KiB, 2048 KiB"}};
  lw_context *context;
  for (size_t i = 0; i < LW_COUNT_OF(cases); i++) {
    SUCCEEDS(lw_context_create(cases[i][0], &context, &sketch_error));
    assert_non_null(strstr(lw_context_describe(context), cases[i][1]));
    lw_context_destroy(context);
  }
  FAILS(lw_context_create("isa=avx2,-sse", &context, &sketch_error), LW_INVALID, "not 'avx2,-sse'");
  FAILS(lw_context_create("isa=", &context, &sketch_error), LW_INVALID, "isa must be");
  FAILS(lw_context_create("target=m4", &context, &sketch_error), LW_INVALID, " apple-m4 ");
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(bad_nodes_are_refused),
      cmocka_unit_test(a_refused_node_leaves_no_condition_behind),
      cmocka_unit_test(bad_calls_are_refused),
      cmocka_unit_test(options_are_checked_and_the_environment_wins),
      cmocka_unit_test(isa_masks_features_and_target_replaces_the_cpu),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
