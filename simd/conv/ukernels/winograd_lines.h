// What the transforms of Winograd's methods share.
#ifndef LW_SIMD_CONV_UKERNELS_WINOGRAD_LINES_H
#define LW_SIMD_CONV_UKERNELS_WINOGRAD_LINES_H

#include "simd/vec/tile.h"

LW_INLINE vf32 add_times(vf32 x, float factor, vf32 y) { return vf32_fma(vf32_set(factor), y, x); }
LW_INLINE vf32 less_times(vf32 x, float factor, vf32 y) {
  return vf32_fnma(vf32_set(factor), y, x);
}
LW_INLINE vf32 add_magnitudes(vf32 a, vf32 b) { return vf32_add(vf32_abs(a), vf32_abs(b)); }

// The transform of six inputs for the points 0, a, -a, b, -b and infinity.
LW_INLINE void transform_six(float a, float b, const vf32 *d, vf32 *to) {
  const vf32 even_a = less_times(d[4], b * b, d[2]), odd_a = less_times(d[3], b * b, d[1]);
  const vf32 even_b = less_times(d[4], a * a, d[2]), odd_b = less_times(d[3], a * a, d[1]);
  to[0] = less_times(even_a, a * a, less_times(d[2], b * b, d[0]));
  to[1] = add_times(even_a, a, odd_a);
  to[2] = less_times(even_a, a, odd_a);
  to[3] = add_times(even_b, b, odd_b);
  to[4] = less_times(even_b, b, odd_b);
  to[5] = less_times(less_times(d[5], b * b, d[3]), a * a, odd_a);
}

#endif
