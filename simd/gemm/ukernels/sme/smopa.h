// The unit of arm_matrix/operands.h for SME. SMOPA multiplies 16 rows by 16 columns over four
// values of K. NEON's SDOT can read the same operands, for the threads that find no unit free.
#ifndef LW_SIMD_GEMM_UKERNELS_SME_SMOPA_H
#define LW_SIMD_GEMM_UKERNELS_SME_SMOPA_H

#include "simd/gemm/ukernels/int8/integer.h"
#include "simd/vec/sme.h"

enum { SLICE = LW_QUAD, ROW_GROUP = 4, BAND = LW_SME_LANES, STRIP = 2 * LW_SME_LANES };
enum { MR = 2 * BAND, MOST_NC = 256, TASK_WORK = 1 << 20, CPU_LINE = 128 };

// `count` products of a tile's rows and a strip, each over `qblocks`. B goes on from one to the
// next, and so does A unless `a_step` is zero. Their int32 sums are stored side by side.
typedef struct products {
  const uint8_t *a, *b;
  size_t m, qblocks, count;
  size_t a_step; // in bytes
  void *sums;    // with room for whole bands
  size_t stride; // from row to row, in sums
  // For the unit alone. Unless NULL, each column's sums start from this, and are stored as fp32.
  const int32_t *starts;
} products;

void lw_smopa_products(const products *p), lw_sdot_products(const products *shared);
lw_ukernel lw_smopa_whole_k, lw_sdot_whole_k;
// As lw_smopa_whole_k, with `starts` for whole strips.
void lw_smopa_floats(const lw_gemm_tile *tile, const int32_t *starts);

// The slowdown is the ratio of an M4's published peaks.
LW_INLINE lw_blocking whole_k_ukernels(void) {
  return (lw_blocking){
      .ukernel = lw_smopa_whole_k, .vector_ukernel = lw_sdot_whole_k, .vector_slowdown = 8};
}

// The unit reads from the second-level cache.
LW_INLINE size_t strip_budget(const lw_cpu *cpu) { return cpu->l2_bytes / 8; }

LW_INLINE void interleave(vi32 x[ROW_GROUP]) {
  vf32 rows[ROW_GROUP];
  for (int i = 0; i < ROW_GROUP; i++) rows[i] = vf32_of_bits(x[i]);
  vf32_transpose(rows);
  for (int i = 0; i < ROW_GROUP; i++) x[i] = vf32_bits(rows[i]);
}

LW_INLINE void store_quads(uint8_t *to, vi32 quads[LW_QUADS][VECTORS]) {
  LW_UNROLL
  for (int i = 0; i < LW_QUADS * VECTORS; i++) {
    const int quad = i / VECTORS, v = i % VECTORS;
    bytes_store(to + quad * STRIP * SLICE + v * VECTOR_BYTES, quads[quad][v]);
  }
}

// Loads a band's qblock from x4 into z16 to z19, and a strip's from x5 into z24 to z31.
#define LOAD_QBLOCK LW_LD1W_X4(16, 8, 4, 0) LW_LD1W_X4(24, 8, 5, 0) LW_LD1W_X4(28, 8, 5, 4)
#define EACH_OF_FOUR(step) step(0) step(1) step(2) step(3)
// One quad of the band in z`band` on, into two tiles.
#define MULTIPLY_BAND(tile, band, quad)                                                            \
  LW_SMOPA(tile, (band) + (quad), 24 + 2 * (quad))                                                 \
  LW_SMOPA((tile) + 1, (band) + (quad), 25 + 2 * (quad))
#define MULTIPLY_ONE_BAND(quad) MULTIPLY_BAND(0, 16, quad)

#endif
