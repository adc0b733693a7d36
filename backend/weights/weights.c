#include "backend/weights/weights.h"

#include <stdlib.h>

#include "backend/context.h"
#include "backend/weights/budget.h"
#include "backend/weights/cache.h"
#include "backend/weights/pages.h"

// Most weights are smaller than a huge page, so a large model's are packed side by side. The part
// of a slab that is never written takes no memory.
enum { SLAB_BYTES = 64 << 20, MOST_PAGES_AHEAD = 8 };

typedef struct lw_slab {
  atomic_size_t users;  // its weights, and the model that is filling it
  size_t used, faulted; // from the slab's own address
} lw_slab;

typedef struct lw_weight {
  struct lw_weight *next; // in its bucket
  lw_key key;
  size_t references;
  void *data;
  size_t bytes;
  lw_slab *slab; // or NULL if this and `data` are allocations of their own
} lw_weight;

_Static_assert(sizeof(lw_weight) <= LW_ALIGNMENT, "in a slab, it lies just before its data");

static void leave_slab(lw_slab *slab) {
  if (slab && atomic_fetch_sub(&slab->users, 1) == 1) free(slab);
}

// Takes a huge page for each thread at a time.
static void fault_ahead(lw_pool *pool, lw_slab *slab) {
  if (slab->used <= slab->faulted) return;
  const size_t unit = LW_MIN(lw_pool_threads(pool), MOST_PAGES_AHEAD) * LW_HUGE_PAGE;
  const size_t bytes =
      LW_MIN(lw_round_up(slab->used - slab->faulted, unit), SLAB_BYTES - slab->faulted);
  lw_fault_in(pool, (char *)slab + slab->faulted, bytes);
  slab->faulted += bytes;
}

void lw_weight_refs_trim(const lw_weight_refs *weight_refs) {
  lw_slab *slab = weight_refs->slab;
  if (slab) lw_give_back((char *)slab + slab->used, slab->faulted - slab->used);
}

static void *allocate_data(const lw_env *env, const lw_packing *packing, lw_slab **holder) {
  lw_weight_refs *weight_refs = env->weight_refs;
  const size_t bytes = packing->bytes;
  *holder = NULL;
  if (packing->is_table) return lw_buffer_allocate_in_small_pages(bytes);
  weight_refs->packed_bytes += bytes;
  // Small allocations that last would also keep pages resident among those that the host frees.
  const double expected = LW_MAX((double)weight_refs->packed_bytes, env->graph->given_bytes);
  if (expected < 2.0 * LW_HUGE_PAGE || bytes > SLAB_BYTES / 4) {
    void *buffer = lw_buffer_allocate(bytes);
    if (buffer) lw_fault_in(env->pool, buffer, bytes);
    return buffer;
  }
  const size_t room = LW_ALIGNMENT + lw_round_up(bytes + LW_SLACK, LW_ALIGNMENT);
  if (!weight_refs->slab || weight_refs->slab->used + room > SLAB_BYTES) {
    lw_weight_refs_trim(weight_refs);
    leave_slab(weight_refs->slab);
    weight_refs->slab = lw_buffer_allocate(SLAB_BYTES);
    if (!weight_refs->slab) return NULL;
    atomic_init(&weight_refs->slab->users, 1);
    weight_refs->slab->used = LW_ALIGNMENT;
    weight_refs->slab->faulted = LW_HUGE_PAGE;
  }
  lw_slab *slab = *holder = weight_refs->slab;
  char *data = (char *)slab + slab->used + LW_ALIGNMENT;
  slab->used += room;
  fault_ahead(env->pool, slab);
  memset(data + bytes, 0, LW_SLACK);
  atomic_fetch_add(&slab->users, 1);
  return data;
}

// `weight` may be NULL.
static void free_weight(lw_weight *weight, void *data, lw_slab *slab) {
  if (slab) {
    leave_slab(slab);
    return;
  }
  free(data);
  free(weight);
}

// The link that points, or would point, to the weight with this key. Hold the lock.
static lw_weight **link_to(lw_context *context, lw_key key) {
  lw_weight **link = &context->weights[key.low % LW_WEIGHT_BUCKETS];
  while (*link && !lw_key_equal((*link)->key, key)) link = &(*link)->next;
  return link;
}

