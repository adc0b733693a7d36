#include "simd/convert/quantize.h"

#include "base/assert.h"
#include "simd/vec/vec.h"

enum { PAIR = 2 * LW_LANES };

LW_INLINE vi32 quantize_vector(const lw_quant *q, const float *from) {
  vf32 x = vf32_mul(vf32_load(from), vf32_set((float)q->levels * (1 / q->scale)));
  // Truncating after adding just under a half rounds ties away from zero, and nothing else wrongly.
  x = q->ties_away ? vf32_trunc(vf32_add(x, vf32_xor(vf32_set(0x1.fffffep-2F), vf32_sign_bit(x))))
                   : vf32_round(x);
  x = vf32_clamp(vf32_add(x, vf32_set((float)q->zero)), vf32_set((float)q->min),
                 vf32_set((float)q->max));
  return vi32_round(vf32_select(vf32_is_nan(x), vf32_zero(), x));
}

LW_INLINE void convert_pair(bool quantizes, const lw_quant *q, const void *from, void *to) {
  if (quantizes) {
    vi32_store_i8_pair(to, quantize_vector(q, from),
                       quantize_vector(q, (const float *)from + LW_LANES));
    return;
  }
  for (size_t i = 0; i < PAIR; i += LW_LANES) {
    vf32 x = vf32_from_i32(vi32_load_i8((const int8_t *)from + i));
    x = vf32_mul(vf32_sub(x, vf32_set((float)q->zero)), vf32_set(q->scale));
    vf32_store((float *)to + i, q->levels == 1 ? x : vf32_div(x, vf32_set((float)q->levels)));
  }
}

LW_INLINE void convert(bool quantizes, lw_quant q, const char *from, char *to, size_t count) {
  LW_ASSERT(q.kind == LW_QUANT_STATIC && q.storage == LW_I8);
  const size_t in = quantizes ? sizeof(float) : 1, out = quantizes ? 1 : sizeof(float);
  for (; count >= PAIR; count -= PAIR, from += PAIR * in, to += PAIR * out)
    convert_pair(quantizes, &q, from, to);
  if (count == 0) return;
  float input[PAIR] = {0}, output[PAIR];
  memcpy(input, from, count * in);
  convert_pair(quantizes, &q, input, output);
  memcpy(to, output, count * out);
}

static void quantize(const lw_quant *quant, const void *from, void *to, size_t count) {
  convert(true, *quant, from, to, count);
}

static void dequantize(const lw_quant *quant, const void *from, void *to, size_t count) {
  convert(false, *quant, from, to, count);
}

const lw_quantize_kernels LW_TIER_SYMBOL(lw_quantize_kernels) = {"quantize_" LW_TIER_NAME, quantize,
                                                                 dequantize};
