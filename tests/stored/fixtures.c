#include "tests/stored/fixtures.h"

#include <fcntl.h>
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

#define XXH_INLINE_ALL
#include <xxhash.h>

static const char *const architectures[] = {"transformer", "cnn", "decoder"};
static const char *const formats[] = {"fp32", "fp16", "bf16", "int8", "int4", "int4w", "fp6"};
enum { FIXTURE_COUNT = LW_COUNT_OF(architectures) * LW_COUNT_OF(formats) };

const void *map_file(const char *path, size_t *bytes) {
  const int file = open(path, O_RDONLY);
  if (file < 0) fail_msg("cannot open %s", path);
  *bytes = (size_t)lseek(file, 0, SEEK_END);
  const void *data = mmap(NULL, *bytes, PROT_READ, MAP_PRIVATE, file, 0);
  assert_ptr_not_equal(data, MAP_FAILED);
  close(file);
  return data;
}

static const void *map_part(const fixture *f, const char *suffix, size_t *bytes) {
  char path[128];
  snprintf(path, sizeof path, "tests/stored/format1/%s-%s.%s", f->architecture, f->format, suffix);
  return map_file(path, bytes);
}

// make_fixtures.py describes the layout.
static lw_tensor next_tensor(const int64_t **cursor) {
  const int64_t *words = *cursor;
  lw_tensor tensor = {.dtype = (lw_dtype)words[0], .rank = (int32_t)words[1]};
  memcpy(tensor.dims, words + 2, tensor.rank * sizeof *words);
  tensor.data = (void *)(words + 2 + tensor.rank);
  *cursor = words + 2 + tensor.rank + lw_divide_up(lw_tensor_bytes(&tensor), sizeof *words);
  return tensor;
}

static void read_fixture(fixture *f) {
  f->stored = map_part(f, "lw", &f->stored_bytes);
  size_t bytes;
  const int64_t *cursor = map_part(f, "calls", &bytes);
  f->call_count = *cursor++;
  f->input_count = *cursor++;
  assert_in_range(f->call_count, 1, MAX_CALLS);
  assert_in_range(f->input_count, 1, MAX_INPUTS);
  for (call *c = f->calls; c < f->calls + f->call_count; c++) {
    for (size_t i = 0; i < f->input_count; i++) c->inputs[i] = next_tensor(&cursor);
    c->expected = next_tensor(&cursor);
  }
}

const fixture *fixture_at(size_t index) {
  static fixture fixtures[FIXTURE_COUNT];
  for (size_t i = 0; i < FIXTURE_COUNT && !fixtures[FIXTURE_COUNT - 1].stored; i++) {
    fixtures[i].architecture = architectures[i / LW_COUNT_OF(formats)];
    fixtures[i].format = formats[i % LW_COUNT_OF(formats)];
    read_fixture(&fixtures[i]);
  }
  return index < FIXTURE_COUNT ? &fixtures[index] : NULL;
}

const fixture *fixture_named(const char *architecture, const char *format) {
  FOR_EACH_FIXTURE (f) {
    if (strcmp(f->architecture, architecture) == 0 && strcmp(f->format, format) == 0) return f;
  }
  fail_msg("there is no fixture %s-%s", architecture, format);
  return NULL;
}

lw_status open_fixture(const fixture *f, const char *options, lw_model **model, lw_error *error) {
  lw_graph *graph = NULL;
  lw_context *context = NULL;
  lw_status status = lw_graph_load(f->stored, f->stored_bytes, NULL, &graph, error);
  if (status == LW_OK) status = lw_context_create(options, &context, error);
  if (status == LW_OK) status = lw_model_create(context, graph, NULL, model, error);
  lw_context_destroy(context);
  lw_graph_destroy(graph);
  return status;
}

static double relative_error(const lw_tensor *output, const lw_tensor *expected) {
  if (output->rank != expected->rank ||
      memcmp(output->dims, expected->dims, output->rank * sizeof *output->dims) != 0)
    return INFINITY;
  double noise = 0, signal = 0;
  for (size_t i = 0; i < lw_tensor_count(output); i++) {
    const double wanted = ((const float *)expected->data)[i];
    noise += pow(lw_load_f32(output->data, output->dtype, (ptrdiff_t)i) - wanted, 2);
    signal += wanted * wanted;
  }
  return isnan(noise) ? INFINITY : sqrt(noise / signal);
}

lw_status play(const fixture *f, lw_model *model, void *(*allocate)(size_t bytes), outcome *result,
               lw_error *error) {
  *result = (outcome){0};
  for (const call *c = f->calls; c < f->calls + f->call_count; c++) {
    lw_tensor inputs[MAX_INPUTS], output = {0};
    for (size_t i = 0; i < f->input_count; i++) {
      inputs[i] = c->inputs[i];
      const size_t bytes = lw_tensor_bytes(&inputs[i]);
      if (allocate) inputs[i].data = memcpy(allocate(bytes), c->inputs[i].data, bytes);
    }
    lw_status status = lw_model_infer(model, inputs, f->input_count, &output, 1, error);
    if (status != LW_OK) return status;
    float on_stack[lw_tensor_count(&output)];
    output.data = allocate ? allocate(lw_tensor_bytes(&output)) : on_stack;
    status = lw_model_run(model, inputs, f->input_count, &output, 1, error);
    if (status != LW_OK) return status;
    result->error = fmax(result->error, relative_error(&output, &c->expected));
    result->digest = XXH64(output.data, lw_tensor_bytes(&output), result->digest);
  }
  return LW_OK;
}

lw_status play_once(const fixture *f, const char *options, outcome *result, lw_error *error) {
  lw_model *model = NULL;
  lw_status status = open_fixture(f, options, &model, error);
  if (status == LW_OK) status = play(f, model, NULL, result, error);
  lw_model_destroy(model);
  return status;
}
