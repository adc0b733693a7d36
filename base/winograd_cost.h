// When Winograd's F(4x4, 3x3) is worth its transforms, for the kernels and the policy alike.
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

#endif
