// The differential fuzzer's program. `fuzz_answers FIRST COUNT` tries that many seeds, and
// `fuzz_answers SEED` tries one and prints it.
#include <stdlib.h>

#include "tests/fuzz/answers.h"

static bool parse(const char *text, uint64_t *number) {
  char *end;
  *number = strtoull(text, &end, 10);
  return *text >= '0' && *text <= '9' && !*end;
}

enum { MAX_KERNELS = 512 };

typedef struct usage {
  char name[48];
  size_t steps;
} usage;

// Counts into a list that ends at a count of zero.
static void count_kernels(void *user, lw_model *model) {
  for (size_t i = 0; i < lw_model_node_count(model); i++) {
    lw_node_info info = {.size = sizeof info};
    if (lw_model_describe_node(model, i, &info, NULL) != LW_OK || info.fused) continue;
    usage seen = {0}, *list = user, *known = list;
    snprintf(seen.name, sizeof seen.name, "%s:%s", info.engine, info.kernel);
    while (known->steps && strcmp(known->name, seen.name) != 0) known++;
    if (known == list + MAX_KERNELS) continue;
    seen.steps = known->steps + 1;
    *known = seen;
  }
}

static int by_name(const void *a, const void *b) {
  return strcmp(((const usage *)a)->name, ((const usage *)b)->name);
}

static void print_usage(usage *list) {
  size_t count = 0;
  while (list[count].steps) count++;
  qsort(list, count, sizeof *list, by_name);
  puts("Kernels that were reached, and how often:");
  for (size_t i = 0; i < count; i++)
    printf("%8zu  %-40s%s", list[i].steps, list[i].name, i % 2 || i + 1 == count ? "\n" : "");
}

int main(int argc, char **argv) {
  uint64_t first, count = 1;
  if (argc < 2 || argc > 3 || !parse(argv[1], &first) || (argc == 3 && !parse(argv[2], &count))) {
    fputs("usage: fuzz_answers FIRST_SEED [COUNT]\n", stderr);
    return 2;
  }
  setvbuf(stdout, NULL, _IOLBF, 0); // so that a crash loses nothing
  static usage kernels[MAX_KERNELS + 1];
  search s = {.report = stdout, .verbose = argc == 2, .see_model = count_kernels, .user = kernels};
  for (uint64_t i = 0; i < count; i++) try_seed(&s, first + i);
  if (count > 1) print_usage(kernels);
  if (!s.verbose) print_tally(stdout, &s.found);
  return s.found.wrong > 0;
}
