// The ops on boxes and regions: their shape inference, work and rows.
#include "graph/ops/define.h"

enum { MAX_BINS = 1 << 12, MAX_SAMPLES = 1 << 10 }; // on one axis

static lw_status infer_suppress(lw_inference *inference) {
  const lw_type *boxes = inference->in[0];
  LW_TRY(lw_require_rank(inference, 0, 2, 2));
  inference->out[0] = (lw_type){LW_BOOL, 1, {boxes->dims[0]}};
  return lw_require_equal(inference, boxes->dims[1], 4, "a box must have four coordinates");
}

static lw_status infer_regions(lw_inference *inference) {
  const lw_region_attrs *attrs = &inference->attrs->regions;
  lw_size *dims = inference->out[0].dims;
  LW_TRY(lw_require_rank(inference, 0, 4, 4));
  LW_TRY(lw_require_rank(inference, 1, 2, 2));
  LW_TRY(lw_require_dtypes(inference, 1, lw_like_first(inference) | 1 << LW_F32));
  LW_TRY(lw_require_equal(inference, inference->in[1]->dims[1], 5,
                          "a region must be an image's index and four coordinates"));
  if (attrs->shape.count != 2) return lw_refuse(inference, "'shape' needs 2 entries");
  if (attrs->samples < 0 || attrs->samples > MAX_SAMPLES)
    return lw_refuse(inference, "'samples' must be from 0 to %d", MAX_SAMPLES);
  dims[0] = inference->in[1]->dims[0];
  for (int32_t i = 0; i < 2; i++) {
    if (attrs->shape.at[i] < 1 || attrs->shape.at[i] > MAX_BINS)
      return lw_refuse(inference, "'shape' must be from 1 to %d", MAX_BINS);
    LW_TRY(lw_require_at_most(inference, 1, dims[i + 1], "an image must have pixels"));
    dims[i + 1] = attrs->shape.at[i];
  }
  if (!attrs->by_position) return LW_OK;
  const lw_size channels = dims[3], bins = dims[1] * dims[2];
  dims[3] = lw_div(inference, channels, bins);
  return lw_require_equal(inference, lw_mul(inference, dims[3], bins), channels,
                          "the number of bins must divide the channels");
}

static double suppress_terms(const lw_sized_node *n) {
  return lw_work_count(n, n->node->inputs[0]) * lw_work_count(n, n->node->outputs[0]);
}

// Together, a region's bins read each pixel of an axis once, and those at their edges again.
static double region_terms(const lw_sized_node *n) {
  const lw_value x = n->node->inputs[0], out = n->node->outputs[0];
  const double samples = (double)n->node->attrs.regions.samples;
  double terms = lw_work_dim(n, out, 0) * lw_work_dim(n, out, 3);
  for (int32_t axis = 1; axis <= 2; axis++) {
    const double bins = lw_work_dim(n, out, axis);
    terms *= samples ? 2 * samples * bins : lw_work_dim(n, x, axis) + 2 * bins;
  }
  return terms;
}

#define BINS LIST("shape", INT, regions.shape, true), OPTIONAL("scale", REAL, regions.scale, 1)

DEFINE_OP(suppress, 1, .dtypes = 1 << LW_F32 | 1 << LW_F64, .terms = suppress_terms,
          .infer = infer_suppress, .attrs = ATTRS(REQUIRED("threshold", REAL, threshold)));
DEFINE_OP(roi_align, 2, .dtypes = LW_FLOATS, .terms = region_terms, .infer = infer_regions,
          .attrs = ATTRS(BINS, OPTIONAL("samples", INT, regions.samples, 0),
                         OPTIONAL("aligned", FLAG, regions.aligned, 0),
                         OPTIONAL("by_position", FLAG, regions.by_position, 0)));
DEFINE_OP(roi_pool, 2, .dtypes = LW_FLOATS, .terms = region_terms, .infer = infer_regions,
          .attrs = ATTRS(BINS));
