#include "tests/fuzz/contents.h"

#include <float.h>

#include "base/recurrent.h"
#include "fallback/wide.h"
#include "tests/fuzz/judge/judge.h"

typedef enum role { DATA, INDEX, OFFSETS, SCALE, ZERO_POINT } role;

static role usage_of(const lw_graph *graph, lw_value value) {
  for (size_t i = 0; i < graph->nodes.count; i++) {
    const lw_node *node = graph->nodes.at[i];
    for (int32_t k = 1; k < node->input_count; k++) {
      if (node->inputs[k] != value) continue;
      if (node->op == LW_OP_QUANTIZE || node->op == LW_OP_DEQUANTIZE)
        return k == 1 ? SCALE : ZERO_POINT;
      if (node->op == LW_OP_RECURRENT && k == LW_RNN_LENGTHS) return INDEX;
      if (node->op == LW_OP_GROUPED_LINEAR && k == 2) return INDEX;
      if (node->op == LW_OP_EMBEDDING_BAG && k < 3) return k == 1 ? INDEX : OFFSETS;
      if (node->op == LW_OP_INDEX || node->op == LW_OP_GATHER || (lw_op_updates(node->op) && k > 1))
        return INDEX;
    }
  }
  return DATA;
}

static double fraction(guess *g) { return below(g, 1 << 30) * 0x1p-30; }

static double special_number(guess *g, lw_dtype dtype) {
  const double huge = dtype == LW_F16 ? 65504 : dtype == LW_F64 ? DBL_MAX : 0x1.FEp127;
  const double subnormal = dtype == LW_F16 ? 0x3p-24 : dtype == LW_F64 ? 1e-310 : 1e-39;
  const double x = PICK(g, double, NAN, INFINITY, INFINITY, 0, 0, 1, 0.5, subnormal, huge,
                        sqrt(huge), sqrt(subnormal), 100);
  return one_in(g, 2) ? -x : x;
}

static double real_number(guess *g, flavor kind, bool is_odd, lw_dtype dtype) {
  const double x = 4 * fraction(g) - 2;
  if (kind == WHOLE) return one_in(g, 2) ? 0 : rint(x);
  if (kind == SMALL) return x * 0x1p-10;
  if (kind == OFFSET) return x + 100;
  if (kind == OUTLIERS && is_odd) return x * (dtype == LW_F16 ? 1e3 : PICK(g, double, 1e3, 1e8));
  return kind == SPECIAL && is_odd ? special_number(g, dtype) : x;
}

static int64_t whole_number(guess *g, role use, bool is_odd, lw_dtype dtype) {
  if (dtype == LW_BOOL) return !one_in(g, 3);
  if (use == ZERO_POINT) return below(g, 16) - (dtype == LW_U8 ? 0 : 8);
  // Most 8-bit floats are numbers of a modest size.
  if (lw_is_fp8(dtype) && !is_odd) return below(g, 0x48) | below(g, 2) << 7;
  if (lw_dtype_bits(dtype) == 8) return below(g, 256);
  if (is_odd) return PICK(g, int64_t, 0, INT16_MIN, INT32_MAX, INT32_MIN, INT64_MAX, INT64_MIN);
  return one_in(g, 2) ? 1 + below(g, 20) : -1 - below(g, 20);
}

void make_up(guess *g, lw_value value, flavor kind, const lw_tensor *tensor) {
  const role use = usage_of(g->graph, value);
  const lw_dtype dtype = tensor->dtype;
  if (lw_is_storage_only(dtype)) {
    for (size_t i = 0; i < lw_tensor_bytes(tensor); i++)
      ((uint8_t *)tensor->data)[i] =
          (uint8_t)(dtype == LW_E8M0 ? 119 + below(g, 8) : below(g, 256));
    return;
  }
  // Too many odd numbers would leave nothing but NaN to compare.
  const size_t count = lw_tensor_count(tensor), odds = PICK(g, size_t, 4, 1 + count / 2, 1 + count);
  const size_t indices = PICK(g, size_t, 1, 2, 3);
  for (size_t i = 0; i < count; i++) {
    const bool is_odd = kind >= OUTLIERS && one_in(g, odds);
    lw_wide x;
    if (lw_is_float(dtype))
      x.real = use == SCALE ? 0.004 + 0.03 * fraction(g) : real_number(g, kind, is_odd, dtype);
    else if (use == OFFSETS)
      x.whole = (int64_t)(i * indices / 2);
    else
      x.whole = use == INDEX ? below(g, indices) : whole_number(g, use, is_odd, dtype);
    lw_wide_store(tensor, (ptrdiff_t)i, 1, &x);
  }
}

void make_up_constants(guess *g, flavor kind) {
  lw_graph *graph = g->graph;
  for (size_t i = 0; i < graph->bodies.count; i++) {
    g->graph = graph->bodies.at[i];
    make_up_constants(g, kind);
  }
  g->graph = graph;
  for (lw_value value = 0; (size_t)value < graph->values.count; value++) {
    const lw_value_info *info = lw_info(graph, value);
    if (!info->constant || info->constant->data != modest_bytes()) continue;
    lw_tensor tensor = lw_tensor_of(&info->type, NULL);
    tensor.data = must_allocate(&graph->arena, info->constant->bytes, 1);
    make_up(g, value, kind, &tensor);
    *info->constant = lw_constant_at(tensor.data, info->constant->bytes);
  }
}
