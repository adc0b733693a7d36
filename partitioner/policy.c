#include "partitioner/policy.h"

#include "base/accelerate.h"
#include "base/quantized_values.h"
#include "base/winograd_cost.h"
#include "graph/ops/ops.h"
#include "partitioner/gemm_shape.h"
#include "partitioner/kinds.h"
#include "partitioner/precision.h"

#define MEASURED(why, where) why " (measured on " where ")"
#define UNMEASURED(why) why " (not measured)"

#define LAYERS (LW_BIT(LW_OP_LINEAR) | LW_BIT(LW_OP_CONV))
#define GEMMS (LAYERS | LW_BIT(LW_OP_MATMUL))

static const lw_type *weight_of(const lw_offer *offer) {
  return lw_type_of(offer->graph, offer->node->inputs[1]);
}

static bool is_depthwise(const lw_offer *offer) {
  const int64_t groups = offer->node->attrs.window.groups;
  return groups > 1 && weight_of(offer)->dims[0] == groups &&
         lw_dim_from_end(weight_of(offer), 1) == 1;
}

static bool is_transposed(const lw_offer *offer) { return offer->node->attrs.window.transposed; }

static bool is_weight_only(const lw_offer *offer, lw_quantized *weight) {
  return lw_match_quant_matrix(offer->graph, offer->node->inputs[1], weight) &&
         !lw_match_quant_input(offer->graph, offer->node->inputs[0]).quant.kind;
}

static bool wants_int8_activations(const lw_offer *offer) {
  lw_quantized weight;
  return offer->target->int8_activations && is_weight_only(offer, &weight);
}

static double least_rows(const lw_offer *offer) {
  const lw_type *y = lw_type_of(offer->graph, offer->node->outputs[0]);
  double rows = 1;
  for (int32_t axis = 0; axis < y->rank - 1; axis++)
    rows *= (double)LW_MAX(lw_size_min(&offer->graph->sizes, y->dims[axis]), 1);
  return rows;
}

// Whether our GEMM multiplies it in integers, with a tier that needs `unit`.
static bool gets_integer_matrix(const lw_offer *offer, lw_features unit, lw_quantized *weight) {
  const lw_node *node = offer->node;
  lw_quantized input = lw_match_quant_input(offer->graph, node->inputs[0]);
  if (!lw_cpu_uses(&offer->target->cpu, LW_CPU_NEON | LW_CPU_DOT | unit) ||
      !lw_match_quant_constant(offer->graph, node->inputs[1], weight))
    return false;
  if (input.quant.kind == LW_QUANT_DYNAMIC) return node->op == LW_OP_LINEAR;
  return input.quant.kind == LW_QUANT_STATIC &&
         !lw_match_static_int8(offer->graph, input.dequantize, &input.quant) &&
         !weight->quant.has_zero && !weight->quant.group &&
         (node->op == LW_OP_LINEAR || !(is_depthwise(offer) || is_transposed(offer)));
}

static bool gets_sme_integers(const lw_offer *offer) {
  lw_quantized weight;
  return gets_integer_matrix(offer, LW_CPU_SME2, &weight);
}

static bool is_at_boundary(const lw_offer *offer) {
  const lw_node *user = lw_user(offer, offer->node->outputs[0], 0);
  return lw_made_by(offer->graph, offer->node->inputs[0], LW_OP_IDENTITY) ||
         (user && user->op == LW_OP_IDENTITY);
}

// With a scale for each column, our faster loop must pay for rearranging both operands.
static bool wins_with_i8mm(const lw_offer *offer) {
  lw_quantized weight;
  if (!gets_integer_matrix(offer, LW_CPU_I8MM, &weight)) return false;
  if (weight.quant.group) return true;
  const lw_type *type = weight_of(offer);
  const int64_t groups = offer->node->op == LW_OP_CONV ? offer->node->attrs.window.groups : 1;
  return weight.quant.storage == LW_I8 && least_rows(offer) >= 32 && type->dims[0] >= 64 * groups &&
         lw_type_count(type) >= 256 * type->dims[0];
}

