// The transforms of Winograd's F(4, 4), which gives four outputs of a filter of four taps from
// seven inputs, with seven products rather than 16.
#ifndef LW_SIMD_CONV_WINOGRAD_1D_H
#define LW_SIMD_CONV_WINOGRAD_1D_H

#include "lanewise.h"
#include "simd/dispatch.h"

enum {
  LW_LINE_TILE = 4, // outputs, and taps
  LW_LINE_POINTS = 7,
  // The only weight at each of these points is one tap, so a zero there saves a product.
  LW_FIRST_TAP_POINT = 5,
  LW_LAST_TAP_POINT = 6,
  LW_LINE_NEIGHBOURS = 8, // the tiles that are judged together
};

// Tiles along one line of the input. A dilated filter meets `dilation` interleaved sequences, whose
// tiles take turns. Positions outside [0, length) are padding.
typedef struct lw_line_tiles {
  const void *line; // at position zero, and at the first channel
  lw_dtype dtype;
  ptrdiff_t length, stride, dilation;
  ptrdiff_t position, sequence; // of the first tile's first input
  size_t count, channels;
  const float *slope; // of a leaky ReLU to apply first, or NULL
} lw_line_tiles;

// One tap's share of the windows of a tile's first `count` results.
typedef struct lw_witness {
  const void *pixels[LW_LINE_TILE]; // NULL for padding
  const void *weights;              // in a panel
  lw_dtype dtype, weight_dtype;
  size_t count, channels;
  const float *slope;
} lw_witness;

// Strides are in elements.
typedef struct lw_winograd_1d_kernels {
  const char *name;
  // To to[point * point_stride + tile * tile_stride + channel], in whole vectors.
  void (*transform_input)(const lw_line_tiles *tiles, float *to, size_t point_stride,
                          size_t tile_stride);
  // From `count` elements of each tap, a multiple of a panel's width, to to[point * stride + i].
  // A tap that is NULL is zero.
  void (*transform_weights)(const void *const taps[LW_LINE_TILE], lw_dtype dtype, size_t count,
                            float *to, size_t stride);
  // For one panel's columns of some neighbours, in place: the first four points become the results,
  // and the fifth their floor. Returns a bit for each tile with a result below that.
  unsigned (*transform_output)(float *points, size_t point_stride, size_t tile_stride,
                               size_t tiles);
  // Whether each such result of one tile is small only because large products cancel.
  bool (*vouches)(const float *points, size_t point_stride, const lw_witness *witness);
} lw_winograd_1d_kernels;

LW_KERNEL_FAMILY(lw_winograd_1d_kernels, winograd_1d)

#endif
