// Depthwise convolution. A task takes a patch of outputs in a block of channels, and first copies
// the padded input under it to where it will stay in the cache.
#include "simd/convolution.h"

enum {
  CHUNK_STRIPS = 8, // between one epilogue and the next
  LEAST_TASK = 1 << 16,
  TASKS_PER_THREAD = 4,
};

typedef struct plan {
  const lw_convolution *conv;
  const lw_tile_kernels *tiles;
  size_t taps, block_channels;
  ptrdiff_t patch[LW_MAX_SPATIAL];
  size_t thread_bytes;
  char *scratch;
} plan;

static ptrdiff_t reach(const lw_conv_axis *axis, ptrdiff_t outputs) {
  return (outputs - 1) * axis->stride + (axis->taps - 1) * axis->dilation + 1;
}

static size_t staged_floats(const plan *p) {
  size_t count = p->block_channels;
  for (int i = 0; i < LW_MAX_SPATIAL; i++) count *= (size_t)reach(&p->conv->axes[i], p->patch[i]);
  return count;
}

static size_t task_count(const plan *p) {
  size_t count = p->conv->images * lw_divide_up(p->conv->channels, p->block_channels);
  for (int i = 0; i < LW_MAX_SPATIAL; i++)
    count *= lw_divide_up(p->conv->axes[i].output, p->patch[i]);
  return count;
}

// Halves the patch where that adds the least overlap, sparing the rows, which are contiguous.
static bool shrink(plan *p) {
  int best = 0;
  double best_length = 0;
  for (int i = 0; i < LW_MAX_SPATIAL; i++) {
    const double length = (double)(p->patch[i] - 1) / (double)reach(&p->conv->axes[i], 1) /
                          (i == LW_MAX_SPATIAL - 1 ? 8 : 1);
    if (length > best_length) best = i, best_length = length;
  }
  p->patch[best] = (p->patch[best] + 1) / 2;
  return best_length > 0;
}

static size_t sums_floats(const plan *p) {
  return CHUNK_STRIPS * p->tiles->tile_rows * p->block_channels;
}

static plan plan_of(const lw_convolution *conv) {
  plan p = {.conv = conv, .tiles = lw_tile_kernels_for(conv->cpu)};
  p.taps = conv->weights.matrix.depth;
  p.block_channels = lw_even_piece(conv->channels, p.taps <= 9 ? 96 : 48, p.tiles->panel_columns);
  double work = (double)(conv->images * conv->channels) * (double)(p.taps + 8);
  for (int i = 0; i < LW_MAX_SPATIAL; i++) work *= (double)(p.patch[i] = conv->axes[i].output);
  const size_t threads = conv->workers.threads;
  const double wanted = threads > 1 ? LW_MIN(work / LEAST_TASK, threads * TASKS_PER_THREAD) : 1;
  while (staged_floats(&p) * sizeof(float) > conv->cpu->l2_bytes / 4 ||
         (double)task_count(&p) < wanted) {
    if (!shrink(&p)) break;
  }
  const size_t floats = staged_floats(&p) + sums_floats(&p) + p.taps * p.block_channels;
  p.thread_bytes = lw_round_up(floats * sizeof(float) + p.taps * sizeof(ptrdiff_t), 64);
  return p;
}

typedef struct patch {
  size_t image, channel, channels;
  ptrdiff_t begin[LW_MAX_SPATIAL], size[LW_MAX_SPATIAL];
  ptrdiff_t strides[LW_MAX_SPATIAL]; // of the staged input
} patch;

static patch patch_of(const plan *p, size_t task) {
  const size_t blocks = lw_divide_up(p->conv->channels, p->block_channels);
  patch at = {.channel = task % blocks * p->block_channels};
  at.channels = LW_MIN(p->conv->channels - at.channel, p->block_channels);
  task /= blocks;
  ptrdiff_t stride = (ptrdiff_t)p->block_channels;
  for (int i = LW_MAX_SPATIAL - 1; i >= 0; i--) {
    const lw_conv_axis *axis = &p->conv->axes[i];
    const size_t count = lw_divide_up(axis->output, p->patch[i]);
    at.begin[i] = (ptrdiff_t)(task % count) * p->patch[i];
    at.size[i] = LW_MIN(axis->output - at.begin[i], p->patch[i]);
    at.strides[i] = stride;
    stride *= reach(axis, at.size[i]);
    task /= count;
  }
  at.image = task;
  return at;
}

