// Rows that lie in groups, one after another, as the tokens of a mixture's experts do. A vector of
// int32 or int64 says where each group ends. Rows after the last end belong to none.
#ifndef LW_BASE_ROW_GROUPS_H
#define LW_BASE_ROW_GROUPS_H

#include "base/error.h"
#include "base/tensor.h"

static inline int64_t lw_group_end(const lw_tensor *ends, size_t group) {
  const ptrdiff_t at = (ptrdiff_t)group * ends->strides[0];
  return ends->dtype == LW_I64 ? ((const int64_t *)ends->data)[at]
                               : ((const int32_t *)ends->data)[at];
}

static inline lw_status lw_check_group_ends(const lw_tensor *ends, int64_t rows, lw_error *error) {
  int64_t begin = 0;
  for (size_t group = 0; group < (size_t)ends->dims[0]; group++) {
    const int64_t end = lw_group_end(ends, group);
    if (end < begin || end > rows)
      return lw_fail(error, LW_BAD_DATA,
                     "the offsets of groups must ascend within the %lld rows, but group %zu begins "
                     "at %lld and ends at %lld",
                     (long long)rows, group, (long long)begin, (long long)end);
    begin = end;
  }
  return LW_OK;
}

// The weight of a grouped_linear as [groups, N, K], if it is stacked.
static inline lw_tensor lw_unstacked(const lw_tensor *weight, int64_t groups) {
  if (weight->rank == 3) return *weight;
  const int64_t n = weight->dims[0] / groups;
  return (lw_tensor){.data = weight->data,
                     .dtype = weight->dtype,
                     .rank = 3,
                     .dims = {groups, n, weight->dims[1]},
                     .strides = {n * weight->strides[0], weight->strides[0], weight->strides[1]}};
}

#endif
