// embedding_bag. The threads find bad data as they go, and the fallback then names it.
#include "simd/reduce/bags.h"

#include <stdatomic.h>

#include "backend/simd/engine.h"
#include "backend/simd/rows.h"
#include "fallback/bags.h"

typedef struct job {
  const lw_bags_kernels *kernels;
  lw_bags bags;
  atomic_bool is_bad;
} job;

static void reduce_bags(void *user, size_t thread, size_t begin, size_t end) {
  (void)thread;
  job *j = user;
  if (!j->kernels->reduce(&j->bags, begin, end)) j->is_bad = true;
}

static lw_status run(lw_step *step, lw_error *error) {
  const lw_node *node = lw_step_node(step);
  const lw_tensor *inputs[4] = {0}, *out = lw_step_tensor(step, node->outputs[0]);
  for (int32_t i = 0; i < node->input_count; i++) inputs[i] = lw_step_tensor(step, node->inputs[i]);
  const lw_call call = {
      .op = node->op, .attrs = &node->attrs, .inputs = inputs, .input_count = 4, .outputs = &out};
  job j = {lw_bags_kernels_for(&step->env->target.cpu), lw_bags_of(&call), false};
  const size_t cycles = lw_tensor_count(j.bags.indices) * (16 + lw_row_width(out) / 2);
  lw_parallel_ranges_exact(step->env->pool, (size_t)out->dims[0], cycles, reduce_bags, &j);
  return j.is_bad ? lw_fallback_of(node->op)->check(&call, error) : LW_OK;
}

const char *lw_simd_claim_bags(const lw_offer *offer, lw_claim *claim) {
  static const lw_runner runner = {.run = run};
  const lw_node *node = offer->node;
  const lw_dtype dtype = lw_dtype_of(offer->graph, node->inputs[0]);
  if (!lw_computes_in_f32(dtype)) return lw_not_computed_in_f32(dtype);
  claim->runner = &runner;
  claim->kernel = LW_KERNEL_NAME("embedding_bag", dtype);
  claim->tier = lw_bags_tier(&offer->target->cpu);
  for (int32_t i = 0; i < node->input_count; i++)
    lw_claim_read(claim, node->inputs[i], i == 0 ? LW_NEED_ROWS : LW_NEED_ANY);
  lw_claim_write(claim, node->outputs[0]);
  return NULL;
}
