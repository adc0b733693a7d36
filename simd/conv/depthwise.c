// Convolution with vectors across the groups. A task takes a patch of outputs in a block of
// columns, and first copies the padded input under it to where it will stay in the cache. In that
// copy a pixel has a plane for each channel of a group, in which every column finds its own input.
#include <stdlib.h>

#include "base/assert.h"
#include "simd/conv/conv.h"
#include "simd/conv/depthwise.h"

enum {
  CHUNK_TILES = 8, // between one epilogue and the next
  MOST_ROWS = 8,   // in a tile of the float kernel
  SPREAD_PIXELS = 64,
  SPARE_FLOATS = 16,
  LEAST_TASK = 1 << 16,
  TASKS_PER_THREAD = 4,
};

typedef struct plan {
  const lw_convolution *conv;
  const lw_gemm_kernel *gemm;
  lw_conv_phase phases[LW_MAX_SPATIAL];
  size_t group_channels, group_columns, steps, block_columns;
  ptrdiff_t patch[LW_MAX_SPATIAL];
  size_t thread_bytes;
  char *scratch;
} plan;

static ptrdiff_t window_span(const lw_conv_phase *phase) {
  return LW_MAX(phase->taps - 1, 0) * phase->tap_input_step;
}

static ptrdiff_t reach(const lw_conv_phase *phase, ptrdiff_t outputs) {
  return (outputs - 1) * phase->input_step + labs(window_span(phase)) + 1;
}

static size_t staged_floats(const plan *p) {
  size_t count = p->group_channels * p->block_columns;
  for (int i = 0; i < LW_MAX_SPATIAL; i++) count *= (size_t)reach(&p->phases[i], p->patch[i]);
  return count;
}

// Also room for the pixels that wait to be spread, which is over before there are any accumulators.
static size_t acc_floats(const plan *p) {
  return LW_MAX(CHUNK_TILES * p->gemm->mr, SPREAD_PIXELS) * p->block_columns + SPARE_FLOATS;
}

static size_t column_blocks(const plan *p) {
  return lw_divide_up(p->conv->weights.n, p->block_columns);
}

static size_t task_count(const plan *p) {
  size_t count = p->conv->images * column_blocks(p);
  for (int i = 0; i < LW_MAX_SPATIAL; i++) count *= lw_divide_up(p->phases[i].outputs, p->patch[i]);
  return count;
}

// Halves the patch where that adds the least overlap, sparing the rows, which are contiguous.
static bool shrink(plan *p) {
  int best = 0;
  double best_length = 0;
  for (int i = 0; i < LW_MAX_SPATIAL; i++) {
    const double length = (double)(p->patch[i] - 1) / (double)reach(&p->phases[i], 1) /
                          (i == LW_MAX_SPATIAL - 1 ? 8 : 1);
    if (length > best_length) best = i, best_length = length;
  }
  p->patch[best] = (p->patch[best] + 1) / 2;
  return best_length > 0;
}

static plan plan_of(const lw_convolution *conv, size_t phase) {
  const size_t columns = conv->weights.n, threads = lw_pool_threads(conv->pool);
  plan p = {.conv = conv,
            .gemm = lw_float_kernels_for(conv->cpu),
            .group_channels = conv->channels / conv->groups,
            .group_columns = columns / conv->groups,
            .steps = conv->channels / conv->groups};
  lw_conv_phases(conv, phase, p.phases);
  double outputs = (double)(conv->images * columns);
  for (int i = 0; i < LW_MAX_SPATIAL; i++) {
    p.patch[i] = p.phases[i].outputs;
    p.steps *= (size_t)p.phases[i].taps;
    outputs *= (double)p.patch[i];
  }
  // Wider blocks are fetched and stored faster, but a long window's must fit the first-level cache.
  p.block_columns = lw_even_piece(columns, p.steps <= 9 ? 96 : 48, p.gemm->nr);
  const double worthwhile = outputs * (double)(p.steps + 8) / LEAST_TASK;
  const double wanted = threads > 1 ? LW_MIN(worthwhile, threads * TASKS_PER_THREAD) : 1;
  while (staged_floats(&p) * sizeof(float) > conv->cpu->l2_bytes / 4 ||
         (double)task_count(&p) < wanted) {
    if (!shrink(&p)) break;
  }
  const size_t floats = staged_floats(&p) + acc_floats(&p) + p.steps * p.block_columns;
  p.thread_bytes = lw_round_up(floats * sizeof(float) + p.steps * sizeof(ptrdiff_t), 64) +
                   lw_scratch_gap(lw_pool_threads(conv->pool));
  return p;
}

