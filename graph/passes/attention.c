// Rewrites that find attention written out as matmuls and a softmax, and that canonicalize its
// operands.
#include <math.h>

#include "graph/passes/rewrite.h"

// Looks behind what changes neither the last two axes nor, beyond rounding, the values.
static lw_value peel(const lw_graph *graph, lw_value value) {
  for (;;) {
    const lw_node *node = lw_made_once_by(graph, value, LW_OP_RESHAPE);
    if (!node) node = lw_made_once_by(graph, value, LW_OP_CAST);
    if (!node) return value;
    const lw_type *from = lw_type_of(graph, node->inputs[0]);
    const lw_type *to = lw_type_of(graph, value);
    if (!lw_computes_in_f32(from->dtype) || from->rank < 2 ||
        lw_dim_from_end(from, 1) != lw_dim_from_end(to, 1) ||
        lw_dim_from_end(from, 2) != lw_dim_from_end(to, 2))
      return value;
    value = node->inputs[0];
  }
}

// The matmul behind scores that may have been scaled, or NULL.
static const lw_node *score_matmul(const lw_graph *graph, lw_value scores, double *scale) {
  scores = peel(graph, scores);
  double scalar = 1;
  lw_value unscaled = lw_beside_scalar(graph, scores, LW_BINARY_MUL, &scalar);
  *scale = scalar;
  if (unscaled < 0) {
    unscaled = lw_beside_scalar(graph, scores, LW_BINARY_DIV, &scalar);
    *scale = unscaled < 0 ? 1 : 1 / scalar;
  }
  // Kernels may scale the queries instead.
  if (!lw_used_once(graph, scores) || !(*scale >= 1 / LW_MODERATE && *scale <= LW_MODERATE))
    return NULL;
  return lw_made_once_by(graph, unscaled < 0 ? scores : peel(graph, unscaled), LW_OP_MATMUL);
}

typedef struct score_parts {
  const lw_node *matmul;
  double scale;
  lw_value mask;
  lw_value bias;   // added before an additive mask, as relative positions are
  bool mask_hides; // true in it means "do not attend"
} score_parts;

static bool is_minus_infinity(const lw_graph *graph, lw_value value) {
  double scalar;
  return lw_scalar_of(graph, value, &scalar) && scalar == -INFINITY;
}

// Whether the value is made as masks are, of zeros and of numbers that drown any score. Adding it
// to a bias first then changes nothing.
static bool only_hides(const lw_graph *graph, lw_value mask) {
  const lw_node *node = lw_info(graph, mask)->producer;
  for (int depth = 0; node && lw_op_is_view(node->op) && node->op != LW_OP_BITCAST && depth < 4;
       depth++)
    node = lw_info(graph, node->inputs[0])->producer;
  double a, b;
  if (node && node->op == LW_OP_WHERE)
    return lw_scalar_of(graph, node->inputs[1], &a) && lw_scalar_of(graph, node->inputs[2], &b) &&
           fmax(a, b) == 0 && fmin(a, b) <= -9000;
  return node && lw_beside_scalar(graph, node->outputs[0], LW_BINARY_MUL, &a) >= 0 && a <= -9000;
}

static score_parts take_masked_scores_apart(const lw_graph *graph, lw_value scores) {
  score_parts parts = {.mask = LW_NO_VALUE, .bias = LW_NO_VALUE};
  const lw_node *sum = lw_made_by(graph, scores, LW_OP_BINARY);
  const lw_node *where = lw_made_by(graph, scores, LW_OP_WHERE);
  if (!where && !(sum && sum->attrs.fn == LW_BINARY_ADD)) {
    parts.matmul = score_matmul(graph, scores, &parts.scale);
    return parts;
  }
  for (int side = 0; side < 2 && !parts.matmul; side++) {
    const lw_value raw = where ? where->inputs[1 + side] : sum->inputs[side];
    if (!lw_fills(lw_type_of(graph, raw), lw_type_of(graph, scores))) continue;
    if (where && !is_minus_infinity(graph, where->inputs[2 - side])) continue;
    parts.matmul = score_matmul(graph, raw, &parts.scale);
    parts.mask = where ? where->inputs[0] : sum->inputs[1 - side];
    parts.mask_hides = where && side == 1;
  }
  return parts;
}

static score_parts take_scores_apart(const lw_graph *graph, lw_value scores) {
  score_parts parts = take_masked_scores_apart(graph, scores);
  const lw_node *sum = lw_made_by_fn(graph, scores, LW_OP_BINARY, LW_BINARY_ADD);
  for (int side = 0; side < 2 && !parts.matmul && sum; side++) {
    const lw_value biased = sum->inputs[side];
    if (!lw_made_by_fn(graph, biased, LW_OP_BINARY, LW_BINARY_ADD) ||
        !only_hides(graph, sum->inputs[!side]) ||
        !lw_fills(lw_type_of(graph, biased), lw_type_of(graph, scores)))
      continue;
    if (!lw_used_once(graph, biased)) continue;
    parts = take_masked_scores_apart(graph, biased);
    parts.bias = parts.mask;
    parts.mask = sum->inputs[!side];
  }
  return parts;
}

