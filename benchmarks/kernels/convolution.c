// Convolutions with a bias and a clamp. The rate counts the direct method's operations, so
// Winograd's can pass the ceiling.
#include <math.h>
#include <stdio.h>
#include <xnnpack.h>

#include "benchmarks/kernels/bench.h"
#include "simd/conv/conv.h"

typedef struct shape {
  size_t side, channels, columns, groups, taps, stride;
} shape;

typedef struct layer {
  lw_convolution conv;
  const lw_conv_method *method;
  void *scratch;
} layer;

static void run_ours(void *user) {
  const layer *l = user;
  l->method->run(&l->conv, l->scratch);
}

static void time_ours(layer *l, const lw_conv_method *method, bench_work work) {
  l->method = method;
  l->scratch = bench_bytes(method->scratch_bytes(&l->conv));
  char variant[32];
  snprintf(variant, sizeof variant, "%s%s", bench_tier_name(l->conv.cpu),
           strncmp(method->name, "winograd", 8) == 0 ? " winograd" : "");
  bench_time_named(variant, l->conv.cpu, work, run_ours, l);
}

static void run_xnnpack(void *user) { xnn_run_operator(user, bench_pool()); }

static void time_xnnpack(const shape *s, const lw_convolution *conv, bench_work work) {
  const uint32_t pad = (uint32_t)conv->axes[2].before;
  xnn_operator_t op;
  size_t bytes = 0, alignment, height, width;
  if (xnn_create_convolution2d_nhwc_f32(
          pad, pad, pad, pad, s->taps, s->taps, s->stride, s->stride, 1, 1, s->groups,
          s->channels / s->groups, s->columns / s->groups, s->channels, s->columns,
          conv->weights.data, conv->epilogue.bias.data, 0, INFINITY, 0, NULL, NULL, &op) ||
      xnn_reshape_convolution2d_nhwc_f32(op, 1, s->side, s->side, &bytes, &alignment, &height,
                                         &width, bench_pool()) ||
      xnn_setup_convolution2d_nhwc_f32(op, bench_bytes(bytes), conv->input, conv->epilogue.output))
    bench_fail("XNNPACK refused a convolution");
  bench_time(NULL, work, run_xnnpack, op);
  xnn_delete_operator(op);
}

// Random weights need no packing, but only room for the widest panels.
static lw_convolution convolution_of(lw_dtype dtype, const shape *s, size_t matrices) {
  const ptrdiff_t pad = s->taps > s->stride ? s->taps / 2 : 0, side = s->side;
  const ptrdiff_t output = (side + 2 * pad - s->taps) / s->stride + 1;
  const size_t depth = s->taps * s->taps * s->channels / s->groups, columns = s->columns / matrices;
  return (lw_convolution){
      .pool = bench_pool(),
      .input = bench_floats(dtype, side * side * s->channels),
      .images = 1,
      .channels = s->channels,
      .groups = s->groups,
      .axes = {{1, 1, 1, 1, 1, 0, 0},
               {side, output, s->taps, s->stride, 1, pad, side * s->channels},
               {side, output, s->taps, s->stride, 1, pad, s->channels}},
      .dtype = dtype,
      .weights = {.data = bench_floats(dtype, matrices * lw_round_up(columns, 64) * depth),
                  dtype,
                  columns,
                  depth},
      .epilogue = {.bias = {bench_floats(dtype, s->columns), dtype, false},
                   .activation = {LW_UNARY_CLAMP, 0, INFINITY},
                   .output = bench_floats(dtype, output * output * s->columns),
                   .dtype = dtype}};
}

static void use_kernel(lw_convolution *conv, const lw_cpu *cpu, const lw_gemm_kernel *kernel) {
  const lw_weights old = conv->weights;
  conv->cpu = cpu;
  conv->weights = lw_lay_out_weights(kernel, &conv->quant, &old.quant, old.dtype, old.n, old.k);
  conv->weights.data = old.data;
}

