// Convolution by Winograd's F(4, 4) along one axis. The taps along it are taken four at a time.
// Each such quad meets the input one tile further on, so they all share one transform of it. Taps
// on the other axes just add to the sums, as more channels would.
//
// As in two dimensions, the implicit GEMM's weights are transformed inside the cache, and a tile is
// done again directly if its rounding error could show.
#include "simd/conv/winograd_1d.h"

#include "base/assert.h"
#include "base/winograd_cost.h"
#include "simd/conv/winograd_shared.h"

enum {
  TILE = LW_LINE_TILE,
  POINTS = LW_LINE_POINTS,
  MAX_BLOCK_TILES = 128,
  MAX_PIECE_QUADS = 4,
  MAX_HALO = 96,    // tiles
  PIECE_DEPTH = 64, // the channels whose weights at one point the first-level cache holds
  NEIGHBOURS = LW_LINE_NEIGHBOURS,
  FINISHED_TILES = 2 * NEIGHBOURS,
  LINE = 64,
  LINE_FLOATS = 16,
};

// One phase of the convolution, as lines of outputs along an axis.
typedef struct lines {
  lw_conv_phase phases[LW_MAX_SPATIAL];
  int axis, others[2];
  lw_conv_phase along; // with its taps in the order of the input
  size_t count, tiles; // of each line
  size_t other_taps;
  ptrdiff_t lead; // zeros before the first tap
  size_t quads, piece_quads;
  size_t halo; // how many tiles further on a piece's last quad meets the input
} lines;

static lines lines_of(const lw_convolution *conv, int axis, size_t phase) {
  lines l = {.axis = axis,
             .others = {axis == 0, axis == 2 ? 1 : 2},
             .count = conv->images,
             .other_taps = 1};
  lw_conv_phases(conv, phase, l.phases);
  for (int i = 0; i < 2; i++) {
    l.count *= (size_t)l.phases[l.others[i]].outputs;
    l.other_taps *= (size_t)l.phases[l.others[i]].taps;
  }
  lw_conv_phase *along = &l.along;
  *along = l.phases[axis];
  if (along->taps < 2) return l;
  if (along->tap_input_step < 0) {
    along->first_input += (along->taps - 1) * along->tap_input_step;
    along->first_tap += (along->taps - 1) * along->tap_step;
    along->tap_input_step = -along->tap_input_step;
    along->tap_step = -along->tap_step;
  }
  l.tiles = lw_line_tile_count((size_t)along->outputs, (size_t)along->tap_input_step);
  l.lead = along->taps % TILE == 1 || along->taps % TILE == 2;
  l.quads = lw_divide_up((size_t)along->taps, TILE);
  l.piece_quads = lw_even_piece(l.quads, MAX_PIECE_QUADS, 1);
  l.halo = (l.piece_quads - 1) * (size_t)along->tap_input_step;
  return l;
}

// Infinite if the method does not apply along that axis.
static double cost_along(const lw_convolution *conv, int axis) {
  if (conv->axes[axis].taps < 2 || (conv->axes[axis].stride > 1 && !conv->transposed))
    return INFINITY;
  double total = 0;
  for (size_t i = 0; i < lw_conv_phase_count(conv); i++) {
    const lines l = lines_of(conv, axis, i);
    if (!l.quads || !l.other_taps || l.halo > MAX_HALO) return INFINITY;
    total += lw_winograd_1d_cost(
        (double)l.count * (double)l.tiles, (size_t)l.along.taps, (double)l.other_taps,
        (double)conv->channels / (double)conv->groups, (double)conv->weights.n);
  }
  return total * (double)conv->groups;
}

static int cheapest_axis(const lw_convolution *conv) {
  int best = LW_MAX_SPATIAL - 1;
  for (int axis = best - 1; axis >= 0; axis--)
    if (cost_along(conv, axis) < cost_along(conv, best)) best = axis;
  return best;
}

static double cost(const lw_convolution *conv) { return cost_along(conv, cheapest_axis(conv)); }

static bool applies(const lw_convolution *conv) {
  return !conv->depthwise && lw_winograd_may_run(conv) && isfinite(cost(conv));
}

