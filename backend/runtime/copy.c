// Copies between any two layouts: by runs where both sides have them, else by transposing blocks.
#include <stdlib.h>

#include "backend/step.h"
#include "base/loops.h"
#include "simd/convert/move.h"
#include "simd/convert/transpose.h"

enum { TO, FROM };
enum { RUN_BLOCK_BYTES = 16 << 10, TRANSPOSED_BLOCK_BYTES = 256, SHORT_RUN_BYTES = 16 };

// The copy is a nest of planes, each cut into blocks. Columns have the least stride in `to`.
typedef struct copy {
  const char *from;
  char *to;
  ptrdiff_t size;
  lw_loops planes;
  lw_loop rows, columns;
  size_t row_blocks, column_blocks;
  size_t stretch; // the column blocks that are done for all rows before the next ones
  const lw_transpose_kernels *kernels; // NULL unless it is a transposition that they can do
  const lw_move_kernels *moves;        // NULL unless they suit the columns
} copy;

static inline __attribute__((always_inline)) void copy_elements(ptrdiff_t size, const char *from,
                                                                char *to, const lw_loop *outer,
                                                                const lw_loop *inner) {
  const ptrdiff_t count = (ptrdiff_t)inner->count;
  const ptrdiff_t from_stride = inner->strides[FROM], to_stride = inner->strides[TO];
  for (ptrdiff_t row = 0; row < (ptrdiff_t)outer->count; row++)
    lw_move_elements(size, to + row * outer->strides[TO] * size, to_stride,
                     from + row * outer->strides[FROM] * size, from_stride, count);
}

static void copy_block(const copy *c, const char *from, char *to, const lw_loop *rows,
                       const lw_loop *columns) {
  const size_t run_bytes = columns->count * c->size;
  if (c->kernels) {
    c->kernels->transpose(&(lw_transposition){from, to, columns->strides[FROM], rows->strides[TO],
                                              columns->count, rows->count, c->size});
  } else if (c->moves) {
    c->moves->move(&(lw_movement){from, to, rows->strides[FROM], columns->strides[FROM],
                                  rows->strides[TO], rows->count, columns->count, c->size});
  } else if (columns->strides[FROM] == 1 && columns->strides[TO] == 1 &&
             run_bytes > SHORT_RUN_BYTES) {
    for (ptrdiff_t row = 0; row < (ptrdiff_t)rows->count; row++) {
      memcpy(to + row * rows->strides[TO] * c->size, from + row * rows->strides[FROM] * c->size,
             run_bytes);
    }
  } else {
    const bool by_columns = run_bytes <= SHORT_RUN_BYTES && rows->count > columns->count;
    const lw_loop *outer = by_columns ? columns : rows, *inner = by_columns ? rows : columns;
    LW_WITH_SIZE(c->size, copy_elements, from, to, outer, inner);
  }
}

// Narrows the loop to `taken` of its `blocks`, and returns the first index.
static ptrdiff_t narrow(lw_loop *loop, size_t count, size_t blocks, size_t block, size_t taken) {
  if (blocks == 1) return 0; // small planes would not repay the divisions
  const size_t begin = lw_task_begin(count, blocks, block);
  loop->count = lw_task_begin(count, blocks, block + taken) - begin;
  return (ptrdiff_t)begin;
}

static void copy_blocks(void *user, size_t thread, size_t begin, size_t end) {
  (void)thread;
  const copy *c = user;
  lw_loop rows = c->rows, columns = c->columns;
  // Rows that are read in order need not fit the cache.
  const bool joins_bands = c->moves && c->column_blocks == 1 && llabs(columns.strides[FROM]) <= 1;
  size_t across = begin % c->stretch, band = begin / c->stretch % c->row_blocks;
  size_t first = begin / c->stretch / c->row_blocks * c->stretch % c->column_blocks;
  lw_cursor plane;
  lw_cursor_seek(&plane, &c->planes, begin / c->column_blocks / c->row_blocks);
  for (size_t block = begin, taken; block < end; block += taken) {
    taken = joins_bands ? LW_MIN(end - block, c->row_blocks - band) : 1;
    const ptrdiff_t row = narrow(&rows, c->rows.count, c->row_blocks, band, taken);
    const ptrdiff_t column =
        narrow(&columns, c->columns.count, c->column_blocks, first + across, 1);
    ptrdiff_t offsets[2];
    for (int i = TO; i <= FROM; i++)
      offsets[i] = plane.offsets[i] + row * rows.strides[i] + column * columns.strides[i];
    copy_block(c, c->from + offsets[FROM] * c->size, c->to + offsets[TO] * c->size, &rows,
               &columns);
    if (++across < c->stretch) continue;
    across = 0;
    band += taken;
    if (band < c->row_blocks) continue;
    band = 0;
    first += c->stretch;
    if (first < c->column_blocks) continue;
    first = 0;
    lw_cursor_next(&plane, &c->planes);
  }
}

