#include "tests/core/trial.h"

#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/quantized_values.h"

#define FORMAT(text, format)                                                                       \
  char text[256];                                                                                  \
  va_list arguments;                                                                               \
  va_start(arguments, format);                                                                     \
  vsnprintf(text, sizeof(text), format, arguments);                                                \
  va_end(arguments)

#define CHECK(t, call)                                                                             \
  do {                                                                                             \
    lw_error error;                                                                                \
    if ((call) != LW_OK) fail_msg("%s, in%s", error.message, (t)->story);                          \
  } while (0)

static void tell(trial *t, const char *what, const char *detail) {
  const size_t used = strlen(t->story);
  snprintf(t->story + used, sizeof t->story - used, " %s(%s)", what, detail);
}

static double uniform(trial *t, double low, double high) {
  t->random = t->random * 6364136223846793005U + 1442695040888963407U;
  return low + (high - low) * (double)(t->random >> 11) * 0x1p-53;
}

int trial_pick(trial *t, int low, int high) { return (int)floor(uniform(t, low, high + 1)); }

static size_t mapped_bytes(const lw_tensor *tensor) {
  return lw_round_up(lw_tensor_bytes(tensor), (size_t)getpagesize());
}

// Tensors end at a page that cannot be touched, since AddressSanitizer does not watch XNNPACK.
static void allocate(lw_tensor *tensor) {
  const size_t bytes = mapped_bytes(tensor);
  char *pages = mmap(NULL, bytes + 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  assert_true(pages != MAP_FAILED && mprotect(pages + bytes, 1, PROT_NONE) == 0);
  tensor->data = pages + bytes - lw_tensor_bytes(tensor);
}

static void release(lw_tensor *tensor) {
  if (!tensor->data) return;
  const size_t bytes = mapped_bytes(tensor);
  munmap((char *)tensor->data + lw_tensor_bytes(tensor) - bytes, bytes + 1);
  tensor->data = NULL;
}

static void store(const lw_tensor *tensor, size_t i, double value) {
  uint8_t *bytes = tensor->data;
  if (tensor->dtype == LW_I32)
    ((int32_t *)tensor->data)[i] = (int32_t)lrint(value);
  else if (tensor->dtype == LW_I4)
    bytes[i / 2] |= (uint8_t)((lrint(value) & 15) << i % 2 * 4);
  else if (lw_is_integer(tensor->dtype))
    bytes[i] = (uint8_t)lrint(value);
  else
    lw_store_f32(tensor->data, tensor->dtype, (ptrdiff_t)i, (float)value);
}

trial trial_begin(uint64_t seed) {
  trial t = {.random = seed * 0x9E3779B97F4A7C15U + 1};
  CHECK(&t, lw_graph_create(&t.graph, &error));
  CHECK(&t, lw_context_create(seed % 16 == 1 ? "threads=2" : "threads=1", &t.context, &error));
  return t;
}

static void drop_graph(trial *t) {
  lw_graph_destroy(t->graph);
  t->graph = NULL;
  while (t->constant_count) free(t->constants[--t->constant_count]);
}

void trial_end(trial *t) {
  drop_graph(t);
  lw_model_destroy(t->model);
  lw_model_destroy(t->reference);
  lw_context_destroy(t->context);
  for (size_t i = 0; i < t->input_count; i++) release(&t->inputs[i]);
}

// A letter becomes -1 - its position in the alphabet.
static lw_tensor parse_dims(trial *t, lw_dtype dtype, char *text) {
  tell(t, lw_dtype_name(dtype), text);
  lw_tensor tensor = {.dtype = dtype};
  for (char *dim = strsep(&text, ","); dim && *dim; dim = strsep(&text, ","))
    tensor.dims[tensor.rank++] = *dim >= 'a' ? 'a' - 1 - *dim : strtol(dim, NULL, 10);
  return tensor;
}

lw_value trial_input(trial *t, lw_dtype dtype, const char *dims, ...) {
  FORMAT(text, dims);
  lw_tensor tensor = t->declared[t->input_count++] = parse_dims(t, dtype, text);
  for (int32_t axis = 0; axis < tensor.rank; axis++) {
    if (tensor.dims[axis] >= 0) continue;
    lw_size *symbol = &t->symbols[-1 - tensor.dims[axis]];
    if (!*symbol) CHECK(t, lw_graph_add_symbol(t->graph, 0, 1000, symbol, &error));
    tensor.dims[axis] = *symbol;
  }
  lw_value value;
  CHECK(t, lw_graph_add_input(t->graph, "x", dtype, tensor.rank, tensor.dims, &value, &error));
  return value;
}

static lw_value add_constant(trial *t, lw_tensor tensor, double low, double high) {
  const size_t bytes = lw_tensor_bytes(&tensor);
  assert_true(t->constant_count < TRIAL_MAX_TENSORS);
  tensor.data = t->constants[t->constant_count++] = calloc(1, bytes ? bytes : 1);
  assert_non_null(tensor.data);
  for (size_t i = 0; i < lw_tensor_count(&tensor); i++) store(&tensor, i, uniform(t, low, high));
  lw_value value;
  CHECK(t, lw_graph_add_constant(t->graph, tensor.dtype, tensor.rank, tensor.dims, tensor.data,
                                 bytes, &value, &error));
  return value;
}

lw_value trial_constant(trial *t, lw_dtype dtype, double low, double high, const char *dims, ...) {
  FORMAT(text, dims);
  return add_constant(t, parse_dims(t, dtype, text), low, high);
}

lw_value trial_scalar(trial *t, lw_dtype dtype, int32_t rank, double value) {
  lw_tensor tensor = {.dtype = dtype, .rank = rank};
  for (int32_t axis = 0; axis < rank; axis++) tensor.dims[axis] = 1;
  return add_constant(t, tensor, value, value);
}

typedef struct attr_storage {
  int64_t ints[LW_MAX_RANK];
  double reals[LW_MAX_RANK];
} attr_storage;

static lw_attr parse_attr(char *text, attr_storage *storage) {
  lw_attr attr = {.name = strsep(&text, "=")};
  if (strcmp(attr.name, "fn") == 0) return (lw_attr){.name = attr.name, .text = text};
  attr.ints = storage->ints;
  attr.reals = storage->reals;
  for (char *item = strsep(&text, ","); item; item = strsep(&text, ","), attr.count++) {
    storage->ints[attr.count] = strtol(item, NULL, 10);
    storage->reals[attr.count] = strtod(item, NULL);
  }
  return attr;
}

lw_value trial_node(trial *t, const char *op, lw_value a, lw_value b, lw_value c, const char *attrs,
                    ...) {
  FORMAT(text, attrs);
  tell(t, op, text);
  lw_attr parsed[12];
  attr_storage storage[12];
  size_t count = 0;
  char *rest = text;
  for (char *word = strsep(&rest, " "); word; word = strsep(&rest, " ")) {
    if (!*word) continue;
    parsed[count] = parse_attr(word, &storage[count]);
    count++;
  }
  const lw_value inputs[] = {a, b, c};
  lw_value outputs[2];
  CHECK(t, lw_graph_add_node(t->graph, op, op, inputs, 1 + (b >= 0) + (c >= 0), parsed, count,
                             outputs, strcmp(op, "choose_scale") == 0 ? 2 : 1, &error));
  return outputs[0];
}

void trial_output(trial *t, lw_value value) {
  CHECK(t, lw_graph_add_output(t->graph, value, &error));
  t->output_count++;
}

void trial_load(trial *t, const char *options) {
  tell(t, "options", options);
  CHECK(t, lw_model_create(t->context, t->graph, options, &t->model, &error));
  CHECK(t, lw_model_create(t->context, t->graph, "engines=fallback", &t->reference, &error));
  drop_graph(t);
}

static lw_node_info info_at(const trial *t, size_t index) {
  lw_node_info info = {.size = sizeof info};
  CHECK(t, lw_model_describe_node(t->model, index, &info, &error));
  return info;
}

lw_node_info trial_info(const trial *t, const char *op) {
  for (size_t i = 0; i < lw_model_node_count(t->model); i++)
    if (strcmp(info_at(t, i).op, op) == 0) return info_at(t, i);
  fail_msg("no %s is left of%s", op, t->story);
  return info_at(t, 0);
}

bool trial_ran_on(const trial *t, const char *op, const char *engine) {
  return strcmp(trial_info(t, op).engine, engine) == 0;
}

size_t trial_steps_on(const trial *t, const char *engine) {
  size_t count = 0;
  size_t last = SIZE_MAX;
  for (size_t i = 0; i < lw_model_node_count(t->model); i++) {
    const lw_node_info info = info_at(t, i);
    if (strcmp(info.engine, engine) != 0 || info.step == last) continue;
    last = info.step;
    count++;
  }
  return count;
}

void trial_fill(trial *t, double bound) {
  for (size_t i = 0; i < t->input_count; i++) {
    lw_tensor *input = &t->inputs[i];
    release(input);
    *input = t->declared[i];
    for (int32_t axis = 0; axis < input->rank; axis++)
      if (input->dims[axis] < 0) input->dims[axis] = t->sizes[-1 - input->dims[axis]];
    allocate(input);
    const bool codes = lw_is_integer(input->dtype);
    for (size_t k = 0; k < lw_tensor_count(input); k++)
      store(input, k, codes ? trial_pick(t, -128, 127) : uniform(t, -bound, bound));
  }
}

static void run(trial *t, lw_model *model, lw_tensor *outputs) {
  CHECK(t, lw_model_infer(model, t->inputs, t->input_count, outputs, t->output_count, &error));
  for (size_t i = 0; i < t->output_count; i++) allocate(&outputs[i]);
  CHECK(t, lw_model_run(model, t->inputs, t->input_count, outputs, t->output_count, &error));
}

void trial_compare(trial *t, double relative, double absolute) {
  lw_tensor results[TRIAL_MAX_TENSORS], references[TRIAL_MAX_TENSORS];
  run(t, t->model, results);
  run(t, t->reference, references);
  for (size_t i = 0; i < t->output_count; i++) {
    for (size_t k = 0; k < lw_tensor_count(&results[i]); k++) {
      const double got = lw_load_number(results[i].data, results[i].dtype, (ptrdiff_t)k);
      const double want = lw_load_number(references[i].data, references[i].dtype, (ptrdiff_t)k);
      const bool close = isfinite(want) ? fabs(got - want) <= relative * fabs(want) + absolute
                                        : got == want || (isnan(got) && isnan(want));
      if (!close) fail_msg("output %zu has %.9g at %zu, not %.9g, in%s", i, got, k, want, t->story);
    }
    release(&results[i]);
    release(&references[i]);
  }
}
