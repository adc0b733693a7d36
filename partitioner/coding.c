#include "partitioner/coding.h"

#include "partitioner/quantized.h"
#include "partitioner/rewrite.h"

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

bool lw_is_channel_affine(const lw_graph *graph, const lw_node *node) {
  if (!node || node->op != LW_OP_AFFINE) return false;
  const lw_type *result = lw_type_of(graph, node->outputs[0]);
  for (int32_t i = 1; i <= 2; i++)
    if (!lw_is_constant(graph, node->inputs[i]) ||
        !lw_is_per_channel(lw_type_of(graph, node->inputs[i]), result))
      return false;
  return true;
}

static bool only_moves(const lw_node *node) {
  return node &&
         (node->op == LW_OP_RESHAPE || node->op == LW_OP_PERMUTE || node->op == LW_OP_SLICE);
}

// Whether the value's elements come straight from a `dequantize` of such codes.
static bool is_moved_codes(const lw_graph *graph, lw_value value) {
  const lw_node *node = lw_info(graph, value)->producer;
  for (int views = 0; views < 8 && only_moves(node); views++)
    node = lw_info(graph, node->inputs[0])->producer;
  return node && node->op == LW_OP_DEQUANTIZE && !lw_match_coding(graph, node, &(lw_coding){0});
}

static bool restores_codes(const lw_graph *graph, const lw_node *dequantize,
                           const lw_node *quantize, const lw_coding *to) {
  lw_coding from;
  return !lw_match_coding(graph, dequantize, &from) && from.scale == to->scale &&
         from.levels == to->levels && from.zero == to->zero &&
         quantize->attrs.quantize.min == INT8_MIN && quantize->attrs.quantize.max == INT8_MAX;
}

static lw_value quantize_like(lw_rewriter *rewriter, const lw_node *quantize, lw_value x) {
  const int32_t rank = lw_type_of(rewriter->graph, x)->rank;
  lw_node whole = *quantize;
  whole.attrs.quantize.block = (lw_list){.count = rank};
  const lw_value inputs[] = {x, lw_emit_with_rank(rewriter, quantize->inputs[1], rank),
                             lw_emit_with_rank(rewriter, quantize->inputs[2], rank)};
  return lw_emit_like(rewriter, &whole, inputs);
}

// Lifts a `quantize` above views and concatenation, to meet the `dequantize` before them.
lw_value lw_rewrite_codes(lw_rewriter *rewriter, const lw_node *node) {
  const lw_graph *graph = rewriter->graph;
  lw_coding coding;
  if (node->op != LW_OP_QUANTIZE || lw_match_coding(graph, node, &coding)) return LW_NO_VALUE;
  const lw_node *source = lw_info(graph, node->inputs[0])->producer;
  if (source && source->op == LW_OP_DEQUANTIZE)
    return restores_codes(graph, source, node, &coding) ? source->inputs[0] : LW_NO_VALUE;
  if (!only_moves(source) && !(source && source->op == LW_OP_CONCAT)) return LW_NO_VALUE;
  for (int32_t i = 0; i < source->input_count; i++)
    if (!is_moved_codes(graph, source->inputs[i])) return LW_NO_VALUE;
  lw_value inputs[LW_MAX_INPUTS];
  for (int32_t i = 0; i < source->input_count; i++)
    inputs[i] = quantize_like(rewriter, node, source->inputs[i]);
  return lw_emit_like(rewriter, source, inputs);
}
