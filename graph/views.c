#include "graph/views.h"

// From the last axis on, each new dimension is cut from a run of x's axes that is evenly strided.
static bool reshape(const lw_tensor *x, lw_tensor *view) {
  int64_t strides[LW_MAX_RANK];
  int32_t source = x->rank;
  int64_t left = 1; // elements of the current run that no new dimension has yet
  int64_t stride = 1;
  for (int32_t axis = view->rank - 1; axis >= 0; axis--) {
    while (left % view->dims[axis] != 0) {
      if (x->dims[--source] == 1) continue;
      if (left == 1)
        stride = x->strides[source];
      else if (x->strides[source] != stride * left)
        return false;
      left *= x->dims[source];
    }
    strides[axis] = stride;
    stride *= view->dims[axis];
    left /= view->dims[axis];
  }
  memcpy(view->strides, strides, (size_t)view->rank * sizeof *strides);
  return true;
}

bool lw_view_of(lw_op op, const lw_attrs *attrs, const lw_tensor *x, lw_tensor *view,
                int64_t *offset) {
  *offset = 0;
  if (lw_tensor_count(view) == 0) {
    lw_tensor_make_dense(view);
    return true;
  }
  if (op == LW_OP_RESHAPE) return reshape(x, view);
  if (op == LW_OP_BROADCAST) {
    const lw_tensor repeated = lw_tensor_broadcast(x, view->rank, view->dims);
    memcpy(view->strides, repeated.strides, sizeof view->strides);
    return true;
  }
  for (int32_t axis = 0; axis < view->rank; axis++) {
    if (op == LW_OP_RESTRIDE)
      view->strides[axis] = view->dims[axis] == 1 ? 1 : attrs->restride.strides.at[axis];
    else
      view->strides[axis] = x->strides[op == LW_OP_PERMUTE ? attrs->order.at[axis] : axis];
  }
  if (op == LW_OP_RESTRIDE) *offset = attrs->restride.offset;
  if (op == LW_OP_SLICE) {
    *offset = attrs->slice.start * x->strides[attrs->axis];
    if (view->dims[attrs->axis] > 1) view->strides[attrs->axis] *= attrs->slice.step;
  }
  return true;
}

lw_tensor lw_view_as_copy(lw_op op, const lw_attrs *attrs, const lw_tensor *x, lw_tensor *result) {
  lw_tensor from = *result;
  int64_t offset;
  if (!lw_view_of(op, attrs, x, &from, &offset)) { // so give the result x's shape instead
    from = *x;
    result->rank = x->rank;
    memcpy(result->dims, x->dims, sizeof x->dims);
    lw_tensor_make_dense(result);
  }
  from.data = lw_tensor_at(x, offset);
  return from;
}
