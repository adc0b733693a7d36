// Models exported on x86-64 must give eager PyTorch's answers on every CPU, on the kernels it has.
#include <stdio.h>
#include <stdlib.h>
#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#elif defined(__x86_64__)
#include <cpuid.h>
#endif

#include "simd/gemm/float.h"
#include "tests/stored/fixtures.h"

// Asked of the system, since the library asks cpuinfo.
static const char *best_isa(void) {
#if defined(__aarch64__)
  return "neon";
#elif defined(LW_SIMDE)
  return "avx512";
#else
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl")) return "avx512";
  return __builtin_cpu_supports("avx2") ? "avx2" : "scalar";
#endif
}

static bool has_int8_dot(void) {
#if defined(__aarch64__) && defined(__linux__)
  return getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#elif defined(__aarch64__) || defined(LW_SIMDE)
  return true;
#else
  unsigned a = 0, b, c, d; // Clang 14 has no name for AVX-VNNI
  __get_cpuid_count(7, 1, &a, &b, &c, &d);
  return __builtin_cpu_supports("avx512vnni") || a & bit_AVXVNNI;
#endif
}

static bool is(const char *text, const char *other) { return strcmp(text, other) == 0; }

// Relative RMS error. The 16-bit types round each of about a dozen results, to 2^-11 and 2^-8. With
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
    assert_right(f, "threads=1 int8_activations=1 fp16_accumulation=1", NULL);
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

// How the name of each format's linear kernel starts, and where XNNPACK has the layer by default.
static const struct expectation {
  const char *format, *ours, *xnnpack;
  bool on_arm, without_vectors;
} expectations[] = {
    {"fp32", "linear.f32", "linear.f32", true, false},
    {"fp16", "linear.f16", NULL, false, false},
    {"bf16", "linear.bf16", NULL, false, false},
    {"int8", "linear.int8", "linear.q", true, true},
    {"int4", "linear.int4.dynamic", "linear.qd8", true, true},
    {"int4w", "linear.int4", "linear.f32_qc4w", true, false},
    {"fp6", "linear.e2m3", NULL, false, false},
};

static bool runs_as(const lw_node_info *node, const char *engine, const char *start) {
  return is(node->engine, engine) && strncmp(node->kernel, start, strlen(start)) == 0;
}

static bool is_expected_linear(const fixture *f, const lw_node_info *node, bool with_xnnpack) {
  const struct expectation *e = expectations;
  while (!is(e->format, f->format)) e++;
  const bool scalar = is(best_isa(), "scalar");
  bool theirs = scalar ? e->without_vectors : is(best_isa(), "neon") && e->on_arm;
  // Nor has it the layers that we run on a matrix unit: see core/test_policy.c.
  if (strstr(node->reason, "SME") || strstr(node->reason, "i8mm") ||
      strstr(node->reason, "Accelerate"))
    theirs = false;
  if (has_int8_dot() && strstr(node->reason, "int4 in groups")) theirs = false;
  // XNNPACK takes weight-only int4 by channel, but not in groups, and goes first only without SDOT.
  if (is(f->format, "int4w") && (has_int8_dot() || strstr(node->reason, "grouped"))) theirs = false;
  if (theirs && with_xnnpack) return runs_as(node, "xnnpack", e->xnnpack);
  return scalar ? runs_as(node, "fallback", "linear") : runs_as(node, "simd", e->ours);
}

static bool is_best_tier(const char *tier) {
  return strstr(tier, best_isa()) || is(tier, ".i8mm") || is(tier, ".sme") ||
         is(tier, ".accelerate") || is(tier, ".openblas");
}

static bool is_expected(const fixture *f, const lw_node_info *node, bool with_xnnpack) {
  const bool scalar = is(best_isa(), "scalar");
  if (is(node->engine, "simd") && (scalar || !is_best_tier(strrchr(node->kernel, '.'))))
    return false;
  if (is(node->op, "linear")) return is_expected_linear(f, node, with_xnnpack);
  if (strstr(node->op, "attention")) return is(node->engine, scalar ? "fallback" : "simd");
  return !is(node->op, "conv") || scalar || !is(node->engine, "fallback");
}

