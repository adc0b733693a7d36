// Convolutions with float weights.
#include <math.h>

#include "backend/simd/engine.h"
#include "backend/simd/gemm.h"
#include "simd/conv/conv.h"

// The kernels copy the padded input, and run each phase of a transposed convolution on its own.
enum { MAX_PADDING = 1 << 20, MAX_WINDOW = 1 << 24, MAX_PHASES = 1 << 12 };

typedef struct detail {
  lw_fusion fusion;
  bool winograd; // unless the weights, or a call's shapes, speak against it
} detail;

typedef struct state {
  lw_convolution conv;
  const lw_conv_method *method;
  bool winograd; // likewise, now that the weights are known
} state;

static bool is_depthwise(const lw_graph *graph, const lw_node *node) {
  const lw_type *weight = lw_type_of(graph, node->inputs[1]);
  const size_t groups = (size_t)node->attrs.window.groups;
  return lw_suits_depthwise(groups, (size_t)lw_dim_from_end(weight, 1),
                            (size_t)weight->dims[0] / groups);
}

static bool uses_bf16_dot(const lw_cpu *cpu, const lw_graph *graph, const lw_node *node) {
  return !is_depthwise(graph, node) && lw_uses_bf16_dot(cpu, graph, node->inputs[1]);
}

static lw_status prepare(lw_step *step, lw_error *error) {
  const lw_graph *graph = step->env->graph;
  const lw_node *node = lw_step_node(step);
  const lw_value weight = node->inputs[1];
  const size_t groups = is_depthwise(graph, node) ? 1 : (size_t)node->attrs.window.groups;
  const lw_cpu *cpu = &step->env->target.cpu;
  state *s = step->state;
  lw_weights *weights = &s->conv.weights;
  if (!lw_is_constant(graph, weight)) {
    *weights = (lw_weights){lw_weight_matrix(graph, weight, groups), .expand = lw_expand_matrix};
    return LW_OK;
  }
  LW_TRY(lw_pack_panels(step, weight, groups, uses_bf16_dot(cpu, graph, node), weights, error));
  if (!LW_DETAIL(step->claim, const detail)->winograd) return LW_OK;
  s->winograd = lw_winograd_suits(cpu, &weights->matrix);
  if (!s->winograd) step->method = "igemm";
  return LW_OK;
}

static void describe_axes(const lw_node *node, const lw_tensor *input, const lw_size *weight_dims,
                          const lw_tensor *output, lw_conv_axis *axes) {
  const lw_window_attrs *window = &node->attrs.window;
  for (int32_t i = 0; i < LW_MAX_SPATIAL; i++) {
    const int32_t own = i - (LW_MAX_SPATIAL - window->stride.count);
    axes[i] = (lw_conv_axis){.input = 1, .output = 1, .taps = 1, .stride = 1, .dilation = 1};
    if (own < 0) continue;
    axes[i] = (lw_conv_axis){.input = input->dims[own + 1],
                             .output = output->dims[own + 1],
                             .taps = weight_dims[own + 1],
                             .stride = window->stride.at[own],
                             .dilation = window->dilation.at[own],
                             .before = window->before.at[own],
                             .input_stride = input->strides[own + 1]};
  }
}

static lw_status reshape(lw_step *step, lw_error *error) {
  (void)error;
  const lw_env *env = step->env;
  const lw_node *node = lw_step_node(step);
  const lw_tensor *input = lw_step_tensor(step, node->inputs[0]);
  state *s = step->state;
  lw_convolution *conv = &s->conv;
  const lw_tensor view = lw_input_for(&conv->weights, input);
  *conv = (lw_convolution){.cpu = &env->target.cpu,
                           .pool = env->pool,
                           .images = (size_t)input->dims[0],
                           .channels = (size_t)view.dims[view.rank - 1],
                           .groups = (size_t)node->attrs.window.groups,
                           .image_stride = view.strides[0],
                           .transposed = node->attrs.window.transposed,
                           .weights = conv->weights,
                           .epilogue = {.dtype = input->dtype}};
  describe_axes(node, &view, lw_step_tensor(step, node->inputs[1])->dims,
                lw_step_tensor(step, node->outputs[0]), conv->axes);
  if (is_depthwise(env->graph, node))
    s->method = lw_suits_direct_depthwise(conv) ? &lw_conv_direct_depthwise : &lw_conv_depthwise;
  else
    s->method = s->winograd && lw_winograd_pays(conv) ? &lw_conv_winograd : &lw_conv_igemm;
  step->scratch_bytes = s->method->scratch_bytes(conv);
  const lw_tensor *pixels = conv->transposed ? input : lw_step_tensor(step, node->outputs[0]);
  step->flops = 2 * (uint64_t)lw_tensor_span(pixels, 0, pixels->rank - 1) *
                lw_tensor_count(lw_step_tensor(step, node->inputs[1]));
  return LW_OK;
}

