// Quantization, and the operators on quantized tensors. Each becomes a float op between
// `dequantize` and `quantize`, which the engines see through. Their kernels are for int8, so uint8
// is centred on zero, together with its zero point.
#include <float.h>

#include "hosts/onnxruntime/translator.h"

static bool is_unsigned(const value *v) {
  return v && (v->element == ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT8 ||
               v->element == ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT4);
}

typedef struct scaling {
  lw_value scale, zero; // with the tensor's rank
  list block;
  bool is_uniform;
} scaling;

// A vector of scales runs along `axis`.
static scaling scaling_of(translator *t, lw_value x, lw_value scale, const value *zero,
                          const value *codes, int64_t axis) {
  const int32_t rank = rank_of(t, x);
  const int64_t block = int_attribute(t, "block_size", 0);
  const list given = dims_of(t, scale);
  list dims = repeated(rank, 1);
  scaling s = {.block = repeated(rank, block != 0),
               .is_uniform = !block && size_product(t, &given, 0, given.count) == 1};
  if (block) {
    s.block.at[checked_axis(t, axis, rank)] = block;
    dims = given;
  } else if (!s.is_uniform) {
    require(t, given.count == 1 && is_fixed(given.at[0]), "its scale is not a fixed vector");
    s.block.at[checked_axis(t, axis, rank)] = 1;
    dims.at[checked_axis(t, axis, rank)] = given.at[0];
  }
  s.scale = reshape(t, scale, dims);
  s.zero = signed_codes(t, zero);
  require(t, !zero || (codes && zero->element == codes->element), "its zero point's type differs");
  if (!zero && is_unsigned(codes))
    s.zero = scalar(t, LW_I8, codes->element == ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT8 ? -128 : -8);
  if (s.zero == LW_NO_VALUE) return s;
  const list own = dims_of(t, s.zero);
  const lw_size count = size_product(t, &dims, 0, dims.count);
  if (count == 1 || size_product(t, &own, 0, own.count) != 1)
    s.zero = reshape(t, s.zero, dims);
  else // engines want a whole constant, which a sum folds to
    s.zero =
        plus(t, cast(t, with_number(t, "lt", unary(t, "abs", s.scale), 0), dtype_of(t, s.zero)),
             reshape(t, s.zero, (list){0}));
  return s;
}

static lw_value dequantize(translator *t, const value *codes, lw_value scale, const value *zero,
                           int64_t axis, lw_dtype dtype) {
  const lw_value q = signed_codes(t, codes);
  const scaling s = scaling_of(t, q, scale, zero, codes, axis);
  require(t, !is_float(dtype_of(t, q)), "its codes must be integers");
  return emit(t, "dequantize", IN(q, s.scale, s.zero),
              ATTRS(INT("dtype", dtype), INTS("block", s.block)));
}

// The input, with its scale and its zero point in the next two.
static lw_value real_input(translator *t, size_t i, int64_t axis) {
  return dequantize(t, operand(t, i), input(t, i + 1), operand(t, i + 2), axis, LW_F32);
}

static void give_codes(translator *t, lw_value codes) {
  if (!wants_output(t, 0)) return;
  const value *y = t->node->outputs[0];
  if (is_unsigned(y)) slot_of(t, y)->centred = codes;
  set_output(t, 0, is_unsigned(y) ? flip_sign_bit(t, codes) : codes);
}

// With `divides`, ties fall exactly as in ONNX. The kernels multiply by the scale's reciprocal.
static void give_quantized(translator *t, lw_value x, size_t scale_input, bool divides) {
  const lw_dtype result = output_dtype(t, 0), dtype = result == LW_U8 ? LW_I8 : result;
  if (t->failed || !require(t, dtype == LW_I8 || dtype == LW_I16, "its type is not taken")) return;
  scaling s = scaling_of(t, x, input(t, scale_input), operand(t, scale_input + 1),
                         t->node->outputs[0], int_attribute(t, "axis", 1));
  if (divides) {
    x = binary(t, "div", cast(t, x, LW_F32), cast(t, s.scale, LW_F32));
    s.scale = broadcast(t, scalar(t, LW_F32, 1), dims_of(t, s.scale));
  }
  const int64_t max = dtype == LW_I8 ? INT8_MAX : INT16_MAX;
  give_codes(t, emit(t, "quantize", IN(x, s.scale, s.zero),
                     ATTRS(INT("dtype", dtype), INTS("block", s.block), INT("min", -max - 1),
                           INT("max", max))));
}

