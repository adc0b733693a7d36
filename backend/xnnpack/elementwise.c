// Unary, binary and affine nodes.
#include <math.h>

#include "backend/xnnpack/claim.h"

typedef struct unary_function {
  enum xnn_unary_operator op;
  bool exact;           // the fp16 kernel rounds only once
  bool by_table;        // on int8, XNNPACK looks up the fp32 result
  const char *x86_flaw; // of the fp32 kernel
} unary_function;

// Functions that are left out have xnn_unary_convert, which is zero.
static const unary_function unary_functions[LW_UNARY_COUNT] = {
    [LW_UNARY_ABS] = {.op = xnn_unary_abs, .exact = true, .by_table = true},
    [LW_UNARY_NEG] = {.op = xnn_unary_negate,
                      .exact = true,
                      .by_table = true,
                      .x86_flaw = "on x86-64, XNNPACK's negation of zero is +0"},
    [LW_UNARY_SQUARE] = {.op = xnn_unary_square, .exact = true, .by_table = true},
    [LW_UNARY_CLAMP] = {.op = xnn_unary_clamp, .exact = true, .by_table = true},
    [LW_UNARY_FLOOR] = {.op = xnn_unary_floor, .exact = true},
    [LW_UNARY_CEIL] = {.op = xnn_unary_ceiling, .exact = true},
    [LW_UNARY_ROUND] = {.op = xnn_unary_bankers_rounding, .exact = true},
    [LW_UNARY_SQRT] = {.op = xnn_unary_square_root,
                       .x86_flaw = "on x86-64, XNNPACK's square root of infinity is NaN"},
    [LW_UNARY_RSQRT] = {.op = xnn_unary_reciprocal_square_root,
                        .x86_flaw = "on x86-64, XNNPACK's rsqrt of zero is NaN"},
    [LW_UNARY_TANH] = {.op = xnn_unary_tanh, .by_table = true},
    [LW_UNARY_SIGMOID] = {.op = xnn_unary_sigmoid,
                          .by_table = true,
                          .x86_flaw = "with AVX-512, XNNPACK's sigmoid of a huge value is NaN"},
    [LW_UNARY_GELU] = {.op = xnn_unary_gelu, .by_table = true},
    [LW_UNARY_HARDSWISH] = {.op = xnn_unary_hardswish, .by_table = true},
    [LW_UNARY_LEAKY_RELU] = {.op = xnn_unary_leaky_relu},
    [LW_UNARY_ELU] = {.op = xnn_unary_elu, .by_table = true},
};

static enum xnn_status define_clamp(const lw_xnn_site *site) {
  const union xnn_unary_params params = {.clamp = {site->job->min, site->job->max}};
  return xnn_define_unary(site->subgraph, xnn_unary_clamp, &params, site->inputs[0], site->output,
                          0);
}

static enum xnn_status define_unary(const lw_xnn_site *site) {
  const enum xnn_unary_operator op = unary_functions[site->node->attrs.fn].op;
  const float alpha = (float)site->node->attrs.unary.alpha;
  const union xnn_unary_params params = op == xnn_unary_elu
                                            ? (union xnn_unary_params){.elu = {alpha}}
                                            : (union xnn_unary_params){.leaky_relu = {alpha}};
  return xnn_define_unary(site->subgraph, op, &params, site->inputs[0], site->output, 0);
}

// XNNPACK would merge a clamp into the node before it, and overwrite that node's padding as it did.
static void take_clamp(lw_claim *claim) {
  lw_xnn_job_of(claim)->define = define_clamp;
  claim->joins = false;
}

