// The families of GEMM kernels, and which of them runs a GEMM.
#ifndef LW_SIMD_GEMM_FAMILIES_H
#define LW_SIMD_GEMM_FAMILIES_H

#include "simd/gemm/kernel.h"

// The first few pack B, and are chosen by the operands:
//   float           fp32 A, and B of any float type
//   bf16            both in bf16, in runs that are multiples of two
//   f16_pairs       the same in fp16, for a matrix unit that takes it so
//   weight_only     float A, and quantized B
//   integer         A quantized dynamically, and B in int4, int5, int6, int8 or E2M3
//   static_int8     both in int8, with one zero point for A and none for B; the accumulators
//                   are the exact sums, rounded to fp32
//   depthwise_int8  the same, but column n of B meets the nth element of each run
// One more stands in for `float`, with the same panels and the same results:
//   f16             both in fp16, and neither upcast
// The rest are for matrix instructions. Where a tier has one, it takes over the GEMMs of many rows,
// with the same contract, and reads the panels that the first few made:
//   float_matrix, bf16_matrix, static_matrix
//   int8_matrix     for `integer`, where lw_has_one_sum
//   grouped_matrix  for `integer` otherwise
// clang-format off
#define LW_GEMM_FAMILIES(X)                                                                        \
  X(float) X(bf16) X(weight_only) X(integer) X(static_int8) X(depthwise_int8) X(f16_pairs) X(f16)  \
  X(float_matrix) X(bf16_matrix) X(static_matrix) X(int8_matrix) X(grouped_matrix)
// clang-format on

#define LW_DECLARE_GEMM_FAMILY(name) LW_KERNEL_FAMILY(lw_gemm_kernel, name)
#define LW_ENUMERATE_GEMM_FAMILY(name) LW_GEMM_##name,
LW_GEMM_FAMILIES(LW_DECLARE_GEMM_FAMILY)
typedef enum lw_gemm_family {
  LW_GEMM_FAMILIES(LW_ENUMERATE_GEMM_FAMILY) LW_GEMM_FAMILY_COUNT
} lw_gemm_family;

const char *lw_gemm_family_name(lw_gemm_family family);

// As lw_NAME_tier and lw_NAME_kernels_for, but a family that the CPU withholds has no tier.
const char *lw_gemm_tier(lw_gemm_family family, const lw_cpu *cpu);
const lw_gemm_kernel *lw_gemm_kernel_for(lw_gemm_family family, const lw_cpu *cpu);

// What to give lw_gemm_runner as `packer`, for operands of these types.
static inline lw_gemm_family lw_gemm_family_for(lw_gemm_family packer, const lw_cpu *cpu,
                                                lw_dtype a, lw_dtype b) {
  const bool halves = packer == LW_GEMM_float && a == LW_F16 && b == LW_F16;
  return halves && lw_f16_tier(cpu) ? LW_GEMM_f16 : packer;
}

// The family that runs `m` rows of A against panels that `packer` made. It holds for a CPU of the
// other architecture too. It needs only N and K of the first part's B. `one_sum` must be true of
// every part.
lw_gemm_family lw_gemm_runner(lw_gemm_family packer, const lw_cpu *cpu, size_t m,
                              const lw_weights *b, bool one_sum);

// With one scale for each row of A, int8 weights that have one for each column can be accumulated
// over all of K in 32 bits. B's dtype, K and scheme are enough.
static inline bool lw_has_one_sum(const lw_quant *a, const lw_weights *b) {
  return !a->group && b->dtype == LW_I8 && (!b->quant.group || b->quant.group >= b->k) &&
         !b->quant.has_zero && b->k <= 1 << 16;
}

static inline bool lw_gemm_has_one_sum(const lw_gemm *gemm) {
  bool all = true;
  for (size_t i = 0; i < gemm->part_count; i++)
    all &= lw_has_one_sum(&gemm->a_quant, &gemm->parts[i].b);
  return all;
}

#endif
