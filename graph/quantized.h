// Recognizes quantized layers, which the graph holds as plain nodes:
//
//   linear(x, dequantize(codes, scale, zero?))      index(dequantize(codes, scale, zero?), indices)
//
// where x may be dequantize(quantize(source, s, z?), s, z?), with (s, z) = choose_scale(source).
#ifndef LW_GRAPH_QUANTIZED_H
#define LW_GRAPH_QUANTIZED_H

#include "graph/graph.h"

// A constant matrix whose element [n][k] is (codes[n][k] - zero[r][g]) * scale[r][g] / levels, with
// r = n / row_group and g = k / group. lw_load_number reads all three, whatever their dtypes.
typedef struct lw_quantized_weight {
  const lw_node *dequantize;
  lw_value codes, scale, zero; // `zero` may be LW_NO_VALUE
  lw_dtype format;             // of the codes: int4, int8, uint8 or either FP6
  size_t rows, depth;          // neither is zero
  size_t row_group, group;     // at most `rows` and `depth`; the last of either may be partial
  double levels;
} lw_quantized_weight;

typedef enum lw_input_kind {
  LW_FLOAT_INPUT,      // anything but the kinds below
  LW_PER_TOKEN_INPUT,  // 8-bit codes, with a scale chosen for each row as the model runs
  LW_PER_TENSOR_INPUT, // the same, with one scale for all rows
  LW_STATIC_INPUT,     // 8-bit codes with one constant scale
} lw_input_kind;

// The nodes are NULL, and the values LW_NO_VALUE, where the kind has none.
typedef struct lw_quantized_input {
  lw_input_kind kind;
  lw_value source; // a float tensor, or the codes of LW_STATIC_INPUT
  lw_value scale, zero;
  const lw_node *choose_scale, *quantize, *dequantize;
} lw_quantized_input;

typedef struct lw_quantized_linear {
  lw_quantized_input input;
  lw_quantized_weight weight;
  lw_value bias; // the node's own third input
} lw_quantized_linear;

bool lw_match_quantized_weight(const lw_graph *graph, lw_value value, lw_quantized_weight *weight);
lw_quantized_input lw_match_quantized_input(const lw_graph *graph, lw_value value);
// Whether the node is a linear with such a weight.
bool lw_match_quantized_linear(const lw_graph *graph, const lw_node *node,
                               lw_quantized_linear *linear);
// Whether the node picks whole rows of such a weight.
bool lw_match_quantized_embedding(const lw_graph *graph, const lw_node *node,
                                  lw_quantized_weight *table);

static inline bool lw_input_is_dynamic(const lw_quantized_input *input) {
  return input->kind == LW_PER_TOKEN_INPUT || input->kind == LW_PER_TENSOR_INPUT;
}

// The producer of `value`, if it is a dequantize whose operands are all constants.
const lw_node *lw_dequantized_constant(const lw_graph *graph, lw_value value);

#endif
