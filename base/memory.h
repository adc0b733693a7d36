// Allocation: aligned buffers, growing arrays, and an arena for what is freed all at once.
#ifndef LW_BASE_MEMORY_H
#define LW_BASE_MEMORY_H

#include <stdbool.h>
#include <stddef.h>

enum {
  LW_ALIGNMENT = 64,
  LW_HUGE_PAGE = 2 << 20,
  LW_SLACK = 64, // readable bytes after every buffer of ours, since XNNPACK reads past its inputs
};

// Uninitialized, aligned and followed by the slack. NULL if out of memory; release with free().
void *lw_buffer_allocate(size_t bytes);
// The same, for a buffer that is not streamed through, or not for long.
void *lw_buffer_allocate_in_small_pages(size_t bytes);

// Makes room for `count` items in the array that `items` points to. False leaves it as it was.
bool lw_reserve(void *items, size_t *capacity, size_t count, size_t item_size);

#define LW_ARRAY(type)                                                                             \
  struct {                                                                                         \
    type *at;                                                                                      \
    size_t count, capacity;                                                                        \
  }

#define LW_RESERVE(array, extra)                                                                   \
  lw_reserve((void *)&(array).at, &(array).capacity, (array).count + (extra), sizeof *(array).at)

// These add copies of `n` items, or of one, at the array's end. False if out of memory.
#define LW_EXTEND(array, items, n)                                                                 \
  lw_extend((void *)&(array).at, &(array).count, &(array).capacity, (const void *)(items), n,      \
            sizeof *(array).at)
#define LW_APPEND(array, item) LW_EXTEND(array, (__typeof__ (*(array).at)[]){item}, 1)
bool lw_extend(void *items, size_t *count, size_t *capacity, const void *added, size_t added_count,
               size_t item_size);

typedef struct lw_arena {
  struct lw_arena_block *block;
} lw_arena;

// Zeroed. NULL only if out of memory.
void *lw_arena_allocate(lw_arena *arena, size_t count, size_t item_size);
// A zero byte follows the copy, so a copy of text is a string.
void *lw_arena_copy(lw_arena *arena, const void *data, size_t bytes);
void lw_arena_free(lw_arena *arena);

#endif