// Takes a reference to the weight with the key, which is `offered` if there is none yet. That may
// be NULL.
static lw_weight *take_reference(lw_weight_refs *weight_refs, lw_key key, lw_weight *offered) {
  lw_spinlock_lock(&weight_refs->context->lock);
  lw_weight **link = link_to(weight_refs->context, key);
  if (!*link) *link = offered;
  lw_weight *weight = *link;
  if (weight) {
    weight->references++;
    weight_refs->weights.at[weight_refs->weights.count++] = weight;
  }
  lw_spinlock_unlock(&weight_refs->context->lock);
  return weight;
}

// Only a model with a weight cache clears what a layout leaves unwritten, so it borrows from no
// other: that would carry the host's old memory into a file.
static lw_key key_in_context(const lw_env *env, lw_key key) {
  static const char mark[] = "cleared";
  return env->weight_cache ? lw_key_extend(key, mark, sizeof mark) : key;
}

static lw_status give(const lw_env *env, lw_key key, const lw_weight *weight, const void **packed,
                      lw_error *error) {
  *packed = weight->data;
  const lw_keyed_weight noted = {key, weight->data, weight->bytes};
  if (!env->weight_cache || lw_weight_cache_note(env->weight_cache, noted)) return LW_OK;
  return lw_no_memory(error);
}

lw_status lw_packed_find(lw_env *env, lw_key key, const void **packed, lw_error *error) {
  *packed = NULL;
  if (env->weight_cache) LW_TRY(lw_weight_cache_find(env->weight_cache, key, env, packed, error));
  if (*packed) return LW_OK;
  if (!LW_RESERVE(env->weight_refs->weights, 1)) return lw_no_memory(error);
  const lw_weight *weight = take_reference(env->weight_refs, key_in_context(env, key), NULL);
  return weight ? give(env, key, weight, packed, error) : LW_OK;
}

static lw_status add(lw_env *env, lw_key key, void *buffer, size_t bytes, lw_slab *slab,
                     const void **packed, lw_error *error) {
  lw_weight *offered = slab ? (void *)((char *)buffer - LW_ALIGNMENT) : malloc(sizeof *offered);
  const lw_weight *weight = NULL;
  if (offered && LW_RESERVE(env->weight_refs->weights, 1)) {
    *offered =
        (lw_weight){.key = key_in_context(env, key), .data = buffer, .bytes = bytes, .slab = slab};
    weight = take_reference(env->weight_refs, offered->key, offered);
  }
  if (!weight || weight != offered) free_weight(offered, buffer, slab);
  return weight ? give(env, key, weight, packed, error) : lw_no_memory(error);
}

lw_status lw_packed_add(lw_env *env, lw_key key, void *buffer, size_t bytes, const void **packed,
                        lw_error *error) {
  return add(env, key, buffer, bytes, NULL, packed, error);
}

