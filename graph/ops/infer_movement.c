// Rules for the ops that only select and arrange elements.
#include "graph/ops/infer.h"

static lw_status take_shape(lw_rule *rule, const lw_list *shape) {
  rule->out[0].rank = shape->count;
  memcpy(rule->out[0].dims, shape->at, sizeof shape->at);
  return lw_require_sound(rule, &rule->out[0]);
}

lw_status lw_rule_identity(lw_rule *rule) {
  (void)rule;
  return LW_OK;
}

lw_status lw_rule_reshape(lw_rule *rule) {
  LW_TRY(take_shape(rule, &rule->attrs->shape));
  return lw_require_equal(rule, lw_element_count(rule, &rule->out[0]),
                          lw_element_count(rule, rule->in[0]),
                          "a new shape must keep the number of elements");
}

lw_status lw_rule_permute(lw_rule *rule) {
  const lw_list *order = &rule->attrs->order;
  const lw_type *x = rule->in[0];
  uint32_t seen = 0;
  for (int32_t i = 0; i < order->count && order->at[i] >= 0 && order->at[i] < x->rank; i++) {
    seen |= 1U << order->at[i];
    rule->out[0].dims[i] = x->dims[order->at[i]];
  }
  if (order->count == x->rank && seen == (1U << x->rank) - 1) return LW_OK;
  return lw_refuse(rule, "'order' must name each of the %d axes once", x->rank);
}

lw_status lw_rule_slice(lw_rule *rule) {
  static const char what[] = "a slice must lie within its axis";
  const lw_size start = rule->attrs->slice.start;
  const lw_size length = rule->attrs->slice.length;
  const int64_t step = rule->attrs->slice.step;
  if (step == 0) return lw_refuse(rule, "'step' must not be zero");
  rule->out[0].dims[rule->attrs->axis] = length;
  // Multiplying by `any` lets an empty slice start anywhere.
  const lw_size any = lw_least(rule, length, 1);
  const lw_size last = lw_add(rule, start, lw_mul(rule, lw_sub(rule, length, 1), step));
  LW_TRY(lw_require_at_most(rule, 0, lw_mul(rule, any, step > 0 ? start : last), what));
  return lw_require_at_most(rule, lw_mul(rule, any, lw_add(rule, step > 0 ? last : start, 1)),
                            rule->in[0]->dims[rule->attrs->axis], what);
}

lw_status lw_rule_broadcast(lw_rule *rule) {
  LW_TRY(take_shape(rule, &rule->attrs->shape));
  return lw_require_broadcast(rule, rule->in[0], &rule->out[0]);
}

lw_status lw_rule_restride(lw_rule *rule) {
  const lw_list *shape = &rule->attrs->restride.shape;
  const lw_list *strides = &rule->attrs->restride.strides;
  if (shape->count != strides->count) return lw_refuse(rule, "each dimension needs one stride");
  LW_TRY(take_shape(rule, shape));
  lw_size last = rule->attrs->restride.offset;
  LW_TRY(lw_require_at_most(rule, 0, last, "an offset must not be negative"));
  for (int32_t axis = 0; axis < shape->count; axis++) {
    LW_TRY(lw_require_at_most(rule, 0, strides->at[axis], "a stride must not be negative"));
    last = lw_add(rule, last, lw_mul(rule, lw_sub(rule, shape->at[axis], 1), strides->at[axis]));
  }
  const lw_size any = lw_least(rule, lw_element_count(rule, &rule->out[0]), 1);
  return lw_require_at_most(rule, lw_mul(rule, any, lw_add(rule, last, 1)),
                            lw_element_count(rule, rule->in[0]),
                            "a strided view must lie within its input");
}

lw_status lw_rule_bitcast(lw_rule *rule) {
  const lw_dtype from = rule->in[0]->dtype;
  const lw_dtype to = rule->out[0].dtype = rule->attrs->dtype;
  if (LW_NUMBERS >> to & 1 && lw_dtype_bits(to) == lw_dtype_bits(from)) return LW_OK;
  return lw_refuse(rule, "%s cannot be read as %s", lw_dtype_name(from), lw_dtype_name(to));
}

lw_status lw_rule_concat(lw_rule *rule) {
  lw_type *out = &rule->out[0];
  for (int32_t i = 1; i < rule->input_count; i++) {
    LW_TRY(lw_require_dtypes(rule, i, lw_like_first(rule)));
    LW_TRY(lw_require_rank(rule, i, out->rank, out->rank));
    for (int32_t axis = 0; axis < out->rank; axis++) {
      const lw_size dim = rule->in[i]->dims[axis];
      if (axis == rule->attrs->axis)
        out->dims[axis] = lw_add(rule, out->dims[axis], dim);
      else
        LW_TRY(lw_require_equal(rule, dim, out->dims[axis], "joined tensors must line up"));
    }
  }
  return LW_OK;
}

