// Matches what a convolution's step takes over in the blocks of mobile networks:
//
//   expansion, depthwise layer, mean | two small layers | product, projection
#include "backend/simd/conv.h"
#include "partitioner/policy.h"

enum { MAX_PLANES = 4 };

const lw_node *lw_match_excitation(const lw_offer *offer, const lw_convolution *conv,
                                   lw_value *image, lw_value *scales) {
  const lw_graph *graph = offer->graph;
  const lw_value input = offer->node->inputs[0];
  const lw_node *product = lw_made_by_fn(graph, input, LW_OP_BINARY, LW_BINARY_MUL);
  if (!product || !offer->target->fusion || lw_info(graph, input)->uses != 1 ||
      !lw_conv_keeps_pixels(conv) || !lw_conv_direct.applies(conv) ||
      conv->axes[1].output * conv->axes[2].output == 1)
    return NULL;
  const lw_type *whole = lw_type_of(graph, input);
  lw_type by_channel = *whole;
  for (int32_t axis = 1; axis < whole->rank - 1; axis++) {
    // The largest shapes are capped, and so may not show padding at the end.
    if (offer->node->attrs.window.after.at[axis - 1]) return NULL;
    by_channel.dims[axis] = 1;
  }
  for (int side = 0; side < 2; side++) {
    const lw_value x = product->inputs[side], factors = product->inputs[1 - side];
    // An image with no other use may be part of the product's own step, and so never be stored.
    if (!lw_same_dims(lw_type_of(graph, x), whole) || lw_info(graph, x)->uses < 2 ||
        !lw_same_dims(lw_type_of(graph, factors), &by_channel) ||
        lw_dtype_of(graph, x) != whole->dtype || lw_dtype_of(graph, factors) != whole->dtype)
      continue;
    *image = x;
    *scales = factors;
    return product;
  }
  return NULL;
}

bool lw_reads_planes(const lw_offer *offer, const lw_convolution *conv) {
  const lw_node *view = lw_made_by(offer->graph, offer->node->inputs[0], LW_OP_PERMUTE);
  if (!view || conv->channels == 1 || conv->channels > MAX_PLANES) return false;
  const lw_list *order = &view->attrs.order;
  return order->at[order->count - 2] == order->count - 1 && lw_conv_staged_dtype(conv) == LW_F32 &&
         lw_conv_direct.applies(conv);
}

static bool would_be_ours(const lw_offer *offer) {
  return !(offer->target->engines >> LW_XNNPACK & 1) || lw_preference_for(offer)->first == LW_SIMD;
}

bool lw_cover_depthwise(const lw_offer *offer, const lw_convolution *expansion, lw_claim *claim) {
  lw_fusion *layers = LW_DETAIL(claim, lw_gemm_detail)->projections.at;
  lw_offer next = *offer;
  next.node = lw_sole_user(offer, layers[0].output);
  if (!next.node || next.node->op != LW_OP_CONV || next.node->inputs[0] != layers[0].output ||
      layers[0].operand != LW_NO_VALUE || lw_conv_refusal(offer->graph, next.node))
    return false;
  lw_conv_sketch depthwise;
  lw_sketch_conv(offer, next.node, &depthwise);
  if (!lw_can_expand(expansion, &depthwise.conv) || !lw_expansion_pays(expansion) ||
      !would_be_ours(&next))
    return false;
  layers[1] = lw_cover_next_layer(&next, claim);
  return true;
}

lw_value lw_cover_mean(const lw_offer *offer, lw_claim *claim) {
  const lw_value image = claim->writes[0];
  const int32_t spatial = lw_type_of(offer->graph, image)->rank - 2;
  size_t cursor = 0;
  for (const lw_node *user; (user = lw_next_free_user(offer, image, &cursor));) {
    if (user->op != LW_OP_REDUCE || user->attrs.fn != LW_REDUCE_MEAN) continue;
    const lw_list *axes = &user->attrs.reduce.axes;
    if (axes->count != spatial || axes->at[0] != 1 || axes->at[spatial - 1] != spatial) continue;
    lw_claim_cover(claim, user);
    lw_claim_write(claim, user->outputs[0]);
    return user->outputs[0];
  }
  return LW_NO_VALUE;
}
