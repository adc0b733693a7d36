// Which weights of a linear layer or a convolution XNNPACK can pack.
#include "backend/xnnpack/claim.h"
#include "backend/xnnpack/staging.h"

// An int32 accumulator holds this many int8 products, and a bias below the limit.
enum { MAX_INT8_DEPTH = 1 << 15, MAX_INT8_BIAS = 1 << 29 };

static const char *choose_format(const lw_graph *graph, const lw_quantized *filter,
                                 lw_xnn_job *job) {
  const lw_type *values = lw_type_of(graph, filter->source);
  const lw_type *scales = lw_type_of(graph, filter->scale);
  if (values->dtype != LW_I8 && values->dtype != LW_I4) return "XNNPACK has no such weight format";
  if (filter->quant.has_zero) return "XNNPACK's weights have no zero points";
  const int64_t depth = lw_type_count(values) / values->dims[0];
  const int64_t groups = lw_type_count(scales) / scales->dims[0];
  if (depth > MAX_INT8_DEPTH) return "XNNPACK's accumulators would overflow";
  if (scales->dims[0] != values->dims[0] && lw_type_count(scales) != 1)
    return "XNNPACK needs scales for each output channel, or one for all";
  // The int8 kernels have no 4-bit form, and the 4-bit ones fail on an odd depth.
  const bool int4 = values->dtype == LW_I4 && job->dtype != LW_I8 && depth % 2 == 0;
  job->weights.format = !int4 ? LW_XNN_QC8W : groups == 1 ? LW_XNN_QC4W : LW_XNN_QB4W;
  if (groups == 1) return NULL;
  const int64_t group = (int64_t)filter->quant.group;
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
    if (lw_xnn_scale(&job->inputs[0]) * lw_xnn_filter_scale(sources, i) >
            lw_xnn_scale(&job->output) ||
        !(fabs(lw_xnn_bias(sources, i)) < MAX_INT8_BIAS))
      return "the scales and the bias are too far apart for XNNPACK's int8 kernel";
  }
  return NULL;
}

const char *lw_xnn_take_weights(const lw_offer *offer, lw_claim *claim) {
  const lw_graph *graph = offer->graph;
  const lw_node *node = offer->node;
  lw_xnn_job *job = lw_xnn_job_of(claim);
  lw_quantized filter, bias;
  const bool quantized = lw_match_quant_constant(graph, node->inputs[1], &filter);
  if (!quantized && !lw_is_constant(graph, node->inputs[1]))
    return "XNNPACK needs constant weights";
  if (!lw_match_bias(graph, node->inputs[2], &bias)) return "XNNPACK needs a constant bias";
  if (lw_type_count(lw_type_of(graph, filter.source)) > INT32_MAX / 8)
    return "the weights are too many for XNNPACK";
  lw_claim_see_through(claim, bias.dequantize);
  lw_claim_see_through(claim, filter.dequantize);
  // A convolution takes only fp32 weights, and downcasts them for itself.
  job->weights.format = job->dtype == LW_F16 && node->op == LW_OP_LINEAR ? LW_XNN_F16 : LW_XNN_F32;
  job->weights.sources[LW_XNN_FILTER] = filter.source;
  job->weights.sources[LW_XNN_FILTER_SCALE] = filter.scale;
  job->weights.sources[LW_XNN_BIAS] = bias.source;
  job->weights.sources[LW_XNN_BIAS_SCALE] = bias.scale;
  job->weights.levels = quantized ? filter.quant.levels : 1;
  const char *reason = quantized ? choose_format(graph, &filter, job) : NULL;
  if (!reason) reason = lw_xnn_cover_epilogue(offer, claim);
  if (reason || !quantized || lw_xnn_is_only_explained(graph, job)) return reason;
  lw_xnn_sources sources;
  const bool read = lw_xnn_borrow(graph, job, LW_XNN_FILTER_SCALE, &sources, NULL) == LW_OK;
  reason = read ? check_values(&sources) : "the weights' scales could not be read";
  lw_xnn_return(graph, &sources);
  return reason;
}
