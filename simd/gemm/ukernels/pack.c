// Makes float panels, and upcasts rows.
#include "base/assert.h"
#include "simd/gemm/float.h"
#include "simd/vec/tile.h"

LW_INLINE const void *element(const lw_weights *matrix, size_t column, size_t k) {
  const ptrdiff_t index = (ptrdiff_t)column * matrix->n_stride + (ptrdiff_t)k * matrix->k_stride;
  return (const char *)matrix->data + index * (ptrdiff_t)lw_float_size(matrix->dtype);
}

// For a matrix whose columns lie side by side already.
static void pack_by_copying(const lw_weights *matrix, lw_dtype dtype, void *panel) {
  for (size_t k = 0; k < matrix->k; k++) {
    for (size_t column = 0; column < COLUMNS; column += LW_LANES) {
      vf32 x = vf32_zero();
      if (column < matrix->n)
        x = vf32_load_upto(matrix->dtype, element(matrix, column, k), 0, matrix->n - column);
      vf32_store_as(dtype, panel, k * COLUMNS + column, x);
    }
  }
}

// Packs a square of LW_LANES columns and elements of K, of a matrix whose K is contiguous.
LW_INLINE void pack_square(const lw_weights *matrix, lw_dtype from, size_t column, size_t k,
                           lw_dtype dtype, void *panel) {
  vf32 square[LW_LANES];
  LW_UNROLL
  for (int i = 0; i < LW_LANES; i++) {
    const bool inside = column + i < matrix->n;
    square[i] = inside ? vf32_load_as(from, element(matrix, column + i, k), 0) : vf32_zero();
  }
  vf32_transpose(square);
  LW_UNROLL
  for (int i = 0; i < LW_LANES; i++)
    vf32_store_as(dtype, panel, (k + i) * COLUMNS + column, square[i]);
}

static void pack_elements(const lw_weights *matrix, size_t column, size_t k, lw_dtype dtype,
                          void *panel) {
  const size_t end = LW_MIN(column + LW_LANES, matrix->n);
  for (; k < matrix->k; k++) {
    float x[LW_LANES] = {0};
    for (size_t i = column; i < end; i++) {
      if (matrix->dtype == LW_F32) // perhaps a pair of bf16, and aligned as one
        memcpy(&x[i - column], element(matrix, i, k), sizeof *x);
      else
        x[i - column] = lw_load_f32(element(matrix, i, k), matrix->dtype, 0);
    }
    vf32_store_as(dtype, panel, k * COLUMNS + column, vf32_load(x));
  }
}

static void pack(const lw_weights *shared, lw_dtype dtype, void *panel) {
  LW_ASSERT(shared->n <= COLUMNS);
  LW_ASSERT(lw_computes_in_f32(shared->dtype) && (dtype == LW_F32 || dtype == shared->dtype));
  const lw_weights matrix = *shared;
  if (matrix.n_stride == 1 && matrix.k_stride != 1) {
    pack_by_copying(&matrix, dtype, panel);
    return;
  }
  for (size_t column = 0; column < COLUMNS; column += LW_LANES) {
    size_t k = 0;
    for (; matrix.k_stride == 1 && k + LW_LANES <= matrix.k; k += LW_LANES) {
      if (matrix.dtype == LW_F32)
        pack_square(&matrix, LW_F32, column, k, LW_F32, panel);
      else
        pack_square(&matrix, matrix.dtype, column, k, dtype, panel);
    }
    pack_elements(&matrix, column, k, dtype, panel);
  }
}

LW_INLINE void upcast_row(const void *from, lw_dtype dtype, float *to, size_t count) {
  size_t i = 0;
#ifdef LW_ISA_NEON
  // Whole vectors of 16-bit numbers, of which either half is upcast where it lies.
  for (; dtype != LW_F32 && i + 8 * LW_LANES <= count; i += 8 * LW_LANES) {
    uint16x8_t x[4];
    LW_UNROLL
    for (int v = 0; v < 4; v++) x[v] = vld1q_u16((const uint16_t *)from + i + 8 * v);
    LW_UNROLL
    for (int v = 0; v < 4; v++) {
      const vu16 low = vget_low_u16(x[v]);
      const vf32 high = dtype == LW_F16 ? vcvt_high_f32_f16(vreinterpretq_f16_u16(x[v]))
                                        : vreinterpretq_f32_u32(vshll_high_n_u16(x[v], 16));
      vf32_store(to + i + 8 * v, dtype == LW_F16 ? vf32_from_f16(low) : vf32_from_bf16(low));
      vf32_store(to + i + 8 * v + LW_LANES, high);
    }
  }
#endif
  for (; i + 2 * LW_LANES <= count; i += 2 * LW_LANES) {
    vf32_store(to + i, vf32_load_as(dtype, from, i));
    vf32_store(to + i + LW_LANES, vf32_load_as(dtype, from, i + LW_LANES));
  }
  for (; i < count; i += LW_LANES)
    vf32_store_upto(LW_F32, to, i, vf32_load_upto(dtype, from, i, count - i), count - i);
}

static void upcast(const void *from, lw_dtype dtype, ptrdiff_t from_stride, float *to,
                   size_t to_stride, size_t rows, size_t count) {
  for (size_t r = 0; r < rows; r++) {
    const char *row = (const char *)from + (ptrdiff_t)(r * lw_float_size(dtype)) * from_stride;
    if (dtype == LW_F32)
      upcast_row(row, LW_F32, to + r * to_stride, count);
    else if (dtype == LW_F16)
      upcast_row(row, LW_F16, to + r * to_stride, count);
    else
      upcast_row(row, LW_BF16, to + r * to_stride, count);
  }
}

LW_INLINE void round_row(lw_dtype dtype, const void *from, void *to, size_t count) {
  size_t i = 0;
  for (; i + LW_LANES <= count; i += LW_LANES)
    vf32_store_as(LW_BF16, to, i, vf32_load_as(dtype, from, i));
  if (i < count)
    vf32_store_upto(LW_BF16, to, i, vf32_load_upto(dtype, from, i, count - i), count - i);
}

static void to_bf16(const void *from, lw_dtype dtype, void *to, size_t count) {
  LW_ASSERT(dtype == LW_F32 || dtype == LW_F16);
  if (dtype == LW_F32)
    round_row(LW_F32, from, to, count);
  else
    round_row(LW_F16, from, to, count);
}

const lw_pack_kernels LW_TIER_SYMBOL(lw_pack_kernels) = {"pack_" LW_TIER_NAME, pack, upcast,
                                                         to_bf16};
