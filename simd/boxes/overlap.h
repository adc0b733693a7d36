// Compares one box with many, for non-maximum suppression.
#ifndef LW_SIMD_BOXES_OVERLAP_H
#define LW_SIMD_BOXES_OVERLAP_H

#include "base/tensor.h"
#include "simd/dispatch.h"

enum { LW_BOX_X1, LW_BOX_Y1, LW_BOX_X2, LW_BOX_Y2, LW_BOX_AREA, LW_BOX_FIELDS };

typedef struct lw_overlap_kernels {
  const char *name;
  // Whether the box's intersection over union with any of the others exceeds `threshold`, which is
  // not negative. Field f of other i is others[f * stride + i]. All numbers are finite.
  bool (*exceeds)(const float box[LW_BOX_FIELDS], const float *others, size_t stride, size_t count,
                  float threshold);
} lw_overlap_kernels;

LW_KERNEL_FAMILY(lw_overlap_kernels, overlap)

#endif
