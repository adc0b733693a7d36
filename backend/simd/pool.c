// Pooling and resampling. Each axis's windows are worked out once for each shape. A channels-first
// image that nothing else needs transposed may go as it lies, with each plane an image of its own.
#include <stdlib.h>

#include "backend/simd/engine.h"
#include "backend/simd/rows.h"
#include "fallback/taps.h"
#include "graph/ops/ops.h"
#include "simd/reduce/window.h"

enum { DEPTH, HEIGHT, WIDTH };
enum {
  LEAST_PLANE_WIDTH = 24
}; // of the result, for its middle and for each pixel of a padded edge

// An image of fewer dimensions has one pixel on the leading axes.
typedef struct windows {
  const lw_tensor *x, *out;
  lw_window_mode mode;
  LW_ARRAY(lw_window_side) sides;
  const lw_window_side *of_axis[LW_MAX_SPATIAL];
  size_t lengths[LW_MAX_SPATIAL];
  size_t channels, pixels, cycles;
  size_t regular_begin, regular_end, step; // as in lw_window_line, for a whole line
  lw_tensor planes[2];                     // what x and out then point to
} windows;

static lw_window_mode mode_of(const lw_node *node) {
  const int32_t fn = node->attrs.fn;
  if (node->op == LW_OP_RESAMPLE)
    return lw_resample_is_nearest(fn) ? LW_WINDOW_NEAREST : LW_WINDOW_BLEND;
  return fn == LW_POOL_MAX      ? LW_WINDOW_MAX
         : fn == LW_POOL_ARGMAX ? LW_WINDOW_ARGMAX
                                : LW_WINDOW_AVERAGE;
}

static lw_window_side side_of(lw_window_mode mode, const lw_taps *taps, int64_t length,
                              int64_t stride) {
  lw_window_side side = {.count = (size_t)taps->count};
  if (mode == LW_WINDOW_BLEND) {
    for (int64_t i = 0; i < taps->count; i++) {
      side.blend.offsets[i] = LW_MIN(LW_MAX(taps->first + i, 0), length - 1) * stride;
      side.blend.weights[i] = (float)taps->weights[i];
    }
  } else {
    side.pool.first = taps->count > 0 ? taps->first * stride : 0;
    side.pool.spacing = taps->count > 1 ? taps->spacing * stride : 0;
    side.pool.divisor = taps->count > 0 ? (float)taps->divisor : 1; // no pixels average to zero
  }
  return side;
}

// Returns the most taps that a window has on this axis.
static size_t add_axis(windows *w, const lw_call *call, int32_t axis) {
  const int32_t spatial = axis - (LW_MAX_SPATIAL - (w->x->rank - 2));
  lw_window_side *sides = w->sides.at + w->sides.count;
  w->of_axis[axis] = sides;
  w->lengths[axis] = spatial < 0 ? 1 : (size_t)w->out->dims[spatial + 1];
  w->sides.count += w->lengths[axis];
  if (spatial < 0) {
    sides[0] = side_of(w->mode, &(lw_taps){.count = 1, .divisor = 1, .weights = {1}}, 1, 0);
    return 1;
  }
  size_t most = 0;
  for (size_t at = 0; at < w->lengths[axis]; at++) {
    const lw_taps taps =
        (call->op == LW_OP_RESAMPLE ? lw_resample_taps : lw_pool_taps)(call, spatial, (int64_t)at);
    sides[at] = side_of(w->mode, &taps, w->x->dims[spatial + 1], w->x->strides[spatial + 1]);
    if (w->mode == LW_WINDOW_ARGMAX && taps.count > 0) {
      const int64_t unit = (int64_t)lw_tensor_span(w->x, spatial + 2, w->x->rank - 1);
      sides[at].pool.position = taps.first * unit;
      sides[at].pool.position_step = taps.count > 1 ? taps.spacing * unit : 0;
    }
    most = LW_MAX(most, sides[at].count);
  }
  return most;
}

// From [N, C, spatial...] to [N * C, spatial..., 1].
static lw_tensor planes_of(const lw_tensor *image) {
  lw_tensor planes = *image;
  planes.dims[0] *= image->dims[1];
  for (int32_t axis = 1; axis < image->rank - 1; axis++) planes.dims[axis] = image->dims[axis + 1];
  planes.dims[image->rank - 1] = 1;
  lw_tensor_make_dense(&planes);
  return planes;
}

// The windows of a pool that lie wholly inside the image.
static void find_regular_pixels(windows *w, const lw_window_attrs *attrs) {
  const int32_t last = w->x->rank - 3;
  const lw_window_side *sides = w->of_axis[WIDTH];
  const size_t taps = (size_t)attrs->window.at[last];
  size_t at = 0;
  while (at < w->lengths[WIDTH] && sides[at].count != taps) at++;
  w->regular_begin = at;
  while (at < w->lengths[WIDTH] && sides[at].count == taps) at++;
  w->regular_end = at;
  w->step = (size_t)attrs->stride.at[last];
}

static bool is_planar(const lw_step *step) { return step->claim->covered_count > 1; }

