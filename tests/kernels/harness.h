// What the kernel tests share: a run for each tier, guarded buffers, data and checks.
#ifndef LW_TESTS_KERNELS_HARNESS_H
#define LW_TESTS_KERNELS_HARNESS_H

#include <math.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "base/cpu.h"
#include "base/tensor.h"
#include "tests/kernels/serial_pool.h"

// Runs an array of cmocka_unit_test for each tier that has the family, and reports those that this
// CPU lacks as skipped. Each test runs twice: with its buffers ending at a guard page, then
// starting at one.
#define RUN_KERNEL_TESTS(tests, family)                                                            \
  run_kernel_tests(tests, LW_COUNT_OF(tests), lw_##family##_tier)
int run_kernel_tests(const struct CMUnitTest *tests, size_t count,
                     const char *(*tier_for)(const lw_cpu *cpu));

// Whether this machine has the features, or this build emulates them.
bool can_run(lw_features features);

// Before the first test: lets OpenBLAS, if it is installed, stand in for Accelerate.
void ask_for_openblas(void);

// The CPU that the running test should choose kernels for: it has just its tier's features.
const lw_cpu *test_cpu(void);

// Fails unless `name` is `family`, an underscore, and the tier under test.
void assert_kernel_name(const char *name, const char *family);

// Bytes of 0xFF, which is NaN in every float type, against an unreadable page. They last until
// release_guarded or the end of the test, when a write beyond their other end is caught too.
void *guarded(size_t bytes);
void release_guarded(void);

// A dense tensor in guarded memory: GUARDED_TENSOR(LW_F16, rows, columns).
#define GUARDED_TENSOR(dtype, ...)                                                                 \
  guarded_tensor(dtype, LW_COUNT_OF(((int64_t[]){__VA_ARGS__})), (int64_t[]){__VA_ARGS__})
lw_tensor guarded_tensor(lw_dtype dtype, int32_t rank, const int64_t *dims);

extern const lw_dtype float_dtypes[3];
#define FOR_EACH_FLOAT(dtype)                                                                      \
  for (lw_dtype dtype = 0; (int)(dtype) < LW_DTYPE_COUNT; (dtype)++)                               \
    if (lw_computes_in_f32(dtype))

// Every test starts from the same seed.
uint32_t random_bits(void);
int32_t random_between(int32_t low, int32_t high); // both included
float random_uniform(float low, float high);
// These fill arrays of fp32, fp16 or bf16.
void fill_uniform(void *data, lw_dtype dtype, size_t count, float low, float high);
void fill_integers(void *data, lw_dtype dtype, size_t count, int32_t low, int32_t high);

// Fails unless element `index` is what rounding to `dtype` makes of some number within `tolerance`
// of `expected`. NaN matches only NaN. The message names the case.
__attribute__((format(printf, 6, 7))) void assert_element(const void *data, lw_dtype dtype,
                                                          size_t index, double expected,
                                                          double tolerance, const char *format,
                                                          ...);

#endif
