// 3 by 3 convolution by Winograd's method. The weights are those of the implicit GEMM, and are
// transformed piece by piece inside the cache: stored that way they would be four to eight times
// the size, and fetching them would cost more than the transform does.
//
// The transforms spread the rounding error of a tile's largest values, or an infinity or a NaN,
// over the whole tile. So each row of a tile is checked, and done again directly if that could
// show.
#include "simd/conv/winograd.h"
#include "base/assert.h"
#include "base/winograd_cost.h"
#include "simd/conv/winograd_shared.h"

enum {
  SIDE = LW_WINOGRAD_INPUT,
  OUTPUT = LW_WINOGRAD_OUTPUT,
  POINTS = LW_WINOGRAD_POINTS,
  MAX_BLOCK_TILES = 96,
  LEAST_BLOCK_TILES = 8, // each block transforms the weights, which only idle threads should repeat
  BLOCK_DEPTH = 64,      // the channels whose transformed weights the first-level cache holds
  TASKS_PER_THREAD = 4,
  LINE_FLOATS = 16,
};
_Static_assert(OUTPUT == (int)LW_TILE_SIDE, "the kernels make tiles of another size");

typedef struct plan {
  const lw_convolution *conv;
  const lw_gemm_kernel *gemm;
  const lw_winograd_kernels *kernels;
  size_t all_tiles;
  size_t round_tiles; // whose transformed input is held at once
  size_t block_tiles, block_depth, block_columns, column_blocks;
  // The transformed input is [block of channels][point][tile][channel], the order it is read in.
  size_t point_stride, input_floats;
  size_t acc_stride; // from one point to the next
  size_t thread_floats;
  // The round at hand.
  size_t first, count;
  float *input, *scratch;
} plan;

static bool applies(const lw_convolution *conv) {
  return lw_conv_is_plain_3x3(conv) && lw_winograd_may_run(conv);
}

static double cost(const lw_convolution *conv) {
  return lw_winograd_cost(conv->images, (size_t)conv->axes[1].output, (size_t)conv->axes[2].output,
                          (double)conv->channels, (double)conv->weights.n);
}

static void make_plan(const lw_convolution *conv, plan *p) {
  *p = (plan){.conv = conv,
              .gemm = lw_float_kernels_for(conv->cpu),
              .kernels = lw_winograd_kernels_for(conv->cpu),
              .all_tiles = lw_tile_count(conv)};
  const size_t width = p->gemm->nr;
  const size_t columns = conv->weights.n;
  p->block_depth = lw_even_piece(conv->channels, BLOCK_DEPTH, LINE_FLOATS);
  // The accumulators of a block take up to half of the second-level cache.
  const size_t room = conv->cpu->l2_bytes / 2 / (POINTS * sizeof(float));
  const size_t threads = lw_pool_threads(conv->pool);
  const size_t wide_tasks =
      lw_divide_up(columns, 2 * width) * lw_divide_up(p->all_tiles, MAX_BLOCK_TILES);
  const size_t panels =
      p->all_tiles > 24 && room >= 2 * width * 48 && wide_tasks >= threads ? 2 : 1;
  p->block_columns = lw_even_piece(columns, panels * width, width);
  p->column_blocks = lw_divide_up(columns, p->block_columns);
  const size_t share = lw_divide_up(p->all_tiles, lw_divide_up(threads, p->column_blocks));
  const size_t block = LW_MIN(LW_MIN(LW_MAX(room / p->block_columns, 24), MAX_BLOCK_TILES),
                              LW_MAX(share, LEAST_BLOCK_TILES));
  const size_t blocks = lw_divide_up(2 * threads, p->column_blocks);
  p->round_tiles = lw_even_piece(p->all_tiles, blocks * block, 1);
  p->block_tiles = lw_even_piece(p->round_tiles, block, 1);
  p->point_stride = lw_odd_lines(p->round_tiles * p->block_depth);
  p->input_floats = lw_divide_up(conv->channels, p->block_depth) * POINTS * p->point_stride;
  p->acc_stride = lw_odd_lines(p->block_tiles * p->block_columns);
  p->thread_floats = POINTS * p->acc_stride +
                     (SIDE * p->block_depth + OUTPUT * OUTPUT) * p->block_columns +
                     lw_round_up(3 * SIDE * conv->channels, LINE_FLOATS) +
                     lw_scratch_gap(lw_pool_threads(conv->pool)) / sizeof(float);
}

