// Elementwise ops, reductions, GEMMs and quantization: their shape inference, work and rows.
#include <math.h>

#include "base/packed.h"
#include "graph/ops/define.h"

static lw_status take_dtype(lw_inference *inference, uint32_t dtypes) {
  const lw_dtype dtype = inference->out[0].dtype = inference->attrs->dtype;
  if (dtypes >> dtype & 1) return LW_OK;
  return lw_refuse(inference, "the result cannot be %s", lw_dtype_name(dtype));
}

static lw_status infer_cast(lw_inference *inference) { return take_dtype(inference, LW_MOVABLE); }

static lw_status infer_unary(lw_inference *inference) {
  if (lw_unary_is(inference->attrs->fn, LW_GIVES_BOOL)) inference->out[0].dtype = LW_BOOL;
  return LW_OK;
}

static bool is_wide_scalar_beside(const lw_type *scalar, const lw_type *other) {
  return scalar->dtype == LW_F32 && scalar->rank == 0 && lw_is_half(other->dtype);
}

static lw_status infer_binary(lw_inference *inference) {
  if (is_wide_scalar_beside(inference->in[0], inference->in[1]))
    inference->out[0].dtype = inference->in[1]->dtype;
  else if (!is_wide_scalar_beside(inference->in[1], inference->in[0]))
    LW_TRY(lw_require_dtypes(inference, 1, lw_like_first(inference)));
  if (lw_binary_is(inference->attrs->fn, LW_GIVES_BOOL)) inference->out[0].dtype = LW_BOOL;
  return lw_broadcast_with(inference, &inference->out[0], inference->in[1]);
}

static lw_status infer_where(lw_inference *inference) {
  inference->out[0].dtype = inference->in[1]->dtype;
  LW_TRY(lw_require_dtypes(inference, 1, LW_MOVABLE));
  LW_TRY(lw_require_dtypes(inference, 2, 1U << inference->in[1]->dtype));
  LW_TRY(lw_broadcast_with(inference, &inference->out[0], inference->in[1]));
  return lw_broadcast_with(inference, &inference->out[0], inference->in[2]);
}

static lw_status infer_affine(lw_inference *inference) {
  for (int32_t i = 1; i <= 2; i++) {
    LW_TRY(lw_require_dtypes(inference, i,
                             inference->in[0]->dtype == LW_F64 ? 1 << LW_F64 : 1 << LW_F32));
    LW_TRY(lw_require_broadcast(inference, inference->in[i], inference->in[0]));
  }
  return LW_OK;
}

static lw_status infer_reduce(lw_inference *inference) {
  const lw_list *axes = &inference->attrs->reduce.axes;
  const int32_t fn = inference->attrs->fn;
  const bool position = lw_gives_positions(fn);
  for (int32_t i = 0; i < axes->count; i++) {
    const int64_t axis = axes->at[i];
    if (axis <= (i ? axes->at[i - 1] : -1) || axis >= inference->in[0]->rank)
      return lw_refuse(inference, "'axes' must ascend, from 0 to below %d", inference->in[0]->rank);
    if (position || fn == LW_REDUCE_MAX || fn == LW_REDUCE_MIN)
      LW_TRY(lw_require_at_most(inference, 1, inference->in[0]->dims[axis],
                                "an empty axis has no extreme"));
    inference->out[0].dims[axis] = 1;
  }
  if (position) inference->out[0].dtype = LW_I64;
  return LW_OK;
}

static lw_status infer_scan(lw_inference *inference) {
  const int32_t fn = inference->attrs->fn;
  if (lw_gives_positions(fn)) inference->out[0].dtype = LW_I64;
  if (fn != LW_REDUCE_MEAN && fn != LW_REDUCE_VARIANCE) return LW_OK;
  return lw_refuse(inference, "'fn' must be sum, prod, max, min, argmax, argmin or logsumexp");
}

static lw_status infer_sort(lw_inference *inference) {
  const int32_t axis = inference->attrs->axis;
  inference->out[0].dims[axis] = inference->out[1].dims[axis] = inference->attrs->sort.count;
  inference->out[1].dtype = LW_I64;
  return lw_require_at_most(inference, inference->attrs->sort.count, inference->in[0]->dims[axis],
                            "'count' must fit the axis");
}

