// Running reductions. An item is one line along the axis.
#include <math.h>

#include "fallback/fallback.h"
#include "fallback/wide.h"

// Lines that go side by side to hide the latency of a logarithm, and the least that repay it else.
enum { FEW_LINES = 8 };
enum { CHAINS = 4 }; // lines whose totals stay in registers, and hide one another's latency

static inline double log_add_exp(double a, double b) {
  if (a == b && isinf(a)) return a;
  // The series is far quicker, and most terms of a long line are this small beside the total.
  const double t = exp(-fabs(a - b));
  double series = 0;
  for (int k = 10; k > 0; k--) series = 1.0 / k - t * series;
  return (a > b ? a : b) + (t < 0x1p-6 ? t * series : log1p(t));
}

static inline __attribute__((always_inline)) double next_real(lw_reduce fn, double a, double b) {
  if (fn == LW_REDUCE_SUM) return a + b;
  if (fn == LW_REDUCE_PROD) return a * b;
  if (fn == LW_REDUCE_MAX) return __builtin_expect(a > b, true) || (isnan(a) && !isnan(b)) ? a : b;
  if (fn == LW_REDUCE_MIN) return __builtin_expect(a < b, true) || (isnan(a) && !isnan(b)) ? a : b;
  return log_add_exp(a, b);
}

static inline __attribute__((always_inline)) int64_t next_whole(lw_reduce fn, int64_t a,
                                                                int64_t b) {
  if (fn == LW_REDUCE_SUM) return (int64_t)((uint64_t)a + (uint64_t)b);
  if (fn == LW_REDUCE_PROD) return (int64_t)((uint64_t)a * (uint64_t)b);
  return fn == LW_REDUCE_MAX ? LW_MAX(a, b) : LW_MIN(a, b);
}

// Neighbouring lines, and where they start in the input and in the result.
typedef struct lines {
  const lw_tensor *x, *out;
  size_t count, length;
  bool are_direct; // they go straight from memory to memory
  ptrdiff_t from, from_spacing, from_stride, to, to_spacing, to_stride;
} lines;

static void start_totals(lw_reduce fn, const lines *l, lw_wide *totals) {
  if (fn == LW_REDUCE_MAX || fn == LW_REDUCE_MIN)
    lw_wide_load(l->x, l->from, l->from_spacing, l->count, totals);
  else
    lw_wide_fill(totals, l->count,
                 fn == LW_REDUCE_LOGSUMEXP ? (lw_wide){.real = -INFINITY}
                                           : lw_wide_number(l->x->dtype, fn == LW_REDUCE_PROD));
}

static void store(const lw_tensor *out, ptrdiff_t offset, ptrdiff_t stride, size_t count,
                  const lw_wide *from) {
  if (stride == 1) {
    lw_wide_store(out, offset, count, from);
    return;
  }
  lw_wide downcast[LW_CHUNK];
  lw_wide_store(&(lw_tensor){.data = downcast, .dtype = out->dtype}, 0, count, from);
  lw_move(lw_tensor_at(out, offset), stride, downcast, 1, count, lw_dtype_size(out->dtype));
}

static inline __attribute__((always_inline)) void scan_across(lw_reduce fn, lines l) {
  lw_wide totals[LW_CHUNK], x[LW_CHUNK];
  start_totals(fn, &l, totals);
  for (ptrdiff_t at = 0; at < (ptrdiff_t)l.length; at++) {
    lw_wide_load(l.x, l.from + at * l.from_stride, l.from_spacing, l.count, x);
    if (lw_is_float(l.x->dtype))
      for (size_t i = 0; i < l.count; i++)
        totals[i].real = next_real(fn, totals[i].real, x[i].real);
    else
      for (size_t i = 0; i < l.count; i++)
        totals[i].whole = next_whole(fn, totals[i].whole, x[i].whole);
    store(l.out, l.to + at * l.to_stride, l.to_spacing, l.count, totals);
  }
}

