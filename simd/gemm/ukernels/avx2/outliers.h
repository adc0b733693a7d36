// A faster exact GEMM of int8 weights and int8 activations, for x86-64 without VNNI.
//
// There the quick way to multiply bytes accumulates in 16 bits, which arbitrary values overflow.
// Real activations mostly lie near their zero point. So the few that could cause an overflow, the
// outliers, are split off from A, and multiplied one by one in 32 bits. The weights are symmetric,
// with one scale for each column, and K is at most 2^16.
#ifndef LW_SIMD_GEMM_UKERNELS_AVX2_OUTLIERS_H
#define LW_SIMD_GEMM_UKERNELS_AVX2_OUTLIERS_H

#include "simd/gemm/qpanels.h"

enum { LW_INPUTS_PER_OUTLIER = 20 }; // with more outliers than that, splitting does not pay

typedef struct lw_outlier {
  uint16_t k, row;
  int32_t value; // less its zero point
} lw_outlier;

typedef struct lw_outliers {
  bool split; // or else the tile is in 16-bit words
  uint32_t count;
  lw_outlier at[];
} lw_outliers;

static inline size_t lw_outlier_row_bytes(size_t k) {
  return lw_round_up(sizeof(lw_outliers) + k / LW_INPUTS_PER_OUTLIER * sizeof(lw_outlier),
                     LW_QBLOCK);
}

// They end the memory of a packed tile of `m` rows.
static inline lw_outliers *lw_outliers_of(const lw_gemm *gemm, const void *packed, size_t m) {
  return (lw_outliers *)((char *)packed + m * (gemm->plan.blocking.a_row_bytes -
                                               lw_outlier_row_bytes(gemm->plan.k)));
}

// Among the sets of weights that share a 16-bit accumulator. It is at least one.
int32_t lw_largest_squared_norm(const lw_weights *b);
// A `pack_a`.
void lw_quantize_and_split(const lw_gemm *gemm, const ptrdiff_t *rows, size_t m, void *packed);
// For a tile that was split, over all of K.
lw_ukernel lw_multiply_split;

// For an A that is int8 already. Splits `qblocks` qblocks of each of a tile's rows, which meet B
// from qblock `first` on, and adds to the tile's outliers. It fails if those become too many.
bool lw_split_run(const lw_gemm *gemm, const int8_t *const *rows, size_t m, size_t first,
                  size_t qblocks, void *packed);
// What each row's sums must start from.
void lw_start_from_outliers(const lw_outliers *outliers, size_t m, int32_t *starts);
// Leaves the int32 sums of B and of A less its zero point in the accumulators.
void lw_sum_split(const lw_gemm_tile *tile, const int32_t *starts);

#endif
