#include "graph/lower/composite.h"

#include "graph/lower/expansion.h"

enum { MAX_OWN_ATTRS = 3 };

// The type with its axes from `axis` on joined into one.
static lw_type joined(expansion *e, lw_type type, int32_t axis) {
  for (int32_t next = axis + 1; next < type.rank; next++)
    type.dims[axis] = lw_mul(&e->checks, type.dims[axis], type.dims[next]);
  type.rank = axis + 1;
  return type;
}

static int32_t last_axis(const expansion *e) { return e->checks.in[0]->rank - 1; }

static int32_t channel_axis(const expansion *e) {
  return e->attrs.channels_first ? 1 : last_axis(e);
}

// The op that the composite extends, with `axis` last for its sake.
static lw_value along(expansion *e, int32_t axis) {
  e->in[0] = move_axis(e, e->in[0], axis, last_axis(e));
  const lw_value y = emit(e, e->op, e->in, (size_t)e->checks.input_count, e->attrs.op);
  return move_axis(e, y, last_axis(e), axis);
}

// The expansions.

static lw_status expand_softmax(expansion *e, lw_value *y) {
  *y = along(e, e->attrs.op.axis);
  return LW_OK;
}

static lw_status expand_image(expansion *e, lw_value *y) {
  LW_TRY(lw_require_rank(&e->checks, 0, 3, 2 + LW_MAX_SPATIAL));
  *y = along(e, channel_axis(e));
  return LW_OK;
}

// From [C, O / groups, window...] to [O, window..., C / groups].
static lw_status transpose_filters(expansion *e) {
  const int64_t groups = e->attrs.op.window.groups;
  lw_type weight = *e->checks.in[1];
  if (groups < 1) return lw_refuse(&e->checks, "'groups' must be positive");
  const lw_size inputs = lw_div(&e->checks, weight.dims[0], groups);
  LW_TRY(lw_require_equal(&e->checks, lw_mul(&e->checks, inputs, groups), weight.dims[0],
                          "'groups' must divide the input channels"));
  lw_type grouped = {.rank = weight.rank + 1, .dims = {groups, inputs}};
  for (int32_t axis = 1; axis < weight.rank; axis++)
    grouped.dims[axis + 1] = weight.dims[axis - 1] = weight.dims[axis];
  weight.dims[0] = lw_mul(&e->checks, groups, weight.dims[0]);
  weight.dims[weight.rank - 1] = inputs;
  e->in[1] = reshape(e, move_axis(e, reshape(e, e->in[1], &grouped), 1, weight.rank), &weight);
  return LW_OK;
}

static lw_status expand_conv(expansion *e, lw_value *y) {
  LW_TRY(lw_require_rank(&e->checks, 0, 3, 2 + LW_MAX_SPATIAL));
  LW_TRY(lw_require_rank(&e->checks, 1, last_axis(e) + 1, last_axis(e) + 1));
  if (e->attrs.channels_first && e->attrs.op.window.transposed)
    LW_TRY(transpose_filters(e));
  else
    e->in[1] = move_axis(e, e->in[1], channel_axis(e), last_axis(e));
  return expand_image(e, y);
}

static lw_status expand_norm(expansion *e, lw_value *y) {
  const lw_type *x = e->checks.in[0];
  const int32_t axis = e->attrs.op.axis;
  for (int32_t i = 0; i < 3; i++) {
    const lw_type *type = e->checks.in[i];
    if (!type) continue;
    if (i > 0) LW_TRY(lw_require_rank(&e->checks, i, x->rank - axis, x->rank - axis));
    for (int32_t k = 0; i > 0 && k < type->rank; k++)
      LW_TRY(lw_require_equal(&e->checks, type->dims[k], x->dims[axis + k],
                              "a weight or a bias must have the normalized axes' shape"));
    const lw_type rows = joined(e, *type, i > 0 ? 0 : axis);
    e->in[i] = reshape(e, e->in[i], &rows);
  }
  *y = reshape(e, emit(e, LW_OP_NORM, e->in, 3, e->attrs.op), x);
  return LW_OK;
}

static lw_status check_channel_vectors(expansion *e) {
  for (int32_t i = 1; i < e->checks.input_count; i++)
    LW_TRY(lw_require_vector(&e->checks, i, LW_FLOATS, e->checks.in[0]->dims[channel_axis(e)]));
  return LW_OK;
}

