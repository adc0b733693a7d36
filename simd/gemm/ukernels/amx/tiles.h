// What the AMX microkernels share. Each keeps two by two tiles of accumulators: 32 rows of A by one
// panel of B.
//
// A row of an AVX-512 panel, which has 32 bits of K for each column, is a row of two tiles, so B is
// read where it lies. A is copied, into rows an odd number of cache lines apart: with the strides
// that models have, a tile's rows would all meet in one set of the cache.
//
// A tile always has all its rows. Those past the last hold whatever was in the scratch, and
// their results are ignored.
#ifndef LW_SIMD_GEMM_UKERNELS_AMX_TILES_H
#define LW_SIMD_GEMM_UKERNELS_AMX_TILES_H

#include "base/assert.h"
#include "simd/gemm/families.h"
#include "simd/vec/amx.h"
#include "simd/vec/vec.h"

enum { SIDE = 2 * AMX_ROWS, PANEL_ROW_BYTES = 2 * AMX_ROW_BYTES };
// The tile registers.
enum { C_TOP_LEFT, C_TOP_RIGHT, C_LOW_LEFT, C_LOW_RIGHT, A_TOP, A_LOW, B_LEFT, B_RIGHT };

// Configures the tiles for steps of so many bytes of a row of A.
void lw_amx_configure(size_t step_bytes);
// With whole steps. It leaves out the microkernel and `pack_a`, and has room for lw_amx_gather.
lw_blocking lw_amx_block(const lw_gemm *gemm);
// A `pack_a`. The runs lie end to end, and zeros fill the last step; scattered runs each start a
// step. A row's last cache line is then free.
void lw_amx_gather(const lw_gemm *gemm, const ptrdiff_t *rows, size_t m, void *packed);
// Adds a piece to the accumulators, which are int32 for int8. `a` and `b` are where it starts, in
// the first row and the first panel. int8 weights count as unsigned, that is with their bias.
void lw_amx_multiply(const lw_gemm_tile *tile, const void *a, const void *b);

// The stride for packed rows of at least so many bytes.
static inline size_t odd_lines(size_t bytes) {
  return (lw_divide_up(bytes, AMX_ROW_BYTES) | 1) * AMX_ROW_BYTES;
}

typedef enum products { BF16_BY_BF16, S8_BY_S8, S8_BY_U8 } products;

// Whether the lower and the right tiles hold anything.
typedef struct extent {
  bool tall, wide;
} extent;

LW_INLINE extent extent_at(const lw_gemm_tile *tile, size_t column) {
  return (extent){tile->m > AMX_ROWS, tile->n - column > LW_LANES};
}

LW_INLINE void zero_accumulators(void) {
  amx_zero(C_TOP_LEFT);
  amx_zero(C_TOP_RIGHT);
  amx_zero(C_LOW_LEFT);
  amx_zero(C_LOW_RIGHT);
}

// With amx_load or amx_store. `stride` is in elements.
#define MOVE_ACCUMULATORS(move, e, acc, stride)                                                    \
  do {                                                                                             \
    const size_t bytes = (stride) * sizeof *(acc), low = AMX_ROWS * (size_t)(stride);              \
    move(C_TOP_LEFT, acc, bytes);                                                                  \
    if ((e).tall) move(C_LOW_LEFT, (acc) + low, bytes);                                            \
    if ((e).wide) move(C_TOP_RIGHT, (acc) + LW_LANES, bytes);                                      \
    if ((e).tall && (e).wide) move(C_LOW_RIGHT, (acc) + low + LW_LANES, bytes);                    \
  } while (0)

#define ADD_PRODUCTS(kind, c, a, b)                                                                \
  do {                                                                                             \
    if ((kind) == BF16_BY_BF16) amx_dot_bf16(c, a, b);                                             \
    if ((kind) == S8_BY_S8) amx_dot_s8s8(c, a, b);                                                 \
    if ((kind) == S8_BY_U8) amx_dot_s8u8(c, a, b);                                                 \
  } while (0)

// Tiles are not renamed, so a load waits for the last reader of its register. In this order, other
// products run meanwhile.
LW_INLINE void multiply_step(products kind, extent e, const uint8_t *a, size_t a_stride,
                             const uint8_t *b) {
  amx_stream(B_LEFT, b, PANEL_ROW_BYTES);
  amx_load(A_TOP, a, a_stride);
  ADD_PRODUCTS(kind, C_TOP_LEFT, A_TOP, B_LEFT);
  if (e.tall) {
    amx_load(A_LOW, a + AMX_ROWS * a_stride, a_stride);
    ADD_PRODUCTS(kind, C_LOW_LEFT, A_LOW, B_LEFT);
  }
  if (!e.wide) return;
  amx_stream(B_RIGHT, b + AMX_ROW_BYTES, PANEL_ROW_BYTES);
  ADD_PRODUCTS(kind, C_TOP_RIGHT, A_TOP, B_RIGHT);
  if (e.tall) ADD_PRODUCTS(kind, C_LOW_RIGHT, A_LOW, B_RIGHT);
}

// The tile's share of the next piece of one panel.
typedef struct prefetcher {
  uintptr_t next, due;
  size_t step;
} prefetcher;

LW_INLINE prefetcher prefetcher_at(const lw_gemm_tile *tile, size_t panel) {
  const uintptr_t start = tile->prefetch + panel * tile->prefetch_stride;
  return (prefetcher){start, start, tile->prefetch_step};
}

// For so many times the blocking's `prefetch_k`.
LW_INLINE void prefetch_for(prefetcher *p, size_t count) {
  for (p->due += count * p->step; p->next < p->due; p->next += AMX_ROW_BYTES)
    __builtin_prefetch((const void *)p->next, 0, 2);
}

#endif
