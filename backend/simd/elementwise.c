// Runs a chain of elementwise nodes block by block, so that memory is crossed only once. Each value
// is rounded to its own type on the way, which makes the result the same as without fusion.
#include "backend/simd/elementwise.h"

#include "base/loops.h"
#include "simd/elementwise/elementwise.h"

enum {
  BLOCK = 512, // elements
  SLOT_FLOATS = BLOCK + LW_UPCAST_SLACK,
  // A slot holds a block of one value: first those that are read, then each node's result.
  MAX_SLOTS = LW_MAX_CHAIN_READS + LW_MAX_CHAIN_NODES,
};

typedef struct instruction {
  lw_map_kernel *kernel; // NULL for a cast
  int32_t operands[3];
  float alpha, beta;
  lw_dtype dtype;
  bool rounds;             // later instructions need the result in its own type
  const lw_tensor *stored; // or NULL
} instruction;

typedef struct program {
  const lw_cast_kernels *casts;
  instruction instructions[LW_MAX_CHAIN_NODES];
  int32_t length, read_count;
  // A result, whose layout all the results have, and then the reads.
  const lw_tensor *tensors[1 + LW_MAX_CHAIN_READS];
  lw_loops planes;
  lw_loop rows, columns;
  size_t block_rows, block_columns, row_blocks, column_blocks, blocks;
  size_t cycles_per_vector, thread_floats;
  float *scratch;
} program;

static int32_t slot_of(const lw_claim *claim, lw_value value) {
  int32_t slot = 0;
  while (slot < claim->read_count && claim->reads[slot] != value) slot++;
  if (slot < claim->read_count) return slot;
  while (claim->covered[slot - claim->read_count]->outputs[0] != value) slot++;
  return slot;
}

static lw_map_kernel *kernel_of(const lw_cpu *cpu, const lw_node *node) {
  if (node->op == LW_OP_UNARY) return lw_unary_kernels_for(cpu)->of[node->attrs.fn];
  if (node->op == LW_OP_BINARY) return lw_binary_kernels_for(cpu)->of[node->attrs.fn];
  if (node->op == LW_OP_WHERE) return lw_binary_kernels_for(cpu)->where;
  return node->op == LW_OP_AFFINE ? lw_binary_kernels_for(cpu)->affine : NULL;
}

static size_t cycles_of(const lw_node *node) {
  if (node->op == LW_OP_BINARY && node->attrs.fn == LW_BINARY_POW) return 60;
  return node->op == LW_OP_UNARY && !lw_unary_is(node->attrs.fn, LW_CHEAP) ? 12 : 2;
}

static lw_status prepare(lw_step *step, lw_error *error) {
  (void)error;
  program *p = step->state;
  const lw_claim *claim = step->claim;
  const lw_cpu *cpu = &step->env->target.cpu;
  p->casts = lw_cast_kernels_for(cpu);
  p->length = claim->covered_count;
  p->read_count = claim->read_count;
  p->cycles_per_vector = 2 * (size_t)p->read_count;
  for (int32_t i = 0; i < p->length; i++) {
    const lw_node *node = claim->covered[i];
    instruction *in = &p->instructions[i];
    in->kernel = kernel_of(cpu, node);
    in->dtype = lw_dtype_of(step->env->graph, node->outputs[0]);
    in->alpha = (float)node->attrs.unary.alpha;
    in->beta = (float)node->attrs.unary.beta;
    for (int32_t j = 0; j < node->input_count; j++) {
      in->operands[j] = slot_of(claim, node->inputs[j]);
      if (in->operands[j] < p->read_count) continue;
      instruction *source = &p->instructions[in->operands[j] - p->read_count];
      source->rounds = lw_is_half(source->dtype) || (source->dtype == LW_BOOL && !source->kernel);
    }
    p->cycles_per_vector += cycles_of(node);
  }
  p->thread_floats = (size_t)(p->read_count + p->length) * SLOT_FLOATS;
  return LW_OK;
}

static lw_status reshape(lw_step *step, lw_error *error) {
  (void)error;
  program *p = step->state;
  const lw_claim *claim = step->claim;
  p->tensors[0] = lw_step_tensor(step, claim->writes[0]);
  for (int32_t i = 0; i < p->read_count; i++)
    p->tensors[1 + i] = lw_step_tensor(step, claim->reads[i]);
  for (int32_t i = 0; i < claim->write_count; i++) {
    p->instructions[slot_of(claim, claim->writes[i]) - p->read_count].stored =
        lw_step_tensor(step, claim->writes[i]);
  }
  lw_loops_over(&p->planes, p->tensors, 1 + p->read_count, p->tensors[0]->rank);
  p->columns = lw_loops_take_inner(&p->planes);
  p->rows = lw_loops_take_inner(&p->planes);
  p->column_blocks = lw_divide_up(p->columns.count, BLOCK);
  p->block_columns = LW_MIN(p->columns.count, BLOCK);
  p->block_rows = BLOCK / p->block_columns;
  p->row_blocks = lw_divide_up(p->rows.count, p->block_rows);
  p->blocks = lw_loops_count(&p->planes) * p->row_blocks * p->column_blocks;
  step->scratch_bytes = step->env->threads * p->thread_floats * sizeof(float);
  return LW_OK;
}

