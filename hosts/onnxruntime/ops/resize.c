// Resize. The usual cases have a kernel. The rest pick pixels by coordinates that are computed in
// fp32, in ONNX Runtime's order, since their rounding decides which pixel is the nearest.
#include <math.h>

#include "hosts/onnxruntime/translator.h"

typedef struct resizing {
  const char *mode, *coordinates, *rounding;
  list from, to;
  double scales[LW_MAX_RANK]; // zero where it is the ratio of two lengths that vary
} resizing;

static bool is_whole(double scale) { return scale >= 1 && scale == floor(scale); }

static lw_size scaled_length(translator *t, lw_size dim, double scale) {
  if (!require(t, scale >= 0x1p-20 && scale <= 0x1p20, "a scale is out of range")) return 0;
  if (is_whole(scale)) return size_mul(t, dim, (int64_t)scale);
  if (is_fixed(dim)) return (int64_t)((float)dim * (float)scale);
  if (is_whole(1 / scale)) return size_op(t, "div", dim, (int64_t)(1 / scale));
  // Sizes have no arithmetic in fp32.
  return size_from_data(t, with_number(t, "mul", size_tensor(t, dim, LW_F32), scale), 0, HUGE_SIZE);
}

static void read_lengths(translator *t, resizing *r) {
  list axes = list_attribute(t, "axes");
  if (!axes.count)
    while (axes.count < r->from.count) append(t, &axes, axes.count);
  axis_set(t, &axes, r->from.count);
  const bool has_sizes = operand(t, 3);
  const list sizes = has_sizes ? input_sizes(t, 3) : (list){0};
  const value *scales = operand(t, 2);
  require(t, has_sizes || (scales && scales->is_constant), "its scales are not constant");
  if (t->failed || !require(t, (has_sizes ? sizes.count : element_count(scales)) == axes.count,
                            "it needs a scale or a size for each axis"))
    return;
  for (int32_t axis = 0; axis < r->from.count; axis++) r->scales[axis] = 1;
  for (int32_t i = 0; i < axes.count; i++) {
    const int32_t axis = checked_axis(t, axes.at[i], r->from.count);
    const lw_size from = r->from.at[axis];
    double *scale = &r->scales[axis];
    if (!has_sizes) constant_element(scales, (size_t)i, scale);
    const lw_size to = r->to.at[axis] = has_sizes ? sizes.at[i] : scaled_length(t, from, *scale);
    if (has_sizes && to != from) *scale = from > 0 && to > 0 ? (float)to / (float)from : 0;
  }
}

static lw_value coordinates_of(translator *t, const resizing *r, int32_t axis) {
  const lw_value at = cast(t, iota(t, r->to.at[axis], 0), LW_F32);
  const lw_value from = size_tensor(t, r->from.at[axis], LW_F32);
  const lw_value to = size_tensor(t, r->to.at[axis], LW_F32);
  const lw_value scale =
      r->scales[axis] ? scalar(t, LW_F32, r->scales[axis]) : binary(t, "div", to, from);
  if (same(r->coordinates, "asymmetric")) return binary(t, "div", at, scale);
  if (same(r->coordinates, "align_corners"))
    return binary(t, "div", binary(t, "mul", at, with_number(t, "sub", from, 1)),
                  with_number(t, "max", with_number(t, "sub", to, 1), 1));
  const lw_value centred =
      with_number(t, "sub", binary(t, "div", with_number(t, "add", at, 0.5), scale), 0.5);
  if (same(r->coordinates, "half_pixel")) return centred;
  require(t, same(r->coordinates, "pytorch_half_pixel"), "its coordinates are not taken");
  return where(t, with_number(t, "gt", to, 1), centred, at);
}

static lw_value within(translator *t, lw_value at, lw_size length) {
  return binary(t, "min", clamp(t, at, 0, INFINITY),
                size_tensor(t, size_sub(t, length, 1), LW_F32));
}

static lw_value pixels_at(translator *t, lw_value x, int32_t axis, lw_value at) {
  at = cast(t, within(t, at, dim_of(t, x, axis)), LW_I64);
  return emit(t, "index", IN(x, at), ATTRS(INT("axis", axis)));
}

static lw_value rounded(translator *t, const char *rounding, lw_value at) {
  if (same(rounding, "floor") || same(rounding, "ceil")) return unary(t, rounding, at);
  const bool ties_up = same(rounding, "round_prefer_ceil");
  require(t, ties_up || same(rounding, "round_prefer_floor"), "its nearest_mode is unknown");
  const lw_value below = unary(t, "floor", at);
  const lw_value up = with_number(t, ties_up ? "ge" : "gt", binary(t, "sub", at, below), 0.5);
  return plus(t, below, cast(t, up, LW_F32));
}

