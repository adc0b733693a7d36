#include "simd/conv/sparse.h"

#include "base/assert.h"
#include "base/tensor.h"
#include "simd/vec/tile.h"

enum { LINE = 64, DEPTH = LW_SPARSE_DEPTH, WIDTH = LW_SPARSE_PANELS * COLUMNS };

// A bit for each lane. NaN is not zero.
LW_INLINE uint64_t zero_lanes(vf32 x) {
  const vmask zero = vf32_eq(x, vf32_zero());
#if defined(LW_ISA_AVX512)
  return zero;
#elif defined(LW_ISA_AVX2)
  return (uint64_t)_mm256_movemask_ps(zero);
#else
  return vaddvq_u32(vandq_u32(zero, (uint32x4_t){1, 2, 4, 8}));
#endif
}

// A bit for each of up to DEPTH elements.
LW_INLINE uint64_t find_nonzero(const float *x, size_t count) {
  uint64_t zeros = 0;
  if (count == DEPTH) {
    LW_UNROLL
    for (int i = 0; i < DEPTH; i += LW_LANES) zeros |= zero_lanes(vf32_load(x + i)) << i;
    return ~zeros;
  }
  for (size_t i = 0; i < count; i += LW_LANES)
    zeros |= zero_lanes(vf32_load_upto(LW_F32, x, i, count - i)) << i;
  return ~zeros & (((uint64_t)1 << count) - 1);
}

LW_INLINE void prefetch_for_row(int panels, lw_sparse_tile *t, size_t row) {
  const uintptr_t ahead = (uintptr_t)t->rows[row + LW_SPARSE_LEAD] + t->channel * sizeof(float);
  LW_UNROLL
  for (size_t i = 0; i < DEPTH * sizeof(float); i += LINE)
    __builtin_prefetch((const void *)(ahead + i));
  for (size_t i = 0; i < t->prefetch_lines; i++, t->prefetch += LINE) {
    LW_UNROLL
    for (int p = 0; p < panels; p++)
      __builtin_prefetch((const void *)(t->prefetch + p * t->panel_stride * sizeof(float)), 0, 2);
  }
  if (!t->target_stride) return;
  const size_t at = row * t->target_stride * sizeof(float);
  LW_UNROLL
  for (size_t i = 0; i < panels * COLUMNS * sizeof(float); i += LINE) {
    __builtin_prefetch((const void *)(t->targets[0] + at + i), 0, 2);
    __builtin_prefetch((const void *)(t->targets[1] + at + i), 0, 2);
  }
}

LW_INLINE void multiply_panels(int panels, lw_sparse_tile t) {
  const char *b[LW_SPARSE_PANELS];
  LW_UNROLL
  for (int p = 0; p < panels; p++) b[p] = (const char *)(t.b + p * t.panel_stride);
  // Found a row ahead, so that the branch which ends a row is decided long before its products are.
  uint64_t next = t.rows[0] ? find_nonzero(t.rows[0] + t.channel, t.depth) : 0;
  for (size_t row = 0; row < t.m; row++, t.acc += WIDTH) {
    uint64_t left = next;
    next = t.rows[row + 1] ? find_nonzero(t.rows[row + 1] + t.channel, t.depth) : 0;
    prefetch_for_row(panels, &t, row);
    vf32 sums[LW_SPARSE_PANELS * VECTORS];
    LW_UNROLL
    for (int i = 0; i < panels * VECTORS; i++) sums[i] = vf32_zero();
    if (left) {
      const float *x = t.rows[row] + t.channel;
      __asm__("" : "+r"(x)); // or the channel is added anew for each element
      do {
        const size_t k = (unsigned)__builtin_ctzll(left);
        const vf32 factor = vf32_set(x[k]);
        size_t at = k * COLUMNS * sizeof(float);
        __asm__("" : "+r"(at)); // one index for every load
        LW_UNROLL
        for (int i = 0; i < panels * VECTORS; i++)
          sums[i] = vf32_fma(
              factor, vf32_load((const float *)(b[i / VECTORS] + at) + i % VECTORS * LW_LANES),
              sums[i]);
      } while (left &= left - 1);
    }
    if (t.adds) {
      LW_UNROLL
      for (int i = 0; i < panels * VECTORS; i++)
        sums[i] = vf32_add(sums[i], vf32_load(t.acc + i * LW_LANES));
    }
    LW_UNROLL
    for (int i = 0; i < panels * VECTORS; i++) vf32_store(t.acc + i * LW_LANES, sums[i]);
  }
}

static void multiply(const lw_sparse_tile *tile) {
  LW_ASSERT(tile->panels >= 1 && tile->panels <= LW_SPARSE_PANELS && tile->depth <= DEPTH);
  if (tile->panels == 4)
    multiply_panels(4, *tile);
  else if (tile->panels == 3)
    multiply_panels(3, *tile);
  else if (tile->panels == 2)
    multiply_panels(2, *tile);
  else
    multiply_panels(1, *tile);
}

static size_t count_nonzero(const float *x, size_t count) {
  size_t total = 0;
  for (size_t i = 0; i < count; i += DEPTH)
    total += (size_t)__builtin_popcountll(find_nonzero(x + i, LW_MIN(count - i, DEPTH)));
  return total;
}

static bool are_finite(const float *x, size_t count) {
  vmask finite = vmask_first(LW_LANES);
  for (size_t i = 0; i < count; i += LW_LANES)
    finite = vmask_and(finite, vf32_lt(vf32_abs(vf32_load(x + i)), vf32_set(__builtin_inff())));
  return vmask_all(finite);
}

const lw_sparse_kernels LW_TIER_SYMBOL(lw_sparse_kernels) = {"sparse_" LW_TIER_NAME, multiply,
                                                             count_nonzero, are_finite};
