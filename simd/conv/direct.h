// The direct method in parts, with which the sliding method makes its own input.
#ifndef LW_SIMD_CONV_DIRECT_H
#define LW_SIMD_CONV_DIRECT_H

#include "simd/conv/conv.h"
#include "simd/conv/patch.h"

// Outputs [y, y + rows) by [x, x + width) of an image. There are at most LW_PATCH_PIXELS.
typedef struct lw_patch {
  size_t image;
  ptrdiff_t y, x, rows, width;
} lw_patch;

// In elements, between the rows, pixels and channels that windows read.
typedef struct lw_window_strides {
  ptrdiff_t row, pixel, channel;
} lw_window_strides;

// Where a patch's windows are: in the input, or in a copy. The lists are kept from one patch to the
// next if they still hold, so `rows` must be zero at first.
typedef struct lw_windows {
  const void *input;
  const ptrdiff_t *taps;
  ptrdiff_t inputs[LW_PATCH_PIXELS];
  ptrdiff_t rows, width;
  lw_window_strides strides;
  float *panel; // room to upcast one
} lw_windows;

// Lists the offsets of a rectangle's pixels, row by row.
static inline void lw_list_pixels(ptrdiff_t rows, ptrdiff_t width, ptrdiff_t row_step,
                                  ptrdiff_t pixel_step, ptrdiff_t *offsets) {
  for (ptrdiff_t y = 0; y < rows; y++)
    for (ptrdiff_t x = 0; x < width; x++) *offsets++ = y * row_step + x * pixel_step;
}

// The scratch for patches up to that size, which is a multiple of the alignment.
size_t lw_windows_bytes(const lw_convolution *conv, ptrdiff_t rows, ptrdiff_t width);
void lw_find_windows(const lw_convolution *conv, const lw_patch *patch, void *scratch,
                     lw_windows *windows);
// Makes the panel of columns from `column` on, for the patch's pixels [begin, end). The rest is as
// in lw_direct_job.
typedef struct lw_panel_work {
  size_t column, begin, end;
  const ptrdiff_t *outputs;
  const lw_epilogue *epilogue;
  lw_span prefetch[2];
} lw_panel_work;
void lw_multiply_windows(const lw_convolution *conv, const lw_windows *windows,
                         const lw_panel_work *work);

// The weights that follow a panel, if any do; and the read-ahead between two fractions of the work.
lw_span lw_next_panel(const lw_weights *weights, size_t panel);
static inline lw_span lw_share_of_read_ahead(const lw_convolution *conv, double from, double to) {
  return conv->read_ahead ? lw_read_ahead_part(conv->read_ahead, from, to) : (lw_span){0};
}

// The epilogue of the columns from `column` on, and of the pixels from element `first` on, all
// numbered from zero. It prefetches the next biases.
lw_epilogue lw_epilogue_from(const lw_epilogue *whole, size_t first, size_t column);

// One panel of the weights in fp32, or in pairs of bf16: where it lies, or upcast in `room`.
const float *lw_panel_at(const lw_convolution *conv, size_t column, float *room);

#endif
