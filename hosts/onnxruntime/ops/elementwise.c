// Arithmetic, comparisons, activations and casts.
#include <float.h>
#include <math.h>

#include "hosts/onnxruntime/translator.h"

static void give(translator *t, lw_value y) { set_output(t, 0, cast(t, y, output_dtype(t, 0))); }

static lw_value tuned(translator *t, const char *fn, lw_value x, double alpha, double beta) {
  return emit(t, "unary", IN(x), ATTRS(FN(fn), REAL("alpha", alpha), REAL("beta", beta)));
}

static void translate_unary(translator *t) { set_output(t, 0, unary(t, t->row->fn, input(t, 0))); }

// It takes any number of inputs.
static void translate_binary(translator *t) {
  lw_value y = input(t, 0);
  for (size_t i = 1; i < t->node->input_count; i++) y = binary(t, t->row->fn, y, input(t, i));
  set_output(t, 0, y);
}

static bool feeds_attention_softmax(const translator *t) {
  const value *y = t->node->outputs[0];
  return wants_output(t, 0) && y->uses == 1 && same(y->consumer->op, "Softmax");
}

// Whether it is a matrix product, but for up to `steps` nodes that scale, bias or reshape it.
static bool is_product(const translator *t, const value *v, int steps) {
  static const char *const passing[] = {"Add", "Cast", "Div", "Mul", "Reshape", "Where"};
  if (!v || !slot_of(t, v)->is_computed) return false;
  if (find_operator(v->producer)->traits & PRODUCT) return true;
  for (size_t i = 0; steps > 0 && i < COUNT_OF(passing); i++) {
    const node *n = made_by(t, v, passing[i]);
    for (size_t k = 0; n && k < n->input_count; k++)
      if (is_product(t, n->inputs[k], steps - 1)) return true;
  }
  return false;
}

// Attention's scores are not stretched to fit its mask, which would hide the pattern.
static void translate_add(translator *t) {
  enum { STEPS = 5 };
  const lw_value a = input(t, 0), b = input(t, 1);
  const list dims = dims_of(t, a);
  bool is_scores =
      dims.count == 4 && feeds_attention_softmax(t) && is_product(t, operand(t, 0), STEPS);
  for (int32_t axis = -4; axis < 0; axis++)
    is_scores &= dim_of(t, a, axis) != 1 || dim_of(t, b, axis) == 1;
  set_output(t, 0, binary(t, "add", a, is_scores ? stretch(t, b, &dims) : b));
}

static void translate_mul(translator *t) {
  const lw_value layer = scaled_integer_product(t);
  set_output(t, 0, layer != LW_NO_VALUE ? layer : binary(t, "mul", input(t, 0), input(t, 1)));
}

static void translate_div(translator *t) {
  const lw_value a = input(t, 0);
  set_output(t, 0, binary(t, is_float(dtype_of(t, a)) ? "div" : "div_trunc", a, input(t, 1)));
}

static void translate_mod(translator *t) {
  const char *fn = int_attribute(t, "fmod", 0) ? "fmod" : "remainder";
  set_output(t, 0, binary(t, fn, input(t, 0), input(t, 1)));
}

static void translate_pow(translator *t) {
  const lw_value x = input(t, 0);
  double exponent;
  require(t, is_float(dtype_of(t, x)), "it is taken only with a base of floats");
  if (constant_scalar(operand(t, 1), &exponent) && operand(t, 1)->rank <= rank_of(t, x)) {
    const bool is_cube = exponent == 3;
    give(t, is_cube ? binary(t, "mul", unary(t, "square", widen(t, x)), widen(t, x))
                    : with_number(t, "pow", x, exponent));
    return;
  }
  const lw_value base = widen(t, x);
  give(t, binary(t, "pow", base, cast(t, input(t, 1), dtype_of(t, base))));
}

static void translate_mean(translator *t) {
  lw_value sum = widen(t, input(t, 0));
  for (size_t i = 1; i < t->node->input_count; i++) sum = plus(t, sum, widen(t, input(t, i)));
  give(t, with_number(t, "div", sum, (double)t->node->input_count));
}

// A sum of exponentials is often just over one, so 16 bits would lose what its logarithm shows.
static void translate_log(translator *t) {
  const node *sum = made_by(t, operand(t, 0), "ReduceSum");
  lw_value x = input(t, 0);
  if (sum && is_half(dtype_of(t, x)) && made_by(t, sum->inputs[0], "Exp")) {
    const node *own = t->node;
    t->node = sum;
    x = reduction(t, "sum", widen(t, input(t, 0)));
    t->node = own;
  }
  give(t, unary(t, "log", x));
}

