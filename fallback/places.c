#include "fallback/places.h"

#include <math.h>

#include "base/prefetch.h"

#define INLINE static inline __attribute__((always_inline))

// Does `length` elements, `to_stride` and `from_stride` apart. `variant` is a constant.
typedef void action(lw_dtype dtype, int32_t variant, void *to, ptrdiff_t to_stride,
                    const void *from, ptrdiff_t from_stride, size_t length);

INLINE void copy(lw_dtype dtype, int32_t size, void *to, ptrdiff_t to_stride, const void *from,
                 ptrdiff_t from_stride, size_t length) {
  (void)dtype;
  if (length == 1)
    memcpy(to, from, (size_t)size);
  else
    lw_move(to, to_stride, from, from_stride, length, (size_t)size);
}

INLINE float fold_float(int32_t fn, float a, float b) {
  if (fn == LW_PUT_SUM) return a + b;
  if (fn == LW_PUT_PROD) return a * b;
  // This is one instruction, and keeps a NaN in `a`. One in `b` sets every bit, which is a NaN too.
  const float extreme = fn == LW_PUT_MAX ? (a < b ? b : a) : (a > b ? b : a);
  return lw_f32_from_bits(lw_f32_bits(extreme) | -(uint32_t)(b != b));
}

INLINE uint64_t fold_whole(int32_t fn, uint64_t a, uint64_t b) {
  if (fn == LW_PUT_SUM) return a + b;
  if (fn == LW_PUT_PROD) return a * b;
  return (fn == LW_PUT_MAX ? (int64_t)a < (int64_t)b : (int64_t)a > (int64_t)b) ? b : a;
}

// The loop with unit strides stands apart so that the compiler vectorizes it.
#define DEFINE_FOLD(name, type, function)                                                          \
  INLINE void name(lw_dtype dtype, int32_t fn, void *to, ptrdiff_t to_stride, const void *from,    \
                   ptrdiff_t from_stride, size_t length) {                                         \
    (void)dtype;                                                                                   \
    type *restrict a = to;                                                                         \
    const type *restrict b = from;                                                                 \
    if (to_stride == 1 && from_stride == 1) {                                                      \
      _Pragma("GCC unroll 4") for (size_t i = 0; i < length; i++) a[i] = function(fn, a[i], b[i]); \
    } else {                                                                                       \
      for (ptrdiff_t i = 0; i < (ptrdiff_t)length; i++)                                            \
        a[i * to_stride] = function(fn, a[i * to_stride], b[i * from_stride]);                     \
    }                                                                                              \
  }
DEFINE_FOLD(fold_floats, float, fold_float)
DEFINE_FOLD(fold_wholes, uint64_t, fold_whole)

static void fold_any(lw_dtype dtype, int32_t fn, void *to, ptrdiff_t to_stride, const void *from,
                     ptrdiff_t from_stride, size_t length) {
  static const lw_binary functions[] = {[LW_PUT_SUM] = LW_BINARY_ADD,
                                        [LW_PUT_PROD] = LW_BINARY_MUL,
                                        [LW_PUT_MAX] = LW_BINARY_MAX,
                                        [LW_PUT_MIN] = LW_BINARY_MIN};
  const lw_tensor x = {.data = to, .dtype = dtype};
  const lw_tensor values = {.data = (void *)from, .dtype = dtype};
  const size_t most = to_stride == 1 ? LW_CHUNK : 1;
  for (ptrdiff_t done = 0; done < (ptrdiff_t)length; done += (ptrdiff_t)most) {
    const size_t count = LW_MIN(length - (size_t)done, most);
    lw_wide present[LW_CHUNK], incoming[LW_CHUNK];
    lw_wide_load(&x, done * to_stride, 1, count, present);
    lw_wide_load(&values, done * from_stride, from_stride, count, incoming);
    lw_wide_binary(functions[fn], dtype, count, present, incoming);
    lw_wide_store(&x, done * to_stride, count, present);
  }
}

enum { GROUP = 8 };    // places between prefetches
enum { SPARSEST = 4 }; // elements of a row for each place, up to which the row is prefetched

static bool is_along_row(const lw_places *p) {
  return p->length == 1 && p->count >= GROUP && p->index.step == 1 && p->index.stride == 1 &&
         p->x_step == 0 && p->other_step == 1;
}

