#include "simd/reduce/bags.h"

#include "base/assert.h"
#include "base/prefetch.h"
#include "simd/vec/pairs.h"

// A table is far larger than the cache, so each row is asked for this many indices early.
enum { AHEAD = 24, STRIP = 8 };

// The first two have dense int64 indices and no padding, and the second dense weights.
typedef enum variant { PLAIN_SUM, PLAIN_WEIGHTED_SUM, ANY_SUM, ANY_MAX } variant;

// What each row needs, copied from the tensors so that a bag's stores do not force reloads.
typedef struct operands {
  const lw_bags *bags;
  const char *table;
  const void *indices, *weights;
  size_t rows, width, row_bytes, last_index;
} operands;

LW_INLINE size_t index_at(variant kind, const operands *o, size_t k) {
  return (size_t)(kind < ANY_SUM ? ((const int64_t *)o->indices)[k]
                                 : lw_index_at(o->bags->indices, k));
}

LW_INLINE float weight_at(lw_dtype dtype, variant kind, const operands *o, size_t k) {
  if (kind == PLAIN_WEIGHTED_SUM) return lw_load_f32(o->weights, dtype, (ptrdiff_t)k);
  if (kind != ANY_SUM || !o->weights) return 1;
  return lw_load_f32(o->weights, dtype, (ptrdiff_t)k * o->bags->weights->strides[0]);
}

// Two vectors of bf16 are widened in half the steps as their even columns and their odd ones.
LW_INLINE bool is_unzipped(lw_dtype dtype, int vectors) { return dtype == LW_BF16 && vectors > 1; }

LW_INLINE vf32 load_columns(lw_dtype dtype, int vectors, const char *row, int j, size_t lanes) {
  if (!is_unzipped(dtype, vectors)) return vf32_load_upto(dtype, row, j * LW_LANES, lanes);
  vi32 pairs;
  memcpy(&pairs, row + j / 2 * sizeof pairs, sizeof pairs);
  return vf32_unzip_bf16(pairs, j % 2);
}

LW_INLINE bool reduce_strip(lw_dtype dtype, variant kind, int vectors, size_t lanes,
                            const operands *o, lw_bag bag, size_t column, void *out) {
  const char *table = o->table + column * lw_float_size(dtype);
  vf32 totals[STRIP];
  LW_UNROLL
  for (int j = 0; j < vectors; j++) totals[j] = vf32_zero();
  bool is_first = true;
  for (size_t k = bag.begin; k < bag.end; k++) {
    const size_t index = index_at(kind, o, k);
    if (index >= o->rows) return false;
    const size_t later = index_at(kind, o, LW_MIN(k + AHEAD, o->last_index)) * o->row_bytes;
    LW_UNROLL
    for (size_t byte = 0; byte < vectors * LW_LANES * lw_float_size(dtype); byte += LW_LINE_BYTES)
      lw_prefetch(table, later + byte);
    if (kind >= ANY_SUM && (int64_t)index == o->bags->padding) continue;
    const char *row = table + (ptrdiff_t)(index * o->row_bytes);
    const vf32 weight = vf32_set(weight_at(dtype, kind, o, k));
    LW_UNROLL
    for (int j = 0; j < vectors; j++) {
      const vf32 x = load_columns(dtype, vectors, row, j, lanes);
      if (kind == ANY_MAX)
        totals[j] = is_first ? x : vf32_select(vf32_lt(totals[j], x), x, totals[j]);
      else
        totals[j] = vf32_fma(x, weight, totals[j]);
    }
    is_first = false;
  }
  LW_UNROLL
  for (int j = 0; j < vectors; j += 2)
    if (is_unzipped(dtype, vectors)) vf32_zip(&totals[j], &totals[j + 1]);
  const size_t divisor = lw_bag_divisor(o->bags, bag);
  LW_UNROLL
  for (int j = 0; j < vectors; j++) {
    const vf32 y = divisor > 1 ? vf32_div(totals[j], vf32_set((float)divisor)) : totals[j];
    vf32_store_upto(dtype, out, column + j * LW_LANES, y, lanes);
  }
  return true;
}

LW_INLINE bool reduce_bags(lw_dtype dtype, variant kind, const operands *o, size_t begin,
                           size_t end) {
  void *results = o->bags->out->data;
  for (size_t i = begin; i < end; i++) {
    lw_bag bag;
    if (!lw_bag_of(o->bags, i, &bag)) return false;
    void *out = lw_float_at(dtype, results, (ptrdiff_t)(i * o->width));
    size_t column = 0;
    LW_UNROLL
    for (int vectors = STRIP; vectors > 1; vectors /= 2) {
      for (; column + vectors * LW_LANES <= o->width; column += vectors * LW_LANES)
        if (!reduce_strip(dtype, kind, vectors, LW_LANES, o, bag, column, out)) return false;
    }
    for (; column < o->width; column += LW_LANES)
      if (!reduce_strip(dtype, kind, 1, o->width - column, o, bag, column, out)) return false;
  }
  return true;
}

LW_INLINE bool reduce_as(lw_dtype dtype, lw_bags bags, size_t begin, size_t end) {
  const lw_tensor *table = bags.table, *indices = bags.indices, *weights = bags.weights;
  const operands o = {.bags = &bags,
                      .table = table->data,
                      .indices = indices->data,
                      .weights = weights ? weights->data : NULL,
                      .rows = (size_t)table->dims[0],
                      .width = lw_row_width(table),
                      .row_bytes = (size_t)table->strides[0] * lw_float_size(dtype),
                      .last_index = (size_t)indices->dims[0] - 1};
  if (bags.fn == LW_BAG_MAX) return reduce_bags(dtype, ANY_MAX, &o, begin, end);
  if (indices->dtype != LW_I64 || indices->strides[0] != 1 || bags.padding >= 0 ||
      (weights && weights->strides[0] != 1))
    return reduce_bags(dtype, ANY_SUM, &o, begin, end);
  return weights ? reduce_bags(dtype, PLAIN_WEIGHTED_SUM, &o, begin, end)
                 : reduce_bags(dtype, PLAIN_SUM, &o, begin, end);
}

static bool reduce(const lw_bags *bags, size_t begin, size_t end) {
  const lw_tensor *table = bags->table;
  LW_ASSERT(lw_computes_in_f32(table->dtype) && (table->dims[1] <= 1 || table->strides[1] == 1));
  return LW_WITH_DTYPE(table->dtype, reduce_as, *bags, begin, end);
}

const lw_bags_kernels LW_TIER_SYMBOL(lw_bags_kernels) = {"bags_" LW_TIER_NAME, reduce};
