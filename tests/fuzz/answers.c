#include "tests/fuzz/answers.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdlib.h>

#include "backend/model.h"
#include "base/machine.h"
#include "base/quantized_values.h"
#include "fallback/walk.h"
#include "graph/work.h"
#include "tests/fuzz/contents.h"
#include "tests/fuzz/exercise.h"
#include "tests/kernels/serial_pool.h"

enum { CALLS = 4, MAX_STEPS = 4 };

typedef struct setting {
  const char *options;
  size_t threads; // that work is cut up for; it all runs on this one, so a find repeats
} setting;

static const setting settings[] = {{"engines=fallback", 2},
                                   {"", 1},
                                   {"fusion=0", 3},
                                   {"engines=xnnpack,fallback", 1},
                                   {"engines=simd,fallback isa=avx2", 3}};
enum { SETTINGS = LW_COUNT_OF(settings) };

typedef struct contest {
  search *search;
  uint64_t seed;
  guess g;
  lw_arena arena;
  judge judge;
  lw_model *models[SETTINGS];
  int call;
  int64_t size; // the symbol's, in this call
  flavor kind;
  bool is_over, is_wrong;
  double wrong_at; // as a share of the result's length
  uint32_t causes; // a bit for each that made answers differ
} contest;

__attribute__((format(printf, 3, 4))) static void reject(contest *c, const char *who,
                                                         const char *format, ...) {
#define FLAVOR_NAME(enumerator, name) name,
  static const char *const flavors[] = {FLAVORS(FLAVOR_NAME)};
  FILE *to = c->search->report;
  if (to && (!c->is_wrong || c->search->verbose)) {
    fprintf(to, "seed %" PRIu64 ", call %d (n = %" PRId64 ", %s), '%s': ", c->seed, c->call,
            c->size, flavors[c->kind], who);
    va_list arguments;
    va_start(arguments, format);
    vfprintf(to, format, arguments);
    va_end(arguments);
    fputc('\n', to);
  }
  c->is_wrong = c->is_over = true;
}

static void reject_element(contest *c, const char *who, lw_value value, const bounded *wanted,
                           const lw_tensor *answer, size_t index) {
  const range r = wanted->ranges[index];
  c->wrong_at = (double)index / (double)wanted->count;
  const lw_node *producer = lw_info(c->g.graph, value)->producer;
  const lw_op_spec *spec = producer ? lw_ops[producer->op] : lw_ops[LW_OP_IDENTITY];
  reject(c, who, "%s %s %s v%d[%zu] is %.9g, not in [%.9g, %.9g]%s", lw_dtype_name(answer->dtype),
         spec->name, producer && spec->functions ? spec->functions[producer->attrs.fn].name : "",
         value, index, lw_load_number(answer->data, answer->dtype, (ptrdiff_t)index), r.low, r.high,
         r.nan ? " or NaN" : "");
}

static void make_models(contest *c) {
  for (size_t i = 0; i < SETTINGS && !c->is_over; i++) {
    lw_context *context;
    lw_error error;
    if (lw_context_create("threads=1", &context, NULL) != LW_OK) abort();
    context->threads = settings[i].threads;
    context->pool = serial_pool(context->threads);
    context->pool_owner = lw_machine_process();
    if (lw_model_create(context, c->g.graph, settings[i].options, &c->models[i], &error) != LW_OK)
      reject(c, settings[i].options, "%s", error.message);
    lw_context_destroy(context);
    if (c->is_over) return;
    if (c->search->see_model) c->search->see_model(c->search->user, c->models[i]);
    if (!c->search->verbose) continue;
    fprintf(c->search->report, "'%s':", settings[i].options);
    print_kernels(c->search->report, c->models[i]);
  }
}

static bool attends(lw_op op) { return op == LW_OP_ATTENTION || op == LW_OP_CACHE_ATTENTION; }

// A model holds these even if their body never runs.
static double bytes_in_bodies(const lw_graph *graph) {
  double bytes = 0;
  for (size_t i = 0; i < graph->bodies.count; i++) {
    const lw_graph *body = graph->bodies.at[i];
    bytes += bytes_in_bodies(body);
    for (size_t v = 0; v < body->values.count; v++)
      if (lw_is_constant(body, (lw_value)v)) bytes += (double)body->values.at[v]->constant->bytes;
  }
  return bytes;
}

