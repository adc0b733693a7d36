// Cases that are graphs, timed as a user runs them: with the step's threading and the call's cost.
#include "graph/graph.h"

#include <stdio.h>

#include "benchmarks/kernels/bench.h"

enum { MAX_INPUTS = 8 };

static struct {
  lw_graph *graph;
  lw_model *model;
  lw_value values[MAX_INPUTS];
  lw_tensor inputs[MAX_INPUTS], output;
  size_t input_count;
  lw_error error;
} current;

static void require(lw_status status) {
  if (status != LW_OK) bench_fail("%s", current.error.message);
}

lw_value bench_input(lw_dtype dtype, int32_t rank, const lw_size *dims) {
  if (!current.graph) require(lw_graph_create(&current.graph, &current.error));
  if (current.input_count == MAX_INPUTS) bench_fail("too many inputs");
  lw_value value;
  require(lw_graph_add_input(current.graph, "input", dtype, rank, dims, &value, &current.error));
  lw_tensor tensor = lw_tensor_of(lw_type_of(current.graph, value), NULL);
  tensor.data = lw_computes_in_f32(dtype) ? bench_floats(dtype, lw_tensor_count(&tensor))
                                          : bench_bytes(lw_tensor_bytes(&tensor));
  current.inputs[current.input_count] = tensor;
  return current.values[current.input_count++] = value;
}

void *bench_input_data(lw_value input) {
  for (size_t i = 0; i < current.input_count; i++) {
    if (current.values[i] == input) return current.inputs[i].data;
  }
  bench_fail("not an input");
}

lw_value bench_node(lw_op op, lw_attrs attrs, const lw_value *inputs, size_t count) {
  lw_node *node;
  require(
      lw_graph_make_node(current.graph, op, "node", inputs, count, &attrs, &node, &current.error));
  require(lw_graph_append(current.graph, node, &current.error));
  return node->outputs[0];
}

static void run_model(void *user) {
  (void)user;
  require(lw_model_run(current.model, current.inputs, current.input_count, &current.output, 1,
                       &current.error));
}

static bool uses_xnnpack(void) {
  for (size_t i = 0; i < lw_model_node_count(current.model); i++) {
    lw_node_info info = {.size = sizeof info};
    require(lw_model_describe_node(current.model, i, &info, &current.error));
    if (strcmp(info.engine, "xnnpack") == 0) return true;
  }
  return false;
}

static void time_engine(const lw_cpu *cpu, bench_work work) {
  char options[64] = "engines=xnnpack";
  if (cpu) snprintf(options, sizeof options, "engines=simd isa=%s", lw_isa_name(cpu));
  const lw_status status =
      lw_model_create(bench_context(), current.graph, options, &current.model, &current.error);
  if (!cpu && status == LW_UNSUPPORTED) return;
  require(status);
  if (cpu || uses_xnnpack()) bench_time(cpu, work, run_model, NULL);
  lw_model_destroy(current.model);
}

void bench_time_graph(lw_value output, bench_work work) {
  require(lw_graph_add_output(current.graph, output, &current.error));
  current.output = lw_tensor_of(lw_type_of(current.graph, output), NULL);
  current.output.data = bench_bytes(lw_tensor_bytes(&current.output));
  if (work.bytes == 0) {
    work.bytes = (double)lw_tensor_bytes(&current.output);
    for (size_t i = 0; i < current.input_count; i++)
      work.bytes += (double)lw_tensor_bytes(&current.inputs[i]);
  }
  FOR_EACH_TIER (cpu, float) time_engine(cpu, work);
  time_engine(NULL, work);
  lw_graph_destroy(current.graph);
  current.graph = NULL;
  current.input_count = 0;
}
