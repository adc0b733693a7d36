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
// The dot_ functions sum the exact products of biased weights and signed input values, a lane for
// each column. A qblock is multiplied in slices: each is 32 bits of an input row, and of each
// column.
//   DOT_INT8_SIZE             the bytes of an operand for int8 weights, and so the slices in a quad
//   dot_slice(quad, part)     one slice's weights
//   dot_store_input           narrows a qblock of int32 values, in the order of the slices
//   dot_load_rows(rows, at)   as those are stored for int8 weights, the qblocks of as many rows of
//                             bytes as fill a vector
//   dot_sum_inputs(sum, x)    adds the values in each lane of that
//   dot_start(total)          the argument for dot_begin that adds `total` to the result
//   dot_longest_span          the qblocks that one sum may take; at most 32, to stay exact as a
//   float
#ifndef LW_SIMD_GEMM_UKERNELS_INT8_PANEL_H
#define LW_SIMD_GEMM_UKERNELS_INT8_PANEL_H

#include "simd/gemm/qpanels.h"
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
  NR = VECTORS * LW_LANES,
  VECTOR_BYTES = 4 * LW_LANES,
  QBLOCK_VECTORS = LW_QBLOCK / LW_LANES,
  NC = 64, // the floats from one row of accumulators to the next, except in a GEMV
  LINE = 64,
  PREFETCH_DISTANCE = 768,
};

// Calls `function(format, ...)` with a constant for the format.
#define WITH_INTEGER_FORMAT(format, function, ...)                                                 \
  ((format) == LW_I4   ? function(LW_I4, __VA_ARGS__)                                              \
   : (format) == LW_I5 ? function(LW_I5, __VA_ARGS__)                                              \
   : (format) == LW_I6 ? function(LW_I6, __VA_ARGS__)                                              \
                       : function(LW_I8, __VA_ARGS__))

LW_INLINE size_t dot_element_size(lw_dtype format) { return format == LW_I8 ? DOT_INT8_SIZE : 1; }

LW_INLINE vi32 bytes_set(uint8_t byte) { return vi32_set((int32_t)(byte * 0x01010101U)); }
LW_INLINE vi32 bytes_keep(vi32 x, uint8_t mask) { return vi32_and(x, bytes_set(mask)); }

LW_INLINE vi32 bytes_raise_nibbles(vi32 x) {
#ifdef LW_ISA_NEON
  return vreinterpretq_s32_u8(vshlq_n_u8(as_u8(x), 4));
#else
  return bytes_keep(vi32_shift_left(x, 4), 0xF0);
#endif
}

LW_INLINE vi32 load_plane(const uint8_t *qblock, int plane, int vector) {
  return bytes_load(qblock + (size_t)(plane * VECTORS + vector) * VECTOR_BYTES);
}

// The bits of `mask` in each byte, after a shift down by `places`, or up if that is negative.
LW_INLINE vi32 bytes_field(vi32 x, int places, uint8_t mask) {
  if (places < 0) x = vi32_shift_left(x, -places);
  if (places > 0) x = vi32_shift_right_unsigned(x, places);
  return bytes_keep(x, mask);
}

// A quad of int4, int5 or int6 as it is stored, in the low bits of each byte.
LW_INLINE vi32 load_fields(lw_dtype format, const uint8_t *qblock, int quad, int vector) {
  if (format == LW_I6 && quad < 3) return bytes_keep(load_plane(qblock, quad, vector), 63);
  if (format == LW_I6)
    return vi32_or(vi32_or(bytes_field(load_plane(qblock, 0, vector), 6, 3),
                           bytes_field(load_plane(qblock, 1, vector), 4, 12)),
                   bytes_field(load_plane(qblock, 2, vector), 2, 48));
  const vi32 plane = load_plane(qblock, quad / 2, vector);
  const vi32 nibbles = quad % 2 ? bytes_high_nibbles(plane) : bytes_keep(plane, 15);
  if (format == LW_I4) return nibbles;
  return vi32_or(nibbles, bytes_field(load_plane(qblock, 2, 0), 4 * vector + quad - 4, 16));
}

