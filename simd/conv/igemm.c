// Convolution as a matrix product whose rows are windows. Padding and widening happen in one copy
// of the input, after which every window has the same shape and the tiles need no edge cases.
#include "base/assert.h"
#include "simd/conv/conv.h"

enum { STAGING_TASK = 1 << 14 }; // elements

// The part of the padded input that windows reach, and where the product finds it.
typedef struct view {
  const lw_convolution *conv;
  ptrdiff_t begin[LW_MAX_SPATIAL], size[LW_MAX_SPATIAL], strides[LW_MAX_SPATIAL], image_stride;
  bool staged;
  size_t pixels, task_pixels;
  float *copy;
} view;

static ptrdiff_t divide_down(ptrdiff_t n, ptrdiff_t d) { return n / d - (n % d < 0); }

static view view_of(const lw_convolution *conv) {
  view v = {.conv = conv, .staged = lw_conv_input_dtype(conv) != LW_F32, .pixels = conv->images};
  for (int i = 0; i < LW_MAX_SPATIAL; i++) {
    const lw_conv_axis *a = &conv->axes[i];
    const ptrdiff_t reach = (a->taps - 1) * a->dilation;
    const ptrdiff_t last = conv->transposed ? divide_down(a->output - 1 + a->before, a->stride)
                                            : (a->output - 1) * a->stride + reach - a->before;
    v.begin[i] = conv->transposed ? -divide_down(reach - a->before, a->stride) : -a->before;
    v.size[i] = LW_MAX(last + 1 - v.begin[i], 0);
    v.staged |= v.begin[i] < 0 || last >= a->input;
    v.pixels *= (size_t)v.size[i];
  }
  ptrdiff_t stride = (ptrdiff_t)conv->channels;
  for (int i = LW_MAX_SPATIAL - 1; i >= 0; i--) {
    v.strides[i] = v.staged ? stride : conv->axes[i].input_stride;
    stride *= v.size[i];
  }
  v.image_stride = v.staged ? stride : conv->image_stride;
  return v;
}

static size_t staged_bytes(const view *v) {
  return v->staged ? lw_round_up(v->pixels * v->conv->channels * sizeof(float), 64) : 0;
}

static void stage_task(void *user, size_t thread, size_t index) {
  (void)thread;
  const view *v = user;
  const size_t end = LW_MIN((index + 1) * v->task_pixels, v->pixels);
  lw_pixels pixels = {.channels = v->conv->channels};
  for (size_t first = index * v->task_pixels; first < end; first += pixels.count) {
    pixels.image = first;
    for (int i = LW_MAX_SPATIAL - 1; i >= 0; i--) {
      pixels.at[i] = v->begin[i] + (ptrdiff_t)(pixels.image % v->size[i]);
      pixels.image /= v->size[i];
    }
    const size_t width = (size_t)v->size[LW_MAX_SPATIAL - 1];
    pixels.count = LW_MIN(end - first, width - first % width);
    lw_stage_pixels(v->conv, &pixels, v->copy + first * pixels.channels, pixels.channels);
  }
}

static void describe_groups(const lw_convolution *conv, lw_gemm *product) {
  const lw_matrix *matrix = &conv->weights.matrix;
  const size_t weights = conv->weights.expand ? matrix->columns * matrix->depth
                                              : lw_packed_count(lw_float_kernels_for(conv->cpu),
                                                                matrix->columns, matrix->depth);
  product->run_length = conv->channels / conv->groups;
  lw_loops_add(&product->batches,
               &(lw_loop){conv->groups, {product->run_length, 0, weights, matrix->columns}});
  product->parts[0] = (lw_gemm_part){conv->weights, conv->groups * matrix->columns, conv->epilogue};
}

// Neighbouring taps that lie side by side, in the input and in the weights, become one run.
static void join_runs(lw_gemm *product) {
  if (product->runs.depth == 0) return;
  const lw_loop *inner = &product->runs.at[product->runs.depth - 1];
  const ptrdiff_t length = (ptrdiff_t)product->run_length;
  if (inner->strides[0] == length && inner->strides[1] == length)
    product->run_length *= lw_loops_take_inner(&product->runs).count;
}

// Plans the product for the `index`th combination of phases.
static void plan_phase(const view *v, size_t index, lw_gemm *product) {
  const lw_convolution *conv = v->conv;
  *product = (lw_gemm){.batches = {.operands = 4},
                       .rows = {.operands = 2},
                       .runs = {.operands = 2},
                       .part_count = 1};
  describe_groups(conv, product);
  lw_conv_phase phases[LW_MAX_SPATIAL];
  lw_conv_phases(conv, index, phases);
  ptrdiff_t rows = 1, steps = (ptrdiff_t)conv->weights.matrix.depth;
  for (int i = 0; i < LW_MAX_SPATIAL; i++) rows *= conv->axes[i].output;
  lw_loops_add(&product->rows, &(lw_loop){conv->images, {v->image_stride, rows}});
  for (int i = 0; i < LW_MAX_SPATIAL; i++) {
    const lw_conv_phase p = phases[i];
    rows /= conv->axes[i].output;
    steps /= conv->axes[i].taps;
    const ptrdiff_t stride = v->strides[i];
    lw_loops_add(&product->rows,
                 &(lw_loop){p.outputs, {p.input_step * stride, p.output_step * rows}});
    lw_loops_add(&product->runs,
                 &(lw_loop){p.taps, {p.tap_input_step * stride, p.tap_step * steps}});
    product->first_input += (p.first_input - (v->staged ? v->begin[i] : 0)) * stride;
    product->first_row += p.first_output * rows;
    product->first_step += p.first_tap * steps;
  }
  join_runs(product);
  product->scattered = conv->transposed;
  lw_plan_gemm(product, conv->cpu, lw_pool_threads(conv->pool));
}

static size_t scratch_bytes(const lw_convolution *conv) {
  const view v = view_of(conv);
  size_t most = 0;
  for (size_t i = 0; i < lw_conv_phase_count(conv); i++) {
    lw_gemm product;
    plan_phase(&v, i, &product);
    most = LW_MAX(most, product.plan.scratch_bytes);
  }
  return staged_bytes(&v) + lw_pool_threads(conv->pool) * most;
}

static void run(const lw_convolution *conv, void *scratch) {
  LW_ASSERT(lw_conv_is_valid(conv));
  view v = view_of(conv);
  v.copy = scratch;
  if (staged_bytes(&v)) {
    v.task_pixels = lw_divide_up(STAGING_TASK, conv->channels);
    lw_parallel(conv->pool, lw_divide_up(v.pixels, v.task_pixels), stage_task, &v);
  }
  for (size_t i = 0; i < lw_conv_phase_count(conv); i++) {
    lw_gemm product;
    plan_phase(&v, i, &product);
    product.input = v.staged ? v.copy : conv->input;
    product.scratch = (char *)scratch + staged_bytes(&v);
    lw_parallel(conv->pool, product.plan.tasks, lw_gemm_task, &product);
  }
}

const lw_conv_method lw_conv_igemm = {"direct", scratch_bytes, run};
