// Linear and matmul. An item is one block of one matrix of the result.
#include "fallback/block.h"
#include "fallback/fallback.h"

typedef struct gemm {
  size_t matrices, rows, columns, depth, row_blocks, column_blocks;
} gemm;

static gemm gemm_of(const lw_call *call) {
  const lw_tensor *a = call->inputs[0], *out = call->outputs[0];
  const int32_t batch_axes = call->op == LW_OP_LINEAR ? 0 : out->rank - 2;
  const size_t rows = lw_tensor_span(out, batch_axes, out->rank - 1);
  const size_t columns = (size_t)out->dims[out->rank - 1];
  return (gemm){.matrices = lw_tensor_span(out, 0, batch_axes),
                .rows = rows,
                .columns = columns,
                .depth = (size_t)a->dims[a->rank - 1],
                .row_blocks = lw_divide_up(rows, LW_BLOCK),
                .column_blocks = lw_divide_up(columns, LW_BLOCK)};
}

static lw_work plan_gemm(const lw_call *call) {
  const gemm p = gemm_of(call);
  const uint64_t terms = lw_tensor_count(call->outputs[0]) * p.depth;
  return (lw_work){.items = p.matrices * p.row_blocks * p.column_blocks,
                   .cycles = terms + p.matrices * p.columns * p.depth,
                   .scratch_bytes = sizeof(lw_wide_tile),
                   .flops = 2 * terms};
}

// The rows of a linear's input span all its leading axes. `user` points to the first row's number.
static void load_input_row(const lw_lines *lines, size_t line, size_t from, size_t count,
                           lw_wide *to) {
  const lw_tensor *x = lines->tensor;
  const ptrdiff_t stride = x->strides[x->rank - 1];
  const ptrdiff_t start = lw_tensor_offset(x, x->rank - 1, *(const size_t *)lines->user + line);
  lw_wide_load(x, start + (ptrdiff_t)from * stride, stride, count, to);
}

// The offset of the operand's matrix that goes into the result's matrix `index`.
static ptrdiff_t matrix_offset(const lw_tensor *operand, const lw_tensor *out, size_t index) {
  const lw_tensor stretched = lw_tensor_broadcast(operand, out->rank, out->dims);
  return lw_tensor_offset(&stretched, out->rank - 2, index);
}

static void run_gemm(const lw_call *call, size_t begin, size_t end) {
  const lw_tensor *a = call->inputs[0], *b = call->inputs[1], *out = call->outputs[0];
  const gemm p = gemm_of(call);
  lw_wide_tile *block = call->scratch;
  for (size_t item = begin; item < end; item++) {
    const size_t column_block = item % p.column_blocks,
                 matrix = item / p.column_blocks / p.row_blocks;
    const size_t row_block = item / p.column_blocks % p.row_blocks;
    const size_t row = row_block * LW_BLOCK, column = column_block * LW_BLOCK;
    lw_lines left, right;
    if (call->op == LW_OP_LINEAR) {
      left = (lw_lines){LW_MIN(p.rows - row, LW_BLOCK), load_input_row, &row, .tensor = a};
      right = lw_lines_of(b, 0, 0, column_block, 1);
    } else {
      left = lw_lines_of(a, matrix_offset(a, out, matrix), a->rank - 2, row_block, a->rank - 1);
      right = lw_lines_of(b, matrix_offset(b, out, matrix), b->rank - 1, column_block, b->rank - 2);
    }
    lw_wide_tile_multiply(block, &left, &right, p.depth);
    for (size_t i = 0; i < left.count; i++) {
      lw_add_bias(lw_optional_input(call, 2), out->dtype, column, right.count, block->acc[i]);
      lw_wide_store(out, (ptrdiff_t)((matrix * p.rows + row + i) * p.columns + column), right.count,
                    block->acc[i]);
    }
  }
}

const lw_fallback lw_fallback_gemm = {.plan = plan_gemm, .run = run_gemm};
