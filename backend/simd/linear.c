// Linear layers with float weights.
#include "backend/simd/engine.h"
#include "backend/simd/gemm.h"

static const lw_projections *projections_of(const lw_step *step) {
  return LW_DETAIL(step->claim, const lw_projections);
}

static const lw_tensor *input_of(const lw_step *step, int32_t index) {
  return lw_step_tensor(step, lw_step_node(step)->inputs[index]);
}

static lw_status pack_weights(lw_step *step, lw_error *error) {
  const lw_projections *projections = projections_of(step);
  lw_gemm *product = step->state;
  for (int32_t i = 0; i < projections->count; i++) {
    const lw_value weight = projections->at[i].node->inputs[1];
    const bool bf16_dot = lw_uses_bf16_dot(&step->env->target.cpu, step->env->graph, weight);
    LW_TRY(lw_pack_panels(step, weight, 1, bf16_dot, &product->parts[i].weights, error));
  }
  return LW_OK;
}

static lw_status reshape(lw_step *step, lw_error *error) {
  (void)error;
  lw_reshape_linears(step, step->state, projections_of(step), input_of(step, 0));
  return LW_OK;
}

static lw_status run(lw_step *step, lw_error *error) {
  (void)error;
  lw_run_linears(step, step->state, projections_of(step), input_of(step, 0));
  return LW_OK;
}

static void find_weights(lw_step *step) {
  const lw_tensor *w = input_of(step, 1);
  ((lw_gemm *)step->state)->parts[0].weights = (lw_weights){
      .matrix = {w->data, w->dtype, w->strides[0], w->strides[1], w->dims[0], w->dims[1]},
      .expand = lw_expand_matrix};
}

static lw_status reshape_unpacked(lw_step *step, lw_error *error) {
  find_weights(step);
  return reshape(step, error);
}

static lw_status run_unpacked(lw_step *step, lw_error *error) {
  find_weights(step);
  return run(step, error);
}

static bool has_constant_weight(const lw_offer *offer, const lw_node *node) {
  return lw_is_constant(offer->graph, node->inputs[1]);
}

const char *lw_simd_claim_linear(const lw_offer *offer, lw_claim *claim) {
  static const lw_runner packed = {sizeof(lw_gemm), pack_weights, reshape, run, NULL};
  static const lw_runner unpacked = {sizeof(lw_gemm), NULL, reshape_unpacked, run_unpacked, NULL};
  const lw_node *node = offer->node;
  const lw_dtype dtype = lw_dtype_of(offer->graph, node->inputs[0]);
  if (!lw_computes_in_f32(dtype)) return "the matrix kernels take only fp32, fp16 and bf16";
  const bool constant = has_constant_weight(offer, node);
  claim->runner = constant ? &packed : &unpacked;
  const bool bf16_dot = lw_uses_bf16_dot(&offer->target->cpu, offer->graph, node->inputs[1]);
  claim->tier = lw_float_tier(&offer->target->cpu);
  claim->kernel = bf16_dot ? "linear.bf16.paired" : LW_TYPED_NAME("linear", dtype);
  *LW_DETAIL(claim, lw_projections) =
      lw_claim_projections(offer, claim, constant ? has_constant_weight : NULL);
  lw_claim_operand_in_place(claim, LW_DETAIL(claim, lw_projections)->at);
  lw_claim_read(claim, node->inputs[0], bf16_dot ? LW_NEED_DENSE : LW_NEED_ROWS);
  if (!constant) lw_claim_read(claim, node->inputs[1], LW_NEED_ANY);
  return NULL;
}
