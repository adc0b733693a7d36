// The unit of arm_matrix/operands.h for i8mm. SMMLA multiplies two rows by two columns over eight
// values of K, into a vector that holds the first row's two sums and then the second's.
#ifndef LW_SIMD_GEMM_UKERNELS_I8MM_SMMLA_H
#define LW_SIMD_GEMM_UKERNELS_I8MM_SMMLA_H

#include "simd/gemm/ukernels/int8/integer.h"

enum { SLICE = 8, ROW_GROUP = 2, BAND = 2, STRIP = NR, MR = 12, MOST_NC = NC, TASK_WORK = 1 << 19 };
enum { COLUMN_PAIRS = NR / 2, CPU_LINE = LINE };

lw_ukernel lw_smmla_whole_k;

LW_INLINE lw_blocking whole_k_ukernels(void) { return (lw_blocking){.ukernel = lw_smmla_whole_k}; }
LW_INLINE size_t strip_budget(const lw_cpu *cpu) { return cpu->l2_bytes / 4; }

// This also turns two vectors of sums into two rows of four columns, and back.
LW_INLINE void interleave(vi32 x[ROW_GROUP]) {
  const int64x2_t first = vreinterpretq_s64_s32(x[0]), second = vreinterpretq_s64_s32(x[1]);
  x[0] = vreinterpretq_s32_s64(vzip1q_s64(first, second));
  x[1] = vreinterpretq_s32_s64(vzip2q_s64(first, second));
}

LW_INLINE void store_quads(uint8_t *to, vi32 quads[LW_QUADS][VECTORS]) {
  LW_UNROLL
  for (int i = 0; i < LW_QUADS / 2 * VECTORS; i++, to += 2 * VECTOR_BYTES) {
    const int quad = i / VECTORS * 2, v = i % VECTORS;
    bytes_store(to, vzip1q_s32(quads[quad][v], quads[quad + 1][v]));
    bytes_store(to + VECTOR_BYTES, vzip2q_s32(quads[quad][v], quads[quad + 1][v]));
  }
}

// Where a microkernel has got to.
typedef struct position {
  const uint8_t *a, *b;
  uintptr_t prefetch;
  size_t prefetch_step;
} position;

LW_INLINE position position_of(const lw_gemm_tile *tile, size_t column, const uint8_t *a,
                               const uint8_t *strip) {
  return (position){a, strip, tile->prefetch + column / NR * tile->prefetch_stride,
                    tile->prefetch_step};
}

LW_INLINE void smmla_qblock(int row_pairs, position *at, vi32 acc[][COLUMN_PAIRS]) {
  __builtin_prefetch((const void *)at->prefetch, 0, 2);
  LW_UNROLL
  for (int slice = 0; slice < LW_QBLOCK / SLICE; slice++) {
    vi32 columns[COLUMN_PAIRS];
    LW_UNROLL
    for (int c = 0; c < COLUMN_PAIRS; c++)
      columns[c] = bytes_load(at->b + (slice * COLUMN_PAIRS + c) * VECTOR_BYTES);
    LW_UNROLL
    for (int r = 0; r < row_pairs; r++) {
      const vi32 rows = bytes_load(at->a + (r * LW_QBLOCK / SLICE + slice) * VECTOR_BYTES);
      LW_UNROLL
      for (int c = 0; c < COLUMN_PAIRS; c++)
        ORDERED("smmla %0.4s, %1.16b, %2.16b" : "+w"(acc[r][c]) : "w"(rows), "w"(columns[c]));
    }
    forget_loads();
  }
  at->a += row_pairs * ROW_GROUP * LW_QBLOCK;
  at->b += STRIP * LW_QBLOCK;
  at->prefetch += at->prefetch_step;
}

// These two move a pair of rows between its vectors and the driver's accumulators.
LW_INLINE void load_row_pair(const float *from, size_t stride, vi32 x[COLUMN_PAIRS]) {
  LW_UNROLL
  for (size_t v = 0; v < VECTORS; v++) {
    x[2 * v] = bytes_load(from + v * LW_LANES);
    x[2 * v + 1] = bytes_load(from + stride + v * LW_LANES);
    interleave(&x[2 * v]);
  }
}

LW_INLINE void store_row_pair(float *to, size_t stride, vi32 x[COLUMN_PAIRS]) {
  LW_UNROLL
  for (size_t v = 0; v < VECTORS; v++) {
    interleave(&x[2 * v]);
    bytes_store(to + v * LW_LANES, x[2 * v]);
    bytes_store(to + stride + v * LW_LANES, x[2 * v + 1]);
  }
}

#endif
