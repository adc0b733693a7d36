// The geometry of pooling and resampling, which the SIMD kernels share.
#ifndef LW_FALLBACK_TAPS_H
#define LW_FALLBACK_TAPS_H

#include "fallback/fallback.h"

enum { LW_CUBIC_TAPS = 4 };

// The input pixels along spatial axis `i` that position `at` of the result reads.
typedef struct lw_taps {
  int64_t first, spacing, count;
  int64_t divisor;               // pool: this axis's factor of an average's divisor
  double weights[LW_CUBIC_TAPS]; // resample
} lw_taps;

// For pool and adaptive_pool. All taps lie inside the image; dilation can leave none.
lw_taps lw_pool_taps(const lw_call *call, int32_t i, int64_t at);

// Without antialiasing. Taps past an edge repeat the edge.
lw_taps lw_resample_taps(const lw_call *call, int32_t i, int64_t at);

#endif
