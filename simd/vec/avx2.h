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

#define LW_MM(name) _mm256_##name
#define LW_MM_SI(name) _mm256_##name##256
#define LW_MM_ROUND _mm256_round_ps
#define LW_MM_COMPARE _mm256_cmp_ps
#include "simd/vec/x86.h"

LW_INLINE vi32 vi32_load_i8(const int8_t *p) { return _mm256_cvtepi8_epi32(_mm_loadu_si64(p)); }
LW_INLINE void vi32_store_i8_pair(int8_t *p, vi32 a, vi32 b) {
  const __m256i words = _mm256_permute4x64_epi64(_mm256_packs_epi32(a, b), 0xD8);
  _mm_storeu_si128((__m128i *)p, _mm_packs_epi16(_mm256_castsi256_si128(words),
                                                 _mm256_extracti128_si256(words, 1)));
}
LW_INLINE vi32 vi32_load_u8(const uint8_t *p) { return _mm256_cvtepu8_epi32(_mm_loadu_si64(p)); }
LW_INLINE vmask vi32_eq(vi32 a, vi32 b) { return _mm256_castsi256_ps(_mm256_cmpeq_epi32(a, b)); }
LW_INLINE vmask vi32_lt(vi32 a, vi32 b) { return _mm256_castsi256_ps(_mm256_cmpgt_epi32(b, a)); }

LW_INLINE vmask vmask_and(vmask a, vmask b) { return _mm256_and_ps(a, b); }
LW_INLINE vmask vmask_or(vmask a, vmask b) { return _mm256_or_ps(a, b); }
LW_INLINE bool vmask_any(vmask m) { return _mm256_movemask_ps(m) != 0; }
LW_INLINE bool vmask_all(vmask m) { return _mm256_movemask_ps(m) == 0xFF; }
LW_INLINE vmask vmask_first(size_t count) {
  return vi32_lt(_mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7), vi32_set((int32_t)count));
}

LW_INLINE float vf32_first(vf32 x) { return _mm256_cvtss_f32(x); }
LW_INLINE vf32 vf32_abs(vf32 x) { return _mm256_andnot_ps(vf32_set(-0.0f), x); }
LW_INLINE vf32 vf32_select(vmask m, vf32 a, vf32 b) { return _mm256_blendv_ps(b, a, m); }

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

LW_INLINE vu16 vf32_to_bf16(vf32 x) {
  const vi32 odd = vi32_and(_mm256_srli_epi32(vf32_bits(x), 16), vi32_set(1));
  const vi32 rounded = vi32_add(vi32_add(vf32_bits(x), vi32_set(0x7FFF)), odd);
  // All ones is a NaN too.
  const vi32 bits = _mm256_srli_epi32(vi32_or(rounded, vf32_bits(vf32_is_nan(x))), 16);
  return _mm_packus_epi32(_mm256_castsi256_si128(bits), _mm256_extracti128_si256(bits, 1));
}

LW_INLINE vi32 vi32_blend_halves(vi32 low, vi32 high) {
  return _mm256_blend_epi16(low, high, 0xAA);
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
  transpose_quads(rows, quads);
  LW_UNROLL
  for (int i = 0; i < 4; i++) {
    rows[i] = _mm256_permute2f128_ps(quads[i], quads[i + 4], 0x20);
    rows[i + 4] = _mm256_permute2f128_ps(quads[i], quads[i + 4], 0x31);
  }
}

#endif
