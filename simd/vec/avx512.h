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

#define LW_MM(name) _mm512_##name
#define LW_MM_SI(name) _mm512_##name##512
#define LW_MM_ROUND _mm512_roundscale_ps
#define LW_MM_COMPARE _mm512_cmp_ps_mask
#include "simd/vec/x86.h"

LW_INLINE vi32 vi32_load_i8(const int8_t *p) {
  return _mm512_cvtepi8_epi32(_mm_loadu_si128((const __m128i *)p));
}
LW_INLINE void vi32_store_i8_pair(int8_t *p, vi32 a, vi32 b) {
  _mm_storeu_si128((__m128i *)p, _mm512_cvtepi32_epi8(a));
  _mm_storeu_si128((__m128i *)p + 1, _mm512_cvtepi32_epi8(b));
}
LW_INLINE vi32 vi32_load_u8(const uint8_t *p) {
  return _mm512_cvtepu8_epi32(_mm_loadu_si128((const __m128i *)p));
}
LW_INLINE vmask vi32_eq(vi32 a, vi32 b) { return _mm512_cmpeq_epi32_mask(a, b); }
LW_INLINE vmask vi32_lt(vi32 a, vi32 b) { return _mm512_cmpgt_epi32_mask(b, a); }

LW_INLINE vmask vmask_and(vmask a, vmask b) { return (vmask)(a & b); }
LW_INLINE vmask vmask_or(vmask a, vmask b) { return (vmask)(a | b); }
LW_INLINE bool vmask_any(vmask m) { return m != 0; }
LW_INLINE bool vmask_all(vmask m) { return m == 0xFFFF; }
LW_INLINE vmask vmask_first(size_t count) { return (vmask)((1U << count) - 1); }

LW_INLINE float vf32_first(vf32 x) { return _mm_cvtss_f32(_mm512_castps512_ps128(x)); }
LW_INLINE vf32 vf32_abs(vf32 x) {
  return vf32_of_bits(vi32_and(vf32_bits(x), vi32_set(INT32_MAX)));
}
LW_INLINE vf32 vf32_select(vmask m, vf32 a, vf32 b) { return _mm512_mask_blend_ps(m, b, a); }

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

LW_INLINE vu16 vf32_to_bf16(vf32 x) {
  const vi32 odd = vi32_and(_mm512_srli_epi32(vf32_bits(x), 16), vi32_set(1));
  const vi32 rounded = vi32_add(vi32_add(vf32_bits(x), vi32_set(0x7FFF)), odd);
  const vi32 bits = _mm512_mask_blend_epi32(vf32_is_nan(x), rounded, vi32_set(0x7FC00000));
  return _mm512_cvtepi32_epi16(_mm512_srli_epi32(bits, 16));
}

LW_INLINE vi32 vi32_blend_halves(vi32 low, vi32 high) {
  return _mm512_mask_blend_epi16(0xAAAAAAAA, low, high);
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
  transpose_quads(rows, quads);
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
