#include "base/apple.h"

#include <stdio.h>
#include <string.h>

enum { MAX_LEVELS = 8 };

static bool read_level(lw_sysctl *ask, int level, const char *field, void *value, size_t bytes) {
  char name[64];
  (void)snprintf(name, sizeof name, "hw.perflevel%d.%s", level, field);
  return ask(name, value, &bytes, NULL, 0) == 0;
}

// Zero if it is missing. A number has four bytes or eight, lowest first.
static size_t number(lw_sysctl *ask, int level, const char *field) {
  uint64_t value = 0;
  return read_level(ask, level, field, &value, sizeof value) ? value : 0;
}

// Level 0 is the fastest. An M5 Max has two fast levels, "Super" and "Performance". A system that
// names no levels is older than any such CPU.
static size_t fast_cores(lw_sysctl *ask, int level) {
  char name[64] = "";
  const bool is_named = read_level(ask, level, "name", name, sizeof name - 1);
  const bool is_fast = level == 0 || (is_named && strcmp(name, "Efficiency") != 0);
  return is_fast ? number(ask, level, "physicalcpu") : 0;
}

size_t lw_apple_cores(lw_sysctl *ask) {
  size_t cores = 0;
  for (int level = 0; level < MAX_LEVELS; level++) cores += fast_cores(ask, level);
  return cores;
}

void lw_apple_describe(lw_sysctl *ask, lw_cpu *cpu) {
  const size_t l1 = number(ask, 0, "l1dcachesize"), l2 = number(ask, 0, "l2cachesize");
  const size_t sharers = number(ask, 0, "cpusperl2");
  if (l1) cpu->l1_bytes = l1;
  if (sharers && l2 >= sharers) cpu->l2_bytes = cpu->l3_bytes = l2 / sharers;

  // A cluster is the cores that share an L2 cache. Some chips have a core of one switched off.
  size_t clusters = 0;
  for (int level = 0; level < MAX_LEVELS; level++) {
    const size_t cores = fast_cores(ask, level), size = number(ask, level, "cpusperl2");
    if (size) clusters += (cores + size - 1) / size;
  }
  if (clusters) cpu->matrix_units = clusters;
}
