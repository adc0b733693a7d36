// The ops, what they mean, and their attributes. Kernels may include this: it knows nothing of
// graphs. graph/ops/ops.c gives the names; those are stored, never the numbers. graph/ops/ops.h
// tells views and elementwise ops by their place in the list.
//
// "?" marks an optional input. Operands broadcast as in NumPy, but a dimension that varies between
// calls never stretches. Axes are never negative. Images are channels-last, [N, spatial..., C],
// with one to three spatial dimensions. Unless said otherwise, operands and result share one dtype.
#ifndef LW_BASE_ATTRS_H
#define LW_BASE_ATTRS_H

#include "lanewise.h"

typedef enum lw_op {
  // Views, which the memory plan handles without an engine.
  LW_OP_IDENTITY,  // (x) marks a model's boundary; private
  LW_OP_RESHAPE,   // (x; shape)
  LW_OP_PERMUTE,   // (x; order) result axis i is axis order[i] of x
  LW_OP_SLICE,     // (x; axis, start, length, step) a negative step walks backwards from start
  LW_OP_BROADCAST, // (x; shape)
  LW_OP_RESTRIDE,  // (x; shape, strides, offset) over x's elements in row-major order
  LW_OP_BITCAST,   // (x; dtype) between types of one size, never to bool

  LW_OP_CAST,   // (x; dtype)
  LW_OP_UNARY,  // (x; fn, alpha, beta)
  LW_OP_BINARY, // (a, b; fn) beside fp16 or bf16, one operand may be an fp32 of rank 0
  LW_OP_WHERE,  // (condition, a, b)
  LW_OP_AFFINE, // (x, scale, shift) x * scale + shift, both of fp32 (of float64 if x is)

  LW_OP_REDUCE,  // (x; fn, axes, correction) keeps the axes, with one element each
  LW_OP_SCAN,    // (x; fn, axis) running sum, prod, max, min or logsumexp
  LW_OP_SORT,    // (x; axis, count, descending) -> the first `count` values, their int64 indices
  LW_OP_SOFTMAX, // (x; log) over the last axis
  LW_OP_NORM,    // (x, weight?, bias?; fn, epsilon) over the last axis; vectors of any float type

  LW_OP_LINEAR, // (x [..., K], weight [N, K], bias? [N]) the bias may also be fp32
  LW_OP_MATMUL, // (a [..., M, K], b [..., K, N]) leading dimensions broadcast
  LW_OP_CONV,   // (x, weight [O, window..., C / groups], bias? [O]; lw_window_attrs) as for linear
  LW_OP_POOL,   // (x; lw_window_attrs)
  LW_OP_ADAPTIVE_POOL, // (x; fn, shape) shape is the result's spatial dimensions
  LW_OP_RESAMPLE,      // (x; lw_resample_attrs)
  // (q [B, Sq, H, D], k [B, Sk, G, D], v [B, Sk, G, Dv], mask?) -> [B, Sq, H, Dv]. Query head h
  // reads head h / (H / G). The mask broadcasts to [B, H, Sq, Sk]; it is bool (true attends), or of
  // any float type and added to the scaled scores.
  LW_OP_ATTENTION,
  // (x [..., D], cos, sin) x * cos + concat(-x[D/2:], x[:D/2]) * sin. The tables end in D, and
  // their other dimensions broadcast to x's.
  LW_OP_ROPE,

  LW_OP_CONCAT, // (x...; axis)
  LW_OP_PAD,    // (x, value? of rank 0; fn, before, after) one non-negative amount for every axis
  // Indices are int64 or int32, and one out of range is LW_BAD_DATA.
  // (x, indices...; axis, wrap) n indices broadcast together, and their shape replaces the n axes
  // from `axis` on.
  LW_OP_INDEX,
  // (x, values, indices...; axis, wrap, fn) x with `values` broadcast and put where `index` reads
  LW_OP_INDEX_PUT,
  LW_OP_GATHER,  // (x, indices; axis) as torch.gather
  LW_OP_SCATTER, // (x, values, indices; axis, fn, exclude_self) values have the indices' shape

  LW_OP_IOTA, // (; size) int64 0, 1, ..., size - 1
  LW_OP_SIZE, // (; size) int64 of rank 0

  // Scales (any float type; e8m0 too in dequantize) and zero points (any integer type; int4 too in
  // dequantize) have x's rank, and one element for each block of x.
  LW_OP_QUANTIZE,     // (x, scale, zero?) clamp(round(x * (levels * (1 / scale))) + zero, min, max)
  LW_OP_DEQUANTIZE,   // (q, scale, zero?) (q - zero) * scale / levels; q may be whole floats
  LW_OP_CHOOSE_SCALE, // (x; fn, block, min, max, epsilon, dtype) -> scale of dtype, int32 zero

  // (condition) -> true, of rank 0; LW_BAD_DATA, with the node's name as the message, unless every
  // element is true. It runs although nothing reads its result.
  LW_OP_ASSERT,

  LW_OP_COUNT
} lw_op;

