#include "base/assert.h"
#include "simd/rows/rows.h"
#include "simd/vec/vec.h"

typedef struct row {
  const void *x, *cos, *sin;
  void *out;
} row;

// Rotates `count` elements from `i` on with their partners from `j` on.
LW_INLINE void rotate_vector(lw_dtype dtype, row r, size_t i, size_t j, size_t count) {
  const vf32 first = vf32_load_upto(dtype, r.x, i, count),
             second = vf32_load_upto(dtype, r.x, j, count);
  const vf32 first_cos = vf32_mul(first, vf32_load_upto(dtype, r.cos, i, count));
  const vf32 second_cos = vf32_mul(second, vf32_load_upto(dtype, r.cos, j, count));
  vf32_store_upto(dtype, r.out, i,
                  vf32_fnma(second, vf32_load_upto(dtype, r.sin, i, count), first_cos), count);
  vf32_store_upto(dtype, r.out, j,
                  vf32_fma(first, vf32_load_upto(dtype, r.sin, j, count), second_cos), count);
}

LW_INLINE void rotate_neighbours(lw_dtype dtype, row r, size_t width) {
  float even_signs[LW_LANES] = {0};
  for (int i = 0; i < LW_LANES; i += 2) even_signs[i] = -0.0f;
  for (size_t i = 0; i < width; i += LW_LANES) {
    const vf32 x = vf32_load_upto(dtype, r.x, i, width - i);
    const vf32 partner = vf32_xor(vf32_swap_neighbours(x), vf32_load(even_signs));
    const vf32 own = vf32_mul(x, vf32_load_upto(dtype, r.cos, i, width - i));
    vf32_store_upto(dtype, r.out, i,
                    vf32_fma(partner, vf32_load_upto(dtype, r.sin, i, width - i), own), width - i);
  }
}

LW_INLINE void rotate_as(lw_dtype dtype, const lw_rope *job) {
  const size_t half = job->width / 2;
  for (size_t index = 0; index < job->rows; index++) {
    const row r = {lw_row(job->x, dtype, index), lw_row(job->cos, dtype, index),
                   lw_row(job->sin, dtype, index), lw_row(job->out, dtype, index)};
    if (job->neighbours) {
      rotate_neighbours(dtype, r, job->width);
      continue;
    }
    size_t i = 0;
    for (; i + LW_LANES <= half; i += LW_LANES) rotate_vector(dtype, r, i, half + i, LW_LANES);
    if (i < half) rotate_vector(dtype, r, i, half + i, half - i);
  }
}

static void rotate(const lw_rope *job) {
  LW_ASSERT(lw_computes_in_f32(job->dtype));
  LW_ASSERT(job->width % 2 == 0);
  LW_WITH_DTYPE(job->dtype, rotate_as, job);
}

const lw_rope_kernels LW_TIER_SYMBOL(lw_rope_kernels) = {.name = "rope_" LW_TIER_NAME,
                                                         .rotate = rotate};
