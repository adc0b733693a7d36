// Shorthands for an op's row. Every name in a row is public and stored, so it can never change.
#ifndef LW_GRAPH_OPS_DEFINE_H
#define LW_GRAPH_OPS_DEFINE_H

#include "graph/ops/infer.h"

// The name in LW_OPS, then the other fields of lw_op_spec.
#define DEFINE_OP(name, ...) const lw_op_spec lw_op_##name = {#name, __VA_ARGS__}
#define FUNCTIONS(list) ((const lw_function[]){list(LW_FUNCTION){0}})
#define ATTRS(...) ((const lw_attr_spec[]){__VA_ARGS__, {0}})

// An attribute's name, its lw_attr_kind without the prefix, and its field in lw_attrs.
#define ATTR(name, kind, field, ...) {name, kind, offsetof(lw_attrs, field), __VA_ARGS__}
#define REQUIRED(name, kind, field) ATTR(name, LW_ATTR_##kind, field, .required = true)
#define OPTIONAL(name, kind, field, value) ATTR(name, LW_ATTR_##kind, field, .preset = (value))
#define LIST(name, kind, field, required)                                                          \
  ATTR(name, LW_ATTR_##kind, field, LW_COUNT_OF(((lw_attrs *)0)->field.at), required, 0)

#define FN REQUIRED("fn", FN, fn)
#define AXIS REQUIRED("axis", AXIS, axis)
#define DTYPE REQUIRED("dtype", DTYPE, dtype)
#define SHAPE LIST("shape", SIZE, shape, true)

#endif
