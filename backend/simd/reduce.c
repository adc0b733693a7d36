// Reductions: along rows if the last axis is reduced, and otherwise down columns.
#include "simd/reduce/reduce.h"

#include "backend/simd/engine.h"
#include "backend/simd/rows.h"

enum { LEAST_COLUMNS = 32 }; // in a task, when there are too few for whole blocks to go round

typedef struct reduction {
  lw_reduction job;
  const lw_tensor *x, *out;
  bool in_rows;
  // The results are a nest of lines, each cut into blocks.
  lw_loops lines;
  lw_loop line;
  size_t block, line_blocks, blocks, tasks;
} reduction;

static void split_axes(reduction *r, const lw_list *axes) {
  r->lines = r->job.nest = (lw_loops){.operands = 1};
  r->in_rows = true;
  if (lw_tensor_count(r->x) == 0) {
    r->line = (lw_loop){.count = lw_tensor_count(r->out)};
    r->job.run = (lw_loop){.count = 0};
    return;
  }
  for (int32_t axis = 0, next = 0; axis < r->x->rank; axis++) {
    const bool reduced = next < axes->count && axes->at[next] == axis;
    next += reduced;
    if (r->x->dims[axis] != 1) r->in_rows = reduced;
    lw_loops_add(reduced ? &r->job.nest : &r->lines,
                 &(lw_loop){(size_t)r->x->dims[axis], {r->x->strides[axis]}});
  }
  r->line = lw_loops_take_inner(&r->lines);
  r->job.run = lw_loops_take_inner(&r->job.nest);
}

static lw_status reshape(lw_step *step, lw_error *error) {
  (void)error;
  reduction *r = step->state;
  const lw_node *node = lw_step_node(step);
  r->x = lw_step_tensor(step, node->inputs[0]);
  r->out = lw_step_tensor(step, node->outputs[0]);
  r->job.fn = node->attrs.fn;
  r->job.dtype = r->x->dtype;
  r->job.correction = node->attrs.reduce.correction;
  split_axes(r, &node->attrs.reduce.axes);
  const size_t results = lw_tensor_count(r->out);
  const size_t tasks =
      lw_task_count(step->env->pool, results, lw_tensor_count(r->x) / 4 + 8 * results);
  r->block = lw_divide_up(results, tasks);
  if (!r->in_rows) r->block = LW_MIN(LW_MAX_REDUCED_COLUMNS, lw_round_up(r->block, LEAST_COLUMNS));
  r->line_blocks = lw_divide_up(r->line.count, r->block);
  r->blocks = lw_loops_count(&r->lines) * r->line_blocks;
  r->tasks = LW_MIN(tasks, r->blocks);
  return LW_OK;
}

static void reduce_blocks(void *user, size_t thread, size_t begin, size_t end) {
  (void)thread;
  const lw_step *step = user;
  const reduction *r = step->state;
  const lw_reduce_kernels *kernels = lw_reduce_kernels_for(&step->env->target.cpu);
  for (size_t block = begin; block < end; block++) {
    const size_t line = block / r->line_blocks, first = block % r->line_blocks * r->block;
    const size_t count = LW_MIN(r->block, r->line.count - first);
    lw_cursor cursor;
    lw_cursor_seek(&cursor, &r->lines, line);
    const void *x = lw_tensor_at(r->x, cursor.offsets[0] + (ptrdiff_t)first * r->line.strides[0]);
    void *out = lw_tensor_at(r->out, (int64_t)(line * r->line.count + first));
    if (r->in_rows) {
      kernels->reduce_rows(&r->job, x, r->line.strides[0], count, out);
    } else {
      kernels->reduce_columns(&r->job, x, count, out);
    }
  }
}

static lw_status run(lw_step *step, lw_error *error) {
  (void)error;
  const reduction *r = step->state;
  lw_parallel_split(step->env->pool, r->blocks, r->tasks, reduce_blocks, step, true);
  return LW_OK;
}

static const lw_runner runner = {.state_bytes = sizeof(reduction), .reshape = reshape, .run = run};

const char *lw_simd_claim_reduce(const lw_offer *offer, lw_claim *claim) {
  const lw_node *node = offer->node;
  const lw_dtype dtype = lw_dtype_of(offer->graph, node->inputs[0]);
  if (node->attrs.fn == LW_REDUCE_PROD) return "no SIMD kernel has this function";
  claim->tier = lw_reduce_tier(&offer->target->cpu);
  claim->kernel = LW_KERNEL_NAME("reduce", dtype);
  return lw_claim_alone(offer, claim, &runner, LW_NEED_DENSE);
}