enum { MAX_STEPS = 256 };

static void note_step(void *ran, const lw_event *event) {
  assert_in_range(event->step, 0, MAX_STEPS - 1);
  ((bool *)ran)[event->step] = true;
}

static void assert_kernels(const fixture *f, bool with_xnnpack) {
  lw_model *model;
  lw_error error;
  outcome result;
  bool ran[MAX_STEPS] = {0};
  assert_ok(f, open_fixture(f, with_xnnpack ? "" : "engines=simd,fallback", &model, &error), error);
  lw_model_observe(model, note_step, ran);
  assert_ok(f, play(f, model, NULL, &result, &error), error);
  size_t linears = 0, others = 0;
  for (size_t i = 0; i < lw_model_node_count(model); i++) {
    lw_node_info node = {.size = sizeof node};
    assert_ok(f, lw_model_describe_node(model, i, &node, &error), error);
    if (!is_expected(f, &node, with_xnnpack))
      fail_msg("%s-%s: %s runs on %s as %s: %s", f->architecture, f->format, node.op, node.engine,
               node.kernel, node.reason);
    assert_true(is(node.engine, "view") || ran[node.step]);
    linears += is(node.op, "linear");
    others += strstr(node.op, "attention") || is(node.op, "conv");
  }
  assert_true(linears > 0 && others > 0);
  lw_model_destroy(model);
}

static void heavy_nodes_run_on_this_cpus_kernels(void **state) {
  (void)state;
  FOR_EACH_FIXTURE (f) {
    assert_kernels(f, true);
    assert_kernels(f, false);
  }
}

#if defined(__aarch64__) && defined(__linux__)
// The CPUs of cmake/toolchains/qemu, and the tier that each must use for layers of many rows.
static const char *const emulated_cpus[] = {"armv8.0", "apple-m1", "graviton3", "apple-m4"};
static const struct unit {
  const char *architecture, *format, *op, *tiers[LW_COUNT_OF(emulated_cpus)];
} units[] = {
    {"transformer", "fp32", "linear", {"neon", "neon", "neon", "sme"}},
    {"transformer", "fp16", "linear", {"neon", "neonfhm", "neonfhm", "sme"}},
    {"transformer", "bf16", "linear", {"neon", "neon", "neonbf16", "sme"}},
    {"transformer", "int8", "linear", {"neon", "neondot", "i8mm", "sme"}},
    {"transformer", "int4", "linear", {"neon", "neondot", "i8mm", "sme"}},
    {"transformer", "fp6", "linear", {"neon", "neon", "neon", "sme"}},
    {"transformer", "fp32", "attention", {"neon", "neon", "neon", "sme"}},
    {"cnn", "fp32", "conv", {"neon", "neon", "neon", "sme"}},
    {"cnn", "int8", "conv", {"neon", "neondot", "i8mm", "sme"}},
};

static bool uses_tier(const struct unit *u, const char *options, const char *tier) {
  const fixture *f = fixture_named(u->architecture, u->format);
  lw_model *model;
  lw_error error;
  assert_ok(f, open_fixture(f, options, &model, &error), error);
  bool found = false;
  for (size_t i = 0; i < lw_model_node_count(model); i++) {
    lw_node_info node = {.size = sizeof node};
    assert_ok(f, lw_model_describe_node(model, i, &node, &error), error);
    if (is(node.op, u->op) && is(node.engine, "simd"))
      found |= is(strrchr(node.kernel, '.') + 1, tier);
  }
  lw_model_destroy(model);
  if (!found)
    print_error("%s-%s, '%s': no %s uses %s\n", u->architecture, u->format, options, u->op, tier);
  return found;
}

