// Memory that is freed all at once.
#ifndef LW_HOSTS_ONNXRUNTIME_ARENA_H
#define LW_HOSTS_ONNXRUNTIME_ARENA_H

#include <stddef.h>

typedef struct arena {
  struct arena_block *last;
} arena;

// Zeroed and aligned for any type, or NULL if memory runs out.
void *arena_allocate(arena *memory, size_t count, size_t size);
char *arena_copy_text(arena *memory, const char *text);
void arena_free(arena *memory);

#endif
