// The part of simd/vec/vec.h's vocabulary that AVX2 and AVX-512 spell alike, but for the width.
// LW_MM(add_ps) is _mm256_add_ps in AVX2, say, and LW_MM_SI(or_si) is _mm256_or_si256.
#ifndef LW_SIMD_VEC_X86_H
#define LW_SIMD_VEC_X86_H

LW_INLINE vf32 vf32_of_bits(vi32 x) { return (vf32)x; }
LW_INLINE vi32 vi32_set(int32_t x) { return LW_MM(set1_epi32)(x); }
LW_INLINE vi32 vi32_load(const int32_t *p) { return LW_MM_SI(loadu_si)((const void *)p); }
LW_INLINE void vi32_store(int32_t *p, vi32 x) { LW_MM_SI(storeu_si)((void *)p, x); }
LW_INLINE vi32 vi32_add(vi32 a, vi32 b) { return LW_MM(add_epi32)(a, b); }
LW_INLINE vi32 vi32_sub(vi32 a, vi32 b) { return LW_MM(sub_epi32)(a, b); }
LW_INLINE vi32 vi32_mul(vi32 a, vi32 b) { return LW_MM(mullo_epi32)(a, b); }
LW_INLINE vi32 vi32_min(vi32 a, vi32 b) { return LW_MM(min_epi32)(a, b); }
LW_INLINE vi32 vi32_max(vi32 a, vi32 b) { return LW_MM(max_epi32)(a, b); }
LW_INLINE vi32 vi32_and(vi32 a, vi32 b) { return LW_MM_SI(and_si)(a, b); }
LW_INLINE vi32 vi32_or(vi32 a, vi32 b) { return LW_MM_SI(or_si)(a, b); }
LW_INLINE vi32 vi32_xor(vi32 a, vi32 b) { return LW_MM_SI(xor_si)(a, b); }
LW_INLINE vi32 vi32_shift_left(vi32 x, uint8_t bits) { return LW_MM(slli_epi32)(x, bits); }
LW_INLINE vi32 vi32_shift_right(vi32 x, uint8_t bits) { return LW_MM(srai_epi32)(x, bits); }
LW_INLINE vi32 vi32_shift_right_unsigned(vi32 x, uint8_t bits) {
  return LW_MM(srli_epi32)(x, bits);
}
LW_INLINE vi32 vi32_round(vf32 x) { return LW_MM(cvtps_epi32)(x); }
LW_INLINE vf32 vf32_set(float x) { return LW_MM(set1_ps)(x); }
LW_INLINE vf32 vf32_load(const float *p) { return LW_MM(loadu_ps)(p); }
LW_INLINE void vf32_store(float *p, vf32 x) { LW_MM(storeu_ps)(p, x); }
LW_INLINE vi32 vf32_bits(vf32 x) { return LW_MM_SI(castps_si)(x); }
LW_INLINE vf32 vf32_from_i32(vi32 x) { return LW_MM(cvtepi32_ps)(x); }
LW_INLINE vf32 vf32_add(vf32 a, vf32 b) { return LW_MM(add_ps)(a, b); }
LW_INLINE vf32 vf32_sub(vf32 a, vf32 b) { return LW_MM(sub_ps)(a, b); }
LW_INLINE vf32 vf32_mul(vf32 a, vf32 b) { return LW_MM(mul_ps)(a, b); }
LW_INLINE vf32 vf32_div(vf32 a, vf32 b) { return LW_MM(div_ps)(a, b); }
LW_INLINE vf32 vf32_fma(vf32 a, vf32 b, vf32 c) { return LW_MM(fmadd_ps)(a, b, c); }
LW_INLINE vf32 vf32_fnma(vf32 a, vf32 b, vf32 c) { return LW_MM(fnmadd_ps)(a, b, c); }
LW_INLINE vf32 vf32_sqrt(vf32 x) { return LW_MM(sqrt_ps)(x); }
LW_INLINE vf32 vf32_round(vf32 x) { return LW_MM_ROUND(x, _MM_FROUND_TO_NEAREST_INT); }
LW_INLINE vf32 vf32_floor(vf32 x) { return LW_MM_ROUND(x, _MM_FROUND_TO_NEG_INF); }
LW_INLINE vf32 vf32_ceil(vf32 x) { return LW_MM_ROUND(x, _MM_FROUND_TO_POS_INF); }
LW_INLINE vf32 vf32_trunc(vf32 x) { return LW_MM_ROUND(x, _MM_FROUND_TO_ZERO); }
LW_INLINE vmask vf32_eq(vf32 a, vf32 b) { return LW_MM_COMPARE(a, b, _CMP_EQ_OQ); }
LW_INLINE vmask vf32_lt(vf32 a, vf32 b) { return LW_MM_COMPARE(a, b, _CMP_LT_OQ); }
LW_INLINE vmask vf32_le(vf32 a, vf32 b) { return LW_MM_COMPARE(a, b, _CMP_LE_OQ); }
LW_INLINE vmask vf32_is_nan(vf32 x) { return LW_MM_COMPARE(x, x, _CMP_UNORD_Q); }
LW_INLINE vf32 vf32_min_fast(vf32 a, vf32 b) { return LW_MM(min_ps)(a, b); }
LW_INLINE vf32 vf32_max_fast(vf32 a, vf32 b) { return LW_MM(max_ps)(a, b); }
LW_INLINE vf32 vf32_from_f16(vu16 x) { return LW_MM(cvtph_ps)(x); }
LW_INLINE vu16 vf32_to_f16(vf32 x) { return LW_MM(cvtps_ph)(x, _MM_FROUND_TO_NEAREST_INT); }
LW_INLINE vf32 vf32_from_bf16(vu16 x) {
  return vf32_of_bits(vi32_shift_left(LW_MM(cvtepu16_epi32)(x), 16));
}