// With float activations, and not a convolution of groups so narrow that it runs as a depthwise
// one.
static bool is_float_gemm(const lw_offer *offer) {
  const lw_node *node = offer->node;
  if (lw_made_by(offer->graph, node->inputs[0], LW_OP_DEQUANTIZE)) return false;
  return node->op != LW_OP_CONV || node->attrs.window.groups == 1 ||
         (lw_dim_from_end(weight_of(offer), 1) > 1 && lw_largest_gemm(offer->graph, node).n > 4);
}

// Even for few rows, so that a model's prompt and its decoding share their packed weights.
static bool gets_sme_floats(const lw_offer *offer) {
  return lw_cpu_uses(&offer->target->cpu, LW_CPU_SME2) && is_float_gemm(offer);
}

static bool gets_accelerate(const lw_offer *offer) {
  const lw_gemm_shape shape = lw_largest_gemm(offer->graph, offer->node);
  return lw_cpu_uses(&offer->target->cpu, LW_CPU_ACCELERATE) && is_float_gemm(offer) &&
         lw_accelerate_pays(shape.m, shape.n, shape.k);
}

// Its cost is an estimate, so it must win by a margin.
static bool suits_winograd_1d(const lw_offer *offer) {
  const lw_window_attrs *window = &offer->node->attrs.window;
  const lw_type *weight = weight_of(offer), *y = lw_type_of(offer->graph, offer->node->outputs[0]);
  const int64_t taps = weight->dims[1], dilation = window->dilation.at[0];
  if (taps < 2 || window->stride.at[0] != 1 || dilation > 1024) return false;
  const size_t length = (size_t)LW_MIN(lw_size_max(&offer->graph->sizes, y->dims[1]), 1024);
  const double channels = (double)weight->dims[2],
               columns = (double)weight->dims[0] / (double)window->groups;
  const double tiles = (double)lw_line_tile_count(length, (size_t)dilation);
  return lw_winograd_1d_cost(tiles, (size_t)taps, 1, channels, columns) <
         0.8 * (double)length * (double)taps * channels * columns;
}

// At its largest shapes. Without the method, the two engines' convolutions are about even.
static bool suits_winograd(const lw_offer *offer) {
  const lw_window_attrs *window = &offer->node->attrs.window;
  const lw_type *weight = weight_of(offer), *y = lw_type_of(offer->graph, offer->node->outputs[0]);
  if (!offer->target->winograd || window->transposed ||
      !lw_is_constant(offer->graph, offer->node->inputs[1]) ||
      lw_is_decisive(offer, offer->node->outputs[0]))
    return false;
  if (weight->rank == 3) return suits_winograd_1d(offer);
  if (weight->rank != 4 || window->groups != 1) return false;
  for (int32_t i = 0; i < 2; i++) {
    if (weight->dims[1 + i] != 3 || window->stride.at[i] != 1 || window->dilation.at[i] != 1)
      return false;
  }
  size_t dims[3];
  for (int32_t i = 0; i < 3; i++)
    dims[i] = (size_t)LW_MIN(lw_size_max(&offer->graph->sizes, y->dims[i]), 1024);
  return lw_winograd_is_cheaper(dims[0], dims[1], dims[2], (double)weight->dims[3],
                                (double)weight->dims[0]);
}

static bool gets_grouped_sdot(const lw_offer *offer) {
  lw_quantized weight;
  return gets_integer_matrix(offer, LW_CPU_DOT, &weight) && weight.quant.group &&
         weight.quant.storage == LW_I4;
}

// Of the kinds that XNNPACK has kernels for.
static bool gets_weight_only_sdot(const lw_offer *offer) {
  lw_quantized weight;
  return lw_cpu_uses(&offer->target->cpu, LW_CPU_DOT) && is_weight_only(offer, &weight) &&
         !weight.quant.group && !lw_is_fp6(weight.quant.storage) &&
         !lw_is_fp8(weight.quant.storage);
}

