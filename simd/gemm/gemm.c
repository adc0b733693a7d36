// Runs a planned GEMM. A block of rows takes its columns NC at a time, and their K in pieces that
// stay in the second-level cache. Each tile of rows runs across a piece while it prefetches the
// next.
#include "simd/gemm/gemm.h"

#include <math.h>

#include "base/assert.h"
#include "simd/gemm/sharing.h"

enum {
  LINE = 64,
  PREFETCHING_K = 8, // a shallower tile is over before its part of the output could arrive
  GEMV_LEAD = 256,   // how many bytes ahead a lone tile prefetches, for each of its rows
};

typedef struct job {
  lw_gemm *gemm;
  char *scratch;
} job;

static char *thread_scratch(const job *j, size_t thread) {
  return j->scratch + j->gemm->plan.packed_bytes + thread * j->gemm->plan.thread_bytes;
}

// The piece of B that a thread unpacked last.
typedef struct unpacked_piece {
  const char *panels;
  size_t column, n, k;
} unpacked_piece;

// Some rows of one batch.
typedef struct block {
  const lw_gemm *gemm;
  lw_cursor batch;
  size_t m;
  const void *a;
  ptrdiff_t a_rows[LW_MAX_MC], rows[LW_MAX_MC];
  // The part at hand, and the rows' places in its output.
  const lw_gemm_part *part;
  ptrdiff_t outputs[LW_MAX_MC];
  size_t thread;
  char *unpacked;
  unpacked_piece *ready;
  float *acc;
} block;

static void locate(block *b, const lw_gemm *gemm, size_t batch, size_t first, size_t m) {
  const lw_loops *rows = &gemm->rows;
  const lw_loop *inner = rows->depth ? &rows->at[rows->depth - 1] : &(const lw_loop){.count = 1};
  b->gemm = gemm;
  b->m = m;
  b->a = gemm->a;
  lw_cursor_seek(&b->batch, &gemm->batches, batch);
  for (size_t row = 0; row < m;) {
    lw_cursor at;
    lw_cursor_seek(&at, rows, first + row);
    ptrdiff_t a = gemm->first_a + b->batch.offsets[LW_A_STRIDE] + at.offsets[LW_A_STRIDE];
    ptrdiff_t out = gemm->first_row + b->batch.offsets[LW_ROW_STRIDE] + at.offsets[LW_ROW_STRIDE];
    const size_t end = LW_MIN(row + inner->count - (first + row) % inner->count, m);
    for (; row < end;
         row++, a += inner->strides[LW_A_STRIDE], out += inner->strides[LW_ROW_STRIDE]) {
      b->a_rows[row] = a;
      b->rows[row] = out;
    }
  }
}

// Packing A.

static void pack_rows(const block *b, char *packed) {
  const lw_gemm_plan *plan = &b->gemm->plan;
  for (size_t row = 0, mr = plan->kernel->mr; row < b->m; row += mr)
    plan->blocking.pack_a(b->gemm, b->a_rows + row, LW_MIN(b->m - row, mr),
                          packed + row * plan->blocking.a_row_bytes);
}

// The items are the tiles of each batch in turn.
static void pack_tiles(void *user, size_t thread, size_t begin, size_t end) {
  (void)thread;
  const job *j = user;
  const lw_gemm_plan *plan = &j->gemm->plan;
  const size_t mr = plan->kernel->mr, tiles = lw_divide_up(plan->m, mr);
  for (size_t count; begin < end; begin += count) {
    const size_t batch = begin / tiles, row = begin % tiles * mr;
    count = LW_MIN(LW_MIN(end, (batch + 1) * tiles) - begin, LW_MAX_MC / mr);
    block b;
    locate(&b, j->gemm, batch, row, LW_MIN(plan->m - row, count * mr));
    pack_rows(&b, j->scratch + (batch * plan->packed_m + row) * plan->blocking.a_row_bytes);
  }
}

