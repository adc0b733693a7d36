// Sums across lanes, of many vectors at once, for half the shuffles of a transposition.
//
//   vf32_add_quads(a, b, c, d)  in each 128 bits, the four operands' sums over those bits
//   vf32_join_quads(quads)      of LW_LANES / 4 such results: lane i is the whole sum of operand i
#ifndef LW_SIMD_VEC_SUMS_H
#define LW_SIMD_VEC_SUMS_H

#include "simd/vec/vec.h"

LW_INLINE vf32 vf32_add_quads(vf32 a, vf32 b, vf32 c, vf32 d) {
#ifdef LW_ISA_NEON
  return vpaddq_f32(vpaddq_f32(a, b), vpaddq_f32(c, d));
#else
  const vf32 ab = vf32_add(LW_MM(unpacklo_ps)(a, b), LW_MM(unpackhi_ps)(a, b));
  const vf32 cd = vf32_add(LW_MM(unpacklo_ps)(c, d), LW_MM(unpackhi_ps)(c, d));
  return vf32_add(LW_MM(shuffle_ps)(ab, cd, 0x44), LW_MM(shuffle_ps)(ab, cd, 0xEE));
#endif
}

#ifdef LW_ISA_AVX512
LW_INLINE vf32 add_neighbouring_quads(vf32 a, vf32 b) {
  return vf32_add(_mm512_shuffle_f32x4(a, b, 0x88), _mm512_shuffle_f32x4(a, b, 0xDD));
}
#endif

LW_INLINE vf32 vf32_join_quads(const vf32 *quads) {
#if defined(LW_ISA_NEON)
  return quads[0];
#elif defined(LW_ISA_AVX2)
  return vf32_add(_mm256_permute2f128_ps(quads[0], quads[1], 0x20),
                  _mm256_permute2f128_ps(quads[0], quads[1], 0x31));
#else
  return add_neighbouring_quads(add_neighbouring_quads(quads[0], quads[1]),
                                add_neighbouring_quads(quads[2], quads[3]));
#endif
}

#endif
