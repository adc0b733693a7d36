// Prefetching for loops that do little but pass through memory.
#ifndef LW_BASE_PREFETCH_H
#define LW_BASE_PREFETCH_H

#include "base/cpu.h"

enum { LW_LINE_BYTES = 64, LW_PREFETCH_BYTES = 2 << 10 };

// The address need not be valid, and the offset wraps.
static inline __attribute__((always_inline)) void lw_prefetch(const void *base, size_t offset) {
  __builtin_prefetch((const void *)((uintptr_t)base + offset));
}

// How far ahead to prefetch in a tensor of that size, or zero. Zen 5 streams from memory a few
// percent faster this way, but from its last-level cache 6% slower. Arm has not been measured.
static inline size_t lw_prefetch_distance(const lw_cpu *cpu, size_t threads, size_t bytes) {
  return bytes > cpu->l3_bytes * threads && !lw_cpu_is_arm(cpu) ? LW_PREFETCH_BYTES : 0;
}

#endif
