// Shorthands for adding Lanewise's nodes.
#include "hosts/onnxruntime/translator.h"

enum { MAX_NODE_INPUTS = 64 };

void append(translator *t, list *items, lw_size item) {
  if (require(t, items->count < MAX_LIST, "one of its lists is too long"))
    items->at[items->count++] = item;
}

list repeated(int32_t count, lw_size item) {
  list items = {0};
  while (items.count < count) items.at[items.count++] = item;
  return items;
}

static lw_tensor describe(const translator *t, lw_value x) {
  lw_tensor type = {0};
  if (x != LW_NO_VALUE) (void)lw_graph_describe(t->graph, x, &type, NULL);
  return type;
}

lw_dtype dtype_of(const translator *t, lw_value x) { return describe(t, x).dtype; }
int32_t rank_of(const translator *t, lw_value x) { return describe(t, x).rank; }

list dims_of(const translator *t, lw_value x) {
  const lw_tensor type = describe(t, x);
  list dims = {.count = type.rank};
  memcpy(dims.at, type.dims, sizeof type.dims);
  return dims;
}

lw_size dim_of(const translator *t, lw_value x, int32_t axis) {
  const lw_tensor type = describe(t, x);
  if (axis < 0) axis += type.rank;
  return axis >= 0 && axis < type.rank ? type.dims[axis] : 1;
}

void emit_many(translator *t, const char *op, const lw_value *inputs, size_t input_count,
               const lw_attr *attrs, lw_value *outputs, size_t output_count) {
  size_t attr_count = 0;
  while (attrs && attrs[attr_count].name) attr_count++;
  lw_error error;
  if (!t->failed)
    check(t,
          lw_graph_add_node(t->graph, op, t->node ? t->node->name : NULL, inputs, input_count,
                            attrs, attr_count, outputs, output_count, &error),
          &error);
  for (size_t i = 0; t->failed && i < output_count; i++) outputs[i] = LW_NO_VALUE;
}

lw_value emit(translator *t, const char *op, const lw_value *inputs, size_t input_count,
              const lw_attr *attrs) {
  lw_value y;
  emit_many(t, op, inputs, input_count, attrs, &y, 1);
  return y;
}

lw_value constant(translator *t, lw_dtype dtype, const list *dims, const void *data, size_t bytes) {
  lw_value x = LW_NO_VALUE;
  lw_error error;
  if (!t->failed)
    check(t,
          lw_graph_add_constant(t->graph, dtype, dims->count, dims->at,
                                t->has_weights ? data : NULL, bytes, &x, &error),
          &error);
  return x;
}

static lw_value copied(translator *t, lw_dtype dtype, list dims, const void *data, size_t bytes) {
  void *copy = scratch(t, bytes, 1);
  return copy ? constant(t, dtype, &dims, memcpy(copy, data, bytes), bytes) : LW_NO_VALUE;
}

lw_value integers(translator *t, const list *numbers) {
  return copied(t, LW_I64, LIST(numbers->count), numbers->at,
                (size_t)numbers->count * sizeof(int64_t));
}

lw_value scalar(translator *t, lw_dtype dtype, double number) {
  if (dtype == LW_F32) return copied(t, dtype, (list){0}, &(float){(float)number}, sizeof(float));
  return cast(t, copied(t, LW_F64, (list){0}, &number, sizeof number), dtype);
}

lw_value size_tensor(translator *t, lw_size size, lw_dtype dtype) {
  return cast(t,
              is_fixed(size) ? copied(t, LW_I64, (list){0}, &size, sizeof size)
                             : emit(t, "size", NULL, 0, ATTRS(INT("size", size))),
              dtype);
}

lw_value iota(translator *t, lw_size count, int32_t trailing) {
  list dims = repeated(trailing + 1, 1);
  dims.at[0] = count;
  return reshape(t, emit(t, "iota", NULL, 0, ATTRS(INT("size", count))), dims);
}

lw_value cast(translator *t, lw_value x, lw_dtype dtype) {
  return dtype_of(t, x) == dtype ? x : emit(t, "cast", IN(x), ATTRS(INT("dtype", dtype)));
}

lw_value widen(translator *t, lw_value x) {
  return is_half(dtype_of(t, x)) ? cast(t, x, LW_F32) : x;
}

lw_value unary(translator *t, const char *fn, lw_value x) {
  return emit(t, "unary", IN(x), ATTRS(FN(fn)));
}

