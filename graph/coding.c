#include "graph/coding.h"

#include "graph/quantized.h"

const char *lw_match_coding(const lw_graph *graph, const lw_node *node, lw_coding *coding) {
  const bool encodes = node->op == LW_OP_QUANTIZE;
  if (lw_dtype_of(graph, encodes ? node->outputs[0] : node->inputs[0]) != LW_I8 ||
      lw_dtype_of(graph, encodes ? node->inputs[0] : node->outputs[0]) != LW_F32 ||
      lw_dtype_of(graph, node->inputs[1]) == LW_F64)
    return "the static int8 kernels convert only between fp32 and int8";
  double scale = 0;
  double zero = 0;
  if (!lw_scalar_of(graph, node->inputs[1], &scale) ||
      (node->inputs[2] != LW_NO_VALUE && !lw_scalar_of(graph, node->inputs[2], &zero)))
    return "the static int8 kernels need one constant scale for the whole tensor";
  const double levels = node->attrs.quantize.levels;
  if (!(scale >= 0x1p-40 && scale <= 0x1p40) || zero < INT8_MIN || zero > INT8_MAX ||
      levels != (float)levels)
    return "the scale or the zero point is outside the static int8 kernels' range";
  *coding = (lw_coding){(float)scale, (float)levels, (int32_t)zero};
  return NULL;
}

bool lw_match_constant_bias(const lw_graph *graph, lw_value value, lw_constant_bias *bias) {
  *bias = (lw_constant_bias){.values = value, .scale = LW_NO_VALUE};
  if (value == LW_NO_VALUE || lw_is_constant(graph, value)) return true;
  const lw_node *node = lw_dequantized_constant(graph, value);
  if (!node || node->inputs[2] != LW_NO_VALUE || node->attrs.quantize.levels != 1) return false;
  *bias = (lw_constant_bias){node->inputs[0], node->inputs[1], node};
  return node->attrs.quantize.block.at[0] <= 1;
}
