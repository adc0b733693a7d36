#include "simd/reduce/reduce.h"
#include "base/assert.h"
#include "base/prefetch.h"

#include "simd/convert/move.h"
#include "simd/elementwise/elementwise.h"
#include "simd/vec/math.h"

enum { CHAINS = 4, STRIP = CHAINS * LW_LANES, ROW_BLOCK = 32 * STRIP, COLUMN_BLOCK = 32 };
enum { SHORT_ROW = 8 }; // up to which rows are turned into columns

// One pass over the elements. All but PRODUCT, MAX, MIN and ROUNDED_SQUARES work about a center:
// zero, or what an earlier pass found.
typedef enum fold {
  SUM,
  PRODUCT,
  MAX,
  MIN,
  SQUARES,
  ROUNDED_SQUARES,
  EXPONENTIALS,
  FIRST_MATCH
} fold;

LW_INLINE float identity(fold kind) {
  if (kind == MIN || kind == FIRST_MATCH) return INFINITY;
  return kind == MAX ? -INFINITY : kind == PRODUCT ? 1.0f : 0.0f;
}

LW_INLINE vmask matches(vf32 x, vf32 center) {
  return vmask_or(vf32_eq(x, center), vf32_is_nan(x));
}

LW_INLINE vf32 fold_in(fold kind, vf32 so_far, vf32 x, vf32 center, size_t position) {
  const vf32 deviation = vf32_sub(x, center);
  switch (kind) {
  case SUM:
    return vf32_add(so_far, deviation);
  case PRODUCT:
    return vf32_mul(so_far, x);
  case MAX:
    return vf32_max(x, so_far);
  case MIN:
    return vf32_min(x, so_far);
  case SQUARES:
    return vf32_fma(deviation, deviation, so_far);
  case ROUNDED_SQUARES:
    return vf32_add(so_far, vf32_mul(x, x));
  case EXPONENTIALS:
    return vf32_add(so_far, vf32_exp_bounded(deviation));
  default:
    return vf32_select(matches(x, center), vf32_min_fast(so_far, vf32_set((float)(int)position)),
                       so_far);
  }
}

LW_INLINE double combine(fold kind, double a, double b) {
  if (kind == PRODUCT) return a * b;
  if (kind == MAX) return b > a || b != b ? b : a;
  return kind == MIN || kind == FIRST_MATCH ? (b < a || b != b ? b : a) : a + b;
}

LW_INLINE float product_of_lanes(vf32 x) {
  float lanes[LW_LANES], product = 1;
  vf32_store(lanes, vf32_mul(x, vf32_swap_neighbours(x)));
  for (int i = 0; i < LW_LANES; i += 2) product *= lanes[i];
  return product;
}

LW_INLINE void prefetch_vectors(lw_dtype dtype, const void *x, int vectors, size_t ahead) {
  const size_t bytes = (size_t)vectors * LW_LANES * lw_float_size(dtype);
  for (size_t byte = 0; ahead && byte < bytes; byte += LW_LINE_BYTES) lw_prefetch(x, ahead + byte);
}

LW_INLINE float fold_floats(lw_dtype dtype, fold kind, const void *x, size_t count, vf32 center,
                            size_t ahead) {
  const fold outer = kind == PRODUCT || kind == MAX || kind == MIN ? kind : SUM;
  vf32 chains[CHAINS];
  LW_UNROLL
  for (int j = 0; j < CHAINS; j++) chains[j] = vf32_set(identity(kind));
  size_t i = 0;
  for (; i + STRIP <= count; i += STRIP) {
    prefetch_vectors(dtype, lw_float_at(dtype, x, (ptrdiff_t)i), CHAINS, ahead);
    LW_UNROLL
    for (int j = 0; j < CHAINS; j++)
      chains[j] = fold_in(kind, chains[j], vf32_load_as(dtype, x, i + j * LW_LANES), center, 0);
  }
  vf32 all = chains[0];
  LW_UNROLL
  for (int j = 1; j < CHAINS; j++) all = fold_in(outer, all, chains[j], vf32_zero(), 0);
  for (; i + LW_LANES <= count; i += LW_LANES)
    all = fold_in(kind, all, vf32_load_as(dtype, x, i), center, 0);
  if (i < count)
    all = vf32_keep_first(fold_in(kind, all, vf32_load_upto(dtype, x, i, count - i), center, 0),
                          count - i, all);
  if (outer == SUM) return vf32_reduce_add(all);
  if (outer == PRODUCT) return product_of_lanes(all);
  return kind == MAX ? vf32_reduce_max(all) : vf32_reduce_min(all);
}

