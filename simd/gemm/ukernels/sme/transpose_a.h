// Packs A on the SME unit. A word is an fp32, a pair of fp16 or four bytes.
#ifndef LW_SIMD_GEMM_UKERNELS_SME_TRANSPOSE_A_H
#define LW_SIMD_GEMM_UKERNELS_SME_TRANSPOSE_A_H

#include "simd/gemm/kernel.h"

// Makes a vector of each word of K, from up to 16 rows; its other lanes are unknown. Each four
// vectors lie together, `step` bytes after the last four. If a run is not whole fours, there must
// be no gaps, and room for three more vectors. The caller must hold a unit.
void lw_sme_transpose(const lw_gemm *gemm, const ptrdiff_t *rows, size_t m, void *packed,
                      size_t step);

#endif
