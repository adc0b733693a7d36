// Runs a recurrent layer. A step is one or two stages, each a GEMM and then its gates.
//
// A stage's panels interleave the gates, so a slice of its columns holds all that some units need,
// and a thread finishes those without waiting. The batch is cut into groups of rows, whatever the
// number of threads, so no result depends on that.
#ifndef LW_SIMD_RECURRENT_RECURRENT_H
#define LW_SIMD_RECURRENT_RECURRENT_H

#include "simd/gemm/gemm.h"
#include "simd/recurrent/gates.h"

typedef struct lw_rnn_stage {
  lw_gating gating;
  int32_t source;           // the position of its matrix among the op's inputs
  size_t first_gate, gates; // that it takes of those
  size_t source_gates;      // which that matrix has for each direction
  size_t units, depth;
  lw_weights b; // of one direction; the other's panels follow
  // Planned.
  size_t slices, slice_panels; // the second for each gate
  lw_gemm gemm;                // of a group and a slice
} lw_rnn_stage;

typedef struct lw_rnn {
  lw_dtype dtype;
  bool reverse;
  size_t directions, width, units, columns; // the last three of one direction: h, c and x
  size_t stage_count;
  lw_rnn_stage stages[2];
  // Planned.
  const lw_gates_kernels *kernels;
  size_t steps, batch, groups, group_rows;
  size_t h_bytes, c_bytes, gemm_bytes, thread_bytes, scratch_bytes;
} lw_rnn;

// Fills in all but the plan, and each stage's `b`.
lw_rnn lw_describe_rnn(int32_t fn, lw_dtype dtype, size_t directions, size_t width, size_t units,
                       bool projects);
void lw_lay_out_rnn_stage(lw_rnn_stage *stage, const lw_gemm_kernel *kernel, lw_dtype dtype);
static inline size_t lw_rnn_stage_bytes(const lw_rnn *rnn, const lw_rnn_stage *stage) {
  return rnn->directions * stage->b.panels * stage->b.panel_bytes;
}
// `matrix` is dense.
void lw_pack_rnn_stage(const lw_rnn *rnn, const lw_rnn_stage *stage, const lw_cpu *cpu,
                       lw_pool *pool, const lw_tensor *matrix, void *packed);

// Neither `steps` nor `batch` is zero, and `cpu` must outlive the plan.
void lw_plan_rnn(lw_rnn *rnn, const lw_cpu *cpu, size_t threads, size_t steps, size_t batch);
// The tensors are the op's. Each input's last axis is contiguous, and the matrices are not read.
void lw_run_rnn(const lw_rnn *rnn, lw_pool *pool, const lw_tensor *const *inputs,
                const lw_tensor *const *outputs, void *scratch);

#endif
