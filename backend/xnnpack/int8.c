// Statically quantized activations, and the conversions between types.
#include "backend/xnnpack/claim.h"
#include "graph/coding.h"

// The port for `value` under the scale and zero point of a quantize or dequantize node.
static const char *read_port(const lw_graph *graph, const lw_node *node, lw_value value,
                             lw_xnn_port *port) {
  lw_coding coding;
  const char *reason = lw_match_coding(graph, node, &coding);
  if (reason) return reason;
  *port = (lw_xnn_port){.value = value, .scale = lw_coding_step(&coding), .zero = coding.zero};
  return NULL;
}

const char *lw_xnn_add_quantized(const lw_graph *graph, lw_claim *claim, const lw_node *node) {
  lw_xnn_job *job = lw_xnn_job_of(claim);
  lw_xnn_port *port = &job->inputs[job->input_count++];
  const char *reason = read_port(graph, node, node->inputs[0], port);
  if (reason) return reason;
  // Inside a subgraph a tensor has one scale, so reading it under another starts a new subgraph.
  const lw_node *maker = lw_made_by(graph, port->value, LW_OP_QUANTIZE);
  lw_xnn_port made;
  if (maker && !read_port(graph, maker, port->value, &made))
    claim->joins &= lw_xnn_same_scale(&made, port);
  return NULL;
}

const char *lw_xnn_take_quantize(const lw_graph *graph, lw_xnn_job *job, const lw_node *quantize) {
  const char *reason = read_port(graph, quantize, quantize->outputs[0], &job->output);
  if (reason) return reason;
  const lw_quantize_attrs *attrs = &quantize->attrs.quantize;
  const float scale = job->output.scale;
  const float zero = (float)job->output.zero;
  const float low = fmaxf((float)attrs->min, rintf(job->min / scale) + zero);
  const float high = fminf((float)attrs->max, rintf(job->max / scale) + zero);
  if (low >= high) return "the quantized result is constant";
  // A bound that int8 keeps anyway would cost some ops a pass of their own.
  job->min = low > INT8_MIN ? (low - zero) * scale : -INFINITY;
  job->max = high < INT8_MAX ? (high - zero) * scale : INFINITY;
  return NULL;
}

static enum xnn_status define_conversion(const lw_xnn_site *site) {
  return xnn_define_unary(site->subgraph, xnn_unary_convert, NULL, site->inputs[0], site->output,
                          0);
}

// Unlike an int8 kernel, which requantizes in its own way, a lone conversion must be exact.
static const char *check_rounding(const lw_node *node) {
  const bool plain = node->attrs.quantize.levels == 1 && !node->attrs.quantize.ties_away;
  return plain ? NULL : "XNNPACK would round differently";
}

const char *lw_xnn_claim_quantize(const lw_offer *offer, lw_claim *claim) {
  lw_xnn_job *job = lw_xnn_job_of(claim);
  const char *reason = lw_xnn_take_quantize(offer->graph, job, offer->node);
  if (!reason) reason = lw_xnn_add_input(offer, claim, offer->node->inputs[0]);
  job->define = define_conversion;
  claim->method = "qs8";
  if (job->dtype == LW_I8) {
    // XNNPACK's own conversion keeps eight bits of the ratio of scales, but its clamp is a table.
    lw_xnn_run_as_clamp(claim);
    claim->kernel = "requantize";
  } else if (!reason && lw_xnn_is_clamped(job)) {
    return "XNNPACK's kernel uses the whole range of int8";
  }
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