static void translate_quantize(translator *t) {
  const lw_value x = input(t, 0);
  double scale;
  const bool is_static = constant_scalar(operand(t, 1), &scale) && scale >= FLT_MIN &&
                         dtype_of(t, x) == LW_F32 && dtype_of(t, input(t, 1)) == LW_F32;
  // Codes that are returned, and were not made by a layer, are likely to be compared exactly.
  const bool is_bare = wants_output(t, 0) && t->node->outputs[0]->is_output &&
                       !slot_of(t, operand(t, 0))->is_computed;
  give_quantized(t, x, 1, !is_static || is_bare);
}

static void translate_dequantize(translator *t) {
  set_output(t, 0,
             dequantize(t, operand(t, 0), input(t, 1), operand(t, 2), int_attribute(t, "axis", 1),
                        output_dtype(t, 0)));
}

// An int32 bias counts in the product of the two operands' scales.
static lw_value real_bias(translator *t, size_t i) {
  if (!operand(t, i)) return LW_NO_VALUE;
  lw_value scale = binary(t, "mul", input(t, 1), input(t, 4));
  scale = with_number(t, "mul", scale, real_attribute(t, "alpha", 1));
  return dequantize(t, operand(t, i), scale, NULL, -1, LW_F32);
}

static void translate_conv(translator *t) {
  const lw_value x = real_input(t, 0, 1), weight = real_input(t, 3, 0);
  give_quantized(t, convolve(t, x, weight, real_bias(t, 8)), 6, false);
}

static void translate_mat_mul(translator *t) {
  const lw_value a = real_input(t, 0, -2);
  give_quantized(t, matmul(t, a, real_input(t, 3, -1)), 6, false);
}

static void translate_gemm(translator *t) {
  const lw_value a = real_input(t, 0, 0), b = real_input(t, 3, !int_attribute(t, "transB", 0));
  const lw_value y = gemm(t, a, b, real_bias(t, 6));
  if (operand(t, 7))
    give_quantized(t, y, 7, false);
  else
    set_output(t, 0, y);
}

static void translate_binary(translator *t) {
  const lw_value a = real_input(t, 0, 0);
  give_quantized(t, binary(t, t->row->fn, a, real_input(t, 3, 0)), 6, false);
}

static void translate_activation(translator *t) {
  const lw_value y = emit(t, "unary", IN(real_input(t, 0, 0)),
                          ATTRS(FN(t->row->fn), REAL("alpha", real_attribute(t, "alpha", 0))));
  give_quantized(t, y, 3, false);
}

static void translate_pool(translator *t) {
  const bool is_global = same(t->row->fn, "mean");
  give_quantized(t, (is_global ? global_pool : pool)(t, t->row->fn, real_input(t, 0, 0)), 3, false);
}

static void translate_softmax(translator *t) {
  give_quantized(t, softmax(t, real_input(t, 0, 0), int_attribute(t, "opset", 13), false), 3,
                 false);
}

static void translate_concat(translator *t) {
  const size_t count = t->node->input_count / 3;
  lw_value *parts = scratch(t, count + 1, sizeof *parts);
  if (!parts || !require(t, count, "it has nothing to join")) return;
  for (size_t i = 0; i < count; i++) parts[i] = real_input(t, 2 + 3 * i, 0);
  const int32_t axis = checked_axis(t, int_attribute(t, "axis", 0), rank_of(t, parts[0]));
  give_quantized(t, concat(t, parts, count, axis), 0, false);
}

// Quantized by its own range, as DynamicQuantizeLinear does, and dequantized again.
static lw_value dynamically_rounded(translator *t, lw_value x) {
  lw_value chosen[2];
  emit_many(t, "choose_scale", IN(x),
            ATTRS(FN("asymmetric"), INT("dtype", LW_F32), INT("min", INT8_MIN),
                  INT("max", INT8_MAX), REAL("epsilon", FLT_MIN)),
            chosen, 2);
  const lw_value q = emit(t, "quantize", IN(x, chosen[0], chosen[1]),
                          ATTRS(INT("dtype", LW_I8), INT("min", INT8_MIN), INT("max", INT8_MAX)));
  return emit(t, "dequantize", IN(q, chosen[0], chosen[1]), ATTRS(INT("dtype", LW_F32)));
}

