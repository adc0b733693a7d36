// Rewrites that drop or merge the ops that only arrange elements.
#include "graph/passes/rewrite.h"

static lw_value rewrite_reshape(lw_rewriter *rewriter, const lw_node *node) {
  const lw_graph *graph = rewriter->graph;
  const lw_value x = node->inputs[0];
  const lw_type *type = lw_type_of(graph, node->outputs[0]);
  if (lw_same_dims(lw_type_of(graph, x), type)) return x;
  const lw_node *inner = lw_info(graph, x)->producer;
  if (!inner || !lw_op_is_view(inner->op)) return LW_NO_VALUE;
  const lw_type *source = lw_type_of(graph, inner->inputs[0]);
  if (inner->op == LW_OP_RESHAPE ||
      (inner->op == LW_OP_PERMUTE && lw_keeps_order(source, &inner->attrs.order)))
    return lw_emit_like(rewriter, node, inner->inputs);
  if (inner->op == LW_OP_BROADCAST && lw_type_count(source) == 1)
    return lw_emit_broadcast(rewriter, lw_emit_with_rank(rewriter, inner->inputs[0], 0), type);
  return LW_NO_VALUE;
}

static lw_value rewrite_permute(lw_rewriter *rewriter, const lw_node *node) {
  const lw_graph *graph = rewriter->graph;
  const lw_value x = node->inputs[0];
  lw_list order = node->attrs.order;
  bool moves = false;
  for (int32_t axis = 0; axis < order.count; axis++) moves |= order.at[axis] != axis;
  if (!moves) return x;
  const lw_node *inner = lw_made_by(graph, x, LW_OP_PERMUTE);
  if (inner) {
    for (int32_t axis = 0; axis < order.count; axis++)
      order.at[axis] = inner->attrs.order.at[order.at[axis]];
    return lw_emit_permute(rewriter, inner->inputs[0], &order);
  }
  inner = lw_made_by(graph, x, LW_OP_BROADCAST);
  if (!inner) return LW_NO_VALUE;
  const lw_value source = lw_emit_with_rank(rewriter, inner->inputs[0], order.count);
  return lw_emit_broadcast(rewriter, lw_emit_permute(rewriter, source, &order),
                           lw_type_of(graph, node->outputs[0]));
}

static lw_value rewrite_slice(lw_rewriter *rewriter, const lw_node *node) {
  const lw_graph *graph = rewriter->graph;
  const lw_type *whole = lw_type_of(graph, node->inputs[0]);
  const lw_type *part = lw_type_of(graph, node->outputs[0]);
  if (node->attrs.slice.start == 0 && node->attrs.slice.step == 1 && lw_same_dims(whole, part))
    return node->inputs[0];
  const lw_node *broadcast = lw_made_by(graph, node->inputs[0], LW_OP_BROADCAST);
  if (!broadcast) return LW_NO_VALUE;
  lw_value source = broadcast->inputs[0];
  if (lw_dim_from_end(lw_type_of(graph, source), whole->rank - node->attrs.axis) != 1) {
    source = lw_emit_with_rank(rewriter, source, whole->rank);
    source = lw_emit_like(rewriter, node, &source);
  }
  return lw_emit_broadcast(rewriter, source, part);
}

static lw_value rewrite_broadcast(lw_rewriter *rewriter, const lw_node *node) {
  const lw_graph *graph = rewriter->graph;
  const lw_value x = node->inputs[0];
  const lw_type *type = lw_type_of(graph, node->outputs[0]);
  // A varying dimension never stretches, so where it must be one, later rewrites must see a one.
  lw_type source = *lw_type_of(graph, x);
  for (int32_t axis = 0; axis < source.rank; axis++)
    if (lw_dim_from_end(type, source.rank - axis) == 1) source.dims[axis] = 1;
  if (!lw_same_dims(&source, lw_type_of(graph, x)))
    return lw_emit_broadcast(rewriter, lw_emit_reshape(rewriter, x, source.rank, source.dims),
                             type);
  if (lw_fills(&source, type)) return lw_emit_with_rank(rewriter, x, type->rank);
  const lw_node *inner = lw_made_by(graph, x, LW_OP_BROADCAST);
  return inner ? lw_emit_like(rewriter, node, inner->inputs) : LW_NO_VALUE;
}

static lw_value rewrite_concat(lw_rewriter *rewriter, const lw_node *node) {
  lw_value kept[LW_MAX_INPUTS];
  int32_t count = 0;
  for (int32_t i = 0; i < node->input_count; i++)
    if (lw_type_of(rewriter->graph, node->inputs[i])->dims[node->attrs.axis] != 0)
      kept[count++] = node->inputs[i];
  if (count <= 1) return count ? kept[0] : node->inputs[0];
  if (count == node->input_count) return LW_NO_VALUE;
  return lw_emit(rewriter, LW_OP_CONCAT, kept, (size_t)count, &node->attrs);
}

static lw_value rewrite_pad(lw_rewriter *rewriter, const lw_node *node) {
  (void)rewriter;
  for (int32_t axis = 0; axis < node->attrs.pad.before.count; axis++)
    if (node->attrs.pad.before.at[axis] || node->attrs.pad.after.at[axis]) return LW_NO_VALUE;
  return node->inputs[0];
}

lw_value lw_rewrite_views(lw_rewriter *rewriter, const lw_node *node) {
  static lw_rewrite *const by_op[LW_OP_COUNT] = {
      [LW_OP_RESHAPE] = rewrite_reshape, [LW_OP_PERMUTE] = rewrite_permute,
      [LW_OP_SLICE] = rewrite_slice,     [LW_OP_BROADCAST] = rewrite_broadcast,
      [LW_OP_CONCAT] = rewrite_concat,   [LW_OP_PAD] = rewrite_pad};
  return by_op[node->op] ? by_op[node->op](rewriter, node) : LW_NO_VALUE;
}
