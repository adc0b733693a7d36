// The vocabulary of simd/vec/vec.h in Armv8.0 NEON.
#ifndef LW_SIMD_VEC_NEON_H
#define LW_SIMD_VEC_NEON_H

#include <arm_neon.h>

#include "simd/vec/words.h"

enum { LW_LANES = 4, LW_VECTOR_REGISTERS = 32 };

typedef float32x4_t vf32;
typedef int32x4_t vi32;
typedef uint16x4_t vu16;
typedef uint32x4_t vmask;

LW_INLINE vi32 vi32_set(int32_t x) { return vdupq_n_s32(x); }
LW_INLINE vi32 vi32_load(const int32_t *p) { return vld1q_s32(p); }
LW_INLINE void vi32_store(int32_t *p, vi32 x) { vst1q_s32(p, x); }
LW_INLINE vi32 vi32_load_i8(const int8_t *p) {
  return vmovl_s16(vget_low_s16(vmovl_s8(vcreate_s8(lw_word_load(p, 4)))));
}
LW_INLINE void vi32_store_i8_pair(int8_t *p, vi32 a, vi32 b) {
  vst1_s8(p, vmovn_s16(vuzp1q_s16(vreinterpretq_s16_s32(a), vreinterpretq_s16_s32(b))));
}
LW_INLINE vi32 vi32_load_u8(const uint8_t *p) {
  return vreinterpretq_s32_u32(vmovl_u16(vget_low_u16(vmovl_u8(vcreate_u8(lw_word_load(p, 4))))));
}
// Unsigned, because GCC writes the signed forms with C's operators, whose overflow is undefined.
LW_INLINE vi32 vi32_add(vi32 a, vi32 b) { return (vi32)vaddq_u32((uint32x4_t)a, (uint32x4_t)b); }
LW_INLINE vi32 vi32_sub(vi32 a, vi32 b) { return (vi32)vsubq_u32((uint32x4_t)a, (uint32x4_t)b); }
LW_INLINE vi32 vi32_mul(vi32 a, vi32 b) { return (vi32)vmulq_u32((uint32x4_t)a, (uint32x4_t)b); }
LW_INLINE vi32 vi32_min(vi32 a, vi32 b) { return vminq_s32(a, b); }
LW_INLINE vi32 vi32_max(vi32 a, vi32 b) { return vmaxq_s32(a, b); }
LW_INLINE vi32 vi32_and(vi32 a, vi32 b) { return vandq_s32(a, b); }
LW_INLINE vi32 vi32_or(vi32 a, vi32 b) { return vorrq_s32(a, b); }
LW_INLINE vi32 vi32_xor(vi32 a, vi32 b) { return veorq_s32(a, b); }
LW_INLINE vi32 vi32_shift_left(vi32 x, int bits) { return (vi32)((uint32x4_t)x << bits); }
LW_INLINE vi32 vi32_shift_right(vi32 x, int bits) { return x >> bits; }
LW_INLINE vi32 vi32_shift_right_unsigned(vi32 x, int bits) { return (vi32)((uint32x4_t)x >> bits); }
LW_INLINE vmask vi32_eq(vi32 a, vi32 b) { return vceqq_s32(a, b); }
LW_INLINE vmask vi32_lt(vi32 a, vi32 b) { return vcltq_s32(a, b); }
LW_INLINE vi32 vi32_round(vf32 x) { return vcvtnq_s32_f32(x); }

LW_INLINE vmask vmask_and(vmask a, vmask b) { return vandq_u32(a, b); }
LW_INLINE vmask vmask_or(vmask a, vmask b) { return vorrq_u32(a, b); }
LW_INLINE bool vmask_any(vmask m) { return vmaxvq_u32(m) != 0; }
LW_INLINE bool vmask_all(vmask m) { return vminvq_u32(m) != 0; }
LW_INLINE vmask vmask_first(size_t count) {
  return vi32_lt((vi32){0, 1, 2, 3}, vi32_set((int32_t)count));
}