// A layer that reads it starts again from its input, so these nodes seldom stay.
static void translate_dynamic_quantize(translator *t) {
  const lw_value x = input(t, 0), all = pad_axis(t, flatten(t, x), 0, 0, 1);
  const lw_value low = drop_axes(t, reduce(t, "min", all, 1), 1);
  const lw_value span = binary(t, "sub", drop_axes(t, reduce(t, "max", all, 1), 1), low);
  const lw_value scale = where(t, with_number(t, "eq", span, 0), scalar(t, LW_F32, 1),
                               with_number(t, "div", span, UINT8_MAX));
  const lw_value zero =
      unary(t, "round", clamp(t, unary(t, "neg", binary(t, "div", low, scale)), 0, UINT8_MAX));
  const lw_value codes = plus(t, unary(t, "round", binary(t, "div", x, scale)), zero);
  set_output(t, 0, cast(t, clamp(t, codes, 0, UINT8_MAX), LW_U8));
  set_output(t, 1, scale);
  set_output(t, 2, cast(t, zero, LW_U8));
}

static const node *sole_reader(const node *n, const char *op) {
  const value *y = n && n->output_count ? n->outputs[0] : NULL;
  return y && y->uses == 1 && !*y->consumer->domain && same(y->consumer->op, op) ? y->consumer
                                                                                 : NULL;
}

// Mul(Cast(product(DynamicQuantizeLinear(x), weight)), Mul(x's scale, the weight's)), as ONNX
// Runtime's quantizer writes a layer. Gives the weight's scale, or NULL.
static const value *dynamic_layer_scale(const translator *t, const node *product, const node *mul) {
  const node *quantize = made_by(t, operand_of(product, 0), "DynamicQuantizeLinear");
  const value *weight = operand_of(product, 1), *zero = operand_of(product, 3);
  if (!quantize || quantize->output_count != 3 || !mul || mul->input_count != 2 ||
      operand_of(product, 0) != quantize->outputs[0] || !quantize->outputs[2] ||
      operand_of(product, 2) != quantize->outputs[2] || !weight || !weight->is_constant ||
      weight->rank < 2 || (zero && !zero->is_constant))
    return NULL;
  for (int i = 0; i < 4; i++) {
    const node *scales = mul->inputs[i / 2] ? mul->inputs[i / 2]->producer : NULL;
    if (!scales || !same(scales->op, "Mul") || *scales->domain) continue;
    const value *own = operand_of(scales, i % 2);
    if (own && own->is_constant && own->rank <= 1 && quantize->outputs[1] &&
        operand_of(scales, 1 - i % 2) == quantize->outputs[1] &&
        (element_count(own) == 1 ? !zero || element_count(zero) == 1
                                 : same(product->op, "MatMulInteger")))
      return own;
  }
  return NULL;
}

// The convolution kernels pack only constants, and a cast of bytes is folded a step at a time.
static lw_value float_filters(translator *t, const node *product, lw_value scale) {
  const value *zero = operand_of(product, 3);
  lw_value w = cast(t, cast(t, tensor_of(t, operand_of(product, 1)), LW_F16), LW_F32);
  if (zero) w = binary(t, "sub", w, cast(t, tensor_of(t, zero), LW_F32));
  return binary(t, "mul", w, scale);
}

lw_value scaled_integer_product(translator *t) {
  const node *mul = t->node;
  for (size_t i = 0; i < 2; i++) {
    const node *conversion = made_by(t, operand(t, i), "Cast");
    const value *sums = conversion ? operand_of(conversion, 0) : NULL;
    const node *conv = made_by(t, sums, "ConvInteger");
    const node *product = conv ? conv : made_by(t, sums, "MatMulInteger");
    const value *scale = product ? dynamic_layer_scale(t, product, mul) : NULL;
    if (!scale || output_dtype(t, 0) != LW_F32) continue;
    t->node = product;
    const lw_value x = dynamically_rounded(t, tensor_of(t, operand(t, 0)->producer->inputs[0]));
    const lw_value y =
        conv ? convolve(t, x, float_filters(t, conv, tensor_of(t, scale)), LW_NO_VALUE)
             : matmul(t, x,
                      dequantize(t, operand(t, 1), tensor_of(t, scale), operand(t, 3), -1, LW_F32));
    t->node = mul;
    return y;
  }
  return LW_NO_VALUE;
}

// A vector of zero points runs along the axis that has `trailing` others after it.
static lw_value offset_integers(translator *t, size_t i, int32_t trailing) {
  const lw_value x = cast(t, input(t, i), LW_I32);
  if (!operand(t, i + 2)) return x;
  lw_value zero = cast(t, input(t, i + 2), LW_I32);
  if (rank_of(t, zero) == 1 && trailing > 0) {
    list dims = repeated(trailing + 1, 1);
    dims.at[0] = dim_of(t, zero, 0);
    zero = reshape(t, zero, dims);
  }
  return binary(t, "sub", x, zero);
}

