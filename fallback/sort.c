// A stable sort that keeps only the first `count` elements of each line, and so is also top-k.
#include <math.h>

#include "fallback/fallback.h"
#include "fallback/wide.h"

enum { INSERTION_RUN = 8, LEAST_CAPACITY = 64 };

typedef struct entry {
  uint64_t key; // ascends in the order that is wanted
  int64_t index;
} entry;

static inline uint64_t key_of(lw_wide value, bool real) {
  const uint64_t sign = UINT64_C(1) << 63;
  if (!real) return value.bits ^ sign;
  if (isnan(value.real)) return UINT64_MAX;
  return value.real < 0 ? ~value.bits : value.bits | sign;
}

static void insertion_sort(entry *entries, size_t count) {
  for (size_t i = 1; i < count; i++) {
    const entry moved = entries[i];
    size_t place = i;
    for (; place && entries[place - 1].key > moved.key; place--)
      entries[place] = entries[place - 1];
    entries[place] = moved;
  }
}

// `spare` has room for half of the entries.
static void merge_sort(entry *entries, size_t count, entry *spare) {
  if (count <= INSERTION_RUN) {
    insertion_sort(entries, count);
    return;
  }
  const size_t half = count / 2;
  merge_sort(entries, half, spare);
  merge_sort(entries + half, count - half, spare);
  if (entries[half - 1].key <= entries[half].key) return;
  memcpy(spare, entries, half * sizeof *entries);
  size_t left = 0, right = half;
  while (left < half && right < count) {
    const bool take_right = entries[right].key < spare[left].key;
    entries[left + right - half] = *(take_right ? &entries[right] : &spare[left]);
    right += take_right;
    left += !take_right;
  }
  memcpy(entries + left + right - half, spare + left, (half - left) * sizeof *entries);
}

static size_t capacity_of(const lw_call *call) {
  return (size_t)LW_MIN(call->inputs[0]->dims[call->attrs->axis],
                        LW_MAX(2 * call->attrs->sort.count, LEAST_CAPACITY));
}

// Whenever `entries` fills up, only the best are kept, and the worst of them bars later elements.
static void rank_line(const lw_call *call, ptrdiff_t from, entry *entries) {
  const lw_tensor *x = call->inputs[0];
  const int64_t length = x->dims[call->attrs->axis], stride = x->strides[call->attrs->axis];
  const size_t wanted = (size_t)call->attrs->sort.count, capacity = capacity_of(call);
  const uint64_t flip = call->attrs->sort.descending ? UINT64_MAX : 0;
  uint64_t bar = UINT64_MAX;
  size_t held = 0;
  for (int64_t at = 0; at < length; at += LW_CHUNK) {
    const int64_t count = LW_MIN(length - at, LW_CHUNK);
    lw_wide values[LW_CHUNK];
    lw_wide_load(x, from + at * stride, stride, (size_t)count, values);
    for (int64_t i = 0; i < count; i++) {
      const uint64_t key = key_of(values[i], lw_is_float(x->dtype)) ^ flip;
      if (key > bar) continue;
      if (held == capacity) {
        merge_sort(entries, held, entries + capacity);
        held = wanted;
        bar = entries[held - 1].key;
      }
      entries[held++] = (entry){key, at + i};
    }
  }
  merge_sort(entries, held, entries + capacity);
}

static lw_work plan_sort(const lw_call *call) {
  const size_t count = lw_tensor_count(call->inputs[0]), capacity = capacity_of(call);
  return (lw_work){.items = count / (size_t)call->inputs[0]->dims[call->attrs->axis],
                   .cycles = 4 * count + 80 * lw_tensor_count(call->outputs[0]),
                   .scratch_bytes = (capacity + capacity / 2) * sizeof(entry)};
}

static void run_sort(const lw_call *call, size_t begin, size_t end) {
  const lw_tensor *x = call->inputs[0], *values = call->outputs[0];
  const int32_t axis = call->attrs->axis;
  const ptrdiff_t stride = (ptrdiff_t)lw_tensor_span(values, axis + 1, values->rank);
  int64_t *indices = call->outputs[1]->data;
  entry *entries = call->scratch;
  lw_walk from_lines, to_lines;
  lw_walk_start(&from_lines, x, ~(1U << axis), begin);
  lw_walk_start(&to_lines, values, ~(1U << axis), begin);
  for (size_t line = begin; line < end; line++) {
    const ptrdiff_t from = lw_walk_next(&from_lines), to = lw_walk_next(&to_lines);
    rank_line(call, from, entries);
    for (int64_t i = 0; i < values->dims[axis]; i++) {
      indices[to + i * stride] = entries[i].index;
      memcpy(lw_tensor_at(values, to + i * stride),
             lw_tensor_at(x, from + entries[i].index * x->strides[axis]), lw_dtype_size(x->dtype));
    }
  }
}

const lw_fallback lw_fallback_sort = {.plan = plan_sort, .run = run_sort};
