// A composite op on its way to ordinary nodes, for the files of this folder.
#ifndef LW_GRAPH_LOWER_EXPANSION_H
#define LW_GRAPH_LOWER_EXPANSION_H

#include "graph/ops/infer.h"

enum { MAX_INPUTS = 5 };

typedef struct composite_attrs {
  lw_attrs op; // first, so that one parse fills it and the rest
  bool channels_first;
  lw_size groups;
} composite_attrs;

typedef struct expansion {
  lw_graph *graph;
  lw_op op;
  composite_attrs attrs;
  lw_value in[MAX_INPUTS]; // LW_NO_VALUE where left out
  lw_inference checks;     // on the composite's own inputs
  lw_status status;        // the first failure to build
} expansion;

// Shorthands. After a failure each gives the composite's first input, so callers need not check.

static inline lw_value emit(expansion *e, lw_op op, const lw_value *inputs, size_t count,
                            lw_attrs attrs) {
  lw_node *node;
  if (e->status != LW_OK) return e->in[0];
  e->status = lw_graph_make_node(e->graph, op, e->checks.name, inputs, count, &attrs, &node,
                                 e->checks.error);
  if (e->status == LW_OK) e->status = lw_graph_append(e->graph, node, e->checks.error);
  return e->status == LW_OK ? node->outputs[0] : e->in[0];
}

static inline lw_value binary(expansion *e, lw_binary fn, lw_value a, lw_value b) {
  return emit(e, LW_OP_BINARY, (lw_value[]){a, b}, 2, (lw_attrs){.fn = (int32_t)fn});
}

static inline lw_value cast(expansion *e, lw_value x, lw_dtype dtype) {
  if (lw_dtype_of(e->graph, x) == dtype) return x;
  return emit(e, LW_OP_CAST, &x, 1, (lw_attrs){.dtype = dtype});
}

static inline lw_dtype working_dtype(const expansion *e) {
  return e->checks.in[0]->dtype == LW_F64 ? LW_F64 : LW_F32;
}

static inline lw_value upcast(expansion *e, lw_value x) { return cast(e, x, working_dtype(e)); }

static inline lw_value scalar(expansion *e, double number) {
  const lw_dtype dtype = working_dtype(e);
  void *data = lw_arena_allocate(&e->graph->arena, 1, sizeof number);
  lw_value value = e->in[0];
  if (!data) e->status = lw_no_memory(e->checks.error);
  if (!data || e->status != LW_OK) return value;
  const float narrow = (float)number;
  memcpy(data, dtype == LW_F64 ? (const void *)&number : &narrow, lw_dtype_size(dtype));
  e->status = lw_graph_add_constant(e->graph, dtype, 0, NULL, data, lw_dtype_size(dtype), &value,
                                    e->checks.error);
  return value;
}

static inline lw_value reshape(expansion *e, lw_value x, const lw_type *like) {
  if (lw_same_dims(lw_type_of(e->graph, x), like)) return x;
  lw_attrs attrs = {.shape.count = like->rank};
  memcpy(attrs.shape.at, like->dims, sizeof like->dims);
  return emit(e, LW_OP_RESHAPE, &x, 1, attrs);
}

// As NumPy's moveaxis.
static inline lw_value move_axis(expansion *e, lw_value x, int32_t from, int32_t to) {
  if (from == to || e->status != LW_OK) return x;
  lw_attrs attrs = {.order.count = lw_type_of(e->graph, x)->rank};
  for (int32_t axis = 0, next = 0; axis < attrs.order.count; axis++) {
    next += next == from;
    attrs.order.at[axis] = axis == to ? from : next++;
  }
  return emit(e, LW_OP_PERMUTE, &x, 1, attrs);
}

// The expansions that have a file of their own.
lw_status lw_expand_deform_conv(expansion *e, lw_value *y);

#endif
