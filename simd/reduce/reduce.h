// Reductions of fp32, fp16 and bf16: every lw_reduce but the product. Short runs are summed in
// fp32, and those sums in float64.
#ifndef LW_SIMD_REDUCE_REDUCE_H
#define LW_SIMD_REDUCE_REDUCE_H

#include "base/functions.h"
#include "base/loops.h"
#include "simd/dispatch.h"

enum { LW_MAX_REDUCED_COLUMNS = 256 };

// Results are adjacent, and are int64 for argmax and argmin.
typedef struct lw_reduction {
  lw_reduce fn;
  lw_dtype dtype;
  double correction;
  // What one result covers: a run at each position of the nest, which is not empty.
  lw_loops nest;
  lw_loop run;
} lw_reduction;

typedef struct lw_reduce_kernels {
  const char *name;
  // For runs of adjacent elements. Each result's elements lie `stride` after the last one's.
  void (*reduce_rows)(const lw_reduction *job, const void *x, ptrdiff_t stride, size_t count,
                      void *out);
  // For runs of any stride, and up to LW_MAX_REDUCED_COLUMNS results whose elements are adjacent.
  void (*reduce_columns)(const lw_reduction *job, const void *x, size_t count, void *out);
} lw_reduce_kernels;

LW_KERNEL_FAMILY(lw_reduce_kernels, reduce)

#endif