lw_value clamp(translator *t, lw_value x, double min, double max) {
  return emit(t, "unary", IN(x), ATTRS(FN("clamp"), REAL("alpha", min), REAL("beta", max)));
}

lw_value binary(translator *t, const char *fn, lw_value a, lw_value b) {
  lw_value operands[] = {a, b};
  stretch_together(t, operands, 2);
  return emit(t, "binary", operands, 2, ATTRS(FN(fn)));
}

lw_value with_number(translator *t, const char *fn, lw_value x, double number) {
  const lw_dtype dtype = dtype_of(t, x);
  return binary(t, fn, x, scalar(t, is_half(dtype) ? LW_F32 : dtype, number));
}

lw_value plus(translator *t, lw_value x, lw_value addend) {
  return addend == LW_NO_VALUE ? x : binary(t, "add", x, addend);
}

lw_value where(translator *t, lw_value condition, lw_value a, lw_value b) {
  lw_value operands[] = {condition, a, b};
  stretch_together(t, operands, 3);
  return emit(t, "where", operands, 3, NULL);
}

lw_value reduce(translator *t, const char *fn, lw_value x, uint32_t axes) {
  list chosen = {0};
  for (int32_t axis = 0; axis < rank_of(t, x); axis++)
    if (axes >> axis & 1) append(t, &chosen, axis);
  return emit(t, "reduce", IN(x), ATTRS(FN(fn), INTS("axes", chosen)));
}

static bool has_dims(const translator *t, lw_value x, const list *dims) {
  const list own = dims_of(t, x);
  return own.count == dims->count &&
         memcmp(own.at, dims->at, (size_t)own.count * sizeof *own.at) == 0;
}

lw_value reshape(translator *t, lw_value x, list dims) {
  return has_dims(t, x, &dims) ? x : emit(t, "reshape", IN(x), ATTRS(INTS("shape", dims)));
}

lw_value flatten(translator *t, lw_value x) {
  const list dims = dims_of(t, x);
  return reshape(t, x, LIST(size_product(t, &dims, 0, dims.count)));
}

lw_value drop_axes(translator *t, lw_value x, uint32_t axes) {
  const list dims = dims_of(t, x);
  list kept = {0};
  for (int32_t axis = 0; axis < dims.count; axis++) {
    if (axes >> axis & 1)
      guard(t, "eq", dims.at[axis], 1, "an axis that it drops must have one element");
    else
      append(t, &kept, dims.at[axis]);
  }
  return reshape(t, x, kept);
}

lw_value broadcast(translator *t, lw_value x, list dims) {
  x = stretch(t, x, &dims);
  return has_dims(t, x, &dims) ? x : emit(t, "broadcast", IN(x), ATTRS(INTS("shape", dims)));
}

lw_value permute(translator *t, lw_value x, list order) {
  return emit(t, "permute", IN(x), ATTRS(INTS("order", order)));
}

lw_value transpose(translator *t, lw_value x) {
  list order = {.count = rank_of(t, x)};
  for (int32_t axis = 0; axis < order.count; axis++)
    order.at[axis] = axis < order.count - 2 ? axis : 2 * order.count - 3 - axis;
  return permute(t, x, order);
}

lw_value slice(translator *t, lw_value x, int32_t axis, lw_size start, lw_size length) {
  return emit(t, "slice", IN(x),
              ATTRS(INT("axis", axis), INT("start", start), INT("length", length)));
}

lw_value pick(translator *t, lw_value x, int32_t axis, lw_size index) {
  x = slice(t, x, axis, index, 1);
  return t->failed ? x : drop_axes(t, x, 1U << axis);
}

lw_value concat(translator *t, const lw_value *parts, size_t count, int32_t axis) {
  lw_value joined[MAX_NODE_INPUTS] = {LW_NO_VALUE};
  size_t held = 0;
  for (size_t i = 0; i < count; i++) {
    joined[held++] = parts[i];
    if (held < MAX_NODE_INPUTS && (i + 1 < count || held == 1)) continue;
    joined[0] = emit(t, "concat", joined, held, ATTRS(INT("axis", axis)));
    held = 1;
  }
  return joined[0];
}

lw_value pad_axis(translator *t, lw_value x, int32_t axis, lw_size before, lw_size after) {
  if (before == 0 && after == 0) return x;
  list first = repeated(rank_of(t, x), 0), last = first;
  first.at[axis] = before;
  last.at[axis] = after;
  return emit(t, "pad", IN(x), ATTRS(FN("constant"), INTS("before", first), INTS("after", last)));
}
