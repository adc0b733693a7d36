// Convolution that skips the zeros of its input, of which a ReLU leaves half or more, and the
// padding too. It reads the input where it lies, and the implicit GEMM's weights.
#include "simd/conv/sparse.h"

#include "base/assert.h"
#include "simd/conv/conv.h"

enum {
  PANELS = LW_SPARSE_PANELS,
  MAX_BLOCK_ROWS = 256,
  LEAST_BLOCK_ROWS = 32, // fewer would not repay bringing the weights into the first-level cache
  LEAST_SPARE_ROWS = 12, // for a thread that would otherwise be idle
  FINISHED_ROWS = 8,
  SAMPLED_PIXELS = 16,
  LINE = 64,
};

// The share of the input that may be nonzero. Above it little is gained, and time is lost if
// another thread shares the first-level cache.
static const double most_density = 0.625;

// An item of work is a block of output pixels, by up to PANELS panels.
typedef struct plan {
  const lw_convolution *conv;
  const lw_sparse_kernels *kernels;
  size_t pixels, row_blocks, column_blocks, depth, width, thread_floats;
  float *scratch;
} plan;

static plan plan_of(const lw_convolution *conv) {
  const size_t threads = lw_pool_threads(conv->pool);
  plan p = {.conv = conv,
            .kernels = lw_sparse_kernels_for(conv->cpu),
            .pixels = conv->images,
            .column_blocks = lw_divide_up(conv->weights.panels, PANELS),
            .width = PANELS * conv->weights.nr};
  for (int i = 0; i < LW_MAX_SPATIAL; i++) p.pixels *= (size_t)conv->axes[i].output;
  // A piece of the weights takes up to three quarters of the first-level cache.
  const bool fits = LW_SPARSE_DEPTH * p.width * sizeof(float) <= conv->cpu->l1_bytes * 3 / 4;
  p.depth = lw_even_piece(conv->channels, fits ? LW_SPARSE_DEPTH : LW_SPARSE_DEPTH / 2, 16);
  p.row_blocks = lw_divide_up(p.pixels, MAX_BLOCK_ROWS);
  while (p.row_blocks * p.column_blocks % threads && p.row_blocks * p.column_blocks < 8 * threads &&
         p.pixels / (p.row_blocks + 1) >= LEAST_BLOCK_ROWS)
    p.row_blocks++;
  p.row_blocks =
      LW_MAX(p.row_blocks, LW_MIN(threads / p.column_blocks, p.pixels / LEAST_SPARE_ROWS));
  p.thread_floats =
      lw_divide_up(p.pixels, p.row_blocks) * p.width + lw_scratch_gap(threads) / sizeof(float);
  return p;
}

// The last piece of K, a few rows at a time, so that the epilogue finds them in the cache.
static void finish_rows(const plan *p, lw_sparse_tile tile, size_t first, size_t column) {
  const lw_epilogue *epilogue = &p->conv->epilogue;
  const size_t n = p->conv->weights.n, count = tile.m;
  const void *operand = epilogue->combine ? epilogue->operand : epilogue->output;
  tile.target_stride = n;
  for (size_t row = 0; row < count; row += tile.m, tile.rows += tile.m) {
    ptrdiff_t offsets[FINISHED_ROWS];
    tile.m = LW_MIN(count - row, FINISHED_ROWS);
    for (size_t i = 0; i < tile.m; i++) offsets[i] = (ptrdiff_t)((first + row + i) * n);
    const size_t ahead = ((first + row + FINISHED_ROWS) * n + column) * sizeof(float);
    tile.targets[0] = (uintptr_t)epilogue->output + ahead;
    tile.targets[1] = (uintptr_t)operand + ahead;
    p->kernels->multiply(&tile);
    lw_epilogue_kernels_for(p->conv->cpu)
        ->finish(epilogue, &(lw_accumulators){tile.acc, p->width, offsets, tile.m, column,
                                              LW_MIN(n - column, p->width)});
    tile.prefetch += tile.m * tile.prefetch_lines * LINE;
    if (tile.adds) tile.acc += tile.m * p->width;
  }
}

