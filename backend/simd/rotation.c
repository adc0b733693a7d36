// Finds what a layer's rotation is chosen from, and keeps it among the packed weights.
#include "simd/gemm/rotation.h"

#include <stdlib.h>

#include "backend/simd/gemm.h"
#include "backend/weights/weights.h"

enum { GAIN, SHIFT, WEIGHTS, SOURCES }; // the sources

// The norm whose rows are the layer's, or NULL.
static const lw_node *norm_before(const lw_graph *graph, const lw_node *layer) {
  const lw_size k = lw_dim_from_end(lw_type_of(graph, layer->inputs[1]), 1);
  lw_value value = layer->inputs[0];
  while (layer->op == LW_OP_LINEAR && lw_dim_from_end(lw_type_of(graph, value), 1) == k) {
    const lw_node *node = lw_info(graph, value)->producer;
    if (!node || node->op == LW_OP_NORM) return node;
    const lw_list *order = &node->attrs.order;
    const bool keeps_rows =
        node->op == LW_OP_RESHAPE || node->op == LW_OP_SLICE || node->op == LW_OP_CAST ||
        (node->op == LW_OP_PERMUTE && order->at[order->count - 1] == order->count - 1);
    if (!keeps_rows) break;
    value = node->inputs[0];
  }
  return NULL;
}

typedef struct chooser {
  const lw_env *env;
  void *scratch;
} chooser;

static void fill(const void *user, const lw_tensor *const *sources, void *packed) {
  const chooser *c = user;
  const lw_rotation_sources from = {sources[WEIGHTS], sources[GAIN], sources[SHIFT]};
  lw_choose_rotation(&from, &c->env->target.cpu, c->env->pool, c->scratch, packed);
}

lw_status lw_prepare_rotation(lw_step *step, const lw_node *layer, const lw_rotation **rotation,
                              lw_key *key, lw_error *error) {
  const lw_graph *graph = step->env->graph;
  const lw_type *weight = lw_type_of(graph, layer->inputs[1]);
  const size_t k = (size_t)(lw_type_count(weight) / weight->dims[0]);
  chooser c = {step->env, lw_buffer_allocate(lw_rotation_scratch_bytes(k))};
  if (!c.scratch) return lw_no_memory(error);
  lw_packing packing = {.layout = lw_rotation_kernels_for(&step->env->target.cpu)->name,
                        .source_count = SOURCES,
                        .sources = {[WEIGHTS] = layer->inputs[1]},
                        .bytes = lw_rotation_bytes(k),
                        .fill = fill,
                        .user = &c};
  const lw_node *norm = norm_before(graph, layer);
  for (int32_t i = GAIN; i <= SHIFT; i++) {
    const lw_value vector = norm ? norm->inputs[1 + i] : LW_NO_VALUE;
    const bool tells = lw_is_constant(graph, vector) &&
                       lw_computes_in_f32(lw_dtype_of(graph, vector)) &&
                       lw_type_count(lw_type_of(graph, vector)) == (int64_t)k;
    packing.sources[i] = tells ? vector : LW_NO_VALUE;
  }
  *key = lw_packing_key(graph, &packing);
  const void *packed = NULL;
  const lw_status status = lw_pack(step, &packing, &packed, error);
  free(c.scratch);
  *rotation = packed;
  return status;
}
