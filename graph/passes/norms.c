// Rewrites that find layer and RMS norms which a model writes out.
#include "graph/passes/rewrite.h"

// The node that reduces some tensor by `fn` over its last axis to give `value`, or NULL.
static const lw_node *row_statistic(const lw_graph *graph, lw_value value, lw_reduce fn) {
  const lw_node *reduce = lw_made_by_fn(graph, value, LW_OP_REDUCE, (int32_t)fn);
  const lw_list *axes = reduce ? &reduce->attrs.reduce.axes : NULL;
  return axes && axes->count == 1 && axes->at[0] == lw_type_of(graph, value)->rank - 1 ? reduce
                                                                                       : NULL;
}

// x, if the value is x less the mean of each row; or LW_NO_VALUE.
static lw_value uncentred(const lw_graph *graph, lw_value value) {
  const lw_node *sub = lw_made_by_fn(graph, value, LW_OP_BINARY, LW_BINARY_SUB);
  const lw_node *mean = sub ? row_statistic(graph, sub->inputs[1], LW_REDUCE_MEAN) : NULL;
  return mean && mean->inputs[0] == sub->inputs[0] ? sub->inputs[0] : LW_NO_VALUE;
}

static bool is_mean_square(const lw_graph *graph, lw_value value, lw_value of) {
  const lw_node *variance = row_statistic(graph, value, LW_REDUCE_VARIANCE);
  if (variance)
    return variance->attrs.reduce.correction == 0 && variance->inputs[0] == uncentred(graph, of);
  const lw_node *mean = row_statistic(graph, value, LW_REDUCE_MEAN);
  const lw_node *square =
      mean ? lw_made_by_fn(graph, mean->inputs[0], LW_OP_UNARY, LW_UNARY_SQUARE) : NULL;
  return square && square->inputs[0] == of;
}

// What `factor` is the square root of, for a quotient; or the reciprocal one, for a product.
static lw_value under_root(const lw_graph *graph, int32_t fn, lw_value factor) {
  const lw_node *root = lw_made_by_fn(graph, factor, LW_OP_UNARY,
                                      fn == LW_BINARY_DIV ? LW_UNARY_SQRT : LW_UNARY_RSQRT);
  if (root) return root->inputs[0];
  double exponent;
  const lw_value base = lw_beside_scalar(graph, factor, LW_BINARY_POW, &exponent);
  return base >= 0 && exponent == (fn == LW_BINARY_DIV ? 0.5 : -0.5) ? base : LW_NO_VALUE;
}

static lw_value find_norm(lw_rewriter *rewriter, int32_t fn, lw_value x, lw_value factor) {
  const lw_graph *graph = rewriter->graph;
  lw_attrs attrs = {.fn = LW_NORM_RMS};
  const lw_value mean_square =
      lw_beside_scalar(graph, under_root(graph, fn, factor), LW_BINARY_ADD, &attrs.epsilon);
  if (!is_mean_square(graph, mean_square, x)) return LW_NO_VALUE;
  if (uncentred(graph, x) != LW_NO_VALUE) {
    attrs.fn = LW_NORM_LAYER;
    x = uncentred(graph, x);
  }
  return lw_emit(rewriter, LW_OP_NORM, &x, 1, &attrs);
}

// Makes `vector` the norm's weight (input 1) or bias (input 2).
static lw_value absorb(lw_rewriter *rewriter, lw_value normed, lw_value vector, int input) {
  const lw_graph *graph = rewriter->graph;
  const lw_node *norm = lw_made_once_by(graph, normed, LW_OP_NORM);
  if (!norm || norm->inputs[input] != LW_NO_VALUE || norm->inputs[2] != LW_NO_VALUE ||
      !lw_is_per_channel(lw_type_of(graph, vector), lw_type_of(graph, normed)))
    return LW_NO_VALUE;
  lw_value inputs[] = {norm->inputs[0], norm->inputs[1], LW_NO_VALUE};
  inputs[input] = lw_emit_with_rank(rewriter, vector, 1);
  return lw_emit_like(rewriter, norm, inputs);
}

// A norm works in fp32 anyway, so casts to it and back are needless.
static lw_value drop_casts(lw_rewriter *rewriter, const lw_node *downcast) {
  const lw_graph *graph = rewriter->graph;
  const lw_node *norm = lw_made_once_by(graph, downcast->inputs[0], LW_OP_NORM);
  const lw_node *upcast = norm ? lw_made_by(graph, norm->inputs[0], LW_OP_CAST) : NULL;
  if (!upcast || upcast->attrs.dtype != LW_F32 || !lw_is_half(downcast->attrs.dtype) ||
      lw_dtype_of(graph, upcast->inputs[0]) != downcast->attrs.dtype)
    return LW_NO_VALUE;
  return lw_emit_like(rewriter, norm,
                      (lw_value[]){upcast->inputs[0], norm->inputs[1], norm->inputs[2]});
}

lw_value lw_rewrite_norms(lw_rewriter *rewriter, const lw_node *node) {
  if (node->op == LW_OP_CAST) return drop_casts(rewriter, node);
  if (node->op != LW_OP_BINARY ||
      !lw_computes_in_f32(lw_dtype_of(rewriter->graph, node->outputs[0])))
    return LW_NO_VALUE;
  const int32_t fn = node->attrs.fn;
  if (fn == LW_BINARY_DIV) return find_norm(rewriter, fn, node->inputs[0], node->inputs[1]);
  lw_value result = LW_NO_VALUE;
  for (int side = 0; side < 2 && result < 0; side++) {
    const lw_value x = node->inputs[side];
    const lw_value other = node->inputs[1 - side];
    if (fn == LW_BINARY_MUL) result = find_norm(rewriter, fn, x, other);
    if (fn == LW_BINARY_MUL && result < 0) result = absorb(rewriter, x, other, 1);
    if (fn == LW_BINARY_ADD) result = absorb(rewriter, x, other, 2);
  }
  return result;
}
