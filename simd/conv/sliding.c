// Depthwise convolution that slides a window along the last axis. For each panel of channels, a
// task runs down a band of rows and keeps the input rows under its window in a ring, padded and in
// fp32. It copies them there, or computes them if they come from an expansion. Three taps reuse too
// little to repay a copy, so they read an fp32 input where it lies.
#include "base/assert.h"
#include "simd/conv/direct.h"

enum {
  LINE = 64,
  MAX_LINES = 49,
  CHUNK_PIXELS = 56, // expanded at once, unless a row is longer
  LEAST_STRIP = 28,
  HALO_SHARE = 16, // bands are so many times as tall as the rows that two of them both expand
  LEAST_TASK = 1 << 16,
  TASKS_PER_THREAD = 16,
};

// An item is a band of rows in a strip of one plane, for one panel.
typedef struct plan {
  const lw_convolution *conv;
  size_t nr, panels, width, strips, bands;
  size_t pitch, chunk_rows, ring_rows; // a row of the ring has `pitch` floats
  size_t items, tasks;
  size_t ring_bytes, panel_bytes, thread_bytes, sums_bytes;
  bool in_place; // there is no ring
  char *scratch;
} plan;

static size_t reach(const lw_conv_axis *axis, size_t outputs) {
  return (outputs - 1) * (size_t)axis->stride + (size_t)axis->taps;
}

// The ring should stay in the first-level cache. Strips decide the order in which a mean is summed,
// so they must not depend on the threads.
static void cut_rows(plan *p) {
  const lw_conv_axis *axes = p->conv->axes, *across = &axes[2];
  const size_t lines = (size_t)(axes[0].taps * axes[1].taps);
  const size_t fitting = p->conv->cpu->l1_bytes / (lines * p->nr * sizeof(float));
  const size_t longest = (LW_PATCH_PIXELS - (size_t)across->taps) / (size_t)across->stride + 1;
  const size_t limit = LW_MIN(LW_MAX(fitting / (size_t)across->stride, LEAST_STRIP), longest);
  p->width = lw_even_piece((size_t)across->output, limit, 1);
  p->strips = lw_divide_up((size_t)across->output, p->width);
  p->pitch = reach(across, p->width + LW_SLIDING_PIXELS) * p->nr;
  const size_t inside = LW_MIN(reach(across, p->width), (size_t)across->input);
  p->chunk_rows = p->conv->expansion ? LW_MAX(CHUNK_PIXELS / inside, 1) : 1;
  p->chunk_rows = LW_MIN(p->chunk_rows, (size_t)axes[1].input);
  // No chunk goes round the ring's end.
  p->ring_rows = lw_round_up(
      LW_MIN((size_t)axes[1].taps + p->chunk_rows - 1, (size_t)axes[1].input), p->chunk_rows);
}

// Threads that take rows read what they wrote in the layer before. Those that take panels repeat no
// work, and read different weights. Every panel reads the band's input, which should stay cached.
static void cut_bands(plan *p) {
  const lw_convolution *conv = p->conv, *source = conv->expansion ? conv->expansion : conv;
  const lw_conv_axis *down = &conv->axes[1];
  const size_t threads = lw_pool_threads(conv->pool), height = (size_t)down->output;
  const size_t others = conv->images * (size_t)conv->axes[0].output * p->strips;
  const size_t halo = (size_t)LW_MAX(down->taps - down->stride, 1);
  const size_t least_rows = halo * (conv->expansion ? HALO_SHARE : 4) / (size_t)down->stride;
  const size_t bytes = (size_t)(source->axes[1].input * source->axes[2].input) / p->strips *
                       lw_dtype_bytes(source->dtype, source->channels);
  const size_t most = LW_MAX(height / LW_MAX(least_rows, 1), 1);
  p->bands = LW_MIN(bytes / (conv->cpu->l2_bytes / 4) + 1, most);
  if (others % threads) p->bands = LW_MIN(lw_round_up(p->bands, threads), most);
  if (others % threads && p->bands > threads) p->bands -= p->bands % threads;
  double work = lw_conv_products(conv) * (1 + 8.0 / (double)conv->weights.k);
  if (conv->expansion) work += lw_conv_products(conv->expansion);
  const size_t tasks =
      threads > 1 ? (size_t)LW_MIN(work / LEAST_TASK + 1, (double)(threads * TASKS_PER_THREAD)) : 1;
  // Too few items would leave threads idle, unless they go round evenly.
  for (;; p->bands++) {
    p->items = others * p->bands * p->panels;
    if (p->items >= LW_MIN(tasks, 3 * threads) || p->items % threads == 0 || p->bands == height)
      break;
  }
  p->tasks = LW_MIN(tasks, p->items);
}