// A vector that broadcasts along the channels. One that is left out is all `preset`.
static lw_value per_channel(expansion *e, lw_value vector, double preset) {
  const lw_attrs channels = {.shape = {1, {e->checks.in[0]->dims[channel_axis(e)]}}};
  if (vector == LW_NO_VALUE)
    vector = emit(e, LW_OP_BROADCAST, (lw_value[]){scalar(e, preset)}, 1, channels);
  lw_type type = {.rank = 1, .dims = {lw_type_of(e->graph, vector)->dims[0]}};
  while (type.rank <= last_axis(e) - channel_axis(e)) type.dims[type.rank++] = 1;
  return reshape(e, upcast(e, vector), &type);
}

static lw_value affine(expansion *e, lw_value x, lw_value scale, lw_value shift) {
  scale = per_channel(e, scale, 1);
  shift = per_channel(e, shift, 0);
  return emit(e, LW_OP_AFFINE, (lw_value[]){x, scale, shift}, 3, (lw_attrs){0});
}

// Each statement builds in one order whatever the compiler, so that stored graphs are the same.
static lw_status expand_batch_norm(expansion *e, lw_value *y) {
  const lw_value mean = e->in[1], weight = e->in[3], bias = e->in[4];
  LW_TRY(check_channel_vectors(e));
  lw_value scale = upcast(e, e->in[2]);
  scale = binary(e, LW_BINARY_ADD, scale, scalar(e, e->attrs.op.epsilon));
  scale = emit(e, LW_OP_UNARY, &scale, 1, (lw_attrs){.fn = LW_UNARY_RSQRT});
  if (weight != LW_NO_VALUE) scale = binary(e, LW_BINARY_MUL, scale, upcast(e, weight));
  lw_value shift = bias == LW_NO_VALUE ? scalar(e, 0) : upcast(e, bias);
  shift = binary(e, LW_BINARY_SUB, shift, binary(e, LW_BINARY_MUL, scale, upcast(e, mean)));
  *y = affine(e, e->in[0], scale, shift);
  return LW_OK;
}

static lw_value moment(expansion *e, lw_reduce fn, lw_value x, const lw_list *axes) {
  return emit(e, LW_OP_REDUCE, &x, 1, (lw_attrs){.fn = (int32_t)fn, .reduce.axes = *axes});
}

// A group's moments follow from its channels', which any layout gives in place. So an image is only
// read until it is scaled, and a channels-last one stays so. 16-bit results are rounded once.
static lw_value scale_groups(expansion *e, lw_size group) {
  const lw_type *type = e->checks.in[0];
  lw_type channels = *type;
  lw_list pixels = {0};
  for (int32_t axis = 1; axis < type->rank; axis++)
    if (axis != channel_axis(e)) channels.dims[pixels.at[pixels.count++] = axis] = 1;
  const lw_type grouped = {.rank = 3, .dims = {type->dims[0], e->attrs.groups, group}};
  const lw_attrs repeated = {.shape = {3, {grouped.dims[0], grouped.dims[1], group}}};
  const lw_list members = {1, {2}};
  const lw_value x = upcast(e, e->in[0]);
  const lw_value means = reshape(e, moment(e, LW_REDUCE_MEAN, x, &pixels), &grouped);
  lw_value scale = reshape(e, moment(e, LW_REDUCE_VARIANCE, x, &pixels), &grouped);
  scale = moment(e, LW_REDUCE_MEAN, scale, &members);
  scale = binary(e, LW_BINARY_ADD, scale, moment(e, LW_REDUCE_VARIANCE, means, &members));
  scale = binary(e, LW_BINARY_ADD, scale, scalar(e, e->attrs.op.epsilon));
  scale = emit(e, LW_OP_UNARY, &scale, 1, (lw_attrs){.fn = LW_UNARY_RSQRT});
  scale = emit(e, LW_OP_BROADCAST, &scale, 1, repeated);
  const lw_type by_group = {.rank = 2, .dims = {e->attrs.groups, group}};
  const lw_value weight = reshape(e, per_channel(e, e->in[1], 1), &by_group);
  scale = reshape(e, binary(e, LW_BINARY_MUL, scale, weight), &channels);
  lw_value mean = moment(e, LW_REDUCE_MEAN, means, &members);
  mean = reshape(e, emit(e, LW_OP_BROADCAST, &mean, 1, repeated), &channels);
  lw_value inputs[] = {e->in[0], scale, per_channel(e, e->in[2], 0)};
  // The mean joins the shift only if the arithmetic has bits to spare for what then cancels.
  if (lw_is_half(type->dtype))
    inputs[2] = binary(e, LW_BINARY_SUB, inputs[2], binary(e, LW_BINARY_MUL, mean, scale));
  else
    inputs[0] = binary(e, LW_BINARY_SUB, x, mean);
  return emit(e, LW_OP_AFFINE, inputs, 3, (lw_attrs){0});
}