static lw_status run(lw_step *step, lw_error *error) {
  (void)error;
  const lw_node *node = lw_step_node(step);
  state *s = step->state;
  s->conv.input = lw_step_tensor(step, node->inputs[0])->data;
  if (s->conv.weights.expand)
    s->conv.weights.matrix.data = lw_step_tensor(step, node->inputs[1])->data;
  s->conv.epilogue = lw_fusion_epilogue(step, &LW_DETAIL(step->claim, const detail)->fusion);
  s->method->run(&s->conv, step->scratch);
  return LW_OK;
}

static const char *refusal(const lw_graph *graph, const lw_node *node) {
  const lw_type *weight = lw_type_of(graph, node->inputs[1]);
  const lw_window_attrs *window = &node->attrs.window;
  if (!lw_computes_in_f32(weight->dtype)) return "the matrix kernels take only fp32, fp16 and bf16";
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

// The value's largest shape, as far as that bears on the choice of a method.
static lw_tensor largest_shape(const lw_graph *graph, lw_value value) {
  const lw_type *type = lw_type_of(graph, value);
  lw_tensor shape = {.rank = type->rank};
  for (int32_t axis = 0; axis < type->rank; axis++) {
    const lw_size dim = type->dims[axis];
    shape.dims[axis] = lw_size_is_fixed(dim) ? dim : LW_MIN(lw_size_max(&graph->sizes, dim), 1024);
  }
  return shape;
}

static bool may_use_winograd(const lw_offer *offer) {
  const lw_graph *graph = offer->graph;
  const lw_node *node = offer->node;
  if (!offer->target->winograd || !lw_is_constant(graph, node->inputs[1]) ||
      lw_is_decisive(offer, node->outputs[0]))
    return false;
  const lw_tensor input = largest_shape(graph, node->inputs[0]);
  const lw_tensor output = largest_shape(graph, node->outputs[0]);
  lw_convolution conv = {.images = (size_t)input.dims[0],
                         .channels = (size_t)input.dims[input.rank - 1],
                         .groups = (size_t)node->attrs.window.groups,
                         .transposed = node->attrs.window.transposed,
                         .weights = {.matrix = lw_weight_matrix(graph, node->inputs[1], 1),
                                     .bf16_dot = uses_bf16_dot(&offer->target->cpu, graph, node)}};
  describe_axes(node, &input, lw_type_of(graph, node->inputs[1])->dims, &output, conv.axes);
  return lw_winograd_pays(&conv);
}

const char *lw_simd_claim_conv(const lw_offer *offer, lw_claim *claim) {
  static const lw_runner runner = {sizeof(state), prepare, reshape, run, NULL};
  const lw_node *node = offer->node;
  const char *reason = refusal(offer->graph, node);
  if (reason) return reason;
  const lw_dtype dtype = lw_dtype_of(offer->graph, node->inputs[0]);
  claim->runner = &runner;
  claim->kernel = is_depthwise(offer->graph, node) ? LW_TYPED_NAME("depthwise", dtype)
                                                   : LW_TYPED_NAME("conv", dtype);
  const bool bf16_dot = uses_bf16_dot(&offer->target->cpu, offer->graph, node);
  if (bf16_dot) claim->kernel = "conv.bf16.paired";
  detail *own = LW_DETAIL(claim, detail);
  own->winograd = may_use_winograd(offer);
  if (own->winograd) claim->method = "winograd";
  claim->tier = lw_float_tier(&offer->target->cpu);
  own->fusion = lw_claim_fusion(offer, claim);
  lw_claim_operand_in_place(claim, &own->fusion);
  lw_claim_read(claim, node->inputs[0], bf16_dot ? LW_NEED_DENSE : LW_NEED_ROWS);
  if (!lw_is_constant(offer->graph, node->inputs[1]))
    lw_claim_read(claim, node->inputs[1], LW_NEED_DENSE);
  return NULL;
}
