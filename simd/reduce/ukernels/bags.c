#include "simd/reduce/bags.h"

#include "base/assert.h"
#include "simd/vec/vec.h"

// A table is far larger than the cache, so each row is asked for this many indices early.
enum { AHEAD = 32, LINE = 64, STRIP = 8 };

// `is_plain`: the indices are dense int64, with no padding.
LW_INLINE bool reduce_strip(lw_dtype dtype, bool is_max, bool is_plain, int vectors, size_t lanes,
                            const lw_bags *bags, lw_bag bag, size_t column, void *out) {
  const lw_tensor *indices = bags->indices, *weights = bags->weights;
  const int64_t *dense = indices->data;
  const size_t last = (size_t)indices->dims[0] - 1;
  const void *table = lw_float_at(dtype, bags->table->data, (ptrdiff_t)column);
  const uint64_t rows = (uint64_t)bags->table->dims[0];
  const ptrdiff_t stride = bags->table->strides[0];
  vf32 totals[STRIP];
  LW_UNROLL
  for (int j = 0; j < vectors; j++) totals[j] = vf32_zero();
  bool is_first = true;
  for (size_t k = bag.begin; k < bag.end; k++) {
    const int64_t index = is_plain ? dense[k] : lw_index_at(indices, k);
    const size_t ahead = LW_MIN(k + AHEAD, last);
    const int64_t later = is_plain ? dense[ahead] : lw_index_at(indices, ahead);
    if ((uint64_t)index >= rows) return false;
    const char *wanted = lw_float_at(dtype, table, ((uint64_t)later < rows ? later : 0) * stride);
    LW_UNROLL
    for (size_t byte = 0; byte < vectors * LW_LANES * lw_float_size(dtype); byte += LINE)
      __builtin_prefetch(wanted + byte);
    if (!is_plain && index == bags->padding) continue;
    const void *row = lw_float_at(dtype, table, index * stride);
    const vf32 weight = vf32_set(
        !is_max && weights ? lw_load_f32(weights->data, dtype, (ptrdiff_t)k * weights->strides[0])
                           : 1);
    LW_UNROLL
    for (int j = 0; j < vectors; j++) {
      const vf32 x = vf32_load_upto(dtype, row, j * LW_LANES, lanes);
      if (is_max)
        totals[j] = is_first ? x : vf32_select(vf32_lt(totals[j], x), x, totals[j]);
      else
        totals[j] = vf32_fma(x, weight, totals[j]);
    }
    is_first = false;
  }
  const size_t divisor = lw_bag_divisor(bags, bag);
  LW_UNROLL
  for (int j = 0; j < vectors; j++) {
    const vf32 y = divisor > 1 ? vf32_div(totals[j], vf32_set((float)divisor)) : totals[j];
    vf32_store_upto(dtype, out, column + j * LW_LANES, y, lanes);
  }
  return true;
}

LW_INLINE bool reduce_bag(lw_dtype dtype, bool is_max, bool is_plain, const lw_bags *bags,
                          lw_bag bag, void *out) {
  const size_t width = lw_row_width(bags->table);
  size_t column = 0;
  LW_UNROLL
  for (int vectors = STRIP; vectors > 1; vectors /= 2) {
    for (; column + vectors * LW_LANES <= width; column += vectors * LW_LANES)
      if (!reduce_strip(dtype, is_max, is_plain, vectors, LW_LANES, bags, bag, column, out))
        return false;
  }
  for (; column < width; column += LW_LANES)
    if (!reduce_strip(dtype, is_max, is_plain, 1, width - column, bags, bag, column, out))
      return false;
  return true;
}

LW_INLINE bool reduce_as(lw_dtype dtype, lw_bags bags, size_t begin, size_t end) {
  const bool is_plain =
      bags.indices->dtype == LW_I64 && bags.indices->strides[0] == 1 && bags.padding < 0;
  for (size_t i = begin; i < end; i++) {
    lw_bag bag;
    void *out = lw_tensor_at(bags.out, (int64_t)(i * lw_row_width(bags.out)));
    if (!lw_bag_of(&bags, i, &bag) ||
        !(bags.fn == LW_BAG_MAX ? reduce_bag(dtype, true, false, &bags, bag, out)
          : is_plain            ? reduce_bag(dtype, false, true, &bags, bag, out)
                                : reduce_bag(dtype, false, false, &bags, bag, out)))
      return false;
  }
  return true;
}

static bool reduce(const lw_bags *bags, size_t begin, size_t end) {
  const lw_tensor *table = bags->table;
  LW_ASSERT(lw_computes_in_f32(table->dtype) && (table->dims[1] <= 1 || table->strides[1] == 1));
  return LW_WITH_DTYPE(table->dtype, reduce_as, *bags, begin, end);
}

const lw_bags_kernels LW_TIER_SYMBOL(lw_bags_kernels) = {"bags_" LW_TIER_NAME, reduce};
