// grouped_linear. An item is one block of the result, whose rows may belong to several groups.
#include "base/row_groups.h"
#include "fallback/block.h"
#include "fallback/fallback.h"

static size_t blocks_along(const lw_call *call, int32_t axis) {
  return lw_divide_up((size_t)call->outputs[0]->dims[axis], LW_BLOCK);
}

static lw_work plan_grouped_gemm(const lw_call *call) {
  const uint64_t terms = lw_tensor_count(call->outputs[0]) * (size_t)call->inputs[0]->dims[1];
  return (lw_work){.items = blocks_along(call, 0) * blocks_along(call, 1),
                   .cycles = 2 * terms,
                   .scratch_bytes = sizeof(lw_wide_tile),
                   .flops = 2 * terms};
}

static lw_status check_ends(const lw_call *call, lw_error *error) {
  return lw_check_group_ends(call->inputs[2], call->inputs[0]->dims[0], error);
}

// The first group that ends after the row, or else the number of groups.
static size_t group_of(const lw_tensor *ends, int64_t row) {
  size_t low = 0, high = (size_t)ends->dims[0];
  while (low < high) {
    const size_t middle = (low + high) / 2;
    if (lw_group_end(ends, middle) > row)
      high = middle;
    else
      low = middle + 1;
  }
  return low;
}

static void run_block(const lw_call *call, int64_t row, size_t column_block) {
  const lw_tensor *x = call->inputs[0], *ends = call->inputs[2], *out = call->outputs[0];
  const lw_tensor weight = lw_unstacked(call->inputs[1], ends->dims[0]);
  const int64_t last = LW_MIN(row + LW_BLOCK, out->dims[0]);
  lw_wide_tile *block = call->scratch;
  while (row < last) {
    const size_t group = group_of(ends, row);
    const bool has_group = group < (size_t)ends->dims[0];
    const int64_t end = has_group ? LW_MIN(lw_group_end(ends, group), last) : last;
    lw_lines left = lw_lines_of(x, row * x->strides[0], 0, 0, 1);
    left.count = (size_t)(end - row);
    const lw_lines right = lw_lines_of(
        &weight, has_group ? (ptrdiff_t)group * weight.strides[0] : 0, 1, column_block, 2);
    lw_wide_tile_multiply(block, &left, &right, has_group ? (size_t)x->dims[1] : 0);
    for (size_t i = 0; row < end; i++, row++)
      lw_wide_store(out, row * out->dims[1] + (ptrdiff_t)column_block * LW_BLOCK, right.count,
                    block->acc[i]);
  }
}

static void run_grouped_gemm(const lw_call *call, size_t begin, size_t end) {
  const size_t column_blocks = blocks_along(call, 1);
  for (size_t item = begin; item < end; item++)
    run_block(call, (int64_t)(item / column_blocks) * LW_BLOCK, item % column_blocks);
}

const lw_fallback lw_fallback_grouped_gemm = {
    .plan = plan_grouped_gemm, .run = run_grouped_gemm, .check = check_ends};
