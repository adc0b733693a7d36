// Rewrites that gather into a linear layer or a convolution what belongs to it: its weight's
// layout, its bias, its padding, and the batch norm after it.
#include <float.h>

#include "base/quantized_values.h"
#include "graph/passes/rewrite.h"

static bool is_weight(const lw_graph *graph, lw_value value) {
  return lw_is_constant(graph, lw_behind(graph, value, LW_OP_DEQUANTIZE));
}

static lw_value matmul_as_linear(lw_rewriter *rewriter, const lw_node *node) {
  const lw_graph *graph = rewriter->graph;
  const lw_type *result = lw_type_of(graph, node->outputs[0]);
  const lw_value weight = lw_behind(graph, node->inputs[1], LW_OP_BROADCAST);
  const lw_type *type = lw_type_of(graph, weight);
  const lw_type *seen = lw_type_of(graph, node->inputs[1]);
  // Packed codes cannot be transposed, so their transpose stays until it cancels here.
  const lw_value stored = lw_behind(graph, weight, LW_OP_PERMUTE);
  if (!is_weight(graph, stored) && !lw_is_rotated_weight(graph, stored)) return LW_NO_VALUE;
  for (int32_t position = 1; position <= seen->rank; position++)
    if (lw_dim_from_end(type, position) != (position <= 2 ? lw_dim_from_end(seen, position) : 1))
      return LW_NO_VALUE;
  const lw_value rows = lw_emit_transpose(rewriter, lw_emit_with_rank(rewriter, weight, 2));
  const lw_value linear =
      lw_emit(rewriter, LW_OP_LINEAR, (lw_value[]){node->inputs[0], rows}, 2, NULL);
  return lw_emit_broadcast(rewriter, linear, result);
}

// Decomposed layers flatten their rows and restore them. Restoring first cancels the flattening,
// and leaves the layer next to what it can fuse with.
static lw_value reshape_before_linear(lw_rewriter *rewriter, const lw_node *node) {
  const lw_graph *graph = rewriter->graph;
  const lw_node *linear = lw_made_once_by(graph, node->inputs[0], LW_OP_LINEAR);
  lw_type type = *lw_type_of(graph, node->outputs[0]);
  if (!linear || type.rank == 0 || !lw_made_by(graph, linear->inputs[0], LW_OP_RESHAPE))
    return LW_NO_VALUE;
  const lw_size *weight_dims = lw_type_of(graph, linear->inputs[1])->dims;
  if (type.dims[type.rank - 1] != weight_dims[0] || weight_dims[0] <= 0) return LW_NO_VALUE;
  type.dims[type.rank - 1] = weight_dims[1];
  const lw_value x = lw_emit_reshape(rewriter, linear->inputs[0], type.rank, type.dims);
  return lw_emit_like(rewriter, linear, (lw_value[]){x, linear->inputs[1], linear->inputs[2]});
}

static bool is_finite_weight(const lw_graph *graph, lw_value value) {
  const lw_node *dequantize = lw_made_by(graph, value, LW_OP_DEQUANTIZE);
  return is_weight(graph, value) &&
         lw_is_within(graph, dequantize ? dequantize->inputs[1] : value, DBL_MAX);
}

static lw_value pad_within_conv(lw_rewriter *rewriter, const lw_node *node) {
  const lw_graph *graph = rewriter->graph;
  // The first layer's padding comes before the change to channels-last.
  const lw_node *permute = lw_made_by(graph, node->inputs[0], LW_OP_PERMUTE);
  const lw_node *pad =
      lw_made_by_fn(graph, (permute ? permute : node)->inputs[0], LW_OP_PAD, LW_PAD_CONSTANT);
  double fill = 0;
  if (!pad || node->attrs.window.transposed ||
      (pad->inputs[1] != LW_NO_VALUE && !lw_scalar_of(graph, pad->inputs[1], &fill)) || fill != 0)
    return LW_NO_VALUE;
  lw_node conv = *node;
  const int32_t rank = pad->attrs.pad.before.count;
  for (int32_t axis = 0; axis < rank; axis++) {
    const int64_t padded = permute ? permute->attrs.order.at[axis] : axis;
    const lw_size before = pad->attrs.pad.before.at[padded];
    const lw_size after = pad->attrs.pad.after.at[padded];
    if (before == 0 && after == 0) continue;
    if (axis == 0 || axis == rank - 1 || before < 0 || after < 0 ||
        lw_size_min(&graph->sizes, lw_type_of(graph, pad->inputs[0])->dims[padded]) < 1)
      return LW_NO_VALUE;
    conv.attrs.window.before.at[axis - 1] += before;
    conv.attrs.window.after.at[axis - 1] += after;
  }
  // An engine may skip a layer's own padding, but zero times infinity is NaN.
  if (!is_finite_weight(graph, node->inputs[1])) return LW_NO_VALUE;
  const lw_value x = permute ? lw_emit_like(rewriter, permute, pad->inputs) : pad->inputs[0];
  return lw_emit_like(rewriter, &conv, (lw_value[]){x, node->inputs[1], node->inputs[2]});
}

