// Whether timing at load keeps a matrix tier.
#include <stdlib.h>

#include "backend/model.h"
#include "tests/core/fake_timing.h"

static const char all_off[] = "tuning=float_matrix:off,bf16_matrix:off,static_matrix:off,"
                              "int8_matrix:off,grouped_matrix:off";

// The kernel of our own that runs the kind's layer. It lasts until the next call but one.
static const char *kernel_of(lw_layer_kind kind, const char *options, const char *words) {
  static char names[2][64];
  static int turn;
  char all[256], *name = names[turn ^= 1];
  (void)snprintf(all, sizeof all, "engines=simd,fallback %s", options);
  lw_model *model = fake_load(kind, all);
  if (!strstr(fake_layer(model).reason, words)) fail_msg("%s", fake_layer(model).reason);
  (void)snprintf(name, sizeof names[0], "%s", fake_layer(model).kernel);
  lw_model_destroy(model);
  return name;
}

static bool has_matrix_tier(lw_layer_kind kind) {
  return strcmp(kernel_of(kind, "tuning=off", ""), kernel_of(kind, all_off, "")) != 0;
}

// An emulator runs int8 the fastest.
static lw_layer_kind some_matrix_kind(void) {
  if (has_matrix_tier(LW_KIND_STATIC)) return LW_KIND_STATIC;
  for (lw_layer_kind kind = 0; kind < LW_KIND_CONV; kind++)
    if (has_matrix_tier(kind)) return kind;
  skip();
  return LW_NO_KIND;
}

static void set_matrix(double speedup) {
  fake_forget();
  memcpy(fake.matrix, (double[]){1, speedup, speedup}, sizeof fake.matrix);
}

static void a_matrix_tier_goes_only_if_it_clearly_loses(void **state) {
  (void)state;
  const lw_layer_kind kind = some_matrix_kind();
  set_matrix(0.9);
  assert_string_equal(
      kernel_of(kind, "tuning=on", "_matrix:default (timed: the matrix tier is 0.90"),
      kernel_of(kind, "tuning=off", ""));
  // On 16 and 128 rows.
  assert_int_equal(fake.readings, 2 * 2 * 6);
  set_matrix(0.5);
  assert_string_equal(kernel_of(kind, "tuning=on", "_matrix:off (timed: the matrix tier is 0.50"),
                      kernel_of(kind, all_off, "_matrix:off (pinned)"));

  // XNNPACK then meets our vector kernels, and not the slower matrix tier.
  if (lw_lossy_engine(kind) != LW_VIEW) return;
  memcpy(fake.ours, (double[]){1.5, 1.5, 1.5}, sizeof fake.ours);
  fake_expect(kind, "tuning=on", "simd", ":simd (timed: our kernels are 1.50 times");
}

static void a_pin_withholds_one_family(void **state) {
  (void)state;
  assert_string_equal(kernel_of(LW_KIND_F32, "target=apple-m4 tuning=float_matrix:off", ""),
                      "linear.f32.gemm.neon");
  assert_string_equal(kernel_of(LW_KIND_F32, "target=apple-m4 tuning=int8_matrix:off", ""),
                      kernel_of(LW_KIND_F32, "target=apple-m4", ""));
}

int main(void) {
  (void)setenv("LW_BLAS_STAND_IN", "libopenblas.so.0", 0); // for Accelerate, if it is installed
  const struct CMUnitTest tests[] = {FAKE_TEST(a_matrix_tier_goes_only_if_it_clearly_loses),
                                     FAKE_TEST(a_pin_withholds_one_family)};
  return cmocka_run_group_tests(tests, NULL, NULL);
}
