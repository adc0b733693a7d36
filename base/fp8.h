// Rounding to the 8-bit floats. base/quantized_values.h reads them.
#ifndef LW_BASE_FP8_H
#define LW_BASE_FP8_H

#include "base/quantized_values.h"

// To nearest, ties to even. Past the largest number it does as PyTorch: E4M3FN saturates, E5M2 has
// infinity, and the other two give NaN.
static inline uint8_t lw_f32_to_fp8(lw_dtype format, float value) {
  const uint32_t sign = lw_f32_bits(value) >> 24 & 0x80, bits = lw_f32_bits(value) & 0x7FFFFFFF;
  const uint32_t dropped = 23 - (uint32_t)lw_fp8_mantissa_bits(format);
  const uint32_t rebias = (127 - (uint32_t)lw_fp8_bias(format)) << 23, normal = rebias + (1 << 23);
  // Beside this power of two, the last place is worth one subnormal step.
  const uint32_t anchor = normal + (dropped << 23);
  const uint32_t code =
      bits < normal
          ? lw_f32_bits(lw_f32_from_bits(bits) + lw_f32_from_bits(anchor)) - anchor
          : (bits - rebias + (1U << (dropped - 1)) - 1 + (bits >> dropped & 1)) >> dropped;
  if (lw_fp8_is_fnuz(format)) return (uint8_t)(code > 0x7F ? 0x80 : code ? sign | code : 0);
  return (uint8_t)(sign |
                   (isnan(value) ? 0x7F : LW_MIN(code, format == LW_FP8_E5M2 ? 0x7C : 0x7E)));
}

#endif
