// Elementwise functions on short arrays of fp32, fp16 or bf16, which they compute in fp32, and the
// conversions to and from that. A chain of them works through a tensor in blocks that stay in the
// first-level cache. simd/elementwise/typed.h has those of other types.
#ifndef LW_SIMD_ELEMENTWISE_ELEMENTWISE_H
#define LW_SIMD_ELEMENTWISE_ELEMENTWISE_H

#include "base/functions.h"
#include "simd/dispatch.h"

// X(enumerator, the function in simd/elementwise/ukernels/unary.c).
#define LW_SIMD_UNARY_FUNCTIONS(X)                                                                 \
  X(LW_UNARY_ABS, vf32_abs)                                                                        \
  X(LW_UNARY_NEG, vf32_neg)                                                                        \
  X(LW_UNARY_SIGN, sign_of)                                                                        \
  X(LW_UNARY_SQUARE, square)                                                                       \
  X(LW_UNARY_FLOOR, vf32_floor)                                                                    \
  X(LW_UNARY_CEIL, vf32_ceil)                                                                      \
  X(LW_UNARY_ROUND, vf32_round)                                                                    \
  X(LW_UNARY_TRUNC, vf32_trunc)                                                                    \
  X(LW_UNARY_RECIPROCAL, reciprocal)                                                               \
  X(LW_UNARY_SQRT, vf32_sqrt)                                                                      \
  X(LW_UNARY_RSQRT, reciprocal_root)                                                               \
  X(LW_UNARY_EXP, vf32_exp)                                                                        \
  X(LW_UNARY_EXP2, power_of_two)                                                                   \
  X(LW_UNARY_EXPM1, exp_minus_one)                                                                 \
  X(LW_UNARY_LOG, vf32_log)                                                                        \
  X(LW_UNARY_LOG2, binary_log)                                                                     \
  X(LW_UNARY_LOG10, decimal_log)                                                                   \
  X(LW_UNARY_LOG1P, log_one_plus)                                                                  \
  X(LW_UNARY_SIN, sine)                                                                            \
  X(LW_UNARY_COS, cosine)                                                                          \
  X(LW_UNARY_TAN, tangent)                                                                         \
  X(LW_UNARY_ASIN, arc_sine)                                                                       \
  X(LW_UNARY_ACOS, arc_cosine)                                                                     \
  X(LW_UNARY_ATAN, arc_tangent)                                                                    \
  X(LW_UNARY_SINH, hyperbolic_sine)                                                                \
  X(LW_UNARY_COSH, hyperbolic_cosine)                                                              \
  X(LW_UNARY_ASINH, area_sine)                                                                     \
  X(LW_UNARY_ACOSH, area_cosine)                                                                   \
  X(LW_UNARY_ATANH, area_tangent)                                                                  \
  X(LW_UNARY_ERFC, erf_complement)                                                                 \
  X(LW_UNARY_TANH, vf32_tanh)                                                                      \
  X(LW_UNARY_ERF, vf32_erf)                                                                        \
  X(LW_UNARY_SIGMOID, vf32_sigmoid)                                                                \
  X(LW_UNARY_SILU, vf32_silu)                                                                      \
  X(LW_UNARY_GELU, vf32_gelu)                                                                      \
  X(LW_UNARY_GELU_TANH, vf32_gelu_tanh)                                                            \
  X(LW_UNARY_HARDSIGMOID, vf32_hardsigmoid)                                                        \
  X(LW_UNARY_HARDSWISH, vf32_hardswish)

// Those that also take alpha and beta.
#define LW_SIMD_PARAMETRIC_FUNCTIONS(X)                                                            \
  X(LW_UNARY_CLAMP, clamp)                                                                         \
  X(LW_UNARY_LEAKY_RELU, leaky_relu)                                                               \
  X(LW_UNARY_ELU, elu)                                                                             \
  X(LW_UNARY_SOFTPLUS, softplus)

