// The vocabulary of simd/vec/vec.h in AVX2, with FMA and F16C.
#ifndef LW_SIMD_VEC_AVX2_H
#define LW_SIMD_VEC_AVX2_H

#include <immintrin.h>

#include "simd/vec/words.h"

enum { LW_LANES = 8, LW_VECTOR_REGISTERS = 16 };

typedef __m256 vf32;
typedef __m256i vi32;
typedef __m128i vu16;
typedef __m256 vmask;

LW_INLINE vi32 vi32_set(int32_t x) { return _mm256_set1_epi32(x); }
LW_INLINE vi32 vi32_load(const int32_t *p) { return _mm256_loadu_si256((const __m256i *)p); }
LW_INLINE void vi32_store(int32_t *p, vi32 x) { _mm256_storeu_si256((__m256i *)p, x); }
LW_INLINE vi32 vi32_load_i8(const int8_t *p) { return _mm256_cvtepi8_epi32(_mm_loadu_si64(p)); }
LW_INLINE vi32 vi32_load_u8(const uint8_t *p) { return _mm256_cvtepu8_epi32(_mm_loadu_si64(p)); }
LW_INLINE vi32 vi32_add(vi32 a, vi32 b) { return _mm256_add_epi32(a, b); }
LW_INLINE vi32 vi32_sub(vi32 a, vi32 b) { return _mm256_sub_epi32(a, b); }
LW_INLINE vi32 vi32_mul(vi32 a, vi32 b) { return _mm256_mullo_epi32(a, b); }
LW_INLINE vi32 vi32_min(vi32 a, vi32 b) { return _mm256_min_epi32(a, b); }
LW_INLINE vi32 vi32_max(vi32 a, vi32 b) { return _mm256_max_epi32(a, b); }
LW_INLINE vi32 vi32_and(vi32 a, vi32 b) { return _mm256_and_si256(a, b); }
LW_INLINE vi32 vi32_or(vi32 a, vi32 b) { return _mm256_or_si256(a, b); }
LW_INLINE vi32 vi32_xor(vi32 a, vi32 b) { return _mm256_xor_si256(a, b); }
LW_INLINE vi32 vi32_shift_left(vi32 x, int bits) { return _mm256_slli_epi32(x, bits); }
LW_INLINE vi32 vi32_shift_right(vi32 x, int bits) { return _mm256_srai_epi32(x, bits); }
LW_INLINE vi32 vi32_shift_right_unsigned(vi32 x, int bits) { return _mm256_srli_epi32(x, bits); }
LW_INLINE vmask vi32_eq(vi32 a, vi32 b) { return _mm256_castsi256_ps(_mm256_cmpeq_epi32(a, b)); }
LW_INLINE vmask vi32_lt(vi32 a, vi32 b) { return _mm256_castsi256_ps(_mm256_cmpgt_epi32(b, a)); }
LW_INLINE vi32 vi32_round(vf32 x) { return _mm256_cvtps_epi32(x); }

LW_INLINE vmask vmask_and(vmask a, vmask b) { return _mm256_and_ps(a, b); }
LW_INLINE vmask vmask_or(vmask a, vmask b) { return _mm256_or_ps(a, b); }
LW_INLINE bool vmask_any(vmask m) { return _mm256_movemask_ps(m) != 0; }
LW_INLINE bool vmask_all(vmask m) { return _mm256_movemask_ps(m) == 0xFF; }
LW_INLINE vmask vmask_first(size_t count) {
  return vi32_lt(_mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7), vi32_set((int32_t)count));
}

