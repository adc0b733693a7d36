// int8 products on inputs that can be trimmed, against sums in 64-bit integers.
#include "simd/gemm/quantized_gemm.h"
#include "tests/kernels/harness.h"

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

static lw_qpanels pack(const problem *p) {
  lw_qpanels packed = {.layout = {.format = LW_I8,
                                  .scale_dtype = LW_F32,
                                  .columns = p->columns,
                                  .depth = p->depth,
                                  .group = p->depth}};
  lw_plan_codes(&packed, LW_SCALED_BY_ROW, test_cpu());
  const lw_tensor codes = {.data = p->weights, LW_I8}, scales = GUARDED_TENSOR(LW_F32, p->columns);
  for (size_t i = 0; i < p->columns; i++) ((float *)scales.data)[i] = ldexpf(1, (int)(i % 3));
  char *panels = guarded(packed.layout.panels * packed.layout.panel_bytes);
  for (size_t i = 0; i < packed.layout.panels; i++) {
    lw_pack_qpanel(&packed.layout, &(lw_code_source){&codes, &scales, NULL, 1, 1}, i,
                   panels + i * packed.layout.panel_bytes);
  }
  packed.panels = panels;
  lw_measure_codes(&packed, LW_SCALED_BY_ROW, test_cpu());
  return packed;
}

// A trimmed tile rounds only once. The others add their spans as floats.
static void check_row(const problem *p, size_t row, bool trimmed, const float *output) {
  for (size_t column = 0; column < p->columns; column++) {
    int64_t sum = 0;
    for (size_t k = 0; k < p->depth; k++)
      sum += (int64_t)p->input[row * p->depth + k] * p->weights[column * p->depth + k];
    const double scale = ldexp(1, (int)(column % 3));
    assert_element(output, LW_F32, row * p->columns + column, (double)sum * scale,
                   trimmed ? 0 : 0x1p-7 * (double)p->depth * scale, "%zu x %zu x %zu", p->rows,
                   p->columns, p->depth);
  }
}

// Every tile from row `first_trimmed` on must be trimmed where that is done, and none before.
static void check(const problem *p, size_t first_trimmed, size_t threads) {
  static const lw_attrs attrs = {.fn = LW_SCALE_ASYMMETRIC, .quantize = {.min = -128, .max = 127}};
  float *output = guarded(p->rows * p->columns * sizeof *output);
  lw_quantized_gemm product = {.activations = LW_SCALED_BY_ROW,
                               .choose_scale = &attrs,
                               .min = -128,
                               .max = 127,
                               .input = p->input,
                               .rows = p->rows,
                               .part_count = 1,
                               .weights = {pack(p)},
                               .epilogues = {{.activation = LW_NO_ACTIVATION, .output = output}}};
  const lw_quantized_plan *plan = &product.plan;
  lw_plan_quantized_gemm(&product, test_cpu(), threads);
  assert_kernel_name(plan->integer->name, "integer");
  const bool trims = strcmp(plan->integer->name, "integer_avx2") == 0;
  if (trims) assert_kernel_name(plan->trimmed->name, "trimmed");
  void *prepared = guarded(plan->prepared_bytes), *scratch = guarded(plan->scratch_bytes);
  for (size_t i = 0; i < plan->tiles; i++) lw_prepare_input_tile(&product, i, prepared);
  for (size_t i = 0; i < plan->tasks; i++) lw_run_quantized_task(&product, i, prepared, scratch);
  for (size_t row = 0; row < p->rows; row++) {
    const bool trimmed = lw_tile_is_trimmed(&product, row / plan->mr, prepared);
    assert_int_equal(trimmed, trims && row >= first_trimmed);
    check_row(p, row, trimmed, output);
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

// Every count of rows in a tile and of panels in a strip, and depths around a step and a batch.
static void typical_inputs_are_trimmed(void **state) {
  (void)state;
  static const size_t shapes[][3] = {{5, 1, 144},  {6, 16, 256}, {7, 17, 257},  {8, 33, 399},
                                     {9, 64, 272}, {10, 70, 96}, {12, 9, 1405}, {270, 130, 100}};
  for (size_t i = 0; i < LW_COUNT_OF(shapes); i++) {
    const problem p = bell_problem(shapes[i][0], shapes[i][1], shapes[i][2]);
    check(&p, 0, 1 + i % 2 * 4);
  }
}

static void tiles_with_many_outliers_are_left_whole(void **state) {
  (void)state;
  const problem p = bell_problem(20, 70, 300);
  for (size_t row = 0; row < 12; row++) {
    fill_integers(p.input + row * p.depth, LW_F32, p.depth, -128, 127);
    set_range(&p, row, -128);
  }
  check(&p, 12, 1);
}

// Equal weights and equal inputs make the bounds tight. Each row has one step of `level`, in runs
// that fill a pair, a quad or all of it, on either side of each bound. With only one pair of
// weights in each step, the bound on a pair is the first to be met.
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
      cmocka_unit_test(typical_inputs_are_trimmed),
      cmocka_unit_test(tiles_with_many_outliers_are_left_whole),
      cmocka_unit_test(sums_at_the_bounds_do_not_overflow),
  };
  return RUN_KERNEL_TESTS(tests, integer);
}
