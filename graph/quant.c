#include "graph/quant.h"

#include "base/quantized_values.h"

static bool is_byte(lw_dtype dtype) { return dtype == LW_I8 || dtype == LW_U8; }

// The extent of a node's blocks along an axis, or zero if one block spans it.
static size_t extent_of(const lw_graph *graph, const lw_node *node, int32_t axis) {
  const lw_type *type = lw_type_of(graph, node->inputs[0]);
  const int64_t extent = type->rank ? node->attrs.quantize.block.at[axis] : 0;
  return extent && extent < lw_size_max(&graph->sizes, type->dims[axis]) ? (size_t)extent : 0;
}

// Of a quantize or dequantize node.
static lw_quant describe(const lw_graph *graph, const lw_node *node) {
  const lw_quantize_attrs *attrs = &node->attrs.quantize;
  const lw_type *type =
      lw_type_of(graph, node->op == LW_OP_QUANTIZE ? node->outputs[0] : node->inputs[0]);
  return (lw_quant){.kind = LW_QUANT_STATIC,
                    .storage = type->dtype,
                    .scale_dtype = lw_dtype_of(graph, node->inputs[1]),
                    .has_zero = node->inputs[2] != LW_NO_VALUE,
                    .levels = attrs->levels,
                    .row_group = extent_of(graph, node, 0),
                    .group = extent_of(graph, node, type->rank - 1),
                    .min = (int32_t)attrs->min,
                    .max = (int32_t)attrs->max,
                    .ties_away = attrs->ties_away};
}

// The `row_group` of a node whose blocks are single rows or else all rows, and otherwise -1.
static int rows_in_block(const lw_graph *graph, const lw_node *node) {
  const lw_type *type = lw_type_of(graph, node->inputs[0]);
  bool by_row = true, as_one = true;
  for (int32_t axis = 0; axis < type->rank; axis++) {
    const size_t extent = extent_of(graph, node, axis);
    const bool single = extent == 1 || lw_size_max(&graph->sizes, type->dims[axis]) <= 1;
    as_one &= extent == 0;
    by_row &= axis == type->rank - 1 ? extent == 0 : single;
  }
  return by_row ? 1 : as_one ? 0 : -1;
}

static bool match_dynamic(const lw_graph *graph, lw_quantized *x) {
  const lw_node *quantize = lw_made_by(graph, x->source, LW_OP_QUANTIZE);
  const lw_node *choose = lw_made_by(graph, x->scale, LW_OP_CHOOSE_SCALE);
  if (!quantize || !choose || quantize->inputs[0] != choose->inputs[0]) return false;
  if (quantize->inputs[1] != x->scale || quantize->inputs[2] != x->zero) return false;
  if (x->quant.has_zero && x->zero != choose->outputs[1]) return false;

  lw_quant quant = describe(graph, quantize);
  const lw_quantize_attrs *chosen = &choose->attrs.quantize;
  if (!is_byte(quant.storage) || quant.levels != 1 || x->quant.levels != 1) return false;
  if (quant.ties_away || chosen->min < quant.min || chosen->max > quant.max) return false;
  // The kernels use the chosen zero point, so a graph may leave it out only if it is always zero.
  const bool centred =
      choose->attrs.fn == LW_SCALE_SYMMETRIC && (chosen->min + chosen->max + 1) / 2 == 0;
  if (!quant.has_zero && !centred) return false;

  const int rows = rows_in_block(graph, choose);
  quant.kind = LW_QUANT_DYNAMIC;
  quant.row_group = (size_t)rows;
  quant.choose_scale = &choose->attrs;
  *x = (lw_quantized){quant,    quantize->inputs[0], x->scale, x->zero, choose,
                      quantize, x->dequantize};
  return rows >= 0 && rows_in_block(graph, quantize) == rows &&
         rows_in_block(graph, x->dequantize) == rows;
}

