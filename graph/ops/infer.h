// Shape and dtype rules. A rule is all the validation that a node gets, so it must establish
// whatever kernels take for granted. It may also fill in attributes that were left out.
#ifndef LW_GRAPH_OPS_INFER_H
#define LW_GRAPH_OPS_INFER_H

#include "graph/ops/ops.h"

struct lw_rule {
  lw_sizes *sizes;
  const char *name;
  lw_attrs *attrs;
  int32_t input_count;
  const lw_type *in[LW_MAX_INPUTS]; // NULL where left out
  int32_t output_count;             // starts at one
  lw_type out[LW_MAX_OUTPUTS];      // each starts as the first input's type
  lw_error *error;
};

#define lw_refuse(rule, ...) lw_fail((rule)->error, LW_INVALID, __VA_ARGS__)

// `what` is static text that says what is wrong if the condition does not hold.
lw_status lw_require_equal(lw_rule *rule, lw_size a, lw_size b, const char *what);
lw_status lw_require_at_most(lw_rule *rule, lw_size a, lw_size b, const char *what);

// These pass an input that is left out.
lw_status lw_require_dtypes(lw_rule *rule, int32_t input, uint32_t dtypes);
lw_status lw_require_rank(lw_rule *rule, int32_t input, int32_t min, int32_t max);
lw_status lw_require_vector(lw_rule *rule, int32_t input, uint32_t dtypes, lw_size length);

// Widens `result` so that `operand` broadcasts to it.
lw_status lw_broadcast_with(lw_rule *rule, lw_type *result, const lw_type *operand);
// Requires that `operand` broadcasts to `result` as that is.
lw_status lw_require_broadcast(lw_rule *rule, const lw_type *operand, const lw_type *result);

// Requires a known dtype, and dims that are not negative and within the limit on elements.
lw_status lw_require_sound(lw_rule *rule, const lw_type *type);

lw_size lw_element_count(lw_rule *rule, const lw_type *type);

static inline lw_size lw_add(lw_rule *rule, lw_size a, lw_size b) {
  return lw_size_apply(rule->sizes, LW_SIZE_ADD, a, b);
}
static inline lw_size lw_sub(lw_rule *rule, lw_size a, lw_size b) {
  return lw_size_apply(rule->sizes, LW_SIZE_SUB, a, b);
}
static inline lw_size lw_mul(lw_rule *rule, lw_size a, lw_size b) {
  return lw_size_apply(rule->sizes, LW_SIZE_MUL, a, b);
}
static inline lw_size lw_div(lw_rule *rule, lw_size a, lw_size b) {
  return lw_size_apply(rule->sizes, LW_SIZE_DIV, a, b);
}
static inline lw_size lw_least(lw_rule *rule, lw_size a, lw_size b) {
  return lw_size_apply(rule->sizes, LW_SIZE_MIN, a, b);
}

// The set that holds only the first input's dtype.
static inline uint32_t lw_like_first(const lw_rule *rule) { return 1U << rule->in[0]->dtype; }

typedef lw_status lw_rule_function(lw_rule *rule);

// rules_movement.c
lw_rule_function lw_rule_identity, lw_rule_reshape, lw_rule_permute, lw_rule_slice,
    lw_rule_broadcast, lw_rule_restride, lw_rule_bitcast, lw_rule_concat, lw_rule_pad,
    lw_rule_index, lw_rule_index_put, lw_rule_gather, lw_rule_scatter, lw_rule_iota, lw_rule_size;
// rules_math.c
lw_rule_function lw_rule_cast, lw_rule_unary, lw_rule_binary, lw_rule_where, lw_rule_affine,
    lw_rule_reduce, lw_rule_scan, lw_rule_sort, lw_rule_softmax, lw_rule_norm, lw_rule_linear,
    lw_rule_matmul, lw_rule_attention, lw_rule_rope, lw_rule_quantize, lw_rule_dequantize,
    lw_rule_choose_scale, lw_rule_assert;
// rules_image.c
lw_rule_function lw_rule_conv, lw_rule_pool, lw_rule_adaptive_pool, lw_rule_resample;

#endif
