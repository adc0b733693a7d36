// Arithmetic is written once, on chunks of upcast elements: double for every float type, and
// int64 for integers and bool. One sum, product, quotient or root taken in double and then rounded
// to fp32 equals the fp32 operation, and integers wrap when they are downcast.
#ifndef LW_FALLBACK_WIDE_H
#define LW_FALLBACK_WIDE_H

#include "base/attrs.h"
#include "base/quantized_values.h"
#include "fallback/walk.h"

enum { LW_CHUNK = 256 };

typedef union lw_wide {
  double real;
  int64_t whole;
  uint64_t bits; // `whole`, for arithmetic that wraps
} lw_wide;

// Offsets and strides are in elements.
void lw_wide_load(const lw_tensor *tensor, ptrdiff_t offset, ptrdiff_t stride, size_t count,
                  lw_wide *restrict to);
void lw_wide_store(const lw_tensor *tensor, ptrdiff_t offset, size_t count,
                   const lw_wide *restrict from);

// Loads the walk's next `count` elements, with offsets counted from `base`.
void lw_wide_read(lw_walk *walk, const lw_tensor *tensor, ptrdiff_t base, size_t count,
                  lw_wide *to);

// As a cast does, but for the downcast that a store will do.
void lw_wide_convert(lw_dtype from, lw_dtype to, size_t count, lw_wide *x);

static inline lw_wide lw_wide_number(lw_dtype dtype, int number) {
  return lw_is_float(dtype) ? (lw_wide){.real = number} : (lw_wide){.whole = number};
}

static inline void lw_wide_fill(lw_wide *to, size_t count, lw_wide value) {
  for (size_t i = 0; i < count; i++) to[i] = value;
}

// x = fn(x), and a = fn(a, b), on elements upcast from `dtype`. No integer divisor may be zero.
void lw_wide_unary(const lw_attrs *attrs, lw_dtype dtype, size_t count, lw_wide *x);
void lw_wide_binary(lw_binary fn, lw_dtype dtype, size_t count, lw_wide *restrict a,
                    const lw_wide *restrict b);

// acc += a * b
void lw_wide_multiply_add(lw_dtype dtype, size_t count, lw_wide *restrict acc, const lw_wide *a,
                          const lw_wide *b);

// Turns a row of reals into its softmax, or the logarithm of that.
void lw_wide_softmax(bool logarithm, size_t count, lw_wide *row);

#endif