static lw_range join(lw_range a, lw_range b) {
  return isnan(a.low) ? a : (lw_range){LW_MIN(a.low, b.low), LW_MAX(a.high, b.high)};
}

static void measure_rows(void *user, size_t thread, size_t begin, size_t end) {
  const lw_gemm *gemm = ((const job *)user)->gemm;
  lw_range *range = (lw_range *)thread_scratch(user, thread);
  lw_cursor at;
  lw_cursor_seek(&at, &gemm->rows, begin);
  for (; begin < end; begin++, lw_cursor_next(&at, &gemm->rows)) {
    const ptrdiff_t offset = at.offsets[LW_A_STRIDE] * (ptrdiff_t)lw_dtype_size(gemm->a_dtype);
    *range = join(*range, gemm->parts[0].b.kernel->range((const char *)gemm->a + offset,
                                                         gemm->a_dtype, gemm->plan.k));
  }
}

static lw_range measure_a(job *j, lw_pool *pool) {
  const lw_gemm_plan *plan = &j->gemm->plan;
  lw_range range = {0, 0};
  for (size_t i = 0; i < plan->threads; i++) *(lw_range *)thread_scratch(j, i) = range;
  lw_parallel_ranges(pool, plan->m, plan->m * plan->k, measure_rows, j);
  for (size_t i = 0; i < plan->threads; i++) range = join(range, *(lw_range *)thread_scratch(j, i));
  return range;
}

// Multiplying.

// Points the tile at B from `k` on, and at what will be needed after that piece.
static void find_piece(const block *b, size_t k, size_t tiles, lw_gemm_tile *tile) {
  const lw_gemm_plan *plan = &b->gemm->plan;
  const lw_weights *weights = tile->weights;
  const size_t kc = tile->run_count * tile->run_length, bytes = weights->panel_bytes;
  tile->prefetch = (uintptr_t)b->unpacked;
  if (weights->kernel && !(weights->kernel->dequantize && plan->blocking.unpack_b)) {
    const size_t k_bytes = weights->padded_k ? bytes / weights->padded_k : 0;
    const size_t step = k_bytes * plan->blocking.prefetch_k;
    tile->b = tile->panels + k * k_bytes;
    tile->b_dtype = weights->dtype;
    tile->prefetch_stride = tile->panel_stride = bytes;
    if (tiles == 1 && !plan->blocking.unpack_b) {
      tile->prefetch = (uintptr_t)tile->b + b->m * GEMV_LEAD;
      tile->prefetch_step = step;
      return;
    }
    const size_t next_columns = lw_divide_up(tile->n, weights->nr) * bytes;
    tile->prefetch =
        (uintptr_t)tile->panels + (k + kc < weights->padded_k ? (k + kc) * k_bytes : next_columns);
    tile->prefetch_step = LW_MIN(lw_divide_up(step, tiles), LINE);
  }
  if (!plan->blocking.unpack_b) return;
  const size_t own_k = tile->k;
  tile->b = b->unpacked;
  tile->b_dtype = plan->kernel->a;
  tile->panel_stride = kc * plan->kernel->nr * plan->blocking.unpacked_size;
  tile->m = b->m;
  tile->a_rows = b->a_rows;
  tile->k = k;
  const unpacked_piece wanted = {tile->panels, tile->column, tile->n, k};
  if (kc && memcmp(b->ready, &wanted, sizeof wanted) != 0) plan->blocking.unpack_b(tile);
  if (plan->blocking.shares_unpacked) *b->ready = wanted;
  tile->k = own_k;
}

// Moves on by NR columns, or leaves none if there are no more than that.
static void skip_panel(const lw_gemm_plan *plan, lw_gemm_tile *tile) {
  const lw_weights *weights = tile->weights;
  const size_t nr = plan->kernel->nr, panels = weights->kernel ? nr / weights->nr : 0;
  tile->n -= LW_MIN(tile->n, nr);
  if (!tile->n) return;
  tile->b = (const char *)tile->b + (plan->blocking.unpack_b ? 1 : panels) * tile->panel_stride;
  tile->panels += panels * weights->panel_bytes;
  tile->acc += nr;
  tile->column += nr;
}

