// The attention step: batches of tiles for many rows, or split-K decoding for a few.
#include "simd/attention/attention.h"
#include "backend/simd/engine.h"
#include "backend/simd/rows.h"
#include "base/packed.h"
#include "fallback/fallback.h"

enum {
  TASKS_PER_THREAD = 4,
  LEAST_BATCH = 2, // tiles that share the cost of loading K and V, unless threads would go short
  // How a few rows' keys are cut depends on these and never on the threads, so neither do results.
  WANTED_PARTS = 32,
  PART_KEYS = 80,
};

typedef struct attention {
  const lw_attention_kernels *kernels;
  lw_attention job;
  lw_tensor k, v, mask;
  size_t groups, rows; // rows of one group
  char *scratch;       // `thread_bytes` for each thread, or split-K's spans and partials
  size_t thread_bytes;
  // In tiles.
  size_t tiles, batches;
  // Split-K.
  size_t most_parts, parts, partials_offset;
  lw_call call;
  const lw_tensor *operands[LW_ATTEND_SINKS + 2]; // the inputs, and then the result
  // With packed sequences, `job` has the shapes of the longest, and `groups` counts those of all.
  lw_sequence longest;
} attention;

static bool splits_k(const attention *a) { return a->rows <= a->kernels->few_rows; }

static uint64_t multiplications(const attention *a, size_t keys) {
  const double count = (double)(a->groups * a->rows) * (double)keys *
                       (double)(a->job.k->dims[3] + a->job.v->dims[3]);
  return (uint64_t)LW_MIN(count, 0x1p62);
}

static size_t plan_tiles(attention *a, const lw_env *env) {
  a->tiles = a->kernels->count_tiles(&a->job);
  const size_t tile_bytes =
      a->kernels->tile_scratch_bytes(&a->job, 1) - a->kernels->tile_scratch_bytes(&a->job, 0);
  const size_t cached = LW_MAX(2 * LEAST_BATCH, env->target.cpu.l2_bytes / 2 / tile_bytes);
  const size_t for_threads =
      env->threads > 1 ? lw_divide_up(TASKS_PER_THREAD * env->threads, a->groups) : 1;
  const bool plenty = a->groups * (a->tiles / LEAST_BATCH) >= TASKS_PER_THREAD * env->threads;
  const size_t most = plenty ? a->tiles / LEAST_BATCH : a->tiles;
  a->batches = LW_MAX(lw_divide_up(a->tiles, cached), LW_MIN(for_threads, most));
  a->thread_bytes = a->kernels->tile_scratch_bytes(&a->job, lw_divide_up(a->tiles, a->batches)) +
                    lw_scratch_gap(env->threads);
  return lw_scratch_of_all(env->threads, a->thread_bytes);
}

static size_t plan_split_k(attention *a) {
  const size_t rows = a->groups * a->rows;
  a->most_parts = lw_divide_up(WANTED_PARTS, a->groups);
  a->partials_offset = lw_round_up(rows * sizeof(lw_key_span), LW_ALIGNMENT);
  return a->partials_offset +
         rows * a->most_parts * a->kernels->partial_floats(&a->job) * sizeof(float);
}

// Whether the `precision` option has tiles multiply in bf16. Matrix units keep their own way.
static bool rounds(const lw_target *target, lw_dtype dtype, int64_t key_width) {
  return target->precision && lw_attention_uses_bf16_dot(&target->cpu, LW_BF16, key_width) &&
         !lw_attention_uses_matrix(&target->cpu, dtype, key_width);
}

static void describe_job(attention *a, const lw_step *step, const lw_tensor *q, const lw_tensor *k,
                         const lw_tensor *v, const lw_tensor *out) {
  const lw_node *node = lw_step_node(step);
  a->job = (lw_attention){.q = q,
                          .k = k,
                          .v = v,
                          .out = out,
                          .scale = (float)node->attrs.attention.scale,
                          .causal = node->attrs.attention.causal,
                          .empty_is_nan = node->attrs.attention.empty_is_nan};
  a->job.empty_is_nan &= a->job.k->dims[1] > 0;
  const lw_cpu *cpu = &step->env->target.cpu;
  const bool matrix = lw_attention_uses_matrix(cpu, a->job.k->dtype, a->job.k->dims[3]);
  a->kernels = matrix ? lw_attention_matrix_kernels_for(cpu) : lw_attention_kernels_for(cpu);
  a->job.rounds = rounds(&step->env->target, a->job.k->dtype, a->job.k->dims[3]);
  a->job.bf16_dot =
      a->job.rounds || lw_attention_uses_bf16_dot(cpu, a->job.k->dtype, a->job.k->dims[3]);
  a->groups = lw_attention_groups(&a->job);
  a->rows = lw_attention_group_rows(&a->job);
}

