// The output is cut into blocks of rows by columns. A block takes the depth in pieces whose weights
// stay in the second-level cache, and runs each strip of rows across them while it fetches the
// next.
#include "simd/gemm/gemm.h"

#include "base/assert.h"

enum {
  MAX_BLOCK_ROWS = 256,
  MAX_BLOCK_RUNS = 64,
  MAX_EXPANDED_DEPTH = 512,
  LINE = 64,
  // Multiply-adds that are worth a task, and the rows that a weight's trip from memory is worth.
  LEAST_TASK = 1 << 16,
  ROWS_PER_FETCH = 8,
  // Up to this many strips, each widens 16-bit weights as it loads them.
  UPCASTING_TILES = 4,
  // A shallower tile is over before its part of the output could arrive.
  PREFETCHING_K = 8,
  // For a single strip: the panels in a block, and how many bytes ahead to fetch for each row.
  STREAMED_PANELS = 16,
  STREAM_LEAD = 256,
};

static size_t depth_of(const lw_gemm *product) {
  return lw_loops_count(&product->runs) * product->run_length;
}

static size_t all_columns(const lw_gemm *product) {
  size_t columns = 0;
  for (size_t i = 0; i < product->part_count; i++)
    columns += product->parts[i].weights.matrix.columns;
  return columns;
}

uint64_t lw_gemm_flops(const lw_gemm *product) {
  return 2 * (uint64_t)lw_loops_count(&product->batches) * lw_loops_count(&product->rows) *
         all_columns(product) * depth_of(product) * (product->parts[0].weights.bf16_dot ? 2 : 1);
}

// This decides the order of the sums, so it must not depend on the threads.
static void plan_depth(lw_gemm *product, const lw_cpu *cpu) {
  lw_gemm_plan *plan = &product->plan;
  const size_t strip_rows = LW_MIN(plan->rows, plan->tiles->mr);
  size_t limit = LW_MAX(cpu->l1_bytes * 3 / 8 / sizeof(float) / strip_rows, 64);
  if (plan->expands) limit = LW_MIN(limit, MAX_EXPANDED_DEPTH);
  const size_t length = LW_MAX(product->run_length, 1);
  const size_t unit = product->depth_unit ? product->depth_unit : LINE / sizeof(float);
  plan->block_run_length = LW_MIN(lw_even_piece(length, limit, unit), length);
  const size_t runs = LW_MAX(lw_loops_count(&product->runs), 1);
  plan->block_runs = lw_even_piece(runs, LW_MIN(LW_MAX(limit / length, 1), MAX_BLOCK_RUNS), 1);
  if (product->scattered) plan->block_runs = 1;
}

static void count_blocks(lw_gemm *product, size_t block_panels) {
  lw_gemm_plan *plan = &product->plan;
  plan->all_column_blocks = plan->block_columns = 0;
  for (size_t i = 0; i < (product->gated ? 1 : product->part_count); i++) {
    const size_t width = plan->tiles->nr;
    const size_t panels = lw_divide_up(product->parts[i].weights.matrix.columns, width);
    plan->column_blocks[i] = lw_divide_up(panels, block_panels);
    plan->all_column_blocks += plan->column_blocks[i];
    if (panels)
      plan->block_columns =
          LW_MAX(plan->block_columns, lw_even_piece(panels, block_panels, 1) * width);
  }
  plan->block_rows = lw_divide_up(plan->rows, plan->row_blocks);
  plan->blocks = lw_loops_count(&product->batches) * plan->row_blocks * plan->all_column_blocks;
}

static size_t worthwhile_tasks(const lw_gemm *product) {
  const double work = (double)lw_loops_count(&product->batches) * (double)all_columns(product) *
                      (double)(product->plan.rows + ROWS_PER_FETCH) *
                      (double)(depth_of(product) + 8);
  return (size_t)LW_MIN(work / LEAST_TASK + 1, INT32_MAX);
}

// Narrower blocks read the input more often, and shorter ones the weights. False if neither pays.
static bool halve_blocks(lw_gemm *product, size_t least_panels) {
  lw_gemm_plan *plan = &product->plan;
  size_t panels = plan->block_columns / plan->tiles->nr;
  const bool can_shorten = plan->block_rows >= 4 * plan->tiles->mr;
  if (can_shorten && (panels <= 1 || plan->block_rows > 4 * plan->block_columns))
    plan->row_blocks *= 2;
  else if (panels >= 2 * least_panels)
    panels = lw_divide_up(panels, 2);
  else
    return false;
  count_blocks(product, panels);
  return true;
}

