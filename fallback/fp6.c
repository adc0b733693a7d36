#include "fallback/fp6.h"

#include "base/quantized_values.h"

enum { CODES = 4, BYTES = 3 }; // in a word

static uint8_t encode(lw_dtype format, float value) {
  const int bits = lw_fp6_mantissa_bits(format);
  float units = fminf(fabsf(value), lw_fp6_largest(format)) / lw_fp6_unit(format);
  int exponent = 0;
  for (; units >= (float)(2 << bits); exponent++) units /= 2;
  // A mantissa that rounds up past its width carries into the exponent.
  return (uint8_t)((signbit(value) ? 32 : 0) | ((exponent << bits) + (int)rintf(units)));
}

size_t lw_fallback_fp6_encode(const lw_fp6_job *job, size_t begin, size_t end) {
  for (size_t i = begin; i < end; i++) {
    const float value = lw_load_f32(job->from, job->dtype, (ptrdiff_t)i);
    if (isnan(value)) return i;
    ((uint8_t *)job->to)[i] = encode(job->format, value);
  }
  return end;
}

size_t lw_fallback_fp6_decode(const lw_fp6_job *job, size_t begin, size_t end) {
  const uint8_t *codes = job->from;
  for (size_t i = begin; i < end; i++) {
    if (codes[i] > 63) return i;
    lw_store_f32(job->to, job->dtype, (ptrdiff_t)i, lw_fp6_to_f32(job->format, codes[i]));
  }
  return end;
}

// Where field `index` of `bits` bits lies in a word.
static size_t shift_of(const lw_fp6_job *job, size_t bits, size_t index) {
  return job->big ? 24 - bits * (index + 1) : bits * index;
}

size_t lw_fallback_fp6_pack(const lw_fp6_job *job, size_t begin, size_t end) {
  const uint8_t *codes = job->from;
  for (size_t first = begin; first < end; first += CODES) {
    const size_t count = LW_MIN(end - first, CODES);
    uint32_t word = 0;
    for (size_t i = 0; i < count; i++) {
      if (codes[first + i] > 63) return first + i;
      word |= (uint32_t)codes[first + i] << shift_of(job, 6, i);
    }
    uint8_t *bytes = (uint8_t *)job->to + first / CODES * BYTES;
    for (size_t i = 0; i < LW_MIN(count, BYTES); i++)
      bytes[i] = (uint8_t)(word >> shift_of(job, 8, i));
  }
  return end;
}

size_t lw_fallback_fp6_unpack(const lw_fp6_job *job, size_t begin, size_t end) {
  uint8_t *codes = job->to;
  for (size_t first = begin; first < end; first += CODES) {
    const size_t count = LW_MIN(end - first, CODES);
    const uint8_t *bytes = (const uint8_t *)job->from + first / CODES * BYTES;
    uint32_t word = 0;
    for (size_t i = 0; i < LW_MIN(count, BYTES); i++)
      word |= (uint32_t)bytes[i] << shift_of(job, 8, i);
    for (size_t i = 0; i < count; i++) codes[first + i] = word >> shift_of(job, 6, i) & 63;
  }
  return end;
}
