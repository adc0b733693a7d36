// The transforms of Winograd's F(4x4, 3x3), which gives a 4 by 4 tile of a 3 by 3 convolution from
// a 6 by 6 tile of its input with 36 products rather than 144.
#ifndef LW_SIMD_CONV_WINOGRAD_H
#define LW_SIMD_CONV_WINOGRAD_H

#include "lanewise.h"
#include "simd/dispatch.h"

enum { LW_WINOGRAD_INPUT = 6, LW_WINOGRAD_OUTPUT = 4, LW_WINOGRAD_POINTS = 36 };

// Strides are in elements.
typedef struct lw_winograd_kernels {
  const char *name;
  // From 36 pixels, row by row and NULL for padding, to to[point * stride + i], in whole
  // vectors, for `channels` channels from `first` on.
  void (*transform_input)(const void *const *pixels, lw_dtype dtype, size_t first, size_t channels,
                          float *to, size_t stride);
  // From `count` elements of each of the nine taps, a multiple of a panel's width, to the six
  // points of one row, to[point * count + i].
  void (*transform_weights)(const void *taps, lw_dtype dtype, size_t tap_stride, size_t count,
                            size_t row, float *to);
  // For one panel's columns, from from[point * stride + column] to to[pixel * to_stride + column].
  // Returns a bit for each row of the tile that the direct method must do again, judging only by
  // the first `across` pixels of each.
  unsigned (*transform_output)(const float *from, size_t stride, size_t across, float *to,
                               size_t to_stride);
  // The largest magnitude in each column of a panel.
  void (*find_largest)(const void *panel, lw_dtype dtype, size_t depth, float *largest);
} lw_winograd_kernels;

LW_KERNEL_FAMILY(lw_winograd_kernels, winograd)

#endif
