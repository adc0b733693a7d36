// The inputs, outputs and attributes of the node that is being translated.
#include <inttypes.h>
#include <math.h>

#include "hosts/onnxruntime/translator.h"

enum { DEEPEST_SHAPE = 8 };

const value *operand_of(const node *n, size_t i) {
  return i < n->input_count ? n->inputs[i] : NULL;
}

static lw_dtype checked_dtype(translator *t, const value *v) {
  lw_dtype dtype = LW_F32;
  if (!dtype_from_onnx(v->element, &dtype))
    refuse(t, "'%s' is not a tensor of a type that Lanewise computes in", v->name);
  return dtype;
}

lw_value tensor_of(translator *t, const value *v) {
  if (!v || t->failed) return LW_NO_VALUE;
  slot *own = slot_of(t, v);
  if (own->tensor != LW_NO_VALUE) return own->tensor;
  const lw_dtype dtype = checked_dtype(t, v);
  if (v->is_constant) {
    list dims = {.count = v->rank};
    memcpy(dims.at, v->dims, sizeof v->dims);
    own->tensor = constant(t, dtype, &dims, v->data, v->bytes);
  } else if (own->contents) {
    own->tensor = emit_contents(t, own->contents, own->rank, dtype);
  } else {
    refuse(t, "the rank of '%s' is not known", v->name);
  }
  return own->tensor;
}

const node *made_by(const translator *t, const value *v, const char *op) {
  const node *n = v && slot_of(t, v)->is_computed ? v->producer : NULL;
  return n && !*n->domain && same(n->op, op) ? n : NULL;
}

bool wants_output(const translator *t, size_t i) {
  const value *v = i < t->node->output_count ? t->node->outputs[i] : NULL;
  return v && (v->uses || v->is_output);
}

void set_output(translator *t, size_t i, lw_value x) {
  if (wants_output(t, i)) slot_of(t, t->node->outputs[i])->tensor = x;
}

lw_dtype output_dtype(translator *t, size_t i) {
  const value *v = i < t->node->output_count ? t->node->outputs[i] : NULL;
  return require(t, v, "an output is left out") ? checked_dtype(t, v) : LW_F32;
}

int64_t element_count(const value *v) {
  int64_t count = 1;
  for (int32_t axis = 0; axis < v->rank; axis++)
    if (__builtin_mul_overflow(count, v->dims[axis], &count)) return 0; // a later one is zero
  return count;
}

static double half_to_double(uint16_t bits) {
  const int exponent = bits >> 10 & 31, fraction = bits & 1023;
  const double magnitude = exponent == 31 ? (fraction ? NAN : INFINITY)
                           : exponent     ? ldexp(1024 + fraction, exponent - 25)
                                          : ldexp(fraction, -24);
  return bits >> 15 ? -magnitude : magnitude;
}

bool constant_element(const value *v, size_t index, double *number) {
  lw_dtype dtype;
  if (!v || !v->is_constant || !dtype_from_onnx(v->element, &dtype)) return false;
  const size_t size = dtype_size(dtype);
  if (index >= v->bytes / size) return false;
  union {
    float f32;
    double f64;
    int64_t i64;
    int32_t i32;
    int16_t i16;
    int8_t i8;
  } raw = {.i64 = 0};
  // An external file need not align its tensors, and bf16 is the upper half of fp32.
  memcpy((char *)&raw + (dtype == LW_BF16 ? 2 : 0), (const char *)v->data + index * size, size);
  *number = dtype == LW_F32 || dtype == LW_BF16 ? raw.f32
            : dtype == LW_F16                   ? half_to_double((uint16_t)raw.i16)
            : dtype == LW_F64                   ? raw.f64
            : dtype == LW_I32                   ? raw.i32
            : dtype == LW_I16                   ? raw.i16
            : dtype == LW_I8                    ? raw.i8
                                                : (double)raw.i64;
  return true;
}

bool constant_scalar(const value *v, double *number) {
  return constant_element(v, 0, number) && element_count(v) == 1;
}

static int64_t saturated(int64_t number) {
  return number > HUGE_SIZE ? HUGE_SIZE : number < -HUGE_SIZE ? -HUGE_SIZE : number;
}

const list *known_contents(translator *t, const value *v) {
  if (!v) return NULL;
  slot *own = slot_of(t, v);
  lw_dtype dtype;
  if (own->contents || !v->is_constant || v->rank > 1 || element_count(v) > MAX_LIST ||
      !dtype_from_onnx(v->element, &dtype) ||
      (dtype != LW_I64 && dtype != LW_I32 && dtype != LW_BOOL))
    return own->contents;
  list *contents = scratch(t, 1, sizeof *contents);
  double number;
  while (contents && contents->count < element_count(v) &&
         constant_element(v, (size_t)contents->count, &number)) {
    own->inexact |= fabs(number) >= (double)HUGE_SIZE;
    contents->at[contents->count++] = (int64_t)fmax(fmin(number, HUGE_SIZE), -HUGE_SIZE);
  }
  own->rank = v->rank;
  return own->contents = contents;
}

