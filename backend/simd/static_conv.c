// Convolutions and linear layers of statically quantized int8 inputs. One step can cover
//
//   layer, affine?, clamp?, (quantize, dequantize)?, add of a residual, clamp?, quantize?
//
// or stop before the sum, with or without the first quantize.
#include "simd/conv/static_conv.h"

#include "backend/simd/engine.h"
#include "backend/weights/weights.h"
#include "base/quantized_values.h"
#include "graph/coding.h"
#include "graph/quantized.h"

enum { CODES, SCALE, BIAS, BIAS_SCALE, GAIN, SHIFT, SOURCES };

// The result of one stage of the ending: real value * factor + zero, within bounds.
typedef struct stage {
  double factor, zero;
  float low, high;
  bool quantized;
} stage;

typedef struct layer {
  lw_value sources[SOURCES];
  lw_value input, residual, output;
  lw_coding coding; // of the input
  double weight_levels;
  stage first;
  lw_requantization requantization;
} layer;

typedef struct packer {
  const lw_env *env;
  const layer *layer;
  const lw_static_conv *conv;
  const lw_tensor *const *sources;
  void *packed;
} packer;

// A source of one element serves every channel.
static double source_at(const packer *p, int which, size_t channel, double otherwise) {
  const lw_tensor *source = p->sources[which];
  if (!source) return otherwise;
  return lw_load_number(source->data, source->dtype,
                        lw_tensor_count(source) == 1 ? 0 : (ptrdiff_t)channel);
}

static void pack_strip(void *user, size_t thread, size_t strip) {
  (void)thread;
  const packer *p = user;
  const layer *l = p->layer;
  const size_t end = LW_MIN((strip + 1) * LW_SUM_STRIP, p->conv->groups * p->conv->outputs);
  for (size_t c = strip * LW_SUM_STRIP; c < end; c++) {
    const double step = lw_coding_step(&l->coding) * source_at(p, SCALE, c, 1) / l->weight_levels;
    const double bias = source_at(p, BIAS, c, 0) * source_at(p, BIAS_SCALE, c, 1);
    const double gain = source_at(p, GAIN, c, 1), shift = bias * gain + source_at(p, SHIFT, c, 0);
    lw_static_pack_channel(p->conv, p->sources[CODES], c, (float)(step * gain * l->first.factor),
                           (float)(shift * l->first.factor + l->first.zero), p->packed);
  }
}

static void pack(const void *user, const lw_tensor *const *sources, void *packed) {
  packer p = *(const packer *)user;
  p.sources = sources;
  p.packed = packed;
  memset(packed, 0, lw_static_packed_bytes(p.conv));
  lw_parallel(p.env->pool, lw_divide_up(p.conv->groups * p.conv->outputs, LW_SUM_STRIP), pack_strip,
              &p);
}

static lw_static_conv weights_of(const lw_graph *graph, const lw_node *node) {
  const lw_type *weight = lw_type_of(graph, node->inputs[1]);
  const size_t groups = node->op == LW_OP_CONV ? (size_t)node->attrs.window.groups : 1;
  return (lw_static_conv){.groups = groups,
                          .channels = (size_t)lw_dim_from_end(weight, 1),
                          .outputs = (size_t)weight->dims[0] / groups,
                          .depth = (size_t)(lw_type_count(weight) / weight->dims[0])};
}

static lw_status prepare(lw_step *step, lw_error *error) {
  const layer *l = LW_DETAIL(step->claim, const layer);
  lw_static_conv *conv = step->state;
  *conv = weights_of(step->env->graph, lw_step_node(step));
  conv->kernels = lw_static_int8_kernels_for(&step->env->target.cpu);
  conv->zero = l->coding.zero;
  conv->requantization = l->requantization;
  lw_packing packing = {.layout = conv->kernels->name,
                        .parameters = {(int64_t)conv->groups, conv->zero, (int64_t)l->first.zero},
                        .source_count = SOURCES,
                        .bytes = lw_static_packed_bytes(conv),
                        .fill = pack,
                        .user = &(packer){.env = step->env, .layer = l, .conv = conv}};
  const double reals[] = {lw_coding_step(&l->coding), l->weight_levels, l->first.factor};
  memcpy(&packing.parameters[3], reals, sizeof reals);
  memcpy(packing.sources, l->sources, sizeof l->sources);
  return lw_pack(step, &packing, &conv->packed, error);
}

