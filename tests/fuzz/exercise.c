#include "tests/fuzz/exercise.h"

#include <stdlib.h>

#include "graph/graph.h"

// Larger graphs are loaded but not run: their work may be honest and still take hours.
enum { MAX_ELEMENTS = 1 << 16, MAX_TENSORS = 32, MAX_WEIGHT_BYTES = 1 << 20 };

static bool append(void *user, const void *data, size_t bytes) {
  stored_graph *stored = user;
  uint8_t *grown = realloc(stored->data, stored->bytes + bytes + 1);
  if (!grown) return false;
  if (bytes) memcpy(grown + stored->bytes, data, bytes);
  *stored = (stored_graph){grown, stored->bytes + bytes};
  return true;
}

static bool drop_weight(void *user, const char *key, const void *data, size_t bytes) {
  (void)user, (void)key, (void)data, (void)bytes;
  return true;
}

lw_status store_without_weights(const lw_graph *graph, stored_graph *stored) {
  *stored = (stored_graph){0};
  const lw_writer writer = {sizeof writer, stored, append, drop_weight};
  return lw_graph_save(graph, &writer, NULL);
}

static const void *make_up_weight(void *user, const char *key, size_t bytes) {
  (void)user;
  void *data = bytes <= MAX_WEIGHT_BYTES ? malloc(bytes) : NULL;
  return data ? memset(data, key[0], bytes) : NULL;
}

static void release_weight(void *user, const char *key, const void *data) {
  (void)user, (void)key;
  free((void *)data);
}

static bool is_small(const lw_graph *graph) {
  for (size_t value = 0; value < graph->values.count; value++) {
    const lw_type *type = lw_type_of(graph, (lw_value)value);
    double count = 1;
    for (int32_t axis = 0; axis < type->rank; axis++) {
      const lw_size dim = type->dims[axis];
      const int64_t most = lw_size_max(&graph->sizes, dim), least = lw_size_min(&graph->sizes, dim);
      count *= (double)LW_MAX(1, LW_MIN(most, least + 3));
    }
    if (count > MAX_ELEMENTS) return false;
  }
  return graph->inputs.count + graph->outputs.count <= MAX_TENSORS;
}

// The buffer is exactly as long as the tensor. Calm data is valid as an index; wild data is noise.
static lw_status give_data(lw_tensor *tensor, bool wild) {
  const size_t bytes = lw_tensor_bytes(tensor);
  if (bytes > MAX_WEIGHT_BYTES) return LW_UNSUPPORTED;
  uint8_t *data = tensor->data = calloc(bytes ? bytes : 1, 1);
  if (!data) return LW_NO_MEMORY;
  const uint32_t mask = tensor->dtype == LW_BOOL ? 1 : 0xFF;
  for (size_t i = 0; wild && i < bytes; i++) data[i] = (uint32_t)(i + 1) * 0x9E3779B1U >> 24 & mask;
  return LW_OK;
}

static lw_status call(lw_model *model, int64_t growth, bool wild) {
  const size_t input_count = lw_model_input_count(model);
  const size_t output_count = lw_model_output_count(model), count = input_count + output_count;
  lw_tensor inputs[MAX_TENSORS] = {0}, *outputs = inputs + input_count, largest;
  for (size_t i = 0; i < input_count; i++) {
    LW_TRY(lw_model_describe_input(model, i, &inputs[i], &largest, NULL));
    for (int32_t axis = 0; axis < largest.rank; axis++)
      inputs[i].dims[axis] = LW_MIN(inputs[i].dims[axis] + growth, largest.dims[axis]);
  }
  lw_status status = lw_model_infer(model, inputs, input_count, outputs, output_count, NULL);
  for (size_t i = 0; i < count && status == LW_OK; i++) status = give_data(&inputs[i], wild);
  if (status == LW_OK)
    status = lw_model_run(model, inputs, input_count, outputs, output_count, NULL);
  for (size_t i = 0; i < count; i++) free(inputs[i].data);
  return status;
}

// Running out of memory outranks success, which outranks the rest.
static lw_status combine(lw_status so_far, lw_status next) {
  if (so_far == LW_NO_MEMORY || next == LW_NO_MEMORY) return LW_NO_MEMORY;
  return so_far == LW_OK ? LW_OK : next;
}

static lw_status exercise_model(lw_context *context, const lw_graph *graph, const char *options) {
  lw_model *model;
  LW_TRY(lw_model_create(context, graph, options, &model, NULL));
  for (size_t i = 0; i < lw_model_node_count(model); i++) {
    lw_node_info info = {.size = sizeof info};
    if (lw_model_describe_node(model, i, &info, NULL) != LW_OK) abort();
  }
  lw_status status = LW_UNSUPPORTED;
  for (int turn = 0; turn < 3 && is_small(graph); turn++)
    status = combine(status, call(model, turn ? 3 : 0, turn == 1));
  lw_model_destroy(model);
  return status;
}

static lw_status load_and_run(const uint8_t *data, size_t bytes) {
  static const char *const options[] = {"", "engines=xnnpack,fallback", "engines=fallback",
                                        "engines=simd,fallback int8_activations=1"};
  const lw_weight_source weights = {sizeof weights, NULL, make_up_weight, release_weight};
  lw_graph *graph;
  LW_TRY(lw_graph_load(data, bytes, &weights, &graph, NULL));
  lw_context *context = NULL;
  lw_status status = lw_context_create("threads=1", &context, NULL);
  if (status == LW_OK) status = LW_UNSUPPORTED;
  for (size_t i = 0; i < LW_COUNT_OF(options) && status != LW_NO_MEMORY; i++)
    status = combine(status, exercise_model(context, graph, options[i]));
  lw_context_destroy(context);
  lw_graph_destroy(graph);
  return status;
}

lw_status exercise_stored(const uint8_t *data, size_t bytes) {
  lw_graph *graph = NULL;
  lw_graph_load(data, bytes, NULL, &graph, NULL); // for the checks that resealing satisfies
  lw_graph_destroy(graph);

  stored_graph sealed;
  LW_TRY(reseal(data, bytes, &sealed));
  const lw_status status = load_and_run(sealed.data, sealed.bytes);
  free(sealed.data);
  return status;
}
