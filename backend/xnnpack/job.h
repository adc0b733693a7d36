// A job is what XNNPACK does for one claim. It is kept in the claim's detail, and holds all that is
// needed to define its nodes, even after the graph's constants are gone.
#ifndef LW_BACKEND_XNNPACK_JOB_H
#define LW_BACKEND_XNNPACK_JOB_H

#include <math.h>
#include <xnnpack.h>

#include "backend/step.h"

// A tensor as XNNPACK sees it: floats, or statically quantized int8.
typedef struct lw_xnn_port {
  lw_value value;
  lw_quant quant;
} lw_xnn_port;

// XNNPACK's scale, which includes the levels. Zero for floats.
static inline float lw_xnn_scale(const lw_xnn_port *port) {
  return port->quant.kind ? lw_quant_unit(&port->quant) : 0;
}

static inline bool lw_xnn_same_scale(const lw_xnn_port *a, const lw_xnn_port *b) {
  return lw_xnn_scale(a) == lw_xnn_scale(b) && a->quant.zero == b->quant.zero;
}

typedef enum lw_xnn_format {
  LW_XNN_NO_WEIGHTS,
  LW_XNN_F32,
  LW_XNN_F16,
  LW_XNN_QC8W, // int8, with a scale for each output channel
  LW_XNN_QC4W, // int4, likewise
  LW_XNN_QB4W, // int4, with a bf16 scale for each block of a row
} lw_xnn_format;

// The constants that are packed together. GAIN and SHIFT are those of an `affine` that follows.
typedef enum lw_xnn_source {
  LW_XNN_FILTER,
  LW_XNN_FILTER_SCALE,
  LW_XNN_BIAS,
  LW_XNN_BIAS_SCALE,
  LW_XNN_GAIN,
  LW_XNN_SHIFT,
  LW_XNN_SOURCE_COUNT
} lw_xnn_source;

typedef struct lw_xnn_weights {
  lw_xnn_format format;
  lw_value sources[LW_XNN_SOURCE_COUNT];
  double levels;    // divides the filter's scales
  bool scales_bias; // the kernels for float inputs add the bias before they apply the scale
} lw_xnn_weights;

enum { LW_XNN_MAX_INPUTS = 3 };

// Where a job's nodes go: the subgraph, and the ids of their operands.
typedef struct lw_xnn_site {
  xnn_subgraph_t subgraph;
  const lw_graph *graph;
  const lw_node *node;
  const struct lw_xnn_job *job;
  enum xnn_datatype type; // of the output
  uint32_t inputs[LW_XNN_MAX_INPUTS], filter, bias, output;
} lw_xnn_site;

typedef enum xnn_status lw_xnn_define(const lw_xnn_site *site);

typedef struct lw_xnn_job {
  lw_xnn_define *define;
  int32_t input_count;
  lw_xnn_port inputs[LW_XNN_MAX_INPUTS], output;
  lw_dtype dtype;  // of the kernel. For LW_F32, fp16 is upcast on the way in and downcast after
  float min, max;  // the output's clamp
  bool clamps;     // the kernel ends in a clamp, so one that follows can be fused
  bool lifted;     // images of one spatial dimension get a height of one
  bool transposed; // a matmul's second operand is [N, K]
  lw_xnn_weights weights;
} lw_xnn_job;

static inline lw_xnn_job *lw_xnn_job_of(const lw_claim *claim) {
  return LW_DETAIL(claim, lw_xnn_job);
}

static inline void lw_xnn_set_bounds(lw_xnn_job *job, const lw_node *clamp) {
  job->min = (float)clamp->attrs.unary.alpha;
  job->max = (float)clamp->attrs.unary.beta;
}

// A graph without its data gets the benefit of the doubt.
static inline bool lw_xnn_is_only_explained(const lw_graph *graph, const lw_xnn_job *job) {
  return lw_info(graph, job->weights.sources[LW_XNN_FILTER])->constant->residence == LW_ABSENT;
}

// Gives one of the job's tensors the dims that XNNPACK sees, and returns their number.
static inline size_t lw_xnn_dims(const lw_xnn_job *job, int32_t rank, const int64_t *dims,
                                 size_t seen[XNN_MAX_TENSOR_DIMS]) {
  size_t count = 0;
  for (int32_t axis = 0; axis < rank; axis++) {
    if (job->lifted && axis == 1) seen[count++] = 1;
    seen[count++] = (size_t)dims[axis];
  }
  return count;
}

#define LW_XNN_TRY(call)                                                                           \
  do {                                                                                             \
    const enum xnn_status tried = (call);                                                          \
    if (tried != xnn_status_success) return tried;                                                 \
  } while (0)

// A float value of the output's rank, which only the job's own nodes use.
enum xnn_status lw_xnn_temporary(const lw_xnn_site *site, enum xnn_datatype type, uint32_t *id);
enum xnn_status lw_xnn_convert(const lw_xnn_site *site, uint32_t from, uint32_t to);

extern const lw_runner lw_xnn_runner;

#endif