// An item of work is a block of tiles, by a block of one group's columns. It takes K in pieces.
typedef struct plan {
  const lw_convolution *conv;
  const lw_gemm_kernel *gemm;
  const lw_winograd_1d_kernels *kernels;
  lines lines;
  ptrdiff_t k_strides[LW_MAX_SPATIAL], output_strides[LW_MAX_SPATIAL], output_image;
  size_t channels; // of a group
  size_t piece_depth, depth_pieces, quad_pieces, pieces;
  size_t block_tiles, blocks, block_columns, column_blocks, items;
  bool keeps_weights; // a thread transforms them once, for all its blocks of tiles
  // From one point to the next.
  size_t input_stride, weight_stride, acc_stride;
  size_t weight_floats, thread_floats;
  float *scratch;
} plan;

static void cut_output(plan *p) {
  const lw_convolution *conv = p->conv;
  const size_t nr = p->gemm->nr, mr = p->gemm->mr, n = conv->weights.n, l2 = conv->cpu->l2_bytes;
  const size_t tiles = p->lines.count * p->lines.tiles, wanted = 2 * lw_pool_threads(conv->pool);
  const size_t panel_bytes = p->pieces * POINTS * p->weight_stride * sizeof(float);
  p->block_columns = lw_even_piece(n, 128, nr);
  p->keeps_weights = p->block_columns / nr * panel_bytes <= l2 / 2;
  // Blocks that transform their own weights must be tall to repay that.
  size_t most = LW_MIN(LW_MAX(l2 / 8192, 32), MAX_BLOCK_TILES);
  if (p->keeps_weights)
    most = LW_MIN(most, lw_round_up(LW_MAX(48, 4 * p->lines.halo), 4 * mr));
  else
    p->block_columns = lw_even_piece(n, 64, nr);
  for (;;) {
    // Whatever the threads, a tile has the same neighbours.
    p->block_tiles = lw_even_piece(tiles, most, NEIGHBOURS);
    p->blocks = lw_divide_up(tiles, p->block_tiles);
    p->column_blocks = lw_divide_up(n, p->block_columns);
    p->items = conv->groups * p->column_blocks * p->blocks;
    if (p->items >= wanted || wanted == 2) break;
    if (p->block_columns > nr)
      p->block_columns = lw_round_up(p->block_columns / 2, nr);
    else if (most > 32)
      most /= 2;
    else
      break;
  }
}

static plan plan_of(const lw_convolution *conv, int axis, size_t phase) {
  plan p = {.conv = conv,
            .gemm = lw_float_kernels_for(conv->cpu),
            .kernels = lw_winograd_1d_kernels_for(conv->cpu),
            .lines = lines_of(conv, axis, phase),
            .output_image = (ptrdiff_t)(conv->groups * conv->weights.n),
            .channels = conv->channels / conv->groups};
  const lines *l = &p.lines;
  const size_t nr = p.gemm->nr;
  for (ptrdiff_t i = LW_MAX_SPATIAL - 1, k = (ptrdiff_t)p.channels; i >= 0; i--) {
    p.k_strides[i] = k;
    k *= conv->axes[i].taps;
    p.output_strides[i] = p.output_image;
    p.output_image *= conv->axes[i].output;
  }
  p.piece_depth = lw_even_piece(p.channels, PIECE_DEPTH, LINE_FLOATS);
  p.depth_pieces = lw_divide_up(p.channels, p.piece_depth);
  p.quad_pieces = lw_divide_up(l->quads, l->piece_quads);
  p.pieces = l->other_taps * p.quad_pieces * p.depth_pieces;
  p.weight_stride = lw_odd_lines(l->piece_quads * p.piece_depth * nr);
  cut_output(&p);
  const size_t lines_met = LW_MIN(l->count, p.block_tiles / l->tiles + 2);
  p.input_stride = lw_odd_lines((p.block_tiles + lines_met * l->halo) * p.piece_depth);
  p.acc_stride = lw_odd_lines(p.block_tiles * p.block_columns);
  p.weight_floats =
      POINTS * p.weight_stride * (p.keeps_weights ? p.pieces * p.block_columns / nr : 1);
  p.thread_floats = LINE_FLOATS + POINTS * (p.input_stride + p.acc_stride) + p.weight_floats +
                    lw_round_up(TILE * p.channels, LINE_FLOATS) +
                    lw_scratch_gap(lw_pool_threads(conv->pool)) / sizeof(float);
  return p;
}