static lw_value emit_mask(lw_rewriter *rewriter, const score_parts *parts) {
  if (parts->bias != LW_NO_VALUE)
    return lw_emit_binary(rewriter, LW_BINARY_ADD, parts->bias, parts->mask);
  return parts->mask_hides ? lw_emit_unary(rewriter, LW_UNARY_NOT, parts->mask) : parts->mask;
}

// Whether each of a matmul's matrices has its own left and right operand.
static bool pairs_matrices(const lw_graph *graph, const lw_node *matmul) {
  const lw_type *a = lw_type_of(graph, matmul->inputs[0]);
  const lw_type *b = lw_type_of(graph, matmul->inputs[1]);
  for (int32_t position = 3; position <= LW_MAX(a->rank, b->rank); position++)
    if ((lw_dim_from_end(a, position) == 1) != (lw_dim_from_end(b, position) == 1)) return false;
  return true;
}

static const lw_list swap_heads_and_rows = {4, {0, 2, 1, 3}};

// From [..., rows, columns] to [batch, rows, heads, columns], with the batch and heads of `scores`.
static lw_value by_heads(lw_rewriter *rewriter, lw_value x, const lw_type *scores,
                         bool transposed) {
  const lw_type *type = lw_type_of(rewriter->graph, x);
  const lw_size dims[] = {lw_dim_from_end(scores, 4), lw_dim_from_end(scores, 3),
                          lw_dim_from_end(type, 2), lw_dim_from_end(type, 1)};
  x = lw_emit_reshape(rewriter, x, 4, dims);
  return lw_emit_permute(rewriter, transposed ? lw_emit_transpose(rewriter, x) : x,
                         &swap_heads_and_rows);
}

static lw_value behind_nots(const lw_graph *graph, lw_value value, bool *negated) {
  for (const lw_node *node; (node = lw_made_by_fn(graph, value, LW_OP_UNARY, LW_UNARY_NOT));
       *negated = !*negated)
    value = node->inputs[0];
  return value;
}

// Whether `flags` is true for just those rows of the scores that are all -inf.
static bool marks_empty_rows(const lw_graph *graph, lw_value flags, lw_value scores) {
  bool negated = false;
  const lw_node *reduce = lw_made_by(graph, behind_nots(graph, flags, &negated), LW_OP_REDUCE);
  const lw_type *type = lw_type_of(graph, scores);
  if (!reduce || reduce->attrs.reduce.axes.count != 1 ||
      reduce->attrs.reduce.axes.at[0] != type->rank - 1)
    return false;
  const int32_t fn = reduce->attrs.fn;
  if (negated ? fn != LW_REDUCE_MAX && fn != LW_REDUCE_SUM
              : fn != LW_REDUCE_MIN && fn != LW_REDUCE_PROD)
    return false;
  const lw_node *equal = lw_made_by_fn(graph, behind_nots(graph, reduce->inputs[0], &negated),
                                       LW_OP_BINARY, LW_BINARY_EQ);
  return !negated && equal && equal->inputs[0] == scores &&
         is_minus_infinity(graph, equal->inputs[1]) &&
         lw_same_dims(lw_type_of(graph, equal->outputs[0]), type);
}

// The softmax behind the weights, or NULL. Torch's decomposition of attention makes it `safe`: a
// row with no key gives zeros.
static const lw_node *find_softmax(const lw_graph *graph, lw_value weights, bool *safe) {
  weights = peel(graph, weights);
  const lw_node *where = lw_made_once_by(graph, weights, LW_OP_WHERE);
  const lw_node *softmax =
      lw_made_once_by(graph, where ? where->inputs[2] : weights, LW_OP_SOFTMAX);
  *safe = where != NULL;
  if (!where || !softmax) return softmax;
  double filler;
  return lw_scalar_of(graph, where->inputs[1], &filler) && filler == 0 &&
                 lw_same_dims(lw_type_of(graph, weights), lw_type_of(graph, softmax->outputs[0])) &&
                 marks_empty_rows(graph, where->inputs[0], softmax->inputs[0])
             ? softmax
             : NULL;
}

