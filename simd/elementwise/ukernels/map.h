// The loop around an elementwise function.
#ifndef LW_SIMD_ELEMENTWISE_UKERNELS_MAP_H
#define LW_SIMD_ELEMENTWISE_UKERNELS_MAP_H

#include "base/assert.h"
#include "simd/elementwise/elementwise.h"
#include "simd/vec/math.h"

// Defines the kernel `name`. The expression sees the first `arity` operands as x[0] and so on, and
// the parameters as `alpha` and `beta`.
#define MAP_KERNEL(name, arity, expression)                                                        \
  LW_INLINE void name##_vector(const lw_map *job, size_t i, size_t count) {                        \
    __attribute__((unused)) const vf32 alpha = vf32_set(job->alpha), beta = vf32_set(job->beta);   \
    vf32 x[arity];                                                                                 \
    LW_UNROLL                                                                                      \
    for (int j = 0; j < (arity); j++) x[j] = vf32_load_upto(LW_F32, job->operands[j], i, count);   \
    vf32_store_upto(LW_F32, job->result, i, expression, count);                                    \
  }                                                                                                \
  static void name(const lw_map *shared) {                                                         \
    LW_ASSERT(lw_map_is_valid(shared, arity));                                                     \
    const lw_map job = *shared; /* which no store can then change */                               \
    size_t i = 0;                                                                                  \
    for (; i + LW_LANES <= job.count; i += LW_LANES) name##_vector(&job, i, LW_LANES);             \
    if (i < job.count) name##_vector(&job, i, job.count - i);                                      \
  }

#define MAP_ENTRY(enumerator, function) [enumerator] = map_##function,

LW_INLINE vf32 truth(vmask m) { return vf32_select(m, vf32_set(1.0f), vf32_zero()); }
LW_INLINE vf32 falsehood(vmask m) { return vf32_select(m, vf32_zero(), vf32_set(1.0f)); }

#endif