static lw_status reshape(lw_step *step, lw_error *error) {
  (void)error;
  const lw_node *node = lw_step_node(step);
  const lw_window_attrs *window = &node->attrs.window;
  const lw_tensor *x = lw_step_tensor(step, node->inputs[0]);
  const int32_t spatial = node->op == LW_OP_CONV ? x->rank - 2 : 0;
  lw_static_conv *conv = step->state;
  conv->images = lw_tensor_span(x, 0, x->rank - 1 - spatial);
  for (int32_t axis = 0; axis < LW_MAX_SPATIAL; axis++) {
    const int32_t own = axis - (LW_MAX_SPATIAL - spatial);
    conv->axes[axis] = (lw_static_axis){1, 1, 1, 1, 1, 0};
    if (own < 0) continue;
    conv->axes[axis] =
        (lw_static_axis){.input = x->dims[own + 1],
                         .output = lw_step_tensor(step, node->outputs[0])->dims[own + 1],
                         .taps = lw_step_tensor(step, node->inputs[1])->dims[own + 1],
                         .stride = window->stride.at[own],
                         .dilation = window->dilation.at[own],
                         .before = window->before.at[own]};
  }
  step->flops = 2 * (uint64_t)lw_tensor_count(lw_step_tensor(step, node->outputs[0])) * conv->depth;
  const bool shared = lw_task_count(step->env->pool, 2, step->flops / 32) > 1;
  lw_plan_static_conv(conv, &step->env->target.cpu, shared ? step->env->threads : 1);
  step->scratch_bytes = conv->scratch_bytes * step->env->threads;
  return LW_OK;
}

static void run_task(void *user, size_t thread, size_t task) {
  const lw_step *step = user;
  const lw_static_conv *conv = step->state;
  lw_run_static_conv(conv, task, (char *)step->scratch + thread * conv->scratch_bytes);
}

static lw_status run(lw_step *step, lw_error *error) {
  (void)error;
  const layer *l = LW_DETAIL(step->claim, const layer);
  lw_static_conv *conv = step->state;
  conv->input = lw_step_tensor(step, l->input)->data;
  conv->residual = l->residual == LW_NO_VALUE ? NULL : lw_step_tensor(step, l->residual)->data;
  conv->output = lw_step_tensor(step, l->output)->data;
  lw_parallel(step->env->pool, conv->tasks, run_task, step);
  return LW_OK;
}

static const lw_node *sole_user(const lw_offer *offer, lw_value value, lw_op op) {
  const lw_node *user = lw_sole_user(offer, value);
  return user && user->op == op ? user : NULL;
}

static void cover(lw_claim *claim, layer *l, const lw_node *node) {
  lw_claim_cover(claim, node);
  l->output = node->outputs[0];
}

// Covers a clamp and then a quantize, where they follow.
static stage cover_stage(const lw_offer *offer, lw_claim *claim, layer *l) {
  stage s = {.factor = 1, .low = -INFINITY, .high = INFINITY};
  const lw_node *clamp = sole_user(offer, l->output, LW_OP_UNARY);
  if (clamp && clamp->attrs.fn == LW_UNARY_CLAMP &&
      clamp->attrs.unary.alpha <= clamp->attrs.unary.beta) {
    cover(claim, l, clamp);
    s.low = (float)clamp->attrs.unary.alpha;
    s.high = (float)clamp->attrs.unary.beta;
  }
  const lw_node *quantize = sole_user(offer, l->output, LW_OP_QUANTIZE);
  lw_coding coding;
  if (!quantize || lw_match_coding(offer->graph, quantize, &coding)) return s;
  cover(claim, l, quantize);
  const double factor = (double)coding.levels / coding.scale;
  const double min = (double)quantize->attrs.quantize.min,
               max = (double)quantize->attrs.quantize.max;
  return (stage){.factor = factor,
                 .zero = coding.zero,
                 .low = (float)fmin(fmax(s.low * factor + coding.zero, min), max),
                 .high = (float)fmin(fmax(s.high * factor + coding.zero, min), max),
                 .quantized = true};
}

// The dequantize of static codes that makes `value`, or NULL, and then a coding that changes
// nothing.
static const lw_node *decoder_of(const lw_graph *graph, lw_value value, lw_coding *coding) {
  const lw_node *node = lw_made_by(graph, value, LW_OP_DEQUANTIZE);
  if (node && !lw_match_coding(graph, node, coding)) return node;
  *coding = (lw_coding){.scale = 1, .levels = 1};
  return NULL;
}

static void cover_residual(const lw_offer *offer, lw_claim *claim, layer *l) {
  const lw_graph *graph = offer->graph;
  const lw_node *decoder =
      l->first.quantized ? sole_user(offer, l->output, LW_OP_DEQUANTIZE) : NULL;
  const lw_value own = decoder ? decoder->outputs[0] : l->output;
  lw_coding mine, theirs;
  if (l->first.quantized != (decoder_of(graph, own, &mine) != NULL)) return;
  const lw_node *add = sole_user(offer, own, LW_OP_BINARY);
  if (!add || add->attrs.fn != LW_BINARY_ADD) return;
  const lw_value other = lw_other_operand(add, own);
  if (!lw_same_dims(lw_type_of(graph, other), lw_type_of(graph, own))) return;

  if (decoder) cover(claim, l, decoder);
  cover(claim, l, add);
  const lw_node *other_decoder = decoder_of(graph, other, &theirs);
  lw_claim_see_through(claim, other_decoder);
  l->residual = other_decoder ? other_decoder->inputs[0] : other;
  const stage last = cover_stage(offer, claim, l);
  const double gain = lw_coding_step(&mine) * last.factor;
  const double residual_gain = lw_coding_step(&theirs) * last.factor;
  l->requantization.gain = (float)gain;
  l->requantization.residual_gain = (float)residual_gain;
  if (last.quantized) {
    l->requantization.shift = (float)(last.zero - mine.zero * gain - theirs.zero * residual_gain);
  } else { // with no rounding to follow, that shift would leave 0 + 0 a little off zero
    l->requantization.zero = (float)mine.zero;
    l->requantization.residual_zero = (float)theirs.zero;
  }
  l->requantization.last_low = last.low;
  l->requantization.last_high = last.high;
  l->requantization.residual_dtype = lw_dtype_of(graph, l->residual);
}

