// Chooses a layer's GEMM kernel by how its operands are quantized, and packs its weights for that.
#include "backend/simd/gemm.h"
#include "backend/weights/weights.h"
#include "base/quantized_values.h"
#include "partitioner/precision.h"
#include "simd/conv/conv.h"
#include "simd/gemm/rotation.h"

// With the `int8_activations` option, so many elements of a row share a scale. A Hadamard transform
// leaves those of each block all of a size.
static size_t activation_group(const lw_graph *graph, lw_value x) {
  return lw_made_by(graph, x, LW_OP_HADAMARD) ? LW_HADAMARD_BLOCK : 32;
}

static void use(lw_layer *layer, lw_gemm_family family, lw_dtype a_dtype) {
  layer->family = family;
  layer->a_dtype = a_dtype;
}

static size_t groups_of(const lw_node *node) {
  return node->op == LW_OP_CONV ? (size_t)node->attrs.window.groups : 1;
}

static bool match_static(const lw_graph *graph, const lw_node *node, lw_layer *layer) {
  lw_layer l = {.a = lw_match_quant(graph, node->inputs[0]), .packs = true};
  if (l.a.quant.kind != LW_QUANT_STATIC ||
      lw_match_static_int8(graph, l.a.dequantize, &l.a.quant) ||
      (node->op == LW_OP_CONV && node->attrs.window.transposed) ||
      !lw_match_quant_constant(graph, node->inputs[1], &l.b) ||
      !lw_match_bias(graph, node->inputs[2], &l.bias))
    return false;
  const lw_type *b = lw_type_of(graph, l.b.source), *scales = lw_type_of(graph, l.b.scale);
  const bool by_channel = lw_type_count(scales) == b->dims[0] && scales->dims[0] == b->dims[0];
  if ((b->dtype != LW_I8 && b->dtype != LW_I4) || l.b.quant.has_zero || lw_type_count(b) == 0 ||
      lw_type_count(b) / b->dims[0] > LW_MAX_STATIC_K ||
      !(by_channel || lw_type_count(scales) == 1))
    return false;
  if (groups_of(node) > 1 && lw_dim_from_end(b, 1) == 1 && (size_t)b->dims[0] == groups_of(node))
    use(&l, LW_GEMM_depthwise_int8, LW_I8);
  else
    use(&l, LW_GEMM_static_int8, LW_I8);
  *layer = l;
  return true;
}

// uint8 weights need uint8 zero points, and small floats must have none.
static bool has_fitting_zeros(const lw_graph *graph, const lw_quantized *b) {
  const lw_dtype storage = b->quant.storage;
  if (!b->quant.has_zero) return storage != LW_U8;
  const lw_dtype zero = lw_dtype_of(graph, b->zero);
  if (lw_is_fp8(storage)) return false;
  return storage == LW_U8 ? zero == LW_U8 : !lw_is_fp6(storage) && (zero == LW_I8 || zero == LW_I4);
}

static lw_layer float_layer(const lw_graph *graph, const lw_cpu *cpu, lw_value weight,
                            bool may_pair) {
  const lw_type *b = lw_type_of(graph, weight);
  lw_layer layer = {.b = lw_unquantized(weight), .packs = lw_is_constant(graph, weight)};
  const bool pairs = may_pair && layer.packs && lw_dim_from_end(b, 1) % 2 == 0;
  if (pairs && b->dtype == LW_BF16 && lw_bf16_tier(cpu))
    use(&layer, LW_GEMM_bf16, LW_BF16);
  else if (pairs && b->dtype == LW_F16 && lw_f16_pairs_tier(cpu))
    use(&layer, LW_GEMM_f16_pairs, LW_F16);
  else
    use(&layer, LW_GEMM_float, LW_F32);
  return layer;
}

lw_layer lw_match_weight(const lw_graph *graph, const lw_target *target, lw_value weight) {
  lw_layer layer = {.packs = true};
  if (!lw_match_quant_matrix(graph, weight, &layer.b) || !has_fitting_zeros(graph, &layer.b))
    return float_layer(graph, &target->cpu, weight, true);
  use(&layer, LW_GEMM_weight_only, LW_F32);
  return layer;
}

