// What the claims of all ops share. Whatever returns text gives the reason for a refusal, or NULL.
#ifndef LW_BACKEND_XNNPACK_CLAIM_H
#define LW_BACKEND_XNNPACK_CLAIM_H

#include "backend/xnnpack/job.h"
#include "partitioner/policy.h"

// Each fills the claim's job; lw_xnnpack_claim then records what it reads. A job in LW_I8 runs the
// node on the values before its `dequantize`s, and covers the `quantize` after it.
lw_claim_function lw_xnn_claim_linear, lw_xnn_claim_matmul, lw_xnn_claim_conv, lw_xnn_claim_pool,
    lw_xnn_claim_reduce, lw_xnn_claim_softmax, lw_xnn_claim_cast, lw_xnn_claim_unary,
    lw_xnn_claim_binary, lw_xnn_claim_affine, lw_xnn_claim_quantize, lw_xnn_claim_dequantize;

// Why XNNPACK's kernel of that type is wrong for the node. Check a window's rank and measures
// first.
const char *lw_xnn_fault(const lw_offer *offer, lw_dtype kernel);

// Adds the node's first input, and settles the type of the kernel. An fp16 node is upcast to fp32
// if there is a fault in the fp16 kernel, or an `fp16_flaw` that is not NULL.
const char *lw_xnn_choose_kernel(const lw_offer *offer, lw_claim *claim, const char *fp16_flaw);
const char *lw_xnn_add_input(const lw_offer *offer, lw_claim *claim, lw_value value);
// Adds the input of a `dequantize` node.
const char *lw_xnn_add_quantized(const lw_graph *graph, lw_claim *claim, const lw_node *node);

// Whether XNNPACK accepts the bounds of a clamp node.
bool lw_xnn_bounds_fit(const lw_node *clamp);
// Makes the job a lone clamp.
void lw_xnn_run_as_clamp(lw_claim *claim);
// Makes the result of a `quantize` node the job's output.
const char *lw_xnn_take_quantize(const lw_graph *graph, lw_xnn_job *job, const lw_node *quantize);
// Extends the claim over what the kernel can do to its result.
const char *lw_xnn_cover_epilogue(const lw_offer *offer, lw_claim *claim);

// Takes the weight and the bias of the offered linear or convolution, and covers its epilogue.
const char *lw_xnn_take_weights(const lw_offer *offer, lw_claim *claim);

// A window's geometry as XNNPACK takes it: height, then width.
typedef struct lw_xnn_window {
  uint32_t size[2], stride[2], dilation[2], before[2], after[2];
  uint32_t extra[2]; // a transposed convolution's output padding
} lw_xnn_window;

lw_xnn_window lw_xnn_window_of(const lw_graph *graph, const lw_node *node);

#endif
