#include "simd/attention/cache_rows.h"

#include <math.h>

#include "simd/vec/vec.h"

enum { BLOCK_VECTORS = LW_CACHE_BLOCK / LW_LANES };

static bool to_f16(lw_dtype dtype, const void *from, size_t features, void *to) {
  bool fits = true;
  for (size_t d = 0; d < features; d += LW_LANES) {
    const vf32 x = vf32_load_upto(dtype, from, d, features - d), size = vf32_abs(x);
    fits &= !vmask_any(
        vmask_and(vf32_le(vf32_set(LW_F16_OVERFLOW), size), vf32_lt(size, vf32_set(INFINITY))));
    vf32_store_upto(LW_F16, to, d, x, features - d);
  }
  return fits;
}

static bool to_int8(lw_dtype dtype, const void *from, size_t features, void *to) {
  for (size_t first = 0; first < features; first += LW_CACHE_BLOCK) {
    vf32 x[BLOCK_VECTORS], largest = vf32_zero();
    for (size_t i = 0, d = first; i < BLOCK_VECTORS; i++, d += LW_LANES) {
      x[i] = d < features ? vf32_load_upto(dtype, from, d, features - d) : vf32_zero();
      largest = vf32_max(largest, vf32_abs(x[i]));
    }
    const float scale = lw_cache_set_scale(to, features, first, vf32_reduce_max(largest));
    int8_t codes[LW_CACHE_BLOCK] = {0};
    for (size_t i = 0; scale != 0 && i < BLOCK_VECTORS; i += 2)
      vi32_store_i8_pair(codes + i * LW_LANES, vi32_round(vf32_div(x[i], vf32_set(scale))),
                         vi32_round(vf32_div(x[i + 1], vf32_set(scale))));
    if (features - first >= sizeof codes)
      memcpy((int8_t *)to + first, codes, sizeof codes);
    else
      memcpy((int8_t *)to + first, codes, features - first);
  }
  return true;
}

const lw_cache_rows_kernels LW_TIER_SYMBOL(lw_cache_rows_kernels) = {"cache_rows_" LW_TIER_NAME,
                                                                     to_f16, to_int8};
