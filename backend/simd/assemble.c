// Concatenation and padding. Both make their result of boxes, each a copy of some view. A task does
// every box's share of a slab of the result, which so stays in the cache until it is whole.
#include "backend/simd/engine.h"
#include "base/loops.h"
#include "graph/ops/ops.h"
#include "simd/convert/move.h"

enum { MAX_PADDED_AXES = 3, SLAB_BYTES = 128 << 10, ENOUGH_SLABS = 16 };
enum { THIN_EDGE = 8, BAND_BYTES = 16 << 10 };
enum { MOST_TASKS_PER_THREAD = 4 }; // since each visits every box
enum { TO, FROM };

typedef struct assembly {
  lw_attrs attrs;
  const lw_tensor *out;
  int32_t axis; // that slabs are cut along
  size_t slab;  // their thickness
} assembly;

typedef struct slab {
  const lw_step *step;
  lw_env serial;
  int64_t begin, end;
} slab;

static const void *padding_value(const lw_step *step) {
  static const uint64_t zero = 0;
  const lw_node *node = lw_step_node(step);
  const lw_tensor *value = node->input_count > 1 ? lw_step_tensor(step, node->inputs[1]) : NULL;
  return value ? value->data : &zero;
}

// In bands that fit the first-level cache, since short rows get their edges in a second pass.
static void copy_with_edges(const lw_step *step, const lw_tensor *from, const lw_tensor *to) {
  const lw_attrs *attrs = &((const assembly *)step->state)->attrs;
  const lw_edges edges = {.before = attrs->pad.before.at[to->rank - 1],
                          .after = attrs->pad.after.at[to->rank - 1],
                          .value = attrs->fn == LW_PAD_CONSTANT ? padding_value(step) : NULL,
                          .reflects = attrs->fn == LW_PAD_REFLECT};
  const size_t size = lw_dtype_size(to->dtype), width = lw_row_width(to);
  const size_t most = lw_divide_up(BAND_BYTES, width * size);
  lw_loops planes;
  lw_loops_over(&planes, (const lw_tensor *[]){[TO] = to, [FROM] = from}, 2, to->rank - 1);
  const lw_loop rows = lw_loops_take_inner(&planes);
  lw_cursor at;
  lw_cursor_seek(&at, &planes, 0);
  for (size_t left = lw_loops_count(&planes); left; left--, lw_cursor_next(&at, &planes)) {
    for (size_t row = 0; row < rows.count; row += most) {
      const lw_movement band = {
          .from = lw_tensor_at(from, at.offsets[FROM] + (ptrdiff_t)row * rows.strides[FROM]),
          .to = lw_tensor_at(to, at.offsets[TO] + (ptrdiff_t)row * rows.strides[TO]),
          .row_stride = rows.strides[FROM],
          .column_stride = 1,
          .to_stride = rows.strides[TO],
          .rows = LW_MIN(most, rows.count - row),
          .columns = width,
          .element_bytes = size};
      lw_move_kernels_for(&step->env->target.cpu)->pad(&band, &edges);
    }
  }
}

// The box's first corner lies at `start` in the result.
static void place(const slab *s, lw_tensor from, const int64_t *start, bool with_edges) {
  const assembly *a = s->step->state;
  const int64_t begin = LW_MAX(s->begin - start[a->axis], 0);
  from.dims[a->axis] = LW_MIN(s->end - start[a->axis], from.dims[a->axis]) - begin;
  if (from.dims[a->axis] <= 0 || lw_tensor_count(&from) == 0) return;
  lw_tensor to = *a->out;
  int64_t offset = begin * to.strides[a->axis];
  for (int32_t axis = 0; axis < to.rank; axis++) offset += start[axis] * to.strides[axis];
  memcpy(to.dims, from.dims, sizeof to.dims);
  to.data = lw_tensor_at(&to, offset);
  from.data = lw_tensor_at(&from, begin * from.strides[a->axis]);
  if (with_edges)
    copy_with_edges(s->step, &from, &to);
  else
    lw_copy_run(&s->serial, &from, &to);
}

static void place_inputs(const slab *s) {
  const lw_node *node = lw_step_node(s->step);
  int64_t start[LW_MAX_RANK] = {0};
  for (int32_t i = 0; i < node->input_count; i++) {
    const lw_tensor *x = lw_step_tensor(s->step, node->inputs[i]);
    place(s, *x, start, false);
    start[node->attrs.axis] += x->dims[node->attrs.axis];
  }
}

