// Rotated operands on x86-64 without VNNI. Their values are all of a size, so a slightly coarser
// scale makes every slot of two qblocks obey the rules of slots.h, and nothing need be split off.
#ifndef LW_SIMD_GEMM_UKERNELS_AVX2_BOUNDED_H
#define LW_SIMD_GEMM_UKERNELS_AVX2_BOUNDED_H

#include "simd/gemm/ukernels/avx2/slots.h"

enum { BOUNDED_QBLOCKS = 2, BOUNDED_K = BOUNDED_QBLOCKS * LW_QBLOCK };

LW_INLINE size_t bounded_row_bytes(const lw_weights *b) {
  return b->k / BOUNDED_K * slot_bytes(BOUNDED_QBLOCKS) + 2 * sizeof(float);
}

// Its values are slots, [slot][row].
LW_INLINE a_tile bounded_tile_at(const void *packed, size_t m) {
  float *by_row = (float *)packed;
  return (a_tile){
      .rows = m, .values = by_row + 2 * m, .row_scales = by_row, .row_zeros = by_row + m};
}

// The factor by which the scale must grow, for values that `inverse` brings within 127.
float lw_bounding_factor(const float *x, size_t count, float inverse, bool is_input);
// Quantizes whole slots of one row, from element `k` on.
void lw_store_bounded(const float *x, size_t k, size_t count, float inverse, const a_tile *tile,
                      size_t row);
// Over all of K.
lw_ukernel lw_multiply_bounded;

#endif