static void transform_tile(const plan *p, size_t tile) {
  const lw_convolution *conv = p->conv;
  const lw_conv_axis *down = &conv->axes[1], *across = &conv->axes[2];
  const ptrdiff_t size = (ptrdiff_t)lw_dtype_size(conv->dtype);
  const lw_tile_place at = lw_place_of_tile(p->conv, p->first + tile);
  const void *pixels[POINTS] = {0};
  for (ptrdiff_t i = 0, y = at.y - down->before; i < SIDE; i++, y++) {
    if (y < 0 || y >= down->input) continue;
    const ptrdiff_t row = at.image * conv->image_stride + y * down->input_stride;
    for (ptrdiff_t j = 0, x = at.x - across->before; j < SIDE; j++, x++) {
      if (x >= 0 && x < across->input)
        pixels[i * SIDE + j] = (const char *)conv->input + (row + x * across->input_stride) * size;
    }
  }
  float *to = p->input + tile * p->block_depth;
  for (size_t i = 0; i < conv->channels; i += p->block_depth, to += POINTS * p->point_stride) {
    p->kernels->transform_input(pixels, conv->dtype, i, LW_MIN(conv->channels - i, p->block_depth),
                                to, p->point_stride);
  }
}

static void transform_tiles(void *user, size_t thread, size_t begin, size_t end) {
  (void)thread;
  for (; begin < end; begin++) transform_tile(user, begin);
}

// A task's tiles, counted within the round, and its panel of columns.
typedef struct block {
  size_t first, count, column, columns;
  float *acc, *weights, *pixels, *windows;
  ptrdiff_t offsets[MAX_BLOCK_TILES];
} block;

// The GEMM of every point, over `depth` channels from `channel` on.
static void multiply_points(const plan *p, const block *b, size_t channel, size_t depth) {
  const lw_weights *matrix = &p->conv->weights;
  const size_t width = p->gemm->nr, size = lw_dtype_size(matrix->dtype);
  const size_t tap_stride = p->conv->channels * width;
  const char *panel = (const char *)matrix->data + b->column * matrix->k * size;
  const char *taps = panel + channel * width * size;
  const uintptr_t next = channel + depth < p->conv->channels
                             ? (uintptr_t)taps + depth * width * size
                             : (uintptr_t)panel + 9 * p->conv->channels * p->block_columns * size;
  const size_t calls = lw_divide_up(b->count, p->gemm->mr);
  const size_t height = b->count / calls, taller = b->count % calls;
  const ptrdiff_t run = 0;
  lw_gemm_tile job = {.a_runs = &run,
                      .run_count = 1,
                      .run_length = depth,
                      .panel_stride = SIDE * depth * width * sizeof(float),
                      .n = lw_round_up(b->columns, width),
                      .acc_stride = p->block_columns,
                      .prefetch_stride = 9 * tap_stride * size,
                      .k = channel,
                      .prefetch_step = lw_divide_up(width * size, calls)};
  for (size_t point = 0; point < POINTS; point++) {
    for (size_t i = 0; point % SIDE == 0 && i < b->columns; i += width) {
      p->kernels->transform_weights(taps + i * matrix->k * size, matrix->dtype, tap_stride,
                                    depth * width, point / SIDE, b->weights + i * SIDE * depth);
    }
    // Four points share the prefetching of each of the next nine taps.
    if (point % 4 == 0) job.prefetch = next + point / 4 * tap_stride * size;
    job.a = p->input + (channel / p->block_depth * POINTS + point) * p->point_stride;
    job.b = b->weights + point % SIDE * depth * width;
    for (size_t i = 0, tile = 0; i < calls; i++, tile += job.m) {
      job.m = height + (i < taller);
      job.a_rows = b->offsets + tile;
      job.acc = b->acc + point * p->acc_stride + tile * p->block_columns;
      p->gemm->ukernel(&job);
      job.prefetch += depth / LW_PREFETCH_K * job.prefetch_step;
    }
  }
}

// One row of the tile at `at` as an implicit GEMM, for the panel at `column` of the block.
static void redo_row(const plan *p, const block *b, lw_tile_place at, ptrdiff_t row,
                     size_t column) {
  const lw_convolution *conv = p->conv;
  const lw_weights *matrix = &conv->weights;
  const ptrdiff_t channels = (ptrdiff_t)conv->channels;
  ptrdiff_t runs[3], offsets[OUTPUT];
  for (ptrdiff_t i = 0; i < 3; i++) {
    const lw_pixels line = {
        .image = (size_t)at.image,
        .at = {0, at.y + row + i - conv->axes[1].before, at.x - conv->axes[2].before},
        .count = SIDE,
        .channels = conv->channels};
    runs[i] = i * SIDE * channels;
    lw_stage_pixels(conv, &line, b->windows + runs[i], conv->channels);
  }
  for (ptrdiff_t x = 0; x < OUTPUT; x++) offsets[x] = x * channels;
  const char *panel =
      (const char *)matrix->data + (b->column + column) * matrix->k * lw_dtype_size(matrix->dtype);
  p->gemm->ukernel(&(lw_gemm_tile){.a = b->windows,
                                   .a_rows = offsets,
                                   .a_runs = runs,
                                   .m = OUTPUT,
                                   .run_count = 3,
                                   .run_length = 3 * conv->channels,
                                   .b = panel,
                                   .b_dtype = matrix->dtype,
                                   .n = p->gemm->nr,
                                   .acc = b->pixels + row * OUTPUT * p->block_columns + column,
                                   .acc_stride = p->block_columns,
                                   .prefetch = (uintptr_t)panel});
}

