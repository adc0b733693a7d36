// One vocabulary of vector operations, so that a kernel is written once for every instruction set.
//
// vf32 and vi32 hold LW_LANES lanes; vmask holds a flag for each. No pointer needs more than its
// element's alignment. A `_part` access takes 0 to LW_LANES elements, touches no memory past them,
// and loads zeros into the other lanes.
//
//   vf32_fma(a, b, c)    a * b + c, rounded once; vf32_fnma gives c - a * b
//   vf32_min, _max       NaN if either operand is NaN
//   vf32_min_fast, _max_fast
//                        NaN if the second is NaN; a NaN in the first may or may not be kept
//   vf32_select(m, a, b) m ? a : b
//   vf32_lt, _le, _eq    false for NaN
//   vi32_round           to nearest, ties to even; the value must fit
//   vi32_interleave_high the high half of each lane, the first operand's below the second's
//   vf32_transpose       of LW_LANES vectors, in place
//   stores to 16 bits    round to nearest, ties to even, and keep NaN
//   vf32_interleave_bf16 rounds likewise, but keeps only a NaN whose low half is zero
#ifndef LW_SIMD_VEC_VEC_H
#define LW_SIMD_VEC_VEC_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#include "lanewise.h"

// For a body whose constant arguments (a dtype, a row count) must fold away in each caller.
#define LW_INLINE static inline __attribute__((always_inline))

// Put before a loop over a constant number of registers.
#ifdef __clang__
#define LW_UNROLL _Pragma("clang loop unroll(full)")
#else
#define LW_UNROLL _Pragma("GCC unroll 32")
#endif

#if defined(LW_ISA_AVX2)
#include "simd/vec/avx2.h"
#elif defined(LW_ISA_AVX512)
#include "simd/vec/avx512.h"
#elif defined(LW_ISA_NEON)
#include "simd/vec/neon.h"
#else
#error                                                                                             \
    "simd/vec/vec.h is for the files in a ukernels folder, which are compiled once per instruction set"
#endif

LW_INLINE vf32 vf32_zero(void) { return vf32_set(0.0f); }
LW_INLINE vf32 vf32_and(vf32 a, vf32 b) {
  return vf32_of_bits(vi32_and(vf32_bits(a), vf32_bits(b)));
}
LW_INLINE vf32 vf32_xor(vf32 a, vf32 b) {
  return vf32_of_bits(vi32_xor(vf32_bits(a), vf32_bits(b)));
}
LW_INLINE vf32 vf32_neg(vf32 x) { return vf32_xor(x, vf32_set(-0.0f)); }
LW_INLINE vf32 vf32_sign_bit(vf32 x) { return vf32_and(x, vf32_set(-0.0f)); }

// Keeps a NaN in `x`. The bounds must be numbers.
LW_INLINE vf32 vf32_clamp(vf32 x, vf32 low, vf32 high) {
  return vf32_min_fast(high, vf32_max_fast(low, x));
}

// The accessors below take LW_F32, LW_F16 or LW_BF16, and an index in elements. With a constant
// dtype they cost nothing extra.

// Calls `body` with the dtype as a constant first argument.
#define LW_WITH_DTYPE(dtype, body, ...)                                                            \
  ((dtype) == LW_F32   ? body(LW_F32, __VA_ARGS__)                                                 \
   : (dtype) == LW_F16 ? body(LW_F16, __VA_ARGS__)                                                 \
                       : body(LW_BF16, __VA_ARGS__))

LW_INLINE size_t lw_float_size(lw_dtype dtype) { return dtype == LW_F32 ? 4 : 2; }

LW_INLINE void *lw_float_at(lw_dtype dtype, const void *base, ptrdiff_t index) {
  return (char *)base + index * (ptrdiff_t)lw_float_size(dtype);
}

