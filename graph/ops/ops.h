// The op table: each op's name, inputs, attributes, traits and shape inference.
#ifndef LW_GRAPH_OPS_OPS_H
#define LW_GRAPH_OPS_OPS_H

#include "graph/work.h"

typedef enum lw_attr_kind {
  LW_ATTR_FN,    // int32_t, given by name
  LW_ATTR_AXIS,  // int32_t, an axis of the first input
  LW_ATTR_DTYPE, // lw_dtype
  LW_ATTR_FLAG,  // bool
  LW_ATTR_INT,   // int64_t, of at most 32 bits
  LW_ATTR_SIZE,  // lw_size
  LW_ATTR_REAL,  // double
} lw_attr_kind;

typedef struct lw_attr_spec {
  const char *name;
  lw_attr_kind kind;
  size_t offset;    // in lw_attrs
  int32_t capacity; // of a list; zero for a single item
  bool required;
  double preset; // a single item's default; a list's is empty
} lw_attr_spec;

typedef struct lw_inference lw_inference;

// An op's row. All that follows the inputs has a default.
typedef struct lw_op_spec {
  const char *name;
  int32_t required_inputs, optional_inputs;
  bool variadic;    // more inputs may follow
  bool two_outputs; // rather than one
  bool view;        // graph/views.c gives its strides, and it has no kernel
  bool elementwise; // the inputs broadcast, and each result reads one element of each
  bool updates;     // the result is the first input with elements changed, and can take its memory
  bool always_runs; // although nothing reads its result
  bool is_private;  // only the library makes it, at load, so it is never stored
  int32_t body_count;                          // control flow has no kernel either
  int32_t min_rank;                            // of the first input
  uint32_t dtypes;                             // likewise, unless `functions` says
  const lw_function *functions;                // ends at a NULL name
  const lw_attr_spec *attrs;                   // likewise; may be NULL
  lw_status (*infer)(lw_inference *inference); // NULL if the result has the first input's type
  double (*terms)(const lw_sized_node *node);  // its work beyond touching each element once
} lw_op_spec;

extern const lw_op_spec *const lw_ops[LW_OP_COUNT];

static inline bool lw_op_is_view(lw_op op) { return lw_ops[op]->view; }
static inline bool lw_op_is_elementwise(lw_op op) { return lw_ops[op]->elementwise; }
static inline bool lw_op_updates(lw_op op) { return lw_ops[op]->updates; }

// Attributes by way of the table.

enum { LW_MAX_ATTRS = 10 };

// A node's attributes in the public form. `attrs` points into the rest.
typedef struct lw_attr_listing {
  size_t count;
  lw_attr attrs[LW_MAX_ATTRS];
  lw_attr_kind kinds[LW_MAX_ATTRS];
  int64_t ints[LW_MAX_ATTRS][LW_MAX_RANK];
  double reals[LW_MAX_ATTRS][LW_MAX_SPATIAL];
} lw_attr_listing;

lw_status lw_attrs_parse(const lw_sizes *sizes, const lw_op_spec *op, const lw_attr *given,
                         size_t count, lw_attrs *attrs, lw_error *error);
void lw_attrs_list(lw_op op, const lw_attrs *attrs, lw_attr_listing *listing);
bool lw_attrs_equal(lw_op op, const lw_attrs *a, const lw_attrs *b);
uint64_t lw_attrs_hash(lw_op op, const lw_attrs *attrs);
// Whether any size among them is a handle.
bool lw_attrs_vary(lw_op op, const lw_attrs *attrs);
// The node's attributes with every size a plain number.
lw_attrs lw_attrs_evaluate(const lw_node *node, const int64_t *numbers);

#endif
