// Finds items by hash. Whoever looks one up decides which of the candidates is the match.
#ifndef LW_BASE_LOOKUP_H
#define LW_BASE_LOOKUP_H

#include <stdint.h>

#include "base/memory.h"

typedef struct lw_lookup_entry {
  uint64_t hash;
  int32_t item;
  int32_t older; // in the same bucket, counted from one
} lw_lookup_entry;

typedef struct lw_lookup {
  LW_ARRAY(lw_lookup_entry) entries;
  int32_t *buckets;
  size_t mask;
} lw_lookup;

// `expected` sizes the table, which takes more at some cost in speed. Both give false if out of
// memory.
bool lw_lookup_init(lw_lookup *lookup, size_t expected);
bool lw_lookup_add(lw_lookup *lookup, uint64_t hash, int32_t item);
void lw_lookup_free(lw_lookup *lookup);

// Walks, from `*cursor` = 0 until false, over the items that have the hash.
bool lw_lookup_next(const lw_lookup *lookup, uint64_t hash, int32_t *cursor, int32_t *item);

#endif