static lw_status infer_norm(lw_inference *inference) {
  LW_TRY(lw_require_vector(inference, 1, LW_FLOATS, lw_dim_from_end(inference->in[0], 1)));
  return lw_require_vector(inference, 2, LW_FLOATS, lw_dim_from_end(inference->in[0], 1));
}

static const char inner_mismatch[] = "a matrix product's inner dimensions must match";

static lw_status infer_linear(lw_inference *inference) {
  const lw_type *weight = inference->in[1];
  LW_TRY(lw_require_rank(inference, 1, 2, 2));
  LW_TRY(lw_require_dtypes(inference, 1, lw_like_first(inference)));
  LW_TRY(lw_require_vector(inference, 2, lw_like_first(inference) | 1 << LW_F32, weight->dims[0]));
  inference->out[0].dims[inference->out[0].rank - 1] = weight->dims[0];
  return lw_require_equal(inference, lw_dim_from_end(inference->in[0], 1), weight->dims[1],
                          inner_mismatch);
}

static lw_status infer_matmul(lw_inference *inference) {
  LW_TRY(lw_require_rank(inference, 1, 2, LW_MAX_RANK));
  LW_TRY(lw_require_dtypes(inference, 1, lw_like_first(inference)));
  lw_type *out = &inference->out[0];
  lw_type columns = *inference->in[1];
  LW_TRY(lw_require_equal(inference, lw_dim_from_end(out, 1), lw_dim_from_end(&columns, 2),
                          inner_mismatch));
  out->dims[out->rank - 1] = columns.dims[columns.rank - 2] = 1;
  return lw_broadcast_with(inference, out, &columns);
}

static lw_status infer_grouped_linear(lw_inference *inference) {
  const lw_type *weight = inference->in[1];
  LW_TRY(lw_require_rank(inference, 0, 2, 2));
  LW_TRY(lw_require_rank(inference, 1, 2, 3));
  LW_TRY(lw_require_dtypes(inference, 1, lw_like_first(inference)));
  LW_TRY(lw_require_rank(inference, 2, 1, 1));
  LW_TRY(lw_require_dtypes(inference, 2, LW_INDICES));
  const lw_size groups = inference->in[2]->dims[0];
  LW_TRY(lw_require_at_most(inference, 1, groups, "there must be at least one group"));
  const bool is_stacked = weight->rank == 2;
  if (is_stacked && !lw_size_is_fixed(groups))
    return lw_refuse(inference, "a stacked weight needs a fixed number of groups");
  const lw_size n = is_stacked ? lw_div(inference, weight->dims[0], groups) : weight->dims[1];
  inference->out[0].dims[1] = n;
  LW_TRY(lw_require_equal(inference, weight->dims[0], lw_mul(inference, groups, is_stacked ? n : 1),
                          "the weight must have a matrix for each group"));
  return lw_require_equal(inference, inference->in[0]->dims[1], lw_dim_from_end(weight, 1),
                          inner_mismatch);
}

static lw_status infer_attention(lw_inference *inference) {
  for (int32_t i = 0; i < 3; i++) {
    LW_TRY(lw_require_rank(inference, i, 4, 4));
    LW_TRY(lw_require_dtypes(inference, i, lw_like_first(inference)));
  }
  const lw_size *q = inference->in[0]->dims;
  const lw_size *k = inference->in[1]->dims;
  const lw_size *v = inference->in[2]->dims;
  LW_TRY(lw_require_equal(inference, k[0], q[0], "queries and keys must share a batch size"));
  LW_TRY(lw_require_equal(inference, k[3], q[3], "queries and keys must share a head size"));
  for (int32_t axis = 0; axis < 3; axis++)
    LW_TRY(lw_require_equal(inference, v[axis], k[axis], "there must be one value for each key"));
  if (q[2] != k[2]) {
    LW_TRY(lw_require_at_most(inference, 1, k[2], "attention needs at least one head"));
    LW_TRY(lw_require_equal(inference, lw_size_apply(inference->sizes, LW_SIZE_MOD, q[2], k[2]), 0,
                            "the key heads must divide the query heads"));
  }
  inference->out[0].dims[3] = v[3];
  LW_TRY(lw_require_dtypes(inference, 3, LW_FLOATS | 1 << LW_BOOL));
  const lw_type scores = {.rank = 4, .dims = {q[0], q[2], q[1], k[1]}};
  return inference->in[3] ? lw_require_broadcast(inference, inference->in[3], &scores) : LW_OK;
}