static lw_value find_attention(lw_rewriter *rewriter, const lw_node *node) {
  const lw_graph *graph = rewriter->graph;
  const lw_type *result = lw_type_of(graph, node->outputs[0]);
  bool safe;
  const lw_node *softmax = find_softmax(graph, node->inputs[0], &safe);
  if (!softmax || softmax->attrs.log || !lw_computes_in_f32(result->dtype)) return LW_NO_VALUE;
  const lw_value scores = peel(graph, softmax->inputs[0]);
  if (lw_info(graph, scores)->uses > 1 + safe) return LW_NO_VALUE;
  const lw_type *shape = lw_type_of(graph, scores);
  const score_parts parts = take_scores_apart(graph, scores);
  if (!parts.matmul || shape->rank > 4 || !pairs_matrices(graph, parts.matmul) ||
      !pairs_matrices(graph, node))
    return LW_NO_VALUE;
  // Scores that are made in fp32 may not fit the values' type.
  const bool wide = lw_dtype_of(graph, parts.matmul->outputs[0]) == LW_F32;
  const lw_value values = lw_emit_cast(rewriter, node->inputs[1], wide ? LW_F32 : result->dtype);
  if (values < 0) return values;
  const lw_value inputs[] = {by_heads(rewriter, parts.matmul->inputs[0], shape, false),
                             by_heads(rewriter, parts.matmul->inputs[1], shape, true),
                             by_heads(rewriter, values, shape, false), emit_mask(rewriter, &parts)};
  const lw_attrs attrs = {.attention = {.scale = parts.scale, .empty_is_nan = !safe}};
  const lw_value attended =
      lw_emit_cast(rewriter, lw_emit(rewriter, LW_OP_ATTENTION, inputs, 4, &attrs), result->dtype);
  return lw_emit_reshape(rewriter, lw_emit_permute(rewriter, attended, &swap_heads_and_rows),
                         result->rank, result->dims);
}

static bool hides_nothing(const lw_graph *graph, lw_value mask) {
  const unsigned char *data = lw_constant_data(graph, mask);
  if (!data) return false;
  const size_t bytes = lw_info(graph, mask)->constant->bytes;
  return lw_dtype_of(graph, mask) == LW_BOOL ? !memchr(data, 0, bytes) : lw_all_zero(data, bytes);
}

// The same mask in a form that is smaller, or none.
static lw_value simpler_mask(const lw_graph *graph, lw_value mask) {
  if (hides_nothing(graph, mask)) return LW_NO_VALUE;
  const lw_node *broadcast = lw_made_by(graph, mask, LW_OP_BROADCAST);
  if (broadcast) return broadcast->inputs[0];
  const lw_node *where = lw_made_by(graph, mask, LW_OP_WHERE);
  double kept;
  if (where && lw_is_float(lw_dtype_of(graph, mask)) &&
      lw_scalar_of(graph, where->inputs[1], &kept) && kept == 0 &&
      is_minus_infinity(graph, where->inputs[2]))
    return where->inputs[0];
  return mask;
}

// The operand without a positive scalar factor, which joins `scale`; or LW_NO_VALUE.
static lw_value without_factor(lw_rewriter *rewriter, lw_value x, double *scale, int depth) {
  const lw_graph *graph = rewriter->graph;
  const lw_node *node = lw_info(graph, x)->producer;
  if (!node || !lw_used_once(graph, x) || depth == 3) return LW_NO_VALUE;
  if (node->op == LW_OP_RESHAPE || node->op == LW_OP_PERMUTE) {
    const lw_value inner = without_factor(rewriter, node->inputs[0], scale, depth + 1);
    return inner == LW_NO_VALUE ? inner : lw_emit_like(rewriter, node, &inner);
  }
  double factor;
  const lw_value plain = lw_beside_scalar(graph, x, LW_BINARY_MUL, &factor);
  if (plain < 0 || !(factor >= 0x1p-10 && factor <= 0x1p10)) return LW_NO_VALUE;
  *scale *= factor;
  return plain;
}

static lw_value canonicalize_operands(lw_rewriter *rewriter, const lw_node *node) {
  lw_node canonical = *node;
  lw_value inputs[4];
  memcpy(inputs, node->inputs, sizeof inputs);
  inputs[3] = simpler_mask(rewriter->graph, inputs[3]);
  for (int i = 0; i < 2; i++) {
    const lw_value plain = without_factor(rewriter, inputs[i], &canonical.attrs.attention.scale, 0);
    if (plain != LW_NO_VALUE) inputs[i] = plain;
  }
  if (memcmp(inputs, node->inputs, sizeof inputs) == 0) return LW_NO_VALUE;
  return lw_emit_like(rewriter, &canonical, inputs);
}

lw_value lw_rewrite_attention(lw_rewriter *rewriter, const lw_node *node) {
  if (node->op == LW_OP_MATMUL) return find_attention(rewriter, node);
  return node->op == LW_OP_ATTENTION ? canonicalize_operands(rewriter, node) : LW_NO_VALUE;
}
