// embedding_bag. An item is a bag.
#include "fallback/bags.h"

#include <inttypes.h>

#include "fallback/wide.h"

lw_bags lw_bags_of(const lw_call *call) {
  return (lw_bags){call->attrs->fn, call->attrs->bag.padding,   call->inputs[0], call->inputs[1],
                   call->inputs[2], lw_optional_input(call, 3), call->outputs[0]};
}

static lw_status check_bags(const lw_call *call, lw_error *error) {
  const lw_bags bags = lw_bags_of(call);
  for (size_t i = 0; i < (size_t)bags.out->dims[0]; i++) {
    lw_bag bag;
    if (!lw_bag_of(&bags, i, &bag))
      return lw_fail(error, LW_BAD_DATA,
                     "the offsets must start at 0 and ascend within the %" PRId64
                     " indices, and those of bag %zu do not",
                     bags.indices->dims[0], i);
    for (size_t k = bag.begin; k < bag.end; k++) {
      const int64_t index = lw_index_at(bags.indices, k);
      if (index < 0 || index >= bags.table->dims[0])
        return lw_fail(error, LW_BAD_DATA,
                       "index %" PRId64 " is out of range for axis 0, of size %" PRId64, index,
                       bags.table->dims[0]);
    }
  }
  return LW_OK;
}

// As in eager, a maximum keeps a NaN only from the first row.
static void reduce_bag(const lw_bags *bags, lw_bag bag, size_t column, size_t count, lw_wide *acc) {
  const lw_tensor *table = bags->table;
  const bool is_wide = table->dtype == LW_F64;
  bool is_first = true;
  lw_wide_fill(acc, count, (lw_wide){.real = 0});
  for (size_t k = bag.begin; k < bag.end; k++) {
    const int64_t index = lw_index_at(bags->indices, k);
    if (index == bags->padding) continue;
    lw_wide row[LW_CHUNK], weight = {.real = 1};
    lw_wide_load(table, index * table->strides[0] + (ptrdiff_t)column * table->strides[1],
                 table->strides[1], count, row);
    if (bags->weights)
      lw_wide_load(bags->weights, (ptrdiff_t)k * bags->weights->strides[0], 1, 1, &weight);
    for (size_t i = 0; i < count; i++) {
      const double x = row[i].real, total = acc[i].real;
      if (bags->fn == LW_BAG_MAX)
        acc[i].real = is_first || x > total ? x : total;
      else
        acc[i].real =
            is_wide ? fma(x, weight.real, total) : fmaf((float)x, (float)weight.real, (float)total);
    }
    is_first = false;
  }
  const double divisor =
      lw_rounded_as(is_wide ? LW_F64 : LW_F32, (double)lw_bag_divisor(bags, bag));
  for (size_t i = 0; i < count; i++) acc[i].real /= divisor;
}

static lw_work plan_bags(const lw_call *call) {
  const lw_tensor *out = call->outputs[0];
  return (lw_work){.items = (size_t)out->dims[0],
                   .cycles = 4 * lw_tensor_count(call->inputs[1]) * lw_row_width(out)};
}

static void run_bags(const lw_call *call, size_t begin, size_t end) {
  const lw_bags bags = lw_bags_of(call);
  const size_t width = lw_row_width(bags.out);
  for (size_t i = begin; i < end; i++) {
    lw_bag bag;
    lw_bag_of(&bags, i, &bag);
    for (size_t column = 0; column < width; column += LW_CHUNK) {
      const size_t count = LW_MIN(width - column, LW_CHUNK);
      lw_wide acc[LW_CHUNK];
      reduce_bag(&bags, bag, column, count, acc);
      lw_wide_store(bags.out, (ptrdiff_t)(i * width + column), count, acc);
    }
  }
}

const lw_fallback lw_fallback_bags = {.plan = plan_bags, .run = run_bags, .check = check_bags};
