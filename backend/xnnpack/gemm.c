// Linear layers and matmuls.
#include "backend/xnnpack/claim.h"

static enum xnn_status define_linear(const lw_xnn_site *site) {
  return xnn_define_fully_connected(site->subgraph, site->job->min, site->job->max, site->inputs[0],
                                    site->filter, site->bias, site->output, 0);
}

// A row with NaN or infinity has no scale, so its results are NaN; XNNPACK's would be numbers.
// Adding sum(row) - sum(row) restores that, and changes no other row.
static enum xnn_status define_poisoning(const lw_xnn_site *site, uint32_t product) {
  const int64_t last_axis = -1;
  uint32_t sum, poison;
  LW_XNN_TRY(lw_xnn_temporary(site, site->type, &sum));
  LW_XNN_TRY(lw_xnn_temporary(site, site->type, &poison));
  LW_XNN_TRY(xnn_define_static_reduce_v2(site->subgraph, xnn_reduce_sum, 1, &last_axis,
                                         site->inputs[0], sum, XNN_FLAG_KEEP_DIMS));
  LW_XNN_TRY(xnn_define_binary(site->subgraph, xnn_binary_subtract, NULL, sum, sum, poison, 0));
  return xnn_define_binary(site->subgraph, xnn_binary_add, NULL, product, poison, site->output, 0);
}

static enum xnn_status define_dynamic_linear(const lw_xnn_site *site) {
  const size_t rank = (size_t)lw_type_of(site->graph, site->job->output.value)->rank;
  const size_t unknown[XNN_MAX_TENSOR_DIMS] = {0};
  lw_xnn_site gemm = *site;
  LW_XNN_TRY(xnn_define_dynamically_quantized_tensor_value(
      site->subgraph, xnn_datatype_qdint8, rank, 1, unknown, XNN_INVALID_VALUE_ID, 0, gemm.inputs));
  LW_XNN_TRY(lw_xnn_convert(site, site->inputs[0], gemm.inputs[0]));
  LW_XNN_TRY(lw_xnn_temporary(site, site->type, &gemm.output));
  LW_XNN_TRY(define_linear(&gemm));
  return define_poisoning(site, gemm.output);
}

static enum xnn_status define_matmul(const lw_xnn_site *site) {
  const bool biased = site->job->input_count == 3;
  uint32_t product = site->output;
  if (biased) LW_XNN_TRY(lw_xnn_temporary(site, site->type, &product));
  LW_XNN_TRY(xnn_define_batch_matrix_multiply(site->subgraph, site->inputs[0], site->inputs[1],
                                              product,
                                              site->job->transposed ? XNN_FLAG_TRANSPOSE_B : 0));
  if (!biased) return xnn_status_success;
  return xnn_define_binary(site->subgraph, xnn_binary_add, NULL, product, site->inputs[2],
                           site->output, 0);
}

static const char *take_matmul(const lw_offer *offer, lw_claim *claim, lw_value b,
                               const char *fp16_flaw) {
  const lw_type *a = lw_type_of(offer->graph, offer->node->inputs[0]);
  if (a->rank < 2) return "XNNPACK multiplies a vector only by constant weights";
  if (lw_size_min(&offer->graph->sizes, lw_dim_from_end(a, 1)) < 1)
    return "XNNPACK cannot sum over nothing";
  lw_xnn_job_of(claim)->define = define_matmul;
  claim->kernel = "matmul";
  const char *reason = lw_xnn_choose_kernel(offer, claim, fp16_flaw);
  return reason ? reason : lw_xnn_add_input(offer, claim, b);
}

static bool swaps_last_axes(const lw_node *permute) {
  const lw_list *order = &permute->attrs.order;
  for (int32_t axis = 0; axis < order->count - 2; axis++)
    if (order->at[axis] != axis) return false;
  return order->at[order->count - 1] == order->count - 2;
}

