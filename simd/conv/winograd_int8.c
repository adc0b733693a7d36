// Static int8 3 by 3 convolution by Winograd's method, from the implicit GEMM's panels. A task is
// one panel for one block of tiles. Each thread transforms the input of the blocks that it meets,
// so that none waits for another, or reads from another's cache.
#include "simd/conv/winograd_int8.h"

#include "base/assert.h"
#include "simd/conv/winograd_shared.h"

enum {
  TILE = LW_INT8_TILE,
  PATCH = LW_INT8_PATCH,
  POINTS = LW_INT8_POINTS,
  PIXELS = TILE * TILE,
  SLAB = LW_INT8_SLAB,
  LINE = 64,
  LEAST_TILES = 24, // in a block, to repay transforming the weights again
  MOST_TILES = 60,
};
_Static_assert(TILE == (int)LW_TILE_SIDE, "the kernels make tiles of another size");

static bool applies(const lw_convolution *conv) {
  if (conv->quant.kind == LW_QUANT_DYNAMIC) return false;
  if (lw_conv_staged_dtype(conv) != LW_I8 || !lw_conv_is_plain_3x3(conv) ||
      conv->channels % LW_QUAD || !lw_winograd_int8_tier(conv->cpu))
    return false;
  return !lw_gemm_tier(LW_GEMM_static_matrix, conv->cpu);
}

// A product of words takes twice as long as one of bytes.
static double cost(const lw_convolution *conv) {
  const double tiles = (double)lw_tile_count(conv);
  const double channels = (double)conv->channels, columns = (double)conv->weights.n;
  return (2 * POINTS * tiles + 200) * channels * columns +
         tiles * (500 * (double)lw_round_up(conv->channels, 32) + 800 * columns);
}

typedef struct plan {
  const lw_convolution *conv;
  const lw_winograd_int8_kernels *kernels;
  size_t tiles, blocks, slabs;
  size_t input_stride, product_stride; // from one point to the next, in elements
  // The scratch has a pixel of padding, and then these for each thread, after its `held`.
  size_t padding_bytes, input_bytes, product_bytes, sum_bytes, thread_bytes;
  char *scratch;
} plan;

static plan plan_of(const lw_convolution *conv) {
  plan p = {.conv = conv,
            .kernels = lw_winograd_int8_kernels_for(conv->cpu),
            .tiles = lw_tile_count(conv),
            .slabs = lw_divide_up(conv->channels, SLAB),
            .padding_bytes = lw_round_up(conv->channels, LINE)};
  const size_t input_row = SLAB * sizeof(int16_t), product_row = conv->weights.nr * sizeof(int32_t);
  const size_t fit = conv->cpu->l2_bytes / 2 / (POINTS * (p.slabs * input_row + product_row));
  const size_t threads = lw_pool_threads(conv->pool);
  p.blocks = lw_divide_up(p.tiles, LW_MIN(LW_MAX(fit, LEAST_TILES), MOST_TILES));
  // Whole blocks for each thread if there are that many, and otherwise at least a task each.
  p.blocks = p.blocks >= threads ? lw_round_up(p.blocks, threads)
                                 : LW_MAX(p.blocks, lw_divide_up(threads, conv->weights.panels));
  p.blocks = LW_MIN(p.blocks, p.tiles);
  const size_t tiles = lw_divide_up(p.tiles, p.blocks);
  p.input_stride = 2 * lw_odd_lines(tiles * SLAB / 2);
  p.product_stride = lw_odd_lines(tiles * conv->weights.nr);
  p.input_bytes = p.slabs * POINTS * p.input_stride * sizeof(int16_t);
  p.product_bytes = POINTS * p.product_stride * sizeof(int32_t);
  p.sum_bytes = p.slabs > LW_EXACT_SLABS ? tiles * PIXELS * product_row : 0;
  p.thread_bytes = LINE + p.input_bytes + p.product_bytes + p.sum_bytes +
                   lw_scratch_gap(lw_pool_threads(conv->pool));
  return p;
}

// The block whose transformed input a thread has.
static size_t *held_by(const plan *p, size_t thread) {
  return (size_t *)(p->scratch + p->padding_bytes + thread * p->thread_bytes);
}

static void move_on(const plan *p, lw_tile_place *at) {
  if ((at->x += TILE) < p->conv->axes[2].output) return;
  at->x = 0;
  if ((at->y += TILE) < p->conv->axes[1].output) return;
  at->y = 0;
  at->image++;
}

typedef struct task {
  lw_tile_place first;
  size_t tiles, column;
  int16_t *input;
  int32_t *products, *sums;
} task;

static void transform_block(const plan *p, const task *t) {
  const lw_convolution *conv = p->conv;
  const lw_conv_axis *down = &conv->axes[1], *across = &conv->axes[2];
  const ptrdiff_t row_stride = down->input_stride, stride = across->input_stride;
  const size_t height = (size_t)down->input, width = (size_t)across->input;
  const int8_t *input = conv->input, *padding = (const int8_t *)p->scratch;
  lw_tile_place at = t->first;
  for (size_t tile = 0; tile < t->tiles; tile++, move_on(p, &at)) {
    const int8_t *pixels[POINTS];
    const ptrdiff_t left = at.x - across->before;
    for (ptrdiff_t i = 0, y = at.y - down->before; i < PATCH; i++, y++) {
      const ptrdiff_t first = at.image * conv->image_stride + y * row_stride + left * stride;
      const size_t inside = (size_t)y < height ? width : 0;
#pragma GCC unroll 6
      for (ptrdiff_t j = 0; j < PATCH; j++)
        pixels[i * PATCH + j] =
            (size_t)(left + j) < inside ? input + (first + j * stride) : padding;
    }
    int16_t *to = t->input + tile * SLAB;
    for (size_t i = 0; i < conv->channels; i += SLAB, to += POINTS * p->input_stride)
      p->kernels->transform_input(pixels, i, LW_MIN(conv->channels - i, SLAB), to, p->input_stride);
  }
}

