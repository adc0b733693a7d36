// Operands in the forms that engines look for, which chance alone would never arrange.
#include "tests/fuzz/guess.h"

enum { MAX_CONSTANT = 1 << 15 }; // elements

lw_size guess_size(guess *g) {
  if (g->first.rank > 0 && one_in(g, 2)) return g->first.dims[below(g, g->first.rank)];
  if (one_in(g, 64)) return PICK(g, int64_t, 1 << 16, INT32_MAX, INT64_C(1) << 33);
  if (one_in(g, 8)) return below(g, 200);
  return PICK(g, lw_size, 0, 1, 1, 1, 2, 2, 3, 3, 4, 5, 8, 17, 32, 64, 65, g->symbol, g->symbol);
}

// A later operand mostly resembles the first.
static lw_type guess_type(guess *g, bool is_first) {
  lw_type type = {.dtype = g->first.dtype, .rank = g->first.rank};
  if (is_first || one_in(g, 3))
    type.dtype =
        PICK(g, lw_dtype, LW_F32, LW_F32, LW_F16, LW_BF16, LW_I64, below(g, LW_DTYPE_COUNT));
  if (is_first || one_in(g, 3)) type.rank = one_in(g, 16) ? below(g, 9) : below(g, 5);
  for (int32_t axis = 0; axis < type.rank; axis++) {
    const int32_t twin = axis + g->first.rank - type.rank;
    type.dims[axis] = twin >= 0 && !one_in(g, 4) ? g->first.dims[twin] : guess_size(g);
  }
  return type;
}

// Wide enough for the kernels that only large layers get.
static lw_type guess_image_type(guess *g) {
  const lw_dtype dtype = PICK(g, lw_dtype, LW_F32, LW_F16, LW_BF16);
  const lw_size height = one_in(g, 2) ? g->symbol : 1 + below(g, 24);
  return (lw_type){dtype, 4, {1 + one_in(g, 4), height, 1 + below(g, 24), 16 + below(g, 32)}};
}

static lw_type guess_filter_type(guess *g, lw_op op) {
  lw_type type = {.dtype = g->first.dtype, .rank = op == LW_OP_CONV ? LW_MAX(g->first.rank, 2) : 2};
  const lw_size side = PICK(g, lw_size, 1, 3, 3, 2, 5, 7), depth = lw_dim_from_end(&g->first, 1);
  type.dims[0] = guess_size(g);
  for (int32_t axis = 1; axis < type.rank - 1; axis++)
    type.dims[axis] = one_in(g, 8) ? guess_size(g) : side;
  type.dims[type.rank - 1] = op == LW_OP_CONV && one_in(g, 3) ? 1 : depth;
  return type;
}

// -1 if a dimension varies.
static double count_of(const lw_type *type) {
  double count = 1;
  for (int32_t axis = 0; axis < type->rank; axis++) {
    if (!lw_size_is_fixed(type->dims[axis])) return -1;
    count *= (double)type->dims[axis];
  }
  return count;
}

const void *modest_bytes(void) {
  static uint64_t modest[MAX_CONSTANT + 8];
  if (!modest[0]) memset(modest, 0x3C, sizeof modest);
  return modest;
}

lw_status add_constant(guess *g, const lw_type *type, bool zeros, lw_value *value) {
  const double count = count_of(type);
  if (count < 0 || count > (zeros ? (double)LW_MAX_ELEMENTS : MAX_CONSTANT)) return LW_INVALID;
  const size_t bytes = lw_dtype_bytes(type->dtype, (size_t)count);
  lw_constant constant = zeros ? lw_constant_zeros(bytes) : lw_constant_at(modest_bytes(), bytes);
  return lw_graph_add_held(g->graph, type, lw_graph_hold(g->graph, constant), value, NULL);
}

lw_status emit(guess *g, lw_op op, const lw_value *inputs, size_t count, const lw_attrs *attrs,
               lw_value *value) {
  lw_node *node;
  LW_TRY(lw_graph_make_node(g->graph, op, "helper", inputs, count, attrs, &node, NULL));
  *value = node->outputs[0];
  return lw_graph_append(g->graph, node, NULL);
}