// Vectors take a panel at a time until a matrix unit comes free, which then takes the rest. They
// start none that the units would have to wait for at the end of the GEMM.
static void share_tile(const lw_gemm *gemm, lw_gemm_tile rest) {
  const lw_gemm_plan *plan = &gemm->plan;
  _Atomic int64_t *work_left = &gemm->sharing->work_left;
  const size_t column_work = rest.m * rest.run_count * rest.run_length;
  const size_t least_left =
      column_work * plan->kernel->nr * plan->blocking.vector_slowdown * lw_matrix_units(plan->cpu);
  for (; rest.n; skip_panel(plan, &rest)) {
    const bool is_late =
        atomic_load_explicit(work_left, memory_order_relaxed) <= (int64_t)least_left;
    const bool has_unit = lw_take_unit(gemm, is_late);
    lw_gemm_tile tile = rest;
    if (!has_unit) tile.n = LW_MIN(rest.n, plan->kernel->nr);
    atomic_fetch_sub_explicit(work_left, (int64_t)(tile.n * column_work), memory_order_relaxed);
    if (has_unit) {
      plan->blocking.ukernel(&tile);
      lw_release_unit(gemm);
      return;
    }
    plan->blocking.vector_ukernel(&tile);
  }
}

// The piece of each row's K that `tile` describes, which meets B from `k` on.
static void multiply_piece(const block *b, size_t k, lw_gemm_tile *tile) {
  const lw_gemm_plan *plan = &b->gemm->plan;
  const lw_blocking *blocking = &plan->blocking;
  const size_t kc = tile->run_count * tile->run_length, mr = plan->kernel->mr;
  const size_t tiles = lw_divide_up(b->m, mr);
  // Tiles of nearly equal height, since a very short one cannot keep the multipliers busy.
  const size_t height = blocking->whole_tiles ? mr : b->m / tiles;
  const size_t taller = blocking->whole_tiles ? 0 : b->m % tiles;
  tile->last = tile->k + kc >= plan->runs * plan->run_length;
  find_piece(b, k, tiles, tile);
  const size_t prefetched = kc / blocking->prefetch_k * tile->prefetch_step;
  const lw_epilogue_kernels *epilogue = lw_epilogue_kernels_for(plan->cpu);
  lw_accumulators done = {b->acc,
                          tile->acc_stride,
                          b->outputs,
                          b->m,
                          (size_t)b->batch.offsets[LW_COLUMN_STRIDE] + tile->column,
                          tile->n};
  for (size_t i = 0, row = 0; i < tiles; i++, row += tile->m, tile->prefetch += prefetched) {
    tile->m = LW_MIN(height + (i < taller), b->m - row);
    tile->row = row;
    tile->a_rows = b->a_rows + row;
    tile->target_rows = tile->last && kc >= PREFETCHING_K ? b->outputs + row : NULL;
    tile->acc = b->acc + (plan->keeps_block ? row * tile->acc_stride : 0);
    if (b->gemm->sharing)
      share_tile(b->gemm, *tile);
    else
      blocking->ukernel(tile);
    if (tile->last && blocking->finish) blocking->finish(tile);
    if (!tile->last || (blocking->late_epilogue && i + 1 < tiles)) continue;
    if (!blocking->late_epilogue) {
      done.acc = tile->acc;
      done.offsets = b->outputs + row;
      done.rows = tile->m;
    }
    epilogue->finish(&b->part->epilogue, &done);
  }
}

