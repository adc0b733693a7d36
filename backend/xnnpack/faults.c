// What the pinned XNNPACK gets wrong. Review each row when the pin is raised, with
// tests/core/test_xnnpack*.c, which check whatever XNNPACK takes against the fallback.
#include "backend/xnnpack/claim.h"

#define F16 LW_BIT(LW_F16)
#define FLOATS (LW_BIT(LW_F32) | LW_BIT(LW_F16))
#define LINEAR LW_BIT(LW_OP_LINEAR)
#define CONV LW_BIT(LW_OP_CONV)
#define POOL LW_BIT(LW_OP_POOL)
#define UNARY(set) .ops = LW_BIT(LW_OP_UNARY), .functions = (set)
#define BINARY(set) .ops = LW_BIT(LW_OP_BINARY), .functions = (set)
#define ON_X86 .lacks = LW_CPU_NEON

static bool ends_in_clamp(const lw_offer *offer) {
  const lw_op op = offer->node->op;
  return op == LW_OP_LINEAR || op == LW_OP_MATMUL || op == LW_OP_CONV ||
         (op == LW_OP_UNARY && offer->node->attrs.fn == LW_UNARY_CLAMP);
}

// Below its widest tile's 32 output channels, or with one weight a channel.
static bool gets_sse_kernel(const lw_offer *offer) {
  const lw_node *node = offer->node;
  const lw_type *filter = lw_type_of(offer->graph, node->inputs[1]);
  if (!lw_is_constant(offer->graph, node->inputs[1])) return false;
  if (node->op == LW_OP_LINEAR) return filter->dims[0] < 32;
  const int64_t groups = node->attrs.window.groups;
  return node->attrs.window.transposed ? filter->dims[0] / groups < 32
                                       : lw_type_count(filter) == groups;
}

// Its depthwise kernels have 3, 4, 9 or 25 taps. A smaller window is made up to one of those with
// pixels from outside it, times zero, which turns an infinity there into NaN.
static bool reads_outside_window(const lw_offer *offer) {
  const lw_window_attrs *window = &offer->node->attrs.window;
  const lw_type *filter = lw_type_of(offer->graph, offer->node->inputs[1]);
  const int64_t taps = lw_type_count(filter) / window->groups;
  const bool depthwise = lw_dim_from_end(filter, 1) == 1 && filter->dims[0] == window->groups;
  return depthwise && !window->transposed && taps < 25 && taps != 3 && taps != 4 && taps != 9;
}

// A strided, transposed convolution is run phase by phase, each from its own first pixel. XNNPACK
// writes out of bounds if the result ends before one of those.
static bool may_end_before_a_phase(const lw_offer *offer) {
  const lw_graph *graph = offer->graph;
  const lw_xnn_window w = lw_xnn_window_of(graph, offer->node);
  const lw_type *x = lw_type_of(graph, offer->node->inputs[0]);
  for (int32_t axis = 1; offer->node->attrs.window.transposed && axis < x->rank - 1; axis++) {
    const int32_t side = axis + 3 - x->rank;
    const int64_t stride = w.stride[side];
    const int64_t pixels = LW_MIN(LW_MAX(lw_size_min(&graph->sizes, x->dims[axis]), 1), INT32_MAX);
    const int64_t least = (pixels - 1) * stride + (int64_t)(w.size[side] - 1) * w.dilation[side] +
                          1 + w.extra[side] - w.before[side] - w.after[side];
    if (stride <= w.size[side] && LW_MAX(least, 1) < stride - 1) return true;
  }
  return false;
}

// It lays out the rows that touch the top, one that touches neither edge, then the bottom's.
static bool every_row_may_touch_padding(const lw_offer *offer) {
  const lw_xnn_window w = lw_xnn_window_of(offer->graph, offer->node);
  const lw_type *y = lw_type_of(offer->graph, offer->node->outputs[0]);
  const size_t edges =
      lw_divide_up(w.before[0], w.stride[0]) + lw_divide_up(w.after[0], w.stride[0]);
  return y->rank == 4 && edges && lw_size_min(&offer->graph->sizes, y->dims[1]) <= (int64_t)edges;
}

static bool is_decisive_average(const lw_offer *offer) {
  const lw_node *node = offer->node;
  return node->attrs.fn == (node->op == LW_OP_POOL ? LW_POOL_AVERAGE : LW_REDUCE_MEAN) &&
         lw_is_decisive(offer, node->outputs[0]);
}

