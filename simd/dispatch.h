// How a kernel family reaches the code for this CPU.
//
// A family is a struct that starts with `const char *name` and goes on with function pointers. Its
// header says LW_KERNEL_FAMILY(TYPE, NAME). A file NAME.c in a ukernels folder defines
// `const TYPE LW_TIER_SYMBOL(lw_NAME_kernels)`, for each tier of simd/tiers.def that has the
// folder.
#ifndef LW_SIMD_DISPATCH_H
#define LW_SIMD_DISPATCH_H

#include "base/cpu.h"
// From cmake/Kernels.cmake: LW_TIERS_OF_NAME(BUILT, FOREIGN) lists the tiers that have NAME.c.
#include <lw_tiers_of.h>

#define LW_TIER(name, architecture, needs, folders, flags) LW_NEEDS_##name = (needs),
enum {
#include "simd/tiers.def"
};
#undef LW_TIER

// Gives two functions, which are NULL if the CPU may use none of the family's tiers:
//   lw_NAME_tier(cpu)         the best tier's name, even for a CPU of the other architecture
//   lw_NAME_kernels_for(cpu)  its kernels, for a CPU of this one
#define LW_KERNEL_FAMILY(type, name)                                                               \
  static inline const char *lw_##name##_tier(const lw_cpu *cpu) {                                  \
    const char *best = NULL;                                                                       \
    LW_TIERS_OF_##name(LW_OFFER_NAME, LW_OFFER_NAME) return (void)cpu, best;                       \
  }                                                                                                \
  static inline const type *lw_##name##_kernels_for(const lw_cpu *cpu) {                           \
    const type *best = NULL;                                                                       \
    LW_TIERS_OF_##name(LW_OFFER_KERNELS, LW_OFFER_NOTHING) return (void)cpu, best;                 \
  }

// For the tier that is being compiled: name_avx2 and "avx2", say.
#define LW_TIER_SYMBOL(name) LW_EXPANDED(LW_JOIN, name, LW_THIS_TIER)
#define LW_TIER_NAME LW_EXPANDED(LW_QUOTE, LW_THIS_TIER)
#define LW_EXPANDED(macro, ...) macro(__VA_ARGS__)
#define LW_JOIN(name, tier) name##_##tier
#define LW_QUOTE(tier) #tier

#define LW_OFFER_NAME(name, tier)                                                                  \
  if (lw_cpu_uses(cpu, LW_NEEDS_##tier)) best = #tier;
#define LW_OFFER_KERNELS(name, tier)                                                               \
  extern __typeof__(*best) lw_##name##_kernels_##tier;                                             \
  if (lw_cpu_uses(cpu, LW_NEEDS_##tier)) best = &lw_##name##_kernels_##tier;
#define LW_OFFER_NOTHING(name, tier)

#endif
