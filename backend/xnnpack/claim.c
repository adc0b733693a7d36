// Decides which nodes XNNPACK can run, and in which type.
#include "backend/xnnpack/claim.h"

#include "backend/engines.h"
#include "base/machine.h"
#include "graph/ops/ops.h"

static const struct {
  lw_claim_function *claim;
  bool int8; // it is tried in int8 first. A layer goes by its weights instead
} claimers[LW_OP_COUNT] = {
    [LW_OP_CAST] = {lw_xnn_claim_cast, false},
    [LW_OP_UNARY] = {lw_xnn_claim_unary, true},
    [LW_OP_BINARY] = {lw_xnn_claim_binary, true},
    [LW_OP_AFFINE] = {lw_xnn_claim_affine, false},
    [LW_OP_REDUCE] = {lw_xnn_claim_reduce, true},
    [LW_OP_SOFTMAX] = {lw_xnn_claim_softmax, false},
    [LW_OP_LINEAR] = {lw_xnn_claim_linear, false},
    [LW_OP_MATMUL] = {lw_xnn_claim_matmul, false},
    [LW_OP_CONV] = {lw_xnn_claim_conv, false},
    [LW_OP_POOL] = {lw_xnn_claim_pool, true},
    [LW_OP_QUANTIZE] = {lw_xnn_claim_quantize, true},
    [LW_OP_DEQUANTIZE] = {lw_xnn_claim_dequantize, false},
};

// The subgraph takes any other type for fp32, and XNNPACK would then misjudge its size.
static const char *check_float(lw_dtype dtype) {
  if (dtype == LW_F32 || dtype == LW_F16) return NULL;
  return lw_is_float(dtype) ? "XNNPACK has no bfloat16 or float64 arithmetic"
                            : "XNNPACK has no such arithmetic on integers or booleans";
}

const char *lw_xnn_add_input(const lw_offer *offer, lw_claim *claim, lw_value value) {
  lw_xnn_job *job = lw_xnn_job_of(claim);
  if (job->dtype == LW_I8) {
    const lw_node *dequantize = lw_made_by(offer->graph, value, LW_OP_DEQUANTIZE);
    if (!dequantize) return "XNNPACK's int8 kernels need every operand quantized";
    lw_claim_see_through(claim, dequantize);
    return lw_xnn_add_quantized(offer->graph, claim, dequantize);
  }
  job->inputs[job->input_count++] = (lw_xnn_port){.value = value};
  return check_float(lw_dtype_of(offer->graph, value));
}

const char *lw_xnn_choose_kernel(const lw_offer *offer, lw_claim *claim, const char *fp16_flaw) {
  lw_xnn_job *job = lw_xnn_job_of(claim);
  const lw_dtype result = lw_dtype_of(offer->graph, job->output.value);
  const char *reason = lw_xnn_add_input(offer, claim, offer->node->inputs[0]);
  if (!reason) reason = check_float(result);
  if (reason) return reason;
  claim->method = job->dtype == LW_I8 ? "qs8" : "f32";
  if (result == LW_F16 && job->dtype != LW_I8) {
    reason = fp16_flaw ? fp16_flaw : lw_xnn_fault(offer, LW_F16);
    job->dtype = reason ? LW_F32 : LW_F16;
    claim->method = reason ? "f16_via_f32" : "f16";
  }
  if (offer->types && !(offer->types & LW_BIT(job->dtype)))
    return reason ? reason : "XNNPACK would dequantize the input";
  return lw_xnn_fault(offer, job->dtype);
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

// Leaves the claim as it was on a refusal.
static const char *attempt(const lw_offer *offer, lw_claim *claim, lw_dtype dtype) {
  const lw_node *node = offer->node;
  lw_claim draft = *claim;
  draft.runner = &lw_xnn_runner;
  draft.kernel = lw_ops[node->op]->name;
  draft.joins = true;
  lw_xnn_job *job = lw_xnn_job_of(&draft);
  *job = (lw_xnn_job){
      .output.value = node->outputs[0], .dtype = dtype, .min = -INFINITY, .max = INFINITY};
  const char *reason = claimers[node->op].claim(offer, &draft);
  if (reason) return reason;
  for (int32_t i = 0; i < job->input_count; i++)
    lw_claim_read(&draft, job->inputs[i].value, LW_NEED_SLACK);
  lw_claim_write(&draft, job->output.value);
  *claim = draft;
  return NULL;
}

const char *lw_xnnpack_claim(const lw_offer *offer, lw_claim *claim) {
  const lw_node *node = offer->node;
  if (node->op == LW_OP_ATTENTION || node->op == LW_OP_PACKED_ATTENTION ||
      node->op == LW_OP_CACHE_ATTENTION)
    return "XNNPACK's attention is experimental";
  if (!claimers[node->op].claim) return "XNNPACK has no such op";
  if (!lw_machine_is_listed()) return "XNNPACK cannot start without /proc/cpuinfo and sysfs";
  const char *reason = check_shapes(offer->graph, node->inputs, node->input_count);
  if (!reason) reason = check_shapes(offer->graph, node->outputs, node->output_count);
  if (reason) return reason;
  if (claimers[node->op].int8 && lw_made_by(offer->graph, node->inputs[0], LW_OP_DEQUANTIZE)) {
    reason = attempt(offer, claim, LW_I8);
    if (!reason || offer->types == LW_BIT(LW_I8)) return reason;
  }
  return attempt(offer, claim, LW_F32);
}