// Causal only with packed queries.
static lw_status infer_seen_keys(lw_inference *inference) {
  const lw_size *mask = inference->in[0]->dims;
  inference->out[0] = inference->out[1] = (lw_type){LW_BOOL, 2, {mask[0], mask[3]}};
  return LW_OK;
}

static lw_status infer_row_spans(lw_inference *inference) {
  inference->out[0] = (lw_type){LW_I64, 2, {inference->in[0]->dims[0], LW_SPAN_FIELDS}};
  return LW_OK;
}

// Its operands are made from those of an attention node, which have been checked.
static lw_status infer_packed_attention(lw_inference *inference) {
  inference->out[0].dims[3] = inference->in[2]->dims[3];
  return LW_OK;
}

static lw_status infer_rope(lw_inference *inference) {
  const lw_size width = lw_dim_from_end(inference->in[0], 1);
  for (int32_t i = 0; i < 3; i++) {
    LW_TRY(lw_require_rank(inference, i, 1, LW_MAX_RANK));
    LW_TRY(lw_require_dtypes(inference, i, lw_like_first(inference)));
    LW_TRY(lw_require_broadcast(inference, inference->in[i], inference->in[0]));
    LW_TRY(lw_require_equal(inference, lw_dim_from_end(inference->in[i], 1), width,
                            "a rotation table must be as wide as a head"));
  }
  return lw_require_equal(inference, lw_size_apply(inference->sizes, LW_SIZE_MOD, width, 2), 0,
                          "a rotated axis must be of even length");
}

static lw_status infer_hadamard(lw_inference *inference) {
  const lw_size width = lw_dim_from_end(inference->in[0], 1);
  LW_TRY(lw_require_vector(inference, 1, lw_like_first(inference), width));
  const lw_size rest = lw_size_apply(inference->sizes, LW_SIZE_MOD, width, LW_HADAMARD_BLOCK);
  return lw_require_equal(inference, rest, 0, "the last dim modulo 64 must be zero");
}

// The dims of a tensor with one element for each block of the first input.
static lw_status count_blocks(lw_inference *inference, lw_type *blocks) {
  lw_list *block = &inference->attrs->quantize.block;
  *blocks = *inference->in[0];
  if (block->count == 0) block->count = blocks->rank;
  if (block->count != blocks->rank)
    return lw_refuse(inference, "'block' needs an extent for each of %d axes", blocks->rank);
  for (int32_t axis = 0; axis < blocks->rank; axis++) {
    const int64_t extent = block->at[axis];
    if (extent < 0) return lw_refuse(inference, "a block's extent must not be negative");
    blocks->dims[axis] =
        extent ? lw_div(inference, lw_add(inference, blocks->dims[axis], extent - 1), extent) : 1;
  }
  return LW_OK;
}

static lw_status check_scales(lw_inference *inference, uint32_t scale_dtypes,
                              uint32_t zero_dtypes) {
  static const char *const mismatch[] = {NULL, "the scale's shape must give one for each block",
                                         "the zero point's shape must give one for each block"};
  lw_type blocks;
  LW_TRY(count_blocks(inference, &blocks));
  const double levels = inference->attrs->quantize.levels;
  if (!(levels >= 1 && levels <= 0x1p32))
    return lw_refuse(inference, "'levels' must be from 1 to 2^32");
  for (int32_t i = 1; i <= 2 && inference->in[i]; i++) {
    LW_TRY(lw_require_dtypes(inference, i, i == 1 ? scale_dtypes : zero_dtypes));
    LW_TRY(lw_require_rank(inference, i, blocks.rank, blocks.rank));
    for (int32_t axis = 0; axis < blocks.rank; axis++)
      LW_TRY(lw_require_equal(inference, inference->in[i]->dims[axis], blocks.dims[axis],
                              mismatch[i]));
  }
  return LW_OK;
}