// A tile, or just its line.
typedef struct place {
  size_t image;
  ptrdiff_t at[LW_MAX_SPATIAL]; // its first output, counted within the phase
  ptrdiff_t sequence;
} place;

static place place_of(const lines *l, size_t tile) {
  const ptrdiff_t dilation = l->along.tap_input_step, own = (ptrdiff_t)(tile % l->tiles);
  place t = {.image = tile / l->tiles, .sequence = own % dilation};
  t.at[l->axis] = (own - t.sequence) * TILE + t.sequence;
  for (int i = 1; i >= 0; i--) {
    const size_t outputs = (size_t)l->phases[l->others[i]].outputs;
    t.at[l->others[i]] = (ptrdiff_t)(t.image % outputs);
    t.image /= outputs;
  }
  return t;
}

// The `index`th combination of taps on the other axes.
static void other_taps(const lines *l, size_t index, ptrdiff_t taps[LW_MAX_SPATIAL]) {
  const size_t inner = (size_t)l->phases[l->others[1]].taps;
  taps[l->axis] = 0;
  taps[l->others[0]] = (ptrdiff_t)(index / inner);
  taps[l->others[1]] = (ptrdiff_t)(index % inner);
}

static const lw_conv_phase *phase_on(const lines *l, int axis) {
  return axis == l->axis ? &l->along : &l->phases[axis];
}

// Where the tile's first output meets those taps.
static ptrdiff_t position_of(const lines *l, const place *t, const ptrdiff_t *taps, int axis) {
  const lw_conv_phase *p = phase_on(l, axis);
  return p->first_input + t->at[axis] * p->input_step + taps[axis] * p->tap_input_step;
}

// A thread's item at hand.
typedef struct block {
  size_t first, count;           // tiles
  size_t group, column, columns; // the second within the first
  float *input, *acc, *weights, *window;
  bool has_weights;
  // Each tile's place in the transformed input, and its results' in the output, or -1.
  ptrdiff_t inputs[MAX_BLOCK_TILES], outputs[TILE][MAX_BLOCK_TILES];
  // The middle tap, which is the likeliest to meet the input and to matter: its weights in the
  // first panel, and for each tile its line and where the first result meets that.
  const char *middle_weights, *middle_lines[MAX_BLOCK_TILES];
  ptrdiff_t middles[MAX_BLOCK_TILES];
} block;

// The line of the input that a tile meets at those taps, or NULL in the padding.
static const char *line_of(const plan *p, const block *b, const place *t, const ptrdiff_t *taps,
                           size_t channel) {
  const lw_convolution *conv = p->conv;
  ptrdiff_t offset =
      (ptrdiff_t)t->image * conv->image_stride + (ptrdiff_t)(b->group * p->channels + channel);
  for (int i = 0; i < 2; i++) {
    const int axis = p->lines.others[i];
    const ptrdiff_t at = position_of(&p->lines, t, taps, axis);
    if (at < 0 || at >= conv->axes[axis].input) return NULL;
    offset += at * conv->axes[axis].input_stride;
  }
  if (conv->axes[p->lines.axis].input == 0) return NULL;
  return (const char *)conv->input + offset * (ptrdiff_t)lw_dtype_size(conv->dtype);
}

// The weights of those taps, in the panel at `column` of the block.
static const char *weights_of(const plan *p, const block *b, const ptrdiff_t *taps, size_t channel,
                              size_t column) {
  const lw_weights *w = &p->conv->weights;
  ptrdiff_t k = (ptrdiff_t)channel;
  for (int i = 0; i < LW_MAX_SPATIAL; i++) {
    const lw_conv_phase *phase = phase_on(&p->lines, i);
    k += (phase->first_tap + taps[i] * phase->tap_step) * p->k_strides[i];
  }
  const size_t panel = b->group * w->panels + (b->column + column) / w->nr;
  return (const char *)w->data + panel * w->panel_bytes +
         (size_t)k * w->nr * lw_dtype_size(w->dtype);
}

// The tiles from `done` on that lie in one line.
static size_t run_length(const plan *p, const block *b, size_t done) {
  return LW_MIN(b->count - done, p->lines.tiles - (b->first + done) % p->lines.tiles);
}

