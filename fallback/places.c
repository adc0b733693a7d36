#include "fallback/places.h"

#include <math.h>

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

// `reads` and `single`, that a run has one element, are constants.
INLINE bool visit_as(lw_places p, ptrdiff_t size, action *act, int32_t variant, bool reads,
                     bool single) {
  const size_t length = single ? 1 : p.length;
  for (ptrdiff_t i = 0; i < (ptrdiff_t)p.count; i++) {
    int64_t index = p.index.at[i * p.index.step];
    if (!lw_resolve_index(&index, p.index.size, p.index.wrap)) return false;
    const ptrdiff_t offset = p.x_offset + i * p.x_step + index * p.index.stride;
    char *place = (char *)p.x + offset * size, *other = (char *)p.other + i * p.other_step * size;
    if (reads)
      act(p.dtype, variant, other, p.other_stride, place, p.x_stride, length);
    else if (single || (offset >= p.owned_begin && offset < p.owned_end))
      act(p.dtype, variant, place, p.x_stride, other, p.other_stride, length);
  }
  return true;
}

INLINE bool visit(const lw_places *p, ptrdiff_t size, action *act, int32_t variant, bool reads) {
  return p->length == 1 ? visit_as(*p, size, act, variant, reads, true)
                        : visit_as(*p, size, act, variant, reads, false);
}

INLINE bool move_places(int32_t size, const lw_places *p) {
  return p->fn == LW_READ_PLACES ? visit(p, size, copy, size, true)
                                 : visit(p, size, copy, size, false);
}

INLINE bool fold_places(const lw_places *p, ptrdiff_t size, action *act) {
  if (p->fn == LW_PUT_SUM) return visit(p, size, act, LW_PUT_SUM, false);
  if (p->fn == LW_PUT_PROD) return visit(p, size, act, LW_PUT_PROD, false);
  return p->fn == LW_PUT_MAX ? visit(p, size, act, LW_PUT_MAX, false)
                             : visit(p, size, act, LW_PUT_MIN, false);
}

bool lw_visit_places(const lw_places *p) {
  const size_t size = lw_dtype_size(p->dtype);
  if (p->fn == LW_READ_PLACES || p->fn == LW_PUT_REPLACE) return LW_WITH_SIZE(size, move_places, p);
  if (p->dtype == LW_F32) return fold_places(p, sizeof(float), fold_floats);
  if (p->dtype == LW_I64) return fold_places(p, sizeof(int64_t), fold_wholes);
  return visit(p, (ptrdiff_t)size, fold_any, p->fn, false);
}