// `n` <= NC columns of the part at hand, over all of K.
static void multiply_columns(const block *b, size_t column, size_t n) {
  const lw_gemm *gemm = b->gemm;
  const lw_gemm_plan *plan = &gemm->plan;
  const lw_weights *weights = &b->part->b;
  const lw_epilogue *epilogue = &b->part->epilogue;
  const size_t size = lw_dtype_size(epilogue->dtype);
  const size_t skipped = ((size_t)b->batch.offsets[LW_COLUMN_STRIDE] + column) * size;
  ptrdiff_t runs[LW_MAX_PIECE_RUNS];
  lw_gemm_tile tile = {
      .n = n,
      .a = b->a,
      .a_runs = runs,
      .acc_stride = plan->blocking.nc,
      .targets = {(uintptr_t)epilogue->output + skipped,
                  (uintptr_t)(epilogue->combine ? epilogue->operand : epilogue->output) + skipped},
      .target_size = size,
      .gemm = gemm,
      .weights = weights,
      .panels = (const char *)weights->data + b->batch.offsets[LW_B_STRIDE] +
                (weights->kernel ? column / weights->nr * weights->panel_bytes : 0),
      .column = column,
      .thread = b->thread};
  if (plan->k == 0) {
    runs[0] = 0;
    multiply_piece(b, 0, &tile);
    return;
  }
  const size_t length = plan->run_length, piece = plan->piece_length;
  lw_cursor at;
  lw_cursor_seek(&at, &gemm->runs, 0);
  for (size_t run = 0; run < plan->runs; run += plan->piece_runs) {
    const size_t k =
        gemm->scattered ? (size_t)(gemm->first_k + at.offsets[LW_K_STRIDE]) : run * length;
    tile.run_count = LW_MIN(plan->piece_runs, plan->runs - run);
    for (size_t i = 0; i < tile.run_count; i++, lw_cursor_next(&at, &gemm->runs))
      runs[i] = plan->blocking.pack_a ? (ptrdiff_t)(run * length) : at.offsets[LW_A_STRIDE];
    // Only a run that is alone in its piece is ever cut.
    for (size_t done = 0; done < length; done += piece, runs[0] += (ptrdiff_t)piece) {
      tile.k = run * length + done;
      tile.run_length = LW_MIN(piece, length - done);
      multiply_piece(b, k + done, &tile);
    }
  }
}

// Columns [column, end) of a part, or of both that are gated.
static void multiply_part(block *b, const lw_gemm_part *part, size_t column, size_t end) {
  const lw_gemm *gemm = b->gemm;
  const lw_blocking *blocking = &gemm->plan.blocking;
  const size_t nc = lw_even_piece(end - column, blocking->nc, blocking->n_unit);
  for (size_t row = 0; row < b->m; row++)
    b->outputs[row] = b->rows[row] * (ptrdiff_t)part->output_stride;
  for (; column < end; column += nc) {
    for (b->part = part; b->part < part + (gemm->gated ? gemm->part_count : 1); b->part++)
      multiply_columns(b, column, LW_MIN(end - column, nc));
  }
}