// A gain multiplies the sum and the bias apart, so an infinite one would make NaN of a zero bias.
// A graph without its data is only being explained.
static bool are_finite(const lw_graph *graph, lw_value gains) {
  if (lw_info(graph, gains)->constant->residence == LW_ABSENT) return true;
  const void *data;
  if (lw_graph_acquire(graph, gains, &data, NULL) != LW_OK) return false;
  bool finite = true;
  for (int64_t i = 0, count = lw_type_count(lw_type_of(graph, gains)); i < count; i++)
    finite &= isfinite(((const float *)data)[i]) != 0;
  lw_graph_release(graph, gains, data);
  return finite;
}

static void cover_ending(const lw_offer *offer, lw_claim *claim, layer *l) {
  const lw_node *affine = lw_sole_user(offer, l->output);
  if (lw_is_channel_affine(offer->graph, affine) && are_finite(offer->graph, affine->inputs[1])) {
    cover(claim, l, affine);
    l->sources[GAIN] = affine->inputs[1];
    l->sources[SHIFT] = affine->inputs[2];
  }
  l->first = cover_stage(offer, claim, l);
  l->requantization =
      (lw_requantization){.low = l->first.low, .high = l->first.high, .rounds = l->first.quantized};
  cover_residual(offer, claim, l);
  l->requantization.dtype = lw_dtype_of(offer->graph, l->output);
}

static const char *check_weights(const lw_graph *graph, const lw_node *dequantize) {
  if (!dequantize) return "the weights are not quantized constants";
  const lw_type *codes = lw_type_of(graph, dequantize->inputs[0]);
  const lw_type *scales = lw_type_of(graph, dequantize->inputs[1]);
  if ((codes->dtype != LW_I8 && codes->dtype != LW_I4) || dequantize->inputs[2] != LW_NO_VALUE)
    return "the static int8 kernels take only symmetric integer weights";
  if (lw_type_count(codes) == 0 || lw_type_count(codes) / codes->dims[0] > LW_MAX_STATIC_DEPTH)
    return "the weights are empty, or their sums could overflow";
  const bool per_channel =
      lw_type_count(scales) == codes->dims[0] && scales->dims[0] == codes->dims[0];
  return per_channel || lw_type_count(scales) == 1 ? NULL : "the weights' scales are in groups";
}

const char *lw_simd_claim_static_layer(const lw_offer *offer, lw_claim *claim) {
  static const lw_runner runner = {sizeof(lw_static_conv), prepare, reshape, run, NULL};
  const lw_graph *graph = offer->graph;
  const lw_node *node = offer->node;
  lw_coding coding;
  const lw_node *input = decoder_of(graph, node->inputs[0], &coding);
  if (!input) return "the input is not static int8";
  if (node->op == LW_OP_CONV && node->attrs.window.transposed)
    return "the convolution is transposed";
  const lw_node *weights = lw_dequantized_constant(graph, node->inputs[1]);
  const char *reason = check_weights(graph, weights);
  if (reason) return reason;
  lw_constant_bias bias;
  if (!lw_match_constant_bias(graph, node->inputs[2], &bias)) return "the bias is not a constant";

  layer *l = LW_DETAIL(claim, layer);
  *l = (layer){.sources = {weights->inputs[0], weights->inputs[1], bias.values, bias.scale,
                           LW_NO_VALUE, LW_NO_VALUE},
               .input = input->inputs[0],
               .residual = LW_NO_VALUE,
               .output = node->outputs[0],
               .coding = coding,
               .weight_levels = weights->attrs.quantize.levels};
  lw_claim_see_through(claim, input);
  lw_claim_see_through(claim, weights);
  lw_claim_see_through(claim, bias.dequantize);
  cover_ending(offer, claim, l);
  lw_claim_read(claim, l->input, LW_NEED_DENSE);
  lw_claim_read(claim, l->residual, LW_NEED_DENSE);
  lw_claim_write(claim, l->output);

  const lw_static_conv shape = weights_of(graph, node);
  claim->runner = &runner;
  claim->tier = lw_static_int8_tier(&offer->target->cpu);
  claim->kernel = node->op == LW_OP_LINEAR         ? "linear.int8"
                  : lw_static_is_depthwise(&shape) ? "depthwise.int8"
                                                   : "conv.int8";
  return NULL;
}
