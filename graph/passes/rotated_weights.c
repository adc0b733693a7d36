// A weight that was rotated before it was quantized is a Hadamard transform of its values. Its
// users transform their few rows instead, so that it stays quantized.
#include "graph/passes/rewrite.h"
#include "graph/quant.h"

const lw_node *lw_weight_rotation(const lw_graph *graph, lw_value value) {
  const lw_node *rotation = lw_made_by(graph, value, LW_OP_HADAMARD);
  lw_quantized rotated;
  // In 16 bits, the transformed input would be rounded once more.
  const bool fits = rotation && lw_dtype_of(graph, value) == LW_F32 &&
                    lw_match_quant_matrix(graph, rotation->inputs[0], &rotated) &&
                    lw_is_within(graph, rotation->inputs[1], LW_MODERATE);
  return fits ? rotation : NULL;
}

static lw_value rotate_input(lw_rewriter *rewriter, const lw_node *linear) {
  const lw_node *rotation = lw_weight_rotation(rewriter->graph, linear->inputs[1]);
  if (!rotation) return LW_NO_VALUE;
  const lw_value x =
      lw_emit(rewriter, LW_OP_HADAMARD, (lw_value[]){linear->inputs[0], rotation->inputs[1]}, 2,
              &(lw_attrs){.transposed = !rotation->attrs.transposed});
  return lw_emit_like(rewriter, linear, (lw_value[]){x, rotation->inputs[0], linear->inputs[2]});
}

static lw_value look_up_first(lw_rewriter *rewriter, const lw_node *index) {
  if (index->input_count != 2 || index->attrs.axis != 0) return LW_NO_VALUE;
  const lw_node *rotation = lw_weight_rotation(rewriter->graph, index->inputs[0]);
  if (!rotation) return LW_NO_VALUE;
  const lw_value rows =
      lw_emit_like(rewriter, index, (lw_value[]){rotation->inputs[0], index->inputs[1]});
  return lw_emit_like(rewriter, rotation, (lw_value[]){rows, rotation->inputs[1]});
}

lw_value lw_rewrite_rotated_weights(lw_rewriter *rewriter, const lw_node *node) {
  if (node->op == LW_OP_LINEAR) return rotate_input(rewriter, node);
  return node->op == LW_OP_INDEX ? look_up_first(rewriter, node) : LW_NO_VALUE;
}
