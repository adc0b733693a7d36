// The fallback engine: it takes any one node, and shares the node's items among threads.
#include "backend/engines.h"
#include "base/assert.h"
#include "fallback/fallback.h"
#include "graph/ops/ops.h"

typedef struct state {
  const lw_fallback *fallback;
  lw_attrs attrs;
  const lw_tensor *inputs[LW_MAX_INPUTS], *outputs[LW_MAX_OUTPUTS];
  lw_call call;
  lw_work work;
  size_t thread_scratch;
} state;

static lw_status reshape(lw_step *step, lw_error *error) {
  (void)error;
  state *s = step->state;
  const lw_node *node = lw_step_node(step);
  s->fallback = lw_fallback_of(node->op);
  s->attrs = lw_attrs_evaluate(node, step->env->numbers);
  for (int32_t i = 0; i < node->input_count; i++)
    s->inputs[i] = lw_step_tensor(step, node->inputs[i]);
  for (int32_t i = 0; i < node->output_count; i++)
    s->outputs[i] = lw_step_tensor(step, node->outputs[i]);
  s->call = (lw_call){node->op, &s->attrs, s->inputs, (size_t)node->input_count, s->outputs, NULL};
  s->work = s->fallback->plan(&s->call);
  s->thread_scratch = lw_round_up(s->work.scratch_bytes, LW_ALIGNMENT);
  step->scratch_bytes = s->thread_scratch * step->env->threads;
  step->flops = s->work.flops;
  return LW_OK;
}

static void run_items(void *user, size_t thread, size_t begin, size_t end) {
  const lw_step *step = user;
  const state *s = step->state;
  lw_call call = s->call;
  if (s->thread_scratch) call.scratch = (char *)step->scratch + thread * s->thread_scratch;
  s->fallback->run(&call, begin, end);
}

static bool *note_of(const lw_step *step, size_t thread) {
  return (bool *)((char *)step->scratch + thread * ((const state *)step->state)->thread_scratch);
}

static lw_status run(lw_step *step, lw_error *error) {
  const state *s = step->state;
  LW_ASSERT(lw_call_is_runnable(&s->call));
  // A failed call must leave a state as it was.
  const bool in_place = s->fallback->updates && s->outputs[0]->data == s->inputs[0]->data;
  const size_t notes = s->fallback->notes_bad_data && !in_place ? step->env->threads : 0;
  if (s->fallback->check && !notes) LW_TRY(s->fallback->check(&s->call, error));
  for (size_t thread = 0; thread < notes; thread++) *note_of(step, thread) = false;
  if (s->fallback->updates && !in_place) lw_copy_run(step->env, s->inputs[0], s->outputs[0]);
  lw_parallel_ranges_exact(step->env->pool, s->work.items, s->work.cycles, run_items, step);
  for (size_t thread = 0; thread < notes; thread++)
    if (*note_of(step, thread)) return s->fallback->check(&s->call, error);
  return LW_OK;
}

static const lw_runner runner = {.state_bytes = sizeof(state), .reshape = reshape, .run = run};

const char *lw_fallback_claim(const lw_offer *offer, lw_claim *claim) {
  const lw_node *node = offer->node;
  if (!lw_fallback_of(node->op)) return "a view needs no engine";
  claim->runner = &runner;
  claim->kernel = lw_ops[node->op]->name;
  claim->in_place = lw_op_updates(node->op);
  for (int32_t i = 0; i < node->input_count; i++) {
    lw_claim_read(claim, node->inputs[i], LW_NEED_ANY);
    if (i > 0 && node->inputs[i] == node->inputs[0]) claim->in_place = false;
  }
  for (int32_t i = 0; i < node->output_count; i++) lw_claim_write(claim, node->outputs[i]);
  return NULL;
}
