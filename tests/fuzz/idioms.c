// Runs of nodes as models write them, for the rewrites and fusions that chance would never meet.
// Now and then one is a near miss, which must be left as it is.
#include <float.h>
#include <math.h>

#include "tests/fuzz/guess.h"

// After a failure every call gives LW_NO_VALUE, so an idiom is written without checks.
typedef struct writer {
  guess *g;
  lw_status status;
  lw_dtype dtype;
  lw_value first;
} writer;

static lw_type type_of(const writer *w, lw_value x) {
  return w->status == LW_OK ? *lw_type_of(w->g->graph, x) : (lw_type){w->dtype, 4, {1, 1, 1, 1}};
}

static lw_size width_of(const writer *w, lw_value x) {
  const lw_type type = type_of(w, x);
  return lw_dim_from_end(&type, 1);
}

#define ATTEMPT(w, call) ((w)->status == LW_OK && ((w)->status = (call)) == LW_OK)

static lw_value node(writer *w, lw_op op, lw_value a, lw_value b, lw_value c, lw_attrs attrs) {
  lw_value result;
  const size_t count = 1 + (b != LW_NO_VALUE) + (c != LW_NO_VALUE);
  return ATTEMPT(w, emit(w->g, op, (lw_value[]){a, b, c}, count, &attrs, &result)) ? result
                                                                                   : LW_NO_VALUE;
}

static lw_value view(writer *w, lw_op op, lw_value x, lw_attrs attrs) {
  return node(w, op, x, LW_NO_VALUE, LW_NO_VALUE, attrs);
}

static lw_value unary(writer *w, lw_unary fn, lw_value x) {
  return view(w, LW_OP_UNARY, x, (lw_attrs){.fn = fn, .unary = {0, INFINITY}});
}

static lw_value binary(writer *w, lw_binary fn, lw_value a, lw_value b) {
  const bool swaps = (fn == LW_BINARY_ADD || fn == LW_BINARY_MUL) && one_in(w->g, 2);
  return node(w, LW_OP_BINARY, swaps ? b : a, swaps ? a : b, LW_NO_VALUE, (lw_attrs){.fn = fn});
}

static lw_value times(writer *w, lw_value a, lw_value b) { return binary(w, LW_BINARY_MUL, a, b); }
static lw_value plus(writer *w, lw_value a, lw_value b) { return binary(w, LW_BINARY_ADD, a, b); }

static lw_value cast(writer *w, lw_value x, lw_dtype dtype) {
  return view(w, LW_OP_CAST, x, (lw_attrs){.dtype = dtype});
}

static lw_value permute(writer *w, lw_value x, lw_list order) {
  return view(w, LW_OP_PERMUTE, x, (lw_attrs){.order = order});
}

static lw_value slice(writer *w, lw_value x, int32_t axis, lw_size start, lw_size length) {
  return view(w, LW_OP_SLICE, x, (lw_attrs){.axis = axis, .slice = {start, length, 1}});
}

static lw_value number(writer *w, double x) {
  lw_graph *graph = w->g->graph;
  float *data = lw_arena_allocate(&graph->arena, 1, sizeof *data);
  if (data) *data = (float)(one_in(w->g, 32) ? x * PICK(w->g, double, -1, 0, 1.001) : x);
  lw_value value;
  return ATTEMPT(w, data ? lw_graph_add_constant(graph, LW_F32, 0, NULL, data, sizeof *data, &value,
                                                 NULL)
                         : LW_NO_MEMORY)
             ? value
             : LW_NO_VALUE;
}

static lw_value constant(writer *w, lw_type type) {
  lw_value value;
  return ATTEMPT(w, add_constant(w->g, &type, false, &value)) ? value : LW_NO_VALUE;
}

static lw_value source(writer *w, lw_type type) {
  lw_value value;
  return ATTEMPT(w, add_source(w->g, &type, 16, &value)) ? value : LW_NO_VALUE;
}

static lw_value weight(writer *w, lw_type type) {
  lw_value value;
  if (!one_in(w->g, 3)) return constant(w, type);
  return ATTEMPT(w, add_quantized_weight(w->g, &type, &value)) ? value : LW_NO_VALUE;
}

// Symmetric int8 or int4 with a scale for each row, or for each 32 of a matrix's weights.
static lw_value usual_codes(writer *w, lw_type type) {
  const bool grouped = type.rank == 2 && type.dims[1] % 32 == 0 && one_in(w->g, 2);
  lw_attrs attrs = {.dtype = type.dtype,
                    .quantize = {{type.rank, {1, grouped ? 32 : 0}}, .levels = 1}};
  lw_type scales = {grouped && one_in(w->g, 2) ? LW_BF16 : LW_F32,
                    type.rank,
                    {type.dims[0], grouped ? type.dims[1] / 32 : 1, 1, 1}};
  type.dtype = type.rank == 2 && one_in(w->g, 2) ? LW_I4 : LW_I8;
  const lw_value codes = constant(w, type);
  return node(w, LW_OP_DEQUANTIZE, codes, constant(w, scales), LW_NO_VALUE, attrs);
}

static lw_value as_codes(writer *w, lw_value x) {
  return ATTEMPT(w, round_to_codes(w->g, &x)) ? x : LW_NO_VALUE;
}

static lw_value per_channel(writer *w, lw_value x, lw_dtype dtype) {
  return constant(w, (lw_type){dtype, 1, {width_of(w, x)}});
}

static lw_size length(const writer *w) {
  return PICK(w->g, lw_size, 1, 2, 5, 9, w->g->symbol, w->g->symbol);
}

static lw_size width(const writer *w) {
  return PICK(w->g, lw_size, 2, 6, 8, 16, 32, 34, 64, 64, 160);
}