static lw_layer match_linear(const lw_graph *graph, const lw_target *target, const lw_node *node) {
  lw_layer layer = lw_match_weight(graph, target, node->inputs[1]);
  const lw_quantized a = lw_match_quant_input(graph, node->inputs[0]);
  layer.a = lw_unquantized(node->inputs[0]);
  const lw_dtype storage = layer.b.quant.storage;
  if (!layer.b.quant.kind || storage == LW_FP6_E3M2 || lw_is_fp8(storage)) return layer;
  if (a.quant.kind == LW_QUANT_DYNAMIC && lw_computes_in_f32(lw_dtype_of(graph, a.source)))
    layer.a = a;
  else if (a.quant.kind == LW_QUANT_NONE && target->int8_activations)
    layer.a.quant = (lw_quant){LW_QUANT_DYNAMIC, LW_I8, .row_group = 1,
                               .group = activation_group(graph, node->inputs[0])};
  if (layer.a.quant.kind) use(&layer, LW_GEMM_integer, LW_I8);
  return layer;
}

static lw_layer match_grouped(const lw_graph *graph, const lw_target *target, const lw_node *node) {
  lw_layer layer = match_linear(graph, target, node);
  if (lw_type_of(graph, node->inputs[1])->rank != 2) {
    layer.packs = false;
    use(&layer, LW_GEMM_float, LW_F32);
  } else if (layer.a.quant.kind && !layer.a.quant.row_group) {
    // One scale for all rows cannot be chosen a group at a time.
    layer.a = lw_unquantized(node->inputs[0]);
    use(&layer, LW_GEMM_weight_only, LW_F32);
  }
  return layer;
}

static lw_layer converted_layer(const lw_node *node, lw_precision precision) {
  lw_layer layer = {.a = lw_unquantized(node->inputs[0]),
                    .b = lw_unquantized(node->inputs[1]),
                    .packs = true,
                    .converted = node};
  use(&layer, LW_GEMM_bf16, LW_BF16);
  if (precision == LW_PRECISION_BF16) return layer;
  use(&layer, LW_GEMM_integer, LW_I8);
  layer.a.quant = (lw_quant){LW_QUANT_DYNAMIC, LW_I8, .row_group = 1};
  layer.b.quant = (lw_quant){LW_QUANT_STATIC, LW_I8, LW_F32, .levels = 1, .row_group = 1};
  return layer;
}

lw_layer lw_match_layer(const lw_graph *graph, const lw_target *target, const lw_node *node) {
  const lw_precision precision = lw_precision_of(graph, target, node);
  if (precision) return converted_layer(node, precision);
  if (node->op == LW_OP_GROUPED_LINEAR) return match_grouped(graph, target, node);
  lw_layer layer;
  if (node->op != LW_OP_MATMUL && match_static(graph, node, &layer)) return layer;
  if (node->op == LW_OP_LINEAR) return match_linear(graph, target, node);
  const lw_type *b = lw_type_of(graph, node->inputs[1]);
  const size_t groups = groups_of(node);
  layer = float_layer(
      graph, &target->cpu, node->inputs[1],
      node->op == LW_OP_CONV &&
          !lw_suits_depthwise(groups, (size_t)lw_dim_from_end(b, 1), (size_t)b->dims[0] / groups));
  layer.a = lw_unquantized(node->inputs[0]);
  layer.packs &= node->op == LW_OP_CONV;
  return layer;
}

static lw_dtype packed_dtype(const lw_graph *graph, const lw_layer *layer) {
  if (layer->converted) return layer->a_dtype;
  const lw_dtype dtype = lw_dtype_of(graph, layer->b.source);
  return lw_is_static(layer) || dtype == LW_U8 ? LW_I8 : dtype;
}

