#include "base/assert.h"
#include "simd/elementwise/elementwise.h"
#include "simd/vec/pairs.h"

LW_INLINE vf32 load_any(lw_dtype dtype, const void *row, size_t i) {
  if (lw_computes_in_f32(dtype)) return vf32_load_as(dtype, row, i);
  if (dtype == LW_I8) return vf32_from_i32(vi32_load_i8((const int8_t *)row + i));
  const vi32 bytes = vi32_load_u8((const uint8_t *)row + i);
  return vf32_from_i32(dtype == LW_BOOL ? vi32_min(bytes, vi32_set(1)) : bytes);
}

LW_INLINE float load_one(lw_dtype dtype, const void *row, ptrdiff_t i) {
  if (dtype == LW_F16) return vf32_first(vf32_load_upto(dtype, lw_float_at(dtype, row, i), 0, 1));
  if (lw_computes_in_f32(dtype)) return lw_load_f32(row, dtype, i);
  if (dtype == LW_I8) return ((const int8_t *)row)[i];
  const uint8_t byte = ((const uint8_t *)row)[i];
  return (float)(dtype == LW_BOOL ? byte != 0 : byte);
}

LW_INLINE void upcast_row(lw_dtype dtype, const void *row, ptrdiff_t stride, size_t count,
                          float *to) {
  size_t i = 0;
  if (stride == 0) {
    const vf32 repeated = vf32_set(load_one(dtype, row, 0));
    for (; i < count; i += LW_LANES) vf32_store(to + i, repeated);
  } else if (stride == 1 && count >= LW_LANES) {
    for (; i < count - LW_LANES; i += LW_LANES) vf32_store(to + i, load_any(dtype, row, i));
    vf32_store(to + count - LW_LANES, load_any(dtype, row, count - LW_LANES));
  } else {
    // One part of complex numbers. The last is left out, since nothing need follow it.
    for (; dtype == LW_F32 && stride == 2 && i + LW_LANES < count; i += LW_LANES)
      vf32_store(to + i, vf32_evens(vf32_load_as(dtype, row, 2 * i),
                                    vf32_load_as(dtype, row, 2 * i + LW_LANES)));
    for (; i < count; i++) to[i] = load_one(dtype, row, (ptrdiff_t)i * stride);
  }
}

LW_INLINE void upcast_as(lw_dtype dtype, lw_slice2d from, float *to) {
  for (size_t r = 0; r < from.rows; r++) {
    const char *row =
        (const char *)from.data + (ptrdiff_t)(r * lw_dtype_size(dtype)) * from.row_stride;
    upcast_row(dtype, row, from.column_stride, from.columns, to + r * from.columns);
  }
}

static void upcast(const lw_slice2d *from, float *to) {
  LW_ASSERT(lw_computes_in_f32(from->dtype) || from->dtype == LW_I8 || from->dtype == LW_U8 ||
            from->dtype == LW_BOOL);
  if (lw_computes_in_f32(from->dtype)) LW_WITH_DTYPE(from->dtype, upcast_as, *from, to);
  if (from->dtype == LW_I8) upcast_as(LW_I8, *from, to);
  if (from->dtype == LW_U8) upcast_as(LW_U8, *from, to);
  if (from->dtype == LW_BOOL) upcast_as(LW_BOOL, *from, to);
}

LW_INLINE void downcast_as(lw_dtype dtype, const float *from, void *to, size_t count) {
  size_t i = 0;
#pragma GCC unroll 2
  for (; i + LW_LANES <= count; i += LW_LANES) vf32_store_as(dtype, to, i, vf32_load(from + i));
  if (i < count) vf32_store_upto(dtype, to, i, vf32_load_part(from + i, count - i), count - i);
}

static void downcast_truths(const float *restrict from, uint8_t *restrict to, size_t count) {
  for (size_t i = 0; i < count; i++) to[i] = from[i] != 0;
}

static void downcast(lw_dtype dtype, const float *from, void *to, size_t count) {
  LW_ASSERT(lw_computes_in_f32(dtype) || dtype == LW_BOOL);
  if (dtype == LW_BOOL) {
    downcast_truths(from, to, count);
  } else {
    LW_WITH_DTYPE(dtype, downcast_as, from, to, count);
  }
}

const lw_cast_kernels LW_TIER_SYMBOL(lw_cast_kernels) = {
    .name = "cast_" LW_TIER_NAME, .upcast = upcast, .downcast = downcast};
