#include "backend/simd/engine.h"
#include "backend/simd/rows.h"

enum { OUT, X, COS, SIN, OPERANDS };

typedef struct rope {
  lw_tensor views[OPERANDS];
  bool neighbours;
} rope;

static const lw_tensor *operand(const lw_step *step, int i) {
  const lw_node *node = lw_step_node(step);
  return lw_step_tensor(step, i == OUT ? node->outputs[0] : node->inputs[i - X]);
}

// Rows of two that lie end to end in every operand are one row of neighbouring pairs.
static bool pairs_adjoin(const lw_step *step) {
  const lw_tensor *out = operand(step, OUT);
  for (int i = 0; i < OPERANDS; i++) {
    const lw_tensor *t = operand(step, i);
    if (t->rank < 2 || t->dims[t->rank - 1] != 2 || t->strides[t->rank - 2] != 2 ||
        t->dims[t->rank - 2] != out->dims[out->rank - 2])
      return false;
  }
  return true;
}

static void rotate_rows(const lw_step *step, size_t thread, const lw_rows *rows, size_t count) {
  (void)thread;
  const rope *r = step->state;
  const lw_tensor *out = &r->views[OUT];
  const lw_rope job = {out->dtype, count,     lw_row_width(out), rows[X],
                       rows[COS],  rows[SIN], rows[OUT],         r->neighbours};
  lw_rope_kernels_for(&step->env->target.cpu)->rotate(&job);
}

static lw_status run(lw_step *step, lw_error *error) {
  (void)error;
  rope *r = step->state;
  r->neighbours = pairs_adjoin(step);
  const lw_tensor *views[OPERANDS];
  for (int i = 0; i < OPERANDS; i++) {
    lw_tensor *view = &r->views[i];
    *view = *operand(step, i);
    if (r->neighbours) view->dims[--view->rank - 1] *= 2;
    views[i] = view;
  }
  lw_for_rows(step, views, OPERANDS, 0.3, rotate_rows);
  return LW_OK;
}

static const lw_runner runner = {.state_bytes = sizeof(rope), .run = run};

const char *lw_simd_claim_rope(const lw_offer *offer, lw_claim *claim) {
  const lw_dtype dtype = lw_dtype_of(offer->graph, offer->node->inputs[0]);
  claim->tier = lw_rope_tier(&offer->target->cpu);
  claim->kernel = LW_KERNEL_NAME("rope", dtype);
  return lw_claim_alone(offer, claim, &runner, LW_NEED_ROWS);
}
