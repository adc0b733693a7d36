// What VNNI of either width and NEON share: every format is multiplied as bytes.
#ifndef LW_SIMD_VEC_BYTES_DOT_H
#define LW_SIMD_VEC_BYTES_DOT_H

enum { DOT_INT8_SIZE = 1 };

LW_INLINE vi32 dot_slice(lw_dtype format, vi32 quad, int part) {
  return (void)format, (void)part, quad;
}

LW_INLINE void dot_store_input(lw_dtype format, void *inputs, const vi32 *quantized) {
  (void)format;
  bytes_store_narrowed(inputs, quantized);
}

LW_INLINE vi32 dot_load_rows(const int8_t *const *rows, size_t at) {
#if defined(LW_ISA_NEON)
  return bytes_load(rows[0] + at);
#elif defined(LW_ISA_AVX2)
  return _mm256_loadu2_m128i((const __m128i *)(rows[1] + at), (const __m128i *)(rows[0] + at));
#else
  vi32 x = _mm512_broadcast_i32x4(_mm_loadu_si128((const __m128i *)(rows[0] + at)));
  x = _mm512_inserti32x4(x, _mm_loadu_si128((const __m128i *)(rows[1] + at)), 1);
  x = _mm512_inserti32x4(x, _mm_loadu_si128((const __m128i *)(rows[2] + at)), 2);
  return _mm512_inserti32x4(x, _mm_loadu_si128((const __m128i *)(rows[3] + at)), 3);
#endif
}

LW_INLINE vi32 dot_sum_inputs(vi32 sum, vi32 inputs) {
#ifdef LW_ISA_NEON
  return vpadalq_s16(sum, vpaddlq_s8(vreinterpretq_s8_s32(inputs)));
#else
  return bytes_dot(sum, vi32_set(0x01010101), inputs);
#endif
}

// With a dot product instruction, an accumulator is a plain vector.
#if defined(LW_ISA_DOT) || !defined(LW_ISA_NEON)
typedef vi32 dot_sum;
LW_INLINE size_t dot_longest_span(lw_dtype format) { return (void)format, 32; }
LW_INLINE int32_t dot_start(lw_dtype format, int32_t total) { return (void)format, total; }
LW_INLINE dot_sum dot_begin(int32_t start) { return vi32_set(start); }
LW_INLINE vi32 dot_end(lw_dtype format, dot_sum sum) { return (void)format, sum; }
#endif

// VNNI's bytes_dot multiplies unsigned bytes by signed ones, and adds each four to their lane.
#ifdef DOT_IS_VNNI
LW_INLINE int32_t dot_bias(lw_dtype format) {
  return format == LW_FP6_E2M3 ? 128 : lw_sign_weight(format);
}
LW_INLINE dot_sum dot_add(lw_dtype format, dot_sum sum, vi32 weights, const uint8_t *inputs,
                          int slice) {
  return (void)format, bytes_dot(sum, weights, bytes_repeat_quad((const int32_t *)inputs + slice));
}
#endif

#endif
