// Patterns of language models: rotary embeddings, heads that share keys and values, and a result of
// which one position is kept.
#include "base/cache.h"
#include "graph/passes/rewrite.h"
#include "graph/quant.h"

// Rotary embeddings.

// The tensor whose last axis has `value` as its first (0) or second (1) half, or LW_NO_VALUE.
static lw_value whole_of(const lw_graph *graph, lw_value value, int64_t half) {
  const lw_node *slice = lw_made_by(graph, value, LW_OP_SLICE);
  if (!slice) return LW_NO_VALUE;
  const lw_type *whole = lw_type_of(graph, slice->inputs[0]);
  const lw_size length = slice->attrs.slice.length;
  const bool is_half = slice->attrs.axis == whole->rank - 1 && lw_size_is_fixed(length) &&
                       whole->dims[whole->rank - 1] == 2 * length &&
                       slice->attrs.slice.start == half * length && slice->attrs.slice.step == 1;
  return is_half ? slice->inputs[0] : LW_NO_VALUE;
}

static bool joins_two_on_last_axis(const lw_graph *graph, const lw_node *concat) {
  return concat && concat->input_count == 2 &&
         concat->attrs.axis == lw_type_of(graph, concat->outputs[0])->rank - 1;
}

// x, if `value` is concat(-x[D/2:], x[:D/2]).
static lw_value unrotated(const lw_graph *graph, lw_value value) {
  const lw_node *concat = lw_made_by(graph, value, LW_OP_CONCAT);
  if (!joins_two_on_last_axis(graph, concat)) return LW_NO_VALUE;
  const lw_node *negated = lw_made_by_fn(graph, concat->inputs[0], LW_OP_UNARY, LW_UNARY_NEG);
  const lw_value x = whole_of(graph, concat->inputs[1], 0);
  return negated && whole_of(graph, negated->inputs[0], 1) == x ? x : LW_NO_VALUE;
}

// What `x` is multiplied by to give `product`, if that has x's shape and a factor for each feature.
static lw_value table_of(const lw_graph *graph, lw_value product, lw_value x) {
  const lw_node *mul = lw_made_by_fn(graph, product, LW_OP_BINARY, LW_BINARY_MUL);
  if (!mul || (mul->inputs[0] != x && mul->inputs[1] != x)) return LW_NO_VALUE;
  const lw_value table = lw_other_operand(mul, x);
  const lw_type *type = lw_type_of(graph, x);
  const bool fits = lw_same_dims(lw_type_of(graph, product), type) &&
                    lw_type_of(graph, table)->rank > 0 &&
                    lw_dim_from_end(lw_type_of(graph, table), 1) == lw_dim_from_end(type, 1);
  return fits ? table : LW_NO_VALUE;
}

// x * cos + concat(-x[D/2:], x[:D/2]) * sin, as transformers writes it.
static lw_value rope_from_sum(lw_rewriter *rewriter, const lw_node *add) {
  const lw_graph *graph = rewriter->graph;
  for (int32_t side = 0; side < 2 && add->attrs.fn == LW_BINARY_ADD; side++) {
    const lw_node *mul = lw_made_by_fn(graph, add->inputs[side], LW_OP_BINARY, LW_BINARY_MUL);
    for (int32_t factor = 0; mul && factor < 2; factor++) {
      const lw_value x = unrotated(graph, mul->inputs[factor]);
      if (x == LW_NO_VALUE) continue;
      const lw_value cos = table_of(graph, add->inputs[!side], x);
      const lw_value sin = table_of(graph, add->inputs[side], mul->inputs[factor]);
      if (cos != LW_NO_VALUE && sin != LW_NO_VALUE)
        return lw_emit(rewriter, LW_OP_ROPE, (lw_value[]){x, cos, sin}, 3, NULL);
    }
  }
  return LW_NO_VALUE;
}

// Whether `longer` is `shorter` with one more axis, of one element, at the end.
static bool ends_in_one(const lw_graph *graph, lw_value longer, lw_value shorter) {
  lw_type type = *lw_type_of(graph, longer);
  return type.rank > 0 && type.dims[--type.rank] == 1 &&
         lw_same_dims(&type, lw_type_of(graph, shorter));
}

// Torch's unbind drops the last axis of each half, and its stack puts that axis back.
static lw_value before_unbind(const lw_graph *graph, lw_value value) {
  const lw_node *node = lw_made_by(graph, value, LW_OP_RESHAPE);
  return node && ends_in_one(graph, node->inputs[0], value) ? node->inputs[0] : LW_NO_VALUE;
}

