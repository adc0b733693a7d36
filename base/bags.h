// The bags of embedding_bag, which the fallback and the kernels reduce alike, bit for bit: in fp32
// (float64 for a table of that), row after row, with one FMA for each weight.
#ifndef LW_BASE_BAGS_H
#define LW_BASE_BAGS_H

#include "base/functions.h"

// Of a vector of int64 or int32.
static inline int64_t lw_index_at(const lw_tensor *indices, size_t i) {
  const ptrdiff_t at = (ptrdiff_t)i * indices->strides[0];
  return indices->dtype == LW_I64 ? ((const int64_t *)indices->data)[at]
                                  : ((const int32_t *)indices->data)[at];
}

typedef struct lw_bags {
  int32_t fn;
  int64_t padding; // an index that no bag takes; negative for none
  const lw_tensor *table, *indices, *offsets, *weights, *out; // the weights may be NULL
} lw_bags;

// The indices [begin, end). Eager's mean of the last bag counts those after it too.
typedef struct lw_bag {
  size_t begin, end, counted_end;
} lw_bag;

// False unless the offsets start at zero, and ascend within the indices.
static inline bool lw_bag_of(const lw_bags *bags, size_t i, lw_bag *bag) {
  const int64_t count = bags->indices->dims[0], begin = lw_index_at(bags->offsets, i);
  const int64_t end =
      i + 1 < (size_t)bags->offsets->dims[0] ? lw_index_at(bags->offsets, i + 1) : count;
  *bag = (lw_bag){(size_t)begin, (size_t)end,
                  (size_t)(i + 1 == (size_t)bags->out->dims[0] ? count : end)};
  return (i == 0 ? begin == 0 : begin >= 0) && begin <= end && end <= count;
}

// What the bag's sum is divided by.
static inline size_t lw_bag_divisor(const lw_bags *bags, lw_bag bag) {
  if (bags->fn != LW_BAG_MEAN) return 1;
  size_t count = bag.counted_end - bag.begin;
  for (size_t i = bag.begin; bags->padding >= 0 && i < bag.counted_end; i++)
    count -= lw_index_at(bags->indices, i) == bags->padding;
  return LW_MAX(count, 1);
}

#endif
