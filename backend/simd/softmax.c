#include "backend/simd/engine.h"
#include "backend/simd/rows.h"

enum { OUT, X };

static const lw_tensor *result(const lw_step *step) {
  return lw_step_tensor(step, lw_step_node(step)->outputs[0]);
}

static size_t thread_bytes(const lw_tensor *out) {
  return out->dtype == LW_F32 ? 0 : lw_round_up(lw_row_width(out) * sizeof(float), LW_ALIGNMENT);
}

static lw_status reshape(lw_step *step, lw_error *error) {
  (void)error;
  step->scratch_bytes = step->env->threads * thread_bytes(result(step));
  return LW_OK;
}

static void softmax_rows(const lw_step *step, size_t thread, const lw_rows *rows, size_t count) {
  const lw_tensor *out = result(step);
  float *scratch =
      out->dtype == LW_F32 ? NULL : (float *)((char *)step->scratch + thread * thread_bytes(out));
  const lw_softmax job = {out->dtype, count,     lw_row_width(out),
                          rows[X],    rows[OUT], lw_step_node(step)->attrs.log,
                          scratch};
  lw_softmax_kernels_for(&step->env->target.cpu)->softmax(&job);
}

static lw_status run(lw_step *step, lw_error *error) {
  (void)error;
  const lw_tensor *tensors[] = {[OUT] = result(step),
                                [X] = lw_step_tensor(step, lw_step_node(step)->inputs[0])};
  lw_for_rows(step, tensors, 2, 1.0, softmax_rows);
  return LW_OK;
}

static const lw_runner runner = {.reshape = reshape, .run = run};

const char *lw_simd_claim_softmax(const lw_offer *offer, lw_claim *claim) {
  const lw_dtype dtype = lw_dtype_of(offer->graph, offer->node->inputs[0]);
  claim->tier = lw_softmax_tier(&offer->target->cpu);
  claim->kernel = LW_KERNEL_NAME("softmax", dtype);
  claim->in_place = true;
  return lw_claim_alone(offer, claim, &runner, LW_NEED_ROWS);
}
