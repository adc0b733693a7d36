// Convolution a patch at a time, for layers in which the implicit GEMM would spend too long outside
// its inner loop. A task copies only the input under its patch, if any, and can transpose or scale
// that on the way.
#include "simd/conv/direct.h"

#include "base/assert.h"
#include "simd/convert/move.h"
#include "simd/convert/transpose.h"

enum {
  LINE = 64,
  MAX_WINDOW = 256, // elements, unless they are adjacent
  MAX_REACH = 16,
  FULL_PIXELS = 28,     // with fewer, tiles are partly empty
  LEAST_TASK = 1 << 17, // multiply-adds
  TASKS_PER_THREAD = 8,
  MAX_PANEL_COLUMNS = 32,
};

static ptrdiff_t reach(const lw_conv_axis *axis, ptrdiff_t outputs) {
  return (outputs - 1) * axis->stride + (axis->taps - 1) * axis->dilation + 1;
}

static bool is_pointwise(const lw_convolution *conv) {
  return conv->axes[1].taps == 1 && conv->axes[2].taps == 1;
}

static size_t taps_bytes(const lw_convolution *conv) {
  const bool has_taps = conv->planar || !is_pointwise(conv);
  return has_taps ? lw_round_up(conv->weights.k * sizeof(ptrdiff_t), LINE) : 0;
}

static bool upcasts_panels(const lw_convolution *conv) {
  return conv->weights.dtype != lw_conv_staged_dtype(conv);
}

static size_t panel_bytes(const lw_convolution *conv) {
  return upcasts_panels(conv) ? conv->weights.k * conv->weights.nr * sizeof(float) : 0;
}

static bool is_copied(const lw_convolution *conv, const lw_patch *patch) {
  const lw_conv_axis *down = &conv->axes[1], *across = &conv->axes[2];
  const ptrdiff_t top = patch->y * down->stride - down->before;
  const ptrdiff_t left = patch->x * across->stride - across->before;
  return conv->planar || conv->scaled || conv->dtype != lw_conv_staged_dtype(conv) || top < 0 ||
         left < 0 || top + reach(down, patch->rows) > down->input ||
         left + reach(across, patch->width) > across->input;
}

size_t lw_windows_bytes(const lw_convolution *conv, ptrdiff_t rows, ptrdiff_t width) {
  const lw_patch all = {.rows = conv->axes[1].output, .width = conv->axes[2].output};
  const size_t pixels = (size_t)(reach(&conv->axes[1], rows) * reach(&conv->axes[2], width));
  const size_t copy = is_copied(conv, &all) ? pixels * conv->channels * sizeof(float) : 0;
  // Never none, so that its parts have addresses.
  return taps_bytes(conv) + panel_bytes(conv) + lw_round_up(LW_MAX(copy, 1), LINE);
}

static const void *pixel_at(const lw_convolution *conv, size_t image, ptrdiff_t y, ptrdiff_t x) {
  const ptrdiff_t offset = (ptrdiff_t)image * conv->image_stride + y * conv->axes[1].input_stride +
                           x * conv->axes[2].input_stride;
  return (const char *)conv->input + offset * (ptrdiff_t)lw_dtype_size(conv->dtype);
}

// The CPU does not foresee the short runs that the next patch reads from each plane.
static void prefetch_row(const lw_convolution *conv, const lw_pixels *row, ptrdiff_t below) {
  const lw_conv_axis *axes = conv->axes;
  const ptrdiff_t offset = (ptrdiff_t)row->image * conv->image_stride + (ptrdiff_t)row->channel +
                           (row->at[1] + below) * axes[1].input_stride + row->at[2];
  const size_t size = lw_dtype_size(conv->dtype);
  const uintptr_t first = (uintptr_t)conv->input + (uintptr_t)offset * size;
  for (size_t at = 0; at < row->count * size + LINE; at += LINE)
    __builtin_prefetch((const void *)(first + at), 0, 2);
}

