// One block of a GEMM, which linear, matmul, convolution and attention all come down to.
#ifndef LW_FALLBACK_BLOCK_H
#define LW_FALLBACK_BLOCK_H

#include "fallback/wide.h"

enum { LW_BLOCK = 48, LW_BLOCK_DEPTH = 128 };

// At most LW_BLOCK lines that run along the axis to be summed: rows of the left factor, or columns
// of the right one.
typedef struct lw_lines {
  size_t count;
  // Loads elements [from, from + count) of a line. NULL reads them from `tensor`.
  void (*load)(const struct lw_lines *lines, size_t line, size_t from, size_t count, lw_wide *to);
  const void *user;
  const lw_tensor *tensor;
  ptrdiff_t offset, line_stride, stride;
} lw_lines;

typedef struct lw_wide_tile {
  lw_wide acc[LW_BLOCK][LW_BLOCK];
  lw_wide left[LW_BLOCK][LW_BLOCK_DEPTH], right[LW_BLOCK][LW_BLOCK_DEPTH];
} lw_wide_tile;

// The lines of block `index` along `axis` of a tensor, each of them running along `depth_axis`.
lw_lines lw_lines_of(const lw_tensor *tensor, ptrdiff_t offset, int32_t axis, size_t index,
                     int32_t depth_axis);

// Sets acc[i][j] to the dot product of left line i and right line j.
void lw_wide_tile_multiply(lw_wide_tile *block, const lw_lines *left, const lw_lines *right,
                           size_t depth);

// Adds a bias, which may be NULL, from its element `first` on, to a row of accumulators of `dtype`.
void lw_add_bias(const lw_tensor *bias, lw_dtype dtype, size_t first, size_t count, lw_wide *acc);

#endif
