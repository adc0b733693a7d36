// int8 GEMMs on inputs whose outliers can be split off, against sums in 64-bit integers.
#include "base/attrs.h"
#include "simd/gemm/ukernels/avx2/outliers.h"
#include "tests/kernels/gemm.h"

typedef struct problem {
  size_t rows, columns, depth;
  int8_t *weights;
  float *input; // whole numbers
} problem;

static problem problem_of(size_t rows, size_t columns, size_t depth) {
  problem p = {rows, columns, depth, guarded(columns * depth), guarded(rows * depth * 4)};
  memset(p.input, 0, rows * depth * sizeof *p.input);
  return p;
}

// Most are small, and a few reach `most`.
static int32_t random_bell(int32_t most) {
  int32_t sum = 0;
  for (int i = 0; i < 8; i++) sum += random_between(-most, most);
  return sum / 8;
}

// Makes the row span exactly 255, so that its scale is one and its zero point is -128 - low.
static void set_range(const problem *p, size_t row, int32_t low) {
  float *x = p->input + row * p->depth;
  for (size_t k = 0; k < p->depth; k++) x[k] = fminf(fmaxf(x[k], (float)low), (float)(low + 255));
  const size_t at = random_bits() % p->depth;
  x[at] = (float)low;
  x[(at + 1 + random_bits() % (p->depth - 1)) % p->depth] = (float)(low + 255);
}

static const lw_attrs asymmetric = {.fn = LW_SCALE_ASYMMETRIC,
                                    .quantize = {.min = -128, .max = 127}};
static const lw_quant by_row = {LW_QUANT_DYNAMIC, LW_I8,      .row_group = 1,
                                .min = -128,      .max = 127, .choose_scale = &asymmetric};

static lw_weights pack(const problem *p) {
  const lw_quant by_column = {LW_QUANT_STATIC, LW_I8, LW_F32, .levels = 1, .row_group = 1};
  const lw_tensor values = {.data = p->weights, LW_I8}, scales = GUARDED_TENSOR(LW_F32, p->columns);
  for (size_t i = 0; i < p->columns; i++) ((float *)scales.data)[i] = ldexpf(1, (int)(i % 3));
  return packed(lw_lay_out_weights(lw_integer_kernels_for(test_cpu()), &by_row, &by_column, LW_I8,
                                   p->columns, p->depth),
                &by_row, 1, &values, &scales, NULL);
}

// A split tile rounds only once. The others add their spans as floats.
static void check_row(const problem *p, size_t row, bool split, const float *output) {
  for (size_t column = 0; column < p->columns; column++) {
    int64_t sum = 0;
    for (size_t k = 0; k < p->depth; k++)
      sum += (int64_t)p->input[row * p->depth + k] * p->weights[column * p->depth + k];
    const double scale = ldexp(1, (int)(column % 3));
    assert_element(output, LW_F32, row * p->columns + column, (double)sum * scale,
                   split ? 0 : 0x1p-7 * (double)p->depth * scale, "%zu x %zu x %zu", p->rows,
                   p->columns, p->depth);
  }
}

// Every tile from row `first_split` on must be split where that is done, and none before.
static void check(const problem *p, size_t first_split, size_t threads) {
  lw_gemm gemm = plain_gemm(p->input, LW_F32, &by_row, p->rows, pack(p));
  const lw_cpu cpu = threads > 1 ? small_cpu() : *test_cpu();
  const char *packed_a = run_gemm(&gemm, &cpu, threads);
  const lw_gemm_plan *plan = &gemm.plan;
  assert_kernel_name(plan->kernel->name, "integer");
  const bool splits = strcmp(plan->kernel->name, "integer_avx2") == 0;
  for (size_t row = 0; row < p->rows; row++) {
    const size_t mr = plan->kernel->mr, first = row / mr * mr;
    const bool split =
        splits && lw_outliers_of(&gemm, packed_a + first * plan->blocking.a_row_bytes,
                                 LW_MIN(p->rows - first, mr))
                      ->split;
    assert_int_equal(split, splits && row >= first_split);
    check_row(p, row, split, gemm.parts[0].epilogue.output);
  }
  release_guarded();
}

static problem bell_problem(size_t rows, size_t columns, size_t depth) {
  const problem p = problem_of(rows, columns, depth);
  for (size_t i = 0; i < columns * depth; i++) p.weights[i] = (int8_t)random_bell(127);
  for (size_t i = 0; i < rows * depth; i++) p.input[i] = (float)random_bell(150);
  for (size_t row = 0; row < rows; row++) set_range(&p, row, -random_between(0, 255));
  return p;
}

// Every count of rows in a tile and of panels in a call, and depths around a qblock and a batch.
static void typical_inputs_are_split(void **state) {
  (void)state;
  static const size_t shapes[][3] = {{5, 1, 144},  {6, 16, 256}, {7, 17, 257},  {8, 33, 399},
                                     {9, 64, 272}, {10, 70, 96}, {12, 9, 1405}, {270, 130, 100}};
  for (size_t i = 0; i < LW_COUNT_OF(shapes); i++) {
    const problem p = bell_problem(shapes[i][0], shapes[i][1], shapes[i][2]);
    check(&p, 0, 1 + i % 2 * 4);
  }
}

static void check_mixed_tiles(size_t threads) {
  const problem p = bell_problem(20, 70, 300);
  for (size_t row = 0; row < 12; row++) {
    fill_integers(p.input + row * p.depth, LW_F32, p.depth, -128, 127);
    set_range(&p, row, -128);
  }
  check(&p, 12, threads);
}

static void tiles_with_many_outliers_are_left_whole(void **state) {
  (void)state;
  check_mixed_tiles(1);
  check_mixed_tiles(3);
}

// Equal weights and equal inputs make the bounds tight. Each row has one qblock of `level`, in runs
// that fill a pair, a quad or all of it, on either side of each bound. With only one pair of
// weights in each qblock, the bound on a pair is the first to be met.
static void sums_at_the_bounds_do_not_overflow(void **state) {
  (void)state;
  static const int32_t weights[] = {127, -128, 64, 1};
  static const size_t runs[] = {1, 2, 4, 6, 16};
  for (size_t i = 0; i < 2 * LW_COUNT_OF(weights) * LW_COUNT_OF(runs); i++) {
    const problem p = problem_of(511, 2, 512);
    const int32_t weight = weights[i / 2 % LW_COUNT_OF(weights)];
    memset(p.weights, weight, p.depth);
    memset(p.weights + p.depth, weight < 0 ? ~weight : -weight, p.depth);
    for (size_t k = 0; i % 2 && k < p.columns * p.depth; k += LW_QBLOCK)
      memset(p.weights + k + 2, 0, LW_QBLOCK - 2);
    for (size_t row = 0; row < p.rows; row++) {
      const int32_t level = (int32_t)row - 255;
      float *x = p.input + row * p.depth;
      for (size_t k = 0; k < runs[i / 2 / LW_COUNT_OF(weights)]; k++) x[32 + k] = (float)level;
      x[0] = level < 0 ? -255.0F : 255.0F;
    }
    check(&p, 0, 1);
  }
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(typical_inputs_are_split),
      cmocka_unit_test(tiles_with_many_outliers_are_left_whole),
      cmocka_unit_test(sums_at_the_bounds_do_not_overflow),
  };
  return RUN_KERNEL_TESTS(tests, integer);
}
