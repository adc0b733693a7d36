#include "simd/gemm/epilogue.h"
#include "tests/kernels/harness.h"

static const lw_activation activations[] = {{LW_UNARY_CLAMP, -INFINITY, INFINITY},
                                            {LW_UNARY_CLAMP, 0, 6},
                                            {.fn = LW_UNARY_GELU},
                                            {.fn = LW_UNARY_GELU_TANH},
                                            {.fn = LW_UNARY_SILU},
                                            {.fn = LW_UNARY_SIGMOID},
                                            {.fn = LW_UNARY_TANH},
                                            {.fn = LW_UNARY_HARDSWISH},
                                            {.fn = LW_UNARY_HARDSIGMOID},
                                            {LW_UNARY_LEAKY_RELU, 0.25f, 0}};

static double activate(lw_activation a, double x) {
  if (isnan(x)) return x;
  const double ramp = fmin(fmax(x + 3, 0), 6) / 6;
  if (a.fn == LW_UNARY_GELU) return x * erfc(-x / sqrt(2)) / 2;
  if (a.fn == LW_UNARY_GELU_TANH)
    return x * (1 + tanh(sqrt(2 / M_PI) * (x + 0.044715 * x * x * x))) / 2;
  if (a.fn == LW_UNARY_SILU) return x / (1 + exp(-x));
  if (a.fn == LW_UNARY_SIGMOID) return 1 / (1 + exp(-x));
  if (a.fn == LW_UNARY_TANH) return tanh(x);
  if (a.fn == LW_UNARY_HARDSWISH) return x * ramp;
  if (a.fn == LW_UNARY_HARDSIGMOID) return ramp;
  if (a.fn == LW_UNARY_LEAKY_RELU) return x > 0 ? x : x * a.alpha;
  return fmin(fmax(x, a.alpha), a.beta);
}

static void *random_array(lw_dtype dtype, size_t count) {
  void *data = guarded(lw_dtype_bytes(dtype, count));
  fill_uniform(data, dtype, count, -2, 2);
  return data;
}

static lw_by_column random_numbers(size_t columns) {
  const lw_dtype dtype = float_dtypes[random_bits() % 3];
  const uint32_t kind = random_bits() % 4;
  return (lw_by_column){kind ? random_array(dtype, kind == 1 ? 1 : columns) : NULL, dtype,
                        kind == 1};
}

static double number_at(const lw_by_column *numbers, size_t column, double absent) {
  if (!numbers->data) return absent;
  return lw_load_f32(numbers->data, numbers->dtype, numbers->uniform ? 0 : column);
}

static double expected(const lw_epilogue *e, double sum, size_t column, size_t at) {
  const double other = lw_load_f32(e->operand, e->dtype, at);
  double x = (sum + number_at(&e->bias, column, 0)) * number_at(&e->scale, column, 1) +
             number_at(&e->shift, column, 0);
  x = activate(e->activation, e->combine == LW_ADD_BEFORE ? x + other : x);
  if (e->combine == LW_ADD_AFTER) return x + other;
  return e->combine == LW_MULTIPLY_AFTER ? x * other : x;
}

// The rows are stored in reverse, and the first columns are left alone.
static void check(lw_dtype dtype, lw_activation activation, lw_combine combine, size_t columns) {
  enum { ROWS = 3, FIRST = 2 };
  const size_t width = FIRST + columns;
  const lw_epilogue e = {random_numbers(width),
                         random_numbers(width),
                         random_numbers(width),
                         activation,
                         combine,
                         random_array(dtype, ROWS * width),
                         guarded(lw_dtype_bytes(dtype, ROWS * width)),
                         .dtype = dtype};
  const ptrdiff_t offsets[ROWS] = {2 * width, width, 0};
  float *acc = random_array(LW_F32, ROWS * columns);
  acc[random_bits() % (ROWS * columns)] = NAN;
  lw_epilogue_kernels_for(test_cpu())
      ->finish(&e, &(lw_accumulators){acc, columns, offsets, ROWS, FIRST, columns});
  for (size_t row = 0; row < ROWS; row++) {
    for (size_t c = 0; c < width; c++) {
      const size_t at = offsets[row] + c;
      const double value = c < FIRST ? NAN : expected(&e, acc[row * columns + c - FIRST], c, at);
      assert_element(e.output, dtype, at, value, 5e-6, "function %d, combination %d, %zu columns",
                     activation.fn, combine, columns);
    }
  }
  release_guarded();
}

static void every_combination_matches_float64(void **state) {
  (void)state;
  assert_kernel_name(lw_epilogue_kernels_for(test_cpu())->name, "epilogue");
  FOR_EACH_FLOAT (dtype) {
    for (size_t i = 0; i < LW_COUNT_OF(activations); i++) {
      assert_true(lw_is_activation(activations[i].fn));
      for (lw_combine combine = LW_NO_OPERAND; combine <= LW_MULTIPLY_AFTER; combine++) {
        check(dtype, activations[i], combine, random_between(1, 32));
        check(dtype, activations[i], combine, random_between(33, 100));
      }
    }
  }
}

int main(void) {
  const struct CMUnitTest tests[] = {cmocka_unit_test(every_combination_matches_float64)};
  return RUN_KERNEL_TESTS(tests, epilogue);
}
