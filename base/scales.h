// The arithmetic of choose_scale, which the fallback and the kernels that fuse it must share.
#ifndef LW_BASE_SCALES_H
#define LW_BASE_SCALES_H

#include "base/attrs.h"
#include "base/quantized_values.h"

typedef struct lw_scale {
  double scale;
  int32_t zero;
} lw_scale;

// For a block of `dtype` whose values span low <= 0 <= high. Each step rounds as torchao's does.
static inline lw_scale lw_choose_scale(const lw_attrs *attrs, lw_dtype dtype, double low,
                                       double high) {
  const double min = (double)attrs->quantize.min;
  const double max = (double)attrs->quantize.max;
  const bool symmetric = attrs->fn == LW_SCALE_SYMMETRIC;
  const double range = symmetric ? 2 * LW_MAX(-low, high) : lw_rounded_as(dtype, high - low);
  const double least = lw_rounded_as(dtype, attrs->quantize.epsilon);
  double scale = lw_rounded_as(dtype, range / (max - min));
  if (scale < least) scale = least;
  if (isnan(low) || isnan(high)) scale = NAN;

  double zero = trunc((max + min + 1) / 2);
  if (!symmetric) zero = lw_rounded_as(dtype, min - nearbyint(lw_rounded_as(dtype, low / scale)));
  zero = zero > max ? max : zero;
  return (lw_scale){lw_rounded_as(attrs->dtype, scale), (int32_t)(zero > min ? zero : min)};
}

#endif
