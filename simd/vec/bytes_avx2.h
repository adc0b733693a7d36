// The vocabulary of simd/gemm/ukernels/int8/panel.h in AVX2, with or without AVX-VNNI.
#ifndef LW_SIMD_VEC_BYTES_AVX2_H
#define LW_SIMD_VEC_BYTES_AVX2_H

#ifdef LW_SIMDE
#include <simde/x86/avx512/dpbusd.h>
#endif

enum { DOT_MR = 6 };

LW_INLINE vi32 bytes_load(const void *p) { return _mm256_loadu_si256(p); }
LW_INLINE void bytes_store(void *p, vi32 x) { _mm256_storeu_si256(p, x); }

LW_INLINE vi32 bytes_load_twelves(const uint8_t *p) {
  return _mm256_loadu2_m128i((const __m128i *)(p + 12), (const __m128i *)p);
}

LW_INLINE void bytes_store_twelves(uint8_t *p, vi32 x) {
  _mm_storeu_si128((__m128i *)p, _mm256_castsi256_si128(x));
  _mm_storeu_si128((__m128i *)(p + 12), _mm256_extracti128_si256(x, 1));
}

LW_INLINE vi32 narrowed_to_words(const vi32 *x) {
  return _mm256_permute4x64_epi64(_mm256_packs_epi32(x[0], x[1]), 0xD8);
}

LW_INLINE void bytes_store_narrowed(void *p, const vi32 *x) {
  const vi32 words = narrowed_to_words(x);
  const __m128i high = _mm256_extracti128_si256(words, 1);
  _mm_storeu_si128(p, _mm_packs_epi16(_mm256_castsi256_si128(words), high));
}

LW_INLINE vi32 bytes_add(vi32 a, vi32 b) { return _mm256_add_epi8(a, b); }
LW_INLINE vi32 bytes_negate_where(vi32 x, vi32 signs) { return _mm256_sign_epi8(x, signs); }
LW_INLINE vi32 bytes_high_nibbles(vi32 x) {
  return vi32_and(vi32_shift_right_unsigned(x, 4), _mm256_set1_epi8(15));
}

LW_INLINE vi32 bytes_look_up(const uint8_t table[32], bool counts, vi32 indices) {
  const vi32 low = _mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i *)table));
  const vi32 high = _mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i *)table + 1));
  const vi32 beyond = _mm256_sub_epi8(indices, _mm256_set1_epi8(16));
  // A table that starts by counting needs only one shuffle, for what its second half adds.
  if (counts) {
    const vi32 excess = _mm256_sub_epi8(high, bytes_add(low, _mm256_set1_epi8(16)));
    return bytes_add(indices, _mm256_shuffle_epi8(excess, beyond));
  }
  return vi32_xor(_mm256_shuffle_epi8(low, indices),
                  _mm256_shuffle_epi8(vi32_xor(low, high), beyond));
}

LW_INLINE vi32 bytes_shuffle(vi32 x, vi32 indices) { return _mm256_shuffle_epi8(x, indices); }

// AMD does the float broadcast in the load unit alone.
LW_INLINE vi32 bytes_repeat_quad(const void *p) { return vf32_bits(_mm256_broadcast_ss(p)); }

