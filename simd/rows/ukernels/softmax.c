#include "base/assert.h"
#include "simd/rows/rows.h"
#include "simd/vec/math.h"

enum { SUMMED_IN_F32 = 1024 }; // elements; longer rows add such blocks in float64

// It may miss a NaN, which then reaches the total instead.
LW_INLINE vf32 find_maximum(lw_dtype dtype, const void *x, size_t width) {
  const vf32 lowest = vf32_set(-INFINITY);
  vf32 highest[4] = {lowest, lowest, lowest, lowest};
  size_t i = 0;
  for (; i + 4 * LW_LANES <= width; i += 4 * LW_LANES) {
    LW_UNROLL
    for (int j = 0; j < 4; j++)
      highest[j] = vf32_max_fast(highest[j], vf32_load_as(dtype, x, i + j * LW_LANES));
  }
  vf32 all =
      vf32_max_fast(vf32_max_fast(highest[0], highest[1]), vf32_max_fast(highest[2], highest[3]));
  for (; i < width; i += LW_LANES)
    all = vf32_max_fast(all,
                        vf32_keep_first(vf32_load_upto(dtype, x, i, width - i), width - i, lowest));
  return vf32_set(vf32_reduce_max(all));
}

// Keeps the exponentials in `kept` unless that is NULL.
LW_INLINE float add_exponentials(lw_dtype dtype, const void *x, size_t width, vf32 maximum,
                                 float *kept, const void *next) {
  double total = 0;
  for (size_t i = 0; i < width;) {
    const size_t end = LW_MIN(width, i + SUMMED_IN_F32);
    vf32 sum = vf32_zero();
    for (; i + LW_LANES <= end; i += LW_LANES) {
      __builtin_prefetch(lw_float_at(dtype, next, i));
      const vf32 e = vf32_exp_bounded(vf32_sub(vf32_load_as(dtype, x, i), maximum));
      if (kept) vf32_store(kept + i, e);
      sum = vf32_add(sum, e);
    }
    if (i < end) {
      const vf32 e = vf32_exp_bounded(vf32_sub(vf32_load_upto(dtype, x, i, end - i), maximum));
      if (kept) vf32_store_part(kept + i, e, end - i);
      sum = vf32_add(sum, vf32_keep_first(e, end - i, vf32_zero()));
      i = end;
    }
    total += vf32_reduce_add(sum);
  }
  return (float)total;
}

LW_INLINE void softmax_as(lw_dtype dtype, const lw_softmax *job) {
  const size_t width = job->width;
  for (size_t row = 0; row < job->rows; row++) {
    const void *x = lw_row(job->x, dtype, row),
               *next = lw_row(job->x, dtype, LW_MIN(row + 1, job->rows - 1));
    void *out = lw_row(job->out, dtype, row);
    const vf32 maximum = find_maximum(dtype, x, width);
    if (job->log) {
      const vf32 log_total =
          vf32_log(vf32_set(add_exponentials(dtype, x, width, maximum, NULL, next)));
      for (size_t i = 0; i < width; i += LW_LANES) {
        const vf32 centered = vf32_sub(vf32_load_upto(dtype, x, i, width - i), maximum);
        vf32_store_upto(dtype, out, i, vf32_sub(centered, log_total), width - i);
      }
    } else {
      float *kept = dtype == LW_F32 ? out : job->scratch;
      const vf32 scale = vf32_set(1.0f / add_exponentials(dtype, x, width, maximum, kept, next));
      for (size_t i = 0; i < width; i += LW_LANES) {
        vf32_store_upto(dtype, out, i, vf32_mul(vf32_load_upto(LW_F32, kept, i, width - i), scale),
                        width - i);
      }
    }
  }
}

static void softmax(const lw_softmax *job) {
  LW_ASSERT(lw_computes_in_f32(job->dtype));
  LW_ASSERT(job->dtype == LW_F32 || job->scratch);
  LW_WITH_DTYPE(job->dtype, softmax_as, job);
}

