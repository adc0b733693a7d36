#include "simd/reduce/window.h"
#include "tests/kernels/harness.h"

enum { SIDE = 5, PIXELS = 3 };

static lw_window_side random_side(lw_window_mode mode, ptrdiff_t stride) {
  lw_window_side side = {.count = (size_t)random_between(1, 3)};
  if (mode == LW_WINDOW_BLEND) {
    for (size_t i = 0; i < side.count; i++) {
      side.blend.offsets[i] = random_between(0, SIDE - 1) * stride;
      side.blend.weights[i] = (float)random_between(-2, 2);
    }
  } else {
    const int step = random_between(1, 2);
    side.pool.first = random_between(0, SIDE - 1 - step * ((int)side.count - 1)) * stride;
    side.pool.spacing = step * stride;
    side.pool.divisor = (float)random_between(1, 3);
  }
  return side;
}

static double expected_at(const lw_window_line *line, size_t pixel, size_t channel) {
  const lw_window_side *sides[] = {line->depth, line->height, &line->widths[pixel]};
  const bool blends = line->mode == LW_WINDOW_BLEND;
  double sum = 0, maximum = -INFINITY;
  for (size_t tap = 0; tap < sides[0]->count * sides[1]->count * sides[2]->count; tap++) {
    ptrdiff_t at = (ptrdiff_t)channel;
    double weight = 1;
    for (size_t axis = 0, rest = tap; axis < 3; rest /= sides[axis++]->count) {
      const lw_window_side *side = sides[axis];
      const ptrdiff_t i = (ptrdiff_t)(rest % side->count);
      at += blends ? side->blend.offsets[i] : side->pool.first + i * side->pool.spacing;
      weight *= blends ? side->blend.weights[i] : 1.0 / side->pool.divisor;
    }
    const double x = lw_load_f32(line->image, line->dtype, at);
    sum += weight * x;
    if (x > maximum || isnan(x)) maximum = x;
  }
  return line->mode == LW_WINDOW_MAX ? maximum : sum;
}

static void check(const lw_window_kernels *kernels, lw_window_mode mode, lw_dtype dtype,
                  ptrdiff_t channels) {
  const lw_tensor x = GUARDED_TENSOR(dtype, SIDE, SIDE, SIDE, channels);
  const int count = (int)lw_tensor_count(&x);
  fill_integers(x.data, dtype, count, -9, 3);
  for (int i = 0; i < count / 50; i++)
    lw_store_f32(x.data, dtype, random_between(0, count - 1), NAN);
  lw_window_side sides[2 + PIXELS];
  for (int i = 0; i < 2 + PIXELS; i++) sides[i] = random_side(mode, x.strides[LW_MIN(i, 2)]);
  const lw_window_line line = {mode,
                               dtype,
                               x.data,
                               GUARDED_TENSOR(dtype, PIXELS, channels).data,
                               PIXELS,
                               channels,
                               sides,
                               sides + 1,
                               .widths = sides + 2};
  kernels->gather(&line);
  for (ptrdiff_t i = 0; i < PIXELS * channels; i++) {
    const double y = expected_at(&line, i / channels, i % channels);
    assert_element(line.out, dtype, i, y, mode == LW_WINDOW_AVERAGE ? 1e-12 : 0,
                   "mode %d, %td channels", mode, channels);
  }
  release_guarded();
}

static void windows_match_float64(void **state) {
  (void)state;
  static const ptrdiff_t channels[] = {1, 3, 4, 8, 13, 16, 24, 32, 64, 70};
  const lw_window_kernels *kernels = lw_window_kernels_for(test_cpu());
  assert_kernel_name(kernels->name, "window");
  for (size_t i = 0; i < 9 * LW_COUNT_OF(channels); i++)
    check(kernels, i % 3, float_dtypes[i / 3 % 3], channels[i / 9]);
}

int main(void) {
  const struct CMUnitTest tests[] = {cmocka_unit_test(windows_match_float64)};
  return RUN_KERNEL_TESTS(tests, window);
}
