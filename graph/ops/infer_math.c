// Rules for arithmetic: elementwise ops, reductions, products and quantization.
#include <math.h>

#include "graph/ops/infer.h"

static lw_status take_dtype(lw_rule *rule, uint32_t dtypes) {
  const lw_dtype dtype = rule->out[0].dtype = rule->attrs->dtype;
  if (dtypes >> dtype & 1) return LW_OK;
  return lw_refuse(rule, "the result cannot be %s", lw_dtype_name(dtype));
}

lw_status lw_rule_cast(lw_rule *rule) { return take_dtype(rule, LW_PLAIN); }

lw_status lw_rule_unary(lw_rule *rule) {
  if (rule->attrs->fn >= LW_UNARY_ISNAN) rule->out[0].dtype = LW_BOOL;
  return LW_OK;
}

static bool is_wide_scalar_beside(const lw_type *scalar, const lw_type *other) {
  return scalar->dtype == LW_F32 && scalar->rank == 0 && lw_is_half(other->dtype);
}

lw_status lw_rule_binary(lw_rule *rule) {
  if (is_wide_scalar_beside(rule->in[0], rule->in[1]))
    rule->out[0].dtype = rule->in[1]->dtype;
  else if (!is_wide_scalar_beside(rule->in[1], rule->in[0]))
    LW_TRY(lw_require_dtypes(rule, 1, lw_like_first(rule)));
  if (rule->attrs->fn >= LW_BINARY_EQ) rule->out[0].dtype = LW_BOOL;
  return lw_broadcast_with(rule, &rule->out[0], rule->in[1]);
}

lw_status lw_rule_where(lw_rule *rule) {
  rule->out[0].dtype = rule->in[1]->dtype;
  LW_TRY(lw_require_dtypes(rule, 1, LW_PLAIN));
  LW_TRY(lw_require_dtypes(rule, 2, 1U << rule->in[1]->dtype));
  LW_TRY(lw_broadcast_with(rule, &rule->out[0], rule->in[1]));
  return lw_broadcast_with(rule, &rule->out[0], rule->in[2]);
}

lw_status lw_rule_affine(lw_rule *rule) {
  for (int32_t i = 1; i <= 2; i++) {
    LW_TRY(lw_require_dtypes(rule, i, rule->in[0]->dtype == LW_F64 ? 1 << LW_F64 : 1 << LW_F32));
    LW_TRY(lw_require_broadcast(rule, rule->in[i], rule->in[0]));
  }
  return LW_OK;
}

lw_status lw_rule_reduce(lw_rule *rule) {
  const lw_list *axes = &rule->attrs->reduce.axes;
  const int32_t fn = rule->attrs->fn;
  const bool position = fn == LW_REDUCE_ARGMAX || fn == LW_REDUCE_ARGMIN;
  for (int32_t i = 0; i < axes->count; i++) {
    const int64_t axis = axes->at[i];
    if (axis <= (i ? axes->at[i - 1] : -1) || axis >= rule->in[0]->rank)
      return lw_refuse(rule, "'axes' must ascend, from 0 to below %d", rule->in[0]->rank);
    if (position || fn == LW_REDUCE_MAX || fn == LW_REDUCE_MIN)
      LW_TRY(lw_require_at_most(rule, 1, rule->in[0]->dims[axis], "an empty axis has no extreme"));
    rule->out[0].dims[axis] = 1;
  }
  if (position) rule->out[0].dtype = LW_I64;
  return LW_OK;
}

lw_status lw_rule_scan(lw_rule *rule) {
  if (rule->attrs->fn <= LW_REDUCE_LOGSUMEXP) return LW_OK;
  return lw_refuse(rule, "'fn' must be sum, prod, max, min or logsumexp");
}

lw_status lw_rule_sort(lw_rule *rule) {
  const int32_t axis = rule->attrs->axis;
  rule->output_count = 2;
  rule->out[0].dims[axis] = rule->out[1].dims[axis] = rule->attrs->sort.count;
  rule->out[1].dtype = LW_I64;
  return lw_require_at_most(rule, rule->attrs->sort.count, rule->in[0]->dims[axis],
                            "'count' must fit the axis");
}