// For the commonest types.
static inline __attribute__((always_inline)) void scan_directly(lw_reduce fn, lines l, int count) {
  lw_wide starts[CHAINS];
  start_totals(fn, &l, starts);
  double reals[CHAINS];
  int64_t wholes[CHAINS];
  for (int j = 0; j < count; j++) reals[j] = starts[j].real, wholes[j] = starts[j].whole;
  const void *x = lw_tensor_at(l.x, l.from);
  void *y = lw_tensor_at(l.out, l.to);
  const ptrdiff_t length = (ptrdiff_t)l.length;
  if (l.x->dtype == LW_F32) {
    for (ptrdiff_t i = 0; i < length; i++) {
#pragma GCC unroll 4
      for (int j = 0; j < count; j++) {
        reals[j] =
            next_real(fn, reals[j], ((const float *)x)[i * l.from_stride + j * l.from_spacing]);
        ((float *)y)[i * l.to_stride + j * l.to_spacing] = (float)reals[j];
      }
    }
    return;
  }
  for (ptrdiff_t i = 0; i < length; i++) {
#pragma GCC unroll 4
    for (int j = 0; j < count; j++) {
      wholes[j] =
          next_whole(fn, wholes[j], ((const int64_t *)x)[i * l.from_stride + j * l.from_spacing]);
      ((int64_t *)y)[i * l.to_stride + j * l.to_spacing] = wholes[j];
    }
  }
}

static inline __attribute__((always_inline)) void scan_along(lw_reduce fn, lines l) {
  lw_wide start = {0};
  start_totals(fn, &l, &start);
  double real = start.real;
  int64_t whole = start.whole;
  const ptrdiff_t length = (ptrdiff_t)l.length;
  for (ptrdiff_t at = 0; at < length; at += LW_CHUNK) {
    const size_t count = (size_t)LW_MIN(length - at, LW_CHUNK);
    lw_wide x[LW_CHUNK];
    lw_wide_load(l.x, l.from + at * l.from_stride, l.from_stride, count, x);
    if (lw_is_float(l.x->dtype))
      for (size_t i = 0; i < count; i++) x[i].real = real = next_real(fn, real, x[i].real);
    else
      for (size_t i = 0; i < count; i++) x[i].whole = whole = next_whole(fn, whole, x[i].whole);
    store(l.out, l.to + at * l.to_stride, l.to_stride, count, x);
  }
}

static inline __attribute__((always_inline)) void scan_as(lw_reduce fn, const lines *l) {
  if (l->are_direct && l->count == CHAINS)
    scan_directly(fn, *l, CHAINS);
  else if (l->are_direct && l->count == 1)
    scan_directly(fn, *l, 1);
  else if (l->count > 1)
    scan_across(fn, *l);
  else
    scan_along(fn, *l);
}

// Positions. An element takes the lead from its equal, and NaN from anything.

static inline __attribute__((always_inline)) bool leads(bool is_max, bool is_float, lw_wide x,
                                                        lw_wide best) {
  if (!is_float) return is_max ? x.whole >= best.whole : x.whole <= best.whole;
  if (__builtin_expect(is_max ? x.real < best.real : x.real > best.real, true)) return false;
  return isnan(x.real) || !isnan(best.real);
}

static inline __attribute__((always_inline)) void locate_across(bool is_max, bool is_float,
                                                                lines l) {
  lw_wide best[LW_CHUNK], x[LW_CHUNK];
  int64_t positions[LW_CHUNK], *y = lw_tensor_at(l.out, l.to);
  lw_wide_load(l.x, l.from, l.from_spacing, l.count, best);
  memset(positions, 0, l.count * sizeof *positions);
  for (ptrdiff_t at = 0; at < (ptrdiff_t)l.length; at++) {
    lw_wide_load(l.x, l.from + at * l.from_stride, l.from_spacing, l.count, x);
    for (ptrdiff_t i = 0; i < (ptrdiff_t)l.count; i++) {
      if (leads(is_max, is_float, x[i], best[i])) best[i] = x[i], positions[i] = at;
      y[at * l.to_stride + i * l.to_spacing] = positions[i];
    }
  }
}

