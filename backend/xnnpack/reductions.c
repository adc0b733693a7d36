// Sums, means and softmax.
#include "backend/xnnpack/claim.h"

// XNNPACK adds terms one after another, so its error grows with their number.
enum { MAX_TERMS = 1 << 16 };

static enum xnn_status define_reduce(const lw_xnn_site *site) {
  const lw_list *axes = &site->node->attrs.reduce.axes;
  const bool mean = site->node->attrs.fn == LW_REDUCE_MEAN;
  return xnn_define_static_reduce_v2(site->subgraph, mean ? xnn_reduce_mean : xnn_reduce_sum,
                                     (size_t)axes->count, axes->at, site->inputs[0], site->output,
                                     XNN_FLAG_KEEP_DIMS);
}

const char *lw_xnn_claim_reduce(const lw_offer *offer, lw_claim *claim) {
  const lw_node *node = offer->node;
  if (node->attrs.fn != LW_REDUCE_SUM && node->attrs.fn != LW_REDUCE_MEAN)
    return "XNNPACK has no such reduction";
  const lw_type *x = lw_type_of(offer->graph, node->inputs[0]);
  double least = 1;
  double most = 1;
  for (int32_t i = 0; i < node->attrs.reduce.axes.count; i++) {
    const lw_size dim = x->dims[node->attrs.reduce.axes.at[i]];
    least *= (double)lw_size_min(&offer->graph->sizes, dim);
    most *= (double)lw_size_max(&offer->graph->sizes, dim);
  }
  if (node->attrs.reduce.axes.count == 0 || least < 1) return "XNNPACK cannot reduce nothing";
  if (most > MAX_TERMS) return "XNNPACK's sum of so many terms would be inaccurate";
  lw_xnn_job_of(claim)->define = define_reduce;
  const char *reason = lw_xnn_choose_kernel(offer, claim, NULL);
  return reason ? reason : lw_xnn_cover_epilogue(offer, claim);
}

static enum xnn_status define_softmax(const lw_xnn_site *site) {
  return xnn_define_softmax(site->subgraph, site->inputs[0], site->output, 0);
}

const char *lw_xnn_claim_softmax(const lw_offer *offer, lw_claim *claim) {
  if (offer->node->attrs.log) return "XNNPACK has no log-softmax";
  if (lw_type_of(offer->graph, offer->node->inputs[0])->rank == 0)
    return "XNNPACK's softmax needs an axis";
  lw_xnn_job_of(claim)->define = define_softmax;
  return lw_xnn_choose_kernel(offer, claim, NULL);
}
