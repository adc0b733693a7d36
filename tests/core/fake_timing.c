#include "tests/core/fake_timing.h"

#include <ftw.h>
#include <stdlib.h>
#include <unistd.h>

#include "backend/model.h"

fake_clock fake;
char fake_cache[PATH_MAX];

// A probe's sizes are its rows, or sides that double up to the largest.
static int size_index(const lw_model *model) {
  const lw_value x = model->graph->inputs.at[0];
  const lw_tensor *input = &model->env.tensors[x];
  if (input->rank == 2) return (input->dims[0] > 1) + (input->dims[0] > 16);
  const int64_t largest = lw_size_max(&model->graph->sizes, lw_type_of(model->graph, x)->dims[1]);
  return (input->dims[1] > largest / 4) + (input->dims[1] > largest / 2);
}

// Only the layer's step takes time, and so long that one call makes a sample.
static uint64_t read_fake_clock(const lw_model *model, const lw_event *event) {
  const lw_node_info layer = fake_layer(model);
  if (event->step != layer.step) return 0;
  const bool is_ours = strcmp(layer.engine, "simd") == 0;
  const int size = size_index(model);
  const size_t round = fake.readings++ / 2 % 6; // at each size, a call that plans and then five
  double nanoseconds = 2e6 * fake.slowness * (1 + fake.drift * (double)round);
  if (is_ours) nanoseconds /= fake.ours[size];
  if (is_ours && !model->env.target.cpu.withheld) nanoseconds /= fake.matrix[size];
  return (uint64_t)nanoseconds;
}

static int remove_entry(const char *path, const struct stat *about, int type, struct FTW *place) {
  (void)about, (void)type;
  return place->level ? remove(path) : 0;
}

void fake_restart(void) {
  lw_process_tuner.count = 0;
  fake.readings = 0;
}

void fake_forget(void) {
  fake_restart();
  assert_int_equal(nftw(fake_cache, remove_entry, 8, FTW_DEPTH | FTW_PHYS), 0);
}

int fake_begin(void **state) {
  (void)state;
  const char *temporary = getenv("TMPDIR");
  (void)snprintf(fake_cache, sizeof fake_cache, "%s/lanewise-XXXXXX",
                 temporary ? temporary : "/tmp");
  fake = (fake_clock){{1, 1, 1}, {1, 1, 1}, .slowness = 1};
  lw_process_tuner.clock = read_fake_clock;
  fake_restart();
  return !mkdtemp(fake_cache) || setenv("LANEWISE_CACHE", fake_cache, 1) ||
         unsetenv("LANEWISE_TUNING");
}

int fake_end(void **state) {
  (void)state;
  fake_forget();
  return rmdir(fake_cache);
}

lw_model *fake_load(lw_layer_kind kind, const char *options) {
  lw_probe probe;
  lw_context *context;
  lw_model *model;
  char all[256];
  (void)snprintf(all, sizeof all, "threads=1 %s", options);
  SUCCEEDS(lw_probe_create(kind, 1, &probe, &sketch_error));
  SUCCEEDS(lw_context_create(all, &context, &sketch_error));
  SUCCEEDS(lw_model_create(context, probe.graph, NULL, &model, &sketch_error));
  lw_context_destroy(context);
  lw_probe_free(&probe);
  return model;
}

lw_node_info fake_layer(const lw_model *model) {
  lw_node_info info = {.size = sizeof info};
  for (size_t i = 0; lw_model_describe_node(model, i, &info, NULL) == LW_OK; i++)
    if (strcmp(info.op, "linear") == 0 || strcmp(info.op, "conv") == 0) return info;
  fail_msg("the model has no layer");
  return info;
}

void fake_expect(lw_layer_kind kind, const char *options, const char *engine, const char *words) {
  lw_model *model = fake_load(kind, options);
  const lw_node_info info = fake_layer(model);
  if (strcmp(info.engine, engine) != 0 || !strstr(info.reason, words))
    fail_msg("%s with \"%s\" is on %s: %s", lw_choice_name((lw_choice)kind), options, info.engine,
             info.reason);
  lw_model_destroy(model);
}