void lw_plan_gemm(lw_gemm *product, const lw_cpu *cpu, size_t threads) {
  LW_ASSERT(product->part_count >= 1 && product->part_count <= LW_MAX_PARTS);
  LW_ASSERT(lw_loops_count(&product->rows) >= 1 && lw_loops_count(&product->batches) >= 1);
  lw_gemm_plan *plan = &product->plan;
  *plan = (lw_gemm_plan){.tiles = lw_float_kernels_for(cpu),
                         .epilogue = lw_epilogue_kernels_for(cpu),
                         .rows = lw_loops_count(&product->rows)};
  const size_t width = plan->tiles->nr, mr = plan->tiles->mr;
  const lw_weights *weights = &product->parts[0].weights;
  const lw_dtype dtype = weights->matrix.dtype;
  const bool loads_freely =
      dtype == LW_F32 ||
      (dtype == LW_F16 && !lw_cpu_uses(cpu, LW_CPU_AVX512) && cpu->vendor == LW_AMD);
  plan->expands = weights->expand || (!loads_freely && plan->rows > UPCASTING_TILES * mr);
  plan_depth(product, cpu);

  // One strip reads each weight once, so nothing needs to stay in a cache.
  const bool streams = plan->rows <= mr && !plan->expands;
  const size_t depth = plan->block_runs * plan->block_run_length;
  const size_t cached = cpu->l2_bytes / 4 / (LW_MAX(depth, 128) * width * sizeof(float));
  plan->row_blocks = lw_divide_up(plan->rows, MAX_BLOCK_ROWS);
  count_blocks(product, streams ? STREAMED_PANELS : LW_MAX(cached, 1));

  // Enough blocks that a slow core, or an odd one out, delays the rest but little.
  const size_t worthwhile = worthwhile_tasks(product);
  const size_t wanted = threads == 1 ? 1 : LW_MIN(worthwhile, 4 * threads + 8);
  while (plan->blocks < wanted) {
    if (!halve_blocks(product, streams && plan->blocks >= threads ? 4 : 1)) break;
  }
  plan->tasks = LW_MIN(plan->blocks, worthwhile < threads ? worthwhile : 2 * worthwhile);
  const size_t sum_rows = depth < depth_of(product) ? plan->block_rows : mr;
  plan->scratch_bytes =
      (sum_rows + (plan->expands ? depth : 0)) * plan->block_columns * sizeof(float);
}

void lw_expand_matrix(const lw_weights *weights, const lw_float_kernels *kernels, ptrdiff_t offset,
                      size_t column, size_t k, size_t depth, float *panel) {
  lw_matrix piece = weights->matrix;
  offset += (ptrdiff_t)column * piece.column_stride + (ptrdiff_t)k * piece.depth_stride;
  piece.data = (const char *)piece.data + offset * (ptrdiff_t)lw_dtype_size(piece.dtype);
  piece.columns = LW_MIN(piece.columns - column, kernels->nr);
  piece.depth = depth;
  kernels->pack(&piece, LW_F32, panel);
}

void lw_upcast_panels(const lw_weights *weights, const lw_float_kernels *kernels, ptrdiff_t offset,
                      size_t column, size_t columns, size_t k, size_t depth, float *panels) {
  const lw_matrix *matrix = &weights->matrix;
  const size_t width = kernels->nr;
  if (weights->expand) {
    for (size_t i = 0; i < columns; i += width)
      weights->expand(weights, kernels, offset, column + i, k, depth, panels + i * depth);
    return;
  }
  const size_t first = (size_t)offset + column * matrix->depth + k * width;
  kernels->upcast((const char *)matrix->data + first * lw_dtype_size(matrix->dtype), matrix->dtype,
                  (ptrdiff_t)(matrix->depth * width), panels, depth * width,
                  lw_divide_up(columns, width), depth * width);
}

// A block of one part.
typedef struct block {
  const lw_gemm *product;
  const lw_gemm_part *part;
  const ptrdiff_t *batch;
  size_t rows, column, columns, depth;
  float *panels, *acc;
  ptrdiff_t inputs[MAX_BLOCK_ROWS], outputs[MAX_BLOCK_ROWS];
} block;

