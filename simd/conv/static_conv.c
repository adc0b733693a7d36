#include "simd/conv/static_conv.h"

#include "base/assert.h"
#include "base/quantized_values.h"

enum { LINE = 64, MOST_TILES = 10, FEWEST_TILES = 4, TASKS_PER_THREAD = 4, DEPTHWISE_ROWS = 32 };

// Packed weights are a record for each group, or one in all if the convolution is depthwise:
// int32 offsets, gains and shifts for `columns` channels, then the codes.
typedef struct record {
  size_t columns, steps, bytes;
} record;

static record record_of(const lw_static_conv *conv) {
  const bool depthwise = lw_static_is_depthwise(conv);
  const size_t width = LW_MAX(conv->kernels->shape().width, LW_QBLOCK);
  record r = {.columns = lw_round_up(depthwise ? conv->groups : conv->outputs, width),
              .steps = lw_divide_up(conv->depth, LW_QBLOCK)};
  r.bytes = r.columns * (3 * sizeof(float) + (depthwise ? conv->depth : r.steps * LW_QBLOCK));
  return r;
}

static uint8_t *codes_of(const record *r, const void *start) {
  return (uint8_t *)start + 3 * sizeof(float) * r->columns;
}

size_t lw_static_packed_bytes(const lw_static_conv *conv) {
  return record_of(conv).bytes * (lw_static_is_depthwise(conv) ? 1 : conv->groups);
}

static int32_t code_at(const lw_tensor *codes, size_t index) {
  if (codes->dtype == LW_I8) return ((const int8_t *)codes->data)[index];
  return (int32_t)lw_load_number(codes->data, LW_I4, (ptrdiff_t)index);
}

void lw_static_pack_channel(const lw_static_conv *conv, const lw_tensor *codes, size_t channel,
                            float gain, float shift, void *packed) {
  LW_ASSERT((codes->dtype == LW_I8 || codes->dtype == LW_I4) &&
            channel < conv->groups * conv->outputs);
  const record r = record_of(conv);
  const lw_static_shape shape = conv->kernels->shape();
  const bool depthwise = lw_static_is_depthwise(conv);
  const size_t column = depthwise ? channel : channel % conv->outputs;
  char *start = (char *)packed + (depthwise ? 0 : channel / conv->outputs * r.bytes);
  uint8_t *weights = codes_of(&r, start);
  uint8_t *lane =
      weights + column / shape.width * shape.width * r.steps * LW_QBLOCK + column % shape.width * 4;
  int32_t total = 0;
  // Past the depth, the input is zero, so the weights may be anything.
  for (size_t k = 0; k < conv->depth; k++) {
    const int32_t code = code_at(codes, channel * conv->depth + k);
    total += code;
    if (depthwise)
      weights[k * r.columns + column] = (uint8_t)code;
    else
      lane[k / 4 * 4 * shape.width + k % 4] = (uint8_t)(code + shape.weight_bias);
  }
  ((int32_t *)start)[column] = -conv->zero * total;
  ((float *)start)[r.columns + column] = gain;
  ((float *)start)[2 * r.columns + column] = shift;
}

// A task's own memory.
typedef struct workspace {
  int32_t *acc, *starts;
  const int8_t **taps; // a pointer for each tap of each row, if depthwise
  int8_t *row;         // each row's codes in a tile, or, if depthwise, a pixel of padding
  char *tiles;
  size_t bytes;
} workspace;

static void *take(size_t *used, void *scratch, size_t bytes) {
  void *part = scratch ? (char *)scratch + *used : NULL;
  *used += lw_round_up(bytes, LINE);
  return part;
}