// The judge spends far longer on an element than on a term of a sum, except in attention.
static double cost_of(const lw_graph *graph, const int64_t *numbers) {
  double cost = bytes_in_bodies(graph) / 64;
  for (size_t i = 0; i < graph->values.count; i++) {
    const lw_type *type = &graph->values.at[i]->type;
    double count = 1;
    for (int32_t axis = 0; axis < type->rank; axis++)
      count *= (double)LW_MAX(lw_size_value(numbers, type->dims[axis]), 1);
    cost += count;
  }
  for (size_t i = 0; i < graph->nodes.count; i++)
    cost += lw_node_work(graph, graph->nodes.at[i], numbers) /
            (attends(graph->nodes.at[i]->op) ? 2 : 64);
  return cost;
}

// NULL if the graph refuses that size, or would take too long.
static const int64_t *numbers_for(contest *c, int64_t size, double budget) {
  const lw_sizes *sizes = &c->g.graph->sizes;
  int64_t *numbers = must_allocate(&c->arena, sizes->expressions.count, sizeof *numbers);
  numbers[0] = LW_MAX(size, sizes->expressions.at[0].min);
  const bool fits = lw_sizes_evaluate(sizes, NULL, NULL, numbers, NULL) == LW_OK;
  return fits && cost_of(c->g.graph, numbers) <= budget ? numbers : NULL;
}

// The same elements, with the first axis the fastest in memory.
static lw_tensor reversed(contest *c, const lw_tensor *dense) {
  lw_tensor copy = *dense;
  const size_t size = lw_dtype_size(copy.dtype), count = lw_tensor_count(&copy);
  copy.data = must_allocate(&c->arena, count, size);
  copy.strided = true;
  for (int32_t axis = 0; axis < copy.rank; axis++)
    copy.strides[axis] = (int64_t)lw_tensor_span(&copy, 0, axis);
  for (size_t i = 0; i < count; i++)
    memcpy(lw_tensor_at(&copy, lw_tensor_offset(&copy, copy.rank, i)),
           lw_tensor_at(dense, (int64_t)i), size);
  return copy;
}

// NULL if the call failed.
static lw_tensor *answers_of(contest *c, size_t index, const lw_tensor *inputs) {
  const lw_graph *graph = c->g.graph;
  lw_tensor *outputs = must_allocate(&c->arena, graph->outputs.count, sizeof *outputs);
  for (size_t k = 0; k < graph->outputs.count; k++) {
    outputs[k] = judged_output(&c->judge, k)->plain;
    const size_t bytes = lw_tensor_bytes(&outputs[k]);
    outputs[k].data = memset(must_allocate(&c->arena, bytes, 1), 0x5A, bytes);
  }
  // With the first instance taken, a model answers from a further one.
  lw_model *model = c->models[index];
  lw_lease turn;
  const bool held = c->call == 1 && index == graph->nodes.count % SETTINGS &&
                    !lw_has_state(model) && lw_try_turn(model, NULL, 0, &turn);
  lw_error error;
  const lw_status status =
      lw_model_run(model, inputs, graph->inputs.count, outputs, graph->outputs.count, &error);
  if (held) lw_end_turn(&turn);
  if (status == LW_OK) return outputs;
  if (status != LW_BAD_DATA || !c->judge.may_fail)
    reject(c, settings[index].options, "%s", error.message);
  c->is_over = true; // since the states may now differ
  return NULL;
}

static void judge_output(contest *c, size_t k, lw_tensor *const *answers) {
  const bounded *wanted = judged_output(&c->judge, k);
  const lw_dtype dtype = wanted->plain.dtype;
  for (size_t s = 0; s < SETTINGS; s++) {
    const lw_tensor *answer = &answers[s][k];
    if (c->search->see_answer) c->search->see_answer(c->search->user, answer);
    // The judge has checked its plain result already.
    if (!memcmp(answer->data, wanted->plain.data, lw_tensor_bytes(answer))) continue;
    for (size_t i = 0; i < wanted->count; i++) {
      if (is_allowed(wanted, answer, i)) continue;
      reject_element(c, settings[s].options, c->g.graph->outputs.at[k], wanted, answer, i);
      break;
    }
  }
  tally *found = &c->search->found;
  found->elements += wanted->count;
  for (size_t i = 0; i < wanted->count; i++) {
    const range r = wanted->ranges[i];
    if (is_certain(r) || (!r.nan && are_close(r.low, r.high, dtype))) {
      found->narrow++;
      continue;
    }
    const range all = every_value_of(dtype, r.cause);
    found->unbounded += r.low <= all.low && r.high >= all.high;
    range seen = exactly(lw_load_number(wanted->plain.data, dtype, (ptrdiff_t)i));
    for (size_t s = 0; s < SETTINGS; s++)
      include(&seen, lw_load_number(answers[s][k].data, dtype, (ptrdiff_t)i));
    if (!is_only_nan(seen) && (seen.nan || !are_close(seen.low, seen.high, dtype)))
      c->causes |= 1U << r.cause;
  }
}

