#include "base/memory.h"

#include <stdint.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "base/tensor.h"

static void *allocate(size_t bytes, bool in_huge_pages) {
  void *buffer = NULL;
  if (bytes > PTRDIFF_MAX - LW_SLACK) return NULL;
  const size_t alignment = in_huge_pages ? LW_HUGE_PAGE : LW_ALIGNMENT;
  if (posix_memalign(&buffer, alignment, bytes + LW_SLACK) != 0) return NULL;
#ifdef MADV_HUGEPAGE
  if (in_huge_pages) (void)madvise(buffer, bytes - bytes % LW_HUGE_PAGE, MADV_HUGEPAGE);
#endif
  memset((char *)buffer + bytes, 0, LW_SLACK);
  return buffer;
}

// Kernels that stream through small pages lose several percent to TLB misses.
void *lw_buffer_allocate(size_t bytes) { return allocate(bytes, bytes >= LW_HUGE_PAGE); }

void *lw_buffer_allocate_in_small_pages(size_t bytes) { return allocate(bytes, false); }

bool lw_reserve(void *items, size_t *capacity, size_t count, size_t item_size) {
  if (count <= *capacity) return true;
  const size_t grown = LW_MAX(LW_MAX(count, 2 * *capacity), 8);
  size_t bytes;
  if (__builtin_mul_overflow(grown, item_size, &bytes)) return false;
  void *array;
  memcpy((void *)&array, items, sizeof array);
  void *moved = realloc(array, bytes);
  if (!moved) return false;
  memcpy(items, (const void *)&moved, sizeof moved);
  *capacity = grown;
  return true;
}

bool lw_extend(void *items, size_t *count, size_t *capacity, const void *added, size_t added_count,
               size_t item_size) {
  if (added_count == 0) return true;
  if (!lw_reserve(items, capacity, *count + added_count, item_size)) return false;
  char *array;
  memcpy((void *)&array, items, sizeof array);
  memcpy(array + *count * item_size, added, added_count * item_size);
  *count += added_count;
  return true;
}

struct lw_arena_block {
  struct lw_arena_block *previous;
  size_t used, capacity;
  max_align_t data[];
};

enum { BLOCK_BYTES = 32 << 10 };

void *lw_arena_allocate(lw_arena *arena, size_t count, size_t item_size) {
  size_t bytes;
  if (__builtin_mul_overflow(count, item_size, &bytes) || bytes > PTRDIFF_MAX / 2) return NULL;
  bytes = lw_round_up(bytes, _Alignof(max_align_t));
  struct lw_arena_block *block = arena->block;
  if (!block || block->capacity - block->used < bytes) {
    // A large item goes behind the newest block, whose room so stays in use.
    const bool is_apart = block && bytes > BLOCK_BYTES / 8;
    struct lw_arena_block **link = is_apart ? &block->previous : &arena->block;
    const size_t capacity = is_apart ? bytes : LW_MAX(bytes, BLOCK_BYTES);
    block = calloc(1, sizeof *block + capacity);
    if (!block) return NULL;
    block->previous = *link;
    block->capacity = capacity;
    *link = block;
  }
  block->used += bytes;
  return (char *)block->data + block->used - bytes;
}

void *lw_arena_copy(lw_arena *arena, const void *data, size_t bytes) {
  void *copy = lw_arena_allocate(arena, bytes + 1, 1);
  return copy ? memcpy(copy, data, bytes) : NULL;
}

void lw_arena_free(lw_arena *arena) {
  while (arena->block) {
    struct lw_arena_block *previous = arena->block->previous;
    free(arena->block);
    arena->block = previous;
  }
}
