// The functions that ops take as `fn`. Kernels include this and not the ops, so that a new op does
// not compile them all again.
#ifndef LW_BASE_FUNCTIONS_H
#define LW_BASE_FUNCTIONS_H

#include "base/tensor.h"

enum {
  LW_GIVES_BOOL = 1,
  LW_ROUNDS = 2, // its operand, or the quotient of its two, to a whole number
  LW_CHEAP = 4,  // a unary function that takes an instruction or two
};

typedef struct lw_function {
  const char *name;
  uint32_t dtypes; // of the first input
  uint32_t traits;
} lw_function;

// X(enumerator, then the fields of its lw_function). Functions follow torch's.
#define LW_UNARY_FUNCTIONS(X)                                                                      \
  X(LW_UNARY_ABS, "abs", LW_NUMBERS, LW_CHEAP)                                                     \
  X(LW_UNARY_NEG, "neg", LW_NUMBERS, LW_CHEAP)                                                     \
  X(LW_UNARY_SIGN, "sign", LW_NUMBERS, LW_CHEAP)                                                   \
  X(LW_UNARY_SQUARE, "square", LW_NUMBERS, LW_CHEAP)                                               \
  X(LW_UNARY_CLAMP, "clamp", LW_FLOATS, LW_CHEAP) /* to [alpha, beta], keeping NaN */              \
  X(LW_UNARY_NOT, "not", LW_BITS, LW_CHEAP)       /* bitwise, or logical on bool */                \
  X(LW_UNARY_FLOOR, "floor", LW_FLOATS, LW_CHEAP | LW_ROUNDS)                                      \
  X(LW_UNARY_CEIL, "ceil", LW_FLOATS, LW_CHEAP | LW_ROUNDS)                                        \
  X(LW_UNARY_ROUND, "round", LW_FLOATS, LW_CHEAP | LW_ROUNDS)                                      \
  X(LW_UNARY_TRUNC, "trunc", LW_FLOATS, LW_CHEAP | LW_ROUNDS)                                      \
  X(LW_UNARY_RECIPROCAL, "reciprocal", LW_FLOATS)                                                  \
  X(LW_UNARY_SQRT, "sqrt", LW_FLOATS)                                                              \
  X(LW_UNARY_RSQRT, "rsqrt", LW_FLOATS)                                                            \
  X(LW_UNARY_EXP, "exp", LW_FLOATS)                                                                \
  X(LW_UNARY_EXP2, "exp2", LW_FLOATS)                                                              \
  X(LW_UNARY_EXPM1, "expm1", LW_FLOATS)                                                            \
  X(LW_UNARY_LOG, "log", LW_FLOATS)                                                                \
  X(LW_UNARY_LOG2, "log2", LW_FLOATS)                                                              \
  X(LW_UNARY_LOG10, "log10", LW_FLOATS)                                                            \
  X(LW_UNARY_LOG1P, "log1p", LW_FLOATS)                                                            \
  X(LW_UNARY_SIN, "sin", LW_FLOATS)                                                                \
  X(LW_UNARY_COS, "cos", LW_FLOATS)                                                                \
  X(LW_UNARY_TAN, "tan", LW_FLOATS)                                                                \
  X(LW_UNARY_ASIN, "asin", LW_FLOATS)                                                              \
  X(LW_UNARY_ACOS, "acos", LW_FLOATS)                                                              \
  X(LW_UNARY_ATAN, "atan", LW_FLOATS)                                                              \
  X(LW_UNARY_SINH, "sinh", LW_FLOATS)                                                              \
  X(LW_UNARY_COSH, "cosh", LW_FLOATS)                                                              \
  X(LW_UNARY_TANH, "tanh", LW_FLOATS)                                                              \
  X(LW_UNARY_ASINH, "asinh", LW_FLOATS)                                                            \
  X(LW_UNARY_ACOSH, "acosh", LW_FLOATS)                                                            \
  X(LW_UNARY_ATANH, "atanh", LW_FLOATS)                                                            \
  X(LW_UNARY_ERF, "erf", LW_FLOATS)                                                                \
  X(LW_UNARY_ERFC, "erfc", LW_FLOATS)                                                              \
  X(LW_UNARY_SIGMOID, "sigmoid", LW_FLOATS)                                                        \
  X(LW_UNARY_SILU, "silu", LW_FLOATS)                                                              \
  X(LW_UNARY_GELU, "gelu", LW_FLOATS)                                                              \
  X(LW_UNARY_GELU_TANH, "gelu_tanh", LW_FLOATS)                                                    \
  X(LW_UNARY_HARDSIGMOID, "hardsigmoid", LW_FLOATS)                                                \
  X(LW_UNARY_HARDSWISH, "hardswish", LW_FLOATS)                                                    \
  X(LW_UNARY_LEAKY_RELU, "leaky_relu", LW_FLOATS) /* slope alpha */                                \
  X(LW_UNARY_ELU, "elu", LW_FLOATS)               /* x > 0 ? x : alpha * expm1(x * beta) */        \
  X(LW_UNARY_SOFTPLUS, "softplus", LW_FLOATS)     /* torch's beta is alpha; its threshold, beta */ \
  X(LW_UNARY_ISNAN, "isnan", LW_FLOATS, LW_GIVES_BOOL)                                             \
  X(LW_UNARY_ISINF, "isinf", LW_FLOATS, LW_GIVES_BOOL)

