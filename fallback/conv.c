// Convolution, plain or transposed: a GEMM of image patches and filters, one group at a time.
// A depthwise one has too little to multiply that way, so it runs along the channels instead.
#include "fallback/block.h"
#include "fallback/fallback.h"
#include "fallback/image.h"

// Finds the input pixel that a tap of the filter brings to `target`. False if there is none.
static bool find_source(const lw_call *call, const lw_pixel *target, const int64_t *tap,
                        lw_pixel *source) {
  const lw_window_attrs *attrs = &call->attrs->window;
  const lw_tensor *x = call->inputs[0];
  source->image = target->image;
  for (int32_t i = 0; i < lw_spatial_rank(x); i++) {
    const int64_t shift = tap[i] * attrs->dilation.at[i] - attrs->before.at[i];
    const int64_t stride = attrs->stride.at[i];
    if (attrs->transposed && (target->at[i] - shift) % stride) return false;
    source->at[i] =
        attrs->transposed ? (target->at[i] - shift) / stride : target->at[i] * stride + shift;
    if (source->at[i] < 0 || source->at[i] >= x->dims[i + 1]) return false;
  }
  return true;
}

typedef struct patches {
  const lw_call *call;
  size_t first_pixel, first_channel;
} patches;

static void load_patch(const lw_lines *lines, size_t line, size_t from, size_t count, lw_wide *to) {
  const patches *p = lines->user;
  const lw_tensor *x = p->call->inputs[0], *weight = p->call->inputs[1];
  const size_t channels = lw_row_width(weight);
  const lw_pixel target = lw_pixel_of(p->call->outputs[0], p->first_pixel + line);
  lw_pixel tap = lw_pixel_of(weight, from / channels), source = {0};
  for (size_t done = 0, channel = from % channels; done < count; channel = 0) {
    const size_t run = LW_MIN(channels - channel, count - done);
    if (find_source(p->call, &target, tap.at, &source))
      lw_wide_load(x, lw_pixel_offset(x, &source, p->first_channel + channel), lw_channel_stride(x),
                   run, to + done);
    else
      memset(to + done, 0, run * sizeof *to);
    lw_next_in_box(tap.at, weight->dims + 1, lw_spatial_rank(x));
    done += run;
  }
}

static void load_filter(const lw_lines *lines, size_t line, size_t from, size_t count,
                        lw_wide *to) {
  lw_walk walk;
  lw_walk_start(&walk, lines->tensor, lw_axes_from(1), from);
  lw_wide_read(&walk, lines->tensor, lines->offset + (ptrdiff_t)line * lines->line_stride, count,
               to);
}

static size_t filters_per_group(const lw_call *call) {
  return (size_t)(call->inputs[1]->dims[0] / call->attrs->window.groups);
}

static bool is_depthwise(const lw_call *call) {
  return call->attrs->window.groups > 1 && lw_row_width(call->inputs[1]) == 1 &&
         filters_per_group(call) == 1;
}

static void convolve_block(const lw_call *call, size_t item, lw_wide_tile *block) {
  const lw_tensor *weight = call->inputs[1], *out = call->outputs[0];
  const size_t filters = filters_per_group(call), blocks = lw_divide_up(filters, LW_BLOCK);
  const size_t groups = (size_t)call->attrs->window.groups, group = item / blocks % groups;
  const size_t in_group = item % blocks * LW_BLOCK, filter = group * filters + in_group;
  const patches p = {call, item / blocks / groups * LW_BLOCK, group * lw_row_width(weight)};
  const lw_lines left = {.count = LW_MIN(lw_pixel_count(out) - p.first_pixel, LW_BLOCK),
                         .load = load_patch,
                         .user = &p};
  const lw_lines right = {.count = LW_MIN(filters - in_group, LW_BLOCK),
                          .load = load_filter,
                          .tensor = weight,
                          .offset = (ptrdiff_t)filter * weight->strides[0],
                          .line_stride = weight->strides[0]};
  lw_wide_tile_multiply(block, &left, &right, lw_tensor_span(weight, 1, weight->rank));
  for (size_t i = 0; i < left.count; i++) {
    lw_add_bias(lw_optional_input(call, 2), out->dtype, filter, right.count, block->acc[i]);
    lw_wide_store(out, (ptrdiff_t)((p.first_pixel + i) * lw_row_width(out) + filter), right.count,
                  block->acc[i]);
  }
}

static void convolve_depthwise(const lw_call *call, size_t pixel) {
  const lw_tensor *x = call->inputs[0], *weight = call->inputs[1], *out = call->outputs[0];
  const lw_pixel target = lw_pixel_of(out, pixel);
  for (size_t channel = 0; channel < lw_row_width(out); channel += LW_CHUNK) {
    const size_t count = LW_MIN(lw_row_width(out) - channel, LW_CHUNK);
    lw_wide acc[LW_CHUNK], values[LW_CHUNK], weights[LW_CHUNK];
    lw_pixel tap = {.image = (int64_t)channel}, source = {0};
    memset(acc, 0, count * sizeof *acc);
    do {
      if (!find_source(call, &target, tap.at, &source)) continue;
      lw_wide_load(x, lw_pixel_offset(x, &source, channel), lw_channel_stride(x), count, values);
      lw_wide_load(weight, lw_pixel_offset(weight, &tap, 0), weight->strides[0], count, weights);
      lw_wide_multiply_add(x->dtype, count, acc, values, weights);
    } while (lw_next_in_box(tap.at, weight->dims + 1, lw_spatial_rank(x)));
    lw_add_bias(lw_optional_input(call, 2), out->dtype, channel, count, acc);
    lw_wide_store(out, (ptrdiff_t)(pixel * lw_row_width(out) + channel), count, acc);
  }
}

static lw_work plan_conv(const lw_call *call) {
  const size_t pixels = lw_pixel_count(call->outputs[0]);
  const uint64_t terms = pixels * lw_tensor_count(call->inputs[1]);
  if (is_depthwise(call))
    return (lw_work){.items = pixels, .cycles = 3 * terms, .flops = 2 * terms};
  return (lw_work){.items = lw_divide_up(pixels, LW_BLOCK) * (size_t)call->attrs->window.groups *
                            lw_divide_up(filters_per_group(call), LW_BLOCK),
                   .cycles = terms,
                   .scratch_bytes = sizeof(lw_wide_tile),
                   .flops = 2 * terms};
}

static void run_conv(const lw_call *call, size_t begin, size_t end) {
  const bool depthwise = is_depthwise(call);
  for (size_t item = begin; item < end; item++) {
    if (depthwise)
      convolve_depthwise(call, item);
    else
      convolve_block(call, item, call->scratch);
  }
}

const lw_fallback lw_fallback_conv = {.plan = plan_conv, .run = run_conv};
