// Norms, softmax, rope and the Hadamard transform, against float64.
#include "simd/rows/rows.h"
#include "tests/kernels/harness.h"

enum { ROWS = 4, GAP = 5 };

static const size_t widths[] = {1, 2, 3, 7, 8, 15, 16, 17, 31, 32, 33, 64, 100, 130, 4200};

static size_t span(size_t width) { return (ROWS - 1) * (width + GAP) + width; }

static lw_rows empty_rows(lw_dtype dtype, size_t width) {
  return (lw_rows){guarded(span(width) * lw_dtype_size(dtype)), (ptrdiff_t)(width + GAP)};
}

static lw_rows random_rows(lw_dtype dtype, size_t width, float low, float high) {
  const lw_rows rows = empty_rows(dtype, width);
  for (size_t r = 0; r < ROWS; r++) fill_uniform(lw_row(rows, dtype, r), dtype, width, low, high);
  return rows;
}

static double at(lw_rows rows, lw_dtype dtype, size_t row, size_t i) {
  return lw_load_f32(lw_row(rows, dtype, row), dtype, i);
}

static const lw_norm_kernels *norm_kernels(void) {
  const lw_norm_kernels *kernels = lw_norm_kernels_for(test_cpu());
  assert_kernel_name(kernels->name, "norm");
  return kernels;
}

static lw_tensor random_vector(size_t width) {
  const lw_tensor vector = GUARDED_TENSOR(float_dtypes[random_between(0, 2)], (int64_t)width);
  fill_uniform(vector.data, vector.dtype, width, -2, 2);
  return vector;
}

static const float *arranged(lw_dtype dtype, const lw_tensor *vector) {
  if (!vector) return NULL;
  float *floats = guarded(lw_tensor_count(vector) * sizeof *floats);
  norm_kernels()->upcast_vector(dtype, vector, floats);
  return floats;
}

static void check_norm_row(const lw_norm *job, size_t r, const lw_tensor *weight,
                           const lw_tensor *bias) {
  const lw_rows x = job->addend.data ? job->sum : job->x;
  double mean = 0, squares = 0;
  for (size_t i = 0; job->centered && i < job->width; i++) mean += at(x, job->dtype, r, i);
  mean /= (double)job->width;
  for (size_t i = 0; i < job->width; i++) squares += pow(at(x, job->dtype, r, i) - mean, 2);
  const double scale = 1 / sqrt(squares / (double)job->width + job->epsilon);
  for (size_t i = 0; i < job->width; i++) {
    double y = (at(x, job->dtype, r, i) - mean) * scale;
    if (weight) y *= lw_load_f32(weight->data, weight->dtype, i);
    if (bias) y += lw_load_f32(bias->data, bias->dtype, i);
    assert_element(lw_row(job->out, job->dtype, r), job->dtype, i, y, 2e-6, "width %zu, row %zu",
                   job->width, r);
    if (!job->addend.data) continue;
    assert_element(lw_row(x, job->dtype, r), job->dtype, i,
                   at(job->x, job->dtype, r, i) + at(job->addend, job->dtype, r, i), 0,
                   "sum of width %zu", job->width);
  }
}

static void check_norm(lw_norm job, const lw_tensor *weight, const lw_tensor *bias) {
  job.rows = ROWS;
  job.out = empty_rows(job.dtype, job.width);
  job.sum = empty_rows(job.dtype, job.width);
  job.weight = arranged(job.dtype, weight);
  job.bias = arranged(job.dtype, bias);
  job.epsilon = 1e-5f;
  norm_kernels()->normalize(&job);
  for (size_t r = 0; r < ROWS; r++) check_norm_row(&job, r, weight, bias);
  const lw_rows apart = job.out;
  // Again in place, with the rows divided as another thread count might.
  lw_norm rest = job;
  job.rows = 1;
  job.out = job.sum = job.x;
  rest.rows = ROWS - 1;
  rest.x.data = lw_row(job.x, job.dtype, 1);
  rest.out = rest.sum = rest.x;
  if (job.addend.data) rest.addend.data = lw_row(job.addend, job.dtype, 1);
  norm_kernels()->normalize(&job);
  norm_kernels()->normalize(&rest);
  assert_memory_equal(apart.data, job.out.data, span(job.width) * lw_dtype_size(job.dtype));
  release_guarded();
}

