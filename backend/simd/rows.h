// What the steps of the row kernels share: names, and the walk over strided rows on all threads.
#ifndef LW_BACKEND_SIMD_ROWS_H
#define LW_BACKEND_SIMD_ROWS_H

#include "backend/step.h"
#include "simd/rows/rows.h"

static inline const char *lw_not_computed_in_f32(lw_dtype dtype) {
  return dtype == LW_F64 ? "the SIMD kernels compute in float32, not float64"
                         : "the SIMD kernels have no integer arithmetic";
}

// Why the kernels cannot take the node's inputs, or NULL. All but the first may be bool.
const char *lw_refuse_dtypes(const lw_graph *graph, const lw_node *node);

// Claims the offered node alone, with one need for all its inputs.
const char *lw_claim_alone(const lw_offer *offer, lw_claim *claim, const lw_runner *runner,
                           lw_need need);

// A node that works on the last axis, between a permutation that moves another there and one that
// moves it back.
typedef struct lw_moved_axis {
  const lw_node *before, *after;
  int32_t axis; // in the tensors on either side, or -1 if the node has no such neighbours
} lw_moved_axis;

lw_moved_axis lw_find_moved_axis(const lw_offer *offer);
// Claims all three, for a step that reads and writes those dense tensors and so transposes nothing.
void lw_claim_unmoved(const lw_moved_axis *moved, lw_claim *claim, const lw_runner *runner);

// "family.f16" and so on, as static text.
#define LW_KERNEL_NAME(family, dtype)                                                              \
  ((dtype) == LW_F16 ? family ".f16" : (dtype) == LW_BF16 ? family ".bf16" : family ".f32")

// Does `count` rows, which `rows` gives for each tensor.
typedef void lw_rows_task(const lw_step *step, size_t thread, const lw_rows *rows, size_t count);

// Covers every row of tensors[0], which the others broadcast to.
void lw_for_rows(const lw_step *step, const lw_tensor *const *tensors, int32_t count,
                 double cycles_per_element, lw_rows_task *task);

#endif
