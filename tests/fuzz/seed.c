// Turns models (*.lw) and recipes into inputs for the fuzzer of stored graphs:
// fuzz_seed FOLDER FILE...
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "tests/fuzz/exercise.h"

static bool store_model(const char *path, stored_graph *seed) {
  lw_graph *graph;
  if (lw_graph_load_file(path, &graph, NULL) != LW_OK) return false;
  const lw_status status = store_without_weights(graph, true, seed);
  lw_graph_destroy(graph);
  return status == LW_OK;
}

// A recipe that makes no graph gives an empty seed.
static bool store_recipe_file(const char *path, stored_graph *seed) {
  FILE *file = fopen(path, "rb");
  if (!file) return false;
  uint8_t recipe[4096];
  (void)store_recipe(recipe, fread(recipe, 1, sizeof recipe, file), seed);
  return fclose(file) == 0;
}

static bool write_seed(const char *folder, const char *source, const stored_graph *seed) {
  const char *slash = strrchr(source, '/');
  char path[1024];
  snprintf(path, sizeof path, "%s/seed-%s", folder, slash ? slash + 1 : source);
  FILE *file = fopen(path, "wb");
  if (!file) return false;
  const bool written = !seed->bytes || fwrite(seed->data, seed->bytes, 1, file) == 1;
  return fclose(file) == 0 && written;
}

int main(int argc, char **argv) {
  for (int i = 2; i < argc; i++) {
    const char *dot = strrchr(argv[i], '.');
    stored_graph seed = {0};
    const bool done =
        (dot && strcmp(dot, ".lw") == 0 ? store_model : store_recipe_file)(argv[i], &seed) &&
        write_seed(argv[1], argv[i], &seed);
    free(seed.data);
    if (done) continue;
    fprintf(stderr, "cannot make a seed of %s\n", argv[i]);
    return 1;
  }
  return 0;
}
