// The ops on channels-last images: their shape inference, work and rows.
#include "base/grid.h"
#include "graph/ops/define.h"

// Keeps products of window sizes, strides and padding far from overflow.
enum { MAX_WINDOW = 1 << 20 };

static int32_t spatial_rank(const lw_inference *inference) { return inference->in[0]->rank - 2; }

static lw_status check_image(lw_inference *inference) {
  LW_TRY(lw_require_rank(inference, 0, 3, 2 + LW_MAX_SPATIAL));
  for (int32_t axis = 1; axis <= spatial_rank(inference); axis++)
    LW_TRY(lw_require_at_most(inference, 1, inference->in[0]->dims[axis],
                              "an image must have pixels"));
  return LW_OK;
}

// A list that was left out becomes all `preset`.
static lw_status complete(lw_inference *inference, const char *name, lw_spatial_list *list,
                          int64_t preset, int64_t min) {
  if (list->count == 0)
    for (; list->count < spatial_rank(inference); list->count++) list->at[list->count] = preset;
  if (list->count != spatial_rank(inference))
    return lw_refuse(inference, "'%s' needs %d entries", name, spatial_rank(inference));
  for (int32_t i = 0; i < list->count; i++)
    if (list->at[i] < min || list->at[i] > MAX_WINDOW)
      return lw_refuse(inference, "'%s' must be from %d to %d", name, (int)min, MAX_WINDOW);
  return LW_OK;
}

static lw_status complete_window(lw_inference *inference) {
  lw_window_attrs *attrs = &inference->attrs->window;
  LW_TRY(check_image(inference));
  LW_TRY(complete(inference, "stride", &attrs->stride, 1, 1));
  LW_TRY(complete(inference, "dilation", &attrs->dilation, 1, 1));
  LW_TRY(complete(inference, "before", &attrs->before, 0, 0));
  return complete(inference, "after", &attrs->after, 0, attrs->transposed ? -MAX_WINDOW : 0);
}

// Sets the result's size on spatial axis `i`.
static lw_status slide(lw_inference *inference, int32_t i, lw_size window) {
  const lw_window_attrs *attrs = &inference->attrs->window;
  const lw_size dim = inference->in[0]->dims[i + 1];
  const int64_t stride = attrs->stride.at[i];
  const int64_t padding = attrs->before.at[i] + attrs->after.at[i];
  LW_TRY(lw_require_at_most(inference, 1, window, "a window must not be empty"));
  LW_TRY(lw_require_at_most(inference, window, MAX_WINDOW, "the window is too large"));
  const lw_size reach = lw_mul(inference, lw_sub(inference, window, 1), attrs->dilation.at[i]);
  lw_size last; // the result's last position
  if (attrs->transposed) {
    last = lw_add(inference, lw_mul(inference, lw_sub(inference, dim, 1), stride),
                  lw_sub(inference, reach, padding));
  } else {
    const lw_size room = lw_add(inference, dim, lw_sub(inference, padding - 1, reach));
    last = lw_div(inference, lw_add(inference, room, attrs->ceil ? stride - 1 : 0), stride);
    if (attrs->ceil)
      last = lw_least(inference, last,
                      lw_div(inference, lw_add(inference, dim, attrs->before.at[i] - 1), stride));
  }
  inference->out[0].dims[i + 1] = lw_add(inference, last, 1);
  return lw_require_at_most(inference, 0, last, "the window must fit the padded image");
}

static lw_status infer_conv(lw_inference *inference) {
  const lw_type *weight = inference->in[1];
  const int32_t rank = inference->in[0]->rank;
  const int64_t groups = inference->attrs->window.groups;
  LW_TRY(complete_window(inference));
  LW_TRY(lw_require_rank(inference, 1, rank, rank));
  LW_TRY(lw_require_dtypes(inference, 1, lw_like_first(inference)));
  LW_TRY(lw_require_vector(inference, 2, lw_like_first(inference) | 1 << LW_F32, weight->dims[0]));
  if (groups < 1) return lw_refuse(inference, "'groups' must be positive");
  LW_TRY(lw_require_equal(inference, inference->in[0]->dims[rank - 1],
                          lw_mul(inference, weight->dims[rank - 1], groups),
                          "the image's channels must match the weight's"));
  LW_TRY(lw_require_equal(inference,
                          lw_size_apply(inference->sizes, LW_SIZE_MOD, weight->dims[0], groups), 0,
                          "'groups' must divide the output channels"));
  for (int32_t i = 0; i < spatial_rank(inference); i++)
    LW_TRY(slide(inference, i, weight->dims[i + 1]));
  inference->out[0].dims[rank - 1] = weight->dims[0];
  return LW_OK;
}

