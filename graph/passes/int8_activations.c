// Keeps statically quantized activations in int8 wherever they are only moved.
#include "graph/passes/rewrite.h"
#include "graph/quant.h"

enum { MAX_VIEWS = 8 };

static bool only_moves(const lw_node *node) {
  return node &&
         (node->op == LW_OP_RESHAPE || node->op == LW_OP_PERMUTE || node->op == LW_OP_SLICE);
}

// Whether the value's elements come straight from a `dequantize` of such values.
static bool is_moved_int8(const lw_graph *graph, lw_value value) {
  const lw_node *node = lw_info(graph, value)->producer;
  for (int views = 0; views < MAX_VIEWS && only_moves(node); views++)
    node = lw_info(graph, node->inputs[0])->producer;
  return node && node->op == LW_OP_DEQUANTIZE && !lw_match_static_int8(graph, node, &(lw_quant){0});
}

static bool restores_int8(const lw_graph *graph, const lw_node *dequantize, const lw_node *quantize,
                          const lw_quant *to) {
  lw_quant from;
  return !lw_match_static_int8(graph, dequantize, &from) && from.scale == to->scale &&
         from.levels == to->levels && from.zero == to->zero &&
         quantize->attrs.quantize.min == INT8_MIN && quantize->attrs.quantize.max == INT8_MAX;
}

// A quantize or dequantize like `node`, for a tensor of any shape.
static lw_value convert_like(lw_rewriter *rewriter, const lw_node *node, lw_value x) {
  const int32_t rank = lw_type_of(rewriter->graph, x)->rank;
  lw_node whole = *node;
  whole.attrs.quantize.block = (lw_list){.count = rank};
  const lw_value inputs[] = {x, lw_emit_with_rank(rewriter, node->inputs[1], rank),
                             lw_emit_with_rank(rewriter, node->inputs[2], rank)};
  return lw_emit_like(rewriter, &whole, inputs);
}

// Of quantize, dequantize, clamp and quantize under one scale, the first two change nothing, since
// rounding keeps the order of values. Without them, the clamp can join the layer before it.
static lw_value clamp_before_rounding(lw_rewriter *rewriter, const lw_node *node,
                                      const lw_quant *quant, const lw_node *clamp) {
  const lw_graph *graph = rewriter->graph;
  const lw_node *dequantize = lw_made_once_by(graph, clamp->inputs[0], LW_OP_DEQUANTIZE);
  const lw_node *first =
      dequantize ? lw_made_once_by(graph, dequantize->inputs[0], LW_OP_QUANTIZE) : NULL;
  lw_quant own;
  if (!first || lw_match_static_int8(graph, first, &own) || own.ties_away != quant->ties_away ||
      !restores_int8(graph, dequantize, node, quant) ||
      !restores_int8(graph, dequantize, first, &own))
    return LW_NO_VALUE;
  const lw_value clamped = lw_emit_like(rewriter, clamp, first->inputs);
  return clamped < 0 ? clamped : convert_like(rewriter, node, clamped);
}

// Lifts a `quantize` above views and concatenation, to meet the `dequantize` before them.
lw_value lw_rewrite_int8_activations(lw_rewriter *rewriter, const lw_node *node) {
  const lw_graph *graph = rewriter->graph;
  lw_quant quant;
  if (node->op != LW_OP_QUANTIZE || lw_match_static_int8(graph, node, &quant)) return LW_NO_VALUE;
  const lw_node *source = lw_info(graph, node->inputs[0])->producer;
  if (source && source->op == LW_OP_DEQUANTIZE)
    return restores_int8(graph, source, node, &quant) ? source->inputs[0] : LW_NO_VALUE;
  if (source && source->op == LW_OP_UNARY && source->attrs.fn == LW_UNARY_CLAMP)
    return lw_used_once(graph, node->inputs[0])
               ? clamp_before_rounding(rewriter, node, &quant, source)
               : LW_NO_VALUE;
  if (!only_moves(source) && !(source && source->op == LW_OP_CONCAT)) return LW_NO_VALUE;
  for (int32_t i = 0; i < source->input_count; i++)
    if (!is_moved_int8(graph, source->inputs[i])) return LW_NO_VALUE;
  lw_value inputs[LW_MAX_INPUTS];
  for (int32_t i = 0; i < source->input_count; i++)
    inputs[i] = convert_like(rewriter, node, source->inputs[i]);
  return lw_emit_like(rewriter, source, inputs);
}

// `value` is int8 that was dequantized and then moved; this moves it first.
static lw_value move_before_dequantizing(lw_rewriter *rewriter, lw_value value) {
  const lw_graph *graph = rewriter->graph;
  const lw_node *views[MAX_VIEWS];
  size_t count = 0;
  const lw_node *node = lw_info(graph, value)->producer;
  for (; only_moves(node); node = lw_info(graph, node->inputs[0])->producer) views[count++] = node;
  lw_value q = node->inputs[0];
  while (count > 0) q = lw_emit_like(rewriter, views[--count], &q);
  return q < 0 ? q : convert_like(rewriter, node, q);
}

// Engines look for a layer's `dequantize` right before it, but permutations have sunk below it.
lw_value lw_rewrite_int8_layer_inputs(lw_rewriter *rewriter, const lw_node *node) {
  const lw_graph *graph = rewriter->graph;
  if (node->op != LW_OP_CONV && node->op != LW_OP_LINEAR) return LW_NO_VALUE;
  const lw_value x = node->inputs[0];
  if (!only_moves(lw_info(graph, x)->producer) || !is_moved_int8(graph, x)) return LW_NO_VALUE;
  const lw_value inputs[] = {move_before_dequantizing(rewriter, x), node->inputs[1],
                             node->inputs[2]};
  return lw_emit_like(rewriter, node, inputs);
}
