#include "backend/tuning/tuning.h"

#ifdef __x86_64__
#include <cpuid.h>
#endif

#include "backend/model.h"
#include "backend/simd/gemm.h"
#include "backend/tuning/cache.h"

lw_tuner lw_process_tuner;

// The policy is measured on Zen 3 and Zen 4, which are AMD's family 19h, and on Zen 5, which is
// 1Ah.
static bool is_measured(const lw_cpu *cpu) {
  unsigned family = 0;
#ifdef __x86_64__
  unsigned signature, unused;
  if (cpu->vendor == LW_AMD && __get_cpuid(1, &signature, &unused, &unused, &unused))
    family = (signature >> 8 & 0xF) + (signature >> 20 & 0xFF);
#endif
  return cpu->vendor == LW_AMD && (family == 0x19 || family == 0x1A);
}

bool lw_tunes(const lw_options *options, const lw_cpu *cpu) {
  if (options->tuning == LW_TUNING_OFF || options->target != LW_UNSET) return false;
  return options->engines >> LW_SIMD & 1 && lw_cpu_uses_vectors(cpu) &&
         (options->tuning == LW_TUNING_ON || !is_measured(cpu));
}

// Remembering. The caller holds the lock.

static void remember(uint64_t key, const lw_timing *timing) {
  lw_tuner *tuner = &lw_process_tuner;
  if (tuner->count == LW_REMEMBERED_TIMINGS) return;
  tuner->known[tuner->count].key = key;
  tuner->known[tuner->count].timing = *timing;
  tuner->count++;
}

static bool recall(uint64_t key, lw_timing *timing) {
  const lw_tuner *tuner = &lw_process_tuner;
  for (size_t i = 0; i < tuner->count; i++) {
    if (tuner->known[i].key != key) continue;
    *timing = tuner->known[i].timing;
    return true;
  }
  if (!lw_load_timing(key, timing)) return false;
  remember(key, timing);
  return true;
}

lw_choices lw_known_choices(const lw_options *options, const lw_cpu *cpu, size_t threads) {
  lw_choices choices = options->pins;
  if (!lw_tunes(options, cpu)) return choices;
  lw_spinlock_lock(&lw_process_tuner.lock);
  for (lw_choice choice = 0; choice < LW_CHOICE_COUNT; choice++) {
    lw_timing timing;
    if (lw_choice_name(choice) && recall(lw_timing_key(cpu, threads, choice), &timing))
      choices.picks[choice] = (uint8_t)lw_judge_timing(choice, &timing);
  }
  lw_spinlock_unlock(&lw_process_tuner.lock);
  return choices;
}

// Which choices bear on a node.

enum { NO_CHOICE = -1 };

// That of the matrix family which our kernels would give the node, were none withheld.
static lw_choice matrix_choice(const lw_graph *graph, lw_target target, const lw_node *node) {
  const bool is_gemm = node->op == LW_OP_LINEAR || node->op == LW_OP_GROUPED_LINEAR ||
                       node->op == LW_OP_MATMUL || node->op == LW_OP_CONV;
  if (!is_gemm || !lw_cpu_uses_vectors(&target.cpu) ||
      !lw_computes_in_f32(lw_dtype_of(graph, node->inputs[0])) ||
      lw_kind_of(graph, &target, node) == LW_KIND_DEPTHWISE)
    return NO_CHOICE;
  target.cpu.withheld = 0;
  const lw_layer layer = lw_match_layer(graph, &target, node);
  const lw_gemm_shape shape = lw_largest_gemm(graph, node);
  const lw_choice choice = LW_KIND_COUNT + (int)lw_layer_runner(graph, &target.cpu, &layer, shape);
  return lw_choice_name(choice) ? choice : NO_CHOICE;
}

static bool has_rival(const lw_target *target, lw_layer_kind kind, lw_engine_id engine) {
  if (kind == LW_NO_KIND || engine > LW_SIMD || !(target->engines >> LW_XNNPACK & 1)) return false;
  return lw_lossy_engine(kind) == LW_VIEW || lw_lossy_engine(kind) == engine;
}

// Deciding.

typedef struct session {
  lw_context *context;
  const lw_options *options;
  lw_target target; // without the choices
  lw_tuning *tuning;
} session;

static uint64_t real_clock(const lw_model *model, const lw_event *event) {
  (void)model;
  return event->duration_ns;
}

// For a matrix family it is the first linear layer that reaches it, or none.
static lw_status find_probe(const session *s, lw_choice choice, lw_probe *probe, lw_error *error) {
  if (lw_is_engine_choice(choice))
    return lw_probe_create(choice, s->context->threads, probe, error);
  for (lw_layer_kind kind = 0; kind < LW_KIND_CONV; kind++) {
    LW_TRY(lw_probe_create(kind, s->context->threads, probe, error));
    if (matrix_choice(probe->graph, s->target, probe->layer) == choice) break;
    lw_probe_free(probe);
  }
  return LW_OK;
}