// Adds to each lane the products of its two pairs of signed words.
LW_INLINE vi32 words_dot(vi32 sum, vi32 a, vi32 b) {
#if defined(LW_ISA_VNNI) && !defined(LW_SIMDE)
  __asm__("%{vex%} vpdpwssd %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
#else
  vi32 products;
  __asm__("vpmaddwd %3, %2, %1; vpaddd %1, %0, %0" : "+x"(sum), "=&x"(products) : "x"(a), "x"(b));
#endif
  return sum;
}

#ifdef LW_ISA_VNNI

// Or GCC keeps two copies of some accumulators in the loops, and spills others.
#ifndef __clang__
#pragma GCC optimize("no-tree-coalesce-vars")
#endif

#define DOT_IS_VNNI
LW_INLINE vi32 bytes_dot(vi32 sum, vi32 unsigned_bytes, vi32 signed_bytes) {
#ifdef LW_SIMDE
  return simde_mm256_dpbusd_epi32(sum, unsigned_bytes, signed_bytes);
#else
  // Without the prefix, an assembler takes this for AVX-512's instruction of the same name.
  __asm__("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(unsigned_bytes), "x"(signed_bytes));
  return sum;
#endif
}

#include "simd/vec/bytes_dot.h"

#else

// vpmaddubsw saturates at 16 bits, so each format takes the cheapest route that cannot reach that:
// int4 sums eight of its results in 16 bits, five and six bits upcast each one, and int8 avoids it.
enum { DOT_INT8_SIZE = 2 };
#define DOT_SPLITS_OUTLIERS

LW_INLINE int32_t dot_bias(lw_dtype format) {
  return format == LW_FP6_E2M3 ? 64 : lw_sign_weight(format);
}
LW_INLINE size_t dot_longest_span(lw_dtype format) { return format == LW_I4 ? 2 : 16; }

// int8 weights are upcast in place: a quad's even bytes, then its odd ones.
LW_INLINE vi32 dot_slice(lw_dtype format, vi32 quad, int part) {
  if (format != LW_I8) return quad;
  return part ? _mm256_srli_epi16(quad, 8) : vi32_and(quad, _mm256_set1_epi16(0xFF));
}

// The first of those, for a loop that has no register to keep the mask in.
LW_INLINE vi32 even_bytes_sparingly(vi32 quad) {
  static const vi32 mask = {0xFF00FF00FF00FF, 0xFF00FF00FF00FF, 0xFF00FF00FF00FF, 0xFF00FF00FF00FF};
  __asm__("vpand %1, %0, %0" : "+x"(quad) : "m"(mask));
  return quad;
}

// Of each four.
LW_INLINE vi32 swap_middle_words(vi32 x) {
  const int64_t order = 0x0706030205040100, next = order + 0x0808080808080808;
  return _mm256_shuffle_epi8(x, _mm256_setr_epi64x(order, next, order, next));
}

LW_INLINE void dot_store_input(lw_dtype format, void *inputs, const vi32 *quantized) {
  if (format == LW_I8)
    bytes_store(inputs, swap_middle_words(narrowed_to_words(quantized)));
  else
    bytes_store_narrowed(inputs, quantized);
}

LW_INLINE vi32 dot_load_rows(const int8_t *const *rows, size_t at) {
  return swap_middle_words(_mm256_cvtepi8_epi16(_mm_loadu_si128((const __m128i *)(rows[0] + at))));
}

LW_INLINE vi32 dot_sum_inputs(vi32 sum, vi32 inputs) {
  return words_dot(sum, inputs, _mm256_set1_epi16(1));
}

// int4 splits it between the two 16-bit accumulators of a lane, which then end within +-30720.
LW_INLINE int32_t dot_start(lw_dtype format, int32_t total) {
  return format == LW_I4 ? (int32_t)((uint16_t)(total / 2) * 0x10001U) : total;
}

typedef vi32 dot_sum;

LW_INLINE dot_sum dot_begin(int32_t start) { return vi32_set(start); }

// Two 16-bit accumulators in each lane. Given intrinsics, GCC regroups the additions, and spills
// the accumulators or copies them about.
LW_INLINE vi32 add_narrow_products(vi32 sum, vi32 weights, vi32 input) {
  vi32 products;
  __asm__("vpmaddubsw %3, %2, %1; vpaddw %1, %0, %0"
          : "+x"(sum), "=&x"(products)
          : "x"(weights), "x"(input));
  return sum;
}

LW_INLINE dot_sum dot_add(lw_dtype format, dot_sum sum, vi32 weights, const uint8_t *inputs,
                          int slice) {
  const vi32 input = bytes_repeat_quad((const int32_t *)inputs + slice);
  if (format == LW_I4) return add_narrow_products(sum, weights, input);
  if (format == LW_I8) return words_dot(sum, weights, input);
  const vi32 products =
      _mm256_madd_epi16(_mm256_maddubs_epi16(weights, input), _mm256_set1_epi16(1));
  __asm__("vpaddd %1, %0, %0" : "+x"(sum) : "x"(products));
  return sum;
}

LW_INLINE vi32 dot_end(lw_dtype format, dot_sum sum) {
  __asm__ volatile("" : "+x"(sum));
  return format == LW_I4 ? _mm256_madd_epi16(sum, _mm256_set1_epi16(1)) : sum;
}

#endif
#endif
