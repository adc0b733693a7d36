// Float linear layers. As in a model, each call finds its weights in memory and not in a cache.
#include <math.h>
#include <xnnpack.h>

#include "benchmarks/kernels/bench.h"
#include "simd/gemm/gemm.h"

enum { MAX_COPIES = 256 };

typedef struct layer {
  size_t rows, depth, columns;
  lw_dtype dtype;
  size_t weight_bytes, copies, turn;
  char *weights;
  void *input, *output;
  lw_gemm product;
  xnn_operator_t operators[MAX_COPIES];
} layer;

static void run_ours(void *user) {
  layer *l = user;
  l->product.parts[0].weights.matrix.data = l->weights + l->turn++ % l->copies * l->weight_bytes;
  pthreadpool_parallelize_1d_with_thread(bench_pool(), lw_gemm_task, &l->product,
                                         l->product.plan.tasks, PTHREADPOOL_FLAG_DISABLE_DENORMALS);
}

// Random weights need no packing.
static void time_ours(layer *l, const lw_cpu *cpu, bench_work work) {
  const bool bf16_dot = l->dtype == LW_BF16 && lw_cpu_uses(cpu, LW_CPU_AVX512 | LW_CPU_BF16);
  lw_weights weights = {.matrix = {.dtype = l->dtype, .columns = l->columns, .depth = l->depth}};
  if (bf16_dot) weights = lw_bf16_dot_weights(weights.matrix);
  const size_t depth = weights.matrix.depth;
  l->product =
      (lw_gemm){.input = bf16_dot ? bench_floats(LW_BF16, l->rows * l->depth) : l->input,
                .rows = {.operands = 2},
                .run_length = depth,
                .part_count = 1,
                .parts = {{.weights = weights,
                           .output_stride = l->columns,
                           .epilogue = {.activation = LW_NO_ACTIVATION, .output = l->output}}}};
  lw_loops_add(&l->product.rows, &(lw_loop){l->rows, {(ptrdiff_t)depth, 1}});
  lw_plan_gemm(&l->product, cpu, bench_threads());
  l->product.scratch = bench_bytes(bench_threads() * l->product.plan.scratch_bytes);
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
  const bench_work work = {2.0 * (double)(rows * depth * columns), (double)l.weight_bytes,
                           rows <= 4 ? BENCH_READ : BENCH_FP32};
  FOR_EACH_TIER(cpu, float) time_ours(&l, cpu, work);
  if (dtype == LW_F32) time_xnnpack(&l, work);
}

// Rows by depth by columns. The output is fp32, and so is the input unless bf16 goes in pairs,
// which can pass the fp32 ceiling.
BENCH_SUITE(linear) {
  static const size_t sizes[][3] = {{1, 576, 1536},    {1, 2048, 2048},  {4, 2048, 2048},
                                    {16, 2048, 2048},  {49, 2048, 512},  {128, 384, 384},
                                    {128, 384, 1536},  {197, 768, 3072}, {197, 3072, 768},
                                    {1500, 384, 1536}, {3136, 64, 256}};
  for (lw_dtype dtype = LW_F32; dtype <= LW_BF16; dtype++) {
    for (size_t i = 0; i < LW_COUNT_OF(sizes); i++)
      time_layer(dtype, sizes[i][0], sizes[i][1], sizes[i][2]);
  }
}
