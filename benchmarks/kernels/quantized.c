// Quantized linear layers, with the quantizing of their input. As in a model, each call finds its
// weights in memory and not in a cache.
#include <math.h>
#include <xnnpack.h>

#include "benchmarks/kernels/bench.h"

static const lw_attrs asymmetric = {.fn = LW_SCALE_ASYMMETRIC,
                                    .quantize = {.min = -128, .max = 127}};
static const lw_quant floats = {.kind = LW_QUANT_NONE};
static const lw_quant by_row = {LW_QUANT_DYNAMIC, LW_I8,      .row_group = 1,
                                .min = -128,      .max = 127, .choose_scale = &asymmetric};
static const lw_quant by_block = {LW_QUANT_DYNAMIC, LW_I8, .row_group = 1, .group = 32};

typedef struct scheme {
  const char *name;
  lw_dtype format, scale_dtype;
  size_t group; // zero for a whole row
  const lw_quant *a;
  bool uniform; // the worst case for splitting off outliers; otherwise values are normal
} scheme;

typedef struct layer {
  lw_gemm gemm;
  size_t weight_bytes, copies, turn;
  char *weights, *scratch;
} layer;

static void run(void *user) {
  layer *l = user;
  l->gemm.parts[0].b.data = l->weights + l->turn++ % l->copies * l->weight_bytes;
  lw_run_gemm(&l->gemm, bench_pool(), l->scratch);
}

static float *values_for(const scheme *s, size_t count) {
  return s->uniform ? bench_floats(LW_F32, count) : bench_normal_floats(count);
}

// Rounds each column to the whole range of int8. No other format's speed depends on its values.
static void *make_values(const scheme *s, size_t columns, size_t depth) {
  int8_t *quantized = bench_bytes(columns * depth);
  if (s->format != LW_I8) return quantized;
  const float *values = values_for(s, columns * depth);
  for (size_t first = 0; first < columns * depth; first += depth) {
    float largest = 0;
    for (size_t i = first; i < first + depth; i++) largest = fmaxf(largest, fabsf(values[i]));
    for (size_t i = first; i < first + depth; i++)
      quantized[i] = (int8_t)lrintf(values[i] / largest * INT8_MAX);
  }
  return quantized;
}

static lw_weights make_weights(const scheme *s, layer *l, const lw_cpu *cpu, size_t n, size_t k) {
  const lw_gemm_kernel *kernel =
      (s->a->kind ? lw_integer_kernels_for : lw_weight_only_kernels_for)(cpu);
  const lw_quant quant = {LW_QUANT_STATIC, s->format,      s->scale_dtype,
                          .levels = 1,     .row_group = 1, .group = s->group};
  lw_weights b = lw_lay_out_weights(kernel, s->a, &quant, s->format, n, k);
  const lw_tensor values = {.data = make_values(s, n, k), s->format};
  const lw_tensor scales = {.data = bench_floats(LW_F32, n * b.groups), s->scale_dtype};
  if (scales.dtype == LW_E8M0) memset(scales.data, 120, n * b.groups);
  l->weight_bytes = b.panels * b.panel_bytes;
  l->copies = lw_divide_up(128 << 20, l->weight_bytes);
  b.data = l->weights = bench_bytes(l->copies * l->weight_bytes);
  lw_pack_weights(&b, cpu, bench_pool(), (const lw_tensor *[]){&values, &scales, NULL}, 1,
                  l->weights);
  for (size_t i = 1; i < l->copies; i++)
    memcpy(l->weights + i * l->weight_bytes, l->weights, l->weight_bytes);
  lw_measure_weights(&b, s->a, 1);
  return b;
}

// XNNPACK has the schemes that scale by row. Its speed does not depend on the values.

enum { MAX_COPIES = 256 };

typedef struct peer {
  xnn_operator_t convert, layers[MAX_COPIES];
  size_t copies, turn;
} peer;

static void run_xnnpack(void *user) {
  peer *p = user;
  xnn_run_operator(p->convert, bench_pool());
  xnn_run_operator(p->layers[p->turn++ % p->copies], bench_pool());
}

