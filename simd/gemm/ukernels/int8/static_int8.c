// Exact products of int8 codes, and the conversions around them.
#include "simd/gemm/static_int8.h"
#include "base/assert.h"

#include "simd/gemm/ukernels/int8/panel.h"

// The vocabulary stores plain bytes for int4 weights, whose operands are never wider.
LW_INLINE void store_codes(void *to, const vi32 *codes) { dot_store_input(LW_I4, to, codes); }

static int32_t store_row(const int8_t *codes, size_t steps, void *row, size_t step_bytes) {
  vi32 total = vi32_set(0);
  size_t step = 0;
#ifdef LW_ISA_AVX512
  for (; step + VECTOR_BYTES / LW_QBLOCK <= steps; step += VECTOR_BYTES / LW_QBLOCK) {
    total = _mm512_dpbusd_epi32(total, bytes_set(1), bytes_load(codes + step * LW_QBLOCK));
    LW_UNROLL
    for (size_t i = 0; i < VECTOR_BYTES / LW_QBLOCK; i++)
      memcpy((char *)row + (step + i) * step_bytes, codes + (step + i) * LW_QBLOCK, LW_QBLOCK);
  }
#endif
  for (; step < steps; step++) {
    vi32 wide[QBLOCK_VECTORS];
    LW_UNROLL
    for (size_t i = 0; i < QBLOCK_VECTORS; i++) {
      wide[i] = vi32_load_i8(codes + step * LW_QBLOCK + i * LW_LANES);
      total = vi32_add(total, wide[i]);
    }
    dot_store_input(LW_I8, (char *)row + step * step_bytes, wide);
  }
  return dot_start(LW_I8, -dot_bias(LW_I8) * vi32_reduce_add(total));
}

LW_INLINE void multiply_rows(int rows, const lw_static_tile *tile) {
  const int parts = (int)dot_element_size(LW_I8);
  const size_t row_bytes = LW_QBLOCK * dot_element_size(LW_I8);
  const uint8_t *input = tile->input, *panel = tile->panel;
  uintptr_t prefetch = tile->prefetch;
  dot_sum acc[DOT_MR][VECTORS];
  LW_UNROLL
  for (int row = 0; row < rows; row++) acc[row][0] = acc[row][1] = dot_begin(tile->starts[row]);
  for (size_t steps = tile->steps; steps > 0; steps--) {
    __builtin_prefetch((const void *)prefetch, 0, 2);
    LW_UNROLL
    for (int slice = 0; slice < LW_QUADS * parts; slice++) {
      vi32 weights[VECTORS];
      LW_UNROLL
      for (int v = 0; v < VECTORS; v++)
        weights[v] = dot_slice(LW_I8, load_plane(panel, slice / parts, v), slice % parts);
      LW_UNROLL
      for (int row = 0; row < rows; row++) {
        LW_UNROLL
        for (int v = 0; v < VECTORS; v++)
          acc[row][v] = dot_add(LW_I8, acc[row][v], weights[v], input + row * row_bytes, slice);
      }
      // Loading a quad again for its second part is cheaper than the register to keep it in.
      if (parts > 1) __asm__("" : "+r"(panel));
    }
    panel += WIDTH * LW_QBLOCK;
    input += rows * row_bytes;
    prefetch += LINE;
  }
  LW_UNROLL
  for (int row = 0; row < rows; row++) {
    LW_UNROLL
    for (int v = 0; v < VECTORS; v++)
      vi32_store(tile->acc + row * LW_SUM_STRIP + v * LW_LANES, dot_end(LW_I8, acc[row][v]));
  }
}

// Widening weights in the loop takes a register that 16 cannot spare.
enum { TILE_ROWS = DOT_MR - (LW_VECTOR_REGISTERS == 16) };

_Static_assert((int)TILE_ROWS <= LW_MAX_STATIC_ROWS, "the driver lists a tile's rows");

static void multiply(const lw_static_tile *tile) {
  LW_ASSERT(tile->rows >= 1 && tile->rows <= LW_MAX_STATIC_ROWS && tile->steps >= 1);
#define MULTIPLY(count)                                                                            \
  if ((count) <= TILE_ROWS && tile->rows == (count)) multiply_rows(LW_MIN(count, TILE_ROWS), tile)
  MULTIPLY(1);
  MULTIPLY(2);
  MULTIPLY(3);
  MULTIPLY(4);
  MULTIPLY(5);
  MULTIPLY(6);
  MULTIPLY(7);
  MULTIPLY(8);
  MULTIPLY(9);
  MULTIPLY(10);
  MULTIPLY(11);
  MULTIPLY(12);
#undef MULTIPLY
}