// The latest result if it suits, or else something new of that type.
static lw_value start(writer *w, lw_type type) {
  const lw_value latest = w->g->latest;
  const lw_type *old = latest == LW_NO_VALUE ? NULL : lw_type_of(w->g->graph, latest);
  const bool suits =
      old && lw_computes_in_f32(old->dtype) && (type.rank == 4 ? old->rank == 4 : old->rank > 0);
  if (suits && !one_in(w->g, 4)) {
    w->dtype = old->dtype;
    return w->first = latest;
  }
  return w->first = source(w, type);
}

static lw_value tokens(writer *w) {
  return start(w, (lw_type){w->dtype, 3, {1 + one_in(w->g, 4), length(w), width(w)}});
}

static lw_value reduce_rows(writer *w, lw_reduce fn, lw_value x) {
  const lw_attrs attrs = {.fn = fn, .reduce = {{1, {type_of(w, x).rank - 1}}, one_in(w->g, 16)}};
  return view(w, LW_OP_REDUCE, x, attrs);
}

static lw_value norm(writer *w) {
  lw_value x = tokens(w);
  if (one_in(w->g, 3)) x = plus(w, x, source(w, type_of(w, x)));
  const bool widens = one_in(w->g, 2), centres = one_in(w->g, 2);
  if (widens) x = cast(w, x, LW_F32);
  const lw_value centred =
      centres ? binary(w, LW_BINARY_SUB, x, reduce_rows(w, LW_REDUCE_MEAN, x)) : x;
  lw_value spread = centres && one_in(w->g, 2)
                        ? reduce_rows(w, LW_REDUCE_VARIANCE, x)
                        : reduce_rows(w, LW_REDUCE_MEAN, times(w, centred, centred));
  spread = plus(w, spread, number(w, 1e-5));
  x = one_in(w->g, 2) ? times(w, centred, unary(w, LW_UNARY_RSQRT, spread))
                      : binary(w, LW_BINARY_DIV, centred, unary(w, LW_UNARY_SQRT, spread));
  if (widens) x = cast(w, x, w->dtype);
  if (!one_in(w->g, 4)) x = times(w, x, per_channel(w, x, w->dtype));
  return one_in(w->g, 2) ? plus(w, x, per_channel(w, x, w->dtype)) : x;
}

static lw_value activate(writer *w, lw_value x) {
  const int32_t form = below(w->g, 8);
  if (form < 4)
    return unary(w,
                 PICK(w->g, lw_unary, LW_UNARY_CLAMP, LW_UNARY_CLAMP, LW_UNARY_GELU,
                      LW_UNARY_GELU_TANH, LW_UNARY_SILU, LW_UNARY_SIGMOID, LW_UNARY_TANH,
                      LW_UNARY_HARDSWISH, LW_UNARY_HARDSIGMOID, LW_UNARY_LEAKY_RELU),
                 x);
  if (form < 6)
    return times(w, x, unary(w, form == 4 ? LW_UNARY_SIGMOID : LW_UNARY_HARDSIGMOID, x));
  lw_value curve;
  if (form == 6) {
    curve = unary(w, LW_UNARY_ERF, binary(w, LW_BINARY_DIV, x, number(w, M_SQRT2)));
  } else {
    curve = binary(w, LW_BINARY_POW, x, number(w, 3));
    curve = plus(w, x, times(w, curve, number(w, 0.044715)));
    curve = unary(w, LW_UNARY_TANH, times(w, curve, number(w, sqrt(2 / M_PI))));
  }
  curve = plus(w, curve, number(w, 1));
  return times(w, times(w, x, number(w, 0.5)), curve);
}

static lw_value activation(writer *w) { return activate(w, tokens(w)); }

// What follows a layer: a batch norm in some form, a residual sum, an activation, a comparison.
static lw_value finish_layer(writer *w, lw_value x, bool quantized) {
  const int32_t form = below(w->g, 8);
  if (form == 0) {
    const lw_value scale = per_channel(w, x, LW_F32);
    x = node(w, LW_OP_AFFINE, x, scale, per_channel(w, x, LW_F32), (lw_attrs){0});
  }
  if (form == 1 || form == 2) x = times(w, x, per_channel(w, x, w->dtype));
  if (form == 2 || form == 3) x = plus(w, x, per_channel(w, x, w->dtype));
  if (form == 4 && one_in(w->g, 2))
    return one_in(w->g, 2) ? binary(w, LW_BINARY_GT, x, number(w, 0)) : unary(w, LW_UNARY_FLOOR, x);
  if (one_in(w->g, 4)) {
    const lw_value other = source(w, type_of(w, x));
    x = quantized ? plus(w, as_codes(w, x), as_codes(w, other)) : plus(w, x, other);
  }
  if (one_in(w->g, 2)) x = activate(w, x);
  return quantized && one_in(w->g, 2) ? as_codes(w, x) : x;
}

static lw_value linear_layer(writer *w) {
  lw_value x = tokens(w);
  if (width_of(w, x) == LW_HADAMARD_BLOCK && one_in(w->g, 3))
    x = node(w, LW_OP_HADAMARD, x, per_channel(w, x, w->dtype), LW_NO_VALUE,
             (lw_attrs){.transposed = one_in(w->g, 2)});
  const bool quantized = one_in(w->g, 3);
  if (quantized) x = as_codes(w, x);
  const lw_size columns = one_in(w->g, 2) ? 1 + below(w->g, 8) : width(w);
  const lw_type type = {w->dtype, 2, {columns, width_of(w, x)}};
  const lw_value matrix = quantized && !one_in(w->g, 4) ? usual_codes(w, type) : weight(w, type);
  if (one_in(w->g, 4)) {
    x = node(w, LW_OP_MATMUL, x, permute(w, matrix, (lw_list){2, {1, 0}}), LW_NO_VALUE,
             (lw_attrs){0});
  } else {
    const lw_value bias =
        one_in(w->g, 2) ? constant(w, (lw_type){w->dtype, 1, {columns}}) : LW_NO_VALUE;
    x = node(w, LW_OP_LINEAR, x, matrix, bias, (lw_attrs){0});
  }
  x = finish_layer(w, x, quantized);
  return one_in(w->g, 6) ? slice(w, x, below(w->g, 2), 0, 1) : x;
}