static workspace workspace_of(const lw_static_conv *conv, void *scratch) {
  const bool depthwise = lw_static_is_depthwise(conv);
  const size_t rows = conv->block_rows, depth = lw_round_up(conv->depth, LW_QBLOCK);
  workspace w = {0};
  w.acc = take(&w.bytes, scratch, rows * LW_SUM_STRIP * sizeof(int32_t));
  w.starts = take(&w.bytes, scratch, rows * sizeof(int32_t));
  w.taps = (const int8_t **)take(&w.bytes, scratch, depthwise ? rows * depth * sizeof(void *) : 0);
  w.row = take(&w.bytes, scratch, depthwise ? conv->groups : depth * conv->kernels->shape().mr);
  w.tiles =
      take(&w.bytes, scratch, depthwise ? 0 : rows * depth * conv->kernels->shape().operand_size);
  return w;
}

void lw_plan_static_conv(lw_static_conv *conv, const lw_cpu *cpu, size_t threads) {
  LW_ASSERT(conv->depth <= LW_MAX_STATIC_DEPTH);
  const lw_static_shape shape = conv->kernels->shape();
  const bool depthwise = lw_static_is_depthwise(conv);
  const size_t groups = depthwise ? 1 : conv->groups;
  const size_t wanted = threads > 1 ? lw_divide_up(TASKS_PER_THREAD * threads, groups) : 1;
  conv->rows = conv->images;
  for (int axis = 0; axis < LW_MAX_SPATIAL; axis++) conv->rows *= (size_t)conv->axes[axis].output;

  // A block's input stays in L2, and is tall enough to pay for reading the weights once more.
  const size_t tiles = lw_divide_up(conv->rows, shape.mr);
  const size_t fit = cpu->l2_bytes / 2 / (shape.mr * conv->depth * shape.operand_size);
  const size_t most = LW_MAX(LW_MIN(LW_MIN(fit, tiles / wanted), MOST_TILES), FEWEST_TILES);
  conv->row_blocks = lw_divide_up(tiles, most);
  conv->block_rows = lw_divide_up(tiles, conv->row_blocks) * shape.mr;
  if (depthwise) conv->block_rows = DEPTHWISE_ROWS;
  conv->row_blocks = lw_divide_up(conv->rows, conv->block_rows);

  const size_t strips = lw_divide_up(depthwise ? conv->groups : conv->outputs, LW_SUM_STRIP);
  conv->column_blocks = 1;
  while (conv->row_blocks * conv->column_blocks < wanted && 2 * conv->column_blocks <= strips)
    conv->column_blocks *= 2;
  conv->tasks = groups * conv->row_blocks * conv->column_blocks;
  conv->scratch_bytes = workspace_of(conv, NULL).bytes;
}

// An output pixel.
typedef struct position {
  size_t image;
  int64_t at[LW_MAX_SPATIAL];
} position;

static position position_of(const lw_static_conv *conv, size_t row) {
  position p;
  for (int axis = LW_MAX_SPATIAL - 1; axis >= 0; axis--) {
    p.at[axis] = (int64_t)(row % (size_t)conv->axes[axis].output);
    row /= (size_t)conv->axes[axis].output;
  }
  p.image = row;
  return p;
}

static void advance(const lw_static_conv *conv, position *p) {
  for (int axis = LW_MAX_SPATIAL - 1; axis >= 0; axis--) {
    if (++p->at[axis] < conv->axes[axis].output) return;
    p->at[axis] = 0;
  }
  p->image++;
}

static int64_t source_of(const lw_static_axis *axis, int64_t at, int64_t tap) {
  return at * axis->stride + tap * axis->dilation - axis->before;
}

static bool is_inside(const lw_static_axis *axis, int64_t source) {
  return source >= 0 && source < axis->input;
}

// The line of pixels under taps (z, y) of the window, or NULL if that is padding.
static const int8_t *line_under(const lw_static_conv *conv, const position *p, int64_t z,
                                int64_t y) {
  const lw_static_axis *axes = conv->axes;
  z = source_of(&axes[0], p->at[0], z);
  y = source_of(&axes[1], p->at[1], y);
  if (!is_inside(&axes[0], z) || !is_inside(&axes[1], y)) return NULL;
  const int64_t line = ((int64_t)p->image * axes[0].input + z) * axes[1].input + y;
  return conv->input + (size_t)(line * axes[2].input) * conv->groups * conv->channels;
}

