#include "simd/convert/fp6.h"
#include "base/assert.h"

#include "base/quantized_values.h"
#include "simd/gemm/ukernels/int8/panel.h"

LW_INLINE float least_normal(lw_dtype format) {
  return lw_fp6_unit(format) * (float)(1 << lw_fp6_mantissa_bits(format));
}

LW_INLINE vi32 encode_vector(lw_dtype format, vf32 x) {
  const int dropped = 23 - lw_fp6_mantissa_bits(format);
  const vi32 least = vf32_bits(vf32_set(least_normal(format)));
  const vf32 magnitude = vf32_min_fast(vf32_abs(x), vf32_set(lw_fp6_largest(format)));
  const vi32 binade = vi32_max(vi32_and(vf32_bits(magnitude), vi32_set(0x7F800000)), least);
  // Beside this number a float's last place is the code's, so the addition does the rounding.
  const vi32 anchor = vi32_add(binade, vi32_set(dropped << 23));
  const vi32 mantissa = vi32_sub(vf32_bits(vf32_add(magnitude, vf32_of_bits(anchor))), anchor);
  const vi32 exponent = vi32_shift_right_unsigned(vi32_sub(binade, least), dropped);
  const vi32 sign = vi32_and(vi32_shift_right_unsigned(vf32_bits(x), 26), vi32_set(32));
  return vi32_or(sign, vi32_add(exponent, mantissa));
}

LW_INLINE size_t encode_as(lw_dtype dtype, lw_dtype format, lw_fp6_job job, size_t at, size_t end) {
  for (; at + LW_QBLOCK <= end; at += LW_QBLOCK) {
    vi32 codes[QBLOCK_VECTORS];
    vmask nan = vmask_first(0);
    LW_UNROLL
    for (size_t i = 0; i < QBLOCK_VECTORS; i++) {
      const vf32 x = vf32_load_as(dtype, job.from, at + i * LW_LANES);
      nan = vmask_or(nan, vf32_is_nan(x));
      codes[i] = encode_vector(format, x);
    }
    if (vmask_any(nan)) break;
    bytes_store_narrowed((uint8_t *)job.to + at, codes);
  }
  return at;
}

LW_INLINE vf32 decode_vector(lw_dtype format, vi32 codes) {
  const vf32 least = vf32_set(least_normal(format));
  const vi32 fields =
      vi32_shift_left(vi32_and(codes, vi32_set(31)), 23 - lw_fp6_mantissa_bits(format));
  const vf32 normal = vf32_of_bits(vi32_add(fields, vf32_bits(vf32_set(least_normal(format) / 2))));
  // Only for a subnormal code is the second of these the lesser, and then it is the value.
  const vf32 magnitude = vf32_min_fast(normal, vf32_sub(vf32_add(normal, normal), least));
  return vf32_xor(magnitude, vf32_sign_bit(vf32_of_bits(vi32_shift_left(codes, 26))));
}

LW_INLINE bool are_codes(vi32 bytes) {
  return vmask_all(vi32_eq(bytes_keep(bytes, 0xC0), vi32_set(0)));
}

LW_INLINE size_t decode_as(lw_dtype dtype, lw_dtype format, lw_fp6_job job, size_t at, size_t end) {
  const uint8_t *codes = job.from;
  for (; at + VECTOR_BYTES <= end && are_codes(bytes_load(codes + at)); at += VECTOR_BYTES) {
    LW_UNROLL
    for (size_t i = 0; i < VECTOR_BYTES; i += LW_LANES)
      vf32_store_as(dtype, job.to, at + i, decode_vector(format, vi32_load_u8(codes + at + i)));
  }
  return at;
}

static size_t encode(const lw_fp6_job *job, size_t begin, size_t end) {
  LW_ASSERT(lw_is_fp6(job->format) && lw_computes_in_f32(job->dtype));
  return job->format == LW_FP6_E2M3
             ? LW_WITH_DTYPE(job->dtype, encode_as, LW_FP6_E2M3, *job, begin, end)
             : LW_WITH_DTYPE(job->dtype, encode_as, LW_FP6_E3M2, *job, begin, end);
}

