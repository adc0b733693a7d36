#include "simd/reduce.h"

#include "simd/vec_math.h"

enum { CHAINS = 4, ROW_BLOCK = 64 * LW_LANES * CHAINS, COLUMN_BLOCK = 32 };

// One pass over the elements. All but MAX and MIN work about a center: zero, or what an earlier
// pass found.
typedef enum fold { SUM, MAX, MIN, SQUARES, EXPONENTIALS, FIRST_MATCH } fold;

LW_INLINE float identity(fold kind) {
  if (kind == MIN || kind == FIRST_MATCH) return INFINITY;
  return kind == MAX ? -INFINITY : 0.0f;
}

LW_INLINE vmask matches(vf32 x, vf32 center) {
  return vmask_or(vf32_eq(x, center), vf32_is_nan(x));
}

LW_INLINE vf32 fold_in(fold kind, vf32 so_far, vf32 x, vf32 center, size_t position) {
  const vf32 deviation = vf32_sub(x, center);
  switch (kind) {
  case SUM:
    return vf32_add(so_far, deviation);
  case MAX:
    return vf32_max(x, so_far);
  case MIN:
    return vf32_min(x, so_far);
  case SQUARES:
    return vf32_fma(deviation, deviation, so_far);
  case EXPONENTIALS:
    return vf32_add(so_far, vf32_exp_bounded(deviation));
  default:
    return vf32_select(matches(x, center), vf32_min_fast(so_far, vf32_set((float)(int)position)),
                       so_far);
  }
}

LW_INLINE double combine(fold kind, double a, double b) {
  if (kind == MAX) return b > a || b != b ? b : a;
  return kind == MIN || kind == FIRST_MATCH ? (b < a || b != b ? b : a) : a + b;
}

LW_INLINE float fold_row_block(fold kind, lw_dtype dtype, const void *x, size_t i, size_t end,
                               vf32 center) {
  const fold outer = kind == MAX || kind == MIN ? kind : SUM;
  vf32 chains[CHAINS];
  LW_UNROLL
  for (int j = 0; j < CHAINS; j++) chains[j] = vf32_set(identity(kind));
  for (; i + CHAINS * LW_LANES <= end; i += CHAINS * LW_LANES) {
    LW_UNROLL
    for (int j = 0; j < CHAINS; j++)
      chains[j] = fold_in(kind, chains[j], vf32_load_as(dtype, x, i + j * LW_LANES), center, 0);
  }
  vf32 all = chains[0];
  LW_UNROLL
  for (int j = 1; j < CHAINS; j++) all = fold_in(outer, all, chains[j], vf32_zero(), 0);
  for (; i < end; i += LW_LANES)
    all = vf32_keep_first(fold_in(kind, all, vf32_load_upto(dtype, x, i, end - i), center, 0),
                          end - i, all);
  if (outer == SUM) return vf32_reduce_add(all);
  return kind == MAX ? vf32_reduce_max(all) : vf32_reduce_min(all);
}

// The run's length if nothing matches.
LW_INLINE size_t first_match(lw_dtype dtype, const void *x, size_t count, float center) {
  size_t i = 0;
  while (i + LW_LANES <= count && !vmask_any(matches(vf32_load_as(dtype, x, i), vf32_set(center))))
    i += LW_LANES;
  while (i < count && lw_load_f32(x, dtype, i) != center && !isnan(lw_load_f32(x, dtype, i))) i++;
  return i;
}

// Some results in the making. In rows, each one's elements lie `stride` after the last one's.
typedef struct batch {
  const lw_reduction *job;
  const void *x;
  bool in_rows;
  ptrdiff_t stride;
  size_t count;
  float centers[LW_MAX_REDUCED_COLUMNS];
  double totals[LW_MAX_REDUCED_COLUMNS];
} batch;

LW_INLINE void fold_rows(lw_dtype dtype, fold kind, batch *b, const void *x, size_t position) {
  const size_t width = b->job->run.count;
  for (size_t r = 0; r < b->count; r++) {
    const void *row = lw_float_at(dtype, x, (ptrdiff_t)r * b->stride);
    if (kind == FIRST_MATCH) {
      const size_t i = first_match(dtype, row, width, b->centers[r]);
      if (i < width) b->totals[r] = combine(kind, b->totals[r], (double)(position + i));
      continue;
    }
    for (size_t i = 0; i < width; i += ROW_BLOCK) {
      const float block = fold_row_block(kind, dtype, row, i, LW_MIN(width, i + ROW_BLOCK),
                                         vf32_set(b->centers[r]));
      b->totals[r] = combine(kind, b->totals[r], block);
    }
  }
}

