// Weights of later steps, which a step prefetches while its own arithmetic leaves memory idle.
#ifndef LW_BASE_READ_AHEAD_H
#define LW_BASE_READ_AHEAD_H

#include "base/tensor.h"

// Bytes to prefetch, which need not be valid.
typedef struct lw_span {
  uintptr_t at;
  size_t bytes;
} lw_span;

// The part from one fraction of it to another.
static inline lw_span lw_span_part(lw_span span, double from, double to) {
  const size_t begin = (size_t)(from * (double)span.bytes);
  return (lw_span){span.at + begin, (size_t)(to * (double)span.bytes) - begin};
}

enum { LW_MAX_SPANS = 3 };

typedef struct lw_read_ahead {
  size_t count, bytes;
  lw_span spans[LW_MAX_SPANS];
} lw_read_ahead;

// The same for the spans end to end. Where the part crosses several, it gives the longest piece.
static inline lw_span lw_read_ahead_part(const lw_read_ahead *all, double from, double to) {
  const lw_span part = lw_span_part((lw_span){0, all->bytes}, from, to);
  lw_span longest = {0};
  for (size_t i = 0, first = 0; i < all->count; first += all->spans[i++].bytes) {
    const size_t begin = LW_MAX(part.at, first);
    const size_t end = LW_MIN(part.at + part.bytes, first + all->spans[i].bytes);
    if (end > begin + longest.bytes)
      longest = (lw_span){all->spans[i].at + begin - first, end - begin};
  }
  return longest;
}

#endif
