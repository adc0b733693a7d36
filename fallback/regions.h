// The geometry of roi_align and roi_pool, which the SIMD kernel shares. A bin's weights are the
// products of those along its two axes, so samples that share a pixel read it once.
#ifndef LW_FALLBACK_REGIONS_H
#define LW_FALLBACK_REGIONS_H

#include "fallback/fallback.h"

// In pixels. Axis 0 is the height.
typedef struct lw_region {
  int64_t image;
  double start[2], bin[2];
  int64_t samples[2]; // in a bin
} lw_region;

typedef struct lw_region_tap {
  int64_t pixel;
  double weight;
} lw_region_tap;

// The call must have passed the fallback's check.
lw_region lw_region_of(const lw_call *call, size_t index);

// The most that lw_region_taps gives on that axis. This looks at no data.
size_t lw_region_most_taps(const lw_call *call, int32_t axis);

// Lists the pixels along one axis that a bin reads, and counts them. There may be none.
size_t lw_region_taps(const lw_call *call, const lw_region *region, int32_t axis, int64_t bin,
                      lw_region_tap *taps);

#endif
