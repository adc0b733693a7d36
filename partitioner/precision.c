#include "partitioner/precision.h"

#include <math.h>

#include "base/winograd_cost.h"
#include "partitioner/gemm_shape.h"

enum { MOST_INT8_K = 1 << 16, LEAST_INT8_CHANNELS = 16, FEW_ROWS = 4 };

// Costs are counted in the time of an fp32 multiply-add, as measured on Zen 5.
typedef struct rates {
  double product;      // a multiply-add in the type
  double element, row; // converting the input
} rates;

// A layer that gains less than this keeps its accuracy instead.
static const double least_gain = 1.2;

static bool has_int8_dot(const lw_cpu *cpu) {
  return cpu->use & (LW_CPU_AVX_VNNI | LW_CPU_AVX512_VNNI | LW_CPU_DOT);
}

static rates rates_of(const lw_target *target) {
  const lw_cpu *cpu = &target->cpu;
  if (target->precision == LW_PRECISION_BF16) return (rates){0.5, 2, 0};
  const bool is_narrower = lw_cpu_uses(cpu, LW_CPU_AVX512) && !lw_cpu_uses(cpu, LW_CPU_AVX512_VNNI);
  return (rates){has_int8_dot(cpu) && !is_narrower ? 0.25 : is_narrower ? 0.6 : 0.33, 14, 1000};
}

static const char *cpu_refusal(const lw_target *target) {
  const lw_cpu *cpu = &target->cpu;
  if (!(target->engines >> LW_SIMD & 1) || !lw_cpu_uses_vectors(cpu))
    return "only our own vector kernels convert layers";
  if (target->precision == LW_PRECISION_INT8)
    return lw_cpu_is_arm(cpu) && !has_int8_dot(cpu) ? "this CPU has no int8 dot product" : NULL;
  const bool gains = lw_cpu_uses(cpu, LW_CPU_AVX512 | LW_CPU_BF16) ||
                     lw_cpu_uses(cpu, LW_CPU_NEON | LW_CPU_BF16) ||
                     lw_cpu_uses(cpu, LW_CPU_AVX512 | LW_CPU_AVX512_VNNI | LW_CPU_AMX);
  return gains ? NULL : "this CPU has no bf16 dot product that is faster than fp32";
}

// The share of a direct convolution's time that Winograd's method leaves, at the largest shapes.
static double winograd_share(const lw_graph *graph, const lw_target *target, const lw_node *node) {
  const lw_window_attrs *window = &node->attrs.window;
  if (node->op != LW_OP_CONV || !target->winograd || window->transposed) return 1;
  const lw_type *weight = lw_type_of(graph, node->inputs[1]),
                *y = lw_type_of(graph, node->outputs[0]);
  const double channels = (double)lw_dim_from_end(weight, 1), columns = (double)weight->dims[0];
  const double weights = (double)lw_type_count(weight);
  size_t dims[LW_MAX_RANK] = {0};
  double pixels = 1;
  for (int32_t i = 0; i < y->rank - 1; i++) {
    dims[i] = (size_t)LW_MIN(LW_MAX(lw_size_max(&graph->sizes, y->dims[i]), 1), 1 << 16);
    pixels *= (double)dims[i];
  }
  double least = pixels * weights;
  bool is_3x3 = weight->rank == 4;
  for (int32_t i = 0; i < window->stride.count; i++) {
    const size_t taps = (size_t)weight->dims[1 + i], dilation = (size_t)window->dilation.at[i];
    is_3x3 &= taps == 3 && window->stride.at[i] == 1 && dilation == 1;
    if (taps < 2 || window->stride.at[i] > 1) continue;
    const double tiles =
        pixels / (double)dims[1 + i] * (double)lw_line_tile_count(dims[1 + i], dilation);
    least =
        fmin(least, lw_winograd_1d_cost(tiles, taps, weights / channels / columns / (double)taps,
                                        channels, columns));
  }
  if (is_3x3) least = fmin(least, lw_winograd_cost(dims[0], dims[1], dims[2], channels, columns));
  return least / pixels / weights;
}

static const char *refusal(const lw_graph *graph, const lw_target *target, const lw_node *node) {
  const lw_type *weight = lw_type_of(graph, node->inputs[1]);
  const bool is_int8 = target->precision == LW_PRECISION_INT8, is_conv = node->op == LW_OP_CONV;
  if (lw_made_by(graph, node->inputs[1], LW_OP_DEQUANTIZE))
    return "its weight is quantized already";
  if (!lw_is_constant(graph, node->inputs[1])) return "its weight is not a constant";
  if (!is_conv && weight->rank != 2) return "its weight is not stacked";
  if (!lw_computes_in_f32(weight->dtype)) return "it is not in fp32, fp16 or bf16";
  if (!is_int8 && weight->dtype == LW_BF16) return "it is in bf16 already";
  const char *why = cpu_refusal(target);
  if (why) return why;
  if (is_conv && node->attrs.window.groups > 1) return "it is a convolution in groups";
  if (is_conv && is_int8 && node->attrs.window.transposed) return "it is a transposed convolution";
  // Neighbouring pixels or samples are nearly equal, and filters take their small differences.
  if (is_conv && is_int8 && lw_dim_from_end(weight, 1) < LEAST_INT8_CHANNELS)
    return "int8 would drown the detail in an input of so few channels";
  if (!is_int8 && lw_dim_from_end(weight, 1) % 2) return "its input has an odd number of channels";

  const lw_gemm_shape shape = lw_largest_gemm(graph, node);
  if (is_int8 && shape.k > MOST_INT8_K) return "its sums could overflow 32 bits";
  if (!is_int8 && weight->dtype == LW_F16 && shape.m <= FEW_ROWS)
    return "fp16 is as fast for so few rows";
  const rates r = rates_of(target);
  const double n = (double)shape.n, k = (double)shape.k;
  const double padded_k = is_int8 ? (double)lw_round_up(shape.k, 32) : k;
  const double cost = least_gain * (padded_k * (n * r.product + r.element) + r.row);
  if (cost >= n * k) return "it is too small to gain";
  return cost >= n * k * winograd_share(graph, target, node) ? "Winograd's method is as fast"
                                                             : NULL;
}

static bool is_asked_for(const lw_target *target, const lw_node *node) {
  return target->precision &&
         (node->op == LW_OP_LINEAR || node->op == LW_OP_GROUPED_LINEAR || node->op == LW_OP_CONV);
}

lw_precision lw_precision_of(const lw_graph *graph, const lw_target *target, const lw_node *node) {
  return is_asked_for(target, node) && !refusal(graph, target, node) ? target->precision
                                                                     : LW_PRECISION_MODEL;
}

const char *lw_why_precision_is_kept(const lw_graph *graph, const lw_target *target,
                                     const lw_node *node) {
  return is_asked_for(target, node) ? refusal(graph, target, node) : NULL;
}
