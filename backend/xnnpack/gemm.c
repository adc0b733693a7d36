// Linear layers and matrix products.
#include "backend/xnnpack/claim.h"
#include "graph/quantized.h"

static enum xnn_status define_product_of(const lw_xnn_site *site, uint32_t x, uint32_t y) {
  return xnn_define_fully_connected(site->subgraph, site->job->min, site->job->max, x, site->filter,
                                    site->bias, y, 0);
}

static enum xnn_status define_linear(const lw_xnn_site *site) {
  return define_product_of(site, site->inputs[0], site->output);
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
  uint32_t codes, product;
  LW_XNN_TRY(xnn_define_dynamically_quantized_tensor_value(
      site->subgraph, xnn_datatype_qdint8, rank, 1, unknown, XNN_INVALID_VALUE_ID, 0, &codes));
  LW_XNN_TRY(xnn_define_unary(site->subgraph, xnn_unary_convert, NULL, site->inputs[0], codes, 0));
  LW_XNN_TRY(lw_xnn_temporary(site, site->type, &product));
  LW_XNN_TRY(define_product_of(site, codes, product));
  return define_poisoning(site, product);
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
                               const char *flaw) {
  const lw_type *a = lw_type_of(offer->graph, offer->node->inputs[0]);
  if (a->rank < 2) return "XNNPACK multiplies a vector only by constant weights";
  if (lw_size_min(&offer->graph->sizes, lw_dim_from_end(a, 1)) < 1)
    return "XNNPACK cannot sum over nothing";
  const char *reason = lw_xnn_choose_precision(offer, claim, flaw);
  lw_xnn_add_input(claim, offer->node->inputs[0]);
  lw_xnn_add_input(claim, b);
  lw_xnn_job_of(claim)->define = define_matmul;
  claim->kernel = LW_XNN_KERNEL(offer, claim, "matmul");
  return reason ? reason : lw_xnn_check_clamp(offer);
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
  return take_matmul(offer, claim, b, lw_xnn_fp16_clamp_flaw(offer));
}

static const char *claim_varying_linear(const lw_offer *offer, lw_claim *claim) {
  const lw_value bias = offer->node->inputs[2];
  const bool mixed = bias != LW_NO_VALUE && lw_dtype_of(offer->graph, bias) != LW_F16;
  const char *reason =
      take_matmul(offer, claim, offer->node->inputs[1],
                  mixed ? "XNNPACK would round the bias to fp16" : lw_xnn_fp16_clamp_flaw(offer));
  if (!reason && bias != LW_NO_VALUE) lw_xnn_add_input(claim, bias);
  lw_xnn_job_of(claim)->transposed = true;
  return reason;
}

static const char *check_dynamic(const lw_quantized_input *input) {
  if (input->kind == LW_PER_TENSOR_INPUT)
    return "XNNPACK chooses a scale for each row, not for all";
  const lw_attrs *attrs = &input->choose_scale->attrs;
  if (attrs->fn != LW_SCALE_ASYMMETRIC || attrs->quantize.max - attrs->quantize.min != UINT8_MAX)
    return "XNNPACK quantizes rows only asymmetrically, to all of int8";
  return attrs->quantize.epsilon <= 0x1p-12 ? NULL : "XNNPACK has no lower limit on a row's scale";
}

static const char *check_weight_only(const lw_offer *offer, lw_xnn_format format) {
  if (format == LW_XNN_QB4W) return "XNNPACK takes grouped int4 only with int8 activations";
  if (offer->target->int8_activations && lw_xnn_has_rival(offer->target))
    return "int8_activations is on, and XNNPACK has no scale for each block of a row";
  return lw_xnn_check_clamp(offer);
}

static const char *claim_quantized_linear(const lw_offer *offer, lw_claim *claim) {
  static const char *const kernels[2][LW_XNN_QB4W + 1] = {
      {[LW_XNN_QC8W] = "linear.f32_qc8w", [LW_XNN_QC4W] = "linear.f32_qc4w"},
      {[LW_XNN_QC8W] = "linear.qd8_qc8w",
       [LW_XNN_QC4W] = "linear.qd8_qc4w",
       [LW_XNN_QB4W] = "linear.qd8_qb4w"}};
  lw_xnn_job *job = lw_xnn_job_of(claim);
  const lw_quantized_input input = lw_match_quantized_input(offer->graph, offer->node->inputs[0]);
  if (input.kind == LW_STATIC_INPUT) { // it was tried as int8, so this gives the reason
    const char *reason = lw_xnn_claim_int8_linear(offer, claim);
    if (reason) return reason;
  }
  const bool dynamic = lw_input_is_dynamic(&input);
  const lw_dtype dtype = lw_dtype_of(offer->graph, job->output.value);
  if (dtype > LW_F16 || lw_dtype_of(offer->graph, input.source) > LW_F16)
    return "XNNPACK takes quantized weights only with fp32 or fp16 activations";
  job->weights.scales_bias = !dynamic;
  const char *reason = lw_xnn_take_quantized_weights(offer, claim);
  if (!reason)
    reason = dynamic ? check_dynamic(&input) : check_weight_only(offer, job->weights.format);
  if (reason) return reason;
  lw_see_through_input(claim, &input);
  lw_xnn_add_input(claim, input.source);
  job->widened = true; // XNNPACK's fp16 form keeps a row's scale in fp16, where it can overflow
  job->define = dynamic ? define_dynamic_linear : define_linear;
  if (!dynamic) lw_xnn_cover_clamp(offer, claim);
  claim->kernel = kernels[dynamic][job->weights.format];
  return NULL;
}

const char *lw_xnn_claim_linear(const lw_offer *offer, lw_claim *claim) {
  const lw_graph *graph = offer->graph;
  const lw_node *node = offer->node;
  if (lw_dequantized_constant(graph, node->inputs[1])) return claim_quantized_linear(offer, claim);
  if (!lw_is_constant(graph, node->inputs[1])) return claim_varying_linear(offer, claim);
  const char *reason = lw_xnn_choose_precision(offer, claim, lw_xnn_fp16_clamp_flaw(offer));
  if (!reason) reason = lw_xnn_check_clamp(offer);
  if (!reason) reason = lw_xnn_take_float_weights(offer, claim);
  if (reason) return reason;
  if (!lw_cpu_is_arm(&offer->target->cpu) &&
      lw_type_of(graph, node->inputs[1])->dims[0] < LW_XNN_LEAST_X86_CHANNELS)
    return "on x86-64, XNNPACK's kernel for so few channels turns NaN into a number";
  lw_xnn_add_input(claim, node->inputs[0]);
  lw_xnn_cover_clamp(offer, claim);
  lw_xnn_job_of(claim)->define = define_linear;
  claim->kernel = LW_XNN_KERNEL(offer, claim, "linear");
  return NULL;
}

const char *lw_xnn_claim_int8_linear(const lw_offer *offer, lw_claim *claim) {
  const char *reason = lw_xnn_add_codes(offer, claim, offer->node->inputs[0]);
  if (!reason) reason = lw_xnn_cover_quantize(offer, claim, true);
  lw_xnn_job_of(claim)->define = define_linear;
  claim->kernel = "linear.qs8";
  return reason ? reason : lw_xnn_take_quantized_weights(offer, claim);
}
