// Reductions of integers and bool, as plain loops that the compiler vectorizes.
#include "base/assert.h"
#include "simd/reduce/reduce.h"
#include "simd/vec/vec.h"

// On truths, a sum is the maximum and a product the minimum.
static lw_reduce fold_of(const lw_reduction *job) {
  const bool truths = job->dtype == LW_BOOL;
  if (job->fn == LW_REDUCE_ARGMAX || (truths && job->fn == LW_REDUCE_SUM)) return LW_REDUCE_MAX;
  if (job->fn == LW_REDUCE_ARGMIN || (truths && job->fn == LW_REDUCE_PROD)) return LW_REDUCE_MIN;
  return job->fn;
}

#define WITH_FOLD(job, body, ...)                                                                  \
  (fold_of(job) == LW_REDUCE_SUM    ? body(LW_REDUCE_SUM, job, __VA_ARGS__)                        \
   : fold_of(job) == LW_REDUCE_PROD ? body(LW_REDUCE_PROD, job, __VA_ARGS__)                       \
   : fold_of(job) == LW_REDUCE_MAX  ? body(LW_REDUCE_MAX, job, __VA_ARGS__)                        \
                                    : body(LW_REDUCE_MIN, job, __VA_ARGS__))

// Visits the start of each run, as `offset`. `position` counts the elements before it.
#define EACH_RUN(job, cursor, position)                                                            \
  lw_cursor cursor;                                                                                \
  lw_cursor_seek(&(cursor), &(job)->nest, 0);                                                      \
  for (size_t position = 0, end = lw_loops_count(&(job)->nest) * (job)->run.count;                 \
       (position) < end; (position) += (job)->run.count, lw_cursor_next(&(cursor), &(job)->nest))

// Sums and products wrap, so they are taken in `bits`. `value` reads an element.
#define DEFINE_REDUCTIONS(name, type, bits, value)                                                 \
  LW_INLINE type start_##name(lw_reduce fold, const type *x) {                                     \
    return (type)(fold == LW_REDUCE_SUM ? 0 : fold == LW_REDUCE_PROD ? 1 : value(*x));             \
  }                                                                                                \
  LW_INLINE type fold_##name(lw_reduce fold, type a, type b) {                                     \
    if (fold == LW_REDUCE_SUM) return (type)((bits)a + (bits)b);                                   \
    if (fold == LW_REDUCE_PROD) return (type)((bits)a * (bits)b);                                  \
    return fold == LW_REDUCE_MAX ? LW_MAX(a, b) : LW_MIN(a, b);                                    \
  }                                                                                                \
  LW_INLINE int64_t total_##name(lw_reduce fold, const lw_reduction *job, const type *x) {         \
    type total = start_##name(fold, x);                                                            \
    EACH_RUN(job, cursor, position) {                                                              \
      const type *run = x + cursor.offsets[0];                                                     \
      const size_t count = job->run.count;                                                         \
      bits wrapped = (bits)total;                                                                  \
      for (size_t i = 0; fold == LW_REDUCE_SUM && i < count; i++) wrapped += (bits)run[i];         \
      for (size_t i = 0; fold == LW_REDUCE_PROD && i < count; i++) wrapped *= (bits)run[i];        \
      total = (type)wrapped;                                                                       \
      for (size_t i = 0; fold == LW_REDUCE_MAX && i < count; i++) total = LW_MAX(total, run[i]);   \
      for (size_t i = 0; fold == LW_REDUCE_MIN && i < count; i++) total = LW_MIN(total, run[i]);   \
    }                                                                                              \
    return value(total);                                                                           \
  }                                                                                                \
  static int64_t find_##name(const lw_reduction *job, const type *x, type wanted) {                \
    EACH_RUN(job, cursor, position) {                                                              \
      for (size_t i = 0; i < job->run.count; i++)                                                  \
        if (value(x[cursor.offsets[0] + (ptrdiff_t)i]) == wanted) return (int64_t)(position + i);  \
    }                                                                                              \
    return 0;                                                                                      \
  }                                                                                                \
  static lw_summary summarize_##name(const lw_reduction *job, const type *x) {                     \
    const int64_t total = WITH_FOLD(job, total_##name, x);                                         \
    return (lw_summary){.whole = total,                                                            \
                        .position =                                                                \
                            lw_gives_positions(job->fn) ? find_##name(job, x, (type)total) : 0};   \
  }                                                                                                \
  LW_INLINE void fold_columns_##name(lw_reduce fold, const lw_reduction *job, const type *x,       \
                                     size_t count, void *out) {                                    \
    const bool locates =                                                                           \
        (fold == LW_REDUCE_MAX || fold == LW_REDUCE_MIN) && lw_gives_positions(job->fn);           \
    type totals[LW_MAX_REDUCED_COLUMNS];                                                           \
    int64_t positions[LW_MAX_REDUCED_COLUMNS];                                                     \
    for (size_t c = 0; c < count; c++) totals[c] = start_##name(fold, x + c), positions[c] = 0;    \
    EACH_RUN(job, cursor, position) {                                                              \
      for (size_t i = 0; i < job->run.count; i++) {                                                \
        const type *row = x + cursor.offsets[0] + (ptrdiff_t)i * job->run.strides[0];              \
        for (size_t c = 0; locates && c < count; c++) {                                            \
          const bool stays = fold_##name(fold, totals[c], value(row[c])) == totals[c];             \
          positions[c] = LW_MAX(positions[c], stays ? 0 : (int64_t)(position + i));                \
        }                                                                                          \
        for (size_t c = 0; c < count; c++)                                                         \
          totals[c] = fold_##name(fold, totals[c], value(row[c]));                                 \
      }                                                                                            \
    }                                                                                              \
    if (locates)                                                                                   \
      memcpy(out, positions, count * sizeof *positions);                                           \
    else                                                                                           \
      memcpy(out, totals, count * sizeof *totals);                                                 \
  }                                                                                                \
  static void columns_##name(const lw_reduction *job, const type *x, size_t count, void *out) {    \
    WITH_FOLD(job, fold_columns_##name, x, count, out);                                            \
  }

