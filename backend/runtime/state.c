// The tensors that a model keeps between calls.
#include <stdlib.h>

#include "backend/model.h"

typedef struct lw_state_buffer {
  atomic_size_t models;
  char bytes[]; // the data starts at the first aligned one
} lw_state_buffer;

static void *data_of(lw_state_buffer *buffer) {
  return buffer->bytes + -(uintptr_t)buffer->bytes % LW_ALIGNMENT;
}

static void release(lw_state_buffer *buffer) {
  if (buffer && atomic_fetch_sub(&buffer->models, 1) == 1) free(buffer);
}

static lw_status start_state(lw_model *model, size_t index, lw_error *error) {
  const lw_value state = model->graph->states.at[index];
  const lw_constant *initial = lw_info(model->graph, state)->constant;
  // With calloc, the part of a cache that is never written takes no memory.
  lw_state_buffer *buffer = calloc(sizeof *buffer + LW_ALIGNMENT + initial->bytes + LW_SLACK, 1);
  if (!buffer)
    return lw_fail(error, LW_NO_MEMORY, "out of memory for state '%s', of %zu bytes",
                   lw_info(model->graph, state)->name, initial->bytes);
  buffer->models = 1;
  model->state_buffers[index] = buffer;
  model->env.tensors[state].data = data_of(buffer);
  if (initial->residence == LW_ZEROS) return LW_OK;
  const void *data;
  LW_TRY(lw_graph_acquire(model->graph, state, &data, error));
  if (!lw_all_zero(data, initial->bytes)) memcpy(data_of(buffer), data, initial->bytes);
  lw_graph_release(model->graph, state, data);
  return LW_OK;
}

lw_status lw_start_states(lw_model *model, lw_error *error) {
  const size_t count = model->graph->states.count;
  model->state_buffers =
      (lw_state_buffer **)lw_arena_allocate(&model->arena, count, sizeof(lw_state_buffer *));
  if (!model->state_buffers) return lw_no_memory(error);
  for (size_t i = 0; i < count; i++) LW_TRY(start_state(model, i, error));
  return LW_OK;
}

void lw_release_states(lw_model *model) {
  for (size_t i = 0; model->state_buffers && i < model->graph->states.count; i++)
    release(model->state_buffers[i]);
}

void lw_update_states(const lw_model *model) {
  const lw_graph *graph = model->graph;
  const lw_tensor *tensors = model->env.tensors;
  for (size_t i = 0; i < graph->states.count; i++) {
    const lw_value state = graph->states.at[i];
    const lw_value update = lw_info(graph, state)->update;
    if (update != LW_NO_VALUE && tensors[update].data != tensors[state].data &&
        lw_tensor_count(&tensors[state]))
      lw_copy_run(&model->env, &tensors[update], &tensors[state]);
  }
}

static const lw_value_info *state_at(const lw_model *model, size_t index) {
  return lw_info(model->graph, model->graph->states.at[index]);
}

// The index of `other`'s state that is named as `state` is, or the number of its states.
static size_t find_namesake(const lw_model *other, const lw_value_info *state) {
  size_t index = 0;
  while (index < other->graph->states.count &&
         (!*state->name || strcmp(state_at(other, index)->name, state->name) != 0))
    index++;
  return index;
}

static lw_status check_sharing(const lw_model *model, const lw_model *other, lw_error *error) {
  if (!model->runnable || !other->runnable)
    return lw_fail(error, LW_INVALID, "a model made with the `target` option has no state");
  for (size_t i = 0; i < model->graph->states.count; i++) {
    const lw_value_info *state = state_at(model, i);
    const size_t found = find_namesake(other, state);
    if (found == other->graph->states.count) continue;
    const lw_type *type = &state_at(other, found)->type;
    if (type->dtype != state->type.dtype || !lw_same_dims(type, &state->type))
      return lw_fail(error, LW_INVALID, "state '%s' has another type or shape in the other model",
                     state->name);
    if (find_namesake(model, state) != i)
      return lw_fail(error, LW_INVALID, "two states are named '%s'", state->name);
  }
  return LW_OK;
}

lw_status lw_model_share_state(lw_model *model, lw_model *other, lw_error *error) {
  if (!model || !other) return lw_null_argument(error);
  LW_TRY(check_sharing(model, other, error));
  LW_TRY(lw_mutex_lock(&model->mutex, error));
  for (size_t i = 0; i < model->graph->states.count; i++) {
    const size_t found = find_namesake(other, state_at(model, i));
    if (found == other->graph->states.count) continue;
    lw_state_buffer *buffer = other->state_buffers[found];
    atomic_fetch_add(&buffer->models, 1);
    model->env.tensors[model->graph->states.at[i]].data = data_of(buffer);
    release(model->state_buffers[i]);
    model->state_buffers[i] = buffer;
  }
  model->plan.valid_segments = 0;
  lw_mutex_unlock(&model->mutex);
  return LW_OK;
}