static void time_layer(lw_dtype dtype, const shape *s) {
  if (!bench_case("%s/k%zus%zug%zu/%zux%zux%zu", lw_dtype_name(dtype), s->taps, s->stride,
                  s->groups, s->side, s->channels, s->columns))
    return;
  const bool depthwise =
      lw_suits_depthwise(s->groups, s->channels / s->groups, s->columns / s->groups);
  layer l = {.conv = convolution_of(dtype, s, depthwise ? 1 : s->groups)};
  const size_t outputs = l.conv.axes[1].output * l.conv.axes[2].output * s->columns;
  bench_work work = {2.0 * (double)(outputs * l.conv.weights.k),
                     (double)lw_dtype_bytes(dtype, s->side * s->side * s->channels + outputs),
                     BENCH_FP32};
  const size_t rows = depthwise ? 1 : outputs / s->columns, n = l.conv.weights.n,
               k = l.conv.weights.k;
  FOR_EACH_GEMM_TIER (cpu, LW_GEMM_float, rows, n, k, .dtype = depthwise ? LW_F32 : dtype) {
    use_kernel(&l.conv, cpu, lw_float_kernels_for(cpu));
    l.conv.depthwise = depthwise;
    const lw_conv_method *cheapest = lw_cheapest_conv_method(&l.conv, 0);
    if (cheapest->suits_weights) time_ours(&l, &lw_conv_igemm, work);
    time_ours(&l, cheapest, work);
  }
  if (dtype == LW_F32) time_xnnpack(s, &l.conv, work);
  if (dtype != LW_BF16 || depthwise || s->channels / s->groups % 2) return;
  work.ceiling = BENCH_BF16;
  FOR_EACH_GEMM_TIER (cpu, LW_GEMM_bf16, rows, n, .k = k) {
    use_kernel(&l.conv, cpu, lw_bf16_kernels_for(cpu));
    time_ours(&l, &lw_conv_igemm, work);
  }
}

// Static int8, from and to int8.
static void time_int8_layer(const shape *s) {
  if (lw_suits_depthwise(s->groups, s->channels / s->groups, s->columns / s->groups) ||
      !bench_case("int8/k%zus%zug%zu/%zux%zux%zu", s->taps, s->stride, s->groups, s->side,
                  s->channels, s->columns))
    return;
  layer l = {.conv = convolution_of(LW_F32, s, s->groups)};
  lw_convolution *conv = &l.conv;
  const size_t rows = conv->axes[1].output * conv->axes[2].output;
  const size_t n = conv->weights.n, k = conv->weights.k;
  conv->dtype = LW_I8;
  conv->quant = (lw_quant){LW_QUANT_STATIC, LW_I8, .zero = 3, .levels = 1};
  conv->epilogue = (lw_epilogue){.scale.data = bench_floats(LW_F32, s->columns),
                                 .shift.data = bench_floats(LW_F32, s->columns),
                                 .activation = {LW_UNARY_CLAMP, INT8_MIN, INT8_MAX},
                                 .output = conv->epilogue.output,
                                 .dtype = LW_I8};
  const lw_tensor values = {.data = bench_bytes(s->columns * k), LW_I8};
  const bench_work work = {2.0 * (double)(rows * s->columns * k),
                           (double)(s->side * s->side * s->channels + rows * s->columns),
                           BENCH_INT8};
  FOR_EACH_GEMM_TIER (cpu, LW_GEMM_static_int8, rows, n, .k = k) {
    lw_weights b = lw_lay_out_weights(lw_static_int8_kernels_for(cpu), &conv->quant, &conv->quant,
                                      LW_I8, n, k);
    void *panels = bench_bytes(s->groups * b.panels * b.panel_bytes);
    lw_pack_weights(&b, cpu, bench_pool(), (const lw_tensor *[]){&values, NULL, NULL}, s->groups,
                    panels);
    b.data = panels;
    conv->cpu = cpu;
    conv->weights = b;
    time_ours(&l, &lw_conv_igemm, work);
    if (lw_conv_winograd_int8.applies(conv)) time_ours(&l, &lw_conv_winograd_int8, work);
  }
}

// A case is named by its window, stride and groups, and then its side, channels and columns.
BENCH_SUITE(conv) {
  static const shape shapes[] = {
      {224, 3, 64, 1, 7, 2},    {224, 3, 16, 1, 3, 2},     {224, 3, 768, 1, 16, 16},
      {112, 16, 64, 1, 1, 1},   {56, 72, 24, 1, 1, 1},     {56, 64, 256, 1, 1, 1},
      {56, 256, 64, 1, 1, 1},   {14, 1024, 256, 1, 1, 1},  {56, 32, 32, 1, 3, 1},
      {56, 64, 64, 1, 3, 1},    {28, 128, 128, 1, 3, 1},   {14, 256, 256, 1, 3, 1},
      {7, 512, 512, 1, 3, 1},   {28, 256, 256, 1, 3, 2},   {28, 256, 256, 32, 3, 1},
      {56, 128, 128, 32, 3, 1}, {112, 16, 16, 16, 3, 1},   {112, 64, 64, 64, 3, 2},
      {56, 72, 72, 72, 3, 1},   {14, 672, 672, 672, 3, 1}, {28, 120, 120, 120, 5, 1},
      {7, 960, 960, 960, 5, 1}, {56, 96, 96, 96, 7, 1},    {14, 384, 384, 384, 7, 1}};
  FOR_EACH_FLOAT (dtype) {
    for (size_t i = 0; i < LW_COUNT_OF(shapes); i++) time_layer(dtype, &shapes[i]);
  }
  for (size_t i = 0; i < LW_COUNT_OF(shapes); i++) time_int8_layer(&shapes[i]);
}