LW_INLINE void fold_strip(lw_dtype dtype, fold kind, const batch *b, const void *x, size_t steps,
                          size_t column, int vectors, size_t lanes, float *block) {
  const ptrdiff_t stride = b->job->run.strides[0];
  vf32 chains[CHAINS];
  LW_UNROLL
  for (int j = 0; j < vectors; j++) chains[j] = vf32_set(identity(kind));
  for (size_t step = 0; step < steps; step++) {
    const void *row = lw_float_at(dtype, x, (ptrdiff_t)step * stride);
    LW_UNROLL
    for (int j = 0; j < vectors; j++) {
      const size_t at = column + j * LW_LANES;
      chains[j] = fold_in(kind, chains[j], vf32_load_upto(dtype, row, at, lanes),
                          vf32_load(b->centers + at), step);
    }
  }
  LW_UNROLL
  for (int j = 0; j < vectors; j++) vf32_store(block + column + j * LW_LANES, chains[j]);
}

LW_INLINE void fold_columns(lw_dtype dtype, fold kind, batch *b, const void *x, size_t position) {
  const size_t length = b->job->run.count, count = b->count;
  for (size_t i = 0; i < length; i += COLUMN_BLOCK) {
    const void *first = lw_float_at(dtype, x, (ptrdiff_t)i * b->job->run.strides[0]);
    const size_t steps = LW_MIN(length - i, COLUMN_BLOCK);
    float block[LW_MAX_REDUCED_COLUMNS];
    size_t c = 0;
    for (; c + CHAINS * LW_LANES <= count; c += CHAINS * LW_LANES)
      fold_strip(dtype, kind, b, first, steps, c, CHAINS, LW_LANES, block);
    for (; c < count; c += LW_LANES)
      fold_strip(dtype, kind, b, first, steps, c, 1, count - c, block);
    const double start = kind == FIRST_MATCH ? (double)(position + i) : -0.0;
    for (c = 0; c < count; c++) b->totals[c] = combine(kind, b->totals[c], start + block[c]);
  }
}

LW_INLINE void fold_as(lw_dtype dtype, fold kind, batch *b) {
  const lw_loops *nest = &b->job->nest;
  for (size_t i = 0; i < b->count; i++) b->totals[i] = identity(kind);
  lw_cursor cursor;
  lw_cursor_seek(&cursor, nest, 0);
  for (size_t run = 0, runs = lw_loops_count(nest); run < runs;
       run++, lw_cursor_next(&cursor, nest)) {
    const void *x = lw_float_at(dtype, b->x, cursor.offsets[0]);
    if (b->in_rows) {
      fold_rows(dtype, kind, b, x, run * b->job->run.count);
    } else {
      fold_columns(dtype, kind, b, x, run * b->job->run.count);
    }
  }
}

static void fold_batch(fold kind, batch *b) {
  const lw_dtype dtype = b->job->dtype;
  if (kind == SUM) LW_WITH_DTYPE(dtype, fold_as, SUM, b);
  if (kind == MAX) LW_WITH_DTYPE(dtype, fold_as, MAX, b);
  if (kind == MIN) LW_WITH_DTYPE(dtype, fold_as, MIN, b);
  if (kind == SQUARES) LW_WITH_DTYPE(dtype, fold_as, SQUARES, b);
  if (kind == EXPONENTIALS) LW_WITH_DTYPE(dtype, fold_as, EXPONENTIALS, b);
  if (kind == FIRST_MATCH) LW_WITH_DTYPE(dtype, fold_as, FIRST_MATCH, b);
}

static void fold_about_totals(fold kind, batch *b) {
  for (size_t i = 0; i < b->count; i++) b->centers[i] = (float)b->totals[i];
  fold_batch(kind, b);
}

static void divide_totals(batch *b, double divisor) {
  for (size_t i = 0; i < b->count; i++) b->totals[i] /= divisor;
}

static bool is_narrow(double mean, double variance) { return mean * mean > 1e4 * variance; }