lw_status add_quantized_weight(guess *g, const lw_type *type, lw_value *value) {
  lw_type codes = *type, scales = *type;
  lw_attrs attrs = {.dtype = type->dtype, .quantize = {.block.count = type->rank, .levels = 1}};
  if (count_of(type) < 0) return LW_INVALID;
  if (one_in(g, 8)) attrs.quantize.levels = PICK(g, double, 127, 1024);
  for (int32_t axis = 0; axis < type->rank; axis++) {
    int64_t extent = axis == 0 ? PICK(g, int64_t, 1, 1, 1, 1, 0, 3) : 0;
    if (axis == 1 && type->rank == 2) extent = PICK(g, int64_t, 0, 0, 0, 32, 32, 64, 8, 5, 1);
    attrs.quantize.block.at[axis] = extent;
    scales.dims[axis] = extent ? (type->dims[axis] + extent - 1) / extent : 1;
  }
  codes.dtype = PICK(g, lw_dtype, LW_I8, LW_I8, LW_I4, LW_I4, LW_I5, LW_I6, LW_U8, LW_FP6_E2M3,
                     LW_FP6_E3M2, LW_FP8_E4M3FN + below(g, 4));
  scales.dtype = PICK(g, lw_dtype, LW_F32, LW_F32, LW_F16, LW_BF16, LW_E8M0, LW_F64, LW_FP8_E4M3FN);
  lw_value inputs[3];
  LW_TRY(add_constant(g, &codes, one_in(g, 16), &inputs[0]));
  LW_TRY(add_constant(g, &scales, one_in(g, 16), &inputs[1]));
  scales.dtype = PICK(g, lw_dtype, LW_I8, LW_I4, LW_U8, LW_I32);
  LW_TRY(add_constant(g, &scales, false, &inputs[2]));
  return emit(g, LW_OP_DEQUANTIZE, inputs, 2 + one_in(g, 4), &attrs, value);
}

lw_status round_to_codes(guess *g, lw_value *value) {
  const lw_type type = *lw_type_of(g->graph, *value);
  lw_attrs attrs = {.fn = below(g, 2), .dtype = type.dtype};
  attrs.quantize = (lw_quantize_attrs){
      .block.count = type.rank, .min = INT8_MIN + one_in(g, 8), .max = INT8_MAX, .levels = 1};
  lw_value inputs[3] = {*value};
  if (one_in(g, 3)) {
    for (int32_t axis = one_in(g, 4) ? type.rank : 0; axis < type.rank - 1; axis++)
      attrs.quantize.block.at[axis] = 1;
    LW_TRY(emit(g, LW_OP_CHOOSE_SCALE, inputs, 1, &attrs, &inputs[1]));
    inputs[2] = inputs[1] + 1;
  } else {
    lw_type scale = {.dtype = PICK(g, lw_dtype, LW_F32, LW_F32, LW_F16), .rank = type.rank};
    for (int32_t axis = 0; axis < type.rank; axis++) scale.dims[axis] = 1;
    LW_TRY(add_constant(g, &scale, false, &inputs[1]));
    scale.dtype = LW_I8;
    LW_TRY(add_constant(g, &scale, one_in(g, 2), &inputs[2]));
  }
  attrs.dtype = LW_I8;
  LW_TRY(emit(g, LW_OP_QUANTIZE, inputs, 3, &attrs, &inputs[0]));
  attrs.dtype = type.dtype;
  return emit(g, LW_OP_DEQUANTIZE, inputs, 3, &attrs, value);
}

