#include "simd/recurrent/recurrent.h"

#include "base/quantized_values.h"
#include "base/recurrent.h"

enum {
  LINE = 64,
  GROUP_ROWS = 16,      // enough to hide the weights' trip from the last-level cache
  SLICE_WORK = 1 << 16, // the weights, times pairs of rows, that are worth a thread's waiting
  MAX_SLICES = 32,
};

lw_rnn lw_describe_rnn(int32_t fn, lw_dtype dtype, size_t directions, size_t width, size_t units,
                       bool projects) {
  static const lw_gating gatings[] = {[LW_CELL_LSTM] = LW_GATE_LSTM,
                                      [LW_CELL_GRU] = LW_GATE_GRU,
                                      [LW_CELL_GRU_RESET_FIRST] = LW_GATE_RESET,
                                      [LW_CELL_TANH] = LW_GATE_TANH,
                                      [LW_CELL_RELU] = LW_GATE_RELU};
  const size_t gates = (size_t)lw_cell_gates(fn);
  const bool resets_first = fn == LW_CELL_GRU_RESET_FIRST;
  lw_rnn rnn = {.dtype = dtype,
                .directions = directions,
                .width = width,
                .units = units,
                .columns = gates * units,
                .stage_count = 1 + (projects || resets_first)};
  rnn.stages[0] = (lw_rnn_stage){gatings[fn], LW_RNN_WEIGHT, 0, gates - resets_first, gates,
                                 units,       .depth = width};
  if (resets_first)
    rnn.stages[1] =
        (lw_rnn_stage){LW_GATE_CANDIDATE, LW_RNN_WEIGHT, 2, 1, gates, units, .depth = width};
  if (projects)
    rnn.stages[1] =
        (lw_rnn_stage){LW_GATE_NOTHING, LW_RNN_PROJECTION, 0, 1, 1, width, .depth = units};
  return rnn;
}

// Packing.

void lw_lay_out_rnn_stage(lw_rnn_stage *stage, const lw_gemm_kernel *kernel, lw_dtype dtype) {
  static const lw_quant none;
  stage->b = lw_lay_out_weights(kernel, &none, &none, dtype,
                                stage->gates * lw_round_up(stage->units, kernel->nr), stage->depth);
}

typedef struct packer {
  const lw_rnn_stage *stage;
  const lw_cpu *cpu;
  const lw_tensor *sources[3];
  char *packed;
} packer;

static void pack_panel(void *user, size_t thread, size_t index) {
  (void)thread;
  const packer *p = user;
  const lw_rnn_stage *stage = p->stage;
  const lw_weights *b = &stage->b;
  const size_t direction = index / b->panels, unit = index % b->panels / stage->gates * b->nr;
  const size_t gate = direction * stage->source_gates + stage->first_gate + index % stage->gates;
  b->kernel->pack_b(b, p->cpu, p->sources, gate * stage->units + unit,
                    LW_MIN(stage->units - unit, b->nr), p->packed + index * b->panel_bytes);
}

void lw_pack_rnn_stage(const lw_rnn *rnn, const lw_rnn_stage *stage, const lw_cpu *cpu,
                       lw_pool *pool, const lw_tensor *matrix, void *packed) {
  lw_parallel_exact(pool, rnn->directions * stage->b.panels, pack_panel,
                    &(packer){stage, cpu, {matrix}, packed});
}

// Planning.

static void cut_stage(const lw_rnn *rnn, lw_rnn_stage *stage, const lw_cpu *cpu, size_t slices) {
  const size_t panels = stage->b.panels / stage->gates, rows = rnn->group_rows;
  // A lone row streams four panels at once.
  const size_t least = lw_divide_up(rows == 1 ? 4 : 1, stage->gates);
  stage->slice_panels = LW_MIN(LW_MAX(lw_divide_up(panels, slices), least), panels);
  stage->slices = lw_divide_up(panels, stage->slice_panels);
  lw_gemm *gemm = &stage->gemm;
  *gemm = (lw_gemm){.a_dtype = rnn->dtype,
                    .batches.operands = 3,
                    .rows.operands = 2,
                    .run_length = stage->depth,
                    .part_count = 1};
  lw_loops_add(&gemm->rows, &(lw_loop){rows, {(ptrdiff_t)stage->depth, 1}});
  lw_gemm_part *part = &gemm->parts[0];
  part->b = stage->b;
  part->b.panels = stage->slice_panels * stage->gates;
  part->output_stride = part->b.n = part->b.panels * part->b.nr;
  part->epilogue = (lw_epilogue){.activation = LW_NO_ACTIVATION, .dtype = LW_F32};
  lw_plan_gemm(gemm, cpu, 1);
}

