#include "backend/simd/engine.h"
#include "backend/simd/rows.h"

enum { OUT, X, OPERANDS };

static void transform_rows(const lw_step *step, size_t thread, const lw_rows *rows, size_t count) {
  (void)thread;
  const lw_node *node = lw_step_node(step);
  const lw_tensor *factors = lw_step_tensor(step, node->inputs[1]);
  const lw_hadamard job = {factors->dtype, count,         lw_row_width(factors), rows[X],
                           rows[OUT],      factors->data, node->attrs.transposed};
  lw_hadamard_kernels_for(&step->env->target.cpu)->transform(&job);
}

static lw_status run(lw_step *step, lw_error *error) {
  (void)error;
  const lw_node *node = lw_step_node(step);
  const lw_tensor *operands[] = {[OUT] = lw_step_tensor(step, node->outputs[0]),
                                 [X] = lw_step_tensor(step, node->inputs[0])};
  lw_for_rows(step, operands, OPERANDS, 0.3, transform_rows);
  return LW_OK;
}

const char *lw_simd_claim_hadamard(const lw_offer *offer, lw_claim *claim) {
  static const lw_runner runner = {.run = run};
  const lw_dtype dtype = lw_dtype_of(offer->graph, offer->node->inputs[0]);
  claim->tier = lw_hadamard_tier(&offer->target->cpu);
  claim->kernel = LW_KERNEL_NAME("hadamard", dtype);
  return lw_claim_alone(offer, claim, &runner, LW_NEED_ROWS);
}