typedef struct fp6_quad {
  vi32 magnitudes, signs; // the latter in bit 7
} fp6_quad;

LW_INLINE fp6_quad load_fp6_quad(const uint8_t *qblock, int quad, int vector) {
  if (quad < 3) {
    const vi32 plane = load_plane(qblock, quad, vector);
    return (fp6_quad){bytes_keep(plane, 31), plane};
  }
  const vi32 last = load_plane(qblock, 2, vector);
  const vi32 low = bytes_keep(vi32_shift_right_unsigned(load_plane(qblock, 0, vector), 5), 3);
  const vi32 middle = bytes_keep(vi32_shift_right_unsigned(load_plane(qblock, 1, vector), 3), 12);
  const vi32 high = bytes_keep(vi32_shift_right_unsigned(last, 1), 16);
  const vi32 magnitudes = vi32_or(vi32_or(low, middle), high);
  return (fp6_quad){magnitudes, vi32_or(vi32_shift_left(last, 1), magnitudes)};
}

// As signed multiples of 1/8.
LW_INLINE vi32 load_e2m3_units(const uint8_t *qblock, int quad, int vector) {
  static const uint8_t units[32] = {0,  1,  2,  3,  4,  5,  6,  7,  8,  9,  10, 11, 12, 13, 14, 15,
                                    16, 18, 20, 22, 24, 26, 28, 30, 32, 36, 40, 44, 48, 52, 56, 60};
  const fp6_quad values = load_fp6_quad(qblock, quad, vector);
  return bytes_negate_where(bytes_look_up(units, true, values.magnitudes), values.signs);
}

// Of panels without a bias, in any format but E3M2. Narrow integers are in the high bits.
LW_INLINE vi32 load_signed_bytes(lw_dtype format, const uint8_t *qblock, int quad, int vector) {
  if (format == LW_I8) return load_plane(qblock, quad, vector);
  if (format == LW_FP6_E2M3) return load_e2m3_units(qblock, quad, vector);
  if (format == LW_I5) return vi32_shift_left(load_fields(format, qblock, quad, vector), 3);
  if (format == LW_I6) return vi32_shift_left(load_fields(format, qblock, quad, vector), 2);
  const vi32 plane = load_plane(qblock, quad / 2, vector);
  return quad % 2 ? bytes_keep(plane, 0xF0) : bytes_raise_nibbles(plane);
}

// Those bytes are so many times what they stand for.
LW_INLINE float byte_gain(lw_dtype format) {
  return format == LW_FP6_E2M3 ? 8 : (float)(256 >> lw_dtype_bits(format));
}

typedef struct group_header {
  vf32 scales[VECTORS], zeros[VECTORS];
} group_header;

LW_INLINE vf32 load_e8m0(const uint8_t *values) {
  const vf32 power = vf32_of_bits(vi32_shift_left(vi32_load_u8(values), 23));
  return vf32_fma(power, vf32_zero(), power); // the last value is NaN, not infinity
}

// With its exponent in fp16's low bits, a code is 2^-8 of its value, even a subnormal one. Only
// that of NaN carries into the high bit.
LW_INLINE void load_e4m3(const uint8_t *codes, float unit, vf32 *scales) {
  uint16_t halves[NR];
#pragma GCC unroll 1
  for (int i = 0; i < NR; i++) {
    const uint16_t fields = (uint16_t)((int8_t)codes[i] * 128) & 0xBFFF;
    halves[i] = fields | ((fields + 0x80) & 0x4000);
  }
  LW_UNROLL
  for (size_t v = 0; v < VECTORS; v++)
    scales[v] = vf32_mul(vf32_load_as(LW_F16, halves, v * LW_LANES), vf32_set(unit * 0x1p8f));
}