static lw_status reshape(lw_step *step, lw_error *error) {
  windows *w = step->state;
  const lw_node *node = lw_step_node(step);
  w->x = lw_step_tensor(step, step->reads[0]);
  w->out = lw_step_tensor(step, step->writes[0]);
  if (is_planar(step)) {
    w->planes[0] = planes_of(w->x), w->planes[1] = planes_of(w->out);
    w->x = &w->planes[0], w->out = &w->planes[1];
  }
  w->mode = mode_of(node);
  w->channels = lw_row_width(w->out);
  w->pixels = lw_tensor_count(w->out) / w->channels;

  size_t side_count = LW_MAX_SPATIAL;
  for (int32_t axis = 1; axis < w->out->rank - 1; axis++) side_count += (size_t)w->out->dims[axis];
  w->sides.count = 0;
  if (!LW_RESERVE(w->sides, side_count)) return lw_no_memory(error);
  const lw_attrs attrs = lw_attrs_evaluate(node, step->env->numbers);
  const lw_call call = {
      .op = node->op, .attrs = &attrs, .inputs = &w->x, .input_count = 1, .outputs = &w->out};
  w->cycles = is_planar(step) ? w->pixels : w->pixels * (4 + w->channels / 8);
  for (int32_t axis = DEPTH; axis <= WIDTH; axis++) w->cycles *= add_axis(w, &call, axis);
  if (is_planar(step) && node->op == LW_OP_POOL) find_regular_pixels(w, &attrs.window);
  return LW_OK;
}

static bool repeats(const lw_window_line *line, const lw_window_line *last) {
  return line->mode == LW_WINDOW_NEAREST && line->widths == last->widths &&
         line->image == last->image && line->depth == last->depth &&
         line->height->pool.first == last->height->pool.first;
}

static void gather_pixels(void *user, size_t thread, size_t pixel, size_t end) {
  (void)thread;
  const lw_step *step = user;
  const windows *w = step->state;
  lw_window_line last = {0};
  while (pixel < end) {
    const size_t column = pixel % w->lengths[WIDTH], row = pixel / w->lengths[WIDTH];
    const size_t plane = row / w->lengths[HEIGHT], image = plane / w->lengths[DEPTH];
    lw_window_line line = {.mode = w->mode,
                           .dtype = w->x->dtype,
                           .image = lw_tensor_at(w->x, (int64_t)image * w->x->strides[0]),
                           .out = lw_tensor_at(w->out, (int64_t)(pixel * w->channels)),
                           .pixels = LW_MIN(end - pixel, w->lengths[WIDTH] - column),
                           .channels = w->channels,
                           .depth = &w->of_axis[DEPTH][plane % w->lengths[DEPTH]],
                           .height = &w->of_axis[HEIGHT][row % w->lengths[HEIGHT]],
                           .widths = &w->of_axis[WIDTH][column]};
    line.regular_begin = LW_MAX(w->regular_begin, column) - column;
    line.regular_end = LW_MIN(LW_MAX(w->regular_end, column) - column, line.pixels);
    line.step = w->step;
    if (is_planar(step) && repeats(&line, &last))
      memcpy(line.out, last.out, lw_dtype_bytes(line.dtype, line.pixels));
    else
      lw_window_kernels_for(&step->env->target.cpu)->gather(&line);
    last = line;
    pixel += line.pixels;
  }
}

static lw_status run(lw_step *step, lw_error *error) {
  (void)error;
  windows *w = step->state;
  w->planes[0].data = lw_step_tensor(step, step->reads[0])->data;
  w->planes[1].data = lw_step_tensor(step, step->writes[0])->data;
  lw_parallel_ranges(step->env->pool, w->pixels, w->cycles, gather_pixels, step);
  return LW_OK;
}

static void destroy(lw_step *step) { free(((windows *)step->state)->sides.at); }

static const lw_runner runner = {
    .state_bytes = sizeof(windows), .reshape = reshape, .run = run, .destroy = destroy};

static void name_kernel(const lw_offer *offer, lw_claim *claim) {
  const lw_dtype dtype = lw_dtype_of(offer->graph, offer->node->inputs[0]);
  const bool resamples = offer->node->op == LW_OP_RESAMPLE;
  claim->tier = lw_window_tier(&offer->target->cpu);
  claim->kernel = resamples ? LW_KERNEL_NAME("resample", dtype) : LW_KERNEL_NAME("pool", dtype);
}

static bool suits_planes(const lw_graph *graph, const lw_node *node) {
  const lw_type *out = lw_type_of(graph, node->outputs[0]);
  const int64_t width = lw_size_max(&graph->sizes, lw_dim_from_end(out, 2));
  if (!lw_computes_in_f32(out->dtype) || width < LEAST_PLANE_WIDTH) return false;
  if (node->op == LW_OP_RESAMPLE)
    return mode_of(node) == LW_WINDOW_NEAREST && !node->attrs.resample.antialias;
  const lw_window_attrs *attrs = &node->attrs.window;
  const int64_t stride = lw_size_max(&graph->sizes, attrs->stride.at[out->rank - 3]);
  const int64_t edge = lw_size_max(&graph->sizes, attrs->before.at[out->rank - 3]);
  return mode_of(node) != LW_WINDOW_ARGMAX && stride <= 2 && width / LEAST_PLANE_WIDTH > edge;
}

const char *lw_simd_claim_planes(const lw_offer *offer, lw_claim *claim) {
  const lw_moved_axis moved = lw_find_moved_axis(offer);
  if (moved.axis != 1 || !suits_planes(offer->graph, offer->node))
    return "it suits channels-last images";
  name_kernel(offer, claim);
  claim->method = "planes";
  lw_claim_unmoved(&moved, claim, &runner);
  return NULL;
}

const char *lw_simd_claim_pool(const lw_offer *offer, lw_claim *claim) {
  const lw_node *node = offer->node;
  if (node->op == LW_OP_RESAMPLE && node->attrs.resample.antialias)
    return "no SIMD kernel has this function";
  name_kernel(offer, claim);
  return lw_claim_alone(offer, claim, &runner, LW_NEED_ROWS);
}