// A 1 × 1 convolution of few channels, whose clamped and rounded result goes to a depthwise one.
static bool is_shallow_expansion(const lw_offer *offer) {
  const lw_type *weight = weight_of(offer);
  const int64_t k = lw_dim_from_end(weight, 1);
  if (k > 160) return false;
  for (int32_t axis = 1; axis < weight->rank - 1; axis++)
    if (weight->dims[axis] != 1) return false;
  lw_offer next = *offer;
  do next.node = lw_sole_user(offer, next.node->outputs[0]);
  while (next.node && (next.node->op == LW_OP_QUANTIZE || next.node->op == LW_OP_DEQUANTIZE ||
                       (next.node->op == LW_OP_UNARY && next.node->attrs.fn == LW_UNARY_CLAMP)));
  return next.node && next.node->op == LW_OP_CONV && is_depthwise(&next) &&
         lw_made_by(offer->graph, next.node->inputs[0], LW_OP_DEQUANTIZE);
}

static bool is_chosen(const lw_offer *offer, lw_engine_id engine) {
  const uint32_t kinds = offer->target->chosen[engine];
  return kinds && kinds >> lw_kind_of(offer->graph, offer->target, offer->node) & 1;
}

static bool is_converted(const lw_offer *offer) {
  return lw_precision_of(offer->graph, offer->target, offer->node) != LW_PRECISION_MODEL;
}

static bool chose_ours(const lw_offer *offer) { return is_chosen(offer, LW_SIMD); }
static bool chose_xnnpack(const lw_offer *offer) { return is_chosen(offer, LW_XNNPACK); }

