// Recognizes quantized values, which the graph holds as plain nodes:
//
//   static    dequantize(q, scale, zero?), with a constant scale and zero point
//   dynamic   dequantize(quantize(x, s, z?), s, z?), where (s, z) = choose_scale(x)
#ifndef LW_GRAPH_QUANT_H
#define LW_GRAPH_QUANT_H

#include "base/quant.h"
#include "graph/graph.h"

// The nodes are NULL, and the values LW_NO_VALUE, where the kind has none.
typedef struct lw_quantized {
  lw_quant quant;
  lw_value source; // q if static, x if dynamic, and otherwise the value itself
  lw_value scale, zero;
  const lw_node *choose_scale, *quantize, *dequantize;
} lw_quantized;

static inline lw_quantized lw_unquantized(lw_value value) {
  return (lw_quantized){.source = value, .scale = LW_NO_VALUE, .zero = LW_NO_VALUE};
}

// A static kind's groups are those of the first and last axes. A dynamic kind has 8-bit values, and
// a scale for each row or one for all.
lw_quantized lw_match_quant(const lw_graph *graph, lw_value value);
// The same for a layer's input, which counts as static only with 8-bit values and one scale.
lw_quantized lw_match_quant_input(const lw_graph *graph, lw_value value);

// The 8-bit floats that layers keep as their weights.
static inline bool lw_is_fp8_weight(lw_dtype dtype) {
  return lw_is_fp8(dtype) && dtype != LW_FP8_E5M2FNUZ;
}

// Whether the value is a quantized constant.
bool lw_match_quant_constant(const lw_graph *graph, lw_value value, lw_quantized *constant);
// Whether it is also a matrix, not empty, of int4, int8, uint8, FP6 or fp8.
bool lw_match_quant_matrix(const lw_graph *graph, lw_value value, lw_quantized *matrix);
// Whether the node picks whole rows of such a matrix.
bool lw_match_quant_embedding(const lw_graph *graph, const lw_node *node, lw_quantized *table);
// Whether a bias is absent, constant, or a quantized constant with nothing but a scale for each
// element or for all.
bool lw_match_bias(const lw_graph *graph, lw_value value, lw_quantized *bias);

// Reads a quantize or dequantize node between fp32 and int8 with one known scale and zero point, or
// returns why it is not one.
const char *lw_match_static_int8(const lw_graph *graph, const lw_node *node, lw_quant *quant);

// Whether the node is an `affine` with a constant scale and shift for each channel.
bool lw_is_channel_affine(const lw_graph *graph, const lw_node *node);

#endif
