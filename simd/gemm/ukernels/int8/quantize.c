// Quantizes rows of activations for the integer kernels.
#include "base/assert.h"
#include "simd/gemm/ukernels/int8/panel.h"

LW_INLINE lw_range range_of(lw_dtype dtype, const void *data, size_t count) {
  enum { CHAINS = 4 };
  vf32 low[CHAINS], high[CHAINS], poison[CHAINS];
  for (int i = 0; i < CHAINS; i++) low[i] = high[i] = poison[i] = vf32_zero();
  size_t k = 0;
  for (; k + (size_t)CHAINS * LW_LANES <= count; k += (size_t)CHAINS * LW_LANES) {
    LW_UNROLL
    for (size_t i = 0; i < CHAINS; i++) {
      const vf32 x = vf32_load_as(dtype, data, k + i * LW_LANES);
      low[i] = vf32_min_fast(low[i], x);
      high[i] = vf32_max_fast(high[i], x);
      poison[i] = vf32_fma(x, vf32_zero(), poison[i]);
    }
  }
  for (int i = 1; i < CHAINS; i++) {
    low[0] = vf32_min_fast(low[0], low[i]);
    high[0] = vf32_max_fast(high[0], high[i]);
    poison[0] = vf32_add(poison[0], poison[i]);
  }
  for (; k < count; k += LW_LANES) {
    const vf32 x = vf32_load_upto(dtype, data, k, count - k);
    low[0] = vf32_min_fast(low[0], x);
    high[0] = vf32_max_fast(high[0], x);
    poison[0] = vf32_fma(x, vf32_zero(), poison[0]);
  }
  return (lw_range){vf32_reduce_min(vf32_add(low[0], poison[0])),
                    vf32_reduce_max(vf32_add(high[0], poison[0]))};
}

static lw_range range(const void *data, lw_dtype dtype, size_t count) {
  if (dtype == LW_F32) return range_of(LW_F32, data, count);
  return dtype == LW_F16 ? range_of(LW_F16, data, count) : range_of(LW_BF16, data, count);
}

// What the loops below are specialized for.
typedef struct variant {
  lw_dtype dtype, rounding;
  bool by_span, padded;
} variant;

LW_INLINE size_t load_step(variant v, row_walk *walk, const void *row, vf32 *x) {
  if (!v.padded) walk->group_end = walk->k + LW_QBLOCK;
  return load_input_qblock(walk, v.dtype, row, x);
}

// The scale that brings the span's largest magnitude to 127. It is NaN if that is.
LW_INLINE float span_scale(variant v, row_walk walk, size_t steps, const void *row) {
  // Magnitudes are ordered as their bits are, with NaN last. The least keeps the inverse finite.
  vi32 largest = vf32_bits(vf32_set(0x1p-100f));
  do {
    vf32 x[QBLOCK_VECTORS];
    load_step(v, &walk, row, x);
    for (int i = 0; i < QBLOCK_VECTORS; i++) largest = vi32_max(largest, vf32_bits(vf32_abs(x[i])));
  } while (--steps);
  return vf32_reduce_max(vf32_of_bits(largest)) * (1.0f / 127);
}

// Returns the sum of the codes, lane by lane.
LW_INLINE vi32 quantize_step(lw_dtype format, lw_dtype rounding, const lw_quantizer *quantizer,
                             const vf32 *x, size_t count, void *step) {
  vi32 codes[QBLOCK_VECTORS], sum = vi32_set(0);
  LW_UNROLL
  for (size_t i = 0; i < QBLOCK_VECTORS; i++) {
    const vf32 scaled = vf32_round_as(rounding, vf32_mul(x[i], vf32_set(quantizer->inverse)));
    vi32 code = vi32_add(vi32_round(scaled), vi32_set(quantizer->zero));
    code = vi32_min(vi32_max(code, vi32_set(quantizer->min)), vi32_set(quantizer->max));
    if (count < LW_QBLOCK) {
      const size_t kept = count - LW_MIN(count, i * LW_LANES);
      code = vf32_bits(vf32_keep_first(vf32_of_bits(code), kept, vf32_zero()));
    }
    codes[i] = code;
    sum = vi32_add(sum, code);
  }
  dot_store_input(format, step, codes);
  return sum;
}

LW_INLINE void quantize_row(variant v, const lw_qpanel_layout *shared_layout,
                            const lw_input_row *row, lw_quantizer quantizer,
                            const lw_input_tile *shared_tile) {
  // Copies, which the stores below cannot be taken to change.
  const lw_qpanel_layout layout = *shared_layout;
  const lw_input_tile tile = *shared_tile;
  const void *data = row->data;
  const size_t step_bytes = LW_QBLOCK * dot_element_size(layout.format);
  uint8_t *step = (uint8_t *)tile.steps + row->index * step_bytes;
  row_walk walk = {0};
  for (size_t span = 0, at = row->index; span < lw_layout_spans(&layout); span++, at += tile.rows) {
    if (v.padded && span % layout.group_spans == 0)
      walk = walk_group(&layout, span / layout.group_spans);
    if (v.by_span) {
      tile.scales[at] = span_scale(v, walk, layout.span_qblocks, data);
      quantizer.inverse = 1 / tile.scales[at];
    }
    vi32 acc = vi32_set(0);
    size_t steps = layout.span_qblocks;
    do {
      vf32 x[QBLOCK_VECTORS];
      const size_t count = load_step(v, &walk, data, x);
      acc = vi32_add(acc, quantize_step(layout.format, v.rounding, &quantizer, x, count, step));
      step += tile.rows * step_bytes;
    } while (--steps);
    const int32_t sum = vi32_reduce_add(acc);
    tile.starts[at] = dot_start(layout.format, -layout.bias * sum);
    tile.acc[at] = (float)sum;
  }
}

LW_INLINE void quantize_as(lw_dtype dtype, bool padded, const lw_qpanel_layout *layout,
                           const lw_input_row *row, const lw_quantizer *quantizer,
                           const lw_input_tile *tile) {
  const lw_quantizer symmetric = {.min = -127, .max = 127};
  if (!quantizer)
    quantize_row((variant){dtype, LW_F32, true, padded}, layout, row, symmetric, tile);
  else if (quantizer->dtype == dtype)
    quantize_row((variant){dtype, dtype, false, padded}, layout, row, *quantizer, tile);
  else
    quantize_row((variant){dtype, LW_F32, false, padded}, layout, row, *quantizer, tile);
}

static void quantize(const lw_qpanel_layout *layout, const lw_input_row *row,
                     const lw_quantizer *quantizer, const lw_input_tile *tile) {
  LW_ASSERT(lw_computes_in_f32(row->dtype) && row->index < tile->rows);
  LW_ASSERT(quantizer || tile->scales);
  const lw_dtype dtype = row->dtype;
  if (lw_layout_qblocks(layout) * LW_QBLOCK != layout->depth)
    quantize_as(dtype, true, layout, row, quantizer, tile);
  else if (dtype == LW_F32)
    quantize_as(LW_F32, false, layout, row, quantizer, tile);
  else if (dtype == LW_F16)
    quantize_as(LW_F16, false, layout, row, quantizer, tile);
  else
    quantize_as(LW_BF16, false, layout, row, quantizer, tile);
}

const lw_quantize_kernels LW_TIER_SYMBOL(lw_quantize_kernels) = {
    .name = "quantize_" LW_TIER_NAME, .range = range, .quantize = quantize};
