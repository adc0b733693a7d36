// Convolutions.
#include "simd/conv/conv.h"

#include <math.h>

#include "backend/simd/engine.h"
#include "backend/simd/gemm.h"
#include "simd/conv/depthwise.h"

// The kernels copy the padded input, and run each phase of a transposed convolution on its own.
enum { MAX_PADDING = 1 << 20, MAX_WINDOW = 1 << 24, MAX_PHASES = 1 << 12 };

typedef struct state {
  lw_convolution conv;
  const lw_conv_method *method;
  lw_conv_set barred;
  float slope;
} state;

static bool is_depthwise(const lw_graph *graph, const lw_node *node, lw_dtype staged) {
  const lw_type *weight = lw_type_of(graph, node->inputs[1]);
  const size_t groups = (size_t)node->attrs.window.groups;
  const size_t channels = (size_t)lw_dim_from_end(weight, 1),
               columns = (size_t)weight->dims[0] / groups;
  return lw_suits_depthwise(groups, channels, columns) && (staged != LW_I8 || columns == 1);
}

// What is joined is judged by its first part.
static bool is_rectified(const lw_graph *graph, lw_value value) {
  const lw_node *node = lw_info(graph, value)->producer;
  while (node && node->op == LW_OP_CONCAT) node = lw_info(graph, node->inputs[0])->producer;
  return node && node->op == LW_OP_UNARY && node->attrs.fn == LW_UNARY_CLAMP &&
         node->attrs.unary.alpha == 0;
}

static void describe(const lw_graph *graph, const lw_node *node, const lw_tensor *input,
                     const lw_tensor *output, lw_convolution *conv) {
  const lw_window_attrs *window = &node->attrs.window;
  conv->dtype = input->dtype;
  conv->images = (size_t)input->dims[0];
  conv->channels = (size_t)input->dims[input->rank - 1];
  conv->groups = (size_t)window->groups;
  conv->image_stride = input->strides[0];
  conv->transposed = window->transposed;
  conv->rectified = is_rectified(graph, node->inputs[0]);
  for (int32_t i = 0; i < LW_MAX_SPATIAL; i++) {
    const int32_t own = i - (LW_MAX_SPATIAL - window->stride.count);
    conv->axes[i] = (lw_conv_axis){.input = 1, .output = 1, .taps = 1, .stride = 1, .dilation = 1};
    if (own < 0) continue;
    conv->axes[i] = (lw_conv_axis){.input = input->dims[own + 1],
                                   .output = output->dims[own + 1],
                                   .taps = lw_type_of(graph, node->inputs[1])->dims[own + 1],
                                   .stride = window->stride.at[own],
                                   .dilation = window->dilation.at[own],
                                   .before = window->before.at[own],
                                   .input_stride = input->strides[own + 1]};
  }
}

// The value's largest shape, as far as that bears on the choice of a method.
static lw_tensor largest_shape(const lw_graph *graph, lw_value value) {
  const lw_type *type = lw_type_of(graph, value);
  lw_tensor shape = {.dtype = type->dtype, .rank = type->rank};
  for (int32_t axis = 0; axis < type->rank; axis++) {
    const lw_size dim = type->dims[axis];
    shape.dims[axis] = lw_size_is_fixed(dim) ? dim : LW_MIN(lw_size_max(&graph->sizes, dim), 1024);
  }
  return shape;
}

static void describe_largest(const lw_graph *graph, const lw_node *node, lw_convolution *conv) {
  const lw_tensor input = largest_shape(graph, node->inputs[0]),
                  output = largest_shape(graph, node->outputs[0]);
  describe(graph, node, &input, &output, conv);
}

static lw_conv_set tiled_methods(void) {
  lw_conv_set set = 0;
  for (size_t i = 0; lw_conv_methods[i]; i++)
    if (lw_conv_methods[i]->rounds_by_tiles) set |= (lw_conv_set)1 << i;
  return set;
}

// A method that examines the weights runs only if `explain` names it, and they allow it.
static void bar_methods(lw_step *step, state *s) {
  describe_largest(step->env->graph, lw_step_node(step), &s->conv);
  s->barred = 0;
  for (size_t i = 0; lw_conv_methods[i]; i++)
    if (lw_conv_methods[i]->suits_weights) s->barred |= (lw_conv_set)1 << i;
  for (size_t i = 0; lw_conv_methods[i]; i++) {
    const lw_conv_method *method = lw_conv_methods[i];
    if (!method->suits_weights || method->name != step->claim->method || !method->applies(&s->conv))
      continue;
    if (method->suits_weights(&s->conv))
      s->barred &= ~((lw_conv_set)1 << i);
    else
      step->method = lw_cheapest_conv_method(&s->conv, s->barred)->name;
  }
}

static lw_status prepare(lw_step *step, lw_error *error) {
  const lw_graph *graph = step->env->graph;
  const lw_node *node = lw_step_node(step);
  const lw_layer layer = lw_match_layer(graph, &step->env->target, node);
  state *s = step->state;
  s->conv.depthwise = is_depthwise(graph, node, layer.a_dtype);
  const size_t groups = s->conv.depthwise ? 1 : (size_t)node->attrs.window.groups;
  s->conv.cpu = &step->env->target.cpu;
  s->conv.quant = layer.a.quant;
  LW_TRY(lw_prepare_weights(step, &layer, groups, &s->conv.weights, error));
  bar_methods(step, s);
  const lw_node *before = lw_made_by(graph, node->inputs[0], LW_OP_UNARY);
  if (before && before->inputs[0] == lw_gemm_detail_of(step)->input) {
    s->slope = (float)before->attrs.unary.alpha;
    s->conv.slope = &s->slope;
  }
  return lw_prepare_epilogue(step, &layer, lw_gemm_detail_of(step)->projections.at,
                             &s->conv.epilogue, error);
}

