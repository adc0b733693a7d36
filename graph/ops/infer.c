#include "graph/ops/infer.h"

#include <inttypes.h>

lw_status lw_require_equal(lw_inference *inference, lw_size a, lw_size b, const char *what) {
  return lw_sizes_require(inference->sizes, (lw_guard){a, b, LW_EQUAL, what, inference->name},
                          inference->error);
}

lw_status lw_require_at_most(lw_inference *inference, lw_size a, lw_size b, const char *what) {
  return lw_sizes_require(inference->sizes, (lw_guard){a, b, LW_AT_MOST, what, inference->name},
                          inference->error);
}

lw_status lw_require_dtypes(lw_inference *inference, int32_t input, uint32_t dtypes) {
  const lw_type *type = inference->in[input];
  if (!type || dtypes >> type->dtype & 1) return LW_OK;
  if ((dtypes & (dtypes - 1)) == 0)
    return lw_refuse(inference, "input %d is %s, but must be %s", input, lw_dtype_name(type->dtype),
                     lw_dtype_name((lw_dtype)__builtin_ctz(dtypes)));
  return lw_refuse(inference, "input %d cannot be %s", input, lw_dtype_name(type->dtype));
}

lw_status lw_require_rank(lw_inference *inference, int32_t input, int32_t min, int32_t max) {
  const lw_type *type = inference->in[input];
  if (!type || (type->rank >= min && type->rank <= max)) return LW_OK;
  const char *bound = type->rank < min ? "at least " : "at most ";
  return lw_refuse(inference, "input %d has rank %d, but must have %s%d", input, type->rank,
                   min == max ? "" : bound, type->rank < min ? min : max);
}

lw_status lw_require_vector(lw_inference *inference, int32_t input, uint32_t dtypes,
                            lw_size length) {
  if (!inference->in[input]) return LW_OK;
  LW_TRY(lw_require_dtypes(inference, input, dtypes));
  LW_TRY(lw_require_rank(inference, input, 1, 1));
  return lw_require_equal(inference, inference->in[input]->dims[0], length,
                          "a vector's length must be the number of channels");
}

lw_status lw_broadcast_with(lw_inference *inference, lw_type *result, const lw_type *operand) {
  const lw_type before = *result;
  result->rank = LW_MAX(before.rank, operand->rank);
  for (int32_t position = 1; position <= result->rank; position++) {
    const lw_size a = lw_dim_from_end(&before, position);
    const lw_size b = lw_dim_from_end(operand, position);
    if (a != 1 && b != 1) LW_TRY(lw_require_equal(inference, a, b, "the shapes must broadcast"));
    result->dims[result->rank - position] = a == 1 || (b != 1 && lw_size_is_fixed(b)) ? b : a;
  }
  return LW_OK;
}

lw_status lw_require_broadcast(lw_inference *inference, const lw_type *operand,
                               const lw_type *result) {
  if (operand->rank > result->rank)
    return lw_refuse(inference, "rank %d does not broadcast to rank %d", operand->rank,
                     result->rank);
  for (int32_t position = 1; position <= operand->rank; position++) {
    const lw_size dim = lw_dim_from_end(operand, position);
    if (dim != 1)
      LW_TRY(lw_require_equal(inference, dim, lw_dim_from_end(result, position),
                              "an operand must broadcast to the result"));
  }
  return LW_OK;
}

lw_status lw_require_sound(lw_inference *inference, const lw_type *type) {
  if ((unsigned)type->dtype >= LW_DTYPE_COUNT)
    return lw_refuse(inference, "dtype %d is unknown", (int)type->dtype);
  // Varying dims are counted again when they are known.
  int64_t count = 1;
  for (int32_t axis = 0; axis < type->rank; axis++) {
    const lw_size dim = type->dims[axis];
    if (!lw_size_is_valid(inference->sizes, dim))
      return lw_refuse(inference, "dimension %d is not a size of this graph", axis);
    LW_TRY(lw_require_at_most(inference, 0, dim, "a dimension must not be negative"));
    if (__builtin_mul_overflow(count, LW_MAX(dim, 1), &count) || count > LW_MAX_ELEMENTS)
      return lw_fail(inference->error, LW_UNSUPPORTED,
                     "a tensor may have at most %" PRId64 " elements", LW_MAX_ELEMENTS);
  }
  return LW_OK;
}

lw_size lw_element_count(lw_inference *inference, const lw_type *type) {
  // With the numbers multiplied apart, most equal counts get equal handles.
  lw_size fixed = 1;
  lw_size varying = 1;
  for (int32_t axis = 0; axis < type->rank; axis++) {
    lw_size *part = lw_size_is_fixed(type->dims[axis]) ? &fixed : &varying;
    *part = lw_mul(inference, *part, type->dims[axis]);
  }
  return lw_mul(inference, varying, fixed);
}

lw_status lw_infer(const lw_op_spec *spec, lw_inference *inference) {
  const lw_type *first = inference->in[0];
  if (spec->body_count && !inference->bodies)
    return lw_refuse(inference, "it has a body, so add it with lw_graph_add_control");
  if (first) {
    const uint32_t dtypes =
        spec->functions ? spec->functions[inference->attrs->fn].dtypes : spec->dtypes;
    LW_TRY(lw_require_dtypes(inference, 0, dtypes));
    LW_TRY(lw_require_rank(inference, 0, spec->min_rank, LW_MAX_RANK));
    for (const lw_attr_spec *attr = spec->attrs; attr && attr->name; attr++)
      if (attr->kind == LW_ATTR_AXIS &&
          (inference->attrs->axis < 0 || inference->attrs->axis >= first->rank))
        return lw_refuse(inference, "a tensor of rank %d has no axis %d", first->rank,
                         inference->attrs->axis);
    inference->out[0] = inference->out[1] = *first;
  }
  inference->output_count = 1 + spec->two_outputs;
  if (spec->infer) LW_TRY(spec->infer(inference));
  for (int32_t i = 0; i < inference->output_count; i++)
    LW_TRY(lw_require_sound(inference, &inference->out[i]));
  return lw_sizes_take_status(inference->sizes, inference->error);
}