// An integer zero divisor is LW_BAD_DATA.
#define LW_BINARY_FUNCTIONS(X)                                                                     \
  X(LW_BINARY_ADD, "add", LW_PLAIN)                                                                \
  X(LW_BINARY_SUB, "sub", LW_NUMBERS)                                                              \
  X(LW_BINARY_MUL, "mul", LW_PLAIN)                                                                \
  X(LW_BINARY_DIV, "div", LW_FLOATS)                                                               \
  X(LW_BINARY_DIV_FLOOR, "div_floor", LW_NUMBERS, LW_ROUNDS)                                       \
  X(LW_BINARY_DIV_TRUNC, "div_trunc", LW_NUMBERS, LW_ROUNDS)                                       \
  X(LW_BINARY_REMAINDER, "remainder", LW_NUMBERS, LW_ROUNDS)                                       \
  X(LW_BINARY_FMOD, "fmod", LW_NUMBERS, LW_ROUNDS)                                                 \
  X(LW_BINARY_POW, "pow", LW_NUMBERS)                                                              \
  X(LW_BINARY_MAX, "max", LW_PLAIN) /* keeps NaN */                                                \
  X(LW_BINARY_MIN, "min", LW_PLAIN)                                                                \
  X(LW_BINARY_ATAN2, "atan2", LW_FLOATS)                                                           \
  X(LW_BINARY_HYPOT, "hypot", LW_FLOATS)                                                           \
  X(LW_BINARY_COPYSIGN, "copysign", LW_FLOATS)                                                     \
  X(LW_BINARY_PRELU, "prelu", LW_FLOATS) /* a > 0 ? a : a * b */                                   \
  X(LW_BINARY_AND, "and", LW_BITS)                                                                 \
  X(LW_BINARY_OR, "or", LW_BITS)                                                                   \
  X(LW_BINARY_XOR, "xor", LW_BITS)                                                                 \
  X(LW_BINARY_SHIFT_LEFT, "shift_left", LW_INTEGERS)                                               \
  X(LW_BINARY_SHIFT_RIGHT, "shift_right", LW_INTEGERS)                                             \
  X(LW_BINARY_EQ, "eq", LW_PLAIN, LW_GIVES_BOOL)                                                   \
  X(LW_BINARY_NE, "ne", LW_PLAIN, LW_GIVES_BOOL)                                                   \
  X(LW_BINARY_LT, "lt", LW_PLAIN, LW_GIVES_BOOL)                                                   \
  X(LW_BINARY_LE, "le", LW_PLAIN, LW_GIVES_BOOL)                                                   \
  X(LW_BINARY_GT, "gt", LW_PLAIN, LW_GIVES_BOOL)                                                   \
  X(LW_BINARY_GE, "ge", LW_PLAIN, LW_GIVES_BOOL)

// On bool, max is "any" and min is "all". ARGMAX and ARGMIN give the first such int64 position,
// counted row-major over the reduced axes. Only sum, prod, mean, variance and logsumexp may reduce
// nothing.
#define LW_REDUCE_FUNCTIONS(X)                                                                     \
  X(LW_REDUCE_SUM, "sum", LW_PLAIN)                                                                \
  X(LW_REDUCE_PROD, "prod", LW_PLAIN)                                                              \
  X(LW_REDUCE_MAX, "max", LW_PLAIN)                                                                \
  X(LW_REDUCE_MIN, "min", LW_PLAIN)                                                                \
  X(LW_REDUCE_LOGSUMEXP, "logsumexp", LW_FLOATS)                                                   \
  X(LW_REDUCE_MEAN, "mean", LW_FLOATS)                                                             \
  X(LW_REDUCE_VARIANCE, "variance", LW_FLOATS) /* divides by max(0, count - correction) */         \
  X(LW_REDUCE_ARGMAX, "argmax", LW_PLAIN)                                                          \
  X(LW_REDUCE_ARGMIN, "argmin", LW_PLAIN)

#define LW_NORM_FUNCTIONS(X) X(LW_NORM_LAYER, "layer", LW_FLOATS) X(LW_NORM_RMS, "rms", LW_FLOATS)

// ARGMAX gives int64 positions, counted row-major over the input's spatial dimensions.
#define LW_POOL_FUNCTIONS(X)                                                                       \
  X(LW_POOL_MAX, "max", LW_NUMBERS)                                                                \
  X(LW_POOL_AVERAGE, "average", LW_NUMBERS)                                                        \
  X(LW_POOL_ARGMAX, "argmax", LW_NUMBERS)