static void describe_call(attention *a, const lw_step *step) {
  const lw_node *node = lw_step_node(step);
  const size_t count = (size_t)node->input_count;
  for (size_t i = 0; i < count; i++) a->operands[i] = lw_step_tensor(step, node->inputs[i]);
  a->operands[count] = lw_step_tensor(step, node->outputs[0]);
  a->call = (lw_call){node->op, &node->attrs, a->operands, count, a->operands + count, NULL};
}

static lw_status reshape(lw_step *step, lw_error *error) {
  (void)error;
  attention *a = step->state;
  describe_call(a, step);
  const bool cached = a->call.op == LW_OP_CACHE_ATTENTION;
  a->k = lw_attended(a->operands[1], cached);
  a->v = lw_attended(a->operands[2], cached);
  a->k.dims[0] = a->v.dims[0] = a->operands[0]->dims[0];
  describe_job(a, step, a->operands[0], &a->k, &a->v, a->call.outputs[0]);
  step->scratch_bytes = splits_k(a) ? plan_split_k(a) : plan_tiles(a, step->env);
  return LW_OK;
}

// Items are few and large, so grouping them into tasks would leave threads unevenly loaded.
static void run_items(attention *a, const lw_env *env, size_t items, uint64_t cycles,
                      lw_task *task) {
  lw_parallel(lw_task_count(env->pool, items, cycles) > 1 ? env->pool : NULL, items, task, a);
}

// Later tiles come first, because under a causal mask they take longest.
static void attend_batches(void *user, size_t thread, size_t item) {
  const attention *a = user;
  const size_t batch = a->batches - 1 - item % a->batches;
  const size_t first = lw_task_begin(a->tiles, a->batches, batch);
  const size_t count = lw_task_begin(a->tiles, a->batches, batch + 1) - first;
  a->kernels->attend_tiles(&a->job, item / a->batches, first, count,
                           a->scratch + thread * a->thread_bytes);
}

static lw_key_span *spans_of(const attention *a, size_t group) {
  return (lw_key_span *)a->scratch + group * a->rows;
}

static float *partials_of(const attention *a, size_t item) {
  return (float *)(a->scratch + a->partials_offset) +
         item * a->rows * a->kernels->partial_floats(&a->job);
}

// Long parts are whole blocks, which leaves them nearly equal.
static size_t part_begin(lw_key_range all, size_t parts, size_t part) {
  const size_t keys = all.end - all.begin,
               unit = keys / parts / LW_KEY_BLOCK < 4 ? 1 : LW_KEY_BLOCK;
  return all.begin + LW_MIN(unit * lw_task_begin(lw_divide_up(keys, unit), parts, part), keys);
}

static void attend_parts(void *user, size_t thread, size_t item) {
  (void)thread;
  const attention *a = user;
  const size_t group = item / a->parts, part = item % a->parts;
  const lw_key_range all = lw_key_spans_cover(spans_of(a, group), a->rows);
  const lw_key_range keys = {part_begin(all, a->parts, part), part_begin(all, a->parts, part + 1)};
  a->kernels->attend_split_k(&a->job, group * a->rows, a->rows, spans_of(a, group), keys,
                             partials_of(a, item));
  if (a->parts == 1)
    a->kernels->merge_rows(&a->job, group * a->rows, a->rows, 1, partials_of(a, item));
}

static void run_split_k(attention *a, lw_step *step) {
  a->kernels->find_spans(&a->job, 0, a->groups * a->rows, spans_of(a, 0));
  const lw_key_range seen = lw_key_spans_cover(spans_of(a, 0), a->groups * a->rows);
  const size_t keys = seen.end - seen.begin;
  step->flops = 2 * multiplications(a, keys);
  // An even number divides among more thread counts.
  a->parts = LW_MAX(1, 2 * LW_MIN(a->most_parts / 2, (keys + PART_KEYS) / (2 * PART_KEYS)));
  run_items(a, step->env, a->groups * a->parts, multiplications(a, keys) / 4, attend_parts);
  for (size_t group = 0; a->parts > 1 && group < a->groups; group++) {
    a->kernels->merge_rows(&a->job, group * a->rows, a->rows, a->parts,
                           partials_of(a, group * a->parts));
  }
}