// The edge of `length` positions at one end of an axis of the box.
static lw_tensor edge_of(const slab *s, lw_tensor box, int32_t axis, int64_t length, bool is_last) {
  const lw_node *node = lw_step_node(s->step);
  const int64_t last = box.dims[axis] - 1;
  const bool is_empty = lw_tensor_count(&box) == 0;
  box.dims[axis] = length;
  if (node->attrs.fn == LW_PAD_CONSTANT || is_empty) {
    box.data = (void *)padding_value(s->step);
    memset(box.strides, 0, sizeof box.strides);
    return box;
  }
  const bool reflects = node->attrs.fn == LW_PAD_REFLECT;
  const int64_t first = reflects ? (is_last ? last - 1 : length) : (is_last ? last : 0);
  box.data = lw_tensor_at(&box, first * box.strides[axis]);
  box.strides[axis] *= reflects ? -1 : 0;
  return box;
}

// Pads the box on the axes from `axis` on.
static void place_padded(const slab *s, const lw_tensor *box, int32_t axis, int64_t *start) {
  const assembly *a = s->step->state;
  if (axis == box->rank) {
    place(s, *box, start, false);
    return;
  }
  const int64_t before = a->attrs.pad.before.at[axis], after = a->attrs.pad.after.at[axis];
  start[axis] = before;
  if (axis == box->rank - 1 && axis != a->axis && box->strides[axis] == 1 && box->dims[axis] > 0 &&
      before + after > 0 && LW_MAX(before, after) <= THIN_EDGE) {
    place(s, *box, start, true);
    return;
  }
  place_padded(s, box, axis + 1, start);
  for (int is_last = 0; is_last < 2; is_last++) {
    const int64_t length = is_last ? after : before;
    if (length == 0) continue;
    const lw_tensor edge = edge_of(s, *box, axis, length, is_last);
    start[axis] = is_last ? before + box->dims[axis] : 0;
    place_padded(s, &edge, axis + 1, start);
  }
}

static void assemble_slabs(void *user, size_t thread, size_t begin, size_t end) {
  (void)thread;
  slab s = {.step = user};
  const assembly *a = s.step->state;
  const lw_node *node = lw_step_node(s.step);
  s.serial = *s.step->env;
  s.serial.pool = NULL;
  for (; begin < end; begin += a->slab) {
    s.begin = (int64_t)begin;
    s.end = (int64_t)LW_MIN(begin + a->slab, end);
    if (node->op == LW_OP_CONCAT)
      place_inputs(&s);
    else
      place_padded(&s, lw_step_tensor(s.step, node->inputs[0]), 0, (int64_t[LW_MAX_RANK]){0});
  }
}

static lw_status reshape(lw_step *step, lw_error *error) {
  (void)error;
  assembly *a = step->state;
  a->attrs = lw_attrs_evaluate(lw_step_node(step), step->env->numbers);
  a->out = lw_step_tensor(step, step->writes[0]);
  const int64_t *dims = a->out->dims;
  a->axis = 0;
  for (int32_t axis = 1; axis < a->out->rank && dims[a->axis] < ENOUGH_SLABS; axis++)
    if (dims[axis] > dims[a->axis]) a->axis = axis;
  a->slab = lw_divide_up(SLAB_BYTES, lw_tensor_bytes(a->out) / (size_t)dims[a->axis]);
  a->slab = LW_MAX(a->slab, ENOUGH_SLABS); // or transposed boxes would fill no tile
  return LW_OK;
}

static lw_status run(lw_step *step, lw_error *error) {
  (void)error;
  const assembly *a = step->state;
  lw_pool *pool = step->env->pool;
  const size_t length = (size_t)a->out->dims[a->axis];
  const size_t tasks = LW_MIN(lw_task_count(pool, length, lw_tensor_bytes(a->out) / 8),
                              MOST_TASKS_PER_THREAD * lw_pool_threads(pool));
  lw_parallel_sweep(pool, length, tasks, assemble_slabs, step, false);
  return LW_OK;
}

const char *lw_simd_claim_assembly(const lw_offer *offer, lw_claim *claim) {
  static const lw_runner runner = {.state_bytes = sizeof(assembly), .reshape = reshape, .run = run};
  const lw_node *node = offer->node;
  const int32_t rank = lw_type_of(offer->graph, node->outputs[0])->rank;
  int32_t padded = 0;
  for (int32_t axis = 0; node->op == LW_OP_PAD && axis < rank; axis++)
    padded += node->attrs.pad.before.at[axis] || node->attrs.pad.after.at[axis];
  if (rank == 0 || padded > MAX_PADDED_AXES) return "it pads no axis, or more than three";
  claim->runner = &runner;
  claim->kernel = lw_ops[node->op]->name;
  claim->tier = lw_move_tier(&offer->target->cpu);
  for (int32_t i = 0; i < node->input_count; i++)
    lw_claim_read(claim, node->inputs[i], LW_NEED_ANY);
  lw_claim_write(claim, node->outputs[0]);
  return NULL;
}
