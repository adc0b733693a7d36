// Reading the panels of simd/gemm/qpanels.h, over a small vocabulary that each instruction set
// supplies.
//
// The bytes_ functions treat a vi32 as bytes:
//   bytes_load_twelves(p)     the first 12 of each 16 bytes; it, and the store, may touch 4 more
//   bytes_store_narrowed      16 numbers that fit int8
//   bytes_negate_where(x, s)  s < 0 ? -x : x, where s may be zero only if x is
//   bytes_look_up(t, c, i)    t[i], for i < 32; `c` promises that this is i below 16
//   bytes_shuffle(x, i)       x[i] within each 16 bytes, or zero for an index of 128
//
// The dot_ functions sum the exact products of biased weights and signed input codes, a lane for
// each column. A step is multiplied in slices: each is 32 bits of an input row, and of each column.
//   dot_element_size          the bytes of an operand, and so the slices in a quad
//   dot_slice(quad, part)     one slice's weights
//   dot_store_input           narrows a step of int32 codes, in the order of the slices
//   dot_start(total)          the argument for dot_begin that adds `total` to the result
//   dot_longest_span          the steps that one sum may take; at most 32, to stay exact as a float
#ifndef LW_SIMD_GEMM_UKERNELS_INT8_PANEL_H
#define LW_SIMD_GEMM_UKERNELS_INT8_PANEL_H

#include "simd/gemm/quantized.h"
#include "simd/vec/vec.h"

#if defined(LW_ISA_AVX2)
#include "simd/vec/bytes_avx2.h"
#elif defined(LW_ISA_AVX512)
#include "simd/vec/bytes_vnni.h"
#else
#include "simd/vec/bytes_neon.h"
#endif

enum {
  VECTORS = 2,
  WIDTH = VECTORS * LW_LANES,
  VECTOR_BYTES = 4 * LW_LANES,
  QBLOCK_VECTORS = LW_QBLOCK / LW_LANES,
  LINE = 64,
  PREFETCH_DISTANCE = 768,
};

LW_INLINE vi32 bytes_set(uint8_t byte) { return vi32_set((int32_t)(byte * 0x01010101U)); }
LW_INLINE vi32 bytes_keep(vi32 x, uint8_t mask) { return vi32_and(x, bytes_set(mask)); }

LW_INLINE vi32 load_plane(const uint8_t *step, int plane, int vector) {
  return bytes_load(step + (size_t)(plane * VECTORS + vector) * VECTOR_BYTES);
}

typedef struct fp6_quad {
  vi32 magnitudes, signs; // the latter in bit 7
} fp6_quad;

LW_INLINE fp6_quad load_fp6_quad(const uint8_t *step, int quad, int vector) {
  if (quad < 3) {
    const vi32 plane = load_plane(step, quad, vector);
    return (fp6_quad){bytes_keep(plane, 31), plane};
  }
  const vi32 last = load_plane(step, 2, vector);
  const vi32 low = bytes_keep(vi32_shift_right_unsigned(load_plane(step, 0, vector), 5), 3);
  const vi32 middle = bytes_keep(vi32_shift_right_unsigned(load_plane(step, 1, vector), 3), 12);
  const vi32 high = bytes_keep(vi32_shift_right_unsigned(last, 1), 16);
  const vi32 magnitudes = vi32_or(vi32_or(low, middle), high);
  return (fp6_quad){magnitudes, vi32_or(vi32_shift_left(last, 1), magnitudes)};
}

// As signed multiples of 1/8.
LW_INLINE vi32 load_e2m3_units(const uint8_t *step, int quad, int vector) {
  static const uint8_t units[32] = {0,  1,  2,  3,  4,  5,  6,  7,  8,  9,  10, 11, 12, 13, 14, 15,
                                    16, 18, 20, 22, 24, 26, 28, 30, 32, 36, 40, 44, 48, 52, 56, 60};
  const fp6_quad codes = load_fp6_quad(step, quad, vector);
  return bytes_negate_where(bytes_look_up(units, true, codes.magnitudes), codes.signs);
}

