// A small depthwise convolution of a channels-first image that nothing else needs transposed, on
// the kernel for windows. A row of the result is one long pixel, which blends the rows of a padded
// copy at each tap's offset. A row of ones is the bias's tap.
#include "backend/simd/conv.h"
#include "backend/simd/engine.h"
#include "backend/simd/rows.h"
#include "simd/reduce/window.h"

enum { HEIGHT, WIDTH };
enum { MAX_DILATION = 16 }; // of the rows, since a band holds all that lie between the taps
enum { MAX_TAPS = 25, LEAST_WIDTH = 32, BAND_FLOATS = 4 << 10 };

typedef struct side {
  int64_t input, output, taps, dilation, before;
} side;

// An item is a band of rows in one plane.
typedef struct planes {
  side sides[2];
  int64_t channels, pitch, band_rows;
  size_t bands, items, staged_bytes, thread_bytes;
} planes;

static int64_t reach(const side *s, int64_t outputs) {
  return outputs + (s->taps - 1) * s->dilation;
}

static lw_status reshape(lw_step *step, lw_error *error) {
  (void)error;
  planes *p = step->state;
  const lw_node *node = lw_step_node(step);
  const lw_window_attrs *window = &node->attrs.window;
  const lw_tensor *x = lw_step_tensor(step, step->claim->reads[0]),
                  *out = lw_step_tensor(step, step->writes[0]),
                  *weight = lw_step_tensor(step, node->inputs[1]);
  const side *down = &p->sides[HEIGHT];
  p->sides[HEIGHT] = (side){1, 1, 1, 1, 0};
  for (int32_t i = 0; i < window->stride.count; i++)
    p->sides[i + 2 - window->stride.count] =
        (side){x->dims[i + 2], out->dims[i + 2], weight->dims[i + 1], window->dilation.at[i],
               window->before.at[i]};
  p->channels = x->dims[1];
  // The first tap of each row then loads whole cache lines.
  p->pitch = (int64_t)lw_round_up((size_t)reach(&p->sides[WIDTH], p->sides[WIDTH].output),
                                  LW_ALIGNMENT / sizeof(float));
  p->band_rows = LW_MIN(LW_MAX(BAND_FLOATS / p->pitch, reach(down, 1)), down->output);
  p->bands = lw_divide_up((size_t)down->output, (size_t)p->band_rows);
  p->items = (size_t)(x->dims[0] * p->channels) * p->bands;
  const size_t floats = (size_t)((reach(down, p->band_rows) + 1) * p->pitch);
  p->staged_bytes = lw_round_up(floats * sizeof(float), LW_ALIGNMENT);
  p->thread_bytes = p->staged_bytes + lw_scratch_gap(step->env->threads);
  step->scratch_bytes = lw_scratch_of_all(step->env->threads, p->thread_bytes);
  step->flops = 2 * lw_tensor_count(out) * (size_t)(down->taps * p->sides[WIDTH].taps);
  return LW_OK;
}

// The columns of padding stay as they are.
static void copy_band(const planes *p, const float *plane, int64_t top, int64_t rows, float *to) {
  const side *across = &p->sides[WIDTH];
  const size_t bytes = (size_t)across->input * sizeof *to;
  for (int64_t y = top; y < top + rows; y++, to += p->pitch) {
    if (y >= 0 && y < p->sides[HEIGHT].input)
      memcpy(to + across->before, plane + y * across->input, bytes);
    else
      memset(to + across->before, 0, bytes);
  }
}

static size_t list_taps(const planes *p, const float *weights, lw_window_tap *taps) {
  const side *down = &p->sides[HEIGHT], *across = &p->sides[WIDTH];
  size_t count = 0;
  for (int64_t y = 0; y < down->taps; y++)
    for (int64_t x = 0; x < across->taps; x++, count++)
      taps[count] =
          (lw_window_tap){y * down->dilation * p->pitch + x * across->dilation, weights[count]};
  return count;
}