static void copy_line(const lw_static_conv *conv, const int8_t *line, int64_t at, int8_t *to) {
  const lw_static_axis *axis = &conv->axes[2];
  const size_t channels = conv->channels;
  const int64_t first = source_of(axis, at, 0);
  if (line && conv->groups == 1 && axis->dilation == 1 && first >= 0 &&
      first + axis->taps <= axis->input) {
    memcpy(to, line + (size_t)first * channels, (size_t)axis->taps * channels);
    return;
  }
  for (int64_t tap = 0; tap < axis->taps; tap++, to += channels) {
    const int64_t x = source_of(axis, at, tap);
    if (line && is_inside(axis, x))
      memcpy(to, line + (size_t)x * conv->groups * channels, channels);
    else
      memset(to, conv->zero, channels);
  }
}

// A group's codes under the window, in place if they lie together in whole steps, else in `row`.
static const int8_t *gather(const lw_static_conv *conv, const position *p, size_t group,
                            int8_t *row) {
  const lw_static_axis *axes = conv->axes;
  const size_t offset = group * conv->channels;
  if (conv->depth == conv->channels && conv->depth % LW_QBLOCK == 0) {
    const int8_t *line = line_under(conv, p, 0, 0);
    const int64_t x = source_of(&axes[2], p->at[2], 0);
    if (line && is_inside(&axes[2], x))
      return line + (size_t)x * conv->groups * conv->channels + offset;
  }
  int8_t *to = row;
  for (int64_t z = 0; z < axes[0].taps; z++) {
    for (int64_t y = 0; y < axes[1].taps; y++, to += (size_t)axes[2].taps * conv->channels) {
      const int8_t *line = line_under(conv, p, z, y);
      copy_line(conv, line ? line + offset : NULL, p->at[2], to);
    }
  }
  return row;
}

// The rows and columns of one task.
typedef struct block {
  size_t group, row, rows, column, end;
} block;

static void prepare_tiles(const lw_static_conv *conv, const block *b, const workspace *w) {
  const lw_static_shape shape = conv->kernels->shape();
  const size_t steps = lw_divide_up(conv->depth, LW_QBLOCK),
               row_bytes = LW_QBLOCK * shape.operand_size;
  for (size_t row = 0; row < shape.mr; row++)
    memset(w->row + row * steps * LW_QBLOCK + conv->depth, 0, steps * LW_QBLOCK - conv->depth);
  position p = position_of(conv, b->row);
  for (size_t first = 0; first < b->rows; first += shape.mr) {
    const size_t rows = LW_MIN(b->rows - first, shape.mr);
    char *tile = w->tiles + first * steps * row_bytes;
    // Reading a row straight after gathering it would wait for its small stores.
    const int8_t *codes[LW_MAX_STATIC_ROWS];
    for (size_t row = 0; row < rows; row++, advance(conv, &p))
      codes[row] = gather(conv, &p, b->group, w->row + row * steps * LW_QBLOCK);
    for (size_t row = 0; row < rows; row++)
      w->starts[first + row] =
          conv->kernels->store_row(codes[row], steps, tile + row * row_bytes, rows * row_bytes);
  }
}

static void prepare_taps(const lw_static_conv *conv, const block *b, const workspace *w) {
  const lw_static_axis *axes = conv->axes;
  const int8_t **tap = w->taps;
  memset(w->row, conv->zero, conv->groups);
  position p = position_of(conv, b->row);
  for (size_t row = 0; row < b->rows; row++, advance(conv, &p)) {
    for (int64_t line_index = 0; line_index < axes[0].taps * axes[1].taps; line_index++) {
      const int8_t *line =
          line_under(conv, &p, line_index / axes[1].taps, line_index % axes[1].taps);
      for (int64_t i = 0; i < axes[2].taps; i++) {
        const int64_t x = source_of(&axes[2], p.at[2], i);
        *tap++ = line && is_inside(&axes[2], x) ? line + (size_t)x * conv->groups : w->row;
      }
    }
  }
}

