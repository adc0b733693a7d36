// Which weights of a linear layer or a convolution XNNPACK can pack.
#include "backend/xnnpack/claim.h"
#include "backend/xnnpack/staging.h"
#include "graph/coding.h"
#include "graph/quantized.h"

// An int32 accumulator holds this many int8 products, and a bias below the limit.
enum { MAX_INT8_DEPTH = 1 << 15, MAX_INT8_BIAS = 1 << 29 };

// A graph without its data gets the benefit of the doubt.
static bool is_only_explained(const lw_graph *graph, const lw_xnn_job *job) {
  return lw_info(graph, job->weights.sources[LW_XNN_FILTER])->constant->residence == LW_ABSENT;
}

static const char *take_filter_and_bias(const lw_offer *offer, lw_claim *claim, lw_value filter) {
  const lw_graph *graph = offer->graph;
  lw_xnn_weights *weights = &lw_xnn_job_of(claim)->weights;
  if (lw_type_count(lw_type_of(graph, filter)) > INT32_MAX / 8)
    return "the weights are too many for XNNPACK";
  for (size_t i = 0; i < LW_XNN_SOURCE_COUNT; i++) weights->sources[i] = LW_NO_VALUE;
  weights->sources[LW_XNN_FILTER] = filter;
  weights->levels = 1;

  lw_constant_bias bias;
  if (!lw_match_constant_bias(graph, offer->node->inputs[2], &bias))
    return "XNNPACK needs a constant bias";
  lw_claim_see_through(claim, bias.dequantize);
  weights->sources[LW_XNN_BIAS] = bias.values;
  weights->sources[LW_XNN_BIAS_SCALE] = bias.scale;
  return NULL;
}

// Only into fp16 weights that are packed as fp32, and so not rounded to fp16 again. Export has
// already folded into fp32 weights whatever is safe to fold.
bool lw_xnn_can_fold(const lw_graph *graph, const lw_xnn_job *job, const lw_node *affine) {
  if (job->weights.format != LW_XNN_F32 || job->dtype == lw_dtype_of(graph, job->output.value) ||
      !lw_is_channel_affine(graph, affine))
    return false;
  if (is_only_explained(graph, job)) return true;
  const void *gains;
  if (lw_graph_acquire(graph, affine->inputs[1], &gains, NULL) != LW_OK) return false;
  bool fit = true; // fp32 holds the product of each gain with any fp16 weight and input
  for (int64_t i = lw_type_count(lw_type_of(graph, affine->inputs[1])); fit && i-- > 0;) {
    const float gain = fabsf(((const float *)gains)[i]);
    fit = gain == 0 || (gain >= 0x1p-60F && gain <= 0x1p60F);
  }
  lw_graph_release(graph, affine->inputs[1], gains);
  return fit;
}

static const char *choose_format(const lw_graph *graph, const lw_node *dequantize,
                                 lw_xnn_job *job) {
  const lw_type *values = lw_type_of(graph, dequantize->inputs[0]);
  const lw_type *scales = lw_type_of(graph, dequantize->inputs[1]);
  if (values->dtype != LW_I8 && values->dtype != LW_I4) return "XNNPACK has no such weight format";
  if (dequantize->inputs[2] != LW_NO_VALUE) return "XNNPACK's weights have no zero points";
  const int64_t depth = lw_type_count(values) / values->dims[0];
  const int64_t groups = lw_type_count(scales) / scales->dims[0];
  if (depth > MAX_INT8_DEPTH) return "XNNPACK's accumulators would overflow";
  if (scales->dims[0] != values->dims[0] && lw_type_count(scales) != 1)
    return "XNNPACK needs scales for each output channel, or one for all";
  // The int8 kernels have no 4-bit form, and the 4-bit ones fail on an odd depth.
  const bool int4 = values->dtype == LW_I4 && job->dtype != LW_I8 && depth % 2 == 0;
  job->weights.format = !int4 ? LW_XNN_QC8W : groups == 1 ? LW_XNN_QC4W : LW_XNN_QB4W;
  if (groups == 1) return NULL;
  const int64_t group = dequantize->attrs.quantize.block.at[1];
  if (!int4 || group % XNN_MIN_BLOCKSIZE || group * groups != depth)
    return "XNNPACK's groups are of int4, and a multiple of 32 that divides the depth";
  return NULL;
}

static const char *check_values(const lw_xnn_sources *sources) {
  for (size_t i = 0; i < sources->at[LW_XNN_FILTER_SCALE].count; i++) {
    const float scale = lw_xnn_filter_scale(sources, i);
    if (!isnormal(scale) || scale < 0 || scale > 0x1p60F)
      return "XNNPACK needs scales that are positive and normal";
  }
  const lw_xnn_job *job = sources->job;
  for (size_t i = 0; i < sources->channels; i++)
    if (isnan(lw_xnn_bias(sources, i))) return "XNNPACK would turn a bias of NaN into a number";
  for (size_t i = 0; job->weights.scales_bias && i < sources->channels; i++)
    if (!(fabs(lw_xnn_bias(sources, i)) < 0x1p100)) return "XNNPACK's bias would overflow";
  for (size_t i = 0; job->dtype == LW_I8 && i < sources->channels; i++) {
    // The bias is rounded to the accumulator's scale, which must be no coarser than the result's.
    if (job->inputs[0].scale * lw_xnn_filter_scale(sources, i) > job->output.scale ||
        !(fabs(lw_xnn_bias(sources, i)) < MAX_INT8_BIAS))
      return "the scales and the bias are too far apart for XNNPACK's int8 kernel";
  }
  return NULL;
}

static const char *check_scales(const lw_graph *graph, const lw_xnn_job *job) {
  if (is_only_explained(graph, job)) return NULL;
  lw_xnn_sources sources;
  const char *reason = lw_xnn_borrow(graph, job, LW_XNN_FILTER_SCALE, &sources, NULL) == LW_OK
                           ? check_values(&sources)
                           : "the weights' scales could not be read";
  lw_xnn_return(graph, &sources);
  return reason;
}

const char *lw_xnn_take_weights(const lw_offer *offer, lw_claim *claim, bool clamps) {
  const lw_graph *graph = offer->graph;
  lw_xnn_job *job = lw_xnn_job_of(claim);
  const lw_node *dequantize = lw_dequantized_constant(graph, offer->node->inputs[1]);
  const lw_value filter = dequantize ? dequantize->inputs[0] : offer->node->inputs[1];
  if (!lw_is_constant(graph, filter)) return "XNNPACK needs constant weights";
  // A convolution takes only fp32 weights, and downcasts them for itself.
  const bool fp16 = job->dtype == LW_F16 && offer->node->op == LW_OP_LINEAR;
  job->weights.format = fp16 ? LW_XNN_F16 : LW_XNN_F32;
  const char *reason = dequantize ? choose_format(graph, dequantize, job) : NULL;
  if (!reason) reason = take_filter_and_bias(offer, claim, filter);
  if (!reason) reason = lw_xnn_cover_epilogue(offer, claim, clamps);
  if (reason || !dequantize) return reason;
  lw_claim_see_through(claim, dequantize);
  job->weights.sources[LW_XNN_FILTER_SCALE] = dequantize->inputs[1];
  job->weights.levels = dequantize->attrs.quantize.levels;
  return check_scales(graph, job);
}
