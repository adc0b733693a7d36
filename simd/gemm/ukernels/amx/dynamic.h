// What the AMX microkernels for dynamically quantized A share.
#ifndef LW_SIMD_GEMM_UKERNELS_AMX_DYNAMIC_H
#define LW_SIMD_GEMM_UKERNELS_AMX_DYNAMIC_H

#include "simd/gemm/ukernels/amx/tiles.h"
#include "simd/gemm/ukernels/int8/integer.h"

// Each row is an a_tile of its own, so that its values are contiguous.
static void quantize_rows(const lw_gemm *gemm, const ptrdiff_t *rows, size_t m, void *packed) {
  for (size_t row = 0; row < m; row++)
    gemm->parts[0].b.kernel->quantize_a(gemm, rows + row, 1,
                                        (char *)packed + row * gemm->plan.blocking.a_row_bytes);
}

// Row r has its numbers at index r * pitch of the first row's arrays, and on from there by span.
typedef struct quantized_rows {
  a_tile first;
  size_t count, pitch;
} quantized_rows;

LW_INLINE quantized_rows rows_of(const lw_gemm_tile *tile) {
  return (quantized_rows){a_tile_at(tile->gemm, (const char *)tile->a + tile->a_rows[0], 1, 1),
                          tile->m, tile->gemm->plan.blocking.a_row_bytes / sizeof(float)};
}

LW_INLINE lw_blocking block_dynamic(const lw_gemm *gemm, lw_ukernel *ukernel) {
  lw_blocking blocking = lw_amx_block(gemm);
  blocking.ukernel = ukernel;
  blocking.pack_a = quantize_rows;
  blocking.a_row_bytes = odd_lines(a_row_bytes(&gemm->parts[0].b, 1));
  return blocking;
}

#endif
