// The inner loop of int8 GEMMs on x86-64 without VNNI, for values that cannot overflow it.
//
// vpmaddubsw adds pairs of products in 16 bits. Each half of a column's lane sums a pair from each
// quad of a slot, which is one or two qblocks, and only then are the sums widened. That is exact if
//   - every input fits a signed byte;
//   - each pair adds up to at most 128 either way, so that vpmaddubsw cannot saturate on weights
//     that their bias brings up to 255;
//   - the squares of a half's inputs, summed, times those of its weights, are at most 32767^2. By
//     Cauchy-Schwarz the true sum then fits 16 bits, however it wraps on the way.
#ifndef LW_SIMD_GEMM_UKERNELS_AVX2_SLOTS_H
#define LW_SIMD_GEMM_UKERNELS_AVX2_SLOTS_H

#include "simd/gemm/ukernels/int8/integer.h"

// A slot is one row's values, and then two 16-bit numbers that undo the weights' bias.
LW_INLINE size_t slot_bytes(int qblocks) { return (size_t)qblocks * LW_QBLOCK + sizeof(int32_t); }

LW_INLINE vi32 words_set(int x) { return _mm256_set1_epi16((int16_t)x); }
LW_INLINE void add_to(float *total, vi32 x) { bytes_store(total, vi32_add(bytes_load(total), x)); }

LW_INLINE const uint8_t *first_qblock(const lw_weights *b, const void *panel) {
  return lw_panel_group(b, panel, 0) + b->header_bytes;
}

// Adds the products of each row's slot to its int32 totals.
LW_INLINE void multiply_slots(int rows, int qblocks, const uint8_t *weights, const void *slots,
                              float *totals) {
  dot_sum acc[DOT_MR][VECTORS];
  LW_UNROLL
  for (int quad = 0; quad < qblocks * LW_QUADS; quad++) {
    const vi32 planes[VECTORS] = {load_plane(weights, quad, 0), load_plane(weights, quad, 1)};
    LW_UNROLL
    for (int row = 0; row < rows; row++) {
      const char *slot = (const char *)slots + row * slot_bytes(qblocks);
      const vi32 input = bytes_repeat_quad(slot + quad * LW_QUAD);
      LW_UNROLL
      for (int v = 0; v < VECTORS; v++) {
        if (quad == 0) acc[row][v] = bytes_repeat_quad(slot + qblocks * LW_QBLOCK);
        acc[row][v] = add_narrow_products(acc[row][v], planes[v], input);
      }
    }
  }
  forget_loads();
  LW_UNROLL
  for (int i = 0; i < rows * VECTORS; i++) {
    const int row = i / VECTORS, v = i % VECTORS;
    add_to(totals + row * NC + v * LW_LANES, _mm256_madd_epi16(acc[row][v], words_set(1)));
  }
  forget_loads();
}

#endif
