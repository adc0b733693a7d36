// The inner kernels of the float matrix product, which simd/gemm/gemm.h drives.
//
// Weights are held in panels. A panel is `nr` output columns side by side, for one step
// of the depth after another: weight (column, k) is at [column / width][k][column % width]. Columns
// past the last are zero.
#ifndef LW_SIMD_GEMM_FLOAT_H
#define LW_SIMD_GEMM_FLOAT_H

#include "lanewise.h"
#include "simd/dispatch.h"

enum { LW_MAX_MR = 8, LW_MAX_NR = 32 };

// A few rows times some panels. Row r's depth is `run_count` runs of `run_length` floats, of which
// run i starts at input[offsets[r] + runs[i]].
typedef struct lw_float_tile {
  const float *input;
  const ptrdiff_t *offsets, *runs;
  size_t rows, run_count, run_length;

  const void *panels;
  lw_dtype dtype;
  bool bf16_dot;       // each float of the input and the panels is two bf16 steps of the depth
  size_t panel_stride; // in bytes
  size_t columns;

  float *acc; // with room for whole panels
  size_t acc_stride;
  bool accumulate;

  // To fetch into the cache meanwhile; these addresses need not be valid. For panel p, a line at
  // ahead + p * prefetch_stride, then one `prefetch_step` bytes on for every LW_PREFETCH_K of
  // depth.
  uintptr_t prefetch;
  size_t prefetch_stride, prefetch_step;
  // Likewise, unless this is NULL, each tile's place in two arrays: for row r and column c, at
  // targets[i] + (target_offsets[r] + c) * target_size.
  const ptrdiff_t *target_offsets;
  uintptr_t targets[2];
  size_t target_size;
} lw_float_tile;

enum { LW_PREFETCH_K = 4 };

// Part of a matrix of fp32, fp16 or bf16, with strides in elements.
typedef struct lw_matrix {
  const void *data;
  lw_dtype dtype;
  ptrdiff_t column_stride, depth_stride;
  size_t columns, depth;
} lw_matrix;

typedef struct lw_float_kernels {
  const char *name;
  size_t mr, nr;
  void (*multiply)(const lw_float_tile *strip);
  // Makes one panel of `dtype`, which is fp32 or the matrix's own, from up to a panel's columns.
  void (*pack)(const lw_matrix *matrix, lw_dtype dtype, void *panel);
  // to[r * to_stride + i] = from[r * from_stride + i] for i < count, with strides in elements.
  void (*upcast)(const void *from, lw_dtype dtype, ptrdiff_t from_stride, float *to,
                 size_t to_stride, size_t rows, size_t count);
} lw_float_kernels;

LW_KERNEL_FAMILY(lw_float_kernels, float)

#endif
