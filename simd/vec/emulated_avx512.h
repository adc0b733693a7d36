// AVX-512 intrinsics for a CPU that has only AVX2, so that tests can check those kernels anywhere.
// SIMDe supplies most. The rest are written here from Intel's description, a lane at a time.
#ifndef LW_SIMD_VEC_EMULATED_AVX512_H
#define LW_SIMD_VEC_EMULATED_AVX512_H

#include <immintrin.h>
#include <stdint.h>
#include <string.h>

#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>

// Not inlined: that would multiply the time to compile an unrolled kernel.
#define EMULATED static __attribute__((noinline, unused))

typedef union emulated_vector {
  simde__m512 ps;
  simde__m512i si;
  __m256 half_ps[2];
  __m256i half_si[2];
  __m128i quarter[4];
  float f32[16];
  int32_t i32[16];
  uint16_t u16[32];
  int8_t i8[64];
  uint8_t u8[64];
} emulated_vector;

// Copies the lanes of `size` bytes that `mask` selects, and touches no others.
EMULATED void emulated_masked_copy(void *to, const void *from, uint64_t mask, size_t size) {
  for (size_t at = 0; mask != 0; mask >>= 1, at += size) {
    if (mask & 1) memcpy((char *)to + at, (const char *)from + at, size);
  }
}

static inline emulated_vector emulated_masked_load(uint64_t mask, const void *p, size_t size) {
  emulated_vector r = {.u8 = {0}};
  emulated_masked_copy(&r, p, mask, size);
  return r;
}

static inline void emulated_masked_store(void *p, uint64_t mask, emulated_vector x, size_t size) {
  emulated_masked_copy(p, &x, mask, size);
}

#define EMULATED_CONVERSION(name, lane)                                                            \
  EMULATED emulated_vector name(emulated_vector x) {                                               \
    emulated_vector r = {.u8 = {0}};                                                               \
    for (int i = 0; i < 16; i++) lane;                                                             \
    return r;                                                                                      \
  }

EMULATED_CONVERSION(emulated_widen_i8, r.i32[i] = (int32_t)x.i8[i])
EMULATED_CONVERSION(emulated_widen_u8, r.i32[i] = x.u8[i])
EMULATED_CONVERSION(emulated_widen_u16, r.i32[i] = x.u16[i])
EMULATED_CONVERSION(emulated_narrow_16, r.u16[i] = (uint16_t)x.i32[i])
EMULATED_CONVERSION(emulated_narrow_8, r.u8[i] = (uint8_t)x.i32[i])
EMULATED_CONVERSION(emulated_from_i32, r.f32[i] = (float)x.i32[i])
EMULATED_CONVERSION(emulated_to_i32, r.i32[i] = _mm_cvtss_si32(_mm_set_ss(x.f32[i])))
EMULATED_CONVERSION(emulated_from_f16, r.f32[i] = _cvtsh_ss(x.u16[i]))
EMULATED_CONVERSION(emulated_to_f16,
                    r.u16[i] = (uint16_t)_mm_extract_epi16(_mm_cvtps_ph(_mm_set_ss(x.f32[i]), 0),
                                                           0))

static inline simde__m512i emulated_shift_right(emulated_vector x, int bits) {
  for (int i = 0; i < 2; i++) x.half_si[i] = _mm256_srai_epi32(x.half_si[i], bits);
  return x.si;
}

// SIMDe's own rounds the product.
static inline simde__m512 emulated_fma(emulated_vector a, emulated_vector b, emulated_vector c) {
  for (int i = 0; i < 2; i++)
    c.half_ps[i] = _mm256_fmadd_ps(a.half_ps[i], b.half_ps[i], c.half_ps[i]);
  return c.ps;
}

EMULATED emulated_vector emulated_shuffle_quarters(emulated_vector a, emulated_vector b,
                                                   int order) {
  return (emulated_vector){.quarter = {a.quarter[order & 3], a.quarter[order >> 2 & 3],
                                       b.quarter[order >> 4 & 3], b.quarter[order >> 6 & 3]}};
}