LW_INLINE vf32 vf32_set(float x) { return vdupq_n_f32(x); }
LW_INLINE vf32 vf32_load(const float *p) { return vld1q_f32(p); }
LW_INLINE void vf32_store(float *p, vf32 x) { vst1q_f32(p, x); }
LW_INLINE float vf32_first(vf32 x) { return vgetq_lane_f32(x, 0); }
LW_INLINE vi32 vf32_bits(vf32 x) { return vreinterpretq_s32_f32(x); }
LW_INLINE vf32 vf32_of_bits(vi32 x) { return vreinterpretq_f32_s32(x); }
LW_INLINE vf32 vf32_from_i32(vi32 x) { return vcvtq_f32_s32(x); }
LW_INLINE vf32 vf32_add(vf32 a, vf32 b) { return vaddq_f32(a, b); }
LW_INLINE vf32 vf32_sub(vf32 a, vf32 b) { return vsubq_f32(a, b); }
LW_INLINE vf32 vf32_mul(vf32 a, vf32 b) { return vmulq_f32(a, b); }
LW_INLINE vf32 vf32_div(vf32 a, vf32 b) { return vdivq_f32(a, b); }
LW_INLINE vf32 vf32_fma(vf32 a, vf32 b, vf32 c) { return vfmaq_f32(c, a, b); }
// a * b[lane] + c, in NEON only. Compilers keep these in order, and `c` in its register.
LW_INLINE vf32 vf32_fma_lane(vf32 a, vf32 b, int lane, vf32 c) {
  if (lane == 0) __asm__ volatile("fmla %0.4s, %1.4s, %2.s[0]" : "+w"(c) : "w"(a), "w"(b));
  if (lane == 1) __asm__ volatile("fmla %0.4s, %1.4s, %2.s[1]" : "+w"(c) : "w"(a), "w"(b));
  if (lane == 2) __asm__ volatile("fmla %0.4s, %1.4s, %2.s[2]" : "+w"(c) : "w"(a), "w"(b));
  if (lane == 3) __asm__ volatile("fmla %0.4s, %1.4s, %2.s[3]" : "+w"(c) : "w"(a), "w"(b));
  return c;
}
#ifdef LW_ISA_BF16
// Likewise with BFDOT, where each lane is a pair of bf16.
LW_INLINE vf32 vf32_dot_bf16_lane(vf32 a, vf32 b, int lane, vf32 c) {
  if (lane == 0) __asm__ volatile("bfdot %0.4s, %1.8h, %2.2h[0]" : "+w"(c) : "w"(a), "w"(b));
  if (lane == 1) __asm__ volatile("bfdot %0.4s, %1.8h, %2.2h[1]" : "+w"(c) : "w"(a), "w"(b));
  if (lane == 2) __asm__ volatile("bfdot %0.4s, %1.8h, %2.2h[2]" : "+w"(c) : "w"(a), "w"(b));
  if (lane == 3) __asm__ volatile("bfdot %0.4s, %1.8h, %2.2h[3]" : "+w"(c) : "w"(a), "w"(b));
  return c;
}
#endif
LW_INLINE vf32 vf32_fnma(vf32 a, vf32 b, vf32 c) { return vfmsq_f32(c, a, b); }
LW_INLINE vf32 vf32_sqrt(vf32 x) { return vsqrtq_f32(x); }
LW_INLINE vf32 vf32_abs(vf32 x) { return vabsq_f32(x); }
LW_INLINE vf32 vf32_round(vf32 x) { return vrndnq_f32(x); }
LW_INLINE vf32 vf32_floor(vf32 x) { return vrndmq_f32(x); }
LW_INLINE vf32 vf32_ceil(vf32 x) { return vrndpq_f32(x); }
LW_INLINE vf32 vf32_trunc(vf32 x) { return vrndq_f32(x); }
LW_INLINE vmask vf32_eq(vf32 a, vf32 b) { return vceqq_f32(a, b); }
LW_INLINE vmask vf32_lt(vf32 a, vf32 b) { return vcltq_f32(a, b); }
LW_INLINE vmask vf32_le(vf32 a, vf32 b) { return vcleq_f32(a, b); }
LW_INLINE vmask vf32_is_nan(vf32 x) { return vmvnq_u32(vceqq_f32(x, x)); }
LW_INLINE vf32 vf32_select(vmask m, vf32 a, vf32 b) { return vbslq_f32(m, a, b); }
LW_INLINE vf32 vf32_min_fast(vf32 a, vf32 b) { return vminq_f32(a, b); }
LW_INLINE vf32 vf32_max_fast(vf32 a, vf32 b) { return vmaxq_f32(a, b); }
LW_INLINE vf32 vf32_min(vf32 a, vf32 b) { return vminq_f32(a, b); }
LW_INLINE vf32 vf32_max(vf32 a, vf32 b) { return vmaxq_f32(a, b); }

LW_INLINE vu16 vu16_load(const uint16_t *p) { return vld1_u16(p); }
LW_INLINE void vu16_store(uint16_t *p, vu16 x) { vst1_u16(p, x); }
LW_INLINE vu16 vu16_load_part(const uint16_t *p, size_t count) {
  return vcreate_u16(lw_word_load(p, count * sizeof *p));
}
LW_INLINE void vu16_store_part(uint16_t *p, vu16 x, size_t count) {
  lw_word_store(p, vget_lane_u64(vreinterpret_u64_u16(x), 0), count * sizeof *p);
}

