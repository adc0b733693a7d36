// Softmax along rows, or down columns where the graph moves another axis last for its sake.
#include "backend/simd/engine.h"
#include "backend/simd/rows.h"

enum { OUT, X };
enum { LEAST_COLUMNS = 16, MOST_ROWS = 1024 }; // a vector, and a strip that stays in the cache

static const lw_tensor *result(const lw_step *step) {
  return lw_step_tensor(step, lw_step_node(step)->outputs[0]);
}

static size_t thread_bytes(const lw_tensor *out) {
  return out->dtype == LW_F32 ? 0 : lw_round_up(lw_row_width(out) * sizeof(float), LW_ALIGNMENT);
}

static lw_status reshape(lw_step *step, lw_error *error) {
  (void)error;
  step->scratch_bytes = step->env->threads * thread_bytes(result(step));
  return LW_OK;
}

static void softmax_rows(const lw_step *step, size_t thread, const lw_rows *rows, size_t count) {
  const lw_tensor *out = result(step);
  float *scratch =
      out->dtype == LW_F32 ? NULL : (float *)((char *)step->scratch + thread * thread_bytes(out));
  const lw_softmax job = {out->dtype, count,     lw_row_width(out),
                          rows[X],    rows[OUT], lw_step_node(step)->attrs.log,
                          scratch};
  lw_softmax_kernels_for(&step->env->target.cpu)->softmax(&job);
}

static lw_status run(lw_step *step, lw_error *error) {
  (void)error;
  const lw_tensor *tensors[] = {[OUT] = result(step),
                                [X] = lw_step_tensor(step, lw_step_node(step)->inputs[0])};
  lw_for_rows(step, tensors, 2, 1.0, softmax_rows);
  return LW_OK;
}

static const lw_runner runner = {.reshape = reshape, .run = run};

// An item is a strip of one matrix.
typedef struct matrices {
  size_t count, rows, columns, strips;
} matrices;

static lw_status reshape_columns(lw_step *step, lw_error *error) {
  (void)error;
  matrices *m = step->state;
  const lw_tensor *x = lw_step_tensor(step, step->reads[0]);
  const int32_t axis = *LW_DETAIL(step->claim, const int32_t);
  m->count = lw_tensor_span(x, 0, axis);
  m->rows = (size_t)x->dims[axis];
  m->columns = lw_tensor_span(x, axis + 1, x->rank);
  m->strips = lw_divide_up(m->columns, LW_SOFTMAX_STRIP);
  step->scratch_bytes = step->env->threads * m->rows * LW_SOFTMAX_STRIP * sizeof(float);
  return LW_OK;
}

static void softmax_strips(void *user, size_t thread, size_t begin, size_t end) {
  const lw_step *step = user;
  const matrices *m = step->state;
  const lw_tensor *x = lw_step_tensor(step, step->reads[0]);
  const lw_tensor *out = lw_step_tensor(step, step->writes[0]);
  for (size_t strips; begin < end; begin += strips) {
    strips = LW_MIN(end - begin, m->strips - begin % m->strips);
    const size_t column = begin % m->strips * LW_SOFTMAX_STRIP;
    const int64_t first = (int64_t)(begin / m->strips * m->rows * m->columns + column);
    const lw_column_softmax job = {x->dtype,
                                   m->rows,
                                   LW_MIN(strips * LW_SOFTMAX_STRIP, m->columns - column),
                                   {lw_tensor_at(x, first), (ptrdiff_t)m->columns},
                                   {lw_tensor_at(out, first), (ptrdiff_t)m->columns},
                                   lw_step_node(step)->attrs.log,
                                   (float *)step->scratch + thread * m->rows * LW_SOFTMAX_STRIP};
    lw_softmax_kernels_for(&step->env->target.cpu)->softmax_columns(&job);
  }
}

static lw_status run_columns(lw_step *step, lw_error *error) {
  (void)error;
  const matrices *m = step->state;
  lw_parallel_ranges(step->env->pool, m->count * m->strips, m->count * m->rows * m->columns,
                     softmax_strips, step);
  return LW_OK;
}

static const lw_runner column_runner = {
    .state_bytes = sizeof(matrices), .reshape = reshape_columns, .run = run_columns};

static bool suits_columns(const lw_graph *graph, const lw_moved_axis *moved) {
  if (moved->axis < 0) return false;
  const lw_type *x = lw_type_of(graph, moved->before->inputs[0]);
  double columns = 1;
  for (int32_t axis = moved->axis + 1; axis < x->rank; axis++)
    columns *= (double)lw_size_max(&graph->sizes, x->dims[axis]);
  return lw_computes_in_f32(x->dtype) && columns >= LEAST_COLUMNS &&
         lw_size_max(&graph->sizes, x->dims[moved->axis]) <= MOST_ROWS;
}

const char *lw_simd_claim_softmax(const lw_offer *offer, lw_claim *claim) {
  const lw_dtype dtype = lw_dtype_of(offer->graph, offer->node->inputs[0]);
  claim->tier = lw_softmax_tier(&offer->target->cpu);
  claim->kernel = LW_KERNEL_NAME("softmax", dtype);
  claim->in_place = true;
  const lw_moved_axis moved = lw_find_moved_axis(offer);
  if (!suits_columns(offer->graph, &moved))
    return lw_claim_alone(offer, claim, &runner, LW_NEED_ROWS);
  *LW_DETAIL(claim, int32_t) = moved.axis;
  claim->method = "columns";
  lw_claim_unmoved(&moved, claim, &column_runner);
  return NULL;
}
