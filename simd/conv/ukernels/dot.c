#include "simd/conv/dot.h"

#include "base/assert.h"
#include "simd/vec/vec.h"

LW_INLINE void add_products(int n, const lw_dot_tile *t, vf32 x, size_t channel, vf32 *sums) {
  LW_UNROLL
  for (int i = 0; i < n; i++)
    sums[i] = vf32_fma(x, vf32_load(t->weights + i * t->column_stride + channel), sums[i]);
}

LW_INLINE void multiply_columns(int n, lw_dot_tile t) {
  for (size_t row = 0; row < t.m; row++, t.sums += n * LW_LANES) {
    const float *x = t.rows[row] ? t.rows[row] : t.zeros;
    vf32 sums[LW_DOT_COLUMNS];
    LW_UNROLL
    for (int i = 0; i < n; i++) sums[i] = t.adds ? vf32_load(t.sums + i * LW_LANES) : vf32_zero();
    size_t c = 0;
    for (; c + LW_LANES <= t.channels; c += LW_LANES)
      add_products(n, &t, vf32_load(x + c), c, sums);
    if (c < t.channels) add_products(n, &t, vf32_load_part(x + c, t.channels - c), c, sums);
    LW_UNROLL
    for (int i = 0; i < n; i++) vf32_store(t.sums + i * LW_LANES, sums[i]);
  }
}

static void multiply(const lw_dot_tile *tile) {
  LW_ASSERT(tile->n >= 1 && tile->n <= LW_DOT_COLUMNS);
  if (tile->n == 1)
    multiply_columns(1, *tile);
  else if (tile->n == 2)
    multiply_columns(2, *tile);
  else if (tile->n == 3)
    multiply_columns(3, *tile);
  else
    multiply_columns(4, *tile);
}

static void reduce(float *sums, size_t count) {
  for (size_t i = 0; i < count; i++) sums[i] = vf32_reduce_add(vf32_load(sums + i * LW_LANES));
}

const lw_dot_kernels LW_TIER_SYMBOL(lw_dot_kernels) = {"dot_" LW_TIER_NAME, multiply, reduce};