static lw_value before_stack(const lw_graph *graph, lw_value value) {
  const lw_node *node = lw_made_by(graph, value, LW_OP_RESHAPE);
  return node && ends_in_one(graph, value, node->inputs[0]) ? node->inputs[0] : LW_NO_VALUE;
}

// A factor of `product` that holds the first (0) or second (1) of each pair in some tensor.
static lw_value member_in(const lw_graph *graph, lw_value product, int64_t member) {
  const lw_node *mul = lw_made_by_fn(graph, product, LW_OP_BINARY, LW_BINARY_MUL);
  for (int32_t factor = 0; mul && factor < 2; factor++)
    if (whole_of(graph, before_unbind(graph, mul->inputs[factor]), member) != LW_NO_VALUE)
      return mul->inputs[factor];
  return LW_NO_VALUE;
}

// The table with a last axis of two equal elements.
static lw_value emit_for_pairs(lw_rewriter *rewriter, lw_value table) {
  lw_type type = *lw_type_of(rewriter->graph, table);
  const lw_attrs attrs = {.axis = type.rank};
  type.dims[type.rank++] = 1;
  const lw_value column = lw_emit_reshape(rewriter, table, type.rank, type.dims);
  return lw_emit(rewriter, LW_OP_CONCAT, (lw_value[]){column, column}, 2, &attrs);
}

// stack(a * cos - b * sin, a * sin + b * cos) of neighbours a and b, as Meta's models write it.
// That is the same rotation on a last axis of two.
static lw_value rope_from_pairs(lw_rewriter *rewriter, const lw_node *concat) {
  const lw_graph *graph = rewriter->graph;
  if (!joins_two_on_last_axis(graph, concat)) return LW_NO_VALUE;
  const lw_node *sub =
      lw_made_by_fn(graph, before_stack(graph, concat->inputs[0]), LW_OP_BINARY, LW_BINARY_SUB);
  const lw_node *add =
      lw_made_by_fn(graph, before_stack(graph, concat->inputs[1]), LW_OP_BINARY, LW_BINARY_ADD);
  if (!sub || !add) return LW_NO_VALUE;
  const lw_value a = member_in(graph, sub->inputs[0], 0);
  const lw_value b = member_in(graph, sub->inputs[1], 1);
  const lw_value x = whole_of(graph, before_unbind(graph, a), 0);
  if (x == LW_NO_VALUE || whole_of(graph, before_unbind(graph, b), 1) != x) return LW_NO_VALUE;
  const lw_value cos = table_of(graph, sub->inputs[0], a);
  const lw_value sin = table_of(graph, sub->inputs[1], b);
  if (cos == LW_NO_VALUE || sin == LW_NO_VALUE) return LW_NO_VALUE;
  for (int32_t side = 0; side < 2; side++) {
    if (table_of(graph, add->inputs[side], a) != sin) continue;
    if (table_of(graph, add->inputs[!side], b) != cos) continue;
    const lw_value inputs[] = {x, emit_for_pairs(rewriter, cos), emit_for_pairs(rewriter, sin)};
    return lw_emit(rewriter, LW_OP_ROPE, inputs, 3, NULL);
  }
  return LW_NO_VALUE;
}

// Grouped heads.

enum { QUERY, KEY, VALUE, MASK };
enum { POSITION_AXIS = 1, HEAD_AXIS = 2 };

// A value's axis, traced back through a permutation.
typedef struct traced_axis {
  lw_value value;
  int32_t axis;
  const lw_node *permute; // or NULL
} traced_axis;

static traced_axis before_permute(const lw_graph *graph, lw_value value, int32_t axis) {
  const lw_node *permute = lw_made_by(graph, value, LW_OP_PERMUTE);
  if (!permute) return (traced_axis){value, axis, NULL};
  return (traced_axis){permute->inputs[0], (int32_t)permute->attrs.order.at[axis], permute};
}

static bool is_broadcast_along(const lw_graph *graph, lw_value value, int32_t axis) {
  const traced_axis traced = before_permute(graph, value, axis);
  const lw_node *broadcast = lw_made_by(graph, traced.value, LW_OP_BROADCAST);
  if (!broadcast) return false;
  const int32_t from_end = lw_type_of(graph, traced.value)->rank - traced.axis;
  return lw_dim_from_end(lw_type_of(graph, broadcast->inputs[0]), from_end) == 1;
}

