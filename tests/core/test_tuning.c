// Which engine timing at load chooses, when it times at all, and how it uses the cache.
#include <glob.h>
#include <pthread.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "backend/model.h"
#include "backend/tuning/cache.h"
#include "base/quantized_values.h"
#include "tests/core/fake_timing.h"

// Without the matrix tiers, which test_tuning_matrix.c is about.
#define VECTORS "isa=-amx,-sme,-accelerate,-i8mm,-bf16 "
#define ON VECTORS "tuning=on"

static void set_ours(double one, double some, double many) {
  fake_forget();
  memcpy(fake.ours, (double[]){one, some, many}, sizeof fake.ours);
}

static const char *default_engine(lw_layer_kind kind) {
  lw_model *model = fake_load(kind, VECTORS "tuning=off");
  const char *engine = fake_layer(model).engine;
  assert_null(strstr(fake_layer(model).reason, "tuning"));
  lw_model_destroy(model);
  return engine;
}

static void expect_description(const char *options, const char *words) {
  lw_context *context;
  SUCCEEDS(lw_context_create(options, &context, &sketch_error));
  if (!strstr(lw_context_describe(context), words)) fail_msg("%s", lw_context_describe(context));
  lw_context_destroy(context);
}

static void the_faster_engine_gets_each_kind(void **state) {
  (void)state;
  for (lw_layer_kind kind = 0; kind < LW_KIND_COUNT; kind++) {
    if (lw_lossy_engine(kind) != LW_VIEW) continue;
    char words[64];
    const bool to_ours = strcmp(default_engine(kind), "simd") != 0;
    const char *engine = to_ours ? "simd" : "xnnpack";
    const double speedup = to_ours ? 2 : 0.5;
    set_ours(speedup, speedup, speedup);
    (void)snprintf(words, sizeof words, "tuning=%s:%s (timed:", lw_choice_name((int)kind), engine);
    fake_expect(kind, ON, engine, words);
    // For each engine and size, a call that plans and then five.
    assert_int_equal(fake.readings, 2 * LW_PROBE_SIZES * 6);
    assert_int_equal(lw_process_tuner.count, 1);
  }
}

static void the_default_stays_without_a_clear_win(void **state) {
  (void)state;
  const char *usual = default_engine(LW_KIND_F32);
  set_ours(1.14, 1.14, 1.14);
  fake_expect(LW_KIND_F32, ON, usual, "f32:default (timed: our kernels are 1.14 times as fast as");
  set_ours(0.88, 0.88, 0.88);
  fake_expect(LW_KIND_F32, ON, usual, "f32:default (timed: our kernels are 0.88 times");
  set_ours(1, 1.2, 1.3);
  fake_expect(LW_KIND_F32, ON, "simd", "1.16 times as fast as XNNPACK, 1.00 to 1.30 by size)");
  set_ours(0.86, 0.86, 0.86);
  fake_expect(LW_KIND_F32, ON, "xnnpack", "f32:xnnpack");
  // One engine serves a layer's every size, so it must not clearly lose on any.
  set_ours(0.8, 3, 3);
  fake_expect(LW_KIND_F32, ON, usual, "f32:default");
  set_ours(0.3, 0.3, 1.2);
  fake_expect(LW_KIND_F32, ON, usual, "f32:default");
}

static void the_default_stays_if_timings_are_unsteady_or_slow(void **state) {
  (void)state;
  const char *usual = default_engine(LW_KIND_F32);
  set_ours(0.5, 0.5, 0.5);
  fake.drift = 0.2;
  fake_expect(LW_KIND_F32, ON, usual, "f32:default (timed, but unsteady:");
  fake_forget();
  fake.drift = 0.05;
  fake_expect(LW_KIND_F32, ON, "xnnpack", "f32:xnnpack");
  fake_forget();
  fake.slowness = 1000;
  fake_expect(LW_KIND_F32, ON, usual, "f32:default (not timed: it took too long)");
  assert_int_equal(fake.readings, 1);
}

static void speed_never_costs_accuracy(void **state) {
  (void)state;
  const lw_timing ours = {LW_STEADY, 2000, 2000, 2000}, theirs = {LW_STEADY, 500, 500, 500};
  assert_int_equal(lw_judge_timing(LW_KIND_F16, &theirs), LW_PICK_DEFAULT);
  assert_int_equal(lw_judge_timing(LW_KIND_F16, &ours), LW_PICK_FIRST);
  assert_int_equal(lw_judge_timing(LW_KIND_GROUPED_INT4, &theirs), LW_PICK_DEFAULT);
  assert_int_equal(lw_judge_timing(LW_KIND_WINOGRAD, &ours), LW_PICK_DEFAULT);

  // It is not even timed where the default is the more accurate.
  set_ours(0.2, 0.2, 0.2);
  fake_expect(LW_KIND_F16, ON, "simd", "");
  fake_expect(LW_KIND_BF16, ON, "simd", "");
  fake_expect(LW_KIND_GROUPED_INT4, ON, default_engine(LW_KIND_GROUPED_INT4), "");
  if (strcmp(default_engine(LW_KIND_GROUPED_INT4), "simd") == 0) assert_int_equal(fake.readings, 0);
  fake_expect(LW_KIND_WINOGRAD, ON, "xnnpack", "");
}