static bool keeps_threads_busy(size_t items, size_t threads) {
  return items % threads == 0 || items >= 4 * threads;
}

// A few rows wait for their weights, and find more of them in the cache if slices are many. More
// rows are fastest in wide slices, so they get only as many as the threads need.
static void plan_stage(lw_rnn *rnn, lw_rnn_stage *stage, const lw_cpu *cpu, size_t threads) {
  const size_t worth = stage->b.n * stage->depth / SLICE_WORK * lw_divide_up(rnn->group_rows, 2);
  const size_t most = LW_MIN(LW_MAX(worth, 1), MAX_SLICES);
  size_t slices = rnn->group_rows <= LW_GEMV_ROWS ? most : 1;
  while (slices < most && !keeps_threads_busy(slices * rnn->directions * rnn->groups, threads))
    slices++;
  // Narrower slices must not change the kernel, or a result would depend on the threads.
  cut_stage(rnn, stage, cpu, 1);
  const lw_gemm_kernel *whole = stage->gemm.plan.kernel;
  do cut_stage(rnn, stage, cpu, slices--);
  while (stage->gemm.plan.kernel != whole);
  rnn->gemm_bytes = LW_MAX(rnn->gemm_bytes, lw_round_up(stage->gemm.plan.scratch_bytes, LINE));
}

// The scratch holds each chain's state, where a chain is one group in one direction: h twice, what
// passes between stages, and c. Each thread's part follows: the GEMM's own, and its result.
void lw_plan_rnn(lw_rnn *rnn, const lw_cpu *cpu, size_t threads, size_t steps, size_t batch) {
  rnn->kernels = lw_gates_kernels_for(cpu);
  rnn->steps = steps;
  rnn->batch = batch;
  rnn->group_rows = lw_even_piece(batch, GROUP_ROWS, 1);
  rnn->groups = lw_divide_up(batch, rnn->group_rows);
  const size_t elements = rnn->group_rows * LW_MAX(rnn->width, rnn->units);
  rnn->h_bytes = lw_round_up(lw_dtype_bytes(rnn->dtype, elements), LINE);
  rnn->c_bytes = lw_round_up(elements * sizeof(float), LINE);
  size_t columns = rnn->gemm_bytes = 0;
  for (lw_rnn_stage *stage = rnn->stages; stage < rnn->stages + rnn->stage_count; stage++) {
    plan_stage(rnn, stage, cpu, threads);
    columns = LW_MAX(columns, stage->gemm.parts[0].b.n);
  }
  rnn->thread_bytes = rnn->gemm_bytes +
                      lw_round_up(rnn->group_rows * columns * sizeof(float), LINE) +
                      lw_scratch_gap(threads);
  rnn->scratch_bytes = rnn->directions * rnn->groups * (3 * rnn->h_bytes + rnn->c_bytes) +
                       lw_scratch_of_all(threads, rnn->thread_bytes);
}

// Running.

typedef struct job {
  const lw_rnn *rnn;
  const lw_tensor *const *inputs, *const *outputs;
  char *scratch;
  size_t step, stage; // while the threads go in step
} job;

typedef struct chain {
  size_t direction, first_row, rows;
  char *h[2], *middle; // a step reads h[step % 2]
  float *c;
} chain;

static char *chain_memory(const job *j, size_t index) {
  return j->scratch + index * (3 * j->rnn->h_bytes + j->rnn->c_bytes);
}

