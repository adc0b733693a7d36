// Finds the values whose last bit matters, so that engines keep inexact shortcuts away from them.
#include "partitioner/tagging.h"

// Whether the node's result jumps at some value of a float input.
static bool decides(const lw_node *node) {
  const int32_t fn = node->attrs.fn;
  switch (node->op) {
  case LW_OP_CAST:
    return !lw_is_float(node->attrs.dtype);
  case LW_OP_UNARY:
    return fn == LW_UNARY_SIGN || lw_unary_is(fn, LW_ROUNDS);
  case LW_OP_BINARY:
    return lw_binary_is(fn, LW_GIVES_BOOL | LW_ROUNDS) || fn == LW_BINARY_COPYSIGN ||
           fn == LW_BINARY_ATAN2;
  case LW_OP_REDUCE:
  case LW_OP_SCAN:
    return lw_gives_positions(fn);
  case LW_OP_POOL:
  case LW_OP_ADAPTIVE_POOL:
    return fn == LW_POOL_ARGMAX;
  case LW_OP_SORT:
  case LW_OP_NONZERO:
  case LW_OP_SUPPRESS:
  case LW_OP_BITCAST:
  case LW_OP_REINTERPRET:
    return true;
  default:
    return false;
  }
}

// A GEMM's own rounding drowns that of its inputs. Were it otherwise, a classifier's final
// argmax would make every value decisive. So does a quantizer's, for which a neighbouring value is
// as good.
static bool drowns_rounding(lw_op op) {
  return op == LW_OP_LINEAR || op == LW_OP_MATMUL || op == LW_OP_CONV || op == LW_OP_ATTENTION ||
         op == LW_OP_PACKED_ATTENTION || op == LW_OP_GROUPED_LINEAR || op == LW_OP_RECURRENT ||
         op == LW_OP_CACHE_ATTENTION || op == LW_OP_QUANTIZE;
}

void lw_mark_decisive(const lw_graph *graph, bool *decisive) {
  for (size_t i = graph->nodes.count; i-- > 0;) {
    const lw_node *node = graph->nodes.at[i];
    bool matters = decides(node);
    for (int32_t k = 0; k < node->output_count && !drowns_rounding(node->op); k++)
      matters |= decisive[node->outputs[k]];
    for (int32_t k = 0; k < node->input_count && matters; k++) {
      const lw_value input = node->inputs[k];
      if (input != LW_NO_VALUE && lw_is_float(lw_dtype_of(graph, input))) decisive[input] = true;
    }
  }
}

bool lw_is_decisive(const lw_offer *offer, lw_value value) {
  return offer->tagging->decisive[value];
}
