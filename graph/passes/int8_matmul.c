// Turns matmuls that are written on bare int8 values, with the scales applied afterwards, into
// linear layers of dequantized operands.
#include "graph/passes/rewrite.h"
#include "graph/quant.h"

// Deeper sums of int8 products could wrap around in int32.
enum { MAX_EXACT_DEPTH = INT32_MAX / (INT8_MIN * INT8_MIN) };

bool lw_upcasts_int8_weight(const lw_graph *graph, const lw_node *node) {
  if (node->op != LW_OP_CAST || !lw_is_constant(graph, node->inputs[0])) return false;
  const lw_type *q = lw_type_of(graph, node->inputs[0]);
  return q->dtype == LW_I8 && q->rank == 2 && lw_type_count(q) > 1 &&
         (node->attrs.dtype == LW_I32 || lw_computes_in_f32(node->attrs.dtype));
}

// Each axis of `scale` is as long as that of `q`, or has one element.
static lw_value emit_weight(lw_rewriter *rewriter, lw_value q, lw_value scale, lw_dtype dtype) {
  if (scale < 0) return LW_FAILED;
  lw_attrs attrs = {.dtype = dtype, .quantize = {.block.count = 2, .levels = 1}};
  for (int32_t axis = 0; axis < 2; axis++)
    attrs.quantize.block.at[axis] = lw_type_of(rewriter->graph, scale)->dims[axis] != 1;
  return lw_emit(rewriter, LW_OP_DEQUANTIZE, (lw_value[]){q, scale}, 2, &attrs);
}

static lw_value emit_unscaled(lw_rewriter *rewriter, lw_value q, lw_dtype dtype) {
  float *one = lw_buffer_allocate(sizeof *one);
  if (one) *one = 1;
  const lw_type type = {.dtype = LW_F32, .rank = 2, .dims = {1, 1}};
  return emit_weight(rewriter, q, lw_emit_constant(rewriter, &type, one), dtype);
}

// The values, if `value` is a constant int8 matrix that is dequantized with a scale of 1.
static lw_value unscaled_weights(const lw_graph *graph, lw_value value) {
  lw_quantized weight;
  double scale;
  const bool unscaled = lw_match_quant_matrix(graph, value, &weight) &&
                        weight.quant.storage == LW_I8 && weight.zero == LW_NO_VALUE &&
                        weight.quant.levels == 1 && lw_scalar_of(graph, weight.scale, &scale) &&
                        scale == 1;
  return unscaled ? weight.source : LW_NO_VALUE;
}

// Engines scale either the values or their sums, so neither may overflow, not even in fp16.
static bool can_scale_weights(const lw_graph *graph, lw_value scale) {
  return lw_is_within(graph, scale, lw_dtype_of(graph, scale) == LW_F32 ? LW_MODERATE : 0x1p8);
}

// q * scale
static lw_value scale_weights(lw_rewriter *rewriter, lw_value weight, lw_value scale) {
  const lw_graph *graph = rewriter->graph;
  const lw_value q = unscaled_weights(graph, weight);
  if (q == LW_NO_VALUE || !can_scale_weights(graph, scale)) return LW_NO_VALUE;
  return emit_weight(rewriter, q, lw_emit_with_rank(rewriter, scale, 2),
                     lw_dtype_of(graph, weight));
}

// linear(x, q) * scale
static lw_value scale_columns(lw_rewriter *rewriter, lw_value sums, lw_value scale) {
  const lw_graph *graph = rewriter->graph;
  const lw_node *linear = lw_made_once_by(graph, sums, LW_OP_LINEAR);
  if (!linear || linear->inputs[2] != LW_NO_VALUE || !lw_constant_data(graph, scale) ||
      !lw_is_per_channel(lw_type_of(graph, scale), lw_type_of(graph, sums)))
    return LW_NO_VALUE;
  const lw_value q = unscaled_weights(graph, linear->inputs[1]);
  if (q == LW_NO_VALUE || !can_scale_weights(graph, scale)) return LW_NO_VALUE;
  const lw_size column[] = {lw_type_count(lw_type_of(graph, scale)), 1};
  const lw_value weight = emit_weight(rewriter, q, lw_emit_reshape(rewriter, scale, 2, column),
                                      lw_dtype_of(graph, linear->inputs[1]));
  return lw_emit_like(rewriter, linear, (lw_value[]){linear->inputs[0], weight, LW_NO_VALUE});
}