static void find_variances(batch *b, double elements) {
  fold_about_totals(SQUARES, b);
  bool center_matters = false;
  for (size_t i = 0; i < b->count; i++)
    center_matters |= is_narrow(b->centers[i], b->totals[i] / elements);
  if (center_matters) {
    // Beside so small a spread the mean's own rounding shows, so its square is taken off.
    double squares[LW_MAX_REDUCED_COLUMNS];
    memcpy(squares, b->totals, b->count * sizeof *squares);
    fold_batch(SUM, b);
    for (size_t i = 0; i < b->count; i++) {
      const bool matters = is_narrow(b->centers[i], squares[i] / elements);
      b->totals[i] =
          matters ? fmax(0, squares[i] - b->totals[i] * b->totals[i] / elements) : squares[i];
    }
  }
  divide_totals(b, fmax(0, elements - b->job->correction));
}

static void find_logsumexps(batch *b) {
  fold_about_totals(EXPONENTIALS, b);
  for (size_t i = 0; i < b->count; i++)
    b->totals[i] = b->centers[i] + (isfinite(b->centers[i]) ? log(b->totals[i]) : 0);
}

LW_INLINE void store_totals(lw_dtype dtype, batch *b, void *out) {
  for (size_t i = 0; i < b->count; i++) b->centers[i] = (float)b->totals[i];
  for (size_t i = 0; i < b->count; i += LW_LANES)
    vf32_store_upto(dtype, out, i, vf32_load(b->centers + i), b->count - i);
}

static bool gives_positions(lw_reduce fn) {
  return fn == LW_REDUCE_ARGMAX || fn == LW_REDUCE_ARGMIN;
}

static fold first_fold(lw_reduce fn) {
  if (fn == LW_REDUCE_MAX || fn == LW_REDUCE_ARGMAX || fn == LW_REDUCE_LOGSUMEXP) return MAX;
  return fn == LW_REDUCE_MIN || fn == LW_REDUCE_ARGMIN ? MIN : SUM;
}

static void reduce_batch(const lw_reduction *job, const void *x, bool in_rows, ptrdiff_t stride,
                         size_t count, void *out) {
  batch b;
  b.job = job;
  b.x = x;
  b.in_rows = in_rows;
  b.stride = stride;
  b.count = count;
  memset(b.centers, 0, lw_round_up(count, LW_LANES) * sizeof(float));
  const double elements = (double)(lw_loops_count(&job->nest) * job->run.count);
  fold_batch(first_fold(job->fn), &b);
  if (job->fn == LW_REDUCE_MEAN || job->fn == LW_REDUCE_VARIANCE) divide_totals(&b, elements);
  if (job->fn == LW_REDUCE_VARIANCE) find_variances(&b, elements);
  if (job->fn == LW_REDUCE_LOGSUMEXP) find_logsumexps(&b);
  if (gives_positions(job->fn)) {
    fold_about_totals(FIRST_MATCH, &b);
    for (size_t i = 0; i < count; i++)
      ((int64_t *)out)[i] = b.totals[i] < elements ? (int64_t)b.totals[i] : 0;
  } else {
    LW_WITH_DTYPE(job->dtype, store_totals, &b, out);
  }
}

// In batches small enough that a second pass finds them in the cache.
static void reduce_rows(const lw_reduction *job, const void *x, ptrdiff_t stride, size_t count,
                        void *out) {
  const size_t most = LW_MIN(LW_MAX_REDUCED_COLUMNS, 1 + 4096 / (job->run.count + 1));
  const size_t result_bytes =
      gives_positions(job->fn) ? sizeof(int64_t) : lw_float_size(job->dtype);
  for (size_t i = 0; i < count; i += most) {
    reduce_batch(job, lw_float_at(job->dtype, x, (ptrdiff_t)i * stride), true, stride,
                 LW_MIN(most, count - i), (char *)out + i * result_bytes);
  }
}

static void reduce_columns(const lw_reduction *job, const void *x, size_t count, void *out) {
  reduce_batch(job, x, false, 0, count, out);
}

const lw_reduce_kernels LW_ISA_SYMBOL(lw_reduce_kernels) = {
    .name = "reduce_" LW_ISA_NAME, .reduce_rows = reduce_rows, .reduce_columns = reduce_columns};
