// The butterflies of a Hadamard transform, which is not normalized.
#ifndef LW_SIMD_VEC_HADAMARD_H
#define LW_SIMD_VEC_HADAMARD_H

#include "simd/vec/vec.h"

#if defined(LW_ISA_AVX512)
#define EACH_LANE(X, d)                                                                            \
  X(0, d), X(1, d), X(2, d), X(3, d), X(4, d), X(5, d), X(6, d), X(7, d), X(8, d), X(9, d),        \
      X(10, d), X(11, d), X(12, d), X(13, d), X(14, d), X(15, d)
#elif defined(LW_ISA_AVX2)
#define EACH_LANE(X, d) X(0, d), X(1, d), X(2, d), X(3, d), X(4, d), X(5, d), X(6, d), X(7, d)
#else
#define EACH_LANE(X, d) X(0, d), X(1, d), X(2, d), X(3, d)
#endif
#define PARTNER(lane, distance) (((lane) ^ (distance)) % LW_LANES)
#define SIGN(lane, distance) ((lane) & (distance) ? -1.0f : 1.0f)
#define BUTTERFLY(x, distance)                                                                     \
  vf32_fma(x, (vf32){EACH_LANE(SIGN, distance)},                                                   \
           __builtin_shufflevector(x, x, EACH_LANE(PARTNER, distance)))

LW_INLINE vf32 hadamard_of_lanes(vf32 x) {
  x = BUTTERFLY(x, 1);
  x = BUTTERFLY(x, 2);
  if (LW_LANES > 4) x = BUTTERFLY(x, 4);
  if (LW_LANES > 8) x = BUTTERFLY(x, 8);
  return x;
}

// Lane by lane, for a count that is a power of two, up to 16.
LW_INLINE void hadamard_of_vectors(int count, vf32 *x) {
  LW_UNROLL
  for (int stage = 0; stage < 4; stage++) {
    LW_UNROLL
    for (int i = 0; i < count; i++) {
      const int partner = i ^ 1 << stage;
      if (partner < i || partner >= count) continue;
      const vf32 low = x[i], high = x[partner];
      x[i] = vf32_add(low, high);
      x[partner] = vf32_sub(low, high);
    }
  }
}

#endif