static void locate(const plan *p, block *b) {
  const lines *l = &p->lines;
  const ptrdiff_t dilation = l->along.tap_input_step;
  const ptrdiff_t step = l->along.output_step * p->output_strides[l->axis];
  ptrdiff_t middle[LW_MAX_SPATIAL];
  for (int i = 0; i < LW_MAX_SPATIAL; i++) middle[i] = l->phases[i].taps / 2;
  b->middle_weights = weights_of(p, b, middle, 0, 0);
  for (size_t tile = 0, slot = 0; tile < b->count; slot += l->halo) {
    place t = place_of(l, b->first + tile);
    ptrdiff_t at = t.at[l->axis], line = (ptrdiff_t)t.image * p->output_image;
    t.at[l->axis] = 0;
    const char *middle_line = line_of(p, b, &t, middle, 0);
    const ptrdiff_t first_middle = position_of(l, &t, middle, l->axis);
    for (int i = 0; i < LW_MAX_SPATIAL; i++)
      line +=
          (l->phases[i].first_output + t.at[i] * l->phases[i].output_step) * p->output_strides[i];
    for (const size_t end = tile + run_length(p, b, tile); tile < end; tile++, slot++, at++) {
      b->inputs[tile] = (ptrdiff_t)(slot * p->piece_depth);
      b->middle_lines[tile] = middle_line;
      b->middles[tile] = first_middle + at;
      for (ptrdiff_t i = 0, x = at; i < TILE; i++, x += dilation)
        b->outputs[i][tile] = x < l->along.outputs ? line + x * step : -1;
      if (++t.sequence == dilation) t.sequence = 0, at += (TILE - 1) * dilation;
    }
  }
}

typedef struct piece {
  ptrdiff_t taps[LW_MAX_SPATIAL]; // its first; along the lines, that may be the leading zero
  size_t index, quads, channel, depth;
} piece;

static piece piece_of(const plan *p, size_t index) {
  const lines *l = &p->lines;
  const size_t quad = index / p->depth_pieces % p->quad_pieces * l->piece_quads;
  piece k = {.index = index,
             .quads = LW_MIN(l->quads - quad, l->piece_quads),
             .channel = index % p->depth_pieces * p->piece_depth};
  k.depth = LW_MIN(p->channels - k.channel, p->piece_depth);
  other_taps(l, index / p->depth_pieces / p->quad_pieces, k.taps);
  k.taps[l->axis] = (ptrdiff_t)quad * TILE - l->lead;
  return k;
}

static void transform_input(const plan *p, const block *b, const piece *k) {
  const lw_convolution *conv = p->conv;
  const lines *l = &p->lines;
  for (size_t tile = 0, count; tile < b->count; tile += count) {
    count = run_length(p, b, tile);
    const place t = place_of(l, b->first + tile);
    const char *line = line_of(p, b, &t, k->taps, k->channel);
    const lw_line_tiles tiles = {.line = line,
                                 .dtype = conv->dtype,
                                 .length = line ? conv->axes[l->axis].input : 0,
                                 .stride = conv->axes[l->axis].input_stride,
                                 .dilation = l->along.tap_input_step,
                                 .position = position_of(l, &t, k->taps, l->axis),
                                 .sequence = t.sequence,
                                 .count = count + l->halo,
                                 .channels = k->depth,
                                 .slope = conv->slope};
    p->kernels->transform_input(&tiles, b->input + b->inputs[tile], p->input_stride,
                                p->piece_depth);
  }
}

static void transform_weights(const plan *p, const block *b, piece k, size_t column, float *to) {
  const size_t count = k.depth * p->gemm->nr;
  ptrdiff_t *tap = &k.taps[p->lines.axis];
  for (size_t quad = 0; quad < k.quads; quad++) {
    const void *taps[TILE];
    for (int i = 0; i < TILE; i++, ++*tap)
      taps[i] = *tap >= 0 && *tap < p->lines.along.taps
                    ? weights_of(p, b, k.taps, k.channel, column)
                    : NULL;
    p->kernels->transform_weights(taps, p->conv->weights.dtype, count, to + quad * count,
                                  p->weight_stride);
  }
}

