// What the steps of the row kernels share: names, and the walk over strided rows on all threads.
#ifndef LW_BACKEND_SIMD_ROWS_H
#define LW_BACKEND_SIMD_ROWS_H

#include "backend/step.h"
#include "simd/rows/rows.h"

#define LW_NO_FLOAT64 "the SIMD kernels compute in float32, not float64"

static inline const char *lw_not_computed_in_f32(lw_dtype dtype) {
  return dtype == LW_F64 ? LW_NO_FLOAT64 : "the SIMD kernels have no integer arithmetic";
}

// "family.f16" and so on, as static text.
#define LW_KERNEL_NAME(family, dtype)                                                              \
  ((dtype) == LW_F16 ? family ".f16" : (dtype) == LW_BF16 ? family ".bf16" : family ".f32")

// Does `count` rows, which `rows` gives for each tensor.
typedef void lw_rows_task(const lw_step *step, size_t thread, const lw_rows *rows, size_t count);

// Covers every row of tensors[0], which the others broadcast to.
void lw_for_rows(const lw_step *step, const lw_tensor *const *tensors, int32_t count,
                 double cycles_per_element, lw_rows_task *task);

#endif