// The layer of a mixture's experts: on rows in groups, or with a matrix picked for each row.
static lw_value experts(writer *w) {
  const lw_size count = 3 + below(w->g, 3), rows = one_in(w->g, 8) ? 70 : length(w);
  const lw_size n = width(w), k = width(w);
  const lw_type stack = {w->dtype, 3, {count, n, k}}, stacked = {w->dtype, 2, {count * n, k}};
  const lw_list turn = {3, {0, 2, 1}};
  const int32_t form = below(w->g, 6);
  const lw_value table =
      form == 0   ? source(w, stack)
      : form == 1 ? permute(w, weight(w, (lw_type){w->dtype, 3, {count, k, n}}), turn)
      : form == 2 ? weight(w, stack)
                  : view(w, LW_OP_RESHAPE, form == 3 ? usual_codes(w, stacked) : weight(w, stacked),
                         (lw_attrs){.shape = {3, {count, n, k}}});
  const lw_value chosen = source(w, (lw_type){LW_I64, 1, {rows}});
  if (one_in(w->g, 3)) {
    const lw_value matrices = node(w, LW_OP_INDEX, table, chosen, LW_NO_VALUE, (lw_attrs){0});
    const lw_value x = w->first = source(w, (lw_type){w->dtype, 3, {rows, 1 + below(w->g, 2), k}});
    const bool is_first = one_in(w->g, 2);
    const lw_value turned = permute(w, is_first ? x : matrices, turn);
    return node(w, LW_OP_MATMUL, is_first ? matrices : x, turned, LW_NO_VALUE, (lw_attrs){0});
  }
  // The ends count the choices, of which the first may stand for no expert.
  const lw_value zeros = view(w, LW_OP_BROADCAST, cast(w, number(w, 0), LW_I32),
                              (lw_attrs){.shape = {1, {count + 1}}});
  lw_value ends = node(w, LW_OP_INDEX_PUT, zeros, cast(w, number(w, 1), LW_I32), chosen,
                       (lw_attrs){.fn = LW_PUT_SUM});
  ends = view(w, LW_OP_SCAN, slice(w, ends, 0, below(w->g, 2), count),
              (lw_attrs){.fn = LW_REDUCE_SUM});
  lw_value x = w->first = source(w, (lw_type){w->dtype, 2, {rows, k}});
  if (one_in(w->g, 4)) x = as_codes(w, x);
  return finish_layer(w, node(w, LW_OP_GROUPED_LINEAR, x, table, ends, (lw_attrs){0}), false);
}

// A table of tokens, which may also be the last layer's weight.
static lw_value embedding(writer *w) {
  const lw_value table = weight(w, (lw_type){w->dtype, 2, {3 + below(w->g, 20), width(w)}});
  const lw_value ids = source(w, (lw_type){LW_I64, 2, {1, length(w)}});
  const lw_value x = node(w, LW_OP_INDEX, table, ids, LW_NO_VALUE, (lw_attrs){0});
  return one_in(w->g, 2) ? node(w, LW_OP_LINEAR, x, table, LW_NO_VALUE, (lw_attrs){0}) : x;
}

static const lw_list to_channels_last = {4, {0, 2, 3, 1}}, to_channels_first = {4, {0, 3, 1, 2}};

static lw_value convolve(writer *w, lw_value x, lw_value filter, int64_t stride, int64_t padding,
                         int64_t groups) {
  const lw_attrs attrs = {.window = {.stride = {2, {stride, stride}},
                                     .before = {2, {padding, padding}},
                                     .after = {2, {padding, padding}},
                                     .groups = groups}};
  const lw_type bias = {w->dtype, 1, {type_of(w, filter).dims[0]}};
  return node(w, LW_OP_CONV, x, filter, one_in(w->g, 2) ? constant(w, bias) : LW_NO_VALUE, attrs);
}

// A vocoder's layer, about the least for which Winograd's method is chosen along one axis.
static lw_value long_conv_layer(writer *w) {
  const lw_size taps = PICK(w->g, lw_size, 7, 8, 11, 13), dilation = 1 + below(w->g, 3);
  const lw_size channels = PICK(w->g, lw_size, 24, 27), padding = taps / 2 * dilation;
  lw_value x = source(w, (lw_type){w->dtype, 3, {1, 90 + below(w->g, 9), channels}});
  if (one_in(w->g, 2))
    x = view(w, LW_OP_UNARY, x, (lw_attrs){.fn = LW_UNARY_LEAKY_RELU, .unary = {.alpha = 0.1}});
  const lw_value filter =
      constant(w, (lw_type){w->dtype, 3, {PICK(w->g, lw_size, 32, 37), taps, channels}});
  const lw_attrs attrs = {.window = {.stride = {1, {1}},
                                     .dilation = {1, {dilation}},
                                     .before = {1, {padding}},
                                     .after = {1, {padding}},
                                     .groups = 1}};
  return finish_layer(w, node(w, LW_OP_CONV, x, filter, LW_NO_VALUE, attrs), false);
}

