// SIMULATES stored models on more cores than this machine has, some of them slow.
//
//   bench_cores [--kernels] FILE.lw[:SIZE]...
//
// A model is planned for that many threads, and its loops are divided by the pool's own policy. But
// one real thread plays them all: whichever is earliest on its own clock takes its next range,
// which is run and timed. So this shows how well steps are cut, and nothing of shared caches,
// bandwidth or clock rates. Varying dimensions are as near SIZE as they can be, or else at their
// largest.
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "backend/model.h"
#include "base/machine.h"
#include "base/stealing.h"

enum { MAX_THREADS = 16, MAX_TENSORS = 16, RUNS = 4 };

// These are assumed.
static const double SLOWDOWN = 2, HANDOVER_NS = 500, TAKE_NS = 30;

typedef struct machine {
  size_t fast, slow; // the caller is on a fast core
} machine;

static const machine machines[] = {{1, 0}, {8, 0}, {16, 0}, {8, 8}};
enum { MACHINES = LW_COUNT_OF(machines) };

typedef struct simulated_pool {
  lw_pool base;
  machine cores;
  double saved_ns; // by the current step's loops, against their real time
  double *step_ns; // by step: the least of any run
  lw_share shares[MAX_THREADS];
} simulated_pool;

static void run_loop(lw_pool *pool, const lw_workload *job) {
  simulated_pool *p = (simulated_pool *)pool;
  const uint64_t start = lw_machine_nanoseconds();
  lw_taker takers[MAX_THREADS];
  double clocks[MAX_THREADS], last = 0;
  lw_deal_shares(p->shares, pool->threads, 0, job->count);
  for (size_t i = 0; i < pool->threads; i++) {
    takers[i] = lw_start_taking(p->shares, pool->threads, i, job);
    clocks[i] = i ? HANDOVER_NS : 0;
  }
  for (size_t busy = pool->threads; busy > 0;) {
    size_t thread = 0, begin, end;
    for (size_t i = 1; i < pool->threads; i++)
      if (clocks[i] < clocks[thread]) thread = i;
    if (!lw_take_range(&takers[thread], &begin, &end)) {
      clocks[thread] = INFINITY;
      busy--;
      continue;
    }
    const uint64_t before = lw_machine_nanoseconds();
    lw_run_items(job, thread, begin, end);
    const double taken = (double)(lw_machine_nanoseconds() - before) + TAKE_NS;
    clocks[thread] += taken * (thread < p->cores.fast ? 1 : SLOWDOWN);
    last = LW_MAX(last, clocks[thread]);
  }
  p->saved_ns += (double)(lw_machine_nanoseconds() - start) - (last + HANDOVER_NS);
}

static void leave_alone(lw_pool *pool) { (void)pool; }

static void end_step(void *user, const lw_event *event) {
  simulated_pool *p = user;
  const double taken = (double)event->duration_ns - p->saved_ns;
  double *least = &p->step_ns[event->node];
  if (*least == 0 || taken < *least) *least = taken;
  p->saved_ns = 0;
}

static lw_error failure;

static void require(bool holds, const char *message) {
  if (holds) return;
  (void)fprintf(stderr, "%s\n", message);
  exit(1);
}
#define CHECK(call) require((call) == LW_OK, failure.message)

// Integers are zero where they are a list, which suits positions and indices, and one elsewhere.
static void give_data(lw_tensor *tensor) {
  const size_t count = lw_tensor_count(tensor);
  tensor->data = calloc(lw_tensor_bytes(tensor) + 1, 1);
  require(tensor->data != NULL, "out of memory");
  for (size_t i = 0; i < count; i++) {
    if (lw_computes_in_f32(tensor->dtype))
      lw_store_f32(tensor->data, tensor->dtype, (ptrdiff_t)i, (float)(i * 37 % 101) / 50 - 1);
    else
      *(uint8_t *)lw_tensor_at(tensor, (int64_t)i) = tensor->rank > 1;
  }
}