typedef struct patch {
  size_t image, column, columns;
  ptrdiff_t begin[LW_MAX_SPATIAL], size[LW_MAX_SPATIAL];
  ptrdiff_t strides[LW_MAX_SPATIAL]; // of the staged input
  float *input, *acc, *panels;
  ptrdiff_t *steps; // where each step of the panels finds its input
} patch;

static patch patch_of(const plan *p, size_t thread, size_t task) {
  patch at = {.column = task % column_blocks(p) * p->block_columns};
  at.columns = LW_MIN(p->conv->weights.n - at.column, p->block_columns);
  task /= column_blocks(p);
  ptrdiff_t stride = (ptrdiff_t)(p->group_channels * p->block_columns);
  for (int i = LW_MAX_SPATIAL - 1; i >= 0; i--) {
    const size_t count = lw_divide_up(p->phases[i].outputs, p->patch[i]);
    at.begin[i] = (ptrdiff_t)(task % count) * p->patch[i];
    at.size[i] = LW_MIN(p->phases[i].outputs - at.begin[i], p->patch[i]);
    at.strides[i] = stride;
    stride *= reach(&p->phases[i], at.size[i]);
    task /= count;
  }
  at.image = task;
  at.input = (float *)(p->scratch + thread * p->thread_bytes);
  at.acc = at.input + staged_floats(p);
  at.panels = at.acc + acc_floats(p);
  at.steps = (ptrdiff_t *)(at.panels + p->steps * p->block_columns);
  return at;
}

static void stage_row(const plan *p, const patch *at, lw_pixels row, float *to) {
  if (p->group_columns == 1) {
    lw_stage_pixels(p->conv, &row, to, p->block_columns);
    return;
  }
  for (size_t left = row.count; left; left -= row.count) {
    row.count = LW_MIN(left, SPREAD_PIXELS);
    lw_stage_pixels(p->conv, &row, at->acc, row.channels);
    lw_depthwise_kernels_for(p->conv->cpu)
        ->spread(&(lw_spreading){at->acc, to, row.count, row.channels, at->strides[2],
                                 p->block_columns, at->columns, at->column % p->group_columns,
                                 p->group_channels, p->group_columns});
    row.at[2] += (ptrdiff_t)row.count;
    to += row.count * at->strides[2];
  }
}

static void stage_input(const plan *p, const patch *at) {
  const lw_conv_phase *phases = p->phases;
  const size_t group = at->column / p->group_columns;
  const size_t groups = lw_divide_up(at->column + at->columns, p->group_columns) - group;
  ptrdiff_t first[LW_MAX_SPATIAL];
  for (int i = 0; i < LW_MAX_SPATIAL; i++) {
    first[i] = phases[i].first_input + at->begin[i] * phases[i].input_step +
               LW_MIN(window_span(&phases[i]), 0);
  }
  for (ptrdiff_t z = 0; z < reach(&phases[0], at->size[0]); z++) {
    for (ptrdiff_t y = 0; y < reach(&phases[1], at->size[1]); y++) {
      const lw_pixels row = {at->image,
                             {first[0] + z, first[1] + y, first[2]},
                             reach(&phases[2], at->size[2]),
                             group * p->group_channels,
                             groups * p->group_channels,
                             LW_F32};
      stage_row(p, at, row, at->input + z * at->strides[0] + y * at->strides[1]);
    }
  }
}

// Lists where the phase's taps find their input, and gathers their weights.
static void stage_taps(const plan *p, const patch *at) {
  const lw_convolution *conv = p->conv;
  const size_t width = p->gemm->nr, planes = p->group_channels;
  lw_loops taps = {.operands = 2};
  ptrdiff_t input = 0, step = 0, steps = (ptrdiff_t)conv->weights.k;
  for (int i = 0; i < LW_MAX_SPATIAL; i++) {
    const lw_conv_phase *phase = &p->phases[i];
    steps /= conv->axes[i].taps;
    lw_loops_add(
        &taps,
        &(lw_loop){phase->taps, {phase->tap_input_step * at->strides[i], phase->tap_step * steps}});
    input -= LW_MIN(window_span(phase), 0) * at->strides[i];
    step += phase->first_tap * steps;
  }
  const bool all = p->steps == conv->weights.k;
  if (all)
    lw_upcast_panels(&conv->weights, conv->cpu, at->column, at->columns, 0, p->steps, at->panels);
  lw_cursor tap = {0};
  for (size_t k = 0; k < p->steps; k += planes, lw_cursor_next(&tap, &taps)) {
    for (size_t j = 0; j < planes; j++)
      at->steps[k + j] = input + tap.offsets[0] + (ptrdiff_t)(j * p->block_columns);
    for (size_t i = 0; !all && i < at->columns; i += width) {
      lw_upcast_panels(&conv->weights, conv->cpu, at->column + i, 1, step + tap.offsets[1], planes,
                       at->panels + i * p->steps + k * width);
    }
  }
}

