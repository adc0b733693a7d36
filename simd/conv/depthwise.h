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

enum { LW_DIRECT_PIXELS = 8 };

// A line of the input along the last axis, and the step of the panels that has its first tap.
typedef struct lw_line {
  ptrdiff_t offset;
  size_t step;
} lw_line;

// Output pixel p meets tap t of each line at position first + p * stride + t, if that is in
// [0, length). The input and the panels have one type, and start at the first column.
typedef struct lw_direct_depthwise {
  const void *input, *panels;
  lw_dtype dtype;
  const lw_line *lines;
  size_t line_count, depth;
  int taps, stride; // 3, 5 or 7; and 1 or 2
  ptrdiff_t first, length, pixel_stride;
  size_t pixels, columns;
  float *acc; // with room for whole vectors, and for a multiple of LW_DIRECT_PIXELS
  size_t acc_stride;
} lw_direct_depthwise;

typedef struct lw_depthwise_kernels {
  const char *name;
  // Sets the sum of row r and column c from input[offsets[r] + runs[i] + c] and step i of dense
  // fp32 panels, for any number of rows. The offsets, the accumulators and the input must fill
  // whole tiles.
  void (*multiply)(const lw_gemm_tile *tile);
  void (*spread)(const lw_spreading *job);
  void (*direct)(const lw_direct_depthwise *job);
} lw_depthwise_kernels;

LW_KERNEL_FAMILY(lw_depthwise_kernels, depthwise)

#endif