// `dtype` and `has_zero` are B's, where the caller knows them as constants.
LW_INLINE group_header load_header_as(const lw_weights *b, lw_dtype dtype, bool has_zero,
                                      const uint8_t *group) {
  const bool is_fp8 = LW_PANELS_HOLD_FP8_SCALES && dtype == LW_FP8_E4M3FN;
  const size_t scale_size = is_fp8 || dtype == LW_E8M0 ? 1 : lw_float_size(dtype);
  const int8_t *zeros = (const int8_t *)group + NR * scale_size;
  group_header header;
  if (is_fp8) load_e4m3(group, b->scale_unit, header.scales);
  LW_UNROLL
  for (size_t v = 0; v < VECTORS; v++) {
    if (!is_fp8)
      header.scales[v] = dtype == LW_E8M0 ? load_e8m0(group + v * LW_LANES)
                                          : vf32_load_as(dtype, group, v * LW_LANES);
    header.zeros[v] = has_zero ? vf32_from_i32(vi32_load_i8(zeros + v * LW_LANES)) : vf32_zero();
  }
  return header;
}

LW_INLINE group_header load_header(const lw_weights *b, const uint8_t *group) {
  return load_header_as(b, b->quant.scale_dtype, b->quant.has_zero, group);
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

// Packed rows of A, cut into the qblocks of B, with zeros for padding.
typedef struct a_tile {
  size_t rows;
  void *values; // [qblock][row][LW_QBLOCK]
  // The rest is for integers. These three are [span][row].
  int32_t *starts; // what the span's accumulator must start from, to undo B's bias
  float *sums;     // of the span's values
  float *scales;   // NULL unless each span has its own
  float *row_scales, *row_zeros;
} a_tile;

LW_INLINE size_t a_row_bytes(const lw_weights *b, size_t element_size) {
  return b->padded_k * element_size +
         lw_round_up((3 * lw_qpanel_spans(b) + 2) * sizeof(float), LW_QBLOCK);
}

// A GEMV takes three rows as four, the last of them twice.
LW_INLINE a_tile a_tile_at(const lw_gemm *gemm, const void *packed, size_t m, size_t element_size) {
  const lw_weights *b = &gemm->parts[0].b;
  const size_t rows = gemm->plan.m == 3 ? 4 : m, spans = rows * lw_qpanel_spans(b);
  float *by_row = (float *)((char *)packed + rows * b->padded_k * element_size),
        *by_span = by_row + 2 * rows;
  return (a_tile){.rows = rows,
                  .values = (void *)packed,
                  .starts = (int32_t *)by_span,
                  .sums = by_span + spans,
                  .scales = gemm->a_quant.group ? by_span + 2 * spans : NULL,
                  .row_scales = by_row,
                  .row_zeros = by_row + rows};
}

LW_INLINE a_tile a_tile_of(const lw_gemm_tile *tile, size_t element_size) {
  return a_tile_at(tile->gemm, (const char *)tile->a + tile->a_rows[0], tile->m, element_size);
}

LW_INLINE const void *a_row_at(const lw_gemm *gemm, ptrdiff_t offset) {
  return (const char *)gemm->a + offset * (ptrdiff_t)lw_dtype_size(gemm->a_dtype);
}

// One, two or four rows times `count` successive panels.
typedef struct gemv_job {
  const lw_weights *b;
  a_tile tile;
  const uint8_t *panels;
  size_t count;
  float *acc;
  size_t acc_stride;
} gemv_job;

LW_INLINE gemv_job gemv_job_of(const lw_gemm_tile *tile, size_t element_size) {
  return (gemv_job){tile->weights,
                    a_tile_of(tile, element_size),
                    (const uint8_t *)tile->panels,
                    lw_divide_up(tile->n, NR),
                    tile->acc,
                    tile->acc_stride};
}

// Most CPUs read more from several streams than from one, so a kernel for few rows cuts its panels
// into `streams` runs and takes one from each at a time. Where they run out, it repeats the last.
LW_INLINE size_t gemv_panel(const gemv_job *job, size_t streams, size_t stream, size_t turn) {
  return LW_MIN(stream * lw_divide_up(job->count, streams) + turn, job->count - 1);
}

// Walks over an input row in the order of B's qblocks.
typedef struct row_walk {
  size_t k, group_end;
} row_walk;

LW_INLINE row_walk walk_group(const lw_weights *b, size_t group) {
  return (row_walk){group * b->quant.group, LW_MIN((group + 1) * b->quant.group, b->k)};
}

// Loads the next qblock, with zeros for padding, and returns the number of real elements.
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
