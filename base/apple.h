// Apple Silicon's cores and caches, from sysctl. cpuinfo has the efficiency cores' caches for all.
#ifndef LW_BASE_APPLE_H
#define LW_BASE_APPLE_H

#include "base/cpu.h"

// sysctlbyname, or a test's stand-in for it.
typedef int lw_sysctl(const char *name, void *value, size_t *bytes, void *new_value,
                      size_t new_bytes);

// The cores of every performance level but the efficiency cores', or zero if the system does not
// say, as before macOS 12.
size_t lw_apple_cores(lw_sysctl *ask);

// Sets the caches to those of the fastest cores, and the number of matrix units. What the system
// does not say is left as it is.
void lw_apple_describe(lw_sysctl *ask, lw_cpu *cpu);

#endif
