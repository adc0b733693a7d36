// Sums all of K in 32 bits, twelve rows by eight columns at a time.
#include "simd/gemm/ukernels/arm_matrix/operands.h"

LW_INLINE void sum_rows(int row_pairs, const lw_gemm_tile *tile) {
  if (row_pairs > MR / ROW_GROUP) return;
  const size_t stride = tile->acc_stride;
  for (size_t column = 0; column < tile->n; column += STRIP) {
    position at = position_of(tile, column, packed_a(tile), strip_at(tile, column));
    vi32 acc[MR / ROW_GROUP][COLUMN_PAIRS];
    LW_UNROLL
    for (int i = 0; i < row_pairs * COLUMN_PAIRS; i++)
      acc[i / COLUMN_PAIRS][i % COLUMN_PAIRS] = vi32_set(0);
    size_t qblocks = tile->run_length / LW_QBLOCK;
    do smmla_qblock(row_pairs, &at, acc);
    while (--qblocks);
    float *to = tile->acc + column;
    LW_UNROLL
    for (int r = 0; r < row_pairs; r++) store_row_pair(to + r * ROW_GROUP * stride, stride, acc[r]);
  }
}

#define DEFINE_SUM(row_pairs)                                                                      \
  static void sum_##row_pairs(const lw_gemm_tile *tile) { sum_rows(row_pairs, tile); }
#define LIST_SUM(row_pairs) sum_##row_pairs,
EACH_TILE_COUNT(DEFINE_SUM)

void lw_smmla_whole_k(const lw_gemm_tile *tile) {
  LW_ASSERT(tile->m >= 1 && tile->m <= MR && tile->k == 0 && tile->last);
  static lw_ukernel *const by_row_pairs[] = {EACH_TILE_COUNT(LIST_SUM)};
  by_row_pairs[(tile->m - 1) / ROW_GROUP](tile);
}
