// Visits some axes of a strided tensor in row-major order, a run of evenly spaced elements at a
// time.
#ifndef LW_FALLBACK_WALK_H
#define LW_FALLBACK_WALK_H

#include "base/tensor.h"

// Sets of axes have a bit for each.
#define LW_ALL_AXES UINT32_MAX
static inline uint32_t lw_axes_before(int32_t axis) { return (1U << axis) - 1; }
static inline uint32_t lw_axes_from(int32_t axis) { return ~lw_axes_before(axis); }

// Level 0 is the innermost. After the last position comes the first, so a walk can be used again.
typedef struct lw_walk {
  ptrdiff_t offset; // in elements
  int32_t depth;
  struct lw_walk_level {
    size_t count, index;
    ptrdiff_t stride;
  } levels[LW_MAX_RANK];
} lw_walk;

void lw_walk_start(lw_walk *walk, const lw_tensor *tensor, uint32_t axes, size_t position);

static inline ptrdiff_t lw_walk_stride(const lw_walk *walk) { return walk->levels[0].stride; }

// How many of the next `wanted` elements lie in the present run.
static inline size_t lw_walk_run(const lw_walk *walk, size_t wanted) {
  return LW_MIN(wanted, walk->levels[0].count - walk->levels[0].index);
}

// `count` is at most what is left of the run.
static inline void lw_walk_advance(lw_walk *walk, size_t count) {
  for (int32_t i = 0; i < walk->depth; i++, count = 1) {
    struct lw_walk_level *level = &walk->levels[i];
    level->index += count;
    walk->offset += (ptrdiff_t)count * level->stride;
    if (level->index < level->count) return;
    walk->offset -= (ptrdiff_t)level->count * level->stride;
    level->index = 0;
  }
}

// The present offset; then on by one.
static inline ptrdiff_t lw_walk_next(lw_walk *walk) {
  const ptrdiff_t offset = walk->offset;
  lw_walk_advance(walk, 1);
  return offset;
}

// Copies elements of `size` bytes. Strides are in elements.
void lw_move(void *to, ptrdiff_t to_stride, const void *from, ptrdiff_t from_stride, size_t count,
             size_t size);

// Copies the walk's next `count` elements, with offsets counted from `base`, to dense memory.
void lw_walk_copy(lw_walk *walk, const lw_tensor *tensor, ptrdiff_t base, size_t count, void *to);

#endif
