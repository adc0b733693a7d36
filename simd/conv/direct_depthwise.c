// Depthwise convolution that reads the input where it lies. A window slides along the last axis, so
// that each load serves all the outputs that it reaches.
#include "base/assert.h"
#include "simd/conv/conv.h"
#include "simd/conv/depthwise.h"

enum {
  MAX_BLOCK_COLUMNS = 128,
  MAX_LINES = 49,
  CHUNK_PIXELS = 4 * LW_DIRECT_PIXELS, // between one epilogue and the next
  LEAST_TASK = 1 << 16,
  TASKS_PER_THREAD = 4,
};

bool lw_suits_direct_depthwise(const lw_convolution *conv) {
  const lw_conv_axis *axes = conv->axes, *last = &axes[LW_MAX_SPATIAL - 1];
  return !conv->transposed && conv->weights.kernel && conv->groups == conv->channels &&
         conv->weights.n == conv->groups && axes[0].taps * axes[1].taps <= MAX_LINES &&
         last->dilation == 1 && last->stride <= 2 &&
         (last->taps == 3 || last->taps == 5 || last->taps == 7);
}

// An item is one chunk of a row of outputs, in one block of columns.
typedef struct plan {
  const lw_convolution *conv;
  size_t block_columns, blocks, chunks, items, tasks;
  float *scratch;
} plan;

static plan plan_of(const lw_convolution *conv) {
  const lw_conv_axis *axes = conv->axes;
  const size_t width = lw_float_kernels_for(conv->cpu)->nr;
  const size_t rows = conv->images * (size_t)(axes[0].output * axes[1].output);
  plan p = {.conv = conv,
            .block_columns = lw_even_piece(conv->channels, MAX_BLOCK_COLUMNS, width),
            .chunks = lw_divide_up(axes[2].output, CHUNK_PIXELS)};
  p.blocks = lw_divide_up(conv->channels, p.block_columns);
  p.items = rows * p.blocks * p.chunks;
  const double work = (double)rows * (double)axes[2].output * (double)conv->channels *
                      (double)(conv->weights.k + 8);
  const size_t threads = lw_pool_threads(conv->pool);
  const size_t most = LW_MIN(p.items, threads > 1 ? threads * TASKS_PER_THREAD : 1);
  p.tasks = (size_t)LW_MIN(work / LEAST_TASK + 1, (double)most);
  return p;
}

// Lists the input's lines under the outputs at (z, y), leaving out those in the padding.
static size_t list_lines(const lw_convolution *conv, ptrdiff_t z, ptrdiff_t y, lw_line *lines) {
  const lw_conv_axis *axes = conv->axes;
  size_t count = 0;
  for (ptrdiff_t i = 0; i < axes[0].taps; i++) {
    const ptrdiff_t plane = z * axes[0].stride - axes[0].before + i * axes[0].dilation;
    for (ptrdiff_t j = 0; plane >= 0 && plane < axes[0].input && j < axes[1].taps; j++) {
      const ptrdiff_t row = y * axes[1].stride - axes[1].before + j * axes[1].dilation;
      if (row < 0 || row >= axes[1].input) continue;
      lines[count++] = (lw_line){plane * axes[0].input_stride + row * axes[1].input_stride,
                                 (size_t)((i * axes[1].taps + j) * axes[2].taps)};
    }
  }
  return count;
}

static void run_item(const plan *p, size_t item, float *acc) {
  const lw_convolution *conv = p->conv;
  const lw_conv_axis *axes = conv->axes;
  const size_t x = item % p->chunks * CHUNK_PIXELS, rows = axes[0].output * axes[1].output;
  item /= p->chunks;
  const size_t row = item % rows, column = item / rows % p->blocks * p->block_columns;
  const size_t image = item / rows / p->blocks, size = lw_dtype_size(conv->dtype);
  const ptrdiff_t first = (ptrdiff_t)image * conv->image_stride + (ptrdiff_t)column;
  const lw_weights *weights = &conv->weights;
  lw_line lines[MAX_LINES];
  const lw_direct_depthwise job = {
      .input = (const char *)conv->input + first * (ptrdiff_t)size,
      .panels = (const char *)weights->data + column * weights->k * size,
      .dtype = conv->dtype,
      .lines = lines,
      .line_count =
          list_lines(conv, (ptrdiff_t)row / axes[1].output, (ptrdiff_t)row % axes[1].output, lines),
      .depth = weights->k,
      .taps = (int)axes[2].taps,
      .stride = (int)axes[2].stride,
      .first = (ptrdiff_t)x * axes[2].stride - axes[2].before,
      .length = axes[2].input,
      .pixel_stride = axes[2].input_stride,
      .pixels = LW_MIN(axes[2].output - x, CHUNK_PIXELS),
      .columns = LW_MIN(conv->channels - column, p->block_columns),
      .acc = acc,
      .acc_stride = p->block_columns};
  lw_depthwise_kernels_for(conv->cpu)->direct(&job);

  ptrdiff_t outputs[CHUNK_PIXELS];
  for (size_t i = 0; i < job.pixels; i++)
    outputs[i] = (ptrdiff_t)(((image * rows + row) * axes[2].output + x + i) * conv->channels);
  lw_epilogue_kernels_for(conv->cpu)->finish(
      &conv->epilogue,
      &(lw_accumulators){acc, job.acc_stride, outputs, job.pixels, column, job.columns});
}

static void run_task(void *user, size_t thread, size_t task) {
  const plan *p = user;
  const size_t end = lw_task_begin(p->items, p->tasks, task + 1);
  for (size_t item = lw_task_begin(p->items, p->tasks, task); item < end; item++)
    run_item(p, item, p->scratch + thread * CHUNK_PIXELS * p->block_columns);
}

static size_t scratch_bytes(const lw_convolution *conv) {
  return lw_pool_threads(conv->pool) * CHUNK_PIXELS * plan_of(conv).block_columns * sizeof(float);
}

static void run(const lw_convolution *conv, void *scratch) {
  LW_ASSERT(lw_conv_is_valid(conv) && lw_conv_staged_dtype(conv) == LW_F32 &&
            lw_suits_direct_depthwise(conv));
  plan p = plan_of(conv);
  p.scratch = scratch;
  lw_parallel(conv->pool, p.tasks, run_task, &p);
}

static bool applies(const lw_convolution *conv) {
  return lw_conv_depthwise.applies(conv) && lw_suits_direct_depthwise(conv);
}

static double cost(const lw_convolution *conv) { return 2 * lw_conv_products(conv); }

const lw_conv_method lw_conv_direct_depthwise = {"direct", applies, cost, scratch_bytes,
                                                 run,      NULL,    false};