static lw_status infer_pool(lw_inference *inference) {
  lw_window_attrs *attrs = &inference->attrs->window;
  LW_TRY(complete_window(inference));
  LW_TRY(complete(inference, "window", &attrs->window, 0, 1));
  int64_t taps = 1;
  for (int32_t i = 0; i < spatial_rank(inference); i++) {
    const int64_t reach = (attrs->window.at[i] - 1) * attrs->dilation.at[i];
    if (attrs->before.at[i] > reach || attrs->after.at[i] > reach)
      return lw_refuse(inference, "padding must be narrower than the window");
    LW_TRY(slide(inference, i, attrs->window.at[i]));
    taps *= attrs->window.at[i];
  }
  if (inference->attrs->fn == LW_POOL_ARGMAX) inference->out[0].dtype = LW_I64;
  return lw_require_at_most(inference, taps, INT32_MAX, "the window is too large");
}

static lw_status take_spatial_dims(lw_inference *inference, int32_t count, const lw_size *dims) {
  LW_TRY(check_image(inference));
  if (count != spatial_rank(inference))
    return lw_refuse(inference, "'shape' needs %d entries", spatial_rank(inference));
  for (int32_t i = 0; i < count; i++) {
    // Kernels multiply a position in the result by the input's length.
    LW_TRY(lw_require_at_most(inference, dims[i], INT32_MAX, "the result's side is too long"));
    LW_TRY(lw_require_at_most(inference, inference->in[0]->dims[i + 1], INT32_MAX,
                              "the side is too long"));
    inference->out[0].dims[i + 1] = dims[i];
  }
  return LW_OK;
}

static lw_status infer_adaptive_pool(lw_inference *inference) {
  if (inference->attrs->fn == LW_POOL_ARGMAX) inference->out[0].dtype = LW_I64;
  return take_spatial_dims(inference, inference->attrs->shape.count, inference->attrs->shape.at);
}

static lw_status infer_resample(lw_inference *inference) {
  lw_resample_attrs *attrs = &inference->attrs->resample;
  LW_TRY(take_spatial_dims(inference, attrs->shape.count, attrs->shape.at));
  const bool blends_bytes =
      inference->in[0]->dtype == LW_U8 && !lw_resample_is_nearest(inference->attrs->fn);
  if (blends_bytes) LW_TRY(lw_require_rank(inference, 0, 4, 4));
  if (attrs->scales.count == 0) attrs->scales.count = attrs->shape.count;
  if (attrs->scales.count != attrs->shape.count)
    return lw_refuse(inference, "'scales' needs %d entries", attrs->shape.count);
  for (int32_t i = 0; i < attrs->scales.count; i++) {
    const double scale = attrs->scales.at[i];
    if (scale != 0 && !(scale >= 1.0 / MAX_WINDOW && scale <= MAX_WINDOW))
      return lw_refuse(inference, "a scale must be zero, or from 2^-20 to 2^20");
  }
  return LW_OK;
}

static lw_status infer_grid_sample(lw_inference *inference) {
  const lw_type *x = inference->in[0], *grid = inference->in[1];
  const int64_t padding = inference->attrs->grid.padding;
  LW_TRY(check_image(inference));
  LW_TRY(lw_require_rank(inference, 1, x->rank, x->rank));
  LW_TRY(
      lw_require_dtypes(inference, 1, lw_like_first(inference) | lw_is_half(x->dtype) << LW_F32));
  if (padding < LW_GRID_ZEROS || padding > LW_GRID_REFLECTION)
    return lw_refuse(inference, "'padding' must be 0 (zeros), 1 (border) or 2 (reflection)");
  LW_TRY(lw_require_equal(inference, grid->dims[0], x->dims[0], "each image needs its grid"));
  LW_TRY(lw_require_equal(inference, lw_dim_from_end(grid, 1), spatial_rank(inference),
                          "a point needs a coordinate for each spatial axis"));
  for (int32_t axis = 1; axis <= spatial_rank(inference); axis++) {
    LW_TRY(lw_require_at_most(inference, x->dims[axis], LW_MAX_GRID_SIDE, "the side is too long"));
    inference->out[0].dims[axis] = grid->dims[axis];
  }
  return LW_OK;
}

