// The CPU that kernels are chosen for.
#ifndef LW_BASE_CPU_H
#define LW_BASE_CPU_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

// A feature, the name by which the `isa` option masks it, and how base/machine.c finds it.
#define LW_FEATURES(X)                                                                             \
  X(LW_CPU_AVX2, "avx2", X86(avx2) && X86(fma3) && X86(f16c))                                      \
  X(LW_CPU_AVX512, "avx512", X86(avx512f) && X86(avx512bw) && X86(avx512dq) && X86(avx512vl))      \
  X(LW_CPU_AVX_VNNI, "vnni", X86(avxvnni))                                                         \
  X(LW_CPU_AVX512_VNNI, "vnni", X86(avx512vnni))                                                   \
  X(LW_CPU_AMX, "amx", X86(amx_int8) && X86(amx_bf16))                                             \
  X(LW_CPU_NEON, "neon", ARM(neon))                                                                \
  X(LW_CPU_DOT, "dot", ARM(neon_dot))                                                              \
  X(LW_CPU_FHM, "fhm", ARM(fhm))                                                                   \
  X(LW_CPU_I8MM, "i8mm", ARM(i8mm))                                                                \
  X(LW_CPU_SME2, "sme", ARM(sme2) && streaming_bytes() == 64)                                      \
  X(LW_CPU_ACCELERATE, "accelerate", lw_has_accelerate())                                          \
  X(LW_CPU_FP16, "fp16", X86(avx512fp16) || ARM(neon_fp16_arith))                                  \
  X(LW_CPU_BF16, "bf16", X86(avx512bf16) || ARM(bf16))

#define LW_FEATURE_BIT(feature, ...) feature##_BIT,
#define LW_FEATURE_MASK(feature, ...) feature = 1 << feature##_BIT,
enum { LW_FEATURES(LW_FEATURE_BIT) };
enum { LW_FEATURES(LW_FEATURE_MASK) };
typedef uint32_t lw_features;

typedef enum lw_vendor { LW_OTHER_VENDOR, LW_AMD, LW_INTEL, LW_APPLE } lw_vendor;

typedef struct lw_cpu {
  lw_features has; // all of which XNNPACK will use, whatever the options say
  lw_features use; // by our kernels
  lw_vendor vendor;
  // One core's share of each cache, in bytes. Never zero.
  size_t l1_bytes, l2_bytes, l3_bytes;
  // The matrix units that the performance cores share, one for each cluster. Zero counts as one.
  size_t matrix_units;
  uint32_t withheld; // a bit for each matrix family of simd/gemm/families.h that is not to be used
} lw_cpu;

static inline bool lw_cpu_has(const lw_cpu *cpu, lw_features all) { return !(all & ~cpu->has); }
static inline bool lw_cpu_uses(const lw_cpu *cpu, lw_features all) { return !(all & ~cpu->use); }
static inline bool lw_cpu_is_arm(const lw_cpu *cpu) { return lw_cpu_has(cpu, LW_CPU_NEON); }
static inline bool lw_cpu_uses_vectors(const lw_cpu *cpu) {
  return cpu->use & (LW_CPU_AVX2 | LW_CPU_NEON);
}

// Of fp32, in the widest vectors that our kernels may use.
static inline size_t lw_cpu_lanes(const lw_cpu *cpu) {
  return lw_cpu_uses(cpu, LW_CPU_AVX512) ? 16 : lw_cpu_uses(cpu, LW_CPU_AVX2) ? 8 : 4;
}

// The widest vectors that our kernels may use, as the `isa` option names them.
static inline const char *lw_isa_name(const lw_cpu *cpu) {
  if (!lw_cpu_uses_vectors(cpu)) return "scalar";
  return lw_cpu_uses(cpu, LW_CPU_NEON)     ? "neon"
         : lw_cpu_uses(cpu, LW_CPU_AVX512) ? "avx512"
                                           : "avx2";
}

#endif
