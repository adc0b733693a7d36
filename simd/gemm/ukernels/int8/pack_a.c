// Quantizes rows of A for the integer microkernels.
#include "base/assert.h"
#include "base/scales.h"
#include "simd/gemm/ukernels/int8/integer.h"

// q = clamp(round(x * inverse) + zero, min, max), where the product is first rounded to `dtype`.
typedef struct row_quantizer {
  float inverse;
  lw_dtype dtype;
  int32_t zero, min, max;
} row_quantizer;

typedef struct input_row {
  const void *data;
  lw_dtype dtype;
  size_t index; // in the tile
} input_row;

// NaN once any `x` is not finite. NEON's minimum and maximum keep a NaN, so there the ends tell.
LW_INLINE vf32 add_poison(vf32 poison, vf32 x) { return vf32_fma(x, vf32_zero(), poison); }
#ifdef LW_ISA_NEON
enum { ENDS_TELL = true };
#else
enum { ENDS_TELL = false };
#endif

LW_INLINE lw_range range_of(lw_dtype dtype, const void *data, size_t count) {
  enum { CHAINS = 4 };
  vf32 low[CHAINS], high[CHAINS], poison[CHAINS];
  LW_UNROLL
  for (int i = 0; i < CHAINS; i++) low[i] = high[i] = poison[i] = vf32_zero();
  size_t k = 0;
  for (; k + (size_t)CHAINS * LW_LANES <= count; k += (size_t)CHAINS * LW_LANES) {
    LW_UNROLL
    for (size_t i = 0; i < CHAINS; i++) {
      const vf32 x = vf32_load_as(dtype, data, k + i * LW_LANES);
      low[i] = vf32_min_fast(low[i], x);
      high[i] = vf32_max_fast(high[i], x);
      if (!ENDS_TELL) poison[i] = add_poison(poison[i], x);
    }
  }
  LW_UNROLL
  for (int i = 1; i < CHAINS; i++) {
    low[0] = vf32_min_fast(low[0], low[i]);
    high[0] = vf32_max_fast(high[0], high[i]);
    poison[0] = vf32_add(poison[0], poison[i]);
  }
  for (; k < count; k += LW_LANES) {
    const vf32 x = vf32_load_upto(dtype, data, k, count - k);
    low[0] = vf32_min_fast(low[0], x);
    high[0] = vf32_max_fast(high[0], x);
    poison[0] = add_poison(poison[0], x);
  }
  if (ENDS_TELL) poison[0] = add_poison(add_poison(poison[0], low[0]), high[0]);
  return (lw_range){vf32_reduce_min(vf32_add(low[0], poison[0])),
                    vf32_reduce_max(vf32_add(high[0], poison[0]))};
}

lw_range lw_range_of(const void *data, lw_dtype dtype, size_t count) {
  return LW_WITH_DTYPE(dtype, range_of, data, count);
}

// What the loops below are specialized for.
typedef struct variant {
  lw_dtype dtype, rounding;
  bool by_span, padded;
} variant;

LW_INLINE size_t load_qblock(variant v, row_walk *walk, const void *row, vf32 *x) {
  if (!v.padded) walk->group_end = walk->k + LW_QBLOCK;
  return load_input_qblock(walk, v.dtype, row, x);
}

// The scale that brings the span's largest magnitude to 127. It is NaN if that is.
LW_INLINE float span_scale(variant v, row_walk walk, size_t qblocks, const void *row) {
  // Magnitudes are ordered as their bits are, with NaN last. The least keeps the inverse finite.
  vi32 largest = vf32_bits(vf32_set(0x1p-100f));
  do {
    vf32 x[QBLOCK_VECTORS];
    load_qblock(v, &walk, row, x);
    for (int i = 0; i < QBLOCK_VECTORS; i++) largest = vi32_max(largest, vf32_bits(vf32_abs(x[i])));
  } while (--qblocks);
  return vf32_reduce_max(vf32_of_bits(largest)) * (1.0f / 127);
}

// Adds the values to `sum`, in any lanes.
LW_INLINE vi32 quantize_qblock(lw_dtype format, lw_dtype rounding, const row_quantizer *quantizer,
                               const vf32 *x, size_t count, void *qblock, vi32 sum) {
  vi32 values[QBLOCK_VECTORS];
  LW_UNROLL
  for (size_t i = 0; i < QBLOCK_VECTORS; i++)
    values[i] = vi32_round(vf32_round_as(rounding, vf32_mul(x[i], vf32_set(quantizer->inverse))));
#ifdef LW_ISA_NEON
  if (count == LW_QBLOCK) {
    const vi32 bytes = bytes_quantize(values, quantizer->zero, quantizer->min, quantizer->max);
    bytes_store(qblock, bytes);
#ifdef LW_ISA_DOT
    return vdotq_s32(sum, as_s8(bytes), vdupq_n_s8(1));
#else
    return vpadalq_s16(sum, vpaddlq_s8(as_s8(bytes)));
#endif
  }
#endif
  LW_UNROLL
  for (size_t i = 0; i < QBLOCK_VECTORS; i++) {
    vi32 value = vi32_add(values[i], vi32_set(quantizer->zero));
    value = vi32_min(vi32_max(value, vi32_set(quantizer->min)), vi32_set(quantizer->max));
    if (count < LW_QBLOCK) {
      const size_t kept = count - LW_MIN(count, i * LW_LANES);
      value = vf32_bits(vf32_keep_first(vf32_of_bits(value), kept, vf32_zero()));
    }
    values[i] = value;
    sum = vi32_add(sum, value);
  }
  dot_store_input(format, qblock, values);
  return sum;
}

