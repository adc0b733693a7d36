// What the drivers of Winograd's methods share.
#ifndef LW_SIMD_CONV_WINOGRAD_SHARED_H
#define LW_SIMD_CONV_WINOGRAD_SHARED_H

#include <math.h>

#include "simd/conv/conv.h"

// Whether the weights are float panels, and no matrix unit would run the implicit GEMM.
bool lw_winograd_may_run(const lw_convolution *conv);
// Those that sum whole numbers exactly do not, nor do those with a few far larger than the rest.
bool lw_winograd_suits_weights(const lw_convolution *conv);

// An odd number of cache lines, so that what lies this far apart does not compete for one set.
static inline size_t lw_odd_lines(size_t floats) { return (lw_divide_up(floats, 16) | 1) * 16; }

#endif
