// Stores a quantized weight's values, scales and zero points in the narrowest types that are exact.
#include "base/fp8.h"
#include "graph/passes/rewrite.h"
#include "graph/quant.h"

// The code of a value that the format holds; for any other, a code that stands for something else.
static uint32_t small_float_code(lw_dtype format, double value) {
  if (lw_is_fp8(format)) return lw_f32_to_fp8(format, (float)value);
  if (format == LW_E8M0) return LW_MAX(lw_f32_bits((float)value) >> 23 & 0xFF, 1);
  const int bits = lw_fp6_mantissa_bits(format);
  const uint32_t units =
      (uint32_t)(fmin(fabs(value), lw_fp6_largest(format)) / lw_fp6_unit(format));
  uint32_t shift = 0;
  while (units >> shift >= 2U << bits) shift++;
  return (signbit(value) ? 32 : 0) + (shift << bits) + (units >> shift);
}

static bool holds(lw_dtype dtype, double value) {
  if (lw_is_fp6(dtype)) return lw_fp6_to_f32(dtype, small_float_code(dtype, value)) == value;
  if (lw_is_fp8(dtype)) return lw_fp8_to_f32(dtype, small_float_code(dtype, value)) == value;
  if (dtype == LW_E8M0) return lw_e8m0_to_f32((uint8_t)small_float_code(dtype, value)) == value;
  if (lw_is_float(dtype)) return lw_rounded_as(dtype, value) == value;
  const double values = 1 << lw_dtype_bits(dtype), least = dtype == LW_U8 ? 0 : -values / 2;
  return value >= least && value < least + values && value == (int32_t)value;
}

static bool holds_all(lw_dtype dtype, const lw_tensor *from, double factor) {
  const size_t count = lw_tensor_count(from);
  for (size_t i = 0; i < count; i++)
    if (!holds(dtype, lw_load_number(from->data, from->dtype, (ptrdiff_t)i) * factor)) return false;
  return true;
}

// Fields must be stored in order.
static void append_field(uint8_t *data, size_t bits, size_t index, int32_t value) {
  uint8_t *at = data + index * bits / 8;
  const size_t shift = index * bits % 8;
  const uint32_t field = ((uint32_t)value & ((1U << bits) - 1)) << shift;
  at[0] = (uint8_t)(shift ? at[0] | field : field);
  if (shift + bits > 8) at[1] = (uint8_t)(field >> 8);
}

static void *convert(const lw_tensor *from, lw_dtype dtype, double factor) {
  const size_t count = lw_tensor_count(from);
  uint8_t *to = lw_buffer_allocate(lw_dtype_bytes(dtype, count));
  for (size_t i = 0; to && i < count; i++) {
    const double value = lw_load_number(from->data, from->dtype, (ptrdiff_t)i) * factor;
    if (lw_is_float(dtype))
      lw_store_f32(to, dtype, (ptrdiff_t)i, (float)value);
    else if (lw_is_fp6(dtype) || lw_is_fp8(dtype) || dtype == LW_E8M0)
      append_field(to, lw_dtype_bits(dtype), i, (int32_t)small_float_code(dtype, value));
    else
      append_field(to, lw_dtype_bits(dtype), i, (int32_t)value);
  }
  return to;
}

// The constant in the first of `dtypes` that is both narrower and exact, or else as it is.
static lw_value narrow(lw_rewriter *rewriter, lw_value value, const lw_dtype *dtypes,
                       size_t count) {
  if (value == LW_NO_VALUE) return value;
  lw_type type = *lw_type_of(rewriter->graph, value);
  lw_tensor tensor = lw_tensor_of(&type, NULL);
  tensor.data = (void *)lw_peek_at_constant(rewriter->graph, value);
  if (!tensor.data || lw_is_storage_only(type.dtype)) return value;
  for (size_t i = 0; i < count; i++) {
    if (lw_dtype_bits(dtypes[i]) >= lw_dtype_bits(type.dtype) || !holds_all(dtypes[i], &tensor, 1))
      continue;
    tensor.data = (void *)lw_constant_data(rewriter->graph, value);
    if (!tensor.data) break;
    type.dtype = dtypes[i];
    return lw_emit_constant(rewriter, &type, convert(&tensor, type.dtype, 1));
  }
  return value;
}