static void run_probe(lw_layer_kind kind, const char *options, lw_tensor *output) {
  lw_probe probe;
  SUCCEEDS(lw_probe_create(kind, 1, &probe, &sketch_error));
  lw_model *model = fake_load(kind, options);
  SUCCEEDS(lw_model_infer(model, probe.inputs, 1, output, 1, &sketch_error));
  output->data = malloc(lw_tensor_bytes(output));
  SUCCEEDS(lw_model_run(model, probe.inputs, 1, output, 1, &sketch_error));
  lw_model_destroy(model);
  lw_probe_free(&probe);
}

static void each_pin_holds_and_gives_the_fallbacks_answers(void **state) {
  (void)state;
  for (lw_layer_kind kind = 0; kind < LW_KIND_COUNT; kind++) {
    lw_tensor wanted, got;
    run_probe(kind, "engines=fallback", &wanted);
    for (int i = 0; i < (kind == LW_KIND_BF16 ? 1 : 2); i++) {
      const char *engine = i ? "xnnpack" : "simd";
      char pin[64];
      (void)snprintf(pin, sizeof pin, "tuning=%s:%s", lw_choice_name((int)kind), engine);
      fake_expect(kind, pin, engine, pin);
      run_probe(kind, pin, &got);
      const double tolerance = got.dtype == LW_I8 ? 1 : got.dtype == LW_F32 ? 1e-4 : 1e-2;
      for (ptrdiff_t k = 0; k < (ptrdiff_t)lw_tensor_count(&got); k++)
        assert_true(fabs(lw_load_number(got.data, got.dtype, k) -
                         lw_load_number(wanted.data, got.dtype, k)) <= tolerance);
      free(got.data);
    }
    free(wanted.data);
  }
  assert_int_equal(fake.readings, 0);
}

static void pins_are_checked_and_apply_to_targets(void **state) {
  (void)state;
  static const char *const bad[] = {"tuning=",
                                    "tuning=linear.f32",
                                    "tuning=conv:simd",
                                    "tuning=linear.f32:off",
                                    "tuning=float:off",
                                    "tuning=float_matrix:simd",
                                    "tuning=on,conv.f32:simd"};
  lw_context *context;
  for (size_t i = 0; i < LW_COUNT_OF(bad); i++)
    FAILS(lw_context_create(bad[i], &context, &sketch_error), LW_INVALID, "tuning must be");
  fake_expect(LW_KIND_F32, "target=zen3 tuning=linear.f32:xnnpack", "xnnpack", "(pinned)");
  fake_expect(LW_KIND_INT8, "target=zen3 tuning=linear.f32:xnnpack", "simd", "Zen 3");
  expect_description("tuning=float_matrix:off,conv.f32:default",
                     "timing at load: off\ntuning: conv.f32:default,float_matrix:off\n");
  expect_description("tuning=none", "timing at load: off\ntuning: none\n");
  setenv("LANEWISE_TUNING", "linear.f32:xnnpack", 1);
  fake_expect(LW_KIND_F32, "tuning=on", "xnnpack", "(pinned)");
  assert_int_equal(fake.readings, 0);
}

// Gives their number, and the path of the first.
static size_t cached_files(const char *folder, char path[PATH_MAX]) {
  char pattern[2 * PATH_MAX];
  glob_t found = {0};
  (void)snprintf(pattern, sizeof pattern, "%s/%s/timings/*", fake_cache, folder);
  const size_t count = glob(pattern, 0, NULL, &found) == 0 ? found.gl_pathc : 0;
  if (count && path) (void)snprintf(path, PATH_MAX, "%s", found.gl_pathv[0]);
  globfree(&found);
  return count;
}

static void nothing_is_timed_that_is_not_needed(void **state) {
  (void)state;
  static const char *const options[] = {
      "tuning=off", "tuning=on target=apple-m4", (ON " engines=simd,fallback"),
      "tuning=on engines=xnnpack,fallback", "tuning=on isa=scalar"};
  for (size_t i = 0; i < LW_COUNT_OF(options); i++)
    lw_model_destroy(fake_load(LW_KIND_F32, options[i]));
  lw_model_destroy(fake_load(LW_KIND_INT8, ON " int8_activations=1"));
  lw_graph *graph = sketch_graph();
  const lw_value x = sketch_input(graph, LW_F32, DIMS(4, 8));
  sketch_output(graph, sketch_binary(graph, "add", x, x));
  lw_model_destroy(sketch_model(graph, "tuning=on"));
  assert_int_equal(fake.readings, 0);
  assert_int_equal(cached_files(".", NULL), 0);
}