static void finish_tile(const plan *p, const task *t, lw_tile_place at, lw_int8_sums *sums) {
  const lw_convolution *conv = p->conv;
  const ptrdiff_t height = conv->axes[1].output, width = conv->axes[2].output;
  const ptrdiff_t n = (ptrdiff_t)conv->weights.n, across = LW_MIN(width - at.x, TILE);
  _Alignas(LINE) float results[PIXELS * LW_MAX_NR];
  sums->results = results;
  sums->across = (size_t)across;
  p->kernels->transform_output(sums);
  ptrdiff_t offsets[PIXELS];
  lw_accumulators acc = {.acc = results,
                         .stride = conv->weights.nr,
                         .offsets = offsets,
                         .column = t->column,
                         .columns = LW_MIN(conv->weights.n - t->column, conv->weights.nr)};
  for (ptrdiff_t y = at.y; y < LW_MIN(at.y + TILE, height); y++) {
    for (ptrdiff_t x = at.x; x < at.x + across; x++)
      offsets[acc.rows++] = ((at.image * height + y) * width + x) * n;
  }
  lw_epilogue_kernels_for(conv->cpu)->finish(&conv->epilogue, &acc);
}

// Turns the products into sums, from `starts` on or else from the earlier sums.
static void add_up(const plan *p, const task *t, const int32_t *starts, bool is_last) {
  const size_t nr = p->conv->weights.nr;
  lw_tile_place at = t->first;
  for (size_t tile = 0; tile < t->tiles; tile++, move_on(p, &at)) {
    int32_t *own = t->sums + (p->sum_bytes ? tile * PIXELS * nr : 0);
    lw_int8_sums sums = {.products = t->products + tile * nr,
                         .product_stride = p->product_stride,
                         .starts = starts ? starts : own,
                         .start_stride = starts ? 0 : nr,
                         .sums = own};
    if (is_last)
      finish_tile(p, t, at, &sums);
    else
      p->kernels->transform_output(&sums);
  }
}

static void multiply_panel(const plan *p, const task *t) {
  const lw_convolution *conv = p->conv;
  const lw_weights *b = &conv->weights;
  const float *column_sums =
      (const float *)((const char *)b->data + t->column / b->nr * b->panel_bytes);
  int32_t starts[LW_MAX_NR];
  for (size_t i = 0; i < b->nr; i++) starts[i] = -conv->quant.zero * (int32_t)column_sums[i];
  const uint8_t *taps = lw_panel_group(b, column_sums, 0) + b->header_bytes;
  for (size_t i = 0; i < p->slabs; i++) {
    const bool is_last = i + 1 == p->slabs;
    p->kernels->multiply(&(lw_int8_slab){
        .tiles = t->tiles,
        .channels = LW_MIN(conv->channels - i * SLAB, SLAB),
        .input = t->input + i * POINTS * p->input_stride,
        .taps = taps + i * SLAB * b->nr,
        .next_taps = (uintptr_t)taps + (is_last ? b->panel_bytes : (i + 1) * SLAB * b->nr),
        .products = t->products,
        .adds = i % LW_EXACT_SLABS,
        .input_stride = p->input_stride,
        .tap_stride = conv->channels * b->nr,
        .product_stride = p->product_stride});
    if (is_last || (i + 1) % LW_EXACT_SLABS == 0)
      add_up(p, t, i < LW_EXACT_SLABS ? starts : NULL, is_last);
  }
}

static void run_task(void *user, size_t thread, size_t index) {
  const plan *p = user;
  const lw_weights *b = &p->conv->weights;
  const size_t block = index / b->panels, first = lw_task_begin(p->tiles, p->blocks, block);
  size_t *held = held_by(p, thread);
  char *own = (char *)held + LINE;
  const task t = {.first = lw_place_of_tile(p->conv, first),
                  .tiles = lw_task_begin(p->tiles, p->blocks, block + 1) - first,
                  .column = index % b->panels * b->nr,
                  .input = (int16_t *)own,
                  .products = (int32_t *)(own + p->input_bytes),
                  .sums = (int32_t *)(own + p->input_bytes + p->product_bytes)};
  if (*held != block) transform_block(p, &t);
  *held = block;
  multiply_panel(p, &t);
}

static size_t scratch_bytes(const lw_convolution *conv) {
  const plan p = plan_of(conv);
  return p.padding_bytes + lw_scratch_of_all(lw_pool_threads(conv->pool), p.thread_bytes);
}

static void run(const lw_convolution *conv, void *scratch) {
  LW_ASSERT(lw_conv_is_valid(conv) && applies(conv) && conv->weights.groups == 1);
  plan p = plan_of(conv);
  p.scratch = memset(scratch, conv->quant.zero, p.padding_bytes);
  for (size_t i = 0; i < lw_pool_threads(conv->pool); i++) *held_by(&p, i) = SIZE_MAX;
  lw_parallel(conv->pool, p.blocks * conv->weights.panels, run_task, &p);
}

const lw_conv_method lw_conv_winograd_int8 = {.name = "winograd",
                                              .applies = applies,
                                              .cost = cost,
                                              .scratch_bytes = scratch_bytes,
                                              .run = run};