static void translate_sign(translator *t) {
  const lw_value x = input(t, 0), y = unary(t, "sign", x);
  set_output(t, 0, is_float(dtype_of(t, x)) ? where(t, unary(t, "isnan", x), x, y) : y);
}

static void translate_is_inf(translator *t) {
  const bool below = int_attribute(t, "detect_negative", 1);
  const bool above = int_attribute(t, "detect_positive", 1);
  const lw_value x = input(t, 0);
  set_output(t, 0,
             below && above ? unary(t, "isinf", x)
                            : with_number(t, "eq", x,
                                          above   ? INFINITY
                                          : below ? -INFINITY
                                                  : NAN));
}

static void translate_relu(translator *t) {
  const lw_value x = input(t, 0);
  set_output(t, 0,
             is_float(dtype_of(t, x)) ? clamp(t, x, 0, INFINITY) : with_number(t, "max", x, 0));
}

static void translate_clip(translator *t) {
  lw_value x = input(t, 0);
  const lw_dtype dtype = dtype_of(t, x);
  double max = dtype == LW_F32 ? FLT_MAX : dtype == LW_F64 ? DBL_MAX : INFINITY, min = -max;
  if (is_float(dtype) && (!operand(t, 1) || constant_scalar(operand(t, 1), &min)) &&
      (!operand(t, 2) || constant_scalar(operand(t, 2), &max)) && min <= max) {
    set_output(t, 0, clamp(t, x, min, max));
    return;
  }
  for (size_t i = 1; i <= 2; i++)
    if (operand(t, i)) x = binary(t, i == 1 ? "max" : "min", x, reshape(t, input(t, i), (list){0}));
  set_output(t, 0, x);
}

static void translate_leaky_relu(translator *t) {
  give(t, tuned(t, "leaky_relu", input(t, 0), real_attribute(t, "alpha", 0.01), 0));
}

static void translate_elu(translator *t) {
  const double alpha = real_attribute(t, "alpha", 1);
  const bool is_smooth = same(t->node->op, "Celu");
  require(t, !is_smooth || alpha > 0, "it is taken only with a positive alpha");
  give(t, tuned(t, "elu", input(t, 0), alpha, is_smooth ? 1 / alpha : 1));
}

static void translate_selu(translator *t) {
  const lw_value y =
      tuned(t, "elu", widen(t, input(t, 0)), real_attribute(t, "alpha", 1.67326319217681885), 1);
  give(t, with_number(t, "mul", y, real_attribute(t, "gamma", 1.05070102214813232)));
}

// Past the threshold, the result is x to the type's precision.
static lw_value softplus(translator *t, lw_value x) {
  return tuned(t, "softplus", x, 1, dtype_of(t, x) == LW_F64 ? 40 : 20);
}

static void translate_softplus(translator *t) { give(t, softplus(t, input(t, 0))); }

static void translate_mish(translator *t) {
  const lw_value x = widen(t, input(t, 0));
  give(t, binary(t, "mul", x, unary(t, "tanh", softplus(t, x))));
}

static void translate_softsign(translator *t) {
  const lw_value x = widen(t, input(t, 0));
  give(t, binary(t, "div", x, with_number(t, "add", unary(t, "abs", x), 1)));
}

static void translate_hard_sigmoid(translator *t) {
  const double alpha = real_attribute(t, "alpha", 0.2), beta = real_attribute(t, "beta", 0.5);
  const lw_value x = input(t, 0);
  if (alpha == 1.0F / 6 && beta == 0.5)
    give(t, unary(t, "hardsigmoid", x));
  else
    give(t, clamp(t, with_number(t, "add", with_number(t, "mul", widen(t, x), alpha), beta), 0, 1));
}

static void translate_thresholded_relu(translator *t) {
  const lw_value x = input(t, 0);
  const lw_value passes = with_number(t, "gt", x, real_attribute(t, "alpha", 1));
  give(t, where(t, passes, x, scalar(t, dtype_of(t, x), 0)));
}

static void translate_swish(translator *t) {
  const double alpha = real_attribute(t, "alpha", same(t->node->op, "Swish") ? 1 : 1.702F);
  const lw_value x = alpha == 1 ? input(t, 0) : widen(t, input(t, 0));
  give(t, alpha == 1 ? unary(t, "silu", x)
                     : binary(t, "mul", x, unary(t, "sigmoid", with_number(t, "mul", x, alpha))));
}

// Microsoft's forms may have a bias.
static void translate_gelu(translator *t) {
  const char *approximate = text_attribute(t, "approximate", "none");
  require(t, same(approximate, "none") || same(approximate, "tanh"), "its formula is unknown");
  const char *fn = same(approximate, "tanh") ? "gelu_tanh" : t->row->fn;
  give(t, unary(t, fn, plus(t, input(t, 0), input(t, 1))));
}

