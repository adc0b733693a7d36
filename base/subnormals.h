// The calling thread's floating-point mode. lw_flush_subnormals returns the mode that it found.
#ifndef LW_BASE_SUBNORMALS_H
#define LW_BASE_SUBNORMALS_H

#include <stdint.h>

#if defined(__x86_64__)
static inline void lw_set_float_mode(uint64_t mode) { __builtin_ia32_ldmxcsr((uint32_t)mode); }

static inline uint64_t lw_flush_subnormals(void) {
  const uint64_t mode = __builtin_ia32_stmxcsr(), ftz = 1 << 15, daz = 1 << 6;
  lw_set_float_mode(mode | ftz | daz);
  return mode;
}
#else
static inline uint64_t lw_float_mode(void) {
  uint64_t mode;
  __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
  return mode;
}

static inline void lw_set_float_mode(uint64_t mode) {
  __asm__ volatile("msr fpcr, %0" ::"r"(mode));
}

// FZ16 would flush fp16 results below 6.1e-5, which ordinary models have.
static inline uint64_t lw_flush_subnormals(void) {
  const uint64_t mode = lw_float_mode(), fz = 1 << 24, fz16 = 1 << 19;
  lw_set_float_mode((mode | fz) & ~fz16);
  return mode;
}
#endif

#endif
