// What a convolution's step shares with the matching of its neighbours.
#ifndef LW_BACKEND_SIMD_CONV_H
#define LW_BACKEND_SIMD_CONV_H

#include "backend/simd/gemm.h"
#include "simd/conv/conv.h"

// If the layer is an expansion, the second of the projections is the depthwise layer after it.
typedef struct lw_conv_detail {
  lw_gemm_detail gemm;
  bool expands, reads_planes;
  lw_value scales, means; // or LW_NO_VALUE
} lw_conv_detail;

// A layer at its largest shapes, for asking methods. `conv` points into it.
typedef struct lw_conv_sketch {
  lw_convolution conv;
  lw_gemm_kernel kernel;
} lw_conv_sketch;
void lw_sketch_conv(const lw_offer *offer, const lw_node *node, lw_conv_sketch *sketch);

// Why our kernels cannot take the node, or NULL.
const char *lw_conv_refusal(const lw_graph *graph, const lw_node *node);

// If the offered layer's input is a product that the direct method can take over, gives its node,
// with the image and the factors.
const lw_node *lw_match_excitation(const lw_offer *offer, const lw_convolution *conv,
                                   lw_value *image, lw_value *scales);
// Whether the input comes channels-first, and is better transposed patch by patch.
bool lw_reads_planes(const lw_offer *offer, const lw_convolution *conv);
// These extend the claim of a layer, where they can: to the depthwise layer that follows, and to
// the mean of a depthwise layer's result. The second gives that value, or LW_NO_VALUE.
bool lw_cover_depthwise(const lw_offer *offer, const lw_convolution *expansion, lw_claim *claim);
lw_value lw_cover_mean(const lw_offer *offer, lw_claim *claim);

#endif