static void stage_input(const plan *p, const patch *at, float *to) {
  const lw_conv_axis *axes = p->conv->axes;
  ptrdiff_t first[LW_MAX_SPATIAL];
  for (int i = 0; i < LW_MAX_SPATIAL; i++)
    first[i] = at->begin[i] * axes[i].stride - axes[i].before;
  for (ptrdiff_t z = 0; z < reach(&axes[0], at->size[0]); z++) {
    for (ptrdiff_t y = 0; y < reach(&axes[1], at->size[1]); y++) {
      const lw_pixels row = {at->image,
                             {first[0] + z, first[1] + y, first[2]},
                             reach(&axes[2], at->size[2]),
                             at->channel,
                             at->channels};
      lw_stage_pixels(p->conv, &row, to + z * at->strides[0] + y * at->strides[1],
                      p->block_channels);
    }
  }
}

static void list_taps(const plan *p, const patch *at, ptrdiff_t *taps) {
  const lw_conv_axis *axes = p->conv->axes;
  for (ptrdiff_t z = 0; z < axes[0].taps; z++) {
    for (ptrdiff_t y = 0; y < axes[1].taps; y++) {
      const ptrdiff_t row =
          z * axes[0].dilation * at->strides[0] + y * axes[1].dilation * at->strides[1];
      for (ptrdiff_t x = 0; x < axes[2].taps; x++)
        *taps++ = row + x * axes[2].dilation * at->strides[2];
    }
  }
}

// Pixels that wait for their sums.
typedef struct chunk {
  lw_strip strip;
  ptrdiff_t inputs[CHUNK_STRIPS * LW_MAX_TILE_ROWS], outputs[CHUNK_STRIPS * LW_MAX_TILE_ROWS];
} chunk;

static void flush(const plan *p, const patch *at, chunk *c, size_t count) {
  for (size_t i = count; i % p->tiles->tile_rows; i++) c->inputs[i] = 0;
  c->strip.rows = count;
  p->tiles->multiply_depthwise(&c->strip);
  lw_epilogue_kernels_for(p->conv->cpu)
      ->finish(&p->conv->epilogue, &(lw_sums){c->strip.sums, p->block_channels, c->outputs, count,
                                              at->channel, at->channels});
}

static void convolve(const plan *p, const patch *at, chunk *c) {
  const lw_conv_axis *axes = p->conv->axes;
  const ptrdiff_t channels = (ptrdiff_t)p->conv->channels, step = axes[2].stride * at->strides[2];
  const size_t capacity = CHUNK_STRIPS * p->tiles->tile_rows;
  size_t count = 0;
  for (ptrdiff_t z = 0; z < at->size[0]; z++) {
    const ptrdiff_t plane = (ptrdiff_t)at->image * axes[0].output + at->begin[0] + z;
    for (ptrdiff_t y = 0; y < at->size[1]; y++) {
      const ptrdiff_t input =
          z * axes[0].stride * at->strides[0] + y * axes[1].stride * at->strides[1];
      const ptrdiff_t pixel =
          (plane * axes[1].output + at->begin[1] + y) * axes[2].output + at->begin[2];
      for (ptrdiff_t x = 0; x < at->size[2]; x++) {
        c->inputs[count] = input + x * step;
        c->outputs[count] = (pixel + x) * channels;
        if (++count < capacity) continue;
        flush(p, at, c, count);
        count = 0;
      }
    }
  }
  if (count) flush(p, at, c, count);
}

static void run_task(void *user, size_t thread, size_t task) {
  const plan *p = user;
  const patch at = patch_of(p, task);
  float *input = (float *)(p->scratch + thread * p->thread_bytes);
  float *sums = input + staged_floats(p), *panels = sums + sums_floats(p);
  ptrdiff_t *taps = (ptrdiff_t *)(panels + p->taps * p->block_channels);
  stage_input(p, &at, input);
  list_taps(p, &at, taps);
  lw_widen_panels(&p->conv->weights, p->tiles, 0, at.channel, at.channels, 0, p->taps, panels);
  chunk c;
  c.strip = (lw_strip){.input = input,
                       .offsets = c.inputs,
                       .runs = taps,
                       .run_count = p->taps,
                       .panels = panels,
                       .columns = at.channels,
                       .sums = sums,
                       .sums_stride = p->block_channels};
  convolve(p, &at, &c);
}

static size_t scratch_bytes(const lw_convolution *conv) {
  return conv->workers.threads * plan_of(conv).thread_bytes;
}

static void run(const lw_convolution *conv, void *scratch) {
  plan p = plan_of(conv);
  p.scratch = scratch;
  conv->workers.run(conv->workers.pool, task_count(&p), run_task, &p);
}

const lw_conv_method lw_conv_depthwise = {"depthwise", scratch_bytes, run};