// A sum for each panel of each row of each strip.
static size_t sums_of_panel(const plan *p) {
  return (size_t)(p->conv->axes[0].output * p->conv->axes[1].output) * p->strips;
}

static plan plan_of(const lw_convolution *conv) {
  plan p = {.conv = conv, .nr = conv->weights.nr, .panels = conv->weights.panels};
  p.in_place = conv->axes[2].taps == 3 && conv->dtype == LW_F32 && !conv->expansion &&
               !conv->slope && conv->channels % LW_SLIDING_CHANNELS == 0;
  cut_rows(&p);
  cut_bands(&p);
  p.ring_bytes =
      p.in_place ? 0 : (size_t)conv->axes[0].taps * p.ring_rows * p.pitch * sizeof(float);
  p.panel_bytes = conv->weights.k * p.nr * sizeof(float);
  p.thread_bytes = p.ring_bytes + p.panel_bytes + lw_scratch_gap(lw_pool_threads(conv->pool));
  if (conv->expansion) {
    const size_t inside = LW_MIN(reach(&conv->axes[2], p.width), (size_t)conv->axes[2].input);
    p.thread_bytes += lw_windows_bytes(conv->expansion, (ptrdiff_t)p.chunk_rows, (ptrdiff_t)inside);
  }
  if (conv->averages)
    p.sums_bytes = conv->images * p.panels * sums_of_panel(&p) * p.nr * sizeof(float);
  return p;
}

typedef struct item {
  const plan *plan;
  size_t image, strip, panel, column, columns;
  ptrdiff_t z, y, end_y, x, width; // of the outputs
  // Of the input: the first pixel of the ring's rows, and those that are not padding.
  ptrdiff_t left, begin_x, end_x;
  ptrdiff_t first_row, next_row, end_row;
  lw_span prefetch[2]; // during the whole expansion
  float *ring;
  lw_epilogue expansion; // into the ring
  struct lists *lists;
} item;

// Where a chunk is expanded from and to, which a task keeps from item to item.
typedef struct lists {
  lw_windows windows;
  ptrdiff_t outputs[LW_PATCH_PIXELS], width;
} lists;

static item item_of(const plan *p, size_t thread, size_t index) {
  const lw_conv_axis *axes = p->conv->axes;
  item it = {.plan = p,
             .panel = index % p->panels,
             .ring = (float *)(p->scratch + p->sums_bytes + thread * p->thread_bytes)};
  it.column = it.panel * p->nr;
  it.columns = LW_MIN(p->conv->channels - it.column, p->nr);
  index /= p->panels;
  it.strip = index % p->strips;
  index /= p->strips;
  it.y = (ptrdiff_t)lw_task_begin((size_t)axes[1].output, p->bands, index % p->bands);
  it.end_y = (ptrdiff_t)lw_task_begin((size_t)axes[1].output, p->bands, index % p->bands + 1);
  index /= p->bands;
  it.z = (ptrdiff_t)index % axes[0].output;
  it.image = index / (size_t)axes[0].output;
  it.x = (ptrdiff_t)(it.strip * p->width);
  it.width = LW_MIN(axes[2].output - it.x, (ptrdiff_t)p->width);
  it.left = it.x * axes[2].stride - axes[2].before;
  const ptrdiff_t right = it.left + (ptrdiff_t)reach(&axes[2], (size_t)it.width);
  it.begin_x = LW_MIN(LW_MAX(it.left, 0), right);
  it.end_x = LW_MAX(LW_MIN(right, axes[2].input), it.begin_x);
  it.first_row = it.next_row = LW_MAX(it.y * axes[1].stride - axes[1].before, 0);
  it.end_row = LW_MIN((ptrdiff_t)reach(&axes[1], (size_t)it.end_y) - axes[1].before, axes[1].input);
  return it;
}