static const char *take_unary(const lw_node *node, lw_claim *claim) {
  lw_xnn_job *job = lw_xnn_job_of(claim);
  const int32_t fn = node->attrs.fn;
  if (fn == LW_UNARY_LOG) return "XNNPACK's logarithm of infinity or NaN is finite";
  if (fn == LW_UNARY_EXP) return "XNNPACK's exponential is a scalar loop";
  if (unary_functions[fn].op == xnn_unary_convert) return "XNNPACK has no such function";
  if (fn == LW_UNARY_ELU && node->attrs.unary.beta != 1) return "XNNPACK's ELU has no input scale";
  if ((fn == LW_UNARY_ELU || fn == LW_UNARY_LEAKY_RELU) &&
      !isfinite((float)node->attrs.unary.alpha))
    return "XNNPACK needs a finite alpha";
  job->define = define_unary;
  if (fn != LW_UNARY_CLAMP) return NULL;
  take_clamp(claim);
  return lw_xnn_take_bounds(job, node) ? NULL : "XNNPACK needs a lower bound below the upper one";
}

const char *lw_xnn_claim_unary(const lw_offer *offer, lw_claim *claim) {
  const unary_function *function = &unary_functions[offer->node->attrs.fn];
  const bool clamp = offer->node->attrs.fn == LW_UNARY_CLAMP;
  const char *flaw = !function->exact ? "XNNPACK's fp16 kernel is less accurate than PyTorch's"
                     : clamp          ? lw_xnn_fp16_clamp_flaw(offer)
                                      : lw_xnn_fp16_flaw(offer);
  const char *reason = take_unary(offer->node, claim);
  if (!reason && !lw_cpu_is_arm(&offer->target->cpu)) reason = function->x86_flaw;
  if (!reason && clamp) reason = lw_xnn_check_clamp(offer);
  if (!reason) reason = lw_xnn_choose_precision(offer, claim, flaw);
  lw_xnn_add_input(claim, offer->node->inputs[0]);
  claim->kernel = LW_XNN_KERNEL(offer, claim, "unary");
  return reason;
}

const char *lw_xnn_claim_int8_unary(const lw_offer *offer, lw_claim *claim) {
  if (!unary_functions[offer->node->attrs.fn].by_table) return "XNNPACK has no such table";
  const char *reason = take_unary(offer->node, claim);
  if (!reason) reason = lw_xnn_add_codes(offer, claim, offer->node->inputs[0]);
  claim->kernel = "unary.qs8";
  return reason ? reason : lw_xnn_cover_quantize(offer, claim, false);
}

// XNNPACK's own conversion keeps only eight bits of the ratio of scales, but its clamp is a table.
const char *lw_xnn_claim_int8_quantize(const lw_offer *offer, lw_claim *claim) {
  const lw_quantize_attrs *attrs = &offer->node->attrs.quantize;
  if (attrs->levels != 1 || attrs->ties_away) return "XNNPACK would round differently";
  const char *reason = lw_xnn_add_codes(offer, claim, offer->node->inputs[0]);
  take_clamp(claim);
  claim->kernel = "requantize.qs8";
  return reason ? reason : lw_xnn_take_quantize(offer->graph, lw_xnn_job_of(claim), offer->node);
}

static enum xnn_binary_operator binary_operator(lw_binary fn) {
  switch (fn) {
  case LW_BINARY_ADD:
    return xnn_binary_add;
  case LW_BINARY_SUB:
    return xnn_binary_subtract;
  case LW_BINARY_MUL:
    return xnn_binary_multiply;
  case LW_BINARY_DIV:
    return xnn_binary_divide;
  case LW_BINARY_MAX:
    return xnn_binary_maximum;
  case LW_BINARY_MIN:
    return xnn_binary_minimum;
  case LW_BINARY_PRELU:
    return xnn_binary_prelu;
  default:
    return xnn_binary_invalid;
  }
}

static enum xnn_status define_last(const lw_xnn_site *site, enum xnn_binary_operator op, uint32_t a,
                                   uint32_t b) {
  const struct xnn_binary_params params = {site->job->min, site->job->max};
  return xnn_define_binary(site->subgraph, op, &params, a, b, site->output, 0);
}

static enum xnn_status define_binary(const lw_xnn_site *site) {
  return define_last(site, binary_operator(site->node->attrs.fn), site->inputs[0], site->inputs[1]);
}

