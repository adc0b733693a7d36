// Rewrites that find GELU, SiLU and hard swish where a model writes them out, in any order of
// factors.
#include <math.h>

#include "graph/passes/rewrite.h"

enum { MAX_FACTORS = 3, MAX_DEPTH = 4 };

typedef struct product {
  double coefficient;
  int count; // may exceed MAX_FACTORS, and then nothing matches
  lw_value factors[MAX_FACTORS];
} product;

// `atom` is never taken apart, although it may be a product itself.
static void multiply(const lw_graph *graph, product *p, lw_value value, lw_value atom, int depth) {
  double scalar;
  if (value != atom && lw_scalar_of(graph, value, &scalar)) {
    p->coefficient *= scalar;
    return;
  }
  if (value != atom && depth < MAX_DEPTH) {
    const lw_node *mul = lw_made_by_fn(graph, value, LW_OP_BINARY, LW_BINARY_MUL);
    const lw_node *square = lw_made_by_fn(graph, value, LW_OP_UNARY, LW_UNARY_SQUARE);
    if (mul || square) {
      for (int i = 0; i < 2; i++)
        multiply(graph, p, mul ? mul->inputs[i] : square->inputs[0], atom, depth + 1);
      return;
    }
    const lw_value dividend = lw_beside_scalar(graph, value, LW_BINARY_DIV, &scalar);
    if (dividend >= 0) {
      p->coefficient /= scalar;
      multiply(graph, p, dividend, atom, depth + 1);
      return;
    }
    const lw_value base = lw_beside_scalar(graph, value, LW_BINARY_POW, &scalar);
    if (base >= 0 && scalar == 3) {
      for (int i = 0; i < 3; i++) multiply(graph, p, base, atom, depth + 1);
      return;
    }
  }
  if (p->count < MAX_FACTORS) p->factors[p->count] = value;
  p->count++;
}

static product factors_of(const lw_graph *graph, lw_value value, lw_value atom) {
  product p = {.coefficient = 1};
  multiply(graph, &p, value, atom, 0);
  return p;
}

// Models spell these constants to about fp32's precision.
static bool is_near(double a, double b) { return fabs(a - b) <= 2e-7 * b; }

// Whether the value is coefficient * x^power.
static bool is_term(const lw_graph *graph, lw_value value, double coefficient, lw_value x,
                    int power) {
  if (value < 0) return false;
  const product p = factors_of(graph, value, x);
  bool matches = p.count == power && is_near(p.coefficient, coefficient);
  for (int i = 0; matches && i < power; i++) matches = p.factors[i] == x;
  return matches;
}

// y, if the value is 1 + y; or LW_NO_VALUE.
static lw_value less_one(const lw_graph *graph, lw_value value) {
  double scalar;
  const lw_value y = lw_beside_scalar(graph, value, LW_BINARY_ADD, &scalar);
  return y >= 0 && scalar == 1 ? y : LW_NO_VALUE;
}

// Whether the value is sqrt(2 / pi) * (x + 0.044715 x^3), with x taken out or not.
static bool is_gelu_cubic(const lw_graph *graph, lw_value value, lw_value x) {
  const double cubic = 0.044715;
  const product p = factors_of(graph, value, x);
  if (!is_near(p.coefficient, sqrt(2 / M_PI))) return false;
  if (p.count == 2 && (p.factors[0] == x || p.factors[1] == x))
    return is_term(graph, less_one(graph, p.factors[p.factors[0] == x]), cubic, x, 2);
  const lw_node *sum =
      p.count == 1 ? lw_made_by_fn(graph, p.factors[0], LW_OP_BINARY, LW_BINARY_ADD) : NULL;
  return sum && (sum->inputs[0] == x || sum->inputs[1] == x) &&
         is_term(graph, lw_other_operand(sum, x), cubic, x, 3);
}

// The function of x that is coefficient * x * gate, or LW_UNARY_COUNT.
static lw_unary gated(const lw_graph *graph, double coefficient, lw_value x, lw_value gate) {
  const lw_node *curve =
      lw_made_by(graph, coefficient == 1 ? gate : less_one(graph, gate), LW_OP_UNARY);
  if (!curve) return LW_UNARY_COUNT;
  const int32_t fn = curve->attrs.fn;
  const lw_value argument = curve->inputs[0];
  if (coefficient == 1 && argument == x && fn == LW_UNARY_SIGMOID) return LW_UNARY_SILU;
  if (coefficient == 1 && argument == x && fn == LW_UNARY_HARDSIGMOID) return LW_UNARY_HARDSWISH;
  if (coefficient != 0.5) return LW_UNARY_COUNT;
  if (fn == LW_UNARY_ERF && is_term(graph, argument, M_SQRT1_2, x, 1)) return LW_UNARY_GELU;
  if (fn == LW_UNARY_TANH && is_gelu_cubic(graph, argument, x)) return LW_UNARY_GELU_TANH;
  return LW_UNARY_COUNT;
}

lw_value lw_rewrite_activations(lw_rewriter *rewriter, const lw_node *node) {
  const lw_graph *graph = rewriter->graph;
  if (node->op != LW_OP_BINARY || node->attrs.fn != LW_BINARY_MUL ||
      !lw_computes_in_f32(lw_dtype_of(graph, node->outputs[0])))
    return LW_NO_VALUE;
  const product p = factors_of(graph, node->outputs[0], LW_NO_VALUE);
  for (int side = 0; p.count == 2 && side < 2; side++) {
    const lw_unary fn = gated(graph, p.coefficient, p.factors[side], p.factors[1 - side]);
    if (fn != LW_UNARY_COUNT) return lw_emit_unary(rewriter, fn, p.factors[side]);
  }
  return LW_NO_VALUE;
}
