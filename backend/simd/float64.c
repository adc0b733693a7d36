// linear and matmul in float64. An item is a block of one matrix of the result.
#include "simd/gemm/float64.h"

#include "backend/simd/engine.h"
#include "base/quantized_values.h"

enum { FEW = 4, BLOCK_TILES = 43 }; // a block's rows repay packing a panel

typedef struct product {
  const lw_float64_kernels *kernels;
  const lw_tensor *a, *b, *bias, *out;
  lw_f64_product whole; // but for its pointers
  int32_t batch_axes;
  size_t block_rows, row_blocks, column_blocks;
  bool by_dots;
} product;

static lw_status reshape(lw_step *step, lw_error *error) {
  (void)error;
  product *p = step->state;
  const lw_node *node = lw_step_node(step);
  const bool is_linear = node->op == LW_OP_LINEAR;
  p->kernels = lw_float64_kernels_for(&step->env->target.cpu);
  const lw_tensor *a = p->a = lw_step_tensor(step, node->inputs[0]);
  const lw_tensor *b = p->b = lw_step_tensor(step, node->inputs[1]);
  p->bias = node->input_count > 2 ? lw_step_tensor(step, node->inputs[2]) : NULL;
  p->out = lw_step_tensor(step, node->outputs[0]);
  p->batch_axes = is_linear ? 0 : p->out->rank - 2;
  const size_t m = lw_tensor_span(p->out, p->batch_axes, p->out->rank - 1);
  const size_t n = lw_row_width(p->out), k = lw_row_width(a);
  p->whole = (lw_f64_product){.out_stride = n, .m = m, .n = n, .k = k};
  if (is_linear) {
    p->whole.a = (lw_f64_matrix){NULL, (ptrdiff_t)k, 1};
    p->whole.b = (lw_f64_matrix){NULL, b->strides[1], b->strides[0]};
  } else {
    p->whole.a = (lw_f64_matrix){NULL, a->strides[a->rank - 2], a->strides[a->rank - 1]};
    p->whole.b = (lw_f64_matrix){NULL, b->strides[b->rank - 2], b->strides[b->rank - 1]};
  }
  p->by_dots = LW_MIN(m, n) <= FEW && p->whole.a.column_stride == 1 && p->whole.b.row_stride == 1;
  p->block_rows = p->kernels->tile_rows * (n <= p->kernels->tile_columns ? FEW : BLOCK_TILES);
  p->row_blocks = lw_divide_up(m, p->block_rows);
  p->column_blocks = lw_divide_up(n, p->kernels->tile_columns);
  step->flops = 2 * lw_tensor_count(p->out) * k;
  return LW_OK;
}

static const double *matrix_of(const product *p, const lw_tensor *operand, size_t index) {
  if (p->batch_axes == 0) return operand->data;
  const lw_tensor stretched = lw_tensor_broadcast(operand, p->out->rank, p->out->dims);
  return lw_tensor_at(operand, lw_tensor_offset(&stretched, p->batch_axes, index));
}

static void start_with_bias(const product *p, const lw_f64_product *job, size_t column) {
  const lw_tensor *bias = p->bias;
  for (size_t j = 0; j < job->n; j++)
    job->out[j] =
        bias ? lw_load_number(bias->data, bias->dtype, (ptrdiff_t)(column + j) * bias->strides[0])
             : 0;
  for (size_t i = 1; i < job->m; i++)
    memcpy(job->out + i * job->out_stride, job->out, job->n * sizeof(double));
}

static void multiply_blocks(void *user, size_t thread, size_t begin, size_t end) {
  (void)thread;
  const product *p = user;
  for (size_t count; begin < end; begin += count) {
    const size_t band = begin / p->column_blocks, matrix = band / p->row_blocks;
    const size_t row = band % p->row_blocks * p->block_rows;
    const size_t column = begin % p->column_blocks * p->kernels->tile_columns;
    count = LW_MIN(end - begin, p->column_blocks - begin % p->column_blocks);
    lw_f64_product job = p->whole;
    job.out = lw_tensor_at(p->out, (int64_t)((matrix * job.m + row) * job.n + column));
    job.m = LW_MIN(job.m - row, p->block_rows);
    job.n = LW_MIN(job.n - column, count * p->kernels->tile_columns);
    start_with_bias(p, &job, column);
    if (job.k == 0) continue;
    job.a.data = matrix_of(p, p->a, matrix) + (ptrdiff_t)row * job.a.row_stride;
    job.b.data = matrix_of(p, p->b, matrix) + (ptrdiff_t)column * job.b.column_stride;
    (p->by_dots ? p->kernels->dot : p->kernels->multiply)(&job);
  }
}

static lw_status run(lw_step *step, lw_error *error) {
  (void)error;
  product *p = step->state;
  const size_t blocks = lw_tensor_span(p->out, 0, p->batch_axes) * p->row_blocks * p->column_blocks;
  lw_parallel_ranges_exact(step->env->pool, blocks, step->flops / 8, multiply_blocks, p);
  return LW_OK;
}

const char *lw_simd_claim_float64(const lw_offer *offer, lw_claim *claim) {
  static const lw_runner runner = {.state_bytes = sizeof(product), .reshape = reshape, .run = run};
  const lw_node *node = offer->node;
  const bool is_linear = node->op == LW_OP_LINEAR;
  if (lw_dtype_of(offer->graph, node->inputs[0]) != LW_F64) return "it is not of float64";
  claim->runner = &runner;
  claim->kernel = is_linear ? "linear.f64" : "matmul.f64";
  claim->tier = lw_float64_tier(&offer->target->cpu);
  for (int32_t i = 0; i < node->input_count; i++)
    lw_claim_read(claim, node->inputs[i], is_linear && i == 0 ? LW_NEED_DENSE : LW_NEED_ANY);
  lw_claim_write(claim, node->outputs[0]);
  return NULL;
}