// About the least for which Winograd's method is chosen.
static lw_value wide_conv_layer(writer *w) {
  if (one_in(w->g, 3)) return long_conv_layer(w);
  const lw_size height = one_in(w->g, 3) ? w->g->symbol : 7 + below(w->g, 6);
  const lw_size channels = PICK(w->g, lw_size, 24, 32, 35);
  const lw_value x = source(w, (lw_type){w->dtype, 4, {1, height, 8 + below(w->g, 5), channels}});
  const lw_value filter =
      constant(w, (lw_type){w->dtype, 4, {PICK(w->g, lw_size, 32, 37), 3, 3, channels}});
  return finish_layer(w, convolve(w, x, filter, 1, !one_in(w->g, 4), 1), false);
}

static lw_value conv_layer(writer *w) {
  guess *g = w->g;
  const lw_size height = one_in(g, 2) ? g->symbol : 3 + below(g, 6), side = 3 + below(g, 6);
  lw_value x = start(w, (lw_type){w->dtype, 4, {1, height, side, PICK(g, lw_size, 3, 4, 8, 24)}});
  const bool quantized = one_in(g, 3), depthwise = one_in(g, 4), pads_first = one_in(g, 4);
  const lw_size channels = width_of(w, x), taps = PICK(g, lw_size, 3, 3, 3, 1, 5);
  if (pads_first)
    x = view(w, LW_OP_PAD, x, (lw_attrs){.pad = {{4, {0, 1, 0, 0}}, {4, {0, 1, 2, 0}}}});
  if (quantized) x = as_codes(w, x);
  const lw_size filters = depthwise ? channels : PICK(g, lw_size, 4, 16, 32);
  const lw_type type = {w->dtype, 4, {filters, taps, taps, depthwise ? 1 : channels}};
  const lw_value filter = quantized ? usual_codes(w, type) : constant(w, type);
  const int64_t stride = 1 + one_in(g, 4), padding = one_in(g, 4) ? 0 : taps / 2;
  x = finish_layer(w, convolve(w, x, filter, stride, padding, depthwise ? channels : 1), quantized);
  if (!one_in(g, 4)) return x;
  x = activate(w, permute(w, x, to_channels_first));
  return one_in(g, 2) ? permute(w, x, to_channels_last) : x;
}

static lw_value pointwise(writer *w, lw_value x, lw_size columns) {
  return convolve(w, x, constant(w, (lw_type){w->dtype, 4, {columns, 1, 1, width_of(w, x)}}), 1, 0,
                  1);
}

static lw_value squeeze_and_excite(writer *w, lw_value x) {
  const lw_list axes = one_in(w->g, 12) ? (lw_list){1, {2}} : (lw_list){2, {1, 2}};
  lw_value gate =
      view(w, LW_OP_REDUCE, x, (lw_attrs){.fn = LW_REDUCE_MEAN, .reduce = {.axes = axes}});
  if (!one_in(w->g, 3)) gate = pointwise(w, activate(w, pointwise(w, gate, 2)), width_of(w, x));
  return times(w, x, unary(w, PICK(w->g, lw_unary, LW_UNARY_SIGMOID, LW_UNARY_HARDSIGMOID), gate));
}

// An inverted residual block, whose expansion may be a stem on a channels-first image.
static lw_value mobile_block(writer *w) {
  guess *g = w->g;
  const lw_size images = 1 + one_in(g, 4), height = one_in(g, 2) ? g->symbol : 3 + below(g, 6);
  const lw_size side = 4 + below(g, 6), wide = PICK(g, lw_size, 6, 16, 20, 34);
  const bool is_stem = one_in(g, 4);
  const lw_value input =
      is_stem ? permute(w, source(w, (lw_type){w->dtype, 4, {images, 3, height, side}}),
                        to_channels_last)
              : start(w, (lw_type){w->dtype, 4, {images, height, side, 2 + below(g, 5)}});
  lw_value x = is_stem ? convolve(w, input, constant(w, (lw_type){w->dtype, 4, {wide, 3, 3, 3}}),
                                  1 + below(g, 2), 1, 1)
                       : pointwise(w, input, wide);
  const lw_size taps = PICK(g, lw_size, 3, 3, 5, 7), stride = 1 + one_in(g, 3);
  x = finish_layer(w, x, false);
  x = convolve(w, x, constant(w, (lw_type){w->dtype, 4, {wide, taps, taps, 1}}), stride, taps / 2,
               wide);
  x = finish_layer(w, x, false);
  if (one_in(g, 4)) return x;
  x = pointwise(w, squeeze_and_excite(w, x), width_of(w, input));
  return !is_stem && stride == 1 && one_in(g, 2) ? plus(w, x, input) : x;
}

static lw_value rotate(writer *w, lw_value x) {
  const lw_type type = type_of(w, x);
  const lw_size half = type.dims[3] / 2;
  const lw_type table = {w->dtype, 2, {type.dims[2], type.dims[3]}};
  const lw_value second = unary(w, LW_UNARY_NEG, slice(w, x, 3, half, half));
  const lw_value turned =
      node(w, LW_OP_CONCAT, second, slice(w, x, 3, 0, half), LW_NO_VALUE, (lw_attrs){.axis = 3});
  const lw_value straight = times(w, x, source(w, table));
  return plus(w, straight, times(w, turned, source(w, table)));
}

// Keys or values [1, 2, keys, features], whose two heads may be one that is repeated.
static lw_value heads(writer *w, lw_size keys, lw_size features, bool shared) {
  const lw_value x = source(w, (lw_type){w->dtype, 4, {1, 2 - shared, keys, features}});
  return view(w, LW_OP_BROADCAST, x, (lw_attrs){.shape = {4, {1, 2, keys, features}}});
}

