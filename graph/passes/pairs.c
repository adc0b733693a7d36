// Complex numbers reach the graph as their real and imaginary parts. Where the two are split from
// one tensor, viewed alike and joined again, this views the pairs instead, and nothing is copied.
#include "graph/passes/rewrite.h"

enum { MAX_VIEWS = 12 };

static bool can_follow(const lw_node *a, const lw_node *b) {
  return a && b && a->op == b->op &&
         (a->op == LW_OP_RESHAPE || a->op == LW_OP_PERMUTE || a->op == LW_OP_SLICE ||
          a->op == LW_OP_BROADCAST);
}

static bool split_a_pair(const lw_graph *graph, const lw_node *a, const lw_node *b) {
  return a->op == LW_OP_SLICE && a->inputs[0] == b->inputs[0] && a->attrs.axis == b->attrs.axis &&
         lw_type_of(graph, a->inputs[0])->dims[a->attrs.axis] == 2 && a->attrs.slice.start == 0 &&
         b->attrs.slice.start == 1 && a->attrs.slice.length == 1 && b->attrs.slice.length == 1;
}

// The slice's input, in the slice's shape followed by an axis for the pair.
static lw_value emit_pairs(lw_rewriter *rewriter, const lw_node *slice) {
  lw_type type = *lw_type_of(rewriter->graph, slice->inputs[0]);
  const int32_t last = type.rank;
  if (last == LW_MAX_RANK) return LW_FAILED;
  type.dims[type.rank++] = 1;
  if (slice->attrs.axis == last - 1) {
    type.dims[last - 1] = 1;
    type.dims[last] = 2;
    return lw_emit_reshape(rewriter, slice->inputs[0], type.rank, type.dims);
  }
  lw_list order = {.count = type.rank};
  for (int32_t axis = 0; axis < last; axis++) order.at[axis] = axis;
  order.at[slice->attrs.axis] = last;
  order.at[last] = slice->attrs.axis;
  return lw_emit_permute(rewriter,
                         lw_emit_reshape(rewriter, slice->inputs[0], type.rank, type.dims), &order);
}

static lw_value view_pairs(lw_rewriter *rewriter, const lw_node *view, lw_value pairs) {
  lw_attrs attrs = view->attrs;
  if (view->op != LW_OP_SLICE) {
    lw_list *list = view->op == LW_OP_PERMUTE ? &attrs.order : &attrs.shape;
    if (list->count == LW_MAX_RANK) return LW_FAILED;
    list->at[list->count] = view->op == LW_OP_PERMUTE ? list->count : 2;
    list->count++;
  }
  return lw_emit(rewriter, view->op, &pairs, 1, &attrs);
}

lw_value lw_rewrite_pairs(lw_rewriter *rewriter, const lw_node *node) {
  const lw_graph *graph = rewriter->graph;
  if (!lw_makes_pairs(graph, node)) return LW_NO_VALUE;
  const lw_node *views[MAX_VIEWS];
  const lw_node *a = lw_info(graph, node->inputs[0])->producer;
  const lw_node *b = lw_info(graph, node->inputs[1])->producer;
  size_t count = 0;
  for (;;) {
    if (!can_follow(a, b)) return LW_NO_VALUE;
    if (split_a_pair(graph, a, b)) break;
    if (count == MAX_VIEWS || !lw_attrs_equal(a->op, &a->attrs, &b->attrs)) return LW_NO_VALUE;
    views[count++] = a;
    a = lw_info(graph, a->inputs[0])->producer;
    b = lw_info(graph, b->inputs[0])->producer;
  }
  lw_value pairs = emit_pairs(rewriter, a);
  while (count > 0) pairs = view_pairs(rewriter, views[--count], pairs);
  const lw_type *type = lw_type_of(graph, node->outputs[0]);
  return lw_emit_reshape(rewriter, pairs, type->rank, type->dims);
}
