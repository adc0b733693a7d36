// Carries layout through a graph. Convolutions and attention come wrapped in permutations; each one
// sinks below the ops that do not care about order, until it meets its inverse and both vanish.
#include "graph/passes/rewrite.h"

bool lw_keeps_order(const lw_type *type, const lw_list *order) {
  int64_t previous = -1;
  for (int32_t axis = 0; axis < order->count; axis++) {
    if (lw_dim_from_end(type, order->count - (int32_t)order->at[axis]) == 1) continue;
    if (order->at[axis] < previous) return false;
    previous = order->at[axis];
  }
  return true;
}

static lw_list inverse_of(const lw_list *order) {
  lw_list inverse = {.count = order->count};
  for (int32_t axis = 0; axis < order->count; axis++) inverse.at[order->at[axis]] = axis;
  return inverse;
}

// A list with an entry for each axis of a permuted tensor, rearranged for the unpermuted one.
static void unpermute_list(lw_list *list, const lw_list *order) {
  const lw_list before = *list;
  for (int32_t axis = 0; axis < order->count; axis++) list->at[order->at[axis]] = before.at[axis];
}

static const lw_list *order_of(const lw_graph *graph, lw_value value) {
  const lw_node *permute = lw_made_by(graph, value, LW_OP_PERMUTE);
  return permute && !lw_is_constant(graph, permute->inputs[0]) ? &permute->attrs.order : NULL;
}

static bool same_order(const lw_list *a, const lw_list *b) {
  return a && a->count == b->count && memcmp(a->at, b->at, (size_t)a->count * sizeof *a->at) == 0;
}

// [N, spatial..., C] to [N, C, spatial...], where that is not its own inverse.
static bool leaves_channels_last(const lw_list *order) {
  for (int32_t axis = 2; axis < order->count; axis++)
    if (order->at[axis] != axis - 1) return false;
  return order->count >= 4 && order->at[0] == 0;
}

static bool is_free_to_unpermute(const lw_graph *graph, lw_value value, const lw_list *order) {
  if (value == LW_NO_VALUE || lw_has_data(graph, value) ||
      same_order(order_of(graph, value), order))
    return true;
  const lw_list inverse = inverse_of(order);
  return lw_keeps_order(lw_type_of(graph, lw_behind(graph, value, LW_OP_BROADCAST)), &inverse);
}

static lw_value unpermute(lw_rewriter *rewriter, lw_value value, const lw_list *order) {
  if (value == LW_NO_VALUE) return value;
  const lw_type *type = lw_type_of(rewriter->graph, value);
  const lw_list inverse = inverse_of(order);
  if (type->rank == 0) return value;
  if (same_order(order_of(rewriter->graph, value), order) || !lw_keeps_order(type, &inverse))
    return lw_emit_permute(rewriter, lw_emit_with_rank(rewriter, value, order->count), &inverse);
  lw_size dims[LW_MAX_RANK];
  for (int32_t axis = 0; axis < order->count; axis++)
    dims[order->at[axis]] = lw_dim_from_end(type, order->count - axis);
  return lw_emit_reshape(rewriter, value, order->count, dims);
}

// The permutation to sink below a node whose first `count` inputs all have its axes, or NULL.
static const lw_list *choose_order(const lw_graph *graph, const lw_node *node, int32_t count) {
  const lw_type *result = lw_type_of(graph, node->outputs[0]);
  for (int32_t i = 0; i < count; i++) {
    const lw_list *order = order_of(graph, node->inputs[i]);
    if (!order || order->count != result->rank) continue;
    if (lw_op_is_elementwise(node->op) && !lw_fills(lw_type_of(graph, node->inputs[i]), result))
      continue;
    // Images are worth one conversion, or a residual stream would never become channels-last.
    bool all_free = true;
    for (int32_t k = 0; k < count; k++)
      all_free &= is_free_to_unpermute(graph, node->inputs[k], order);
    if (all_free || leaves_channels_last(order)) return order;
  }
  return NULL;
}

static void unpermute_axes(lw_list *axes, const lw_list *order) {
  uint32_t chosen = 0;
  for (int32_t i = 0; i < axes->count; i++) chosen |= 1U << order->at[axes->at[i]];
  axes->count = 0;
  for (int32_t axis = 0; axis < order->count; axis++)
    if (chosen >> axis & 1) axes->at[axes->count++] = axis;
}

// Restates the node for unpermuted inputs, or returns false if it cannot be.
static bool unpermute_attrs(lw_node *node, const lw_list *order) {
  lw_attrs *attrs = &node->attrs;
  switch (node->op) {
  case LW_OP_SLICE:
  case LW_OP_CONCAT:
  case LW_OP_SCAN:
    attrs->axis = (int32_t)order->at[attrs->axis];
    return true;
  case LW_OP_PAD:
    unpermute_list(&attrs->pad.before, order);
    unpermute_list(&attrs->pad.after, order);
    return true;
  case LW_OP_QUANTIZE:
  case LW_OP_DEQUANTIZE:
    unpermute_list(&attrs->quantize.block, order);
    return true;
  case LW_OP_REDUCE:
    unpermute_axes(&attrs->reduce.axes, order);
    return attrs->reduce.axes.count <= 1 ||
           (attrs->fn != LW_REDUCE_ARGMAX && attrs->fn != LW_REDUCE_ARGMIN);
  case LW_OP_SOFTMAX:
  case LW_OP_NORM:
    return order->at[order->count - 1] == order->count - 1;
  default:
    return lw_op_is_elementwise(node->op);
  }
}

lw_value lw_rewrite_layout(lw_rewriter *rewriter, const lw_node *node) {
  const int32_t count = node->op == LW_OP_NORM ? 1 : node->input_count;
  const lw_list *order = choose_order(rewriter->graph, node, count);
  if (!order || order->count == 0) return LW_NO_VALUE;
  lw_node moved = *node;
  if (!unpermute_attrs(&moved, order)) return LW_NO_VALUE;
  lw_value inputs[LW_MAX_INPUTS];
  for (int32_t i = 0; i < node->input_count; i++)
    inputs[i] = i < count ? unpermute(rewriter, node->inputs[i], order) : node->inputs[i];
  return lw_emit_permute(rewriter, lw_emit_like(rewriter, &moved, inputs), order);
}
