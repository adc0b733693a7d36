// What the float kernels of every tier share: their panels, and how they cut a GEMM.
//
// Element (k, column) of a panel is at [k / KR][column][k % KR]. Columns past the last are zero.
#ifndef LW_SIMD_GEMM_FLOAT_H
#define LW_SIMD_GEMM_FLOAT_H

#include "simd/gemm/families.h"

// Float microkernels prefetch a line for so many multiples of KR.
enum { LW_PREFETCH_K = 4 };

// The hooks of lw_gemm_kernel.
void lw_lay_out_panels(lw_weights *b, const lw_quant *a);
void lw_pack_float_panel(const lw_weights *b, const lw_cpu *cpu, const lw_tensor *const *sources,
                         size_t first, size_t count, void *panel);
lw_blocking lw_block_floats(const lw_gemm *gemm);
// Hooks of lw_blocking, which make fp32 rows of A, and the panels of lw_float_kernels_for.
void lw_upcast_a(const lw_gemm *gemm, const ptrdiff_t *rows, size_t m, void *packed);
lw_ukernel lw_upcast_b;
// The start of a `float_matrix` kernel's blocking, for whole tiles of a packed A and fp32 panels.
lw_blocking lw_block_float_matrix(const lw_gemm *gemm, size_t kc, size_t a_row_bytes);

// Writes the fp32 panels of lw_float_kernels_for(cpu), for `kc` elements from `k` on, of B in any
// form. They hold `n` columns from `column` on, which is a multiple of NR.
void lw_upcast_panels(const lw_weights *b, const lw_cpu *cpu, size_t column, size_t n, size_t k,
                      size_t kc, float *panels);

// Copies a column of float panels, as fp32, fp16 or bf16.
void lw_unpack_float_column(const lw_weights *b, size_t column, lw_dtype dtype, void *output);

typedef struct lw_pack_kernels {
  const char *name;
  // Makes a panel of `dtype`, which is fp32 or the matrix's own, from a strided matrix of at most
  // NR columns. NR is that of the same tier's float kernel, and KR is one.
  void (*pack)(const lw_weights *matrix, lw_dtype dtype, void *panel);
  // to[r * to_stride + i] = from[r * from_stride + i] for i < count, with strides in elements.
  void (*upcast)(const void *from, lw_dtype dtype, ptrdiff_t from_stride, float *to,
                 size_t to_stride, size_t rows, size_t count);
  // Rounds contiguous fp32 or fp16 numbers.
  void (*to_bf16)(const void *from, lw_dtype dtype, void *to, size_t count);
} lw_pack_kernels;

LW_KERNEL_FAMILY(lw_pack_kernels, pack)

#endif
