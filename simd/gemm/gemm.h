// The float matrix product, cut into blocks that fit the caches and into tasks for any threads.
// Linear layers, batched products and convolutions differ only in how they describe their rows.
#ifndef LW_SIMD_GEMM_GEMM_H
#define LW_SIMD_GEMM_GEMM_H

#include "base/loops.h"
#include "simd/gemm/epilogue.h"
#include "simd/gemm/float.h"

typedef struct lw_weights lw_weights;

// Writes one fp32 panel, as simd/gemm/float.h lays it out, for the columns from `column` on, which
// is a multiple of the panel's width, and for `depth` steps from `k` on. `offset` is the batch's.
typedef void lw_expand(const lw_weights *weights, const lw_float_kernels *kernels, ptrdiff_t offset,
                       size_t column, size_t k, size_t depth, float *panel);

// Packed panels of matrix.dtype at matrix.data, or else whatever `expand` makes panels from.
// matrix.columns is always set, and for packed panels matrix.depth.
struct lw_weights {
  lw_matrix matrix;
  lw_expand *expand;
  const void *user;
  // Packed bf16 weights for a CPU with `bf16_dot`. They and the input are described as fp32 of
  // half the depth, each element of which is a pair of neighbours.
  bool bf16_dot;
};

// A bf16 matrix whose depth is even and contiguous, described in pairs.
static inline lw_weights lw_bf16_dot_weights(lw_matrix matrix) {
  matrix.dtype = LW_F32;
  matrix.depth /= 2;
  matrix.column_stride /= 2;
  return (lw_weights){.matrix = matrix, .bf16_dot = true};
}

// For weights that are a strided matrix.
lw_expand lw_expand_matrix;

// As lw_expand, for weights of either kind, and for as many panels as `columns` fill.
void lw_upcast_panels(const lw_weights *weights, const lw_float_kernels *kernels, ptrdiff_t offset,
                      size_t column, size_t columns, size_t k, size_t depth, float *panels);

typedef struct lw_gemm_part {
  lw_weights weights;
  size_t output_stride; // elements from one output row to the next
  lw_epilogue epilogue;
} lw_gemm_part;

// The operands of lw_gemm's loops: elements of the input, rows of the output, and for batches
// also elements of the weights and columns of the output.
enum { LW_INPUT_STRIDE, LW_OUTPUT_STRIDE, LW_WEIGHT_STRIDE, LW_COLUMN_STRIDE };

enum { LW_MAX_PARTS = 4 };

typedef struct lw_gemm_plan {
  const lw_float_kernels *tiles;
  const lw_epilogue_kernels *epilogue;
  size_t rows, row_blocks, block_rows;
  size_t column_blocks[LW_MAX_PARTS], all_column_blocks, block_columns;
  size_t block_runs, block_run_length;
  bool expands;
  size_t blocks, tasks;
  size_t scratch_bytes; // for each thread
} lw_gemm_plan;

// One input times the weights of each part.
typedef struct lw_gemm {
  const float *input;
  lw_loops batches, rows;
  ptrdiff_t first_input, first_row; // where those loops start
  // A row's depth is a run of contiguous floats at each position of `runs`. The runs meet the steps
  // of the weights in order; or if `scattered`, from first_step plus the loops' second operand on.
  lw_loops runs;
  bool scattered;
  ptrdiff_t first_step;
  size_t run_length;
  size_t depth_unit; // if not zero, `expand` is asked only for a `k` that is a multiple of this
  size_t part_count;
  bool gated; // the parts have equal columns, and a task does its block of each in turn
  lw_gemm_part parts[LW_MAX_PARTS];
  lw_gemm_plan plan;
  char *scratch; // plan.scratch_bytes for each thread
} lw_gemm;

// Needs sizes, dtypes and `expand`, but no data. There must be at least one row and one batch.
void lw_plan_gemm(lw_gemm *product, const lw_cpu *cpu, size_t threads);

// `user` is the product. Tasks are independent, and best run in order. No result depends on the
// number of threads.
void lw_gemm_task(void *user, size_t thread, size_t task);

uint64_t lw_gemm_flops(const lw_gemm *product);

// The elements in the panels of a matrix.
static inline size_t lw_packed_count(const lw_float_kernels *kernels, size_t columns,
                                     size_t depth) {
  return lw_round_up(columns, kernels->nr) * depth;
}

// The size of the fewest equal pieces, each a multiple of `unit`, that are at most about `limit`.
static inline size_t lw_even_piece(size_t total, size_t limit, size_t unit) {
  return lw_round_up(lw_divide_up(total, lw_divide_up(total, limit)), unit);
}

// The first of `total` items in piece `index` of `pieces`, whose sizes differ by at most one.
static inline size_t lw_piece_begin(size_t total, size_t pieces, size_t index) {
  return total / pieces * index + LW_MIN(index, total % pieces);
}

#endif
