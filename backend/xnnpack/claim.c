// Decides which nodes XNNPACK takes. The refusals record what the pinned release gets wrong, and
// tests/core/test_xnnpack_special.c shows when raising the pin makes one needless or misses one.
#include "backend/xnnpack/claim.h"

#include <math.h>

#include "backend/engines.h"
#include "base/quantized_values.h"

static const struct {
  lw_claim_function *plain, *int8;
} claimers[LW_OP_COUNT] = {
    [LW_OP_CAST] = {lw_xnn_claim_cast, NULL},
    [LW_OP_UNARY] = {lw_xnn_claim_unary, lw_xnn_claim_int8_unary},
    [LW_OP_BINARY] = {lw_xnn_claim_binary, lw_xnn_claim_int8_binary},
    [LW_OP_AFFINE] = {lw_xnn_claim_affine, NULL},
    [LW_OP_REDUCE] = {lw_xnn_claim_reduce, lw_xnn_claim_int8_reduce},
    [LW_OP_SOFTMAX] = {lw_xnn_claim_softmax, NULL},
    [LW_OP_LINEAR] = {lw_xnn_claim_linear, lw_xnn_claim_int8_linear},
    [LW_OP_MATMUL] = {lw_xnn_claim_matmul, NULL},
    [LW_OP_CONV] = {lw_xnn_claim_conv, lw_xnn_claim_int8_conv},
    [LW_OP_POOL] = {lw_xnn_claim_pool, lw_xnn_claim_int8_pool},
    [LW_OP_QUANTIZE] = {lw_xnn_claim_quantize, lw_xnn_claim_int8_quantize},
    [LW_OP_DEQUANTIZE] = {lw_xnn_claim_dequantize, NULL},
};

void lw_xnn_add_input(lw_claim *claim, lw_value value) {
  lw_xnn_job *job = lw_xnn_job_of(claim);
  job->inputs[job->input_count++] = (lw_xnn_port){.value = value};
}

static const char *check_float(lw_dtype dtype) {
  if (dtype == LW_BF16) return "XNNPACK has no bfloat16 arithmetic";
  if (dtype == LW_F64) return "XNNPACK has no float64 arithmetic";
  return lw_is_float(dtype) ? NULL : "XNNPACK has no such arithmetic on integers or booleans";
}

// The subgraph takes any other type for one of these, and XNNPACK would then misjudge its size.
static const char *check_port(const lw_graph *graph, const lw_xnn_port *port) {
  const lw_dtype dtype = lw_dtype_of(graph, port->value);
  if (port->scale == 0) return check_float(dtype);
  return dtype == LW_I8 ? NULL : "XNNPACK's codes must be int8";
}

const char *lw_xnn_choose_precision(const lw_offer *offer, lw_claim *claim, const char *flaw) {
  const char *reason = check_float(lw_dtype_of(offer->graph, offer->node->inputs[0]));
  if (!reason) reason = check_float(lw_dtype_of(offer->graph, offer->node->outputs[0]));
  if (reason) return reason;
  if (lw_dtype_of(offer->graph, offer->node->outputs[0]) == LW_F32) return NULL;
  if (!lw_xnn_has_fp16(&offer->target->cpu)) flaw = "XNNPACK has no fp16 kernels for this CPU";
  claim->concedes = flaw;
  lw_xnn_job_of(claim)->widened = flaw != NULL;
  return NULL;
}

const char *lw_xnn_fp16_flaw(const lw_offer *offer) {
  if (!lw_cpu_is_arm(&offer->target->cpu) || offer->target->fp16_accumulation) return NULL;
  return "fp16_accumulation is off, and XNNPACK would compute in fp16";
}

const char *lw_xnn_fp16_clamp_flaw(const lw_offer *offer) {
  if (!lw_cpu_is_arm(&offer->target->cpu))
    return "on x86-64, XNNPACK's fp16 kernel turns NaN into a number";
  return lw_xnn_fp16_flaw(offer);
}

const char *lw_xnn_check_clamp(const lw_offer *offer) {
  // On x86-64, XNNPACK runs fp16 exactly where it finds AVX2.
  if (lw_cpu_is_arm(&offer->target->cpu) || lw_xnn_has_fp16(&offer->target->cpu)) return NULL;
  return "without AVX2, XNNPACK's kernel turns NaN into a number";
}

