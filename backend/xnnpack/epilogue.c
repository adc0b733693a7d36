// What XNNPACK's kernels can do to their result: a folded batch norm, a clamp and requantization.
#include "backend/xnnpack/claim.h"
#include "base/quantized_values.h"

bool lw_xnn_take_bounds(lw_xnn_job *job, const lw_node *clamp) {
  const double min = clamp->attrs.unary.alpha;
  const double max = clamp->attrs.unary.beta;
  // The fp16 kernels need bounds that differ in fp16.
  if (!(lw_rounded_as(LW_F16, min) < lw_rounded_as(LW_F16, max))) return false;
  job->min = (float)min;
  job->max = (float)max;
  return true;
}

// A kernel's clamp has the faults of a lone one.
static bool take_clamp(const lw_offer *offer, lw_xnn_job *job, const lw_node *node) {
  lw_offer lone = *offer;
  lone.node = node;
  return node->op == LW_OP_UNARY && node->attrs.fn == LW_UNARY_CLAMP &&
         !lw_xnn_fault(&lone, job->dtype) && lw_xnn_take_bounds(job, node);
}

static const lw_node *cover(const lw_offer *offer, lw_claim *claim, const lw_node *node) {
  lw_claim_cover(claim, node);
  lw_xnn_job_of(claim)->output.value = node->outputs[0];
  return lw_sole_user(offer, node->outputs[0]);
}

const char *lw_xnn_cover_epilogue(const lw_offer *offer, lw_claim *claim, bool clamps) {
  lw_xnn_job *job = lw_xnn_job_of(claim);
  const lw_node *next = lw_sole_user(offer, job->output.value);
  if (lw_xnn_can_fold(offer->graph, job, next)) {
    job->weights.sources[LW_XNN_GAIN] = next->inputs[1];
    job->weights.sources[LW_XNN_SHIFT] = next->inputs[2];
    next = cover(offer, claim, next);
  }
  if (clamps && next && take_clamp(offer, job, next)) next = cover(offer, claim, next);
  if (job->dtype != LW_I8) return NULL;
  if (!next || next->op != LW_OP_QUANTIZE || next->inputs[0] != job->output.value)
    return "XNNPACK's int8 kernels give only int8, but the result is needed as floats";
  lw_claim_cover(claim, next);
  const bool may_clamp = clamps || lw_xnn_is_clamped(job);
  const char *reason = lw_xnn_take_quantize(offer->graph, job, next);
  if (reason || may_clamp || !lw_xnn_is_clamped(job)) return reason;
  return "XNNPACK's kernel uses the whole range of int8";
}