static float first_match(const float *x, size_t count, float center) {
  size_t i = 0;
  while (i + LW_LANES <= count && !vmask_any(matches(vf32_load(x + i), vf32_set(center))))
    i += LW_LANES;
  while (i < count && x[i] != center && !isnan(x[i])) i++;
  return i < count ? (float)i : INFINITY;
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
  float staged[LW_MAX(ROW_BLOCK, COLUMN_BLOCK *STRIP) + STRIP + LW_UPCAST_SLACK];
} batch;

static const float *upcast(batch *b, const void *x, size_t rows, size_t columns,
                           ptrdiff_t row_stride) {
  const bool adjacent = row_stride == (ptrdiff_t)columns;
  const lw_slice2d block = {
      b->job->dtype, x, adjacent ? 1 : rows, adjacent ? rows * columns : columns, row_stride, 1};
  LW_TIER_SYMBOL(lw_cast_kernels).upcast(&block, b->staged);
  return b->staged;
}

// A match's position within a block becomes one within the result. Adding -0 changes nothing.
LW_INLINE double block_offset(fold kind, size_t position) {
  return kind == FIRST_MATCH ? (double)position : -0.0;
}

LW_INLINE void fold_rows(fold kind, batch *b, const void *x, size_t position) {
  const lw_dtype dtype = b->job->dtype;
  const size_t width = b->job->run.count;
  for (size_t r = 0; r < b->count; r++) {
    for (size_t i = 0; i < width; i += ROW_BLOCK) {
      const size_t count = LW_MIN(width - i, ROW_BLOCK);
      const void *first = lw_float_at(dtype, x, (ptrdiff_t)r * b->stride + (ptrdiff_t)i);
      const float block = kind == FIRST_MATCH
                              ? first_match(dtype == LW_F32 ? first : upcast(b, first, 1, count, 0),
                                            count, b->centers[r])
                              : LW_WITH_DTYPE(dtype, fold_floats, kind, first, count,
                                              vf32_set(b->centers[r]), b->job->ahead);
      b->totals[r] = combine(kind, b->totals[r], block_offset(kind, position + i) + block);
    }
  }
}

LW_INLINE void fold_strip(lw_dtype dtype, fold kind, int vectors, const void *x, ptrdiff_t stride,
                          size_t rows, const float *centers, float *results, size_t ahead) {
  vf32 chains[CHAINS];
  LW_UNROLL
  for (int j = 0; j < vectors; j++) chains[j] = vf32_set(identity(kind));
  for (size_t r = 0; r < rows; r++) {
    const void *row = lw_float_at(dtype, x, (ptrdiff_t)r * stride);
    prefetch_vectors(dtype, row, vectors, ahead);
    LW_UNROLL
    for (int j = 0; j < vectors; j++)
      chains[j] = fold_in(kind, chains[j], vf32_load_as(dtype, row, j * LW_LANES),
                          vf32_load(centers + j * LW_LANES), r);
  }
  LW_UNROLL
  for (int j = 0; j < vectors; j++) vf32_store(results + j * LW_LANES, chains[j]);
}