static lw_value before(const lw_graph *graph, lw_value value, lw_op op) {
  const lw_node *node = lw_made_by(graph, value, op);
  return node ? node->inputs[0] : value;
}

// The quantize that makes `rows` of int8 values around zero, with `scale` as a column of its
// scales.
static const lw_node *symmetric_quantize(const lw_graph *graph, lw_value rows, lw_value scale) {
  const lw_type *type = lw_type_of(graph, rows);
  const lw_value q = before(graph, rows, LW_OP_RESHAPE);
  const lw_node *quantize = lw_made_by(graph, q, LW_OP_QUANTIZE);
  if (!quantize || type->dtype != LW_I8 || type->rank != 2 ||
      lw_dim_from_end(lw_type_of(graph, q), 1) != type->dims[1] ||
      lw_dim_from_end(lw_type_of(graph, scale), 1) != 1 ||
      before(graph, scale, LW_OP_RESHAPE) != before(graph, quantize->inputs[1], LW_OP_RESHAPE))
    return NULL;
  const lw_node *choose =
      lw_made_by_fn(graph, quantize->inputs[1], LW_OP_CHOOSE_SCALE, LW_SCALE_SYMMETRIC);
  if (!choose) return NULL;
  const int64_t offset = choose->attrs.quantize.min + choose->attrs.quantize.max;
  return offset == 0 || offset == -1 ? quantize : NULL;
}

// float(matmul(int32(quantize(x, scale)), int32(q))) * scale
static lw_value scale_rows(lw_rewriter *rewriter, lw_value sums, lw_value scale) {
  const lw_graph *graph = rewriter->graph;
  const lw_node *matmul = lw_made_by(graph, before(graph, sums, LW_OP_CAST), LW_OP_MATMUL);
  if (!matmul || lw_dtype_of(graph, matmul->outputs[0]) != LW_I32) return LW_NO_VALUE;
  const lw_node *widen = lw_made_by(graph, matmul->inputs[1], LW_OP_CAST);
  const lw_value rows = before(graph, matmul->inputs[0], LW_OP_CAST);
  const lw_node *quantize = symmetric_quantize(graph, rows, scale);
  if (!quantize || !widen || !lw_upcasts_int8_weight(graph, widen) ||
      lw_type_of(graph, rows)->dims[1] > MAX_EXACT_DEPTH)
    return LW_NO_VALUE;

  const lw_attrs attrs = {.dtype = lw_dtype_of(graph, sums),
                          .quantize = {.block = quantize->attrs.quantize.block, .levels = 1}};
  const lw_value operands[] = {quantize->outputs[0], quantize->inputs[1], quantize->inputs[2]};
  const lw_value x = lw_emit(rewriter, LW_OP_DEQUANTIZE, operands, 3, &attrs);
  if (x < 0) return x;
  if (lw_match_quant(graph, x).quant.kind != LW_QUANT_DYNAMIC) return LW_NO_VALUE;
  const lw_value weight =
      emit_unscaled(rewriter, lw_emit_transpose(rewriter, widen->inputs[0]), attrs.dtype);
  const lw_value linear = lw_emit(rewriter, LW_OP_LINEAR, (lw_value[]){x, weight}, 2, NULL);
  return lw_emit_reshape(rewriter, linear, 2, lw_type_of(graph, sums)->dims);
}

