// What the one GEMM driver and its microkernels share. C[M, N] = A[M, K] * B[K, N], where A is the
// activations and B the weights. A microkernel computes at most MR rows of fp32 accumulators, from
// panels of B that are NR columns wide, and the epilogue then stores them.
#ifndef LW_SIMD_GEMM_KERNEL_H
#define LW_SIMD_GEMM_KERNEL_H

#include "base/loops.h"
#include "base/quant.h"
#include "simd/gemm/epilogue.h"

enum { LW_MAX_NR = 32, LW_MAX_MC = 256, LW_MAX_PIECE_RUNS = 64, LW_MAX_PARTS = 4 };

typedef struct lw_gemm lw_gemm;
typedef struct lw_gemm_kernel lw_gemm_kernel;

// B: either panels, or a matrix with strides if `kernel` is NULL.
typedef struct lw_weights {
  const lw_gemm_kernel *kernel; // that packed it
  const void *data;
  lw_dtype dtype;
  size_t n, k;
  ptrdiff_t n_stride, k_stride; // in elements
  lw_quant quant;

  // Of the panels.
  size_t nr, panels, panel_bytes, padded_k;
  // For simd/gemm/qpanels.h.
  size_t groups, group_spans, span_qblocks;
  size_t sums_bytes, scale_bytes, header_bytes, span_bytes, group_bytes;
  float scale_unit;     // what one stands for in a scale of fp8
  int32_t bias;         // added to each value, for instructions that want them unsigned
  int32_t squared_norm; // from the kernel's `measure_b`, or zero
} lw_weights;

// One call of a microkernel: `m` rows times `n` columns, over a piece of K that starts at `k`.
typedef struct lw_gemm_tile {
  size_t m, n, k;
  // Row r's piece is `run_count` runs of `run_length` elements, of which run i starts at element
  // a_rows[r] + a_runs[i] of `a`. Packed rows give one run, and the tile starts at its first row.
  const void *a;
  const ptrdiff_t *a_rows, *a_runs;
  size_t run_count, run_length;
  // The piece of the first panel, where it lies or as `unpack_b` left it.
  const void *b;
  lw_dtype b_dtype;
  size_t panel_stride; // in bytes
  // With room for whole panels. The first piece of K starts them, and the others add to them.
  float *acc;
  size_t acc_stride;

  // Lines to prefetch meanwhile, which need not be valid. For panel p they start at prefetch + p *
  // prefetch_stride, and are `prefetch_step` bytes apart, one for each `prefetch_k` of the
  // blocking.
  uintptr_t prefetch;
  size_t prefetch_stride, prefetch_step;
  // Likewise, unless this is NULL, the tile's place in the epilogue's two arrays: for row r and
  // column c, at targets[i] + (target_rows[r] + c) * target_size.
  const ptrdiff_t *target_rows;
  uintptr_t targets[2];
  size_t target_size;

  // Where the tile lies. Float microkernels ignore these, so that others can call them directly.
  const lw_gemm *gemm;
  const lw_weights *weights;
  const char *panels; // the start of the first, as packed
  size_t column, row; // the first in B, and in the block of rows
  size_t thread;
  bool last; // the piece ends K
} lw_gemm_tile;

typedef void lw_ukernel(const lw_gemm_tile *tile);

typedef struct lw_range {
  float low, high;
} lw_range;

// How a kernel wants one GEMM done. Only `kc` and `k_unit` may change a result, so these two must
// not depend on the number of threads.
typedef struct lw_blocking {
  lw_ukernel *ukernel;
  size_t kc, k_unit;  // pieces of K are at most about the first, and multiples of the second
  size_t mc, least_m; // the rows in a block
  size_t nc, n_unit; // the most columns in a tile; threads share columns in multiples of the second
  size_t prefetch_k;
  size_t task_work;  // the multiply-adds that are worth a task
  size_t most_tasks; // zero leaves it to the driver

  // Unless NULL, copies up to MR rows, which start at the given elements of A, to `a_row_bytes`
  // each. With a dynamic scheme, it also quantizes them.
  void (*pack_a)(const lw_gemm *gemm, const ptrdiff_t *rows, size_t m, void *packed);
  size_t a_row_bytes;
  bool whole_tiles;    // packed rows are interleaved, and padded like the panels
  bool pads_rows;      // a whole tile has the room of MR rows, however few it holds
  bool packs_by_block; // each block packs its own rows, because all of them would be too many
  // Unless NULL, makes a piece of B ready for a block's rows, all of which `tile` holds. It writes
  // to tile->b, where each element has `unpacked_size` bytes.
  lw_ukernel *unpack_b;
  size_t unpacked_size;
  bool shares_unpacked; // the piece suits any rows, so the next block may find it ready
  // Unless NULL, a thread calls these before and after it runs some blocks.
  void (*enter)(const lw_gemm *gemm), (*leave)(void);
  bool late_epilogue; // once for a block, and not for each tile
  // Unless NULL, `ukernel` runs on a matrix unit that cores share, and a thread that finds none
  // free calls this instead, on NR columns at a time. It takes the same operands and gives the same
  // bits, in about `vector_slowdown` times as long.
  lw_ukernel *vector_ukernel;
  size_t vector_slowdown;
  // Unless NULL, completes a tile's accumulators after the last piece of K, without a matrix unit.
  lw_ukernel *finish;
} lw_blocking;

