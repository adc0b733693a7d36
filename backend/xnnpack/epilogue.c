// What XNNPACK's kernels can do to their result: a folded batch norm, a clamp and requantization.
#include "partitioner/epilogue.h"
#include "backend/xnnpack/claim.h"
#include "base/quantized_values.h"

// The fp16 kernels need bounds that differ in fp16.
bool lw_xnn_bounds_fit(const lw_node *clamp) {
  return lw_rounded_as(LW_F16, clamp->attrs.unary.alpha) <
         lw_rounded_as(LW_F16, clamp->attrs.unary.beta);
}

// Only into fp16 weights that are packed as fp32, and so not rounded to fp16 again. Export has
// already folded into fp32 weights whatever is safe to fold.
static bool can_fold(const lw_graph *graph, const lw_xnn_job *job, const lw_node *affine) {
  if (job->weights.format != LW_XNN_F32 || job->dtype == lw_dtype_of(graph, job->output.value) ||
      !lw_is_channel_affine(graph, affine))
    return false;
  const void *gains;
  if (lw_xnn_is_only_explained(graph, job)) return true;
  if (lw_graph_acquire(graph, affine->inputs[1], &gains, NULL) != LW_OK) return false;
  bool fit = true; // fp32 holds the product of each gain with any fp16 weight and input
  for (int64_t i = lw_type_count(lw_type_of(graph, affine->inputs[1])); fit && i-- > 0;) {
    const float gain = fabsf(((const float *)gains)[i]);
    fit = gain == 0 || (gain >= 0x1p-60F && gain <= 0x1p60F);
  }
  lw_graph_release(graph, affine->inputs[1], gains);
  return fit;
}

static bool can_do(const lw_offer *offer, const lw_claim *claim, const lw_fusion *so_far,
                   lw_epilogue_role role, const lw_node *next) {
  (void)so_far;
  const lw_xnn_job *job = lw_xnn_job_of(claim);
  if (role == LW_SCALES) return can_fold(offer->graph, job, next);
  if (role != LW_ACTIVATES) return role == LW_QUANTIZES && job->dtype == LW_I8;
  lw_offer lone = *offer; // a kernel's clamp has the faults of a lone one
  lone.node = next;
  return job->clamps && next->attrs.fn == LW_UNARY_CLAMP && lw_xnn_bounds_fit(next) &&
         !lw_xnn_fault(&lone, job->dtype);
}

const char *lw_xnn_cover_epilogue(const lw_offer *offer, lw_claim *claim) {
  lw_xnn_job *job = lw_xnn_job_of(claim);
  const lw_fusion fusion = lw_cover_epilogue(offer, claim, can_do);
  job->output.value = fusion.output;
  job->weights.sources[LW_XNN_GAIN] = fusion.scale;
  job->weights.sources[LW_XNN_SHIFT] = fusion.shift;
  if (fusion.first.activation) lw_xnn_set_bounds(job, fusion.first.activation);
  if (job->dtype != LW_I8) return NULL;
  if (!fusion.first.quantize)
    return "XNNPACK's int8 kernels give only int8, but the result is needed as floats";
  return lw_xnn_take_quantize(offer->graph, job, fusion.first.quantize);
}
