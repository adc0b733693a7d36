// The step that turns new keys or values into rows of a smaller cache.
#include "simd/attention/cache_rows.h"

#include <stdatomic.h>

#include "backend/simd/engine.h"
#include "backend/simd/rows.h"
#include "fallback/fallback.h"

static void encode_rows(const lw_step *step, size_t thread, const lw_rows *rows, size_t count) {
  (void)thread;
  const lw_tensor *x = lw_step_tensor(step, step->reads[0]);
  const lw_dtype dtype = lw_step_node(step)->attrs.dtype;
  const lw_cache_rows_kernels *kernels = lw_cache_rows_kernels_for(&step->env->target.cpu);
  lw_encode_row *encode = dtype == LW_I8 ? kernels->to_int8 : kernels->to_f16;
  const ptrdiff_t from_stride = rows[0].stride * (ptrdiff_t)lw_dtype_size(x->dtype);
  const ptrdiff_t to_stride = rows[1].stride * (ptrdiff_t)lw_dtype_size(dtype);
  for (ptrdiff_t i = 0; i < (ptrdiff_t)count; i++)
    if (!encode(x->dtype, (const char *)rows[0].data + i * from_stride, lw_row_width(x),
                (char *)rows[1].data + i * to_stride))
      atomic_store((atomic_bool *)step->state, true);
}

static lw_status run(lw_step *step, lw_error *error) {
  const lw_node *node = lw_step_node(step);
  const lw_tensor *tensors[] = {lw_step_tensor(step, node->inputs[0]),
                                lw_step_tensor(step, node->outputs[0])};
  atomic_bool *overflowed = step->state;
  lw_for_rows(step, tensors, 2, 0.5, encode_rows);
  if (!atomic_load(overflowed)) return LW_OK;
  atomic_store(overflowed, false);
  // The fallback names the value.
  const lw_call call = {node->op, &node->attrs, tensors, 1, tensors + 1, NULL};
  return lw_fallback_of(node->op)->check(&call, error);
}

const char *lw_simd_claim_cache_rows(const lw_offer *offer, lw_claim *claim) {
  static const lw_runner runner = {.state_bytes = sizeof(atomic_bool), .run = run};
  claim->kernel = offer->node->attrs.dtype == LW_I8 ? "cache_rows.int8" : "cache_rows.f16";
  claim->tier = lw_cache_rows_tier(&offer->target->cpu);
  return lw_claim_alone(offer, claim, &runner, LW_NEED_ROWS);
}