lw_status lw_rule_softmax(lw_rule *rule) { return lw_require_rank(rule, 0, 1, LW_MAX_RANK); }

lw_status lw_rule_norm(lw_rule *rule) {
  LW_TRY(lw_require_rank(rule, 0, 1, LW_MAX_RANK));
  LW_TRY(lw_require_vector(rule, 1, LW_FLOATS, lw_dim_from_end(rule->in[0], 1)));
  return lw_require_vector(rule, 2, LW_FLOATS, lw_dim_from_end(rule->in[0], 1));
}

static const char inner_mismatch[] = "a product's inner dimensions must match";

lw_status lw_rule_linear(lw_rule *rule) {
  const lw_type *weight = rule->in[1];
  LW_TRY(lw_require_rank(rule, 0, 1, LW_MAX_RANK));
  LW_TRY(lw_require_rank(rule, 1, 2, 2));
  LW_TRY(lw_require_dtypes(rule, 1, lw_like_first(rule)));
  LW_TRY(lw_require_vector(rule, 2, lw_like_first(rule) | 1 << LW_F32, weight->dims[0]));
  rule->out[0].dims[rule->out[0].rank - 1] = weight->dims[0];
  return lw_require_equal(rule, lw_dim_from_end(rule->in[0], 1), weight->dims[1], inner_mismatch);
}

lw_status lw_rule_matmul(lw_rule *rule) {
  LW_TRY(lw_require_rank(rule, 0, 2, LW_MAX_RANK));
  LW_TRY(lw_require_rank(rule, 1, 2, LW_MAX_RANK));
  LW_TRY(lw_require_dtypes(rule, 1, lw_like_first(rule)));
  lw_type *out = &rule->out[0];
  lw_type columns = *rule->in[1];
  LW_TRY(lw_require_equal(rule, lw_dim_from_end(out, 1), lw_dim_from_end(&columns, 2),
                          inner_mismatch));
  out->dims[out->rank - 1] = columns.dims[columns.rank - 2] = 1;
  return lw_broadcast_with(rule, out, &columns);
}

lw_status lw_rule_attention(lw_rule *rule) {
  for (int32_t i = 0; i < 3; i++) {
    LW_TRY(lw_require_rank(rule, i, 4, 4));
    LW_TRY(lw_require_dtypes(rule, i, lw_like_first(rule)));
  }
  const lw_size *q = rule->in[0]->dims;
  const lw_size *k = rule->in[1]->dims;
  const lw_size *v = rule->in[2]->dims;
  LW_TRY(lw_require_equal(rule, k[0], q[0], "queries and keys must share a batch size"));
  LW_TRY(lw_require_equal(rule, k[3], q[3], "queries and keys must share a head size"));
  for (int32_t axis = 0; axis < 3; axis++)
    LW_TRY(lw_require_equal(rule, v[axis], k[axis], "there must be one value for each key"));
  if (q[2] != k[2]) {
    LW_TRY(lw_require_at_most(rule, 1, k[2], "attention needs at least one head"));
    LW_TRY(lw_require_equal(rule, lw_size_apply(rule->sizes, LW_SIZE_MOD, q[2], k[2]), 0,
                            "the key heads must divide the query heads"));
  }
  rule->out[0].dims[3] = v[3];
  LW_TRY(lw_require_dtypes(rule, 3, LW_FLOATS | 1 << LW_BOOL));
  const lw_type scores = {.rank = 4, .dims = {q[0], q[2], q[1], k[1]}};
  return rule->in[3] ? lw_require_broadcast(rule, rule->in[3], &scores) : LW_OK;
}

lw_status lw_rule_rope(lw_rule *rule) {
  const lw_size width = lw_dim_from_end(rule->in[0], 1);
  for (int32_t i = 0; i < 3; i++) {
    LW_TRY(lw_require_rank(rule, i, 1, LW_MAX_RANK));
    LW_TRY(lw_require_dtypes(rule, i, lw_like_first(rule)));
    LW_TRY(lw_require_broadcast(rule, rule->in[i], rule->in[0]));
    LW_TRY(lw_require_equal(rule, lw_dim_from_end(rule->in[i], 1), width,
                            "a rotation table must be as wide as a head"));
  }
  return lw_require_equal(rule, lw_size_apply(rule->sizes, LW_SIZE_MOD, width, 2), 0,
                          "a rotated axis must be of even length");
}

