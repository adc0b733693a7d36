#include "partitioner/kinds.h"

#include "partitioner/precision.h"

static lw_layer_kind float_linear_kind(lw_dtype dtype) {
  if (dtype == LW_F32) return LW_KIND_F32;
  return dtype == LW_F16 ? LW_KIND_F16 : dtype == LW_BF16 ? LW_KIND_BF16 : LW_NO_KIND;
}

static lw_layer_kind quantized_linear_kind(const lw_target *target, lw_quant_kind input,
                                           const lw_quant *weight) {
  const bool int4 = weight->storage == LW_I4;
  if (input == LW_QUANT_DYNAMIC && weight->group) return int4 ? LW_KIND_GROUPED_INT4 : LW_NO_KIND;
  if (input == LW_QUANT_DYNAMIC) return int4 ? LW_KIND_DYNAMIC_INT4 : LW_KIND_DYNAMIC_INT8;
  if (weight->group) return LW_NO_KIND;
  if (input == LW_QUANT_STATIC) return LW_KIND_STATIC;
  return target->int8_activations ? LW_NO_KIND : int4 ? LW_KIND_INT4 : LW_KIND_INT8;
}

// One axis is enough for the method.
static bool may_use_winograd(const lw_target *target, const lw_node *node, const lw_type *weight) {
  const lw_spatial_list *stride = &node->attrs.window.stride;
  for (int32_t i = 0; target->winograd && i < stride->count; i++)
    if (weight->dims[1 + i] > 1 && stride->at[i] == 1) return true;
  return false;
}

static lw_layer_kind conv_kind(const lw_graph *graph, const lw_target *target, const lw_node *node,
                               bool is_static) {
  const lw_type *weight = lw_type_of(graph, node->inputs[1]);
  const int64_t groups = node->attrs.window.groups, channels = lw_dim_from_end(weight, 1);
  if (node->attrs.window.transposed) return LW_NO_KIND;
  if (groups > 1) {
    if (channels != 1 || weight->dims[0] != groups) return LW_NO_KIND;
    return is_static ? LW_KIND_STATIC_DEPTHWISE : LW_KIND_DEPTHWISE;
  }
  if (lw_type_count(weight) == weight->dims[0] * channels)
    return is_static ? LW_KIND_STATIC : LW_KIND_F32;
  if (is_static) return LW_KIND_STATIC_CONV;
  return may_use_winograd(target, node, weight) ? LW_KIND_WINOGRAD : LW_KIND_CONV;
}

lw_layer_kind lw_kind_of(const lw_graph *graph, const lw_target *target, const lw_node *node) {
  if (node->op != LW_OP_LINEAR && node->op != LW_OP_CONV) return LW_NO_KIND;
  if (lw_precision_of(graph, target, node)) return LW_NO_KIND;
  const bool is_linear = node->op == LW_OP_LINEAR;
  const lw_dtype dtype = lw_dtype_of(graph, node->outputs[0]);
  if (lw_is_constant(graph, node->inputs[1])) {
    if (is_linear) return float_linear_kind(dtype);
    return dtype == LW_F32 ? conv_kind(graph, target, node, false) : LW_NO_KIND;
  }
  lw_quantized weight;
  if (dtype != LW_F32 || !lw_match_quant_constant(graph, node->inputs[1], &weight) ||
      weight.quant.has_zero || (weight.quant.storage != LW_I8 && weight.quant.storage != LW_I4))
    return LW_NO_KIND;
  const lw_quant_kind input = lw_match_quant_input(graph, node->inputs[0]).quant.kind;
  if (is_linear) return quantized_linear_kind(target, input, &weight.quant);
  return input == LW_QUANT_STATIC ? conv_kind(graph, target, node, true) : LW_NO_KIND;
}
