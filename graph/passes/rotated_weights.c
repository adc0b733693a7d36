// A weight that was rotated before it was quantized is a Hadamard transform of its values, to which
// a row may be added. Its users apply those to their own few rows instead, so that it stays
// quantized.
#include "graph/passes/rewrite.h"
#include "graph/quant.h"

typedef struct rotated {
  const lw_node *transform; // NULL if the value is no such weight
  lw_value centre;          // the row, or LW_NO_VALUE
} rotated;

static rotated match_rotated(const lw_graph *graph, lw_value value) {
  lw_value centre = LW_NO_VALUE;
  const lw_node *sum = lw_made_by_fn(graph, value, LW_OP_BINARY, LW_BINARY_ADD);
  if (sum) {
    const int side = lw_made_by(graph, sum->inputs[1], LW_OP_HADAMARD) != NULL;
    value = sum->inputs[side], centre = sum->inputs[1 - side];
  }
  const lw_node *transform = lw_made_by(graph, value, LW_OP_HADAMARD);
  lw_quantized values;
  // In 16 bits, the transformed input would be rounded once more.
  bool fits = transform && lw_dtype_of(graph, value) == LW_F32 &&
              lw_match_quant_matrix(graph, transform->inputs[0], &values) &&
              lw_is_within(graph, transform->inputs[1], LW_MODERATE);
  if (fits && sum)
    fits = lw_same_dims(lw_type_of(graph, centre), lw_type_of(graph, transform->inputs[1])) &&
           lw_is_within(graph, centre, LW_MODERATE);
  return (rotated){fits ? transform : NULL, centre};
}

bool lw_is_rotated_weight(const lw_graph *graph, lw_value value) {
  return match_rotated(graph, value).transform;
}

static lw_value rotate_input(lw_rewriter *rewriter, const lw_node *linear) {
  const rotated weight = match_rotated(rewriter->graph, linear->inputs[1]);
  if (!weight.transform) return LW_NO_VALUE;
  const lw_value x = linear->inputs[0], *operands = weight.transform->inputs;
  const lw_value turned = lw_emit(rewriter, LW_OP_HADAMARD, (lw_value[]){x, operands[1]}, 2,
                                  &(lw_attrs){.transposed = !weight.transform->attrs.transposed});
  const lw_value product =
      lw_emit_like(rewriter, linear, (lw_value[]){turned, operands[0], linear->inputs[2]});
  if (weight.centre == LW_NO_VALUE) return product;
  const lw_value row = lw_emit_with_rank(rewriter, weight.centre, 2);
  const lw_value shared = lw_emit(rewriter, LW_OP_LINEAR, (lw_value[]){x, row}, 2, NULL);
  return lw_emit_binary(rewriter, LW_BINARY_ADD, product, shared);
}

static lw_value look_up_first(lw_rewriter *rewriter, const lw_node *index) {
  if (index->input_count != 2 || index->attrs.axis != 0) return LW_NO_VALUE;
  const rotated table = match_rotated(rewriter->graph, index->inputs[0]);
  if (!table.transform) return LW_NO_VALUE;
  const lw_value *operands = table.transform->inputs;
  lw_value rows = lw_emit_like(rewriter, index, (lw_value[]){operands[0], index->inputs[1]});
  rows = lw_emit_like(rewriter, table.transform, (lw_value[]){rows, operands[1]});
  if (table.centre == LW_NO_VALUE) return rows;
  return lw_emit_binary(rewriter, LW_BINARY_ADD, rows, table.centre);
}

lw_value lw_rewrite_rotated_weights(lw_rewriter *rewriter, const lw_node *node) {
  if (node->op == LW_OP_LINEAR) return rotate_input(rewriter, node);
  return node->op == LW_OP_INDEX ? look_up_first(rewriter, node) : LW_NO_VALUE;
}
