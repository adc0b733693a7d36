// The ops behind sizes that depend on data. Each is one item.
#include "fallback/fallback.h"
#include "fallback/wide.h"

static lw_work plan_one_item(const lw_call *call) {
  return (lw_work){.items = 1, .cycles = 4 * lw_tensor_count(call->inputs[0])};
}

// The runtime takes the size from the result.
static void run_set_size(const lw_call *call, size_t begin, size_t end) {
  (void)begin, (void)end;
  lw_wide_load(call->inputs[0], 0, 1, 1, call->outputs[0]->data);
}

// The walk's next elements as bytes, which are zero where those are. A mask is read in place.
static const uint8_t *next_flags(lw_walk *walk, const lw_tensor *x, size_t count, uint8_t *spare) {
  if (x->dtype == LW_BOOL && lw_walk_stride(walk) == 1 && lw_walk_run(walk, count) == count) {
    const uint8_t *flags = lw_tensor_at(x, walk->offset);
    lw_walk_advance(walk, count);
    return flags;
  }
  lw_wide values[LW_CHUNK];
  lw_wide_read(walk, x, 0, count, values);
  const bool is_real = lw_is_float(x->dtype);
  for (size_t i = 0; i < count; i++)
    spare[i] = is_real ? values[i].real != 0 : values[i].whole != 0;
  return spare;
}

// Compilers vectorize a loop of fixed length, and the count of a group fits a byte.
enum { GROUP = 64 };

static size_t count_group(const uint8_t *flags) {
  uint8_t count = 0;
  for (size_t i = 0; i < GROUP; i++) count += flags[i] != 0;
  return count;
}

static void run_count_true(const lw_call *call, size_t begin, size_t end) {
  (void)begin, (void)end;
  const lw_tensor *x = call->inputs[0];
  const size_t total = lw_tensor_count(x);
  size_t found = 0;
  lw_walk walk;
  if (total) lw_walk_start(&walk, x, LW_ALL_AXES, 0);
  for (size_t at = 0; at < total; at += LW_CHUNK) {
    const size_t count = LW_MIN(total - at, LW_CHUNK);
    uint8_t spare[LW_CHUNK];
    const uint8_t *flags = next_flags(&walk, x, count, spare);
    size_t i = 0;
    for (; i + GROUP <= count; i += GROUP) found += count_group(flags + i);
    for (; i < count; i++) found += flags[i] != 0;
  }
  *(int64_t *)call->outputs[0]->data = (int64_t)found;
}

// Gives the indices of the flags that are set, without a branch that depends on one of them.
static size_t list_flags(const uint8_t *flags, size_t count, uint16_t *indices) {
  size_t found = 0;
  for (size_t first = 0; first < count; first += GROUP) {
    if (first + GROUP <= count && count_group(flags + first) == 0) continue;
    for (size_t i = first; i < LW_MIN(first + GROUP, count); i++) {
      indices[found] = (uint16_t)i;
      found += flags[i] != 0;
    }
  }
  return found;
}

static void unravel(const lw_tensor *x, int64_t place, int64_t *index) {
  for (int32_t axis = x->rank - 1; axis > 0; place /= x->dims[axis--])
    index[axis] = place % x->dims[axis];
  index[0] = place;
}

static void run_nonzero(const lw_call *call, size_t begin, size_t end) {
  (void)begin, (void)end;
  const lw_tensor *x = call->inputs[0];
  const size_t total = lw_tensor_count(x), rank = (size_t)x->rank;
  int64_t *out = call->outputs[0]->data, *const out_end = out + lw_tensor_count(call->outputs[0]);
  const int64_t width = (int64_t)lw_row_width(x);
  int64_t row_end = 0; // of the last place found: others in its row need no division
  lw_walk walk;
  if (total) lw_walk_start(&walk, x, LW_ALL_AXES, 0);
  for (size_t at = 0; at < total && out < out_end; at += LW_CHUNK) {
    const size_t count = LW_MIN(total - at, LW_CHUNK);
    uint8_t spare[LW_CHUNK];
    uint16_t indices[LW_CHUNK];
    const size_t found = list_flags(next_flags(&walk, x, count, spare), count, indices);
    for (size_t i = 0; i < found && out < out_end; i++, out += rank) {
      const int64_t place = (int64_t)(at + indices[i]);
      if (place < row_end) {
        for (size_t axis = 0; axis + 1 < rank; axis++) out[axis] = (out - rank)[axis];
        out[rank - 1] = place - (row_end - width);
      } else {
        unravel(x, place, out);
        row_end = place - out[rank - 1] + width;
      }
    }
  }
  while (out < out_end) *out++ = -1;
}

const lw_fallback lw_fallback_set_size = {.plan = plan_one_item, .run = run_set_size};
const lw_fallback lw_fallback_count_true = {.plan = plan_one_item, .run = run_count_true};
const lw_fallback lw_fallback_nonzero = {.plan = plan_one_item, .run = run_nonzero};