// Orders the loops as `to` lies in memory.
static void nest_loops(lw_loops *loops, const lw_tensor *from, const lw_tensor *to) {
  int32_t order[LW_MAX_RANK];
  for (int32_t axis = 0; axis < to->rank; axis++) {
    int32_t at = axis;
    for (; at > 0 && llabs(to->strides[order[at - 1]]) < llabs(to->strides[axis]); at--)
      order[at] = order[at - 1];
    order[at] = axis;
  }
  loops->depth = 0;
  loops->operands = 2;
  for (int32_t i = 0; i < to->rank; i++) {
    const int32_t axis = order[i];
    lw_loops_add(loops,
                 &(lw_loop){(size_t)to->dims[axis], {to->strides[axis], from->strides[axis]}});
  }
}

// The level that runs along `from`'s memory, if the columns cut across it, or -1.
static int32_t transposed_level(const copy *c) {
  if (llabs(c->columns.strides[FROM]) <= 1) return -1;
  for (int32_t level = c->planes.depth - 1; level >= 0; level--) {
    if (c->planes.at[level].strides[FROM] == 1) return level;
  }
  return -1;
}

// Otherwise a few strided columns are better copied one after another.
static bool suits_moves(const copy *c) {
  const bool interleaves = c->rows.strides[FROM] == 1 && c->columns.count <= LW_MAX_INTERLEAVED &&
                           c->rows.strides[TO] == (ptrdiff_t)c->columns.count;
  return c->columns.strides[TO] == 1 && (c->columns.strides[FROM] == 1 || interleaves ||
                                         c->columns.count * c->size > SHORT_RUN_BYTES);
}

// Rounds down, so that no block is smaller than asked unless the whole is.
static size_t count_blocks(size_t count, size_t block) {
  return LW_MAX(1, count / LW_MAX(1, block));
}

void lw_copy_run(const lw_env *env, const lw_tensor *from, const lw_tensor *to) {
  const size_t count = lw_tensor_count(to), size = lw_dtype_size(to->dtype);
  if (count == 0) return;
  copy c;
  c.from = from->data;
  c.to = to->data;
  c.size = (ptrdiff_t)size;
  nest_loops(&c.planes, from, to);
  c.columns = lw_loops_take_inner(&c.planes);
  const int32_t level = transposed_level(&c);
  c.rows = level < 0 ? lw_loops_take_inner(&c.planes) : lw_loops_take(&c.planes, level);

  const size_t shortest = LW_MIN(c.rows.count, c.columns.count) * size;
  c.kernels = level >= 0 && size <= 4 && c.columns.strides[TO] == 1
                  ? lw_transpose_kernels_for(&env->target.cpu)
                  : NULL;
  if (c.kernels && shortest < c.kernels->tile_bytes) c.kernels = NULL;

  c.moves = suits_moves(&c) ? lw_move_kernels_for(&env->target.cpu) : NULL;

  const size_t width =
      (level < 0 ? RUN_BLOCK_BYTES
                 : LW_MAX(TRANSPOSED_BLOCK_BYTES, RUN_BLOCK_BYTES / c.rows.count)) /
      size;
  c.stretch = c.column_blocks = count_blocks(c.columns.count, width);
  // Each thread then transposes the pixels that it has just computed.
  const size_t threads = lw_pool_threads(env->pool);
  if (level >= 0 && c.planes.depth == 0 && c.columns.count > c.rows.count &&
      c.column_blocks >= threads) {
    c.stretch = c.column_blocks / threads;
    c.column_blocks = c.stretch * threads;
  }
  c.row_blocks =
      count_blocks(c.rows.count, RUN_BLOCK_BYTES / size / LW_MIN(width, c.columns.count));
  const size_t blocks = lw_loops_count(&c.planes) * c.row_blocks * c.column_blocks;
  const bool by_vectors = c.kernels || llabs(c.columns.strides[FROM]) <= 1;
  lw_parallel_ranges_exact(env->pool, blocks, by_vectors ? count * size / 8 : count, copy_blocks,
                           &c);
}
