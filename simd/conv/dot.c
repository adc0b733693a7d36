// Convolution with so few columns that they would leave most lanes of the GEMM's tile empty, as in
// the last layer of a vocoder or a U-Net. Each result is a dot product across the channels.
#include "simd/conv/dot.h"

#include "base/assert.h"
#include "simd/conv/conv.h"

enum { BLOCK = 64, LANES = LW_DOT_LANES }; // the first in pixels

// The scratch holds the weights as [tap][column][channel], a pixel of zeros, and each thread's
// sums.
typedef struct plan {
  const lw_convolution *conv;
  size_t pixels, taps, stride, weight_floats, thread_floats;
  float *scratch;
} plan;

static plan plan_of(const lw_convolution *conv) {
  plan p = {.conv = conv,
            .pixels = conv->images,
            .taps = conv->weights.k / conv->channels,
            .stride = lw_round_up(conv->channels, LANES),
            .thread_floats = BLOCK * conv->weights.n * LANES +
                             lw_scratch_gap(lw_pool_threads(conv->pool)) / sizeof(float)};
  for (int i = 0; i < LW_MAX_SPATIAL; i++) p.pixels *= (size_t)conv->axes[i].output;
  p.weight_floats = (p.taps * conv->weights.n + 1) * p.stride;
  return p;
}

static void unpack_weights(const plan *p) {
  const lw_weights *w = &p->conv->weights;
  const size_t channels = p->conv->channels;
  memset(p->scratch, 0, p->weight_floats * sizeof(float));
  for (size_t i = 0; i < p->taps * w->n; i++) {
    const float *from = (const float *)w->data + i / w->n * channels * w->nr + i % w->n;
    for (size_t c = 0; c < channels; c++) p->scratch[i * p->stride + c] = from[c * w->nr];
  }
}

static void run_blocks(void *user, size_t thread, size_t begin, size_t end) {
  const plan *p = user;
  const lw_convolution *conv = p->conv;
  const lw_dot_kernels *kernels = lw_dot_kernels_for(conv->cpu);
  const float *rows[BLOCK];
  ptrdiff_t offsets[BLOCK];
  lw_dot_tile tile = {.rows = rows,
                      .zeros = p->scratch + p->weight_floats - p->stride,
                      .n = conv->weights.n,
                      .channels = conv->channels,
                      .column_stride = p->stride,
                      .sums = p->scratch + p->weight_floats + thread * p->thread_floats};
  for (size_t first = begin * BLOCK; first < end * BLOCK; first += BLOCK) {
    tile.m = LW_MIN(p->pixels - first, BLOCK);
    for (size_t tap = 0; tap < p->taps; tap++) {
      lw_find_rows(conv, first, tile.m, tap, rows);
      tile.weights = p->scratch + tap * tile.n * p->stride;
      tile.adds = tap > 0;
      kernels->multiply(&tile);
    }
    kernels->reduce(tile.sums, tile.m * tile.n);
    for (size_t i = 0; i < tile.m; i++) offsets[i] = (ptrdiff_t)((first + i) * tile.n);
    const lw_accumulators acc = {tile.sums, tile.n, offsets, tile.m, 0, tile.n};
    lw_epilogue_kernels_for(conv->cpu)->finish(&conv->epilogue, &acc);
  }
}

static bool applies(const lw_convolution *conv) {
  return lw_conv_is_plain_f32(conv) && conv->weights.n <= LW_DOT_COLUMNS;
}

// Beside the implicit GEMM, which takes as long as it would for LANES columns.
static double cost(const lw_convolution *conv) {
  const double n = (double)conv->weights.n, k = (double)conv->weights.k;
  const double products = lw_conv_products(conv), pixels = products / (n * k);
  const double each_tap = (n + 1) * (double)lw_round_up(conv->channels, LANES) + 80;
  const double each_pixel = k / (double)conv->channels * each_tap + (150 + 64 * k / pixels) * n;
  return products * each_pixel / (LANES * k);
}

static size_t scratch_bytes(const lw_convolution *conv) {
  const plan p = plan_of(conv);
  return p.weight_floats * sizeof(float) +
         lw_scratch_of_all(lw_pool_threads(conv->pool), p.thread_floats * sizeof(float));
}

static void run(const lw_convolution *conv, void *scratch) {
  LW_ASSERT(lw_conv_is_valid(conv) && applies(conv));
  plan p = plan_of(conv);
  p.scratch = scratch;
  unpack_weights(&p);
  lw_parallel_ranges(conv->pool, lw_divide_up(p.pixels, BLOCK), p.pixels * p.weight_floats / 8,
                     run_blocks, &p);
}

const lw_conv_method lw_conv_dot = {
    .name = "dot", .applies = applies, .cost = cost, .scratch_bytes = scratch_bytes, .run = run};
