// Turns matmuls that are written on bare int8 values, with the scales applied afterwards, into
// linear layers of dequantized operands. Weights of fp8 are found in the same way.
#include "base/quantized_values.h"
#include "graph/passes/rewrite.h"
#include "graph/quant.h"

// Deeper sums of int8 products could wrap around in int32.
enum { MAX_EXACT_DEPTH = INT32_MAX / (INT8_MIN * INT8_MIN) };

bool lw_upcasts_byte_weight(const lw_graph *graph, const lw_node *node) {
  if (node->op != LW_OP_CAST || !lw_is_constant(graph, node->inputs[0])) return false;
  const lw_type *q = lw_type_of(graph, node->inputs[0]);
  if (q->rank != 2 || lw_type_count(q) <= 1) return false;
  if (node->attrs.dtype == LW_I32) return q->dtype == LW_I8;
  return (q->dtype == LW_I8 || lw_is_fp8_weight(q->dtype)) && lw_computes_in_f32(node->attrs.dtype);
}

// Each axis of `scale` is as long as that of `q`, or has one element.
static lw_value emit_weight(lw_rewriter *rewriter, lw_value q, lw_value scale, lw_dtype dtype) {
  if (scale < 0) return LW_FAILED;
  lw_attrs attrs = {.dtype = dtype, .quantize = {.block.count = 2, .levels = 1}};
  for (int32_t axis = 0; axis < 2; axis++)
    attrs.quantize.block.at[axis] = lw_type_of(rewriter->graph, scale)->dims[axis] != 1;
  return lw_emit(rewriter, LW_OP_DEQUANTIZE, (lw_value[]){q, scale}, 2, &attrs);
}

static lw_value emit_one(lw_rewriter *rewriter, int32_t rank) {
  float *one = lw_buffer_allocate(sizeof *one);
  if (one) *one = 1;
  lw_type type = {.dtype = LW_F32, .rank = rank};
  for (int32_t axis = 0; axis < rank; axis++) type.dims[axis] = 1;
  return lw_emit_constant(rewriter, &type, one);
}

static lw_value emit_unscaled(lw_rewriter *rewriter, lw_value q, lw_dtype dtype) {
  return emit_weight(rewriter, q, emit_one(rewriter, 2), dtype);
}

