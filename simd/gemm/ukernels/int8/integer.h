// What the microkernels for int8 activations share. Each span is accumulated exactly in integers,
// and then scaled and added to a float total.
#ifndef LW_SIMD_GEMM_UKERNELS_INT8_INTEGER_H
#define LW_SIMD_GEMM_UKERNELS_INT8_INTEGER_H

#include "base/assert.h"
#include "simd/gemm/ukernels/int8/panel.h"
#include "simd/streams.h"

#define lw_range_of LW_TIER_SYMBOL(lw_range_of)
#define lw_quantize_a LW_TIER_SYMBOL(lw_quantize_a)
#define lw_quantize_rotated LW_TIER_SYMBOL(lw_quantize_rotated)
#define lw_pack_rotated LW_TIER_SYMBOL(lw_pack_rotated)
#define lw_integer_gemv LW_TIER_SYMBOL(lw_integer_gemv)
#define lw_multiply_whole_k LW_TIER_SYMBOL(lw_multiply_whole_k)

// The descriptor's `range` and `pack_a`.
lw_range lw_range_of(const void *data, lw_dtype dtype, size_t count);
void lw_quantize_a(const lw_gemm *gemm, const ptrdiff_t *rows, size_t m, void *packed);
// What that and `pack_b` do if B has a rotation. Its weights are then floats.
void lw_quantize_rotated(const lw_gemm *gemm, const ptrdiff_t *rows, size_t m, void *packed);
void lw_pack_rotated(const lw_weights *b, const lw_tensor *weights, size_t first, size_t count,
                     void *panel);
lw_ukernel lw_integer_gemv;
static inline bool lw_reads_one_stream(const lw_gemm *gemm) {
  return gemm->plan.m == 1 && lw_prefers_one_stream(gemm->plan.cpu);
}
// Accumulates all of K in 32 bits, from each row's start, for symmetric int8 weights in one group.
// Unless `zero` is zero, the weights must have no scales.
void lw_multiply_whole_k(const lw_gemm_tile *tile, const int32_t *starts, int32_t zero);

// Each count of rows has a function of its own: in one with all the others, GCC allocates its
// registers badly.
#define EACH_TILE_COUNT(X) X(1) X(2) X(3) X(4) X(5) X(6) X(7) X(8) X(9) X(10) X(11) X(12)

// Calls `function(format, ...)` with a constant for any format that a dot product takes.
#define WITH_DOT_FORMAT(format, function, ...)                                                     \
  ((format) == LW_FP6_E2M3 ? function(LW_FP6_E2M3, __VA_ARGS__)                                    \
                           : WITH_INTEGER_FORMAT(format, function, __VA_ARGS__))

LW_INLINE int qblock_slices(lw_dtype format) { return LW_QUADS * (int)dot_element_size(format); }

LW_INLINE vi32 load_quad(lw_dtype format, const uint8_t *qblock, int quad, int vector) {
  if (format == LW_I8) return load_plane(qblock, quad, vector);
  if (format != LW_FP6_E2M3) return load_fields(format, qblock, quad, vector);
  return bytes_add(load_e2m3_units(qblock, quad, vector), bytes_set((uint8_t)dot_bias(format)));
}

LW_INLINE vi32 load_slice(lw_dtype format, const uint8_t *qblock, int slice, int vector) {
  const int parts = (int)dot_element_size(format);
  return dot_slice(format, load_quad(format, qblock, slice / parts, vector), slice % parts);
}

// Where a kernel has got to, in both operands.
typedef struct cursor {
  const uint8_t *weights[LW_GEMV_ROWS], *input;
  size_t span; // times the tile's rows
  uintptr_t prefetch;
  size_t prefetch_step;
} cursor;

typedef struct shape {
  lw_dtype format;
  int rows, panels;
  bool packed; // or else the weights are a piece, unpacked
  size_t lead; // bytes to prefetch ahead, beyond the usual
} shape;

LW_INLINE void prefetch_further(const uint8_t *at, size_t lead, size_t bytes) {
  prefetch_after((const uint8_t *)((uintptr_t)at + lead), bytes);
}

LW_INLINE void multiply_slice(shape s, const uint8_t *qblock, const uint8_t *input, int slice,
                              dot_sum acc[][VECTORS]) {
  vi32 weights[VECTORS];
  LW_UNROLL
  for (int v = 0; v < VECTORS; v++)
    weights[v] = s.packed ? load_slice(s.format, qblock, slice, v) : load_plane(qblock, slice, v);
  LW_UNROLL
  for (int i = 0; i < s.rows * VECTORS; i++) {
    const int row = i / VECTORS, v = i % VECTORS;
    const uint8_t *values = input + (size_t)row * LW_QBLOCK * dot_element_size(s.format);
    acc[row][v] = dot_add(s.format, acc[row][v], weights[v], values, slice);
  }
}