static lw_value mask_scores(writer *w, lw_value scores, lw_size queries, lw_size keys) {
  const lw_size rows = one_in(w->g, 2) ? queries : 1;
  if (one_in(w->g, 3)) return plus(w, scores, source(w, (lw_type){w->dtype, 2, {rows, keys}}));
  const lw_value shown = source(w, (lw_type){LW_BOOL, 2, {rows, keys}});
  const lw_value hidden = cast(w, number(w, one_in(w->g, 4) ? -65504 : -INFINITY), w->dtype);
  if (one_in(w->g, 2)) return node(w, LW_OP_WHERE, shown, scores, hidden, (lw_attrs){0});
  const lw_value zero = cast(w, number(w, 0), w->dtype);
  return plus(w, scores, node(w, LW_OP_WHERE, shown, zero, hidden, (lw_attrs){0}));
}

static lw_value attention(writer *w) {
  const lw_size queries = length(w), features = PICK(w->g, lw_size, 2, 8, 16, 18);
  const lw_size keys = one_in(w->g, 8) ? 70 : length(w);
  const bool shared = one_in(w->g, 2);
  lw_value x = source(w, (lw_type){w->dtype, 4, {1, 2, queries, features}});
  if (one_in(w->g, 3)) x = rotate(w, x);
  if (one_in(w->g, 4)) x = times(w, x, number(w, 0.25));
  const lw_value turned = permute(w, heads(w, keys, features, shared), (lw_list){4, {0, 1, 3, 2}});
  x = node(w, LW_OP_MATMUL, x, turned, LW_NO_VALUE, (lw_attrs){0});
  const lw_binary scaling = PICK(w->g, lw_binary, LW_BINARY_MUL, LW_BINARY_DIV);
  if (!one_in(w->g, 4)) x = binary(w, scaling, x, number(w, 0.7));
  if (!one_in(w->g, 3)) x = mask_scores(w, x, queries, keys);
  if (one_in(w->g, 2)) x = cast(w, x, LW_F32);
  x = cast(w, view(w, LW_OP_SOFTMAX, x, (lw_attrs){0}), w->dtype);
  x = node(w, LW_OP_MATMUL, x, heads(w, keys, features, shared), LW_NO_VALUE, (lw_attrs){0});
  return one_in(w->g, 6) ? slice(w, x, 2, 0, 1) : x;
}

// Suppression among boxes, or pooling over them in the first image.
static lw_value detection(writer *w) {
  const lw_size count = PICK(w->g, lw_size, 1, 5, 150, w->g->symbol);
  const lw_value corners = w->first = source(w, (lw_type){LW_F32, 2, {count, 2}});
  const lw_value sides = source(w, (lw_type){LW_F32, 2, {count, 2}});
  const lw_value ends = plus(w, corners, one_in(w->g, 2) ? unary(w, LW_UNARY_ABS, sides) : sides);
  const lw_attrs across = {.axis = 1};
  // The judge bounds nothing that follows from an uncertain box, such as a sum.
  lw_value boxes = one_in(w->g, 4) ? node(w, LW_OP_CONCAT, corners, ends, LW_NO_VALUE, across)
                                   : source(w, (lw_type){LW_F32, 2, {count, 4}});
  if (one_in(w->g, 3))
    return view(w, LW_OP_SUPPRESS, boxes, (lw_attrs){.threshold = PICK(w->g, double, 0, 0.1, 0.5)});
  const lw_attrs padding = {.fn = LW_PAD_CONSTANT, .pad = {{2, {0, 1}}, {2, {0, 0}}}};
  boxes = view(w, LW_OP_PAD, boxes, padding);
  const lw_size height = 1 + below(w->g, 6), channels = PICK(w->g, lw_size, 6, 18, 66);
  const lw_value x = source(w, (lw_type){w->dtype, 4, {1, height, 5, channels}});
  lw_attrs attrs = {.regions = {.shape = {2, {2, 3}}, .scale = PICK(w->g, double, 0.5, 4, 300)}};
  if (one_in(w->g, 5)) return node(w, LW_OP_ROI_POOL, x, boxes, LW_NO_VALUE, attrs);
  attrs.regions.samples = below(w->g, 4);
  attrs.regions.aligned = one_in(w->g, 2);
  attrs.regions.by_position = one_in(w->g, 6);
  return node(w, LW_OP_ROI_ALIGN, x, boxes, LW_NO_VALUE, attrs);
}

// Self-attention over a padded batch, and a head that may read only some positions.
static lw_value padded_batch(writer *w) {
  const lw_size batch = PICK(w->g, lw_size, 1, 2, 3),
                keys = PICK(w->g, lw_size, 4, 19, w->g->symbol);
  const lw_attrs by_heads = {.shape = {4, {batch, keys, 2, 4}}},
                 rows = {.shape = {3, {batch, keys, 8}}};
  const lw_value real = source(w, (lw_type){LW_BOOL, 2, {batch, keys}});
  lw_value x = w->first = source(w, (lw_type){w->dtype, 3, {batch, keys, 8}}), inputs[4], attended;
  for (int i = 0; i < 3; i++) {
    const lw_value layer = node(w, LW_OP_LINEAR, x, constant(w, (lw_type){w->dtype, 2, {8, 8}}),
                                LW_NO_VALUE, (lw_attrs){0});
    inputs[i] = view(w, LW_OP_RESHAPE, layer, by_heads);
  }
  inputs[3] = view(w, LW_OP_RESHAPE, real, (lw_attrs){.shape = {4, {batch, 1, 1, keys}}});
  if (one_in(w->g, 4))
    inputs[3] = binary(w, LW_BINARY_AND, inputs[3], source(w, (lw_type){LW_BOOL, 2, {keys, keys}}));
  if (one_in(w->g, 2))
    inputs[3] = node(w, LW_OP_WHERE, inputs[3], number(w, 0),
                     number(w, PICK(w->g, double, -INFINITY, -FLT_MAX, -9)), (lw_attrs){0});
  const bool causal = one_in(w->g, 3);
  const lw_attrs attrs = {
      .attention = {.scale = 0.5, .causal = causal, .empty_is_nan = one_in(w->g, 3)}};
  if (!ATTEMPT(w, emit(w->g, LW_OP_ATTENTION, inputs, 4, &attrs, &attended))) return LW_NO_VALUE;
  x = plus(w, x, view(w, LW_OP_RESHAPE, attended, rows));
  if (one_in(w->g, 3)) return plus(w, slice(w, x, 1, 0, 1), slice(w, x, 1, 2, 1));
  const lw_value column = view(w, LW_OP_RESHAPE, real, (lw_attrs){.shape = {3, {batch, keys, 1}}});
  const lw_value filler = cast(w, number(w, 1), w->dtype);
  const bool swaps = one_in(w->g, 8);
  return node(w, LW_OP_WHERE, column, swaps ? filler : x, swaps ? x : filler, (lw_attrs){0});
}

