// The ops that only select and move elements: their shape inference, work and rows.
#include "graph/ops/define.h"

static lw_status take_shape(lw_inference *inference, const lw_list *shape) {
  inference->out[0].rank = shape->count;
  memcpy(inference->out[0].dims, shape->at, sizeof shape->at);
  return lw_require_sound(inference, &inference->out[0]);
}

static lw_status infer_reshape(lw_inference *inference) {
  LW_TRY(take_shape(inference, &inference->attrs->shape));
  return lw_require_equal(inference, lw_element_count(inference, &inference->out[0]),
                          lw_element_count(inference, inference->in[0]),
                          "a new shape must keep the number of elements");
}

static lw_status infer_permute(lw_inference *inference) {
  const lw_list *order = &inference->attrs->order;
  const lw_type *x = inference->in[0];
  uint32_t seen = 0;
  for (int32_t i = 0; i < order->count && order->at[i] >= 0 && order->at[i] < x->rank; i++) {
    seen |= 1U << order->at[i];
    inference->out[0].dims[i] = x->dims[order->at[i]];
  }
  if (order->count == x->rank && seen == (1U << x->rank) - 1) return LW_OK;
  return lw_refuse(inference, "'order' must name each of the %d axes once", x->rank);
}

static lw_status infer_slice(lw_inference *inference) {
  static const char what[] = "a slice must lie within its axis";
  const lw_size start = inference->attrs->slice.start;
  const lw_size length = inference->attrs->slice.length;
  const int64_t step = inference->attrs->slice.step;
  if (step == 0) return lw_refuse(inference, "'step' must not be zero");
  inference->out[0].dims[inference->attrs->axis] = length;
  // Multiplying by `any` lets an empty slice start anywhere.
  const lw_size any = lw_least(inference, length, 1);
  const lw_size last =
      lw_add(inference, start, lw_mul(inference, lw_sub(inference, length, 1), step));
  LW_TRY(lw_require_at_most(inference, 0, lw_mul(inference, any, step > 0 ? start : last), what));
  return lw_require_at_most(inference,
                            lw_mul(inference, any, lw_add(inference, step > 0 ? last : start, 1)),
                            inference->in[0]->dims[inference->attrs->axis], what);
}

static lw_status infer_broadcast(lw_inference *inference) {
  LW_TRY(take_shape(inference, &inference->attrs->shape));
  return lw_require_broadcast(inference, inference->in[0], &inference->out[0]);
}

static lw_status infer_restride(lw_inference *inference) {
  const lw_list *shape = &inference->attrs->restride.shape;
  const lw_list *strides = &inference->attrs->restride.strides;
  if (shape->count != strides->count)
    return lw_refuse(inference, "each dimension needs one stride");
  LW_TRY(take_shape(inference, shape));
  lw_size last = inference->attrs->restride.offset;
  LW_TRY(lw_require_at_most(inference, 0, last, "an offset must not be negative"));
  for (int32_t axis = 0; axis < shape->count; axis++) {
    LW_TRY(lw_require_at_most(inference, 0, strides->at[axis], "a stride must not be negative"));
    last = lw_add(inference, last,
                  lw_mul(inference, lw_sub(inference, shape->at[axis], 1), strides->at[axis]));
  }
  const lw_size any = lw_least(inference, lw_element_count(inference, &inference->out[0]), 1);
  return lw_require_at_most(inference, lw_mul(inference, any, lw_add(inference, last, 1)),
                            lw_element_count(inference, inference->in[0]),
                            "a strided view must lie within its input");
}

static lw_status infer_bitcast(lw_inference *inference) {
  const lw_dtype from = inference->in[0]->dtype;
  const lw_dtype to = inference->out[0].dtype = inference->attrs->dtype;
  if (lw_dtype_in(LW_NUMBERS | LW_FP8S, to) && lw_dtype_bits(to) == lw_dtype_bits(from))
    return LW_OK;
  return lw_refuse(inference, "%s cannot be read as %s", lw_dtype_name(from), lw_dtype_name(to));
}