// Columns that fill no vector are copied to where they can be read as if they did.
LW_INLINE void fold_columns(fold kind, batch *b, const void *x, size_t position) {
  const lw_dtype dtype = b->job->dtype;
  const size_t length = b->job->run.count, count = b->count;
  const ptrdiff_t stride = b->job->run.strides[0];
  const size_t ahead = stride == (ptrdiff_t)count ? b->job->ahead : 0; // if the rows adjoin
  for (size_t i = 0; i < length; i += COLUMN_BLOCK) {
    const size_t rows = LW_MIN(length - i, COLUMN_BLOCK);
    float block[LW_MAX_REDUCED_COLUMNS];
    for (size_t c = 0, columns; c < count; c += columns) {
      const void *first = lw_float_at(dtype, x, (ptrdiff_t)i * stride + (ptrdiff_t)c);
      columns = count - c >= STRIP ? STRIP : LW_MIN(count - c, LW_LANES);
      if (columns == STRIP) {
        LW_WITH_DTYPE(dtype, fold_strip, kind, CHAINS, first, stride, rows, b->centers + c,
                      block + c, ahead);
      } else if (dtype == LW_F32 && count - c >= STRIP / 2) {
        columns = STRIP / 2;
        fold_strip(LW_F32, kind, CHAINS / 2, first, stride, rows, b->centers + c, block + c, ahead);
      } else if (columns == LW_LANES) {
        LW_WITH_DTYPE(dtype, fold_strip, kind, 1, first, stride, rows, b->centers + c, block + c,
                      ahead);
      } else {
        fold_strip(LW_F32, kind, 1, upcast(b, first, rows, columns, stride), (ptrdiff_t)columns,
                   rows, b->centers + c, block + c, 0);
      }
    }
    for (size_t c = 0; c < count; c++)
      b->totals[c] = combine(kind, b->totals[c], block_offset(kind, position + i) + block[c]);
  }
}

LW_INLINE void fold_run(fold kind, batch *b, const void *x, size_t position) {
  if (b->in_rows) {
    fold_rows(kind, b, x, position);
  } else {
    fold_columns(kind, b, x, position);
  }
}

__attribute__((noinline)) static void fold_batch(fold kind, batch *b) {
  const lw_loops *nest = &b->job->nest;
  const size_t runs = lw_loops_count(nest);
  for (size_t i = 0; i < b->count; i++) b->totals[i] = identity(kind);
  lw_cursor cursor;
  lw_cursor_seek(&cursor, nest, 0);
  for (size_t run = 0; run < runs; run++, lw_cursor_next(&cursor, nest)) {
    const void *x = lw_float_at(b->job->dtype, b->x, cursor.offsets[0]);
    const size_t position = run * b->job->run.count;
    if (kind == SUM) fold_run(SUM, b, x, position);
    if (kind == PRODUCT) fold_run(PRODUCT, b, x, position);
    if (kind == MAX) fold_run(MAX, b, x, position);
    if (kind == MIN) fold_run(MIN, b, x, position);
    if (kind == SQUARES) fold_run(SQUARES, b, x, position);
    if (kind == ROUNDED_SQUARES) fold_run(ROUNDED_SQUARES, b, x, position);
    if (kind == EXPONENTIALS) fold_run(EXPONENTIALS, b, x, position);
    if (kind == FIRST_MATCH) fold_run(FIRST_MATCH, b, x, position);
  }
}

static void fold_about_totals(fold kind, batch *b) {
  for (size_t i = 0; i < b->count; i++) b->centers[i] = (float)b->totals[i];
  fold_batch(kind, b);
}

static void divide_totals(batch *b, double divisor) {
  for (size_t i = 0; i < b->count; i++) b->totals[i] /= divisor;
}

static bool is_narrow(double mean, double variance) { return mean * mean > 1e4 * variance; }

static void find_squared_deviations(batch *b, double elements) {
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
}

static void find_logsumexps(batch *b) {
  fold_about_totals(EXPONENTIALS, b);
  for (size_t i = 0; i < b->count; i++)
    b->totals[i] = b->centers[i] + (isfinite(b->centers[i]) ? log(b->totals[i]) : 0);
}

static fold first_fold(const lw_reduction *job) {
  const lw_reduce fn = job->fn;
  if (job->squares) return ROUNDED_SQUARES;
  if (fn == LW_REDUCE_PROD) return PRODUCT;
  if (fn == LW_REDUCE_MAX || fn == LW_REDUCE_ARGMAX || fn == LW_REDUCE_LOGSUMEXP) return MAX;
  return fn == LW_REDUCE_MIN || fn == LW_REDUCE_ARGMIN ? MIN : SUM;
}