static enum xnn_status define_affine(const lw_xnn_site *site) {
  uint32_t product;
  LW_XNN_TRY(lw_xnn_temporary(site, site->type, &product));
  LW_XNN_TRY(xnn_define_binary(site->subgraph, xnn_binary_multiply, NULL, site->inputs[0],
                               site->inputs[1], product, 0));
  return define_last(site, xnn_binary_add, product, site->inputs[2]);
}

static const char *take_arithmetic(const lw_offer *offer, lw_claim *claim, const char *flaw) {
  const char *reason = lw_xnn_choose_precision(offer, claim, flaw);
  if (reason) return reason;
  for (int32_t i = 0; i < offer->node->input_count; i++)
    lw_xnn_add_input(claim, offer->node->inputs[i]);
  const bool fp16 = lw_xnn_runs_fp16(offer, claim);
  if (!(fp16 ? lw_xnn_fp16_clamp_flaw(offer) : lw_xnn_check_clamp(offer)))
    lw_xnn_cover_clamp(offer, claim);
  return NULL;
}

const char *lw_xnn_claim_binary(const lw_offer *offer, lw_claim *claim) {
  const lw_graph *graph = offer->graph;
  const lw_node *node = offer->node;
  const int32_t fn = node->attrs.fn;
  if (binary_operator(fn) == xnn_binary_invalid) return "XNNPACK has no such function";
  if ((fn == LW_BINARY_MAX || fn == LW_BINARY_MIN) && !lw_cpu_is_arm(&offer->target->cpu))
    return "on x86-64, XNNPACK's maximum and minimum drop NaN";
  if (fn == LW_BINARY_PRELU && !lw_is_constant(graph, node->inputs[1]))
    return "XNNPACK's PReLU of zero ignores a slope of NaN";
  const char *flaw = lw_xnn_fp16_flaw(offer);
  if (fn == LW_BINARY_DIV && lw_cpu_is_arm(&offer->target->cpu))
    flaw = "XNNPACK's fp16 kernel takes a subnormal divisor for zero";
  if (lw_dtype_of(graph, node->inputs[0]) != lw_dtype_of(graph, node->inputs[1]))
    flaw = "XNNPACK would round the fp32 operand to fp16";
  const char *reason = take_arithmetic(offer, claim, flaw);
  lw_xnn_job_of(claim)->define = define_binary;
  claim->kernel = LW_XNN_KERNEL(offer, claim, "binary");
  return reason;
}

const char *lw_xnn_claim_affine(const lw_offer *offer, lw_claim *claim) {
  const char *reason = take_arithmetic(offer, claim, "XNNPACK would round the scale to fp16");
  lw_xnn_job_of(claim)->define = define_affine;
  claim->kernel = LW_XNN_KERNEL(offer, claim, "affine");
  return reason;
}

static bool within(float ratio, float least) { return ratio >= least && ratio < 0x1p8F; }

const char *lw_xnn_claim_int8_binary(const lw_offer *offer, lw_claim *claim) {
  lw_xnn_job *job = lw_xnn_job_of(claim);
  const int32_t fn = offer->node->attrs.fn;
  if (fn != LW_BINARY_ADD && fn != LW_BINARY_SUB && fn != LW_BINARY_MUL)
    return "XNNPACK has no such function on int8";
  const char *reason = lw_xnn_add_codes(offer, claim, offer->node->inputs[0]);
  if (!reason) reason = lw_xnn_add_codes(offer, claim, offer->node->inputs[1]);
  if (!reason) reason = lw_xnn_cover_quantize(offer, claim, true);
  if (reason) return reason;
  const float a = job->inputs[0].scale / job->output.scale;
  const float b = job->inputs[1].scale / job->output.scale;
  const bool fits = fn == LW_BINARY_MUL ? within(a * job->inputs[1].scale, 0x1p-16F)
                                        : within(a, 0x1p-10F) && within(b, 0x1p-10F);
  job->define = define_binary;
  claim->kernel = "binary.qs8";
  return fits ? NULL : "the scales are too far apart for XNNPACK's int8 kernel";
}
