// The epilogue of a layer with a static int8 input. It can do
//
//   affine?, clamp?, (quantize, dequantize)?, add of a residual, clamp?, quantize?
//
// or stop before the sum, with or without the first quantize. Every scale, the bias and the affine
// become one gain and one shift for each channel.
#include "backend/simd/gemm.h"
#include "backend/weights/weights.h"
#include "base/quantized_values.h"

// A gain multiplies the accumulator and the bias apart, so an infinite one would make NaN of a zero
// bias. A graph without its data is only being explained.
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

bool lw_requantization_test(const lw_offer *offer, const lw_claim *claim, const lw_fusion *so_far,
                            lw_epilogue_role role, const lw_node *next) {
  (void)claim, (void)so_far;
  if (role == LW_SCALES)
    return lw_is_channel_affine(offer->graph, next) && are_finite(offer->graph, next->inputs[1]);
  if (role == LW_ACTIVATES)
    return next->attrs.fn == LW_UNARY_CLAMP && next->attrs.unary.alpha <= next->attrs.unary.beta;
  if (role == LW_COMBINES) return next->attrs.fn == LW_BINARY_ADD;
  return !lw_match_static_int8(offer->graph, next, &(lw_quant){0});
}

// Of a quantize or dequantize. NULL changes nothing.
static lw_quant quant_of(const lw_graph *graph, const lw_node *node) {
  lw_quant quant = {.scale = 1, .levels = 1};
  if (node) (void)lw_match_static_int8(graph, node, &quant);
  return quant;
}

// A stage's result is the real value * factor + zero, within bounds.
typedef struct mapping {
  double factor, zero;
  float low, high;
} mapping;

static mapping mapping_of(const lw_graph *graph, const lw_stage *stage) {
  const float low = stage->activation ? (float)stage->activation->attrs.unary.alpha : -INFINITY;
  const float high = stage->activation ? (float)stage->activation->attrs.unary.beta : INFINITY;
  if (!stage->quantize) return (mapping){1, 0, low, high};
  const lw_quant q = quant_of(graph, stage->quantize);
  const double factor = q.levels / q.scale;
  return (mapping){factor, q.zero, (float)fmin(fmax(low * factor + q.zero, q.min), q.max),
                   (float)fmin(fmax(high * factor + q.zero, q.min), q.max)};
}

static lw_requantization requantization_of(const lw_graph *graph, const lw_fusion *fusion) {
  const lw_quant own = quant_of(graph, fusion->dequantize),
                 other = quant_of(graph, fusion->operand_dequantize);
  const mapping last = mapping_of(graph, &fusion->last);
  const double gain = lw_quant_unit(&own) * last.factor,
               operand_gain = lw_quant_unit(&other) * last.factor;
  lw_requantization r = {.rounds = fusion->first.quantize,
                         .operand_dtype = lw_dtype_of(graph, fusion->operand),
                         .gain = (float)gain,
                         .operand_gain = (float)operand_gain,
                         .low = last.low,
                         .high = last.high};
  if (fusion->last.quantize) {
    r.shift = (float)(last.zero - own.zero * gain - other.zero * operand_gain);
  } else { // with no rounding to follow, that shift would leave 0 + 0 a little off zero
    r.zero = (float)own.zero;
    r.operand_zero = (float)other.zero;
  }
  return r;
}

enum { SCALE, BIAS, BIAS_SCALE, GAIN, SHIFT, SOURCES };

// With the sources, these settle the packed numbers.
typedef struct folding {
  double input_unit, weight_levels, factor, zero, channels;
} folding;

// A source of one element serves every channel.
static double number_of(const lw_tensor *source, size_t channel, double otherwise) {
  if (!source) return otherwise;
  return lw_load_number(source->data, source->dtype,
                        lw_tensor_count(source) == 1 ? 0 : (ptrdiff_t)channel);
}

static void fold(const void *user, const lw_tensor *const *sources, void *packed) {
  const folding *f = user;
  const size_t channels = (size_t)f->channels;
  float *gains = packed, *shifts = gains + channels;
  for (size_t c = 0; c < channels; c++) {
    const double unit = f->input_unit * number_of(sources[SCALE], c, 1) / f->weight_levels;
    const double bias = number_of(sources[BIAS], c, 0) * number_of(sources[BIAS_SCALE], c, 1);
    const double gain = number_of(sources[GAIN], c, 1),
                 shift = bias * gain + number_of(sources[SHIFT], c, 0);
    gains[c] = (float)(unit * gain * f->factor);
    shifts[c] = (float)(shift * f->factor + f->zero);
  }
}

lw_status lw_prepare_requantization(lw_step *step, const lw_layer *layer, const lw_fusion *fusion,
                                    lw_epilogue *epilogue, lw_error *error) {
  const lw_graph *graph = step->env->graph;
  const mapping first = mapping_of(graph, &fusion->first);
  const size_t channels = (size_t)lw_type_of(graph, layer->b.source)->dims[0];
  const folding f = {lw_quant_unit(&layer->a.quant), layer->b.quant.levels, first.factor,
                     first.zero, (double)channels};
  lw_packing packing = {.layout = "requantization",
                        .source_count = SOURCES,
                        .sources = {layer->b.scale, layer->bias.source, layer->bias.scale,
                                    fusion->scale, fusion->shift},
                        .bytes = 2 * channels * sizeof(float),
                        .fill = fold,
                        .user = &f};
  memcpy(packing.parameters, &f, sizeof f);
  LW_TRY(lw_pack(step, &packing, &epilogue->scale.data, error));
  epilogue->scale.dtype = LW_F32;
  epilogue->shift = (lw_by_column){(const float *)epilogue->scale.data + channels, LW_F32, false};
  epilogue->activation = (lw_activation){LW_UNARY_CLAMP, first.low, first.high};
  if (fusion->operand == LW_NO_VALUE) return LW_OK;
  epilogue->combine = LW_ADD_REQUANTIZED;
  epilogue->requantization = requantization_of(graph, fusion);
  return LW_OK;
}