static void translate_integer_product(translator *t) {
  const node *mul = sole_reader(sole_reader(t->node, "Cast"), "Mul");
  if (!t->takes_all && !dynamic_layer_scale(t, t->node, mul))
    t->objection = "the CPU provider is faster for sums that are not scaled into a layer's result";
  const int32_t rank = rank_of(t, input(t, 0));
  const bool is_conv = same(t->node->op, "ConvInteger");
  const lw_value a = offset_integers(t, 0, !is_conv && rank > 1);
  const lw_value b = offset_integers(t, 1, is_conv ? rank - 1 : 0);
  set_output(t, 0, is_conv ? convolve(t, a, b, LW_NO_VALUE) : matmul(t, a, b));
}

static void translate_dynamic_mat_mul(translator *t) {
  const lw_value x = dynamically_rounded(t, input(t, 0));
  const lw_value weight = dequantize(t, operand(t, 1), input(t, 2), operand(t, 3), -1, LW_F32);
  set_output(t, 0, plus(t, matmul(t, x, weight), input(t, 4)));
}

static void translate_mat_mul_to_float(translator *t) {
  const lw_dtype dtype = output_dtype(t, 0);
  const list scales = dims_of(t, input(t, 2));
  // The CPU provider lays a vector of them along the result's columns.
  require(t, size_product(t, &scales, 0, scales.count) == 1,
          "it is taken only with one scale for its first input");
  const node *quantize = made_by(t, operand(t, 0), "DynamicQuantizeLinear");
  const bool is_dynamic = quantize && quantize->output_count == 3 && operand(t, 4) &&
                          quantize->outputs[0] == operand(t, 0) &&
                          quantize->outputs[1] == operand(t, 2) &&
                          quantize->outputs[2] == operand(t, 4);
  const lw_value x = is_dynamic
                         ? dynamically_rounded(t, tensor_of(t, quantize->inputs[0]))
                         : dequantize(t, operand(t, 0), input(t, 2), operand(t, 4), -2, dtype);
  const lw_value weight = dequantize(t, operand(t, 1), input(t, 3), operand(t, 5), -1, dtype);
  set_output(t, 0, plus(t, matmul(t, x, weight), input(t, 6)));
}

#define WINDOW "kernel_shape strides dilations pads auto_pad "

const operator_row quantized_operators[] = {
    {"ConvInteger", translate_integer_product, WINDOW "group", .traits = PRODUCT},
    {"DequantizeLinear", translate_dequantize, .attributes = "axis block_size output_dtype"},
    {"DynamicQuantizeLinear", .translate = translate_dynamic_quantize},
    {"MatMulInteger", translate_integer_product, .traits = PRODUCT},
    {"QLinearConv", translate_conv, WINDOW "group", .traits = PRODUCT},
    {"QLinearMatMul", translate_mat_mul, .traits = PRODUCT},
    {"QuantizeLinear", translate_quantize,
     .attributes = "axis block_size=0 output_dtype precision=0 saturate"},
    {"ms.DequantizeLinear", translate_dequantize, .attributes = "axis"},
    {"ms.DynamicQuantizeMatMul", translate_dynamic_mat_mul, .traits = PRODUCT},
    {"ms.MatMulIntegerToFloat", translate_mat_mul_to_float, .traits = PRODUCT},
    {"ms.QGemm", translate_gemm, "alpha transA transB", .traits = PRODUCT},
    {"ms.QLinearAdd", translate_binary, .fn = "add"},
    {"ms.QLinearAveragePool", translate_pool, WINDOW "ceil_mode channels_last=0 count_include_pad",
     .fn = "average"},
    {"ms.QLinearConcat", translate_concat, .attributes = "axis"},
    {"ms.QLinearGlobalAveragePool", translate_pool, "channels_last=0", .fn = "mean"},
    {"ms.QLinearLeakyRelu", translate_activation, "alpha", .fn = "leaky_relu"},
    {"ms.QLinearMul", translate_binary, .fn = "mul"},
    {"ms.QLinearSigmoid", translate_activation, .fn = "sigmoid"},
    {"ms.QLinearSoftmax", translate_softmax, .attributes = "axis opset"},
    {"ms.QuantizeLinear", translate_quantize, .attributes = "axis"},
    {0},
};