// The hardware cannot foresee accesses all over a row, so the next one is prefetched meanwhile.
// It stops at an index that is negative or out of range.
INLINE ptrdiff_t visit_along_row(lw_places p, ptrdiff_t size, action *act, int32_t variant,
                                 bool reads) {
  const size_t width = (size_t)p.index.size, bytes = (size_t)size;
  const bool is_dense = width <= SPARSEST * p.count;
  const size_t pace = is_dense ? lw_divide_up(width * bytes * GROUP, p.count) : 0;
  const uintptr_t row = (uintptr_t)p.x + (size_t)p.x_offset * bytes; // which may wrap
  size_t next = is_dense ? (size_t)p.x_ahead * bytes : 0;
  ptrdiff_t i = 0;
  for (; i + GROUP <= (ptrdiff_t)p.count; i += GROUP, next += pace) {
    lw_prefetch((const void *)row, next);
    lw_prefetch(p.index.at + i, LW_PREFETCH_BYTES);
    lw_prefetch(p.other, (size_t)i * bytes + LW_PREFETCH_BYTES);
#pragma GCC unroll 8
    for (ptrdiff_t j = 0; j < GROUP; j++) {
      const int64_t index = p.index.at[i + j];
      if (__builtin_expect((uint64_t)index >= width, false)) return i + j;
      char *place = (char *)(row + (size_t)index * bytes);
      char *other = (char *)p.other + (i + j) * size;
      act(p.dtype, variant, reads ? other : place, 1, reads ? place : other, 1, 1);
    }
  }
  return i;
}

enum { LISTED_RUNS = 256, RUNS_AHEAD = 8 };
enum { SHORT_RUN_BYTES = 512 }; // the hardware finds the rest of a longer one

// No branch predictor can tell which runs a thread owns, nor the hardware where they lie. So they
// are listed first, without a branch, and then prefetched from the list.
INLINE ptrdiff_t write_runs(lw_places p, ptrdiff_t size, action *act, int32_t variant) {
  const size_t bytes = p.length * (size_t)size, prefetched = bytes <= SHORT_RUN_BYTES ? bytes : 0;
  ptrdiff_t i = 0;
  for (bool is_valid = true; is_valid && i < (ptrdiff_t)p.count;) {
    struct {
      ptrdiff_t place, other;
    } runs[LISTED_RUNS];
    size_t count = 0;
    for (; count < LISTED_RUNS && i < (ptrdiff_t)p.count; i++) {
      int64_t index = p.index.at[i * p.index.step];
      is_valid = lw_resolve_index(&index, p.index.size, p.index.wrap);
      if (!is_valid) break;
      const ptrdiff_t offset = p.x_offset + i * p.x_step + index * p.index.stride;
      runs[count].place = offset * size;
      runs[count].other = i * p.other_step * size;
      count += (offset >= p.owned_begin) & (offset < p.owned_end);
    }
    for (size_t k = 0; k < count; k++) {
      for (size_t at = 0; k + RUNS_AHEAD < count && at < prefetched; at += LW_LINE_BYTES) {
        lw_prefetch(p.x, (size_t)runs[k + RUNS_AHEAD].place + at);
        lw_prefetch(p.other, (size_t)runs[k + RUNS_AHEAD].other + at);
      }
      act(p.dtype, variant, (char *)p.x + runs[k].place, p.x_stride,
          (char *)p.other + runs[k].other, p.other_stride, p.length);
    }
  }
  return i;
}

// Prefetching single places pays only in a table that outgrows a core's usual share of the
// last-level cache. In a smaller one it costs a fifth.
enum { PLACES_AHEAD = 96, LARGE_TABLE_BYTES = 8 << 20 };

INLINE bool crosses_large_table(lw_places p, ptrdiff_t size) {
  const double elements = (double)p.index.size * (double)p.index.stride;
  return p.index.stride > 1 && elements * (double)size > LARGE_TABLE_BYTES;
}

// Its index has not been checked, so the offset may wrap.
INLINE void prefetch_place(lw_places p, ptrdiff_t i, ptrdiff_t size) {
  const size_t across = (size_t)p.index.at[i * p.index.step] * (size_t)p.index.stride;
  lw_prefetch(p.x, ((size_t)p.x_offset + (size_t)(i * p.x_step) + across) * (size_t)size);
}