static lw_value global_pool_as_mean(lw_rewriter *rewriter, const lw_node *node) {
  lw_attrs attrs = {.fn = LW_REDUCE_MEAN, .reduce.axes.count = node->attrs.shape.count};
  for (int32_t i = 0; i < node->attrs.shape.count; i++) {
    if (node->attrs.shape.at[i] != 1 || node->attrs.fn != LW_POOL_AVERAGE) return LW_NO_VALUE;
    attrs.reduce.axes.at[i] = i + 1;
  }
  return lw_emit(rewriter, LW_OP_REDUCE, node->inputs, 1, &attrs);
}

// The layer that makes `value` for one user, if its bias can be changed. Never one of float64 or
// integers, whose results must not depend on the order of rounding.
static const lw_node *layer_behind(const lw_graph *graph, lw_value value) {
  const lw_node *layer = lw_made_once_by(graph, value, LW_OP_LINEAR);
  if (!layer) layer = lw_made_once_by(graph, value, LW_OP_CONV);
  if (!layer || !lw_computes_in_f32(lw_dtype_of(graph, value))) return NULL;
  return layer->inputs[2] == LW_NO_VALUE || lw_constant_data(graph, layer->inputs[2]) ? layer
                                                                                      : NULL;
}

static bool is_channel_constant(const lw_graph *graph, lw_value constant, lw_value result) {
  const lw_type *type = lw_type_of(graph, constant);
  return lw_constant_data(graph, constant) && type->rank <= lw_type_of(graph, result)->rank &&
         lw_is_per_channel(type, lw_type_of(graph, result));
}

static lw_value as_f32_vector(lw_rewriter *rewriter, lw_value constant) {
  return lw_emit_cast(rewriter, lw_emit_with_rank(rewriter, constant, 1), LW_F32);
}

// The layer, with its result times `scale` plus `shift`. Either may be LW_NO_VALUE.
static lw_value fold_into(lw_rewriter *rewriter, const lw_node *layer, lw_value scale,
                          lw_value shift) {
  lw_value weight = layer->inputs[1];
  lw_value bias = layer->inputs[2];
  if (bias != LW_NO_VALUE) bias = as_f32_vector(rewriter, bias);
  if (scale != LW_NO_VALUE) {
    lw_type column = *lw_type_of(rewriter->graph, weight);
    for (int32_t axis = 1; axis < column.rank; axis++) column.dims[axis] = 1;
    weight = lw_emit_binary(rewriter, LW_BINARY_MUL, weight,
                            lw_emit_reshape(rewriter, scale, column.rank, column.dims));
    if (bias != LW_NO_VALUE)
      bias = lw_emit_binary(rewriter, LW_BINARY_MUL, bias, as_f32_vector(rewriter, scale));
  }
  if (shift != LW_NO_VALUE)
    bias = bias == LW_NO_VALUE
               ? lw_emit_with_rank(rewriter, shift, 1)
               : lw_emit_binary(rewriter, LW_BINARY_ADD, bias, as_f32_vector(rewriter, shift));
  return lw_emit_like(rewriter, layer, (lw_value[]){layer->inputs[0], weight, bias});
}

// Whether each weight that is a normal number stays one, or is multiplied by zero.
static bool stays_in_range(const float *weights, size_t count, float scale) {
  bool stays = true;
  for (size_t i = 0; i < count; i++)
    stays &= fabsf(weights[i]) < FLT_MIN || isnormal(weights[i] * scale) ||
             (scale == 0 && isfinite(weights[i]));
  return stays;
}

