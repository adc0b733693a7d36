// What the view ops do to strides.
#ifndef LW_GRAPH_VIEWS_H
#define LW_GRAPH_VIEWS_H

#include "base/attrs.h"

// Sets the strides of `view`, which has its dims, and its offset in elements from `x`. `attrs` are
// evaluated, and for restride `x` is dense. Only a reshape can fail, and then changes nothing.
bool lw_view_of(lw_op op, const lw_attrs *attrs, const lw_tensor *x, lw_tensor *view,
                int64_t *offset);

// The elements to copy to `result` to make it the view. That may get other dims, but stays dense.
lw_tensor lw_view_as_copy(lw_op op, const lw_attrs *attrs, const lw_tensor *x, lw_tensor *result);

#endif
