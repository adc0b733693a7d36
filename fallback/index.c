// Reading (index, gather) and writing (index_put, scatter) at places that index tensors give.
// Each costs only what it selects.
#include <inttypes.h>

#include "fallback/fallback.h"
#include "fallback/wide.h"

enum { ENOUGH_ITEMS = 8 };

// What the indices select from x. Its leading axes count places, and at each place lies a block
// that spans the other axes: the rest of x for index and index_put, one element otherwise.
typedef struct selection {
  lw_tensor view; // x, with zero strides where the indices decide
  int32_t place_axes;
  int32_t index_rank; // the axes from attrs->axis on that only the indices have
  const lw_tensor *const *indices;
  int32_t index_count;
} selection;

static bool is_along_axis(const lw_call *call) {
  return call->op == LW_OP_GATHER || call->op == LW_OP_SCATTER;
}

static void select_from(const lw_call *call, const lw_tensor *x, selection *s) {
  const int32_t first = call->op == LW_OP_INDEX || call->op == LW_OP_GATHER ? 1 : 2;
  const int32_t axis = call->attrs->axis;
  lw_tensor *view = &s->view;
  *view = *x;
  s->indices = call->inputs + first;
  s->index_count = (int32_t)call->input_count - first;
  if (is_along_axis(call)) {
    memcpy(view->dims, s->indices[0]->dims, sizeof view->dims);
    view->strides[axis] = 0;
    s->place_axes = x->rank;
    s->index_rank = 1;
    return;
  }
  s->index_rank = 0;
  for (int32_t i = 0; i < s->index_count; i++)
    s->index_rank = LW_MAX(s->index_rank, s->indices[i]->rank);
  view->rank = s->place_axes = axis + s->index_rank;
  for (int32_t i = axis; i < s->place_axes; i++) view->dims[i] = 1, view->strides[i] = 0;
  for (int32_t i = 0; i < s->index_count; i++) {
    const lw_tensor *index = s->indices[i];
    for (int32_t j = 0; j < index->rank; j++)
      if (index->dims[j] != 1) view->dims[s->place_axes - index->rank + j] = index->dims[j];
  }
  for (int32_t i = axis + s->index_count; i < x->rank; i++, view->rank++) {
    view->dims[view->rank] = x->dims[i];
    view->strides[view->rank] = x->strides[i];
  }
}

static size_t place_count(const selection *s) { return lw_tensor_span(&s->view, 0, s->place_axes); }

static size_t block_length(const selection *s) {
  return lw_tensor_span(&s->view, s->place_axes, s->view.rank);
}

static lw_status check_index(const lw_call *call, const lw_tensor *index, int32_t axis,
                             lw_error *error) {
  const int64_t size = call->inputs[0]->dims[axis], least = call->attrs->index.wrap ? -size : 0;
  uint32_t distinct = 0;
  size_t total = 1;
  for (int32_t i = 0; i < index->rank; i++)
    if (index->strides[i]) distinct |= 1U << i, total *= (size_t)index->dims[i];
  lw_walk walk;
  lw_walk_start(&walk, index, distinct, 0);
  for (size_t at = 0; at < total; at += LW_CHUNK) {
    const size_t count = LW_MIN(total - at, LW_CHUNK);
    lw_wide values[LW_CHUNK];
    lw_wide_read(&walk, index, 0, count, values);
    for (size_t i = 0; i < count; i++)
      if (values[i].whole < least || values[i].whole >= size)
        return lw_fail(error, LW_BAD_DATA,
                       "index %" PRId64 " is out of range for axis %d, of size %" PRId64,
                       values[i].whole, axis, size);
  }
  return LW_OK;
}

static lw_status check_indices(const lw_call *call, lw_error *error) {
  selection s;
  select_from(call, call->inputs[0], &s);
  if (lw_tensor_count(&s.view) == 0) return LW_OK;
  for (int32_t i = 0; i < s.index_count; i++)
    LW_TRY(check_index(call, s.indices[i], call->attrs->axis + i, error));
  return LW_OK;
}