static lw_status expand_group_norm(expansion *e, lw_value *y) {
  LW_TRY(check_channel_vectors(e));
  const lw_size groups = e->attrs.groups, channels = e->checks.in[0]->dims[channel_axis(e)];
  lw_size group = 1;
  if (groups != channels) {
    LW_TRY(lw_require_at_most(&e->checks, 1, groups, "'groups' must be positive"));
    group = lw_div(&e->checks, channels, groups);
    LW_TRY(lw_require_equal(&e->checks, lw_mul(&e->checks, group, groups), channels,
                            "'groups' must divide the channels"));
  }
  if (e->in[1] != LW_NO_VALUE || e->in[2] != LW_NO_VALUE) {
    *y = scale_groups(e, group);
    return LW_OK;
  }
  lw_value x = move_axis(e, e->in[0], channel_axis(e), 1);
  const lw_type *planar = lw_type_of(e->graph, x);
  const lw_size pixels = planar->rank > 2 ? joined(e, *planar, 2).dims[2] : 1;
  const lw_type rows = {.rank = 3,
                        .dims = {planar->dims[0], groups, lw_mul(&e->checks, group, pixels)}};
  x = emit(e, LW_OP_NORM, (lw_value[]){reshape(e, x, &rows)}, 1,
           (lw_attrs){.fn = LW_NORM_LAYER, .epsilon = e->attrs.op.epsilon});
  *y = move_axis(e, reshape(e, x, planar), 1, channel_axis(e));
  return LW_OK;
}

// Where the flags are true, as int64 [count, rank]. The count is a new size from data.
static lw_value places_of(expansion *e, lw_value flags) {
  const lw_size most = lw_element_count(&e->checks, lw_type_of(e->graph, flags));
  const lw_attrs count = {.size = lw_size_apply(&e->graph->sizes, LW_SIZE_DATA, 0, most)};
  const lw_value number = emit(e, LW_OP_COUNT_TRUE, &flags, 1, (lw_attrs){0});
  emit(e, LW_OP_SET_SIZE, &number, 1, count);
  return emit(e, LW_OP_NONZERO, &flags, 1, count);
}

static lw_status expand_argwhere(expansion *e, lw_value *y) {
  *y = places_of(e, cast(e, e->in[0], LW_BOOL));
  return LW_OK;
}

static lw_status expand_nms(expansion *e, lw_value *y) {
  LW_TRY(lw_require_rank(&e->checks, 0, 2, 2));
  LW_TRY(lw_require_rank(&e->checks, 1, 1, 1));
  const lw_size count = e->checks.in[0]->dims[0];
  LW_TRY(lw_require_equal(&e->checks, e->checks.in[1]->dims[0], count, "each box needs one score"));
  const lw_attrs descending = {.sort = {.count = count, .descending = true}};
  const lw_value sorted = emit(e, LW_OP_SORT, &e->in[1], 1, descending);
  LW_TRY(e->status);
  const lw_value order = lw_info(e->graph, sorted)->producer->outputs[1];
  const lw_value boxes =
      emit(e, LW_OP_INDEX, (lw_value[]){upcast(e, e->in[0]), order}, 2, (lw_attrs){0});
  lw_value kept = places_of(e, emit(e, LW_OP_SUPPRESS, &boxes, 1, e->attrs.op));
  kept = reshape(e, kept, &(lw_type){.rank = 1, .dims = {lw_type_of(e->graph, kept)->dims[0]}});
  *y = emit(e, LW_OP_INDEX, (lw_value[]){order, kept}, 2, (lw_attrs){0});
  return LW_OK;
}

// The table. As in the op table, its names are public.

struct lw_composite {
  lw_status (*expand)(expansion *e, lw_value *y);
  lw_attr_spec attrs[MAX_OWN_ATTRS];
  lw_op op;               // that it extends, whenever the first of `attrs` is given
  const lw_op_spec *spec; // or else the op that it adds
};

#define ATTR(key, type, field, needed)                                                             \
  {.name = (key), .kind = (type), .offset = offsetof(composite_attrs, field), .required = (needed)}
#define AXIS ATTR("axis", LW_ATTR_AXIS, op.axis, true)
#define CHANNELS_FIRST ATTR("channels_first", LW_ATTR_FLAG, channels_first, false)
#define EPSILON ATTR("epsilon", LW_ATTR_REAL, op.epsilon, true)
#define NEW_OP(key, required)                                                                      \
  &(const lw_op_spec){.name = (key),                                                               \
                      .required_inputs = (required),                                               \
                      .optional_inputs = 2,                                                        \
                      .min_rank = 2,                                                               \
                      .dtypes = LW_FLOATS}