const char *lw_xnn_claim_matmul(const lw_offer *offer, lw_claim *claim) {
  lw_value b = offer->node->inputs[1];
  const lw_node *permute = lw_made_by(offer->graph, b, LW_OP_PERMUTE);
  if (permute && swaps_last_axes(permute)) {
    lw_claim_see_through(claim, permute);
    lw_xnn_job_of(claim)->transposed = true;
    b = permute->inputs[0];
  }
  return take_matmul(offer, claim, b, NULL);
}

static const char *claim_varying_linear(const lw_offer *offer, lw_claim *claim) {
  const lw_value bias = offer->node->inputs[2];
  const bool mixed = bias != LW_NO_VALUE && lw_dtype_of(offer->graph, bias) != LW_F16;
  const char *reason = take_matmul(offer, claim, offer->node->inputs[1],
                                   mixed ? "XNNPACK would round the bias to fp16" : NULL);
  lw_xnn_job_of(claim)->transposed = true;
  return reason || bias == LW_NO_VALUE ? reason : lw_xnn_add_input(offer, claim, bias);
}

static const char *check_dynamic(const lw_quantized *input) {
  if (input->quant.row_group != 1) return "XNNPACK chooses a scale for each row, not for all";
  const lw_attrs *attrs = input->quant.choose_scale;
  if (attrs->fn != LW_SCALE_ASYMMETRIC || attrs->quantize.max - attrs->quantize.min != UINT8_MAX)
    return "XNNPACK quantizes rows only asymmetrically, to all of int8";
  return attrs->quantize.epsilon <= 0x1p-12 ? NULL : "XNNPACK has no lower limit on a row's scale";
}

// With float or dynamically quantized activations. These run in fp32, since XNNPACK's fp16 form
// keeps a row's scale in fp16, where it can overflow.
static const char *claim_quantized_linear(const lw_offer *offer, lw_claim *claim,
                                          const lw_quantized *input) {
  static const char *const methods[2][LW_XNN_QB4W + 1] = {
      {[LW_XNN_QC8W] = "f32_qc8w", [LW_XNN_QC4W] = "f32_qc4w"},
      {[LW_XNN_QC8W] = "qd8_qc8w", [LW_XNN_QC4W] = "qd8_qc4w", [LW_XNN_QB4W] = "qd8_qb4w"}};
  lw_xnn_job *job = lw_xnn_job_of(claim);
  const bool dynamic = input->quant.kind == LW_QUANT_DYNAMIC;
  const lw_dtype dtype = lw_dtype_of(offer->graph, job->output.value);
  if ((dtype != LW_F32 && dtype != LW_F16) || lw_xnn_add_input(offer, claim, input->source))
    return "XNNPACK takes quantized weights only with fp32 or fp16 activations";
  job->weights.scales_bias = job->clamps = !dynamic;
  job->define = dynamic ? define_dynamic_linear : define_linear;
  const char *reason = lw_xnn_take_weights(offer, claim);
  if (reason) return reason;
  lw_see_through_input(claim, input);
  claim->method = methods[dynamic][job->weights.format];
  if (!claim->method) return "XNNPACK takes grouped int4 only with int8 activations";
  return dynamic ? check_dynamic(input) : lw_xnn_fault(offer, LW_F32);
}

const char *lw_xnn_claim_linear(const lw_offer *offer, lw_claim *claim) {
  lw_xnn_job *job = lw_xnn_job_of(claim);
  const lw_value *inputs = offer->node->inputs;
  lw_quantized weight;
  if (lw_match_quant_constant(offer->graph, inputs[1], &weight)) {
    const lw_quantized input = lw_match_quant_input(offer->graph, inputs[0]);
    if (input.quant.kind != LW_QUANT_STATIC) return claim_quantized_linear(offer, claim, &input);
    job->dtype = LW_I8;
  } else if (!lw_is_constant(offer->graph, inputs[1])) {
    return claim_varying_linear(offer, claim);
  }
  job->define = define_linear;
  job->clamps = true;
  const char *reason = lw_xnn_choose_kernel(offer, claim, NULL);
  return reason ? reason : lw_xnn_take_weights(offer, claim);
}
