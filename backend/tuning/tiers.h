// The rows of simd/tiers.def, as a table.
#ifndef LW_BACKEND_TUNING_TIERS_H
#define LW_BACKEND_TUNING_TIERS_H

#include "simd/dispatch.h"

#define LW_TIER(name, ...) LW_TIER_INDEX_##name,
enum {
#include "simd/tiers.def"
  LW_TIER_COUNT
};
#undef LW_TIER

#define LW_TIER(name, architecture, needs, ...) {#name, needs},
static const struct {
  const char *name;
  lw_features needs;
} lw_tiers[] = {
#include "simd/tiers.def"
};
#undef LW_TIER

// The CPU without the features that only later tiers need.
static inline lw_cpu lw_cpu_up_to_tier(lw_cpu cpu, int tier) {
  lw_features needed = 0;
  for (int i = 0; i <= tier; i++)
    if (lw_cpu_uses(&cpu, lw_tiers[i].needs)) needed |= lw_tiers[i].needs;
  cpu.use = needed;
  return cpu;
}

#endif