static lw_value part_of(writer *w, lw_value pairs, int32_t part) {
  return slice(w, pairs, type_of(w, pairs).rank - 1, one_in(w->g, 16) ? !part : part, 1);
}

// A Fourier transform of any length, and the parts of its result apart or together again.
static lw_value spectrum(writer *w) {
  const int32_t kind = below(w->g, 3);
  const lw_size points = one_in(w->g, 16) ? PICK(w->g, lw_size, 2048, 2053, 2310)
                                          : PICK(w->g, lw_size, 1 + below(w->g, 140), w->g->symbol);
  const lw_attrs attrs = {
      .fn = kind, .axis = below(w->g, 2), .fft = {points, below(w->g, 3), one_in(w->g, 2)}};
  lw_type type = {LW_F32, kind == LW_FFT_REAL ? 2 : 3, {length(w), length(w), 2}};
  if (points < 200 && one_in(w->g, 3)) type.dims[!attrs.axis] = 17 + below(w->g, 4);
  if (!one_in(w->g, 4)) type.dims[attrs.axis] = points;
  lw_value x = w->first = source(w, type), window = LW_NO_VALUE;
  if (kind != LW_FFT_COMPLEX && one_in(w->g, 2)) window = source(w, (lw_type){LW_F32, 1, {points}});
  x = node(w, LW_OP_FFT, x, window, LW_NO_VALUE, attrs);
  if (kind == LW_FFT_HERMITIAN || one_in(w->g, 3)) return x;
  lw_value parts[] = {part_of(w, x, 0), part_of(w, x, 1)};
  if (one_in(w->g, 3))
    return binary(w, PICK(w->g, lw_binary, LW_BINARY_HYPOT, LW_BINARY_ATAN2), parts[0], parts[1]);
  for (int i = 0, turns = one_in(w->g, 2); i < 2 && turns; i++)
    parts[i] = permute(w, parts[i], (lw_list){3, {1, 0, 2}});
  if (one_in(w->g, 2)) parts[1] = unary(w, LW_UNARY_NEG, parts[1]);
  return node(w, LW_OP_CONCAT, parts[0], parts[1], LW_NO_VALUE, (lw_attrs){.axis = 2});
}

static lw_value square_matrices(writer *w) {
  const lw_size batch = length(w), size = length(w), sides = below(w->g, 4);
  const lw_op op = PICK(w->g, lw_op, LW_OP_SOLVE, LW_OP_SOLVE, LW_OP_DETERMINANT, LW_OP_CHOLESKY);
  lw_attrs attrs = {.fn = op == LW_OP_SOLVE ? below(w->g, 5) : 0};
  attrs.log = op == LW_OP_DETERMINANT && one_in(w->g, 2);
  w->first = source(w, (lw_type){w->dtype, 3, {batch, size, size}});
  const lw_value b =
      op == LW_OP_SOLVE ? source(w, (lw_type){w->dtype, 3, {batch, size, sides}}) : LW_NO_VALUE;
  const lw_value first = node(w, op, w->first, b, LW_NO_VALUE, attrs);
  return w->status == LW_OK && !one_in(w->g, 4) ? first + 1 : first;
}

// A product of bare int8 values under constant scales, as torchao writes it.
static lw_value int8_product(writer *w) {
  const lw_size rows = PICK(w->g, lw_size, 1, 3, 9), depth = width(w), n = width(w);
  const bool by_row = one_in(w->g, 2);
  const lw_attrs attrs = {
      .dtype = LW_I8,
      .quantize = {.block = {2, {by_row}}, .min = INT8_MIN, .max = INT8_MAX, .levels = 1}};
  const lw_value scale = constant(w, (lw_type){w->dtype, 2, {by_row ? rows : 1, 1}});
  const lw_value zero =
      one_in(w->g, 2) ? constant(w, (lw_type){LW_I8, 2, {by_row ? rows : 1, 1}}) : LW_NO_VALUE;
  w->first = source(w, (lw_type){w->dtype, 2, {rows, depth}});
  const lw_value a = cast(w, node(w, LW_OP_QUANTIZE, w->first, scale, zero, attrs), LW_I32);
  const lw_value b = cast(w, constant(w, (lw_type){LW_I8, 2, {depth, n}}), LW_I32);
  return cast(w, node(w, LW_OP_MATMUL, a, b, LW_NO_VALUE, (lw_attrs){0}), w->dtype);
}

static lw_value counted(writer *w, lw_size count) {
  lw_value value;
  return ATTEMPT(w, emit(w->g, LW_OP_IOTA, NULL, 0, &(lw_attrs){.size = count}, &value))
             ? value
             : LW_NO_VALUE;
}

