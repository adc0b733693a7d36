// What the steps that run the float matrix product share.
#ifndef LW_BACKEND_SIMD_GEMM_H
#define LW_BACKEND_SIMD_GEMM_H

#include "backend/step.h"
#include "partitioner/epilogue.h"
#include "simd/gemm/gemm.h"

// A step's scratch holds each thread's share, and then the input if that must be widened to fp32.

// For `run`: the epilogue with this call's tensors.
lw_epilogue lw_fusion_epilogue(const lw_step *step, const lw_fusion *fusion);

// Whether this weight of a linear layer or convolution is best packed in pairs.
bool lw_uses_bf16_dot(const lw_cpu *cpu, const lw_graph *graph, lw_value weight);
// The input as these weights take it. For paired weights it must be dense.
lw_tensor lw_input_for(const lw_weights *weights, const lw_tensor *input);

// The tensor as the product will read it: itself if it is fp32, and otherwise a dense fp32 copy.
lw_tensor lw_upcast_layout(const lw_tensor *input);
// Plans the product, and sets the step's scratch_bytes and flops.
void lw_reshape_gemm(lw_step *step, lw_gemm *product, const lw_tensor *input);
// Widens the input if need be, and runs the product, whose epilogues must be set.
void lw_run_gemm(const lw_step *step, lw_gemm *product, const lw_tensor *input);

// The reshape and run of sibling linears, given each product->parts[i].weights. The input must have
// been claimed with LW_NEED_ROWS.
void lw_reshape_linears(lw_step *step, lw_gemm *product, const lw_projections *projections,
                        const lw_tensor *input);
void lw_run_linears(const lw_step *step, lw_gemm *product, const lw_projections *projections,
                    const lw_tensor *input);

// A dense weight [columns, ...] of a fixed shape is `groups` matrices in turn, each with its share
// of the columns. This gives the first, without data.
lw_matrix lw_weight_matrix(const lw_graph *graph, lw_value weight, size_t groups);
// Packs such a weight, which must be a constant.
lw_status lw_pack_panels(lw_step *step, lw_value weight, size_t groups, bool bf16_dot,
                         lw_weights *weights, lw_error *error);

// "name.f32", "name.f16" or "name.bf16".
#define LW_TYPED_NAME(name, dtype)                                                                 \
  ((dtype) == LW_F32 ? name ".f32" : (dtype) == LW_F16 ? name ".f16" : name ".bf16")

#endif
