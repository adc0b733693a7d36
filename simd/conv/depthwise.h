// The inner kernels of depthwise convolution, where each lane of a vector has its own input.
#ifndef LW_SIMD_CONV_DEPTHWISE_H
#define LW_SIMD_CONV_DEPTHWISE_H

#include "simd/gemm/float.h"

// Lines each column up with the channels of its group. For each pixel, each c < columns and each
// j < group_channels, to[j * plane_stride + c] = from[(skipped + c) / group_columns *
// group_channels + j]. It works in whole vectors, so both sides need a vector of room to spare.
typedef struct lw_spreading {
  const float *from;
  float *to;
  size_t pixels, from_stride, to_stride, plane_stride;
  size_t columns, skipped, group_channels, group_columns; // which must suit the depthwise method
} lw_spreading;

typedef struct lw_depthwise_kernels {
  const char *name;
  // Sets the sum of row r and column c from input[offsets[r] + runs[i] + c] and step i of dense
  // fp32 panels, for any number of rows. The offsets, the accumulators and the input must fill
  // whole tiles.
  void (*multiply)(const lw_gemm_tile *tile);
  void (*spread)(const lw_spreading *job);
} lw_depthwise_kernels;

LW_KERNEL_FAMILY(lw_depthwise_kernels, depthwise)

#endif
