// Reductions, in a family for fp32, fp16 and bf16 and one for integers and bool. Short runs of
// floats are summed in fp32, and those sums in float64.
#ifndef LW_SIMD_REDUCE_REDUCE_H
#define LW_SIMD_REDUCE_REDUCE_H

#include "base/functions.h"
#include "base/loops.h"
#include "simd/dispatch.h"

enum {
  LW_MAX_REDUCED_COLUMNS = 256,
  LW_REDUCED_TYPES = LW_DTYPES_WITH(LW_TYPE_IN_F32) | 1 << LW_I64 | 1 << LW_I32 | 1 << LW_U8 |
      1 << LW_BOOL,
};

// Results are adjacent, and are int64 for argmax and argmin.
typedef struct lw_reduction {
  lw_reduce fn;
  lw_dtype dtype;
  double correction;
  // What one result covers: a run at each position of the nest, which is not empty.
  lw_loops nest;
  lw_loop run;
  bool squares; // a sum or a mean of fp32 is that of the elements' squares, each rounded
  bool upcasts; // results of floats are fp32, whatever the dtype
  void *means;  // unless NULL, a variance also stores its means here, as it does its results
  size_t ahead; // how many bytes ahead a kernel may prefetch
} lw_reduction;

// A result before it is rounded, with what is needed to join it to those of further elements.
typedef struct lw_summary {
  // The sum for a mean, the squared deviations' for a variance, and the extreme for a position.
  union {
    double real;
    int64_t whole;
  };
  double mean;      // for a variance
  int64_t position; // for argmax and argmin
} lw_summary;

typedef struct lw_reduce_kernels {
  const char *name;
  // For runs of adjacent elements. Each result's elements lie `stride` after the last one's.
  void (*reduce_rows)(const lw_reduction *job, const void *x, ptrdiff_t stride, size_t count,
                      void *out);
  // For runs of any stride, and up to LW_MAX_REDUCED_COLUMNS results whose elements are adjacent.
  void (*reduce_columns)(const lw_reduction *job, const void *x, size_t count, void *out);
  // For one result, as reduce_rows takes it.
  lw_summary (*summarize)(const lw_reduction *job, const void *x);
  // For results as reduce_columns takes them, with summaries `spacing` apart. Only floats have it.
  void (*summarize_columns)(const lw_reduction *job, const void *x, size_t count, lw_summary *out,
                            size_t spacing);
} lw_reduce_kernels;

LW_KERNEL_FAMILY(lw_reduce_kernels, reduce)
LW_KERNEL_FAMILY(lw_reduce_kernels, reduce_whole)

static inline const lw_reduce_kernels *lw_reduce_kernels_of(const lw_cpu *cpu, lw_dtype dtype) {
  return lw_is_float(dtype) ? lw_reduce_kernels_for(cpu) : lw_reduce_whole_kernels_for(cpu);
}

#endif