// One, two or four elements, and then zeros. In assembly, since compilers clear the rest again.
LW_INLINE uint16x8_t load_low_u16(const uint16_t *p, int count) {
  uint16x8_t x;
  if (count == 1)
    __asm__("ldr %h0, %1" : "=w"(x) : "m"(*p));
  else if (count == 2)
    __asm__("ldr %s0, %1" : "=w"(x) : "m"(*(const uint16_t (*)[2])p));
  else
    __asm__("ldr %d0, %1" : "=w"(x) : "m"(*(const uint16_t (*)[4])p));
  return x;
}

LW_INLINE vf32 vf32_load_part(const float *p, size_t count) {
  const lw_words words = lw_words_load(p, count * sizeof *p);
  return vcombine_f32(vcreate_f32(words.low), vcreate_f32(words.high));
}

LW_INLINE void vf32_store_part(float *p, vf32 x, size_t count) {
  const uint64x2_t bits = vreinterpretq_u64_f32(x);
  lw_words_store(p, (lw_words){vgetq_lane_u64(bits, 0), vgetq_lane_u64(bits, 1)},
                 count * sizeof *p);
}

LW_INLINE vf32 vf32_from_f16(vu16 x) { return vcvt_f32_f16(vreinterpret_f16_u16(x)); }
LW_INLINE vu16 vf32_to_f16(vf32 x) { return vreinterpret_u16_f16(vcvt_f16_f32(x)); }
LW_INLINE vf32 vf32_from_bf16(vu16 x) { return vreinterpretq_f32_u32(vshll_n_u16(x, 16)); }

LW_INLINE vu16 vf32_to_bf16(vf32 x) {
  const uint32x4_t bits =
      vbslq_u32(vceqq_f32(x, x), vreinterpretq_u32_f32(x), vdupq_n_u32(0x7FC00000));
  // The test gives -1 where the last kept bit is odd.
  const uint32x4_t half = vsubq_u32(vdupq_n_u32(0x7FFF), vtstq_u32(bits, vdupq_n_u32(0x10000)));
  return vaddhn_u32(bits, half);
}

LW_INLINE vi32 vi32_interleave_high(vi32 even, vi32 odd) {
  return vreinterpretq_s32_s16(vtrn2q_s16(vreinterpretq_s16_s32(even), vreinterpretq_s16_s32(odd)));
}

LW_INLINE vi32 vf32_interleave_bf16(vf32 even, vf32 odd) {
  const uint16x8_t kept = vtrn2q_u16(vreinterpretq_u16_f32(even), vreinterpretq_u16_f32(odd));
  const uint16x8_t rest = vtrn1q_u16(vreinterpretq_u16_f32(even), vreinterpretq_u16_f32(odd));
  // With the last kept bit folded into the rest, only what exceeds a half rounds up.
  const uint16x8_t biased = vorrq_u16(rest, vandq_u16(kept, vdupq_n_u16(1)));
  return vreinterpretq_s32_u16(vsubq_u16(kept, vcgtq_u16(biased, vdupq_n_u16(0x8000))));
}

LW_INLINE vf32 vf32_swap_neighbours(vf32 x) { return vrev64q_f32(x); }

LW_INLINE float vf32_reduce_add(vf32 x) { return vaddvq_f32(x); }
LW_INLINE float vf32_reduce_max(vf32 x) { return vmaxvq_f32(x); }
LW_INLINE float vf32_reduce_min(vf32 x) { return vminvq_f32(x); }
LW_INLINE int32_t vi32_reduce_add(vi32 x) { return vaddvq_s32(x); }

LW_INLINE void vf32_transpose(vf32 rows[LW_LANES]) {
  const float64x2_t even01 = vreinterpretq_f64_f32(vtrn1q_f32(rows[0], rows[1]));
  const float64x2_t odd01 = vreinterpretq_f64_f32(vtrn2q_f32(rows[0], rows[1]));
  const float64x2_t even23 = vreinterpretq_f64_f32(vtrn1q_f32(rows[2], rows[3]));
  const float64x2_t odd23 = vreinterpretq_f64_f32(vtrn2q_f32(rows[2], rows[3]));
  rows[0] = vreinterpretq_f32_f64(vtrn1q_f64(even01, even23));
  rows[1] = vreinterpretq_f32_f64(vtrn1q_f64(odd01, odd23));
  rows[2] = vreinterpretq_f32_f64(vtrn2q_f64(even01, even23));
  rows[3] = vreinterpretq_f32_f64(vtrn2q_f64(odd01, odd23));
}

#endif
