// The vocabulary of simd/vec/vec.h in AVX-512 (F, BW, DQ and VL).
#ifndef LW_SIMD_VEC_AVX512_H
#define LW_SIMD_VEC_AVX512_H

#ifdef LW_SIMDE
#include "simd/vec/emulated_avx512.h"
#else
#include <immintrin.h>
#endif

enum { LW_LANES = 16, LW_VECTOR_REGISTERS = 32 };

typedef __m512 vf32;
typedef __m512i vi32;
typedef __m256i vu16;
typedef __mmask16 vmask;

LW_INLINE vi32 vi32_set(int32_t x) { return _mm512_set1_epi32(x); }
LW_INLINE vi32 vi32_load(const int32_t *p) { return _mm512_loadu_si512(p); }
LW_INLINE void vi32_store(int32_t *p, vi32 x) { _mm512_storeu_si512(p, x); }
LW_INLINE vi32 vi32_load_i8(const int8_t *p) {
  return _mm512_cvtepi8_epi32(_mm_loadu_si128((const __m128i *)p));
}
LW_INLINE vi32 vi32_load_u8(const uint8_t *p) {
  return _mm512_cvtepu8_epi32(_mm_loadu_si128((const __m128i *)p));
}
LW_INLINE vi32 vi32_add(vi32 a, vi32 b) { return _mm512_add_epi32(a, b); }
LW_INLINE vi32 vi32_sub(vi32 a, vi32 b) { return _mm512_sub_epi32(a, b); }
LW_INLINE vi32 vi32_mul(vi32 a, vi32 b) { return _mm512_mullo_epi32(a, b); }
LW_INLINE vi32 vi32_min(vi32 a, vi32 b) { return _mm512_min_epi32(a, b); }
LW_INLINE vi32 vi32_max(vi32 a, vi32 b) { return _mm512_max_epi32(a, b); }
LW_INLINE vi32 vi32_and(vi32 a, vi32 b) { return _mm512_and_si512(a, b); }
LW_INLINE vi32 vi32_or(vi32 a, vi32 b) { return _mm512_or_si512(a, b); }
LW_INLINE vi32 vi32_xor(vi32 a, vi32 b) { return _mm512_xor_si512(a, b); }
LW_INLINE vi32 vi32_shift_left(vi32 x, uint8_t bits) { return _mm512_slli_epi32(x, bits); }
LW_INLINE vi32 vi32_shift_right(vi32 x, uint8_t bits) { return _mm512_srai_epi32(x, bits); }
LW_INLINE vi32 vi32_shift_right_unsigned(vi32 x, uint8_t bits) {
  return _mm512_srli_epi32(x, bits);
}
LW_INLINE vmask vi32_eq(vi32 a, vi32 b) { return _mm512_cmpeq_epi32_mask(a, b); }
LW_INLINE vmask vi32_lt(vi32 a, vi32 b) { return _mm512_cmpgt_epi32_mask(b, a); }
LW_INLINE vi32 vi32_round(vf32 x) { return _mm512_cvtps_epi32(x); }

LW_INLINE vmask vmask_and(vmask a, vmask b) { return (vmask)(a & b); }
LW_INLINE vmask vmask_or(vmask a, vmask b) { return (vmask)(a | b); }
LW_INLINE bool vmask_any(vmask m) { return m != 0; }
LW_INLINE bool vmask_all(vmask m) { return m == 0xFFFF; }
LW_INLINE vmask vmask_first(size_t count) { return (vmask)((1U << count) - 1); }

