// Unary, binary and affine nodes.
#include "backend/xnnpack/claim.h"

typedef struct unary_function {
  enum xnn_unary_operator op;
  bool exact;    // the fp16 kernel rounds only once
  bool by_table; // on int8, XNNPACK looks up the fp32 result
} unary_function;

// Functions that are left out have xnn_unary_convert, which is zero. Its exp is a scalar loop.
static const unary_function unary_functions[LW_UNARY_COUNT] = {
    [LW_UNARY_ABS] = {.op = xnn_unary_abs, .exact = true, .by_table = true},
    [LW_UNARY_NEG] = {.op = xnn_unary_negate, .exact = true, .by_table = true},
    [LW_UNARY_SQUARE] = {.op = xnn_unary_square, .exact = true, .by_table = true},
    [LW_UNARY_CLAMP] = {.op = xnn_unary_clamp, .exact = true, .by_table = true},
    [LW_UNARY_FLOOR] = {.op = xnn_unary_floor, .exact = true},
    [LW_UNARY_CEIL] = {.op = xnn_unary_ceiling, .exact = true},
    [LW_UNARY_ROUND] = {.op = xnn_unary_bankers_rounding, .exact = true},
    [LW_UNARY_SQRT] = {.op = xnn_unary_square_root},
    [LW_UNARY_RSQRT] = {.op = xnn_unary_reciprocal_square_root},
    [LW_UNARY_LOG] = {.op = xnn_unary_log},
    [LW_UNARY_TANH] = {.op = xnn_unary_tanh, .by_table = true},
    [LW_UNARY_SIGMOID] = {.op = xnn_unary_sigmoid, .by_table = true},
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
void lw_xnn_run_as_clamp(lw_claim *claim) {
  lw_xnn_job_of(claim)->define = define_clamp;
  claim->joins = false;
}

const char *lw_xnn_claim_unary(const lw_offer *offer, lw_claim *claim) {
  lw_xnn_job *job = lw_xnn_job_of(claim);
  const lw_node *node = offer->node;
  const int32_t fn = node->attrs.fn;
  const unary_function *function = &unary_functions[fn];
  if (function->op == xnn_unary_convert) return "XNNPACK has no vector kernel for this function";
  if (job->dtype == LW_I8 && !function->by_table) return "XNNPACK has no such table";
  if (fn == LW_UNARY_ELU && node->attrs.unary.beta != 1) return "XNNPACK's ELU has no input scale";
  if ((fn == LW_UNARY_ELU || fn == LW_UNARY_LEAKY_RELU) &&
      !isfinite((float)node->attrs.unary.alpha))
    return "XNNPACK needs a finite alpha";
  job->define = define_unary;
  if (fn == LW_UNARY_CLAMP) {
    if (!lw_xnn_bounds_fit(node)) return "XNNPACK needs a lower bound below the upper one";
    lw_xnn_set_bounds(job, node);
    lw_xnn_run_as_clamp(claim);
  }
  const char *flaw = function->exact ? NULL : "XNNPACK's fp16 kernel is off by a few ulps";
  const char *reason = lw_xnn_choose_kernel(offer, claim, flaw);
  return reason ? reason : lw_xnn_cover_epilogue(offer, claim);
}

// Functions that are left out have zero, as the addition does.
static const enum xnn_binary_operator binary_operators[LW_BINARY_COUNT] = {
    [LW_BINARY_ADD] = xnn_binary_add,      [LW_BINARY_SUB] = xnn_binary_subtract,
    [LW_BINARY_MUL] = xnn_binary_multiply, [LW_BINARY_DIV] = xnn_binary_divide,
    [LW_BINARY_MAX] = xnn_binary_maximum,  [LW_BINARY_MIN] = xnn_binary_minimum,
    [LW_BINARY_PRELU] = xnn_binary_prelu,
};

static enum xnn_status define_last(const lw_xnn_site *site, enum xnn_binary_operator op, uint32_t a,
                                   uint32_t b) {
  const struct xnn_binary_params params = {site->job->min, site->job->max};
  return xnn_define_binary(site->subgraph, op, &params, a, b, site->output, 0);
}

static enum xnn_status define_binary(const lw_xnn_site *site) {
  return define_last(site, binary_operators[site->node->attrs.fn], site->inputs[0],
                     site->inputs[1]);
}

static enum xnn_status define_affine(const lw_xnn_site *site) {
  uint32_t product;
  LW_XNN_TRY(lw_xnn_temporary(site, site->type, &product));
  LW_XNN_TRY(xnn_define_binary(site->subgraph, xnn_binary_multiply, NULL, site->inputs[0],
                               site->inputs[1], product, 0));
  return define_last(site, xnn_binary_add, product, site->inputs[2]);
}

static const char *take_arithmetic(const lw_offer *offer, lw_claim *claim, const char *fp16_flaw) {
  const char *reason = lw_xnn_choose_kernel(offer, claim, fp16_flaw);
  for (int32_t i = 1; !reason && i < offer->node->input_count; i++)
    reason = lw_xnn_add_input(offer, claim, offer->node->inputs[i]);
  lw_xnn_job_of(claim)->clamps = true;
  return reason ? reason : lw_xnn_cover_epilogue(offer, claim);
}

static bool within(float ratio, float least) { return ratio >= least && ratio < 0x1p8F; }

static const char *check_int8_binary(const lw_xnn_job *job, lw_binary fn) {
  if (fn != LW_BINARY_ADD && fn != LW_BINARY_SUB && fn != LW_BINARY_MUL)
    return "XNNPACK has no such function on int8";
  const float a = lw_xnn_scale(&job->inputs[0]) / lw_xnn_scale(&job->output);
  const float b = lw_xnn_scale(&job->inputs[1]) / lw_xnn_scale(&job->output);
  const bool fits = fn == LW_BINARY_MUL ? within(a * lw_xnn_scale(&job->inputs[1]), 0x1p-16F)
                                        : within(a, 0x1p-10F) && within(b, 0x1p-10F);
  return fits ? NULL : "the scales are too far apart for XNNPACK's int8 kernel";
}

const char *lw_xnn_claim_binary(const lw_offer *offer, lw_claim *claim) {
  lw_xnn_job *job = lw_xnn_job_of(claim);
  const lw_node *node = offer->node;
  if (!binary_operators[node->attrs.fn] && node->attrs.fn != LW_BINARY_ADD)
    return "XNNPACK has no such function";
  job->define = define_binary;
  const bool mixed =
      lw_dtype_of(offer->graph, node->inputs[0]) != lw_dtype_of(offer->graph, node->inputs[1]);
  const char *reason =
      take_arithmetic(offer, claim, mixed ? "XNNPACK would round the fp32 operand to fp16" : NULL);
  return reason || job->dtype != LW_I8 ? reason : check_int8_binary(job, node->attrs.fn);
}

const char *lw_xnn_claim_affine(const lw_offer *offer, lw_claim *claim) {
  lw_xnn_job_of(claim)->define = define_affine;
  return take_arithmetic(offer, claim, "XNNPACK would round the scale to fp16");
}
