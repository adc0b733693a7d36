// What the claims of all ops share. Whatever returns text gives the reason for a refusal, or NULL.
#ifndef LW_BACKEND_XNNPACK_CLAIM_H
#define LW_BACKEND_XNNPACK_CLAIM_H

#include "backend/xnnpack/job.h"

// Each fills the claim's job and names its kernel; lw_xnnpack_claim then records what it reads.
lw_claim_function lw_xnn_claim_linear, lw_xnn_claim_matmul, lw_xnn_claim_conv, lw_xnn_claim_pool,
    lw_xnn_claim_reduce, lw_xnn_claim_softmax, lw_xnn_claim_cast, lw_xnn_claim_unary,
    lw_xnn_claim_binary, lw_xnn_claim_affine, lw_xnn_claim_quantize, lw_xnn_claim_dequantize;

// These run a node on the int8 codes before its `dequantize`s, and cover the `quantize` after it.
lw_claim_function lw_xnn_claim_int8_linear, lw_xnn_claim_int8_conv, lw_xnn_claim_int8_pool,
    lw_xnn_claim_int8_reduce, lw_xnn_claim_int8_unary, lw_xnn_claim_int8_binary,
    lw_xnn_claim_int8_quantize;

// With fewer output channels than its widest tile, XNNPACK multiplies fp32 with an SSE kernel.
enum { LW_XNN_LEAST_X86_CHANNELS = 32 };

void lw_xnn_add_input(lw_claim *claim, lw_value value);

// Settles whether a float node runs in its own type. `flaw`, unless NULL, says why XNNPACK's fp16
// kernel will not do. The job is then widened to fp32, unless our own kernels take the node.
const char *lw_xnn_choose_precision(const lw_offer *offer, lw_claim *claim, const char *flaw);
// The flaws of any fp16 arithmetic, and of the fp16 kernels that end in a clamp.
const char *lw_xnn_fp16_flaw(const lw_offer *offer);
const char *lw_xnn_fp16_clamp_flaw(const lw_offer *offer);
// Why XNNPACK's fp32 kernels that end in a clamp would be wrong on the target.
const char *lw_xnn_check_clamp(const lw_offer *offer);

// Why XNNPACK's mean or average will not do for the offered node.
const char *lw_xnn_check_average(const lw_offer *offer);

static inline bool lw_xnn_has_fp16(const lw_cpu *cpu) {
  return lw_cpu_has(cpu, lw_cpu_is_arm(cpu) ? LW_CPU_FP16 : LW_CPU_AVX2);
}

static inline bool lw_xnn_has_rival(const lw_target *target) {
  return (target->engines & 1U << LW_SIMD) && lw_cpu_uses_vectors(&target->cpu);
}

static inline bool lw_xnn_runs_fp16(const lw_offer *offer, const lw_claim *claim) {
  return lw_dtype_of(offer->graph, offer->node->outputs[0]) == LW_F16 &&
         !lw_xnn_job_of(claim)->widened;
}

// Such as "add.f32", "add.f16" or "add.f16_via_f32", once the precision is settled.
#define LW_XNN_KERNEL(offer, claim, name)                                                          \
  (lw_xnn_job_of(claim)->widened    ? name ".f16_via_f32"                                          \
   : lw_xnn_runs_fp16(offer, claim) ? name ".f16"                                                  \
                                    : name ".f32")

// Takes the bounds of a clamp node, unless XNNPACK would reject them.
bool lw_xnn_take_bounds(lw_xnn_job *job, const lw_node *clamp);
// Extends the claim over a clamp of its output, if there is one.
void lw_xnn_cover_clamp(const lw_offer *offer, lw_claim *claim);

// Adds the codes that `value` is dequantized from as an input.
const char *lw_xnn_add_codes(const lw_offer *offer, lw_claim *claim, lw_value value);
// Extends the claim over the `quantize` of its output. If the op `clamps`, a clamp may come first.
const char *lw_xnn_cover_quantize(const lw_offer *offer, lw_claim *claim, bool clamps);
// Makes the result of a `quantize` node the job's output.
const char *lw_xnn_take_quantize(const lw_graph *graph, lw_xnn_job *job, const lw_node *quantize);
bool lw_xnn_is_clamped(const lw_xnn_job *job);

// Each takes the weight and the bias of the offered linear or convolution.
const char *lw_xnn_take_float_weights(const lw_offer *offer, lw_claim *claim);
// The job's input and output must be settled.
const char *lw_xnn_take_quantized_weights(const lw_offer *offer, lw_claim *claim);

// A window's geometry as XNNPACK takes it: height, then width.
typedef struct lw_xnn_window {
  uint32_t size[2], stride[2], dilation[2], before[2], after[2];
  uint32_t extra[2]; // a transposed convolution's output padding
} lw_xnn_window;

lw_xnn_window lw_xnn_window_of(const lw_graph *graph, const lw_node *node);
// Checks what convolution and pooling have in common, and lifts an image that needs it.
const char *lw_xnn_take_window(const lw_offer *offer, lw_claim *claim);

#endif
