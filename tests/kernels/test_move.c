#include <stdlib.h>

#include "simd/convert/move.h"
#include "tests/kernels/harness.h"

static void check(size_t size, ptrdiff_t rows, ptrdiff_t columns, ptrdiff_t row_stride,
                  ptrdiff_t column_stride, ptrdiff_t gap) {
  const lw_move_kernels *kernels = lw_move_kernels_for(test_cpu());
  assert_kernel_name(kernels->name, "move");
  const ptrdiff_t reach = (columns - 1) * labs(column_stride),
                  first = column_stride < 0 ? reach : 0;
  const size_t bytes = ((rows - 1) * row_stride + reach + 1) * size;
  uint8_t *from = guarded(bytes), *to = guarded((rows * (columns + gap) - gap) * size);
  for (size_t i = 0; i < bytes; i++) from[i] = (uint8_t)random_bits();
  kernels->move(&(lw_movement){from + first * size, to, row_stride, column_stride, columns + gap,
                               rows, columns, size});
  for (ptrdiff_t row = 0; row < rows; row++) {
    const uint8_t *line = to + row * (columns + gap) * size;
    for (ptrdiff_t column = 0; column < columns; column++)
      assert_memory_equal(line + column * size,
                          from + (first + row * row_stride + column * column_stride) * size, size);
    if (gap && row + 1 < rows) assert_int_equal(line[columns * size], 0xFF);
  }
  release_guarded();
}

static void moves_every_bit(void **state) {
  (void)state;
  static const ptrdiff_t lengths[] = {1, 2, 3, 7, 16, 33, 64, 131};
  for (size_t size = 1; size <= 8; size *= 2) {
    for (size_t i = 0; i < LW_COUNT_OF(lengths); i++) {
      for (ptrdiff_t stride = -2; stride <= 5; stride++) check(size, 2, lengths[i], 9, stride, 1);
      for (ptrdiff_t planes = 2; planes <= 5; planes++)
        check(size, planes, lengths[i], 1, planes, 1);
      for (ptrdiff_t gap = 0; gap < 2; gap++) check(size, 77, lengths[i], 0, 1, gap);
      for (ptrdiff_t planes = 2; planes <= 5; planes++) check(size, lengths[i], planes, 1, 140, 0);
    }
  }
}

int main(void) {
  const struct CMUnitTest tests[] = {cmocka_unit_test(moves_every_bit)};
  return RUN_KERNEL_TESTS(tests, move);
}
