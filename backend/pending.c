// Weak stand-ins that decline everything, for parts that are not linked yet.
#include "backend/engines.h"
#include "backend/simd/engine.h"
#include "fallback/fallback.h"
#include "partitioner/rewrite.h"
#define C(name)                                                                                    \
  __attribute__((weak)) const char *name(const lw_offer *o, lw_claim *c) {                         \
    (void)o;                                                                                       \
    (void)c;                                                                                       \
    return "not built";                                                                            \
  }
#define R(name)                                                                                    \
  __attribute__((weak)) lw_value name(lw_rewriter *r, const lw_node *n) {                          \
    (void)r;                                                                                       \
    (void)n;                                                                                       \
    return LW_NO_VALUE;                                                                            \
  }
C(lw_xnnpack_claim)
C(lw_fallback_claim) C(lw_simd_claim_quantized_linear) C(lw_simd_claim_linear) C(lw_simd_claim_conv)
    C(lw_simd_claim_matmul) C(lw_simd_claim_quantized_embedding) C(lw_simd_claim_tied_embedding)
        C(lw_simd_claim_norm) C(lw_simd_claim_softmax) C(lw_simd_claim_attention)
            C(lw_simd_claim_rope) C(lw_simd_claim_elementwise) C(lw_simd_claim_reduce)
                C(lw_simd_claim_pool) R(lw_rewrite_quantized) R(lw_rewrite_narrow_weights)
                    R(lw_rewrite_decoder)
                        __attribute__((weak)) void lw_xnnpack_release(lw_scope *s) {
  (void)s;
}
__attribute__((weak)) lw_status lw_fallback_evaluate(const lw_call *c, lw_error *e) {
  (void)c;
  return lw_fail(e, LW_UNSUPPORTED, "not built");
}
