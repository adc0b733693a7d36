// Where grid_sample reads. The fallback and the kernels round a coordinate alike, and as eager
// does.
//
// A grid's point has a coordinate for each spatial axis, the last axis first. From -1 to 1 they
// span the image's edges, or with `align_corners` the centres of its outer pixels. With `in_pixels`
// they count pixels instead. A tap outside the image reads zero, unless the padding moves it in.
#ifndef LW_BASE_GRID_H
#define LW_BASE_GRID_H

#include "base/functions.h"

// The attribute `padding`, numbered as in torch.
enum { LW_GRID_ZEROS, LW_GRID_BORDER, LW_GRID_REFLECTION };

enum { LW_MAX_GRID_SIDE = 1 << 24 }; // fp32 counts no further

#define LW_GRID_CUBIC_A (-0.75f) // of Keys' kernel

// Along each axis.
static inline int lw_grid_taps(int32_t fn) {
  return fn == LW_GRID_NEAREST ? 1 : fn == LW_GRID_LINEAR ? 2 : 4;
}

// Eager's kernel for volumes skips a tap outside, where that for images multiplies a zero by a
// weight that may be NaN. It also pads a NaN to the last pixel rather than the first.
static inline bool lw_grid_is_volume(int32_t spatial_rank) { return spatial_rank == 3; }

#endif
