#include "backend/weights.h"

#include <stdlib.h>

#include "backend/context.h"

typedef struct lw_weight {
  struct lw_weight *next; // in its bucket
  lw_key key;
  size_t loans;
  void *data;
} lw_weight;

// The link that points, or would point, to the weight with this key. Hold the lock.
static lw_weight **link_to(lw_context *context, lw_key key) {
  lw_weight **link = &context->weights[key.low % LW_WEIGHT_BUCKETS];
  while (*link && !lw_key_equal((*link)->key, key)) link = &(*link)->next;
  return link;
}

// Lends the weight with the key, which is `offered` if there is none yet. That may be NULL.
static lw_weight *lend(lw_weight_loans *loans, lw_key key, lw_weight *offered) {
  pthread_mutex_lock(&loans->context->lock);
  lw_weight **link = link_to(loans->context, key);
  if (!*link) *link = offered;
  lw_weight *weight = *link;
  if (weight) {
    weight->loans++;
    loans->weights.at[loans->weights.count++] = weight;
  }
  pthread_mutex_unlock(&loans->context->lock);
  return weight;
}

lw_status lw_packed_find(lw_scope *scope, lw_key key, const void **packed, lw_error *error) {
  *packed = NULL;
  if (!LW_RESERVE(scope->loans->weights, 1)) return lw_no_memory(error);
  const lw_weight *weight = lend(scope->loans, key, NULL);
  if (weight) *packed = weight->data;
  return LW_OK;
}

lw_status lw_packed_add(lw_scope *scope, lw_key key, void *buffer, const void **packed,
                        lw_error *error) {
  lw_weight *offered = malloc(sizeof *offered);
  const lw_weight *weight = NULL;
  if (offered && LW_RESERVE(scope->loans->weights, 1)) {
    *offered = (lw_weight){.key = key, .data = buffer};
    weight = lend(scope->loans, key, offered);
  }
  *packed = weight ? weight->data : NULL;
  if (!weight || weight != offered) {
    free(buffer);
    free(offered);
  }
  return *packed ? LW_OK : lw_no_memory(error);
}

void lw_weight_loans_end(lw_weight_loans *loans) {
  pthread_mutex_lock(&loans->context->lock);
  for (size_t i = 0; i < loans->weights.count; i++) {
    lw_weight *weight = loans->weights.at[i];
    if (--weight->loans) continue;
    *link_to(loans->context, weight->key) = weight->next;
    free(weight->data);
    free(weight);
  }
  pthread_mutex_unlock(&loans->context->lock);
  free((void *)loans->weights.at);
}

lw_key lw_packing_key(const lw_graph *graph, const lw_packing *packing) {
  lw_key key = lw_key_of(packing->layout, strlen(packing->layout));
  key = lw_key_extend(key, packing->parameters, sizeof packing->parameters);
  for (size_t i = 0; i < packing->source_count; i++) {
    if (packing->sources[i] == LW_NO_VALUE) {
      key = lw_key_extend(key, "", 0);
      continue;
    }
    const lw_value_info *info = lw_info(graph, packing->sources[i]);
    key = lw_key_extend(key, &info->constant->key, sizeof info->constant->key);
    key = lw_key_extend(key, &info->type,
                        offsetof(lw_type, dims) + (size_t)info->type.rank * sizeof(lw_size));
  }
  return key;
}

static lw_status fill(const lw_graph *graph, const lw_packing *packing, void *buffer,
                      lw_error *error) {
  lw_tensor tensors[LW_MAX_PACK_SOURCES];
  const lw_tensor *sources[LW_MAX_PACK_SOURCES] = {0};
  lw_status status = LW_OK;
  for (size_t i = 0; i < packing->source_count && status == LW_OK; i++) {
    if (packing->sources[i] == LW_NO_VALUE) continue;
    const void *data;
    status = lw_graph_acquire(graph, packing->sources[i], &data, error);
    tensors[i] = lw_tensor_of(lw_type_of(graph, packing->sources[i]), NULL);
    tensors[i].data = (void *)data;
    sources[i] = &tensors[i];
  }
  if (status == LW_OK) packing->fill(packing->user, sources, buffer);
  for (size_t i = 0; i < packing->source_count; i++)
    if (sources[i]) lw_graph_release(graph, packing->sources[i], sources[i]->data);
  return status;
}

static lw_status find_or_pack(lw_scope *scope, const lw_packing *packing, const void **packed,
                              lw_error *error) {
  const lw_key key = lw_packing_key(scope->graph, packing);
  LW_TRY(lw_packed_find(scope, key, packed, error));
  if (*packed) return LW_OK;
  void *buffer = lw_buffer_allocate(packing->bytes);
  if (!buffer) return lw_fail(error, LW_NO_MEMORY, "out of memory for %zu bytes", packing->bytes);
  const lw_status status = fill(scope->graph, packing, buffer, error);
  if (status == LW_OK) return lw_packed_add(scope, key, buffer, packed, error);
  free(buffer);
  return status;
}

lw_status lw_pack(lw_step *step, const lw_packing *packing, const void **packed, lw_error *error) {
  step->packed_bytes += packing->bytes;
  return find_or_pack(step->scope, packing, packed, error);
}

static void copy_source(const void *user, const lw_tensor *const *sources, void *packed) {
  (void)user;
  memcpy(packed, sources[0]->data, lw_tensor_bytes(sources[0]));
}

lw_status lw_keep(lw_scope *scope, lw_value constant, const void **data, lw_error *error) {
  const lw_packing packing = {.layout = "as it is",
                              .source_count = 1,
                              .sources = {constant},
                              .bytes = lw_info(scope->graph, constant)->constant->bytes,
                              .fill = copy_source};
  return find_or_pack(scope, &packing, data, error);
}