// The first row that holds decides.
static const lw_preference preferences[] = {
    {{.when = is_converted},
     LW_SIMD,
     UNMEASURED("`precision` is set, and only our kernels convert layers")},

    {{.when = chose_ours}, LW_SIMD, "our kernels are chosen for this kind of layer"},
    {{.when = chose_xnnpack}, LW_XNNPACK, "XNNPACK is chosen for this kind of layer"},

    {{.ops = LW_BIT(LW_OP_LINEAR), .when = wants_int8_activations},
     LW_SIMD,
     UNMEASURED("int8_activations is on, and XNNPACK has no scale for each block of a row")},

    {{.ops = GEMMS, .types = LW_FLOATS, .when = gets_sme_floats},
     LW_SIMD,
     UNMEASURED("our float GEMM uses SME, and XNNPACK's does not")},
    {{.ops = GEMMS, .types = LW_FLOATS, .when = gets_accelerate},
     LW_SIMD,
     UNMEASURED("a float GEMM this large goes to Accelerate, which XNNPACK does not use")},
    {{.ops = LAYERS, .types = LW_BIT(LW_I8), .when = gets_sme_integers},
     LW_SIMD,
     UNMEASURED("our integer GEMM uses SME, and XNNPACK's does not")},
    {{.ops = LW_BIT(LW_OP_QUANTIZE) | LW_BIT(LW_OP_DEQUANTIZE),
      .uses = LW_CPU_SME2,
      .when = is_at_boundary},
     LW_SIMD,
     UNMEASURED("XNNPACK would need a copy of the caller's tensor")},
    {{.ops = LAYERS, .types = LW_BIT(LW_I8), .when = wins_with_i8mm},
     LW_SIMD,
     UNMEASURED("our i8mm kernel needs fewer instructions than XNNPACK's")},

    {{.ops = LW_BIT(LW_OP_CONV), .has = LW_CPU_NEON, .when = suits_winograd},
     LW_SIMD,
     UNMEASURED("Winograd's method needs fewer instructions than XNNPACK's convolution")},
    {{.ops = LW_BIT(LW_OP_LINEAR), .when = gets_grouped_sdot},
     LW_SIMD,
     UNMEASURED(
         "our kernel for int4 in groups needs fewer instructions, and keeps the scales exact")},
    {{.ops = LW_BIT(LW_OP_LINEAR), .when = gets_weight_only_sdot},
     LW_SIMD,
     UNMEASURED("our weight-only kernels need fewer instructions than XNNPACK's")},

    {{.types = LW_BIT(LW_F16), .has = LW_CPU_NEON},
     LW_XNNPACK,
     UNMEASURED("on Arm, XNNPACK goes first where it may compute in fp16")},
    {{.has = LW_CPU_NEON}, LW_XNNPACK, UNMEASURED("on Arm, XNNPACK goes first")},

    {{.ops = LW_BIT(LW_OP_UNARY) | LW_BIT(LW_OP_BINARY) | LW_BIT(LW_OP_REDUCE) |
             LW_BIT(LW_OP_POOL) | LW_BIT(LW_OP_QUANTIZE),
      .types = LW_BIT(LW_I8)},
     LW_XNNPACK,
     MEASURED("XNNPACK stays in int8, where our kernel would dequantize", "Zen 5")},
    {{.ops = LW_BIT(LW_OP_CONV), .types = LW_BIT(LW_I8), .when = is_transposed},
     LW_XNNPACK,
     MEASURED("XNNPACK stays in int8, where our kernel would dequantize", "Zen 5")},
    {{.ops = LW_BIT(LW_OP_CONV), .types = LW_BIT(LW_I8), .when = is_depthwise},
     LW_XNNPACK,
     MEASURED("XNNPACK's int8 depthwise kernel is faster", "Zen 5")},

    {{.ops = LAYERS,
      .types = LW_BIT(LW_I8) | LW_BIT(LW_BF16),
      .uses = LW_CPU_AVX512 | LW_CPU_AVX512_VNNI | LW_CPU_AMX},
     LW_SIMD,
     UNMEASURED("our kernels use AMX")},
    {{.ops = LW_BIT(LW_OP_CONV),
      .types = LW_BIT(LW_I8),
      .uses = LW_CPU_AVX512_VNNI,
      .when = is_shallow_expansion},
     LW_XNNPACK,
     MEASURED("XNNPACK is faster on a shallow int8 layer before a depthwise one", "Zen 5")},
    {{.ops = LAYERS, .types = LW_BIT(LW_I8), .lacks = LW_CPU_AVX512_VNNI, .uses = LW_CPU_AVX_VNNI},
     LW_SIMD,
     MEASURED("our kernels use AVX-VNNI", "Zen 5")},

    {{0}, LW_SIMD, MEASURED("on x86-64, our kernels win most layers", "Zen 3 to Zen 5")},
};

static bool admits(uint64_t set, uint64_t members) { return !set || set & members; }

bool lw_condition_holds(const lw_condition *condition, const lw_offer *offer, uint64_t types) {
  const lw_cpu *cpu = &offer->target->cpu;
  return admits(condition->ops, LW_BIT(offer->node->op)) &&
         admits(condition->functions, LW_BIT(offer->node->attrs.fn)) &&
         admits(condition->types, types) && lw_cpu_has(cpu, condition->has) &&
         !(cpu->has & condition->lacks) && lw_cpu_uses(cpu, condition->uses) &&
         (!condition->when || condition->when(offer));
}

const lw_preference *lw_preference_for(const lw_offer *offer) {
  const lw_node *node = offer->node;
  uint64_t types = LW_BIT(lw_dtype_of(offer->graph, node->outputs[0])) & LW_FLOATS;
  if (node->input_count && lw_made_by(offer->graph, node->inputs[0], LW_OP_DEQUANTIZE))
    types |= LW_BIT(LW_I8);
  const lw_preference *row = preferences;
  while (!lw_condition_holds(&row->condition, offer, types)) row++;
  return row;
}
