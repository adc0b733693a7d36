// Looks up rows of a table in the panels that a linear layer makes of it, so that it is held once.
#include "backend/simd/engine.h"
#include "backend/simd/gemm.h"

static lw_status prepare(lw_step *step, lw_error *error) {
  const lw_value table = lw_step_node(step)->inputs[0];
  const bool bf16_dot = lw_uses_bf16_dot(&step->env->target.cpu, step->env->graph, table);
  return lw_pack_panels(step, table, 1, bf16_dot, step->state, error);
}

typedef struct lookup {
  const lw_matrix *table;
  const lw_tensor *indices, *output;
  size_t width, count, tasks;
} lookup;

static int64_t index_at(const lw_tensor *indices, size_t i) {
  return indices->dtype == LW_I64 ? ((const int64_t *)indices->data)[i]
                                  : ((const int32_t *)indices->data)[i];
}

static void copy_rows(void *user, size_t thread, size_t task) {
  (void)thread;
  const lookup *l = user;
  const size_t depth = l->table->depth, width = l->width;
  const size_t end = lw_task_begin(l->count, l->tasks, task + 1);
  for (size_t i = lw_task_begin(l->count, l->tasks, task); i < end; i++) {
    const int64_t index = index_at(l->indices, i);
    const size_t row = (size_t)index + (index < 0 ? l->table->columns : 0);
    const size_t first = row / width * width * depth + row % width;
    if (l->table->dtype == LW_F32) {
      const uint32_t *from = (const uint32_t *)l->table->data + first;
      char *to = (char *)l->output->data + i * depth * sizeof *from; // pairs may be misaligned
      for (size_t k = 0; k < depth; k++)
        memcpy(to + k * sizeof *from, from + k * width, sizeof *from);
    } else {
      const uint16_t *from = (const uint16_t *)l->table->data + first;
      uint16_t *to = (uint16_t *)l->output->data + i * depth;
      for (size_t k = 0; k < depth; k++) to[k] = from[k * width];
    }
  }
}

static lw_status run(lw_step *step, lw_error *error) {
  const lw_node *node = lw_step_node(step);
  lookup l = {.table = &((const lw_weights *)step->state)->matrix,
              .indices = lw_step_tensor(step, node->inputs[1]),
              .output = lw_step_tensor(step, node->outputs[0]),
              .width = lw_float_kernels_for(&step->env->target.cpu)->nr};
  l.count = lw_tensor_count(l.indices);
  const int64_t rows = (int64_t)l.table->columns;
  for (size_t i = 0; i < l.count; i++) {
    const int64_t index = index_at(l.indices, i);
    if (index >= rows || index < (node->attrs.index.wrap ? -rows : 0)) {
      return lw_fail(error, LW_BAD_DATA, "index %lld is out of range for an axis of %lld",
                     (long long)index, (long long)rows);
    }
  }
  l.tasks = lw_task_count(step->env->pool, l.count, 8 * lw_tensor_count(l.output));
  lw_parallel(step->env->pool, l.tasks, copy_rows, &l);
  return LW_OK;
}

static bool is_linear_weight(const lw_offer *offer, lw_value value) {
  const lw_node *user;
  for (size_t i = 0; (user = lw_user(offer, value, i)); i++) {
    if (user->op == LW_OP_LINEAR && user->inputs[1] == value) return true;
  }
  return false;
}

const char *lw_simd_claim_tied_embedding(const lw_offer *offer, lw_claim *claim) {
  static const lw_runner runner = {sizeof(lw_weights), prepare, NULL, run, NULL};
  const lw_node *node = offer->node;
  const lw_value table = node->inputs[0];
  const lw_dtype dtype = lw_dtype_of(offer->graph, table);
  if (node->input_count != 2 || node->attrs.axis != 0 || !lw_computes_in_f32(dtype) ||
      !lw_is_constant(offer->graph, table) || !is_linear_weight(offer, table))
    return "it does not look up rows of a linear layer's weight";
  claim->runner = &runner;
  claim->tier = lw_float_tier(&offer->target->cpu);
  claim->kernel = LW_TYPED_NAME("tied_embedding", dtype);
  lw_claim_read(claim, node->inputs[1], LW_NEED_DENSE);
  lw_claim_write(claim, node->outputs[0]);
  return NULL;
}
