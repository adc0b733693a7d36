// Concatenation and padding.
#include "fallback/fallback.h"
#include "fallback/walk.h"

// The items are the first input's elements, then the second's, and so on.
static lw_work plan_concat(const lw_call *call) {
  return (lw_work){.items = lw_tensor_count(call->outputs[0]),
                   .cycles = lw_tensor_bytes(call->outputs[0]) / 4};
}

// Copies elements [begin, end) of `x`, which starts at `position` on the joined axis.
static void place(const lw_call *call, const lw_tensor *x, size_t position, size_t begin,
                  size_t end) {
  const lw_tensor *out = call->outputs[0];
  const int32_t axis = call->attrs->axis;
  const size_t slab = lw_tensor_span(x, axis, x->rank), pitch = lw_tensor_span(out, axis, x->rank);
  size_t start = begin / slab * pitch + position * lw_tensor_span(x, axis + 1, x->rank);
  lw_walk walk;
  lw_walk_start(&walk, x, LW_ALL_AXES, begin);
  for (size_t skipped = begin % slab; begin < end; skipped = 0, start += pitch) {
    const size_t count = LW_MIN(slab - skipped, end - begin);
    lw_walk_copy(&walk, x, 0, count, lw_tensor_at(out, (int64_t)(start + skipped)));
    begin += count;
  }
}

static void run_concat(const lw_call *call, size_t begin, size_t end) {
  for (size_t i = 0, first = 0, position = 0; i < call->input_count; i++) {
    const lw_tensor *x = call->inputs[i];
    const size_t last = first + lw_tensor_count(x);
    if (LW_MAX(begin, first) < LW_MIN(end, last))
      place(call, x, position, LW_MAX(begin, first) - first, LW_MIN(end, last) - first);
    first = last;
    position += (size_t)x->dims[call->attrs->axis];
  }
}

// The last axis that grows, or -1.
static int32_t last_padded_axis(const lw_call *call) {
  int32_t axis = call->inputs[0]->rank - 1;
  while (axis >= 0 && call->inputs[0]->dims[axis] == call->outputs[0]->dims[axis]) axis--;
  return axis;
}

// The input position that a position on an axis of the result repeats, or -1 for the constant.
static int64_t source_of(const lw_call *call, int32_t axis, int64_t position) {
  const int64_t at = position - call->attrs->pad.before.at[axis];
  const int64_t last = call->inputs[0]->dims[axis] - 1;
  if (at >= 0 && at <= last) return at;
  if (call->attrs->fn == LW_PAD_CONSTANT) return -1;
  if (call->attrs->fn == LW_PAD_REPLICATE) return at < 0 ? 0 : last;
  return at < 0 ? -at : 2 * last - at;
}

static void fill(const lw_call *call, size_t start, size_t count) {
  static const uint64_t zero = 0;
  const lw_tensor *value = lw_optional_input(call, 1), *out = call->outputs[0];
  lw_move(lw_tensor_at(out, (int64_t)start), 1, value ? value->data : &zero, 0, count,
          lw_dtype_size(out->dtype));
}

// A slab is all that lies from the last padded axis on, at one position of the axes before it.
typedef struct slabs {
  int32_t axis;
  size_t inner, length; // elements after the axis, and in a slab of the result
  lw_walk whole, edge;  // over the input from the axis on, and after it
} slabs;

static void pad_edge(const lw_call *call, slabs *s, ptrdiff_t base, size_t start, size_t begin,
                     size_t end) {
  const lw_tensor *x = call->inputs[0];
  if (call->attrs->fn == LW_PAD_CONSTANT) {
    fill(call, start + begin * s->inner, (end - begin) * s->inner);
    return;
  }
  for (size_t i = begin; i < end; i++)
    lw_walk_copy(&s->edge, x, base + source_of(call, s->axis, (int64_t)i) * x->strides[s->axis],
                 s->inner, lw_tensor_at(call->outputs[0], (int64_t)(start + i * s->inner)));
}

static void pad_slab(const lw_call *call, slabs *s, size_t slab) {
  const lw_tensor *x = call->inputs[0], *out = call->outputs[0];
  const size_t start = slab * s->length;
  ptrdiff_t base = 0;
  for (int32_t axis = s->axis - 1; axis >= 0; slab /= (size_t)out->dims[axis--]) {
    const int64_t source = source_of(call, axis, (int64_t)(slab % (size_t)out->dims[axis]));
    if (source < 0) {
      fill(call, start, s->length);
      return;
    }
    base += source * x->strides[axis];
  }
  const size_t before = (size_t)call->attrs->pad.before.at[s->axis], own = (size_t)x->dims[s->axis];
  pad_edge(call, s, base, start, 0, before);
  lw_walk_copy(&s->whole, x, base, own * s->inner,
               lw_tensor_at(out, (int64_t)(start + before * s->inner)));
  pad_edge(call, s, base, start, before + own, (size_t)out->dims[s->axis]);
}

static lw_work plan_pad(const lw_call *call) {
  const size_t items = lw_tensor_span(call->outputs[0], 0, last_padded_axis(call));
  return (lw_work){.items = items, .cycles = 60 * items + lw_tensor_bytes(call->outputs[0]) / 4};
}

static void run_pad(const lw_call *call, size_t begin, size_t end) {
  const lw_tensor *x = call->inputs[0], *out = call->outputs[0];
  slabs s = {.axis = last_padded_axis(call)};
  s.inner = lw_tensor_span(out, s.axis + 1, out->rank);
  lw_walk_start(&s.edge, x, lw_axes_from(s.axis + 1), 0);
  if (s.axis < 0) {
    lw_walk_copy(&s.edge, x, 0, s.inner, out->data);
    return;
  }
  s.length = lw_tensor_span(out, s.axis, out->rank);
  lw_walk_start(&s.whole, x, lw_axes_from(s.axis), 0);
  for (size_t slab = begin; slab < end; slab++) pad_slab(call, &s, slab);
}

const lw_fallback lw_fallback_concat = {.plan = plan_concat, .run = run_concat};
const lw_fallback lw_fallback_pad = {.plan = plan_pad, .run = run_pad};
