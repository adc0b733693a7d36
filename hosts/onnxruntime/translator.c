// Finds each node's row, checks the node against it, and checks what its translation gives.
#include "hosts/onnxruntime/translator.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>

enum { OLDEST_OPSET = 11, NEWEST_OPSET = 28 };

void refuse(translator *t, const char *format, ...) {
  if (t->failed) return;
  t->failed = true;
  va_list arguments;
  va_start(arguments, format);
  (void)vsnprintf(t->error.message, sizeof t->error.message, format, arguments);
  va_end(arguments);
}

bool require(translator *t, bool condition, const char *refusal) {
  if (!condition) refuse(t, "%s", refusal);
  return condition;
}

void check(translator *t, lw_status status, const lw_error *error) {
  if (status != LW_OK) refuse(t, "%s", error->message);
}

void *scratch(translator *t, size_t count, size_t size) {
  void *memory = t->failed ? NULL : arena_allocate(&t->memory, count, size);
  require(t, memory, "out of memory");
  return memory;
}

bool translator_start(translator *t, source *s, bool has_weights, bool takes_all) {
  *t = (translator){.source = s, .has_weights = has_weights, .takes_all = takes_all};
  t->slots = scratch(t, s->value_count, sizeof *t->slots);
  for (size_t i = 0; t->slots && i < s->value_count; i++)
    t->slots[i] = (slot){.tensor = LW_NO_VALUE, .centred = LW_NO_VALUE};
  return start_sizes(t) && lw_graph_create(&t->graph, NULL) == LW_OK;
}

void translator_free(translator *t) {
  lw_graph_destroy(t->graph);
  arena_free(&t->memory);
}

const operator_row *find_operator(const node *n) {
  static const operator_row *const tables[] = {
      elementwise_operators, movement_operators,  indexing_operators,  matrix_operators,
      image_operators,       norm_operators,      reduction_operators, quantized_operators,
      weight_operators,      attention_operators, recurrent_operators, resize_operators};
  const bool is_microsoft = same(n->domain, "com.microsoft");
  if (*n->domain && !is_microsoft) return NULL;
  for (size_t i = 0; i < COUNT_OF(tables); i++)
    for (const operator_row *row = tables[i]; row->name; row++)
      if ((row->name[0] == 'm') == is_microsoft && same(row->name + (is_microsoft ? 3 : 0), n->op))
        return row;
  return NULL;
}

// The symbol that stands for a fact's handle among the inputs that are declared, or 0.
static lw_size symbol_among(const translator *t, value *const *values, size_t count,
                            lw_size handle) {
  for (size_t i = 0; i < count; i++)
    for (int32_t axis = 0; axis < values[i]->fact->dims.count; axis++)
      if (values[i]->fact->dims.at[axis] == handle)
        return dim_of(t, slot_of(t, values[i])->tensor, axis);
  return 0;
}

// A shape that was computed outside keeps its numbers, and the sizes that the inputs also have.
static void recall_contents(translator *t, value *const *values, size_t count, const value *v) {
  list *contents = v->fact->contents ? scratch(t, 1, sizeof *contents) : NULL;
  if (!contents) return;
  *contents = *v->fact->contents;
  slot *own = slot_of(t, v);
  for (int32_t i = 0; i < contents->count; i++)
    if (!is_fixed(contents->at[i]) &&
        !(contents->at[i] = symbol_among(t, values, count, contents->at[i])))
      return;
  own->contents = contents;
  own->rank = v->fact->dims.count;
}

void declare_inputs(translator *t, value *const *values, size_t count) {
  for (size_t i = 0; i < count && !t->failed; i++) {
    const fact *known = values[i]->fact;
    list dims = known->dims;
    for (int32_t axis = 0; axis < dims.count; axis++) {
      if (is_fixed(dims.at[axis])) continue;
      lw_size symbol = symbol_among(t, values, i, dims.at[axis]);
      for (int32_t earlier = 0; earlier < axis; earlier++)
        if (known->dims.at[earlier] == dims.at[axis]) symbol = dims.at[earlier];
      dims.at[axis] = symbol ? symbol : new_symbol(t);
    }
    lw_error error;
    check(t,
          lw_graph_add_input(t->graph, values[i]->name, known->dtype, dims.count, dims.at,
                             &slot_of(t, values[i])->tensor, &error),
          &error);
  }
  for (size_t i = 0; i < count; i++) recall_contents(t, values, count, values[i]);
}