static void finish_tile(const plan *p, const block *b, size_t tile) {
  const lw_convolution *conv = p->conv;
  const size_t width = p->block_columns;
  const lw_tile_place at = lw_place_of_tile(p->conv, p->first + b->first + tile);
  const ptrdiff_t height = conv->axes[1].output, length = conv->axes[2].output;
  const ptrdiff_t down = LW_MIN(height - at.y, OUTPUT), across = LW_MIN(length - at.x, OUTPUT);
  for (size_t i = 0; i < b->columns; i += p->gemm->nr) {
    const unsigned doubtful = p->kernels->transform_output(b->acc + tile * width + i, p->acc_stride,
                                                           across, b->pixels + i, width);
    for (ptrdiff_t y = 0; doubtful && y < down; y++)
      if (doubtful >> y & 1) redo_row(p, b, at, y, i);
  }
  ptrdiff_t offsets[OUTPUT * OUTPUT];
  for (ptrdiff_t i = 0; i < OUTPUT * OUTPUT; i++) {
    offsets[i] = ((at.image * height + at.y + i / OUTPUT) * length + at.x + i % OUTPUT) *
                 (ptrdiff_t)conv->weights.n;
  }
  const ptrdiff_t pieces = across == OUTPUT ? 1 : down;
  for (ptrdiff_t y = 0; y < pieces; y++) {
    const lw_accumulators acc = {b->pixels + y * OUTPUT * width,
                                 width,
                                 offsets + y * OUTPUT,
                                 across == OUTPUT ? down * OUTPUT : across,
                                 b->column,
                                 b->columns};
    lw_epilogue_kernels_for(conv->cpu)->finish(&conv->epilogue, &acc);
  }
}

static void output_task(void *user, size_t thread, size_t index) {
  const plan *p = user;
  const size_t width = p->block_columns, channels = p->conv->channels;
  block b;
  b.first = index / p->column_blocks * p->block_tiles;
  b.count = LW_MIN(p->count - b.first, p->block_tiles);
  b.column = index % p->column_blocks * width;
  b.columns = LW_MIN(p->conv->weights.n - b.column, width);
  b.acc = p->scratch + thread * p->thread_floats;
  b.weights = b.acc + POINTS * p->acc_stride;
  b.pixels = b.weights + SIDE * p->block_depth * width;
  b.windows = b.pixels + OUTPUT * OUTPUT * width;
  for (size_t i = 0; i < b.count; i++) b.offsets[i] = (ptrdiff_t)((b.first + i) * p->block_depth);
  for (size_t channel = 0; channel < channels; channel += p->block_depth)
    multiply_points(p, &b, channel, LW_MIN(channels - channel, p->block_depth));
  for (size_t tile = 0; tile < b.count; tile++) finish_tile(p, &b, tile);
}

static size_t scratch_bytes(const lw_convolution *conv) {
  plan p;
  make_plan(conv, &p);
  return p.input_floats * sizeof(float) +
         lw_scratch_of_all(lw_pool_threads(conv->pool), p.thread_floats * sizeof(float));
}

static void run(const lw_convolution *conv, void *scratch) {
  LW_ASSERT(lw_conv_is_valid(conv) && lw_conv_is_plain_3x3(conv));
  plan p;
  make_plan(conv, &p);
  p.input = scratch;
  p.scratch = p.input + p.input_floats;
  for (; p.first < p.all_tiles; p.first += p.count) {
    p.count = LW_MIN(p.all_tiles - p.first, p.round_tiles);
    const size_t tasks = LW_MIN(p.count, TASKS_PER_THREAD * lw_pool_threads(conv->pool));
    lw_parallel_split(conv->pool, p.count, tasks, transform_tiles, &p, true);
    lw_parallel(conv->pool, lw_divide_up(p.count, p.block_tiles) * p.column_blocks, output_task,
                &p);
  }
}

const lw_conv_method lw_conv_winograd = {
    "winograd", applies, cost, scratch_bytes, run, lw_winograd_suits_weights, true};