// Leaves the job with the filled part of the cache, and returns how many keys a query sees at most.
static size_t take_positions(attention *a) {
  const lw_attrs *attrs = a->call.attrs;
  const lw_tensor *sinks = a->operands[LW_ATTEND_SINKS];
  a->job.positions = a->operands[LW_ATTEND_POSITIONS]->data;
  a->job.sinks = sinks ? sinks->data : NULL;
  a->job.window = attrs->attention.window;
  a->job.softcap = (float)attrs->attention.softcap;
  a->job.ring = attrs->attention.ring ? (size_t)a->operands[1]->dims[2] : 0;
  int64_t last = 0;
  for (int64_t i = 0; i < a->job.q->dims[1]; i++) last = LW_MAX(last, a->job.positions[i]);
  a->k.dims[1] = a->v.dims[1] = last + 1;
  return (size_t)(last + 1 - lw_window_start(last, a->job.window));
}

static lw_status run(lw_step *step, lw_error *error) {
  attention *a = step->state;
  const bool cached = a->call.op == LW_OP_CACHE_ATTENTION;
  if (cached) LW_TRY(lw_fallback_of(a->call.op)->check(&a->call, error));
  const size_t keys = cached ? take_positions(a) : (size_t)a->k.dims[1];
  a->k.data = a->operands[1]->data;
  a->v.data = a->operands[2]->data;
  const lw_tensor *mask = a->operands[cached ? LW_ATTEND_MASK : 3];
  if (mask) {
    const int64_t *q = a->job.q->dims;
    a->mask = lw_tensor_broadcast(mask, 4, (int64_t[]){q[0], q[2], q[1], a->job.k->dims[1]});
    a->job.mask = &a->mask;
    a->job.relative = a->call.attrs->attention.relative;
    if (a->job.relative) a->mask.data = lw_tensor_at(mask, (mask->dims[3] - 1) * mask->strides[3]);
  }
  a->scratch = step->scratch;
  if (splits_k(a)) {
    run_split_k(a, step);
  } else {
    step->flops = 2 * multiplications(a, keys);
    run_items(a, step->env, a->groups * a->batches, step->flops / 24, attend_batches);
  }
  return LW_OK;
}

static const lw_runner runner = {.state_bytes = sizeof(attention), .reshape = reshape, .run = run};

// Packed sequences. Each is an attention of its own, and has the items that the longest needs.

static size_t few_rows_bytes(const attention *a, size_t rows) {
  return lw_round_up(rows * sizeof(lw_key_span), LW_ALIGNMENT) +
         lw_round_up(rows * a->kernels->partial_floats(&a->job) * sizeof(float), LW_ALIGNMENT);
}

static lw_status reshape_packed(lw_step *step, lw_error *error) {
  (void)error;
  attention *a = step->state;
  describe_call(a, step);
  a->longest = lw_longest_sequence(&a->call);
  describe_job(a, step, &a->longest.q, &a->longest.k, &a->longest.v, &a->longest.out);
  a->groups *= lw_sequence_count(&a->call);
  plan_tiles(a, step->env);
  const size_t few = few_rows_bytes(a, a->kernels->few_rows);
  a->thread_bytes =
      LW_MAX(a->thread_bytes, lw_round_up(few, LW_ALIGNMENT) + lw_scratch_gap(step->env->threads));
  step->scratch_bytes = lw_scratch_of_all(step->env->threads, a->thread_bytes);
  return LW_OK;
}

static void attend_few_rows(const attention *a, const lw_attention *job, size_t group,
                            char *scratch) {
  const size_t rows = lw_attention_group_rows(job);
  lw_key_span *spans = (lw_key_span *)scratch;
  float *partials = (float *)(scratch + lw_round_up(rows * sizeof *spans, LW_ALIGNMENT));
  a->kernels->find_spans(job, group * rows, rows, spans);
  a->kernels->attend_split_k(job, group * rows, rows, spans, lw_key_spans_cover(spans, rows),
                             partials);
  a->kernels->merge_rows(job, group * rows, rows, 1, partials);
}

