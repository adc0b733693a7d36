#include "fallback/fallback.h"

#include <stdlib.h>

#include "base/assert.h"
#include "fallback/walk.h"

const lw_fallback *lw_fallback_of(lw_op op) {
  static const lw_fallback *const table[LW_OP_COUNT] = {
      [LW_OP_CAST] = &lw_fallback_elementwise,
      [LW_OP_UNARY] = &lw_fallback_elementwise,
      [LW_OP_BINARY] = &lw_fallback_binary,
      [LW_OP_WHERE] = &lw_fallback_elementwise,
      [LW_OP_AFFINE] = &lw_fallback_elementwise,
      [LW_OP_REDUCE] = &lw_fallback_reduce,
      [LW_OP_SCAN] = &lw_fallback_scan,
      [LW_OP_SORT] = &lw_fallback_sort,
      [LW_OP_SOFTMAX] = &lw_fallback_softmax,
      [LW_OP_NORM] = &lw_fallback_norm,
      [LW_OP_LINEAR] = &lw_fallback_gemm,
      [LW_OP_MATMUL] = &lw_fallback_gemm,
      [LW_OP_CONV] = &lw_fallback_conv,
      [LW_OP_POOL] = &lw_fallback_pool,
      [LW_OP_ADAPTIVE_POOL] = &lw_fallback_pool,
      [LW_OP_RESAMPLE] = &lw_fallback_resample,
      [LW_OP_ATTENTION] = &lw_fallback_attention,
      [LW_OP_ROPE] = &lw_fallback_rope,
      [LW_OP_CONCAT] = &lw_fallback_concat,
      [LW_OP_PAD] = &lw_fallback_pad,
      [LW_OP_INDEX] = &lw_fallback_select,
      [LW_OP_INDEX_PUT] = &lw_fallback_put,
      [LW_OP_GATHER] = &lw_fallback_select,
      [LW_OP_SCATTER] = &lw_fallback_put,
      [LW_OP_IOTA] = &lw_fallback_iota,
      [LW_OP_SIZE] = &lw_fallback_iota,
      [LW_OP_QUANTIZE] = &lw_fallback_quantize,
      [LW_OP_DEQUANTIZE] = &lw_fallback_dequantize,
      [LW_OP_CHOOSE_SCALE] = &lw_fallback_choose_scale,
      [LW_OP_ASSERT] = &lw_fallback_assert,
  };
  return table[op];
}

lw_status lw_fallback_evaluate(const lw_call *call, lw_error *error) {
  const lw_fallback *fallback = lw_fallback_of(call->op);
  if (!fallback) return lw_fail(error, LW_UNSUPPORTED, "a view has nothing to evaluate");
  const lw_tensor *out = call->outputs[0];
  if (lw_tensor_count(out) == 0) return LW_OK;
  LW_ASSERT(lw_call_is_runnable(call));
  if (fallback->check) LW_TRY(fallback->check(call, error));
  const lw_work work = fallback->plan(call);
  void *scratch = NULL;
  if (work.scratch_bytes && !(scratch = malloc(work.scratch_bytes))) return lw_no_memory(error);
  if (fallback->updates && out->data != call->inputs[0]->data) {
    lw_walk walk;
    lw_walk_start(&walk, call->inputs[0], LW_ALL_AXES, 0);
    lw_walk_copy(&walk, call->inputs[0], 0, lw_tensor_count(out), out->data);
  }
  if (work.items) fallback->run(call, 0, work.items, scratch);
  free(scratch);
  return LW_OK;
}
