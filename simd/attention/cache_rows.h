// Rows on their way into a cache of fp16 or int8, bit for bit as the fallback makes them.
#ifndef LW_SIMD_ATTENTION_CACHE_ROWS_H
#define LW_SIMD_ATTENTION_CACHE_ROWS_H

#include "base/cache.h"
#include "simd/dispatch.h"

// False if a finite feature is past the range of the cache's type.
typedef bool lw_encode_row(lw_dtype dtype, const void *from, size_t features, void *to);

typedef struct lw_cache_rows_kernels {
  const char *name;
  lw_encode_row *to_f16, *to_int8;
} lw_cache_rows_kernels;

LW_KERNEL_FAMILY(lw_cache_rows_kernels, cache_rows)

#endif