static void each_emulated_cpu_uses_its_units(void **state) {
  (void)state;
  const char *name = getenv("ARM_CPU");
  if (!name) name = "";
  size_t cpu = 0;
  while (cpu < LW_COUNT_OF(emulated_cpus) && !is(name, emulated_cpus[cpu])) cpu++;
  if (cpu == LW_COUNT_OF(emulated_cpus)) skip();
  // qemu does not give Apple as the vendor, for which the library masks these two itself.
  const char *isa = strstr(name, "apple") ? "isa=-bf16,-i8mm" : "";
  char ours[64];
  snprintf(ours, sizeof ours, "engines=simd,fallback %s", isa);
  bool all = true;
  for (const struct unit *u = units; u < units + LW_COUNT_OF(units); u++) {
    all &= uses_tier(u, ours, u->tiers[cpu]);
    // XNNPACK has no kernel for SME, so there ours are also the default.
    if (is(u->tiers[cpu], "sme")) all &= uses_tier(u, isa, "sme");
  }
  assert_true(all);
}
#endif

// XNNPACK reads past its inputs, which must never be the caller's.
static void callers_buffers_may_touch_guard_pages(void **state) {
  (void)state;
  char own[64];
  snprintf(own, sizeof own, "threads=1 isa=%s", lw_isa_name(test_cpu()));
  FOR_EACH_FIXTURE (f) {
    assert_right(f, own, guarded);
    assert_right(f, "threads=1 engines=xnnpack,fallback", guarded);
    release_guarded();
  }
}

// The tiers for AMX and AVX-VNNI.
static const char *lw_intel_tier(const lw_cpu *cpu) {
  if (lw_cpu_uses(cpu, LW_CPU_AMX)) return lw_int8_matrix_tier(cpu);
  return lw_cpu_uses(cpu, LW_CPU_AVX_VNNI) ? lw_integer_tier(cpu) : NULL;
}

static size_t nodes_on_tier(const fixture *f, const char *options, const char *tier) {
  lw_model *model;
  lw_error error;
  assert_ok(f, open_fixture(f, options, &model, &error), error);
  size_t count = 0;
  for (size_t i = 0; i < lw_model_node_count(model); i++) {
    lw_node_info node = {.size = sizeof node};
    assert_ok(f, lw_model_describe_node(model, i, &node, &error), error);
    count += strstr(node.kernel, tier) != NULL;
  }
  lw_model_destroy(model);
  return count;
}

static void layers_run_on_the_tier_unless_it_is_masked(void **state) {
  (void)state;
  const bool amx = lw_cpu_uses(test_cpu(), LW_CPU_AMX);
  const char *tier = lw_intel_tier(test_cpu()), *own = amx ? "isa=avx512" : "isa=avx2";
  FOR_EACH_FIXTURE (f) {
    if (!is(f->format, "int8") && !is(f->format, "int4") && !(amx && is(f->format, "bf16")))
      continue;
    assert_true(nodes_on_tier(f, own, tier) > 0);
    assert_int_equal(nodes_on_tier(f, amx ? "isa=-amx" : "isa=avx2,-vnni", tier), 0);
    assert_right(f, own, guarded);
    release_guarded();
  }
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(the_context_finds_this_cpu),
      cmocka_unit_test(answers_match_eager),
      cmocka_unit_test(heavy_nodes_run_on_this_cpus_kernels),
#if defined(__aarch64__) && defined(__linux__)
      cmocka_unit_test(each_emulated_cpu_uses_its_units),
#endif
  };
  const struct CMUnitTest guard_tests[] = {cmocka_unit_test(callers_buffers_may_touch_guard_pages)};
  const struct CMUnitTest intel_tests[] = {
      cmocka_unit_test(layers_run_on_the_tier_unless_it_is_masked)};
  return cmocka_run_group_tests(tests, NULL, NULL) | RUN_KERNEL_TESTS(guard_tests, float) |
         RUN_KERNEL_TESTS(intel_tests, intel);
}
