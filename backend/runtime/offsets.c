// Lays out blocks in the arena by lifetime.
#include "backend/runtime/plan.h"

#define MAX_ARENA_BYTES ((size_t)1 << 56)

size_t lw_assign_offsets(lw_allocation *blocks, size_t count, lw_arena_layout *layout) {
  int32_t *live = layout->live; // in order of offset
  for (; layout->block_count < count; layout->block_count++) {
    lw_allocation *block = &blocks[layout->block_count];
    if (block->storage != LW_IN_ARENA) continue;
    if (block->bytes > MAX_ARENA_BYTES || layout->bytes > MAX_ARENA_BYTES) return SIZE_MAX;
    // The lowest gap that fits is the likeliest to be in cache still.
    size_t kept = 0;
    size_t position = 0;
    size_t offset = 0;
    bool found = false;
    for (size_t k = 0; k < layout->live_count; k++) {
      const lw_allocation *other = &blocks[live[k]];
      if (other->last < block->first) continue;
      live[kept++] = live[k];
      found |= other->offset >= offset + block->bytes;
      if (found) continue;
      offset = lw_round_up(other->offset + other->bytes, LW_ALIGNMENT);
      position = kept;
    }
    memmove(live + position + 1, live + position, (kept - position) * sizeof *live);
    live[position] = (int32_t)layout->block_count;
    layout->live_count = kept + 1;
    block->offset = offset;
    layout->bytes = LW_MAX(layout->bytes, offset + block->bytes);
  }
  return layout->bytes;
}
