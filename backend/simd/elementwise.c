// Runs a chain of elementwise nodes block by block, so that memory is crossed only once. Each value
// is held in its own type on the way, which makes the result the same as without fusion.
#include "backend/simd/elementwise.h"

#include <stdatomic.h>

#include "base/loops.h"
#include "base/prefetch.h"
#include "fallback/fallback.h"
#include "simd/convert/move.h"
#include "simd/elementwise/typed.h"
#include "simd/reduce/reduce.h"

enum {
  // A slot holds a block of one value: first those that are read, then each node's result.
  MAX_SLOTS = LW_MAX_CHAIN_READS + LW_MAX_CHAIN_NODES,
  // Together they fit the first-level cache.
  LEAST_SLOT_BYTES = 2 << 10,
  ALL_SLOTS_BYTES = 24 << 10,
  LEAST_ROW_BYTES = 256,
  COLUMN_STEP = 64, // so that only a row's last block has part of a vector
};

typedef struct instruction {
  lw_map_kernel *kernel;
  lw_map map; // all but its pointers and its count
  int32_t arity, operands[3];
  const lw_tensor *stored; // or NULL
} instruction;

// What a read's slot holds, so that a thread copies a repeated operand only once.
typedef struct holding {
  const void *data;
  size_t count;
} holding;

enum { HELD_BYTES = 128 }; // at the start of each thread's scratch, before its slots
_Static_assert(LW_MAX_CHAIN_READS * sizeof(holding) <= HELD_BYTES, "there is one for each read");

typedef struct program {
  const lw_move_kernels *moves;
  instruction *instructions;
  int32_t length, read_count;
  // The layout of every result, and then the reads.
  const lw_tensor *tensors[1 + LW_MAX_CHAIN_READS];
  lw_tensor layout;
  lw_loops planes;
  lw_loop rows, columns;
  size_t block_rows, block_columns, row_blocks, column_blocks, blocks;
  // For each read: whether some kernel cannot repeat an element, and whether none is given more.
  bool needs_array[LW_MAX_CHAIN_READS], repeats[LW_MAX_CHAIN_READS];
  bool joins_blocks; // of a row, since nothing has to fit a slot
  bool joins_rows;   // too, since the one kernel can step from row to row
  size_t cycles_per_vector, widest, slot_bytes, thread_bytes;
  char *scratch;
  atomic_bool divided_by_zero;
  // If the chain ends in a reduction.
  const lw_reduce_kernels *reducer;
  lw_reduction reduction;
  int32_t reduced_slot;
  const lw_tensor *reduced;
} program;

static int32_t slot_of(const lw_claim *claim, lw_value value) {
  int32_t slot = 0;
  while (slot < claim->read_count && claim->reads[slot] != value) slot++;
  if (slot < claim->read_count) return slot;
  while (claim->covered[slot - claim->read_count]->outputs[0] != value) slot++;
  return slot;
}

static lw_map_kernel *kernel_of(const lw_env *env, const lw_node *node) {
  const lw_cpu *cpu = &env->target.cpu;
  const int32_t fn = node->attrs.fn;
  if (lw_is_typed(env->graph, node)) {
    const lw_typed_kernels *typed = lw_typed_kernels_for(cpu);
    const lw_dtype dtype = lw_dtype_of(env->graph, node->inputs[0]);
    if (node->op == LW_OP_UNARY) return typed->unary[dtype][fn];
    if (node->op == LW_OP_BINARY) return typed->binary[dtype][fn];
    return node->op == LW_OP_WHERE ? typed->where : typed->cast;
  }
  if (node->op == LW_OP_UNARY) return lw_unary_kernels_for(cpu)->of[fn];
  const lw_binary_kernels *binary = lw_binary_kernels_for(cpu);
  return node->op == LW_OP_BINARY ? binary->of[fn] : binary->affine;
}

static size_t cycles_of(const lw_node *node) {
  if (node->op == LW_OP_BINARY && node->attrs.fn == LW_BINARY_POW) return 60;
  return node->op == LW_OP_UNARY && !lw_unary_is(node->attrs.fn, LW_CHEAP) ? 12 : 2;
}