static inline __attribute__((always_inline)) void locate_along(bool is_max, bool is_float,
                                                               lines l) {
  lw_wide x[LW_CHUNK], best = {0};
  int64_t position = 0, *y = lw_tensor_at(l.out, l.to);
  for (ptrdiff_t at = 0; at < (ptrdiff_t)l.length; at += LW_CHUNK) {
    const ptrdiff_t count = LW_MIN((ptrdiff_t)l.length - at, LW_CHUNK);
    lw_wide_load(l.x, l.from + at * l.from_stride, l.from_stride, (size_t)count, x);
    if (at == 0) best = x[0];
    for (ptrdiff_t i = 0; i < count; i++) {
      if (leads(is_max, is_float, x[i], best)) best = x[i], position = at + i;
      y[(at + i) * l.to_stride] = position;
    }
  }
}

static inline __attribute__((always_inline)) void locate_as(bool is_max, const lines *l) {
  const bool is_float = lw_is_float(l->x->dtype);
  if (l->count > 1)
    locate_across(is_max, is_float, *l);
  else if (is_float)
    locate_along(is_max, true, *l);
  else
    locate_along(is_max, false, *l);
}

static lw_work plan_scan(const lw_call *call) {
  const size_t count = lw_tensor_count(call->inputs[0]);
  return (lw_work){.items = count / (size_t)call->inputs[0]->dims[call->attrs->axis],
                   .cycles = (call->attrs->fn == LW_REDUCE_LOGSUMEXP ? 40 : 4) * count};
}

static void run_scan(const lw_call *call, size_t begin, size_t end) {
  const int32_t axis = call->attrs->axis;
  const lw_reduce fn = call->attrs->fn;
  lines l = {.x = call->inputs[0], .out = call->outputs[0]};
  l.length = (size_t)l.x->dims[axis];
  l.from_stride = l.x->strides[axis];
  l.to_stride = (ptrdiff_t)lw_tensor_span(l.out, axis + 1, l.out->rank);
  lw_walk from, to;
  lw_walk_start(&from, l.x, ~(1U << axis), begin);
  lw_walk_start(&to, l.out, ~(1U << axis), begin);
  l.from_spacing = lw_walk_stride(&from);
  l.to_spacing = lw_walk_stride(&to);
  l.are_direct = (l.x->dtype == LW_F32 || l.x->dtype == LW_I64) && !lw_gives_positions(fn);
  const size_t most = l.to_stride >= FEW_LINES    ? LW_CHUNK
                      : fn == LW_REDUCE_LOGSUMEXP ? FEW_LINES
                      : l.are_direct              ? CHAINS
                                                  : 1;
  for (; begin < end; begin += l.count) {
    l.count = lw_walk_run(&from, lw_walk_run(&to, LW_MIN(end - begin, most)));
    if (most == CHAINS && l.count < CHAINS) l.count = 1;
    l.from = from.offset;
    l.to = to.offset;
    if (fn == LW_REDUCE_SUM) scan_as(LW_REDUCE_SUM, &l);
    if (fn == LW_REDUCE_PROD) scan_as(LW_REDUCE_PROD, &l);
    if (fn == LW_REDUCE_MAX) scan_as(LW_REDUCE_MAX, &l);
    if (fn == LW_REDUCE_MIN) scan_as(LW_REDUCE_MIN, &l);
    if (fn == LW_REDUCE_LOGSUMEXP) scan_as(LW_REDUCE_LOGSUMEXP, &l);
    if (fn == LW_REDUCE_ARGMAX) locate_as(true, &l);
    if (fn == LW_REDUCE_ARGMIN) locate_as(false, &l);
    lw_walk_advance(&from, l.count);
    lw_walk_advance(&to, l.count);
  }
}

const lw_fallback lw_fallback_scan = {.plan = plan_scan, .run = run_scan};
