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

// Any resampling, as a filter along each axis. Taps past an edge repeat the edge.
typedef struct lw_filter_span {
  int64_t first, count;
  double peak; // the greatest that a weight has been, while those past an edge were added to it
} lw_filter_span;

size_t lw_resample_most_taps(const lw_call *call, int32_t i);
// `weights` has room for the most taps.
lw_filter_span lw_resample_filter(const lw_call *call, int32_t i, int64_t at, double *weights);

// uint8 is filtered along its width, and then its height, each time in fixed point and rounded to
// uint8 again. An axis has as many bits of fraction as keep all its weights within int16.
int lw_resample_bits(const lw_call *call, int32_t i, double *scratch);

static inline int32_t lw_whole_weight(double weight, int bits) {
  return (int32_t)(weight * (1 << bits) + (weight < 0 ? -0.5 : 0.5));
}

#endif
