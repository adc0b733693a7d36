// Rewrites that drop elementwise work without changing any result.
#include "graph/passes/rewrite.h"

// Whether the node could meet a zero divisor that its own empty result would never have read.
static bool may_divide_nothing(const lw_graph *graph, const lw_node *node) {
  const lw_type *type = lw_type_of(graph, node->outputs[0]);
  if (node->op != LW_OP_BINARY || !lw_is_integer(type->dtype) ||
      !lw_binary_is(node->attrs.fn, LW_ROUNDS))
    return false;
  double divisor;
  if (lw_scalar_of(graph, node->inputs[1], &divisor) && divisor != 0) return false;
  for (int32_t axis = 0; axis < type->rank; axis++)
    if (lw_size_min(&graph->sizes, type->dims[axis]) < 1) return true;
  return false;
}

// Repeating comes after the op instead, where it is often not needed at all.
static lw_value hoist_above_broadcasts(lw_rewriter *rewriter, const lw_node *node) {
  lw_value inputs[LW_MAX_INPUTS];
  bool any = false;
  for (int32_t i = 0; i < node->input_count; i++) {
    const bool sets_shape = node->op == LW_OP_AFFINE && i == 0;
    inputs[i] =
        sets_shape ? node->inputs[i] : lw_behind(rewriter->graph, node->inputs[i], LW_OP_BROADCAST);
    any |= inputs[i] != node->inputs[i];
  }
  if (!any || may_divide_nothing(rewriter->graph, node)) return LW_NO_VALUE;
  return lw_emit_broadcast(rewriter, lw_emit_like(rewriter, node, inputs),
                           lw_type_of(rewriter->graph, node->outputs[0]));
}

static bool holds_every_value_of(lw_dtype wide, lw_dtype narrow) {
  if (narrow == LW_BOOL) return true;
  if (lw_is_fp8(narrow)) return lw_is_float(wide);
  return lw_is_float(wide) == lw_is_float(narrow) && lw_dtype_bits(wide) > lw_dtype_bits(narrow);
}

static lw_value rewrite_cast(lw_rewriter *rewriter, const lw_node *node) {
  const lw_graph *graph = rewriter->graph;
  const lw_value x = node->inputs[0];
  if (lw_dtype_of(graph, x) == node->attrs.dtype) return x;
  const lw_node *inner = lw_made_by(graph, x, LW_OP_CAST);
  if (inner && holds_every_value_of(inner->attrs.dtype, lw_dtype_of(graph, inner->inputs[0])))
    return lw_emit_like(rewriter, node, inner->inputs);
  return LW_NO_VALUE;
}

// Whether `x fn scalar` is x. Adding zero to a float is not: it loses the sign of -0.
static bool is_neutral(int32_t fn, lw_dtype dtype, double scalar) {
  switch (fn) {
  case LW_BINARY_MUL:
  case LW_BINARY_DIV:
  case LW_BINARY_POW:
    return scalar == 1;
  case LW_BINARY_AND:
    return dtype == LW_BOOL && scalar == 1;
  case LW_BINARY_ADD:
  case LW_BINARY_SUB:
  case LW_BINARY_OR:
    return !lw_is_float(dtype) && scalar == 0;
  default:
    return false;
  }
}

static lw_value rewrite_binary(lw_rewriter *rewriter, const lw_node *node) {
  const lw_graph *graph = rewriter->graph;
  const lw_type *type = lw_type_of(graph, node->outputs[0]);
  const int32_t fn = node->attrs.fn;
  if (fn == LW_BINARY_MUL && node->inputs[0] == node->inputs[1] && type->dtype != LW_BOOL)
    return lw_emit_unary(rewriter, LW_UNARY_SQUARE, node->inputs[0]);
  const bool commutes = fn != LW_BINARY_SUB && fn != LW_BINARY_DIV && fn != LW_BINARY_POW;
  for (int side = 0; side <= commutes; side++) {
    const lw_value x = node->inputs[side];
    double scalar;
    if (!lw_scalar_of(graph, node->inputs[1 - side], &scalar) ||
        lw_dtype_of(graph, x) != type->dtype)
      continue;
    if (is_neutral(fn, type->dtype, scalar)) return lw_emit_broadcast(rewriter, x, type);
    if (fn == LW_BINARY_POW && scalar == 2)
      return lw_emit_broadcast(rewriter, lw_emit_unary(rewriter, LW_UNARY_SQUARE, x), type);
  }
  return LW_NO_VALUE;
}

static lw_value rewrite_where(lw_rewriter *rewriter, const lw_node *node) {
  double condition;
  if (!lw_scalar_of(rewriter->graph, node->inputs[0], &condition)) return LW_NO_VALUE;
  return lw_emit_broadcast(rewriter, node->inputs[condition != 0 ? 1 : 2],
                           lw_type_of(rewriter->graph, node->outputs[0]));
}

lw_value lw_rewrite_arithmetic(lw_rewriter *rewriter, const lw_node *node) {
  if (!lw_op_is_elementwise(node->op)) return LW_NO_VALUE;
  lw_value result = LW_NO_VALUE;
  if (node->op == LW_OP_CAST) result = rewrite_cast(rewriter, node);
  if (node->op == LW_OP_BINARY) result = rewrite_binary(rewriter, node);
  if (node->op == LW_OP_WHERE) result = rewrite_where(rewriter, node);
  return result >= 0 ? result : hoist_above_broadcasts(rewriter, node);
}