#define EMULATED_REDUCTION(name, lane)                                                             \
  EMULATED emulated_vector name(emulated_vector x) {                                               \
    for (int half = 8; half > 0; half /= 2) {                                                      \
      for (int i = 0, j = half; i < half; i++, j++) lane;                                          \
    }                                                                                              \
    return x;                                                                                      \
  }

EMULATED_REDUCTION(emulated_sum, x.f32[i] += x.f32[j])
EMULATED_REDUCTION(emulated_sum_i32, x.i32[i] = (int32_t)((int64_t)x.i32[i] + x.i32[j]))
EMULATED_REDUCTION(emulated_max, x.f32[i] = x.f32[i] > x.f32[j] ? x.f32[i] : x.f32[j])
EMULATED_REDUCTION(emulated_min, x.f32[i] = x.f32[i] < x.f32[j] ? x.f32[i] : x.f32[j])

#define OF_PS(x) ((emulated_vector){.ps = (x)})
#define OF_SI(x) ((emulated_vector){.si = (x)})
#define OF_HALF(x) ((emulated_vector){.half_si = {(x)}})
#define OF_QUARTER(x) ((emulated_vector){.quarter = {(x)}})

// These replace any of SIMDe's macros, which only a system header may do without a warning.
#pragma GCC system_header
// NOLINTBEGIN(bugprone-reserved-identifier): these are the intrinsics' names.
#define _mm512_maskz_loadu_ps(m, p) emulated_masked_load(m, p, 4).ps
#define _mm512_maskz_loadu_epi8(m, p) emulated_masked_load(m, p, 1).si
#define _mm256_maskz_loadu_epi16(m, p) emulated_masked_load(m, p, 2).half_si[0]
#define _mm512_mask_storeu_ps(p, m, x) emulated_masked_store(p, m, OF_PS(x), 4)
#define _mm512_mask_storeu_epi8(p, m, x) emulated_masked_store(p, m, OF_SI(x), 1)
#define _mm256_mask_storeu_epi16(p, m, x) emulated_masked_store(p, m, OF_HALF(x), 2)
#define _mm512_cvtepi8_epi32(x) emulated_widen_i8(OF_QUARTER(x)).si
#define _mm512_cvtepu8_epi32(x) emulated_widen_u8(OF_QUARTER(x)).si
#define _mm512_cvtepu16_epi32(x) emulated_widen_u16(OF_HALF(x)).si
#define _mm512_cvtepi32_epi16(x) emulated_narrow_16(OF_SI(x)).half_si[0]
#define _mm512_cvtepi32_epi8(x) emulated_narrow_8(OF_SI(x)).quarter[0]
#define _mm512_cvtepi32_ps(x) emulated_from_i32(OF_SI(x)).ps
#define _mm512_cvtps_epi32(x) emulated_to_i32(OF_PS(x)).si
#define _mm512_cvtph_ps(x) emulated_from_f16(OF_HALF(x)).ps
#define _mm512_cvtps_ph(x, nearest) emulated_to_f16(OF_PS(x)).half_si[0]
#define _mm512_srai_epi32(x, bits) emulated_shift_right(OF_SI(x), bits)
#define _mm512_fmadd_ps(a, b, c) emulated_fma(OF_PS(a), OF_PS(b), OF_PS(c))
#define _mm512_fnmadd_ps(a, b, c) emulated_fma(OF_PS(-(a)), OF_PS(b), OF_PS(c))
#define _mm512_shuffle_f32x4(a, b, order) emulated_shuffle_quarters(OF_PS(a), OF_PS(b), order).ps
#define _mm512_reduce_add_ps(x) emulated_sum(OF_PS(x)).f32[0]
#define _mm512_reduce_add_epi32(x) emulated_sum_i32(OF_SI(x)).i32[0]
#define _mm512_reduce_max_ps(x) emulated_max(OF_PS(x)).f32[0]
#define _mm512_reduce_min_ps(x) emulated_min(OF_PS(x)).f32[0]
// NOLINTEND(bugprone-reserved-identifier)

#endif
