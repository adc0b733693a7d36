// roi_align, on the kernel for windows. Each thread works out the taps of the regions that it
// takes.
#include "fallback/regions.h"

#include "backend/simd/engine.h"
#include "backend/simd/rows.h"
#include "simd/reduce/window.h"

enum { HEIGHT, WIDTH };

typedef struct regions {
  const lw_tensor *inputs[2], *out;
  lw_call call;
  size_t most_taps[2], thread_bytes;
} regions;

// One thread's scratch memory.
typedef struct workspace {
  lw_window_side *widths;
  lw_region_tap *found;
  lw_window_tap *taps[2]; // of one row of bins, and of each column
} workspace;

static size_t found_count(const regions *r) { return r->most_taps[HEIGHT] + r->most_taps[WIDTH]; }

static workspace workspace_at(const regions *r, void *memory) {
  workspace w = {.widths = memory};
  w.found = (lw_region_tap *)(w.widths + r->out->dims[2]);
  w.taps[HEIGHT] = (lw_window_tap *)(w.found + found_count(r));
  w.taps[WIDTH] = w.taps[HEIGHT] + r->most_taps[HEIGHT];
  return w;
}

static lw_status reshape(lw_step *step, lw_error *error) {
  (void)error;
  regions *r = step->state;
  const lw_node *node = lw_step_node(step);
  for (int i = 0; i < 2; i++) r->inputs[i] = lw_step_tensor(step, node->inputs[i]);
  r->out = lw_step_tensor(step, node->outputs[0]);
  r->call = (lw_call){.op = node->op,
                      .attrs = &node->attrs,
                      .inputs = r->inputs,
                      .input_count = 2,
                      .outputs = &r->out};
  for (int32_t i = HEIGHT; i <= WIDTH; i++) r->most_taps[i] = lw_region_most_taps(&r->call, i);
  const size_t columns = (size_t)r->out->dims[2];
  const size_t taps = r->most_taps[HEIGHT] + columns * r->most_taps[WIDTH];
  const size_t bytes = columns * sizeof(lw_window_side) + found_count(r) * sizeof(lw_region_tap) +
                       taps * sizeof(lw_window_tap);
  r->thread_bytes = lw_round_up(bytes, LW_ALIGNMENT);
  step->scratch_bytes = r->thread_bytes * step->env->threads;
  return LW_OK;
}

static lw_window_side side_of(const regions *r, const workspace *w, const lw_region *region,
                              int32_t axis, int64_t bin) {
  lw_window_tap *taps = w->taps[axis] + (axis == WIDTH ? (size_t)bin * r->most_taps[WIDTH] : 0);
  const size_t count = lw_region_taps(&r->call, region, axis, bin, w->found);
  for (size_t i = 0; i < count; i++)
    taps[i] = (lw_window_tap){w->found[i].pixel * r->inputs[0]->strides[axis + 1],
                              (float)w->found[i].weight};
  return (lw_window_side){.count = count, .list = taps};
}

static void align_regions(void *user, size_t thread, size_t index, size_t end) {
  const lw_step *step = user;
  const regions *r = step->state;
  const lw_tensor *x = r->inputs[0], *out = r->out;
  const workspace w = workspace_at(r, (char *)step->scratch + thread * r->thread_bytes);
  for (; index < end; index++) {
    const lw_region region = lw_region_of(&r->call, index);
    for (int64_t i = 0; i < out->dims[2]; i++) w.widths[i] = side_of(r, &w, &region, WIDTH, i);
    for (int64_t row = 0; row < out->dims[1]; row++) {
      const lw_window_side height = side_of(r, &w, &region, HEIGHT, row);
      const int64_t first = ((int64_t)index * out->dims[1] + row) * out->dims[2] * out->dims[3];
      const lw_window_line line = {.mode = LW_WINDOW_LIST,
                                   .dtype = x->dtype,
                                   .image = lw_tensor_at(x, region.image * x->strides[0]),
                                   .out = lw_tensor_at(out, first),
                                   .pixels = (size_t)out->dims[2],
                                   .channels = (size_t)out->dims[3],
                                   .depth = lw_flat_side(),
                                   .height = &height,
                                   .widths = w.widths};
      lw_window_kernels_for(&step->env->target.cpu)->gather(&line);
    }
  }
}

static lw_status run(lw_step *step, lw_error *error) {
  const regions *r = step->state;
  LW_TRY(lw_fallback_of(r->call.op)->check(&r->call, error));
  const size_t count = (size_t)r->out->dims[0];
  lw_parallel_ranges_exact(step->env->pool, count, 1000 * count + lw_tensor_count(r->out),
                           align_regions, step);
  return LW_OK;
}

static const lw_runner runner = {.state_bytes = sizeof(regions), .reshape = reshape, .run = run};

const char *lw_simd_claim_roi_align(const lw_offer *offer, lw_claim *claim) {
  if (offer->node->attrs.regions.by_position) return "a bin's channels are not neighbours";
  claim->tier = lw_window_tier(&offer->target->cpu);
  claim->kernel = LW_KERNEL_NAME("roi_align", lw_dtype_of(offer->graph, offer->node->inputs[0]));
  return lw_claim_alone(offer, claim, &runner, LW_NEED_ROWS);
}
