// The op table, and reading and writing lw_attrs by way of it.
#include <inttypes.h>

#include "graph/ops/ops.h"

#define DECLARE(op, name, kernel) extern const lw_op_spec lw_op_##name;
#define ENTRY(op, name, kernel) [op] = &lw_op_##name,
LW_OPS(DECLARE)
const lw_op_spec *const lw_ops[LW_OP_COUNT] = {LW_OPS(ENTRY)};

// Every kind of list is a count followed by 8-byte items.
enum { ITEMS = offsetof(lw_list, at) };
_Static_assert(offsetof(lw_spatial_list, at) == ITEMS && offsetof(lw_spatial_reals, at) == ITEMS,
               "lists share one layout");

static size_t item_size(lw_attr_kind kind) {
  if (kind == LW_ATTR_FLAG) return sizeof(bool);
  return kind == LW_ATTR_FN || kind == LW_ATTR_AXIS || kind == LW_ATTR_DTYPE ? sizeof(int32_t)
                                                                             : sizeof(int64_t);
}

static size_t item_offset(const lw_attr_spec *spec, size_t index) {
  return spec->offset + (spec->capacity ? ITEMS : 0) + index * item_size(spec->kind);
}

static size_t item_count(const lw_attr_spec *spec, const lw_attrs *attrs) {
  int32_t count = 1;
  if (spec->capacity) memcpy(&count, (const char *)attrs + spec->offset, sizeof count);
  return (size_t)count;
}

// A real number travels through these two as its bits.
static int64_t get_item(const lw_attr_spec *spec, const lw_attrs *attrs, size_t index) {
  const char *item = (const char *)attrs + item_offset(spec, index);
  int32_t narrow;
  int64_t wide;
  if (spec->kind == LW_ATTR_FLAG) return *(const bool *)item;
  if (item_size(spec->kind) == sizeof narrow) {
    memcpy(&narrow, item, sizeof narrow);
    return narrow;
  }
  memcpy(&wide, item, sizeof wide);
  return wide;
}

static void set_item(const lw_attr_spec *spec, lw_attrs *attrs, size_t index, int64_t wide) {
  char *item = (char *)attrs + item_offset(spec, index);
  const int32_t narrow = (int32_t)wide;
  if (spec->kind == LW_ATTR_FLAG)
    *(bool *)item = wide != 0;
  else if (item_size(spec->kind) == sizeof narrow)
    memcpy(item, &narrow, sizeof narrow);
  else
    memcpy(item, &wide, sizeof wide);
}

static void set_real(const lw_attr_spec *spec, lw_attrs *attrs, size_t index, double real) {
  memcpy((char *)attrs + item_offset(spec, index), &real, sizeof real);
}

static bool is_in_range(const lw_sizes *sizes, lw_attr_kind kind, int64_t item) {
  switch (kind) {
  case LW_ATTR_AXIS:
    return item >= 0 && item < LW_MAX_RANK;
  case LW_ATTR_DTYPE:
    return item >= 0 && item < LW_DTYPE_COUNT;
  case LW_ATTR_FLAG:
    return item == 0 || item == 1;
  case LW_ATTR_SIZE:
    return lw_size_is_valid(sizes, item);
  default:
    return item >= INT32_MIN && item <= INT32_MAX;
  }
}

static lw_status parse_function(const lw_function *functions, const char *name, lw_attrs *attrs,
                                lw_error *error) {
  if (!name) return lw_fail(error, LW_INVALID, "it must be given as text");
  for (attrs->fn = 0; functions[attrs->fn].name; attrs->fn++)
    if (strcmp(functions[attrs->fn].name, name) == 0) return LW_OK;
  return lw_fail(error, LW_UNSUPPORTED, "'%s' is unknown", name);
}

static lw_status parse_items(const lw_sizes *sizes, const lw_attr_spec *spec, const lw_attr *given,
                             lw_attrs *attrs, lw_error *error) {
  if (!spec->capacity && given->count != 1)
    return lw_fail(error, LW_INVALID, "it takes one number");
  if (spec->capacity && given->count > (size_t)spec->capacity)
    return lw_fail(error, LW_UNSUPPORTED, "it takes at most %d numbers", spec->capacity);
  const int32_t count = (int32_t)given->count;
  if (spec->capacity) memcpy((char *)attrs + spec->offset, &count, sizeof count);
  for (size_t i = 0; i < given->count; i++) {
    if (spec->kind == LW_ATTR_REAL && (given->reals || given->ints)) {
      set_real(spec, attrs, i, given->reals ? given->reals[i] : (double)given->ints[i]);
      continue;
    }
    if (!given->ints)
      return lw_fail(error, LW_INVALID, "it takes %s numbers",
                     spec->kind == LW_ATTR_REAL ? "real" : "whole");
    if (!is_in_range(sizes, spec->kind, given->ints[i]))
      return lw_fail(error, LW_INVALID, "%" PRId64 " is out of range", given->ints[i]);
    set_item(spec, attrs, i, given->ints[i]);
  }
  return LW_OK;
}

