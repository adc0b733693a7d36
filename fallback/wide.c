#include "fallback/wide.h"

#include "base/fp8.h"

// An 8-bit float is moved as its code.
static lw_dtype held_as(lw_dtype dtype) { return lw_is_fp8(dtype) ? LW_U8 : dtype; }

// The loop with a unit stride stands apart so that the compiler vectorizes it.
#define LOAD(which, type, member, upcast, downcast)                                                \
  if (dtype == (which)) {                                                                          \
    const type *from = (const type *)tensor->data + offset;                                        \
    if (stride == 1)                                                                               \
      for (size_t i = 0; i < count; i++) to[i].member = upcast(from[i]);                           \
    else                                                                                           \
      for (size_t i = 0; i < count; i++) to[i].member = upcast(from[(ptrdiff_t)i * stride]);       \
  }

void lw_wide_load(const lw_tensor *tensor, ptrdiff_t offset, ptrdiff_t stride, size_t count,
                  lw_wide *restrict to) {
  if (count == 0) return;
  const lw_dtype dtype = held_as(tensor->dtype);
  const size_t repeats = stride == 0 ? count - 1 : 0;
  count -= repeats;
  LW_ELEMENTS(LOAD)
  lw_wide_fill(to + 1, repeats, to[0]);
}

#define STORE(which, type, member, upcast, downcast)                                               \
  if (dtype == (which))                                                                            \
    for (size_t i = 0; i < count; i++)                                                             \
      ((type *)data)[offset + (ptrdiff_t)i] = downcast(from[i].member);

void lw_wide_store(const lw_tensor *tensor, ptrdiff_t offset, size_t count,
                   const lw_wide *restrict from) {
  const lw_dtype dtype = held_as(tensor->dtype);
  void *data = tensor->data;
  LW_ELEMENTS(STORE)
}

void lw_wide_read(lw_walk *walk, const lw_tensor *tensor, ptrdiff_t base, size_t count,
                  lw_wide *to) {
  for (size_t done = 0, run; done < count; done += run) {
    run = lw_walk_run(walk, count - done);
    lw_wide_load(tensor, base + walk->offset, lw_walk_stride(walk), run, to + done);
    lw_walk_advance(walk, run);
  }
}

void lw_wide_multiply_add(lw_dtype dtype, size_t count, lw_wide *restrict acc, const lw_wide *a,
                          const lw_wide *b) {
  if (lw_is_float(dtype))
    for (size_t i = 0; i < count; i++) acc[i].real += a[i].real * b[i].real;
  else
    for (size_t i = 0; i < count; i++) acc[i].bits += a[i].bits * b[i].bits;
}

// C leaves a float that does not fit undefined. This gives what eager PyTorch does on x86-64.
static inline int64_t truncate_real(double x, bool through_int64) {
  if (through_int64) return x > -0x1p63 && x < 0x1p63 ? (int64_t)x : INT64_MIN;
  return x > -0x1p31 && x < 0x1p31 ? (int32_t)x : INT32_MIN;
}

static void convert(lw_dtype from, lw_dtype to, size_t count, lw_wide *x) {
  if (lw_is_float(from) == lw_is_float(to)) return;
  if (to == LW_BOOL)
    for (size_t i = 0; i < count; i++) x[i].whole = x[i].real != 0;
  else if (to == LW_F64)
    for (size_t i = 0; i < count; i++) x[i].real = (double)x[i].whole;
  else if (lw_is_float(to))
    for (size_t i = 0; i < count; i++) x[i].real = (float)x[i].whole;
  else
    for (size_t i = 0; i < count; i++)
      x[i].whole = truncate_real(x[i].real, to == LW_I64 || to == LW_U8);
}

void lw_wide_convert(lw_dtype from, lw_dtype to, size_t count, lw_wide *x) {
  if (from == to) return;
  for (size_t i = 0; lw_is_fp8(from) && i < count; i++)
    x[i].real = lw_fp8_to_f32(from, (uint8_t)x[i].whole);
  convert(lw_is_fp8(from) ? LW_F32 : from, lw_is_fp8(to) ? LW_F32 : to, count, x);
  for (size_t i = 0; lw_is_fp8(to) && i < count; i++)
    x[i].whole = lw_f32_to_fp8(to, (float)x[i].real);
}