LW_INLINE vf32 vf32_set(float x) { return _mm512_set1_ps(x); }
LW_INLINE vf32 vf32_load(const float *p) { return _mm512_loadu_ps(p); }
LW_INLINE void vf32_store(float *p, vf32 x) { _mm512_storeu_ps(p, x); }
LW_INLINE float vf32_first(vf32 x) { return _mm_cvtss_f32(_mm512_castps512_ps128(x)); }
LW_INLINE vi32 vf32_bits(vf32 x) { return _mm512_castps_si512(x); }
LW_INLINE vf32 vf32_of_bits(vi32 x) { return _mm512_castsi512_ps(x); }
LW_INLINE vf32 vf32_from_i32(vi32 x) { return _mm512_cvtepi32_ps(x); }
LW_INLINE vf32 vf32_add(vf32 a, vf32 b) { return _mm512_add_ps(a, b); }
LW_INLINE vf32 vf32_sub(vf32 a, vf32 b) { return _mm512_sub_ps(a, b); }
LW_INLINE vf32 vf32_mul(vf32 a, vf32 b) { return _mm512_mul_ps(a, b); }
LW_INLINE vf32 vf32_div(vf32 a, vf32 b) { return _mm512_div_ps(a, b); }
LW_INLINE vf32 vf32_fma(vf32 a, vf32 b, vf32 c) { return _mm512_fmadd_ps(a, b, c); }
LW_INLINE vf32 vf32_fnma(vf32 a, vf32 b, vf32 c) { return _mm512_fnmadd_ps(a, b, c); }
LW_INLINE vf32 vf32_sqrt(vf32 x) { return _mm512_sqrt_ps(x); }
LW_INLINE vf32 vf32_abs(vf32 x) {
  return vf32_of_bits(vi32_and(vf32_bits(x), vi32_set(INT32_MAX)));
}
LW_INLINE vf32 vf32_round(vf32 x) { return _mm512_roundscale_ps(x, _MM_FROUND_TO_NEAREST_INT); }
LW_INLINE vf32 vf32_floor(vf32 x) { return _mm512_roundscale_ps(x, _MM_FROUND_TO_NEG_INF); }
LW_INLINE vf32 vf32_ceil(vf32 x) { return _mm512_roundscale_ps(x, _MM_FROUND_TO_POS_INF); }
LW_INLINE vf32 vf32_trunc(vf32 x) { return _mm512_roundscale_ps(x, _MM_FROUND_TO_ZERO); }
LW_INLINE vmask vf32_eq(vf32 a, vf32 b) { return _mm512_cmp_ps_mask(a, b, _CMP_EQ_OQ); }
LW_INLINE vmask vf32_lt(vf32 a, vf32 b) { return _mm512_cmp_ps_mask(a, b, _CMP_LT_OQ); }
LW_INLINE vmask vf32_le(vf32 a, vf32 b) { return _mm512_cmp_ps_mask(a, b, _CMP_LE_OQ); }
LW_INLINE vmask vf32_is_nan(vf32 x) { return _mm512_cmp_ps_mask(x, x, _CMP_UNORD_Q); }
LW_INLINE vf32 vf32_select(vmask m, vf32 a, vf32 b) { return _mm512_mask_blend_ps(m, b, a); }
LW_INLINE vf32 vf32_min_fast(vf32 a, vf32 b) { return _mm512_min_ps(a, b); }
LW_INLINE vf32 vf32_max_fast(vf32 a, vf32 b) { return _mm512_max_ps(a, b); }
LW_INLINE vf32 vf32_min(vf32 a, vf32 b) {
  return vf32_select(vf32_is_nan(a), a, _mm512_min_ps(a, b));
}
LW_INLINE vf32 vf32_max(vf32 a, vf32 b) {
  return vf32_select(vf32_is_nan(a), a, _mm512_max_ps(a, b));
}

LW_INLINE vu16 vu16_load(const uint16_t *p) { return _mm256_loadu_si256((const __m256i *)p); }
LW_INLINE void vu16_store(uint16_t *p, vu16 x) { _mm256_storeu_si256((__m256i *)p, x); }
LW_INLINE vu16 vu16_load_part(const uint16_t *p, size_t count) {
  return _mm256_maskz_loadu_epi16(vmask_first(count), p);
}
LW_INLINE void vu16_store_part(uint16_t *p, vu16 x, size_t count) {
  _mm256_mask_storeu_epi16(p, vmask_first(count), x);
}
LW_INLINE vf32 vf32_load_part(const float *p, size_t count) {
  return _mm512_maskz_loadu_ps(vmask_first(count), p);
}
LW_INLINE void vf32_store_part(float *p, vf32 x, size_t count) {
  _mm512_mask_storeu_ps(p, vmask_first(count), x);
}

LW_INLINE vf32 vf32_from_f16(vu16 x) { return _mm512_cvtph_ps(x); }
LW_INLINE vu16 vf32_to_f16(vf32 x) { return _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT); }
LW_INLINE vf32 vf32_from_bf16(vu16 x) {
  return vf32_of_bits(vi32_shift_left(_mm512_cvtepu16_epi32(x), 16));
}