static lw_status decide(const session *s, lw_choice choice, lw_error *error);

// Our kernels meet XNNPACK as they would then run, with or without the matrix tier.
static lw_status time_on(const session *s, lw_choice choice, const lw_probe *probe,
                         lw_timing *timing, lw_error *error) {
  if (lw_is_engine_choice(choice))
    LW_TRY(decide(s, matrix_choice(probe->graph, s->target, probe->layer), error));
  lw_options options = *s->options;
  options.pins = s->tuning->choices;
  lw_clock *clock = lw_process_tuner.clock ? lw_process_tuner.clock : real_clock;
  return lw_time_choice(s->context, &options, choice, probe, clock, timing, error);
}

static lw_status decide(const session *s, lw_choice choice, lw_error *error) {
  if (choice == NO_CHOICE || s->tuning->choices.picks[choice]) return LW_OK;
  const uint64_t key = lw_timing_key(&s->target.cpu, s->context->threads, choice);
  lw_timing *timing = &s->tuning->timings[choice];
  if (!recall(key, timing)) {
    lw_probe probe = {0};
    *timing = (lw_timing){.outcome = LW_NO_RIVAL};
    lw_status status = find_probe(s, choice, &probe, error);
    if (status == LW_OK && probe.graph) status = time_on(s, choice, &probe, timing, error);
    lw_probe_free(&probe);
    LW_TRY(status);
    remember(key, timing);
    lw_store_timing(key, timing);
  }
  s->tuning->choices.picks[choice] = (uint8_t)lw_judge_timing(choice, timing);
  return LW_OK;
}

static lw_status decide_for(const session *s, const lw_model *model, const lw_claim *claim,
                            lw_error *error) {
  const lw_node *node = claim->covered[0];
  const lw_layer_kind kind = lw_kind_of(model->graph, &model->env.target, node);
  bool is_ours = claim->engine == LW_SIMD;
  if (has_rival(&s->target, kind, claim->engine)) {
    LW_TRY(decide(s, (lw_choice)kind, error));
    const lw_pick pick = s->tuning->choices.picks[kind];
    if (pick != LW_PICK_DEFAULT) is_ours = lw_picked_engine(pick) == LW_SIMD;
  }
  return is_ours ? decide(s, matrix_choice(model->graph, model->env.target, node), error) : LW_OK;
}

lw_status lw_tune(lw_model *model, const lw_options *options, lw_tuning *tuning, bool *changed,
                  lw_error *error) {
  lw_target *target = &model->env.target;
  *changed = false;
  if (!lw_tunes(options, &target->cpu)) return LW_OK;
  session s = {model->weight_refs.context, options, *target, tuning};
  s.target.int8_activations = false; // as on the probes
  s.target.precision = LW_PRECISION_MODEL;
  lw_status status = LW_OK;
  lw_spinlock_lock(&lw_process_tuner.lock);
  for (size_t i = 0; status == LW_OK && i < model->partition.claims.count; i++)
    status = decide_for(&s, model, &model->partition.claims.at[i], error);
  lw_spinlock_unlock(&lw_process_tuner.lock);
  lw_apply_choices(&tuning->choices, target);
  *changed = target->chosen[LW_XNNPACK] || target->chosen[LW_SIMD] || target->cpu.withheld;
  return status;
}

// Explaining.

static void add_note(lw_text *text, const lw_options *options, const lw_tuning *tuning,
                     lw_choice choice) {
  if (choice == NO_CHOICE || !tuning->choices.picks[choice]) return;
  lw_text_add(text, "; tuning=%s:%s (", lw_choice_name(choice),
              lw_pick_name(choice, tuning->choices.picks[choice]));
  if (options->pins.picks[choice])
    lw_text_add(text, "pinned");
  else
    lw_describe_timing(choice, &tuning->timings[choice], text);
  lw_text_add(text, ")");
}

lw_status lw_explain_tuning(lw_model *model, const lw_options *options, const lw_tuning *tuning,
                            lw_error *error) {
  if (memcmp(&tuning->choices, &(lw_choices){0}, sizeof(lw_choices)) == 0) return LW_OK;
  for (size_t i = 0; i < model->partition.claims.count; i++) {
    lw_claim *claim = &model->partition.claims.at[i];
    const lw_node *node = claim->covered[0];
    const lw_layer_kind kind = lw_kind_of(model->graph, &model->env.target, node);
    char buffer[768];
    lw_text text = lw_text_in(buffer, sizeof buffer);
    lw_text_add(&text, "%s", claim->reason);
    if (kind != LW_NO_KIND) add_note(&text, options, tuning, (lw_choice)kind);
    if (claim->engine == LW_SIMD)
      add_note(&text, options, tuning, matrix_choice(model->graph, model->env.target, node));
    if (strcmp(buffer, claim->reason) == 0) continue;
    claim->reason = lw_arena_copy(&model->arena, buffer, strlen(buffer));
    if (!claim->reason) return lw_no_memory(error);
  }
  return LW_OK;
}