// `count` blocks from `index` on, which lie side by side.
static void run_band(const job *j, size_t thread, size_t index, size_t count,
                     unpacked_piece *ready) {
  char *scratch = thread_scratch(j, thread);
  const lw_gemm *gemm = j->gemm;
  const lw_gemm_plan *plan = &gemm->plan;
  const lw_blocking *blocking = &plan->blocking;
  const size_t column_block = index % plan->column_blocks;
  const size_t row_block = index / plan->column_blocks % plan->row_blocks;
  const size_t batch = index / plan->column_blocks / plan->row_blocks;
  const size_t first = lw_task_begin(plan->row_units, plan->row_blocks, row_block) * plan->row_unit;
  const size_t last =
      lw_task_begin(plan->row_units, plan->row_blocks, row_block + 1) * plan->row_unit;
  block b;
  locate(&b, gemm, batch, first, LW_MIN(last, plan->m) - first);
  b.thread = thread;
  b.unpacked = scratch;
  b.ready = ready;
  b.acc = (float *)(scratch + plan->unpacked_bytes);
  if (blocking->pack_a) {
    char *own = scratch + plan->unpacked_bytes + plan->acc_bytes;
    if (blocking->packs_by_block) pack_rows(&b, own);
    b.a = blocking->packs_by_block
              ? own
              : j->scratch + (batch * plan->packed_m + first) * blocking->a_row_bytes;
    const size_t stride = blocking->a_row_bytes / lw_dtype_size(plan->kernel->a);
    for (size_t row = 0; row < b.m; row++) b.a_rows[row] = (ptrdiff_t)(row * stride);
  }
  // The parts' columns lie end to end, so that threads share them evenly.
  size_t begin = lw_task_begin(plan->column_units, plan->column_blocks, column_block);
  size_t end = lw_task_begin(plan->column_units, plan->column_blocks, column_block + count);
  for (const lw_gemm_part *part = gemm->parts; end > 0; part++) {
    const size_t units = lw_divide_up(part->b.n, blocking->n_unit);
    if (begin < units)
      multiply_part(&b, part, begin * blocking->n_unit, LW_MIN(end * blocking->n_unit, part->b.n));
    begin -= LW_MIN(begin, units);
    end -= LW_MIN(end, units);
  }
}

static void run_blocks(void *user, size_t thread, size_t begin, size_t end) {
  const lw_gemm *gemm = ((const job *)user)->gemm;
  const lw_blocking *blocking = &gemm->plan.blocking;
  if (blocking->enter) blocking->enter(gemm);
  unpacked_piece ready = {0};
  for (size_t count; begin < end; begin += count) {
    count = LW_MIN(end - begin, gemm->plan.column_blocks - begin % gemm->plan.column_blocks);
    run_band(user, thread, begin, count, &ready);
  }
  if (blocking->leave) blocking->leave();
}

void lw_run_gemm(lw_gemm *gemm, lw_pool *pool, void *scratch) {
  const lw_gemm_plan *plan = &gemm->plan;
  LW_ASSERT(lw_pool_threads(pool) == plan->threads);
  job j = {gemm, scratch};
  const size_t batches = lw_loops_count(&gemm->batches), units = lw_matrix_units(plan->cpu);
  lw_sharing sharing = {(ptrdiff_t)units,
                        (int64_t)(batches * plan->m * plan->n * plan->runs * plan->run_length)};
  gemm->sharing = plan->blocking.vector_ukernel && plan->threads > units ? &sharing : NULL;
  if (gemm->a_quant.kind == LW_QUANT_DYNAMIC && gemm->a_quant.row_group == 0)
    gemm->range = measure_a(&j, pool);
  if (plan->packed_bytes) {
    lw_parallel_ranges(pool, batches * lw_divide_up(plan->m, plan->kernel->mr),
                       batches * plan->m * plan->k / (plan->blocking.whole_tiles ? 1 : 2),
                       pack_tiles, &j);
  }
  if (plan->tasks < plan->threads)
    lw_parallel_split(pool, plan->blocks, plan->tasks, run_blocks, &j, true);
  else
    lw_parallel_guided(pool, plan->blocks, run_blocks, &j);
  gemm->sharing = NULL;
}

void lw_run_gemm_shares(lw_gemm *gemm, size_t begin, size_t end, size_t shares, void *scratch) {
  lw_gemm_plan *plan = &gemm->plan;
  LW_ASSERT(plan->threads == 1 && lw_loops_count(&gemm->batches) == 1);
  const size_t units = plan->column_blocks = plan->column_units;
  const size_t first = units * begin / shares, last = units * end / shares;
  if (first == last) return;
  job j = {gemm, scratch};
  if (plan->packed_bytes) pack_tiles(&j, 0, 0, lw_divide_up(plan->m, plan->kernel->mr));
  for (size_t i = 0; i < plan->row_blocks; i++)
    run_blocks(&j, 0, i * units + first, i * units + last);
}
