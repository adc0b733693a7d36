// xxHash chooses its vectors by the tier's compiler flags.
#include "simd/hash/hash.h"

#include "simd/streams.h"

#define XXH_INLINE_ALL
#define XXH_PREFETCH_DIST LW_LONE_STREAM_LEAD // its own suits data that is in the cache
#include <xxhash.h>

static void hash(const void *data, size_t bytes, uint64_t *low, uint64_t *high) {
  const XXH128_hash_t whole = XXH3_128bits(data, bytes);
  *low = whole.low64;
  *high = whole.high64;
}

const lw_hash_kernels LW_TIER_SYMBOL(lw_hash_kernels) = {.name = "hash_" LW_TIER_NAME,
                                                         .hash = hash};