void lw_weight_refs_release(lw_weight_refs *weight_refs) {
  lw_spinlock_lock(&weight_refs->context->lock);
  for (size_t i = 0; i < weight_refs->weights.count; i++) {
    lw_weight *weight = weight_refs->weights.at[i];
    if (--weight->references) continue;
    *link_to(weight_refs->context, weight->key) = weight->next;
    free_weight(weight, weight->data, weight->slab);
  }
  lw_spinlock_unlock(&weight_refs->context->lock);
  free((void *)weight_refs->weights.at);
  leave_slab(weight_refs->slab);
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

// As lw_graph_acquire, but a deferred copy gets the model's threads and vectors.
static lw_status acquire(const lw_env *env, lw_value value, const void **data, lw_error *error) {
  const lw_constant *constant = lw_info(env->graph, value)->constant;
  if (constant->residence != LW_DEFERRED) return lw_graph_acquire(env->graph, value, data, error);
  lw_tensor to = constant->deferred->to;
  *data = to.data = lw_buffer_allocate_in_small_pages(constant->bytes);
  if (!to.data) return lw_no_memory(error);
  lw_copy_run(env, &constant->deferred->from, &to);
  return LW_OK;
}

static lw_status fill(const lw_env *env, const lw_packing *packing, void *buffer, lw_error *error) {
  const lw_graph *graph = env->graph;
  lw_tensor tensors[LW_MAX_PACK_SOURCES];
  const lw_tensor *sources[LW_MAX_PACK_SOURCES] = {0};
  lw_status status = LW_OK;
  for (size_t i = 0; i < packing->source_count && status == LW_OK; i++) {
    if (packing->sources[i] == LW_NO_VALUE) continue;
    const void *data;
    status = acquire(env, packing->sources[i], &data, error);
    tensors[i] = lw_tensor_of(lw_type_of(graph, packing->sources[i]), NULL);
    tensors[i].data = (void *)data;
    sources[i] = &tensors[i];
  }
  if (status == LW_OK) packing->fill(packing->user, sources, buffer);
  for (size_t i = 0; i < packing->source_count; i++)
    if (sources[i]) lw_graph_release(graph, packing->sources[i], sources[i]->data);
  return status;
}

static lw_status find_or_pack(lw_env *env, lw_key key, const lw_packing *packing,
                              const void **packed, lw_error *error) {
  LW_TRY(lw_packed_find(env, key, packed, error));
  if (*packed) return LW_OK;
  LW_TRY(lw_budget_take(env, packing->sources, packing->source_count, packing->bytes, error));
  lw_slab *slab;
  void *buffer = allocate_data(env, packing, &slab);
  if (!buffer) return lw_fail(error, LW_NO_MEMORY, "out of memory for %zu bytes", packing->bytes);
  if (env->weight_cache) memset(buffer, 0, packing->bytes);
  const lw_status status = fill(env, packing, buffer, error);
  if (status == LW_OK) return add(env, key, buffer, packing->bytes, slab, packed, error);
  free_weight(NULL, buffer, slab);
  return status;
}

lw_status lw_pack(lw_step *step, const lw_packing *packing, const void **packed, lw_error *error) {
  step->packed_bytes += packing->bytes;
  const lw_key key = lw_packing_key(step->env->graph, packing);
  step->packed_key = lw_key_extend(step->packed_key, &key, sizeof key);
  LW_TRY(find_or_pack(step->env, key, packing, packed, error));
  if (packing->bytes > step->weights.bytes)
    step->weights = (lw_span){(uintptr_t)*packed, packing->bytes};
  return LW_OK;
}

typedef struct surveyor {
  int32_t (*find)(const void *user);
  const void *user;
} surveyor;

static void store_answer(const void *user, const lw_tensor *const *sources, void *packed) {
  (void)sources;
  const surveyor *s = user;
  *(int32_t *)packed = s->find(s->user);
}

lw_status lw_survey(lw_step *step, const char *question, int32_t (*find)(const void *user),
                    const void *user, int32_t *answer, lw_error *error) {
  const lw_packing packing = {
      .bytes = sizeof *answer, .fill = store_answer, .user = &(surveyor){find, user}};
  const lw_key key = lw_key_extend(step->packed_key, question, strlen(question));
  const void *kept;
  LW_TRY(find_or_pack(step->env, key, &packing, &kept, error));
  memcpy(answer, kept, sizeof *answer);
  return LW_OK;
}

static void copy_source(const void *user, const lw_tensor *const *sources, void *packed) {
  const int64_t bytes = (int64_t)lw_tensor_bytes(sources[0]);
  const lw_tensor from = {sources[0]->data, LW_U8, 1, {bytes}, .strides = {1}};
  lw_tensor to = from;
  to.data = packed;
  lw_copy_run(user, &from, &to);
}

static bool is_large_table(const lw_graph *graph, lw_value constant) {
  if (lw_info(graph, constant)->constant->bytes < LW_HUGE_PAGE) return false;
  int32_t lookups = 0;
  for (size_t i = 0; i < graph->nodes.count; i++)
    lookups += graph->nodes.at[i]->op == LW_OP_INDEX && graph->nodes.at[i]->inputs[0] == constant;
  return lookups == lw_info(graph, constant)->uses;
}

lw_status lw_keep(lw_env *env, lw_value constant, const void **data, lw_error *error) {
  const lw_packing packing = {.layout = "as it is",
                              .source_count = 1,
                              .sources = {constant},
                              .bytes = lw_info(env->graph, constant)->constant->bytes,
                              .is_table = is_large_table(env->graph, constant),
                              .fill = copy_source,
                              .user = env};
  return find_or_pack(env, lw_packing_key(env->graph, &packing), &packing, data, error);
}
