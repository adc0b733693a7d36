#include "simd/convert/quantize.h"

#include "base/assert.h"
#include "simd/vec/narrow.h"

enum { VECTORS = 4, STEP = VECTORS * LW_LANES };

// What the loops are specialized for. The plain form has ties to even, one level, and a range that
// holds 0.
typedef struct variant {
  bool quantizes, plain;
} variant;

#ifdef LW_ISA_NEON
enum { NAN_ROUNDS_TO_ZERO = true };
#else
enum { NAN_ROUNDS_TO_ZERO = false };
#endif

LW_INLINE void quantize_step(variant as, const lw_quant *q, const float *from, int8_t *to) {
  vf32 whole[VECTORS];
  LW_UNROLL
  for (int v = 0; v < VECTORS; v++) {
    vf32 x = vf32_mul(vf32_load(from + v * LW_LANES), vf32_set((float)q->levels * (1 / q->scale)));
    // Truncating after adding just under a half rounds ties away from zero, and nothing else
    // wrongly.
    x = !as.plain && q->ties_away
            ? vf32_trunc(vf32_add(x, vf32_xor(vf32_set(0x1.fffffep-2F), vf32_sign_bit(x))))
            : vf32_round(x);
    x = vf32_add(x, vf32_set((float)q->zero));
    if (!as.plain) x = vf32_clamp(x, vf32_set((float)q->min), vf32_set((float)q->max));
    whole[v] = as.plain && NAN_ROUNDS_TO_ZERO ? x : vf32_select(vf32_is_nan(x), vf32_zero(), x);
  }
  const vi32 bytes = as.plain ? vf32_round_four(whole, (float)q->min, (float)q->max)
                              : vf32_round_four(whole, INT8_MIN, INT8_MAX);
  memcpy(to, &bytes, sizeof bytes);
}

LW_INLINE void dequantize_step(variant as, const lw_quant *q, const int8_t *from, float *to) {
  vi32 whole[VECTORS];
  vi32_load_four_less(from, q->zero, whole);
  LW_UNROLL
  for (int v = 0; v < VECTORS; v++) {
    const vf32 x = vf32_mul(vf32_from_i32(whole[v]), vf32_set(q->scale));
    vf32_store(to + v * LW_LANES, as.plain ? x : vf32_div(x, vf32_set((float)q->levels)));
  }
}

LW_INLINE void convert_step(variant as, const lw_quant *q, const void *from, void *to) {
  if (as.quantizes)
    quantize_step(as, q, from, to);
  else
    dequantize_step(as, q, from, to);
}

LW_INLINE void convert(variant as, lw_quant q, const char *from, char *to, size_t count) {
  LW_ASSERT(q.kind == LW_QUANT_STATIC && q.storage == LW_I8 && q.zero == (int8_t)q.zero);
  const size_t in = as.quantizes ? sizeof(float) : 1, out = as.quantizes ? 1 : sizeof(float);
  for (; count >= STEP; count -= STEP, from += STEP * in, to += STEP * out)
    convert_step(as, &q, from, to);
  if (count == 0) return;
  float input[STEP] = {0}, output[STEP];
  memcpy(input, from, count * in);
  convert_step(as, &q, input, output);
  memcpy(to, output, count * out);
}

static void quantize(const lw_quant *quant, const void *from, void *to, size_t count) {
  if (!quant->ties_away && quant->min <= 0 && quant->max >= 0)
    convert((variant){true, true}, *quant, from, to, count);
  else
    convert((variant){true, false}, *quant, from, to, count);
}

static void dequantize(const lw_quant *quant, const void *from, void *to, size_t count) {
  if (quant->levels == 1)
    convert((variant){false, true}, *quant, from, to, count);
  else
    convert((variant){false, false}, *quant, from, to, count);
}

const lw_quantize_kernels LW_TIER_SYMBOL(lw_quantize_kernels) = {"quantize_" LW_TIER_NAME, quantize,
                                                                 dequantize};