LW_INLINE void quantize_row(variant v, const lw_weights *shared_b, const input_row *row,
                            row_quantizer quantizer, const a_tile *shared_tile) {
  // Copies, which the stores below cannot be taken to change.
  const lw_weights b = *shared_b;
  const a_tile tile = *shared_tile;
  const void *data = row->data;
  const size_t qblock_bytes = LW_QBLOCK * dot_element_size(b.dtype);
  uint8_t *qblock = (uint8_t *)tile.values + row->index * qblock_bytes;
  row_walk walk = {0};
  for (size_t span = 0, at = row->index; span < lw_qpanel_spans(&b); span++, at += tile.rows) {
    if (v.padded && span % b.group_spans == 0) walk = walk_group(&b, span / b.group_spans);
    if (v.by_span) {
      tile.scales[at] = span_scale(v, walk, b.span_qblocks, data);
      quantizer.inverse = 1 / tile.scales[at];
    }
    vi32 acc = vi32_set(0);
    size_t qblocks = b.span_qblocks;
    do {
      vf32 x[QBLOCK_VECTORS];
      const size_t count = load_qblock(v, &walk, data, x);
      acc = quantize_qblock(b.dtype, v.rounding, &quantizer, x, count, qblock, acc);
      qblock += tile.rows * qblock_bytes;
    } while (--qblocks);
    const int32_t sum = vi32_reduce_add(acc);
    tile.starts[at] = dot_start(b.dtype, -b.bias * sum);
    tile.sums[at] = (float)sum;
  }
}

LW_INLINE void quantize_as(lw_dtype dtype, bool padded, const lw_weights *b, const input_row *row,
                           const row_quantizer *quantizer, const a_tile *tile) {
  const row_quantizer symmetric = {.min = -127, .max = 127};
  if (!quantizer)
    quantize_row((variant){dtype, LW_F32, true, padded}, b, row, symmetric, tile);
  else if (quantizer->dtype == dtype)
    quantize_row((variant){dtype, dtype, false, padded}, b, row, *quantizer, tile);
  else
    quantize_row((variant){dtype, LW_F32, false, padded}, b, row, *quantizer, tile);
}

// With a NULL quantizer, it scales each span itself.
static void quantize(const lw_weights *b, const input_row *row, const row_quantizer *quantizer,
                     const a_tile *tile) {
  LW_ASSERT(lw_computes_in_f32(row->dtype) && row->index < tile->rows);
  LW_ASSERT(quantizer || tile->scales);
  const lw_dtype dtype = row->dtype;
  if (lw_qpanel_qblocks(b) * LW_QBLOCK != b->k)
    quantize_as(dtype, true, b, row, quantizer, tile);
  else if (dtype == LW_F32)
    quantize_as(LW_F32, false, b, row, quantizer, tile);
  else if (dtype == LW_F16)
    quantize_as(LW_F16, false, b, row, quantizer, tile);
  else
    quantize_as(LW_BF16, false, b, row, quantizer, tile);
}

// Gives the row's scale.
static float choose_quantizer(const lw_gemm *gemm, const input_row *row, row_quantizer *quantizer) {
  const lw_quant *quant = &gemm->a_quant;
  const lw_range range =
      quant->row_group ? lw_range_of(row->data, row->dtype, gemm->plan.k) : gemm->range;
  const lw_scale chosen = lw_choose_scale(quant->choose_scale, row->dtype, range.low, range.high);
  const lw_dtype dtype = quant->choose_scale->dtype == row->dtype ? row->dtype : LW_F32;
  const int32_t shift = quant->max > INT8_MAX ? INT8_MIN : 0;
  *quantizer = (row_quantizer){(float)lw_rounded_as(dtype, 1 / chosen.scale), dtype,
                               chosen.zero + shift, quant->min + shift, quant->max + shift};
  return (float)chosen.scale;
}

void lw_quantize_a(const lw_gemm *gemm, const ptrdiff_t *rows, size_t m, void *packed) {
  const lw_weights *b = &gemm->parts[0].b;
  if (b->quant.rotation) {
    lw_quantize_rotated(gemm, rows, m, packed);
    return;
  }
  const a_tile to = a_tile_at(gemm, packed, m, dot_element_size(b->dtype));
  const float unit = b->dtype == LW_FP6_E2M3 ? lw_fp6_unit(LW_FP6_E2M3) : 1;
  for (size_t i = 0; i < to.rows; i++) {
    const input_row row = {a_row_at(gemm, rows[LW_MIN(i, m - 1)]), gemm->a_dtype, i};
    row_quantizer quantizer = {0};
    to.row_scales[i] = to.scales ? unit : unit * choose_quantizer(gemm, &row, &quantizer);
    to.row_zeros[i] = (float)quantizer.zero;
    quantize(b, &row, to.scales ? NULL : &quantizer, &to);
  }
}
