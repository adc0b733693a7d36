// Rewriting. Nodes are visited in order, so a rewrite looks back at inputs that are already
// simplified, and may build a replacement for the node. What it builds is simplified in turn.
#ifndef LW_GRAPH_PASSES_REWRITE_H
#define LW_GRAPH_PASSES_REWRITE_H

#include "graph/ops/ops.h"

// Computes an op that is not a view.
typedef lw_status lw_evaluator(const lw_call *call, lw_error *error);

typedef void lw_copier(const lw_tensor *from, const lw_tensor *to);

typedef struct lw_rewriter {
  lw_graph *graph;
  struct lw_rewrite_state *state;
} lw_rewriter;

// What building gives when shape inference refuses, and whenever an input is LW_FAILED itself. So a
// rewrite can build freely and need not check: returning LW_FAILED leaves the node as it was.
#define LW_FAILED (-2)

// Returns a value of the same type as the node's one output, or LW_NO_VALUE to leave the node.
// A rewrite must make progress: what it builds may not match it again for ever. It must also know
// that varying sizes fit what it builds, since shape inference turns an open question into a
// run-time check.
typedef lw_value lw_rewrite(lw_rewriter *rewriter, const lw_node *node);

// `attrs` may be NULL for all zeros. The table's defaults do not apply.
lw_value lw_emit(lw_rewriter *rewriter, lw_op op, const lw_value *inputs, size_t count,
                 const lw_attrs *attrs);
// A node like `node`, on other inputs.
lw_value lw_emit_like(lw_rewriter *rewriter, const lw_node *node, const lw_value *inputs);
lw_value lw_emit_reshape(lw_rewriter *rewriter, lw_value x, int32_t rank, const lw_size *dims);
// To the dims of `like`.
lw_value lw_emit_broadcast(lw_rewriter *rewriter, lw_value x, const lw_type *like);
// Adds or drops leading dimensions of one element. LW_NO_VALUE passes through.
lw_value lw_emit_with_rank(lw_rewriter *rewriter, lw_value x, int32_t rank);
// Swaps the last two axes.
lw_value lw_emit_transpose(lw_rewriter *rewriter, lw_value x);
lw_value lw_emit_permute(lw_rewriter *rewriter, lw_value x, const lw_list *order);
lw_value lw_emit_slice(lw_rewriter *rewriter, lw_value x, int32_t axis, lw_size start,
                       lw_size length, int64_t step);
lw_value lw_emit_cast(lw_rewriter *rewriter, lw_value x, lw_dtype dtype);
lw_value lw_emit_unary(lw_rewriter *rewriter, lw_unary fn, lw_value x);
lw_value lw_emit_binary(lw_rewriter *rewriter, lw_binary fn, lw_value a, lw_value b);
// Takes `buffer`, which is from lw_buffer_allocate; NULL counts as being out of memory.
lw_value lw_emit_constant(lw_rewriter *rewriter, const lw_type *type, void *buffer);

// A constant's bytes if they are in memory, or NULL. At export they always are. At load only small
// ones may be, but by then the rewrites have already been applied once.
const void *lw_constant_data(const lw_graph *graph, lw_value value);
// The same, but the elements may be damaged or in another order, so they may only be a reason to
// leave a node as it is. It spares a rewrite that stops at the first few from a pass over them all.
const void *lw_peek_at_constant(const lw_graph *graph, lw_value value);
// Whether those would give any, without making a deferred constant.
bool lw_has_data(const lw_graph *graph, lw_value value);

// Whether the value is a constant in memory whose elements all lie within `limit` of zero.
bool lw_is_within(const lw_graph *graph, lw_value value, double limit);

// A constant moves across a sum only up to this size. A larger one could overflow terms that would
// have cancelled, or swallow them.
#define LW_MODERATE 0x1p16

// Whether at most one thing uses the value. It may say no too often.
static inline bool lw_used_once(const lw_graph *graph, lw_value value) {
  return lw_info(graph, value)->uses <= 1;
}

// The producer of a value that is used once, if it is of that op, or NULL.
static inline const lw_node *lw_made_once_by(const lw_graph *graph, lw_value value, lw_op op) {
  const lw_node *node = lw_made_by(graph, value, op);
  return node && lw_used_once(graph, value) ? node : NULL;
}

// If `value` is a binary `fn` of something and a scalar, gives the scalar and returns the
// something; else LW_NO_VALUE. The scalar may come first only in a sum or a product, and may not
// add axes.
lw_value lw_beside_scalar(const lw_graph *graph, lw_value value, lw_binary fn, double *scalar);

// Whether permuting a tensor of this type, with leading ones added, moves only dimensions of one
// element, and so is a reshape.
bool lw_keeps_order(const lw_type *type, const lw_list *order);

// Whether the node casts a constant int8 or fp8 matrix to a type that GEMMs are written in.
bool lw_upcasts_byte_weight(const lw_graph *graph, const lw_node *node);

// Whether the value is a quantized matrix behind a Hadamard transform that its users can take over.
bool lw_is_rotated_weight(const lw_graph *graph, lw_value value);

// Folds constants, removes repeated and unused nodes, and applies every rewrite below.
// With `deferred_copy`, constants may be deferred, and the graph must not be stored.
lw_status lw_simplify(lw_graph *graph, lw_evaluator *evaluate, lw_copier *deferred_copy,
                      lw_error *error);

// Each of these is offered every node with one output.
lw_rewrite lw_rewrite_views, lw_rewrite_layout, lw_rewrite_arithmetic, lw_rewrite_quantized_weights,
    lw_rewrite_rotated_weights, lw_rewrite_int8_activations, lw_rewrite_int8_matmul,
    lw_rewrite_pairs;
// These come once layouts have settled, when use counts are close.
lw_rewrite lw_rewrite_layers, lw_rewrite_norms, lw_rewrite_activations, lw_rewrite_attention,
    lw_rewrite_experts, lw_rewrite_decoder, lw_rewrite_sampling;
// This comes last, since nothing can rearrange what it packs.
lw_rewrite lw_rewrite_downcast_weights;
// So does this, which layouts would undo.
lw_rewrite lw_rewrite_int8_layer_inputs;

#endif
