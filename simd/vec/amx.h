// The instructions of Intel's AMX. A tile register is named by a constant from 0 to 7, and strides
// are in bytes.
//
//   amx_configure(config)        gives the tiles their shapes, and zeros them; amx_release undoes
//   it amx_load(t, base, stride)    amx_stream does the same for data that is not to stay in L1
//   amx_dot_bf16(c, a, b)        c += a * b, where a row of `b` has a pair of K for each column. It
//                                takes subnormals for zero and flushes them, whatever MXCSR says
//   amx_dot_s8s8, amx_dot_s8u8   likewise for bytes in fours, with signed or unsigned ones in `b`
#ifndef LW_SIMD_VEC_AMX_H
#define LW_SIMD_VEC_AMX_H

#include <stddef.h>
#include <stdint.h>

enum { AMX_TILES = 8, AMX_ROWS = 16, AMX_ROW_BYTES = 64 };

typedef struct amx_config {
  uint8_t palette, start_row, reserved[14];
  uint16_t row_bytes[16];
  uint8_t rows[16];
} amx_config;

#ifdef LW_SIMDE
#include "simd/vec/emulated_amx.h"
#else

// In assembly, because GCC's intrinsics do not say what memory they read.
#define amx_configure(config) __asm__ volatile("ldtilecfg %0" : : "m"(*(config)))
#define amx_release() __asm__ volatile("tilerelease")
#define amx_zero(t) __asm__ volatile("tilezero %%tmm%c0" : : "i"(t))

// NOLINTBEGIN(bugprone-macro-parentheses): an asm template must be a bare string.
#define AMX_MOVE(instruction, t, base, stride)                                                     \
  __asm__ volatile(instruction : : "i"(t), "r"(base), "r"((size_t)(stride)) : "memory")
#define AMX_DOT(name, c, a, b)                                                                     \
  __asm__ volatile(name " %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(c), "i"(a), "i"(b))
// NOLINTEND(bugprone-macro-parentheses)

#define amx_load(...) AMX_MOVE("tileloadd (%1,%2,1), %%tmm%c0", __VA_ARGS__)
#define amx_stream(...) AMX_MOVE("tileloaddt1 (%1,%2,1), %%tmm%c0", __VA_ARGS__)
#define amx_store(...) AMX_MOVE("tilestored %%tmm%c0, (%1,%2,1)", __VA_ARGS__)
#define amx_dot_bf16(...) AMX_DOT("tdpbf16ps", __VA_ARGS__)
#define amx_dot_s8s8(...) AMX_DOT("tdpbssd", __VA_ARGS__)
#define amx_dot_s8u8(...) AMX_DOT("tdpbsud", __VA_ARGS__)

#endif
#endif