static void add_instruction(const lw_step *step, const lw_node *node) {
  program *p = step->state;
  const lw_graph *graph = step->env->graph;
  instruction *in = &p->instructions[p->length++];
  in->kernel = kernel_of(step->env, node);
  in->map = (lw_map){.alpha = (float)node->attrs.unary.alpha,
                     .beta = (float)node->attrs.unary.beta,
                     .result_dtype = lw_dtype_of(graph, node->outputs[0])};
  p->widest = LW_MAX(p->widest, lw_dtype_size(in->map.result_dtype));
  in->arity = node->input_count;
  for (int32_t j = 0; j < node->input_count; j++) {
    in->operands[j] = slot_of(step->claim, node->inputs[j]);
    if (in->operands[j] < p->read_count)
      p->needs_array[in->operands[j]] |= node->op == LW_OP_UNARY || lw_is_typed(graph, node);
    in->map.dtypes[j] = lw_dtype_of(graph, node->inputs[j]);
    p->widest = LW_MAX(p->widest, lw_dtype_size(in->map.dtypes[j]));
  }
  p->cycles_per_vector += cycles_of(node);
}

// The reduction can then take the last instruction's place, and save a pass.
static bool sums_squares(const program *p, const lw_node *last) {
  const lw_reduce fn = p->reduction.fn;
  return (fn == LW_REDUCE_SUM || fn == LW_REDUCE_MEAN) && p->reduction.dtype == LW_F32 &&
         last->op == LW_OP_UNARY && last->attrs.fn == LW_UNARY_SQUARE;
}

static lw_status start(lw_step *step, lw_error *error) {
  program *p = step->state;
  const lw_claim *claim = step->claim;
  const lw_cpu *cpu = &step->env->target.cpu;
  p->instructions =
      lw_arena_allocate(step->env->arena, (size_t)claim->covered_count, sizeof(instruction));
  if (!p->instructions) return lw_no_memory(error);
  p->moves = lw_move_kernels_for(cpu);
  p->read_count = claim->read_count;
  p->cycles_per_vector = 2 * (size_t)p->read_count;
  for (int32_t i = 0; i < claim->covered_count; i++) {
    const lw_node *node = claim->covered[i];
    if (node->op != LW_OP_REDUCE) {
      add_instruction(step, node);
      continue;
    }
    p->reduction = (lw_reduction){.fn = node->attrs.fn,
                                  .dtype = lw_dtype_of(step->env->graph, node->inputs[0]),
                                  .correction = node->attrs.reduce.correction};
    p->reducer = lw_reduce_kernels_of(cpu, p->reduction.dtype);
    p->reduction.squares = sums_squares(p, claim->covered[i - 1]);
    p->reduced_slot =
        p->reduction.squares ? p->instructions[i - 1].operands[0] : p->read_count + i - 1;
  }
  return LW_OK;
}

// For a reduction, a block has whole rows of the tensors. Otherwise axes merge where they can.
static void nest_loops(program *p) {
  const int32_t last = p->layout.rank - 1;
  lw_loops_over(&p->planes, p->tensors, 1 + p->read_count, p->reducer ? last : last + 1);
  if (p->reducer) {
    p->columns = (lw_loop){.count = lw_row_width(&p->layout)};
    for (int32_t i = 0; i <= p->read_count; i++)
      p->columns.strides[i] =
          lw_tensor_broadcast(p->tensors[i], last + 1, p->layout.dims).strides[last];
    p->reduction.run = (lw_loop){p->columns.count, {1}};
  } else {
    p->columns = lw_loops_take_inner(&p->planes);
  }
  p->rows = lw_loops_take_inner(&p->planes);
}

static bool needs_slots(const program *p) {
  bool needs = p->length > 1 || !p->instructions[0].stored || p->block_rows > 1;
  for (int32_t i = 0; i < p->read_count; i++)
    needs |= p->columns.strides[1 + i] != 1 && !p->repeats[i];
  return needs;
}

// A shorter row is better repeated in a slot.
static bool steps_through_rows(const program *p) {
  const size_t bytes = p->columns.count * lw_dtype_size(p->layout.dtype);
  bool steps = p->length == 1 && !p->reducer && bytes >= LEAST_ROW_BYTES;
  for (int32_t i = 0; i < p->read_count; i++)
    steps &= !p->needs_array[i] && (size_t)p->columns.strides[1 + i] <= 1;
  return steps;
}

// Whether the kernels read it where it lies, and do not come back to the same row.
static bool is_streamed(const program *p, int32_t read) {
  const ptrdiff_t row_stride = p->rows.strides[1 + read];
  return p->columns.strides[1 + read] == 1 &&
         (p->rows.count == 1 || row_stride == (ptrdiff_t)p->columns.count ||
          (p->block_rows == 1 && row_stride != 0));
}

