// Reductions.
#include <math.h>

#include "fallback/fallback.h"
#include "fallback/wide.h"

enum { SHORT_REDUCTION = 32, MANY_COLUMNS = 16 };

// Some results in the making. A chunk holds either one element for each of `width` results, or,
// where elements are best read along the reduced axes, successive elements for a single result.
typedef struct reduction {
  const lw_tensor *x;
  size_t length, width;
  bool across; // a chunk runs across results
  lw_walk kept, reduced;
  lw_wide pivots[LW_CHUNK]; // what an earlier pass found, for each element of a chunk
} reduction;

// What is done to each element before it is folded in.
typedef enum term { ELEMENT, SQUARED_DEVIATION, EXPONENTIAL, POSITION_OF_PIVOT } term;

static uint32_t reduced_axes(const lw_call *call) {
  const lw_list *list = &call->attrs->reduce.axes;
  uint32_t axes = 0;
  for (int32_t i = 0; i < list->count; i++) axes |= 1U << list->at[i];
  return axes;
}

static void make_terms(const reduction *r, term kind, size_t position, size_t count, lw_wide *x) {
  const lw_wide *pivots = r->pivots;
  const bool real = lw_is_float(r->x->dtype);
  if (kind == SQUARED_DEVIATION)
    for (size_t i = 0; i < count; i++)
      x[i].real = (x[i].real - pivots[i].real) * (x[i].real - pivots[i].real);
  if (kind == EXPONENTIAL)
    for (size_t i = 0; i < count; i++) x[i].real = exp(x[i].real - pivots[i].real);
  if (kind == POSITION_OF_PIVOT)
    for (size_t i = 0; i < count; i++) {
      const bool found =
          real ? x[i].real == pivots[i].real || isnan(x[i].real) : x[i].bits == pivots[i].bits;
      x[i].bits = found ? position + (r->across ? 0 : i) : r->length;
    }
}

static void read_terms(reduction *r, term kind, size_t position, size_t count, lw_wide *x) {
  if (r->across) {
    lw_walk kept;
    memcpy(&kept, &r->kept,
           offsetof(lw_walk, levels) + (size_t)r->kept.depth * sizeof *kept.levels);
    lw_wide_read(&kept, r->x, lw_walk_next(&r->reduced), count, x);
  } else {
    lw_wide_read(&r->reduced, r->x, r->kept.offset, count, x);
  }
  make_terms(r, kind, position, count, x);
}

// One pass over the elements, which leaves `width` results in a chunk.
static void fold(reduction *r, lw_binary fn, term kind, lw_wide *results) {
  const lw_dtype dtype = kind == POSITION_OF_PIVOT ? LW_I64 : r->x->dtype;
  if (r->length == 0) {
    lw_wide_fill(results, r->width, lw_wide_number(dtype, fn == LW_BINARY_MUL));
    return;
  }
  size_t lanes = r->across ? r->width : LW_MIN(r->length, LW_CHUNK);
  const size_t stride = r->across ? 1 : lanes;
  read_terms(r, kind, 0, lanes, results);
  for (size_t position = stride; position < r->length; position += stride) {
    const size_t count = r->across ? lanes : LW_MIN(lanes, r->length - position);
    lw_wide x[LW_CHUNK];
    read_terms(r, kind, position, count, x);
    lw_wide_binary(fn, dtype, count, results, x);
  }
  for (; lanes > r->width; lanes -= lanes / 2)
    lw_wide_binary(fn, dtype, lanes / 2, results, results + lanes - lanes / 2);
}

static void set_pivots(reduction *r, const lw_wide *results) {
  if (r->across)
    memcpy(r->pivots, results, r->width * sizeof *results);
  else
    lw_wide_fill(r->pivots, LW_MIN(r->length, LW_CHUNK), results[0]);
}

static void fold_reals(reduction *r, term kind, double divisor, lw_wide *results) {
  fold(r, LW_BINARY_ADD, kind, results);
  // A sum starts from +0, so it is never -0.
  for (size_t i = 0; i < r->width; i++) results[i].real = (results[i].real + 0.0) / divisor;
}

static void log_sum_exp(reduction *r, lw_wide *results) {
  fold(r, LW_BINARY_MAX, ELEMENT, results);
  for (size_t i = 0; i < r->width; i++)
    if (isinf(results[i].real)) results[i].real = 0;
  set_pivots(r, results);
  fold(r, LW_BINARY_ADD, EXPONENTIAL, results);
  for (size_t i = 0; i < r->width; i++) results[i].real = log(results[i].real) + r->pivots[i].real;
}

static void reduce(reduction *r, const lw_attrs *attrs, lw_wide *results) {
  const double length = (double)r->length;
  switch (attrs->fn) {
  case LW_REDUCE_SUM:
    if (lw_is_float(r->x->dtype))
      fold_reals(r, ELEMENT, 1, results);
    else
      fold(r, LW_BINARY_ADD, ELEMENT, results);
    break;
  case LW_REDUCE_PROD:
    fold(r, LW_BINARY_MUL, ELEMENT, results);
    break;
  case LW_REDUCE_MAX:
  case LW_REDUCE_MIN:
    fold(r, attrs->fn == LW_REDUCE_MAX ? LW_BINARY_MAX : LW_BINARY_MIN, ELEMENT, results);
    break;
  case LW_REDUCE_LOGSUMEXP:
    log_sum_exp(r, results);
    break;
  case LW_REDUCE_MEAN:
    fold_reals(r, ELEMENT, length, results);
    break;
  case LW_REDUCE_VARIANCE:
    fold_reals(r, ELEMENT, length, results);
    set_pivots(r, results);
    fold_reals(r, SQUARED_DEVIATION, fmax(0, length - attrs->reduce.correction), results);
    break;
  default:
    fold(r, attrs->fn == LW_REDUCE_ARGMAX ? LW_BINARY_MAX : LW_BINARY_MIN, ELEMENT, results);
    set_pivots(r, results);
    fold(r, LW_BINARY_MIN, POSITION_OF_PIVOT, results);
  }
}

static lw_work plan_reduce(const lw_call *call) {
  return (lw_work){.items = lw_tensor_count(call->outputs[0]),
                   .cycles = 3 * lw_tensor_count(call->inputs[0])};
}

static void run_reduce(const lw_call *call, size_t begin, size_t end) {
  const uint32_t axes = reduced_axes(call);
  const lw_tensor *x = call->inputs[0];
  reduction r = {.x = x, .length = lw_tensor_count(x) / lw_tensor_count(call->outputs[0])};
  // The order of a sum follows from dims alone, so that neither layout nor threads change it.
  const size_t columns = lw_tensor_span(x, axes ? 32 - __builtin_clz(axes) : 0, x->rank);
  r.across = r.length < SHORT_REDUCTION || columns >= MANY_COLUMNS;
  lw_walk_start(&r.reduced, x, axes, 0);
  for (size_t at = begin; at < end; at += r.width) {
    lw_wide results[LW_CHUNK];
    r.width = r.across ? LW_MIN(end - at, LW_CHUNK) : 1;
    lw_walk_start(&r.kept, x, ~axes, at);
    reduce(&r, call->attrs, results);
    lw_wide_store(call->outputs[0], (ptrdiff_t)at, r.width, results);
  }
}

const lw_fallback lw_fallback_reduce = {.plan = plan_reduce, .run = run_reduce};