// Pixels that wait for their accumulators.
typedef struct chunk {
  ptrdiff_t inputs[CHUNK_TILES * MOST_ROWS], outputs[CHUNK_TILES * MOST_ROWS];
} chunk;

static void flush(const plan *p, const patch *at, chunk *c, size_t count) {
  const lw_convolution *conv = p->conv;
  for (size_t i = count; i % p->gemm->mr; i++) c->inputs[i] = 0;
  lw_depthwise_kernels_for(conv->cpu)->multiply(&(lw_gemm_tile){.m = count,
                                                                .n = at->columns,
                                                                .a = at->input,
                                                                .a_rows = c->inputs,
                                                                .a_runs = at->steps,
                                                                .run_count = p->steps,
                                                                .b = at->panels,
                                                                .acc = at->acc,
                                                                .acc_stride = p->block_columns});
  const lw_accumulators acc = {at->acc, p->block_columns, c->outputs,
                               count,   at->column,       at->columns};
  lw_epilogue_kernels_for(conv->cpu)->finish(&conv->epilogue, &acc);
}

static void convolve(const plan *p, const patch *at) {
  ptrdiff_t input_steps[LW_MAX_SPATIAL], output_steps[LW_MAX_SPATIAL];
  ptrdiff_t first = 0, stride = (ptrdiff_t)p->conv->weights.n;
  for (int i = LW_MAX_SPATIAL - 1; i >= 0; i--) {
    input_steps[i] = p->phases[i].input_step * at->strides[i];
    output_steps[i] = p->phases[i].output_step * stride;
    first += p->phases[i].first_output * stride + at->begin[i] * output_steps[i];
    stride *= p->conv->axes[i].output;
  }
  first += (ptrdiff_t)at->image * stride;
  const size_t capacity = CHUNK_TILES * p->gemm->mr;
  LW_ASSERT(p->gemm->mr <= MOST_ROWS);
  chunk c;
  size_t count = 0;
  for (ptrdiff_t z = 0; z < at->size[0]; z++) {
    for (ptrdiff_t y = 0; y < at->size[1]; y++) {
      for (ptrdiff_t x = 0; x < at->size[2]; x++) {
        c.inputs[count] = z * input_steps[0] + y * input_steps[1] + x * input_steps[2];
        c.outputs[count] = first + z * output_steps[0] + y * output_steps[1] + x * output_steps[2];
        if (++count < capacity) continue;
        flush(p, at, &c, count);
        count = 0;
      }
    }
  }
  if (count) flush(p, at, &c, count);
}

static void run_task(void *user, size_t thread, size_t task) {
  const plan *p = user;
  const patch at = patch_of(p, thread, task);
  stage_input(p, &at);
  stage_taps(p, &at);
  convolve(p, &at);
}

static size_t scratch_bytes(const lw_convolution *conv) {
  size_t most = 0;
  for (size_t i = 0; i < lw_conv_phase_count(conv); i++) {
    const plan p = plan_of(conv, i);
    most = LW_MAX(most, p.thread_bytes);
  }
  return lw_scratch_of_all(lw_pool_threads(conv->pool), most);
}

static void run(const lw_convolution *conv, void *scratch) {
  LW_ASSERT(lw_conv_is_valid(conv) && lw_conv_staged_dtype(conv) == LW_F32);
  for (size_t i = 0; i < lw_conv_phase_count(conv); i++) {
    plan p = plan_of(conv, i);
    p.scratch = scratch;
    lw_parallel(conv->pool, task_count(&p), run_task, &p);
  }
}

static bool applies(const lw_convolution *conv) {
  return conv->depthwise && lw_conv_staged_dtype(conv) == LW_F32;
}

// Each product loads its own input, which was copied first.
static double cost(const lw_convolution *conv) { return 4 * lw_conv_products(conv); }

const lw_conv_method lw_conv_depthwise = {"staged", applies, cost, scratch_bytes, run, NULL, false};
