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

static bool is_padded(const lw_xnn_window *window) {
  return window->before[0] || window->before[1] || window->after[0] || window->after[1];
}

// A strided, transposed convolution is run phase by phase, each from its own first pixel. XNNPACK
// writes out of bounds if the result ends before one of those.
static bool may_end_before_a_phase(const lw_graph *graph, const lw_node *node,
                                   const lw_xnn_window *w) {
  const lw_type *x = lw_type_of(graph, node->inputs[0]);
  for (int32_t axis = 1; node->attrs.window.transposed && axis < x->rank - 1; axis++) {
    const int32_t side = axis + 3 - x->rank;
    const int64_t stride = w->stride[side];
    const int64_t pixels = LW_MIN(LW_MAX(lw_size_min(&graph->sizes, x->dims[axis]), 1), INT32_MAX);
    const int64_t least = (pixels - 1) * stride + (int64_t)(w->size[side] - 1) * w->dilation[side] +
                          1 + w->extra[side] - w->before[side] - w->after[side];
    if (stride <= w->size[side] && LW_MAX(least, 1) < stride - 1) return true;
  }
  return false;
}

const char *lw_xnn_take_window(const lw_offer *offer, lw_claim *claim) {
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
  if (may_end_before_a_phase(offer->graph, node, &w))
    return "XNNPACK's transposed convolution fails on a result shorter than its stride";
  // Only a subgraph's own inputs can be given another shape without a copy.
  lw_xnn_job_of(claim)->lifted = x->rank == 3;
  claim->joins &= x->rank == 4;
  return NULL;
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

// Two of XNNPACK's special cases have only SSE kernels on x86-64.
static const char *check_conv_kernel(const lw_offer *offer) {
  if (lw_cpu_is_arm(&offer->target->cpu)) return NULL;
  const lw_window_attrs *attrs = &offer->node->attrs.window;
  const lw_type *filter = lw_type_of(offer->graph, offer->node->inputs[1]);
  if (attrs->transposed ? filter->dims[0] / attrs->groups < LW_XNN_LEAST_X86_CHANNELS
                        : lw_type_count(filter) == attrs->groups)
    return "on x86-64, XNNPACK's kernel for so few channels turns NaN into a number";
  return lw_xnn_check_clamp(offer);
}

// Its depthwise kernels have 3, 4, 9 or 25 taps. A smaller window is made up to one of those with
// pixels from outside it, times zero, which turns an infinity there into NaN.
static bool reads_outside_window(const lw_graph *graph, const lw_node *node) {
  const lw_type *filter = lw_type_of(graph, node->inputs[1]);
  const int64_t groups = node->attrs.window.groups, taps = lw_type_count(filter) / groups;
  const bool depthwise = lw_dim_from_end(filter, 1) == 1 && filter->dims[0] == groups;
  return depthwise && !node->attrs.window.transposed && taps < 25 && taps != 3 && taps != 4 &&
         taps != 9;
}

const char *lw_xnn_claim_conv(const lw_offer *offer, lw_claim *claim) {
  const char *reason = lw_xnn_choose_precision(offer, claim, lw_xnn_fp16_clamp_flaw(offer));
  if (!reason) reason = lw_xnn_take_float_weights(offer, claim);
  if (!reason) reason = lw_xnn_take_window(offer, claim);
  if (!reason) reason = check_conv_kernel(offer);
  if (reason) return reason;
  if (reads_outside_window(offer->graph, offer->node))
    return "XNNPACK's depthwise kernel would spread NaN beyond a window of this size";
  lw_xnn_job *job = lw_xnn_job_of(claim);
  job->weights.format = LW_XNN_F32; // the only floats that XNNPACK takes here; it narrows them
  job->define = define_conv;
  lw_xnn_add_input(claim, offer->node->inputs[0]);
  lw_xnn_cover_clamp(offer, claim);
  claim->kernel = LW_XNN_KERNEL(offer, claim, "conv");
  return NULL;
}

const char *lw_xnn_claim_int8_conv(const lw_offer *offer, lw_claim *claim) {
  const char *reason = lw_xnn_add_codes(offer, claim, offer->node->inputs[0]);
  if (!reason) reason = lw_xnn_cover_quantize(offer, claim, true);
  if (!reason) reason = lw_xnn_take_quantized_weights(offer, claim);
  lw_xnn_job_of(claim)->define = define_conv;
  claim->kernel = "conv.qs8";
  return reason ? reason : lw_xnn_take_window(offer, claim);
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

static const char *check_average(const lw_offer *offer, const lw_xnn_window *w) {
  const lw_window_attrs *attrs = &offer->node->attrs.window;
  if (attrs->divisor) return "XNNPACK's average takes no divisor";
  if (!is_padded(w)) return NULL;
  if (attrs->count_padding) return "XNNPACK's average cannot count padding";
  // It lays out the rows that touch the top, one that touches neither edge, then the bottom's.
  const lw_type *y = lw_type_of(offer->graph, offer->node->outputs[0]);
  const size_t edges =
      lw_divide_up(w->before[0], w->stride[0]) + lw_divide_up(w->after[0], w->stride[0]);
  if (y->rank == 4 && edges && lw_size_min(&offer->graph->sizes, y->dims[1]) <= (int64_t)edges)
    return "XNNPACK's padded average is wrong for so low an image";
  return NULL;
}

static const char *take_pool(const lw_offer *offer, lw_claim *claim) {
  const int32_t fn = offer->node->attrs.fn;
  if (fn == LW_POOL_ARGMAX) return "XNNPACK gives positions only within a window";
  const char *reason = lw_xnn_take_window(offer, claim);
  if (reason) return reason;
  if (!lw_size_is_fixed(lw_dim_from_end(lw_type_of(offer->graph, offer->node->inputs[0]), 1)))
    return "XNNPACK's pooling needs a fixed number of channels";
  lw_xnn_job_of(claim)->define = define_pool;
  const lw_xnn_window w = lw_xnn_window_of(offer->graph, offer->node);
  if (w.size[0] * w.size[1] == 1 || w.stride[0] > w.size[0] || w.stride[1] > w.size[1])
    return "XNNPACK's pooling needs windows of several pixels, with no gaps between them";
  if ((w.dilation[0] | w.dilation[1]) > 1 && (fn == LW_POOL_AVERAGE || is_padded(&w)))
    return "XNNPACK dilates only a maximum without padding";
  return fn == LW_POOL_AVERAGE ? check_average(offer, &w) : NULL;
}

const char *lw_xnn_claim_pool(const lw_offer *offer, lw_claim *claim) {
  const bool average = offer->node->attrs.fn == LW_POOL_AVERAGE;
  const char *reason = take_pool(offer, claim);
  if (!reason && !lw_cpu_is_arm(&offer->target->cpu))
    reason = "on x86-64, XNNPACK's pooling drops NaN";
  if (!reason && average) reason = lw_xnn_check_average(offer);
  if (!reason)
    reason = lw_xnn_choose_precision(
        offer, claim, average ? "XNNPACK would sum in fp16" : lw_xnn_fp16_flaw(offer));
  if (reason) return reason;
  lw_xnn_add_input(claim, offer->node->inputs[0]);
  lw_xnn_cover_clamp(offer, claim);
  claim->kernel = LW_XNN_KERNEL(offer, claim, "pool");
  return NULL;
}

const char *lw_xnn_claim_int8_pool(const lw_offer *offer, lw_claim *claim) {
  if (offer->node->attrs.fn != LW_POOL_MAX) return "XNNPACK pools int8 only by its maximum";
  const char *reason = take_pool(offer, claim);
  if (!reason) reason = lw_xnn_add_codes(offer, claim, offer->node->inputs[0]);
  if (!reason) reason = lw_xnn_cover_quantize(offer, claim, true);
  if (reason) return reason;
  const lw_xnn_job *job = lw_xnn_job_of(claim);
  claim->kernel = "pool.qs8";
  const bool same =
      job->inputs[0].scale == job->output.scale && job->inputs[0].zero == job->output.zero;
  return same ? NULL : "XNNPACK's int8 pooling cannot change the scale";
}
