#include "backend/engines.h"
#include "partitioner/rewrite.h"
__attribute__((weak)) const char *lw_xnnpack_claim(const lw_offer *o, lw_claim *c) { (void)o; (void)c; return "not built"; }
__attribute__((weak)) const char *lw_simd_claim_quantized_linear(const lw_offer *o, lw_claim *c) { (void)o; (void)c; return "not built"; }
__attribute__((weak)) const char *lw_simd_claim_quantized_embedding(const lw_offer *o, lw_claim *c) { (void)o; (void)c; return "not built"; }
__attribute__((weak)) lw_value lw_rewrite_quantized(lw_rewriter *r, const lw_node *n) { (void)r; (void)n; return LW_NO_VALUE; }
__attribute__((weak)) lw_value lw_rewrite_narrow_weights(lw_rewriter *r, const lw_node *n) { (void)r; (void)n; return LW_NO_VALUE; }
__attribute__((weak)) lw_value lw_rewrite_decoder(lw_rewriter *r, const lw_node *n) { (void)r; (void)n; return LW_NO_VALUE; }
__attribute__((weak)) void lw_xnnpack_release(lw_scope *s) { (void)s; }
