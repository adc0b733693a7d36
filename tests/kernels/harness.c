#include "tests/kernels/harness.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/machine.h"

const lw_dtype float_dtypes[3] = {LW_F32, LW_F16, LW_BF16};

typedef struct tier {
  const char *name;
  lw_features needs;
} tier;

#define LW_TIER(name, architecture, needs, folders, flags) {#name, needs},
static const tier tiers[] = {
#include "simd/tiers.def"
};

typedef struct mapping {
  struct mapping *next;
  unsigned char *usable, *data;
  size_t usable_bytes, bytes;
} mapping;

static struct {
  const tier *tier;
  lw_features runnable;
  lw_cpu cpu;
  bool guard_start, lacked_a_feature;
  mapping *mappings;
  uint64_t random;
} current;

bool can_run(lw_features features) {
  const bool lacks = features & ~current.runnable;
  current.lacked_a_feature |= lacks;
  return !lacks;
}

void ask_for_openblas(void) { (void)setenv("LW_BLAS_STAND_IN", "libopenblas.so.0", 0); }

static void run_both_ways(void **state) {
  const struct CMUnitTest *test = *state;
  if (!can_run(current.tier->needs)) skip();
  for (int pass = 0; pass < 2; pass++) {
    current.guard_start = pass == 1;
    current.random = 1;
    void *own_state = test->initial_state;
    test->test_func(&own_state);
    release_guarded();
  }
}

static int run_tier(const tier *v, const struct CMUnitTest *tests, size_t count) {
  current.tier = v;
  struct CMUnitTest wrapped[count];
  char names[count][128];
  for (size_t i = 0; i < count; i++) {
    snprintf(names[i], sizeof names[i], "%s/%s", tests[i].name, v->name);
    wrapped[i] = (struct CMUnitTest){
        .name = names[i], .test_func = run_both_ways, .initial_state = (void *)&tests[i]};
  }
  return cmocka_run_group_tests_name(v->name, wrapped, NULL, NULL);
}

// One emulated CPU need not repeat what another ran in full. If PASSED_TIERS names a folder, each
// such run leaves a file there.
static int run_tier_once(const tier *t, const struct CMUnitTest *tests, size_t count, int call) {
  char path[4096] = "";
#ifdef __linux__
  const char *folder = getenv("PASSED_TIERS");
  if (folder)
    snprintf(path, sizeof path, "%s/%s.%d.%s", folder, program_invocation_short_name, call,
             t->name);
#else
  (void)call;
#endif
  if (access(path, F_OK) == 0) return 0;
  current.lacked_a_feature = false;
  const int failures = run_tier(t, tests, count);
  if (*path && !failures && !current.lacked_a_feature) close(creat(path, 0644));
  return failures;
}

int run_kernel_tests(const struct CMUnitTest *tests, size_t count,
                     const char *(*tier_for)(const lw_cpu *cpu)) {
  lw_cpu machine;
  if (lw_machine_detect(&machine, NULL) != LW_OK) return 1;
  current.runnable = machine.has & ~lw_machine_request(machine.has);
  static int calls;
  calls++;
  int failures = 0;
  for (const tier *t = tiers; t < tiers + LW_COUNT_OF(tiers); t++) {
    current.cpu = (lw_cpu){t->needs,  t->needs, LW_OTHER_VENDOR,  32 << 10,
                           512 << 10, 2 << 20,  .matrix_units = 1};
    const char *chosen = tier_for(&current.cpu);
    if (lw_cpu_is_arm(&current.cpu) != lw_cpu_is_arm(&machine)) continue;
#ifdef LW_SIMDE
    if (t->needs == LW_CPU_AVX2) continue; // which is not emulated
#endif
    if (chosen && strcmp(chosen, t->name) == 0) failures += run_tier_once(t, tests, count, calls);
  }
  return failures != 0;
}

const lw_cpu *test_cpu(void) { return &current.cpu; }

