// Convolution as an implicit GEMM, whose rows are windows. Padding and upcasting happen in one copy
// of the input, after which every window has the same shape and the tiles need no edge cases.
#include "base/assert.h"
#include "simd/conv/conv.h"

enum { STAGING_TASK = 1 << 16 }; // bytes

// The part of the padded input that windows reach, and where the GEMM finds it.
typedef struct view {
  const lw_convolution *conv;
  ptrdiff_t begin[LW_MAX_SPATIAL], size[LW_MAX_SPATIAL], strides[LW_MAX_SPATIAL], image_stride;
  lw_dtype dtype;
  bool staged;
  size_t pixels, task_pixels;
  size_t pixel_bytes;
  char *copy;
} view;

static ptrdiff_t divide_down(ptrdiff_t n, ptrdiff_t d) { return n / d - (n % d < 0); }

// Against float panels, A stays fp16 for the f16 family.
static lw_dtype a_dtype(const lw_convolution *conv) {
  const lw_dtype staged = lw_conv_staged_dtype(conv);
  if (conv->weights.quant.rotation) return conv->dtype; // windows are quantized as they are packed
  if (staged != LW_F32) return staged;
  size_t rows = conv->images;
  for (int i = 0; i < LW_MAX_SPATIAL; i++) rows *= (size_t)conv->axes[i].output;
  const lw_gemm_family family =
      lw_gemm_family_for(LW_GEMM_float, conv->cpu, conv->dtype, conv->weights.dtype);
  const lw_gemm_family runner = lw_gemm_runner(family, conv->cpu, rows, &conv->weights, false);
  return runner == LW_GEMM_f16 ? LW_F16 : LW_F32;
}

static view view_of(const lw_convolution *conv) {
  const lw_dtype dtype = a_dtype(conv);
  view v = {.conv = conv,
            .dtype = dtype,
            .staged = dtype != conv->dtype || conv->slope,
            .pixels = conv->images,
            .pixel_bytes = lw_dtype_bytes(dtype, conv->channels)};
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
  return v->staged ? lw_round_up(v->pixels * v->pixel_bytes, 64) : 0;
}

static void stage_task(void *user, size_t thread, size_t index) {
  (void)thread;
  const view *v = user;
  const size_t end = LW_MIN((index + 1) * v->task_pixels, v->pixels);
  lw_pixels pixels = {.channels = v->conv->channels, .dtype = v->dtype};
  for (size_t first = index * v->task_pixels; first < end; first += pixels.count) {
    pixels.image = first;
    for (int i = LW_MAX_SPATIAL - 1; i >= 0; i--) {
      pixels.at[i] = v->begin[i] + (ptrdiff_t)(pixels.image % v->size[i]);
      pixels.image /= v->size[i];
    }
    const size_t width = (size_t)v->size[LW_MAX_SPATIAL - 1];
    pixels.count = LW_MIN(end - first, width - first % width);
    lw_stage_pixels(v->conv, &pixels, v->copy + first * v->pixel_bytes, pixels.channels);
  }
}

// Each group is a batch, unless the weights are one depthwise matrix.
static void describe_groups(const lw_convolution *conv, lw_gemm *gemm) {
  const lw_weights *b = &conv->weights;
  const size_t groups =
      b->kernel && b->kernel == lw_depthwise_int8_kernels_for(conv->cpu) ? 1 : conv->groups;
  const size_t bytes =
      b->kernel ? b->panels * b->panel_bytes : lw_dtype_bytes(b->dtype, b->n * b->k);
  gemm->run_length = conv->channels / conv->groups;
  lw_loops_add(&gemm->batches, &(lw_loop){groups, {gemm->run_length, 0, bytes, b->n}});
  gemm->parts[0] = (lw_gemm_part){*b, groups * b->n, conv->epilogue};
}

// Neighbouring taps that lie side by side, in the input and in the weights, become one run.
static void join_runs(lw_gemm *gemm) {
  if (gemm->runs.depth == 0) return;
  const lw_loop *inner = &gemm->runs.at[gemm->runs.depth - 1];
  const ptrdiff_t length = (ptrdiff_t)gemm->run_length;
  if (inner->strides[0] == length && inner->strides[1] == length)
    gemm->run_length *= lw_loops_take_inner(&gemm->runs).count;
}

// Plans the GEMM for the `index`th combination of phases.
static void plan_phase(const view *v, size_t index, lw_gemm *gemm) {
  const lw_convolution *conv = v->conv;
  *gemm = (lw_gemm){.a_dtype = v->dtype,
                    .a_quant = conv->quant,
                    .batches = {.operands = 4},
                    .rows = {.operands = 2},
                    .runs = {.operands = 2},
                    .part_count = 1};
  describe_groups(conv, gemm);
  lw_conv_phase phases[LW_MAX_SPATIAL];
  lw_conv_phases(conv, index, phases);
  ptrdiff_t rows = 1, k = (ptrdiff_t)conv->weights.k;
  for (int i = 0; i < LW_MAX_SPATIAL; i++) rows *= conv->axes[i].output;
  lw_loops_add(&gemm->rows, &(lw_loop){conv->images, {v->image_stride, rows}});
  for (int i = 0; i < LW_MAX_SPATIAL; i++) {
    const lw_conv_phase p = phases[i];
    rows /= conv->axes[i].output;
    k /= conv->axes[i].taps;
    const ptrdiff_t stride = v->strides[i];
    lw_loops_add(&gemm->rows, &(lw_loop){p.outputs, {p.input_step * stride, p.output_step * rows}});
    lw_loops_add(&gemm->runs, &(lw_loop){p.taps, {p.tap_input_step * stride, p.tap_step * k}});
    gemm->first_a += (p.first_input - (v->staged ? v->begin[i] : 0)) * stride;
    gemm->first_row += p.first_output * rows;
    gemm->first_k += p.first_tap * k;
  }
  join_runs(gemm);
  gemm->scattered = conv->transposed;
  lw_plan_gemm(gemm, conv->cpu, lw_pool_threads(conv->pool));
}

static size_t scratch_bytes(const lw_convolution *conv) {
  const view v = view_of(conv);
  size_t most = 0;
  for (size_t i = 0; i < lw_conv_phase_count(conv); i++) {
    lw_gemm gemm;
    plan_phase(&v, i, &gemm);
    most = LW_MAX(most, gemm.plan.scratch_bytes);
  }
  return staged_bytes(&v) + most;
}

static void run(const lw_convolution *conv, void *scratch) {
  LW_ASSERT(lw_conv_is_valid(conv));
  view v = view_of(conv);
  v.copy = scratch;
  if (staged_bytes(&v)) {
    v.task_pixels = lw_divide_up(STAGING_TASK, v.pixel_bytes);
    lw_parallel(conv->pool, lw_divide_up(v.pixels, v.task_pixels), stage_task, &v);
  }
  for (size_t i = 0; i < lw_conv_phase_count(conv); i++) {
    lw_gemm gemm;
    plan_phase(&v, i, &gemm);
    gemm.a = v.staged ? v.copy : conv->input;
    lw_run_gemm(&gemm, conv->pool, (char *)scratch + staged_bytes(&v));
  }
}

static bool applies(const lw_convolution *conv) {
  return !conv->depthwise || lw_conv_staged_dtype(conv) != LW_F32;
}

const lw_conv_method lw_conv_igemm = {"igemm", applies, lw_conv_products, scratch_bytes, run,
                                      NULL,    false};
