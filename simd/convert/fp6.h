// Conversions of FP6 codes, a byte each.
#ifndef LW_SIMD_CONVERT_FP6_H
#define LW_SIMD_CONVERT_FP6_H

#include "base/fp6.h"
#include "simd/dispatch.h"

// Each may stop early, at a multiple of four, and never passes a NaN or a code above 63. The
// functions of fallback/fp6.h do the rest.
typedef struct lw_fp6_kernels {
  const char *name;
  lw_fp6_conversion *encode, *decode, *pack, *unpack;
} lw_fp6_kernels;

LW_KERNEL_FAMILY(lw_fp6_kernels, fp6)

#endif
