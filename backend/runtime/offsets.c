// Lays out blocks in the arena by lifetime.
#include "backend/runtime/plan.h"

#define MAX_ARENA_BYTES ((size_t)1 << 56)

size_t lw_assign_offsets(lw_allocation *blocks, size_t count, int32_t *live) {
  size_t total = 0;
  size_t live_count = 0; // `live` is in order of offset
  for (size_t i = 0; i < count; i++) {
    lw_allocation *block = &blocks[i];
    if (block->storage != LW_IN_ARENA) continue;
    if (block->bytes > MAX_ARENA_BYTES || total > MAX_ARENA_BYTES) return SIZE_MAX;
    // The lowest gap that fits is the likeliest to be in cache still.
    size_t kept = 0;
    size_t position = 0;
    size_t offset = 0;
    bool found = false;
    for (size_t k = 0; k < live_count; k++) {
      const lw_allocation *other = &blocks[live[k]];
      if (other->last < block->first) continue;
      live[kept++] = live[k];
      found |= other->offset >= offset + block->bytes;
      if (found) continue;
      offset = lw_round_up(other->offset + other->bytes, LW_ALIGNMENT);
      position = kept;
    }
    memmove(live + position + 1, live + position, (kept - position) * sizeof *live);
    live[position] = (int32_t)i;
    live_count = kept + 1;
    block->offset = offset;
    total = LW_MAX(total, offset + block->bytes);
  }
  return total;
}
