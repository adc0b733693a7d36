// When Winograd's methods are worth their transforms, for the kernels and the policy alike.
#ifndef LW_BASE_WINOGRAD_COST_H
#define LW_BASE_WINOGRAD_COST_H

#include "base/tensor.h"

// In multiply-adds, with what the transforms cost in the same time. The height and the width are
// the output's.
static inline double lw_winograd_cost(size_t images, size_t height, size_t width, double channels,
                                      double columns) {
  const double tiles = (double)(images * lw_divide_up(height, 4) * lw_divide_up(width, 4));
  return (36 * tiles + 150) * channels * columns + 400 * tiles * (channels + columns) +
         4000 * tiles * columns / 16;
}

static inline bool lw_winograd_is_cheaper(size_t images, size_t height, size_t width,
                                          double channels, double columns) {
  return lw_winograd_cost(images, height, width, channels, columns) <
         9.0 * (double)(images * height * width) * channels * columns;
}

// The tiles of F(4, 4) in one line. Each of the sequences that a dilated filter meets has its own.
static inline size_t lw_line_tile_count(size_t outputs, size_t dilation) {
  return outputs / (4 * dilation) * dilation + LW_MIN(outputs % (4 * dilation), dilation);
}

// For one group, with `taps` along the lines, and `other_taps` on all other axes together.
static inline double lw_winograd_1d_cost(double tiles, size_t taps, double other_taps,
                                         double channels, double columns) {
  const size_t quads = lw_divide_up(taps, 4);
  const double products = (double)(7 * quads - LW_MIN(4 * quads - taps, 2));
  const double lanes = LW_MAX(columns, 32);
  const double each_tap = (tiles * 1.1 * products + 60 * (double)quads) * channels * lanes +
                          tiles * (30 * LW_MAX(channels, 16) + 60 * lanes);
  return other_taps * each_tap + 40 * tiles * lanes;
}

#endif
