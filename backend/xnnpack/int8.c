// Statically quantized activations, and the conversions between types.
#include "backend/xnnpack/claim.h"

const char *lw_xnn_add_quantized(const lw_graph *graph, lw_claim *claim, const lw_node *node) {
  lw_xnn_job *job = lw_xnn_job_of(claim);
  lw_xnn_port *port = &job->inputs[job->input_count++], made;
  port->value = node->inputs[0];
  const char *reason = lw_match_static_int8(graph, node, &port->quant);
  // Inside a subgraph a tensor has one scale, so reading it under another starts a new subgraph.
  const lw_node *maker = lw_made_by(graph, port->value, LW_OP_QUANTIZE);
  if (!reason && maker && !lw_match_static_int8(graph, maker, &made.quant))
    claim->joins &= lw_xnn_same_scale(&made, port);
  return reason;
}

const char *lw_xnn_take_quantize(const lw_graph *graph, lw_xnn_job *job, const lw_node *quantize) {
  lw_quant *quant = &job->output.quant;
  job->output.value = quantize->outputs[0];
  const char *reason = lw_match_static_int8(graph, quantize, quant);
  if (reason) return reason;
  const float scale = lw_quant_unit(quant), zero = (float)quant->zero;
  const float low = fmaxf((float)quant->min, rintf(job->min / scale) + zero);
  const float high = fminf((float)quant->max, rintf(job->max / scale) + zero);
  if (low >= high) return "the quantized result is constant";
  const bool may_clamp = job->clamps || job->min != -INFINITY || job->max != INFINITY;
  if (!may_clamp && (low > INT8_MIN || high < INT8_MAX))
    return "XNNPACK's kernel uses the whole range of int8";
  // A bound that int8 keeps anyway would cost some ops a pass of their own.
  job->min = low > INT8_MIN ? (low - zero) * scale : -INFINITY;
  job->max = high < INT8_MAX ? (high - zero) * scale : INFINITY;
  return NULL;
}

static enum xnn_status define_conversion(const lw_xnn_site *site) {
  return lw_xnn_convert(site, site->inputs[0], site->output);
}

// Unlike an int8 kernel, which requantizes in its own way, a lone conversion must be exact.
static const char *check_rounding(const lw_node *node) {
  const bool plain = node->attrs.quantize.levels == 1 && !node->attrs.quantize.ties_away;
  return plain ? NULL : "XNNPACK would round differently";
}

const char *lw_xnn_claim_quantize(const lw_offer *offer, lw_claim *claim) {
  lw_xnn_job *job = lw_xnn_job_of(claim);
  job->define = define_conversion;
  claim->method = "qs8";
  if (job->dtype == LW_I8) {
    // XNNPACK's own conversion keeps eight bits of the ratio of scales, but its clamp is a table.
    lw_xnn_run_as_clamp(claim);
    job->clamps = true;
    claim->kernel = "requantize";
  }
  const char *reason = lw_xnn_take_quantize(offer->graph, job, offer->node);
  if (!reason) reason = lw_xnn_add_input(offer, claim, offer->node->inputs[0]);
  return reason ? reason : check_rounding(offer->node);
}

const char *lw_xnn_claim_dequantize(const lw_offer *offer, lw_claim *claim) {
  const char *reason = lw_xnn_add_quantized(offer->graph, claim, offer->node);
  lw_xnn_job_of(claim)->define = define_conversion;
  claim->method = "qs8";
  return reason ? reason : check_rounding(offer->node);
}

const char *lw_xnn_claim_cast(const lw_offer *offer, lw_claim *claim) {
  const lw_dtype from = lw_dtype_of(offer->graph, offer->node->inputs[0]);
  const lw_dtype to = offer->node->attrs.dtype;
  if (!(from == LW_F32 && to == LW_F16) && !(from == LW_F16 && to == LW_F32))
    return "XNNPACK casts only between fp32 and fp16";
  lw_xnn_job_of(claim)->dtype = LW_F16;
  lw_xnn_job_of(claim)->define = define_conversion;
  claim->method = to == LW_F16 ? "f32_to_f16" : "f16_to_f32";
  return lw_xnn_add_input(offer, claim, offer->node->inputs[0]);
}