lw_quantized lw_match_quant(const lw_graph *graph, lw_value value) {
  const lw_node *node = lw_made_by(graph, value, LW_OP_DEQUANTIZE);
  if (!node) return lw_unquantized(value);
  lw_quantized x = {describe(graph, node), node->inputs[0], node->inputs[1], node->inputs[2],
                    .dequantize = node};
  const bool is_static =
      lw_is_constant(graph, x.scale) && (!x.quant.has_zero || lw_is_constant(graph, x.zero));
  return is_static || match_dynamic(graph, &x) ? x : lw_unquantized(value);
}

lw_quantized lw_match_quant_input(const lw_graph *graph, lw_value value) {
  const lw_quantized x = lw_match_quant(graph, value);
  if (x.quant.kind != LW_QUANT_STATIC) return x;
  const bool fits = is_byte(x.quant.storage) && lw_type_count(lw_type_of(graph, x.scale)) == 1;
  return fits ? x : lw_unquantized(value);
}

bool lw_match_quant_constant(const lw_graph *graph, lw_value value, lw_quantized *constant) {
  *constant = lw_match_quant(graph, value);
  return constant->quant.kind == LW_QUANT_STATIC && lw_is_constant(graph, constant->source);
}

bool lw_match_quant_matrix(const lw_graph *graph, lw_value value, lw_quantized *matrix) {
  if (!lw_match_quant_constant(graph, value, matrix)) return false;
  const lw_type *type = lw_type_of(graph, matrix->source);
  return type->rank == 2 && lw_type_count(type) > 0 &&
         (is_byte(type->dtype) || type->dtype == LW_I4 || type->dtype == LW_I5 ||
          type->dtype == LW_I6 || lw_is_fp6(type->dtype) || lw_is_fp8_weight(type->dtype));
}

bool lw_match_quant_embedding(const lw_graph *graph, const lw_node *node, lw_quantized *table) {
  return node->op == LW_OP_INDEX && node->input_count == 2 && node->attrs.axis == 0 &&
         lw_match_quant_matrix(graph, node->inputs[0], table);
}

bool lw_match_bias(const lw_graph *graph, lw_value value, lw_quantized *bias) {
  if (!lw_match_quant_constant(graph, value, bias))
    return value == LW_NO_VALUE || lw_is_constant(graph, value);
  return !bias->quant.has_zero && bias->quant.levels == 1 && bias->quant.row_group <= 1;
}

const char *lw_match_static_int8(const lw_graph *graph, const lw_node *node, lw_quant *quant) {
  *quant = describe(graph, node);
  const lw_value real = node->op == LW_OP_QUANTIZE ? node->inputs[0] : node->outputs[0];
  if (quant->storage != LW_I8 || lw_dtype_of(graph, real) != LW_F32 || quant->scale_dtype == LW_F64)
    return "the static int8 kernels convert only between fp32 and int8";
  double scale = 0, zero = 0;
  if (!lw_scalar_of(graph, node->inputs[1], &scale) ||
      (quant->has_zero && !lw_scalar_of(graph, node->inputs[2], &zero)))
    return "the static int8 kernels need one constant scale for the whole tensor";
  if (!(scale >= 0x1p-40 && scale <= 0x1p40) || zero < INT8_MIN || zero > INT8_MAX ||
      quant->levels != (float)quant->levels)
    return "the scale or the zero point is outside the static int8 kernels' range";
  quant->scale = (float)scale;
  quant->zero = (int32_t)zero;
  return NULL;
}

bool lw_is_channel_affine(const lw_graph *graph, const lw_node *node) {
  if (!node || node->op != LW_OP_AFFINE) return false;
  const lw_type *result = lw_type_of(graph, node->outputs[0]);
  for (int32_t i = 1; i <= 2; i++)
    if (!lw_is_constant(graph, node->inputs[i]) ||
        !lw_is_per_channel(lw_type_of(graph, node->inputs[i]), result))
      return false;
  return true;
}
