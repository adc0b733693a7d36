// The shape of the float products' tile, for the files in simd/kernels that read its panels.
#ifndef LW_SIMD_VEC_TILE_H
#define LW_SIMD_VEC_TILE_H

#include "simd/vec.h"

// The tile fills the registers. AVX-512 is bounded instead by the general ones, one for each row.
#if defined(LW_ISA_AVX2)
enum { ROWS = 6, VECTORS = 2 };
#elif defined(LW_ISA_AVX512)
enum { ROWS = 8, VECTORS = 2 };
#else
enum { ROWS = 5, VECTORS = 4 };
#endif
enum { COLUMNS = VECTORS * LW_LANES };

// Keeps the compiler from hoisting the next step's loads, for which there are no registers.
LW_INLINE void fence(void) { __asm__ volatile("" ::: "memory"); }

#endif