LW_INLINE void multiply_qblock(shape s, cursor *at, dot_sum acc[][VECTORS]) {
  const size_t row_bytes = LW_QBLOCK * dot_element_size(s.format);
  const size_t qblock_bytes = s.packed ? lw_qblock_bytes(s.format, NR) : NR * row_bytes;
  if (!s.packed) __builtin_prefetch((const void *)at->prefetch, 0, 2);
  // Slices go in pairs, which share their loads.
  LW_UNROLL
  for (int i = 0; i < qblock_slices(s.format) / 2 * s.panels; i++) {
    const int slice = i / s.panels * 2, panel = i % s.panels;
    if (s.packed && slice == 0) prefetch_further(at->weights[panel], s.lead, qblock_bytes);
    multiply_slice(s, at->weights[panel], at->input, slice, &acc[panel * s.rows]);
    multiply_slice(s, at->weights[panel], at->input, slice + 1, &acc[panel * s.rows]);
    if (s.packed && panel == s.panels - 1) forget_loads();
  }
  LW_UNROLL
  for (int panel = 0; panel < s.panels; panel++) at->weights[panel] += qblock_bytes;
  at->input += s.rows * row_bytes;
  at->prefetch += at->prefetch_step;
}

// Whether a piece of B loses its bias as it is unpacked, so that accumulators start from zero.
#ifdef LW_ISA_DOT
enum { UNPACKS_SIGNED = true };
#else
enum { UNPACKS_SIGNED = false };
#endif

// The accumulators of one span: those of each panel's rows in turn.
LW_INLINE void multiply_span(shape s, size_t qblocks, const int32_t *starts, cursor *at,
                             dot_sum acc[][VECTORS]) {
  LW_UNROLL
  for (int i = 0; i < s.rows * s.panels; i++)
    acc[i][0] = acc[i][1] =
        dot_begin(UNPACKS_SIGNED && !s.packed ? 0 : starts[at->span + i % s.rows]);
  if (__builtin_constant_p(qblocks) && qblocks <= 4) {
    LW_UNROLL
    for (size_t i = 0; i < qblocks; i++) multiply_qblock(s, at, acc);
    return;
  }
  do multiply_qblock(s, at, acc);
  while (--qblocks);
}

// What a span's product needs besides the weights' scale.
enum { PLAIN = 0, ZERO_POINTS = 1, SPAN_SCALES = 2 };

LW_INLINE int extras_of(const lw_weights *b, const a_tile *tile) {
  return (b->quant.has_zero ? ZERO_POINTS : 0) | (tile->scales ? SPAN_SCALES : 0);
}

LW_INLINE vf32 add_scaled(int extras, const a_tile *tile, size_t index, vi32 product, vf32 scale,
                          vf32 zero, vf32 total) {
  vf32 x = vf32_from_i32(product);
  if (extras & ZERO_POINTS) x = vf32_fnma(zero, vf32_set(tile->sums[index]), x);
  if (extras & SPAN_SCALES) x = vf32_mul(x, vf32_set(tile->scales[index]));
  return vf32_fma(x, scale, total);
}

// A panel starts with its columns' sums, by which the row's zero point counts.
LW_INLINE vf32 finish_by_row(const a_tile *tile, size_t row, const void *panel, size_t vector,
                             vf32 total) {
  const vf32 weights = vf32_load((const float *)panel + vector * LW_LANES);
  total = vf32_fnma(weights, vf32_set(tile->row_zeros[row]), total);
  return vf32_mul(total, vf32_set(tile->row_scales[row]));
}

LW_INLINE vf32 finish_total(const a_tile *tile, size_t row, const void *panel, size_t vector,
                            vf32 total) {
  if (tile->scales) return vf32_mul(total, vf32_set(tile->row_scales[row]));
  return finish_by_row(tile, row, panel, vector, total);
}

// Asks for the lines that the epilogue will read and write for `count` columns from `first` on.
LW_INLINE void prefetch_outputs(const lw_gemm_tile *tile, size_t first, size_t count) {
  const size_t size = tile->target_size;
  const bool has_operand = tile->targets[1] != tile->targets[0];
  for (size_t row = 0; tile->target_rows && row < tile->m; row++) {
    const size_t start = ((size_t)tile->target_rows[row] + first) * size;
    for (size_t at = start; at < start + count * size; at += LINE) {
      __builtin_prefetch((const void *)(tile->targets[0] + at), 1);
      if (has_operand) __builtin_prefetch((const void *)(tile->targets[1] + at), 0);
    }
  }
}

// What accumulators hold after all of K. Sums still lack the columns' scales.
typedef enum accumulated { TOTALS, FLOAT_SUMS, INT32_SUMS } accumulated;

// Leaves one panel's accumulators ready for the epilogue.
LW_INLINE void finish_panel(accumulated as, const lw_weights *b, a_tile a, const void *panel,
                            float *acc, size_t acc_stride) {
  const group_header header =
      as == TOTALS ? (group_header){0} : load_header(b, lw_panel_group(b, panel, 0));
  float column_sums[NR] = {0}; // a copy, which the stores cannot be taken to change
  if (!a.scales) memcpy(column_sums, panel, sizeof column_sums);
  for (size_t row = 0; row < a.rows; row++, acc += acc_stride) {
    vf32 x[VECTORS];
    LW_UNROLL
    for (size_t v = 0; v < VECTORS; v++) {
      x[v] = vf32_load(acc + v * LW_LANES);
      if (as == INT32_SUMS) x[v] = vf32_from_i32(vf32_bits(x[v]));
      if (as != TOTALS) x[v] = vf32_mul(x[v], header.scales[v]);
      x[v] = finish_total(&a, row, column_sums, v, x[v]);
    }
    LW_UNROLL
    for (size_t v = 0; v < VECTORS; v++) vf32_store(acc + v * LW_LANES, x[v]);
  }
}

#endif