void assert_kernel_name(const char *name, const char *family) {
  char expected[128];
  snprintf(expected, sizeof expected, "%s_%s", family, current.tier->name);
  assert_string_equal(name, expected);
}

static size_t page_bytes(void) { return (size_t)sysconf(_SC_PAGESIZE); }

void *guarded(size_t bytes) {
  const size_t page = page_bytes(), usable = lw_round_up(bytes + 1, page);
  unsigned char *base =
      mmap(NULL, usable + 2 * page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  assert_ptr_not_equal(base, MAP_FAILED);
  assert_int_equal(mprotect(base + page, usable, PROT_READ | PROT_WRITE), 0);
  memset(base + page, 0xFF, usable);
  mapping *added = malloc(sizeof *added);
  assert_non_null(added);
  unsigned char *data = base + page + (current.guard_start ? 0 : usable - bytes);
  *added = (mapping){current.mappings, base + page, data, usable, bytes};
  current.mappings = added;
  return data;
}

static bool untouched(const unsigned char *bytes, size_t count) {
  return count == 0 || (bytes[0] == 0xFF && memcmp(bytes, bytes + 1, count - 1) == 0);
}

void release_guarded(void) {
  while (current.mappings) {
    const mapping m = *current.mappings;
    free(current.mappings);
    current.mappings = m.next;
    const bool clean =
        untouched(m.data == m.usable ? m.data + m.bytes : m.usable, m.usable_bytes - m.bytes);
    munmap(m.usable - page_bytes(), m.usable_bytes + 2 * page_bytes());
    if (!clean) fail_msg("something wrote outside a buffer of %zu bytes", m.bytes);
  }
}

lw_tensor guarded_tensor(lw_dtype dtype, int32_t rank, const int64_t *dims) {
  lw_tensor tensor = {.dtype = dtype, .rank = rank};
  for (int32_t axis = 0; axis < rank; axis++) tensor.dims[axis] = dims[axis];
  lw_tensor_make_dense(&tensor);
  tensor.data = guarded(lw_tensor_bytes(&tensor));
  return tensor;
}

// The high half of Knuth's 64-bit linear congruential generator.
uint32_t random_bits(void) {
  current.random = current.random * 6364136223846793005U + 1442695040888963407U;
  return (uint32_t)(current.random >> 32);
}

int32_t random_between(int32_t low, int32_t high) {
  return (int32_t)(low + (int64_t)(random_bits() * (uint64_t)((int64_t)high - low + 1) >> 32));
}

float random_uniform(float low, float high) {
  return low + (high - low) * ((float)(random_bits() >> 8) * 0x1p-24f);
}

void fill_uniform(void *data, lw_dtype dtype, size_t count, float low, float high) {
  for (size_t i = 0; i < count; i++) lw_store_f32(data, dtype, i, random_uniform(low, high));
}

void fill_integers(void *data, lw_dtype dtype, size_t count, int32_t low, int32_t high) {
  for (size_t i = 0; i < count; i++) lw_store_f32(data, dtype, i, (float)random_between(low, high));
}

static float rounded(double value, lw_dtype dtype) {
  if (dtype == LW_F32) return (float)value;
  uint16_t half;
  lw_store_f32(&half, dtype, 0, (float)value);
  return lw_load_f32(&half, dtype, 0);
}

void assert_element(const void *data, lw_dtype dtype, size_t index, double expected,
                    double tolerance, const char *format, ...) {
  const float actual = lw_load_f32(data, dtype, index);
  if (!isfinite(expected)) tolerance = 0;
  if (isnan(expected) ? isnan(actual)
                      : actual >= rounded(expected - tolerance, dtype) &&
                            actual <= rounded(expected + tolerance, dtype))
    return;
  char name[256];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(name, sizeof name, format, arguments);
  va_end(arguments);
  fail_msg("%s, %s: element %zu is %.9g, not %.9g within %.3g", name, lw_dtype_name(dtype), index,
           actual, expected, tolerance);
}