// The positions [begin, end) of one axis of the selection; with a negative axis, all of it.
typedef struct part {
  int32_t axis;
  int64_t begin, end;
} part;

static lw_tensor part_of(const lw_tensor *tensor, int32_t rank, const int64_t *dims, part p) {
  lw_tensor result = lw_tensor_broadcast(tensor, rank, dims);
  if (p.axis < 0 || p.axis >= rank) return result;
  result.data = lw_tensor_at(&result, p.begin * result.strides[p.axis]);
  result.dims[p.axis] = p.end - p.begin;
  return result;
}

// Gives the offsets, from the data of `view`, of places [first, first + count) of the part.
static void locate(const lw_call *call, const lw_tensor *x, const selection *s, part p,
                   const lw_tensor *view, size_t first, size_t count, ptrdiff_t *offsets) {
  lw_walk walk;
  lw_walk_start(&walk, view, lw_axes_before(s->place_axes), first);
  for (size_t i = 0; i < count; i++) offsets[i] = lw_walk_next(&walk);
  for (int32_t n = 0; n < s->index_count; n++) {
    const lw_tensor index = part_of(s->indices[n], s->place_axes, s->view.dims, p);
    const int64_t size = x->dims[call->attrs->axis + n], stride = x->strides[call->attrs->axis + n];
    lw_wide values[LW_CHUNK];
    lw_walk_start(&walk, &index, LW_ALL_AXES, first);
    lw_wide_read(&walk, &index, 0, count, values);
    for (size_t i = 0; i < count; i++)
      offsets[i] += (values[i].whole + (values[i].whole < 0 ? size : 0)) * stride;
  }
}

static lw_work plan_select(const lw_call *call) {
  selection s;
  select_from(call, call->inputs[0], &s);
  return (lw_work){.items = place_count(&s),
                   .cycles = 8 * place_count(&s) + lw_tensor_bytes(&s.view) / 4};
}

static inline __attribute__((always_inline)) void
pick_elements(ptrdiff_t size, const char *from, const ptrdiff_t *offsets, size_t count, char *to) {
  for (size_t i = 0; i < count; i++) memcpy(to + i * size, from + offsets[i] * size, size);
}

static void run_select(const lw_call *call, size_t begin, size_t end) {
  const lw_tensor *x = call->inputs[0], *out = call->outputs[0];
  selection s;
  select_from(call, x, &s);
  const size_t length = block_length(&s);
  lw_walk block;
  lw_walk_start(&block, &s.view, lw_axes_from(s.place_axes), 0);
  for (size_t at = begin; at < end; at += LW_CHUNK) {
    const size_t count = LW_MIN(end - at, LW_CHUNK);
    ptrdiff_t offsets[LW_CHUNK];
    locate(call, x, &s, (part){.axis = -1}, &s.view, at, count, offsets);
    if (length == 1)
      LW_WITH_SIZE(lw_dtype_size(x->dtype), pick_elements, x->data, offsets, count,
                   lw_tensor_at(out, (int64_t)at));
    else
      for (size_t i = 0; i < count; i++)
        lw_walk_copy(&block, x, offsets[i], length,
                     lw_tensor_at(out, (int64_t)((at + i) * length)));
  }
}

// Places may repeat, so threads can share writes only along an axis that no index decides: the
// first that is long enough, or else the longest. -1 if there is none.
static int32_t free_axis(const lw_call *call, const selection *s) {
  int32_t best = -1;
  for (int32_t axis = 0; axis < s->view.rank; axis++) {
    if (axis >= call->attrs->axis && axis < call->attrs->axis + s->index_rank) continue;
    if (s->view.dims[axis] >= ENOUGH_ITEMS) return axis;
    if (best < 0 || s->view.dims[axis] > s->view.dims[best]) best = axis;
  }
  return best;
}

static lw_work plan_put(const lw_call *call) {
  selection s;
  select_from(call, call->outputs[0], &s);
  if (lw_tensor_count(&s.view) == 0) return (lw_work){0};
  const int32_t axis = free_axis(call, &s);
  return (lw_work){.items = axis < 0 ? 1 : (size_t)s.view.dims[axis],
                   .cycles = 20 * place_count(&s) + lw_tensor_bytes(&s.view) / 4};
}