static size_t spec_count(const lw_op_spec *op) {
  size_t count = 0;
  while (op->attrs && op->attrs[count].name) count++;
  return count;
}

lw_status lw_attrs_parse(const lw_sizes *sizes, const lw_op_spec *op, const lw_attr *given,
                         size_t count, lw_attrs *attrs, lw_error *error) {
  const lw_attr_spec *specs = op->attrs;
  const size_t known = spec_count(op);
  uint32_t seen = 0;
  memset(attrs, 0, sizeof *attrs);
  for (size_t i = 0; i < count; i++) {
    const char *name = given[i].name ? given[i].name : "";
    size_t s = 0;
    while (s < known && strcmp(specs[s].name, name) != 0) s++;
    if (s == known) return lw_fail(error, LW_UNSUPPORTED, "there is no attribute '%s'", name);
    if (seen >> s & 1) return lw_fail(error, LW_INVALID, "attribute '%s' is given twice", name);
    seen |= 1U << s;
    const lw_status status = specs[s].kind == LW_ATTR_FN
                                 ? parse_function(op->functions, given[i].text, attrs, error)
                                 : parse_items(sizes, &specs[s], &given[i], attrs, error);
    if (status == LW_OK) continue;
    lw_error_prefix(error, "attribute '%s'", name);
    return status;
  }
  for (size_t s = 0; s < known; s++) {
    const lw_attr_spec *spec = &specs[s];
    if (seen >> s & 1) continue;
    if (spec->required) return lw_fail(error, LW_INVALID, "attribute '%s' is missing", spec->name);
    if (spec->capacity) continue;
    if (spec->kind == LW_ATTR_REAL)
      set_real(spec, attrs, 0, spec->preset);
    else
      set_item(spec, attrs, 0, (int64_t)spec->preset);
  }
  return LW_OK;
}

void lw_attrs_list(lw_op op, const lw_attrs *attrs, lw_attr_listing *listing) {
  listing->count = spec_count(lw_ops[op]);
  for (size_t s = 0; s < listing->count; s++) {
    const lw_attr_spec *spec = &lw_ops[op]->attrs[s];
    lw_attr *attr = &listing->attrs[s];
    *attr = (lw_attr){.name = spec->name, .count = item_count(spec, attrs)};
    listing->kinds[s] = spec->kind;
    for (size_t i = 0; i < attr->count; i++) listing->ints[s][i] = get_item(spec, attrs, i);
    if (spec->kind == LW_ATTR_FN)
      attr->text = lw_ops[op]->functions[attrs->fn].name;
    else if (spec->kind != LW_ATTR_REAL)
      attr->ints = listing->ints[s];
    else
      attr->reals = memcpy(listing->reals[s], listing->ints[s], attr->count * sizeof(double));
  }
}

bool lw_attrs_equal(lw_op op, const lw_attrs *a, const lw_attrs *b) {
  for (const lw_attr_spec *spec = lw_ops[op]->attrs; spec && spec->name; spec++) {
    if (item_count(spec, a) != item_count(spec, b)) return false;
    for (size_t i = 0; i < item_count(spec, a); i++)
      if (get_item(spec, a, i) != get_item(spec, b, i)) return false;
  }
  return true;
}

uint64_t lw_attrs_hash(lw_op op, const lw_attrs *attrs) {
  uint64_t hash = op;
  for (const lw_attr_spec *spec = lw_ops[op]->attrs; spec && spec->name; spec++)
    for (size_t i = 0; i < item_count(spec, attrs); i++)
      hash = lw_hash_mix(hash, (uint64_t)get_item(spec, attrs, i));
  return hash;
}

bool lw_attrs_vary(lw_op op, const lw_attrs *attrs) {
  for (const lw_attr_spec *spec = lw_ops[op]->attrs; spec && spec->name; spec++)
    for (size_t i = 0; spec->kind == LW_ATTR_SIZE && i < item_count(spec, attrs); i++)
      if (!lw_size_is_fixed(get_item(spec, attrs, i))) return true;
  return false;
}

lw_attrs lw_attrs_evaluate(const lw_node *node, const int64_t *numbers) {
  lw_attrs attrs = node->attrs;
  for (const lw_attr_spec *spec = lw_ops[node->op]->attrs; spec && spec->name; spec++)
    for (size_t i = 0; spec->kind == LW_ATTR_SIZE && i < item_count(spec, &attrs); i++)
      set_item(spec, &attrs, i, lw_size_value(numbers, get_item(spec, &attrs, i)));
  return attrs;
}
