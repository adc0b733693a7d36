// grid_sample of channels-last images of fp32, fp16 or bf16, as base/grid.h has it. Vectors run
// across the points to find their taps, and then across the channels to blend those.
#ifndef LW_SIMD_SAMPLE_GRID_H
#define LW_SIMD_SAMPLE_GRID_H

#include "base/grid.h"
#include "simd/dispatch.h"

enum { LW_MAX_SUMMED_POINTS = 64 };

static inline bool lw_grid_has_kernel(int32_t spatial_rank, int32_t fn) {
  return spatial_rank == 2 || (spatial_rank == 3 && fn != LW_GRID_CUBIC);
}

// Some points of one image. The grid, the factors and the results are dense.
typedef struct lw_sampling {
  lw_dtype dtype, grid_dtype;
  int32_t fn, padding, rank;
  bool align_corners, in_pixels;
  size_t sides[LW_MAX_SPATIAL], channels; // in the grid's order
  ptrdiff_t strides[LW_MAX_SPATIAL];
  const void *image, *grid;
  const void *zeros; // one pixel
  // If there are factors, one for each point, a result is the weighted sum of `summed` samples.
  const void *factors;
  size_t summed, results;
  void *out;
  // So many more images share the grid, as the planes of a channels-first one do.
  size_t more_planes;
  ptrdiff_t image_spacing, out_spacing;
} lw_sampling;

typedef struct lw_grid_kernels {
  const char *name;
  void (*sample)(const lw_sampling *job);
} lw_grid_kernels;

LW_KERNEL_FAMILY(lw_grid_kernels, grid)

#endif
