// How a kernel family reaches the code for this CPU.
//
// A family is a struct that starts with `const char *name` and goes on with function pointers. Its
// file in a ukernels folder defines `const TYPE LW_ISA_SYMBOL(TYPE)`, and its header says
// LW_KERNEL_FAMILY(TYPE). That gives `const TYPE *TYPE_for(const lw_cpu *)`, which is NULL for
// LW_SCALAR. For another machine's CPU it is NULL too, so support checks must go by `cpu->isa`.
#ifndef LW_SIMD_DISPATCH_H
#define LW_SIMD_DISPATCH_H

#include "base/cpu.h"

#if defined(__x86_64__)

#define LW_KERNEL_FAMILY(type)                                                                     \
  extern const type type##_avx2, type##_avx512;                                                    \
  static inline const type *type##_for(const lw_cpu *cpu) {                                        \
    if (cpu->isa == LW_AVX512) return &type##_avx512;                                              \
    return cpu->isa == LW_AVX2 ? &type##_avx2 : NULL;                                              \
  }

// For a file in ukernels/int8.
#define LW_INT8_KERNEL_FAMILY(type)                                                                \
  extern const type type##_avx2, type##_avx512vnni;                                                \
  static inline const type *type##_for(const lw_cpu *cpu) {                                        \
    if (cpu->isa == LW_AVX512 && cpu->int8_dot) return &type##_avx512vnni;                         \
    return cpu->isa == LW_AVX2 || cpu->isa == LW_AVX512 ? &type##_avx2 : NULL;                     \
  }

#elif defined(__aarch64__)

#define LW_KERNEL_FAMILY(type)                                                                     \
  extern const type type##_neon;                                                                   \
  static inline const type *type##_for(const lw_cpu *cpu) {                                        \
    return cpu->isa == LW_NEON ? &type##_neon : NULL;                                              \
  }

#define LW_INT8_KERNEL_FAMILY(type)                                                                \
  extern const type type##_neon, type##_neondot;                                                   \
  static inline const type *type##_for(const lw_cpu *cpu) {                                        \
    if (cpu->isa != LW_NEON) return NULL;                                                          \
    return cpu->int8_dot ? &type##_neondot : &type##_neon;                                         \
  }

#else
#error "Lanewise runs on x86-64 and 64-bit Arm"
#endif

#endif