// A planar input stays planar, and each plane is staged as an image of one channel.
static lw_window_strides copy_input(const lw_convolution *conv, lw_pixels row, ptrdiff_t rows,
                                    char *to) {
  const ptrdiff_t channels = (ptrdiff_t)conv->channels, width = (ptrdiff_t)row.count;
  const ptrdiff_t top = row.at[1], size = (ptrdiff_t)lw_dtype_size(row.dtype);
  row.channels = conv->planar ? 1 : conv->channels;
  for (ptrdiff_t plane = 0; plane < (conv->planar ? channels : 1); plane++) {
    row.channel = (size_t)(plane * conv->channel_stride);
    for (row.at[1] = top; row.at[1] < top + rows; row.at[1]++) {
      if (conv->scaled)
        lw_patch_kernels_for(conv->cpu)->scale(&(lw_scaling){
            pixel_at(conv, row.image, row.at[1], row.at[2]),
            (const char *)conv->scales + lw_dtype_bytes(conv->dtype, row.image * conv->channels),
            to, conv->dtype, row.dtype, row.count, conv->channels, conv->axes[2].input_stride});
      else
        lw_stage_pixels(conv, &row, to, row.channels);
      if (conv->planar && row.at[1] >= top + conv->axes[1].taps - conv->axes[1].stride)
        prefetch_row(conv, &row, rows);
      to += width * (ptrdiff_t)row.channels * size;
    }
  }
  return conv->planar ? (lw_window_strides){width, 1, rows * width}
                      : (lw_window_strides){width * channels, channels, 1};
}

void lw_find_windows(const lw_convolution *conv, const lw_patch *patch, void *scratch,
                     lw_windows *windows) {
  LW_ASSERT(patch->rows * patch->width <= LW_PATCH_PIXELS);
  const lw_conv_axis down = conv->axes[1], across = conv->axes[2];
  const lw_pixels row = {
      .image = patch->image,
      .at = {0, patch->y * down.stride - down.before, patch->x * across.stride - across.before},
      .count = (size_t)reach(&across, patch->width),
      .dtype = lw_conv_staged_dtype(conv)};
  ptrdiff_t *taps = taps_bytes(conv) ? scratch : NULL;
  char *panel = (char *)scratch + taps_bytes(conv), *copy = panel + panel_bytes(conv);
  windows->taps = taps;
  windows->panel = (float *)panel;
  lw_window_strides by = {down.input_stride, across.input_stride, 1};
  if (is_copied(conv, patch)) {
    by = copy_input(conv, row, reach(&down, patch->rows), copy);
    windows->input = copy;
  } else {
    windows->input = pixel_at(conv, row.image, row.at[1], row.at[2]);
  }
  if (patch->rows <= windows->rows && patch->width == windows->width &&
      !memcmp(&by, &windows->strides, sizeof by))
    return;
  windows->rows = patch->rows;
  windows->width = patch->width;
  windows->strides = by;
  for (ptrdiff_t y = 0; taps && y < down.taps; y++)
    for (ptrdiff_t x = 0; x < across.taps; x++)
      for (ptrdiff_t c = 0, channels = (ptrdiff_t)conv->channels; c < channels; c++)
        *taps++ = y * down.dilation * by.row + x * across.dilation * by.pixel + c * by.channel;
  const ptrdiff_t size = (ptrdiff_t)lw_dtype_size(row.dtype);
  lw_list_pixels(patch->rows, patch->width, down.stride * by.row * size,
                 across.stride * by.pixel * size, windows->inputs);
}

static const char *packed_panel(const lw_weights *weights, size_t column) {
  return (const char *)weights->data + column * weights->k * lw_dtype_size(weights->dtype);
}

const float *lw_panel_at(const lw_convolution *conv, size_t column, float *room) {
  if (!upcasts_panels(conv)) return (const void *)packed_panel(&conv->weights, column);
  lw_upcast_panels(&conv->weights, conv->cpu, column, 1, 0, conv->weights.k, room);
  return room;
}

void lw_multiply_windows(const lw_convolution *conv, const lw_windows *windows,
                         const lw_panel_work *work) {
  const lw_weights *weights = &conv->weights;
  lw_patch_kernels_for(conv->cpu)->multiply(
      &(lw_direct_job){.input = windows->input,
                       .dtype = lw_conv_staged_dtype(conv),
                       .inputs = windows->inputs + work->begin,
                       .outputs = work->outputs + work->begin,
                       .taps = windows->taps,
                       .pixels = work->end - work->begin,
                       .depth = weights->k,
                       .columns = LW_MIN(weights->n - work->column, weights->nr),
                       .panel = lw_panel_at(conv, work->column, windows->panel),
                       .epilogue = work->epilogue,
                       .prefetch = {work->prefetch[0], work->prefetch[1]}});
}

