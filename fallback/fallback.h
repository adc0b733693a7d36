// Portable C for every op that is not a view: the last resort, and the reference in tests.
#ifndef LW_FALLBACK_FALLBACK_H
#define LW_FALLBACK_FALLBACK_H

#include "graph/attrs.h"
#include "graph/error.h"
#include "graph/tensor.h"

// One op on tensors that its rule accepts. Inputs have any strides, and are NULL where left out.
// Outputs are dense. For index_put and scatter, the output may be the first input's memory.
typedef struct lw_call {
  lw_op op;
  const lw_attrs *attrs;
  const lw_tensor *const *inputs;
  size_t input_count;
  const lw_tensor *const *outputs;
} lw_call;

// Does the whole call on this thread. It allocates any scratch memory itself.
lw_status lw_fallback_evaluate(const lw_call *call, lw_error *error);

#endif
