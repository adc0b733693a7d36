// Matrix products.
#include <ctype.h>

#include "hosts/onnxruntime/translator.h"

static list batch_of(const translator *t, lw_value x) {
  list dims = dims_of(t, x);
  dims.count = dims.count > 2 ? dims.count - 2 : 0;
  return dims;
}

static lw_value stretch_batch(translator *t, lw_value x, list batch) {
  append(t, &batch, dim_of(t, x, -2));
  append(t, &batch, dim_of(t, x, -1));
  return stretch(t, x, &batch);
}

// As NumPy's, in which either operand may be a vector.
lw_value matmul(translator *t, lw_value a, lw_value b) {
  const bool has_rows = rank_of(t, a) != 1, has_columns = rank_of(t, b) != 1;
  if (!has_rows) a = reshape(t, a, LIST(1, dim_of(t, a, 0)));
  if (!has_columns) b = reshape(t, b, LIST(dim_of(t, b, 0), 1));
  const list left = batch_of(t, a), right = batch_of(t, b);
  const list batch = broadcast_dims(t, &left, &right);
  a = stretch_batch(t, a, batch);
  const lw_value y = emit(t, "matmul", IN(a, stretch_batch(t, b, batch)), NULL);
  return drop_axes(t, y, ((has_rows ? 0U : 1U) | (has_columns ? 0U : 2U)) << batch.count);
}

static lw_value scaled(translator *t, lw_value x, double factor) {
  return factor == 1 ? x : with_number(t, "mul", x, factor);
}

static lw_value oriented(translator *t, lw_value x, const char *flag) {
  return int_attribute(t, flag, 0) ? transpose(t, x) : x;
}

lw_value gemm(translator *t, lw_value a, lw_value b, lw_value c) {
  const double alpha = real_attribute(t, "alpha", 1), beta = real_attribute(t, "beta", 1);
  require(t, rank_of(t, a) == 2 && rank_of(t, b) == 2, "it needs two matrices");
  require(t, is_float(dtype_of(t, a)), "it is taken only for floats");
  a = oriented(t, a, "transA");
  const lw_value weight = int_attribute(t, "transB", 0) ? b : transpose(t, b);
  if (beta == 0) c = LW_NO_VALUE;
  const bool is_bias =
      alpha == 1 && beta == 1 && rank_of(t, c) == 1 && dim_of(t, c, 0) == dim_of(t, weight, 0);
  const lw_value y =
      scaled(t, emit(t, "linear", IN(a, weight, is_bias ? c : LW_NO_VALUE), NULL), alpha);
  if (is_bias || c == LW_NO_VALUE) return y;
  return plus(t, y, broadcast(t, scaled(t, c, beta), dims_of(t, y)));
}

static void translate_gemm(translator *t) {
  set_output(t, 0, gemm(t, input(t, 0), input(t, 1), input(t, 2)));
}

// The result of a softmax over the last axis, if `v` is that with zeros in place of NaN.
static const value *weights_before_nan_search(translator *t, const value *v) {
  const node *choice = made_by(t, v, "Where");
  const node *search = choice ? made_by(t, operand_of(choice, 0), "IsNaN") : NULL;
  const value *weights = search ? operand_of(search, 0) : NULL;
  const node *source_node = made_by(t, weights, "Softmax");
  double filler;
  if (!source_node || operand_of(choice, 2) != weights ||
      !constant_scalar(operand_of(choice, 1), &filler) || filler != 0 ||
      rank_of(t, tensor_of(t, weights)) != 4 || rank_of(t, tensor_of(t, v)) != 4)
    return NULL;
  const node *own = t->node;
  t->node = source_node;
  const int64_t axis = int_attribute(t, "axis", t->source->opset < 13 ? 1 : -1);
  t->node = own;
  return axis == -1 || axis == 3 ? weights : NULL;
}

// PyTorch exports attention with that search, which would hide the pattern. A row of weights is all
// NaN or has none, so searching the much smaller product gives the same.
static lw_value attend_then_search(translator *t, lw_value weights, lw_value values) {
  const lw_value y = matmul(t, weights, values);
  const lw_value by_zeros = reduce(t, "sum", with_number(t, "mul", values, 0), 1 << 2);
  return where(t, unary(t, "isnan", y), by_zeros, y);
}

