// The shape of the float GEMM's tile, for the files in a ukernels folder that read its panels.
#ifndef LW_SIMD_VEC_TILE_H
#define LW_SIMD_VEC_TILE_H

#include "simd/vec/vec.h"

// The tile fills the registers. AVX-512 is bounded instead by the general ones, one for each row.
#if defined(LW_ISA_AVX2)
enum { ROWS = 6, VECTORS = 2 };
#elif defined(LW_ISA_AVX512)
enum { ROWS = 8, VECTORS = 2 };
#else
enum { ROWS = 5, VECTORS = 4 };
#endif
enum { COLUMNS = VECTORS * LW_LANES };

// In assembly, because GCC otherwise moves the accumulators from register to register, and spills
// some.
LW_INLINE vf32 add_product(vf32 sum, vf32 x, vf32 w) {
#if defined(LW_ISA_NEON) || defined(LW_SIMDE)
  return vf32_fma(x, w, sum);
#else
  __asm__("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(x), "v"(w));
  return sum;
#endif
}

// Keeps the compiler from hoisting the next iteration's loads, for which there are no registers.
LW_INLINE void fence(void) { __asm__ volatile("" ::: "memory"); }

#endif