// MX weights come as fp8 and powers of two, though their values may be those of FP6 or FP4.
static lw_value narrow_fp8(lw_rewriter *rewriter, const lw_node *node) {
  static const lw_dtype formats[] = {LW_FP6_E2M3, LW_FP6_E3M2}, scales[] = {LW_E8M0, LW_BF16};
  if (node->attrs.quantize.levels != 1 || node->inputs[2] != LW_NO_VALUE) return LW_NO_VALUE;
  const lw_value inputs[] = {narrow(rewriter, node->inputs[0], formats, LW_COUNT_OF(formats)),
                             narrow(rewriter, node->inputs[1], scales, LW_COUNT_OF(scales)),
                             LW_NO_VALUE};
  if (memcmp(inputs, node->inputs, sizeof inputs) == 0) return LW_NO_VALUE;
  return lw_emit_like(rewriter, node, inputs);
}

// The greatest power of two by which the scales stay within E4M3, if that has enough bits for them.
static double levels_for_fp8(const lw_tensor *scales) {
  double largest = 0, levels = 0x1p32;
  for (size_t i = 0, count = lw_tensor_count(scales); i < count; i++) {
    const double scale = lw_load_number(scales->data, scales->dtype, (ptrdiff_t)i);
    if ((float)scale != scale || lw_f32_bits((float)scale) << 12) return 0;
    largest = fmax(largest, fabs(scale));
  }
  while (levels >= 1 && largest * levels > 448) levels /= 2;
  return levels;
}

// The scales of int4's groups are a ninth of its bytes. With four significant bits, they take half.
static lw_value narrow_group_scales(lw_rewriter *rewriter, const lw_node *node) {
  lw_type type = *lw_type_of(rewriter->graph, node->inputs[1]);
  lw_tensor scales = lw_tensor_of(&type, NULL);
  scales.data = (void *)lw_peek_at_constant(rewriter->graph, node->inputs[1]);
  if (!scales.data || !lw_is_float(type.dtype) || node->attrs.quantize.levels != 1)
    return LW_NO_VALUE;
  const double levels = levels_for_fp8(&scales);
  if (levels < 1 || !holds_all(LW_FP8_E4M3FN, &scales, levels)) return LW_NO_VALUE;
  scales.data = (void *)lw_constant_data(rewriter->graph, node->inputs[1]);
  if (!scales.data) return LW_NO_VALUE;
  type.dtype = LW_FP8_E4M3FN;
  const lw_value narrowed = lw_emit_constant(rewriter, &type, convert(&scales, type.dtype, levels));
  lw_node scaled = *node;
  scaled.attrs.quantize.levels = levels;
  return lw_emit_like(rewriter, &scaled, (lw_value[]){node->inputs[0], narrowed, node->inputs[2]});
}

lw_value lw_rewrite_downcast_weights(lw_rewriter *rewriter, const lw_node *node) {
  static const lw_dtype integers[] = {LW_I4, LW_I8}, in_groups[] = {LW_I4, LW_I5, LW_I6, LW_I8};
  static const lw_dtype floats[] = {LW_BF16, LW_F16, LW_F32};
  lw_quantized weight;
  if (!lw_match_quant_constant(rewriter->graph, node->outputs[0], &weight)) return LW_NO_VALUE;
  // Vectors are biases, which engines expect in int32.
  const int32_t rank = lw_type_of(rewriter->graph, node->outputs[0])->rank;
  if (rank < 2) return LW_NO_VALUE;
  if (lw_is_fp8(weight.quant.storage)) return narrow_fp8(rewriter, node);
  // With a scale for each row, int8 has kernels that five and six bits lack, XNNPACK's among them.
  const lw_value codes = rank == 2 && weight.quant.group > 1
                             ? narrow(rewriter, node->inputs[0], in_groups, LW_COUNT_OF(in_groups))
                             : narrow(rewriter, node->inputs[0], integers, LW_COUNT_OF(integers));

  // With levels, a scale's type decides how the product rounds before it is divided.
  const size_t scale_choices = node->attrs.quantize.levels == 1 ? LW_COUNT_OF(floats) : 0;
  lw_value inputs[] = {codes, narrow(rewriter, node->inputs[1], floats, scale_choices),
                       LW_NO_VALUE};
  inputs[2] = lw_dtype_of(rewriter->graph, node->inputs[0]) == LW_U8 && inputs[0] == node->inputs[0]
                  ? narrow(rewriter, node->inputs[2], &(lw_dtype){LW_U8}, 1)
                  : narrow(rewriter, node->inputs[2], integers, LW_COUNT_OF(integers));
  if (memcmp(inputs, node->inputs, sizeof inputs) != 0) return lw_emit_like(rewriter, node, inputs);
  const bool has_groups = weight.quant.storage == LW_I4 && rank == 2 && weight.quant.group > 1;
  return has_groups ? narrow_group_scales(rewriter, node) : LW_NO_VALUE;
}
