// A deformable convolution: each tap is sampled where its offset says, and a 1 x 1 convolution then
// multiplies those columns. Every operand is channels-first, as torchvision and ONNX have them.
#include "graph/lower/expansion.h"

enum { X, WEIGHT, OFFSETS, BIAS, MASK };

#define DIMS(...)                                                                                  \
  (&(lw_type){.rank = LW_COUNT_OF(((lw_size[]){__VA_ARGS__})), .dims = {__VA_ARGS__}})

typedef struct geometry {
  lw_size batch, channels, sides[2], window[2], taps;
  lw_size offset_groups, images; // each group of channels is sampled as an image of its own
} geometry;

static lw_status check_operands(expansion *e, geometry *g) {
  lw_inference *checks = &e->checks;
  lw_window_attrs *attrs = &e->attrs.op.window;
  for (int32_t i = X; i <= MASK; i++) {
    if (i == BIAS) continue;
    LW_TRY(lw_require_rank(checks, i, 4, 4));
    LW_TRY(lw_require_dtypes(checks, i, lw_like_first(checks)));
  }
  const lw_type *x = checks->in[X], *weight = checks->in[WEIGHT], *offsets = checks->in[OFFSETS];
  const lw_size fixed[] = {x->dims[1], offsets->dims[1], weight->dims[1], weight->dims[2],
                           weight->dims[3]};
  for (size_t i = 0; i < LW_COUNT_OF(fixed); i++)
    if (!lw_size_is_fixed(fixed[i]) || fixed[i] < 1 || fixed[i] > 1 << 20)
      return lw_refuse(checks, "the channels and the window must be fixed, and from 1 to 2^20");
  *g = (geometry){x->dims[0],
                  x->dims[1],
                  {offsets->dims[2], offsets->dims[3]},
                  {weight->dims[2], weight->dims[3]},
                  .taps = weight->dims[2] * weight->dims[3]};
  g->offset_groups = offsets->dims[1] / (2 * g->taps);
  g->images = lw_mul(checks, g->batch, g->offset_groups);
  if (offsets->dims[1] % (2 * g->taps) != 0 || g->channels % g->offset_groups != 0)
    return lw_refuse(checks,
                     "the offsets need two channels for each tap of each group of channels");
  if (attrs->groups < 1 || weight->dims[1] * attrs->groups != g->channels)
    return lw_refuse(checks, "the image's channels must match the weight's");
  LW_TRY(lw_require_equal(checks, offsets->dims[0], g->batch, "each image needs its offsets"));
  const lw_type *masks = DIMS(g->batch, g->offset_groups * g->taps, g->sides[0], g->sides[1]);
  for (int32_t axis = 0; checks->in[MASK] && axis < 4; axis++)
    LW_TRY(lw_require_equal(checks, checks->in[MASK]->dims[axis], masks->dims[axis],
                            "the mask needs one element for each pair of offsets"));
  return LW_OK;
}

// The plain convolution of the same window completes the attributes, and says what the sides are.
static lw_status check_sides(expansion *e, const geometry *g) {
  const lw_type *x = e->checks.in[X], *weight = e->checks.in[WEIGHT];
  const lw_type image = {x->dtype, 4, {g->batch, x->dims[2], x->dims[3], g->channels}};
  const lw_type filters = {
      x->dtype, 4, {weight->dims[0], g->window[0], g->window[1], weight->dims[1]}};
  lw_inference plain = e->checks;
  plain.input_count = 3;
  plain.in[0] = &image, plain.in[1] = &filters, plain.in[2] = e->checks.in[BIAS];
  LW_TRY(lw_infer(lw_ops[LW_OP_CONV], &plain));
  for (int32_t i = 0; i < 2; i++)
    LW_TRY(lw_require_equal(&e->checks, g->sides[i], plain.out[0].dims[i + 1],
                            "the offsets must have the result's height and width"));
  return LW_OK;
}

// 0, step, 2 * step and so on, in the shape of `like`.
static lw_value ramp(expansion *e, lw_size count, int64_t step, const lw_type *like) {
  const lw_value positions = upcast(e, emit(e, LW_OP_IOTA, NULL, 0, (lw_attrs){.size = count}));
  return reshape(e, binary(e, LW_BINARY_MUL, positions, scalar(e, (double)step)), like);
}

