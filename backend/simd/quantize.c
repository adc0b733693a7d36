// quantize and dequantize of activations under one constant scale.
#include "simd/convert/quantize.h"

#include "backend/simd/engine.h"
#include "graph/quant.h"

enum { CHUNK = 1024 };

static void convert_chunks(void *user, size_t thread, size_t begin, size_t end) {
  (void)thread;
  const lw_step *step = user;
  const lw_quantize_kernels *kernels = lw_quantize_kernels_for(&step->env->target.cpu);
  const lw_tensor *from = lw_step_tensor(step, step->reads[0]),
                  *to = lw_step_tensor(step, step->writes[0]);
  const size_t first = begin * CHUNK, count = LW_MIN(end * CHUNK, lw_tensor_count(to)) - first;
  (to->dtype == LW_I8 ? kernels->quantize : kernels->dequantize)(
      LW_DETAIL(step->claim, const lw_quant), lw_tensor_at(from, (int64_t)first),
      lw_tensor_at(to, (int64_t)first), count);
}

static lw_status run(lw_step *step, lw_error *error) {
  (void)error;
  const size_t count = lw_tensor_count(lw_step_tensor(step, step->writes[0]));
  lw_parallel_ranges(step->env->pool, lw_divide_up(count, CHUNK), count / 3, convert_chunks, step);
  return LW_OK;
}

const char *lw_simd_claim_quantize(const lw_offer *offer, lw_claim *claim) {
  static const lw_runner runner = {.run = run};
  const lw_node *node = offer->node;
  const char *refusal = lw_match_static_int8(offer->graph, node, LW_DETAIL(claim, lw_quant));
  if (refusal) return refusal;
  claim->runner = &runner;
  claim->kernel = node->op == LW_OP_QUANTIZE ? "quantize.int8" : "dequantize.int8";
  claim->tier = lw_quantize_tier(&offer->target->cpu);
  lw_claim_read(claim, node->inputs[0], LW_NEED_DENSE);
  lw_claim_write(claim, node->outputs[0]);
  return NULL;
}