static bool is_zen3_to_zen5(void) {
#ifdef __x86_64__
  FILE *file = fopen("/proc/cpuinfo", "r");
  char text[256] = "";
  if (!file) skip();
  (void)!fread(text, 1, sizeof text - 1, file);
  (void)fclose(file);
  return strstr(text, "AuthenticAMD") &&
         (strstr(text, "cpu family\t: 25\n") || strstr(text, "cpu family\t: 26\n"));
#else
  return false;
#endif
}

static void by_default_only_unmeasured_cpus_are_timed(void **state) {
  (void)state;
  lw_model_destroy(fake_load(LW_KIND_F32, VECTORS));
  assert_int_equal(fake.readings == 0, is_zen3_to_zen5());
  assert_int_equal(cached_files(".", NULL) == 0, is_zen3_to_zen5());
  assert_true(lw_tunes(&lw_default_options, &(lw_cpu){.use = LW_CPU_AVX2, LW_INTEL}));
  assert_true(lw_tunes(&lw_default_options, &(lw_cpu){.use = LW_CPU_NEON, LW_APPLE}));
}

// Whether loading had to time. Either way XNNPACK must have won.
static bool times(const char *options) {
  const size_t before = fake.readings;
  fake_expect(LW_KIND_DEPTHWISE, options, "xnnpack", "(timed: our kernels are 0.50 times");
  return fake.readings > before;
}

static void the_cache_serves_the_same_threads_and_features(void **state) {
  (void)state;
  set_ours(0.5, 0.5, 0.5);
  expect_description(ON " threads=1", "timing at load: on\ntuning: none\n");
  assert_true(times(ON));
  fake_restart();
  expect_description(ON " threads=1", "timing at load: on\ntuning: depthwise.f32:xnnpack\n");
  fake_restart();
  assert_false(times(ON));
  assert_true(times(ON " threads=2"));
  assert_int_equal(cached_files(".", NULL), 2);
  const lw_cpu cpu = {.has = LW_CPU_NEON | LW_CPU_DOT, .use = LW_CPU_NEON};
  assert_true(lw_timing_key(&cpu, 1, 0) != lw_timing_key(&(lw_cpu){cpu.has, .use = cpu.has}, 1, 0));
}

static void a_damaged_file_is_timed_again_and_replaced(void **state) {
  (void)state;
  set_ours(0.5, 0.5, 0.5);
  assert_true(times(ON));
  char path[PATH_MAX];
  uint8_t good[64], bad[64];
  assert_int_equal(cached_files(".", path), 1);
  FILE *file = fopen(path, "rb");
  const size_t size = fread(good, 1, sizeof good, file);
  (void)fclose(file);
  // Each byte is changed in turn, and then the file is emptied, cut and lengthened.
  const size_t lengths[] = {0, size - 1, size + 1};
  for (size_t i = 0; i < size + LW_COUNT_OF(lengths); i++) {
    memcpy(bad, good, sizeof bad);
    bad[i] ^= 0x10;
    file = fopen(path, "wb");
    (void)fwrite(bad, 1, i < size ? size : lengths[i - size], file);
    (void)fclose(file);
    fake_restart();
    assert_true(times(ON));
    fake_restart();
    assert_false(times(ON));
  }
}

static void expect_one_timing_for_each_process(void) {
  for (int process = 0; process < 2; process++) {
    fake_restart();
    assert_true(times(ON));
    assert_false(times(ON));
  }
}

static void set_path(const char *variable, const char *inside) {
  char path[2 * PATH_MAX];
  (void)snprintf(path, sizeof path, "%s/%s", fake_cache, inside);
  setenv(variable, path, 1);
}

static void a_cache_that_cannot_be_written_is_no_error(void **state) {
  (void)state;
  set_ours(0.5, 0.5, 0.5);
  assert_true(times(ON));
  char path[PATH_MAX], endless[2 * PATH_MAX] = "";
  assert_int_equal(cached_files(".", path), 1);
  assert_true(unlink(path) == 0 && mkfifo(path, 0600) == 0);
  expect_one_timing_for_each_process();
  assert_true(unlink(path) == 0 && mkdir(path, 0700) == 0);
  expect_one_timing_for_each_process();
  // Unlike a folder without permissions, this stops the superuser too.
  setenv("LANEWISE_CACHE", "/dev/null/cache", 1);
  expect_one_timing_for_each_process();
  set_path("LANEWISE_CACHE", memset(endless, 'x', PATH_MAX - 1));
  expect_one_timing_for_each_process();
  unsetenv("LANEWISE_CACHE");
  unsetenv("XDG_CACHE_HOME");
  unsetenv("HOME");
  expect_one_timing_for_each_process();
  set_path("HOME", "missing");
  expect_one_timing_for_each_process();
  assert_int_not_equal(access(getenv("HOME"), F_OK), 0);
}

