#include "fallback/wide.h"

// The loop with a unit stride stands apart so that the compiler vectorizes it.
#define LOAD(type, member, widen)                                                                  \
  do {                                                                                             \
    const type *from = (const type *)tensor->data + offset;                                        \
    if (stride == 1)                                                                               \
      for (size_t i = 0; i < count; i++) to[i].member = widen(from[i]);                            \
    else                                                                                           \
      for (size_t i = 0; i < count; i++) to[i].member = widen(from[(ptrdiff_t)i * stride]);        \
  } while (0)

void lw_wide_load(const lw_tensor *tensor, ptrdiff_t offset, ptrdiff_t stride, size_t count,
                  lw_wide *restrict to) {
  if (count == 0) return;
  const size_t repeats = stride == 0 ? count - 1 : 0;
  count -= repeats;
  switch (tensor->dtype) {
  case LW_F32:
    LOAD(float, real, (double));
    break;
  case LW_F16:
    LOAD(uint16_t, real, lw_f16_to_f32);
    break;
  case LW_BF16:
    LOAD(uint16_t, real, lw_bf16_to_f32);
    break;
  case LW_F64:
    LOAD(double, real, (double));
    break;
  case LW_I64:
    LOAD(int64_t, whole, (int64_t));
    break;
  case LW_I32:
    LOAD(int32_t, whole, (int64_t));
    break;
  case LW_I16:
    LOAD(int16_t, whole, (int64_t));
    break;
  case LW_I8:
    LOAD(int8_t, whole, (int64_t));
    break;
  case LW_U8:
    LOAD(uint8_t, whole, (int64_t));
    break;
  default:
    LOAD(uint8_t, whole, (bool));
    break;
  }
  lw_wide_fill(to + 1, repeats, to[0]);
}

#define STORE(type, narrowed)                                                                      \
  for (size_t i = 0; i < count; i++) ((type *)data)[offset + (ptrdiff_t)i] = (type)(narrowed)

void lw_wide_store(const lw_tensor *tensor, ptrdiff_t offset, size_t count,
                   const lw_wide *restrict from) {
  void *data = tensor->data;
  switch (tensor->dtype) {
  case LW_F32:
    STORE(float, from[i].real);
    break;
  case LW_F16:
    STORE(uint16_t, lw_f32_to_f16((float)from[i].real));
    break;
  case LW_BF16:
    STORE(uint16_t, lw_f32_to_bf16((float)from[i].real));
    break;
  case LW_F64:
    STORE(double, from[i].real);
    break;
  case LW_I64:
    STORE(uint64_t, from[i].bits);
    break;
  case LW_I32:
    STORE(uint32_t, from[i].bits);
    break;
  case LW_I16:
    STORE(uint16_t, from[i].bits);
    break;
  case LW_BOOL:
    STORE(uint8_t, from[i].bits != 0);
    break;
  default:
    STORE(uint8_t, from[i].bits);
    break;
  }
}

void lw_wide_read(lw_walk *walk, const lw_tensor *tensor, ptrdiff_t base, size_t count,
                  lw_wide *to) {
  for (size_t done = 0, run; done < count; done += run) {
    run = lw_walk_run(walk, count - done);
    lw_wide_load(tensor, base + walk->offset, lw_walk_stride(walk), run, to + done);
    lw_walk_advance(walk, run);
  }
}

void lw_wide_multiply_add(lw_dtype dtype, size_t count, lw_wide *restrict sums, const lw_wide *a,
                          const lw_wide *b) {
  if (lw_is_float(dtype))
    for (size_t i = 0; i < count; i++) sums[i].real += a[i].real * b[i].real;
  else
    for (size_t i = 0; i < count; i++) sums[i].bits += a[i].bits * b[i].bits;
}

// C leaves a float that does not fit undefined. This gives what eager PyTorch does on x86-64.
static inline int64_t truncate_real(double x, bool through_int64) {
  if (through_int64) return x > -0x1p63 && x < 0x1p63 ? (int64_t)x : INT64_MIN;
  return x > -0x1p31 && x < 0x1p31 ? (int32_t)x : INT32_MIN;
}

void lw_wide_convert(lw_dtype from, lw_dtype to, size_t count, lw_wide *x) {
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
