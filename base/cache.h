// What the graph, the kernels and the fallback agree on about attention caches.
//
// At load, a cache may take a smaller type than its queries: fp16, or int8. A row of int8 holds a
// code for each feature, then an unaligned fp32 scale for each block of them. A cache that is read
// only through a window may become a ring, in which a position's slot is its remainder.
#ifndef LW_BASE_CACHE_H
#define LW_BASE_CACHE_H

#include <float.h>

#include "base/tensor.h"

enum {
  LW_CACHE_BLOCK = 32, // features under one scale
  LW_RING_UNIT = 128,  // divides a ring's slots, so that no aligned block of keys wraps
};

// The inputs of cache_write, and of cache_attention after q, k and v.
enum { LW_WRITE_CACHE, LW_WRITE_ROWS, LW_WRITE_POSITIONS, LW_WRITE_SOURCES };
enum { LW_ATTEND_POSITIONS = 3, LW_ATTEND_MASK, LW_ATTEND_SINKS };

// The state of cache_check: the positions from the oldest up to the end can be read.
enum { LW_HELD_OLDEST, LW_HELD_END, LW_HELD_FIELDS };

// What a mask of floats holds to hide a key, short of -inf.
static inline float lw_lowest_mask(lw_dtype dtype) {
  if (dtype == LW_F16) return -65504.0f;
  return dtype == LW_BF16 ? -0x1.FEp127f : -FLT_MAX;
}

// The last dimension of a tensor whose rows hold `features`, and the reverse.
static inline int64_t lw_cache_row_length(lw_dtype dtype, int64_t features) {
  const int64_t blocks = (features + LW_CACHE_BLOCK - 1) / LW_CACHE_BLOCK;
  return features + (dtype == LW_I8 ? 4 * blocks : 0);
}
static inline int64_t lw_cache_features(lw_dtype dtype, int64_t length) {
  const int64_t blocks = (length + LW_CACHE_BLOCK + 3) / (LW_CACHE_BLOCK + 4);
  return length - (dtype == LW_I8 ? 4 * blocks : 0);
}

static inline float lw_cache_scale(const void *row, size_t features, size_t feature) {
  float scale;
  memcpy(&scale, (const char *)row + features + feature / LW_CACHE_BLOCK * sizeof scale,
         sizeof scale);
  return scale;
}

// Stores the scale of a block with that largest magnitude. Returns what to divide the block by, or
// zero if its codes are all zero. A block that is not all finite then reads as NaN.
static inline float lw_cache_set_scale(void *row, size_t features, size_t feature, float largest) {
  const float scale = largest < INT8_MAX * FLT_MIN ? 0 : largest / INT8_MAX;
  memcpy((char *)row + features + feature / LW_CACHE_BLOCK * sizeof scale, &scale, sizeof scale);
  return scale <= FLT_MAX ? scale : 0;
}

// The least magnitude that fp16 rounds to infinity.
#define LW_F16_OVERFLOW 65520.0F

// Keys or values as attention reads them: [B, Sk, G, features], whatever their rows hold besides.
static inline lw_tensor lw_attended(const lw_tensor *tensor, bool heads_first) {
  lw_tensor view = *tensor;
  view.dims[3] = lw_cache_features(view.dtype, view.dims[3]);
  for (int axis = 1; heads_first && axis <= 2; axis++) {
    view.dims[axis] = tensor->dims[3 - axis];
    view.strides[axis] = tensor->strides[3 - axis];
  }
  return view;
}

static inline int64_t lw_position_at(const lw_tensor *positions, int64_t index) {
  return ((const int64_t *)positions->data)[index * positions->strides[0]];
}

// The first key that a query sees. A window of zero is none.
static inline int64_t lw_window_start(int64_t position, int64_t window) {
  return window && position >= window ? position + 1 - window : 0;
}

#endif