static void locate_rows(block *b, size_t first) {
  const lw_loops *rows = &b->product->rows;
  const lw_loop inner = rows->depth ? rows->at[rows->depth - 1] : (lw_loop){.count = 1};
  const ptrdiff_t stride = (ptrdiff_t)b->part->output_stride;
  for (size_t row = 0; row < b->rows;) {
    lw_cursor cursor;
    lw_cursor_seek(&cursor, rows, first + row);
    const ptrdiff_t input = b->batch[LW_INPUT_STRIDE] + cursor.offsets[LW_INPUT_STRIDE];
    const ptrdiff_t output = b->batch[LW_OUTPUT_STRIDE] + cursor.offsets[LW_OUTPUT_STRIDE];
    const ptrdiff_t count = LW_MIN(inner.count - (first + row) % inner.count, b->rows - row);
    for (ptrdiff_t i = 0; i < count; i++, row++) {
      b->inputs[row] = input + i * inner.strides[LW_INPUT_STRIDE];
      b->outputs[row] = (output + i * inner.strides[LW_OUTPUT_STRIDE]) * stride;
    }
  }
}

// Points the strip at the block's weights from step `k` on, and at what will be needed after them.
static void find_panels(const block *b, size_t k, lw_float_tile *strip) {
  const lw_gemm_plan *plan = &b->product->plan;
  const lw_weights *weights = &b->part->weights;
  const size_t width = plan->tiles->nr, depth = strip->run_count * strip->run_length;
  const ptrdiff_t offset = b->batch[LW_WEIGHT_STRIDE];
  strip->prefetch = (uintptr_t)b->panels;
  if (!weights->expand) {
    const size_t size = lw_dtype_size(weights->matrix.dtype), steps = weights->matrix.depth;
    const char *first = (const char *)weights->matrix.data + (offset + b->column * steps) * size;
    const size_t next =
        k + depth < steps ? (k + depth) * width : lw_round_up(b->columns, width) * steps;
    const size_t strips = lw_divide_up(b->rows, plan->tiles->mr);
    strip->dtype = weights->matrix.dtype;
    strip->panels = first + k * width * size;
    strip->prefetch_stride = strip->panel_stride = steps * width * size;
    strip->prefetch = (uintptr_t)first + next * size;
    strip->prefetch_step = LW_MIN(lw_divide_up(LW_PREFETCH_K * width * size, strips), LINE);
    if (strips == 1) {
      strip->prefetch = (uintptr_t)strip->panels + b->rows * STREAM_LEAD;
      strip->prefetch_step = LW_PREFETCH_K * width * size;
    }
  }
  if (!plan->expands) return;
  lw_upcast_panels(weights, plan->tiles, offset, b->column, b->columns, k, depth, b->panels);
  strip->dtype = LW_F32;
  strip->panels = b->panels;
  strip->panel_stride = depth * width * sizeof(float);
}

static void find_targets(const lw_epilogue *epilogue, size_t column, lw_float_tile *strip) {
  const void *operand = epilogue->combine ? epilogue->operand : epilogue->output;
  strip->target_size = lw_dtype_size(epilogue->dtype);
  strip->targets[0] = (uintptr_t)epilogue->output + column * strip->target_size;
  strip->targets[1] = (uintptr_t)operand + column * strip->target_size;
}

// The piece of the depth from `k` on, which meets the weights from `step` on.
static void multiply_piece(const block *b, size_t k, size_t step, const ptrdiff_t *runs,
                           size_t run_count, size_t run_length) {
  const lw_gemm_plan *plan = &b->product->plan;
  const size_t depth = run_count * run_length;
  lw_float_tile strip = {.input = b->product->input,
                         .runs = runs,
                         .run_count = run_count,
                         .run_length = run_length,
                         .panels = b->panels,
                         .bf16_dot = b->part->weights.bf16_dot,
                         .columns = b->columns,
                         .acc_stride = plan->block_columns,
                         .accumulate = k > 0};
  if (depth) find_panels(b, step, &strip);
  const bool last = k + depth >= b->depth;
  const size_t column = (size_t)b->batch[LW_COLUMN_STRIDE] + b->column;
  find_targets(&b->part->epilogue, column, &strip);
  // Strips of nearly equal height, since a very short one cannot keep the multipliers busy.
  const size_t strips = lw_divide_up(b->rows, plan->tiles->mr);
  const size_t height = b->rows / strips, taller = b->rows % strips;
  for (size_t i = 0, row = 0; i < strips; i++, row += strip.rows) {
    strip.rows = height + (i < taller);
    strip.offsets = b->inputs + row;
    strip.target_offsets = last && depth >= PREFETCHING_K ? b->outputs + row : NULL;
    strip.acc = b->acc + (depth < b->depth ? row * strip.acc_stride : 0);
    plan->tiles->multiply(&strip);
    strip.prefetch += depth / LW_PREFETCH_K * strip.prefetch_step;
    if (!last) continue;
    plan->epilogue->finish(&b->part->epilogue,
                           &(lw_accumulators){strip.acc, strip.acc_stride, b->outputs + row,
                                              strip.rows, column, b->columns});
  }
}

