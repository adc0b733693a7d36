// Float linear layers. As in a model, each call finds its weights in memory and not in a cache.
#include <math.h>
#include <xnnpack.h>

#include "benchmarks/kernels/bench.h"

enum { MAX_COPIES = 256 };

typedef struct layer {
  size_t rows, depth, columns;
  lw_dtype dtype;
  size_t weight_bytes, copies, turn;
  char *weights;
  void *input, *output;
  lw_gemm gemm;
  void *scratch;
  xnn_operator_t operators[MAX_COPIES];
} layer;

static void run_ours(void *user) {
  layer *l = user;
  l->gemm.parts[0].b.data = l->weights + l->turn++ % l->copies * l->weight_bytes;
  lw_run_gemm(&l->gemm, bench_pool(), l->scratch);
}

// Random weights need no packing.
static void time_ours(layer *l, const lw_cpu *cpu, const lw_gemm_kernel *kernel, lw_dtype a_dtype,
                      bench_work work) {
  const lw_quant none = {0};
  l->gemm = bench_gemm(bench_floats(a_dtype, l->rows * l->depth), a_dtype, l->rows,
                       lw_lay_out_weights(kernel, &none, &none, l->dtype, l->columns, l->depth),
                       l->output);
  lw_plan_gemm(&l->gemm, cpu, bench_threads());
  l->scratch = bench_bytes(l->gemm.plan.scratch_bytes);
  bench_time(cpu, work, run_ours, l);
}

static void run_xnnpack(void *user) {
  layer *l = user;
  xnn_run_operator(l->operators[l->turn++ % l->copies], bench_pool());
}

static void time_xnnpack(layer *l, bench_work work) {
  for (size_t i = 0; i < l->copies; i++) {
    xnn_operator_t *op = &l->operators[i];
    if (xnn_create_fully_connected_nc_f32(l->depth, l->columns, l->depth, l->columns,
                                          (const float *)l->weights, NULL, -INFINITY, INFINITY, 0,
                                          NULL, NULL, op) ||
        xnn_reshape_fully_connected_nc_f32(*op, l->rows, bench_pool()) ||
        xnn_setup_fully_connected_nc_f32(*op, l->input, l->output))
      bench_fail("XNNPACK refused a linear layer");
  }
  bench_time(NULL, work, run_xnnpack, l);
  for (size_t i = 0; i < l->copies; i++) xnn_delete_operator(l->operators[i]);
}

static void time_layer(lw_dtype dtype, size_t rows, size_t depth, size_t columns) {
  if (!bench_case("%s/%zux%zux%zu", lw_dtype_name(dtype), rows, depth, columns)) return;
  layer l = {.rows = rows, .depth = depth, .columns = columns, .dtype = dtype};
  l.weight_bytes = lw_dtype_bytes(dtype, depth * columns);
  l.copies = LW_MIN(lw_divide_up(96 << 20, l.weight_bytes), MAX_COPIES);
  const void *first = bench_floats(dtype, depth * columns);
  l.weights = bench_bytes(l.copies * l.weight_bytes);
  for (size_t i = 0; i < l.copies; i++)
    memcpy(l.weights + i * l.weight_bytes, first, l.weight_bytes);
  l.input = bench_floats(LW_F32, rows * depth);
  l.output = bench_floats(LW_F32, rows * columns);
  bench_work work = {2.0 * (double)(rows * depth * columns), (double)l.weight_bytes,
                     rows <= 4 ? BENCH_READ : BENCH_FP32};
  FOR_EACH_GEMM_TIER (cpu, LW_GEMM_float, rows, columns, .k = depth)
    time_ours(&l, cpu, lw_float_kernels_for(cpu), LW_F32, work);
  if (dtype == LW_F16)
    FOR_EACH_TIER (cpu, f16) time_ours(&l, cpu, lw_float_kernels_for(cpu), LW_F16, work);
  if (dtype == LW_F32) time_xnnpack(&l, work);
  if (dtype != LW_BF16) return;
  if (work.ceiling == BENCH_FP32) work.ceiling = BENCH_BF16;
  FOR_EACH_GEMM_TIER (cpu, LW_GEMM_bf16, rows, columns, .k = depth)
    time_ours(&l, cpu, lw_bf16_kernels_for(cpu), LW_BF16, work);
}

// Rows by depth by columns. The output is fp32, and so is the input but for the `bf16` and `f16`
// families.
BENCH_SUITE(linear) {
  static const size_t sizes[][3] = {{1, 576, 1536},    {1, 2048, 2048},  {4, 2048, 2048},
                                    {16, 2048, 2048},  {49, 2048, 512},  {128, 384, 384},
                                    {128, 384, 1536},  {197, 768, 3072}, {197, 3072, 768},
                                    {1500, 384, 1536}, {3136, 64, 256}};
  FOR_EACH_FLOAT (dtype) {
    for (size_t i = 0; i < LW_COUNT_OF(sizes); i++)
      time_layer(dtype, sizes[i][0], sizes[i][1], sizes[i][2]);
  }
}
