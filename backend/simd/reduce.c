// Reductions: along rows if the last axis is reduced, and otherwise down columns. One step finds
// both the mean and the variance of a tensor, and reads 16-bit floats that the graph upcasts first.
#include "simd/reduce/reduce.h"

#include "backend/simd/engine.h"
#include "backend/simd/rows.h"
#include "base/prefetch.h"
#include "fallback/wide.h"

enum { LEAST_COLUMNS = 32 }; // in a task, when there are too few for whole blocks to go round
// Long runs are reduced in pieces, if there are too few to go round. Threads do not decide that.
enum { PIECE = 1 << 15, FEW_LINES = 16, FEW_COLUMNS = 128, LEAST_PIECE_ROWS = 512 };

typedef struct detail {
  const lw_node *node; // the variance, if there is a mean too
  lw_value input, means;
} detail;

typedef struct reduction {
  lw_reduction job;
  const lw_tensor *x, *out, *means;
  bool in_rows;
  // The results are a nest of lines, each cut into blocks.
  lw_loops lines;
  lw_loop line;
  size_t block, line_blocks, blocks, tasks;
  size_t pieces, piece; // of each run, or zero; and their length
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

// A power of two, which the kernels' strips divide.
static size_t column_block(size_t wanted) {
  size_t block = LEAST_COLUMNS;
  while (block < wanted && block < LW_MAX_REDUCED_COLUMNS) block *= 2;
  return block;
}

static void cut_pieces(reduction *r) {
  const size_t columns = r->in_rows ? 1 : r->line.count;
  const size_t lines = lw_tensor_count(r->out) / columns;
  r->piece = LW_MAX(PIECE / columns, LEAST_PIECE_ROWS);
  const bool is_cut = r->job.nest.depth == 0 && lines < FEW_LINES &&
                      r->job.run.count > 2 * r->piece &&
                      (r->in_rows || (columns <= FEW_COLUMNS && lw_is_float(r->job.dtype)));
  r->pieces = is_cut ? lw_divide_up(r->job.run.count, r->piece) : 0;
}

static lw_status reshape(lw_step *step, lw_error *error) {
  (void)error;
  reduction *r = step->state;
  const detail *d = LW_DETAIL(step->claim, const detail);
  const lw_node *node = d->node;
  r->x = lw_step_tensor(step, d->input);
  r->means = lw_step_tensor(step, d->means);
  r->job.upcasts = d->input != node->inputs[0];
  r->out = lw_step_tensor(step, node->outputs[0]);
  r->job.fn = node->attrs.fn;
  r->job.dtype = r->x->dtype;
  r->job.correction = node->attrs.reduce.correction;
  r->job.ahead =
      lw_prefetch_distance(&step->env->target.cpu, step->env->threads, lw_tensor_bytes(r->x));
  split_axes(r, &node->attrs.reduce.axes);
  const size_t results = lw_tensor_count(r->out);
  const size_t tasks =
      lw_task_count(step->env->pool, results, lw_tensor_count(r->x) / 4 + 8 * results);
  r->block = lw_divide_up(results, tasks);
  if (!r->in_rows) r->block = column_block(r->block);
  r->line_blocks = lw_divide_up(r->line.count, r->block);
  r->blocks = lw_loops_count(&r->lines) * r->line_blocks;
  r->tasks = LW_MIN(tasks, r->blocks);
  cut_pieces(r);
  step->scratch_bytes = results * r->pieces * sizeof(lw_summary);
  return LW_OK;
}

static void reduce_blocks(void *user, size_t thread, size_t begin, size_t end) {
  (void)thread;
  const lw_step *step = user;
  const reduction *r = step->state;
  const lw_reduce_kernels *kernels = lw_reduce_kernels_of(&step->env->target.cpu, r->job.dtype);
  lw_reduction job = r->job;
  for (size_t block = begin; block < end; block++) {
    const size_t line = block / r->line_blocks, first = block % r->line_blocks * r->block;
    const size_t count = LW_MIN(r->block, r->line.count - first);
    lw_cursor cursor;
    lw_cursor_seek(&cursor, &r->lines, line);
    const void *x = lw_tensor_at(r->x, cursor.offsets[0] + (ptrdiff_t)first * r->line.strides[0]);
    const int64_t result = (int64_t)(line * r->line.count + first);
    void *out = lw_tensor_at(r->out, result);
    if (r->means) job.means = lw_tensor_at(r->means, result);
    if (r->in_rows) {
      kernels->reduce_rows(&job, x, r->line.strides[0], count, out);
    } else {
      kernels->reduce_columns(&job, x, count, out);
    }
  }
}

static size_t piece_length(const reduction *r, size_t piece) {
  return LW_MIN(r->job.run.count - piece * r->piece, r->piece);
}

static void summarize_pieces(void *user, size_t thread, size_t begin, size_t end) {
  (void)thread;
  const lw_step *step = user;
  const reduction *r = step->state;
  const lw_reduce_kernels *kernels = lw_reduce_kernels_of(&step->env->target.cpu, r->job.dtype);
  lw_reduction job = r->job;
  const size_t columns = r->in_rows ? 1 : r->line.count;
  for (size_t i = begin; i < end; i++) {
    const size_t line = i / r->pieces, piece = i % r->pieces;
    const void *x =
        lw_tensor_at(r->x, (int64_t)((line * r->job.run.count + piece * r->piece) * columns));
    lw_summary *out = (lw_summary *)step->scratch + line * columns * r->pieces + piece;
    job.run.count = piece_length(r, piece);
    if (r->in_rows)
      *out = kernels->summarize(&job, x);
    else
      kernels->summarize_columns(&job, x, columns, out, r->pieces);
  }
}

static double join_means(const reduction *r, const lw_summary *pieces) {
  double sum = 0;
  for (size_t i = 0; i < r->pieces; i++) sum += pieces[i].mean * (double)piece_length(r, i);
  return sum / (double)r->job.run.count;
}

static double join_variances(const reduction *r, const lw_summary *pieces) {
  const double elements = (double)r->job.run.count, mean = join_means(r, pieces);
  double squares = 0;
  for (size_t i = 0; i < r->pieces; i++) {
    const double deviation = pieces[i].mean - mean;
    squares += pieces[i].real + deviation * deviation * (double)piece_length(r, i);
  }
  return squares / fmax(0, elements - r->job.correction);
}

static lw_wide join_pieces(const reduction *r, const lw_summary *pieces) {
  static const lw_binary folds[LW_REDUCE_COUNT] = {
      [LW_REDUCE_SUM] = LW_BINARY_ADD,    [LW_REDUCE_MEAN] = LW_BINARY_ADD,
      [LW_REDUCE_PROD] = LW_BINARY_MUL,   [LW_REDUCE_MAX] = LW_BINARY_MAX,
      [LW_REDUCE_ARGMAX] = LW_BINARY_MAX, [LW_REDUCE_LOGSUMEXP] = LW_BINARY_MAX,
      [LW_REDUCE_MIN] = LW_BINARY_MIN,    [LW_REDUCE_ARGMIN] = LW_BINARY_MIN};
  const lw_reduce fn = r->job.fn;
  if (fn == LW_REDUCE_VARIANCE) return (lw_wide){.real = join_variances(r, pieces)};
  lw_wide total = {.whole = pieces[0].whole};
  if (lw_is_float(r->job.dtype) && (fn == LW_REDUCE_SUM || fn == LW_REDUCE_MEAN)) {
    for (size_t i = 1; i < r->pieces; i++) total.real += pieces[i].real;
    if (fn == LW_REDUCE_MEAN) total.real /= (double)r->job.run.count;
    return total;
  }
  int64_t position = pieces[0].position;
  for (size_t i = 1; i < r->pieces; i++) {
    const lw_wide before = total;
    lw_wide_binary(folds[fn], r->job.dtype, 1, &total, &(lw_wide){.whole = pieces[i].whole});
    // The two zeros tie, and the first NaN stays.
    const bool is_beaten = lw_is_float(r->job.dtype)
                               ? total.real != before.real && !isnan(before.real)
                               : total.whole != before.whole;
    if (is_beaten) position = (int64_t)(i * r->piece) + pieces[i].position;
  }
  if (lw_gives_positions(fn)) return (lw_wide){.whole = position};
  if (fn != LW_REDUCE_LOGSUMEXP || !isfinite(total.real)) return total;
  double sum = 0;
  for (size_t i = 0; i < r->pieces; i++) sum += exp(pieces[i].real - total.real);
  return (lw_wide){.real = total.real + log(sum)};
}

static void reduce_in_pieces(lw_step *step) {
  const reduction *r = step->state;
  const size_t results = lw_tensor_count(r->out);
  const size_t lines = r->in_rows ? results : results / r->line.count;
  lw_parallel_ranges(step->env->pool, lines * r->pieces, lw_tensor_count(r->x) / 4,
                     summarize_pieces, step);
  for (size_t i = 0; i < results; i++) {
    const lw_summary *pieces = (const lw_summary *)step->scratch + i * r->pieces;
    const lw_wide result = join_pieces(r, pieces);
    lw_wide_store(r->out, (ptrdiff_t)i, 1, &result);
    if (r->means)
      lw_wide_store(r->means, (ptrdiff_t)i, 1, &(lw_wide){.real = join_means(r, pieces)});
  }
}

static lw_status run(lw_step *step, lw_error *error) {
  (void)error;
  const reduction *r = step->state;
  if (r->pieces)
    reduce_in_pieces(step);
  else
    lw_parallel_sweep(step->env->pool, r->blocks, r->tasks, reduce_blocks, step, true);
  return LW_OK;
}

static const lw_runner runner = {.state_bytes = sizeof(reduction), .reshape = reshape, .run = run};

// The variance that goes with the offered mean, or the reverse; or NULL.
static const lw_node *other_moment(const lw_offer *offer) {
  const lw_node *node = offer->node;
  if (node->attrs.fn != LW_REDUCE_MEAN && node->attrs.fn != LW_REDUCE_VARIANCE) return NULL;
  const int32_t fn = node->attrs.fn == LW_REDUCE_MEAN ? LW_REDUCE_VARIANCE : LW_REDUCE_MEAN;
  const lw_list *axes = &node->attrs.reduce.axes;
  size_t cursor = 0;
  for (const lw_node *user; (user = lw_next_free_user(offer, node->inputs[0], &cursor));) {
    const lw_list *own = &user->attrs.reduce.axes;
    if (user->op == LW_OP_REDUCE && user->attrs.fn == fn && own->count == axes->count &&
        memcmp(own->at, axes->at, (size_t)axes->count * sizeof *axes->at) == 0)
      return user;
  }
  return NULL;
}

static const lw_node *upcast_before(const lw_offer *offer) {
  const lw_node *cast = lw_made_by(offer->graph, offer->node->inputs[0], LW_OP_CAST);
  const bool upcasts =
      cast && cast->attrs.dtype == LW_F32 && lw_is_half(lw_dtype_of(offer->graph, cast->inputs[0]));
  return upcasts && offer->target->fusion ? cast : NULL;
}

const char *lw_simd_claim_reduce(const lw_offer *offer, lw_claim *claim) {
  const lw_node *node = offer->node, *cast = upcast_before(offer);
  detail *d = LW_DETAIL(claim, detail);
  *d = (detail){node, (cast ? cast : node)->inputs[0], LW_NO_VALUE};
  const lw_dtype dtype = lw_dtype_of(offer->graph, d->input);
  if (!lw_dtype_in(LW_REDUCED_TYPES, dtype)) return "no SIMD kernel reduces this type";
  claim->runner = &runner;
  claim->tier = lw_reduce_tier(&offer->target->cpu);
  claim->kernel = lw_is_float(dtype) ? LW_KERNEL_NAME("reduce", dtype) : "reduce";
  claim->type = lw_is_float(dtype) ? NULL : lw_dtype_name(dtype);
  lw_claim_see_through(claim, cast);
  lw_claim_read(claim, d->input, LW_NEED_DENSE);
  lw_claim_write(claim, node->outputs[0]);
  const lw_node *other = other_moment(offer);
  if (!other) return NULL;
  lw_claim_cover(claim, other);
  lw_claim_write(claim, other->outputs[0]);
  d->node = node->attrs.fn == LW_REDUCE_MEAN ? other : node;
  d->means = (d->node == node ? other : node)->outputs[0];
  claim->method = "moments";
  return NULL;
}
