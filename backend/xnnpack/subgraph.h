// Turns jobs into one XNNPACK subgraph.
#ifndef LW_BACKEND_XNNPACK_SUBGRAPH_H
#define LW_BACKEND_XNNPACK_SUBGRAPH_H

#include "backend/xnnpack/staging.h"

// A tensor that has an id in the subgraph.
typedef struct lw_xnn_tensor {
  lw_xnn_port port;
  const lw_xnn_job *job; // the first to use it
  uint32_t flags;        // external input, external output, or neither
} lw_xnn_tensor;

enum { LW_XNN_TENSORS_PER_JOB = LW_XNN_MAX_INPUTS + 1 };

typedef struct lw_xnn_subgraph {
  xnn_subgraph_t handle;
  const lw_graph *graph;
  lw_xnn_tensor *tensors; // room for LW_XNN_TENSORS_PER_JOB for each job
  uint32_t tensor_count;  // a tensor's id is its position
} lw_xnn_subgraph;

// Whatever a job reads that no earlier one made is an input of the subgraph.
enum xnn_status lw_xnn_add_job(lw_xnn_subgraph *subgraph, const lw_claim *claim,
                               const lw_xnn_staged *staged, bool is_output);

lw_status lw_xnn_report(enum xnn_status status, const char *action, lw_error *error);

#endif