// X(enumerator, the function in simd/elementwise/ukernels/binary.c).
#define LW_SIMD_BINARY_FUNCTIONS(X)                                                                \
  X(LW_BINARY_ADD, vf32_add)                                                                       \
  X(LW_BINARY_SUB, vf32_sub)                                                                       \
  X(LW_BINARY_MUL, vf32_mul)                                                                       \
  X(LW_BINARY_DIV, vf32_div)                                                                       \
  X(LW_BINARY_POW, power)                                                                          \
  X(LW_BINARY_MAX, vf32_max)                                                                       \
  X(LW_BINARY_MIN, vf32_min)                                                                       \
  X(LW_BINARY_HYPOT, magnitude_of)                                                                 \
  X(LW_BINARY_COPYSIGN, copy_sign)                                                                 \
  X(LW_BINARY_PRELU, prelu)                                                                        \
  X(LW_BINARY_ATAN2, angle)                                                                        \
  X(LW_BINARY_DIV_FLOOR, floor_quotient)                                                           \
  X(LW_BINARY_REMAINDER, floor_remainder)                                                          \
  X(LW_BINARY_FMOD, trunc_remainder)

#define LW_IS_FUNCTION(enumerator, function) || fn == (enumerator)
static inline bool lw_simd_has_unary(lw_unary fn) {
  return false LW_SIMD_UNARY_FUNCTIONS(LW_IS_FUNCTION) LW_SIMD_PARAMETRIC_FUNCTIONS(LW_IS_FUNCTION);
}
static inline bool lw_simd_has_binary(lw_binary fn) {
  return fn == LW_BINARY_DIV_TRUNC LW_SIMD_BINARY_FUNCTIONS(LW_IS_FUNCTION);
}

// The result may be the same memory as an operand of its type, but may not overlap one otherwise.
// Types are as shape inference allows: where it wants rank 0, all elements are the same.
typedef struct lw_map {
  const void *operands[3];
  void *result;
  size_t count;
  float alpha, beta;
  lw_dtype dtypes[3], result_dtype;
  bool *divided_by_zero; // which a division of integers may set
  // An operand that is one element, for every result. Only lw_binary_kernels take such operands.
  bool repeats[3];
  // Only those, too, go on for more rows of `count` results each, which follow the first. For each,
  // the operands move on by so many bytes.
  size_t more_rows;
  ptrdiff_t row_bytes[3];
  // How many bytes ahead a kernel may prefetch each. It is zero for scratch memory.
  size_t ahead[3], result_ahead;
} lw_map;

static inline bool lw_map_prefetches(const lw_map *job) {
  return job->ahead[0] | job->ahead[1] | job->ahead[2] | job->result_ahead;
}

static inline bool lw_map_is_valid(const lw_map *job, int arity) {
  for (int i = 0; i < arity; i++) {
    const uintptr_t x = (uintptr_t)job->operands[i], y = (uintptr_t)job->result;
    const lw_dtype lower = x < y ? job->dtypes[i] : job->result_dtype;
    const size_t count = x < y && job->repeats[i] ? 1 : job->count;
    if (!x || !y || (x != y && LW_MAX(x, y) - LW_MIN(x, y) < count * lw_dtype_size(lower)))
      return false;
  }
  return true;
}

typedef void lw_map_kernel(const lw_map *job);

typedef struct lw_unary_kernels {
  const char *name;
  lw_map_kernel *of[LW_UNARY_COUNT];
} lw_unary_kernels;

LW_KERNEL_FAMILY(lw_unary_kernels, unary)

typedef struct lw_binary_kernels {
  const char *name;
  lw_map_kernel *of[LW_BINARY_COUNT];
  lw_map_kernel *affine;
} lw_binary_kernels;

LW_KERNEL_FAMILY(lw_binary_kernels, binary)

// Part of a tensor of fp32, fp16, bf16, int8, uint8 or bool, with any strides.
typedef struct lw_slice2d {
  lw_dtype dtype;
  const void *data;
  size_t rows, columns;
  ptrdiff_t row_stride, column_stride;
} lw_slice2d;

enum { LW_UPCAST_SLACK = 16 };

typedef struct lw_cast_kernels {
  const char *name;
  // Writes the rows one after another, and where columns repeat may overwrite LW_UPCAST_SLACK more
  // floats.
  void (*upcast)(const lw_slice2d *from, float *to);
  // To fp32, fp16, bf16 or bool.
  void (*downcast)(lw_dtype dtype, const float *from, void *to, size_t count);
} lw_cast_kernels;

LW_KERNEL_FAMILY(lw_cast_kernels, cast)
#ifdef LW_THIS_TIER // other microkernels call their own tier's
extern const lw_cast_kernels LW_TIER_SYMBOL(lw_cast_kernels);
#endif

#endif