lw_span lw_next_panel(const lw_weights *weights, size_t panel) {
  return (lw_span){(uintptr_t)weights->data + (panel + 1) * weights->panel_bytes,
                   panel + 1 < weights->panels ? weights->panel_bytes : 0};
}

// Memory delivers a byte in about five multiply-adds, and the kernel can ask for one in eight.
size_t lw_direct_spare_bytes(const lw_convolution *conv) {
  const double products = lw_conv_products(conv);
  const double own = (double)(conv->weights.panels * conv->weights.panel_bytes);
  return (size_t)LW_MAX(LW_MIN(LW_MIN(products / 8, products / 5 - own), INT32_MAX), 0);
}

static void skip_columns(lw_by_column *numbers, size_t column) {
  if (!numbers->data || numbers->uniform) return;
  numbers->data = (const char *)numbers->data + lw_dtype_bytes(numbers->dtype, column);
  for (uintptr_t ahead = 0; ahead < 4 * LINE; ahead += LINE)
    __builtin_prefetch((const void *)((uintptr_t)numbers->data + ahead));
}

lw_epilogue lw_epilogue_from(const lw_epilogue *whole, size_t first, size_t column) {
  lw_epilogue rest = *whole;
  const size_t skipped = lw_dtype_bytes(rest.dtype, first + column);
  skip_columns(&rest.bias, column);
  skip_columns(&rest.scale, column);
  skip_columns(&rest.shift, column);
  if (rest.output) rest.output = (char *)rest.output + skipped;
  if (rest.combine) rest.operand = (const char *)rest.operand + skipped;
  return rest;
}

// An item is one row of a patch, for one panel. A patch's items are in order of their panels, so
// threads that share a patch read different weights.
typedef struct plan {
  const lw_convolution *conv;
  size_t rows, width, bands, strips, patches;
  size_t thread_bytes;
  char *scratch;
} plan;

static plan plan_of(const lw_convolution *conv) {
  const size_t height = (size_t)conv->axes[1].output, width = (size_t)conv->axes[2].output;
  plan p = {.conv = conv, .width = lw_even_piece(width, LW_PATCH_PIXELS, 1)};
  p.rows = lw_even_piece(height, LW_PATCH_PIXELS / p.width, 1);
  p.strips = lw_divide_up(width, p.width);
  // Each thread that has part of a patch scales all of it, so few should share one.
  const size_t bands = lw_pool_threads(conv->pool) / 2 / LW_MAX(conv->images * p.strips, 1);
  if (conv->scaled && bands > 1)
    p.rows =
        LW_MIN(p.rows, LW_MAX(lw_divide_up(height, bands), lw_divide_up(FULL_PIXELS, p.width)));
  p.bands = lw_divide_up(height, p.rows);
  p.patches = conv->images * p.bands * p.strips;
  p.thread_bytes = lw_windows_bytes(conv, (ptrdiff_t)p.rows, (ptrdiff_t)p.width) +
                   lw_scratch_gap(lw_pool_threads(conv->pool));
  return p;
}

static lw_patch patch_of(const plan *p, size_t index) {
  lw_patch patch = {.image = index / p->strips / p->bands,
                    .y = (ptrdiff_t)(index / p->strips % p->bands * p->rows),
                    .x = (ptrdiff_t)(index % p->strips * p->width)};
  patch.rows = LW_MIN(p->conv->axes[1].output - patch.y, (ptrdiff_t)p->rows);
  patch.width = LW_MIN(p->conv->axes[2].output - patch.x, (ptrdiff_t)p->width);
  return patch;
}

// The input of the patch after this one, if that is one run of memory.
static lw_span next_input(const lw_convolution *conv, const lw_patch *patch) {
  const lw_conv_axis *across = &conv->axes[2];
  if (!lw_conv_keeps_pixels(conv) || across->input_stride != (ptrdiff_t)conv->channels)
    return (lw_span){0};
  const size_t pixel_bytes = lw_dtype_bytes(conv->dtype, conv->channels);
  const size_t bytes = (size_t)(patch->rows * patch->width) * pixel_bytes;
  return (lw_span){(uintptr_t)pixel_at(conv, patch->image, patch->y, patch->x) + bytes, bytes};
}

// What a task keeps from patch to patch.
typedef struct task {
  char *scratch;
  lw_windows windows;
  ptrdiff_t outputs[LW_PATCH_PIXELS], width;
} task;

