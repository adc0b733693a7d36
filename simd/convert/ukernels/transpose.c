#include "simd/convert/transpose.h"
#include "base/assert.h"

#include "base/tensor.h"
#include "simd/vec/vec.h"

enum { TILE_BYTES = LW_LANES * 4 };

// In each 32-bit lane, gathers element `which` of `packed` neighbouring rows.
LW_INLINE vi32 gather_lane(const char *from, ptrdiff_t stride, int packed, int which) {
  const int bits = 32 / packed;
  vi32 lane = vi32_set(0);
  LW_UNROLL
  for (int row = 0; row < packed; row++) {
    vi32 x;
    memcpy(&x, from + row * stride, sizeof x);
    x = row >= which ? vi32_shift_left(x, (row - which) * bits)
                     : vi32_shift_right_unsigned(x, (which - row) * bits);
    lane = vi32_or(lane, vi32_and(x, vi32_set((int32_t)(UINT32_MAX >> (32 - bits) << row * bits))));
  }
  return lane;
}

// Narrow elements are first regrouped so that whole lanes can move. Strides are in bytes.
LW_INLINE void transpose_tile(const char *from, ptrdiff_t from_stride, char *to,
                              ptrdiff_t to_stride, int packed) {
  LW_UNROLL
  for (int which = 0; which < packed; which++) {
    vf32 lanes[LW_LANES];
    LW_UNROLL
    for (int i = 0; i < LW_LANES; i++)
      lanes[i] =
          vf32_of_bits(gather_lane(from + i * packed * from_stride, from_stride, packed, which));
    vf32_transpose(lanes);
    LW_UNROLL
    for (int i = 0; i < LW_LANES; i++)
      memcpy(to + (i * packed + which) * to_stride, &lanes[i], sizeof lanes[i]);
  }
}

// The last tile of each dimension moves back to overlap the one before it.
LW_INLINE void transpose_as(const lw_transposition *job, int size) {
  const ptrdiff_t side = TILE_BYTES / size, rows = job->rows, columns = job->columns;
  const ptrdiff_t from_stride = job->from_stride * size, to_stride = job->to_stride * size;
  const char *from = job->from;
  char *to = job->to;
  for (ptrdiff_t j = 0; j < columns; j += side) {
    for (ptrdiff_t i = 0; i < rows; i += side) {
      const ptrdiff_t row = LW_MIN(i, rows - side), column = LW_MIN(j, columns - side);
      transpose_tile(from + row * from_stride + column * size, from_stride,
                     to + column * to_stride + row * size, to_stride, 4 / size);
    }
  }
}

static void transpose(const lw_transposition *job) {
  LW_ASSERT(job->element_bytes == 1 || job->element_bytes == 2 || job->element_bytes == 4);
  LW_ASSERT(LW_MIN(job->rows, job->columns) * job->element_bytes >= TILE_BYTES);
  if (job->element_bytes == 4) transpose_as(job, 4);
  if (job->element_bytes == 2) transpose_as(job, 2);
  if (job->element_bytes == 1) transpose_as(job, 1);
}

const lw_transpose_kernels LW_TIER_SYMBOL(lw_transpose_kernels) = {
    .name = "transpose_" LW_TIER_NAME, .tile_bytes = TILE_BYTES, .transpose = transpose};
