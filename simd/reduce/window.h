// Pooling and resampling of channels-last images: each pixel of the result gathers a small window
// of the input's pixels, with lanes along the channels. With one channel they may run along a line.
#ifndef LW_SIMD_REDUCE_WINDOW_H
#define LW_SIMD_REDUCE_WINDOW_H

#include "base/tensor.h"
#include "simd/dispatch.h"

// A list is a blend of any length, whose taps lie elsewhere.
typedef enum lw_window_mode {
  LW_WINDOW_MAX,
  LW_WINDOW_AVERAGE,
  LW_WINDOW_BLEND,
  LW_WINDOW_LIST,
  LW_WINDOW_NEAREST, // a window of one
  LW_WINDOW_ARGMAX,  // gives int64
} lw_window_mode;

enum { LW_MAX_BLENDED = 4 };

typedef struct lw_window_tap {
  ptrdiff_t offset;
  float weight;
} lw_window_tap;

// A window along one axis. Offsets are in elements.
typedef struct lw_window_side {
  size_t count;
  union {
    struct {
      ptrdiff_t first, spacing;
      int64_t position, position_step; // this axis's share of a position in the image
      float divisor;                   // this axis's factor of an average's
    } pool;
    struct {
      ptrdiff_t offsets[LW_MAX_BLENDED];
      float weights[LW_MAX_BLENDED];
    } blend;
    const lw_window_tap *list;
  };
} lw_window_side;

// For a list, along an axis that the image lacks.
static inline const lw_window_side *lw_flat_side(void) {
  static const lw_window_tap whole = {0, 1};
  static const lw_window_side flat = {.count = 1, .list = &whole};
  return &flat;
}

// Adjacent pixels of the result, which share a depth and a height.
typedef struct lw_window_line {
  lw_window_mode mode;
  lw_dtype dtype;
  const void *image;
  void *out;
  size_t pixels, channels;
  const lw_window_side *depth, *height;
  const lw_window_side *widths; // one for each pixel
  // With one channel, the windows of pixels [regular_begin, regular_end) of a pool may be known to
  // differ only in starting `step` elements apart, which is one or two.
  size_t regular_begin, regular_end, step;
} lw_window_line;

typedef struct lw_window_kernels {
  const char *name;
  void (*gather)(const lw_window_line *line);
} lw_window_kernels;

LW_KERNEL_FAMILY(lw_window_kernels, window)

#endif
