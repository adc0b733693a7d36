// Shorthands for what rewrites build and look for most.
#include "graph/passes/rewrite.h"

lw_value lw_emit_reshape(lw_rewriter *rewriter, lw_value x, int32_t rank, const lw_size *dims) {
  lw_attrs attrs = {.shape.count = rank};
  for (int32_t axis = 0; axis < rank; axis++) attrs.shape.at[axis] = dims[axis];
  return lw_emit(rewriter, LW_OP_RESHAPE, &x, 1, &attrs);
}

lw_value lw_emit_broadcast(lw_rewriter *rewriter, lw_value x, const lw_type *like) {
  lw_attrs attrs = {.shape.count = like->rank};
  memcpy(attrs.shape.at, like->dims, sizeof like->dims);
  return lw_emit(rewriter, LW_OP_BROADCAST, &x, 1, &attrs);
}

lw_value lw_emit_with_rank(lw_rewriter *rewriter, lw_value x, int32_t rank) {
  if (x < 0) return x;
  lw_size dims[LW_MAX_RANK];
  for (int32_t axis = 0; axis < rank; axis++)
    dims[axis] = lw_dim_from_end(lw_type_of(rewriter->graph, x), rank - axis);
  return lw_emit_reshape(rewriter, x, rank, dims);
}

lw_value lw_emit_permute(lw_rewriter *rewriter, lw_value x, const lw_list *order) {
  return lw_emit(rewriter, LW_OP_PERMUTE, &x, 1, &(lw_attrs){.order = *order});
}

lw_value lw_emit_transpose(lw_rewriter *rewriter, lw_value x) {
  if (x < 0 || lw_type_of(rewriter->graph, x)->rank < 2) return LW_FAILED;
  lw_list order = {.count = lw_type_of(rewriter->graph, x)->rank};
  for (int32_t axis = 0; axis < order.count; axis++) order.at[axis] = axis;
  order.at[order.count - 1]--;
  order.at[order.count - 2]++;
  return lw_emit_permute(rewriter, x, &order);
}

lw_value lw_emit_slice(lw_rewriter *rewriter, lw_value x, int32_t axis, lw_size start,
                       lw_size length, int64_t step) {
  const lw_attrs attrs = {.axis = axis, .slice = {start, length, step}};
  return lw_emit(rewriter, LW_OP_SLICE, &x, 1, &attrs);
}

lw_value lw_emit_cast(lw_rewriter *rewriter, lw_value x, lw_dtype dtype) {
  return lw_emit(rewriter, LW_OP_CAST, &x, 1, &(lw_attrs){.dtype = dtype});
}

lw_value lw_emit_unary(lw_rewriter *rewriter, lw_unary fn, lw_value x) {
  return lw_emit(rewriter, LW_OP_UNARY, &x, 1, &(lw_attrs){.fn = (int32_t)fn});
}

lw_value lw_emit_binary(lw_rewriter *rewriter, lw_binary fn, lw_value a, lw_value b) {
  return lw_emit(rewriter, LW_OP_BINARY, (lw_value[]){a, b}, 2, &(lw_attrs){.fn = (int32_t)fn});
}

lw_value lw_beside_scalar(const lw_graph *graph, lw_value value, lw_binary fn, double *scalar) {
  const lw_node *node = lw_made_by_fn(graph, value, LW_OP_BINARY, (int32_t)fn);
  const int sides = fn == LW_BINARY_ADD || fn == LW_BINARY_MUL ? 2 : 1;
  const lw_type *type = node ? lw_type_of(graph, value) : NULL;
  for (int side = 0; node && side < sides; side++) {
    const lw_type *other = lw_type_of(graph, node->inputs[side]);
    if (other->dtype == type->dtype && lw_same_dims(other, type) &&
        lw_scalar_of(graph, node->inputs[1 - side], scalar))
      return node->inputs[side];
  }
  return LW_NO_VALUE;
}
