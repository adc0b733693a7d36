// Models exported on x86-64 must give eager PyTorch's answers on every CPU, on the kernels it has.
#include <stdio.h>
#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

#include "tests/stored/fixtures.h"

// Asked of the system, since the library asks cpuinfo.
static const char *best_isa(void) {
#if defined(__aarch64__)
  return "neon";
#else
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl")) return "avx512";
  return __builtin_cpu_supports("avx2") ? "avx2" : "scalar";
#endif
}

static bool has_int8_dot(void) {
#if defined(__aarch64__) && defined(__linux__)
  return getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#elif defined(__aarch64__)
  return true;
#else
  return __builtin_cpu_supports("avx512vnni");
#endif
}

static bool is(const char *text, const char *other) { return strcmp(text, other) == 0; }

// Relative RMS error. The narrow types round each of about a dozen results, to 2^-11 and 2^-8. With
// int8 activations, a value near a tie may round the other way and so move by 1/255 of the range.
static double tolerance(const fixture *f, bool int8_activations) {
  if (is(f->format, "fp16")) return 4 * 0x1p-11;
  if (is(f->format, "bf16")) return 4 * 0x1p-8;
  if (is(f->format, "int8") || is(f->format, "int4")) return 2e-2;
  return int8_activations && !is(f->format, "fp32") ? 2e-2 : 1e-5;
}

static void assert_right(const fixture *f, const char *options, void *(*allocate)(size_t)) {
  lw_model *model;
  lw_error error;
  outcome result;
  assert_ok(f, open_fixture(f, options, &model, &error), error);
  assert_ok(f, play(f, model, allocate, &result, &error), error);
  lw_model_destroy(model);
  if (result.error > tolerance(f, strstr(options, "int8_activations")))
    fail_msg("%s-%s with '%s' has the error %g", f->architecture, f->format, options, result.error);
}

static void answers_match_eager(void **state) {
  (void)state;
  FOR_EACH_FIXTURE (f) {
    assert_right(f, "", NULL);
    assert_right(f, "threads=1 engines=fallback", NULL);
    assert_right(f, "threads=1 engines=simd,fallback", NULL);
    assert_right(f, "threads=1 engines=xnnpack,fallback", NULL);
    assert_right(f, "threads=1 int8_activations=1 fp16_accumulation=0", NULL);
  }
}

static void the_context_finds_this_cpu(void **state) {
  (void)state;
  lw_context *context;
  assert_int_equal(lw_context_create(NULL, &context, NULL), LW_OK);
  char expected[64];
  snprintf(expected, sizeof expected, "kernels: %s\nint8 dot product: %s\n", best_isa(),
           has_int8_dot() ? "yes" : "no");
  print_message("%s", lw_context_describe(context));
  assert_non_null(strstr(lw_context_describe(context), expected));
  lw_context_destroy(context);
}

static void assert_kernel(const fixture *f, const lw_node_info *node) {
  const bool scalar = is(best_isa(), "scalar"), attention = is(node->op, "attention");
  const bool product = is(node->op, "linear") || is(node->op, "conv");
  bool right = true;
  if (is(node->engine, "simd"))
    right = !scalar && strstr(strrchr(node->kernel, '.'), best_isa());
  else if (attention || (product && is(node->engine, "fallback")))
    right = scalar;
  if (!right)
    fail_msg("%s-%s: %s runs on %s as %s: %s", f->architecture, f->format, node->op, node->engine,
             node->kernel, node->reason);
}

static void heavy_nodes_run_on_this_cpus_kernels(void **state) {
  (void)state;
  FOR_EACH_FIXTURE (f) {
    lw_model *model;
    lw_error error;
    assert_ok(f, open_fixture(f, "threads=1", &model, &error), error);
    size_t heavy = 0;
    for (size_t i = 0; i < lw_model_node_count(model); i++) {
      lw_node_info node = {.size = sizeof node};
      assert_ok(f, lw_model_describe_node(model, i, &node, &error), error);
      assert_kernel(f, &node);
      heavy += is(node.op, "attention") || is(node.op, "conv");
    }
    assert_true(heavy > 0);
    lw_model_destroy(model);
  }
}

// XNNPACK reads past its inputs, which must never be the caller's.
static void callers_buffers_may_touch_guard_pages(void **state) {
  (void)state;
  char own[64];
  snprintf(own, sizeof own, "threads=1 isa=%s", lw_isa_name(test_cpu()->isa));
  FOR_EACH_FIXTURE (f) {
    assert_right(f, own, guarded);
    assert_right(f, "threads=1 engines=xnnpack,fallback", guarded);
    release_guarded();
  }
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(the_context_finds_this_cpu),
      cmocka_unit_test(answers_match_eager),
      cmocka_unit_test(heavy_nodes_run_on_this_cpus_kernels),
  };
  const struct CMUnitTest guard_tests[] = {cmocka_unit_test(callers_buffers_may_touch_guard_pages)};
  return cmocka_run_group_tests(tests, NULL, NULL) | RUN_KERNEL_TESTS(guard_tests);
}
