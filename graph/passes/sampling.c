// Deformable attention stacks the samples of several images, weights them and sums them. Here that
// becomes a sum of each image's own weighted sum, which the sampling kernel takes in: the samples
// are then never stored.
#include "graph/passes/rewrite.h"

enum { BATCH, QUERIES, POINTS, CHANNELS, RANK };

static const lw_list to_channels_first = {RANK, {BATCH, CHANNELS, QUERIES, POINTS}};

static bool are_samples(const lw_graph *graph, lw_value value) {
  const lw_type *type = lw_type_of(graph, value);
  return lw_made_once_by(graph, value, LW_OP_GRID_SAMPLE) && type->rank == RANK &&
         lw_size_is_fixed(type->dims[POINTS]);
}

// The samples that the value holds as [batch, channels, queries, 1, points], or LW_NO_VALUE.
static lw_value stacked_samples(const lw_graph *graph, lw_value value) {
  const lw_node *reshape = lw_made_once_by(graph, value, LW_OP_RESHAPE);
  const lw_node *permute =
      reshape ? lw_made_once_by(graph, reshape->inputs[0], LW_OP_PERMUTE) : NULL;
  if (!permute || !are_samples(graph, permute->inputs[0]) ||
      memcmp(permute->attrs.order.at, to_channels_first.at, RANK * sizeof(int64_t)) != 0)
    return LW_NO_VALUE;
  const lw_size *dims = lw_type_of(graph, permute->outputs[0])->dims;
  const lw_type stacked = {.rank = RANK + 1, .dims = {dims[0], dims[1], dims[2], 1, dims[3]}};
  return lw_same_dims(lw_type_of(graph, value), &stacked) ? permute->inputs[0] : LW_NO_VALUE;
}

// A stack that is flattened again is a concatenation, below which the layout can sink.
static lw_value join_stack(lw_rewriter *rewriter, const lw_node *node) {
  const lw_graph *graph = rewriter->graph;
  const lw_node *concat = lw_made_once_by(graph, node->inputs[0], LW_OP_CONCAT);
  const lw_type *flat = lw_type_of(graph, node->outputs[0]);
  if (!concat || concat->attrs.axis != RANK - 1 || flat->rank != RANK ||
      memcmp(flat->dims, lw_type_of(graph, node->inputs[0])->dims, (RANK - 1) * sizeof(lw_size)) !=
          0)
    return LW_NO_VALUE;
  lw_value samples[LW_MAX_INPUTS];
  for (int32_t i = 0; i < concat->input_count; i++) {
    samples[i] = stacked_samples(graph, concat->inputs[i]);
    if (samples[i] == LW_NO_VALUE) return LW_NO_VALUE;
  }
  const lw_value joined = lw_emit(rewriter, LW_OP_CONCAT, samples, (size_t)concat->input_count,
                                  &(lw_attrs){.axis = POINTS});
  return lw_emit_permute(rewriter, joined, &to_channels_first);
}

static lw_value sum_by_image(lw_rewriter *rewriter, const lw_node *sum, lw_value joined,
                             lw_value weights) {
  const lw_graph *graph = rewriter->graph;
  const lw_node *concat = lw_made_once_by(graph, joined, LW_OP_CONCAT);
  lw_type each_point = *lw_type_of(graph, joined);
  each_point.dims[CHANNELS] = 1;
  if (!concat || concat->attrs.axis != POINTS ||
      !lw_same_dims(lw_type_of(graph, weights), &each_point))
    return LW_NO_VALUE;
  for (int32_t i = 0; i < concat->input_count; i++)
    if (!are_samples(graph, concat->inputs[i])) return LW_NO_VALUE;
  lw_value total = LW_NO_VALUE;
  lw_size first = 0;
  for (int32_t i = 0; i < concat->input_count; i++) {
    const lw_size points = lw_type_of(graph, concat->inputs[i])->dims[POINTS];
    lw_value own = lw_emit_slice(rewriter, weights, POINTS, first, points, 1);
    own = lw_emit_binary(rewriter, LW_BINARY_MUL, concat->inputs[i], own);
    own = lw_emit_like(rewriter, sum, &own);
    total = i == 0 ? own : lw_emit_binary(rewriter, LW_BINARY_ADD, total, own);
    first += points;
  }
  return total;
}

lw_value lw_rewrite_sampling(lw_rewriter *rewriter, const lw_node *node) {
  const lw_graph *graph = rewriter->graph;
  if (node->op == LW_OP_RESHAPE) return join_stack(rewriter, node);
  // The partial sums of a 16-bit type would each be rounded.
  if (node->op != LW_OP_REDUCE || node->attrs.fn != LW_REDUCE_SUM ||
      node->attrs.reduce.axes.count != 1 || node->attrs.reduce.axes.at[0] != POINTS ||
      lw_dtype_of(graph, node->outputs[0]) != LW_F32)
    return LW_NO_VALUE;
  const lw_node *product = lw_made_once_by(graph, node->inputs[0], LW_OP_BINARY);
  if (!product || product->attrs.fn != LW_BINARY_MUL) return LW_NO_VALUE;
  const lw_value result = sum_by_image(rewriter, node, product->inputs[0], product->inputs[1]);
  return result >= 0 ? result
                     : sum_by_image(rewriter, node, product->inputs[1], product->inputs[0]);
}