// What to prefetch: `count` ranges, evenly spaced.
typedef struct stream {
  uintptr_t at;
  size_t bytes, count, done;
  ptrdiff_t step;
} stream;

static stream weights_ahead(const plan *p, const block *b, size_t index, size_t column) {
  const lines *l = &p->lines;
  if (column >= b->columns) column = 0, index++;
  if (b->has_weights || index == p->pieces) return (stream){0};
  piece k = piece_of(p, index);
  const ptrdiff_t end = LW_MIN(k.taps[l->axis] + (ptrdiff_t)k.quads * TILE, l->along.taps);
  k.taps[l->axis] = LW_MAX(k.taps[l->axis], 0);
  const size_t k_bytes = p->gemm->nr * lw_dtype_size(p->conv->weights.dtype);
  return (stream){.at = (uintptr_t)weights_of(p, b, k.taps, k.channel, column),
                  .bytes = k.depth * k_bytes,
                  .count = (size_t)(end - k.taps[l->axis]),
                  .step = l->along.tap_step * p->k_strides[l->axis] * (ptrdiff_t)k_bytes};
}

// What the next block is likely to read, and this one has not.
static stream input_ahead(const plan *p, const block *b) {
  const lw_convolution *conv = p->conv;
  const lines *l = &p->lines;
  const ptrdiff_t stride = conv->axes[l->axis].input_stride;
  if (stride != (ptrdiff_t)p->channels || b->first + b->count == l->count * l->tiles)
    return (stream){0};
  const place t = place_of(l, b->first + b->count);
  ptrdiff_t taps[LW_MAX_SPATIAL];
  other_taps(l, l->other_taps - 1, taps);
  taps[l->axis] = l->along.taps - 1;
  const char *line = line_of(p, b, &t, taps, 0);
  const size_t pixel_bytes = p->channels * lw_dtype_size(conv->dtype);
  return (stream){.at = (uintptr_t)line + (size_t)position_of(l, &t, taps, l->axis) * pixel_bytes,
                  .bytes = (b->count + (size_t)l->along.tap_input_step) * TILE * pixel_bytes,
                  .count = line != NULL};
}

static void prefetch_from(stream *s, lw_gemm_tile *job) {
  job->prefetch = s->count ? s->at + s->done : (uintptr_t)job->b;
  job->prefetch_step = s->count ? LINE : 0;
  s->done += job->run_count * (job->run_length / LW_PREFETCH_K) * LINE;
  if (!s->count || s->done < s->bytes) return;
  s->at += (uintptr_t)s->step;
  s->done = 0;
  s->count--;
}

// The GEMM of every point, for the panel at `column` of the block.
static void multiply_points(const plan *p, const block *b, const piece *k, size_t column,
                            stream *inputs) {
  const lines *l = &p->lines;
  const lw_epilogue *epilogue = &p->conv->epilogue;
  const size_t nr = p->gemm->nr, size = lw_dtype_size(epilogue->dtype);
  const size_t slot = p->keeps_weights ? column / nr * p->pieces + k->index : 0;
  float *weights = b->weights + slot * POINTS * p->weight_stride;
  if (!b->has_weights) transform_weights(p, b, *k, column, weights);
  stream next_weights = weights_ahead(p, b, k->index, column + nr);
  ptrdiff_t runs[MAX_PIECE_QUADS];
  for (size_t i = 0; i < k->quads; i++)
    runs[i] = (ptrdiff_t)(i * p->piece_depth) * l->along.tap_input_step;
  const size_t skipped = (b->group * p->conv->weights.n + b->column + column) * size;
  lw_gemm_tile job = {
      .n = nr,
      .k = k->index,
      .run_length = k->depth,
      .acc_stride = p->block_columns,
      .targets = {(uintptr_t)epilogue->output + skipped,
                  (uintptr_t)(epilogue->combine ? epilogue->operand : epilogue->output) + skipped},
      .target_size = size};
  const size_t calls = lw_divide_up(b->count, p->gemm->mr);
  const size_t height = b->count / calls, taller = b->count % calls;
  const ptrdiff_t first_tap = k->taps[l->axis];
  for (size_t point = 0; point < POINTS; point++) {
    const size_t first = point == LW_FIRST_TAP_POINT && first_tap < 0;
    const bool ends_early =
        point == LW_LAST_TAP_POINT && first_tap + (ptrdiff_t)k->quads * TILE > l->along.taps;
    job.run_count = k->quads - first - ends_early;
    job.a = b->input + point * p->input_stride;
    job.a_runs = runs + first;
    job.b = weights + point * p->weight_stride + first * k->depth * nr;
    const bool nears_end = k->index + 1 == p->pieces && point < TILE;
    for (size_t i = 0, tile = 0; job.run_count && i < calls; i++, tile += job.m) {
      job.m = height + (i < taller);
      job.a_rows = b->inputs + tile;
      job.target_rows = nears_end ? b->outputs[point] + tile : NULL;
      job.acc = b->acc + point * p->acc_stride + tile * p->block_columns + column;
      prefetch_from(next_weights.count ? &next_weights : inputs, &job);
      p->gemm->ukernel(&job);
    }
  }
}