static lw_status reshape(lw_step *step, lw_error *error) {
  (void)error;
  const lw_node *node = lw_step_node(step);
  const lw_tensor *input = lw_step_tensor(step, lw_gemm_detail_of(step)->input);
  const lw_tensor *output = lw_step_tensor(step, node->outputs[0]);
  state *s = step->state;
  s->conv.pool = step->env->pool;
  describe(step->env->graph, node, input, output, &s->conv);
  s->method = lw_cheapest_conv_method(&s->conv, s->barred);
  step->scratch_bytes = s->method->scratch_bytes(&s->conv);
  const lw_tensor *pixels = s->conv.transposed ? input : output;
  step->flops = 2 * (uint64_t)lw_tensor_span(pixels, 0, pixels->rank - 1) *
                lw_tensor_count(lw_step_tensor(step, node->inputs[1]));
  return LW_OK;
}

static lw_status run(lw_step *step, lw_error *error) {
  (void)error;
  const lw_gemm_detail *detail = lw_gemm_detail_of(step);
  state *s = step->state;
  s->conv.input = lw_step_tensor(step, detail->input)->data;
  if (!s->conv.weights.kernel)
    s->conv.weights.data = lw_step_tensor(step, lw_step_node(step)->inputs[1])->data;
  lw_bind_epilogue(step, detail->projections.at, &s->conv.epilogue);
  s->method->run(&s->conv, step->scratch);
  return LW_OK;
}

static const char *refusal(const lw_graph *graph, const lw_node *node) {
  const lw_type *weight = lw_type_of(graph, node->inputs[1]);
  const lw_window_attrs *window = &node->attrs.window;
  if (lw_type_count(weight) <= 0) return "the weight is empty, or its shape varies";
  double padding = 1, extent = 1, phases = 1;
  for (int32_t i = 0; i < window->stride.count; i++) {
    const double reach = (double)(weight->dims[i + 1] - 1) * (double)window->dilation.at[i];
    padding *= 1 + fabs((double)window->before.at[i]) + fabs((double)window->after.at[i]) +
               (window->transposed ? 2 * reach / (double)window->stride.at[i] : 0);
    extent *= 1 + reach;
    phases *= window->transposed ? (double)window->stride.at[i] : 1;
  }
  if (padding > MAX_PADDING || extent > MAX_WINDOW)
    return "the padding or the window is too large to copy";
  return phases > MAX_PHASES ? "the transposed stride is too large" : NULL;
}

static const lw_conv_method *likely_method(const lw_offer *offer, const lw_layer *layer) {
  const lw_graph *graph = offer->graph;
  const lw_node *node = offer->node;
  const lw_gemm_shape shape = lw_largest_gemm(graph, node);
  // The target's own kernel may not be in this build.
  const lw_gemm_kernel kernel = {.a = layer->a_dtype};
  lw_convolution conv = {.cpu = &offer->target->cpu,
                         .depthwise = is_depthwise(graph, node, layer->a_dtype),
                         .weights = {layer->packs ? &kernel : NULL, .n = shape.n, .k = shape.k}};
  conv.weights.dtype = lw_dtype_of(graph, layer->b.source);
  describe_largest(graph, node, &conv);
  if (conv.depthwise) conv.weights.n *= conv.groups;
  const bool may_tile = offer->target->winograd && !lw_is_decisive(offer, node->outputs[0]);
  return lw_cheapest_conv_method(&conv, may_tile ? 0 : tiled_methods());
}

const char *lw_simd_claim_conv(const lw_offer *offer, lw_claim *claim) {
  static const lw_runner runner = {sizeof(state), prepare, reshape, run, NULL};
  const lw_node *node = offer->node;
  const char *reason = refusal(offer->graph, node);
  if (reason) return reason;
  lw_layer layer = lw_match_layer(offer->graph, offer->target, node);
  const lw_conv_method *method = likely_method(offer, &layer);
  // That method's transform of the input can apply the activation at no cost.
  const lw_node *before = lw_match_prologue(offer, LW_UNARY_LEAKY_RELU);
  if (before && method == &lw_conv_winograd_1d &&
      lw_dtype_of(offer->graph, before->inputs[0]) == LW_F32) {
    lw_claim_see_through(claim, before);
    layer.a = lw_unquantized(before->inputs[0]);
  }
  reason = lw_claim_gemm(offer, claim, &layer, NULL,
                         layer.a_dtype == LW_F32 || layer.converted ? LW_NEED_ROWS : LW_NEED_DENSE);
  if (reason) return reason;
  if (!layer.packs) lw_claim_read(claim, node->inputs[1], LW_NEED_DENSE);
  const bool depthwise = is_depthwise(offer->graph, node, layer.a_dtype);
  claim->runner = &runner;
  claim->kernel = depthwise ? "depthwise" : "conv";
  claim->method = method->name;
  if (method->suits_weights) claim->tier = lw_float_tier(&offer->target->cpu);
  if (depthwise && !lw_is_static(&layer)) claim->tier = lw_depthwise_tier(&offer->target->cpu);
  return NULL;
}
