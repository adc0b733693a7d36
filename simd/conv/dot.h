// The kernels of a convolution with few columns, where the lanes of a vector run across channels.
#ifndef LW_SIMD_CONV_DOT_H
#define LW_SIMD_CONV_DOT_H

#include "lanewise.h"
#include "simd/dispatch.h"

enum { LW_DOT_COLUMNS = 4, LW_DOT_LANES = 16 }; // at most

// One tap of some pixels.
typedef struct lw_dot_tile {
  const float *const *rows; // NULL for padding, which reads `zeros` instead
  const float *zeros;
  size_t m, n, channels;
  const float *weights; // [column][channel], filled with zeros to whole vectors
  size_t column_stride;
  float *sums; // a vector for each pixel and column
  bool adds;
} lw_dot_tile;

typedef struct lw_dot_kernels {
  const char *name;
  void (*multiply)(const lw_dot_tile *tile);
  // Sums each of `count` vectors, in place.
  void (*reduce)(float *sums, size_t count);
} lw_dot_kernels;

LW_KERNEL_FAMILY(lw_dot_kernels, dot)

#endif