static lw_status infer_reinterpret(lw_inference *inference) {
  lw_type *out = &inference->out[0];
  lw_size *width = &out->dims[out->rank - 1];
  const lw_size bytes = lw_mul(inference, *width, (lw_size)lw_dtype_size(out->dtype));
  out->dtype = inference->attrs->dtype;
  if (!lw_dtype_in(LW_NUMBERS | LW_FP8S, out->dtype))
    return lw_refuse(inference, "the result cannot be %s", lw_dtype_name(out->dtype));
  const lw_size size = (lw_size)lw_dtype_size(out->dtype);
  *width = lw_div(inference, bytes, size);
  return lw_require_equal(inference, lw_mul(inference, *width, size), bytes,
                          "the last axis must hold a whole number of the wider elements");
}

static lw_status infer_concat(lw_inference *inference) {
  lw_type *out = &inference->out[0];
  for (int32_t i = 1; i < inference->input_count; i++) {
    LW_TRY(lw_require_dtypes(inference, i, lw_like_first(inference)));
    LW_TRY(lw_require_rank(inference, i, out->rank, out->rank));
    for (int32_t axis = 0; axis < out->rank; axis++) {
      const lw_size dim = inference->in[i]->dims[axis];
      if (axis == inference->attrs->axis)
        out->dims[axis] = lw_add(inference, out->dims[axis], dim);
      else
        LW_TRY(lw_require_equal(inference, dim, out->dims[axis], "joined tensors must line up"));
    }
  }
  return LW_OK;
}

static lw_status check_padding(lw_inference *inference, lw_size amount, lw_size dim) {
  LW_TRY(lw_require_at_most(inference, 0, amount, "padding must not be negative"));
  if (inference->attrs->fn == LW_PAD_CONSTANT || amount == 0) return LW_OK;
  if (inference->attrs->fn == LW_PAD_REPLICATE)
    return lw_require_at_most(inference, 1, dim, "an empty axis has no edge to repeat");
  return lw_require_at_most(inference, amount, lw_sub(inference, dim, 1),
                            "reflected padding must be shorter than its axis");
}

static lw_status infer_pad(lw_inference *inference) {
  const lw_list *before = &inference->attrs->pad.before;
  const lw_list *after = &inference->attrs->pad.after;
  lw_type *out = &inference->out[0];
  LW_TRY(lw_require_dtypes(inference, 1, lw_like_first(inference)));
  LW_TRY(lw_require_rank(inference, 1, 0, 0));
  if (before->count != out->rank || after->count != out->rank)
    return lw_refuse(inference, "'before' and 'after' need one amount for each of %d axes",
                     out->rank);
  for (int32_t axis = 0; axis < out->rank; axis++) {
    LW_TRY(check_padding(inference, before->at[axis], out->dims[axis]));
    LW_TRY(check_padding(inference, after->at[axis], out->dims[axis]));
    out->dims[axis] =
        lw_add(inference, lw_add(inference, out->dims[axis], before->at[axis]), after->at[axis]);
  }
  return LW_OK;
}

// The type of what the indices, which are the inputs from `first` on, select from the first input.
static lw_status select_by_indices(lw_inference *inference, int32_t first, lw_type *selected) {
  const lw_type *x = inference->in[0];
  const int32_t axis = inference->attrs->axis;
  const int32_t end = axis + inference->input_count - first;
  if (end > x->rank) return lw_refuse(inference, "there are more indices than axes");
  lw_type indices = {0};
  for (int32_t i = first; i < inference->input_count; i++) {
    LW_TRY(lw_require_dtypes(inference, i, LW_INDICES));
    LW_TRY(lw_broadcast_with(inference, &indices, inference->in[i]));
  }
  *selected = *x;
  selected->rank = axis + indices.rank + x->rank - end;
  if (selected->rank > LW_MAX_RANK)
    return lw_fail(inference->error, LW_UNSUPPORTED, "a tensor's rank may be at most %d",
                   LW_MAX_RANK);
  memcpy(selected->dims + axis, indices.dims, (size_t)indices.rank * sizeof(lw_size));
  memcpy(selected->dims + axis + indices.rank, x->dims + end,
         (size_t)(x->rank - end) * sizeof(lw_size));
  return LW_OK;
}

static lw_status infer_index(lw_inference *inference) {
  return select_by_indices(inference, 1, &inference->out[0]);
}

static lw_status infer_index_put(lw_inference *inference) {
  lw_type selected;
  LW_TRY(lw_require_dtypes(inference, 1, lw_like_first(inference)));
  LW_TRY(select_by_indices(inference, 2, &selected));
  // The selection is never a value, so its size is limited here.
  LW_TRY(lw_require_at_most(inference, lw_element_count(inference, &selected), LW_MAX_ELEMENTS,
                            "the indices select too many elements"));
  return lw_require_broadcast(inference, inference->in[1], &selected);
}