static bool is_sound(const plan *p, const block *b, size_t tile, size_t column) {
  const lw_convolution *conv = p->conv;
  const lw_conv_axis *axis = &conv->axes[p->lines.axis];
  const lw_weights *weights = &conv->weights;
  lw_witness w = {.weights =
                      b->middle_weights + column * weights->k * lw_dtype_size(weights->dtype),
                  .dtype = conv->dtype,
                  .weight_dtype = weights->dtype,
                  .channels = p->channels,
                  .slope = conv->slope};
  const char *line = b->middle_lines[tile];
  const ptrdiff_t stride = axis->input_stride * (ptrdiff_t)lw_dtype_size(conv->dtype);
  for (ptrdiff_t at = b->middles[tile]; w.count < TILE && b->outputs[w.count][tile] >= 0;
       at += p->lines.along.tap_input_step)
    w.pixels[w.count++] = line && at >= 0 && at < axis->input ? line + at * stride : NULL;
  return p->kernels->vouches(b->acc + tile * p->block_columns + column, p->acc_stride, &w);
}

// As an implicit GEMM, one tap at a time.
static void redo(const plan *p, const block *b, size_t tile, size_t column) {
  const lines *l = &p->lines;
  const place t = place_of(l, b->first + tile);
  const ptrdiff_t run = 0, depth = (ptrdiff_t)p->channels;
  const ptrdiff_t rows[TILE] = {0, depth, 2 * depth, 3 * depth};
  lw_gemm_tile job = {.m = TILE,
                      .n = p->gemm->nr,
                      .a = b->window,
                      .a_rows = rows,
                      .a_runs = &run,
                      .run_count = 1,
                      .run_length = p->channels,
                      .b_dtype = p->conv->weights.dtype,
                      .acc = b->acc + tile * p->block_columns + column,
                      .acc_stride = p->acc_stride};
  lw_pixels pixel = {
      .image = t.image, .count = 1, .channel = b->group * p->channels, .channels = p->channels};
  for (; job.k < l->other_taps * (size_t)l->along.taps; job.k++) {
    ptrdiff_t taps[LW_MAX_SPATIAL];
    other_taps(l, job.k % l->other_taps, taps);
    taps[l->axis] = (ptrdiff_t)(job.k / l->other_taps);
    for (int i = 0; i < LW_MAX_SPATIAL; i++) pixel.at[i] = position_of(l, &t, taps, i);
    for (int i = 0; i < TILE; i++, pixel.at[l->axis] += l->along.tap_input_step)
      lw_stage_pixels(p->conv, &pixel, b->window + rows[i], p->channels);
    job.b = weights_of(p, b, taps, 0, column);
    job.prefetch = (uintptr_t)job.b;
    p->gemm->ukernel(&job);
  }
}

static void transform_output(const plan *p, const block *b, size_t first, size_t count) {
  const size_t width = p->block_columns;
  for (size_t column = 0; column < b->columns; column += p->gemm->nr) {
    unsigned doubtful =
        p->kernels->transform_output(b->acc + first * width + column, p->acc_stride, width, count);
    for (; doubtful; doubtful &= doubtful - 1) {
      const size_t tile = first + (size_t)__builtin_ctz(doubtful);
      if (!is_sound(p, b, tile, column)) redo(p, b, tile, column);
    }
  }
}

