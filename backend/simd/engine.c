// Which families are offered which ops.
#include "backend/simd/engine.h"

#include "backend/engines.h"

enum { MAX_FAMILIES = 3 };

// In order of preference. The last one's refusal is the engine's.
static lw_claim_function *const families[LW_OP_COUNT][MAX_FAMILIES] = {
    [LW_OP_CAST] = {lw_simd_claim_elementwise},
    [LW_OP_UNARY] = {lw_simd_claim_elementwise},
    [LW_OP_BINARY] = {lw_simd_claim_norm, lw_simd_claim_elementwise},
    [LW_OP_WHERE] = {lw_simd_claim_elementwise},
    [LW_OP_AFFINE] = {lw_simd_claim_elementwise},
    [LW_OP_REDUCE] = {lw_simd_claim_reduce},
    [LW_OP_SOFTMAX] = {lw_simd_claim_softmax},
    [LW_OP_NORM] = {lw_simd_claim_norm},
    [LW_OP_LINEAR] = {lw_simd_claim_float64, lw_simd_claim_linear},
    [LW_OP_MATMUL] = {lw_simd_claim_float64, lw_simd_claim_small_products, lw_simd_claim_linear},
    [LW_OP_GROUPED_LINEAR] = {lw_simd_claim_grouped_linear},
    [LW_OP_CONV] = {lw_simd_claim_depthwise_planes, lw_simd_claim_conv},
    [LW_OP_POOL] = {lw_simd_claim_planes, lw_simd_claim_pool},
    [LW_OP_ADAPTIVE_POOL] = {lw_simd_claim_pool},
    [LW_OP_SUPPRESS] = {lw_simd_claim_suppress},
    [LW_OP_ROI_ALIGN] = {lw_simd_claim_roi_align},
    [LW_OP_RESAMPLE] = {lw_simd_claim_planes, lw_simd_claim_separable, lw_simd_claim_pool},
    [LW_OP_GRID_SAMPLE] = {lw_simd_claim_grid_sample},
    [LW_OP_PAD] = {lw_simd_claim_assembly},
    [LW_OP_EMBEDDING_BAG] = {lw_simd_claim_bags},
    [LW_OP_ATTENTION] = {lw_simd_claim_attention},
    [LW_OP_PACKED_ATTENTION] = {lw_simd_claim_attention},
    [LW_OP_CACHE_ATTENTION] = {lw_simd_claim_attention},
    [LW_OP_CACHE_ROWS] = {lw_simd_claim_cache_rows},
    [LW_OP_ROPE] = {lw_simd_claim_rope},
    [LW_OP_HADAMARD] = {lw_simd_claim_hadamard},
    [LW_OP_RECURRENT] = {lw_simd_claim_recurrent},
    [LW_OP_FFT] = {lw_simd_claim_fft},
    [LW_OP_CONCAT] = {lw_simd_claim_interleave, lw_simd_claim_assembly},
    [LW_OP_QUANTIZE] = {lw_simd_claim_quantize},
    [LW_OP_DEQUANTIZE] = {lw_simd_claim_scales, lw_simd_claim_quantize},
    [LW_OP_CHOOSE_SCALE] = {lw_simd_claim_scales},
    [LW_OP_INDEX] = {lw_simd_claim_embedding},
};

const char *lw_simd_claim(const lw_offer *offer, lw_claim *claim) {
  if (!lw_cpu_uses_vectors(&offer->target->cpu)) return "there is no vector instruction set to use";
  const char *refusal = "there is no vector kernel for this op";
  const lw_claim blank = *claim;
  lw_claim_function *const *family = families[offer->node->op];
  for (int i = 0; i < MAX_FAMILIES && family[i] && refusal; i++) {
    *claim = blank;
    refusal = family[i](offer, claim);
  }
  return refusal;
}
