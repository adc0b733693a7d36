// The end of each product in a recurrent layer's step: from one row of accumulators to the state.
#ifndef LW_SIMD_RECURRENT_GATES_H
#define LW_SIMD_RECURRENT_GATES_H

#include "base/tensor.h"
#include "simd/dispatch.h"

// base/recurrent.h has the formulas.
typedef enum lw_gating {
  LW_GATE_LSTM,      // i, f, g, o -> c, and h
  LW_GATE_GRU,       // r, z, n -> h
  LW_GATE_RESET,     // r, z -> r h, and z in place of c
  LW_GATE_CANDIDATE, // n, and that z -> h
  LW_GATE_TANH,
  LW_GATE_RELU,
  LW_GATE_NOTHING, // the product itself, with no x
} lw_gating;

// Units [first, end) of one row. All pointers but `acc` are to unit 0, and all but the two of fp32
// are of `dtype`.
typedef struct lw_gates {
  lw_gating gating;
  lw_dtype dtype;
  size_t first, end;
  const float *acc; // for each `panel` units from `first` on, that many columns of each gate
  size_t panel, gates;
  const void *x, *bias; // gates are `units` apart; the bias may be NULL
  size_t units;
  const void *h;
  float *c;
  void *result, *copy; // the second may be NULL
} lw_gates;

typedef struct lw_gates_kernels {
  const char *name;
  void (*apply)(const lw_gates *job);
} lw_gates_kernels;

LW_KERNEL_FAMILY(lw_gates_kernels, gates)

#endif