static void multiply_depthwise(const int8_t *const *taps, size_t tap_count, const int8_t *weights,
                               size_t stride, size_t first, size_t count, int32_t *acc) {
  size_t c = 0;
  for (; c + LW_QBLOCK <= count; c += LW_QBLOCK) {
    vi32 totals[QBLOCK_VECTORS];
    LW_UNROLL
    for (size_t i = 0; i < QBLOCK_VECTORS; i++) totals[i] = vi32_set(0);
    for (size_t t = 0; t < tap_count; t++) {
      LW_UNROLL
      for (size_t i = 0; i < QBLOCK_VECTORS; i++) {
        const size_t at = first + c + i * LW_LANES;
        totals[i] = vi32_add(totals[i], vi32_mul(vi32_load_i8(taps[t] + at),
                                                 vi32_load_i8(weights + t * stride + at)));
      }
    }
    LW_UNROLL
    for (size_t i = 0; i < QBLOCK_VECTORS; i++) vi32_store(acc + c + i * LW_LANES, totals[i]);
  }
  for (; c < lw_round_up(count, LW_QBLOCK); c++) {
    acc[c] = 0;
    for (size_t t = 0; c < count && t < tap_count; t++)
      acc[c] += taps[t][first + c] * weights[t * stride + first + c];
  }
}

LW_INLINE vf32 load_vector(lw_dtype dtype, const void *data, size_t index) {
  if (dtype == LW_F32) return vf32_load((const float *)data + index);
  return vf32_from_i32(vi32_load_i8((const int8_t *)data + index));
}

// Stores a step, rounding it if `dtype` is int8.
LW_INLINE void store_step(lw_dtype dtype, void *to, const vf32 *y) {
  vi32 codes[QBLOCK_VECTORS];
  LW_UNROLL
  for (size_t i = 0; i < QBLOCK_VECTORS; i++) {
    if (dtype == LW_F32) vf32_store((float *)to + i * LW_LANES, y[i]);
    codes[i] = vi32_round(y[i]);
  }
  if (dtype == LW_I8) store_codes(to, codes);
}

typedef enum residual_kind { NO_RESIDUAL, RESIDUAL, RESIDUAL_WITH_ZEROS } residual_kind;

// One step of columns, from `column` on, of every row. The pointers are to that column.
LW_INLINE void finish_step(const lw_requantization *e, const lw_static_patch *patch, size_t column,
                           residual_kind kind, const void *residual, void *output, size_t stride) {
  const lw_dtype residual_dtype = e->residual_dtype, dtype = e->dtype;
  const bool rounds = e->rounds;
  const vf32 low = vf32_set(e->low), high = vf32_set(e->high);
  const vf32 gain = vf32_set(e->gain), residual_gain = vf32_set(e->residual_gain);
  const vf32 zero = vf32_set(e->zero), residual_zero = vf32_set(e->residual_zero);
  const vf32 shift = vf32_set(e->shift);
  const vf32 last_low = vf32_set(e->last_low), last_high = vf32_set(e->last_high);
  const lw_static_patch p = *patch;
  vi32 offsets[QBLOCK_VECTORS];
  vf32 gains[QBLOCK_VECTORS], shifts[QBLOCK_VECTORS];
  LW_UNROLL
  for (size_t i = 0; i < QBLOCK_VECTORS; i++) {
    offsets[i] = vi32_load(p.offsets + column + i * LW_LANES);
    gains[i] = vf32_load(p.gains + column + i * LW_LANES);
    shifts[i] = vf32_load(p.shifts + column + i * LW_LANES);
  }
  for (size_t row = 0; row < p.rows; row++) {
    vf32 y[QBLOCK_VECTORS];
    LW_UNROLL
    for (size_t i = 0; i < QBLOCK_VECTORS; i++) {
      const size_t c = column + i * LW_LANES;
      const vi32 sum = vi32_add(vi32_load(p.acc + row * LW_SUM_STRIP + c), offsets[i]);
      y[i] = vf32_fma(vf32_from_i32(sum), gains[i], shifts[i]);
      y[i] = vf32_clamp(y[i], low, high);
      if (kind == NO_RESIDUAL) continue;
      vf32 other = load_vector(residual_dtype, residual, row * stride + i * LW_LANES);
      if (rounds) y[i] = vf32_round(y[i]);
      if (kind == RESIDUAL_WITH_ZEROS) {
        y[i] = vf32_sub(y[i], zero);
        other = vf32_sub(other, residual_zero);
      }
      y[i] = vf32_fma(y[i], gain, vf32_fma(other, residual_gain, shift));
      y[i] = vf32_clamp(y[i], last_low, last_high);
    }
    if (dtype == LW_I8)
      store_step(LW_I8, (int8_t *)output + row * stride, y);
    else
      store_step(LW_F32, (float *)output + row * stride, y);
  }
}