// X(enumerator, name, the dtypes it takes). Functions follow torch's, and those from ISNAN on, and
// from EQ on, give bool.
#define LW_UNARY_FUNCTIONS(X)                                                                      \
  X(LW_UNARY_ABS, "abs", LW_NUMBERS)                                                               \
  X(LW_UNARY_NEG, "neg", LW_NUMBERS)                                                               \
  X(LW_UNARY_SIGN, "sign", LW_NUMBERS)                                                             \
  X(LW_UNARY_SQUARE, "square", LW_NUMBERS)                                                         \
  X(LW_UNARY_CLAMP, "clamp", LW_FLOATS) /* to [alpha, beta], keeping NaN; ReLU is [0, inf] */      \
  X(LW_UNARY_NOT, "not", LW_BITS)       /* bitwise, or logical on bool */                          \
  X(LW_UNARY_FLOOR, "floor", LW_FLOATS)                                                            \
  X(LW_UNARY_CEIL, "ceil", LW_FLOATS)                                                              \
  X(LW_UNARY_ROUND, "round", LW_FLOATS)                                                            \
  X(LW_UNARY_TRUNC, "trunc", LW_FLOATS)                                                            \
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
  X(LW_UNARY_ISNAN, "isnan", LW_FLOATS)                                                            \
  X(LW_UNARY_ISINF, "isinf", LW_FLOATS)

#define LW_BINARY_FUNCTIONS(X)                                                                     \
  X(LW_BINARY_ADD, "add", LW_PLAIN)                                                                \
  X(LW_BINARY_SUB, "sub", LW_NUMBERS)                                                              \
  X(LW_BINARY_MUL, "mul", LW_PLAIN)                                                                \
  X(LW_BINARY_DIV, "div", LW_FLOATS)                                                               \
  X(LW_BINARY_DIV_FLOOR, "div_floor", LW_NUMBERS) /* an integer zero divisor is LW_BAD_DATA */     \
  X(LW_BINARY_DIV_TRUNC, "div_trunc", LW_NUMBERS)                                                  \
  X(LW_BINARY_REMAINDER, "remainder", LW_NUMBERS)                                                  \
  X(LW_BINARY_FMOD, "fmod", LW_NUMBERS)                                                            \
  X(LW_BINARY_POW, "pow", LW_NUMBERS)                                                              \
  X(LW_BINARY_MAX, "max", LW_PLAIN) /* keeps NaN */                                                \
  X(LW_BINARY_MIN, "min", LW_PLAIN)                                                                \
  X(LW_BINARY_ATAN2, "atan2", LW_FLOATS)                                                           \
  X(LW_BINARY_COPYSIGN, "copysign", LW_FLOATS)                                                     \
  X(LW_BINARY_PRELU, "prelu", LW_FLOATS) /* a > 0 ? a : a * b */                                   \
  X(LW_BINARY_AND, "and", LW_BITS)                                                                 \
  X(LW_BINARY_OR, "or", LW_BITS)                                                                   \
  X(LW_BINARY_XOR, "xor", LW_BITS)                                                                 \
  X(LW_BINARY_SHIFT_LEFT, "shift_left", LW_INTEGERS)                                               \
  X(LW_BINARY_SHIFT_RIGHT, "shift_right", LW_INTEGERS)                                             \
  X(LW_BINARY_EQ, "eq", LW_PLAIN)                                                                  \
  X(LW_BINARY_NE, "ne", LW_PLAIN)                                                                  \
  X(LW_BINARY_LT, "lt", LW_PLAIN)                                                                  \
  X(LW_BINARY_LE, "le", LW_PLAIN)                                                                  \
  X(LW_BINARY_GT, "gt", LW_PLAIN)                                                                  \
  X(LW_BINARY_GE, "ge", LW_PLAIN)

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

#define LW_RESAMPLE_FUNCTIONS(X)                                                                   \
  X(LW_RESAMPLE_NEAREST, "nearest", LW_PLAIN)                                                      \
  X(LW_RESAMPLE_NEAREST_EXACT, "nearest_exact", LW_PLAIN)                                          \
  X(LW_RESAMPLE_LINEAR, "linear", LW_FLOATS)                                                       \
  X(LW_RESAMPLE_CUBIC, "cubic", LW_FLOATS)

#define LW_PAD_FUNCTIONS(X)                                                                        \
  X(LW_PAD_CONSTANT, "constant", LW_PLAIN)                                                         \
  X(LW_PAD_REFLECT, "reflect", LW_PLAIN)                                                           \
  X(LW_PAD_REPLICATE, "replicate", LW_PLAIN)

