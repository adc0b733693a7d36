// Activations that are int8 codes under one constant scale, as static quantization leaves them.
#ifndef LW_GRAPH_CODING_H
#define LW_GRAPH_CODING_H

#include "graph/quant.h"

// A code stands for (code - zero) * scale / levels.
typedef struct lw_coding {
  float scale, levels;
  int32_t zero;
} lw_coding;

static inline float lw_coding_step(const lw_coding *coding) {
  return coding->scale / coding->levels;
}

// Reads a quantize or dequantize node between fp32 and such codes, or returns why it is not one.
const char *lw_match_coding(const lw_graph *graph, const lw_node *node, lw_coding *coding);

// A layer's constant bias is `values`, times `scale` if `dequantize` is not NULL. The scale has one
// element, or one for each value.
typedef struct lw_constant_bias {
  lw_value values, scale; // either may be LW_NO_VALUE
  const lw_node *dequantize;
} lw_constant_bias;

bool lw_match_constant_bias(const lw_graph *graph, lw_value value, lw_constant_bias *bias);

#endif
