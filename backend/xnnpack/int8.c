// Activations that are int8 codes with one constant scale, and the nodes that make and undo them.
#include <math.h>

#include "backend/xnnpack/claim.h"
#include "graph/coding.h"

// The port for `codes` under the scale and zero point of a quantize or dequantize node.
static const char *read_port(const lw_graph *graph, const lw_node *node, lw_value codes,
                             lw_xnn_port *port) {
  lw_coding coding;
  const char *reason = lw_match_coding(graph, node, &coding);
  if (reason) return reason;
  *port = (lw_xnn_port){.value = codes, .scale = lw_coding_step(&coding), .zero = coding.zero};
  return NULL;
}

static const char *add_dequantized(const lw_graph *graph, lw_claim *claim, const lw_node *node) {
  lw_xnn_job *job = lw_xnn_job_of(claim);
  lw_xnn_port *port = &job->inputs[job->input_count++];
  const char *reason = read_port(graph, node, node->inputs[0], port);
  if (reason) return reason;
  // Inside a subgraph a tensor has one scale, so codes that are read under another start a new one.
  const lw_node *maker = lw_made_by(graph, port->value, LW_OP_QUANTIZE);
  lw_xnn_port made;
  if (maker && !read_port(graph, maker, port->value, &made))
    claim->joins &= made.scale == port->scale && made.zero == port->zero;
  return NULL;
}

const char *lw_xnn_add_codes(const lw_offer *offer, lw_claim *claim, lw_value value) {
  const lw_node *dequantize = lw_made_by(offer->graph, value, LW_OP_DEQUANTIZE);
  if (!dequantize) return "an operand is not quantized";
  lw_claim_see_through(claim, dequantize);
  return add_dequantized(offer->graph, claim, dequantize);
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

const char *lw_xnn_cover_quantize(const lw_offer *offer, lw_claim *claim, bool clamps) {
  lw_xnn_job *job = lw_xnn_job_of(claim);
  if (clamps) lw_xnn_cover_clamp(offer, claim);
  const lw_node *user = lw_sole_user(offer, job->output.value);
  if (!user || user->op != LW_OP_QUANTIZE || user->inputs[0] != job->output.value)
    return "XNNPACK's int8 kernels give only int8, but the result is needed as floats";
  lw_claim_cover(claim, user);
  const bool was_clamped = lw_xnn_is_clamped(job);
  const char *reason = lw_xnn_take_quantize(offer->graph, job, user);
  if (!reason && !clamps && !was_clamped && lw_xnn_is_clamped(job))
    return "XNNPACK's kernel uses the whole range of int8";
  return reason;
}

static enum xnn_status define_conversion(const lw_xnn_site *site) {
  return xnn_define_unary(site->subgraph, xnn_unary_convert, NULL, site->inputs[0], site->output,
                          0);
}

// Unlike an int8 kernel, whose sums round in their own way, a lone conversion must be exact.
static const char *check_rounding(const lw_node *node) {
  const bool plain = node->attrs.quantize.levels == 1 && !node->attrs.quantize.ties_away;
  return plain ? NULL : "XNNPACK would round differently";
}

const char *lw_xnn_claim_quantize(const lw_offer *offer, lw_claim *claim) {
  lw_xnn_job *job = lw_xnn_job_of(claim);
  const char *reason = lw_xnn_take_quantize(offer->graph, job, offer->node);
  if (reason) return reason;
  if (lw_xnn_is_clamped(job)) return "XNNPACK's kernel uses the whole range of int8";
  lw_xnn_add_input(claim, offer->node->inputs[0]);
  job->define = define_conversion;
  claim->kernel = "quantize.qs8";
  return check_rounding(offer->node);
}

const char *lw_xnn_claim_dequantize(const lw_offer *offer, lw_claim *claim) {
  const char *reason = add_dequantized(offer->graph, claim, offer->node);
  lw_xnn_job_of(claim)->define = define_conversion;
  claim->kernel = "dequantize.qs8";
  return reason ? reason : check_rounding(offer->node);
}

const char *lw_xnn_claim_cast(const lw_offer *offer, lw_claim *claim) {
  const lw_dtype from = lw_dtype_of(offer->graph, offer->node->inputs[0]);
  const lw_dtype to = offer->node->attrs.dtype;
  if (!(from == LW_F32 && to == LW_F16) && !(from == LW_F16 && to == LW_F32))
    return "XNNPACK casts only between fp32 and fp16";
  lw_xnn_add_input(claim, offer->node->inputs[0]);
  lw_xnn_job_of(claim)->define = define_conversion;
  claim->kernel = to == LW_F16 ? "cast.f32_to_f16" : "cast.f16_to_f32";
  return NULL;
}