static void plan_reads(program *p, const lw_env *env) {
  const size_t ahead =
      lw_prefetch_distance(&env->target.cpu, env->threads, lw_tensor_count(&p->layout) * p->widest);
  for (int32_t i = 0; i < p->read_count; i++)
    p->repeats[i] = !p->needs_array[i] && p->columns.strides[1 + i] == 0 &&
                    (p->block_rows == 1 || p->rows.strides[1 + i] == 0);
  for (instruction *in = p->instructions; in < p->instructions + p->length; in++) {
    in->map.result_ahead = in->stored ? ahead : 0;
    for (int32_t j = 0; j < in->arity; j++) {
      const int32_t slot = in->operands[j];
      in->map.repeats[j] = slot < p->read_count && p->repeats[slot];
      if (p->joins_rows)
        in->map.row_bytes[j] =
            p->rows.strides[1 + slot] * (ptrdiff_t)lw_dtype_size(in->map.dtypes[j]);
      in->map.ahead[j] = slot < p->read_count && is_streamed(p, slot) ? ahead : 0;
    }
  }
  if (p->reduction.squares) p->reduction.ahead = p->instructions[p->length - 1].map.ahead[0];
}

static lw_status reshape(lw_step *step, lw_error *error) {
  (void)error;
  program *p = step->state;
  const lw_claim *claim = step->claim;
  p->layout = *lw_step_tensor(step, claim->covered[p->length - 1]->outputs[0]);
  lw_tensor_make_dense(&p->layout);
  p->tensors[0] = &p->layout;
  for (int32_t i = 0; i < p->read_count; i++)
    p->tensors[1 + i] = lw_step_tensor(step, claim->reads[i]);
  for (int32_t i = 0; i < claim->write_count; i++) {
    const int32_t index = slot_of(claim, claim->writes[i]) - p->read_count;
    *(p->reducer ? &p->reduced : &p->instructions[index].stored) =
        lw_step_tensor(step, claim->writes[i]);
  }
  nest_loops(p);
  const size_t slots = (size_t)p->read_count + (size_t)p->length;
  p->slot_bytes = LEAST_SLOT_BYTES;
  while (2 * p->slot_bytes * slots <= ALL_SLOTS_BYTES) p->slot_bytes *= 2;
  if (p->reducer)
    p->slot_bytes = LW_MAX(p->slot_bytes, lw_round_up(p->columns.count * p->widest, LW_ALIGNMENT));
  const size_t block = p->slot_bytes / p->widest;
  const size_t even = lw_divide_up(p->columns.count, lw_divide_up(p->columns.count, block));
  p->block_columns = LW_MIN(p->columns.count, lw_round_up(even, COLUMN_STEP));
  p->column_blocks = lw_divide_up(p->columns.count, p->block_columns);
  p->joins_rows = steps_through_rows(p);
  p->block_rows = p->joins_rows ? 1 : block / p->block_columns;
  p->row_blocks = lw_divide_up(p->rows.count, p->block_rows);
  p->blocks = lw_loops_count(&p->planes) * p->row_blocks * p->column_blocks;
  plan_reads(p, step->env);
  p->joins_blocks = !needs_slots(p);
  p->thread_bytes = HELD_BYTES + slots * p->slot_bytes + lw_scratch_gap(step->env->threads);
  step->scratch_bytes = lw_scratch_of_all(step->env->threads, p->thread_bytes);
  return LW_OK;
}

// One thread's view of the block that it is working on.
typedef struct frame {
  lw_cursor plane;
  size_t row, column, rows, columns;
  const void *values[MAX_SLOTS];
  holding *held;
  bool divided_by_zero;
} frame;

static ptrdiff_t offset_of(const program *p, const frame *f, int32_t tensor) {
  return f->plane.offsets[tensor] + (ptrdiff_t)f->row * p->rows.strides[tensor] +
         (ptrdiff_t)f->column * p->columns.strides[tensor];
}

static const void *read_block(const program *p, frame *f, int32_t read, void *slot) {
  const lw_tensor *tensor = p->tensors[1 + read];
  lw_movement block = {.from = lw_tensor_at(tensor, offset_of(p, f, 1 + read)),
                       .to = slot,
                       .row_stride = p->rows.strides[1 + read],
                       .column_stride = p->columns.strides[1 + read],
                       .to_stride = (ptrdiff_t)f->columns,
                       .rows = f->rows,
                       .columns = f->columns,
                       .element_bytes = lw_dtype_size(tensor->dtype)};
  if (p->repeats[read] || p->joins_rows) return block.from;
  const size_t count = f->rows * f->columns;
  if (block.row_stride == block.column_stride * (ptrdiff_t)block.columns) {
    block.rows = 1;
    block.columns = count;
  }
  if (block.rows == 1 && block.column_stride == 1) return block.from;
  if (f->held[read].data != block.from || f->held[read].count < count) {
    p->moves->move(&block);
    f->held[read].data = block.from;
    f->held[read].count = count;
  }
  return slot;
}