LW_INLINE vf32 vf32_load_as(lw_dtype dtype, const void *base, size_t index) {
  if (dtype == LW_F32) return vf32_load((const float *)base + index);
  const vu16 bits = vu16_load((const uint16_t *)base + index);
  return dtype == LW_F16 ? vf32_from_f16(bits) : vf32_from_bf16(bits);
}

LW_INLINE void vf32_store_as(lw_dtype dtype, void *base, size_t index, vf32 x) {
  if (dtype == LW_F32) {
    vf32_store((float *)base + index, x);
  } else {
    vu16_store((uint16_t *)base + index, dtype == LW_F16 ? vf32_to_f16(x) : vf32_to_bf16(x));
  }
}

// These two take min(count, LW_LANES) elements, so one body serves a loop and its tail.
LW_INLINE vf32 vf32_load_upto(lw_dtype dtype, const void *base, size_t index, size_t count) {
  if (count >= LW_LANES) return vf32_load_as(dtype, base, index);
  if (dtype == LW_F32) return vf32_load_part((const float *)base + index, count);
  const vu16 bits = vu16_load_part((const uint16_t *)base + index, count);
  return dtype == LW_F16 ? vf32_from_f16(bits) : vf32_from_bf16(bits);
}

LW_INLINE void vf32_store_upto(lw_dtype dtype, void *base, size_t index, vf32 x, size_t count) {
  if (count >= LW_LANES) {
    vf32_store_as(dtype, base, index, x);
  } else if (dtype == LW_F32) {
    vf32_store_part((float *)base + index, x, count);
  } else {
    const vu16 bits = dtype == LW_F16 ? vf32_to_f16(x) : vf32_to_bf16(x);
    vu16_store_part((uint16_t *)base + index, bits, count);
  }
}

// The value that a store as `dtype` and a load would give.
LW_INLINE vf32 vf32_round_as(lw_dtype dtype, vf32 x) {
  if (dtype == LW_F32) return x;
  return dtype == LW_F16 ? vf32_from_f16(vf32_to_f16(x)) : vf32_from_bf16(vf32_to_bf16(x));
}

// The first of each lane's two bf16 neighbours, or the second. No element changes lanes.
LW_INLINE vf32 vf32_unzip_bf16(vi32 pairs, bool second) {
  return vf32_of_bits(second ? vi32_and(pairs, vi32_set(-0x10000)) : vi32_shift_left(pairs, 16));
}

// Two bf16 neighbours in every lane. They may be only as aligned as one.
LW_INLINE vf32 vf32_set_pair(const float *pair) {
  float bits;
  memcpy(&bits, (const char *)pair, sizeof bits);
  return vf32_set(bits);
}

// Each lane of `a` and `b` holds two bf16 numbers. Adds the upper product, and then the lower; but
// Arm adds the two products to each other first, and rounds both sums to odd.
// Only a CPU with `bf16_dot` may run this.
LW_INLINE vf32 vf32_dot_bf16(vf32 sum, vf32 a, vf32 b) {
  // Beside AMX, the instruction is published as slower than these two FMAs.
#if defined(LW_ISA_AVX512) && !defined(LW_ISA_AMX) && !defined(LW_SIMDE)
  __asm__("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
#elif defined(LW_ISA_BF16)
  __asm__("bfdot %0.4s, %1.8h, %2.8h" : "+w"(sum) : "w"(a), "w"(b));
  return sum;
#else
  const vi32 x = vf32_bits(a), y = vf32_bits(b);
  sum = vf32_fma(vf32_unzip_bf16(x, true), vf32_unzip_bf16(y, true), sum);
  return vf32_fma(vf32_unzip_bf16(x, false), vf32_unzip_bf16(y, false), sum);
#endif
}

// Replaces the lanes from `count` on with those of `fill`.
LW_INLINE vf32 vf32_keep_first(vf32 x, size_t count, vf32 fill) {
  return count >= LW_LANES ? x : vf32_select(vmask_first(count), x, fill);
}

#endif
