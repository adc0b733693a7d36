// Shape inference. It is all the validation that a node gets, so it must establish
// whatever kernels take for granted. It may also fill in attributes that were left out.
#ifndef LW_GRAPH_OPS_INFER_H
#define LW_GRAPH_OPS_INFER_H

#include "graph/ops/ops.h"

struct lw_inference {
  lw_sizes *sizes;
  const char *name;
  lw_attrs *attrs;
  lw_graph *const *bodies; // as many as the op's row says
  int32_t input_count;
  const lw_type *in[LW_MAX_INPUTS]; // NULL where left out
  int32_t output_count;             // as the op's row says, unless `infer` changes it
  lw_type out[LW_MAX_OUTPUTS];      // the first two start as the first input's type
  lw_error *error;
};

// Checks the inputs and attributes against the row, and gives the outputs their types.
lw_status lw_infer(const lw_op_spec *spec, lw_inference *inference);

// Checks that the inputs are values, as many as the row allows, and fills in their types.
lw_status lw_gather_inputs(const lw_graph *graph, const lw_op_spec *spec, const lw_value *inputs,
                           size_t count, lw_inference *inference);

#define lw_refuse(inference, ...) lw_fail((inference)->error, LW_INVALID, __VA_ARGS__)

// `what` is static text that says what is wrong if the condition does not hold.
lw_status lw_require_equal(lw_inference *inference, lw_size a, lw_size b, const char *what);
lw_status lw_require_at_most(lw_inference *inference, lw_size a, lw_size b, const char *what);

// These pass an input that is left out.
lw_status lw_require_dtypes(lw_inference *inference, int32_t input, uint32_t dtypes);
lw_status lw_require_rank(lw_inference *inference, int32_t input, int32_t min, int32_t max);
lw_status lw_require_vector(lw_inference *inference, int32_t input, uint32_t dtypes,
                            lw_size length);

// Widens `result` so that `operand` broadcasts to it.
lw_status lw_broadcast_with(lw_inference *inference, lw_type *result, const lw_type *operand);
// Requires that `operand` broadcasts to `result` as that is.
lw_status lw_require_broadcast(lw_inference *inference, const lw_type *operand,
                               const lw_type *result);

// Requires a known dtype, and dims that are not negative and within the limit on elements.
lw_status lw_require_sound(lw_inference *inference, const lw_type *type);

lw_size lw_element_count(lw_inference *inference, const lw_type *type);

static inline lw_size lw_add(lw_inference *inference, lw_size a, lw_size b) {
  return lw_size_apply(inference->sizes, LW_SIZE_ADD, a, b);
}
static inline lw_size lw_sub(lw_inference *inference, lw_size a, lw_size b) {
  return lw_size_apply(inference->sizes, LW_SIZE_SUB, a, b);
}
static inline lw_size lw_mul(lw_inference *inference, lw_size a, lw_size b) {
  return lw_size_apply(inference->sizes, LW_SIZE_MUL, a, b);
}
static inline lw_size lw_div(lw_inference *inference, lw_size a, lw_size b) {
  return lw_size_apply(inference->sizes, LW_SIZE_DIV, a, b);
}
static inline lw_size lw_least(lw_inference *inference, lw_size a, lw_size b) {
  return lw_size_apply(inference->sizes, LW_SIZE_MIN, a, b);
}

// The set that holds only the first input's dtype.
static inline uint32_t lw_like_first(const lw_inference *inference) {
  return 1U << inference->in[0]->dtype;
}

#endif
