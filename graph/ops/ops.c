// The op table. Every name in it is public and stored, so one may be added but never changed.
#include "graph/ops/infer.h"

#define FUNCTION(enumerator, name, dtypes) [enumerator] = {name, dtypes},
#define FUNCTIONS(list) ((const lw_function[]){list(FUNCTION){0}})

#define ATTRS(...) ((const lw_attr_spec[]){__VA_ARGS__, {0}})
#define REQUIRED(name, kind, field) {name, LW_ATTR_##kind, offsetof(lw_attrs, field), 0, true, 0}
#define OPTIONAL(name, kind, field, preset)                                                        \
  {name, LW_ATTR_##kind, offsetof(lw_attrs, field), 0, false, preset}
#define LIST(name, kind, field, required)                                                          \
  {name,                                                                                           \
   LW_ATTR_##kind,                                                                                 \
   offsetof(lw_attrs, field),                                                                      \
   LW_COUNT_OF(((lw_attrs *)0)->field.at),                                                         \
   required,                                                                                       \
   0}

#define FN REQUIRED("fn", FN, fn)
#define AXIS REQUIRED("axis", AXIS, axis)
#define DTYPE REQUIRED("dtype", DTYPE, dtype)
#define SHAPE LIST("shape", SIZE, shape, true)
#define WRAP OPTIONAL("wrap", FLAG, index.wrap, 0)
#define PUT OPTIONAL("fn", FN, fn, LW_PUT_REPLACE)
#define SLIDING                                                                                    \
  LIST("stride", INT, window.stride, false), LIST("dilation", INT, window.dilation, false),        \
      LIST("before", INT, window.before, false), LIST("after", INT, window.after, false)
#define BLOCK LIST("block", INT, quantize.block, false)
#define CODE_RANGE REQUIRED("min", INT, quantize.min), REQUIRED("max", INT, quantize.max)
#define LEVELS OPTIONAL("levels", REAL, quantize.levels, 1)

const lw_op_spec lw_ops[LW_OP_COUNT] = {
    [LW_OP_IDENTITY] = {"identity", 1, .dtypes = LW_PLAIN, .inference = lw_infer_identity},
    [LW_OP_RESHAPE] = {"reshape", 1, .dtypes = LW_PLAIN, .inference = lw_infer_reshape,
                       .attrs = ATTRS(SHAPE)},
    [LW_OP_PERMUTE] = {"permute", 1, .dtypes = LW_PLAIN, .inference = lw_infer_permute,
                       .attrs = ATTRS(LIST("order", INT, order, true))},
    [LW_OP_SLICE] = {"slice", 1, .dtypes = LW_PLAIN, .inference = lw_infer_slice,
                     .attrs = ATTRS(AXIS, REQUIRED("start", SIZE, slice.start),
                                    REQUIRED("length", SIZE, slice.length),
                                    OPTIONAL("step", INT, slice.step, 1))},
    [LW_OP_BROADCAST] = {"broadcast", 1, .dtypes = LW_PLAIN, .inference = lw_infer_broadcast,
                         .attrs = ATTRS(SHAPE)},
    [LW_OP_RESTRIDE] = {"restride", 1, .dtypes = LW_PLAIN, .inference = lw_infer_restride,
                        .attrs = ATTRS(LIST("shape", SIZE, restride.shape, true),
                                       LIST("strides", SIZE, restride.strides, true),
                                       OPTIONAL("offset", SIZE, restride.offset, 0))},
    [LW_OP_BITCAST] = {"bitcast", 1, .dtypes = LW_PLAIN, .inference = lw_infer_bitcast,
                       .attrs = ATTRS(DTYPE)},

    [LW_OP_CAST] = {"cast", 1, .dtypes = LW_PLAIN, .inference = lw_infer_cast,
                    .attrs = ATTRS(DTYPE)},
    [LW_OP_UNARY] = {"unary", 1, .functions = FUNCTIONS(LW_UNARY_FUNCTIONS),
                     .inference = lw_infer_unary,
                     .attrs = ATTRS(FN, OPTIONAL("alpha", REAL, unary.alpha, 0),
                                    OPTIONAL("beta", REAL, unary.beta, 0))},
    [LW_OP_BINARY] = {"binary", 2, .functions = FUNCTIONS(LW_BINARY_FUNCTIONS),
                      .inference = lw_infer_binary, .attrs = ATTRS(FN)},
    [LW_OP_WHERE] = {"where", 3, .dtypes = 1 << LW_BOOL, .inference = lw_infer_where},
    [LW_OP_AFFINE] = {"affine", 3, .dtypes = LW_FLOATS, .inference = lw_infer_affine},

    [LW_OP_REDUCE] = {"reduce", 1, .functions = FUNCTIONS(LW_REDUCE_FUNCTIONS),
                      .inference = lw_infer_reduce,
                      .attrs = ATTRS(FN, LIST("axes", INT, reduce.axes, true),
                                     OPTIONAL("correction", REAL, reduce.correction, 0))},
    [LW_OP_SCAN] = {"scan", 1, .functions = FUNCTIONS(LW_REDUCE_FUNCTIONS),
                    .inference = lw_infer_scan, .attrs = ATTRS(FN, AXIS)},
    [LW_OP_SORT] = {"sort", 1, .dtypes = LW_PLAIN, .inference = lw_infer_sort,
                    .attrs = ATTRS(AXIS, REQUIRED("count", SIZE, sort.count),
                                   OPTIONAL("descending", FLAG, sort.descending, 0))},
    [LW_OP_SOFTMAX] = {"softmax", 1, .dtypes = LW_FLOATS, .inference = lw_infer_softmax,
                       .attrs = ATTRS(OPTIONAL("log", FLAG, log, 0))},
    [LW_OP_NORM] = {"norm", 1, 2, .functions = FUNCTIONS(LW_NORM_FUNCTIONS),
                    .inference = lw_infer_norm,
                    .attrs = ATTRS(FN, REQUIRED("epsilon", REAL, epsilon))},

    [LW_OP_LINEAR] = {"linear", 2, 1, .dtypes = LW_NUMBERS, .inference = lw_infer_linear},
    [LW_OP_MATMUL] = {"matmul", 2, .dtypes = LW_NUMBERS, .inference = lw_infer_matmul},
    [LW_OP_CONV] = {"conv", 2, 1, .dtypes = LW_NUMBERS, .inference = lw_infer_conv,
                    .attrs = ATTRS(SLIDING, OPTIONAL("groups", INT, window.groups, 1),
                                   OPTIONAL("transposed", FLAG, window.transposed, 0))},
    [LW_OP_POOL] = {"pool", 1, .functions = FUNCTIONS(LW_POOL_FUNCTIONS),
                    .inference = lw_infer_pool,
                    .attrs = ATTRS(FN, LIST("window", INT, window.window, true), SLIDING,
                                   OPTIONAL("ceil", FLAG, window.ceil, 0),
                                   OPTIONAL("count_padding", FLAG, window.count_padding, 0),
                                   OPTIONAL("divisor", INT, window.divisor, 0))},
    [LW_OP_ADAPTIVE_POOL] = {"adaptive_pool", 1, .functions = FUNCTIONS(LW_POOL_FUNCTIONS),
                             .inference = lw_infer_adaptive_pool, .attrs = ATTRS(FN, SHAPE)},
    [LW_OP_RESAMPLE] = {"resample", 1, .functions = FUNCTIONS(LW_RESAMPLE_FUNCTIONS),
                        .inference = lw_infer_resample,
                        .attrs = ATTRS(FN, LIST("shape", SIZE, resample.shape, true),
                                       LIST("scales", REAL, resample.scales, false),
                                       OPTIONAL("align_corners", FLAG, resample.align_corners, 0),
                                       OPTIONAL("antialias", FLAG, resample.antialias, 0),
                                       OPTIONAL("snap_up_to", INT, resample.snap_up_to, 0))},
    [LW_OP_ATTENTION] = {"attention", 3, 1, .dtypes = LW_FLOATS, .inference = lw_infer_attention,
                         .attrs = ATTRS(REQUIRED("scale", REAL, attention.scale),
                                        OPTIONAL("causal", FLAG, attention.causal, 0),
                                        OPTIONAL("empty_is_nan", FLAG, attention.empty_is_nan, 0))},
    [LW_OP_ROPE] = {"rope", 3, .dtypes = LW_FLOATS, .inference = lw_infer_rope},

    [LW_OP_CONCAT] = {"concat", 1, .variadic = true, .dtypes = LW_PLAIN,
                      .inference = lw_infer_concat, .attrs = ATTRS(AXIS)},
    [LW_OP_PAD] = {"pad", 1, 1, .functions = FUNCTIONS(LW_PAD_FUNCTIONS), .inference = lw_infer_pad,
                   .attrs = ATTRS(FN, LIST("before", SIZE, pad.before, true),
                                  LIST("after", SIZE, pad.after, true))},
    [LW_OP_INDEX] = {"index", 2, .variadic = true, .dtypes = LW_PLAIN, .inference = lw_infer_index,
                     .attrs = ATTRS(AXIS, WRAP)},
    [LW_OP_INDEX_PUT] = {"index_put", 3, .variadic = true, .functions = FUNCTIONS(LW_PUT_FUNCTIONS),
                         .inference = lw_infer_index_put, .attrs = ATTRS(AXIS, WRAP, PUT)},
    [LW_OP_GATHER] = {"gather", 2, .dtypes = LW_PLAIN, .inference = lw_infer_gather,
                      .attrs = ATTRS(AXIS)},
    [LW_OP_SCATTER] = {"scatter", 3, .functions = FUNCTIONS(LW_PUT_FUNCTIONS),
                       .inference = lw_infer_scatter,
                       .attrs =
                           ATTRS(AXIS, PUT, OPTIONAL("exclude_self", FLAG, index.exclude_self, 0))},

    [LW_OP_IOTA] = {"iota", 0, .inference = lw_infer_iota,
                    .attrs = ATTRS(REQUIRED("size", SIZE, size))},
    [LW_OP_SIZE] = {"size", 0, .inference = lw_infer_size,
                    .attrs = ATTRS(REQUIRED("size", SIZE, size))},

    [LW_OP_QUANTIZE] = {"quantize", 2, 1, .dtypes = LW_FLOATS, .inference = lw_infer_quantize,
                        .attrs = ATTRS(DTYPE, BLOCK, CODE_RANGE, LEVELS,
                                       OPTIONAL("ties_away", FLAG, quantize.ties_away, 0))},
    [LW_OP_DEQUANTIZE] = {"dequantize", 2, 1, .dtypes = LW_CODES, .inference = lw_infer_dequantize,
                          .attrs = ATTRS(DTYPE, BLOCK, LEVELS)},
    [LW_OP_CHOOSE_SCALE] = {"choose_scale", 1, .functions = FUNCTIONS(LW_SCALE_FUNCTIONS),
                            .inference = lw_infer_choose_scale,
                            .attrs = ATTRS(FN, DTYPE, BLOCK, CODE_RANGE,
                                           OPTIONAL("epsilon", REAL, quantize.epsilon, 0))},

    [LW_OP_ASSERT] = {"assert", 1, .dtypes = 1 << LW_BOOL, .inference = lw_infer_assert},
};