static void multiply_block(const block *b) {
  const lw_gemm *product = b->product;
  const size_t length = product->run_length, run_count = lw_loops_count(&product->runs);
  const size_t piece = product->plan.block_run_length;
  ptrdiff_t runs[MAX_BLOCK_RUNS];
  if (b->depth == 0) {
    multiply_piece(b, 0, 0, NULL, 0, 0);
    return;
  }
  lw_cursor cursor;
  lw_cursor_seek(&cursor, &product->runs, 0);
  for (size_t run = 0; run < run_count; run += product->plan.block_runs) {
    const size_t count = LW_MIN(product->plan.block_runs, run_count - run);
    const size_t step =
        product->scattered ? (size_t)(product->first_step + cursor.offsets[1]) : run * length;
    for (size_t i = 0; i < count; i++, lw_cursor_next(&cursor, &product->runs))
      runs[i] = cursor.offsets[0];
    // Only a run that is alone in its piece is ever cut.
    for (size_t done = 0; done < length; done += piece, runs[0] += (ptrdiff_t)piece)
      multiply_piece(b, run * length + done, step + done, runs, count,
                     LW_MIN(piece, length - done));
  }
}

static void run_block(const lw_gemm *product, size_t thread, size_t index) {
  const lw_gemm_plan *plan = &product->plan;
  size_t column_block = index % plan->all_column_blocks, part = 0;
  const size_t row_block = index / plan->all_column_blocks % plan->row_blocks;
  while (column_block >= plan->column_blocks[part]) column_block -= plan->column_blocks[part++];
  lw_cursor batch;
  lw_cursor_seek(&batch, &product->batches, index / plan->all_column_blocks / plan->row_blocks);
  batch.offsets[LW_INPUT_STRIDE] += product->first_input;
  batch.offsets[LW_OUTPUT_STRIDE] += product->first_row;

  const size_t width = plan->tiles->nr;
  const size_t columns = product->parts[part].weights.matrix.columns;
  const size_t panels = lw_divide_up(columns, width), blocks = plan->column_blocks[part];
  const size_t first_row = lw_piece_begin(plan->rows, plan->row_blocks, row_block);
  const size_t expanded = plan->expands ? plan->block_runs * plan->block_run_length : 0;
  block b;
  b.product = product;
  b.batch = batch.offsets;
  b.rows = lw_piece_begin(plan->rows, plan->row_blocks, row_block + 1) - first_row;
  b.column = lw_piece_begin(panels, blocks, column_block) * width;
  b.columns = LW_MIN(lw_piece_begin(panels, blocks, column_block + 1) * width, columns) - b.column;
  b.depth = depth_of(product);
  b.panels = (float *)(product->scratch + thread * plan->scratch_bytes);
  b.acc = b.panels + expanded * plan->block_columns;
  for (const size_t end = product->gated ? product->part_count : part + 1; part < end; part++) {
    b.part = &product->parts[part];
    locate_rows(&b, first_row);
    multiply_block(&b);
  }
}

void lw_gemm_task(void *user, size_t thread, size_t task) {
  const lw_gemm *product = user;
  LW_ASSERT(task < product->plan.tasks);
  const size_t blocks = product->plan.blocks, tasks = product->plan.tasks;
  const size_t end = lw_piece_begin(blocks, tasks, task + 1);
  for (size_t i = lw_piece_begin(blocks, tasks, task); i < end; i++) run_block(product, thread, i);
}
