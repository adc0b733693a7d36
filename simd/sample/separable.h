// Resizing by a filter along each of two axes, with any number of taps, any layout and few channels
// too. Input rows are transposed a vector's worth at a time, so that both filters run across whole
// vectors. Floats are computed in fp32, and uint8 in fixed point, as fallback/taps.h has it.
#ifndef LW_SIMD_SAMPLE_SEPARABLE_H
#define LW_SIMD_SAMPLE_SEPARABLE_H

#include "base/tensor.h"
#include "simd/dispatch.h"

typedef struct lw_filter_tap {
  int32_t source;
  union {
    float real;
    int32_t whole;
  } weight;
} lw_filter_tap;

// Position i of the result has taps [starts[i], starts[i + 1]): one or more, whose sources ascend.
typedef struct lw_filter {
  const size_t *starts;
  const lw_filter_tap *taps;
  size_t most_taps;
  int bits; // of the whole weights' fractions
} lw_filter;

// Rows [first_row, end_row) of one dense channels-last result.
typedef struct lw_resizing {
  lw_dtype dtype;
  const void *image;
  ptrdiff_t row_stride, column_stride, channel_stride;
  size_t width, channels, out_width;
  lw_filter across, down;
  const int32_t *rows; // those of the input that are read; the sources of `down` count these
  size_t first_row, end_row;
  void *out;
  void *scratch; // aligned
} lw_resizing;

typedef struct lw_separable_kernels {
  const char *name;
  size_t (*scratch_bytes)(const lw_resizing *job);
  void (*resize)(const lw_resizing *job);
} lw_separable_kernels;

LW_KERNEL_FAMILY(lw_separable_kernels, separable)

#endif
