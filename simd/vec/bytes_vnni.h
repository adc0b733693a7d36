// The vocabulary of simd/gemm/ukernels/int8/panel.h in AVX-512 with VNNI.
#ifndef LW_SIMD_VEC_BYTES_VNNI_H
#define LW_SIMD_VEC_BYTES_VNNI_H

enum { DOT_MR = 12 };

LW_INLINE vi32 bytes_load(const void *p) { return _mm512_loadu_si512(p); }
LW_INLINE void bytes_store(void *p, vi32 x) { _mm512_storeu_si512(p, x); }

LW_INLINE vi32 bytes_load_twelves(const uint8_t *p) {
  const vi32 spread = _mm512_setr_epi32(0, 1, 2, 0, 3, 4, 5, 0, 6, 7, 8, 0, 9, 10, 11, 0);
  return _mm512_permutexvar_epi32(spread, _mm512_maskz_loadu_epi8(UINT64_MAX >> 16, p));
}

LW_INLINE void bytes_store_twelves(uint8_t *p, vi32 x) {
  const vi32 gather = _mm512_setr_epi32(0, 1, 2, 4, 5, 6, 8, 9, 10, 12, 13, 14, 0, 0, 0, 0);
  _mm512_mask_storeu_epi8(p, UINT64_MAX >> 16, _mm512_permutexvar_epi32(gather, x));
}

LW_INLINE void bytes_store_narrowed(void *p, const vi32 *x) {
  _mm_storeu_si128(p, _mm512_cvtepi32_epi8(x[0]));
}

LW_INLINE vi32 bytes_add(vi32 a, vi32 b) { return _mm512_add_epi8(a, b); }
LW_INLINE vi32 bytes_negate_where(vi32 x, vi32 signs) {
  return _mm512_mask_sub_epi8(x, _mm512_movepi8_mask(signs), _mm512_setzero_si512(), x);
}
LW_INLINE vi32 bytes_high_nibbles(vi32 x) {
  return vi32_and(vi32_shift_right_unsigned(x, 4), _mm512_set1_epi8(15));
}

LW_INLINE vi32 bytes_look_up(const uint8_t table[32], bool counts, vi32 indices) {
  (void)counts;
  const vi32 low = _mm512_broadcast_i32x4(_mm_loadu_si128((const __m128i *)table));
  const vi32 high = _mm512_broadcast_i32x4(_mm_loadu_si128((const __m128i *)table + 1));
  const __mmask64 beyond = _mm512_test_epi8_mask(indices, _mm512_set1_epi8(16));
  return _mm512_mask_shuffle_epi8(_mm512_shuffle_epi8(low, indices), beyond, high, indices);
}

LW_INLINE vi32 bytes_shuffle(vi32 x, vi32 indices) { return _mm512_shuffle_epi8(x, indices); }

LW_INLINE vi32 bytes_repeat_quad(const int32_t *p) { return vi32_set(*p); }

#define DOT_IS_VNNI
LW_INLINE vi32 bytes_dot(vi32 sum, vi32 unsigned_bytes, vi32 signed_bytes) {
#ifdef LW_SIMDE
  return _mm512_dpbusd_epi32(sum, unsigned_bytes, signed_bytes);
#else
  // Given the intrinsic, GCC copies every sum to another register and back.
  __asm__("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(unsigned_bytes), "v"(signed_bytes));
  return sum;
#endif
}

// Adds to each lane the products of its two pairs of signed words.
LW_INLINE vi32 words_dot(vi32 sum, vi32 a, vi32 b) {
#ifdef LW_SIMDE
  return _mm512_add_epi32(sum, _mm512_madd_epi16(a, b));
#else
  __asm__("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
#endif
}

#include "simd/vec/bytes_dot.h"

#endif