lw_gemm_family lw_layer_runner(const lw_graph *graph, const lw_cpu *cpu, const lw_layer *layer,
                               lw_gemm_shape shape) {
  const lw_weights b = {
      .dtype = packed_dtype(graph, layer), .n = shape.n, .k = shape.k, .quant = layer->b.quant};
  const lw_gemm_family family =
      lw_gemm_family_for(layer->family, cpu, lw_dtype_of(graph, layer->a.source), b.dtype);
  return lw_gemm_runner(family, cpu, shape.m, &b, lw_has_one_sum(&layer->a.quant, &b));
}

const char *lw_weight_type_name(const lw_graph *graph, const lw_layer *layer) {
  static const char *const names[LW_DTYPE_COUNT] = {[LW_F32] = "f32",
                                                    [LW_F16] = "f16",
                                                    [LW_BF16] = "bf16",
                                                    [LW_I8] = "int8",
                                                    [LW_I4] = "int4",
                                                    [LW_I5] = "int5",
                                                    [LW_I6] = "int6",
                                                    [LW_FP6_E2M3] = "e2m3",
                                                    [LW_FP6_E3M2] = "e3m2",
                                                    [LW_FP8_E4M3FN] = "e4m3",
                                                    [LW_FP8_E4M3FNUZ] = "e4m3fnuz",
                                                    [LW_FP8_E5M2] = "e5m2"};
  return names[packed_dtype(graph, layer)];
}

typedef struct packer {
  const lw_env *env;
  const lw_weights *b;
  size_t groups;
  const lw_quant *a;
} packer;

static void fill(const void *user, const lw_tensor *const *sources, void *packed) {
  const packer *p = user;
  lw_pack_weights(p->b, &p->env->target.cpu, p->env->pool, sources, p->groups, packed);
}

static int32_t measure(const void *user) {
  const packer *p = user;
  lw_weights b = *p->b;
  lw_measure_weights(&b, p->a, p->groups);
  return b.squared_norm;
}

lw_status lw_prepare_weights(lw_step *step, const lw_layer *layer, size_t groups, lw_weights *b,
                             lw_error *error) {
  const lw_graph *graph = step->env->graph;
  const lw_tensor source = lw_tensor_of(lw_type_of(graph, layer->b.source), NULL);
  const size_t n = (size_t)source.dims[0] / groups, k = lw_tensor_span(&source, 1, source.rank);
  *b = (lw_weights){.dtype = source.dtype, n, k, .n_stride = (ptrdiff_t)k, .k_stride = 1};
  if (!layer->packs) return LW_OK;
  lw_quant quant = layer->b.quant;
  lw_key rotation_key = {0};
  if (layer->converted && quant.kind)
    LW_TRY(lw_prepare_rotation(step, layer->converted, &quant.rotation, &rotation_key, error));
  *b = lw_lay_out_weights(lw_gemm_kernel_for(layer->family, &step->env->target.cpu),
                          &layer->a.quant, &quant, packed_dtype(graph, layer), n,
                          quant.rotation ? quant.rotation->padded_k : k);
  lw_packing packing = {.layout = b->kernel->name,
                        .parameters = {[1] = (int64_t)groups,
                                       (int64_t)b->span_qblocks,
                                       (int64_t)b->quant.group,
                                       (int64_t)b->quant.row_group,
                                       (int64_t)rotation_key.low,
                                       (int64_t)rotation_key.high,
                                       (int64_t)b->sums_bytes},
                        .source_count = 3,
                        .sources = {layer->b.source,
                                    lw_is_static(layer) ? LW_NO_VALUE : layer->b.scale,
                                    layer->b.zero},
                        .bytes = groups * b->panels * b->panel_bytes,
                        .fill = fill,
                        .user = &(packer){step->env, b, groups, &layer->a.quant}};
  memcpy(&packing.parameters[0], &b->quant.levels, sizeof b->quant.levels);
  LW_TRY(lw_pack(step, &packing, &b->data, error));
  if (!b->kernel->measure_b) return LW_OK;
  const char *question = lw_has_one_sum(&layer->a.quant, b) ? "norm, in one sum" : "norm";
  return lw_survey(step, question, measure, packing.user, &b->squared_norm, error);
}
