#include "tests/fuzz/exercise.h"

#include <stdlib.h>

#include "backend/context.h"
#include "base/machine.h"
#include "graph/format/stored.h"
#include "tests/kernels/serial_pool.h"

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

lw_status store_without_weights(const lw_graph *graph, bool simplified, stored_graph *stored) {
  *stored = (stored_graph){0};
  const lw_writer writer = {sizeof writer, stored, append, drop_weight};
  return (simplified ? lw_graph_save : lw_graph_write)(graph, &writer, NULL);
}

typedef struct setting {
  const char *options;
  size_t threads; // that work is cut up for; it all runs on this one, so a find repeats
  bool as_on_arm; // XNNPACK then takes what it would take there
} setting;

static lw_status exercise_setting(const lw_graph *graph, const setting *s) {
  lw_context *context;
  LW_TRY(lw_context_create("threads=1", &context, NULL));
  context->threads = s->threads;
  context->pool = serial_pool(context->threads);
  context->pool_owner = lw_machine_process();
  if (s->as_on_arm) context->cpu.has |= LW_CPU_NEON | LW_CPU_FP16;
  lw_model *model;
  lw_status status = lw_model_create(context, graph, s->options, &model, NULL);
  if (status == LW_OK) status = exercise_model(model);
  lw_model_destroy(model);
  lw_context_destroy(context);
  return status;
}

static lw_status load_and_run(sealed_graph *sealed) {
  static const setting settings[] = {
      {"", 1, false},
      {"engines=xnnpack,fallback", 1, true},
      {"engines=fallback kv_cache=int8", 2, false},
      {"engines=simd,fallback int8_activations=1 kv_cache=int8", 3, false},
      {"isa=avx2 kv_cache=fp16 context=700", 2, false}};
  const lw_weight_source weights = weights_of(sealed);
  lw_graph *graph;
  LW_TRY(lw_graph_load(sealed->stored.data, sealed->stored.bytes, &weights, &graph, NULL));
  lw_status status = LW_UNSUPPORTED;
  for (size_t i = 0; i < LW_COUNT_OF(settings) && status != LW_NO_MEMORY; i++)
    status = combine(status, exercise_setting(graph, &settings[i]));
  lw_graph_destroy(graph);
  return status;
}

lw_status exercise_stored(const uint8_t *data, size_t bytes) {
  lw_graph *graph = NULL;
  lw_graph_load(data, bytes, NULL, &graph, NULL); // for the checks that resealing satisfies
  lw_graph_destroy(graph);

  sealed_graph sealed;
  lw_status status = reseal(data, bytes, &sealed);
  if (status == LW_OK) status = load_and_run(&sealed);
  release_sealed(&sealed);
  return status;
}

lw_status exercise_recipe(const uint8_t *data, size_t bytes) {
  stored_graph stored;
  lw_status status = store_recipe(data, bytes, &stored);
  if (status == LW_OK) status = exercise_stored(stored.data, stored.bytes);
  free(stored.data);
  return status;
}
