#include "simd/boxes/overlap.h"

#include "base/assert.h"
#include "simd/vec/vec.h"

// A lane past the end is a box with no area, which overlaps nothing.
LW_INLINE vf32 ratios(const vf32 *box, const float *others, size_t stride, size_t count) {
  vf32 other[LW_BOX_FIELDS], sides[2];
  LW_UNROLL
  for (int f = 0; f < LW_BOX_FIELDS; f++)
    other[f] = vf32_load_upto(LW_F32, others, (size_t)f * stride, count);
  LW_UNROLL
  for (int i = 0; i < 2; i++) {
    const vf32 high = vf32_min_fast(box[LW_BOX_X2 + i], other[LW_BOX_X2 + i]);
    const vf32 low = vf32_max_fast(box[LW_BOX_X1 + i], other[LW_BOX_X1 + i]);
    sides[i] = vf32_max_fast(vf32_zero(), vf32_sub(high, low));
  }
  const vf32 common = vf32_mul(sides[0], sides[1]);
  return vf32_div(common, vf32_sub(vf32_add(box[LW_BOX_AREA], other[LW_BOX_AREA]), common));
}

static bool exceeds(const float box[LW_BOX_FIELDS], const float *others, size_t stride,
                    size_t count, float threshold) {
  LW_ASSERT(threshold >= 0);
  const vf32 limit = vf32_set(threshold);
  vf32 spread[LW_BOX_FIELDS];
  LW_UNROLL
  for (int f = 0; f < LW_BOX_FIELDS; f++) spread[f] = vf32_set(box[f]);
  size_t i = 0;
  for (; i + LW_LANES <= count; i += LW_LANES)
    if (vmask_any(vf32_lt(limit, ratios(spread, others + i, stride, LW_LANES)))) return true;
  return i < count && vmask_any(vf32_lt(limit, ratios(spread, others + i, stride, count - i)));
}

const lw_overlap_kernels LW_TIER_SYMBOL(lw_overlap_kernels) = {.name = "overlap_" LW_TIER_NAME,
                                                               .exceeds = exceeds};