static double element_count(const lw_reduction *job) {
  return (double)(lw_loops_count(&job->nest) * job->run.count);
}

static void start_batch(batch *b, const lw_reduction *job, const void *x, bool in_rows,
                        ptrdiff_t stride, size_t count) {
  LW_ASSERT(lw_computes_in_f32(job->dtype) && count <= LW_MAX_REDUCED_COLUMNS);
  LW_ASSERT(!in_rows || job->run.count <= 1 || job->run.strides[0] == 1);
  b->job = job;
  b->x = x;
  b->in_rows = in_rows;
  b->stride = stride;
  b->count = count;
  memset(b->centers, 0, lw_round_up(count, STRIP) * sizeof(float));
  fold_batch(first_fold(job), b);
  if (job->fn == LW_REDUCE_VARIANCE) divide_totals(b, element_count(job));
}

static bool has_second_pass(lw_reduce fn) {
  return fn == LW_REDUCE_VARIANCE || fn == LW_REDUCE_LOGSUMEXP || lw_gives_positions(fn);
}

static void second_pass(batch *b) {
  if (b->job->fn == LW_REDUCE_VARIANCE) find_squared_deviations(b, element_count(b->job));
  if (b->job->fn == LW_REDUCE_LOGSUMEXP) find_logsumexps(b);
  if (lw_gives_positions(b->job->fn)) fold_about_totals(FIRST_MATCH, b);
}

static lw_dtype result_dtype(const lw_reduction *job) { return job->upcasts ? LW_F32 : job->dtype; }

// The batch holds the job's results from `first` on.
static void finish_batch(batch *b, const lw_reduction *job, void *out, size_t first) {
  const lw_dtype dtype = result_dtype(job);
  const double elements = element_count(job);
  second_pass(b);
  if (job->fn == LW_REDUCE_MEAN) divide_totals(b, elements);
  if (job->fn == LW_REDUCE_VARIANCE) divide_totals(b, fmax(0, elements - job->correction));
  if (lw_gives_positions(job->fn)) {
    for (size_t i = 0; i < b->count; i++)
      ((int64_t *)out)[first + i] = b->totals[i] < elements ? (int64_t)b->totals[i] : 0;
  } else {
    for (size_t i = 0; i < b->count; i++) b->staged[i] = (float)b->totals[i];
    LW_TIER_SYMBOL(lw_cast_kernels)
        .downcast(dtype, b->staged, lw_float_at(dtype, out, (ptrdiff_t)first), b->count);
  }
  if (job->means)
    LW_TIER_SYMBOL(lw_cast_kernels)
        .downcast(dtype, b->centers, lw_float_at(dtype, job->means, (ptrdiff_t)first), b->count);
}

LW_INLINE void fold_turned_rows(fold kind, const float *columns, size_t width, size_t count,
                                lw_dtype dtype, void *out) {
  for (size_t i = 0; i < count; i += LW_LANES) {
    vf32 all = vf32_set(identity(kind));
    for (size_t j = 0; j < width; j++)
      all = fold_in(kind, all, vf32_load_upto(LW_F32, columns, j * count + i, count - i),
                    vf32_zero(), 0);
    vf32_store_upto(dtype, out, i, all, count - i);
  }
}

// For results that one fold gives. Totals in float64 would cost more than that fold.
static void reduce_turned_rows(const lw_reduction *job, const float *columns, size_t count,
                               void *out, size_t first) {
  const lw_dtype dtype = result_dtype(job);
  const fold kind = first_fold(job);
  const size_t width = job->run.count;
  out = lw_float_at(dtype, out, (ptrdiff_t)first);
  if (kind == SUM) fold_turned_rows(SUM, columns, width, count, dtype, out);
  if (kind == PRODUCT) fold_turned_rows(PRODUCT, columns, width, count, dtype, out);
  if (kind == MAX) fold_turned_rows(MAX, columns, width, count, dtype, out);
  if (kind == MIN) fold_turned_rows(MIN, columns, width, count, dtype, out);
  if (kind == ROUNDED_SQUARES) fold_turned_rows(ROUNDED_SQUARES, columns, width, count, dtype, out);
}

