#include "fallback/fallback.h"

#include <stdlib.h>

#include "base/assert.h"
#include "fallback/walk.h"

#define DECLARE(op, name, kernel) extern const lw_fallback lw_fallback_##kernel;
#define ENTRY(op, name, kernel) [op] = &lw_fallback_##kernel,
LW_OPS(DECLARE)
const lw_fallback lw_fallback_view = {0};

const lw_fallback *lw_fallback_of(lw_op op) {
  static const lw_fallback *const table[] = {LW_OPS(ENTRY)};
  return table[op]->run ? table[op] : NULL;
}

lw_status lw_fallback_evaluate(const lw_call *call, lw_error *error) {
  const lw_fallback *fallback = lw_fallback_of(call->op);
  if (!fallback) return lw_fail(error, LW_UNSUPPORTED, "a view has nothing to evaluate");
  const lw_tensor *out = call->outputs[0];
  if (lw_tensor_count(out) == 0) return LW_OK;
  LW_ASSERT(lw_call_is_runnable(call));
  if (fallback->check) LW_TRY(fallback->check(call, error));
  const lw_work work = fallback->plan(call);
  lw_call own = *call;
  if (work.scratch_bytes && !(own.scratch = malloc(work.scratch_bytes))) return lw_no_memory(error);
  if (fallback->updates && out->data != call->inputs[0]->data) {
    lw_walk walk;
    lw_walk_start(&walk, call->inputs[0], LW_ALL_AXES, 0);
    lw_walk_copy(&walk, call->inputs[0], 0, lw_tensor_count(out), out->data);
  }
  if (work.items) fallback->run(&own, 0, work.items);
  if (work.scratch_bytes) free(own.scratch);
  return LW_OK;
}
