// The elementwise kernels whose operands or results are not all computed in fp32: integers, bool,
// float64, comparisons, `where` and casts. They are plain loops, which the compiler vectorizes for
// each tier. No result may overlap an operand.
#ifndef LW_SIMD_ELEMENTWISE_TYPED_H
#define LW_SIMD_ELEMENTWISE_TYPED_H

#include "simd/elementwise/elementwise.h"

enum {
  LW_TYPED_WHOLES = 1 << LW_I64 | 1 << LW_I32 | 1 << LW_U8 | 1 << LW_BOOL, // have every function
  LW_TYPED_CASTS = LW_FLOATS | LW_TYPED_WHOLES | 1 << LW_I16 | 1 << LW_I8,
};

static inline bool lw_typed_has_unary(lw_dtype dtype, lw_unary fn) {
  if (dtype == LW_F64)
    return fn == LW_UNARY_ABS || fn == LW_UNARY_NEG || fn == LW_UNARY_SQUARE || fn == LW_UNARY_SQRT;
  return lw_is_float(dtype) ? lw_unary_is(fn, LW_GIVES_BOOL) : lw_dtype_in(LW_TYPED_WHOLES, dtype);
}

static inline bool lw_typed_has_binary(lw_dtype dtype, lw_binary fn) {
  if (!lw_is_float(dtype)) return lw_dtype_in(LW_TYPED_WHOLES, dtype);
  const bool is_basic =
      fn == LW_BINARY_ADD || fn == LW_BINARY_SUB || fn == LW_BINARY_MUL || fn == LW_BINARY_DIV;
  return lw_binary_is(fn, LW_GIVES_BOOL) || (dtype == LW_F64 && is_basic);
}

typedef struct lw_typed_kernels {
  const char *name;
  // By the first operand's type, which the second has too.
  lw_map_kernel *unary[LW_DTYPE_COUNT][LW_UNARY_COUNT], *binary[LW_DTYPE_COUNT][LW_BINARY_COUNT];
  lw_map_kernel *where, *cast;
} lw_typed_kernels;

LW_KERNEL_FAMILY(lw_typed_kernels, typed)

#endif
