// quantize and dequantize of activations under one constant scale, bit for bit as the fallback
// does.
#include "backend/simd/engine.h"
#include "graph/coding.h"
#include "simd/gemm/static_int8.h"

enum { CHUNK = 1024 };

typedef struct job {
  const lw_conversion *conversion;
  lw_convert *convert;
  const lw_tensor *from, *to;
  size_t count, chunks, tasks;
} job;

static void convert_part(void *user, size_t thread, size_t task) {
  (void)thread;
  const job *j = user;
  const size_t begin = lw_task_begin(j->chunks, j->tasks, task) * CHUNK;
  const size_t end = LW_MIN(lw_task_begin(j->chunks, j->tasks, task + 1) * CHUNK, j->count);
  j->convert(j->conversion, lw_tensor_at(j->from, (int64_t)begin),
             lw_tensor_at(j->to, (int64_t)begin), end - begin);
}

static lw_status run(lw_step *step, lw_error *error) {
  (void)error;
  const lw_node *node = lw_step_node(step);
  const lw_static_int8_kernels *kernels = lw_static_int8_kernels_for(&step->env->target.cpu);
  job j = {.conversion = LW_DETAIL(step->claim, const lw_conversion),
           .convert = node->op == LW_OP_QUANTIZE ? kernels->quantize : kernels->dequantize,
           .from = lw_step_tensor(step, node->inputs[0]),
           .to = lw_step_tensor(step, node->outputs[0])};
  j.count = lw_tensor_count(j.to);
  j.chunks = lw_divide_up(j.count, CHUNK);
  j.tasks = lw_task_count(step->env->pool, j.chunks, j.count / 3);
  lw_parallel(step->env->pool, j.tasks, convert_part, &j);
  return LW_OK;
}

const char *lw_simd_claim_static_conversion(const lw_offer *offer, lw_claim *claim) {
  static const lw_runner runner = {.run = run};
  const lw_node *node = offer->node;
  lw_coding coding;
  const char *reason = lw_match_coding(offer->graph, node, &coding);
  if (reason) return reason;
  const bool encodes = node->op == LW_OP_QUANTIZE;
  *LW_DETAIL(claim, lw_conversion) = (lw_conversion){
      .factor = encodes ? coding.levels * (1 / coding.scale) : coding.scale,
      .divisor = coding.levels,
      .zero = coding.zero,
      .min = (int32_t)node->attrs.quantize.min,
      .max = (int32_t)node->attrs.quantize.max,
      .ties_away = node->attrs.quantize.ties_away,
  };
  claim->runner = &runner;
  claim->tier = lw_static_int8_tier(&offer->target->cpu);
  claim->kernel = encodes ? "quantize.int8" : "dequantize.int8";
  lw_claim_read(claim, node->inputs[0], LW_NEED_DENSE);
  lw_claim_write(claim, node->outputs[0]);
  return NULL;
}