static lw_status check_padding(lw_rule *rule, lw_size amount, lw_size dim) {
  LW_TRY(lw_require_at_most(rule, 0, amount, "padding must not be negative"));
  if (rule->attrs->fn == LW_PAD_CONSTANT || amount == 0) return LW_OK;
  if (rule->attrs->fn == LW_PAD_REPLICATE)
    return lw_require_at_most(rule, 1, dim, "an empty axis has no edge to repeat");
  return lw_require_at_most(rule, amount, lw_sub(rule, dim, 1),
                            "reflected padding must be shorter than its axis");
}

lw_status lw_rule_pad(lw_rule *rule) {
  const lw_list *before = &rule->attrs->pad.before;
  const lw_list *after = &rule->attrs->pad.after;
  lw_type *out = &rule->out[0];
  LW_TRY(lw_require_dtypes(rule, 1, lw_like_first(rule)));
  LW_TRY(lw_require_rank(rule, 1, 0, 0));
  if (before->count != out->rank || after->count != out->rank)
    return lw_refuse(rule, "'before' and 'after' need one amount for each of %d axes", out->rank);
  for (int32_t axis = 0; axis < out->rank; axis++) {
    LW_TRY(check_padding(rule, before->at[axis], out->dims[axis]));
    LW_TRY(check_padding(rule, after->at[axis], out->dims[axis]));
    out->dims[axis] =
        lw_add(rule, lw_add(rule, out->dims[axis], before->at[axis]), after->at[axis]);
  }
  return LW_OK;
}

// The type of what the indices, which are the inputs from `first` on, select from the first input.
static lw_status select_by_indices(lw_rule *rule, int32_t first, lw_type *selected) {
  const lw_type *x = rule->in[0];
  const int32_t axis = rule->attrs->axis;
  const int32_t end = axis + rule->input_count - first;
  if (end > x->rank) return lw_refuse(rule, "there are more indices than axes");
  lw_type indices = {0};
  for (int32_t i = first; i < rule->input_count; i++) {
    LW_TRY(lw_require_dtypes(rule, i, LW_INDICES));
    LW_TRY(lw_broadcast_with(rule, &indices, rule->in[i]));
  }
  *selected = *x;
  selected->rank = axis + indices.rank + x->rank - end;
  if (selected->rank > LW_MAX_RANK)
    return lw_fail(rule->error, LW_UNSUPPORTED, "a tensor's rank may be at most %d", LW_MAX_RANK);
  memcpy(selected->dims + axis, indices.dims, (size_t)indices.rank * sizeof(lw_size));
  memcpy(selected->dims + axis + indices.rank, x->dims + end,
         (size_t)(x->rank - end) * sizeof(lw_size));
  return LW_OK;
}

lw_status lw_rule_index(lw_rule *rule) { return select_by_indices(rule, 1, &rule->out[0]); }

lw_status lw_rule_index_put(lw_rule *rule) {
  lw_type selected;
  LW_TRY(lw_require_dtypes(rule, 1, lw_like_first(rule)));
  LW_TRY(select_by_indices(rule, 2, &selected));
  // The selection is never a value, so its size is limited here.
  LW_TRY(lw_require_at_most(rule, lw_element_count(rule, &selected), LW_MAX_ELEMENTS,
                            "the indices select too many elements"));
  return lw_require_broadcast(rule, rule->in[1], &selected);
}

static lw_status check_along_axis(lw_rule *rule, int32_t indices) {
  const lw_type *x = rule->in[0];
  LW_TRY(lw_require_dtypes(rule, indices, LW_INDICES));
  LW_TRY(lw_require_rank(rule, indices, x->rank, x->rank));
  for (int32_t axis = 0; axis < x->rank; axis++)
    if (axis != rule->attrs->axis)
      LW_TRY(lw_require_at_most(rule, rule->in[indices]->dims[axis], x->dims[axis],
                                "indices must not outgrow the tensor on other axes"));
  return LW_OK;
}

lw_status lw_rule_gather(lw_rule *rule) {
  memcpy(rule->out[0].dims, rule->in[1]->dims, sizeof rule->out[0].dims);
  return check_along_axis(rule, 1);
}

lw_status lw_rule_scatter(lw_rule *rule) {
  const int32_t rank = rule->in[0]->rank;
  LW_TRY(check_along_axis(rule, 2));
  LW_TRY(lw_require_dtypes(rule, 1, lw_like_first(rule)));
  LW_TRY(lw_require_rank(rule, 1, rank, rank));
  for (int32_t axis = 0; axis < rank; axis++)
    LW_TRY(lw_require_equal(rule, rule->in[1]->dims[axis], rule->in[2]->dims[axis],
                            "values must have the shape of their indices"));
  return LW_OK;
}

lw_status lw_rule_iota(lw_rule *rule) {
  rule->out[0] = (lw_type){LW_I64, 1, {rule->attrs->size}};
  return LW_OK;
}

lw_status lw_rule_size(lw_rule *rule) {
  rule->out[0] = (lw_type){.dtype = LW_I64};
  return LW_OK;
}
