// The CPUs that the `target` option names.
#ifndef LW_BACKEND_TARGETS_H
#define LW_BACKEND_TARGETS_H

#include "base/cpu.h"

enum {
  LW_ZEN4 = LW_CPU_AVX2 | LW_CPU_AVX512 | LW_CPU_AVX512_VNNI | LW_CPU_BF16,
  LW_APPLE_M1 = LW_CPU_NEON | LW_CPU_DOT | LW_CPU_FP16 | LW_CPU_FHM,
  LW_GRAVITON3 = LW_APPLE_M1 | LW_CPU_I8MM | LW_CPU_BF16,
};

// A name, features, a vendor, and one core's share of each cache in KiB. The first four stand for a
// typical CPU with those vectors.
#define LW_TARGETS(X)                                                                              \
  X("scalar", 0, LW_OTHER_VENDOR, 32, 256, 2048)                                                   \
  X("avx2", LW_CPU_AVX2, LW_OTHER_VENDOR, 32, 512, 2048)                                           \
  X("avx512", LW_ZEN4 & ~LW_CPU_BF16, LW_OTHER_VENDOR, 32, 1024, 2048)                             \
  X("neon", LW_APPLE_M1 & ~LW_CPU_FHM, LW_OTHER_VENDOR, 64, 1024, 1024)                            \
  X("zen3", LW_CPU_AVX2, LW_AMD, 32, 512, 4096)                                                    \
  X("zen4", LW_ZEN4, LW_AMD, 32, 1024, 4096)                                                       \
  X("alderlake", LW_CPU_AVX2 | LW_CPU_AVX_VNNI, LW_INTEL, 48, 1280, 3072)                          \
  X("sapphirerapids", LW_ZEN4 | LW_CPU_AVX_VNNI | LW_CPU_FP16 | LW_CPU_AMX, LW_INTEL, 48, 2048,    \
    1920)                                                                                          \
  X("apple-m1", LW_APPLE_M1 | LW_CPU_ACCELERATE, LW_APPLE, 128, 3072, 3072)                        \
  X("apple-m4", LW_GRAVITON3 | LW_CPU_SME2 | LW_CPU_ACCELERATE, LW_APPLE, 128, 4096, 4096)         \
  X("graviton3", LW_GRAVITON3, LW_OTHER_VENDOR, 64, 1024, 512)

#endif