static float *ring_row(const item *it, ptrdiff_t z_tap, ptrdiff_t row) {
  const plan *p = it->plan;
  return it->ring +
         ((size_t)z_tap * p->ring_rows + (size_t)(row - it->first_row) % p->ring_rows) * p->pitch;
}

static ptrdiff_t plane_of(const item *it, ptrdiff_t tap) {
  const lw_conv_axis *axis = &it->plan->conv->axes[0];
  const ptrdiff_t plane = it->z * axis->stride - axis->before + tap * axis->dilation;
  return plane < axis->input ? plane : -1;
}

static void copy_row(item *it) {
  const lw_convolution *conv = it->plan->conv;
  for (ptrdiff_t tap = 0; tap < conv->axes[0].taps; tap++) {
    const lw_pixels row = {it->image,
                           {plane_of(it, tap), it->next_row, it->left},
                           reach(&conv->axes[2], (size_t)it->width),
                           it->column,
                           it->columns,
                           LW_F32};
    lw_stage_pixels(conv, &row, ring_row(it, tap, it->next_row), it->plan->nr);
  }
  it->next_row++;
}

static void start_expanding(item *it, size_t index) {
  const plan *p = it->plan;
  const lw_convolution *conv = p->conv;
  // The depthwise weights can arrive during the first rows.
  const uintptr_t weights = (uintptr_t)conv->weights.data + it->panel * conv->weights.panel_bytes;
  for (size_t at = 0; at < conv->weights.panel_bytes; at += LINE)
    __builtin_prefetch((const void *)(weights + at), 0, 2);
  it->expansion = lw_epilogue_from(&conv->expansion->epilogue, 0, it->column);
  it->expansion.dtype = LW_F32;
  it->prefetch[0] = lw_next_panel(&conv->expansion->weights, it->panel);
  it->prefetch[1] = lw_share_of_read_ahead(conv->expansion, (double)index / (double)p->items,
                                           (double)(index + 1) / (double)p->items);
  const size_t begin = (size_t)(it->begin_x - it->left) * p->nr;
  const size_t end = (size_t)(it->end_x - it->left) * p->nr;
  const size_t length = reach(&conv->axes[2], (size_t)it->width) * p->nr;
  for (float *row = it->ring; row < it->ring + p->ring_rows * p->pitch; row += p->pitch) {
    memset(row, 0, begin * sizeof *row);
    memset(row + end, 0, (length - end) * sizeof *row);
  }
}

static void expand_rows(item *it) {
  const plan *p = it->plan;
  const lw_patch patch = {it->image, it->next_row, it->begin_x,
                          LW_MIN(it->end_row - it->next_row, (ptrdiff_t)p->chunk_rows),
                          it->end_x - it->begin_x};
  it->next_row += patch.rows;
  if (!patch.width) return;
  lists *l = it->lists;
  if (l->width != patch.width)
    lw_list_pixels((ptrdiff_t)p->chunk_rows, patch.width, (ptrdiff_t)p->pitch, (ptrdiff_t)p->nr,
                   l->outputs);
  l->width = patch.width;
  lw_find_windows(p->conv->expansion, &patch, (char *)it->ring + p->ring_bytes + p->panel_bytes,
                  &l->windows);
  it->expansion.output = ring_row(it, 0, patch.y) + (size_t)(it->begin_x - it->left) * p->nr;
  const double unit = 1 / (double)(it->end_row - it->first_row);
  const double from = unit * (double)(patch.y - it->first_row),
               to = from + unit * (double)patch.rows;
  const lw_panel_work work = {
      it->column,
      0,
      (size_t)(patch.rows * patch.width),
      l->outputs,
      &it->expansion,
      {lw_span_part(it->prefetch[0], from, to), lw_span_part(it->prefetch[1], from, to)}};
  lw_multiply_windows(p->conv->expansion, &l->windows, &work);
}