#define WINDOW(key) {#key, LW_ATTR_INT, offsetof(lw_attrs, window.key), .capacity = LW_MAX_SPATIAL}
static const lw_op_spec deform_conv = {
    "deform_conv", 3, 2, .dtypes = LW_FLOATS,
    .attrs = (const lw_attr_spec[]){
        WINDOW(stride),
        WINDOW(dilation),
        WINDOW(before),
        WINDOW(after),
        {"groups", LW_ATTR_INT, offsetof(lw_attrs, window.groups), .preset = 1},
        {0}}};

static const lw_composite composites[] = {
    {expand_conv, {CHANNELS_FIRST}, .op = LW_OP_CONV},
    {expand_image, {CHANNELS_FIRST}, .op = LW_OP_POOL},
    {expand_image, {CHANNELS_FIRST}, .op = LW_OP_ADAPTIVE_POOL},
    {expand_image, {CHANNELS_FIRST}, .op = LW_OP_RESAMPLE},
    {expand_image, {CHANNELS_FIRST}, .op = LW_OP_ROI_ALIGN},
    {expand_image, {CHANNELS_FIRST}, .op = LW_OP_ROI_POOL},
    {expand_image, {CHANNELS_FIRST}, .op = LW_OP_GRID_SAMPLE},
    {lw_expand_deform_conv, .spec = &deform_conv},
    {expand_softmax, {AXIS}, .op = LW_OP_SOFTMAX},
    {expand_norm, {AXIS}, .op = LW_OP_NORM},
    {expand_batch_norm, {CHANNELS_FIRST, EPSILON}, .spec = NEW_OP("batch_norm", 3)},
    {expand_group_norm,
     {CHANNELS_FIRST, EPSILON, ATTR("groups", LW_ATTR_SIZE, groups, true)},
     .spec = NEW_OP("group_norm", 1)},
    {expand_nms,
     {ATTR("threshold", LW_ATTR_REAL, op.threshold, true)},
     .spec = &(const lw_op_spec){.name = "nms", .required_inputs = 2, .dtypes = LW_FLOATS}},
    {expand_argwhere,
     .spec = &(const lw_op_spec){.name = "argwhere", .required_inputs = 1, .dtypes = LW_PLAIN}},
};

const lw_composite *lw_find_composite(const char *op, const lw_attr *attrs, size_t attr_count) {
  for (const lw_composite *c = composites; c < composites + LW_COUNT_OF(composites); c++) {
    if (strcmp(op, (c->spec ? c->spec : lw_ops[c->op])->name) != 0) continue;
    if (c->spec) return c;
    for (size_t i = 0; i < attr_count; i++)
      if (attrs[i].name && strcmp(attrs[i].name, c->attrs[0].name) == 0) return c;
  }
  return NULL;
}

lw_status lw_expand(lw_graph *graph, const lw_composite *composite, const char *name,
                    const lw_value *inputs, size_t input_count, const lw_attr *attrs,
                    size_t attr_count, lw_value *output, lw_error *error) {
  lw_op_spec spec = *(composite->spec ? composite->spec : lw_ops[composite->op]);
  lw_attr_spec known[LW_MAX_ATTRS + MAX_OWN_ATTRS + 1] = {0};
  size_t count = 0;
  for (; spec.attrs && spec.attrs[count].name; count++) known[count] = spec.attrs[count];
  memcpy(known + count, composite->attrs, sizeof composite->attrs);
  spec.attrs = known;
  spec.infer = NULL; // which leaves the checks of the first input and the axis
  expansion e = {.graph = graph, .op = composite->op};
  e.checks =
      (lw_inference){.sizes = &graph->sizes, .name = name, .attrs = &e.attrs.op, .error = error};
  LW_TRY(lw_attrs_parse(&graph->sizes, &spec, attrs, attr_count, &e.attrs.op, error));
  LW_TRY(lw_gather_inputs(graph, &spec, inputs, input_count, &e.checks));
  LW_TRY(lw_infer(&spec, &e.checks));
  for (int32_t i = 0; i < MAX_INPUTS; i++) e.in[i] = e.checks.in[i] ? inputs[i] : LW_NO_VALUE;
  LW_TRY(composite->expand(&e, output));
  LW_TRY(e.status);
  return lw_sizes_take_status(&graph->sizes, error);
}