LW_INLINE vu16 vf32_to_bf16(vf32 x) {
  const vi32 odd = vi32_and(_mm512_srli_epi32(vf32_bits(x), 16), vi32_set(1));
  const vi32 rounded = vi32_add(vi32_add(vf32_bits(x), vi32_set(0x7FFF)), odd);
  const vi32 bits = _mm512_mask_blend_epi32(vf32_is_nan(x), rounded, vi32_set(0x7FC00000));
  return _mm512_cvtepi32_epi16(_mm512_srli_epi32(bits, 16));
}

LW_INLINE vi32 vi32_interleave_high(vi32 even, vi32 odd) {
  return _mm512_mask_blend_epi16(0xAAAAAAAA, _mm512_srli_epi32(even, 16), odd);
}

LW_INLINE vi32 vf32_interleave_bf16(vf32 even, vf32 odd) {
  const vi32 kept = vi32_interleave_high(vf32_bits(even), vf32_bits(odd));
  const vi32 rest =
      _mm512_mask_blend_epi16(0xAAAAAAAA, vf32_bits(even), _mm512_slli_epi32(vf32_bits(odd), 16));
  // With the last kept bit folded into the rest, only what exceeds a half rounds up.
  const vi32 one = _mm512_set1_epi16(1);
  const vi32 excess =
      _mm512_subs_epu16(vi32_or(rest, vi32_and(kept, one)), _mm512_set1_epi16(INT16_MIN));
  return _mm512_add_epi16(kept, _mm512_min_epu16(excess, one));
}

LW_INLINE vf32 vf32_swap_neighbours(vf32 x) { return _mm512_shuffle_ps(x, x, 0xB1); }

LW_INLINE float vf32_reduce_add(vf32 x) { return _mm512_reduce_add_ps(x); }
LW_INLINE int32_t vi32_reduce_add(vi32 x) { return _mm512_reduce_add_epi32(x); }
LW_INLINE float vf32_reduce_max(vf32 x) {
  return vmask_any(vf32_is_nan(x)) ? __builtin_nanf("") : _mm512_reduce_max_ps(x);
}
LW_INLINE float vf32_reduce_min(vf32 x) {
  return vmask_any(vf32_is_nan(x)) ? __builtin_nanf("") : _mm512_reduce_min_ps(x);
}

LW_INLINE void vf32_transpose(vf32 rows[LW_LANES]) {
  vf32 quads[LW_LANES];
  LW_UNROLL
  for (int i = 0; i < LW_LANES; i += 4) {
    const vf32 low01 = _mm512_unpacklo_ps(rows[i], rows[i + 1]);
    const vf32 high01 = _mm512_unpackhi_ps(rows[i], rows[i + 1]);
    const vf32 low23 = _mm512_unpacklo_ps(rows[i + 2], rows[i + 3]);
    const vf32 high23 = _mm512_unpackhi_ps(rows[i + 2], rows[i + 3]);
    quads[i] = _mm512_shuffle_ps(low01, low23, 0x44);
    quads[i + 1] = _mm512_shuffle_ps(low01, low23, 0xEE);
    quads[i + 2] = _mm512_shuffle_ps(high01, high23, 0x44);
    quads[i + 3] = _mm512_shuffle_ps(high01, high23, 0xEE);
  }
  LW_UNROLL
  for (int i = 0; i < 4; i++) {
    const vf32 even01 = _mm512_shuffle_f32x4(quads[i], quads[i + 4], 0x88);
    const vf32 odd01 = _mm512_shuffle_f32x4(quads[i], quads[i + 4], 0xDD);
    const vf32 even23 = _mm512_shuffle_f32x4(quads[i + 8], quads[i + 12], 0x88);
    const vf32 odd23 = _mm512_shuffle_f32x4(quads[i + 8], quads[i + 12], 0xDD);
    rows[i] = _mm512_shuffle_f32x4(even01, even23, 0x88);
    rows[i + 4] = _mm512_shuffle_f32x4(odd01, odd23, 0x88);
    rows[i + 8] = _mm512_shuffle_f32x4(even01, even23, 0xDD);
    rows[i + 12] = _mm512_shuffle_f32x4(odd01, odd23, 0xDD);
  }
}

#endif
