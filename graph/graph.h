// The IR: values and nodes in an order that can be run. Every node in it has passed shape
// inference.
#ifndef LW_GRAPH_GRAPH_H
#define LW_GRAPH_GRAPH_H

#include "base/attrs.h"
#include "base/error.h"
#include "base/memory.h"
#include "base/tensor.h"
#include "graph/constant.h"
#include "graph/format/file.h"
#include "graph/sizes.h"

enum {
  LW_MAX_INPUTS = 64, // of one node
  LW_MAX_OUTPUTS = 64,
  LW_MAX_NODES = 1 << 18,
  LW_MAX_VALUES = 1 << 20,
  LW_MAX_EXPRESSIONS = 1 << 13,
  LW_MAX_NESTING = 16,     // of bodies within bodies
  LW_MAX_BODIES = 1 << 10, // at all depths
  LW_MAX_NAME = 1 << 10,   // longer names are cut
};

// Of one tensor, counting an empty dimension as one.
#define LW_MAX_ELEMENTS (INT64_C(1) << 36)

typedef struct lw_type {
  lw_dtype dtype;
  int32_t rank;
  lw_size dims[LW_MAX_RANK];
} lw_type;

typedef struct lw_node {
  lw_op op;
  int32_t index; // in the graph's nodes
  const char *name;
  const char *merged; // as in lw_node_info
  // An optional input that is left out holds LW_NO_VALUE, even at the end.
  int32_t input_count, output_count;
  lw_value *inputs;
  lw_value outputs[LW_MAX_OUTPUTS];
  lw_attrs attrs;
  int32_t body_count;
  lw_graph *bodies[2]; // which the graph owns, and no other node has
} lw_node;

typedef enum lw_value_kind { LW_INPUT, LW_CONSTANT, LW_STATE, LW_COMPUTED } lw_value_kind;

typedef struct lw_value_info {
  lw_type type;
  lw_value_kind kind;
  const char *name;      // of an input or a state
  lw_node *producer;     // of a computed value
  lw_constant *constant; // a constant's bytes, or a state's first ones
  lw_value update;       // a state's next content, or LW_NO_VALUE
  int32_t uses;          // by nodes, outputs and updates, as lw_graph_prune last counted them
} lw_value_info;

typedef LW_ARRAY(lw_value) lw_values;

// Of a graph's bodies, and theirs.
typedef struct lw_nesting {
  size_t depth, bodies, nodes;
} lw_nesting;

// Nodes, values and constants live in the arena, so pointers to them outlast additions.
struct lw_graph {
  lw_arena arena;
  lw_sizes sizes;
  LW_ARRAY(lw_node *) nodes;
  LW_ARRAY(lw_value_info *) values;
  LW_ARRAY(lw_constant *) constants;
  lw_values inputs, outputs, states;
  LW_ARRAY(lw_graph *) bodies;
  lw_nesting nested;
  lw_weight_source weights;
  double given_bytes;  // of constants that the caller gave, or that the file embeds
  lw_mapped_file file; // which constants may point into
};

static inline lw_value_info *lw_info(const lw_graph *graph, lw_value value) {
  return graph->values.at[value];
}

static inline const lw_type *lw_type_of(const lw_graph *graph, lw_value value) {
  return &lw_info(graph, value)->type;
}

static inline lw_dtype lw_dtype_of(const lw_graph *graph, lw_value value) {
  return lw_type_of(graph, value)->dtype;
}

// These three accept LW_NO_VALUE.
static inline bool lw_is_constant(const lw_graph *graph, lw_value value) {
  return value >= 0 && lw_info(graph, value)->kind == LW_CONSTANT;
}

// The value's producer, if it is of that op, or NULL.
static inline const lw_node *lw_made_by(const lw_graph *graph, lw_value value, lw_op op) {
  const lw_node *node = value >= 0 ? lw_info(graph, value)->producer : NULL;
  return node && node->op == op ? node : NULL;
}

static inline const lw_node *lw_made_by_fn(const lw_graph *graph, lw_value value, lw_op op,
                                           int32_t fn) {
  const lw_node *node = lw_made_by(graph, value, op);
  return node && node->attrs.fn == fn ? node : NULL;
}

// The first input of the value's producer, if that is of the op, and otherwise the value itself.
static inline lw_value lw_behind(const lw_graph *graph, lw_value value, lw_op op) {
  const lw_node *node = lw_made_by(graph, value, op);
  return node ? node->inputs[0] : value;
}

// The operand of a binary node that is not `value`.
static inline lw_value lw_other_operand(const lw_node *node, lw_value value) {
  return node->inputs[node->inputs[0] == value];
}