// uint8 is resized in fixed point, as fallback/taps.h describes, and only in two dimensions.
#define LW_RESAMPLE_FUNCTIONS(X)                                                                   \
  X(LW_RESAMPLE_NEAREST, "nearest", LW_PLAIN)                                                      \
  X(LW_RESAMPLE_NEAREST_EXACT, "nearest_exact", LW_PLAIN)                                          \
  X(LW_RESAMPLE_LINEAR, "linear", LW_FLOATS | 1 << LW_U8)                                          \
  X(LW_RESAMPLE_CUBIC, "cubic", LW_FLOATS | 1 << LW_U8)

#define LW_GRID_FUNCTIONS(X)                                                                       \
  X(LW_GRID_NEAREST, "nearest", LW_FLOATS)                                                         \
  X(LW_GRID_LINEAR, "linear", LW_FLOATS)                                                           \
  X(LW_GRID_CUBIC, "cubic", LW_FLOATS)

// An empty bag gives zeros.
#define LW_BAG_FUNCTIONS(X)                                                                        \
  X(LW_BAG_SUM, "sum", LW_FLOATS)                                                                  \
  X(LW_BAG_MEAN, "mean", LW_FLOATS)                                                                \
  X(LW_BAG_MAX, "max", LW_FLOATS)

#define LW_PAD_FUNCTIONS(X)                                                                        \
  X(LW_PAD_CONSTANT, "constant", LW_PLAIN)                                                         \
  X(LW_PAD_REFLECT, "reflect", LW_PLAIN)                                                           \
  X(LW_PAD_REPLICATE, "replicate", LW_PLAIN)

// How a written value meets the one in its place. Among equal indices the last replacement stays.
#define LW_PUT_FUNCTIONS(X)                                                                        \
  X(LW_PUT_REPLACE, "replace", LW_MOVABLE)                                                         \
  X(LW_PUT_SUM, "sum", LW_PLAIN)                                                                   \
  X(LW_PUT_PROD, "prod", LW_PLAIN)                                                                 \
  X(LW_PUT_MAX, "max", LW_PLAIN)                                                                   \
  X(LW_PUT_MIN, "min", LW_PLAIN)

// How choose_scale maps a block's range, widened to hold zero, onto [min, max].
#define LW_SCALE_FUNCTIONS(X)                                                                      \
  X(LW_SCALE_ASYMMETRIC, "asymmetric", LW_FLOATS) X(LW_SCALE_SYMMETRIC, "symmetric", LW_FLOATS)

#define LW_ENUMERATOR(enumerator, ...) enumerator,
typedef enum lw_unary { LW_UNARY_FUNCTIONS(LW_ENUMERATOR) LW_UNARY_COUNT } lw_unary;
typedef enum lw_binary { LW_BINARY_FUNCTIONS(LW_ENUMERATOR) LW_BINARY_COUNT } lw_binary;
typedef enum lw_reduce { LW_REDUCE_FUNCTIONS(LW_ENUMERATOR) LW_REDUCE_COUNT } lw_reduce;
enum { LW_NORM_FUNCTIONS(LW_ENUMERATOR) };
enum { LW_POOL_FUNCTIONS(LW_ENUMERATOR) };
enum { LW_RESAMPLE_FUNCTIONS(LW_ENUMERATOR) };
enum { LW_GRID_FUNCTIONS(LW_ENUMERATOR) };
enum { LW_BAG_FUNCTIONS(LW_ENUMERATOR) };
enum { LW_PAD_FUNCTIONS(LW_ENUMERATOR) };
enum { LW_PUT_FUNCTIONS(LW_ENUMERATOR) };
enum { LW_SCALE_FUNCTIONS(LW_ENUMERATOR) };

#define LW_FUNCTION(enumerator, ...) [enumerator] = {.name = __VA_ARGS__},

// Whether the function has any of the traits.
static inline bool lw_unary_is(lw_unary fn, uint32_t traits) {
  static const lw_function functions[] = {LW_UNARY_FUNCTIONS(LW_FUNCTION)};
  return functions[fn].traits & traits;
}

static inline bool lw_binary_is(lw_binary fn, uint32_t traits) {
  static const lw_function functions[] = {LW_BINARY_FUNCTIONS(LW_FUNCTION)};
  return functions[fn].traits & traits;
}

static inline bool lw_gives_positions(lw_reduce fn) {
  return fn == LW_REDUCE_ARGMAX || fn == LW_REDUCE_ARGMIN;
}

static inline bool lw_resample_is_nearest(int32_t fn) {
  return fn == LW_RESAMPLE_NEAREST || fn == LW_RESAMPLE_NEAREST_EXACT;
}

enum { LW_MAX_SPATIAL = 3 };

#endif