static void norms_match_float64(void **state) {
  (void)state;
  for (size_t i = 0; i < 12 * LW_COUNT_OF(widths); i++) {
    const size_t width = widths[i / 12], options = (size_t)random_between(0, 7);
    const lw_dtype dtype = float_dtypes[i % 3];
    const lw_tensor weight = random_vector(width), bias = random_vector(width);
    lw_norm job = {
        .dtype = dtype, .width = width, .x = random_rows(dtype, width, -3, 4), .centered = i % 2};
    if (options & 4) job.addend = random_rows(dtype, width, -1, 1);
    check_norm(job, options & 1 ? &weight : NULL, options & 2 ? &bias : NULL);
  }
}

static void layer_norm_survives_a_large_mean(void **state) {
  (void)state;
  static const float ranges[][2] = {{9999.9f, 10000.1f}, {-3010, -3000}, {250, 270},
                                    {1e20f, 1e20f},      {30000, 30000}, {7, 7}};
  for (size_t i = 0; i < LW_COUNT_OF(ranges); i++) {
    const lw_dtype dtype = float_dtypes[i % 3];
    const size_t width = 1027;
    check_norm((lw_norm){.dtype = dtype,
                         .width = width,
                         .x = random_rows(dtype, width, ranges[i][0], ranges[i][1]),
                         .centered = true},
               NULL, NULL);
  }
}

static void norms_keep_special_values_in_their_row(void **state) {
  (void)state;
  for (size_t i = 0; i < 6; i++) {
    const lw_dtype dtype = float_dtypes[i % 3];
    const lw_rows x = random_rows(dtype, 70, -1, 1);
    lw_store_f32(lw_row(x, dtype, 0), dtype, 3, NAN);
    lw_store_f32(lw_row(x, dtype, 2), dtype, 69, -INFINITY);
    const lw_tensor weight = GUARDED_TENSOR(LW_F32, 70);
    // This leaves two NaNs with every bit set, which rounding must not carry into a zero.
    fill_uniform((float *)weight.data + 1, LW_F32, 68, 1, 2);
    check_norm((lw_norm){.dtype = dtype, .width = 70, .x = x, .centered = i % 2}, &weight, NULL);
  }
}

static void check_softmax(lw_dtype dtype, size_t width, lw_rows x, bool logarithm) {
  const lw_softmax_kernels *kernels = lw_softmax_kernels_for(test_cpu());
  assert_kernel_name(kernels->name, "softmax");
  const lw_softmax job = {
      dtype, ROWS, width, x, empty_rows(dtype, width), logarithm, guarded(width * sizeof(float))};
  kernels->softmax(&job);
  for (size_t r = 0; r < ROWS; r++) {
    double maximum = -INFINITY, total = 0;
    for (size_t i = 0; i < width; i++) maximum = fmax(maximum, at(x, dtype, r, i));
    for (size_t i = 0; i < width; i++) total += exp(at(x, dtype, r, i) - maximum);
    for (size_t i = 0; i < width; i++) {
      const double y = at(x, dtype, r, i) - maximum - log(total),
                   error = 5e-7 + 1.2e-7 * fmin(fabs(y), 1e4);
      assert_element(lw_row(job.out, dtype, r), dtype, i, logarithm ? y : exp(y),
                     logarithm ? error : error * exp(y), "width %zu", width);
    }
  }
  release_guarded();
}

static void softmax_matches_float64(void **state) {
  (void)state;
  for (size_t i = 0; i < 6 * LW_COUNT_OF(widths); i++) {
    const float center = random_uniform(-200, 200);
    const lw_dtype dtype = float_dtypes[i % 3];
    check_softmax(dtype, widths[i / 6], random_rows(dtype, widths[i / 6], center - 10, center + 10),
                  i % 2);
  }
}

