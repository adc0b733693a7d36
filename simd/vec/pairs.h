// Between two vectors of pairs, such as complex numbers, and a vector of each member.
#ifndef LW_SIMD_VEC_PAIRS_H
#define LW_SIMD_VEC_PAIRS_H

#include "simd/vec/vec.h"

#if defined(LW_ISA_AVX512)
#define LW_EACH_LANE(f)                                                                            \
  f(0), f(1), f(2), f(3), f(4), f(5), f(6), f(7), f(8), f(9), f(10), f(11), f(12), f(13), f(14),   \
      f(15)
#elif defined(LW_ISA_AVX2)
#define LW_EACH_LANE(f) f(0), f(1), f(2), f(3), f(4), f(5), f(6), f(7)
#else
#define LW_EACH_LANE(f) f(0), f(1), f(2), f(3)
#endif
#define LW_EVEN_LANE(i) (2 * (i))
#define LW_ODD_LANE(i) (2 * (i) + 1)
#define LW_LOW_PAIR_LANE(i) ((i) / 2 + (i) % 2 * LW_LANES)
#define LW_HIGH_PAIR_LANE(i) (LW_LOW_PAIR_LANE(i) + LW_LANES / 2)

LW_INLINE vf32 vf32_evens(vf32 low, vf32 high) {
  return __builtin_shufflevector(low, high, LW_EACH_LANE(LW_EVEN_LANE));
}

// From a vector of each member to the earlier pairs and the later ones.
LW_INLINE void vf32_zip(vf32 *first, vf32 *second) {
  const vf32 low = __builtin_shufflevector(*first, *second, LW_EACH_LANE(LW_LOW_PAIR_LANE));
  *second = __builtin_shufflevector(*first, *second, LW_EACH_LANE(LW_HIGH_PAIR_LANE));
  *first = low;
}

// These two take min(count, LW_LANES) pairs.
LW_INLINE void vf32_load_pairs(const float *from, size_t count, vf32 *first, vf32 *second) {
  const vf32 low = vf32_load_upto(LW_F32, from, 0, 2 * count);
  const vf32 high = 2 * count > LW_LANES
                        ? vf32_load_upto(LW_F32, from, LW_LANES, 2 * count - LW_LANES)
                        : vf32_zero();
  *first = vf32_evens(low, high);
  *second = __builtin_shufflevector(low, high, LW_EACH_LANE(LW_ODD_LANE));
}

LW_INLINE void vf32_store_pairs(float *to, size_t count, vf32 first, vf32 second) {
  vf32_zip(&first, &second);
  vf32_store_upto(LW_F32, to, 0, first, 2 * count);
  if (2 * count > LW_LANES) vf32_store_upto(LW_F32, to, LW_LANES, second, 2 * count - LW_LANES);
}

#endif