static lw_status check_quantized_range(lw_inference *inference, lw_dtype dtype) {
  const lw_quantize_attrs *attrs = &inference->attrs->quantize;
  const int64_t half = INT64_C(1) << (LW_MIN(lw_dtype_bits(dtype), 32) - 1);
  const int64_t lowest = dtype == LW_U8 ? 0 : -half;
  if (attrs->min >= lowest && attrs->min < attrs->max && attrs->max < lowest + 2 * half)
    return LW_OK;
  return lw_refuse(inference, "'min' must be below 'max', and both must fit %s",
                   lw_dtype_name(dtype));
}

static lw_status infer_quantize(lw_inference *inference) {
  LW_TRY(take_dtype(inference, LW_NUMBERS));
  LW_TRY(check_quantized_range(inference, inference->attrs->dtype));
  return check_scales(inference, LW_FLOATS, LW_INTEGERS);
}

static lw_status infer_dequantize(lw_inference *inference) {
  LW_TRY(take_dtype(inference, LW_FLOATS));
  return check_scales(inference, LW_FLOATS | 1 << LW_E8M0 | 1 << LW_FP8_E4M3FN,
                      LW_INTEGERS | 1 << LW_I4);
}

static lw_status infer_choose_scale(lw_inference *inference) {
  LW_TRY(check_quantized_range(inference, LW_I32));
  if (!(inference->attrs->quantize.epsilon >= 0) || isinf(inference->attrs->quantize.epsilon))
    return lw_refuse(inference, "'epsilon' must be finite and not negative");
  LW_TRY(count_blocks(inference, &inference->out[0]));
  inference->out[1] = inference->out[0];
  inference->out[1].dtype = LW_I32;
  return take_dtype(inference, LW_FLOATS);
}

static lw_status infer_assert(lw_inference *inference) {
  inference->out[0] = (lw_type){.dtype = LW_BOOL};
  return LW_OK;
}

static double sort_terms(const lw_sized_node *n) {
  return 16 * lw_work_count(n, n->node->inputs[0]);
}

static double gemm_terms(const lw_sized_node *n) {
  const lw_value a = n->node->inputs[0];
  return lw_work_count(n, n->node->outputs[0]) * lw_work_dim(n, a, lw_work_rank(n, a) - 1);
}

static double attention_terms(const lw_sized_node *n) {
  const lw_value *in = n->node->inputs;
  const bool packed = n->node->op == LW_OP_PACKED_ATTENTION;
  return (lw_work_count(n, in[0]) + lw_work_count(n, n->node->outputs[0])) *
         (packed ? lw_work_dim(n, in[3], 3) : lw_work_dim(n, in[1], 1));
}

#define BLOCK LIST("block", INT, quantize.block, false)
#define RANGE REQUIRED("min", INT, quantize.min), REQUIRED("max", INT, quantize.max)
#define SCALE REQUIRED("scale", REAL, attention.scale)
#define MASKING                                                                                    \
  OPTIONAL("causal", FLAG, attention.causal, 0),                                                   \
      OPTIONAL("empty_is_nan", FLAG, attention.empty_is_nan, 0)
#define PACKED_QUERIES REQUIRED("packed_queries", FLAG, attention.packed_queries)
#define LEVELS OPTIONAL("levels", REAL, quantize.levels, 1)

DEFINE_OP(cast, 1, .dtypes = LW_MOVABLE, .elementwise = true, .infer = infer_cast,
          .attrs = ATTRS(DTYPE));
DEFINE_OP(unary, 1, .functions = FUNCTIONS(LW_UNARY_FUNCTIONS), .elementwise = true,
          .infer = infer_unary,
          .attrs = ATTRS(FN, OPTIONAL("alpha", REAL, unary.alpha, 0),
                         OPTIONAL("beta", REAL, unary.beta, 0)));
DEFINE_OP(binary, 2, .functions = FUNCTIONS(LW_BINARY_FUNCTIONS), .elementwise = true,
          .infer = infer_binary, .attrs = ATTRS(FN));