#define SAME(x) (x)
#define TRUTH(x) (uint8_t)((x) != 0)
DEFINE_REDUCTIONS(i64, int64_t, uint64_t, SAME)
DEFINE_REDUCTIONS(i32, int32_t, uint32_t, SAME)
DEFINE_REDUCTIONS(u8, uint8_t, uint32_t, SAME)
DEFINE_REDUCTIONS(truths, uint8_t, uint32_t, TRUTH)

#define BY_TYPE(job, function, ...)                                                                \
  ((job)->dtype == LW_I64   ? function##_i64(job, __VA_ARGS__)                                     \
   : (job)->dtype == LW_I32 ? function##_i32(job, __VA_ARGS__)                                     \
   : (job)->dtype == LW_U8  ? function##_u8(job, __VA_ARGS__)                                      \
                            : function##_truths(job, __VA_ARGS__))

static lw_summary summarize(const lw_reduction *job, const void *x) {
  LW_ASSERT(lw_dtype_in(LW_REDUCED_TYPES & LW_BITS, job->dtype));
  LW_ASSERT(job->run.count <= 1 || job->run.strides[0] == 1);
  if (job->run.count == 0) return (lw_summary){.whole = job->fn == LW_REDUCE_PROD};
  return BY_TYPE(job, summarize, x);
}

static void reduce_rows(const lw_reduction *job, const void *x, ptrdiff_t stride, size_t count,
                        void *out) {
  const ptrdiff_t size = (ptrdiff_t)lw_dtype_size(job->dtype);
  for (ptrdiff_t i = 0; i < (ptrdiff_t)count; i++) {
    const lw_summary row = summarize(job, (const char *)x + i * stride * size);
    if (lw_gives_positions(job->fn))
      ((int64_t *)out)[i] = row.position;
    else if (size == sizeof(int64_t))
      ((int64_t *)out)[i] = row.whole;
    else if (size == sizeof(int32_t))
      ((int32_t *)out)[i] = (int32_t)row.whole;
    else
      ((uint8_t *)out)[i] = (uint8_t)row.whole;
  }
}

static void reduce_columns(const lw_reduction *job, const void *x, size_t count, void *out) {
  LW_ASSERT(lw_dtype_in(LW_REDUCED_TYPES & LW_BITS, job->dtype) && count <= LW_MAX_REDUCED_COLUMNS);
  BY_TYPE(job, columns, x, count, out);
}

const lw_reduce_kernels LW_TIER_SYMBOL(lw_reduce_whole_kernels) = {
    "reduce_whole_" LW_TIER_NAME, reduce_rows, reduce_columns, summarize, NULL};
