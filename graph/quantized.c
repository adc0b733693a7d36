#include "graph/quantized.h"

#include "base/quantized_values.h"

static bool has_constant_scales(const lw_graph *graph, const lw_node *node) {
  return lw_is_constant(graph, node->inputs[1]) &&
         (node->inputs[2] == LW_NO_VALUE || lw_is_constant(graph, node->inputs[2]));
}

const lw_node *lw_dequantized_constant(const lw_graph *graph, lw_value value) {
  const lw_node *node = lw_made_by(graph, value, LW_OP_DEQUANTIZE);
  const bool constant =
      node && lw_is_constant(graph, node->inputs[0]) && has_constant_scales(graph, node);
  return constant ? node : NULL;
}

static bool is_byte(lw_dtype dtype) { return dtype == LW_I8 || dtype == LW_U8; }

static size_t extent_of(const lw_node *node, int32_t axis, lw_size dim) {
  const int64_t extent = node->attrs.quantize.block.at[axis];
  return (size_t)(extent ? LW_MIN(extent, dim) : dim);
}

bool lw_match_quantized_weight(const lw_graph *graph, lw_value value, lw_quantized_weight *weight) {
  const lw_node *node = lw_dequantized_constant(graph, value);
  if (!node) return false;
  const lw_type *codes = lw_type_of(graph, node->inputs[0]);
  if (codes->rank != 2 || lw_type_count(codes) <= 0) return false;
  if (!is_byte(codes->dtype) && codes->dtype != LW_I4 && !lw_is_fp6(codes->dtype)) return false;
  *weight = (lw_quantized_weight){
      .dequantize = node,
      .codes = node->inputs[0],
      .scale = node->inputs[1],
      .zero = node->inputs[2],
      .format = codes->dtype,
      .rows = (size_t)codes->dims[0],
      .depth = (size_t)codes->dims[1],
      .row_group = extent_of(node, 0, codes->dims[0]),
      .group = extent_of(node, 1, codes->dims[1]),
      .levels = node->attrs.quantize.levels,
  };
  return true;
}

// How the node's blocks divide its input, or LW_FLOAT_INPUT if neither by rows nor not at all.
static lw_input_kind granularity(const lw_graph *graph, const lw_node *node) {
  const lw_type *type = lw_type_of(graph, node->inputs[0]);
  bool per_token = true;
  bool per_tensor = true;
  for (int32_t axis = 0; axis < type->rank; axis++) {
    const int64_t extent = node->attrs.quantize.block.at[axis];
    const int64_t largest = lw_size_max(&graph->sizes, type->dims[axis]);
    const bool whole = extent == 0 || extent >= largest;
    per_tensor &= whole;
    per_token &= axis == type->rank - 1 ? whole : extent == 1 || largest <= 1;
  }
  if (per_token) return LW_PER_TOKEN_INPUT;
  return per_tensor ? LW_PER_TENSOR_INPUT : LW_FLOAT_INPUT;
}

static bool match_dynamic(const lw_graph *graph, lw_quantized_input *input) {
  const lw_node *quantize = lw_made_by(graph, input->source, LW_OP_QUANTIZE);
  const lw_node *choose = lw_made_by(graph, input->scale, LW_OP_CHOOSE_SCALE);
  if (!quantize || !choose || quantize->inputs[0] != choose->inputs[0]) return false;
  if (quantize->inputs[1] != input->scale || quantize->inputs[2] != input->zero) return false;
  if (input->zero != LW_NO_VALUE && input->zero != choose->outputs[1]) return false;

  const lw_quantize_attrs *codes = &quantize->attrs.quantize;
  const lw_quantize_attrs *chosen = &choose->attrs.quantize;
  if (codes->levels != 1 || input->dequantize->attrs.quantize.levels != 1) return false;
  if (codes->ties_away || chosen->min < codes->min || chosen->max > codes->max) return false;
  // The kernels use the chosen zero point, so a graph may leave it out only if it is always zero.
  const bool centred =
      choose->attrs.fn == LW_SCALE_SYMMETRIC && (chosen->min + chosen->max + 1) / 2 == 0;
  if (input->zero == LW_NO_VALUE && !centred) return false;

  input->kind = granularity(graph, choose);
  input->source = quantize->inputs[0];
  input->quantize = quantize;
  input->choose_scale = choose;
  return input->kind != LW_FLOAT_INPUT && granularity(graph, quantize) == input->kind &&
         granularity(graph, input->dequantize) == input->kind;
}

lw_quantized_input lw_match_quantized_input(const lw_graph *graph, lw_value value) {
  const lw_node *node = lw_made_by(graph, value, LW_OP_DEQUANTIZE);
  if (node && is_byte(lw_dtype_of(graph, node->inputs[0]))) {
    lw_quantized_input input = {
        .kind = LW_STATIC_INPUT,
        .source = node->inputs[0],
        .scale = node->inputs[1],
        .zero = node->inputs[2],
        .dequantize = node,
    };
    if (has_constant_scales(graph, node) && lw_type_count(lw_type_of(graph, input.scale)) == 1)
      return input;
    if (match_dynamic(graph, &input)) return input;
  }
  return (lw_quantized_input){
      .kind = LW_FLOAT_INPUT, .source = value, .scale = LW_NO_VALUE, .zero = LW_NO_VALUE};
}

bool lw_match_quantized_linear(const lw_graph *graph, const lw_node *node,
                               lw_quantized_linear *linear) {
  if (node->op != LW_OP_LINEAR) return false;
  if (!lw_match_quantized_weight(graph, node->inputs[1], &linear->weight)) return false;
  linear->input = lw_match_quantized_input(graph, node->inputs[0]);
  linear->bias = node->inputs[2];
  return true;
}

bool lw_match_quantized_embedding(const lw_graph *graph, const lw_node *node,
                                  lw_quantized_weight *table) {
  return node->op == LW_OP_INDEX && node->input_count == 2 && node->attrs.axis == 0 &&
         lw_match_quantized_weight(graph, node->inputs[0], table);
}