static bool has_value(const attribute *a, const char *text, size_t length) {
  if (a->type == ORT_OP_ATTR_STRING)
    return strlen(a->data) == length && memcmp(a->data, text, length) == 0;
  const double number = (double)strtol(text, NULL, 10);
  if (a->type == ORT_OP_ATTR_FLOAT) return a->count && *(const float *)a->data == number;
  return a->type == ORT_OP_ATTR_INT && a->count && (double)*(const int64_t *)a->data == number;
}

static void check_attribute(translator *t, const attribute *a) {
  const size_t length = strlen(a->name);
  for (const char *word = t->row->attributes; a->data && word && *word;) {
    const size_t whole = strcspn(word, " ");
    if (strcspn(word, " =") == length && memcmp(word, a->name, length) == 0) {
      if (whole > length && !has_value(a, word + length + 1, whole - length - 1))
        refuse(t, "it is taken only with %.*s", (int)whole, word);
      return;
    }
    word += whole + (word[whole] == ' ');
  }
  refuse(t, "it is not taken with the attribute '%s'", a->name);
}

// Where the host has inferred something else, one of the two has misread the node.
static void check_output(translator *t, size_t i) {
  const value *v = t->node->outputs[i];
  const slot *made = slot_of(t, v);
  const lw_dtype dtype = output_dtype(t, i);
  if (made->tensor == LW_NO_VALUE) {
    if (!made->contents) refuse(t, "it is not taken with its output %zu", i);
    return;
  }
  const list dims = dims_of(t, made->tensor);
  bool agrees = dtype_of(t, made->tensor) == dtype && (v->rank < 0 || v->rank == dims.count);
  for (int32_t axis = 0; agrees && axis < v->rank; axis++)
    agrees = v->dims[axis] < 0 || !is_fixed(dims.at[axis]) || v->dims[axis] == dims.at[axis];
  if (!agrees) refuse(t, "the model declares another type or shape for its output %zu", i);
}

// The int8 kernels on either side then need no conversion.
static void translate_centred(translator *t, slot *first) {
  const lw_value plain = first->tensor;
  first->tensor = first->centred;
  t->row->translate(t);
  first->tensor = plain;
  if (t->failed || !wants_output(t, 0)) return;
  slot *result = slot_of(t, t->node->outputs[0]);
  result->centred = result->tensor;
  result->tensor = flip_sign_bit(t, result->centred);
}

static void check_node(translator *t, const node *n) {
  if (t->source->opset < OLDEST_OPSET || t->source->opset > NEWEST_OPSET)
    refuse(t, "the model's opset is %" PRId64 ", and those from %d to %d are taken",
           t->source->opset, OLDEST_OPSET, NEWEST_OPSET);
  if (!require(t, t->row, "Lanewise has no translation for it")) return;
  require(t, operand(t, 0), "its first input is left out");
  for (size_t i = 0; i < n->attribute_count; i++) check_attribute(t, &n->attributes[i]);
}

bool translate_node(translator *t, const node *n) {
  t->node = n;
  t->row = find_operator(n);
  t->failed = false;
  t->objection = NULL;
  check_node(t, n);
  if (!t->failed && !fold_contents(t) && !t->failed) {
    slot *first = slot_of(t, n->inputs[0]);
    if (t->row->traits & MOVES && first->centred != LW_NO_VALUE)
      translate_centred(t, first);
    else
      t->row->translate(t);
  }
  for (size_t i = 0; i < n->output_count; i++)
    if (wants_output(t, i)) check_output(t, i);
  for (size_t i = 0; i < n->output_count; i++) {
    if (!n->outputs[i]) continue;
    slot *made = slot_of(t, n->outputs[i]);
    if (t->failed) *made = (slot){.tensor = LW_NO_VALUE, .centred = LW_NO_VALUE};
    made->is_computed = !t->failed;
  }
  return !t->failed;
}
