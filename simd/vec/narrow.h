// vi32_narrow_four: the lanes of four vectors, which must fit int8, as the bytes of one.
#ifndef LW_SIMD_VEC_NARROW_H
#define LW_SIMD_VEC_NARROW_H

#include "simd/vec/vec.h"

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

#endif