static void translate_where(translator *t) {
  set_output(t, 0, where(t, input(t, 0), input(t, 1), input(t, 2)));
}

static void translate_cast(translator *t) { give(t, input(t, 0)); }

// clang-format off
const operator_row elementwise_operators[] = {
    {"Abs", translate_unary, .fn = "abs"},
    {"Acos", translate_unary, .fn = "acos"},
    {"Acosh", translate_unary, .fn = "acosh"},
    {"Asin", translate_unary, .fn = "asin"},
    {"Asinh", translate_unary, .fn = "asinh"},
    {"Atan", translate_unary, .fn = "atan"},
    {"Atanh", translate_unary, .fn = "atanh"},
    {"BitwiseNot", translate_unary, .fn = "not"},
    {"Ceil", translate_unary, .fn = "ceil"},
    {"Cos", translate_unary, .fn = "cos"},
    {"Cosh", translate_unary, .fn = "cosh"},
    {"Erf", translate_unary, .fn = "erf"},
    {"Exp", translate_unary, .fn = "exp"},
    {"Floor", translate_unary, .fn = "floor"},
    {"HardSwish", translate_unary, .fn = "hardswish"},
    {"IsNaN", translate_unary, .fn = "isnan"},
    {"Log", .translate = translate_log},
    {"Neg", translate_unary, .fn = "neg"},
    {"Not", translate_unary, .fn = "not"},
    {"Reciprocal", translate_unary, .fn = "reciprocal"},
    {"Round", translate_unary, .fn = "round"},
    {"Sigmoid", translate_unary, .fn = "sigmoid"},
    {"Sin", translate_unary, .fn = "sin"},
    {"Sinh", translate_unary, .fn = "sinh"},
    {"Sqrt", translate_unary, .fn = "sqrt"},
    {"Tan", translate_unary, .fn = "tan"},
    {"Tanh", translate_unary, .fn = "tanh"},
    {"Add", translate_add, .fn = "add"},
    {"And", translate_binary, .fn = "and"},
    {"BitwiseAnd", translate_binary, .fn = "and"},
    {"BitwiseOr", translate_binary, .fn = "or"},
    {"BitwiseXor", translate_binary, .fn = "xor"},
    {"Equal", translate_binary, .fn = "eq"},
    {"Greater", translate_binary, .fn = "gt"},
    {"GreaterOrEqual", translate_binary, .fn = "ge"},
    {"Less", translate_binary, .fn = "lt"},
    {"LessOrEqual", translate_binary, .fn = "le"},
    {"Max", translate_binary, .fn = "max"},
    {"Min", translate_binary, .fn = "min"},
    {"Mul", translate_mul, .fn = "mul"},
    {"Or", translate_binary, .fn = "or"},
    {"PRelu", translate_binary, .fn = "prelu"},
    {"Sub", translate_binary, .fn = "sub"},
    {"Sum", translate_binary, .fn = "add"},
    {"Xor", translate_binary, .fn = "xor"},
    {"Cast", translate_cast, .attributes = "to saturate round_mode"},
    {"CastLike", translate_cast, .attributes = "saturate round_mode"},
    {"Celu", translate_elu, .attributes = "alpha"},
    {"Clip", .translate = translate_clip},
    {"Div", .translate = translate_div},
    {"Elu", translate_elu, .attributes = "alpha"},
    {"Gelu", translate_gelu, "approximate", .fn = "gelu"},
    {"HardSigmoid", translate_hard_sigmoid, .attributes = "alpha beta"},
    {"IsInf", translate_is_inf, .attributes = "detect_negative detect_positive"},
    {"LeakyRelu", translate_leaky_relu, .attributes = "alpha"},
    {"Mean", .translate = translate_mean},
    {"Mish", .translate = translate_mish},
    {"Mod", translate_mod, .attributes = "fmod"},
    {"Pow", .translate = translate_pow},
    {"Relu", .translate = translate_relu},
    {"Selu", translate_selu, .attributes = "alpha gamma"},
    {"Sign", .translate = translate_sign},
    {"Softplus", .translate = translate_softplus},
    {"Softsign", .translate = translate_softsign},
    {"Swish", translate_swish, .attributes = "alpha"},
    {"ThresholdedRelu", translate_thresholded_relu, .attributes = "alpha"},
    {"Where", .translate = translate_where},
    {"ms.BiasGelu", translate_gelu, .fn = "gelu"},
    {"ms.FastGelu", translate_gelu, .fn = "gelu_tanh"},
    {"ms.Gelu", translate_gelu, .fn = "gelu"},
    {"ms.QuickGelu", translate_swish, .attributes = "alpha"},
    {0},
};
// clang-format on
