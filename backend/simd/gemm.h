// What the steps that run a GEMM share: linear layers, convolutions and matmuls.
#ifndef LW_BACKEND_SIMD_GEMM_H
#define LW_BACKEND_SIMD_GEMM_H

#include "backend/step.h"
#include "graph/quant.h"
#include "partitioner/epilogue.h"
#include "partitioner/gemm_shape.h"
#include "simd/gemm/gemm.h"

// A node's operands as our kernels take them. What they do not see through counts as unquantized.
typedef struct lw_layer {
  lw_quantized a, b;
  lw_quantized bias;     // only with a static A
  lw_gemm_family family; // that packs B, or would
  lw_dtype a_dtype;      // that its microkernel reads
  bool packs;            // B, at load
  // The layer itself, if the `precision` option converts both operands to `a_dtype`.
  const lw_node *converted;
} lw_layer;

lw_layer lw_match_layer(const lw_graph *graph, const lw_target *target, const lw_node *node);
// As a linear layer with float activations would take the weight.
lw_layer lw_match_weight(const lw_graph *graph, const lw_target *target, lw_value weight);

static inline bool lw_is_static(const lw_layer *layer) {
  return layer->a.quant.kind == LW_QUANT_STATIC;
}

// For `explain`, or NULL.
static inline const char *lw_conversion_name(const lw_layer *layer) {
  return !layer->converted ? NULL : layer->a_dtype == LW_I8 ? "rotated" : "rounded";
}

// The family that runs the layer at that shape, and its tier.
lw_gemm_family lw_layer_runner(const lw_graph *graph, const lw_cpu *cpu, const lw_layer *layer,
                               lw_gemm_shape shape);
static inline const char *lw_layer_tier(const lw_graph *graph, const lw_cpu *cpu,
                                        const lw_layer *layer, lw_gemm_shape shape) {
  return lw_gemm_tier(lw_layer_runner(graph, cpu, layer, shape), cpu);
}
// Such as "f32", "int4" or "e2m3".
const char *lw_weight_type_name(const lw_graph *graph, const lw_layer *layer);

// The detail of such a step's claim.
typedef struct lw_gemm_detail {
  lw_projections projections;
  lw_value input;
} lw_gemm_detail;

static inline const lw_gemm_detail *lw_gemm_detail_of(const lw_step *step) {
  return LW_DETAIL(step->claim, const lw_gemm_detail);
}

// Covers the offered node's epilogue and the projections that `joins` admits, and declares all that
// the step reads and writes, but for a weight that is not packed.
const char *lw_claim_gemm(const lw_offer *offer, lw_claim *claim, const lw_layer *layer,
                          lw_projection_test *joins, lw_need input_need);

// Extends the claim of one layer to a float layer that alone reads its result, which is then not
// stored. The second epilogue takes no operand.
lw_fusion lw_cover_next_layer(const lw_offer *next, lw_claim *claim);

// Packs B, which is `groups` matrices in turn, each with its share of the first axis. If the layer
// does not pack, describes the dense weight instead, without data.
lw_status lw_prepare_weights(lw_step *step, const lw_layer *layer, size_t groups, lw_weights *b,
                             lw_error *error);
// For a layer that is converted to int8.
lw_status lw_prepare_rotation(lw_step *step, const lw_node *layer,
                              const struct lw_rotation **rotation, lw_key *key, lw_error *error);
// Sets what every call shares, and then that call's tensors.
lw_status lw_prepare_epilogue(lw_step *step, const lw_layer *layer, const lw_fusion *fusion,
                              lw_epilogue *epilogue, lw_error *error);
void lw_bind_epilogue(const lw_step *step, const lw_fusion *fusion, lw_epilogue *epilogue);

// The parts of a linear layer's step that a grouped one shares. `groups` is as above.
lw_status lw_prepare_linear(lw_step *step, size_t groups, lw_gemm *gemm, lw_error *error);
// For `precision=bf16`, a dense input is rounded into the start of the scratch.
size_t lw_rounded_input_bytes(const lw_step *step, const lw_gemm *gemm);
static inline lw_need lw_linear_input_need(const lw_layer *layer) {
  return layer->converted && layer->a_dtype == LW_BF16 ? LW_NEED_DENSE : LW_NEED_ROWS;
}
// Gives the GEMM this call's tensors, and returns the rest of the scratch.
void *lw_bind_linear(lw_step *step, lw_gemm *gemm);

// The epilogue of a layer with a static A: its test, and the rest of its preparation.
lw_epilogue_test lw_requantization_test;
lw_status lw_prepare_requantization(lw_step *step, const lw_layer *layer, const lw_fusion *fusion,
                                    lw_epilogue *epilogue, lw_error *error);

#endif