lw_status add_sibling(guess *g, lw_value input, lw_value weight, lw_value *result) {
  const lw_node *codes = lw_made_by(g->graph, weight, LW_OP_DEQUANTIZE);
  if (codes) { // the same, but with zero points if it has none, and the reverse
    lw_value inputs[3] = {codes->inputs[0], codes->inputs[1]};
    lw_type zeros = *lw_type_of(g->graph, inputs[1]);
    zeros.dtype = LW_I8;
    LW_TRY(add_constant(g, &zeros, false, &inputs[2]));
    LW_TRY(emit(g, LW_OP_DEQUANTIZE, inputs, 2 + (codes->inputs[2] == LW_NO_VALUE), &codes->attrs,
                &weight));
  } else {
    const lw_type type = *lw_type_of(g->graph, weight);
    LW_TRY(add_constant(g, &type, true, &weight));
  }
  lw_value both[2] = {*result};
  LW_TRY(emit(g, LW_OP_LINEAR, (lw_value[]){input, weight}, 2, &(lw_attrs){0}, &both[1]));
  if (one_in(g, 2)) LW_TRY(emit(g, LW_OP_UNARY, both, 1, &(lw_attrs){.fn = LW_UNARY_SILU}, both));
  return emit(g, LW_OP_BINARY, both, 2, &(lw_attrs){.fn = LW_BINARY_MUL}, result);
}

static lw_status add_input(guess *g, const lw_type *type, lw_value *value) {
  return lw_graph_add_input(g->graph, "x", type->dtype, type->rank, type->dims, value, NULL);
}

// One axis repeats an element, or runs backwards with gaps.
static lw_status add_view(guess *g, const lw_type *type, lw_value *value) {
  if (type->rank == 0) return LW_INVALID;
  lw_type source = *type;
  const int32_t axis = below(g, (size_t)type->rank);
  const lw_size length = type->dims[axis];
  const bool repeats = length < 0 || one_in(g, 2);
  source.dims[axis] = repeats ? 1 : 2 * length;
  LW_TRY(one_in(g, 4) ? add_constant(g, &source, false, value) : add_input(g, &source, value));
  lw_attrs attrs = {.shape.count = type->rank};
  memcpy(attrs.shape.at, type->dims, sizeof type->dims);
  if (!repeats) attrs = (lw_attrs){.axis = axis, .slice = {2 * length - 1, length, -2}};
  return emit(g, repeats ? LW_OP_BROADCAST : LW_OP_SLICE, value, 1, &attrs, value);
}

lw_status add_source(guess *g, const lw_type *type, size_t constant_odds, lw_value *value) {
  if (one_in(g, constant_odds)) {
    const bool quantized = lw_is_float(type->dtype) && one_in(g, type->rank < 2 ? 8 : 2);
    if (quantized) return add_quantized_weight(g, type, value);
    return add_constant(g, type, one_in(g, lw_is_float(type->dtype) ? 8 : 2), value);
  }
  if (one_in(g, 6)) return add_view(g, type, value);
  if (!one_in(g, 8)) return add_input(g, type, value);
  LW_TRY(add_constant(g, type, one_in(g, 2), value));
  return lw_graph_add_state(g->graph, "state", *value, value, NULL);
}

lw_status guess_operand(guess *g, lw_op op, int32_t position, lw_value *value) {
  const bool is_first = position == 0, is_layer = op == LW_OP_LINEAR || op == LW_OP_CONV;
  if (g->latest != LW_NO_VALUE && one_in(g, is_first ? 1 + one_in(g, 2) : 6)) {
    *value = one_in(g, is_first ? 4 : 2) ? below(g, g->graph->values.count) : g->latest;
  } else if (is_layer && position == 1 && !one_in(g, 8)) {
    const lw_type type = guess_filter_type(g, op);
    return add_source(g, &type, 1 + one_in(g, 4), value);
  } else {
    const bool is_image = is_first && op == LW_OP_CONV && one_in(g, 4);
    const lw_type type = is_image ? guess_image_type(g) : guess_type(g, is_first);
    const bool is_table = is_first && op == LW_OP_INDEX;
    LW_TRY(add_source(g, &type, is_first && !is_table ? 8 : 2, value));
  }
  const bool is_float = lw_is_float(lw_dtype_of(g->graph, *value));
  return is_float && one_in(g, is_layer && is_first ? 2 : 8) ? round_to_codes(g, value) : LW_OK;
}
