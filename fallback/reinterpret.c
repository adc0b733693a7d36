// Elements as those of a type of another size, which is a copy of their bytes.
#include "fallback/fallback.h"
#include "fallback/walk.h"

// The items are the input's elements.
static lw_work plan(const lw_call *call) {
  return (lw_work){.items = lw_tensor_count(call->inputs[0]),
                   .cycles = lw_tensor_bytes(call->inputs[0]) / 4};
}

static void run(const lw_call *call, size_t begin, size_t end) {
  const lw_tensor *x = call->inputs[0];
  lw_walk walk;
  lw_walk_start(&walk, x, LW_ALL_AXES, begin);
  lw_walk_copy(&walk, x, 0, end - begin,
               (char *)call->outputs[0]->data + begin * lw_dtype_size(x->dtype));
}

const lw_fallback lw_fallback_reinterpret = {.plan = plan, .run = run};
