// The simd engine is a list of kernel families, each in a file of its own with its claim and its
// runner. A family is offered only the ops that engine.c lists it for, and only on a CPU with
// vectors.
#ifndef LW_BACKEND_SIMD_ENGINE_H
#define LW_BACKEND_SIMD_ENGINE_H

#include "backend/step.h"

// The first is also offered `matmul`, the third `index`, and the last `dequantize`.
lw_claim_function lw_simd_claim_linear, lw_simd_claim_conv, lw_simd_claim_embedding,
    lw_simd_claim_quantize;

lw_claim_function lw_simd_claim_grouped_linear, lw_simd_claim_recurrent,
    lw_simd_claim_depthwise_planes;

// The second is offered `concat`.
lw_claim_function lw_simd_claim_fft, lw_simd_claim_interleave;

// The first is offered `concat` and `pad`, and the second `choose_scale` and `dequantize`.
lw_claim_function lw_simd_claim_assembly, lw_simd_claim_scales, lw_simd_claim_separable,
    lw_simd_claim_grid_sample, lw_simd_claim_bags, lw_simd_claim_float64,
    lw_simd_claim_small_products;

// The norm family is also offered `binary`, for the residual sum before a norm.
lw_claim_function lw_simd_claim_norm, lw_simd_claim_softmax, lw_simd_claim_attention,
    lw_simd_claim_cache_rows, lw_simd_claim_rope, lw_simd_claim_hadamard, lw_simd_claim_elementwise,
    lw_simd_claim_reduce, lw_simd_claim_pool, lw_simd_claim_planes;

lw_claim_function lw_simd_claim_suppress, lw_simd_claim_roi_align;

#endif