static void finish_tiles(const plan *p, const block *b, size_t first, size_t end) {
  const lw_convolution *conv = p->conv;
  const size_t width = p->block_columns;
  for (size_t tile = first; tile < end; tile += NEIGHBOURS)
    transform_output(p, b, tile, LW_MIN(end - tile, NEIGHBOURS));
  const lw_epilogue_kernels *epilogue = lw_epilogue_kernels_for(conv->cpu);
  for (size_t i = 0; i < TILE; i++) {
    for (size_t tile = first, rows; tile < end; tile += rows + 1) {
      for (rows = 0; tile + rows < end && b->outputs[i][tile + rows] >= 0;) rows++;
      const lw_accumulators acc = {
          b->acc + i * p->acc_stride + tile * width, width,     b->outputs[i] + tile, rows,
          b->group * conv->weights.n + b->column,    b->columns};
      if (rows) epilogue->finish(&conv->epilogue, &acc);
    }
  }
}

// A thread's scratch starts with the block of columns that it last had, counted from one.
static size_t *last_columns(const plan *p, size_t thread) {
  return (size_t *)(void *)(p->scratch + thread * p->thread_floats);
}

static void run_item(void *user, size_t thread, size_t item) {
  const plan *p = user;
  size_t *last = last_columns(p, thread);
  block b;
  b.first = item % p->blocks * p->block_tiles;
  b.count = LW_MIN(p->lines.count * p->lines.tiles - b.first, p->block_tiles);
  b.group = item / p->blocks / p->column_blocks;
  b.column = item / p->blocks % p->column_blocks * p->block_columns;
  b.columns = LW_MIN(p->conv->weights.n - b.column, p->block_columns);
  b.input = p->scratch + thread * p->thread_floats + LINE_FLOATS;
  b.acc = b.input + POINTS * p->input_stride;
  b.weights = b.acc + POINTS * p->acc_stride;
  b.window = b.weights + p->weight_floats;
  b.has_weights = p->keeps_weights && *last == item / p->blocks + 1;
  // With fewer than four taps, nothing is ever added at one or both of these points.
  if (!*last && p->lines.along.taps < TILE)
    memset(b.acc + LW_FIRST_TAP_POINT * p->acc_stride, 0, 2 * p->acc_stride * sizeof(float));
  *last = item / p->blocks + 1;
  locate(p, &b);
  stream inputs = input_ahead(p, &b);
  for (size_t i = 0; i < p->pieces; i++) {
    const piece k = piece_of(p, i);
    transform_input(p, &b, &k);
    for (size_t column = 0; column < b.columns; column += p->gemm->nr)
      multiply_points(p, &b, &k, column, &inputs);
  }
  for (size_t tile = 0; tile < b.count; tile += FINISHED_TILES)
    finish_tiles(p, &b, tile, LW_MIN(tile + FINISHED_TILES, b.count));
}

static size_t scratch_bytes(const lw_convolution *conv) {
  const int axis = cheapest_axis(conv);
  size_t most = 0;
  for (size_t i = 0; i < lw_conv_phase_count(conv); i++)
    most = LW_MAX(most, plan_of(conv, axis, i).thread_floats);
  return lw_scratch_of_all(lw_pool_threads(conv->pool), most * sizeof(float));
}

static void run(const lw_convolution *conv, void *scratch) {
  const int axis = cheapest_axis(conv);
  LW_ASSERT(lw_conv_is_valid(conv) && isfinite(cost_along(conv, axis)));
  const size_t threads = lw_pool_threads(conv->pool);
  for (size_t i = 0; i < lw_conv_phase_count(conv); i++) {
    plan p = plan_of(conv, axis, i);
    p.scratch = scratch;
    for (size_t thread = 0; thread < threads; thread++) *last_columns(&p, thread) = 0;
    lw_parallel(conv->pool, p.items, run_item, &p);
  }
}

const lw_conv_method lw_conv_winograd_1d = {.name = "winograd_1d",
                                            .applies = applies,
                                            .cost = cost,
                                            .scratch_bytes = scratch_bytes,
                                            .run = run,
                                            .suits_weights = lw_winograd_suits_weights,
                                            .rounds_by_tiles = true};