enum { STRIP = 4, SUMMED_ROWS = 32 }; // vectors, and the rows that make a partial sum
_Static_assert(STRIP *LW_LANES <= LW_SOFTMAX_STRIP, "a strip must fit the scratch");

// The strip is copied as it is first read, since its rows may all fall in one set of the cache.
LW_INLINE void softmax_strip(lw_dtype dtype, bool log, const lw_column_softmax *job, size_t column,
                             int vectors, size_t lanes) {
  const size_t rows = job->rows, width = (size_t)vectors * LW_LANES;
  const size_t bytes = width * lw_float_size(dtype), offset = column * lw_float_size(dtype);
  const lw_rows x = job->x, out = job->out;
  float *kept = job->scratch;
  vf32 highest[STRIP], totals[STRIP];
  LW_UNROLL
  for (int j = 0; j < vectors; j++) highest[j] = vf32_set(-INFINITY), totals[j] = vf32_zero();
  for (size_t r = 0; r < rows; r++) {
    LW_UNROLL
    for (int j = 0; j < vectors; j++) {
      const vf32 value = vf32_load_upto(dtype, lw_row(x, dtype, r), column + j * LW_LANES, lanes);
      vf32_store(kept + r * width + j * LW_LANES, value);
      highest[j] = vf32_max_fast(highest[j], value);
    }
  }
  for (size_t r = 0; r < rows;) {
    vf32 sums[STRIP];
    LW_UNROLL
    for (int j = 0; j < vectors; j++) sums[j] = vf32_zero();
    for (const size_t end = LW_MIN(rows, r + SUMMED_ROWS); r < end; r++) {
      // There are more streams than a CPU follows by itself.
      for (size_t at = offset; at < offset + bytes; at += 64) {
        __builtin_prefetch((const void *)((uintptr_t)lw_row(x, dtype, r) + at + bytes), 0, 2);
        __builtin_prefetch((const void *)((uintptr_t)lw_row(out, dtype, r) + at), 1, 2);
      }
      LW_UNROLL
      for (int j = 0; j < vectors; j++) {
        float *at = kept + r * width + j * LW_LANES;
        const vf32 centered = vf32_sub(vf32_load(at), highest[j]), e = vf32_exp_bounded(centered);
        vf32_store(at, log ? centered : e);
        sums[j] = vf32_add(sums[j], e);
      }
    }
    LW_UNROLL
    for (int j = 0; j < vectors; j++) totals[j] = vf32_add(totals[j], sums[j]);
  }
  LW_UNROLL
  for (int j = 0; j < vectors; j++)
    totals[j] = log ? vf32_log(totals[j]) : vf32_div(vf32_set(1.0f), totals[j]);
  for (size_t r = 0; r < rows; r++) {
    LW_UNROLL
    for (int j = 0; j < vectors; j++) {
      const vf32 value = vf32_load(kept + r * width + j * LW_LANES);
      vf32_store_upto(dtype, lw_row(out, dtype, r), column + j * LW_LANES,
                      log ? vf32_sub(value, totals[j]) : vf32_mul(value, totals[j]), lanes);
    }
  }
}

LW_INLINE void softmax_columns_as(lw_dtype dtype, bool log, const lw_column_softmax *job) {
  size_t column = 0;
  for (; column + STRIP * LW_LANES <= job->columns; column += STRIP * LW_LANES)
    softmax_strip(dtype, log, job, column, STRIP, LW_LANES);
  for (; column < job->columns; column += LW_LANES)
    softmax_strip(dtype, log, job, column, 1, job->columns - column);
}

static void softmax_columns(const lw_column_softmax *job) {
  LW_ASSERT(lw_computes_in_f32(job->dtype) && job->scratch);
  if (job->log)
    LW_WITH_DTYPE(job->dtype, softmax_columns_as, true, job);
  else
    LW_WITH_DTYPE(job->dtype, softmax_columns_as, false, job);
}

const lw_softmax_kernels LW_TIER_SYMBOL(lw_softmax_kernels) = {
    .name = "softmax_" LW_TIER_NAME, .softmax = softmax, .softmax_columns = softmax_columns};