// A vector along so short a row would be mostly empty.
static void reduce_short_rows(const lw_reduction *job, const void *x, ptrdiff_t stride,
                              size_t count, void *out, size_t first) {
  const size_t width = job->run.count;
  float columns[SHORT_ROW * LW_MAX_REDUCED_COLUMNS + LW_UPCAST_SLACK];
  if (job->dtype == LW_F32)
    LW_TIER_SYMBOL(lw_move_kernels)
        .move(&(lw_movement){x, columns, 1, stride, (ptrdiff_t)count, width, count, sizeof(float)});
  else
    LW_TIER_SYMBOL(lw_cast_kernels)
        .upcast(&(lw_slice2d){job->dtype, x, width, count, 1, stride}, columns);
  if (!has_second_pass(job->fn) && job->fn != LW_REDUCE_MEAN) {
    reduce_turned_rows(job, columns, count, out, first);
    return;
  }
  lw_reduction turned = *job;
  turned.dtype = LW_F32;
  turned.run.strides[0] = (ptrdiff_t)count;
  batch b;
  start_batch(&b, &turned, columns, false, 0, count);
  finish_batch(&b, job, out, first);
}

// In batches small enough that a second pass finds them in the cache.
static void reduce_rows(const lw_reduction *job, const void *x, ptrdiff_t stride, size_t count,
                        void *out) {
  const size_t cached = has_second_pass(job->fn) ? 1 + 4096 / (job->run.count + 1) : count;
  const size_t most = LW_MIN(LW_MAX_REDUCED_COLUMNS, cached);
  const bool are_short = job->nest.depth == 0 && job->run.count > 0 && job->run.count <= SHORT_ROW;
  for (size_t i = 0; i < count; i += most) {
    const void *rows = lw_float_at(job->dtype, x, (ptrdiff_t)i * stride);
    if (are_short) {
      reduce_short_rows(job, rows, stride, LW_MIN(most, count - i), out, i);
    } else {
      batch b;
      start_batch(&b, job, rows, true, stride, LW_MIN(most, count - i));
      finish_batch(&b, job, out, i);
    }
  }
}

static void reduce_columns(const lw_reduction *job, const void *x, size_t count, void *out) {
  batch b;
  start_batch(&b, job, x, false, 0, count);
  finish_batch(&b, job, out, 0);
}

static void summarize_batch(batch *b, lw_summary *out, size_t spacing) {
  const lw_reduce fn = b->job->fn;
  const double elements = element_count(b->job);
  for (size_t i = 0; i < b->count; i++)
    out[i * spacing] = (lw_summary){.real = b->totals[i], .mean = b->totals[i]};
  second_pass(b);
  for (size_t i = 0; i < b->count; i++) {
    if (lw_gives_positions(fn))
      out[i * spacing].position = b->totals[i] < elements ? (int64_t)b->totals[i] : 0;
    else
      out[i * spacing].real = b->totals[i];
  }
  bool any_is_narrow = false;
  for (size_t i = 0; fn == LW_REDUCE_VARIANCE && i < b->count; i++)
    any_is_narrow |= is_narrow(b->centers[i], b->totals[i] / elements);
  if (!any_is_narrow) return;
  // Summaries are joined by the differences of their means, which must be precise beside the
  // spread.
  fold_batch(SUM, b);
  for (size_t i = 0; i < b->count; i++)
    if (is_narrow(b->centers[i], out[i * spacing].real / elements))
      out[i * spacing].mean = b->centers[i] + b->totals[i] / elements;
}

static lw_summary summarize(const lw_reduction *job, const void *x) {
  batch b;
  lw_summary summary = {0};
  start_batch(&b, job, x, true, 0, 1);
  summarize_batch(&b, &summary, 1);
  return summary;
}

static void summarize_columns(const lw_reduction *job, const void *x, size_t count, lw_summary *out,
                              size_t spacing) {
  batch b;
  start_batch(&b, job, x, false, 0, count);
  summarize_batch(&b, out, spacing);
}

const lw_reduce_kernels LW_TIER_SYMBOL(lw_reduce_kernels) = {
    "reduce_" LW_TIER_NAME, reduce_rows, reduce_columns, summarize, summarize_columns};
