// matmul by one column, or of many tiny matrices such as a batch of poses. An item is a row.
#include "backend/simd/engine.h"
#include "backend/simd/rows.h"
#include "base/loops.h"
#include "simd/gemm/small.h"

enum { TINY = 4 };
enum { OUT, A, B };

typedef struct products {
  const lw_tensor *tensors[3];
  lw_loops batches;
  lw_loop inner;
  lw_small_products shape;
} products;

static lw_status reshape(lw_step *step, lw_error *error) {
  (void)error;
  products *p = step->state;
  const lw_node *node = lw_step_node(step);
  const lw_tensor *out = p->tensors[OUT] = lw_step_tensor(step, node->outputs[0]);
  p->tensors[A] = lw_step_tensor(step, node->inputs[0]);
  p->tensors[B] = lw_step_tensor(step, node->inputs[1]);
  lw_loops_over(&p->batches, p->tensors, 3, out->rank - 2);
  p->inner = lw_loops_take_inner(&p->batches);
  p->shape = (lw_small_products){.a_spacing = p->inner.strides[A],
                                 .b_spacing = p->inner.strides[B],
                                 .m = (size_t)out->dims[out->rank - 2],
                                 .n = lw_row_width(out),
                                 .k = lw_row_width(p->tensors[A])};
  step->flops = 2 * lw_tensor_count(out) * p->shape.k;
  return LW_OK;
}

// Takes the rest of a matrix that it starts within, and otherwise as many whole ones as it can.
static void multiply_rows(void *user, size_t thread, size_t row, size_t end) {
  (void)thread;
  const lw_step *step = user;
  const products *p = step->state;
  const size_t m = p->shape.m;
  while (row < end) {
    const size_t matrix = row / m, skipped = row % m, index = matrix % p->inner.count;
    lw_small_products job = p->shape;
    job.m = LW_MIN(m - skipped, end - row);
    job.count = job.m < m ? 1 : LW_MIN((end - row) / m, p->inner.count - index);
    lw_cursor at;
    lw_cursor_seek(&at, &p->batches, matrix / p->inner.count);
    job.a = lw_tensor_at(p->tensors[A], at.offsets[A] + (ptrdiff_t)index * job.a_spacing +
                                            (ptrdiff_t)(skipped * job.k));
    job.b = lw_tensor_at(p->tensors[B], at.offsets[B] + (ptrdiff_t)index * job.b_spacing);
    job.out = lw_tensor_at(p->tensors[OUT], (int64_t)(row * job.n));
    lw_small_kernels_for(&step->env->target.cpu)->multiply(&job);
    row += job.count * job.m;
  }
}

static lw_status run(lw_step *step, lw_error *error) {
  (void)error;
  const products *p = step->state;
  const size_t rows = lw_tensor_count(p->tensors[OUT]) / p->shape.n;
  lw_parallel_ranges(step->env->pool, rows, rows * (4 + p->shape.k / 4), multiply_rows, step);
  return LW_OK;
}

// Both operands must be dense, so one that a view has transposed or repeated is left to the GEMM.
static bool suits(const lw_graph *graph, const lw_node *node) {
  const lw_type *a = lw_type_of(graph, node->inputs[0]), *b = lw_type_of(graph, node->inputs[1]);
  const int64_t k = lw_size_max(&graph->sizes, lw_dim_from_end(a, 1));
  const int64_t n = lw_size_max(&graph->sizes, lw_dim_from_end(b, 1));
  if (a->dtype != LW_F32 || lw_is_constant(graph, node->inputs[1]) ||
      lw_size_min(&graph->sizes, lw_dim_from_end(a, 1)) < 1)
    return false;
  if (lw_size_max(&graph->sizes, lw_dim_from_end(a, 2)) <= TINY && k <= TINY && n <= TINY)
    return b->rank > 2;
  return n == 1 && k > TINY && !lw_made_by(graph, node->inputs[0], LW_OP_PERMUTE) &&
         !lw_made_by(graph, node->inputs[0], LW_OP_BROADCAST);
}

const char *lw_simd_claim_small_products(const lw_offer *offer, lw_claim *claim) {
  static const lw_runner runner = {.state_bytes = sizeof(products), .reshape = reshape, .run = run};
  if (!suits(offer->graph, offer->node)) return "it suits the GEMM";
  claim->kernel = "matmul.f32.small";
  claim->tier = lw_small_tier(&offer->target->cpu);
  return lw_claim_alone(offer, claim, &runner, LW_NEED_DENSE);
}