// Folds the walk's next values into `count` neighbouring elements of `out`.
static void combine(int32_t fn, const lw_tensor *out, ptrdiff_t offset, size_t count,
                    const lw_tensor *values, lw_walk *walk) {
  static const lw_binary functions[] = {[LW_PUT_SUM] = LW_BINARY_ADD,
                                        [LW_PUT_PROD] = LW_BINARY_MUL,
                                        [LW_PUT_MAX] = LW_BINARY_MAX,
                                        [LW_PUT_MIN] = LW_BINARY_MIN};
  if (fn == LW_PUT_REPLACE) {
    lw_walk_copy(walk, values, 0, count, lw_tensor_at(out, offset));
  } else if (fn == LW_PUT_SUM && count == 1 && out->dtype == LW_F32) {
    ((float *)out->data)[offset] += ((const float *)values->data)[lw_walk_next(walk)];
  } else {
    for (size_t done = 0; done < count; done += LW_CHUNK) {
      const size_t run = LW_MIN(count - done, LW_CHUNK);
      lw_wide present[LW_CHUNK], incoming[LW_CHUNK];
      lw_wide_load(out, offset + (ptrdiff_t)done, 1, run, present);
      lw_wide_read(walk, values, 0, run, incoming);
      lw_wide_binary(functions[fn], out->dtype, run, present, incoming);
      lw_wide_store(out, offset + (ptrdiff_t)done, run, present);
    }
  }
}

static void put(const lw_call *call, const selection *s, part p, int32_t fn,
                const lw_tensor *source) {
  const lw_tensor view = part_of(&s->view, s->view.rank, s->view.dims, p);
  const lw_tensor values = part_of(source, s->view.rank, s->view.dims, p);
  const size_t places = lw_tensor_span(&view, 0, s->place_axes);
  const size_t length = lw_tensor_span(&view, s->place_axes, view.rank);
  lw_walk incoming, block;
  lw_walk_start(&incoming, &values, LW_ALL_AXES, 0);
  lw_walk_start(&block, &view, lw_axes_from(s->place_axes), 0);
  for (size_t at = 0; at < places; at += LW_CHUNK) {
    const size_t count = LW_MIN(places - at, LW_CHUNK);
    ptrdiff_t offsets[LW_CHUNK];
    locate(call, call->outputs[0], s, p, &view, at, count, offsets);
    for (size_t i = 0; i < count; i++)
      for (size_t done = 0, run; done < length; done += run) {
        run = lw_walk_stride(&block) == 1 ? lw_walk_run(&block, length - done) : 1;
        combine(fn, &view, offsets[i] + block.offset, run, &values, &incoming);
        lw_walk_advance(&block, run);
      }
  }
}

// Overwrites each place with something that leaves the fold of its values unchanged.
static void forget_self(const lw_call *call, const selection *s, part p) {
  const int32_t fn = call->attrs->fn;
  lw_wide storage;
  const lw_tensor neutral = {.data = &storage, .dtype = s->view.dtype};
  const lw_wide number = lw_wide_number(neutral.dtype, fn == LW_PUT_PROD);
  lw_wide_store(&neutral, 0, 1, &number);
  put(call, s, p, LW_PUT_REPLACE,
      fn == LW_PUT_SUM || fn == LW_PUT_PROD ? &neutral : call->inputs[1]);
}

static void run_put(const lw_call *call, size_t begin, size_t end) {
  selection s;
  select_from(call, call->outputs[0], &s);
  const part p = {free_axis(call, &s), (int64_t)begin, (int64_t)end};
  if (call->attrs->index.exclude_self) forget_self(call, &s, p);
  put(call, &s, p, call->attrs->fn, call->inputs[1]);
}

const lw_fallback lw_fallback_select = {
    .plan = plan_select, .run = run_select, .check = check_indices};
const lw_fallback lw_fallback_put = {
    .plan = plan_put, .run = run_put, .check = check_indices, .updates = true};