LW_INLINE vf32 vf32_set(float x) { return _mm256_set1_ps(x); }
LW_INLINE vf32 vf32_load(const float *p) { return _mm256_loadu_ps(p); }
LW_INLINE void vf32_store(float *p, vf32 x) { _mm256_storeu_ps(p, x); }
LW_INLINE float vf32_first(vf32 x) { return _mm256_cvtss_f32(x); }
LW_INLINE vi32 vf32_bits(vf32 x) { return _mm256_castps_si256(x); }
LW_INLINE vf32 vf32_of_bits(vi32 x) { return _mm256_castsi256_ps(x); }
LW_INLINE vf32 vf32_from_i32(vi32 x) { return _mm256_cvtepi32_ps(x); }
LW_INLINE vf32 vf32_add(vf32 a, vf32 b) { return _mm256_add_ps(a, b); }
LW_INLINE vf32 vf32_sub(vf32 a, vf32 b) { return _mm256_sub_ps(a, b); }
LW_INLINE vf32 vf32_mul(vf32 a, vf32 b) { return _mm256_mul_ps(a, b); }
LW_INLINE vf32 vf32_div(vf32 a, vf32 b) { return _mm256_div_ps(a, b); }
LW_INLINE vf32 vf32_fma(vf32 a, vf32 b, vf32 c) { return _mm256_fmadd_ps(a, b, c); }
LW_INLINE vf32 vf32_fnma(vf32 a, vf32 b, vf32 c) { return _mm256_fnmadd_ps(a, b, c); }
LW_INLINE vf32 vf32_sqrt(vf32 x) { return _mm256_sqrt_ps(x); }
LW_INLINE vf32 vf32_abs(vf32 x) { return _mm256_andnot_ps(vf32_set(-0.0f), x); }
LW_INLINE vf32 vf32_round(vf32 x) { return _mm256_round_ps(x, _MM_FROUND_TO_NEAREST_INT); }
LW_INLINE vf32 vf32_floor(vf32 x) { return _mm256_round_ps(x, _MM_FROUND_TO_NEG_INF); }
LW_INLINE vf32 vf32_ceil(vf32 x) { return _mm256_round_ps(x, _MM_FROUND_TO_POS_INF); }
LW_INLINE vf32 vf32_trunc(vf32 x) { return _mm256_round_ps(x, _MM_FROUND_TO_ZERO); }
LW_INLINE vmask vf32_eq(vf32 a, vf32 b) { return _mm256_cmp_ps(a, b, _CMP_EQ_OQ); }
LW_INLINE vmask vf32_lt(vf32 a, vf32 b) { return _mm256_cmp_ps(a, b, _CMP_LT_OQ); }
LW_INLINE vmask vf32_le(vf32 a, vf32 b) { return _mm256_cmp_ps(a, b, _CMP_LE_OQ); }
LW_INLINE vmask vf32_is_nan(vf32 x) { return _mm256_cmp_ps(x, x, _CMP_UNORD_Q); }
LW_INLINE vf32 vf32_select(vmask m, vf32 a, vf32 b) { return _mm256_blendv_ps(b, a, m); }
LW_INLINE vf32 vf32_min_fast(vf32 a, vf32 b) { return _mm256_min_ps(a, b); }
LW_INLINE vf32 vf32_max_fast(vf32 a, vf32 b) { return _mm256_max_ps(a, b); }
LW_INLINE vf32 vf32_min(vf32 a, vf32 b) {
  return vf32_select(vf32_is_nan(a), a, _mm256_min_ps(a, b));
}
LW_INLINE vf32 vf32_max(vf32 a, vf32 b) {
  return vf32_select(vf32_is_nan(a), a, _mm256_max_ps(a, b));
}

LW_INLINE vu16 vu16_load(const uint16_t *p) { return _mm_loadu_si128((const __m128i *)p); }
LW_INLINE void vu16_store(uint16_t *p, vu16 x) { _mm_storeu_si128((__m128i *)p, x); }

LW_INLINE vu16 vu16_load_part(const uint16_t *p, size_t count) {
  const lw_words words = lw_words_load(p, count * sizeof *p);
  return _mm_set_epi64x((long long)words.high, (long long)words.low);
}

LW_INLINE void vu16_store_part(uint16_t *p, vu16 x, size_t count) {
  const lw_words words = {(uint64_t)_mm_cvtsi128_si64(x), (uint64_t)_mm_extract_epi64(x, 1)};
  lw_words_store(p, words, count * sizeof *p);
}

// In pieces: masked stores take dozens of cycles on AMD, and masked loads fault under emulators.
LW_INLINE vf32 vf32_load_part(const float *p, size_t count) {
  if (count < 4) {
    return vf32_of_bits(_mm256_zextsi128_si256(vu16_load_part((const uint16_t *)p, 2 * count)));
  }
  const __m128i high = vu16_load_part((const uint16_t *)(p + 4), 2 * (count - 4));
  return _mm256_set_m128(_mm_castsi128_ps(high), _mm_loadu_ps(p));
}

LW_INLINE void vf32_store_part(float *p, vf32 x, size_t count) {
  __m128 rest = _mm256_castps256_ps128(x);
  if (count >= 4) {
    _mm_storeu_ps(p, rest);
    rest = _mm256_extractf128_ps(x, 1);
    p += 4;
    count -= 4;
  }
  vu16_store_part((uint16_t *)p, _mm_castps_si128(rest), 2 * count);
}

LW_INLINE vf32 vf32_from_f16(vu16 x) { return _mm256_cvtph_ps(x); }
LW_INLINE vu16 vf32_to_f16(vf32 x) { return _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT); }
LW_INLINE vf32 vf32_from_bf16(vu16 x) {
  return vf32_of_bits(vi32_shift_left(_mm256_cvtepu16_epi32(x), 16));
}