// `reads` and `single`, that a run has one element, are constants, and one of them holds.
INLINE ptrdiff_t visit_as(lw_places p, ptrdiff_t first, ptrdiff_t size, action *act,
                          int32_t variant, bool reads, bool single) {
  const size_t length = single ? 1 : p.length;
  const ptrdiff_t prefetching =
      single && crosses_large_table(p, size) ? (ptrdiff_t)p.count - PLACES_AHEAD : 0;
  for (ptrdiff_t i = first; i < (ptrdiff_t)p.count; i++) {
    if (single && i < prefetching) prefetch_place(p, i + PLACES_AHEAD, size);
    int64_t index = p.index.at[i * p.index.step];
    if (!lw_resolve_index(&index, p.index.size, p.index.wrap)) return i;
    const ptrdiff_t offset = p.x_offset + i * p.x_step + index * p.index.stride;
    char *place = (char *)p.x + offset * size, *other = (char *)p.other + i * p.other_step * size;
    if (reads)
      act(p.dtype, variant, other, p.other_stride, place, p.x_stride, length);
    else
      act(p.dtype, variant, place, p.x_stride, other, p.other_stride, length);
  }
  return (ptrdiff_t)p.count;
}

// Each visit returns the first place that it has not done.
typedef struct pass {
  const lw_places *places;
  enum { ALONG_ROW, WRITING_RUNS, ONE_BY_ONE } order; // a constant
  ptrdiff_t first;
} pass;

INLINE ptrdiff_t visit(pass way, ptrdiff_t size, action *act, int32_t variant, bool reads) {
  const lw_places *p = way.places;
  if (way.order == ALONG_ROW) return visit_along_row(*p, size, act, variant, reads);
  if (way.order == WRITING_RUNS) return write_runs(*p, size, act, variant);
  return !reads || p->length == 1 ? visit_as(*p, way.first, size, act, variant, reads, true)
                                  : visit_as(*p, way.first, size, act, variant, true, false);
}

INLINE ptrdiff_t move_places(int32_t size, pass way) {
  return way.places->fn == LW_READ_PLACES ? visit(way, size, copy, size, true)
                                          : visit(way, size, copy, size, false);
}

INLINE ptrdiff_t fold_places(pass way, ptrdiff_t size, action *act) {
  const int32_t fn = way.places->fn;
  if (fn == LW_PUT_SUM) return visit(way, size, act, LW_PUT_SUM, false);
  if (fn == LW_PUT_PROD) return visit(way, size, act, LW_PUT_PROD, false);
  return fn == LW_PUT_MAX ? visit(way, size, act, LW_PUT_MAX, false)
                          : visit(way, size, act, LW_PUT_MIN, false);
}

INLINE ptrdiff_t visit_by_type(pass way) {
  const lw_places *p = way.places;
  const size_t size = lw_dtype_size(p->dtype);
  if (p->fn == LW_READ_PLACES || p->fn == LW_PUT_REPLACE)
    return LW_WITH_SIZE(size, move_places, way);
  if (p->dtype == LW_F32) return fold_places(way, sizeof(float), fold_floats);
  if (p->dtype == LW_I64) return fold_places(way, sizeof(int64_t), fold_wholes);
  return visit(way, (ptrdiff_t)size, fold_any, p->fn, false);
}

// In functions of their own, where their loops have the registers.
static __attribute__((noinline)) ptrdiff_t visit_row(const lw_places *p) {
  return visit_by_type((pass){p, ALONG_ROW, 0});
}

static __attribute__((noinline)) ptrdiff_t visit_written_runs(const lw_places *p) {
  return visit_by_type((pass){p, WRITING_RUNS, 0});
}

bool lw_visit_places(const lw_places *p) {
  const ptrdiff_t count = (ptrdiff_t)p->count;
  if (p->fn != LW_READ_PLACES && p->length != 1) return visit_written_runs(p) == count;
  const ptrdiff_t first = is_along_row(p) ? visit_row(p) : 0;
  return first == count || visit_by_type((pass){p, ONE_BY_ONE, first}) == count;
}
