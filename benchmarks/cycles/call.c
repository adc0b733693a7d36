// Makes one warm call of a model between the marks that plugin.c counts, and prints its kernels
// and its error: bench_cycles MODEL TARGET OPTIONS [xnnpack-first]. models.py describes the files.
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "backend/options.h"
#include "benchmarks/cycles/marks.h"
#include "partitioner/policy.h"

#ifdef __aarch64__
#define MARK(instruction) __asm__ volatile(".inst %c0" : : "i"(instruction) : "memory")
#else
#define MARK(instruction) abort()
#endif

static const char *target_name;
static bool xnnpack_goes_first;
static lw_error failure;

static void require(lw_status status) {
  if (status == LW_OK) return;
  (void)fprintf(stderr, "%s\n", failure.message);
  exit(1);
}

// The linker's --wrap sends the library's calls to these two.
// NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp)
lw_status __real_lw_machine_detect(lw_cpu *cpu, lw_error *error);
const lw_preference *__real_lw_preference_for(const lw_offer *offer);

// qemu imitates a CPU's features, but not its vendor or its caches.
lw_status __wrap_lw_machine_detect(lw_cpu *cpu, lw_error *error) {
  char text[64];
  (void)snprintf(text, sizeof text, "target=%s", target_name);
  lw_options options = lw_default_options;
  lw_cpu emulated;
  LW_TRY(lw_options_parse(text, &options, error));
  LW_TRY(__real_lw_machine_detect(&emulated, error));
  *cpu = lw_options_target(&options, &emulated).cpu;
  cpu->has = emulated.has;
  cpu->use = emulated.use;
  return LW_OK;
}

// Unlike engines=xnnpack,fallback, this leaves what XNNPACK cannot run to our vector kernels.
const lw_preference *__wrap_lw_preference_for(const lw_offer *offer) {
  static const lw_preference in_fp16 = {{.types = LW_BIT(LW_F16)}, LW_XNNPACK, "xnnpack-first"};
  static const lw_preference in_any_type = {{0}, LW_XNNPACK, "xnnpack-first"};
  if (!xnnpack_goes_first) return __real_lw_preference_for(offer);
  const bool is_fp16 = lw_dtype_of(offer->graph, offer->node->outputs[0]) == LW_F16;
  return is_fp16 && offer->target->fp16_accumulation ? &in_fp16 : &in_any_type;
}
// NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp)

static const char *path_of(const char *model, const char *suffix) {
  static char path[4096];
  (void)snprintf(path, sizeof path, "%s.%s", model, suffix);
  return path;
}

static void *allocate(size_t bytes) {
  void *data = aligned_alloc(64, lw_round_up(bytes, 64));
  if (!data) require(lw_no_memory(&failure));
  return data;
}

static void *read_file(const char *path, size_t bytes) {
  void *data = allocate(bytes);
  FILE *file = fopen(path, "rb");
  if (!file || fread(data, 1, bytes, file) != bytes || fclose(file) != 0)
    require(lw_fail(&failure, LW_IO, "cannot read %zu bytes of %s", bytes, path));
  return data;
}

static double relative_error(const lw_tensor *output, const float *expected) {
  double noise = 0, signal = 0;
  for (size_t i = 0; i < lw_tensor_count(output); i++) {
    noise += pow(lw_load_f32(output->data, output->dtype, (ptrdiff_t)i) - expected[i], 2);
    signal += pow(expected[i], 2);
  }
  return sqrt(noise / signal);
}

static void print_kernels(const lw_model *model) {
  for (size_t i = 0; i < lw_model_node_count(model); i++) {
    lw_node_info node = {.size = sizeof node};
    require(lw_model_describe_node(model, i, &node, &failure));
    if (!node.fused && strcmp(node.engine, "view") != 0)
      printf("kernel\t%s %s\n", node.engine, node.kernel);
  }
}

int main(int count, char **arguments) {
  if (count < 4)
    require(lw_fail(&failure, LW_INVALID, "usage: MODEL TARGET OPTIONS [xnnpack-first]"));
  const char *name = arguments[1];
  target_name = arguments[2];
  xnnpack_goes_first = count > 4;

  lw_graph *graph;
  lw_context *context;
  lw_model *model;
  require(lw_graph_load_file(path_of(name, "lw"), &graph, &failure));
  require(lw_context_create(arguments[3], &context, &failure));
  require(lw_model_create(context, graph, NULL, &model, &failure));
  lw_tensor input, largest, output;
  require(lw_model_describe_input(model, 0, &input, &largest, &failure));
  input.data = read_file(path_of(name, "input"), lw_tensor_bytes(&input));
  require(lw_model_infer(model, &input, 1, &output, 1, &failure));
  output.data = allocate(lw_tensor_bytes(&output));

  require(lw_model_run(model, &input, 1, &output, 1, &failure));
  MARK(START_COUNTING);
  require(lw_model_run(model, &input, 1, &output, 1, &failure));
  MARK(STOP_COUNTING);

  float *expected = read_file(path_of(name, "expected"), lw_tensor_count(&output) * sizeof(float));
  printf("error\t%g\n", relative_error(&output, expected));
  print_kernels(model);
  free(expected);
  free(output.data);
  free(input.data);
  lw_model_destroy(model);
  lw_context_destroy(context);
  lw_graph_destroy(graph);
  return 0;
}