// Its reductions accumulate in fp32.
static bool forbids_fp16_arithmetic(const lw_offer *offer) {
  return !offer->target->fp16_accumulation && offer->node->op != LW_OP_REDUCE;
}

// The types are those of XNNPACK's kernel.
static const struct {
  lw_condition condition;
  const char *fault;
} faults[] = {
    {{.types = FLOATS, .lacks = LW_CPU_NEON | LW_CPU_AVX2, .when = ends_in_clamp},
     "without AVX2, XNNPACK's kernel turns NaN into a number"},
    {{.ops = LINEAR | CONV, .types = FLOATS, ON_X86, .when = gets_sse_kernel},
     "on x86-64, XNNPACK's kernel for so few channels turns NaN into a number"},
    {{.ops = POOL, .types = FLOATS, ON_X86}, "on x86-64, XNNPACK's pooling drops NaN"},
    {{BINARY(LW_BIT(LW_BINARY_MAX) | LW_BIT(LW_BINARY_MIN)), ON_X86},
     "on x86-64, XNNPACK's maximum and minimum drop NaN"},
    {{UNARY(LW_BIT(LW_UNARY_NEG)), .types = FLOATS, ON_X86},
     "on x86-64, XNNPACK's negation of zero is +0"},
    {{UNARY(LW_BIT(LW_UNARY_SQRT) | LW_BIT(LW_UNARY_RSQRT)), ON_X86},
     "on x86-64, XNNPACK's sqrt of infinity and rsqrt of zero are NaN"},
    {{UNARY(LW_BIT(LW_UNARY_SIGMOID)), .types = FLOATS, ON_X86},
     "with AVX-512, XNNPACK's sigmoid of a huge value is NaN"},
    {{UNARY(LW_BIT(LW_UNARY_LEAKY_RELU)), .types = LW_BIT(LW_F32), .has = LW_CPU_AVX512},
     "with AVX-512, XNNPACK's leaky ReLU takes a negative subnormal for a positive one"},

    {{UNARY(LW_BIT(LW_UNARY_LOG))}, "XNNPACK's logarithm of infinity or NaN is finite"},
    {{BINARY(LW_BIT(LW_BINARY_PRELU))}, "XNNPACK's PReLU of zero ignores a slope of NaN"},
    {{.ops = CONV, .types = FLOATS, .when = reads_outside_window},
     "XNNPACK's depthwise kernel would spread NaN beyond a window of this size"},
    {{.ops = CONV, .when = may_end_before_a_phase},
     "XNNPACK's transposed convolution fails on a result shorter than its stride"},
    {{.ops = POOL, .functions = LW_BIT(LW_POOL_AVERAGE), .when = every_row_may_touch_padding},
     "XNNPACK's padded average is wrong for so low an image"},
    {{.ops = POOL | LW_BIT(LW_OP_REDUCE), .types = FLOATS, .when = is_decisive_average},
     "XNNPACK multiplies by a rounded reciprocal, and the model compares or rounds the result"},

    {{.types = F16, .lacks = LW_CPU_AVX2 | LW_CPU_FP16},
     "XNNPACK has no fp16 kernels for this CPU"},
    {{.types = F16, ON_X86, .when = ends_in_clamp},
     "on x86-64, XNNPACK's fp16 kernel turns NaN into a number"},
    {{.ops = LW_BIT(LW_OP_SOFTMAX), .types = F16}, "XNNPACK would accumulate in fp16"},
    {{.ops = POOL, .functions = LW_BIT(LW_POOL_AVERAGE), .types = F16},
     "XNNPACK would accumulate in fp16"},
    {{BINARY(LW_BIT(LW_BINARY_DIV)), .types = F16, .has = LW_CPU_NEON},
     "XNNPACK's fp16 kernel takes a subnormal divisor for zero"},
    {{.types = F16, .has = LW_CPU_NEON, .when = forbids_fp16_arithmetic},
     "fp16_accumulation is off, and XNNPACK would compute in fp16"},
};

const char *lw_xnn_fault(const lw_offer *offer, lw_dtype kernel) {
  for (size_t i = 0; i < LW_COUNT_OF(faults); i++)
    if (lw_condition_holds(&faults[i].condition, offer, LW_BIT(kernel))) return faults[i].fault;
  return NULL;
}
