// Layer norm and RMS norm, with the residual sum before them.
#include "backend/simd/engine.h"
#include "backend/simd/rows.h"

enum { OUT, X, ADDEND, SUM };

typedef struct norm {
  const lw_norm_kernels *kernels;
  lw_norm job; // but for its rows
} norm;

static const lw_node *norm_node(const lw_step *step) {
  return step->claim->covered[step->claim->covered_count - 1];
}
static bool adds(const lw_step *step) { return step->claim->covered_count > 1; }
static size_t vector_bytes(size_t width) {
  return lw_round_up(width * sizeof(float), LW_ALIGNMENT);
}

static lw_status reshape(lw_step *step, lw_error *error) {
  (void)error;
  norm *n = step->state;
  const lw_node *node = norm_node(step);
  const lw_tensor *out = lw_step_tensor(step, node->outputs[0]);
  n->kernels = lw_norm_kernels_for(&step->env->target.cpu);
  n->job = (lw_norm){.dtype = out->dtype,
                     .width = lw_row_width(out),
                     .epsilon = (float)node->attrs.epsilon,
                     .centered = node->attrs.fn == LW_NORM_LAYER};
  step->scratch_bytes = 2 * vector_bytes(n->job.width);
  return LW_OK;
}

static void normalize_rows(const lw_step *step, size_t thread, const lw_rows *rows, size_t count) {
  (void)thread;
  const norm *n = step->state;
  lw_norm job = n->job;
  job.rows = count;
  job.x = rows[X];
  job.out = rows[OUT];
  if (adds(step)) {
    job.addend = rows[ADDEND];
    job.sum = rows[SUM];
  }
  n->kernels->normalize(&job);
}

// The norm's input 1 or 2, as the kernel takes it.
static const float *upcast_input(const lw_step *step, int input) {
  const norm *n = step->state;
  const lw_tensor *vector = lw_step_tensor(step, norm_node(step)->inputs[input]);
  if (!vector) return NULL;
  if (vector->dtype == LW_F32 && n->job.dtype != LW_BF16) return vector->data;
  float *floats = (float *)((char *)step->scratch + (input - 1) * vector_bytes(n->job.width));
  n->kernels->upcast_vector(n->job.dtype, vector, floats);
  return floats;
}

static lw_status run(lw_step *step, lw_error *error) {
  (void)error;
  norm *n = step->state;
  n->job.weight = upcast_input(step, 1);
  n->job.bias = upcast_input(step, 2);
  const lw_node *first = lw_step_node(step);
  const lw_tensor *tensors[] = {[OUT] = lw_step_tensor(step, norm_node(step)->outputs[0]),
                                [X] = lw_step_tensor(step, first->inputs[0]),
                                [ADDEND] = lw_step_tensor(step, first->inputs[1]),
                                // A sum that nothing else reads passes through the result's memory.
                                [SUM] = lw_step_tensor(step, step->claim->writes[0])};
  lw_for_rows(step, tensors, adds(step) ? 4 : 2, 0.5, normalize_rows);
  return LW_OK;
}

static const lw_runner runner = {.state_bytes = sizeof(norm), .reshape = reshape, .run = run};

static bool precedes(const lw_graph *graph, lw_value value, const lw_node *node) {
  const lw_node *producer = value == LW_NO_VALUE ? NULL : lw_info(graph, value)->producer;
  return !producer || producer->index < node->index;
}

// The norm that the offered sum feeds, if one step can do both.
static const lw_node *norm_of_sum(const lw_offer *offer) {
  const lw_graph *graph = offer->graph;
  const lw_node *sum = offer->node;
  if (sum->attrs.fn != LW_BINARY_ADD) return NULL;
  const lw_type *type = lw_type_of(graph, sum->outputs[0]);
  for (int i = 0; i < 2; i++) {
    const lw_type *operand = lw_type_of(graph, sum->inputs[i]);
    if (operand->dtype != type->dtype || lw_dim_from_end(operand, 1) != lw_dim_from_end(type, 1))
      return NULL;
  }
  const lw_node *node = lw_free_user(offer, sum->outputs[0], LW_OP_NORM);
  if (!node || node->inputs[0] != sum->outputs[0]) return NULL;
  return precedes(graph, node->inputs[1], sum) && precedes(graph, node->inputs[2], sum) ? node
                                                                                        : NULL;
}

const char *lw_simd_claim_norm(const lw_offer *offer, lw_claim *claim) {
  const lw_graph *graph = offer->graph;
  const lw_node *first = offer->node;
  const lw_node *node = first->op == LW_OP_NORM ? first : norm_of_sum(offer);
  if (!node) return "not the residual sum before a norm";
  const char *reason = lw_refuse_dtypes(graph, node);
  if (reason) return reason;
  const lw_dtype dtype = lw_dtype_of(graph, node->inputs[0]);
  claim->runner = &runner;
  claim->tier = lw_norm_tier(&offer->target->cpu);
  claim->kernel = node == first ? LW_KERNEL_NAME("norm", dtype) : LW_KERNEL_NAME("add_norm", dtype);
  claim->in_place = first->inputs[0] != node->inputs[1] && first->inputs[0] != node->inputs[2];
  lw_claim_read(claim, first->inputs[0], LW_NEED_ROWS);
  if (node != first) {
    lw_claim_cover(claim, node);
    lw_claim_read(claim, first->inputs[1], LW_NEED_ROWS);
    if (lw_info(graph, first->outputs[0])->uses > 1) lw_claim_write(claim, first->outputs[0]);
  }
  lw_claim_read(claim, node->inputs[1], LW_NEED_DENSE);
  lw_claim_read(claim, node->inputs[2], LW_NEED_DENSE);
  lw_claim_write(claim, node->outputs[0]);
  return NULL;
}
