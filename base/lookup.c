#include "base/lookup.h"

#include <stdlib.h>

bool lw_lookup_init(lw_lookup *lookup, size_t expected) {
  size_t count = 64;
  while (count < 2 * expected) count *= 2;
  *lookup = (lw_lookup){.buckets = calloc(count, sizeof(int32_t)), .mask = count - 1};
  return lookup->buckets != NULL;
}

bool lw_lookup_add(lw_lookup *lookup, uint64_t hash, int32_t item) {
  int32_t *bucket = &lookup->buckets[hash & lookup->mask];
  const lw_lookup_entry entry = {hash, item, *bucket};
  if (!LW_APPEND(lookup->entries, entry)) return false;
  *bucket = (int32_t)lookup->entries.count;
  return true;
}

void lw_lookup_free(lw_lookup *lookup) {
  free(lookup->entries.at);
  free(lookup->buckets);
  *lookup = (lw_lookup){0};
}

bool lw_lookup_next(const lw_lookup *lookup, uint64_t hash, int32_t *cursor, int32_t *item) {
  const lw_lookup_entry *entries = lookup->entries.at;
  int32_t at = *cursor ? entries[*cursor - 1].older : lookup->buckets[hash & lookup->mask];
  while (at && entries[at - 1].hash != hash) at = entries[at - 1].older;
  if (at) *item = entries[at - 1].item;
  *cursor = at;
  return at != 0;
}
