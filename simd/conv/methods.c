// The list of the methods of convolution, and the choice among them.
#include "simd/conv/conv.h"

const lw_conv_method *const lw_conv_methods[] = {
    &lw_conv_igemm,         &lw_conv_sparse,
    &lw_conv_dot,           &lw_conv_direct,
    &lw_conv_sliding,       &lw_conv_depthwise,
    &lw_conv_winograd,      &lw_conv_winograd_1d,
    &lw_conv_winograd_int8, NULL,
};

double lw_conv_products(const lw_convolution *conv) {
  double products = (double)conv->images * (double)conv->weights.n * (double)conv->weights.k;
  for (int i = 0; i < LW_MAX_SPATIAL; i++)
    products *= (double)(conv->transposed ? conv->axes[i].input : conv->axes[i].output);
  return conv->depthwise ? products : products * (double)conv->groups;
}

const lw_conv_method *lw_cheapest_conv_method(const lw_convolution *conv, lw_conv_set barred) {
  if (conv->planar || conv->scaled) return &lw_conv_direct;
  if (conv->expansion || conv->averages) return &lw_conv_sliding;
  const lw_conv_method *cheapest = NULL;
  double least = 0;
  for (size_t i = 0; lw_conv_methods[i]; i++) {
    const lw_conv_method *method = lw_conv_methods[i];
    if (barred >> i & 1 || !method->applies(conv)) continue;
    const double cost = method->cost(conv);
    if (!cheapest || cost < least) cheapest = method, least = cost;
  }
  return cheapest;
}
