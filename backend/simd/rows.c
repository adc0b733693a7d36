#include "backend/simd/rows.h"

#include "base/loops.h"

enum { CYCLES_PER_ROW = 30 };

typedef struct walk {
  const lw_step *step;
  const lw_tensor *const *tensors;
  lw_rows_task *task;
  lw_loops outer;
  lw_loop inner;
  size_t rows, tasks;
} walk;

static void walk_rows(void *user, size_t thread, size_t index) {
  const walk *w = user;
  size_t row = lw_task_begin(w->rows, w->tasks, index);
  const size_t end = lw_task_begin(w->rows, w->tasks, index + 1);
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
  w.rows = lw_loops_count(&w.outer);
  w.inner = lw_loops_take_inner(&w.outer);
  const double row_cycles = CYCLES_PER_ROW + cycles_per_element * (double)lw_row_width(tensors[0]);
  w.tasks = lw_task_count(step->env->pool, w.rows, (uint64_t)(row_cycles * (double)w.rows));
  lw_parallel(step->env->pool, w.tasks, walk_rows, &w);
}