bool lw_direct_suits_planes(const lw_convolution *conv) {
  return !conv->epilogue.combine && conv->weights.nr <= MAX_PANEL_COLUMNS &&
         conv->axes[1].output * conv->axes[2].output >= FULL_PIXELS &&
         lw_dtype_bytes(conv->epilogue.dtype, conv->weights.n) >=
             lw_transpose_kernels_for(conv->cpu)->tile_bytes;
}

static void transpose(const lw_cpu *cpu, const lw_transposition *job) {
  const lw_transpose_kernels *kernels = lw_transpose_kernels_for(cpu);
  if (LW_MIN(job->rows, job->columns) * job->element_bytes >= kernels->tile_bytes)
    kernels->transpose(job);
  else
    lw_move_kernels_for(cpu)->move(&(lw_movement){job->from, job->to, 1, job->from_stride,
                                                  job->to_stride, job->columns, job->rows,
                                                  job->element_bytes});
}

// Results are transposed while they are in the cache, and then go out a plane at a time, since the
// planes may all fall in the same sets. A patch is whole rows or part of one, and so is one run.
static void multiply_into_planes(const lw_convolution *conv, const lw_windows *windows,
                                 const lw_patch *patch, lw_panel_work work) {
  const size_t n = conv->weights.n, nr = conv->weights.nr, width = (size_t)conv->axes[2].output;
  const size_t plane = (size_t)conv->axes[1].output * width;
  const size_t pixels = work.end - work.begin, columns = LW_MIN(n - work.column, nr);
  const size_t size = lw_dtype_size(conv->epilogue.dtype);
  _Alignas(LINE) float results[LW_PATCH_PIXELS * MAX_PANEL_COLUMNS], runs[LW_COUNT_OF(results)];
  ptrdiff_t outputs[LW_PATCH_PIXELS];
  lw_list_pixels(1, (ptrdiff_t)pixels, 0, (ptrdiff_t)nr, outputs + work.begin);
  lw_epilogue epilogue = *work.epilogue;
  epilogue.output = results;
  work.outputs = outputs;
  work.epilogue = &epilogue;
  lw_multiply_windows(conv, windows, &work);
  transpose(conv->cpu, &(lw_transposition){results, runs, (ptrdiff_t)nr, (ptrdiff_t)pixels, pixels,
                                           columns, size});
  const size_t first = (patch->image * n + work.column) * plane + (size_t)patch->y * width +
                       (size_t)patch->x + work.begin;
  lw_move_kernels_for(conv->cpu)->move(
      &(lw_movement){runs, (char *)conv->epilogue.output + first * size, (ptrdiff_t)pixels, 1,
                     (ptrdiff_t)plane, columns, pixels, size});
}

static void run_patch(const plan *p, task *t, size_t index, size_t begin, size_t end) {
  const lw_convolution *conv = p->conv;
  const ptrdiff_t height = conv->axes[1].output, width = conv->axes[2].output;
  const lw_patch patch = patch_of(p, index);
  const size_t panels = conv->weights.panels;
  const double unit = 1 / (double)(p->patches * panels * p->rows);
  lw_find_windows(conv, &patch, t->scratch, &t->windows);
  const ptrdiff_t n = (ptrdiff_t)conv->weights.n;
  const ptrdiff_t corner = (((ptrdiff_t)patch.image * height + patch.y) * width + patch.x) * n;
  if (t->width != patch.width)
    lw_list_pixels((ptrdiff_t)p->rows, patch.width, width * n, n, t->outputs);
  t->width = patch.width;
  for (size_t panel = begin / p->rows; panel * p->rows < end; panel++) {
    const size_t first = LW_MAX(begin, panel * p->rows) - panel * p->rows;
    const size_t last = LW_MIN(end - panel * p->rows, (size_t)patch.rows);
    if (first >= last) continue;
    const size_t column = panel * conv->weights.nr;
    const lw_epilogue epilogue = lw_epilogue_from(&conv->epilogue, (size_t)corner, column);
    const size_t item = (index * panels + panel) * p->rows;
    const lw_panel_work work = {
        column,
        first * patch.width,
        last * patch.width,
        t->outputs,
        &epilogue,
        {panel + 1 < panels ? lw_next_panel(&conv->weights, panel) : next_input(conv, &patch),
         lw_share_of_read_ahead(conv, unit * (double)(item + first),
                                unit * (double)(item + LW_MIN(end - panel * p->rows, p->rows)))}};
    if (conv->planar_output)
      multiply_into_planes(conv, &t->windows, &patch, work);
    else
      lw_multiply_windows(conv, &t->windows, &work);
  }
}