static void softmax_follows_special_values(void **state) {
  (void)state;
  static const float specials[] = {NAN, INFINITY, -INFINITY};
  for (size_t i = 0; i < 18; i++) {
    const lw_dtype dtype = float_dtypes[i % 3];
    const lw_rows x = random_rows(dtype, 70, -1, 1);
    lw_store_f32(lw_row(x, dtype, 0), dtype, 2, specials[i / 6]);
    lw_store_f32(lw_row(x, dtype, 1), dtype, 69, specials[i / 6]);
    for (size_t j = 0; j < 70; j++) lw_store_f32(lw_row(x, dtype, 2), dtype, j, -INFINITY);
    check_softmax(dtype, 70, x, i % 2);
  }
}

static void rope_matches_float64(void **state) {
  (void)state;
  const lw_rope_kernels *kernels = lw_rope_kernels_for(test_cpu());
  assert_kernel_name(kernels->name, "rope");
  for (size_t n = 0; n < 6 * LW_COUNT_OF(widths); n++) {
    const lw_dtype dtype = float_dtypes[n % 3];
    const size_t half = widths[n / 6], width = 2 * half;
    const lw_rope job = {dtype,
                         ROWS,
                         width,
                         random_rows(dtype, width, -2, 2),
                         random_rows(dtype, width, -1, 1),
                         random_rows(dtype, width, -1, 1),
                         empty_rows(dtype, width),
                         n % 2};
    kernels->rotate(&job);
    for (size_t e = 0; e < ROWS * width; e++) {
      const size_t r = e / width, i = e % width;
      const size_t distance = job.neighbours ? 1 : half;
      const double partner =
          i / distance % 2 ? at(job.x, dtype, r, i - distance) : -at(job.x, dtype, r, i + distance);
      const double y =
          at(job.x, dtype, r, i) * at(job.cos, dtype, r, i) + partner * at(job.sin, dtype, r, i);
      assert_element(lw_row(job.out, dtype, r), dtype, i, y, 2e-7, "width %zu", width);
    }
    release_guarded();
  }
}

// Entry (i, j) of Sylvester's matrix is -1 if i and j share an odd number of bits.
static void hadamard_matches_its_matrix(void **state) {
  (void)state;
  enum { BLOCK = 64 };
  const lw_hadamard_kernels *kernels = lw_hadamard_kernels_for(test_cpu());
  assert_kernel_name(kernels->name, "hadamard");
  for (size_t n = 0; n < 18; n++) {
    const lw_dtype dtype = float_dtypes[n % 3];
    const size_t width = BLOCK * (1 + n / 6 * 2);
    const lw_rows factors = random_rows(dtype, width, -0.25f, 0.25f);
    const lw_hadamard job = {
        dtype,        ROWS, width, random_rows(dtype, width, -2, 2), empty_rows(dtype, width),
        factors.data, n % 2};
    kernels->transform(&job);
    for (size_t e = 0; e < ROWS * width; e++) {
      const size_t r = e / width, i = e % width, first = i - i % BLOCK;
      double y = 0;
      for (size_t j = first; j < first + BLOCK; j++)
        y += (__builtin_parityl(i & j & (BLOCK - 1)) ? -1 : 1) * at(job.x, dtype, r, j) *
             at(factors, dtype, 0, job.transposed ? i : j);
      assert_element(lw_row(job.out, dtype, r), dtype, i, y, 2e-6, "width %zu", width);
    }
    release_guarded();
  }
}

int main(void) {
  const struct CMUnitTest tests[] = {cmocka_unit_test(norms_match_float64),
                                     cmocka_unit_test(layer_norm_survives_a_large_mean),
                                     cmocka_unit_test(norms_keep_special_values_in_their_row),
                                     cmocka_unit_test(softmax_matches_float64),
                                     cmocka_unit_test(softmax_follows_special_values),
                                     cmocka_unit_test(rope_matches_float64),
                                     cmocka_unit_test(hadamard_matches_its_matrix)};
  return RUN_KERNEL_TESTS(tests, norm);
}
