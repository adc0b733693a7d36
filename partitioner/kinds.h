// The kinds of layer for which an engine can be chosen at load, whatever the policy's rows say.
#ifndef LW_PARTITIONER_KINDS_H
#define LW_PARTITIONER_KINDS_H

#include "partitioner/claim.h"

// X(enumerator, its name in the `tuning` option, the engine that is less accurate or lacks it).
// LW_VIEW stands for neither. The linear kinds come first, and include 1 × 1 convolutions.
#define LW_LAYER_KINDS(X)                                                                          \
  X(LW_KIND_F32, "linear.f32", LW_VIEW)                                                            \
  X(LW_KIND_F16, "linear.f16", LW_XNNPACK) /* accumulates in fp16 */                               \
  X(LW_KIND_BF16, "linear.bf16", LW_XNNPACK)                                                       \
  X(LW_KIND_INT8, "linear.int8", LW_VIEW)                                                          \
  X(LW_KIND_INT4, "linear.int4", LW_VIEW)                                                          \
  X(LW_KIND_STATIC, "linear.int8.static", LW_VIEW)                                                 \
  X(LW_KIND_DYNAMIC_INT8, "linear.int8.dynamic", LW_VIEW)                                          \
  X(LW_KIND_GROUPED_INT4, "linear.int4.grouped", LW_XNNPACK) /* rounds the scales to bf16 */       \
  X(LW_KIND_DYNAMIC_INT4, "linear.int4.dynamic", LW_VIEW)                                          \
  X(LW_KIND_CONV, "conv.f32", LW_VIEW)                                                             \
  X(LW_KIND_WINOGRAD, "conv.f32.3x3", LW_SIMD) /* may use Winograd's method */                     \
  X(LW_KIND_STATIC_CONV, "conv.int8.static", LW_VIEW)                                              \
  X(LW_KIND_DEPTHWISE, "depthwise.f32", LW_VIEW)                                                   \
  X(LW_KIND_STATIC_DEPTHWISE, "depthwise.int8.static", LW_VIEW)

typedef enum lw_layer_kind {
  LW_LAYER_KINDS(LW_ENUMERATOR) LW_KIND_COUNT,
  LW_NO_KIND = LW_KIND_COUNT
} lw_layer_kind;

lw_layer_kind lw_kind_of(const lw_graph *graph, const lw_target *target, const lw_node *node);

static inline lw_engine_id lw_lossy_engine(lw_layer_kind kind) {
#define LW_LIST_LOSSY(enumerator, name, lossy) lossy,
  static const lw_engine_id engines[] = {LW_LAYER_KINDS(LW_LIST_LOSSY)};
  return engines[kind];
}

#endif
