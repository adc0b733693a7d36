#include "backend/simd/rows.h"

#include "base/loops.h"

enum { CYCLES_PER_ROW = 30 };

typedef struct walk {
  const lw_step *step;
  const lw_tensor *const *tensors;
  lw_rows_task *task;
  lw_loops outer;
  lw_loop inner;
} walk;

static void walk_rows(void *user, size_t thread, size_t row, size_t end) {
  const walk *w = user;
  lw_cursor cursor;
  lw_cursor_seek(&cursor, &w->outer, row / w->inner.count);
  for (size_t first = row % w->inner.count; row < end; first = 0) {
    const size_t count = LW_MIN(end - row, w->inner.count - first);
    lw_rows rows[LW_MAX_LOOP_OPERANDS];
    for (int32_t i = 0; i < w->outer.operands; i++) {
      const ptrdiff_t stride = w->inner.strides[i];
      rows[i] = (lw_rows){
          lw_tensor_at(w->tensors[i], cursor.offsets[i] + (ptrdiff_t)first * stride), stride};
    }
    w->task(w->step, thread, rows, count);
    row += count;
    lw_cursor_next(&cursor, &w->outer);
  }
}

void lw_for_rows(const lw_step *step, const lw_tensor *const *tensors, int32_t count,
                 double cycles_per_element, lw_rows_task *task) {
  walk w;
  w.step = step;
  w.tensors = tensors;
  w.task = task;
  lw_loops_over(&w.outer, tensors, count, tensors[0]->rank - 1);
  const size_t rows = lw_loops_count(&w.outer);
  w.inner = lw_loops_take_inner(&w.outer);
  const double row_cycles = CYCLES_PER_ROW + cycles_per_element * (double)lw_row_width(tensors[0]);
  lw_parallel_ranges(step->env->pool, rows, (uint64_t)(row_cycles * (double)rows), walk_rows, &w);
}

const char *lw_refuse_dtypes(const lw_graph *graph, const lw_node *node) {
  for (int32_t i = 0; i < node->input_count; i++) {
    const lw_dtype dtype =
        node->inputs[i] == LW_NO_VALUE ? LW_F32 : lw_dtype_of(graph, node->inputs[i]);
    if (!lw_computes_in_f32(dtype) && (i == 0 || dtype != LW_BOOL))
      return lw_not_computed_in_f32(dtype);
  }
  return NULL;
}

const char *lw_claim_alone(const lw_offer *offer, lw_claim *claim, const lw_runner *runner,
                           lw_need need) {
  claim->runner = runner;
  for (int32_t i = 0; i < offer->node->input_count; i++)
    lw_claim_read(claim, offer->node->inputs[i], need);
  lw_claim_write(claim, offer->node->outputs[0]);
  return lw_refuse_dtypes(offer->graph, offer->node);
}

lw_moved_axis lw_find_moved_axis(const lw_offer *offer) {
  lw_moved_axis moved = {lw_made_by(offer->graph, offer->node->inputs[0], LW_OP_PERMUTE),
                         lw_sole_user(offer, offer->node->outputs[0]), -1};
  if (!moved.before || !moved.after || moved.after->op != LW_OP_PERMUTE) return moved;
  const lw_list *there = &moved.before->attrs.order, *back = &moved.after->attrs.order;
  const int32_t last = there->count - 1;
  if (last < 1 || there->at[last] == last) return moved;
  for (int32_t i = 0; i <= last; i++)
    if (back->at[there->at[i]] != i || (i < last && there->at[i] != i + (i >= there->at[last])))
      return moved;
  moved.axis = (int32_t)there->at[last];
  return moved;
}

void lw_claim_unmoved(const lw_moved_axis *moved, lw_claim *claim, const lw_runner *runner) {
  claim->runner = runner;
  lw_claim_see_through(claim, moved->before);
  lw_claim_cover(claim, moved->after);
  lw_claim_read(claim, moved->before->inputs[0], LW_NEED_DENSE);
  lw_claim_write(claim, moved->after->outputs[0]);
}
