// Turns stored models into the fuzzer's seeds: fuzz_seed FOLDER FILE...
#include <stdio.h>
#include <stdlib.h>

#include "tests/fuzz/exercise.h"

int main(int argc, char **argv) {
  for (int i = 2; i < argc; i++) {
    lw_graph *graph;
    stored_graph seed;
    if (lw_graph_load_file(argv[i], &graph, NULL) || store_without_weights(graph, &seed)) return 1;
    lw_graph_destroy(graph);
    char path[1024];
    snprintf(path, sizeof path, "%s/seed-%d", argv[1], i);
    FILE *file = fopen(path, "wb");
    if (!file || fwrite(seed.data, 1, seed.bytes, file) != seed.bytes || fclose(file)) return 1;
    free(seed.data);
  }
  return 0;
}