// A state of zeros with new rows, which cache_write or else index_put gives it.
static lw_value written_cache(writer *w, lw_type type, lw_value positions, lw_size batch,
                              bool puts) {
  lw_value state = LW_NO_VALUE;
  if (ATTEMPT(w, add_constant(w->g, &type, true, &state)))
    w->status = lw_graph_add_state(w->g->graph, "cache", state, &state, NULL);
  const lw_size count = type_of(w, positions).dims[0];
  const lw_value rows =
      source(w, (lw_type){w->dtype, 4, {batch, count, type.dims[1], type.dims[3]}});
  const lw_value cache =
      puts ? node(w, LW_OP_INDEX_PUT, state, permute(w, rows, (lw_list){4, {0, 2, 1, 3}}),
                  positions, (lw_attrs){.axis = 2})
           : node(w, LW_OP_CACHE_WRITE, state, rows, positions, (lw_attrs){0});
  return ATTEMPT(w, lw_graph_update_state(w->g->graph, state, cache, NULL)) ? cache : LW_NO_VALUE;
}

// A decoder's attention: over caches that it writes, in either form, or over given ones.
static lw_value cached_attention(writer *w) {
  guess *g = w->g;
  const lw_size batch = 1 + one_in(g, 4), count = PICK(g, lw_size, 1, 2, 9, g->symbol);
  const lw_size slots = PICK(g, lw_size, 12, 40), heads = PICK(g, lw_size, 2, 2, 6);
  const lw_type type = {w->dtype, 4, {batch, 1 + one_in(g, 2), slots, PICK(g, lw_size, 2, 8, 33)}};
  const bool given = one_in(g, 3), puts = !given && one_in(g, 3);
  lw_value inputs[6], attended;
  inputs[0] = w->first = source(w, (lw_type){w->dtype, 4, {batch, count, heads, type.dims[3]}});
  inputs[3] = counted(w, count);
  if (given) inputs[3] = plus(w, inputs[3], cast(w, number(w, 3), LW_I64));
  for (int i = 1; i <= 2; i++)
    inputs[i] = given ? source(w, type) : written_cache(w, type, inputs[3], batch, puts);
  lw_attrs attrs = {.attention.scale = 0.5};
  if (puts) {
    for (int i = 1; i <= 2; i++) inputs[i] = permute(w, inputs[i], (lw_list){4, {0, 2, 1, 3}});
    const lw_value column = view(w, LW_OP_RESHAPE, inputs[3], (lw_attrs){.shape = {2, {count, 1}}});
    inputs[3] = binary(w, one_in(g, 6) ? LW_BINARY_LT : LW_BINARY_LE, counted(w, slots), column);
    return ATTEMPT(w, emit(g, LW_OP_ATTENTION, inputs, 4, &attrs, &attended)) ? attended
                                                                              : LW_NO_VALUE;
  }
  const lw_type mask = {
      one_in(g, 2) ? LW_BOOL : w->dtype, 4, {1, one_in(g, 2) ? heads : 1, 1, slots}};
  inputs[4] = one_in(g, 2) ? source(w, mask) : LW_NO_VALUE;
  inputs[5] = one_in(g, 4) ? source(w, (lw_type){LW_F32, 1, {heads}}) : LW_NO_VALUE;
  attrs.attention.window = PICK(g, int64_t, 0, 0, 1, 5);
  attrs.attention.relative = one_in(g, 3);
  attrs.attention.softcap = one_in(g, 4) ? 2 : 0;
  if (!ATTEMPT(w, emit(g, LW_OP_CACHE_ATTENTION, inputs, 6, &attrs, &attended))) return LW_NO_VALUE;
  return one_in(g, 6) ? slice(w, attended, 1, 0, 1) : attended;
}

static lw_value sampled(writer *w, lw_size batch, lw_size channels, lw_type points) {
  lw_type image = {w->dtype, points.rank, {batch, length(w), 1 + below(w->g, 7), 3}};
  image.dims[image.rank - 1] = channels;
  const lw_attrs attrs = {.fn = below(w->g, 3),
                          .grid = {below(w->g, 3), one_in(w->g, 2), one_in(w->g, 6)}};
  const lw_value x = w->first = source(w, image);
  return node(w, LW_OP_GRID_SAMPLE, x, source(w, points), LW_NO_VALUE, attrs);
}

// grid_sample alone, or as deformable attention has it.
static lw_value sampling(writer *w) {
  const lw_size batch = 1 + below(w->g, 2), channels = PICK(w->g, lw_size, 1, 3, 8, 19),
                queries = length(w);
  if (one_in(w->g, 3))
    return sampled(w, batch, channels, (lw_type){w->dtype, 5, {batch, queries, 2, 3, 3}});
  const lw_type points = {w->dtype, 4, {batch, queries, 3, 2}};
  if (one_in(w->g, 2)) return sampled(w, batch, channels, points);
  lw_value levels[2];
  for (int i = 0; i < 2; i++)
    levels[i] = permute(w, sampled(w, batch, channels, points), (lw_list){4, {0, 3, 1, 2}});
  const lw_value x =
      node(w, LW_OP_CONCAT, levels[0], levels[1], LW_NO_VALUE, (lw_attrs){.axis = 3});
  const lw_value weights =
      source(w, (lw_type){w->dtype, 4, {batch, one_in(w->g, 8) ? channels : 1, queries, 6}});
  return view(w, LW_OP_REDUCE, times(w, x, weights),
              (lw_attrs){.fn = LW_REDUCE_SUM, .reduce.axes = {1, {3}}});
}

