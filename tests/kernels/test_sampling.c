// The kernels that read where data says, against the fallback: grid_sample and embedding_bag.
#include "fallback/bags.h"
#include "simd/reduce/bags.h"
#include "simd/sample/grid.h"
#include "tests/kernels/harness.h"

static void check_grid(lw_dtype dtype, int32_t rank, int64_t channels, lw_attrs attrs) {
  enum { POINTS = 150 };
  const lw_grid_kernels *kernels = lw_grid_kernels_for(test_cpu());
  assert_kernel_name(kernels->name, "grid");
  const bool flat = rank == 2;
  const lw_tensor x =
      flat ? GUARDED_TENSOR(dtype, 1, 4, 5, channels) : GUARDED_TENSOR(dtype, 1, 3, 4, 5, channels);
  const lw_tensor grid =
      flat ? GUARDED_TENSOR(dtype, 1, 1, POINTS, 2) : GUARDED_TENSOR(dtype, 1, 1, 1, POINTS, 3);
  const lw_tensor expected = flat ? GUARDED_TENSOR(dtype, 1, 1, POINTS, channels)
                                  : GUARDED_TENSOR(dtype, 1, 1, 1, POINTS, channels);
  fill_uniform(x.data, dtype, lw_tensor_count(&x), -1, 1);
  fill_uniform(grid.data, dtype, lw_tensor_count(&grid), -2, 2);
  static const float specials[] = {NAN, INFINITY, -INFINITY, 6e4f, -1, 1};
  for (size_t i = 0; i < LW_COUNT_OF(specials); i++)
    lw_store_f32(grid.data, dtype, 7 * i, specials[i]);
  const lw_call call = {LW_OP_GRID_SAMPLE, &attrs, (const lw_tensor *[]){&x, &grid}, 2,
                        .outputs = (const lw_tensor *[]){&expected}};
  assert_int_equal(lw_fallback_evaluate(&call, NULL), LW_OK);
  const size_t pixel_bytes = channels * lw_dtype_size(dtype);
  const lw_sampling job = {dtype,
                           dtype,
                           attrs.fn,
                           (int32_t)attrs.grid.padding,
                           rank,
                           attrs.grid.align_corners,
                           attrs.grid.in_pixels,
                           {5, 4, 3},
                           channels,
                           {channels, 5 * channels, 20 * channels},
                           x.data,
                           grid.data,
                           memset(guarded(pixel_bytes), 0, pixel_bytes),
                           .summed = 1,
                           .results = POINTS,
                           .out = guarded(POINTS * pixel_bytes)};
  kernels->sample(&job);
  for (ptrdiff_t i = 0; i < POINTS * channels; i++) {
    // The reference has been rounded too, and may lie one place away.
    const double y = lw_load_f32(expected.data, dtype, i);
    assert_element(job.out, dtype, i, y, 1e-6 + (dtype == LW_F32 ? 0 : 0x1p-7 * fabs(y)),
                   "function %d, padding %d, %d channels", attrs.fn, job.padding, (int)channels);
  }
  release_guarded();
}

static void samples_match_the_fallback(void **state) {
  (void)state;
  static const int64_t channels[] = {1, 3, 5, 16, 37};
  for (int i = 0; i < 270; i++) {
    const lw_attrs attrs = {.fn = i % 3, .grid = {i / 3 % 3, i % 2, i % 7 == 0}};
    const int32_t rank = 2 + i / 9 % 2;
    if (lw_grid_has_kernel(rank, attrs.fn))
      check_grid(float_dtypes[i / 18 % 3], rank, channels[i / 54], attrs);
  }
}

static void set_index(const lw_tensor *indices, int i, int32_t index) {
  if (indices->dtype == LW_I64)
    ((int64_t *)indices->data)[i] = index;
  else
    ((int32_t *)indices->data)[i] = index;
}

static void check_bags(lw_dtype dtype, int32_t fn, int64_t width, bool is_plain, bool is_weighted) {
  enum { ROWS = 9, COUNT = 30, BAGS = 4 };
  const lw_bags_kernels *kernels = lw_bags_kernels_for(test_cpu());
  assert_kernel_name(kernels->name, "bags");
  const lw_tensor table = GUARDED_TENSOR(dtype, ROWS, width),
                  weights = GUARDED_TENSOR(dtype, COUNT);
  const lw_tensor indices = GUARDED_TENSOR(is_plain ? LW_I64 : LW_I32, COUNT),
                  offsets = GUARDED_TENSOR(LW_I64, BAGS);
  const lw_tensor expected = GUARDED_TENSOR(dtype, BAGS, width),
                  out = GUARDED_TENSOR(dtype, BAGS, width);
  fill_uniform(table.data, dtype, lw_tensor_count(&table), -1, 1);
  fill_uniform(weights.data, dtype, COUNT, -1, 1);
  for (int i = 0; i < COUNT; i++) set_index(&indices, i, random_between(0, ROWS - 1));
  memcpy(offsets.data, (int64_t[]){0, 1, 1, 12}, lw_tensor_bytes(&offsets));
  const lw_call call = {LW_OP_EMBEDDING_BAG,
                        &(lw_attrs){.fn = fn, .bag.padding = is_plain ? -1 : 2},
                        (const lw_tensor *[]){&table, &indices, &offsets, &weights},
                        is_weighted ? 4 : 3, .outputs = (const lw_tensor *[]){&expected}};
  assert_int_equal(lw_fallback_evaluate(&call, NULL), LW_OK);
  lw_bags bags = lw_bags_of(&call);
  bags.out = &out;
  assert_true(kernels->reduce(&bags, 0, BAGS));
  assert_memory_equal(out.data, expected.data, lw_tensor_bytes(&out));
  for (int i = 0; i < 2; i++) {
    set_index(&indices, COUNT - 1, i ? ROWS : -1);
    assert_false(kernels->reduce(&bags, 0, BAGS));
  }
  release_guarded();
}

static void bags_match_the_fallback(void **state) {
  (void)state;
  static const int64_t widths[] = {1, 16, 37, 245};
  for (int i = 0; i < 72; i++) {
    const lw_dtype dtype = float_dtypes[i % 3];
    const int32_t fn = i / 3 % 3;
    check_bags(dtype, fn, widths[i / 9 % 4], i / 36, false);
    if (fn == LW_BAG_SUM) check_bags(dtype, fn, widths[i / 9 % 4], i / 36, true);
  }
}

int main(void) {
  const struct CMUnitTest tests[] = {cmocka_unit_test(samples_match_the_fallback),
                                     cmocka_unit_test(bags_match_the_fallback)};
  return RUN_KERNEL_TESTS(tests, grid);
}