LW_INLINE vu16 vf32_to_bf16(vf32 x) {
  const vi32 odd = vi32_and(_mm256_srli_epi32(vf32_bits(x), 16), vi32_set(1));
  const vi32 rounded = vi32_add(vi32_add(vf32_bits(x), vi32_set(0x7FFF)), odd);
  // All ones is a NaN too.
  const vi32 bits = _mm256_srli_epi32(vi32_or(rounded, vf32_bits(vf32_is_nan(x))), 16);
  return _mm_packus_epi32(_mm256_castsi256_si128(bits), _mm256_extracti128_si256(bits, 1));
}

LW_INLINE vi32 vi32_interleave_high(vi32 even, vi32 odd) {
  return _mm256_blend_epi16(_mm256_srli_epi32(even, 16), odd, 0xAA);
}

LW_INLINE vi32 vf32_interleave_bf16(vf32 even, vf32 odd) {
  const vi32 kept = vi32_interleave_high(vf32_bits(even), vf32_bits(odd));
  const vi32 rest =
      _mm256_blend_epi16(vf32_bits(even), _mm256_slli_epi32(vf32_bits(odd), 16), 0xAA);
  // With the last kept bit folded into the rest, only what exceeds a half rounds up.
  const vi32 one = _mm256_set1_epi16(1);
  const vi32 excess =
      _mm256_subs_epu16(vi32_or(rest, vi32_and(kept, one)), _mm256_set1_epi16(INT16_MIN));
  return _mm256_add_epi16(kept, _mm256_min_epu16(excess, one));
}

LW_INLINE vf32 vf32_swap_neighbours(vf32 x) { return _mm256_permute_ps(x, 0xB1); }

LW_INLINE float vf32_reduce_add(vf32 x) {
  __m128 sum = _mm_add_ps(_mm256_castps256_ps128(x), _mm256_extractf128_ps(x, 1));
  sum = _mm_add_ps(sum, _mm_movehl_ps(sum, sum));
  return _mm_cvtss_f32(_mm_add_ss(sum, _mm_movehdup_ps(sum)));
}

LW_INLINE float vf32_reduce_max(vf32 x) {
  x = vf32_max(x, _mm256_permute2f128_ps(x, x, 1));
  x = vf32_max(x, _mm256_permute_ps(x, 0x4E));
  return vf32_first(vf32_max(x, vf32_swap_neighbours(x)));
}

LW_INLINE float vf32_reduce_min(vf32 x) {
  x = vf32_min(x, _mm256_permute2f128_ps(x, x, 1));
  x = vf32_min(x, _mm256_permute_ps(x, 0x4E));
  return vf32_first(vf32_min(x, vf32_swap_neighbours(x)));
}

LW_INLINE int32_t vi32_reduce_add(vi32 x) {
  __m128i sum = _mm_add_epi32(_mm256_castsi256_si128(x), _mm256_extracti128_si256(x, 1));
  sum = _mm_add_epi32(sum, _mm_shuffle_epi32(sum, 0x4E));
  return _mm_cvtsi128_si32(_mm_add_epi32(sum, _mm_shuffle_epi32(sum, 0xB1)));
}

LW_INLINE void vf32_transpose(vf32 rows[LW_LANES]) {
  vf32 quads[LW_LANES];
  LW_UNROLL
  for (int i = 0; i < LW_LANES; i += 4) {
    const vf32 low01 = _mm256_unpacklo_ps(rows[i], rows[i + 1]);
    const vf32 high01 = _mm256_unpackhi_ps(rows[i], rows[i + 1]);
    const vf32 low23 = _mm256_unpacklo_ps(rows[i + 2], rows[i + 3]);
    const vf32 high23 = _mm256_unpackhi_ps(rows[i + 2], rows[i + 3]);
    quads[i] = _mm256_shuffle_ps(low01, low23, 0x44);
    quads[i + 1] = _mm256_shuffle_ps(low01, low23, 0xEE);
    quads[i + 2] = _mm256_shuffle_ps(high01, high23, 0x44);
    quads[i + 3] = _mm256_shuffle_ps(high01, high23, 0xEE);
  }
  LW_UNROLL
  for (int i = 0; i < 4; i++) {
    rows[i] = _mm256_permute2f128_ps(quads[i], quads[i + 4], 0x20);
    rows[i + 4] = _mm256_permute2f128_ps(quads[i], quads[i + 4], 0x31);
  }
}

#endif
