#include "simd/vec/hadamard.h"

#include "base/assert.h"
#include "base/attrs.h"
#include "simd/rows/rows.h"

enum { VECTORS = LW_HADAMARD_BLOCK / LW_LANES };

LW_INLINE void transform_block(lw_dtype dtype, bool transposed, const void *from,
                               const void *factors, void *to, size_t first) {
  vf32 x[VECTORS];
  LW_UNROLL
  for (size_t i = 0; i < VECTORS; i++) {
    x[i] = vf32_load_as(dtype, from, first + i * LW_LANES);
    if (!transposed) x[i] = vf32_mul(x[i], vf32_load_as(dtype, factors, first + i * LW_LANES));
    x[i] = hadamard_of_lanes(x[i]);
  }
  hadamard_of_vectors(VECTORS, x);
  LW_UNROLL
  for (size_t i = 0; i < VECTORS; i++) {
    if (transposed) x[i] = vf32_mul(x[i], vf32_load_as(dtype, factors, first + i * LW_LANES));
    vf32_store_as(dtype, to, first + i * LW_LANES, x[i]);
  }
}

LW_INLINE void transform_as(lw_dtype dtype, const lw_hadamard *shared) {
  const lw_hadamard job = *shared; // a copy, which the stores cannot be taken to change
  for (size_t row = 0; row < job.rows; row++) {
    const void *from = lw_row(job.x, dtype, row);
    void *to = lw_row(job.out, dtype, row);
    for (size_t first = 0; first < job.width; first += LW_HADAMARD_BLOCK)
      transform_block(dtype, job.transposed, from, job.factors, to, first);
  }
}

static void transform(const lw_hadamard *job) {
  LW_ASSERT(lw_computes_in_f32(job->dtype) && job->width % LW_HADAMARD_BLOCK == 0);
  LW_WITH_DTYPE(job->dtype, transform_as, job);
}

const lw_hadamard_kernels LW_TIER_SYMBOL(lw_hadamard_kernels) = {.name = "hadamard_" LW_TIER_NAME,
                                                                 .transform = transform};