static size_t decode(const lw_fp6_job *job, size_t begin, size_t end) {
  LW_ASSERT(lw_is_fp6(job->format) && lw_computes_in_f32(job->dtype));
  return job->format == LW_FP6_E2M3
             ? LW_WITH_DTYPE(job->dtype, decode_as, LW_FP6_E2M3, *job, begin, end)
             : LW_WITH_DTYPE(job->dtype, decode_as, LW_FP6_E3M2, *job, begin, end);
}

// Packing works on lanes of four codes and words of three bytes. The big order reverses both.

// The codes whose packed bytes the last piece of a vector reaches into.
enum { OVERREACH = 8, NOTHING = 128 };

LW_INLINE vi32 repeated(const uint8_t *pattern) {
  uint8_t bytes[VECTOR_BYTES];
  for (int i = 0; i < VECTOR_BYTES; i++) bytes[i] = pattern[i % 16];
  return bytes_load(bytes);
}

LW_INLINE vi32 code_order(bool big) {
  uint8_t order[16];
  for (int i = 0; i < 16; i++) order[i] = (uint8_t)(big ? i ^ 3 : i);
  return repeated(order);
}

// Moves the bits of `x` that `high` selects down by `gap`, next to those that `low` selects.
LW_INLINE vi32 close_gap(vi32 x, int32_t low, int32_t high, int gap) {
  return vi32_or(vi32_and(x, vi32_set(low)),
                 vi32_shift_right_unsigned(vi32_and(x, vi32_set(high)), gap));
}

LW_INLINE vi32 open_gap(vi32 x, int32_t low, int32_t high, int gap) {
  return vi32_or(vi32_and(x, vi32_set(low)), vi32_and(vi32_shift_left(x, gap), vi32_set(high)));
}

static size_t pack(const lw_fp6_job *job, size_t at, size_t end) {
  LW_ASSERT(at % 4 == 0 && at <= end);
  uint8_t order[16];
  for (int i = 0; i < 16; i++)
    order[i] = i < 12 ? i / 3 * 4 + (job->big ? 2 - i % 3 : i % 3) : NOTHING;
  const vi32 before = code_order(job->big), after = repeated(order);
  const uint8_t *codes = job->from;
  uint8_t *packed = job->to;
  for (; at + VECTOR_BYTES + OVERREACH <= end; at += VECTOR_BYTES) {
    const vi32 lanes = bytes_shuffle(bytes_load(codes + at), before);
    if (!are_codes(lanes)) break;
    const vi32 words = close_gap(close_gap(lanes, 0x003F003F, 0x3F003F00, 2), 0xFFF, 0xFFF0000, 4);
    bytes_store_twelves(packed + at / 4 * 3, bytes_shuffle(words, after));
  }
  return at;
}

static size_t unpack(const lw_fp6_job *job, size_t at, size_t end) {
  LW_ASSERT(at % 4 == 0 && at <= end);
  uint8_t order[16];
  for (int i = 0; i < 16; i++)
    order[i] = i % 4 < 3 ? i / 4 * 3 + (job->big ? 2 - i % 4 : i % 4) : NOTHING;
  const vi32 before = repeated(order), after = code_order(job->big);
  const uint8_t *packed = job->from;
  uint8_t *codes = job->to;
  for (; at + VECTOR_BYTES + OVERREACH <= end; at += VECTOR_BYTES) {
    const vi32 words = bytes_shuffle(bytes_load_twelves(packed + at / 4 * 3), before);
    const vi32 lanes = open_gap(open_gap(words, 0xFFF, 0xFFF0000, 4), 0x003F003F, 0x3F003F00, 2);
    bytes_store(codes + at, bytes_shuffle(lanes, after));
  }
  return at;
}

const lw_fp6_kernels LW_TIER_SYMBOL(lw_fp6_kernels) = {.name = "fp6_" LW_TIER_NAME,
                                                       .encode = encode,
                                                       .decode = decode,
                                                       .pack = pack,
                                                       .unpack = unpack};