// Whether `to` is `from` with `axis` and the next made one.
static bool merges_axes(const lw_type *from, const lw_type *to, int32_t axis) {
  if (from->rank != to->rank + 1) return false;
  for (int32_t i = 0; i < to->rank; i++)
    if (i != axis && to->dims[i] != from->dims[i + (i > axis)]) return false;
  return lw_size_is_fixed(from->dims[axis]) && lw_size_is_fixed(from->dims[axis + 1]) &&
         from->dims[axis] * from->dims[axis + 1] == to->dims[axis];
}

// Keys or values with one head for each run of repeated heads, or LW_NO_VALUE if none repeat.
static lw_value distinct_heads(lw_rewriter *rewriter, lw_value value) {
  const lw_graph *graph = rewriter->graph;
  const lw_size heads = lw_type_of(graph, value)->dims[HEAD_AXIS];
  if (heads < 2) return LW_NO_VALUE;
  if (is_broadcast_along(graph, value, HEAD_AXIS))
    return lw_emit_slice(rewriter, value, HEAD_AXIS, 0, 1, 1);

  const traced_axis merged = before_permute(graph, value, HEAD_AXIS);
  const lw_node *reshape = lw_made_by(graph, merged.value, LW_OP_RESHAPE);
  if (!reshape) return LW_NO_VALUE;
  const lw_value runs = reshape->inputs[0];
  lw_type type = *lw_type_of(graph, merged.value);
  if (!merges_axes(lw_type_of(graph, runs), &type, merged.axis)) return LW_NO_VALUE;
  type.dims[merged.axis] = lw_type_of(graph, runs)->dims[merged.axis];
  if (type.dims[merged.axis] == heads || !is_broadcast_along(graph, runs, merged.axis + 1))
    return LW_NO_VALUE;
  const lw_value firsts = lw_emit_slice(rewriter, runs, merged.axis + 1, 0, 1, 1);
  const lw_value result = lw_emit_reshape(rewriter, firsts, type.rank, type.dims);
  return merged.permute ? lw_emit_like(rewriter, merged.permute, &result) : result;
}

static lw_value group_heads(lw_rewriter *rewriter, const lw_node *attention) {
  const lw_value *inputs = attention->inputs;
  const lw_value keys = distinct_heads(rewriter, inputs[KEY]);
  if (keys < 0) return LW_NO_VALUE;
  const lw_value values = distinct_heads(rewriter, inputs[VALUE]);
  if (values < 0) return LW_NO_VALUE;
  // Shape inference refuses keys and values that turn out to be grouped differently.
  return lw_emit_like(rewriter, attention, (lw_value[]){inputs[QUERY], keys, values, inputs[MASK]});
}

// One position. Its slice moves back through every op that treats positions apart, so that the
// others are never computed.

// The same slice of an operand that broadcasts to a result of `rank` dimensions.
static lw_value slice_operand(lw_rewriter *rewriter, const lw_attrs *slice, lw_value operand,
                              int32_t rank) {
  if (operand == LW_NO_VALUE) return operand;
  const lw_type *type = lw_type_of(rewriter->graph, operand);
  if (lw_dim_from_end(type, rank - slice->axis) == 1) return operand;
  return lw_emit_slice(rewriter, operand, slice->axis - (rank - type->rank), slice->slice.start, 1,
                       1);
}

// `node` on one position of its first `count` inputs.
static lw_value emit_sliced(lw_rewriter *rewriter, const lw_attrs *slice, const lw_node *node,
                            int32_t count) {
  const int32_t rank = lw_type_of(rewriter->graph, node->outputs[0])->rank;
  lw_value inputs[LW_MAX_INPUTS];
  for (int32_t i = 0; i < node->input_count; i++)
    inputs[i] = i < count ? slice_operand(rewriter, slice, node->inputs[i], rank) : node->inputs[i];
  return lw_emit_like(rewriter, node, inputs);
}

static lw_value slice_linear(lw_rewriter *rewriter, const lw_attrs *slice, const lw_node *linear) {
  const lw_quantized input = lw_match_quant_input(rewriter->graph, linear->inputs[0]);
  if (!input.quant.kind) return emit_sliced(rewriter, slice, linear, 1);
  if (input.quant.kind != LW_QUANT_DYNAMIC || input.quant.row_group != 1) return LW_NO_VALUE;

  const lw_value row = lw_emit_slice(rewriter, input.source, slice->axis, slice->slice.start, 1, 1);
  const lw_value scale = lw_emit_like(rewriter, input.choose_scale, &row);
  const lw_node *choice = lw_made_by(rewriter->graph, scale, LW_OP_CHOOSE_SCALE);
  if (!choice) return LW_NO_VALUE;
  const lw_value zero = input.zero == LW_NO_VALUE ? LW_NO_VALUE : choice->outputs[1];
  const lw_value quantized = lw_emit_like(rewriter, input.quantize, (lw_value[]){row, scale, zero});
  const lw_value x = lw_emit_like(rewriter, input.dequantize, (lw_value[]){quantized, scale, zero});
  return lw_emit_like(rewriter, linear, (lw_value[]){x, linear->inputs[1], linear->inputs[2]});
}

