// embedding_bag, for a table of fp32, fp16 or bf16 whose rows are contiguous.
#ifndef LW_SIMD_REDUCE_BAGS_H
#define LW_SIMD_REDUCE_BAGS_H

#include "base/bags.h"
#include "simd/dispatch.h"

typedef struct lw_bags_kernels {
  const char *name;
  // Does bags [begin, end). Stops at a bad offset or index, and returns false.
  bool (*reduce)(const lw_bags *bags, size_t begin, size_t end);
} lw_bags_kernels;

LW_KERNEL_FAMILY(lw_bags_kernels, bags)

#endif