static lw_value resize_axis(translator *t, const resizing *r, lw_value x, int32_t axis) {
  lw_value at = coordinates_of(t, r, axis);
  if (same(r->mode, "nearest")) return pixels_at(t, x, axis, rounded(t, r->rounding, at));
  require(t, same(r->mode, "linear"), "it is not taken in this mode with these coordinates");
  x = widen(t, x);
  at = within(t, at, r->from.at[axis]);
  const lw_value below = unary(t, "floor", at);
  list column = repeated(r->from.count - axis, 1);
  column.at[0] = r->to.at[axis];
  const lw_value far = cast(t, reshape(t, binary(t, "sub", at, below), column), dtype_of(t, x));
  const lw_value near = binary(t, "sub", scalar(t, dtype_of(t, x), 1), far);
  const lw_value first = binary(t, "mul", pixels_at(t, x, axis, below), near);
  return plus(t, first,
              binary(t, "mul", pixels_at(t, x, axis, with_number(t, "add", below, 1)), far));
}

// The function of `resample` that gives the same, or NULL.
static const char *kernel_for(translator *t, const resizing *r) {
  const int32_t rank = r->from.count;
  if (rank < 3 || rank > 5 || r->scales[0] != 1 || r->scales[1] != 1) return NULL;
  bool multiplies = true, doubles = true, keeps_two = true;
  for (int32_t axis = 2; axis < rank; axis++) {
    int exponent;
    multiplies &= is_whole(r->scales[axis]);
    doubles &= frexp(r->scales[axis], &exponent) == 0.5;
    keeps_two &= r->to.at[axis] > 1 || (is_whole(r->scales[axis]));
    // The kernel would not interpolate along such an axis.
    if (r->to.at[axis] == r->from.at[axis] && r->scales[axis] != 1) return NULL;
  }
  const bool is_centred = same(r->coordinates, "half_pixel") ||
                          (same(r->coordinates, "pytorch_half_pixel") && keeps_two);
  if (same(r->mode, "nearest")) {
    const bool repeats = is_centred
                             ? strncmp(r->rounding, "round_prefer_", 13) == 0
                             : same(r->coordinates, "asymmetric") && same(r->rounding, "floor");
    return !multiplies || !repeats ? NULL : doubles ? "nearest" : "nearest_exact";
  }
  if (!is_centred && !same(r->coordinates, "align_corners")) return NULL;
  if (same(r->mode, "linear")) return "linear";
  return same(r->mode, "cubic") && real_attribute(t, "cubic_coeff_a", -0.75) == -0.75 ? "cubic"
                                                                                      : NULL;
}

static void translate_resize(translator *t) {
  lw_value x = input(t, 0);
  resizing r = {.mode = text_attribute(t, "mode", "nearest"),
                .coordinates = text_attribute(t, "coordinate_transformation_mode", "half_pixel"),
                .rounding = text_attribute(t, "nearest_mode", "round_prefer_floor"),
                .from = dims_of(t, x),
                .to = dims_of(t, x)};
  // Cropping moves pixels even along an axis that keeps its length.
  require(t, !same(r.coordinates, "tf_crop_and_resize"), "it is not taken with cropping");
  require(t, same(r.mode, "nearest") || is_float(dtype_of(t, x)),
          "it interpolates integers, which the CPU provider rounds in its own way");
  read_lengths(t, &r);
  if (t->failed) return;
  const char *fn = kernel_for(t, &r);
  if (fn) {
    const size_t count = (size_t)r.from.count - 2;
    x = emit(t, "resample", IN(x),
             ATTRS(FN(fn), INT("channels_first", 1),
                   INT("align_corners", same(r.coordinates, "align_corners")),
                   {.name = "shape", .ints = r.to.at + 2, .count = count},
                   {.name = "scales", .reals = r.scales + 2, .count = count}));
  }
  for (int32_t axis = 0; !fn && axis < r.from.count; axis++)
    if (r.scales[axis] != 1) x = resize_axis(t, &r, x, axis);
  set_output(t, 0, cast(t, x, output_dtype(t, 0)));
}

const operator_row resize_operators[] = {
    {"Resize", translate_resize,
     "antialias=0 axes coordinate_transformation_mode cubic_coeff_a exclude_outside=0 "
     "extrapolation_value keep_aspect_ratio_policy=stretch mode nearest_mode",
     .traits = MOVES},
    {0},
};