static lw_value slice_attention(lw_rewriter *rewriter, const lw_attrs *slice, const lw_node *node) {
  if (slice->axis != POSITION_AXIS || node->attrs.attention.causal) return LW_NO_VALUE;
  lw_attrs mask_slice = *slice;
  mask_slice.axis = 2; // of [B, H, Sq, Sk]
  const lw_value inputs[] = {slice_operand(rewriter, slice, node->inputs[QUERY], 4),
                             node->inputs[KEY], node->inputs[VALUE],
                             slice_operand(rewriter, &mask_slice, node->inputs[MASK], 4)};
  return lw_emit_like(rewriter, node, inputs);
}

static lw_value slice_cache_attention(lw_rewriter *rewriter, const lw_attrs *slice,
                                      const lw_node *node) {
  if (slice->axis != POSITION_AXIS) return LW_NO_VALUE;
  lw_attrs mask_slice = *slice;
  mask_slice.axis = 2;
  lw_value inputs[LW_ATTEND_SINKS + 1];
  memcpy(inputs, node->inputs, sizeof inputs);
  inputs[QUERY] = slice_operand(rewriter, slice, inputs[QUERY], 4);
  inputs[LW_ATTEND_POSITIONS] = slice_operand(rewriter, slice, inputs[LW_ATTEND_POSITIONS], 2);
  inputs[LW_ATTEND_MASK] = slice_operand(rewriter, &mask_slice, inputs[LW_ATTEND_MASK], 4);
  return lw_emit_like(rewriter, node, inputs);
}

// Through a reshape that splits or joins only later axes, such as heads.
static lw_value slice_reshape(lw_rewriter *rewriter, const lw_attrs *slice, const lw_node *node) {
  const lw_type *from = lw_type_of(rewriter->graph, node->inputs[0]);
  lw_type to = *lw_type_of(rewriter->graph, node->outputs[0]);
  for (int32_t axis = 0; axis <= slice->axis; axis++)
    if (axis == from->rank || from->dims[axis] != to.dims[axis]) return LW_NO_VALUE;
  to.dims[slice->axis] = 1;
  const lw_value x = slice_operand(rewriter, slice, node->inputs[0], from->rank);
  return lw_emit_reshape(rewriter, x, to.rank, to.dims);
}

static lw_value slice_earlier(lw_rewriter *rewriter, const lw_node *node) {
  const lw_attrs *slice = &node->attrs;
  const lw_value_info *whole = lw_info(rewriter->graph, node->inputs[0]);
  const lw_node *producer = whole->producer;
  if (!producer || slice->slice.length != 1 || !lw_used_once(rewriter->graph, node->inputs[0]) ||
      slice->axis == whole->type.rank - 1 || whole->type.dims[slice->axis] == 1)
    return LW_NO_VALUE;
  if (lw_op_is_elementwise(producer->op) || producer->op == LW_OP_ROPE)
    return emit_sliced(rewriter, slice, producer, producer->input_count);
  switch (producer->op) {
  case LW_OP_NORM:
  case LW_OP_SOFTMAX:
  case LW_OP_HADAMARD:
    return emit_sliced(rewriter, slice, producer, 1);
  case LW_OP_LINEAR:
    return slice_linear(rewriter, slice, producer);
  case LW_OP_ATTENTION:
    return slice_attention(rewriter, slice, producer);
  case LW_OP_CACHE_ATTENTION:
    return slice_cache_attention(rewriter, slice, producer);
  case LW_OP_RESHAPE:
    return slice_reshape(rewriter, slice, producer);
  default:
    return LW_NO_VALUE;
  }
}

lw_value lw_rewrite_decoder(lw_rewriter *rewriter, const lw_node *node) {
  static lw_rewrite *const by_op[LW_OP_COUNT] = {[LW_OP_BINARY] = rope_from_sum,
                                                 [LW_OP_CONCAT] = rope_from_pairs,
                                                 [LW_OP_ATTENTION] = group_heads,
                                                 [LW_OP_SLICE] = slice_earlier};
  return by_op[node->op] ? by_op[node->op](rewriter, node) : LW_NO_VALUE;
}
