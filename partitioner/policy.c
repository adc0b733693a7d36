#include "partitioner/policy.h"

#define MEASURED(why, where) why " (measured on " where ")"
#define UNMEASURED(why) why " (not measured)"

#define LAYERS (LW_BIT(LW_OP_LINEAR) | LW_BIT(LW_OP_CONV))

static const lw_type *weight_of(const lw_offer *offer) {
  return lw_type_of(offer->graph, offer->node->inputs[1]);
}

static bool is_depthwise(const lw_offer *offer) {
  const int64_t groups = offer->node->attrs.window.groups;
  return groups > 1 && weight_of(offer)->dims[0] == groups &&
         lw_dim_from_end(weight_of(offer), 1) == 1;
}

static bool is_transposed(const lw_offer *offer) { return offer->node->attrs.window.transposed; }

static bool wants_int8_activations(const lw_offer *offer) {
  lw_quantized_linear linear;
  return offer->target->int8_activations &&
         lw_match_quantized_linear(offer->graph, offer->node, &linear) &&
         linear.input.kind == LW_FLOAT_INPUT;
}

// XNNPACK has neither AVX-VNNI nor AMX kernels for scales in groups.
static bool is_int8_gemm(const lw_offer *offer) {
  lw_quantized_linear linear;
  return offer->node->op == LW_OP_CONV ||
         (lw_match_quantized_linear(offer->graph, offer->node, &linear) &&
          linear.input.kind != LW_FLOAT_INPUT && linear.weight.group == linear.weight.depth);
}

static bool gets_amx(const lw_offer *offer) { return LW_XNNPACK_HAS_AMX && is_int8_gemm(offer); }

static bool gets_avx_vnni(const lw_offer *offer) {
  return LW_XNNPACK_HAS_AVX_VNNI && is_int8_gemm(offer);
}

// The first row that holds decides.
static const lw_preference preferences[] = {
    {{.ops = LW_BIT(LW_OP_LINEAR), .when = wants_int8_activations},
     LW_SIMD,
     UNMEASURED("int8_activations is on, and XNNPACK has no scale for each block of a row")},

    {{.types = LW_BIT(LW_F16), .has = LW_CPU_NEON},
     LW_XNNPACK,
     UNMEASURED("on Arm, XNNPACK goes first where it may compute in fp16")},
    {{.has = LW_CPU_NEON}, LW_XNNPACK, UNMEASURED("on Arm, XNNPACK goes first")},

    {{.ops = LW_BIT(LW_OP_UNARY) | LW_BIT(LW_OP_BINARY) | LW_BIT(LW_OP_REDUCE) |
             LW_BIT(LW_OP_POOL) | LW_BIT(LW_OP_QUANTIZE),
      .types = LW_BIT(LW_I8)},
     LW_XNNPACK,
     UNMEASURED("XNNPACK stays in int8, where our kernel would dequantize")},
    {{.ops = LW_BIT(LW_OP_CONV), .types = LW_BIT(LW_I8), .when = is_transposed},
     LW_XNNPACK,
     UNMEASURED("XNNPACK stays in int8, where our kernel would dequantize")},
    {{.ops = LW_BIT(LW_OP_CONV), .types = LW_BIT(LW_I8), .when = is_depthwise},
     LW_XNNPACK,
     UNMEASURED("XNNPACK goes first for int8 depthwise convolutions")},

    {{.ops = LAYERS, .types = LW_BIT(LW_I8), .unused = LW_CPU_AMX, .when = gets_amx},
     LW_XNNPACK,
     UNMEASURED("XNNPACK uses AMX, and our kernels do not")},
    {{.ops = LAYERS,
      .types = LW_BIT(LW_I8),
      .lacks = LW_CPU_AVX512_VNNI,
      .unused = LW_CPU_AVX_VNNI,
      .when = gets_avx_vnni},
     LW_XNNPACK,
     UNMEASURED("XNNPACK uses AVX-VNNI, and our kernels do not")},

    {{0}, LW_SIMD, MEASURED("on x86-64, our kernels win most layers", "Zen 3 and Zen 4")},
};

static bool admits(uint64_t set, uint64_t members) { return !set || set & members; }

bool lw_condition_holds(const lw_condition *condition, const lw_offer *offer, uint64_t types) {
  const lw_cpu *cpu = &offer->target->cpu;
  return admits(condition->ops, LW_BIT(offer->node->op)) &&
         admits(condition->functions, LW_BIT(offer->node->attrs.fn)) &&
         admits(condition->types, types) && lw_cpu_has(cpu, condition->has) &&
         !(cpu->has & condition->lacks) && !(condition->unused & ~offer->target->unused) &&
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