// One thread's view of the block that it is working on.
typedef struct frame {
  lw_cursor plane;
  size_t row, column, rows, columns;
  float *slots;
  const float *values[MAX_SLOTS];
  // What each read's slot holds, so that a repeated operand is upcast only once.
  struct {
    const void *data;
    size_t count;
  } held[LW_MAX_CHAIN_READS];
} frame;

static ptrdiff_t offset_of(const program *p, const frame *f, int32_t tensor) {
  return f->plane.offsets[tensor] + (ptrdiff_t)f->row * p->rows.strides[tensor] +
         (ptrdiff_t)f->column * p->columns.strides[tensor];
}

static const float *read_block(const program *p, frame *f, int32_t read, float *slot) {
  const lw_tensor *tensor = p->tensors[1 + read];
  lw_slice2d block = {tensor->dtype,
                      lw_tensor_at(tensor, offset_of(p, f, 1 + read)),
                      f->rows,
                      f->columns,
                      p->rows.strides[1 + read],
                      p->columns.strides[1 + read]};
  const size_t count = f->rows * f->columns;
  if (block.row_stride == block.column_stride * (ptrdiff_t)block.columns) {
    block.rows = 1;
    block.columns = count;
  }
  if (block.dtype == LW_F32 && block.rows == 1 && block.column_stride == 1) return block.data;
  if (f->held[read].data != block.data || f->held[read].count < count)
    p->casts->upcast(&block, slot);
  f->held[read].data = block.data;
  f->held[read].count = count;
  return slot;
}

static const float *execute(const program *p, const frame *f, const instruction *in, float *slot) {
  const size_t count = f->rows * f->columns;
  void *stored = in->stored ? lw_tensor_at(in->stored, offset_of(p, f, 0)) : NULL;
  const float *result = f->values[in->operands[0]];
  if (in->kernel) {
    const lw_map job = {{result, f->values[in->operands[1]], f->values[in->operands[2]]},
                        stored && in->dtype == LW_F32 ? stored : slot,
                        count,
                        in->alpha,
                        in->beta};
    in->kernel(&job);
    result = job.result;
  }
  if (stored && stored != result) p->casts->downcast(in->dtype, result, stored, count);
  if (!in->rounds) return result;
  p->casts->round(in->dtype, result, slot, count);
  return slot;
}

static void next_block(const program *p, frame *f) {
  f->column += p->block_columns;
  if (f->column < p->columns.count) return;
  f->column = 0;
  f->row += p->block_rows;
  if (f->row < p->rows.count) return;
  f->row = 0;
  lw_cursor_next(&f->plane, &p->planes);
}

static void run_blocks(void *user, size_t thread, size_t first, size_t end) {
  const program *p = user;
  const size_t band = first / p->column_blocks;
  frame f;
  memset(f.held, 0, sizeof f.held);
  f.slots = p->scratch + thread * p->thread_floats;
  f.column = first % p->column_blocks * p->block_columns;
  f.row = band % p->row_blocks * p->block_rows;
  lw_cursor_seek(&f.plane, &p->planes, band / p->row_blocks);
  for (size_t left = end - first; left > 0; left--) {
    f.rows = LW_MIN(p->block_rows, p->rows.count - f.row);
    f.columns = LW_MIN(p->block_columns, p->columns.count - f.column);
    for (int32_t i = 0; i < p->read_count; i++)
      f.values[i] = read_block(p, &f, i, f.slots + i * SLOT_FLOATS);
    for (int32_t i = p->read_count; i < p->read_count + p->length; i++) {
      f.values[i] = execute(p, &f, &p->instructions[i - p->read_count], f.slots + i * SLOT_FLOATS);
    }
    next_block(p, &f);
  }
}

static lw_status run(lw_step *step, lw_error *error) {
  (void)error;
  program *p = step->state;
  p->scratch = step->scratch;
  const size_t cycles = lw_tensor_count(p->tensors[0]) * p->cycles_per_vector / 8;
  lw_parallel_ranges(step->env->pool, p->blocks, cycles, run_blocks, p);
  return LW_OK;
}

const lw_runner lw_elementwise_runner = {
    .state_bytes = sizeof(program), .prepare = prepare, .reshape = reshape, .run = run};
