// Convolutions and pooling.
#include "hosts/onnxruntime/translator.h"

typedef struct window {
  list size, stride, dilation, before, after;
} window;

static list per_axis(translator *t, const char *name, int32_t count, int64_t preset) {
  const list given = list_attribute(t, name);
  if (given.count && given.count != count) refuse(t, "'%s' needs %d entries", name, count);
  return given.count == count ? given : repeated(count, preset);
}

// The padding follows the image's size, unless the stride is one.
static void pad_to_same(translator *t, lw_value x, bool more_after, window *w) {
  for (int32_t i = 0; i < w->size.count; i++) {
    const int64_t stride = w->stride.at[i];
    const lw_size reach = size_mul(t, size_sub(t, w->size.at[i], 1), w->dilation.at[i]);
    const lw_size spare =
        stride == 1 ? 0 : size_op(t, "mod", size_sub(t, dim_of(t, x, 2 + i), 1), stride);
    const lw_size total = size_op(t, "max", size_sub(t, reach, spare), 0);
    w->before.at[i] = size_op(t, "div", size_add(t, total, !more_after), 2);
    w->after.at[i] = size_sub(t, total, w->before.at[i]);
  }
}

// A pool has no weight.
static window read_window(translator *t, lw_value x, lw_value weight) {
  const int32_t count = rank_of(t, x) - 2;
  if (!require(t, count >= 1 && count <= 3, "it is taken with one to three spatial axes"))
    return (window){0};
  window w = {per_axis(t, "kernel_shape", count, 0), per_axis(t, "strides", count, 1),
              per_axis(t, "dilations", count, 1), repeated(count, 0), repeated(count, 0)};
  const list pads = per_axis(t, "pads", 2 * count, 0);
  const char *mode = text_attribute(t, "auto_pad", "NOTSET");
  const bool is_explicit = same(mode, "NOTSET") || !*mode;
  for (int32_t i = 0; i < count; i++) {
    if (weight != LW_NO_VALUE && find_attribute(t->node, "kernel_shape"))
      guard(t, "eq", w.size.at[i], dim_of(t, weight, 2 + i), "the window must be the weight's");
    if (weight != LW_NO_VALUE) w.size.at[i] = dim_of(t, weight, 2 + i);
    w.before.at[i] = pads.at[i];
    w.after.at[i] = pads.at[count + i];
    require(t, is_explicit || (!pads.at[i] && !pads.at[count + i]), "it is padded in two ways");
    require(t, is_explicit || w.dilation.at[i] == 1, "it is not taken with auto_pad and dilation");
  }
  if (same(mode, "SAME_UPPER") || same(mode, "SAME_LOWER"))
    pad_to_same(t, x, same(mode, "SAME_UPPER"), &w);
  else
    require(t, is_explicit || same(mode, "VALID"), "its auto_pad is unknown");
  require(t, is_explicit || !int_attribute(t, "ceil_mode", 0),
          "it is not taken with auto_pad and ceil_mode");
  return w;
}

#define SLIDING(w)                                                                                 \
  INT("channels_first", 1), INTS("stride", (w).stride), INTS("dilation", (w).dilation),            \
      INTS("before", (w).before), INTS("after", (w).after)

static bool has_fixed_padding(const window *w, int32_t i) {
  return is_fixed(w->before.at[i]) && is_fixed(w->after.at[i]);
}

lw_value convolve(translator *t, lw_value x, lw_value weight, lw_value bias) {
  window w = read_window(t, x, weight);
  for (int32_t i = 0; i < w.size.count; i++) {
    if (has_fixed_padding(&w, i)) continue;
    x = pad_axis(t, x, 2 + i, w.before.at[i], w.after.at[i]);
    w.before.at[i] = w.after.at[i] = 0;
  }
  return emit(t, "conv", IN(x, weight, bias),
              ATTRS(SLIDING(w), INT("groups", int_attribute(t, "group", 1))));
}

static void translate_conv(translator *t) {
  set_output(t, 0, convolve(t, input(t, 0), input(t, 1), input(t, 2)));
}