typedef struct group_header {
  vf32 scales[VECTORS], zeros[VECTORS];
} group_header;

LW_INLINE vf32 load_e8m0(const uint8_t *codes) {
  const vf32 power = vf32_of_bits(vi32_shift_left(vi32_load_u8(codes), 23));
  return vf32_fma(power, vf32_zero(), power); // the last code is NaN, not infinity
}

LW_INLINE group_header load_header_as(lw_dtype dtype, bool asymmetric, const uint8_t *group) {
  const size_t scale_size = dtype == LW_E8M0 ? 1 : lw_float_size(dtype);
  const int8_t *zeros = (const int8_t *)group + WIDTH * scale_size;
  group_header header;
  LW_UNROLL
  for (size_t v = 0; v < VECTORS; v++) {
    header.scales[v] = dtype == LW_E8M0 ? load_e8m0(group + v * LW_LANES)
                                        : vf32_load_as(dtype, group, v * LW_LANES);
    header.zeros[v] = asymmetric ? vf32_from_i32(vi32_load_i8(zeros + v * LW_LANES)) : vf32_zero();
  }
  return header;
}

LW_INLINE group_header load_header(const lw_qpanel_layout *layout, const uint8_t *group) {
  return load_header_as(layout->scale_dtype, layout->asymmetric, group);
}

// Panels lie end to end, so a kernel that reads them in order knows what it will need next.
LW_INLINE void prefetch_after(const uint8_t *at, size_t bytes) {
  LW_UNROLL
  for (size_t line = 0; line < bytes; line += LINE)
    __builtin_prefetch((const void *)((uintptr_t)at + PREFETCH_DISTANCE + line));
}

// Keeps the compiler from holding on to loads, for which there are no registers.
LW_INLINE void forget_loads(void) { __asm__ volatile("" ::: "memory"); }

// From here on, forget_loads also keeps this array out of registers.
LW_INLINE void keep_in_memory(const void *array) { __asm__ volatile("" : : "r"(array) : "memory"); }

// Memory delivers more to several streams than to one, so a kernel for few rows cuts its panels
// into `streams` runs and takes one from each at a time. Where they run out, it repeats the last.
LW_INLINE size_t gemv_panel(const lw_gemv_job *job, size_t streams, size_t stream, size_t turn) {
  return LW_MIN(stream * lw_divide_up(job->count, streams) + turn, job->count - 1);
}

// Walks over an input row in the order of the layout's steps.
typedef struct row_walk {
  size_t k, group_end;
} row_walk;

LW_INLINE row_walk walk_group(const lw_qpanel_layout *layout, size_t group) {
  return (row_walk){group * layout->group, LW_MIN((group + 1) * layout->group, layout->depth)};
}

// Loads the next step, with zeros for padding, and returns the number of real elements.
LW_INLINE size_t load_input_qblock(row_walk *walk, lw_dtype dtype, const void *row, vf32 *x) {
  const size_t k = walk->k, count = LW_MIN(walk->group_end - k, LW_QBLOCK);
  walk->k += count;
  if (__builtin_expect(count == LW_QBLOCK, 1)) {
    LW_UNROLL
    for (size_t i = 0; i < QBLOCK_VECTORS; i++) x[i] = vf32_load_as(dtype, row, k + i * LW_LANES);
    return LW_QBLOCK;
  }
  float padded[LW_QBLOCK] = {0};
  for (size_t i = 0; i < count; i++) padded[i] = lw_load_f32(row, dtype, (ptrdiff_t)(k + i));
  LW_UNROLL
  for (size_t i = 0; i < QBLOCK_VECTORS; i++) x[i] = vf32_load(padded + i * LW_LANES);
  return count;
}

#endif