static chain chain_at(const job *j, size_t index) {
  const lw_rnn *rnn = j->rnn;
  const size_t first = index % rnn->groups * rnn->group_rows;
  char *memory = chain_memory(j, index);
  return (chain){index / rnn->groups,
                 first,
                 LW_MIN(rnn->batch - first, rnn->group_rows),
                 {memory, memory + rnn->h_bytes},
                 memory + 2 * rnn->h_bytes,
                 (float *)(void *)(memory + 3 * rnn->h_bytes)};
}

static char *line_of(const lw_tensor *tensor, size_t outer, size_t inner, size_t element) {
  return lw_tensor_at(tensor, (int64_t)outer * tensor->strides[0] +
                                  (int64_t)inner * tensor->strides[1] + (int64_t)element);
}

static void start_chain(const job *j, size_t index) {
  const lw_rnn *rnn = j->rnn;
  const chain ch = chain_at(j, index);
  const size_t bytes = lw_dtype_bytes(rnn->dtype, rnn->width);
  const lw_tensor *c = j->inputs[LW_RNN_C];
  memset(ch.h[0], 0, 3 * rnn->h_bytes); // the GEMM also reads the rows that have no work
  for (size_t row = 0; row < ch.rows; row++) {
    memcpy(ch.h[0] + row * bytes, line_of(j->inputs[LW_RNN_H], ch.direction, ch.first_row + row, 0),
           bytes);
    const void *from = c ? line_of(c, ch.direction, ch.first_row + row, 0) : NULL;
    for (size_t i = 0; from && i < rnn->units; i++)
      ch.c[row * rnn->units + i] = lw_load_f32(from, rnn->dtype, (ptrdiff_t)i);
  }
}

static void finish_chain(const job *j, size_t index) {
  const lw_rnn *rnn = j->rnn;
  const chain ch = chain_at(j, index);
  memcpy(line_of(j->outputs[1], ch.direction, ch.first_row, 0), ch.h[rnn->steps % 2],
         lw_dtype_bytes(rnn->dtype, ch.rows * rnn->width));
  if (!j->inputs[LW_RNN_C]) return;
  void *to = line_of(j->outputs[2], ch.direction, ch.first_row, 0);
  for (size_t i = 0; i < ch.rows * rnn->units; i++)
    lw_store_f32(to, rnn->dtype, (ptrdiff_t)i, ch.c[i]);
}

static bool has_ended(const lw_tensor *lengths, size_t row, size_t time) {
  return lengths && (double)time >= lw_load_number(lengths->data, lengths->dtype, (ptrdiff_t)row);
}

// `gemm` is this thread's copy of the stage's.
static void run_slice(const job *j, size_t thread, const chain *ch, size_t step, size_t index,
                      size_t slice, lw_gemm *gemm) {
  const lw_rnn *rnn = j->rnn;
  const lw_rnn_stage *stage = &rnn->stages[index];
  const lw_weights *b = &stage->b;
  const size_t size = lw_dtype_size(rnn->dtype), panels = b->panels / stage->gates;
  // The last slice may start early, so that all have one shape.
  const size_t own = slice * stage->slice_panels, start = LW_MIN(own, panels - stage->slice_panels);
  char *scratch = chain_memory(j, rnn->directions * rnn->groups) + thread * rnn->thread_bytes;
  float *acc = (float *)(void *)(scratch + rnn->gemm_bytes);
  gemm->a = index ? ch->middle : ch->h[step % 2];
  gemm->parts[0].b.data =
      (const char *)b->data + (ch->direction * b->panels + start * stage->gates) * b->panel_bytes;
  gemm->parts[0].epilogue.output = acc;
  lw_run_gemm(gemm, NULL, scratch);

  const bool is_last = index + 1 == rnn->stage_count, gates = stage->gating != LW_GATE_NOTHING;
  const size_t time = lw_step_time(rnn->reverse, ch->direction, step, rnn->steps);
  const size_t column = ch->direction * rnn->columns + stage->first_gate * rnn->units;
  const lw_tensor *bias = j->inputs[LW_RNN_BIAS];
  lw_gates g = {stage->gating,
                rnn->dtype,
                own * b->nr,
                LW_MIN((own + stage->slice_panels) * b->nr, stage->units),
                .panel = b->nr,
                .gates = stage->gates,
                .bias = bias && gates ? lw_tensor_at(bias, (int64_t)column) : NULL,
                .units = rnn->units};
  for (size_t i = 0, row = ch->first_row; i < ch->rows; i++, row++) {
    const char *h = ch->h[step % 2] + i * rnn->width * size;
    char *result = (is_last ? ch->h[1 - step % 2] : ch->middle) + i * stage->units * size;
    char *y = is_last ? line_of(j->outputs[0], time, row, ch->direction * rnn->width) : NULL;
    if (!has_ended(j->inputs[LW_RNN_LENGTHS], row, time)) {
      g.acc = acc + i * gemm->parts[0].b.n + (own - start) * stage->gates * b->nr;
      g.x = line_of(j->inputs[LW_RNN_X], time, row, column);
      g.h = h;
      g.c = ch->c + i * rnn->units;
      g.result = result;
      g.copy = y;
      rnn->kernels->apply(&g);
    } else if (y) {
      memcpy(result + g.first * size, h + g.first * size, (g.end - g.first) * size);
      memset(y + g.first * size, 0, (g.end - g.first) * size);
    }
  }
}