static const void *execute(const program *p, frame *f, const instruction *in, void *slot) {
  lw_map job = in->map;
  for (int i = 0; i < 3; i++) job.operands[i] = f->values[in->operands[i]];
  job.result = in->stored ? lw_tensor_at(in->stored, offset_of(p, f, 0)) : slot;
  job.count = p->joins_rows ? f->columns : f->rows * f->columns;
  job.more_rows = p->joins_rows ? f->rows - 1 : 0;
  job.divided_by_zero = &f->divided_by_zero;
  in->kernel(&job);
  return job.result;
}

static void reduce_block(const program *p, const frame *f) {
  const ptrdiff_t width = (ptrdiff_t)f->columns;
  p->reducer->reduce_rows(&p->reduction, f->values[p->reduced_slot], width, f->rows,
                          lw_tensor_at(p->reduced, offset_of(p, f, 0) / width));
}

// Sizes the frame to as many of the blocks that are `left` as go together, and says how many.
static size_t take_blocks(const program *p, frame *f, size_t left) {
  f->columns =
      LW_MIN((p->joins_blocks ? left : 1) * p->block_columns, p->columns.count - f->column);
  const bool takes_rows = p->joins_rows && f->columns == p->columns.count;
  f->rows = LW_MIN(takes_rows ? left / p->column_blocks : p->block_rows, p->rows.count - f->row);
  if (takes_rows) return f->rows * p->column_blocks;
  return p->joins_blocks ? lw_divide_up(f->columns, p->block_columns) : 1;
}

static void next_block(const program *p, frame *f) {
  f->column += f->columns;
  if (f->column < p->columns.count) return;
  f->column = 0;
  f->row += f->rows;
  if (f->row < p->rows.count) return;
  f->row = 0;
  lw_cursor_next(&f->plane, &p->planes);
}

static holding *held_by(const program *p, size_t thread) {
  return (void *)(p->scratch + thread * p->thread_bytes);
}

static void run_blocks(void *user, size_t thread, size_t first, size_t end) {
  program *p = user;
  const size_t band = first / p->column_blocks;
  frame f;
  f.held = held_by(p, thread);
  f.divided_by_zero = false;
  char *slots = (char *)f.held + HELD_BYTES;
  f.column = first % p->column_blocks * p->block_columns;
  f.row = band % p->row_blocks * p->block_rows;
  lw_cursor_seek(&f.plane, &p->planes, band / p->row_blocks);
  for (size_t left = end - first, taken; left > 0; left -= taken) {
    taken = take_blocks(p, &f, left);
    for (int32_t i = 0; i < p->read_count; i++)
      f.values[i] = read_block(p, &f, i, slots + i * p->slot_bytes);
    for (int32_t i = p->read_count; i < p->read_count + p->length - p->reduction.squares; i++) {
      f.values[i] = execute(p, &f, &p->instructions[i - p->read_count], slots + i * p->slot_bytes);
    }
    if (p->reducer) reduce_block(p, &f);
    next_block(p, &f);
  }
  if (f.divided_by_zero) p->divided_by_zero = true;
}

// The fallback says which divisor it is.
static lw_status report_zero_divisor(const lw_step *step, lw_error *error) {
  const lw_node *node = lw_step_node(step);
  const lw_tensor *inputs[] = {lw_step_tensor(step, node->inputs[0]),
                               lw_step_tensor(step, node->inputs[1])};
  const lw_call call = {.op = node->op, .attrs = &node->attrs, .inputs = inputs, .input_count = 2};
  return lw_fallback_of(node->op)->check(&call, error);
}

static lw_status run(lw_step *step, lw_error *error) {
  program *p = step->state;
  p->scratch = step->scratch;
  atomic_init(&p->divided_by_zero, false);
  const size_t cycles = lw_tensor_count(&p->layout) * p->cycles_per_vector * p->widest / 32;
  const size_t tasks = lw_task_count(step->env->pool, p->blocks, cycles);
  for (size_t thread = 0; thread < (tasks > 1 ? step->env->threads : 1); thread++)
    memset(held_by(p, thread), 0, (size_t)p->read_count * sizeof(holding));
  // Flushing would take float64's subnormals too.
  lw_parallel_sweep(step->env->pool, p->blocks, tasks, run_blocks, p, p->widest < sizeof(double));
  return p->divided_by_zero ? report_zero_divisor(step, error) : LW_OK;
}

const lw_runner lw_elementwise_runner = {
    .state_bytes = sizeof(program), .start = start, .reshape = reshape, .run = run};
