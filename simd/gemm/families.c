#include "simd/gemm/families.h"

#include "base/accelerate.h"

const char *lw_gemm_family_name(lw_gemm_family family) {
#define LIST_NAME(name) #name,
  static const char *const names[] = {LW_GEMM_FAMILIES(LIST_NAME)};
  return names[family];
}

const char *lw_gemm_tier(lw_gemm_family family, const lw_cpu *cpu) {
#define LIST_TIER(name) lw_##name##_tier,
  static __typeof__(lw_float_tier) *const tiers[] = {LW_GEMM_FAMILIES(LIST_TIER)};
  return cpu->withheld >> family & 1 ? NULL : tiers[family](cpu);
}

const lw_gemm_kernel *lw_gemm_kernel_for(lw_gemm_family family, const lw_cpu *cpu) {
#define LIST_KERNELS(name) lw_##name##_kernels_for,
  static __typeof__(lw_float_kernels_for) *const kernels[] = {LW_GEMM_FAMILIES(LIST_KERNELS)};
  return kernels[family](cpu);
}

lw_gemm_family lw_gemm_runner(lw_gemm_family packer, const lw_cpu *cpu, size_t m,
                              const lw_weights *b, bool one_sum) {
  if (m <= LW_GEMV_ROWS) return packer;
  // Many rows pay for dequantizing the weights a piece at a time.
  const lw_gemm_family plain = packer == LW_GEMM_weight_only ? LW_GEMM_float : packer;
  lw_gemm_family matrix = plain;
  if (plain == LW_GEMM_float || plain == LW_GEMM_f16 || plain == LW_GEMM_f16_pairs)
    matrix = LW_GEMM_float_matrix;
  if (plain == LW_GEMM_bf16) matrix = LW_GEMM_bf16_matrix;
  if (plain == LW_GEMM_static_int8) matrix = LW_GEMM_static_matrix;
  if (plain == LW_GEMM_integer) matrix = one_sum ? LW_GEMM_int8_matrix : LW_GEMM_grouped_matrix;
  // Without SME, that family is Accelerate's.
  if (matrix == LW_GEMM_float_matrix && !lw_cpu_uses(cpu, LW_NEEDS_sme) &&
      !lw_accelerate_pays(m, b->n, b->k))
    return plain;
  return lw_gemm_tier(matrix, cpu) ? matrix : plain;
}