// Where the taps lie along spatial axis `i`: [images, pixels, taps, 1].
static lw_value coordinates(expansion *e, const geometry *g, int32_t i) {
  const lw_window_attrs *attrs = &e->attrs.op.window;
  lw_type taps = *DIMS(1, 1, 1, 1, 1), pixels = taps;
  taps.dims[i] = g->window[i];
  pixels.dims[3 + i] = g->sides[i];
  lw_value base = ramp(e, g->window[i], attrs->dilation.at[i], &taps);
  base = binary(e, LW_BINARY_SUB, base, scalar(e, (double)attrs->before.at[i]));
  base = binary(e, LW_BINARY_ADD, base, ramp(e, g->sides[i], attrs->stride.at[i], &pixels));
  lw_value y = reshape(e, e->in[OFFSETS],
                       DIMS(g->images, g->window[0], g->window[1], 2, g->sides[0], g->sides[1]));
  y = emit(e, LW_OP_SLICE, &y, 1, (lw_attrs){.axis = 3, .slice = {i, 1, 1}});
  y = binary(e, LW_BINARY_ADD, upcast(e, y), base);
  // An infinite offset samples zero, like any other outside the image.
  y = emit(e, LW_OP_UNARY, &y, 1, (lw_attrs){.fn = LW_UNARY_CLAMP, .unary = {-0x1p30, 0x1p30}});
  const lw_size count = lw_mul(&e->checks, g->sides[0], g->sides[1]);
  return reshape(e, move_axis(e, reshape(e, y, DIMS(g->images, g->taps, count)), 1, 2),
                 DIMS(g->images, count, g->taps, 1));
}

// [images, pixels, taps, channels of a group]
static lw_value sample_taps(expansion *e, const geometry *g) {
  const lw_size *dims = e->checks.in[X]->dims, count = lw_mul(&e->checks, g->sides[0], g->sides[1]);
  lw_value inputs[2], pair[2];
  inputs[0] =
      reshape(e, e->in[X], DIMS(g->images, g->channels / g->offset_groups, dims[2], dims[3]));
  inputs[0] = move_axis(e, inputs[0], 1, 3);
  pair[0] = coordinates(e, g, 1);
  pair[1] = coordinates(e, g, 0);
  inputs[1] = emit(e, LW_OP_CONCAT, pair, 2, (lw_attrs){.axis = 3});
  const lw_value samples = emit(e, LW_OP_GRID_SAMPLE, inputs, 2,
                                (lw_attrs){.fn = LW_GRID_LINEAR, .grid.in_pixels = true});
  if (e->in[MASK] == LW_NO_VALUE) return samples;
  const lw_value mask =
      move_axis(e, reshape(e, e->in[MASK], DIMS(g->images, g->taps, count)), 1, 2);
  return binary(e, LW_BINARY_MUL, samples, reshape(e, mask, DIMS(g->images, count, g->taps, 1)));
}

lw_status lw_expand_deform_conv(expansion *e, lw_value *y) {
  geometry g;
  LW_TRY(check_operands(e, &g));
  LW_TRY(check_sides(e, &g));
  // The channels fall into parts that straddle neither kind of group. A part's taps lie together.
  const int64_t groups = e->attrs.op.window.groups;
  int64_t parts = groups;
  while (parts % g.offset_groups != 0) parts += groups;
  const lw_size width = g.channels / parts, filters = e->checks.in[WEIGHT]->dims[0];
  const lw_size count = lw_mul(&e->checks, g.sides[0], g.sides[1]);

  lw_value inputs[3] = {sample_taps(e, &g), e->in[WEIGHT], e->in[BIAS]};
  inputs[0] = reshape(
      e, inputs[0], DIMS(g.batch, g.offset_groups, count, g.taps, parts / g.offset_groups, width));
  inputs[0] = move_axis(e, move_axis(e, inputs[0], 1, 2), 3, 4);
  inputs[0] = reshape(e, inputs[0], DIMS(g.batch, g.sides[0], g.sides[1], g.channels * g.taps));
  inputs[1] =
      move_axis(e, reshape(e, inputs[1], DIMS(filters, parts / groups, width, g.taps)), 2, 3);
  inputs[1] = reshape(e, inputs[1], DIMS(filters, 1, 1, g.channels / groups * g.taps));
  *y = move_axis(e, emit(e, LW_OP_CONV, inputs, 3, (lw_attrs){.window.groups = groups}), 3, 1);
  return LW_OK;
}