// As scale_columns, where the rows were flattened in between.
static lw_value scale_flattened_columns(lw_rewriter *rewriter, lw_value sums, lw_value scale) {
  const lw_graph *graph = rewriter->graph;
  const lw_node *reshape = lw_made_once_by(graph, sums, LW_OP_RESHAPE);
  if (!reshape || lw_dim_from_end(lw_type_of(graph, reshape->inputs[0]), 1) !=
                      lw_dim_from_end(lw_type_of(graph, sums), 1))
    return LW_NO_VALUE;
  const lw_value scaled = scale_columns(rewriter, reshape->inputs[0], scale);
  return scaled < 0 ? scaled : lw_emit_like(rewriter, reshape, &scaled);
}

// The operand of a cast from `from` to `to`, or LW_NO_VALUE.
static lw_value before_cast(const lw_graph *graph, lw_value value, lw_dtype from, lw_dtype to) {
  const lw_node *cast = lw_made_by(graph, value, LW_OP_CAST);
  const bool matches =
      cast && cast->attrs.dtype == to && lw_dtype_of(graph, cast->inputs[0]) == from;
  return matches ? cast->inputs[0] : LW_NO_VALUE;
}

static lw_value beside_128(const lw_graph *graph, lw_value value, lw_binary fn) {
  double scalar;
  const lw_value other = lw_beside_scalar(graph, value, fn, &scalar);
  return other != LW_NO_VALUE && scalar == 128 ? other : LW_NO_VALUE;
}

// matmul(int32(uint8(a + 128)), b) - sum(b) * 128 is matmul(a, b), if `a` holds int8 values.
// torchao writes it so when it is traced on a CPU with VNNI.
static lw_value remove_shift(lw_rewriter *rewriter, const lw_node *difference) {
  const lw_graph *graph = rewriter->graph;
  const lw_node *matmul = lw_made_by(graph, difference->inputs[0], LW_OP_MATMUL);
  const lw_node *sum = lw_made_by_fn(graph, beside_128(graph, difference->inputs[1], LW_BINARY_MUL),
                                     LW_OP_REDUCE, LW_REDUCE_SUM);
  if (!matmul || !sum || sum->inputs[0] != matmul->inputs[1] ||
      lw_type_of(graph, sum->inputs[0])->rank != 2 || sum->attrs.reduce.axes.count != 1 ||
      sum->attrs.reduce.axes.at[0] != 0)
    return LW_NO_VALUE;
  const lw_value bytes = before_cast(graph, matmul->inputs[0], LW_U8, LW_I32);
  const lw_value a = beside_128(graph, before_cast(graph, bytes, LW_I32, LW_U8), LW_BINARY_ADD);
  if (before_cast(graph, a, LW_I8, LW_I32) == LW_NO_VALUE) return LW_NO_VALUE;
  return lw_emit_like(rewriter, matmul, (lw_value[]){a, matmul->inputs[1]});
}

lw_value lw_rewrite_int8_matmul(lw_rewriter *rewriter, const lw_node *node) {
  const lw_graph *graph = rewriter->graph;
  const lw_type *type = lw_type_of(graph, node->outputs[0]);
  if (type->dtype == LW_I32 && node->op == LW_OP_BINARY && node->attrs.fn == LW_BINARY_SUB)
    return remove_shift(rewriter, node);
  if (!lw_computes_in_f32(type->dtype)) return LW_NO_VALUE;
  if (lw_upcasts_int8_weight(graph, node))
    return emit_unscaled(rewriter, node->inputs[0], type->dtype);
  if (node->op != LW_OP_BINARY || node->attrs.fn != LW_BINARY_MUL) return LW_NO_VALUE;
  lw_value result = LW_NO_VALUE;
  for (int side = 0; side < 2 && result < 0; side++) {
    const lw_value x = node->inputs[side];
    const lw_value scale = node->inputs[1 - side];
    if (lw_dtype_of(graph, x) != type->dtype || !lw_same_dims(lw_type_of(graph, x), type)) continue;
    result = scale_weights(rewriter, x, scale);
    if (result < 0) result = scale_columns(rewriter, x, scale);
    if (result < 0) result = scale_flattened_columns(rewriter, x, scale);
    if (result < 0) result = scale_rows(rewriter, x, scale);
  }
  return result;
}