// Engines apply to the accumulators whatever scale is not folded. Folding would round 16-bit
// weights a second time, store shared ones twice, and make round ones sum whole numbers inexactly.
static bool can_scale(const lw_graph *graph, const lw_node *layer, lw_value scale) {
  const lw_value weight = layer->inputs[1], bias = layer->inputs[2];
  const float *weights = lw_constant_data(graph, weight);
  if (lw_dtype_of(graph, weight) != LW_F32 || !weights || !lw_used_once(graph, weight) ||
      !lw_is_within(graph, scale, LW_MODERATE) ||
      (bias != LW_NO_VALUE && !lw_is_within(graph, bias, LW_MODERATE)))
    return false;
  const lw_type *type = lw_type_of(graph, weight);
  const float *scales = lw_constant_data(graph, scale);
  for (int64_t row = 0; row < type->dims[0]; row++) {
    const size_t depth = (size_t)(lw_type_count(type) / type->dims[0]);
    const float *own = weights + (size_t)row * depth;
    if (lw_are_round(own, LW_F32, depth, 1) || !stays_in_range(own, depth, scales[row]))
      return false;
  }
  return true;
}

static bool can_shift(const lw_graph *graph, const lw_node *layer, lw_value shift) {
  const lw_value bias = layer->inputs[2];
  return bias == LW_NO_VALUE ||
         (lw_is_within(graph, bias, LW_MODERATE) && lw_is_within(graph, shift, LW_MODERATE));
}

static lw_value fold_affine(lw_rewriter *rewriter, const lw_node *node) {
  const lw_graph *graph = rewriter->graph;
  const lw_node *layer = layer_behind(graph, node->inputs[0]);
  const lw_value scale = node->inputs[1], shift = node->inputs[2];
  if (!layer || !is_channel_constant(graph, scale, node->inputs[0]) ||
      !is_channel_constant(graph, shift, node->inputs[0]) || !can_shift(graph, layer, shift) ||
      !can_scale(graph, layer, scale))
    return LW_NO_VALUE;
  return fold_into(rewriter, layer, scale, shift);
}

// A frozen batch norm is written out as a product and a sum.
static lw_value scale_and_shift_as_affine(lw_rewriter *rewriter, lw_value scaled, lw_value shift) {
  const lw_graph *graph = rewriter->graph;
  const lw_node *mul = lw_made_once_by(graph, scaled, LW_OP_BINARY);
  for (int side = 0; mul && mul->attrs.fn == LW_BINARY_MUL && side < 2; side++) {
    const lw_value x = mul->inputs[side];
    const lw_value scale = mul->inputs[1 - side];
    if (!layer_behind(graph, x) || !is_channel_constant(graph, scale, x)) continue;
    const lw_value inputs[] = {x, as_f32_vector(rewriter, scale), as_f32_vector(rewriter, shift)};
    return lw_emit(rewriter, LW_OP_AFFINE, inputs, 3, NULL);
  }
  return LW_NO_VALUE;
}

static lw_value fold_binary(lw_rewriter *rewriter, const lw_node *node) {
  const lw_graph *graph = rewriter->graph;
  for (int side = 0; side < 2; side++) {
    const lw_value x = node->inputs[side];
    const lw_value constant = node->inputs[1 - side];
    if (!is_channel_constant(graph, constant, x)) continue;
    const lw_node *layer = layer_behind(graph, x);
    if (node->attrs.fn == LW_BINARY_ADD && !layer)
      return scale_and_shift_as_affine(rewriter, x, constant);
    if (node->attrs.fn == LW_BINARY_ADD && can_shift(graph, layer, constant))
      return fold_into(rewriter, layer, LW_NO_VALUE, constant);
    if (node->attrs.fn == LW_BINARY_MUL && layer && can_scale(graph, layer, constant))
      return fold_into(rewriter, layer, constant, LW_NO_VALUE);
  }
  return LW_NO_VALUE;
}

lw_value lw_rewrite_layers(lw_rewriter *rewriter, const lw_node *node) {
  static lw_rewrite *const by_op[LW_OP_COUNT] = {
      [LW_OP_MATMUL] = matmul_as_linear, [LW_OP_RESHAPE] = reshape_before_linear,
      [LW_OP_CONV] = pad_within_conv,    [LW_OP_ADAPTIVE_POOL] = global_pool_as_mean,
      [LW_OP_AFFINE] = fold_affine,      [LW_OP_BINARY] = fold_binary};
  return by_op[node->op] ? by_op[node->op](rewriter, node) : LW_NO_VALUE;
}