static void convolve_bands(void *user, size_t thread, size_t item, size_t end) {
  const lw_step *step = user;
  const planes *p = step->state;
  const side *down = &p->sides[HEIGHT], *across = &p->sides[WIDTH];
  const lw_value *inputs = lw_step_node(step)->inputs;
  const float *x = lw_step_tensor(step, step->claim->reads[0])->data;
  const float *weights = lw_step_tensor(step, inputs[1])->data;
  const float *biases = inputs[2] == LW_NO_VALUE ? NULL : lw_step_tensor(step, inputs[2])->data;
  float *out = lw_step_tensor(step, step->writes[0])->data;
  float *ones = (float *)((char *)step->scratch + thread * p->thread_bytes),
        *band = ones + p->pitch;
  memset(ones, 0, p->staged_bytes);
  for (int64_t i = 0; i < across->output; i++) ones[i] = 1;
  for (; item < end; item++) {
    const int64_t plane = (int64_t)(item / p->bands), channel = plane % p->channels;
    const int64_t first = (int64_t)(item % p->bands) * p->band_rows;
    const int64_t rows = LW_MIN(p->band_rows, down->output - first);
    copy_band(p, x + plane * down->input * across->input, first - down->before, reach(down, rows),
              band);
    lw_window_tap taps[MAX_TAPS + 1];
    const size_t count = list_taps(p, weights + channel * down->taps * across->taps, taps);
    const lw_window_side window = {.count = count + (biases != NULL), .list = taps};
    for (int64_t y = 0; y < rows; y++) {
      if (biases) taps[count] = (lw_window_tap){-(y + 1) * p->pitch, biases[channel]};
      lw_window_kernels_for(&step->env->target.cpu)
          ->gather(
              &(lw_window_line){.mode = LW_WINDOW_LIST,
                                .dtype = LW_F32,
                                .image = band + y * p->pitch,
                                .out = out + (plane * down->output + first + y) * across->output,
                                .pixels = 1,
                                .channels = (size_t)across->output,
                                .depth = lw_flat_side(),
                                .height = lw_flat_side(),
                                .widths = &window});
    }
  }
}

static lw_status run(lw_step *step, lw_error *error) {
  (void)error;
  const planes *p = step->state;
  lw_parallel_ranges(step->env->pool, p->items, step->flops / 16, convolve_bands, step);
  return LW_OK;
}

static bool suits_planes(const lw_graph *graph, const lw_node *node) {
  const lw_window_attrs *window = &node->attrs.window;
  const lw_type *out = lw_type_of(graph, node->outputs[0]);
  const lw_type *weight = lw_type_of(graph, node->inputs[1]);
  if (lw_conv_refusal(graph, node) || window->transposed || window->stride.count > 2) return false;
  for (int32_t i = 0; i < window->stride.count; i++)
    if (window->stride.at[i] != 1 || window->before.at[i] < 0 || window->after.at[i] < 0)
      return false;
  if (window->stride.count == 2 && window->dilation.at[HEIGHT] > MAX_DILATION) return false;
  return out->dtype == LW_F32 && lw_is_constant(graph, node->inputs[1]) &&
         lw_dtype_of(graph, node->inputs[0]) == LW_F32 && weight->dtype == LW_F32 &&
         weight->dims[0] == window->groups && lw_dim_from_end(weight, 1) == 1 &&
         lw_type_count(weight) <= MAX_TAPS * window->groups &&
         lw_size_max(&graph->sizes, lw_dim_from_end(out, 2)) >= LEAST_WIDTH;
}

const char *lw_simd_claim_depthwise_planes(const lw_offer *offer, lw_claim *claim) {
  static const lw_runner runner = {.state_bytes = sizeof(planes), .reshape = reshape, .run = run};
  const lw_moved_axis moved = lw_find_moved_axis(offer);
  if (moved.axis != 1 || !suits_planes(offer->graph, offer->node))
    return "it suits channels-last images";
  claim->kernel = "depthwise.f32";
  claim->method = "planes";
  claim->tier = lw_window_tier(&offer->target->cpu);
  lw_claim_unmoved(&moved, claim, &runner);
  lw_claim_read(claim, offer->node->inputs[1], LW_NEED_DENSE);
  lw_claim_read(claim, offer->node->inputs[2], LW_NEED_DENSE);
  return NULL;
}
