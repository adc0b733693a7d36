#include "hosts/onnxruntime/arena.h"

#include <stdint.h>
#include <stdlib.h>
#include <string.h>

typedef struct arena_block {
  struct arena_block *previous;
  max_align_t data[];
} arena_block;

void *arena_allocate(arena *memory, size_t count, size_t size) {
  size_t bytes;
  if (__builtin_mul_overflow(count, size, &bytes) || bytes > SIZE_MAX / 2) return NULL;
  arena_block *block = calloc(1, sizeof *block + bytes);
  if (!block) return NULL;
  block->previous = memory->last;
  memory->last = block;
  return block->data;
}

char *arena_copy_text(arena *memory, const char *text) {
  const size_t bytes = strlen(text) + 1;
  char *copy = arena_allocate(memory, bytes, 1);
  return copy ? memcpy(copy, text, bytes) : NULL;
}

void arena_free(arena *memory) {
  while (memory->last) {
    arena_block *previous = memory->last->previous;
    free(memory->last);
    memory->last = previous;
  }
}