static void translate_mat_mul(translator *t) {
  const value *weights = *t->node->domain ? NULL : weights_before_nan_search(t, operand(t, 0));
  if (weights && rank_of(t, input(t, 1)) == 4) {
    set_output(t, 0, attend_then_search(t, tensor_of(t, weights), input(t, 1)));
    return;
  }
  const lw_value a = oriented(t, input(t, 0), "transA"), b = oriented(t, input(t, 1), "transB");
  if (!t->takes_all && !is_float(dtype_of(t, a)))
    t->objection = "the CPU provider is faster for integers";
  set_output(t, 0, scaled(t, matmul(t, a, b), real_attribute(t, "alpha", 1)));
}

// An operand of Einsum, with a letter for each axis.
typedef struct term {
  lw_value x;
  char letters[LW_MAX_RANK + 1];
} term;

static bool has(const term *of, char letter) { return strchr(of->letters, letter); }

// Reads up to `end`, and gives what follows that.
static const char *read_term(translator *t, const char *text, const char *end, term *to) {
  size_t count = 0;
  for (; *text == ' ' || isalpha((unsigned char)*text); text++)
    if (*text != ' ' && require(t, count < LW_MAX_RANK && !has(to, *text), "it takes a diagonal"))
      to->letters[count++] = *text;
  const bool ends = *end ? strncmp(text, end, strlen(end)) == 0 : !*text;
  require(t, ends, "it is taken only with two operands, a result and no ellipsis");
  return ends ? text + strlen(end) : "";
}

// The operand as [batch..., rows, columns], by the three groups of letters.
static lw_value arrange(translator *t, const term *of, const term *groups[3]) {
  list order = {0}, dims = {0};
  for (int group = 0; group < 3; group++) {
    list own = {0};
    for (const char *letter = groups[group]->letters; *letter; letter++) {
      const int32_t axis = (int32_t)(strchr(of->letters, *letter) - of->letters);
      append(t, &order, axis);
      append(t, group ? &own : &dims, dim_of(t, of->x, axis));
    }
    if (group) append(t, &dims, size_product(t, &own, 0, own.count));
  }
  return reshape(t, permute(t, of->x, order), dims);
}

static void translate_einsum(translator *t) {
  term a = {.x = input(t, 0)}, b = {.x = input(t, 1)}, y = {0};
  const char *text = read_term(t, text_attribute(t, "equation", ""), ",", &a);
  read_term(t, read_term(t, text, "->", &b), "", &y);
  require(t, is_float(dtype_of(t, a.x)), "it is taken only for floats");
  term batch = {0}, rows = {0}, columns = {0}, inner = {0};
  for (int32_t axis = 0; a.letters[axis]; axis++) {
    const char letter = a.letters[axis];
    term *group = !has(&b, letter) ? &rows : has(&y, letter) ? &batch : &inner;
    group->letters[strlen(group->letters)] = letter;
    if (group == &inner)
      guard(t, "eq", dim_of(t, a.x, axis),
            dim_of(t, b.x, (int32_t)(strchr(b.letters, letter) - b.letters)),
            "Lanewise does not broadcast an axis that is summed");
  }
  for (const char *letter = b.letters; *letter; letter++)
    if (!has(&a, *letter)) columns.letters[strlen(columns.letters)] = *letter;
  lw_value product = arrange(t, &a, (const term *[]){&batch, &rows, &inner});
  product = matmul(t, product, arrange(t, &b, (const term *[]){&batch, &inner, &columns}));

  list dims = batch_of(t, product), order = repeated((int32_t)strlen(y.letters), -1);
  const term *groups[] = {&batch, &rows, &columns}, *owners[] = {NULL, &a, &b};
  for (int32_t group = 0, axis = 0; group < 3; group++) {
    for (const char *letter = groups[group]->letters; *letter; letter++, axis++) {
      const term *of = owners[group];
      if (of)
        append(t, &dims, dim_of(t, of->x, (int32_t)(strchr(of->letters, *letter) - of->letters)));
      if (require(t, has(&y, *letter), "it sums an axis of one operand alone"))
        order.at[strchr(y.letters, *letter) - y.letters] = axis;
    }
  }
  set_output(t, 0, permute(t, reshape(t, product, dims), order));
}

const operator_row matrix_operators[] = {
    {"Einsum", translate_einsum, "equation", .traits = PRODUCT},
    {"Gemm", translate_gemm, "alpha beta transA transB", .traits = PRODUCT},
    {"MatMul", translate_mat_mul, .traits = PRODUCT},
    {"ms.FusedMatMul", translate_mat_mul, "alpha transA transB transBatchA=0 transBatchB=0",
     .traits = PRODUCT},
    {0},
};
