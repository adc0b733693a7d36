// A nest of loops over several strided operands of one shape, with as few levels as possible.
#ifndef LW_BASE_LOOPS_H
#define LW_BASE_LOOPS_H

#include "base/tensor.h"

enum { LW_MAX_LOOP_OPERANDS = 12 };

typedef struct lw_loop {
  size_t count;
  ptrdiff_t strides[LW_MAX_LOOP_OPERANDS]; // in elements
} lw_loop;

// The outermost loop comes first.
typedef struct lw_loops {
  int32_t depth, operands;
  lw_loop at[LW_MAX_RANK];
} lw_loops;

// Adds an innermost loop, or lengthens the present one where every operand's strides allow.
static inline void lw_loops_add(lw_loops *loops, const lw_loop *loop) {
  if (loop->count == 1) return;
  bool merges = loops->depth > 0;
  for (int32_t i = 0; merges && i < loops->operands; i++) {
    merges = loops->at[loops->depth - 1].strides[i] == loop->strides[i] * (ptrdiff_t)loop->count;
  }
  const size_t outer = merges ? loops->at[--loops->depth].count : 1;
  loops->at[loops->depth] = *loop;
  loops->at[loops->depth++].count *= outer;
}

// Loops over the first `axes` axes of tensors[0]. The others broadcast to its shape.
static inline void lw_loops_over(lw_loops *loops, const lw_tensor *const *tensors, int32_t count,
                                 int32_t axes) {
  loops->depth = 0;
  loops->operands = count;
  for (int32_t axis = 0; axis < axes; axis++) {
    lw_loop loop = {.count = (size_t)tensors[0]->dims[axis]};
    for (int32_t i = 0; i < count; i++) {
      const int32_t own = axis - (tensors[0]->rank - tensors[i]->rank);
      if (own >= 0 && tensors[i]->dims[own] != 1) loop.strides[i] = tensors[i]->strides[own];
    }
    lw_loops_add(loops, &loop);
  }
}

// Removes a loop and returns it. An empty nest gives a loop of one iteration.
static inline lw_loop lw_loops_take(lw_loops *loops, int32_t level) {
  if (loops->depth == 0) return (lw_loop){.count = 1};
  const lw_loop taken = loops->at[level];
  loops->depth--;
  memmove(&loops->at[level], &loops->at[level + 1], (size_t)(loops->depth - level) * sizeof taken);
  return taken;
}

static inline lw_loop lw_loops_take_inner(lw_loops *loops) {
  return lw_loops_take(loops, loops->depth - 1);
}

static inline size_t lw_loops_count(const lw_loops *loops) {
  size_t count = 1;
  for (int32_t level = 0; level < loops->depth; level++) count *= loops->at[level].count;
  return count;
}

// A position in a nest that is not empty.
typedef struct lw_cursor {
  size_t indices[LW_MAX_RANK];
  ptrdiff_t offsets[LW_MAX_LOOP_OPERANDS];
} lw_cursor;

static inline void lw_cursor_seek(lw_cursor *cursor, const lw_loops *loops, size_t position) {
  memset(cursor->offsets, 0, sizeof cursor->offsets);
  for (int32_t level = loops->depth - 1; level >= 0; level--) {
    const lw_loop *loop = &loops->at[level];
    const size_t index = cursor->indices[level] = position % loop->count;
    position /= loop->count;
    for (int32_t i = 0; i < loops->operands; i++)
      cursor->offsets[i] += (ptrdiff_t)index * loop->strides[i];
  }
}

// After the last position comes the first.
static inline void lw_cursor_next(lw_cursor *cursor, const lw_loops *loops) {
  for (int32_t level = loops->depth - 1; level >= 0; level--) {
    const lw_loop *loop = &loops->at[level];
    const bool wraps = ++cursor->indices[level] == loop->count;
    const ptrdiff_t moved = wraps ? 1 - (ptrdiff_t)loop->count : 1;
    for (int32_t i = 0; i < loops->operands; i++) cursor->offsets[i] += moved * loop->strides[i];
    if (!wraps) return;
    cursor->indices[level] = 0;
  }
}

#endif
