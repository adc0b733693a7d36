// What may follow a GEMM within its step.
#ifndef LW_BASE_ACTIVATION_H
#define LW_BASE_ACTIVATION_H

#include "base/attrs.h"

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
  LW_MULTIPLY_AFTER
} lw_combine;

#endif