static void run_item(void *user, size_t thread, size_t item) {
  const plan *p = user;
  const lw_convolution *conv = p->conv;
  const lw_weights *w = &conv->weights;
  const size_t block = item / p->column_blocks, panel = item % p->column_blocks * PANELS;
  const size_t first = lw_task_begin(p->pixels, p->row_blocks, block);
  const float *rows[MAX_BLOCK_ROWS + LW_SPARSE_LEAD];
  lw_sparse_tile tile = {.rows = rows,
                         .m = lw_task_begin(p->pixels, p->row_blocks, block + 1) - first,
                         .panels = LW_MIN(w->panels - panel, PANELS),
                         .panel_stride = w->panel_bytes / sizeof(float),
                         .acc = p->scratch + thread * p->thread_floats};
  tile.prefetch_lines = lw_divide_up(p->depth * w->nr * sizeof(float) / LINE, tile.m);
  const float *panels = (const float *)w->data + panel * tile.panel_stride;
  for (size_t k = 0; k < w->k; k += tile.depth) {
    tile.channel = k % conv->channels;
    if (tile.channel == 0) {
      lw_find_rows(conv, first, tile.m, k / conv->channels, rows);
      for (size_t i = 0; i < LW_SPARSE_LEAD; i++) rows[tile.m + i] = rows[i % tile.m];
    }
    tile.depth = LW_MIN(conv->channels - tile.channel, p->depth);
    tile.b = panels + k * w->nr;
    tile.adds = k > 0;
    if (k + tile.depth < w->k) {
      tile.prefetch = (uintptr_t)(tile.b + tile.depth * w->nr);
      p->kernels->multiply(&tile);
    } else {
      tile.prefetch = panel + PANELS < w->panels ? (uintptr_t)panels + PANELS * w->panel_bytes
                                                 : (uintptr_t)w->data;
      finish_rows(p, tile, first, panel * w->nr);
    }
  }
}

// By the middle tap of a few pixels. An odd multiplier spreads them over the rows and the columns.
static bool is_sparse(const plan *p) {
  const lw_convolution *conv = p->conv;
  size_t nonzero = 0, seen = 0;
  for (size_t i = 1; i <= SAMPLED_PIXELS; i++) {
    const float *row;
    lw_find_rows(conv, i * 2654435761U % p->pixels, 1, conv->weights.k / conv->channels / 2, &row);
    if (!row) continue;
    nonzero += p->kernels->count_nonzero(row, conv->channels);
    seen += conv->channels;
  }
  return (double)nonzero <= most_density * (double)seen;
}

static size_t scratch_bytes(const lw_convolution *conv) {
  const size_t own =
      lw_scratch_of_all(lw_pool_threads(conv->pool), plan_of(conv).thread_floats * sizeof(float));
  const size_t dense = lw_conv_igemm.scratch_bytes(conv);
  return LW_MAX(own, dense);
}

static void run(const lw_convolution *conv, void *scratch) {
  LW_ASSERT(lw_conv_is_valid(conv) && lw_conv_is_plain_f32(conv));
  plan p = plan_of(conv);
  p.scratch = scratch;
  if (is_sparse(&p))
    lw_parallel(conv->pool, p.row_blocks * p.column_blocks, run_item, &p);
  else
    lw_conv_igemm.run(conv, scratch);
}

// Each product loads its own weight, which needs a CPU with as many loads as multipliers.
static bool applies(const lw_convolution *conv) {
  return conv->rectified && lw_conv_is_plain_f32(conv) && lw_cpu_uses(conv->cpu, LW_CPU_AVX2);
}

// For an input of which half is zero. A narrow block takes as long as a whole one.
static double cost(const lw_convolution *conv) {
  const size_t width = lw_cpu_uses(conv->cpu, LW_CPU_AVX512) ? 128 : 64;
  double share = (0.6 + 8 / (double)LW_MIN(conv->channels, LW_SPARSE_DEPTH)) *
                 (double)lw_round_up(conv->weights.n, width) / (double)conv->weights.n;
  for (int i = 0; i < LW_MAX_SPATIAL; i++) {
    const lw_conv_axis *a = &conv->axes[i];
    // Roughly what meets no padding.
    share *=
        1 - LW_MIN((double)LW_MAX(a->before, 0) / 2 / (double)a->output / (double)a->stride, 0.5);
  }
  return share * lw_conv_products(conv);
}

// Zero times infinity is NaN, and so cannot be skipped.
static bool suits_weights(const lw_convolution *conv) {
  const lw_weights *w = &conv->weights;
  return lw_sparse_kernels_for(conv->cpu)->are_finite(w->data,
                                                      w->panels * w->panel_bytes / sizeof(float));
}

const lw_conv_method lw_conv_sparse = {.name = "sparse",
                                       .applies = applies,
                                       .cost = cost,
                                       .scratch_bytes = scratch_bytes,
                                       .run = run,
                                       .suits_weights = suits_weights};