static void translate_conv_transpose(translator *t) {
  const lw_value x = input(t, 0), weight = input(t, 1);
  window w = read_window(t, x, weight);
  const list extra = per_axis(t, "output_padding", w.size.count, 0);
  for (int32_t i = 0; i < w.size.count; i++) {
    require(t, w.after.at[i] >= 0 && extra.at[i] >= 0, "its padding is negative");
    w.after.at[i] -= extra.at[i];
  }
  set_output(
      t, 0,
      emit(t, "conv", IN(x, weight, input(t, 2)),
           ATTRS(SLIDING(w), INT("groups", int_attribute(t, "group", 1)), INT("transposed", 1))));
}

lw_value pool(translator *t, const char *fn, lw_value x) {
  const window w = read_window(t, x, LW_NO_VALUE);
  for (int32_t i = 0; i < w.size.count; i++)
    require(t, has_fixed_padding(&w, i), "its padding varies with the image's size");
  for (int32_t i = 0; i < w.size.count && same(fn, "average"); i++)
    require(t, w.dilation.at[i] == 1 || !int_attribute(t, "ceil_mode", 0),
            "it is not taken with both dilation and ceil_mode");
  return emit(t, "pool", IN(x),
              ATTRS(FN(fn), INTS("window", w.size), SLIDING(w),
                    INT("ceil", int_attribute(t, "ceil_mode", 0) != 0),
                    INT("count_padding", int_attribute(t, "count_include_pad", 0) != 0)));
}

static void translate_pool(translator *t) {
  const lw_value x = input(t, 0);
  if (dtype_of(t, x) != LW_I8) {
    set_output(t, 0, pool(t, t->row->fn, x));
    return;
  }
  // The int8 kernels are found between these two, which a scale of one makes exact.
  const lw_value one = reshape(t, scalar(t, LW_F32, 1), repeated(rank_of(t, x), 1));
  const lw_value y =
      pool(t, t->row->fn, emit(t, "dequantize", IN(x, one), ATTRS(INT("dtype", LW_F32))));
  set_output(t, 0,
             emit(t, "quantize", IN(y, one),
                  ATTRS(INT("dtype", LW_I8), INT("min", INT8_MIN), INT("max", INT8_MAX))));
}

lw_value global_pool(translator *t, const char *fn, lw_value x) {
  require(t, rank_of(t, x) >= 3, "it needs an image");
  return reduce(t, fn, x, ~3U);
}

static void translate_global_pool(translator *t) {
  set_output(t, 0, global_pool(t, t->row->fn, input(t, 0)));
}

static void translate_grid_sample(translator *t) {
  static const char *const paddings[] = {"zeros", "border", "reflection"};
  const char *mode = text_attribute(t, "mode", "linear");
  int64_t padding = 0;
  while (padding < 3 && !same(paddings[padding], text_attribute(t, "padding_mode", "zeros")))
    padding++;
  require(t, padding < 3, "its padding_mode is unknown");
  require(t, !strstr(mode, "cubic") || padding == 0, "cubic sampling is taken only with zeros");
  set_output(t, 0,
             emit(t, "grid_sample", IN(input(t, 0), input(t, 1)),
                  ATTRS(FN(strncmp(mode, "bi", 2) == 0 ? mode + 2 : mode), INT("channels_first", 1),
                        INT("padding", padding),
                        INT("align_corners", int_attribute(t, "align_corners", 0) != 0))));
}

#define WINDOW "kernel_shape strides dilations pads "

const operator_row image_operators[] = {
    {"AveragePool", translate_pool, WINDOW "auto_pad ceil_mode count_include_pad", .fn = "average"},
    {"Conv", translate_conv, WINDOW "auto_pad group", .traits = PRODUCT},
    {"ConvTranspose", translate_conv_transpose, WINDOW "auto_pad=NOTSET group output_padding",
     .traits = PRODUCT},
    {"GlobalAveragePool", translate_global_pool, .fn = "mean"},
    {"GlobalMaxPool", translate_global_pool, .fn = "max"},
    {"GridSample", translate_grid_sample, "align_corners mode padding_mode", .traits = PRODUCT},
    {"MaxPool", translate_pool, WINDOW "auto_pad ceil_mode storage_order", "max", MOVES},
    {0},
};
