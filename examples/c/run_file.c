// Runs a file saved by `lanewise.compile(exported).save(path)` or by lw_graph_save_file.
//
//   run_file MODEL [INPUT...]
//
// Each INPUT holds one tensor's raw bytes, as NumPy's `tofile` writes them; one that is left out is
// zeros. A dimension that may vary takes its smallest size.
#include <lanewise.h>
#include <stdio.h>
#include <stdlib.h>

static lw_error error;

static void fail(const char *subject, const char *message) {
  fprintf(stderr, "%s: %s\n", subject, message);
  exit(1);
}

static void check(lw_status status) {
  if (status != LW_OK) fail("run_file", error.message);
}

static void *allocate(size_t count, size_t size) {
  void *memory = calloc(count + 1, size);
  if (!memory) fail("run_file", "out of memory");
  return memory;
}

static size_t element_count(const lw_tensor *tensor) {
  size_t count = 1;
  for (int axis = 0; axis < tensor->rank; axis++) count *= tensor->dims[axis];
  return count;
}

static size_t byte_count(const lw_tensor *tensor) {
  static const size_t sizes[] = {[LW_F32] = 4, [LW_F16] = 2, [LW_BF16] = 2, [LW_F64] = 8,
                                 [LW_I64] = 8, [LW_I32] = 4, [LW_I16] = 2,  [LW_I8] = 1,
                                 [LW_U8] = 1,  [LW_BOOL] = 1};
  return element_count(tensor) * sizes[tensor->dtype];
}

static void read_input(const char *path, const lw_tensor *tensor) {
  FILE *file = fopen(path, "rb");
  if (!file) fail(path, "cannot be opened");
  const size_t bytes = byte_count(tensor);
  if (fread(tensor->data, 1, bytes, file) != bytes || fgetc(file) != EOF)
    fail(path, "is not the size of the model's input");
  fclose(file);
}

// Prints the shape and, for fp32, the first values.
static void print_output(const lw_tensor *tensor) {
  printf("[");
  for (int axis = 0; axis < tensor->rank; axis++)
    printf("%s%lld", axis ? ", " : "", (long long)tensor->dims[axis]);
  printf("]");
  for (size_t i = 0; tensor->dtype == LW_F32 && i < element_count(tensor) && i < 8; i++)
    printf(" %g", ((const float *)tensor->data)[i]);
  printf("\n");
}

int main(int argc, char **argv) {
  if (argc < 2) fail("usage", "run_file MODEL [INPUT...]");
  lw_graph *graph;
  lw_context *context;
  lw_model *model;
  check(lw_graph_load_file(argv[1], &graph, &error));
  check(lw_context_create(NULL, &context, &error));
  check(lw_model_create(context, graph, NULL, &model, &error));
  lw_graph_destroy(graph);

  const size_t input_count = lw_model_input_count(model), given = argc - 2;
  const size_t output_count = lw_model_output_count(model);
  if (given > input_count) fail(argv[1], "takes fewer inputs than were given");
  lw_tensor *inputs = allocate(input_count + output_count, sizeof *inputs);
  lw_tensor *outputs = inputs + input_count;
  for (size_t i = 0; i < input_count; i++) {
    lw_tensor largest;
    check(lw_model_describe_input(model, i, &inputs[i], &largest, &error));
    inputs[i].data = allocate(byte_count(&inputs[i]), 1);
    if (i < given) read_input(argv[i + 2], &inputs[i]);
  }
  check(lw_model_infer(model, inputs, input_count, outputs, output_count, &error));
  for (size_t i = 0; i < output_count; i++) outputs[i].data = allocate(byte_count(&outputs[i]), 1);

  check(lw_model_run(model, inputs, input_count, outputs, output_count, &error));
  for (size_t i = 0; i < output_count; i++) print_output(&outputs[i]);

  for (size_t i = 0; i < input_count + output_count; i++) free(inputs[i].data);
  free(inputs);
  lw_model_destroy(model);
  lw_context_destroy(context);
  return 0;
}
