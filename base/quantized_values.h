// Elements of quantized tensors, one at a time. Kernels may include this: it knows nothing of
// graphs.
#ifndef LW_BASE_QUANTIZED_VALUES_H
#define LW_BASE_QUANTIZED_VALUES_H

#include <math.h>

#include "base/tensor.h"

static inline bool lw_is_fp6(lw_dtype dtype) {
  return dtype == LW_FP6_E2M3 || dtype == LW_FP6_E3M2;
}

static inline int lw_fp6_mantissa_bits(lw_dtype format) { return format == LW_FP6_E2M3 ? 3 : 2; }
static inline float lw_fp6_largest(lw_dtype format) { return format == LW_FP6_E2M3 ? 7.5F : 28; }
// The smallest positive value. Every other is a whole multiple of it.
static inline float lw_fp6_unit(lw_dtype format) {
  return format == LW_FP6_E2M3 ? 0x1p-3F : 0x1p-4F;
}

// A code's magnitude in units: at most 60 for E2M3, and 448 for E3M2.
static inline int32_t lw_fp6_units(lw_dtype format, uint32_t code) {
  const int bits = lw_fp6_mantissa_bits(format);
  const uint32_t exponent = (code & 31) >> bits;
  const uint32_t mantissa = code & ((1U << bits) - 1);
  return (int32_t)(exponent ? (mantissa | 1U << bits) << (exponent - 1) : mantissa);
}

static inline float lw_fp6_to_f32(lw_dtype format, uint32_t code) {
  const float magnitude = (float)lw_fp6_units(format, code) * lw_fp6_unit(format);
  return code & 32 ? -magnitude : magnitude;
}

static inline int lw_fp8_mantissa_bits(lw_dtype format) {
  return format == LW_FP8_E4M3FN || format == LW_FP8_E4M3FNUZ ? 3 : 2;
}

// These have one zero, and their only NaN where the other zero would be. Their bias is one more.
static inline bool lw_fp8_is_fnuz(lw_dtype format) {
  return format == LW_FP8_E4M3FNUZ || format == LW_FP8_E5M2FNUZ;
}

static inline int lw_fp8_bias(lw_dtype format) {
  return (64 >> lw_fp8_mantissa_bits(format)) - 1 + lw_fp8_is_fnuz(format);
}

static inline float lw_fp8_to_f32(lw_dtype format, uint8_t code) {
  if (format == LW_FP8_E5M2) return lw_f16_to_f32((uint16_t)(code << 8));
  if (lw_fp8_is_fnuz(format) ? code == 0x80 : (code & 0x7F) == 0x7F) return NAN;
  const int bits = lw_fp8_mantissa_bits(format);
  const int exponent = (code & 0x7F) >> bits;
  const int steps = (code & ((1 << bits) - 1)) | (exponent > 0) << bits;
  const int power = LW_MAX(exponent, 1) - lw_fp8_bias(format) - bits;
  const float magnitude = (float)steps * lw_f32_from_bits((uint32_t)(127 + power) << 23);
  return code & 0x80 ? -magnitude : magnitude;
}

static inline float lw_e8m0_to_f32(uint8_t code) {
  if (code == 255) return NAN;
  return lw_f32_from_bits(code ? (uint32_t)code << 23 : 1U << 22);
}

// Element `index` of a stream of fields of 1 to 8 bits, lowest bit first.
static inline uint32_t lw_load_field(const void *data, size_t bits, size_t index) {
  const uint8_t *at = (const uint8_t *)data + index * bits / 8;
  const size_t shift = index * bits % 8;
  const uint32_t window = shift + bits > 8 ? at[0] | (uint32_t)at[1] << 8 : at[0];
  return window >> shift & ((1U << bits) - 1);
}

// X(dtype, its C type, `real` or `whole`, upcast, downcast) for each type that has arithmetic.
#define LW_ELEMENTS(X)                                                                             \
  X(LW_F32, float, real, (double), (float))                                                        \
  X(LW_F16, uint16_t, real, lw_f16_to_f32, lw_f32_to_f16)                                          \
  X(LW_BF16, uint16_t, real, lw_bf16_to_f32, lw_f32_to_bf16)                                       \
  X(LW_F64, double, real, (double), (double))                                                      \
  X(LW_I64, int64_t, whole, (int64_t), (int64_t))                                                  \
  X(LW_I32, int32_t, whole, (int64_t), (int32_t))                                                  \
  X(LW_I16, int16_t, whole, (int64_t), (int16_t))                                                  \
  X(LW_I8, int8_t, whole, (int64_t), (int8_t))                                                     \
  X(LW_U8, uint8_t, whole, (int64_t), (uint8_t))                                                   \
  X(LW_BOOL, uint8_t, whole, (bool), (bool))

#define LW_LOAD_CASE(which, type, member, upcast, downcast)                                        \
  case which:                                                                                      \
    return (double)upcast(((const type *)data)[index]);

// Element `index` of quantized values, scales or zero points of any dtype.
static inline double lw_load_number(const void *data, lw_dtype dtype, ptrdiff_t index) {
  switch (dtype) {
    LW_ELEMENTS(LW_LOAD_CASE)
  case LW_I4:
  case LW_I5:
  case LW_I6: {
    const int32_t sign = 1 << (lw_dtype_bits(dtype) - 1);
    return ((int32_t)lw_load_field(data, lw_dtype_bits(dtype), (size_t)index) ^ sign) - sign;
  }
  case LW_FP8_E4M3FN:
  case LW_FP8_E5M2:
  case LW_FP8_E4M3FNUZ:
  case LW_FP8_E5M2FNUZ:
    return lw_fp8_to_f32(dtype, ((const uint8_t *)data)[index]);
  case LW_FP6_E2M3:
  case LW_FP6_E3M2:
    return lw_fp6_to_f32(dtype, lw_load_field(data, 6, (size_t)index));
  case LW_E8M0:
    return lw_e8m0_to_f32(((const uint8_t *)data)[index]);
  }
  return NAN;
}

// `value` as a float type would hold it. The 16-bit types round by way of fp32, as in PyTorch.
static inline double lw_rounded_as(lw_dtype dtype, double value) {
  if (dtype == LW_F16) return lw_f16_to_f32(lw_f32_to_f16((float)value));
  if (dtype == LW_BF16) return lw_bf16_to_f32(lw_f32_to_bf16((float)value));
  return dtype == LW_F32 ? (float)value : value;
}

// Whether `count` floats, `stride` apart, are whole numbers or short binary fractions, and not all
// zero. Such weights count or blur rather than having been learned, and sum whole numbers exactly.
static inline bool lw_are_round(const void *data, lw_dtype dtype, size_t count, size_t stride) {
  bool any = false;
  for (size_t i = 0; i < count; i++) {
    const double scaled = lw_load_f32(data, dtype, (ptrdiff_t)(i * stride)) * 0x1p12;
    if (scaled != floor(scaled)) return false;
    any |= scaled != 0;
  }
  return any;
}

// The type in which PyTorch combines two float types.
static inline lw_dtype lw_promoted(lw_dtype a, lw_dtype b) {
  if (a == b) return a;
  return a == LW_F64 || b == LW_F64 ? LW_F64 : LW_F32;
}

// Python's: the remainder has the divisor's sign.
static inline double lw_real_remainder(double a, double b) {
  const double rest = fmod(a, b);
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

#endif