static void attend_sequences(void *user, size_t thread, size_t item) {
  const attention *a = user;
  const size_t heads = lw_attention_groups(&a->job), group = item / a->batches % heads;
  const lw_sequence s = lw_sequence_at(&a->call, item / a->batches / heads);
  lw_attention job = a->job;
  job.q = &s.q, job.k = &s.k, job.v = &s.v, job.mask = &s.mask, job.out = &s.out;
  char *scratch = a->scratch + thread * a->thread_bytes;
  const size_t rows = lw_attention_group_rows(&job), batch = a->batches - 1 - item % a->batches;
  if (rows <= a->kernels->few_rows) {
    if (rows > 0 && batch == 0) attend_few_rows(a, &job, group, scratch);
    return;
  }
  const size_t tiles = a->kernels->count_tiles(&job);
  const size_t batches = lw_divide_up(tiles * a->batches, a->tiles);
  if (batch >= batches) return;
  const size_t first = lw_task_begin(tiles, batches, batch);
  a->kernels->attend_tiles(&job, group, first, lw_task_begin(tiles, batches, batch + 1) - first,
                           scratch);
}

static lw_status run_packed(lw_step *step, lw_error *error) {
  (void)error;
  attention *a = step->state;
  const lw_tensor *spans = a->operands[4];
  const int64_t *q = a->longest.q.dims;
  double scores = 0;
  for (int64_t i = 0; i < spans->dims[0]; i++) {
    const double keys = (double)((const int64_t *)spans->data)[i * LW_SPAN_FIELDS + LW_SPAN_LENGTH];
    scores += keys * (a->call.attrs->attention.packed_queries ? keys : (double)q[1]);
  }
  step->flops = 2 * (uint64_t)(scores * (double)(q[2] * (q[3] + a->longest.v.dims[3])));
  a->scratch = step->scratch;
  run_items(a, step->env, a->groups * a->batches, step->flops / (splits_k(a) ? 8 : 24),
            attend_sequences);
  return LW_OK;
}

static const lw_runner packed_runner = {
    .state_bytes = sizeof(attention), .reshape = reshape_packed, .run = run_packed};

// At its largest shapes.
static bool has_few_rows(const lw_offer *offer, const lw_type *q, const lw_type *k) {
  const lw_sizes *sizes = &offer->graph->sizes;
  const lw_size key_heads = k->dims[offer->node->op == LW_OP_CACHE_ATTENTION ? 1 : 2];
  const double share =
      (double)lw_size_max(sizes, q->dims[2]) / (double)LW_MAX(lw_size_max(sizes, key_heads), 1);
  return (double)lw_size_max(sizes, q->dims[1]) * share <=
         (double)lw_cpu_lanes(&offer->target->cpu);
}

const char *lw_simd_claim_attention(const lw_offer *offer, lw_claim *claim) {
  const lw_cpu *cpu = &offer->target->cpu;
  const lw_type *q = lw_type_of(offer->graph, offer->node->inputs[0]),
                *k = lw_type_of(offer->graph, offer->node->inputs[1]);
  const bool splits = has_few_rows(offer, q, k);
  const int64_t width = lw_size_max(&offer->graph->sizes, q->dims[3]);
  const bool matrix = !splits && lw_attention_uses_matrix(cpu, k->dtype, width);
  claim->kernel = LW_KERNEL_NAME("attention", q->dtype);
  if (k->dtype != q->dtype) claim->type = k->dtype == LW_I8 ? "kv_int8" : "kv_f16";
  claim->method = splits ? "split_k" : "tiles";
  claim->tier = matrix ? lw_attention_matrix_tier(cpu) : lw_attention_tier(cpu);
  const bool packed = offer->node->op == LW_OP_PACKED_ATTENTION;
  claim->scheme = packed ? "packed" : NULL;
  if (!splits && rounds(offer->target, k->dtype, width))
    claim->scheme = packed ? "rounded.packed" : "rounded";
  (void)lw_claim_alone(offer, claim, packed ? &packed_runner : &runner, LW_NEED_ROWS);
  const lw_value *inputs = offer->node->inputs;
  lw_value numbers[] = {inputs[0],
                        inputs[offer->node->op == LW_OP_CACHE_ATTENTION ? LW_ATTEND_MASK : 3]};
  return lw_refuse_dtypes(offer->graph, &(lw_node){.input_count = 2, .inputs = numbers});
}
