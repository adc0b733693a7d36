// Reading Apple's cores and caches, from a stand-in for sysctl.
#include <stdio.h>

#include "base/apple.h"
#include "tests/core/sketch.h"

typedef struct level {
  const char *name;
  uint32_t cores, cores_per_l2, l1_kib, l2_mib; // zero is missing
} level;

static const level *levels;

static int answer(void *value, size_t *bytes, const void *found, size_t found_bytes) {
  if (found_bytes > *bytes) return -1;
  memcpy(value, found, *bytes = found_bytes);
  return 0;
}

static int fake_sysctl(const char *name, void *value, size_t *bytes, void *new_value,
                       size_t new_bytes) {
  assert_true(!new_value && !new_bytes);
  for (const level *l = levels; l->cores; l++) {
    char prefix[32];
    const int length = snprintf(prefix, sizeof prefix, "hw.perflevel%d.", (int)(l - levels));
    if (strncmp(name, prefix, length) != 0) continue;
    const char *field = name + length;
    if (strcmp(field, "name") == 0 && l->name)
      return answer(value, bytes, l->name, strlen(l->name) + 1);
    const uint32_t number = strcmp(field, "physicalcpu") == 0    ? l->cores
                            : strcmp(field, "cpusperl2") == 0    ? l->cores_per_l2
                            : strcmp(field, "l1dcachesize") == 0 ? l->l1_kib << 10
                            : strcmp(field, "l2cachesize") == 0  ? l->l2_mib << 20
                                                                 : 0;
    if (number) return answer(value, bytes, &number, sizeof number);
  }
  return -1;
}

static const struct {
  level levels[4];
  size_t cores, units, l1_kib, l2_kib;
} machines[] = {
    {{{"Performance", 4, 4, 128, 12}, {"Efficiency", 4, 4, 64, 4}}, 4, 1, 128, 3072},
    // Two clusters, then two of which one lacks a core.
    {{{"Performance", 10, 5, 128, 16}, {"Efficiency", 4, 4, 64, 4}}, 10, 2, 128, 3276},
    {{{"Performance", 7, 4, 128, 16}, {"Efficiency", 4, 4, 64, 4}}, 7, 2, 128, 4096},
    // Two fast levels, without efficiency cores and with them.
    {{{"Super", 6, 6, 128, 18}, {"Performance", 12, 6, 64, 8}}, 18, 3, 128, 3072},
    {{{"Super", 2, 2, 128, 8}, {"Performance", 4, 4, 64, 8}, {"Efficiency", 4, 4, 64, 4}},
     6,
     2,
     128,
     4096},
    // Systems that say less, or nothing: the values from before stay.
    {{{NULL, 8, 4, 128, 12}, {NULL, 2, 2, 64, 4}}, 8, 2, 128, 3072},
    {{{"Standard", 3, 0, 0, 12}}, 3, 0, 32, 256},
    {{{0}}, 0, 0, 32, 256},
};

static void fast_cores_and_their_caches_are_found(void **state) {
  (void)state;
  for (size_t i = 0; i < LW_COUNT_OF(machines); i++) {
    levels = machines[i].levels;
    lw_cpu cpu = {.l1_bytes = 32 << 10, .l2_bytes = 256 << 10, .l3_bytes = 256 << 10};
    lw_apple_describe(fake_sysctl, &cpu);
    assert_int_equal(lw_apple_cores(fake_sysctl), machines[i].cores);
    assert_int_equal(cpu.matrix_units, machines[i].units);
    assert_int_equal(cpu.l1_bytes >> 10, machines[i].l1_kib);
    assert_int_equal(cpu.l2_bytes >> 10, machines[i].l2_kib);
    assert_int_equal(cpu.l3_bytes, cpu.l2_bytes);
  }
}

int main(void) {
  const struct CMUnitTest tests[] = {cmocka_unit_test(fast_cores_and_their_caches_are_found)};
  return cmocka_run_group_tests(tests, NULL, NULL);
}
