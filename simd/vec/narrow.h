// Between four vectors of 32-bit lanes and the bytes of one.
#ifndef LW_SIMD_VEC_NARROW_H
#define LW_SIMD_VEC_NARROW_H

#include "simd/vec/vec.h"

// The lanes must fit int8.
LW_INLINE vi32 vi32_narrow_four(const vi32 *x) {
#ifdef LW_ISA_NEON
  const int16x8_t low = vuzp1q_s16((int16x8_t)x[0], (int16x8_t)x[1]);
  const int16x8_t high = vuzp1q_s16((int16x8_t)x[2], (int16x8_t)x[3]);
  return (vi32)vuzp1q_s8((int8x16_t)low, (int8x16_t)high);
#else
  // Each 128 bits are packed on their own.
  const vi32 mixed =
      LW_MM(packs_epi16)(LW_MM(packs_epi32)(x[0], x[1]), LW_MM(packs_epi32)(x[2], x[3]));
#ifdef LW_ISA_AVX2
  return _mm256_permutevar8x32_epi32(mixed, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
#else
  return _mm512_permutexvar_epi32(
      _mm512_setr_epi32(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15), mixed);
#endif
#endif
}

// Clamps to bounds that fit int8, and rounds. NaN gives any number, or on NEON what 0 would. NEON
// saturates as it narrows, and so has only one vector to clamp.
LW_INLINE vi32 vf32_round_four(const vf32 *x, float low, float high) {
  vi32 whole[4];
#ifdef LW_ISA_NEON
  LW_UNROLL
  for (int i = 0; i < 4; i++) whole[i] = vi32_round(x[i]);
  const int16x8_t first = vqmovn_high_s32(vqmovn_s32(whole[0]), whole[1]);
  const int16x8_t second = vqmovn_high_s32(vqmovn_s32(whole[2]), whole[3]);
  const int8x16_t bytes = vqmovn_high_s16(vqmovn_s16(first), second);
  return (vi32)vminq_s8(vmaxq_s8(bytes, vdupq_n_s8((int8_t)vcvtns_s32_f32(low))),
                        vdupq_n_s8((int8_t)vcvtns_s32_f32(high)));
#else
  LW_UNROLL
  for (int i = 0; i < 4; i++)
    whole[i] = vi32_round(vf32_clamp(x[i], vf32_set(low), vf32_set(high)));
  return vi32_narrow_four(whole);
#endif
}

// Four vectors of bytes[i] - zero, where `zero` fits int8.
LW_INLINE void vi32_load_four_less(const int8_t *bytes, int32_t zero, vi32 *x) {
#ifdef LW_ISA_NEON
  const int8x16_t all = vld1q_s8(bytes), zeros = vdupq_n_s8((int8_t)zero);
  const int16x8_t halves[] = {vsubl_s8(vget_low_s8(all), vget_low_s8(zeros)),
                              vsubl_high_s8(all, zeros)};
  LW_UNROLL
  for (int i = 0; i < 4; i++)
    x[i] = i % 2 ? vmovl_high_s16(halves[i / 2]) : vmovl_s16(vget_low_s16(halves[i / 2]));
#else
  LW_UNROLL
  for (int i = 0; i < 4; i++) x[i] = vi32_sub(vi32_load_i8(bytes + i * LW_LANES), vi32_set(zero));
#endif
}

#endif
