// The kernels that should run at the speed of memory, each against memcpy of as many bytes.
#include "benchmarks/kernels/bench.h"

static const bench_work streaming = {.ceiling = BENCH_MEMCPY};
static const lw_size shapes[][2] = {{4096, 1024}, {197, 768}, {1, 576}};

static lw_value unary(lw_unary fn, lw_value x) {
  return BENCH_NODE(LW_OP_UNARY, (lw_attrs){.fn = fn}, x);
}
static lw_value binary(lw_binary fn, lw_value a, lw_value b) {
  return BENCH_NODE(LW_OP_BINARY, (lw_attrs){.fn = fn}, a, b);
}

// Each of these builds on an input of `dims`.
typedef lw_value builder(lw_dtype dtype, const lw_size *dims, lw_value x);

static lw_value layer_norm(lw_dtype dtype, const lw_size *dims, lw_value x) {
  const lw_value weight = BENCH_INPUT(dtype, dims[1]), bias = BENCH_INPUT(dtype, dims[1]);
  return BENCH_NODE(LW_OP_NORM, ((lw_attrs){.fn = LW_NORM_LAYER, .epsilon = 1e-5}), x, weight,
                    bias);
}

static lw_value rms_norm(lw_dtype dtype, const lw_size *dims, lw_value x) {
  return BENCH_NODE(LW_OP_NORM, ((lw_attrs){.fn = LW_NORM_RMS, .epsilon = 1e-5}), x,
                    BENCH_INPUT(dtype, dims[1]));
}

static lw_value add(lw_dtype dtype, const lw_size *dims, lw_value x) {
  return binary(LW_BINARY_ADD, x, bench_input(dtype, 2, dims));
}
static lw_value add_layer_norm(lw_dtype dtype, const lw_size *dims, lw_value x) {
  return layer_norm(dtype, dims, add(dtype, dims, x));
}
static lw_value scale_columns(lw_dtype dtype, const lw_size *dims, lw_value x) {
  return binary(LW_BINARY_MUL, x, BENCH_INPUT(dtype, dims[1]));
}
static lw_value power(lw_dtype dtype, const lw_size *dims, lw_value x) {
  return binary(LW_BINARY_POW, unary(LW_UNARY_ABS, x), BENCH_INPUT(dtype, dims[1]));
}
static lw_value gated_silu(lw_dtype dtype, const lw_size *dims, lw_value x) {
  return binary(LW_BINARY_MUL, unary(LW_UNARY_SILU, x), bench_input(dtype, 2, dims));
}

static lw_value rope(lw_dtype dtype, const lw_size *dims, lw_value x) {
  const lw_value heads =
      BENCH_NODE(LW_OP_RESHAPE, ((lw_attrs){.shape = {3, {dims[0], dims[1] / 64, 64}}}), x);
  const lw_value cosines = BENCH_INPUT(dtype, dims[0], 1, 64),
                 sines = BENCH_INPUT(dtype, dims[0], 1, 64);
  return BENCH_NODE(LW_OP_ROPE, (lw_attrs){0}, heads, cosines, sines);
}

BENCH_SUITE(rows) {
  static const struct {
    const char *name;
    builder *build; // or one node of this op
    lw_op op;
    lw_attrs attrs;
  } kinds[] = {
      {"layer_norm", .build = layer_norm},
      {"rms_norm", .build = rms_norm},
      {"add_layer_norm", .build = add_layer_norm},
      {"rope", .build = rope},
      {"add", .build = add},
      {"scale_columns", .build = scale_columns},
      {"power", .build = power},
      {"gated_silu", .build = gated_silu},
      {"softmax", NULL, LW_OP_SOFTMAX, {0}},
      {"gelu", NULL, LW_OP_UNARY, {.fn = LW_UNARY_GELU}},
      {"gelu_tanh", NULL, LW_OP_UNARY, {.fn = LW_UNARY_GELU_TANH}},
      {"sigmoid", NULL, LW_OP_UNARY, {.fn = LW_UNARY_SIGMOID}},
      {"tanh", NULL, LW_OP_UNARY, {.fn = LW_UNARY_TANH}},
      {"hardswish", NULL, LW_OP_UNARY, {.fn = LW_UNARY_HARDSWISH}},
      {"cast", NULL, LW_OP_CAST, {0}},
      {"mean_of_rows", NULL, LW_OP_REDUCE, {.fn = LW_REDUCE_MEAN, .reduce.axes = {1, {1}}}},
      {"mean_of_columns", NULL, LW_OP_REDUCE, {.fn = LW_REDUCE_MEAN, .reduce.axes = {1, {0}}}},
      {"transpose", NULL, LW_OP_PERMUTE, {.order = {2, {1, 0}}}},
  };
  for (size_t kind = 0; kind < LW_COUNT_OF(kinds); kind++) {
    for (size_t i = 0; i < 3 * LW_COUNT_OF(shapes); i++) {
      const lw_size *dims = shapes[i / 3];
      const lw_dtype dtype = i % 3;
      if (!bench_case("%s/%s/%dx%d", kinds[kind].name, lw_dtype_name(dtype), (int)dims[0],
                      (int)dims[1]))
        continue;
      const lw_value x = bench_input(dtype, 2, dims);
      lw_attrs attrs = kinds[kind].attrs;
      attrs.dtype = dtype == LW_F32 ? LW_BF16 : LW_F32;
      bench_time_graph(kinds[kind].build ? kinds[kind].build(dtype, dims, x)
                                         : BENCH_NODE(kinds[kind].op, attrs, x),
                       streaming);
    }
  }
}

BENCH_SUITE(image) {
  static const struct {
    const char *name;
    lw_op op;
    lw_attrs attrs;
  } kinds[] = {
      {"max_pool",
       LW_OP_POOL,
       {.fn = LW_POOL_MAX,
        .window = {.window = {2, {3, 3}},
                   .stride = {2, {2, 2}},
                   .before = {2, {1, 1}},
                   .after = {2, {1, 1}}}}},
      {"average_pool",
       LW_OP_POOL,
       {.fn = LW_POOL_AVERAGE, .window = {.window = {2, {2, 2}}, .stride = {2, {2, 2}}}}},
      {"mean", LW_OP_REDUCE, {.fn = LW_REDUCE_MEAN, .reduce.axes = {2, {1, 2}}}},
      {"bilinear", LW_OP_RESAMPLE, {.fn = LW_RESAMPLE_LINEAR, .resample.shape = {2, {160, 160}}}},
      {"channels_first", LW_OP_PERMUTE, {.order = {4, {0, 3, 1, 2}}}},
  };
  static const lw_size channels[] = {64, 24, 3};
  for (size_t kind = 0; kind < LW_COUNT_OF(kinds); kind++) {
    for (size_t i = 0; i < 2 * LW_COUNT_OF(channels); i++) {
      const lw_dtype dtype = i % 2;
      if (!bench_case("%s/%s/112x112x%d", kinds[kind].name, lw_dtype_name(dtype),
                      (int)channels[i / 2]))
        continue;
      bench_time_graph(BENCH_NODE(kinds[kind].op, kinds[kind].attrs,
                                  BENCH_INPUT(dtype, 1, 112, 112, channels[i / 2])),
                       streaming);
    }
  }
}