// These need two of the including header's own.
LW_INLINE vf32 vf32_select(vmask m, vf32 a, vf32 b);
LW_INLINE vi32 vi32_blend_halves(vi32 low, vi32 high); // of each lane
LW_INLINE vf32 vf32_min(vf32 a, vf32 b) {
  return vf32_select(vf32_is_nan(a), a, LW_MM(min_ps)(a, b));
}
LW_INLINE vf32 vf32_max(vf32 a, vf32 b) {
  return vf32_select(vf32_is_nan(a), a, LW_MM(max_ps)(a, b));
}

LW_INLINE vi32 vi32_interleave_high(vi32 even, vi32 odd) {
  return vi32_blend_halves(LW_MM(srli_epi32)(even, 16), odd);
}

LW_INLINE vi32 vf32_interleave_bf16(vf32 even, vf32 odd) {
  const vi32 kept = vi32_interleave_high(vf32_bits(even), vf32_bits(odd));
  const vi32 rest = vi32_blend_halves(vf32_bits(even), LW_MM(slli_epi32)(vf32_bits(odd), 16));
  // With the last kept bit folded into the rest, only what exceeds a half rounds up.
  const vi32 one = LW_MM(set1_epi16)(1);
  const vi32 excess =
      LW_MM(subs_epu16)(vi32_or(rest, vi32_and(kept, one)), LW_MM(set1_epi16)(INT16_MIN));
  return LW_MM(add_epi16)(kept, LW_MM(min_epu16)(excess, one));
}

// Transposes each square of four rows by four lanes.
LW_INLINE void transpose_quads(const vf32 *rows, vf32 *quads) {
  LW_UNROLL
  for (int i = 0; i < LW_LANES; i += 4) {
    const vf32 low01 = LW_MM(unpacklo_ps)(rows[i], rows[i + 1]);
    const vf32 high01 = LW_MM(unpackhi_ps)(rows[i], rows[i + 1]);
    const vf32 low23 = LW_MM(unpacklo_ps)(rows[i + 2], rows[i + 3]);
    const vf32 high23 = LW_MM(unpackhi_ps)(rows[i + 2], rows[i + 3]);
    quads[i] = LW_MM(shuffle_ps)(low01, low23, 0x44);
    quads[i + 1] = LW_MM(shuffle_ps)(low01, low23, 0xEE);
    quads[i + 2] = LW_MM(shuffle_ps)(high01, high23, 0x44);
    quads[i + 3] = LW_MM(shuffle_ps)(high01, high23, 0xEE);
  }
}

#endif