static void the_cache_is_where_the_environment_says(void **state) {
  (void)state;
#ifdef __APPLE__
  const char *in_home = "Library/Caches/lanewise";
#else
  const char *in_home = ".cache/lanewise";
#endif
  const char *const places[] = {in_home, "shared/caches/lanewise", "own"};
  unsetenv("LANEWISE_CACHE");
  set_path("HOME", ".");
  setenv("XDG_CACHE_HOME", "relative/paths/are/ignored", 1);
  for (int i = 0; i < 3; i++) {
    if (i == 1) set_path("XDG_CACHE_HOME", "shared/caches");
    if (i == 2) set_path("LANEWISE_CACHE", "own");
    set_ours(0.5, 0.5, 0.5);
    assert_true(times(ON));
    assert_int_equal(cached_files(places[i], NULL), 1);
  }
}

typedef struct loader {
  pthread_t thread;
  lw_context *context;
  const lw_graph *graph;
  lw_model *model;
} loader;

static void *load_on_thread(void *user) {
  loader *l = user;
  (void)lw_model_create(l->context, l->graph, NULL, &l->model, NULL);
  return NULL;
}

static void threads_that_load_together_time_once(void **state) {
  (void)state;
  set_ours(0.5, 0.5, 0.5);
  lw_probe probe;
  loader loaders[4];
  SUCCEEDS(lw_probe_create(LW_KIND_DEPTHWISE, 1, &probe, &sketch_error));
  for (loader *l = loaders; l < loaders + 4; l++) {
    *l = (loader){.graph = probe.graph};
    SUCCEEDS(lw_context_create(ON " threads=2", &l->context, &sketch_error));
    assert_int_equal(pthread_create(&l->thread, NULL, load_on_thread, l), 0);
  }
  for (loader *l = loaders; l < loaders + 4; l++) {
    pthread_join(l->thread, NULL);
    assert_string_equal(fake_layer(l->model).engine, "xnnpack");
    lw_model_destroy(l->model);
    lw_context_destroy(l->context);
  }
  assert_int_equal(fake.readings, 2 * LW_PROBE_SIZES * 6);
  lw_probe_free(&probe);
}

// They are forked as if another thread were timing, and then race for the one file.
static void forked_children_time_for_themselves(void **state) {
  (void)state;
  set_ours(0.5, 0.5, 0.5);
  expect_description(ON, "");
  pid_t children[4];
  lw_spinlock_lock(&lw_process_tuner.lock);
  for (int i = 0; i < 4; i++) {
    if ((children[i] = fork()) != 0) continue;
    alarm(300);
    _exit(strcmp(fake_layer(fake_load(LW_KIND_DEPTHWISE, ON)).engine, "xnnpack") != 0);
  }
  lw_spinlock_unlock(&lw_process_tuner.lock);
  for (int i = 0, status; i < 4; i++)
    assert_true(waitpid(children[i], &status, 0) == children[i] && status == 0);
  assert_int_equal(cached_files(".", NULL), 1);
  assert_false(times(ON));
}

int main(void) {
  const struct CMUnitTest tests[] = {
      FAKE_TEST(the_faster_engine_gets_each_kind),
      FAKE_TEST(the_default_stays_without_a_clear_win),
      FAKE_TEST(the_default_stays_if_timings_are_unsteady_or_slow),
      FAKE_TEST(speed_never_costs_accuracy),
      FAKE_TEST(each_pin_holds_and_gives_the_fallbacks_answers),
      FAKE_TEST(pins_are_checked_and_apply_to_targets),
      FAKE_TEST(nothing_is_timed_that_is_not_needed),
      FAKE_TEST(by_default_only_unmeasured_cpus_are_timed),
      FAKE_TEST(the_cache_serves_the_same_threads_and_features),
      FAKE_TEST(a_damaged_file_is_timed_again_and_replaced),
      FAKE_TEST(a_cache_that_cannot_be_written_is_no_error),
      FAKE_TEST(the_cache_is_where_the_environment_says),
      FAKE_TEST(threads_that_load_together_time_once),
      FAKE_TEST(forked_children_time_for_themselves),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
