#include "backend/simd/engine.h"
#include "backend/simd/rows.h"

enum { OUT, X, COS, SIN, OPERANDS };

static void rotate_rows(const lw_step *step, size_t thread, const lw_rows *rows, size_t count) {
  (void)thread;
  const lw_tensor *out = lw_step_tensor(step, lw_step_node(step)->outputs[0]);
  const lw_rope job = {out->dtype, count,     lw_row_width(out), rows[X],
                       rows[COS],  rows[SIN], rows[OUT]};
  lw_rope_kernels_for(&step->scope->target.cpu)->rotate(&job);
}

static lw_status run(lw_step *step, lw_error *error) {
  (void)error;
  const lw_node *node = lw_step_node(step);
  const lw_tensor *tensors[OPERANDS] = {[OUT] = lw_step_tensor(step, node->outputs[0])};
  for (int i = X; i < OPERANDS; i++) tensors[i] = lw_step_tensor(step, node->inputs[i - X]);
  lw_for_rows(step, tensors, OPERANDS, 0.3, rotate_rows);
  return LW_OK;
}

static const lw_runner runner = {.run = run};

const char *lw_simd_claim_rope(const lw_offer *offer, lw_claim *claim) {
  const lw_dtype dtype = lw_dtype_of(offer->graph, offer->node->inputs[0]);
  if (dtype == LW_F64) return LW_NO_FLOAT64;
  claim->runner = &runner;
  claim->kernel = LW_KERNEL_NAME("rope", dtype);
  for (int i = 0; i < 3; i++) lw_claim_read(claim, offer->node->inputs[i], LW_NEED_ROWS);
  lw_claim_write(claim, offer->node->outputs[0]);
  return NULL;
}
