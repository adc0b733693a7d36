#include "tests/core/sketch.h"

#include <stdlib.h>

lw_error sketch_error;

void sketch_expect(lw_status got, lw_status status, const char *words) {
  if (got != status || !strstr(sketch_error.message, words))
    fail_msg("status %d with \"%s\", but expected %d with \"%s\"", got, sketch_error.message,
             status, words);
}

lw_graph *sketch_graph(void) {
  lw_graph *graph;
  SUCCEEDS(lw_graph_create(&graph, &sketch_error));
  return graph;
}

lw_size sketch_symbol(lw_graph *graph, int64_t min, int64_t max) {
  lw_size size;
  SUCCEEDS(lw_graph_add_symbol(graph, min, max, &size, &sketch_error));
  return size;
}

lw_value sketch_input(lw_graph *graph, lw_dtype dtype, int32_t rank, const lw_size *dims) {
  lw_value value;
  SUCCEEDS(lw_graph_add_input(graph, "x", dtype, rank, dims, &value, &sketch_error));
  return value;
}

lw_value sketch_constant(lw_graph *graph, const float *data, int32_t rank, const int64_t *dims) {
  const lw_tensor tensor = sketch_tensor(NULL, LW_F32, rank, dims);
  lw_value value;
  SUCCEEDS(lw_graph_add_constant(graph, LW_F32, rank, dims, data, lw_tensor_bytes(&tensor), &value,
                                 &sketch_error));
  return value;
}

lw_value sketch_node(lw_graph *graph, const char *op, const lw_value *inputs, size_t input_count,
                     const lw_attr *attrs, size_t attr_count) {
  lw_value value;
  SUCCEEDS(lw_graph_add_node(graph, op, "layer", inputs, input_count, attrs, attr_count, &value, 1,
                             &sketch_error));
  return value;
}

lw_value sketch_binary(lw_graph *graph, const char *fn, lw_value a, lw_value b) {
  return sketch_node(graph, "binary", VALUES(a, b), ATTRS(FN(fn)));
}

void sketch_output(lw_graph *graph, lw_value value) {
  SUCCEEDS(lw_graph_add_output(graph, value, &sketch_error));
}

bool sketch_append(void *user, const void *data, size_t bytes) {
  sketch_store *s = user;
  assert_true(bytes <= sizeof s->bytes - s->size);
  memcpy(s->bytes + s->size, data, bytes);
  s->size += bytes;
  return true;
}

lw_model *sketch_model(lw_graph *graph, const char *options) {
  lw_context *context;
  lw_model *model;
  SUCCEEDS(lw_context_create(options, &context, &sketch_error));
  SUCCEEDS(lw_model_create(context, graph, NULL, &model, &sketch_error));
  lw_context_destroy(context);
  lw_graph_destroy(graph);
  return model;
}

lw_tensor sketch_tensor(void *data, lw_dtype dtype, int32_t rank, const int64_t *dims) {
  lw_tensor tensor = {.data = data, .dtype = dtype, .rank = rank};
  for (int32_t axis = 0; axis < rank; axis++) tensor.dims[axis] = dims[axis];
  return tensor;
}

void sketch_gives(lw_model *model, const lw_tensor *inputs, size_t input_count, const float *wanted,
                  size_t count) {
  lw_tensor output = {.data = malloc(count * sizeof(float))};
  SUCCEEDS(lw_model_infer(model, inputs, input_count, &output, 1, &sketch_error));
  assert_int_equal(lw_tensor_bytes(&output), count * sizeof(float));
  SUCCEEDS(lw_model_run(model, inputs, input_count, &output, 1, &sketch_error));
  for (size_t i = 0; i < count; i++) {
    const float got = ((const float *)output.data)[i];
    if (got != wanted[i]) fail_msg("element %zu is %g, not %g", i, got, wanted[i]);
  }
  free(output.data);
}
