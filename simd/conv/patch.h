// The inner kernels of the direct and sliding methods. Each makes one panel's columns of some
// pixels. Their sums are short, so they run the common fp32 epilogues before storing anything.
#ifndef LW_SIMD_CONV_PATCH_H
#define LW_SIMD_CONV_PATCH_H

#include "base/read_ahead.h"
#include "simd/gemm/float.h"

enum {
  LW_PATCH_PIXELS = 128,    // the most in a call
  LW_SLIDING_PIXELS = 8,    // the most in a tile
  LW_SLIDING_CHANNELS = 16, // whole vectors, in any tier
};

// Pixel p has its window at byte inputs[p] of the input, and its result at element outputs[p]
// of the epilogue's output. The window's kth element is taps[k] further on, or k if `taps` is NULL.
typedef struct lw_direct_job {
  const void *input;
  lw_dtype dtype; // fp32; or bf16 without `taps`, against a panel of pairs
  const ptrdiff_t *inputs, *outputs, *taps;
  size_t pixels, depth, columns;
  const float *panel;
  const lw_epilogue *epilogue; // which starts at the panel's first column
  lw_span prefetch[2];         // meanwhile, each at up to a line for two or four elements of K
} lw_direct_job;

// Padded pixels of the input, each as wide as a panel; and the weights of their first tap.
typedef struct lw_line {
  const float *pixels, *taps;
} lw_line;

// A row of a depthwise convolution. Result p meets tap t of each line at its pixel p * stride + t.
// The lines have room for LW_SLIDING_PIXELS more results.
typedef struct lw_sliding_job {
  const lw_line *lines;
  size_t line_count;
  int taps, stride; // 3, 5 or 7; and 1 or 2
  size_t pixels, columns;
  const lw_epilogue *epilogue; // as above
  size_t output, output_step;  // where the first result goes, and how far on each next one
  float *sums;                 // unless NULL, gets a panel's width of the stored results' sums
  // With three taps and whole vectors, the lines may instead be rows of the input: `width` pixels,
  // `step` floats apart. The first result's window starts at pixel `left`, which may be padding.
  struct {
    bool is_used;
    ptrdiff_t left, width, step;
  } unpadded;
} lw_sliding_job;

// to[p * channels + c] = from[p * stride + c] * scales[c], for p < pixels and c < channels.
typedef struct lw_scaling {
  const void *from, *scales;
  void *to;
  lw_dtype dtype, to_dtype; // the second is fp32, or the same as the first
  size_t pixels, channels;
  ptrdiff_t stride;
} lw_scaling;

typedef struct lw_patch_kernels {
  const char *name;
  void (*multiply)(const lw_direct_job *job);
  void (*slide)(const lw_sliding_job *job);
  void (*scale)(const lw_scaling *job);
  // Adds `count` successive `sums` of `slide` in float64, and stores `columns` of the quotients.
  void (*average)(const float *sums, size_t count, double divisor, lw_dtype dtype, void *means,
                  size_t columns);
} lw_patch_kernels;

LW_KERNEL_FAMILY(lw_patch_kernels, patch)

#endif