static void multiply_strip(const lw_static_conv *conv, const block *b, const workspace *w,
                           const uint8_t *panel, size_t columns) {
  const lw_static_shape shape = conv->kernels->shape();
  const size_t steps = lw_divide_up(conv->depth, LW_QBLOCK);
  const size_t panel_bytes = steps * LW_QBLOCK * shape.width;
  // The ending reads whole steps of sums.
  for (size_t column = 0; column < lw_round_up(columns, LW_QBLOCK); column += shape.width) {
    lw_static_tile tile = {
        .steps = steps, .panel = panel, .prefetch = (uintptr_t)panel + panel_bytes};
    for (size_t first = 0; first < b->rows; first += shape.mr) {
      tile.rows = LW_MIN(b->rows - first, shape.mr);
      tile.input = w->tiles + first * steps * LW_QBLOCK * shape.operand_size;
      tile.starts = w->starts + first;
      tile.acc = w->acc + first * LW_SUM_STRIP + column;
      conv->kernels->multiply(&tile);
      if (tile.prefetch + steps * LINE < (uintptr_t)panel + 2 * panel_bytes)
        tile.prefetch += steps * LINE;
    }
    panel += panel_bytes;
  }
}

static block block_of(const lw_static_conv *conv, size_t task) {
  const size_t columns = lw_static_is_depthwise(conv) ? conv->groups : conv->outputs;
  const size_t strips = lw_divide_up(columns, LW_SUM_STRIP);
  const size_t part = task / conv->row_blocks % conv->column_blocks;
  block b = {.group = task / conv->row_blocks / conv->column_blocks,
             .row = task % conv->row_blocks * conv->block_rows,
             .column = strips * part / conv->column_blocks * LW_SUM_STRIP,
             .end = LW_MIN(strips * (part + 1) / conv->column_blocks * LW_SUM_STRIP, columns)};
  b.rows = LW_MIN(conv->rows - b.row, conv->block_rows);
  return b;
}

void lw_run_static_conv(const lw_static_conv *conv, size_t task, void *scratch) {
  LW_ASSERT(task < conv->tasks);
  const bool depthwise = lw_static_is_depthwise(conv);
  const block b = block_of(conv, task);
  const workspace w = workspace_of(conv, scratch);
  const record r = record_of(conv);
  const void *start = (const char *)conv->packed + b.group * r.bytes;
  (depthwise ? prepare_taps : prepare_tiles)(conv, &b, &w);
  for (size_t column = b.column; column < b.end; column += LW_SUM_STRIP) {
    lw_static_patch patch = {.rows = b.rows,
                             .columns = LW_MIN(b.end - column, LW_SUM_STRIP),
                             .stride = conv->groups * conv->outputs,
                             .acc = w.acc,
                             .offsets = (const int32_t *)start + column,
                             .gains = (const float *)start + r.columns + column,
                             .shifts = (const float *)start + 2 * r.columns + column};
    if (!depthwise)
      multiply_strip(conv, &b, &w, codes_of(&r, start) + column * r.steps * LW_QBLOCK,
                     patch.columns);
    for (size_t row = 0; depthwise && row < b.rows; row++)
      conv->kernels->multiply_depthwise(w.taps + row * conv->depth, conv->depth,
                                        (const int8_t *)codes_of(&r, start), r.columns, column,
                                        patch.columns, w.acc + row * LW_SUM_STRIP);
    const size_t at = b.row * patch.stride + b.group * conv->outputs + column;
    patch.output = (char *)conv->output + at * lw_dtype_size(conv->requantization.dtype);
    if (conv->residual)
      patch.residual =
          (const char *)conv->residual + at * lw_dtype_size(conv->requantization.residual_dtype);
    conv->kernels->finish(&conv->requantization, &patch);
  }
}