static double grid_terms(const lw_sized_node *n) {
  double terms = lw_work_count(n, n->node->outputs[0]);
  for (int32_t i = 2; i < lw_work_rank(n, n->node->inputs[0]); i++)
    terms *= lw_grid_taps(n->node->attrs.fn);
  return terms;
}

// How many pixels along spatial axis `i` go into one result.
static double taps(const lw_sized_node *n, int32_t i) {
  const lw_attrs *attrs = &n->node->attrs;
  const double side = lw_work_dim(n, n->node->inputs[0], i + 1);
  const double ratio = side / lw_work_dim(n, n->node->outputs[0], i + 1);
  if (n->node->op == LW_OP_POOL) return LW_MIN((double)attrs->window.window.at[i], side);
  if (n->node->op == LW_OP_ADAPTIVE_POOL) return ratio + 1;
  if (!attrs->resample.antialias) return 4;
  const double scale = attrs->resample.scales.at[i];
  return LW_MIN(4 * LW_MAX(ratio, scale ? 1 / scale : 1), side);
}

static double window_terms(const lw_sized_node *n) {
  double terms = lw_work_count(n, n->node->outputs[0]);
  for (int32_t i = 0; i < lw_work_rank(n, n->node->inputs[0]) - 2; i++) terms *= taps(n, i);
  return terms;
}

static double conv_terms(const lw_sized_node *n) {
  const lw_value weight = n->node->inputs[1];
  return lw_work_count(n, n->node->outputs[0]) *
         lw_work_span(n, weight, 1, lw_work_rank(n, weight));
}

#define SLIDING                                                                                    \
  LIST("stride", INT, window.stride, false), LIST("dilation", INT, window.dilation, false),        \
      LIST("before", INT, window.before, false), LIST("after", INT, window.after, false)

DEFINE_OP(conv, 2, 1, .dtypes = LW_NUMBERS, .terms = conv_terms, .infer = infer_conv,
          .attrs = ATTRS(SLIDING, OPTIONAL("groups", INT, window.groups, 1),
                         OPTIONAL("transposed", FLAG, window.transposed, 0)));
DEFINE_OP(pool, 1, .functions = FUNCTIONS(LW_POOL_FUNCTIONS), .terms = window_terms,
          .infer = infer_pool,
          .attrs = ATTRS(FN, LIST("window", INT, window.window, true), SLIDING,
                         OPTIONAL("ceil", FLAG, window.ceil, 0),
                         OPTIONAL("count_padding", FLAG, window.count_padding, 0),
                         OPTIONAL("divisor", INT, window.divisor, 0)));
DEFINE_OP(adaptive_pool, 1, .functions = FUNCTIONS(LW_POOL_FUNCTIONS), .terms = window_terms,
          .infer = infer_adaptive_pool, .attrs = ATTRS(FN, SHAPE));
DEFINE_OP(resample, 1, .functions = FUNCTIONS(LW_RESAMPLE_FUNCTIONS), .terms = window_terms,
          .infer = infer_resample,
          .attrs = ATTRS(FN, LIST("shape", SIZE, resample.shape, true),
                         LIST("scales", REAL, resample.scales, false),
                         OPTIONAL("align_corners", FLAG, resample.align_corners, 0),
                         OPTIONAL("antialias", FLAG, resample.antialias, 0),
                         OPTIONAL("snap_up_to", INT, resample.snap_up_to, 0)));
DEFINE_OP(grid_sample, 2, .functions = FUNCTIONS(LW_GRID_FUNCTIONS), .terms = grid_terms,
          .infer = infer_grid_sample,
          .attrs = ATTRS(FN, OPTIONAL("padding", INT, grid.padding, LW_GRID_ZEROS),
                         OPTIONAL("align_corners", FLAG, grid.align_corners, 0),
                         OPTIONAL("in_pixels", FLAG, grid.in_pixels, 0)));
