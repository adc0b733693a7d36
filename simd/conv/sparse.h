// The microkernel of a GEMM that skips the zeros in A. It takes a row at a time, and multiplies
// each element that is not zero by the weights of several panels, which the first-level cache
// holds.
#ifndef LW_SIMD_CONV_SPARSE_H
#define LW_SIMD_CONV_SPARSE_H

#include "lanewise.h"
#include "simd/dispatch.h"

enum { LW_SPARSE_PANELS = 4, LW_SPARSE_DEPTH = 64 };

// Strides are in elements.
typedef struct lw_sparse_tile {
  // Row r is `depth` <= LW_SPARSE_DEPTH elements at rows[r] + channel, or zeros if that is NULL.
  // LW_SPARSE_LEAD more pointers follow the last, for prefetching.
  const float *const *rows;
  size_t m, channel, depth;
  const float *b; // fp32 panels of the float kernel
  size_t panels, panel_stride;
  float *acc; // LW_SPARSE_PANELS panels wide
  bool adds;

  // What to prefetch, which need not be valid. With each row: so many more lines of each panel; and
  // unless their stride is zero, its place in the epilogue's two arrays.
  uintptr_t prefetch;
  size_t prefetch_lines;
  uintptr_t targets[2];
  size_t target_stride;
} lw_sparse_tile;

enum { LW_SPARSE_LEAD = 4 };

typedef struct lw_sparse_kernels {
  const char *name;
  void (*multiply)(const lw_sparse_tile *tile);
  size_t (*count_nonzero)(const float *x, size_t count);
  bool (*are_finite)(const float *x, size_t count); // in whole vectors
} lw_sparse_kernels;

LW_KERNEL_FAMILY(lw_sparse_kernels, sparse)

#endif
