// Transposition of elements of 1, 2 or 4 bytes, bit for bit.
#ifndef LW_SIMD_CONVERT_TRANSPOSE_H
#define LW_SIMD_CONVERT_TRANSPOSE_H

#include "simd/dispatch.h"

// to[column * to_stride + row] = from[row * from_stride + column], with strides in elements.
typedef struct lw_transposition {
  const void *from;
  void *to;
  ptrdiff_t from_stride, to_stride;
  size_t rows, columns, element_bytes;
} lw_transposition;

typedef struct lw_transpose_kernels {
  const char *name;
  size_t tile_bytes; // rows and columns must each span at least this much
  void (*transpose)(const lw_transposition *job);
} lw_transpose_kernels;

LW_KERNEL_FAMILY(lw_transpose_kernels, transpose)

#endif
