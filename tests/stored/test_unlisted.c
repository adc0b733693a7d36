// Without /proc and sysfs, as on AWS Lambda, models must run on the same vector kernels.
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/machine.h"
#include "tests/stored/fixtures.h"

static struct {
  lw_cpu cpu;
  size_t cores;
  char name[64];
} *listed;

// cpuinfo gives up without freeing its list of processors, once in a process.
__attribute__((visibility("default"))) const char *__lsan_default_suppressions(void) {
  return "leak:cpuinfo_x86_linux_init\n";
}

// A process identifies its CPU once. A child does so as usual, and this one while no file opens.
static int detect_both_ways(void **state) {
  (void)state;
  listed = mmap(NULL, sizeof *listed, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  assert_ptr_not_equal(listed, MAP_FAILED);
  const pid_t child = fork();
  if (child == 0) {
    if (lw_machine_detect(&listed->cpu, NULL) != LW_OK || !lw_machine_is_listed()) _exit(1);
    listed->cores = lw_machine_cores();
    strncpy(listed->name, lw_machine_name(), sizeof listed->name - 1);
    _exit(0);
  }
  int status;
  assert_int_equal(waitpid(child, &status, 0), child);
  assert_int_equal(status, 0);

  struct rlimit usual;
  assert_int_equal(getrlimit(RLIMIT_NOFILE, &usual), 0);
  assert_int_equal(setrlimit(RLIMIT_NOFILE, &(struct rlimit){0, usual.rlim_max}), 0);
  lw_context *context;
  const lw_status created = lw_context_create(NULL, &context, NULL);
  assert_int_equal(setrlimit(RLIMIT_NOFILE, &usual), 0);
  assert_int_equal(created, LW_OK);
  lw_context_destroy(context);
  return 0;
}

static void needs_linux(void) {
#ifndef __linux__
  skip();
#endif
}

static void the_same_cpu_is_found(void **state) {
  (void)state;
  needs_linux();
  assert_false(lw_machine_is_listed());
  lw_cpu cpu;
  assert_int_equal(lw_machine_detect(&cpu, NULL), LW_OK);
  assert_int_equal(cpu.has, listed->cpu.has);
  assert_int_equal(cpu.vendor, listed->cpu.vendor);
  assert_in_range(cpu.l1_bytes, 16 << 10, 256 << 10);
  assert_in_range(cpu.l2_bytes, 128 << 10, 16 << 20);
  assert_in_range(cpu.l3_bytes, 128 << 10, 1 << 30);
  assert_in_range(lw_machine_cores(), listed->cores, sysconf(_SC_NPROCESSORS_CONF));
  if (!lw_cpu_is_arm(&cpu)) assert_string_equal(lw_machine_name(), listed->name);
}

static void models_run_without_xnnpack(void **state) {
  (void)state;
  needs_linux();
  const fixture *f = fixture_named("transformer", "fp32");
  const char *const settings[] = {"", "engines=xnnpack,fallback"};
  for (size_t s = 0; s < LW_COUNT_OF(settings); s++) {
    lw_model *model;
    lw_error error;
    outcome result;
    assert_ok(f, open_fixture(f, settings[s], &model, &error), error);
    assert_ok(f, play(f, model, NULL, &result, &error), error);
    assert_true(result.error < 1e-5);
    const bool has_vectors = s == 0 && lw_cpu_uses_vectors(&listed->cpu);
    size_t linears = 0;
    for (size_t i = 0; i < lw_model_node_count(model); i++) {
      lw_node_info node = {.size = sizeof node};
      assert_ok(f, lw_model_describe_node(model, i, &node, &error), error);
      if (node.fused || strcmp(node.op, "linear") != 0) continue;
      assert_string_equal(node.engine, has_vectors ? "simd" : "fallback");
      assert_true(has_vectors || strstr(node.reason, "/proc/cpuinfo"));
      linears++;
    }
    assert_true(linears > 0);
    lw_model_destroy(model);
  }
}

int main(void) {
  const struct CMUnitTest tests[] = {cmocka_unit_test(the_same_cpu_is_found),
                                     cmocka_unit_test(models_run_without_xnnpack)};
  return cmocka_run_group_tests(tests, detect_both_ways, NULL);
}