static lw_value deformable_conv(writer *w) {
  const int64_t groups = 1 + below(w->g, 2), taps = 4 * (1 + below(w->g, 3)), padding[] = {1, 0};
  const lw_size rows = length(w);
  const lw_value inputs[] = {w->first = source(w, (lw_type){w->dtype, 4, {2, 6, rows, 4}}),
                             constant(w, (lw_type){w->dtype, 4, {4, 6 / groups, 2, 2}}),
                             source(w, (lw_type){w->dtype, 4, {2, 2 * taps, rows, 3}}), LW_NO_VALUE,
                             source(w, (lw_type){w->dtype, 4, {2, taps, rows, 3}})};
  const lw_attr attrs[] = {{.name = "groups", .ints = &groups, .count = 1},
                           {.name = "before", .ints = padding, .count = 2}};
  lw_value y;
  return ATTEMPT(w, lw_graph_add_node(w->g->graph, "deform_conv", "node", inputs,
                                      one_in(w->g, 2) ? 3 : 5, attrs, 2, &y, 1, NULL))
             ? y
             : LW_NO_VALUE;
}

static lw_value resizing(writer *w) {
  const lw_dtype dtype = one_in(w->g, 2) ? LW_U8 : w->dtype;
  const lw_type image = {
      dtype,
      4,
      {1 + one_in(w->g, 4), length(w), 1 + below(w->g, 24), PICK(w->g, lw_size, 1, 3, 4, 17)}};
  const lw_attrs attrs = {.fn = below(w->g, 4),
                          .resample = {{2, {1 + below(w->g, 20), length(w)}},
                                       .align_corners = one_in(w->g, 4),
                                       .antialias = one_in(w->g, 2)}};
  return view(w, LW_OP_RESAMPLE, w->first = source(w, image), attrs);
}

static lw_value bags(writer *w) {
  const lw_dtype whole = one_in(w->g, 2) ? LW_I32 : LW_I64;
  const lw_size count = PICK(w->g, lw_size, 6, 20, w->g->symbol);
  const lw_attrs attrs = {.fn = below(w->g, 3), .bag = {below(w->g, 3) - 1, one_in(w->g, 4)}};
  const lw_value inputs[] = {w->first = source(w, (lw_type){w->dtype, 2, {3, width(w)}}),
                             source(w, (lw_type){whole, 1, {count}}),
                             source(w, (lw_type){whole, 1, {4}}),
                             source(w, (lw_type){w->dtype, 1, {count}})};
  lw_value y;
  return ATTEMPT(
             w, emit(w->g, LW_OP_EMBEDDING_BAG, inputs, attrs.fn == LW_BAG_SUM ? 4 : 3, &attrs, &y))
             ? y
             : LW_NO_VALUE;
}

// An op whose permutations no neighbour cancels.
static lw_value channels_first(writer *w) {
  const lw_type image = {w->dtype, 4, {1 + below(w->g, 2), 3, length(w), 26 + below(w->g, 80)}};
  lw_value y = permute(w, w->first = source(w, image), (lw_list){4, {0, 2, 3, 1}});
  const int64_t stride = 1 + below(w->g, 2), edge = below(w->g, 2);
  const lw_attrs pool = {.fn = PICK(w->g, int32_t, LW_POOL_MAX, LW_POOL_AVERAGE),
                         .window = {.window = {2, {1, 2 + below(w->g, 2)}},
                                    .stride = {2, {1, stride}},
                                    .dilation = {2, {1, 1}},
                                    .before = {2, {0, edge}},
                                    .after = {2, {0, edge}},
                                    .count_padding = one_in(w->g, 2)}};
  const lw_attrs nearest = {.fn = LW_RESAMPLE_NEAREST, .resample.shape = {2, {5, 40}}};
  const int32_t kind = below(w->g, 4);
  if (kind == 0) y = view(w, LW_OP_POOL, y, pool);
  if (kind == 1) y = view(w, LW_OP_RESAMPLE, y, nearest);
  if (kind == 2) y = view(w, LW_OP_SOFTMAX, y, (lw_attrs){.log = one_in(w->g, 2)});
  if (kind == 3)
    y = node(w, LW_OP_GRID_SAMPLE, y, source(w, (lw_type){w->dtype, 4, {image.dims[0], 3, 23, 2}}),
             LW_NO_VALUE, (lw_attrs){.fn = below(w->g, 3)});
  return permute(w, y, (lw_list){4, {0, 3, 1, 2}});
}

static lw_value vision_or_bags(writer *w) {
  static lw_value (*const kinds[])(writer *) = {sampling,       sampling,      deformable_conv,
                                                resizing,       resizing,      bags,
                                                channels_first, channels_first};
  return kinds[below(w->g, LW_COUNT_OF(kinds))](w);
}

lw_status guess_idiom(guess *g, size_t which, lw_value *first, lw_value *result) {
  static lw_value (*const idioms[])(writer *) = {vision_or_bags,
                                                 norm,
                                                 norm,
                                                 activation,
                                                 attention,
                                                 attention,
                                                 embedding,
                                                 conv_layer,
                                                 conv_layer,
                                                 mobile_block,
                                                 wide_conv_layer,
                                                 linear_layer,
                                                 linear_layer,
                                                 linear_layer,
                                                 linear_layer,
                                                 linear_layer,
                                                 padded_batch,
                                                 experts,
                                                 detection,
                                                 spectrum,
                                                 square_matrices,
                                                 int8_product,
                                                 cached_attention};
  writer w = {g, LW_OK, PICK(g, lw_dtype, LW_F32, LW_F32, LW_F16, LW_BF16), LW_NO_VALUE};
  *result = idioms[which % LW_COUNT_OF(idioms)](&w);
  *first = w.first;
  return w.status;
}