static lw_status check_along_axis(lw_inference *inference, int32_t indices) {
  const lw_type *x = inference->in[0];
  LW_TRY(lw_require_dtypes(inference, indices, LW_INDICES));
  LW_TRY(lw_require_rank(inference, indices, x->rank, x->rank));
  for (int32_t axis = 0; axis < x->rank; axis++)
    if (axis != inference->attrs->axis)
      LW_TRY(lw_require_at_most(inference, inference->in[indices]->dims[axis], x->dims[axis],
                                "indices must not outgrow the tensor on other axes"));
  return LW_OK;
}

static lw_status infer_gather(lw_inference *inference) {
  memcpy(inference->out[0].dims, inference->in[1]->dims, sizeof inference->out[0].dims);
  return check_along_axis(inference, 1);
}

static lw_status infer_scatter(lw_inference *inference) {
  const int32_t rank = inference->in[0]->rank;
  LW_TRY(check_along_axis(inference, 2));
  LW_TRY(lw_require_dtypes(inference, 1, lw_like_first(inference)));
  LW_TRY(lw_require_rank(inference, 1, rank, rank));
  for (int32_t axis = 0; axis < rank; axis++)
    LW_TRY(lw_require_equal(inference, inference->in[1]->dims[axis], inference->in[2]->dims[axis],
                            "values must have the shape of their indices"));
  return LW_OK;
}

static lw_status infer_embedding_bag(lw_inference *inference) {
  LW_TRY(lw_require_rank(inference, 0, 2, 2));
  for (int32_t i = 1; i <= 2; i++) {
    LW_TRY(lw_require_rank(inference, i, 1, 1));
    LW_TRY(lw_require_dtypes(inference, i, LW_INDICES));
  }
  if (inference->in[3]) {
    if (inference->attrs->fn != LW_BAG_SUM) return lw_refuse(inference, "only a sum takes weights");
    LW_TRY(lw_require_dtypes(inference, 3, lw_like_first(inference)));
    LW_TRY(lw_require_rank(inference, 3, 1, 1));
    LW_TRY(lw_require_equal(inference, inference->in[3]->dims[0], inference->in[1]->dims[0],
                            "each index needs its weight"));
  }
  inference->out[0].dims[0] =
      lw_sub(inference, inference->in[2]->dims[0], inference->attrs->bag.last_offset_ends);
  return LW_OK;
}

static double bag_terms(const lw_sized_node *n) {
  return lw_work_count(n, n->node->inputs[1]) * lw_work_dim(n, n->node->inputs[0], 1);
}

static lw_status infer_iota(lw_inference *inference) {
  inference->out[0] = (lw_type){LW_I64, 1, {inference->attrs->size}};
  return LW_OK;
}

static lw_status infer_size(lw_inference *inference) {
  inference->out[0] = (lw_type){.dtype = LW_I64};
  return LW_OK;
}

static lw_status infer_set_size(lw_inference *inference) {
  if (!lw_size_is(inference->sizes, inference->attrs->size, LW_SIZE_DATA))
    return lw_refuse(inference, "'size' must have been made by the operation 'data'");
  inference->out[0].dtype = LW_I64;
  return lw_require_rank(inference, 0, 0, 0);
}

static lw_status infer_nonzero(lw_inference *inference) {
  inference->out[0] = (lw_type){LW_I64, 2, {inference->attrs->size, inference->in[0]->rank}};
  return LW_OK;
}

// The indices broadcast together, and each of their places takes all the other axes with it.
static double put_terms(const lw_sized_node *n) {
  const lw_node *node = n->node;
  const lw_value x = node->inputs[0];
  const int32_t axis = node->attrs.axis;
  double count = lw_work_count(n, x) / lw_work_span(n, x, axis, axis + node->input_count - 2);
  for (int32_t position = 1; position <= LW_MAX_RANK; position++) {
    double longest = 1;
    for (int32_t i = 2; i < node->input_count; i++)
      longest = LW_MAX(
          longest, lw_work_dim(n, node->inputs[i], lw_work_rank(n, node->inputs[i]) - position));
    count *= longest;
  }
  return count;
}

