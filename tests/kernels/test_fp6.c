// The FP6 conversions, fast and portable, against a search of all 64 values.
#include "base/quantized_values.h"
#include "fallback/fp6.h"
#include "simd/convert/fp6.h"
#include "tests/kernels/harness.h"

static const lw_dtype formats[] = {LW_FP6_E2M3, LW_FP6_E3M2};

static const lw_fp6_kernels *kernels(void) {
  const lw_fp6_kernels *found = lw_fp6_kernels_for(test_cpu());
  assert_kernel_name(found->name, "fp6");
  return found;
}

static double value_of(lw_dtype format, int code) {
  const int steps = format == LW_FP6_E2M3 ? 8 : 4, bias = format == LW_FP6_E2M3 ? 1 : 3;
  const int exponent = (code & 31) / steps;
  const double fraction = (double)(code % steps) / steps;
  const double magnitude =
      exponent ? ldexp(1 + fraction, exponent - bias) : ldexp(fraction, 1 - bias);
  return code & 32 ? -magnitude : magnitude;
}

static int nearest_code(const double *values, float x) {
  int code = 0;
  for (; code < 31; code++) {
    const double middle = (values[code] + values[code + 1]) / 2;
    if (fabsf(x) < middle || (fabsf(x) == middle && code % 2 == 0)) break;
  }
  return code | (signbit(x) ? 32 : 0);
}

// The kernel must leave little to the portable code. Gives where that stopped.
static size_t convert(lw_fp6_conversion *fast, lw_fp6_conversion *portable, const lw_fp6_job *job,
                      size_t count) {
  const size_t done = fast ? fast(job, 0, count) : 0;
  const size_t end = portable(job, done, count);
  assert_true(!fast || end - done < 72);
  return end;
}

// Every 16-bit value but NaN. As fp32, bf16's come with the floats on either side of them.
static size_t fill_every_value(void *values, lw_dtype dtype) {
  size_t count = 0;
  for (uint32_t bits = 0; bits <= UINT16_MAX; bits++) {
    for (int nudge = -1; dtype == LW_F32 && nudge <= 1; nudge++) {
      ((float *)values)[count] = lw_f32_from_bits((bits << 16) + (uint32_t)nudge);
      count += !isnan(((float *)values)[count]);
    }
    if (dtype == LW_F32) continue;
    ((uint16_t *)values)[count] = (uint16_t)bits;
    count += !isnan(lw_load_f32(values, dtype, (ptrdiff_t)count));
  }
  return count;
}

static void encodes_to_the_nearest_code(void **state) {
  (void)state;
  for (size_t i = 0; i < 6; i++) {
    const lw_dtype format = formats[i % 2], dtype = float_dtypes[i / 2];
    double values[32];
    for (int code = 0; code < 32; code++) values[code] = value_of(format, code);
    void *x = guarded(3 * sizeof(float) << 16);
    const size_t count = fill_every_value(x, dtype);
    uint8_t *fast = guarded(count), *portable = guarded(count);
    const lw_fp6_job job = {x, fast, format, dtype, false};
    assert_int_equal(convert(kernels()->encode, lw_fallback_fp6_encode, &job, count), count);
    lw_fallback_fp6_encode(&(lw_fp6_job){x, portable, format, dtype, false}, 0, count);
    assert_memory_equal(fast, portable, count);
    for (size_t k = 0; k < count; k++)
      assert_int_equal(fast[k], nearest_code(values, lw_load_f32(x, dtype, (ptrdiff_t)k)));
    release_guarded();
  }
}

static void decodes_every_code(void **state) {
  (void)state;
  enum { COUNT = 131 };
  uint8_t *codes = guarded(COUNT);
  for (size_t k = 0; k < COUNT; k++) codes[k] = k % 64;
  for (size_t i = 0; i < 12; i++) {
    const lw_dtype format = formats[i % 2], dtype = float_dtypes[i / 2 % 3];
    const lw_fp6_job job = {codes, guarded(COUNT * lw_dtype_size(dtype)), format, dtype, false};
    convert(i < 6 ? kernels()->decode : NULL, lw_fallback_fp6_decode, &job, COUNT);
    for (size_t k = 0; k < COUNT; k++) {
      assert_int_equal(lw_f32_bits(lw_load_f32(job.to, dtype, (ptrdiff_t)k)),
                       lw_f32_bits((float)value_of(format, codes[k])));
    }
  }
}

static void packs_bit_by_bit(void **state) {
  (void)state;
  for (size_t i = 2; i < 320; i++) {
    const size_t count = i / 2, bytes = lw_divide_up(6 * count, 8);
    const bool big = i % 2;
    uint8_t *codes = guarded(count), *packed = guarded(bytes), *unpacked = guarded(count);
    uint8_t expected[120] = {0};
    for (size_t k = 0; k < count; k++) codes[k] = random_bits() % 64;
    for (size_t bit = 0; bit < 6 * count; bit++) {
      const uint8_t set = codes[bit / 6] >> (big ? 5 - bit % 6 : bit % 6) & 1;
      expected[bit / 8] |= (uint8_t)(set << (big ? 7 - bit % 8 : bit % 8));
    }
    convert(kernels()->pack, lw_fallback_fp6_pack,
            &(lw_fp6_job){.from = codes, .to = packed, .big = big}, count);
    assert_memory_equal(packed, expected, bytes);
    convert(kernels()->unpack, lw_fallback_fp6_unpack,
            &(lw_fp6_job){.from = packed, .to = unpacked, .big = big}, count);
    assert_memory_equal(unpacked, codes, count);
    release_guarded();
  }
}

static void stops_at_bad_data(void **state) {
  (void)state;
  enum { COUNT = 150 };
  float *values = guarded(COUNT * sizeof *values);
  uint8_t *codes = guarded(COUNT);
  void *result = guarded(COUNT * sizeof *values);
  for (size_t bad = 0; bad < COUNT; bad++) {
    for (size_t k = 0; k < COUNT; k++) {
      values[k] = k == bad ? NAN : 1;
      codes[k] = k == bad ? 64 << bad % 2 : 63;
    }
    lw_fp6_job job = {values, result, LW_FP6_E3M2, LW_F32, false};
    assert_int_equal(convert(kernels()->encode, lw_fallback_fp6_encode, &job, COUNT), bad);
    job.from = codes;
    assert_int_equal(convert(kernels()->decode, lw_fallback_fp6_decode, &job, COUNT), bad);
    assert_int_equal(convert(kernels()->pack, lw_fallback_fp6_pack, &job, COUNT), bad);
  }
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(encodes_to_the_nearest_code),
      cmocka_unit_test(decodes_every_code),
      cmocka_unit_test(packs_bit_by_bit),
      cmocka_unit_test(stops_at_bad_data),
  };
  return RUN_KERNEL_TESTS(tests, fp6);
}
