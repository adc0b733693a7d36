// The vocabulary of simd/gemm/ukernels/int8/panel.h in NEON, with or without the dot product
// extension.
#ifndef LW_SIMD_VEC_BYTES_NEON_H
#define LW_SIMD_VEC_BYTES_NEON_H

LW_INLINE int8x16_t as_s8(vi32 x) { return vreinterpretq_s8_s32(x); }
LW_INLINE uint8x16_t as_u8(vi32 x) { return vreinterpretq_u8_s32(x); }

LW_INLINE vi32 bytes_load(const void *p) { return vreinterpretq_s32_u8(vld1q_u8(p)); }
LW_INLINE void bytes_store(void *p, vi32 x) { vst1q_u8(p, as_u8(x)); }
LW_INLINE vi32 bytes_load_twelves(const uint8_t *p) { return bytes_load(p); }
LW_INLINE void bytes_store_twelves(uint8_t *p, vi32 x) { bytes_store(p, x); }

LW_INLINE void bytes_store_narrowed(void *p, const vi32 *x) {
  const int8x16_t low = vuzp1q_s8(as_s8(x[0]), as_s8(x[1]));
  vst1q_s8(p, vuzp1q_s8(low, vuzp1q_s8(as_s8(x[2]), as_s8(x[3]))));
}

// Sixteen times clamp(x + zero, min, max), where the last three fit int8. Narrowing first, with
// saturation, leaves fewer vectors to work on.
LW_INLINE vi32 bytes_quantize(const vi32 *x, int32_t zero, int32_t min, int32_t max) {
  const int16x8_t zeros = vdupq_n_s16((int16_t)zero);
  const int16x8_t low = vqaddq_s16(vqmovn_high_s32(vqmovn_s32(x[0]), x[1]), zeros);
  const int16x8_t high = vqaddq_s16(vqmovn_high_s32(vqmovn_s32(x[2]), x[3]), zeros);
  const int8x16_t bytes = vqmovn_high_s16(vqmovn_s16(low), high);
  return vreinterpretq_s32_s8(
      vminq_s8(vmaxq_s8(bytes, vdupq_n_s8((int8_t)min)), vdupq_n_s8((int8_t)max)));
}

LW_INLINE vi32 bytes_add(vi32 a, vi32 b) {
  return vreinterpretq_s32_u8(vaddq_u8(as_u8(a), as_u8(b)));
}
LW_INLINE vi32 bytes_negate_where(vi32 x, vi32 signs) {
  return vreinterpretq_s32_s8(vbslq_s8(vcltzq_s8(as_s8(signs)), vnegq_s8(as_s8(x)), as_s8(x)));
}
LW_INLINE vi32 bytes_high_nibbles(vi32 x) { return vreinterpretq_s32_u8(vshrq_n_u8(as_u8(x), 4)); }

LW_INLINE vi32 bytes_look_up(const uint8_t table[32], bool counts, vi32 indices) {
  (void)counts;
  const uint8x16x2_t halves = {{vld1q_u8(table), vld1q_u8(table + 16)}};
  return vreinterpretq_s32_u8(vqtbl2q_u8(halves, as_u8(indices)));
}

LW_INLINE vi32 bytes_shuffle(vi32 x, vi32 indices) {
  return vreinterpretq_s32_u8(vqtbl1q_u8(as_u8(x), as_u8(indices)));
}

// The products are signed, but narrow integers unpack faster without a sign.
LW_INLINE int32_t dot_bias(lw_dtype format) {
  return format == LW_I8 || format == LW_FP6_E2M3 ? 0 : lw_sign_weight(format);
}
#include "simd/vec/bytes_dot.h"

// Without `volatile`, GCC starts many loads early and spills. With it, Clang repeats every load.
#ifdef __clang__
#define ORDERED __asm__
#else
#define ORDERED __asm__ volatile
#endif

#ifdef LW_ISA_DOT

enum { DOT_MR = 8 };

LW_INLINE dot_sum dot_add(lw_dtype format, dot_sum sum, vi32 weights, const uint8_t *inputs,
                          int slice) {
  (void)format;
  const int8x16_t input = vld1q_s8((const int8_t *)inputs);
  if (slice == 0) ORDERED("sdot %0.4s, %1.16b, %2.4b[0]" : "+w"(sum) : "w"(weights), "w"(input));
  if (slice == 1) ORDERED("sdot %0.4s, %1.16b, %2.4b[1]" : "+w"(sum) : "w"(weights), "w"(input));
  if (slice == 2) ORDERED("sdot %0.4s, %1.16b, %2.4b[2]" : "+w"(sum) : "w"(weights), "w"(input));
  if (slice == 3) ORDERED("sdot %0.4s, %1.16b, %2.4b[3]" : "+w"(sum) : "w"(weights), "w"(input));

  return sum;
}

#else

enum { DOT_MR = 4 };

// int4 is summed in 16 bits, eight products to a lane.
LW_INLINE size_t dot_longest_span(lw_dtype format) { return format == LW_I4 ? 2 : 32; }

// A column has four 16-bit accumulators or two 32-bit ones, and each starts from an equal share.
LW_INLINE int32_t dot_start(lw_dtype format, int32_t total) {
  return format == LW_I4 ? (int32_t)((uint16_t)(total / 4) * 0x10001U) : total / 2;
}

// Of the first two columns, and of the last two.
typedef struct dot_sum {
  vi32 low, high;
} dot_sum;

LW_INLINE dot_sum dot_begin(int32_t start) { return (dot_sum){vi32_set(start), vi32_set(start)}; }

LW_INLINE dot_sum dot_add(lw_dtype format, dot_sum sum, vi32 weights, const uint8_t *inputs,
                          int slice) {
  const int8x16_t x = as_s8(vld1q_dup_s32((const int32_t *)inputs + slice));
  const int8x16_t w = as_s8(weights);
  if (format == LW_I4) {
    ORDERED("smlal %0.8h, %2.8b, %3.8b\n\tsmlal2 %1.8h, %2.16b, %3.16b" : "+&w"(sum.low),
            "+w"(sum.high) : "w"(w), "w"(x));
    return sum;
  }
  sum.low = vpadalq_s16(sum.low, vmull_s8(vget_low_s8(w), vget_low_s8(x)));
  sum.high = vpadalq_s16(sum.high, vmull_high_s8(w, x));
  ORDERED("" : "+w"(sum.low), "+w"(sum.high)); // or GCC multiplies too early, and spills
  return sum;
}

LW_INLINE vi32 dot_end(lw_dtype format, dot_sum sum) {
  if (format != LW_I4) return vpaddq_s32(sum.low, sum.high);
  return vpaddq_s32(vpaddlq_s16(vreinterpretq_s16_s32(sum.low)),
                    vpaddlq_s16(vreinterpretq_s16_s32(sum.high)));
}

#endif

#endif