DEFINE_OP(where, 3, .dtypes = 1 << LW_BOOL, .elementwise = true, .infer = infer_where);
DEFINE_OP(affine, 3, .dtypes = LW_FLOATS, .elementwise = true, .infer = infer_affine);
DEFINE_OP(reduce, 1, .functions = FUNCTIONS(LW_REDUCE_FUNCTIONS), .infer = infer_reduce,
          .attrs = ATTRS(FN, LIST("axes", INT, reduce.axes, true),
                         OPTIONAL("correction", REAL, reduce.correction, 0)));
DEFINE_OP(scan, 1, .functions = FUNCTIONS(LW_REDUCE_FUNCTIONS), .infer = infer_scan,
          .attrs = ATTRS(FN, AXIS));
DEFINE_OP(sort, 1, .dtypes = LW_PLAIN, .two_outputs = true, .terms = sort_terms,
          .infer = infer_sort,
          .attrs = ATTRS(AXIS, REQUIRED("count", SIZE, sort.count),
                         OPTIONAL("descending", FLAG, sort.descending, 0)));
DEFINE_OP(softmax, 1, .dtypes = LW_FLOATS, .min_rank = 1,
          .attrs = ATTRS(OPTIONAL("log", FLAG, log, 0)));
DEFINE_OP(norm, 1, 2, .functions = FUNCTIONS(LW_NORM_FUNCTIONS), .min_rank = 1, .infer = infer_norm,
          .attrs = ATTRS(FN, REQUIRED("epsilon", REAL, epsilon)));
DEFINE_OP(linear, 2, 1, .dtypes = LW_NUMBERS, .min_rank = 1, .terms = gemm_terms,
          .infer = infer_linear);
DEFINE_OP(matmul, 2, .dtypes = LW_NUMBERS, .min_rank = 2, .terms = gemm_terms,
          .infer = infer_matmul);
DEFINE_OP(grouped_linear, 3, .dtypes = LW_FLOATS, .terms = gemm_terms,
          .infer = infer_grouped_linear);
DEFINE_OP(attention, 3, 1, .dtypes = LW_FLOATS, .terms = attention_terms, .infer = infer_attention,
          .attrs = ATTRS(SCALE, MASKING));
DEFINE_OP(seen_keys, 1, .dtypes = LW_FLOATS | 1 << LW_BOOL, .is_private = true, .two_outputs = true,
          .infer = infer_seen_keys,
          .attrs = ATTRS(REQUIRED("floor", REAL, attention.floor), MASKING, PACKED_QUERIES));
DEFINE_OP(row_spans, 2, .dtypes = 1 << LW_BOOL, .is_private = true, .two_outputs = true,
          .infer = infer_row_spans);
DEFINE_OP(packed_attention, 5, .dtypes = LW_FLOATS, .is_private = true, .terms = attention_terms,
          .infer = infer_packed_attention, .attrs = ATTRS(SCALE, MASKING, PACKED_QUERIES));
DEFINE_OP(rope, 3, .dtypes = LW_FLOATS, .infer = infer_rope);
DEFINE_OP(hadamard, 2, .dtypes = LW_FLOATS, .min_rank = 1, .infer = infer_hadamard,
          .attrs = ATTRS(OPTIONAL("transposed", FLAG, transposed, 0)));
DEFINE_OP(quantize, 2, 1, .dtypes = LW_FLOATS, .infer = infer_quantize,
          .attrs = ATTRS(DTYPE, BLOCK, RANGE, LEVELS,
                         OPTIONAL("ties_away", FLAG, quantize.ties_away, 0)));
DEFINE_OP(dequantize, 2, 1, .dtypes = LW_NUMBERS | LW_DTYPES_WITH(LW_TYPE_QUANTIZED),
          .infer = infer_dequantize, .attrs = ATTRS(DTYPE, BLOCK, LEVELS));
DEFINE_OP(choose_scale, 1, .functions = FUNCTIONS(LW_SCALE_FUNCTIONS), .two_outputs = true,
          .infer = infer_choose_scale,
          .attrs = ATTRS(FN, DTYPE, BLOCK, RANGE, OPTIONAL("epsilon", REAL, quantize.epsilon, 0)));
DEFINE_OP(assert, 1, .dtypes = 1 << LW_BOOL, .always_runs = true, .infer = infer_assert);
