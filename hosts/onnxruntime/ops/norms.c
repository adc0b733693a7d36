// Normalization, and Microsoft's operators that fuse it with what comes before.
#include "hosts/onnxruntime/translator.h"

static double epsilon_of(translator *t) {
  return real_attribute(t, "epsilon", *t->node->domain ? 1e-12 : 1e-5);
}

static bool spans_axes(const translator *t, lw_value vector, lw_value x, int32_t axis) {
  bool spans = rank_of(t, vector) == rank_of(t, x) - axis;
  for (int32_t i = 0; spans && i < rank_of(t, vector); i++)
    spans = dim_of(t, vector, i) != 1 || dim_of(t, x, axis + i) == 1;
  return spans || vector == LW_NO_VALUE;
}

static lw_value normalize(translator *t, lw_value x, lw_value weight, lw_value bias) {
  const int32_t axis = checked_axis(t, int_attribute(t, "axis", -1), rank_of(t, x));
  const lw_attr *attrs = ATTRS(FN(t->row->fn), REAL("epsilon", epsilon_of(t)), INT("axis", axis));
  if (spans_axes(t, weight, x, axis) && spans_axes(t, bias, x, axis))
    return emit(t, "norm", IN(x, weight, bias), attrs);
  const lw_value y = emit(t, "norm", IN(widen(t, x)), attrs);
  return plus(t, binary(t, "mul", y, widen(t, weight)), widen(t, bias));
}

static void translate_norm(translator *t) {
  const lw_value x = input(t, 0), y = normalize(t, x, input(t, 1), input(t, 2));
  set_output(t, 0, cast(t, y, output_dtype(t, 0)));
  if (!wants_output(t, 1) && !wants_output(t, 2)) return;
  require(t, same(t->row->fn, "layer"), "it is not taken with its statistics");
  const uint32_t axes = ~0U << checked_axis(t, int_attribute(t, "axis", -1), rank_of(t, x));
  const lw_value wide = cast(t, x, LW_F32), variance = reduce(t, "variance", wide, axes);
  set_output(t, 1, reduce(t, "mean", wide, axes));
  set_output(t, 2, unary(t, "rsqrt", with_number(t, "add", variance, epsilon_of(t))));
}

static void translate_skip_norm(translator *t) {
  const bool centres = same(t->row->fn, "layer");
  const lw_value biased = plus(t, input(t, 0), input(t, centres ? 4 : 3));
  const lw_value sum = binary(t, "add", biased, input(t, 1));
  set_output(t, 0, normalize(t, sum, input(t, 2), centres ? input(t, 3) : LW_NO_VALUE));
  set_output(t, 3, sum);
}

static lw_value rows_of(translator *t, lw_value table, lw_value indices) {
  return emit(t, "index", IN(table, indices), ATTRS(INT("axis", 0)));
}

static void translate_embed_norm(translator *t) {
  const lw_value ids = input(t, 0);
  require(t, rank_of(t, ids) == 2, "it needs a batch of sequences");
  const lw_value positions = operand(t, 8) ? rows_of(t, input(t, 3), input(t, 8))
                                           : slice(t, input(t, 3), 0, 0, dim_of(t, ids, 1));
  lw_value sum = plus(t, rows_of(t, input(t, 2), ids), positions);
  if (operand(t, 1)) sum = plus(t, sum, rows_of(t, input(t, 4), input(t, 1)));
  set_output(t, 0, normalize(t, sum, input(t, 5), input(t, 6)));
  set_output(t, 2, sum);
  if (!wants_output(t, 1)) return;
  require(t, operand(t, 7) && int_attribute(t, "mask_index_type", 1) == 1,
          "its second output is taken only as the lengths of a mask");
  const lw_value kept = cast(t, with_number(t, "eq", input(t, 7), 1), LW_I32);
  set_output(t, 1, drop_axes(t, reduce(t, "sum", kept, 1 << 1), 1 << 1));
}

static void translate_batch_norm(translator *t) {
  require(t, t->node->output_count == 1, "it is in training mode");
  set_output(t, 0,
             emit(t, "batch_norm",
                  IN(input(t, 0), input(t, 3), input(t, 4), input(t, 1), input(t, 2)),
                  ATTRS(INT("channels_first", 1), REAL("epsilon", epsilon_of(t)))));
}

// Instance normalization has a group for each channel.
static void translate_group_norm(translator *t) {
  const lw_value x = input(t, 0);
  require(t, t->source->opset >= 21 || !find_attribute(t->node, "num_groups"),
          "before opset 21 it has a scale for each group");
  set_output(t, 0,
             emit(t, "group_norm", IN(x, input(t, 1), input(t, 2)),
                  ATTRS(INT("channels_first", 1), REAL("epsilon", epsilon_of(t)),
                        INT("groups", int_attribute(t, "num_groups", dim_of(t, x, 1))))));
}

static void translate_lp_norm(translator *t) {
  const lw_value x = widen(t, input(t, 0));
  const int64_t p = int_attribute(t, "p", 2);
  const int32_t axis = checked_axis(t, int_attribute(t, "axis", -1), rank_of(t, x));
  require(t, p == 1 || p == 2, "p must be 1 or 2");
  lw_value length = reduce(t, "sum", unary(t, p == 1 ? "abs" : "square", x), 1U << axis);
  if (p == 2) length = unary(t, "sqrt", length);
  const lw_value y = where(t, with_number(t, "eq", length, 0), length, binary(t, "div", x, length));
  set_output(t, 0, cast(t, y, output_dtype(t, 0)));
}

#define OVER_AXES "axis epsilon stash_type=1"

const operator_row norm_operators[] = {
    {"BatchNormalization", translate_batch_norm, .attributes = "epsilon momentum training_mode=0"},
    {"GroupNormalization", translate_group_norm, .attributes = "epsilon num_groups stash_type=1"},
    {"InstanceNormalization", translate_group_norm, .attributes = "epsilon"},
    {"LayerNormalization", translate_norm, OVER_AXES, .fn = "layer"},
    {"LpNormalization", translate_lp_norm, .attributes = "axis p"},
    {"RMSNormalization", translate_norm, OVER_AXES, .fn = "rms"},
    {"SimplifiedLayerNormalization", translate_norm, OVER_AXES, .fn = "rms"},
    {"ms.EmbedLayerNormalization", translate_embed_norm, "epsilon mask_index_type", .fn = "layer"},
    {"ms.SkipLayerNormalization", translate_skip_norm, "epsilon", .fn = "layer"},
    {"ms.SkipSimplifiedLayerNormalization", translate_skip_norm, "epsilon", .fn = "rms"},
    {0},
};