// How a written value meets the one in its place. Among equal indices the last replacement stays.
#define LW_PUT_FUNCTIONS(X)                                                                        \
  X(LW_PUT_REPLACE, "replace", LW_PLAIN)                                                           \
  X(LW_PUT_SUM, "sum", LW_PLAIN)                                                                   \
  X(LW_PUT_PROD, "prod", LW_PLAIN)                                                                 \
  X(LW_PUT_MAX, "max", LW_PLAIN)                                                                   \
  X(LW_PUT_MIN, "min", LW_PLAIN)

// How choose_scale maps a block's range, widened to hold zero, onto [min, max].
#define LW_SCALE_FUNCTIONS(X)                                                                      \
  X(LW_SCALE_ASYMMETRIC, "asymmetric", LW_FLOATS) X(LW_SCALE_SYMMETRIC, "symmetric", LW_FLOATS)

#define LW_ENUMERATOR(enumerator, name, dtypes) enumerator,
typedef enum lw_unary { LW_UNARY_FUNCTIONS(LW_ENUMERATOR) LW_UNARY_COUNT } lw_unary;
typedef enum lw_binary { LW_BINARY_FUNCTIONS(LW_ENUMERATOR) LW_BINARY_COUNT } lw_binary;
typedef enum lw_reduce { LW_REDUCE_FUNCTIONS(LW_ENUMERATOR) LW_REDUCE_COUNT } lw_reduce;
enum { LW_NORM_FUNCTIONS(LW_ENUMERATOR) };
enum { LW_POOL_FUNCTIONS(LW_ENUMERATOR) };
enum { LW_RESAMPLE_FUNCTIONS(LW_ENUMERATOR) };
enum { LW_PAD_FUNCTIONS(LW_ENUMERATOR) };
enum { LW_PUT_FUNCTIONS(LW_ENUMERATOR) };
enum { LW_SCALE_FUNCTIONS(LW_ENUMERATOR) };

enum { LW_MAX_SPATIAL = 3 };

typedef struct lw_list {
  int32_t count;
  int64_t at[LW_MAX_RANK];
} lw_list;

typedef struct lw_spatial_list {
  int32_t count;
  int64_t at[LW_MAX_SPATIAL];
} lw_spatial_list;

typedef struct lw_spatial_reals {
  int32_t count;
  double at[LW_MAX_SPATIAL];
} lw_spatial_reals;

// Once a node is built, each list has one entry for each spatial dimension.
typedef struct lw_window_attrs {
  lw_spatial_list window; // pool only
  lw_spatial_list stride, dilation;
  // Padding. A transposed convolution crops by it, and a negative `after` is its output padding.
  lw_spatial_list before, after;
  int64_t groups;     // conv
  bool transposed;    // conv
  bool ceil;          // pool: keep a partial last window, if it starts before `after`
  bool count_padding; // pool: an average counts padding
  int64_t divisor;    // pool: an average's divisor, if not zero
} lw_window_attrs;

typedef struct lw_resample_attrs {
  lw_spatial_list shape;   // sizes
  lw_spatial_reals scales; // torch's scale factors; zero, or left out, means result over input
  bool align_corners, antialias;
  // If the result's sides add up to no more than this, one that stays or doubles ignores its scale.
  int64_t snap_up_to;
} lw_resample_attrs;

typedef struct lw_quantize_attrs {
  lw_list block; // its extent on each axis, or zero for the whole axis; the last may be partial
  int64_t min, max;
  double levels;  // 1, unless a scale is the range that this many steps cover
  double epsilon; // the least scale that choose_scale gives
  bool ties_away; // rather than to even
} lw_quantize_attrs;

// A size in here may be a handle in a graph's node, and is a plain number for a kernel.
typedef struct lw_attrs { // NOLINT(bugprone-tagged-union-member-count): the op is the tag
  int32_t fn;
  int32_t axis;
  lw_dtype dtype;
  union {
    lw_list shape; // reshape, broadcast, adaptive_pool
    lw_list order;
    lw_size size;
    bool log;
    double epsilon;
    lw_window_attrs window;
    lw_resample_attrs resample;
    lw_quantize_attrs quantize;
    struct {
      lw_size start, length;
      int64_t step;
    } slice;
    struct {
      lw_list shape, strides;
      lw_size offset;
    } restride;
    struct {
      double alpha, beta;
    } unary;
    struct {
      lw_list axes; // ascending
      double correction;
    } reduce;
    struct {
      lw_size count;
      bool descending; // the sort is stable, and NaN is the largest value
    } sort;
    struct {
      double scale;
      bool causal; // query i sees keys 0 to i
      bool
          empty_is_nan; // a query whose keys are all hidden gives NaN, as a softmax does, not zeros
    } attention;
    struct {
      lw_list before, after;
    } pad;
    struct {
      bool wrap;         // negative indices count from the end
      bool exclude_self; // a place's first write replaces x's value, whatever `fn` is
    } index;
  };
} lw_attrs;

#endif
