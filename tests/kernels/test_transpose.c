#include "simd/convert/transpose.h"
#include "tests/kernels/harness.h"

static void check(const lw_transpose_kernels *kernels, size_t size, size_t rows, size_t columns) {
  const size_t from_stride = columns + 3, to_stride = rows + 1;
  const size_t from_bytes = ((rows - 1) * from_stride + columns) * size;
  uint8_t *from = guarded(from_bytes), *to = guarded(((columns - 1) * to_stride + rows) * size);
  for (size_t i = 0; i < from_bytes; i++) from[i] = (uint8_t)random_bits();
  kernels->transpose(&(lw_transposition){from, to, from_stride, to_stride, rows, columns, size});
  for (size_t column = 0; column < columns; column++) {
    for (size_t row = 0; row < rows; row++) {
      assert_memory_equal(to + (column * to_stride + row) * size,
                          from + (row * from_stride + column) * size, size);
    }
    if (column + 1 < columns) assert_int_equal(to[(column * to_stride + rows) * size], 0xFF);
  }
}

static void moves_every_bit(void **state) {
  (void)state;
  const lw_transpose_kernels *kernels = lw_transpose_kernels_for(test_cpu());
  assert_kernel_name(kernels->name, "transpose");
  for (size_t size = 1; size <= 4; size *= 2) {
    const size_t side = kernels->tile_bytes / size;
    check(kernels, size, side, side);
    check(kernels, size, side + 1, 3 * side - 1);
    check(kernels, size, 2 * side, side + 3);
  }
}

int main(void) {
  const struct CMUnitTest tests[] = {cmocka_unit_test(moves_every_bit)};
  return RUN_KERNEL_TESTS(tests, transpose);
}
