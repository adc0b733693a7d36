// Convolution and pooling.
#include "backend/xnnpack/claim.h"

// XNNPACK multiplies a window's measures in 32 bits.
enum { MAX_MEASURE = 1 << 12 };

lw_xnn_window lw_xnn_window_of(const lw_graph *graph, const lw_node *node) {
  const lw_window_attrs *attrs = &node->attrs.window;
  const lw_type *x = lw_type_of(graph, node->inputs[0]);
  lw_xnn_window window = {.size = {1, 1}, .stride = {1, 1}, .dilation = {1, 1}};
  for (int32_t i = 0; i < x->rank - 2; i++) {
    const int32_t side = i + 4 - x->rank;
    const int64_t size = node->op == LW_OP_POOL ? attrs->window.at[i]
                                                : lw_type_of(graph, node->inputs[1])->dims[i + 1];
    int64_t after = attrs->after.at[i];
    if (attrs->ceil) { // a partial last window is a whole one over more padding
      const int64_t last = lw_type_of(graph, node->outputs[0])->dims[i + 1] - 1;
      const int64_t end = last * attrs->stride.at[i] + (size - 1) * attrs->dilation.at[i] + 1;
      after = LW_MAX(end - attrs->before.at[i] - x->dims[i + 1], 0);
    }
    window.size[side] = (uint32_t)size;
    window.stride[side] = (uint32_t)attrs->stride.at[i];
    window.dilation[side] = (uint32_t)attrs->dilation.at[i];
    window.before[side] = (uint32_t)attrs->before.at[i];
    window.after[side] = (uint32_t)LW_MAX(after, 0);
    window.extra[side] = (uint32_t)LW_MAX(-after, 0);
  }
  return window;
}

// Checks what convolution and pooling have in common, and lifts an image that needs it.
static const char *take_window(const lw_offer *offer, lw_claim *claim) {
  const lw_node *node = offer->node;
  const lw_type *x = lw_type_of(offer->graph, node->inputs[0]);
  if (x->rank > 4) return "XNNPACK has no three-dimensional windows";
  for (int32_t axis = 1; node->attrs.window.ceil && axis < x->rank - 1; axis++)
    if (!lw_size_is_fixed(x->dims[axis])) return "XNNPACK cannot round a varying size up";
  const lw_xnn_window w = lw_xnn_window_of(offer->graph, node);
  for (int side = 0; side < 2; side++) {
    if ((w.size[side] | w.stride[side] | w.dilation[side] | w.before[side] | w.after[side]) >=
        MAX_MEASURE)
      return "the window is too large for XNNPACK";
    if (w.extra[side] >= w.stride[side]) return "XNNPACK needs less output padding than the stride";
  }
  // Only a subgraph's own inputs can be given another shape without a copy.
  lw_xnn_job_of(claim)->lifted = x->rank == 3;
  claim->joins &= x->rank == 4;
  lw_xnn_job_of(claim)->clamps = true;
  return lw_xnn_choose_kernel(offer, claim, NULL);
}

static enum xnn_status define_conv(const lw_xnn_site *site) {
  const lw_xnn_window w = lw_xnn_window_of(site->graph, site->node);
  const lw_type *filter = lw_type_of(site->graph, site->node->inputs[1]);
  const uint32_t groups = (uint32_t)site->node->attrs.window.groups;
  const size_t inputs = (size_t)lw_dim_from_end(filter, 1);
  const size_t outputs = (size_t)filter->dims[0] / groups;
  if (site->node->attrs.window.transposed)
    return xnn_define_deconvolution_2d(site->subgraph, w.before[0], w.after[1], w.after[0],
                                       w.before[1], w.extra[0], w.extra[1], w.size[0], w.size[1],
                                       w.stride[0], w.stride[1], w.dilation[0], w.dilation[1],
                                       groups, inputs, outputs, site->job->min, site->job->max,
                                       site->inputs[0], site->filter, site->bias, site->output, 0);
  return xnn_define_convolution_2d(
      site->subgraph, w.before[0], w.after[1], w.after[0], w.before[1], w.size[0], w.size[1],
      w.stride[0], w.stride[1], w.dilation[0], w.dilation[1], groups, inputs, outputs,
      site->job->min, site->job->max, site->inputs[0], site->filter, site->bias, site->output, 0);
}

const char *lw_xnn_claim_conv(const lw_offer *offer, lw_claim *claim) {
  lw_xnn_job *job = lw_xnn_job_of(claim);
  if (lw_match_quant(offer->graph, offer->node->inputs[1]).quant.kind) job->dtype = LW_I8;
  job->define = define_conv;
  const char *reason = take_window(offer, claim);
  return reason ? reason : lw_xnn_take_weights(offer, claim);
}

static enum xnn_status define_pool(const lw_xnn_site *site) {
  const lw_xnn_window w = lw_xnn_window_of(site->graph, site->node);
  if (site->node->attrs.fn == LW_POOL_MAX)
    return xnn_define_max_pooling_2d(site->subgraph, w.before[0], w.after[1], w.after[0],
                                     w.before[1], w.size[0], w.size[1], w.stride[0], w.stride[1],
                                     w.dilation[0], w.dilation[1], site->job->min, site->job->max,
                                     site->inputs[0], site->output, 0);
  return xnn_define_average_pooling_2d(
      site->subgraph, w.before[0], w.after[1], w.after[0], w.before[1], w.size[0], w.size[1],
      w.stride[0], w.stride[1], site->job->min, site->job->max, site->inputs[0], site->output, 0);
}

static const char *check_pool(const lw_offer *offer) {
  const lw_window_attrs *attrs = &offer->node->attrs.window;
  const bool average = offer->node->attrs.fn == LW_POOL_AVERAGE;
  const lw_xnn_window w = lw_xnn_window_of(offer->graph, offer->node);
  const bool padded = w.before[0] || w.before[1] || w.after[0] || w.after[1];
  if (!lw_size_is_fixed(lw_dim_from_end(lw_type_of(offer->graph, offer->node->inputs[0]), 1)))
    return "XNNPACK's pooling needs a fixed number of channels";
  if (w.size[0] * w.size[1] == 1 || w.stride[0] > w.size[0] || w.stride[1] > w.size[1])
    return "XNNPACK's pooling needs windows of several pixels, with no gaps between them";
  if ((w.dilation[0] | w.dilation[1]) > 1 && (average || padded))
    return "XNNPACK dilates only a maximum without padding";
  if (average && (attrs->divisor || (attrs->count_padding && padded)))
    return "XNNPACK's average takes no divisor, and cannot count padding";
  return NULL;
}

const char *lw_xnn_claim_pool(const lw_offer *offer, lw_claim *claim) {
  lw_xnn_job *job = lw_xnn_job_of(claim);
  const int32_t fn = offer->node->attrs.fn;
  if (fn == LW_POOL_ARGMAX) return "XNNPACK gives positions only within a window";
  if (job->dtype == LW_I8 && fn != LW_POOL_MAX) return "XNNPACK pools int8 only by its maximum";
  job->define = define_pool;
  const char *reason = take_window(offer, claim);
  if (!reason) reason = check_pool(offer);
  if (!reason) reason = lw_xnn_cover_epilogue(offer, claim);
  if (reason || lw_xnn_same_scale(&job->inputs[0], &job->output)) return reason;
  return "XNNPACK's int8 pooling cannot change the scale";
}
