// The end of every GEMM and convolution, from fp32 accumulators to the stored result:
//
//   output = activation((acc + bias) * scale + shift [+ operand]) [+ or * operand]
#ifndef LW_SIMD_GEMM_EPILOGUE_H
#define LW_SIMD_GEMM_EPILOGUE_H

#include "base/functions.h"
#include "simd/dispatch.h"

// A number for each column, in fp32, fp16 or bf16. It is left out if `data` is NULL.
typedef struct lw_by_column {
  const void *data;
  lw_dtype dtype;
  bool uniform; // one element serves every column
} lw_by_column;

typedef struct lw_activation {
  lw_unary fn;
  float alpha, beta;
} lw_activation;

#define LW_NO_ACTIVATION ((lw_activation){LW_UNARY_CLAMP, -__builtin_inff(), __builtin_inff()})

#define LW_ACTIVATIONS(X)                                                                          \
  X(LW_UNARY_CLAMP)                                                                                \
  X(LW_UNARY_GELU)                                                                                 \
  X(LW_UNARY_GELU_TANH)                                                                            \
  X(LW_UNARY_SILU)                                                                                 \
  X(LW_UNARY_SIGMOID)                                                                              \
  X(LW_UNARY_TANH)                                                                                 \
  X(LW_UNARY_HARDSWISH)                                                                            \
  X(LW_UNARY_HARDSIGMOID)                                                                          \
  X(LW_UNARY_LEAKY_RELU)

static inline bool lw_is_activation(lw_unary fn) {
#define LW_OR_IS(function) || fn == (function)
  return false LW_ACTIVATIONS(LW_OR_IS);
}

typedef enum lw_combine {
  LW_NO_OPERAND,
  LW_ADD_BEFORE,
  LW_ADD_AFTER,
  LW_MULTIPLY_AFTER,
  LW_ADD_REQUANTIZED, // after a clamp
} lw_combine;

// The sum of two quantized or fp32 tensors, where y is the clamped result, first rounded if
// `rounds`:
//
//   clamp((y - zero) * gain + (operand - operand_zero) * operand_gain + shift, low, high)
typedef struct lw_requantization {
  bool rounds;
  lw_dtype operand_dtype;   // int8 or fp32
  float zero, operand_zero; // these cost time, unless both are zero
  float gain, operand_gain, shift, low, high;
} lw_requantization;

typedef struct lw_epilogue {
  lw_by_column bias, scale, shift; // no bias for int8, or with a requantization
  lw_activation activation;
  lw_combine combine;
  const void *operand; // of the output's type and layout; it may be the output itself
  void *output;
  lw_dtype
      dtype; // a float type; or int8, which is rounded, and needs a clamp that keeps it in range
  lw_requantization requantization; // for LW_ADD_REQUANTIZED, whose output is int8 or fp32
} lw_epilogue;

// acc[r * stride + c] belongs to column `column + c`, and to element offsets[r] + column + c of
// the output. Nothing outside the rectangle is touched.
typedef struct lw_accumulators {
  const float *acc;
  size_t stride;
  const ptrdiff_t *offsets;
  size_t rows, column, columns;
} lw_accumulators;

typedef struct lw_epilogue_kernels {
  const char *name;
  // Fastest on a few rows of many columns, while the accumulators are still in the first-level
  // cache.
  void (*finish)(const lw_epilogue *epilogue, const lw_accumulators *acc);
} lw_epilogue_kernels;

LW_KERNEL_FAMILY(lw_epilogue_kernels, epilogue)

#endif