const char *lw_xnn_check_average(const lw_offer *offer) {
  if (!lw_is_decisive(offer, offer->node->outputs[0])) return NULL;
  return "XNNPACK multiplies by a rounded reciprocal, and the model compares or rounds the result";
}

bool lw_xnn_take_bounds(lw_xnn_job *job, const lw_node *clamp) {
  const double min = clamp->attrs.unary.alpha;
  const double max = clamp->attrs.unary.beta;
  // The fp16 kernels need bounds that differ in fp16.
  if (!(lw_rounded_as(LW_F16, min) < lw_rounded_as(LW_F16, max))) return false;
  job->min = (float)min;
  job->max = (float)max;
  return true;
}

void lw_xnn_cover_clamp(const lw_offer *offer, lw_claim *claim) {
  lw_xnn_job *job = lw_xnn_job_of(claim);
  const lw_node *user = lw_sole_user(offer, job->output.value);
  if (!user || user->op != LW_OP_UNARY || user->attrs.fn != LW_UNARY_CLAMP) return;
  if (!lw_xnn_take_bounds(job, user)) return;
  lw_claim_cover(claim, user);
  job->output.value = user->outputs[0];
}

bool lw_xnn_is_clamped(const lw_xnn_job *job) {
  return job->min != -INFINITY || job->max != INFINITY;
}

static const char *check_shapes(const lw_graph *graph, const lw_value *values, int32_t count) {
  for (int32_t i = 0; i < count; i++) {
    if (values[i] == LW_NO_VALUE) continue;
    const lw_type *type = lw_type_of(graph, values[i]);
    if (type->rank > XNN_MAX_TENSOR_DIMS) return "XNNPACK takes at most 6 dimensions";
    for (int32_t axis = 0; axis < type->rank; axis++)
      if (type->dims[axis] == 0) return "XNNPACK takes no empty tensors";
  }
  return NULL;
}

// Leaves the claim as it was if `claimer` refuses.
static const char *attempt(lw_claim_function *claimer, const lw_offer *offer, lw_claim *claim) {
  lw_claim draft = *claim;
  draft.runner = &lw_xnn_runner;
  draft.joins = true;
  lw_xnn_job *job = lw_xnn_job_of(&draft);
  *job = (lw_xnn_job){.output.value = offer->node->outputs[0], .min = -INFINITY, .max = INFINITY};
  const char *reason = claimer(offer, &draft);
  for (int32_t i = 0; !reason && i <= job->input_count; i++)
    reason = check_port(offer->graph, i < job->input_count ? &job->inputs[i] : &job->output);
  if (reason) return reason;
  for (int32_t i = 0; i < job->input_count; i++)
    lw_claim_read(&draft, job->inputs[i].value, LW_NEED_SLACK);
  lw_claim_write(&draft, job->output.value);
  *claim = draft;
  return NULL;
}

// Our own kernels have these layers in int8 too. Any other op they would run in floats.
static bool has_int8_rival(const lw_node *node) {
  return node->op == LW_OP_LINEAR || (node->op == LW_OP_CONV && !node->attrs.window.transposed);
}

const char *lw_xnnpack_claim(const lw_offer *offer, lw_claim *claim) {
  const lw_node *node = offer->node;
  if (node->op == LW_OP_ATTENTION) return "XNNPACK's attention is experimental, and slower";
  if (!claimers[node->op].plain) return "XNNPACK has no such op";
  const char *reason = check_shapes(offer->graph, node->inputs, node->input_count);
  if (!reason) reason = check_shapes(offer->graph, node->outputs, node->output_count);
  if (reason) return reason;

  const char *int8_reason = NULL;
  if (claimers[node->op].int8 && lw_made_by(offer->graph, node->inputs[0], LW_OP_DEQUANTIZE)) {
    int8_reason = attempt(claimers[node->op].int8, offer, claim);
    claim->insists = !int8_reason && !has_int8_rival(node);
    if (!int8_reason) return NULL;
  }
  reason = attempt(claimers[node->op].plain, offer, claim);
  return reason && int8_reason && node->op == LW_OP_CONV ? int8_reason : reason;
}