static void call_repeatedly(lw_model *model, int64_t size) {
  const size_t input_count = lw_model_input_count(model);
  const size_t output_count = lw_model_output_count(model), count = input_count + output_count;
  require(count <= MAX_TENSORS, "the model has too many inputs and outputs");
  lw_tensor inputs[MAX_TENSORS] = {0}, *outputs = inputs + input_count, largest;
  for (size_t i = 0; i < input_count; i++) {
    CHECK(lw_model_describe_input(model, i, &inputs[i], &largest, &failure));
    for (int32_t axis = 0; axis < largest.rank; axis++)
      inputs[i].dims[axis] = LW_MIN(LW_MAX(inputs[i].dims[axis], size), largest.dims[axis]);
  }
  CHECK(lw_model_infer(model, inputs, input_count, outputs, output_count, &failure));
  for (size_t i = 0; i < count; i++) give_data(&inputs[i]);
  for (int run = 0; run < RUNS; run++)
    CHECK(lw_model_run(model, inputs, input_count, outputs, output_count, &failure));
  for (size_t i = 0; i < count; i++) free(inputs[i].data);
}

// The pool must outlive the model.
static lw_model *simulate(const lw_graph *graph, int64_t size, machine cores, simulated_pool *p) {
  *p = (simulated_pool){
      .base = {.threads = cores.fast + cores.slow, .run = run_loop, .destroy = leave_alone},
      .cores = cores};
  lw_context *context;
  lw_model *model;
  CHECK(lw_context_create("threads=1 tuning=off", &context, &failure));
  context->threads = p->base.threads;
  context->pool = context->threads > 1 ? &p->base : NULL;
  context->pool_owner = context->pool ? lw_machine_process() : 0;
  CHECK(lw_model_create(context, graph, NULL, &model, &failure));
  lw_context_destroy(context);
  p->step_ns = calloc(lw_model_node_count(model) + 1, sizeof *p->step_ns);
  require(p->step_ns != NULL, "out of memory");
  p->saved_ns = 0;
  lw_model_observe(model, end_step, p);
  call_repeatedly(model, size);
  return model;
}

static void print_row(const char *name, const double *times) {
  printf("| %s | %.2f |", name, times[0] / 1e6);
  for (size_t m = 1; m < MACHINES; m++) printf(" %.1f |", times[0] / times[m]);
  printf("\n");
}

// Those that take at least a fiftieth of the time on the last machine.
static void print_kernels(const lw_model *model, const simulated_pool *pools, double total) {
  const lw_node_info *nodes = model->nodes.at;
  for (size_t i = 0; i < model->nodes.count; i++) {
    double sums[MACHINES] = {0};
    size_t first = 0;
    while (strcmp(nodes[first].kernel, nodes[i].kernel) != 0) first++;
    for (size_t k = i; first == i && k < model->nodes.count; k++)
      for (size_t m = 0; m < MACHINES && strcmp(nodes[k].kernel, nodes[i].kernel) == 0; m++)
        sums[m] += pools[m].step_ns[k];
    if (sums[MACHINES - 1] >= total / 50) print_row(nodes[i].kernel, sums);
  }
}

static void print_model(char *path, bool with_kernels) {
  char *colon = strrchr(path, ':');
  if (colon) *colon = 0;
  const int64_t size = colon ? strtoll(colon + 1, NULL, 10) : INT64_MAX;
  lw_graph *graph;
  CHECK(lw_graph_load_file(path, &graph, &failure));
  static simulated_pool pools[MACHINES];
  lw_model *models[MACHINES];
  double totals[MACHINES] = {0};
  for (size_t m = 0; m < MACHINES; m++) {
    models[m] = simulate(graph, size, machines[m], &pools[m]);
    for (size_t i = 0; i < models[m]->nodes.count; i++) totals[m] += pools[m].step_ns[i];
  }
  print_row(path, totals);
  if (with_kernels) print_kernels(models[0], pools, totals[MACHINES - 1]);
  for (size_t m = 0; m < MACHINES; m++) {
    lw_model_destroy(models[m]);
    free(pools[m].step_ns);
  }
  lw_graph_destroy(graph);
}

int main(int count, char **arguments) {
  const bool with_kernels = count > 1 && strcmp(arguments[1], "--kernels") == 0;
  require(count > 1 + with_kernels, "usage: bench_cores [--kernels] FILE.lw[:SIZE]...");
  printf("| model | one core, ms | simulated speed-up: 8 fast | 16 fast | 8 fast, 8 slow |\n"
         "|---|---|---|---|---|\n");
  for (int i = 1 + with_kernels; i < count; i++) print_model(arguments[i], with_kernels);
  return 0;
}