// All that the driver needs of a family of microkernels, for one tier.
struct lw_gemm_kernel {
  const char *name;
  lw_dtype a;        // the type in which it takes A, packed or in place
  size_t mr, nr, kr; // KR successive elements of K lie together in a column of a panel

  // Completes `b` from `panel_bytes` on, given the scheme of the A that it will meet.
  void (*lay_out)(lw_weights *b, const lw_quant *a);
  // Writes the panel of `count` <= NR columns from `first` on. `sources` are dense: the values,
  // with each column's K together, and then the scales and the zero points or NULL.
  void (*pack_b)(const lw_weights *b, const lw_cpu *cpu, const lw_tensor *const *sources,
                 size_t first, size_t count, void *panel);
  lw_blocking (*block)(const lw_gemm *gemm);
  int family;          // an lw_gemm_family, if it packs B
  lw_ukernel *ukernel; // for a `block` that several tiers share

  // The rest may be NULL.
  int32_t (*measure_b)(const lw_weights *b, const lw_quant *a);
  // Of a row and zero. Both ends are NaN if any element is not finite.
  lw_range (*range)(const void *row, lw_dtype dtype, size_t count);
  // For the matrix kernels, a `pack_a` that makes an a_tile of any number of rows.
  void (*quantize_a)(const lw_gemm *gemm, const ptrdiff_t *rows, size_t m, void *packed);
  // For the float kernel, which runs many rows of weight_only. It writes `kc`
  // rows of a panel from `k` on, `stride` floats apart. `k` is whole qblocks into its group.
  void (*dequantize)(const lw_weights *b, const void *panel, size_t k, size_t kc, float *to,
                     size_t stride);
};

typedef struct lw_gemm_part {
  lw_weights b;
  size_t output_stride; // elements from one output row to the next
  lw_epilogue epilogue;
} lw_gemm_part;

typedef struct lw_gemm_plan {
  const lw_cpu *cpu;
  size_t threads;
  const lw_gemm_kernel *kernel;
  size_t m, k, n;  // the last counts every part's columns
  size_t packed_m; // the rows that a batch has room for in the packed A
  lw_blocking blocking;
  size_t runs, run_length, piece_runs, piece_length; // of K, as the microkernel meets it
  bool keeps_block; // it holds the accumulators of a whole block, and not just of one tile
  size_t row_unit, row_units, row_blocks, column_units, column_blocks, blocks, tasks;
  size_t unpacked_bytes, acc_bytes, packed_bytes, thread_bytes;
  size_t scratch_bytes;
} lw_gemm_plan;

// The operands of lw_gemm's loops: elements of A, rows of the output, and for batches also bytes
// of B and columns of the output. For `runs`, the second is instead B's place in K.
enum { LW_A_STRIDE, LW_ROW_STRIDE, LW_B_STRIDE, LW_COLUMN_STRIDE, LW_K_STRIDE = LW_ROW_STRIDE };

// One A times the B of each part. Linear layers, batched matmuls and convolutions differ only in
// their loops. The parts agree in their kernel, their K, and the format and groups of their B.
struct lw_gemm {
  const void *a;
  lw_dtype a_dtype;
  lw_quant a_quant;
  lw_loops batches, rows;
  ptrdiff_t first_a, first_row; // where those loops start
  // A row's K is a run of contiguous elements at each position of `runs`. The runs meet B's K in
  // order; or if `scattered`, from first_k plus their LW_K_STRIDE on. A `pack_a` that takes several
  // runs lays them end to end.
  lw_loops runs;
  size_t run_length;
  bool scattered;
  ptrdiff_t first_k;
  size_t part_count;
  bool gated; // the parts have equal columns, and a task does its share of each in turn
  lw_gemm_part parts[LW_MAX_PARTS];

  lw_gemm_plan plan;
  lw_range range;             // of all A, if that has one dynamic scale
  struct lw_sharing *sharing; // while more threads run it than there are matrix units, or NULL
};

// The size of the fewest equal pieces, each a multiple of `unit`, that are at most about `limit`.
static inline size_t lw_even_piece(size_t total, size_t limit, size_t unit) {
  return lw_round_up(lw_divide_up(total, lw_divide_up(total, limit)), unit);
}

enum {
  LW_GEMV_ROWS = 4, // up to this many, quantized weights are unpacked in registers as they are read
  LW_MAX_STATIC_K = 1 << 15, // so many products of int8 values, less a zero point, fit int32
};

#endif
