// Quantized linear layers, with the quantizing of their input. As in a model, each call finds its
// weights in memory and not in a cache.
#include <math.h>
#include <xnnpack.h>

#include "backend/step.h"
#include "benchmarks/kernels/bench.h"
#include "simd/gemm/quantized_gemm.h"

typedef struct scheme {
  const char *name;
  lw_dtype format, scale_dtype;
  size_t group; // zero for a whole row
  lw_activations activations;
  bool
      uniform; // the worst case for simd/gemm/outliers.h; otherwise values are normally distributed
} scheme;

typedef struct layer {
  lw_env env;
  lw_quantized_gemm product;
  lw_gemm floats;
  size_t weight_bytes, copies, turn;
  char *weights, *prepared, *scratch;
} layer;

static void prepare_task(void *user, size_t thread, size_t tile) {
  (void)thread;
  const layer *l = user;
  lw_prepare_input_tile(&l->product, tile, l->prepared);
}

static void multiply_task(void *user, size_t thread, size_t index) {
  const layer *l = user;
  lw_run_quantized_task(&l->product, index, l->prepared,
                        l->scratch + thread * l->product.plan.scratch_bytes);
}

static void run(void *user) {
  layer *l = user;
  l->product.weights[0].panels = l->weights + l->turn++ % l->copies * l->weight_bytes;
  if (l->floats.scratch) {
    lw_parallel(l->env.pool, l->floats.plan.tasks, lw_gemm_task, &l->floats);
  } else {
    lw_parallel(l->env.pool, l->product.plan.tiles, prepare_task, l);
    lw_parallel(l->env.pool, l->product.plan.tasks, multiply_task, l);
  }
}

static float *values_for(const scheme *s, size_t count) {
  return s->uniform ? bench_floats(LW_F32, count) : bench_normal_floats(count);
}

// Rounds each column to the whole range of int8. No other format's speed depends on its codes.
static void *make_codes(const scheme *s, size_t columns, size_t depth) {
  int8_t *codes = bench_bytes(columns * depth);
  if (s->format != LW_I8) return codes;
  const float *values = values_for(s, columns * depth);
  for (size_t first = 0; first < columns * depth; first += depth) {
    float largest = 0;
    for (size_t i = first; i < first + depth; i++) largest = fmaxf(largest, fabsf(values[i]));
    for (size_t i = first; i < first + depth; i++)
      codes[i] = (int8_t)lrintf(values[i] / largest * INT8_MAX);
  }
  return codes;
}

static void make_weights(const scheme *s, layer *l, const lw_cpu *cpu) {
  lw_qpanels *packed = &l->product.weights[0];
  const lw_qpanel_layout *layout = &packed->layout;
  lw_plan_codes(packed, s->activations, cpu);
  const size_t blocks = layout->columns * layout->groups;
  const lw_tensor codes = {.data = make_codes(s, layout->columns, layout->depth), layout->format};
  const lw_tensor scales = {.data = bench_floats(LW_F32, blocks), layout->scale_dtype};
  if (scales.dtype == LW_E8M0) memset(scales.data, 120, blocks);
  l->weight_bytes = layout->panels * layout->panel_bytes;
  l->copies = lw_divide_up(128 << 20, l->weight_bytes);
  packed->panels = l->weights = bench_bytes(l->copies * l->weight_bytes);
  const lw_code_source source = {&codes, &scales, NULL, 1, 1};
  for (size_t i = 0; i < layout->panels; i++)
    lw_pack_qpanel(layout, &source, i, l->weights + i * layout->panel_bytes);
  for (size_t i = 1; i < l->copies; i++)
    memcpy(l->weights + i * l->weight_bytes, l->weights, l->weight_bytes);
  lw_measure_codes(packed, s->activations, cpu);
}