#define WRAP OPTIONAL("wrap", FLAG, index.wrap, 0)
#define SIZE_ATTR REQUIRED("size", SIZE, size)
#define PUT OPTIONAL("fn", FN, fn, LW_PUT_REPLACE)

DEFINE_OP(identity, 1, .dtypes = LW_MOVABLE, .view = true, .is_private = true);
DEFINE_OP(reshape, 1, .dtypes = LW_MOVABLE, .view = true, .infer = infer_reshape,
          .attrs = ATTRS(SHAPE));
DEFINE_OP(permute, 1, .dtypes = LW_MOVABLE, .view = true, .infer = infer_permute,
          .attrs = ATTRS(LIST("order", INT, order, true)));
DEFINE_OP(slice, 1, .dtypes = LW_MOVABLE, .view = true, .infer = infer_slice,
          .attrs = ATTRS(AXIS, REQUIRED("start", SIZE, slice.start),
                         REQUIRED("length", SIZE, slice.length),
                         OPTIONAL("step", INT, slice.step, 1)));
DEFINE_OP(broadcast, 1, .dtypes = LW_MOVABLE, .view = true, .infer = infer_broadcast,
          .attrs = ATTRS(SHAPE));
DEFINE_OP(restride, 1, .dtypes = LW_MOVABLE, .view = true, .infer = infer_restride,
          .attrs = ATTRS(LIST("shape", SIZE, restride.shape, true),
                         LIST("strides", SIZE, restride.strides, true),
                         OPTIONAL("offset", SIZE, restride.offset, 0)));
DEFINE_OP(bitcast, 1, .dtypes = LW_MOVABLE, .view = true, .infer = infer_bitcast,
          .attrs = ATTRS(DTYPE));
DEFINE_OP(reinterpret, 1, .dtypes = LW_MOVABLE, .min_rank = 1, .infer = infer_reinterpret,
          .attrs = ATTRS(DTYPE));
DEFINE_OP(concat, 1, .variadic = true, .dtypes = LW_MOVABLE, .infer = infer_concat,
          .attrs = ATTRS(AXIS));
DEFINE_OP(pad, 1, 1, .functions = FUNCTIONS(LW_PAD_FUNCTIONS), .infer = infer_pad,
          .attrs = ATTRS(FN, LIST("before", SIZE, pad.before, true),
                         LIST("after", SIZE, pad.after, true)));
DEFINE_OP(index, 2, .variadic = true, .dtypes = LW_MOVABLE, .infer = infer_index,
          .attrs = ATTRS(AXIS, WRAP));
DEFINE_OP(index_put, 3, .variadic = true, .functions = FUNCTIONS(LW_PUT_FUNCTIONS), .updates = true,
          .terms = put_terms, .infer = infer_index_put, .attrs = ATTRS(AXIS, WRAP, PUT));
DEFINE_OP(gather, 2, .dtypes = LW_MOVABLE, .infer = infer_gather, .attrs = ATTRS(AXIS));
DEFINE_OP(scatter, 3, .functions = FUNCTIONS(LW_PUT_FUNCTIONS), .updates = true,
          .infer = infer_scatter,
          .attrs = ATTRS(AXIS, PUT, OPTIONAL("exclude_self", FLAG, index.exclude_self, 0)));
DEFINE_OP(embedding_bag, 3, 1, .functions = FUNCTIONS(LW_BAG_FUNCTIONS), .terms = bag_terms,
          .infer = infer_embedding_bag,
          .attrs = ATTRS(FN, OPTIONAL("padding", INT, bag.padding, -1),
                         OPTIONAL("last_offset_ends", FLAG, bag.last_offset_ends, 0)));
DEFINE_OP(iota, 0, .infer = infer_iota, .attrs = ATTRS(SIZE_ATTR));
DEFINE_OP(size, 0, .infer = infer_size, .attrs = ATTRS(SIZE_ATTR));
DEFINE_OP(set_size, 1, .dtypes = LW_INTEGERS, .always_runs = true, .infer = infer_set_size,
          .attrs = ATTRS(SIZE_ATTR));
DEFINE_OP(count_true, 1, .dtypes = 1 << LW_BOOL, .infer = infer_size);
DEFINE_OP(nonzero, 1, .dtypes = LW_PLAIN, .infer = infer_nonzero, .attrs = ATTRS(SIZE_ATTR));