static list read_sizes(translator *t, const value *v) {
  const lw_value x = flatten(t, tensor_of(t, v));
  const lw_size count = dim_of(t, x, 0);
  list sizes = {0};
  if (!is_fixed(count) || count > MAX_LIST || is_float(dtype_of(t, x)))
    refuse(t, "'%s' is not a fixed, small number of integers", v->name);
  const list *earlier = v->fact ? v->fact->contents : NULL;
  for (int32_t i = 0; !t->failed && i < count; i++)
    append(t, &sizes,
           earlier && i < earlier->count && is_fixed(earlier->at[i])
               ? earlier->at[i]
               : size_from_data(t, pick(t, x, 0, i), -HUGE_SIZE, HUGE_SIZE));
  return sizes;
}

// Looking behind a Concat keeps the elements that are known.
static list sizes_of(translator *t, const value *v, int depth) {
  if (!require(t, v, "an input that it needs is left out")) return (list){0};
  if (known_contents(t, v)) return *known_contents(t, v);
  slot *own = slot_of(t, v);
  const node *joined = made_by(t, v, "Concat"), *wrapped = made_by(t, v, "Unsqueeze");
  const node *parts = depth == DEEPEST_SHAPE || rank_of(t, own->tensor) != 1 ? NULL
                      : joined                                               ? joined
                                                                             : wrapped;
  list sizes = parts ? (list){0} : read_sizes(t, v);
  for (size_t i = 0; parts && !t->failed && i < (joined ? parts->input_count : 1); i++) {
    const list part = sizes_of(t, parts->inputs[i], depth + 1);
    for (int32_t k = 0; k < part.count; k++) append(t, &sizes, part.at[k]);
  }
  list *kept = scratch(t, 1, sizeof *kept);
  if (!kept) return (list){0};
  *kept = sizes;
  own->rank = rank_of(t, own->tensor);
  own->contents = kept;
  own->inexact = true;
  return sizes;
}

list input_sizes(translator *t, size_t i) { return sizes_of(t, operand(t, i), 0); }

lw_size input_size(translator *t, size_t i) {
  const list sizes = input_sizes(t, i);
  return require(t, sizes.count == 1, "an input must have one element") ? sizes.at[0] : 0;
}

list input_numbers(translator *t, size_t i, const char *attribute_name) {
  const value *v = operand(t, i);
  if (!v) return attribute_name ? list_attribute(t, attribute_name) : (list){0};
  const list *contents = known_contents(t, v);
  bool fixed = contents;
  for (int32_t k = 0; fixed && k < contents->count; k++) fixed = is_fixed(contents->at[k]);
  if (fixed) return *contents;
  refuse(t, "it is taken only if '%s' is constant", v->name);
  return (list){0};
}

const attribute *find_attribute(const node *n, const char *name) {
  for (size_t i = 0; i < n->attribute_count; i++)
    if (same(n->attributes[i].name, name)) return &n->attributes[i];
  return NULL;
}

static const attribute *typed_attribute(translator *t, const char *name, OrtOpAttrType type) {
  const attribute *a = find_attribute(t->node, name);
  if (!a || (a->data && a->type == type)) return a;
  refuse(t, "its attribute '%s' is of another type", name);
  return NULL;
}

int64_t int_attribute(translator *t, const char *name, int64_t preset) {
  const attribute *a = typed_attribute(t, name, ORT_OP_ATTR_INT);
  return a && a->count ? saturated(*(const int64_t *)a->data) : preset;
}

double real_attribute(translator *t, const char *name, double preset) {
  const attribute *a = typed_attribute(t, name, ORT_OP_ATTR_FLOAT);
  return a && a->count ? *(const float *)a->data : preset;
}

const char *text_attribute(translator *t, const char *name, const char *preset) {
  const attribute *a = find_attribute(t->node, name);
  if (!a || a->type != ORT_OP_ATTR_STRINGS) a = typed_attribute(t, name, ORT_OP_ATTR_STRING);
  return a && a->data ? a->data : preset;
}

list list_attribute(translator *t, const char *name) {
  const attribute *a = typed_attribute(t, name, ORT_OP_ATTR_INTS);
  list items = {0};
  for (size_t i = 0; a && i < a->count; i++)
    append(t, &items, saturated(((const int64_t *)a->data)[i]));
  return items;
}

int32_t checked_axis(translator *t, int64_t axis, int32_t rank) {
  if (axis >= -rank && axis < rank && rank <= LW_MAX_RANK + 1)
    return (int32_t)(axis < 0 ? axis + rank : axis);
  refuse(t, "a tensor of rank %d has no axis %" PRId64, rank, axis);
  return 0;
}

uint32_t axis_set(translator *t, const list *axes, int32_t rank) {
  uint32_t set = 0;
  for (int32_t i = 0; i < axes->count; i++) set |= 1U << checked_axis(t, axes->at[i], rank);
  require(t, __builtin_popcount(set) == axes->count, "it names an axis twice");
  return set;
}
