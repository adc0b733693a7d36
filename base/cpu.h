// The CPU that kernels are chosen for. Kernels may include this: it knows nothing of graphs.
#ifndef LW_BASE_CPU_H
#define LW_BASE_CPU_H

#include <stdbool.h>
#include <stddef.h>

typedef enum lw_isa { LW_SCALAR, LW_AVX2, LW_AVX512, LW_NEON, LW_ISA_COUNT } lw_isa;

static inline const char *lw_isa_name(lw_isa isa) {
  static const char *const names[LW_ISA_COUNT] = {"scalar", "avx2", "avx512", "neon"};
  return names[isa];
}

typedef struct lw_cpu {
  lw_isa isa;           // the best that our kernels may use, after the `isa` option
  bool int8_dot;        // VNNI with LW_AVX512, or the dot product extension with LW_NEON
  bool free_fp16_loads; // in AVX2, converting fp16 takes no time from the multipliers
  bool bf16_dot;        // multiplying bf16 in pairs is twice as fast as multiplying fp32
  // What XNNPACK will find, which the `isa` option cannot cap.
  bool arm;
  bool fp16;            // it runs fp16 at all
  bool fp16_arithmetic; // its fp16 matrix products sum in fp16
  // One core's share of each cache, in bytes. Never zero.
  size_t l1_bytes, l2_bytes, l3_bytes;
} lw_cpu;

#endif
