// The resizing of images that the window kernels do badly or not at all: with antialiasing, of
// uint8, or with few channels. Both filters are worked out once for each shape.
#include "simd/sample/separable.h"

#include <stdlib.h>

#include "backend/simd/engine.h"
#include "backend/simd/rows.h"
#include "fallback/taps.h"
#include "graph/ops/ops.h"

enum { DOWN, ACROSS };
enum { FEW_CHANNELS = 4, TASKS_PER_THREAD = 2 }; // neighbouring tasks filter some rows twice

typedef struct resizing {
  const lw_tensor *x, *out;
  lw_resizing job;
  LW_ARRAY(size_t) starts[2];
  LW_ARRAY(lw_filter_tap) taps[2];
  LW_ARRAY(int32_t) rows;
  LW_ARRAY(double) weights;
  size_t thread_bytes;
} resizing;

static bool make_filter(resizing *r, const lw_call *call, int32_t axis, lw_filter *filter) {
  const int64_t length = r->x->dims[axis + 1], positions = r->out->dims[axis + 1];
  const bool is_whole = r->x->dtype == LW_U8;
  r->starts[axis].count = r->taps[axis].count = 0;
  if (!LW_RESERVE(r->weights, lw_resample_most_taps(call, axis)) ||
      !LW_RESERVE(r->starts[axis], (size_t)positions + 1))
    return false;
  *filter = (lw_filter){.bits = is_whole ? lw_resample_bits(call, axis, r->weights.at) : 0};
  for (int64_t at = 0; at < positions; at++) {
    const lw_filter_span span = lw_resample_filter(call, axis, at, r->weights.at);
    if (!LW_RESERVE(r->taps[axis], (size_t)span.count)) return false;
    r->starts[axis].at[at] = r->taps[axis].count;
    filter->most_taps = LW_MAX(filter->most_taps, (size_t)span.count);
    for (int64_t i = 0; i < span.count; i++) {
      lw_filter_tap *tap = &r->taps[axis].at[r->taps[axis].count++];
      tap->source = (int32_t)LW_MIN(LW_MAX(span.first + i, 0), length - 1);
      if (is_whole)
        tap->weight.whole = lw_whole_weight(r->weights.at[i], filter->bits);
      else
        tap->weight.real = (float)r->weights.at[i];
    }
  }
  r->starts[axis].at[positions] = r->taps[axis].count;
  filter->starts = r->starts[axis].at;
  filter->taps = r->taps[axis].at;
  return true;
}

// Lists the rows that are read, and has the taps count those. Windows only move down, and have no
// gaps.
static bool list_rows(resizing *r) {
  r->rows.count = 0;
  if (!LW_RESERVE(r->rows, r->taps[DOWN].count)) return false;
  int32_t last = -1;
  for (size_t i = 0; i < r->taps[DOWN].count; i++) {
    lw_filter_tap *tap = &r->taps[DOWN].at[i];
    if (tap->source > last) last = r->rows.at[r->rows.count++] = tap->source;
    tap->source = (int32_t)r->rows.count - 1 - (last - tap->source);
  }
  r->job.rows = r->rows.at;
  return true;
}

static lw_status reshape(lw_step *step, lw_error *error) {
  resizing *r = step->state;
  const lw_node *node = lw_step_node(step);
  r->x = lw_step_tensor(step, node->inputs[0]);
  r->out = lw_step_tensor(step, node->outputs[0]);
  r->job = (lw_resizing){.dtype = r->x->dtype,
                         .row_stride = r->x->strides[1],
                         .column_stride = r->x->strides[2],
                         .channel_stride = r->x->strides[3],
                         .width = (size_t)r->x->dims[2],
                         .channels = lw_row_width(r->x),
                         .out_width = (size_t)r->out->dims[2]};
  const lw_attrs attrs = lw_attrs_evaluate(node, step->env->numbers);
  const lw_call call = {
      .op = node->op, .attrs = &attrs, .inputs = &r->x, .input_count = 1, .outputs = &r->out};
  if (!make_filter(r, &call, DOWN, &r->job.down) ||
      !make_filter(r, &call, ACROSS, &r->job.across) || !list_rows(r))
    return lw_no_memory(error);
  const lw_separable_kernels *kernels = lw_separable_kernels_for(&step->env->target.cpu);
  r->thread_bytes = lw_round_up(kernels->scratch_bytes(&r->job), LW_ALIGNMENT) +
                    lw_scratch_gap(step->env->threads);
  step->scratch_bytes = lw_scratch_of_all(step->env->threads, r->thread_bytes);
  return LW_OK;
}

static void resize_rows(void *user, size_t thread, size_t begin, size_t end) {
  const lw_step *step = user;
  const resizing *r = step->state;
  const size_t height = (size_t)r->out->dims[1];
  lw_resizing job = r->job;
  job.scratch = (char *)step->scratch + thread * r->thread_bytes;
  for (; begin < end; begin += job.end_row - job.first_row) {
    const int64_t image = (int64_t)(begin / height);
    job.image = lw_tensor_at(r->x, image * r->x->strides[0]);
    job.out = lw_tensor_at(r->out, image * (int64_t)lw_tensor_span(r->out, 1, r->out->rank));
    job.first_row = begin % height;
    job.end_row = LW_MIN(job.first_row + end - begin, height);
    lw_separable_kernels_for(&step->env->target.cpu)->resize(&job);
  }
}

static lw_status run(lw_step *step, lw_error *error) {
  (void)error;
  enum { LEAST_ROWS = 32 }; // of the input, for a task
  const resizing *r = step->state;
  const size_t images = (size_t)r->out->dims[0], rows = lw_tensor_span(r->out, 0, 2);
  size_t tasks =
      lw_task_count(step->env->pool, rows, (lw_tensor_count(r->x) + lw_tensor_count(r->out)) / 4);
  tasks = LW_MIN(tasks, LW_MIN(TASKS_PER_THREAD * step->env->threads,
                               images * lw_divide_up(r->rows.count, LEAST_ROWS)));
  lw_parallel_split(step->env->pool, rows, tasks, resize_rows, step, true);
  return LW_OK;
}

static void destroy(lw_step *step) {
  resizing *r = step->state;
  for (int axis = DOWN; axis <= ACROSS; axis++) free(r->starts[axis].at), free(r->taps[axis].at);
  free(r->rows.at);
  free(r->weights.at);
}

const char *lw_simd_claim_separable(const lw_offer *offer, lw_claim *claim) {
  static const lw_runner runner = {
      .state_bytes = sizeof(resizing), .reshape = reshape, .run = run, .destroy = destroy};
  const lw_node *node = offer->node;
  const lw_type *x = lw_type_of(offer->graph, node->inputs[0]);
  const bool is_narrow = lw_size_max(&offer->graph->sizes, lw_dim_from_end(x, 1)) <= FEW_CHANNELS;
  const bool suits = x->dtype == LW_U8 || (lw_computes_in_f32(x->dtype) &&
                                           (node->attrs.resample.antialias || is_narrow));
  if (x->rank != 4 || !suits) return "the window kernels are better at it";
  claim->runner = &runner;
  claim->kernel = x->dtype == LW_U8 ? "resample.uint8" : LW_KERNEL_NAME("resample", x->dtype);
  claim->method = "separable";
  claim->tier = lw_separable_tier(&offer->target->cpu);
  lw_claim_read(claim, node->inputs[0], LW_NEED_ANY);
  lw_claim_write(claim, node->outputs[0]);
  return NULL;
}