static const float *input_row(const item *it, ptrdiff_t plane, ptrdiff_t row) {
  const lw_convolution *conv = it->plan->conv;
  return (const float *)conv->input + (ptrdiff_t)it->image * conv->image_stride +
         plane * conv->axes[0].input_stride + row * conv->axes[1].input_stride + it->column;
}

// Brings in the input's lines under the next row of outputs, and lists those that are not padding.
static size_t list_lines(item *it, const float *panel, lw_line *lines) {
  const plan *p = it->plan;
  const lw_conv_axis *axes = p->conv->axes;
  const ptrdiff_t top = it->y * axes[1].stride - axes[1].before;
  const ptrdiff_t begin = LW_MAX(top, 0), end = LW_MIN(top + axes[1].taps, axes[1].input);
  if (begin >= end) return 0;
  while (!p->in_place && it->next_row < end) (p->conv->expansion ? expand_rows : copy_row)(it);
  const size_t line_weights = (size_t)axes[2].taps * p->nr;
  size_t count = 0;
  for (ptrdiff_t tap = 0; tap < axes[0].taps; tap++) {
    if (plane_of(it, tap) < 0) continue;
    for (ptrdiff_t row = begin; p->in_place && row < end; row++)
      lines[count++] = (lw_line){input_row(it, plane_of(it, tap), row),
                                 panel + (tap * axes[1].taps + row - top) * line_weights};
    if (p->in_place) continue;
    const float *first = it->ring + (size_t)tap * p->ring_rows * p->pitch;
    const float *pixels = ring_row(it, tap, begin);
    for (ptrdiff_t row = begin; row < end; row++, pixels += p->pitch) {
      if (pixels == first + p->ring_rows * p->pitch) pixels = first;
      lines[count++] = (lw_line){pixels, panel + (tap * axes[1].taps + row - top) * line_weights};
    }
  }
  return count;
}

static float *sums_at(const plan *p, size_t image, size_t panel) {
  return (float *)p->scratch + (image * p->panels + panel) * sums_of_panel(p) * p->nr;
}

static void average_panels(void *user, size_t thread, size_t begin, size_t end) {
  (void)thread;
  const plan *p = user;
  const lw_convolution *conv = p->conv;
  const double pixels =
      (double)(conv->axes[0].output * conv->axes[1].output * conv->axes[2].output);
  for (; begin < end; begin++) {
    const size_t image = begin / p->panels, column = begin % p->panels * p->nr;
    const lw_dtype dtype = conv->epilogue.dtype;
    lw_patch_kernels_for(conv->cpu)->average(
        sums_at(p, image, begin % p->panels), sums_of_panel(p), pixels, dtype,
        (char *)conv->means + lw_dtype_bytes(dtype, image * conv->channels + column),
        LW_MIN(conv->channels - column, p->nr));
  }
}

static bool items_are_images(const plan *p) { return p->items == p->conv->images * p->panels; }

