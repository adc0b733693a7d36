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

static void run_nonzero(const lw_call *call, size_t begin, size_t end) {
  (void)begin, (void)end;
  const lw_tensor *x = call->inputs[0];
  const size_t total = lw_tensor_count(x), rank = (size_t)x->rank;
  const bool is_real = lw_is_float(x->dtype);
  int64_t *out = call->outputs[0]->data, *const out_end = out + lw_tensor_count(call->outputs[0]);
  int64_t position[LW_MAX_RANK] = {0};
  lw_walk walk;
  if (total) lw_walk_start(&walk, x, LW_ALL_AXES, 0);
  for (size_t at = 0; at < total && out < out_end; at += LW_CHUNK) {
    const size_t count = LW_MIN(total - at, LW_CHUNK);
    lw_wide values[LW_CHUNK];
    lw_wide_read(&walk, x, 0, count, values);
    for (size_t i = 0; i < count && out < out_end; i++) {
      if (is_real ? values[i].real != 0 : values[i].whole != 0)
        for (size_t axis = 0; axis < rank; axis++) *out++ = position[axis];
      for (size_t axis = rank; axis-- > 0 && ++position[axis] == x->dims[axis];) position[axis] = 0;
    }
  }
  while (out < out_end) *out++ = -1;
}

const lw_fallback lw_fallback_set_size = {.plan = plan_one_item, .run = run_set_size};
const lw_fallback lw_fallback_nonzero = {.plan = plan_one_item, .run = run_nonzero};