// The values, if `value` is a constant int8 or fp8 matrix that is dequantized with a scale of 1.
static lw_value unscaled_weights(const lw_graph *graph, lw_value value) {
  lw_quantized weight;
  double scale;
  const bool unscaled = lw_match_quant_matrix(graph, value, &weight) &&
                        (weight.quant.storage == LW_I8 || lw_is_fp8(weight.quant.storage)) &&
                        weight.zero == LW_NO_VALUE && weight.quant.levels == 1 &&
                        lw_scalar_of(graph, weight.scale, &scale) && scale == 1;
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

// torchao scales fp8 weights in fp32, and then casts them to the model's type.
static lw_value cast_fp8_weights(lw_rewriter *rewriter, const lw_node *cast) {
  lw_quantized weight;
  if (!lw_match_quant_matrix(rewriter->graph, cast->inputs[0], &weight) ||
      !lw_is_fp8(weight.quant.storage) || weight.dequantize->attrs.dtype != LW_F32 ||
      weight.quant.levels != 1)
    return LW_NO_VALUE;
  lw_node narrowed = *weight.dequantize;
  narrowed.attrs.dtype = cast->attrs.dtype;
  return lw_emit_like(rewriter, &narrowed, narrowed.inputs);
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

// float(matmul(int32(rows), int32(weights))), where `rows` are what `quantize` gives.
typedef struct int8_product {
  const lw_node *quantize; // NULL if the value is no such thing
  lw_value weights, sums;
} int8_product;

static int8_product match_product(const lw_graph *graph, lw_value sums) {
  const lw_node *matmul = lw_made_by(graph, before(graph, sums, LW_OP_CAST), LW_OP_MATMUL);
  if (!matmul || lw_dtype_of(graph, matmul->outputs[0]) != LW_I32) return (int8_product){0};
  const lw_node *widen = lw_made_by(graph, matmul->inputs[1], LW_OP_CAST);
  const lw_value rows = before(graph, matmul->inputs[0], LW_OP_CAST);
  const lw_value q = before(graph, rows, LW_OP_RESHAPE);
  const lw_type *type = lw_type_of(graph, rows);
  if (!widen || !lw_upcasts_byte_weight(graph, widen) || type->dtype != LW_I8 || type->rank != 2 ||
      type->dims[1] > MAX_EXACT_DEPTH || lw_dim_from_end(lw_type_of(graph, q), 1) != type->dims[1])
    return (int8_product){0};
  return (int8_product){lw_made_by(graph, q, LW_OP_QUANTIZE), widen->inputs[0], sums};
}

static lw_value emit_product(lw_rewriter *rewriter, const int8_product *product, lw_value x) {
  if (x < 0) return x;
  const lw_value weight = emit_unscaled(rewriter, lw_emit_transpose(rewriter, product->weights),
                                        lw_dtype_of(rewriter->graph, x));
  const lw_value linear = lw_emit(rewriter, LW_OP_LINEAR, (lw_value[]){x, weight}, 2, NULL);
  return lw_emit_reshape(rewriter, linear, 2, lw_type_of(rewriter->graph, product->sums)->dims);
}

// The node that chooses the product's scales, if `scale` is a column of them.
static const lw_node *chooser_of(const lw_graph *graph, const int8_product *product,
                                 lw_value scale) {
  if (!product->quantize || lw_dim_from_end(lw_type_of(graph, scale), 1) != 1) return NULL;
  const lw_value own = product->quantize->inputs[1];
  if (before(graph, scale, LW_OP_RESHAPE) != before(graph, own, LW_OP_RESHAPE)) return NULL;
  return lw_made_by(graph, own, LW_OP_CHOOSE_SCALE);
}

static lw_value emit_dynamic_product(lw_rewriter *rewriter, const int8_product *product) {
  const lw_node *quantize = product->quantize;
  const lw_attrs attrs = {.dtype = lw_dtype_of(rewriter->graph, product->sums),
                          .quantize = {.block = quantize->attrs.quantize.block, .levels = 1}};
  const lw_value operands[] = {quantize->outputs[0], quantize->inputs[1], quantize->inputs[2]};
  const lw_value x = lw_emit(rewriter, LW_OP_DEQUANTIZE, operands, 3, &attrs);
  if (x < 0 || lw_match_quant(rewriter->graph, x).quant.kind != LW_QUANT_DYNAMIC)
    return LW_NO_VALUE;
  return emit_product(rewriter, product, x);
}

// product * scale, for values around zero
static lw_value scale_rows(lw_rewriter *rewriter, lw_value sums, lw_value scale) {
  const int8_product product = match_product(rewriter->graph, sums);
  const lw_node *choose = chooser_of(rewriter->graph, &product, scale);
  if (!choose || choose->attrs.fn != LW_SCALE_SYMMETRIC) return LW_NO_VALUE;
  const int64_t offset = choose->attrs.quantize.min + choose->attrs.quantize.max;
  return offset == 0 || offset == -1 ? emit_dynamic_product(rewriter, &product) : LW_NO_VALUE;
}

// Follows a column of int8 values back through the reshapes and casts that keep them.
static lw_value behind_column(const lw_graph *graph, lw_value value) {
  if (lw_dim_from_end(lw_type_of(graph, value), 1) != 1) return LW_NO_VALUE;
  for (;;) {
    const lw_value earlier = before(graph, before(graph, value, LW_OP_RESHAPE), LW_OP_CAST);
    if (earlier == value || !lw_dtype_in(LW_NUMBERS & ~(1 << LW_U8), lw_dtype_of(graph, earlier)))
      return value;
    value = earlier;
  }
}

// Whether `sums` is a constant row with the sum of each column of the weights.
static bool sums_columns(const lw_graph *graph, lw_value sums, lw_value weights) {
  const int8_t *q = lw_constant_data(graph, weights);
  const void *given = lw_constant_data(graph, sums);
  const lw_type *type = lw_type_of(graph, sums);
  const lw_size depth = lw_type_of(graph, weights)->dims[0],
                n = lw_type_of(graph, weights)->dims[1];
  if (!q || !given || lw_type_count(type) != n || lw_dim_from_end(type, 1) != n) return false;
  enum { STRIP = 64 };
  for (lw_size first = 0; first < n; first += STRIP) {
    int32_t totals[STRIP] = {0};
    const lw_size count = LW_MIN(n - first, STRIP);
    for (lw_size k = 0; k < depth; k++)
      for (lw_size j = 0; j < count; j++) totals[j] += q[k * n + first + j];
    for (lw_size j = 0; j < count; j++)
      if (lw_load_number(given, type->dtype, first + j) != totals[j]) return false;
  }
  return true;
}

static const lw_node *product_behind(const lw_graph *graph, lw_value value) {
  const lw_value wide = before(graph, value, LW_OP_CAST);
  return lw_is_float(lw_dtype_of(graph, wide))
             ? lw_made_by_fn(graph, wide, LW_OP_BINARY, LW_BINARY_MUL)
             : NULL;
}

// product * scale - zero * scale * sum(weights), for scales and zero points that are chosen
static lw_value remove_zero_points(lw_rewriter *rewriter, const lw_node *difference) {
  const lw_graph *graph = rewriter->graph;
  const lw_node *scaled = product_behind(graph, difference->inputs[0]);
  const lw_node *excess = product_behind(graph, difference->inputs[1]);
  const lw_node *offsets = excess ? product_behind(graph, excess->inputs[0]) : NULL;
  if (!scaled || !offsets) return LW_NO_VALUE;
  const int8_product product = match_product(graph, scaled->inputs[0]);
  const lw_node *choose = chooser_of(graph, &product, scaled->inputs[1]);
  if (!choose || chooser_of(graph, &product, offsets->inputs[1]) != choose ||
      behind_column(graph, offsets->inputs[0]) != choose->outputs[1] ||
      product.quantize->inputs[2] != choose->outputs[1] ||
      !lw_same_dims(lw_type_of(graph, difference->outputs[0]), lw_type_of(graph, product.sums)) ||
      !sums_columns(graph, excess->inputs[1], product.weights))
    return LW_NO_VALUE;
  const lw_value result = emit_dynamic_product(rewriter, &product);
  return result < 0 ? result
                    : lw_emit_cast(rewriter, result, lw_dtype_of(graph, difference->outputs[0]));
}

// sum(int64(q)) of each row of a constant, which is too large to be folded a node at a time.
static lw_value fold_row_sums(lw_rewriter *rewriter, const lw_node *reduce) {
  const lw_graph *graph = rewriter->graph;
  const lw_value weights = before(graph, reduce->inputs[0], LW_OP_CAST);
  const lw_type *type = lw_type_of(graph, weights);
  const int8_t *q = lw_constant_data(graph, weights);
  if (!q || type->dtype != LW_I8 || type->rank != 2 || lw_type_count(type) == 0 ||
      reduce->attrs.fn != LW_REDUCE_SUM || reduce->attrs.reduce.axes.count != 1 ||
      reduce->attrs.reduce.axes.at[0] != 1)
    return LW_NO_VALUE;
  int64_t *sums = lw_buffer_allocate((size_t)type->dims[0] * sizeof *sums);
  for (lw_size row = 0; sums && row < type->dims[0]; row++) {
    int64_t sum = 0;
    for (lw_size k = 0; k < type->dims[1]; k++) sum += *q++;
    sums[row] = sum;
  }
  return lw_emit_constant(rewriter, lw_type_of(graph, reduce->outputs[0]), sums);
}

// The values of a `quantize` with constant scales, from one that our kernels have: of fp32, by one.
static lw_value emit_by_unit_scale(lw_rewriter *rewriter, const lw_node *quantize, lw_value one) {
  const lw_graph *graph = rewriter->graph;
  const lw_value scale = quantize->inputs[1], zero = quantize->inputs[2];
  lw_attrs attrs = quantize->attrs;
  bool is_plain = attrs.quantize.levels == 1 && !attrs.quantize.ties_away;
  for (int32_t axis = 0; axis < attrs.quantize.block.count; axis++) {
    is_plain &= attrs.quantize.block.at[axis] <= 1;
    attrs.quantize.block.at[axis] = 0;
  }
  const lw_dtype dtype =
      lw_promoted(lw_dtype_of(graph, quantize->inputs[0]), lw_dtype_of(graph, scale));
  if (!is_plain || dtype == LW_F64 ||
      (zero != LW_NO_VALUE && !lw_is_within(graph, lw_behind(graph, zero, LW_OP_BROADCAST), 256)) ||
      !lw_match_static_int8(graph, quantize, &(lw_quant){0}))
    return quantize->outputs[0];
  lw_value x = lw_emit_binary(
      rewriter, LW_BINARY_MUL, lw_emit_cast(rewriter, quantize->inputs[0], dtype),
      lw_emit_unary(rewriter, LW_UNARY_RECIPROCAL, lw_emit_cast(rewriter, scale, dtype)));
  if (zero != LW_NO_VALUE)
    x = lw_emit_binary(rewriter, LW_BINARY_ADD, lw_emit_unary(rewriter, LW_UNARY_ROUND, x),
                       lw_emit_cast(rewriter, zero, dtype));
  return lw_emit(rewriter, LW_OP_QUANTIZE, (lw_value[]){lw_emit_cast(rewriter, x, LW_F32), one}, 2,
                 &attrs);
}

// A product with constant scales is a static int8 layer whose scales are one. What follows applies
// the true ones, and joins the layer where it can.
static lw_value static_product(lw_rewriter *rewriter, lw_value sums) {
  const lw_graph *graph = rewriter->graph;
  const int8_product product = match_product(graph, sums);
  if (!product.quantize || !lw_is_constant(graph, product.quantize->inputs[1])) return LW_NO_VALUE;
  const int32_t rank = product.quantize->attrs.quantize.block.count;
  const lw_value one = emit_one(rewriter, rank);
  const lw_attrs attrs = {.dtype = LW_F32, .quantize = {.block.count = rank, .levels = 1}};
  const lw_value operands[] = {emit_by_unit_scale(rewriter, product.quantize, one), one};
  const lw_value x = lw_emit(rewriter, LW_OP_DEQUANTIZE, operands, 2, &attrs);
  return lw_emit_cast(rewriter, emit_product(rewriter, &product, x), lw_dtype_of(graph, sums));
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
  if (type->dtype == LW_I64 && node->op == LW_OP_REDUCE) return fold_row_sums(rewriter, node);
  if (!lw_computes_in_f32(type->dtype)) return LW_NO_VALUE;
  if (lw_upcasts_byte_weight(graph, node))
    return emit_unscaled(rewriter, node->inputs[0], type->dtype);
  if (node->op == LW_OP_CAST && lw_is_float(lw_dtype_of(graph, node->inputs[0])))
    return cast_fp8_weights(rewriter, node);
  if (node->op == LW_OP_CAST) return static_product(rewriter, node->outputs[0]);
  if (node->op == LW_OP_BINARY && node->attrs.fn == LW_BINARY_SUB)
    return remove_zero_points(rewriter, node);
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
