// The default thread count, on machines other than this one.
#include "base/cores.h"
#include "tests/core/sketch.h"

#ifdef __linux__
// Two cores of two processors each, then three of one. Bit i of `mask` allows processor i.
static size_t count(enum cpuinfo_uarch first, enum cpuinfo_uarch rest, const char *atoms,
                    unsigned mask) {
  struct cpuinfo_core cores[5] = {0};
  struct cpuinfo_processor processors[7] = {0};
  cpu_set_t allowed;
  CPU_ZERO(&allowed);
  for (int i = 0; i < 7; i++) {
    struct cpuinfo_core *core = &cores[i < 4 ? i / 2 : i - 2];
    core->uarch = i < 4 ? first : rest;
    processors[i].core = core;
    processors[i].linux_id = i;
    if (mask >> i & 1) CPU_SET(i, &allowed);
  }
  return lw_count_cores(processors, 7, &allowed, atoms);
}
#endif

static void only_allowed_performance_cores_count(void **state) {
  (void)state;
#ifdef __linux__
  const enum cpuinfo_uarch big = cpuinfo_uarch_cortex_a76, little = cpuinfo_uarch_cortex_a55;
  assert_int_equal(count(big, big, "", 0x7F), 5);
  assert_int_equal(count(big, big, "", 0x13), 2);
  assert_int_equal(count(big, little, "", 0x7F), 2);
  assert_int_equal(count(big, little, "", 0x72), 1);
  assert_int_equal(count(big, little, "", 0x70), 3);
  assert_int_equal(count(little, little, "", 0x7F), 5);
  const enum cpuinfo_uarch intel = cpuinfo_uarch_unknown;
  assert_int_equal(count(intel, intel, "4-6\n", 0x7F), 2);
  assert_int_equal(count(intel, intel, "4,6-9\n", 0x7F), 3);
  assert_int_equal(count(intel, intel, "4-6\n", 0x30), 2);
  assert_int_equal(count(intel, intel, "", 0), 1);
#else
  skip();
#endif
}

int main(void) {
  const struct CMUnitTest tests[] = {cmocka_unit_test(only_allowed_performance_cores_count)};
  return cmocka_run_group_tests(tests, NULL, NULL);
}
