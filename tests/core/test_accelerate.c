// Models whose GEMMs go to Accelerate, or to OpenBLAS in its place, from two real threads.
#include "base/machine.h"
#include "tests/core/trial.h"

#include <stdlib.h>

#define NONE LW_NO_VALUE

static void need_accelerate(void) {
  lw_cpu cpu;
  assert_int_equal(lw_machine_detect(&cpu, NULL), LW_OK);
  if (!lw_cpu_has(&cpu, LW_CPU_ACCELERATE) || !lw_cpu_uses_vectors(&cpu)) skip();
}

// Dimension "a" gives a call that is too small for Accelerate, between two that are not.
static void check(trial *t, lw_value output, const char *op, int64_t large) {
  trial_output(t, output);
  trial_load(t, "isa=-sme");
  const char *kernel = trial_info(t, op).kernel;
  assert_true(strstr(kernel, ".accelerate") || strstr(kernel, ".openblas"));
  for (int call = 0; call < 3; call++) {
    t->sizes[0] = call == 1 ? 1 : large + call;
    trial_fill(t, 1);
    trial_compare(t, 1e-5, 1e-5);
  }
  trial_end(t);
}

static void a_linear_layer_with_its_epilogue(void **state) {
  (void)state;
  need_accelerate();
  trial t = trial_begin(1);
  const lw_value x = trial_input(&t, LW_F32, "a,70");
  const lw_value weight = trial_constant(&t, LW_F32, -0.2, 0.2, "300,70");
  const lw_value y =
      trial_node(&t, "linear", x, weight, trial_constant(&t, LW_F32, -1, 1, "300"), " ");
  check(&t, trial_node(&t, "unary", y, NONE, NONE, "fn=tanh"), "linear", 260);
}

static void a_matmul(void **state) {
  (void)state;
  need_accelerate();
  trial t = trial_begin(1);
  const lw_value x = trial_input(&t, LW_F32, "3,a,40"), y = trial_input(&t, LW_F32, "3,40,420");
  check(&t, trial_node(&t, "matmul", x, y, NONE, " "), "matmul", 50);
}

static void a_convolution(void **state) {
  (void)state;
  need_accelerate();
  trial t = trial_begin(1);
  const lw_value x = trial_input(&t, LW_F32, "a,5,6,48");
  const lw_value weight = trial_constant(&t, LW_F32, -0.1, 0.1, "40,3,3,48");
  check(&t, trial_node(&t, "conv", x, weight, NONE, "before=1,1 after=1,1"), "conv", 7);
}

int main(void) {
  if (setenv("LW_BLAS_STAND_IN", "libopenblas.so.0", 0) != 0) return 1;
  const struct CMUnitTest tests[] = {cmocka_unit_test(a_linear_layer_with_its_epilogue),
                                     cmocka_unit_test(a_matmul), cmocka_unit_test(a_convolution)};
  return cmocka_run_group_tests(tests, NULL, NULL);
}