static void time_xnnpack(const layer *l, bench_work work) {
  const lw_weights *b = &l->gemm.parts[0].b;
  const size_t rows = l->gemm.plan.m, depth = b->k, columns = b->n;
  const size_t blocks = columns * b->groups;
  const lw_dtype scale_dtype = b->dtype == LW_I8 ? LW_F32 : LW_BF16;
  void *scales = bench_floats(scale_dtype, blocks), *output = l->gemm.parts[0].epilogue.output;
  for (size_t i = 0; i < blocks; i++) lw_store_f32(scales, scale_dtype, (ptrdiff_t)i, 1);
  int8_t *quantized = bench_bytes(rows * depth);
  struct xnn_quantization_params *params =
      bench_bytes((rows + XNN_EXTRA_QUANTIZATION_PARAMS) * sizeof *params);
  const void *weights = bench_bytes(columns * depth);
  peer p = {.copies = LW_MIN(l->copies, MAX_COPIES)};
  bool failed =
      xnn_create_convert_nc_f32_qd8(0, &p.convert) ||
      xnn_reshape_convert_nc_f32_qd8(p.convert, rows, depth, depth, depth, bench_pool()) ||
      xnn_setup_convert_nc_f32_qd8(p.convert, l->gemm.a, quantized, params);
  for (xnn_operator_t *op = p.layers; !failed && op < p.layers + p.copies; op++) {
    if (b->dtype == LW_I8) {
      failed = xnn_create_fully_connected_nc_qd8_f32_qc8w(depth, columns, depth, columns, scales,
                                                          weights, NULL, -INFINITY, INFINITY, 0,
                                                          NULL, NULL, op) ||
               xnn_reshape_fully_connected_nc_qd8_f32_qc8w(*op, rows, bench_pool()) ||
               xnn_setup_fully_connected_nc_qd8_f32_qc8w(*op, quantized, output, params);
    } else {
      failed = xnn_create_fully_connected_nc_qd8_f32_qb4w(depth, columns, depth, columns,
                                                          b->quant.group, 8, scales, weights, NULL,
                                                          -INFINITY, INFINITY, 0, NULL, NULL, op) ||
               xnn_reshape_fully_connected_nc_qd8_f32_qb4w(*op, rows, bench_pool()) ||
               xnn_setup_fully_connected_nc_qd8_f32_qb4w(*op, quantized, output, params);
    }
  }
  if (failed) bench_fail("XNNPACK refused a quantized layer");
  bench_time(NULL, work, run_xnnpack, &p);
  xnn_delete_operator(p.convert);
  for (size_t i = 0; i < p.copies; i++) xnn_delete_operator(p.layers[i]);
}

static void time_layer(const scheme *s, size_t rows, size_t depth, size_t columns) {
  if (!bench_case("%s/%zux%zux%zu", s->name, rows, depth, columns)) return;
  const float *input = values_for(s, rows * depth);
  void *output = bench_floats(LW_F32, rows * columns);
  const bench_ceiling arithmetic = s->a->kind ? BENCH_INT8 : BENCH_FP32;
  bench_work work = {.operations = 2.0 * (double)(rows * depth * columns),
                     .ceiling = rows <= LW_GEMV_ROWS ? BENCH_READ : arithmetic};
  layer l = {0};
  FOR_EACH_GEMM_TIER (cpu, s->a->kind ? LW_GEMM_integer : LW_GEMM_weight_only, rows, columns, depth,
                      .one_sum = s->format == LW_I8) {
    l.gemm = bench_gemm(input, LW_F32, rows, make_weights(s, &l, cpu, columns, depth), output);
    l.gemm.a_quant = *s->a;
    lw_plan_gemm(&l.gemm, cpu, bench_threads());
    l.scratch = bench_bytes(l.gemm.plan.scratch_bytes);
    work.bytes = (double)l.weight_bytes;
    bench_time(cpu, work, run, &l);
  }
  if (s->a == &by_row) time_xnnpack(&l, work);
}

BENCH_SUITE(quantized) {
  static const scheme schemes[] = {
      {"8da8w", LW_I8, LW_F32, 0, &by_row, false},
      {"8da8w_uniform", LW_I8, LW_F32, 0, &by_row, true},
      {"8da4w", LW_I4, LW_F32, 32, &by_row, false},
      {"int8", LW_I8, LW_F32, 0, &floats, false},
      {"int4", LW_I4, LW_F32, 32, &floats, false},
      {"e2m3", LW_FP6_E2M3, LW_E8M0, 32, &floats, false},
      {"e3m2", LW_FP6_E3M2, LW_E8M0, 32, &floats, false},
      {"int4_blocks", LW_I4, LW_BF16, 32, &by_block, false},
      {"int5_blocks", LW_I5, LW_BF16, 32, &by_block, false},
      {"int6_blocks", LW_I6, LW_BF16, 32, &by_block, false},
      {"e2m3_blocks", LW_FP6_E2M3, LW_E8M0, 32, &by_block, false},
  };
  static const size_t shapes[][3] = {{1, 576, 1536},   {1, 2048, 2048},  {4, 2048, 2048},
                                     {128, 576, 1536}, {197, 3072, 768}, {128, 2048, 2048}};
  for (size_t i = 0; i < LW_COUNT_OF(schemes); i++) {
    for (size_t j = 0; j < LW_COUNT_OF(shapes); j++)
      time_layer(&schemes[i], shapes[j][0], shapes[j][1], shapes[j][2]);
  }
}