// The last few columns go through buffers, a row at a time.
static void finish_tail(const lw_requantization *requantization, const lw_static_patch *patch,
                        size_t column) {
  const size_t count = patch->columns - column;
  const size_t in = lw_dtype_size(requantization->residual_dtype),
               out = lw_dtype_size(requantization->dtype);
  float residual[LW_QBLOCK] = {0}, output[LW_QBLOCK];
  lw_static_patch one = *patch;
  one.rows = 1;
  for (size_t row = 0; row < patch->rows; row++, one.acc += LW_SUM_STRIP) {
    const size_t at = row * patch->stride + column;
    if (patch->residual) memcpy(residual, (const char *)patch->residual + at * in, count * in);
    finish_step(requantization, &one, column, patch->residual ? RESIDUAL_WITH_ZEROS : NO_RESIDUAL,
                residual, output, 0);
    memcpy((char *)patch->output + at * out, output, count * out);
  }
}

static void finish(const lw_requantization *requantization, const lw_static_patch *patch) {
  const bool has_zeros = requantization->zero != 0 || requantization->residual_zero != 0;
  size_t column = 0;
  for (; column + LW_QBLOCK <= patch->columns; column += LW_QBLOCK) {
    void *output = (char *)patch->output + column * lw_dtype_size(requantization->dtype);
    const size_t offset = column * lw_dtype_size(requantization->residual_dtype);
    if (!patch->residual)
      finish_step(requantization, patch, column, NO_RESIDUAL, NULL, output, patch->stride);
    else if (has_zeros)
      finish_step(requantization, patch, column, RESIDUAL_WITH_ZEROS,
                  (const char *)patch->residual + offset, output, patch->stride);
    else
      finish_step(requantization, patch, column, RESIDUAL, (const char *)patch->residual + offset,
                  output, patch->stride);
  }
  if (column < patch->columns) finish_tail(requantization, patch, column);
}

LW_INLINE vf32 quantize_vector(const lw_conversion *c, vf32 x) {
  x = vf32_mul(x, vf32_set(c->factor));
  // Truncating after adding just under a half rounds ties away from zero, and nothing else wrongly.
  x = c->ties_away ? vf32_trunc(vf32_add(x, vf32_xor(vf32_set(0x1.fffffep-2F), vf32_sign_bit(x))))
                   : vf32_round(x);
  x = vf32_clamp(vf32_add(x, vf32_set((float)c->zero)), vf32_set((float)c->min),
                 vf32_set((float)c->max));
  return vf32_select(vf32_is_nan(x), vf32_zero(), x);
}

LW_INLINE vf32 dequantize_vector(const lw_conversion *c, vf32 x) {
  x = vf32_mul(vf32_sub(x, vf32_set((float)c->zero)), vf32_set(c->factor));
  return c->divisor == 1 ? x : vf32_div(x, vf32_set(c->divisor));
}

LW_INLINE void convert_step(lw_dtype dtype, const lw_conversion *c, const void *from, void *to) {
  vf32 y[QBLOCK_VECTORS];
  LW_UNROLL
  for (size_t i = 0; i < QBLOCK_VECTORS; i++) {
    y[i] = dtype == LW_I8 ? quantize_vector(c, load_vector(LW_F32, from, i * LW_LANES))
                          : dequantize_vector(c, load_vector(LW_I8, from, i * LW_LANES));
  }
  store_step(dtype, to, y);
}

LW_INLINE void convert(lw_dtype dtype, lw_conversion c, const char *from, char *to, size_t count) {
  const size_t in = dtype == LW_I8 ? sizeof(float) : 1, out = dtype == LW_I8 ? 1 : sizeof(float);
  for (; count >= LW_QBLOCK; count -= LW_QBLOCK, from += LW_QBLOCK * in, to += LW_QBLOCK * out)
    convert_step(dtype, &c, from, to);
  if (count == 0) return;
  float input[LW_QBLOCK] = {0}, output[LW_QBLOCK];
  memcpy(input, from, count * in);
  convert_step(dtype, &c, input, output);
  memcpy(to, output, count * out);
}

static void quantize(const lw_conversion *conversion, const void *from, void *to, size_t count) {
  convert(LW_I8, *conversion, from, to, count);
}

static void dequantize(const lw_conversion *conversion, const void *from, void *to, size_t count) {
  convert(LW_F32, *conversion, from, to, count);
}

static lw_static_shape shape(void) {
  return (lw_static_shape){TILE_ROWS, WIDTH, dot_element_size(LW_I8), dot_bias(LW_I8)};
}

const lw_static_int8_kernels LW_TIER_SYMBOL(lw_static_int8_kernels) = {
    .name = "static_int8_" LW_TIER_NAME,
    .shape = shape,
    .store_row = store_row,
    .multiply = multiply,
    .multiply_depthwise = multiply_depthwise,
    .finish = finish,
    .quantize = quantize,
    .dequantize = dequantize,
};