static void run_item(const plan *p, size_t thread, size_t index, lists *l) {
  const lw_convolution *conv = p->conv;
  const lw_conv_axis *axes = conv->axes;
  const lw_patch_kernels *kernels = lw_patch_kernels_for(conv->cpu);
  item it = item_of(p, thread, index);
  it.lists = l;
  if (conv->expansion) start_expanding(&it, index);
  const float *panel = lw_panel_at(conv, it.column, (float *)((char *)it.ring + p->ring_bytes));
  const lw_epilogue epilogue = lw_epilogue_from(&conv->epilogue, 0, it.column);
  lw_line lines[MAX_LINES];
  lw_sliding_job job = {.lines = lines,
                        .taps = (int)axes[2].taps,
                        .stride = (int)axes[2].stride,
                        .pixels = (size_t)it.width,
                        .columns = it.columns,
                        .epilogue = &epilogue,
                        .output_step = conv->channels,
                        .unpadded = {p->in_place, it.left, axes[2].input, axes[2].input_stride}};
  float *sums = conv->averages ? sums_at(p, it.image, it.panel) + it.strip * p->nr : NULL;
  const ptrdiff_t image_row = (ptrdiff_t)it.image * axes[0].output * axes[1].output;
  for (; it.y < it.end_y; it.y++) {
    const ptrdiff_t row = it.z * axes[1].output + it.y;
    job.line_count = list_lines(&it, panel, lines);
    job.output = (size_t)((image_row + row) * axes[2].output + it.x) * conv->channels;
    if (sums) job.sums = sums + (size_t)row * p->strips * p->nr;
    kernels->slide(&job);
  }
}

static void run_items(void *user, size_t thread, size_t begin, size_t end) {
  const plan *p = user;
  lists l;
  l.width = l.windows.rows = 0;
  for (size_t index = begin; index < end; index++) run_item(p, thread, index, &l);
  if (p->conv->averages && items_are_images(p)) average_panels(user, thread, begin, end);
}

static size_t scratch_bytes(const lw_convolution *conv) {
  const plan p = plan_of(conv);
  return p.sums_bytes + lw_scratch_of_all(lw_pool_threads(conv->pool), p.thread_bytes);
}

static bool applies(const lw_convolution *conv) {
  const lw_conv_axis *axes = conv->axes, *last = &axes[LW_MAX_SPATIAL - 1];
  return lw_conv_depthwise.applies(conv) && !conv->transposed && conv->weights.kernel &&
         conv->groups == conv->channels && conv->weights.n == conv->groups &&
         axes[0].taps * axes[1].taps <= MAX_LINES && axes[1].dilation == 1 && last->dilation == 1 &&
         last->stride <= 2 && (last->taps == 3 || last->taps == 5 || last->taps == 7);
}

static double cost(const lw_convolution *conv) { return 2 * lw_conv_products(conv); }

static void run(const lw_convolution *conv, void *scratch) {
  LW_ASSERT(lw_conv_is_valid(conv) && applies(conv));
  LW_ASSERT(!conv->expansion ||
            (lw_can_expand(conv->expansion, conv) && !conv->expansion->epilogue.combine));
  plan p = plan_of(conv);
  p.scratch = scratch;
  lw_parallel_split(conv->pool, p.items, p.tasks, run_items, &p, true);
  if (conv->averages && !items_are_images(&p))
    lw_parallel_ranges(conv->pool, conv->images * p.panels, p.sums_bytes / 8, average_panels, &p);
}

const lw_conv_method lw_conv_sliding = {"sliding", applies, cost, scratch_bytes, run, NULL, false};

bool lw_can_expand(const lw_convolution *expansion, const lw_convolution *depthwise) {
  const lw_conv_axis *planes = &depthwise->axes[0];
  return lw_conv_direct.applies(expansion) && applies(depthwise) && planes->taps == 1 &&
         planes->output == 1 && !planes->before;
}

// Storing an element and fetching it again costs about as much as so many multiply-adds.
bool lw_expansion_pays(const lw_convolution *expansion) {
  const double saved = 32 * lw_conv_products(expansion) / (double)expansion->weights.k;
  return lw_conv_direct.cost(expansion) - saved <
         lw_cheapest_conv_method(expansion, 0)->cost(expansion);
}
