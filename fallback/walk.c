#include "fallback/walk.h"

void lw_walk_start(lw_walk *walk, const lw_tensor *tensor, uint32_t axes, size_t position) {
  int32_t depth = 0;
  walk->levels[0] = (struct lw_walk_level){.count = 1};
  for (int32_t axis = tensor->rank - 1; axis >= 0; axis--) {
    if (!(axes >> axis & 1) || tensor->dims[axis] <= 1) continue;
    const struct lw_walk_level level = {(size_t)tensor->dims[axis], 0, tensor->strides[axis]};
    struct lw_walk_level *inner = &walk->levels[LW_MAX(depth - 1, 0)];
    if (depth && level.stride == inner->stride * (ptrdiff_t)inner->count)
      inner->count *= level.count;
    else
      walk->levels[depth++] = level;
  }
  walk->depth = LW_MAX(depth, 1);
  walk->offset = 0;
  for (int32_t i = 0; i < depth && position; i++) {
    struct lw_walk_level *level = &walk->levels[i];
    level->index = position % level->count;
    position /= level->count;
    walk->offset += (ptrdiff_t)level->index * level->stride;
  }
}

void lw_move(void *to, ptrdiff_t to_stride, const void *from, ptrdiff_t from_stride, size_t count,
             size_t size) {
  if (count == 0) return;
  if (to_stride == 1 && from_stride == 1)
    memcpy(to, from, count * size);
  else
    LW_WITH_SIZE(size, lw_move_elements, to, to_stride, from, from_stride, (ptrdiff_t)count);
}

void lw_walk_copy(lw_walk *walk, const lw_tensor *tensor, ptrdiff_t base, size_t count, void *to) {
  const size_t size = lw_dtype_size(tensor->dtype);
  for (size_t done = 0, run; done < count; done += run) {
    run = lw_walk_run(walk, count - done);
    lw_move((char *)to + done * size, 1, lw_tensor_at(tensor, base + walk->offset),
            lw_walk_stride(walk), run, size);
    lw_walk_advance(walk, run);
  }
}