static void make_call(contest *c, const int64_t *numbers) {
  const lw_graph *graph = c->g.graph;
  lw_tensor *inputs = must_allocate(&c->arena, graph->inputs.count, sizeof *inputs);
  for (size_t i = 0; i < graph->inputs.count; i++) {
    inputs[i] = lw_tensor_of(lw_type_of(graph, graph->inputs.at[i]), numbers);
    inputs[i].data = must_allocate(&c->arena, lw_tensor_bytes(&inputs[i]), 1);
    make_up(&c->g, graph->inputs.at[i], one_in(&c->g, 4) ? ORDINARY : c->kind, &inputs[i]);
  }
  // Bad data need not fail a model, which may never compute the part that has it.
  if (judge_call(&c->judge, numbers, inputs) != LW_OK) return;
  if (c->judge.stray_value != LW_NO_VALUE) {
    const bounded *wanted = &c->judge.values[c->judge.stray_value];
    reject_element(c, "as written", c->judge.stray_value, wanted, &wanted->plain,
                   c->judge.stray_element);
    return;
  }
  if (!c->models[0]) make_models(c);
  for (size_t i = 0; i < graph->inputs.count; i++)
    if (one_in(&c->g, 6)) inputs[i] = reversed(c, &inputs[i]);
  lw_tensor *answers[SETTINGS];
  for (size_t s = 0; s < SETTINGS; s++)
    if (c->is_over || !(answers[s] = answers_of(c, s, inputs))) return;
  for (size_t k = 0; k < graph->outputs.count; k++) judge_output(c, k, answers);
  c->search->found.calls++;
}

static void make_calls(contest *c, double budget) {
  guess *g = &c->g;
  for (; c->call < CALLS && !c->is_over; c->call++) {
    const int64_t size = PICK(g, int64_t, 0, 1, 2, 3, 4 + below(g, 8), 12 + below(g, 29));
    const int64_t *numbers = numbers_for(c, size, budget);
    if (!numbers) continue;
    if (!c->judge.graph) {
      make_up_constants(g, one_in(g, 2) ? PICK(g, flavor, ORDINARY, WHOLE)
                                        : (flavor)below(g, FLAVOR_COUNT));
      c->judge = judge_begin(g->graph);
    }
    c->size = numbers[0];
    c->kind = one_in(g, 4) ? SPECIAL : (flavor)below(g, FLAVOR_COUNT);
    make_call(c, numbers);
  }
}

static uint64_t scrambled(uint64_t seed) { return lw_key_of(&seed, sizeof seed).low; }

void try_seed(search *s, uint64_t seed) {
  contest c = {.search = s, .seed = seed, .g.random = scrambled(seed)};
  uint8_t recipe[4 * MAX_STEPS + 3];
  for (size_t i = 0; i < sizeof recipe; i++) recipe[i] = (uint8_t)below(&c.g, 256);
  size_t steps = PICK(&c.g, size_t, 1, 1, 2, 2, 3, MAX_STEPS);
  // Most graphs are tiny, so that there can be many. Some kernels are only for larger layers.
  double budget = one_in(&c.g, 256) ? 0x1p18 : one_in(&c.g, 8) ? 0x1p15 : 0x1p12;
  if (one_in(&c.g, 16)) steps = 1, recipe[0] |= FIRST_IDIOM, budget = 0x1p17;
  if (lw_graph_create(&c.g.graph, NULL) != LW_OK) abort();
  const size_t calls_before = s->found.calls;
  if (build_recipe(c.g.graph, recipe, 4 * steps + (size_t)below(&c.g, 4)) == LW_OK &&
      lw_graph_prune(c.g.graph, NULL) == LW_OK) {
    if (s->verbose) print_graph(s->report, c.g.graph);
    make_calls(&c, budget);
    if (s->verbose && c.judge.graph) print_values(s->report, &c.judge, c.wrong_at);
  }
  s->found.graphs += s->found.calls > calls_before || c.is_wrong;
  s->found.wrong += c.is_wrong;
  s->found.differing += c.causes && !c.is_wrong;
  for (int i = 0; i < CAUSE_COUNT && !c.is_wrong; i++) s->found.by_cause[i] += c.causes >> i & 1;
  for (size_t i = 0; i < SETTINGS; i++) lw_model_destroy(c.models[i]);
  judge_end(&c.judge);
  lw_arena_free(&c.arena);
  lw_graph_destroy(c.g.graph);
}
