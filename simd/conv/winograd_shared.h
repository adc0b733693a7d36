// What the drivers of Winograd's methods share.
#ifndef LW_SIMD_CONV_WINOGRAD_SHARED_H
#define LW_SIMD_CONV_WINOGRAD_SHARED_H

#include <math.h>

#include "simd/conv/conv.h"

// Whether the weights are float panels, and no matrix unit would run the implicit GEMM.
bool lw_winograd_may_run(const lw_convolution *conv);
// Those that sum whole numbers exactly do not, nor do those with a few far larger than the rest.
bool lw_winograd_suits_weights(const lw_convolution *conv);

// The tiles of F(4x4, 3x3), which are numbered row by row, one image after another.
enum { LW_TILE_SIDE = 4 };

typedef struct lw_tile_place {
  ptrdiff_t image, y, x; // of a tile's first output
} lw_tile_place;

static inline size_t lw_tiles_along(const lw_convolution *conv, int axis) {
  return lw_divide_up(conv->axes[axis].output, LW_TILE_SIDE);
}

static inline size_t lw_tile_count(const lw_convolution *conv) {
  return conv->images * lw_tiles_along(conv, 1) * lw_tiles_along(conv, 2);
}

static inline lw_tile_place lw_place_of_tile(const lw_convolution *conv, size_t tile) {
  const size_t down = lw_tiles_along(conv, 1), across = lw_tiles_along(conv, 2);
  const size_t row = tile / across;
  return (lw_tile_place){row / down, row % down * LW_TILE_SIDE, tile % across * LW_TILE_SIDE};
}

// An odd number of cache lines, so that what lies this far apart does not compete for one set.
// Both counts are of four-byte elements.
static inline size_t lw_odd_lines(size_t count) { return (lw_divide_up(count, 16) | 1) * 16; }

#endif