// A dimension counted from the end, the last being 1. It is one where the type has no such axis.
static inline lw_size lw_dim_from_end(const lw_type *type, int32_t position) {
  return position <= type->rank ? type->dims[type->rank - position] : 1;
}

static inline void lw_substitute(const lw_value *replacements, lw_value *values, size_t count) {
  for (size_t i = 0; i < count; i++)
    if (values[i] != LW_NO_VALUE) values[i] = replacements[values[i]];
}

// The number of elements, or -1 if it varies between calls.
int64_t lw_type_count(const lw_type *type);

// Whether the dims are the same numbers and handles.
bool lw_same_dims(const lw_type *a, const lw_type *b);

// Whether `operand`, which broadcasts to `result`, does so without repeating any element.
bool lw_fills(const lw_type *operand, const lw_type *result);

// Whether `operand` has exactly one element for each position of `result`'s last axis.
bool lw_is_per_channel(const lw_type *operand, const lw_type *result);

// Whether the node joins two tensors into a last axis of two, as complex numbers are held.
bool lw_makes_pairs(const lw_graph *graph, const lw_node *node);

// Whether the value is a constant of one element, or a broadcast of one; if so, gives it.
bool lw_scalar_of(const lw_graph *graph, lw_value value, double *scalar);

// Gives a constant's dense bytes, fetching them if they are kept elsewhere. They may be gone once
// the model is made, are aligned only to their element type, and have no slack.
lw_status lw_graph_acquire(const lw_graph *graph, lw_value value, const void **data,
                           lw_error *error);
void lw_graph_release(const lw_graph *graph, lw_value value, const void *data);

// A dense tensor of the type, without data. `numbers` may be NULL if no dimension varies.
lw_tensor lw_tensor_of(const lw_type *type, const int64_t *numbers);

// Adds a value whose type is known to be sound.
lw_status lw_graph_add_value(lw_graph *graph, lw_value_info info, lw_value *value, lw_error *error);

// Gives the graph's own copy, or NULL if out of memory. It takes `constant.owned` either way.
lw_constant *lw_graph_hold(lw_graph *graph, lw_constant constant);

// Checks a constant's type, which has no varying dims, against its bytes, and adds it.
lw_status lw_graph_add_held(lw_graph *graph, const lw_type *type, lw_constant *constant,
                            lw_value *value, lw_error *error);

// A copy in the arena, cut to the limit. NULL counts as empty, and comes back if out of memory.
const char *lw_graph_name(lw_graph *graph, const char *name);

// Points the guard at the graph's own copies of its texts. False if out of memory.
bool lw_graph_own_texts(lw_graph *graph, lw_guard *guard);

// Adds a guard on sizes, whose relation is the one named.
lw_status lw_graph_require(lw_graph *graph, const char *relation, lw_guard guard, lw_error *error);

// Checks a node and makes its outputs, but leaves it out of the graph's order. `name` is not
// copied.
lw_status lw_graph_make_node(lw_graph *graph, lw_op op, const char *name, const lw_value *inputs,
                             size_t input_count, const lw_attrs *attrs, lw_node **node,
                             lw_error *error);
lw_status lw_graph_append(lw_graph *graph, lw_node *node, lw_error *error);

// These two take as many of the graph's bodies as the op has, or NULL for none.
lw_status lw_graph_make_node_with(lw_graph *graph, lw_op op, const char *name,
                                  lw_graph *const *bodies, const lw_value *inputs,
                                  size_t input_count, const lw_attrs *attrs, lw_node **node,
                                  lw_error *error);
lw_status lw_graph_add_node_with(lw_graph *graph, const char *op, const char *name,
                                 lw_graph *const *bodies, const lw_value *inputs,
                                 size_t input_count, const lw_attr *attrs, size_t attr_count,
                                 lw_value *outputs, size_t output_count, lw_error *error);
size_t lw_body_count(const char *op);
lw_status lw_check_nesting(size_t depth, size_t bodies, lw_error *error);
// Appends to the graph's bodies. It takes `body` even on failure.
lw_status lw_graph_adopt(lw_graph *graph, lw_graph *body, lw_error *error);

// How many of a node's first inputs a loop replaces with its body's outputs.
static inline size_t lw_carried_count(const lw_node *node) {
  if (node->op == LW_OP_FOR) return (size_t)node->attrs.loop.carried;
  return node->op == LW_OP_WHILE ? (size_t)node->output_count : 0;
}

// The copy borrows the original's constants.
lw_status lw_graph_clone(const lw_graph *graph, lw_graph **copy, lw_error *error);

// Drops what no output or assertion needs, renumbers the values, and counts their uses.
lw_status lw_graph_prune(lw_graph *graph, lw_error *error);

// Frees or forgets every constant's bytes.
void lw_graph_drop_constants(lw_graph *graph);

#endif