static void run_items(void *user, size_t thread, size_t begin, size_t end) {
  const plan *p = user;
  const size_t items = p->conv->weights.panels * p->rows;
  task t;
  t.scratch = p->scratch + thread * p->thread_bytes;
  t.width = t.windows.rows = 0;
  for (size_t patch = begin / items; patch * items < end; patch++)
    run_patch(p, &t, patch, LW_MAX(begin, patch * items) - patch * items,
              LW_MIN(end - patch * items, items));
}

static void run_patches(void *user, size_t thread, size_t begin, size_t end) {
  const plan *p = user;
  const size_t items = p->conv->weights.panels * p->rows;
  run_items(user, thread, begin * items, end * items);
}

static size_t scratch_bytes(const lw_convolution *conv) {
  return lw_scratch_of_all(lw_pool_threads(conv->pool), plan_of(conv).thread_bytes);
}

static bool applies(const lw_convolution *conv) {
  const lw_conv_axis *axes = conv->axes;
  const lw_dtype staged = lw_conv_staged_dtype(conv);
  if (conv->groups > 1 || conv->transposed || conv->slope || !conv->weights.kernel ||
      staged == LW_I8 || axes[0].taps > 1 || axes[0].output > 1 || axes[0].before)
    return false;
  for (int i = 1; i < LW_MAX_SPATIAL; i++)
    if (reach(&axes[i], 2) > MAX_REACH) return false;
  // Matrix units are far faster, and so are Arm's 16-bit instructions.
  if (lw_gemm_tier(LW_GEMM_float_matrix, conv->cpu) ||
      (conv->dtype == LW_F16 && lw_f16_tier(conv->cpu)))
    return false;
  if (staged == LW_F32) return is_pointwise(conv) || conv->weights.k <= MAX_WINDOW;
  return conv->dtype == staged && is_pointwise(conv) &&
         !lw_gemm_tier(LW_GEMM_bf16_matrix, conv->cpu) && !lw_cpu_uses(conv->cpu, LW_CPU_NEON);
}

// It saves a few cycles on each result, and loses a little on each product, since it does not
// block K. With few pixels its tiles are partly empty.
static double cost(const lw_convolution *conv) {
  const double pixels = (double)conv->axes[1].output * (double)conv->axes[2].output;
  const double fullness = pixels < FULL_PIXELS ? pixels / (pixels + 7) : 1;
  return lw_conv_products(conv) * (1.05 - 0.05 * LW_MIN(250.0 / (double)conv->weights.k, 2)) /
         fullness;
}

static void run(const lw_convolution *conv, void *scratch) {
  LW_ASSERT(lw_conv_is_valid(conv) && applies(conv));
  LW_ASSERT(!conv->scaled || (lw_conv_keeps_pixels(conv) && !conv->planar));
  LW_ASSERT(!conv->planar_output ||
            (!conv->epilogue.combine && conv->weights.nr <= MAX_PANEL_COLUMNS));
  plan p = plan_of(conv);
  p.scratch = scratch;
  const size_t threads = lw_pool_threads(conv->pool);
  const size_t most = threads > 1 ? threads * TASKS_PER_THREAD : 1;
  const size_t tasks = (size_t)LW_MIN(lw_conv_products(conv) / LEAST_TASK + 1, (double)most);
  // Tasks that share a patch each copy it, so there are no more of those than threads.
  if (p.patches >= 4 * threads || p.patches % threads == 0) {
    const size_t each = lw_divide_up(p.patches, tasks);
    const size_t even = tasks < threads ? tasks : lw_round_up(p.patches / each, threads);
    lw_parallel_split(conv->pool, p.patches, LW_MIN(even, p.patches), run_patches, &p, true);
  } else {
    const size_t items = p.patches * conv->weights.panels * p.rows;
    lw_parallel_split(conv->pool, items, LW_MIN(LW_MIN(tasks, threads), items), run_items, &p,
                      true);
  }
}

const lw_conv_method lw_conv_direct = {"direct", applies, cost, scratch_bytes, run, NULL, false};