static void plan(layer *l, const lw_cpu *cpu) {
  lw_quantized_gemm *product = &l->product;
  const lw_qpanel_layout *layout = &product->weights[0].layout;
  if (product->activations != LW_FLOAT_ACTIVATIONS || product->rows <= LW_GEMV_ROWS) {
    lw_plan_quantized_gemm(product, cpu, bench_threads());
    l->prepared = bench_bytes(product->plan.prepared_bytes);
    l->scratch = bench_bytes(bench_threads() * product->plan.scratch_bytes);
    return;
  }
  l->floats =
      (lw_gemm){.input = product->input,
                .rows.operands = 2,
                .run_length = layout->depth,
                .part_count = 1,
                .parts = {{.output_stride = layout->columns, .epilogue = product->epilogues[0]}}};
  lw_loops_add(&l->floats.rows, &(lw_loop){product->rows, {(ptrdiff_t)layout->depth, 1}});
  lw_use_codes(&l->floats, 0, &product->weights[0]);
  lw_plan_gemm(&l->floats, cpu, bench_threads());
  l->floats.scratch = bench_bytes(bench_threads() * l->floats.plan.scratch_bytes);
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
  const lw_qpanel_layout *layout = &l->product.weights[0].layout;
  const size_t rows = l->product.rows, depth = layout->depth, columns = layout->columns;
  const size_t blocks = columns * layout->groups;
  const lw_dtype scale_dtype = layout->format == LW_I8 ? LW_F32 : LW_BF16;
  void *scales = bench_floats(scale_dtype, blocks), *output = l->product.epilogues[0].output;
  for (size_t i = 0; i < blocks; i++) lw_store_f32(scales, scale_dtype, (ptrdiff_t)i, 1);
  int8_t *codes = bench_bytes(rows * depth);
  struct xnn_quantization_params *by_row =
      bench_bytes((rows + XNN_EXTRA_QUANTIZATION_PARAMS) * sizeof *by_row);
  const void *weights = bench_bytes(columns * depth);
  peer p = {.copies = LW_MIN(l->copies, MAX_COPIES)};
  bool failed =
      xnn_create_convert_nc_f32_qd8(0, &p.convert) ||
      xnn_reshape_convert_nc_f32_qd8(p.convert, rows, depth, depth, depth, bench_pool()) ||
      xnn_setup_convert_nc_f32_qd8(p.convert, l->product.input, codes, by_row);
  for (xnn_operator_t *op = p.layers; !failed && op < p.layers + p.copies; op++) {
    if (layout->format == LW_I8) {
      failed = xnn_create_fully_connected_nc_qd8_f32_qc8w(depth, columns, depth, columns, scales,
                                                          weights, NULL, -INFINITY, INFINITY, 0,
                                                          NULL, NULL, op) ||
               xnn_reshape_fully_connected_nc_qd8_f32_qc8w(*op, rows, bench_pool()) ||
               xnn_setup_fully_connected_nc_qd8_f32_qc8w(*op, codes, output, by_row);
    } else {
      failed = xnn_create_fully_connected_nc_qd8_f32_qb4w(depth, columns, depth, columns,
                                                          layout->group, 8, scales, weights, NULL,
                                                          -INFINITY, INFINITY, 0, NULL, NULL, op) ||
               xnn_reshape_fully_connected_nc_qd8_f32_qb4w(*op, rows, bench_pool()) ||
               xnn_setup_fully_connected_nc_qd8_f32_qb4w(*op, codes, output, by_row);
    }
  }
  if (failed) bench_fail("XNNPACK refused a quantized layer");
  bench_time(NULL, work, run_xnnpack, &p);
  xnn_delete_operator(p.convert);
  for (size_t i = 0; i < p.copies; i++) xnn_delete_operator(p.layers[i]);
}

static void time_layer(const scheme *s, size_t rows, size_t depth, size_t columns) {
  static const lw_attrs per_token = {.fn = LW_SCALE_ASYMMETRIC,
                                     .quantize = {.min = -128, .max = 127}};
  if (!bench_case("%s/%zux%zux%zu", s->name, rows, depth, columns)) return;
  layer l = {.env = {.pool = bench_pool(), .threads = bench_threads()}};
  l.product = (lw_quantized_gemm){.activations = s->activations,
                                  .choose_scale = &per_token,
                                  .min = -128,
                                  .max = 127,
                                  .input = values_for(s, rows * depth),
                                  .rows = rows,
                                  .part_count = 1,
                                  .weights = {{.layout = {.format = s->format,
                                                          .scale_dtype = s->scale_dtype,
                                                          .columns = columns,
                                                          .depth = depth,
                                                          .group = s->group ? s->group : depth}}},
                                  .epilogues = {{.activation = LW_NO_ACTIVATION,
                                                 .output = bench_floats(LW_F32, rows * columns)}}};
  const bench_ceiling arithmetic = s->activations == LW_FLOAT_ACTIVATIONS ? BENCH_FP32 : BENCH_INT8;
  bench_work work = {.operations = 2.0 * (double)(rows * depth * columns),
                     .ceiling = rows <= LW_GEMV_ROWS ? BENCH_READ : arithmetic};
  FOR_EACH_TIER(cpu, integer) {
    make_weights(s, &l, cpu);
    plan(&l, cpu);
    work.bytes = (double)l.weight_bytes;
    bench_time(cpu, work, run, &l);
  }
  if (s->activations == LW_SCALED_BY_ROW) time_xnnpack(&l, work);
}

BENCH_SUITE(quantized) {
  static const scheme schemes[] = {
      {"8da8w", LW_I8, LW_F32, 0, LW_SCALED_BY_ROW, false},
      {"8da8w_uniform", LW_I8, LW_F32, 0, LW_SCALED_BY_ROW, true},
      {"8da4w", LW_I4, LW_F32, 32, LW_SCALED_BY_ROW, false},
      {"int8", LW_I8, LW_F32, 0, LW_FLOAT_ACTIVATIONS, false},
      {"int4", LW_I4, LW_F32, 32, LW_FLOAT_ACTIVATIONS, false},
      {"e2m3", LW_FP6_E2M3, LW_E8M0, 32, LW_FLOAT_ACTIVATIONS, false},
      {"e3m2", LW_FP6_E3M2, LW_E8M0, 32, LW_FLOAT_ACTIVATIONS, false},
      {"int4_blocks", LW_I4, LW_F32, 32, LW_SCALED_BY_BLOCK, false},
      {"e2m3_blocks", LW_FP6_E2M3, LW_E8M0, 32, LW_SCALED_BY_BLOCK, false},
  };
  static const size_t shapes[][3] = {{1, 576, 1536},   {1, 2048, 2048},  {4, 2048, 2048},
                                     {128, 576, 1536}, {197, 3072, 768}, {128, 2048, 2048}};
  for (size_t i = 0; i < LW_COUNT_OF(schemes); i++) {
    for (size_t j = 0; j < LW_COUNT_OF(shapes); j++)
      time_layer(&schemes[i], shapes[j][0], shapes[j][1], shapes[j][2]);
  }
}