// The dims of a tensor with one element for each block of the first input.
static lw_status count_blocks(lw_rule *rule, lw_type *blocks) {
  lw_list *block = &rule->attrs->quantize.block;
  *blocks = *rule->in[0];
  if (block->count == 0) block->count = blocks->rank;
  if (block->count != blocks->rank)
    return lw_refuse(rule, "'block' needs an extent for each of %d axes", blocks->rank);
  for (int32_t axis = 0; axis < blocks->rank; axis++) {
    const int64_t extent = block->at[axis];
    if (extent < 0) return lw_refuse(rule, "a block's extent must not be negative");
    blocks->dims[axis] =
        extent ? lw_div(rule, lw_add(rule, blocks->dims[axis], extent - 1), extent) : 1;
  }
  return LW_OK;
}

static lw_status check_scales(lw_rule *rule, uint32_t scale_dtypes, uint32_t zero_dtypes) {
  static const char *const mismatch[] = {NULL, "the scale's shape must give one for each block",
                                         "the zero point's shape must give one for each block"};
  lw_type blocks;
  LW_TRY(count_blocks(rule, &blocks));
  const double levels = rule->attrs->quantize.levels;
  if (!(levels >= 1 && levels <= 0x1p32)) return lw_refuse(rule, "'levels' must be from 1 to 2^32");
  for (int32_t i = 1; i <= 2 && rule->in[i]; i++) {
    LW_TRY(lw_require_dtypes(rule, i, i == 1 ? scale_dtypes : zero_dtypes));
    LW_TRY(lw_require_rank(rule, i, blocks.rank, blocks.rank));
    for (int32_t axis = 0; axis < blocks.rank; axis++)
      LW_TRY(lw_require_equal(rule, rule->in[i]->dims[axis], blocks.dims[axis], mismatch[i]));
  }
  return LW_OK;
}

static lw_status check_code_range(lw_rule *rule, lw_dtype dtype) {
  const lw_quantize_attrs *attrs = &rule->attrs->quantize;
  const int64_t half = INT64_C(1) << (LW_MIN(lw_dtype_bits(dtype), 32) - 1);
  const int64_t lowest = dtype == LW_U8 ? 0 : -half;
  if (attrs->min >= lowest && attrs->min < attrs->max && attrs->max < lowest + 2 * half)
    return LW_OK;
  return lw_refuse(rule, "'min' must be below 'max', and both must fit %s", lw_dtype_name(dtype));
}

lw_status lw_rule_quantize(lw_rule *rule) {
  LW_TRY(take_dtype(rule, LW_NUMBERS));
  LW_TRY(check_code_range(rule, rule->attrs->dtype));
  return check_scales(rule, LW_FLOATS, LW_INTEGERS);
}

lw_status lw_rule_dequantize(lw_rule *rule) {
  LW_TRY(take_dtype(rule, LW_FLOATS));
  return check_scales(rule, LW_FLOATS | 1 << LW_E8M0, LW_INTEGERS | 1 << LW_I4);
}

lw_status lw_rule_choose_scale(lw_rule *rule) {
  LW_TRY(check_code_range(rule, LW_I32));
  if (!(rule->attrs->quantize.epsilon >= 0) || isinf(rule->attrs->quantize.epsilon))
    return lw_refuse(rule, "'epsilon' must be finite and not negative");
  LW_TRY(count_blocks(rule, &rule->out[0]));
  rule->output_count = 2;
  rule->out[1] = rule->out[0];
  rule->out[1].dtype = LW_I32;
  return take_dtype(rule, LW_FLOATS);
}

lw_status lw_rule_assert(lw_rule *rule) {
  rule->out[0] = (lw_type){.dtype = LW_BOOL};
  return LW_OK;
}