// Every other step goes backwards, and so starts with the weights that are still in the cache.
static size_t in_turn(size_t step, size_t begin, size_t end, size_t i) {
  return step % 2 ? begin + end - 1 - i : i;
}

static void run_chain(void *user, size_t thread, size_t index) {
  const job *j = user;
  const lw_rnn *rnn = j->rnn;
  const chain ch = chain_at(j, index);
  lw_gemm gemms[LW_COUNT_OF(rnn->stages)];
  for (size_t stage = 0; stage < rnn->stage_count; stage++) gemms[stage] = rnn->stages[stage].gemm;
  start_chain(j, index);
  for (size_t step = 0; step < rnn->steps; step++)
    for (size_t stage = 0; stage < rnn->stage_count; stage++)
      for (size_t i = 0, count = rnn->stages[stage].slices; i < count; i++)
        run_slice(j, thread, &ch, step, stage, in_turn(step, 0, count, i), &gemms[stage]);
  finish_chain(j, index);
}

// The items are each direction's slices, and each slice's groups, so a thread keeps its weights.
static void run_slices(void *user, size_t thread, size_t begin, size_t end) {
  const job *j = user;
  const lw_rnn *rnn = j->rnn;
  const size_t slices = rnn->stages[j->stage].slices;
  lw_gemm gemm = rnn->stages[j->stage].gemm;
  for (size_t i = begin; i < end; i++) {
    const size_t item = in_turn(j->step, begin, end, i), slice = item / rnn->groups;
    const chain ch = chain_at(j, slice / slices * rnn->groups + item % rnn->groups);
    run_slice(j, thread, &ch, j->step, j->stage, slice % slices, &gemm);
  }
}

void lw_run_rnn(const lw_rnn *rnn, lw_pool *pool, const lw_tensor *const *inputs,
                const lw_tensor *const *outputs, void *scratch) {
  job j = {rnn, inputs, outputs, scratch, 0, 0};
  const size_t threads = lw_pool_threads(pool), chains = rnn->directions * rnn->groups;
  // Chains never wait for each other, so if they can keep the threads busy, each runs to its end.
  if (rnn->stages[0].slices == 1 || keeps_threads_busy(chains, threads)) {
    lw_parallel(pool, chains, run_chain, &j);
    return;
  }
  for (size_t i = 0; i < chains; i++) start_chain(&j, i);
  for (j.step = 0; j.step < rnn->steps; j.step++)
    for (j.stage = 0; j.stage < rnn->stage_count; j.stage++) {
      const size_t items = chains * rnn->stages[j.stage].slices;
      lw_parallel_split(pool, items, LW_MIN(items, threads), run_slices, &j, true);
    }
  for (size_t i = 0; i < chains; i++) finish_chain(&j, i);
}
