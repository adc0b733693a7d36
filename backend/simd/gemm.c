#include "backend/simd/gemm.h"

#include "backend/weights/weights.h"

static lw_by_column by_column(const lw_step *step, lw_value value) {
  const lw_tensor *tensor = lw_step_tensor(step, value);
  if (!tensor) return (lw_by_column){0};
  return (lw_by_column){tensor->data, tensor->dtype, lw_tensor_count(tensor) == 1};
}

lw_epilogue lw_fusion_epilogue(const lw_step *step, const lw_fusion *fusion) {
  const lw_tensor *output = lw_step_tensor(step, fusion->output);
  return (lw_epilogue){.bias = by_column(step, fusion->bias),
                       .scale = by_column(step, fusion->scale),
                       .shift = by_column(step, fusion->shift),
                       .activation = fusion->activation,
                       .combine = fusion->combine,
                       .operand =
                           fusion->combine ? lw_step_tensor(step, fusion->operand)->data : NULL,
                       .output = output->data,
                       .dtype = output->dtype};
}

bool lw_uses_bf16_dot(const lw_cpu *cpu, const lw_graph *graph, lw_value weight) {
  const lw_type *type = lw_type_of(graph, weight);
  return lw_cpu_uses(cpu, LW_CPU_AVX512 | LW_CPU_BF16) && type->dtype == LW_BF16 &&
         lw_is_constant(graph, weight) && lw_dim_from_end(type, 1) % 2 == 0;
}

lw_tensor lw_input_for(const lw_weights *weights, const lw_tensor *input) {
  lw_tensor view = *input;
  if (!weights->bf16_dot) return view;
  view.dtype = LW_F32;
  view.dims[view.rank - 1] /= 2;
  lw_tensor_make_dense(&view);
  return view;
}

lw_tensor lw_upcast_layout(const lw_tensor *input) {
  lw_tensor layout = *input;
  if (input->dtype == LW_F32) return layout;
  layout.dtype = LW_F32;
  lw_tensor_make_dense(&layout);
  return layout;
}

void lw_reshape_gemm(lw_step *step, lw_gemm *product, const lw_tensor *input) {
  lw_plan_gemm(product, &step->env->target.cpu, step->env->threads);
  step->flops = lw_gemm_flops(product);
  step->scratch_bytes = step->env->threads * product->plan.scratch_bytes;
  if (input->dtype != LW_F32) step->scratch_bytes += lw_tensor_count(input) * sizeof(float);
}

typedef struct upcasting {
  const lw_float_kernels *kernels;
  const lw_tensor *from;
  float *to;
  size_t rows, length, tasks;
} upcasting;

static void upcast_task(void *user, size_t thread, size_t index) {
  (void)thread;
  const upcasting *w = user;
  const size_t begin = lw_task_begin(w->rows, w->tasks, index);
  const size_t end = lw_task_begin(w->rows, w->tasks, index + 1);
  const size_t together = lw_tensor_is_dense(w->from) ? end - begin : 1;
  for (size_t row = begin; row < end; row += together) {
    const void *from = lw_tensor_at(w->from, lw_tensor_offset(w->from, w->from->rank - 1, row));
    w->kernels->upcast(from, w->from->dtype, 0, w->to + row * w->length, 0, 1,
                       together * w->length);
  }
}

void lw_run_gemm(const lw_step *step, lw_gemm *product, const lw_tensor *input) {
  product->input = input->data;
  if (input->dtype != LW_F32) {
    const size_t count = lw_tensor_count(input);
    upcasting w = {
        .kernels = product->plan.tiles,
        .from = input,
        .to = (float *)((char *)step->scratch + step->env->threads * product->plan.scratch_bytes),
        .rows = lw_tensor_span(input, 0, input->rank - 1),
        .length = (size_t)input->dims[input->rank - 1]};
    w.tasks = lw_task_count(step->env->pool, w.rows, count / 2);
    if (count) lw_parallel(step->env->pool, w.tasks, upcast_task, &w);
    product->input = w.to;
  }
  product->scratch = step->scratch;
  lw_parallel(step->env->pool, product->plan.tasks, lw_gemm_task, product);
}

void lw_reshape_linears(lw_step *step, lw_gemm *product, const lw_projections *projections,
                        const lw_tensor *input) {
  const lw_tensor view = lw_input_for(&product->parts[0].weights, input);
  const lw_tensor layout = lw_upcast_layout(&view);
  product->rows = (lw_loops){.operands = 2};
  for (int32_t axis = 0; axis < layout.rank - 1; axis++) {
    const size_t rows = lw_tensor_span(&layout, axis + 1, layout.rank - 1);
    lw_loops_add(&product->rows, &(lw_loop){layout.dims[axis], {layout.strides[axis], rows}});
  }
  product->run_length = (size_t)layout.dims[layout.rank - 1];
  product->part_count = (size_t)projections->count;
  product->gated = projections->gated;
  for (size_t i = 0; i < product->part_count; i++)
    product->parts[i].output_stride = product->parts[i].weights.matrix.columns;
  lw_reshape_gemm(step, product, &view);
}

void lw_run_linears(const lw_step *step, lw_gemm *product, const lw_projections *projections,
                    const lw_tensor *input) {
  for (int32_t i = 0; i < projections->count; i++)
    product->parts[i].epilogue = lw_fusion_epilogue(step, &projections->at[i]);
  const lw_tensor view = lw_input_for(&product->parts[0].weights, input);
  lw_run_gemm(step, product, &view);
}

typedef struct packer {
  const lw_env *env;
  const lw_float_kernels *kernels;
  lw_matrix matrix; // of the first group
  size_t groups, panels;
  char *packed;
} packer;

static void pack_task(void *user, size_t thread, size_t index) {
  (void)thread;
  const packer *p = user;
  const size_t width = p->kernels->nr, column = index % p->panels * width;
  const size_t column_bytes = p->matrix.depth * lw_dtype_size(p->matrix.dtype);
  lw_matrix piece = p->matrix;
  piece.data =
      (const char *)piece.data + (index / p->panels * piece.columns + column) * column_bytes;
  piece.columns = LW_MIN(piece.columns - column, width);
  p->kernels->pack(&piece, piece.dtype, p->packed + index * width * column_bytes);
}

static void fill_panels(const void *user, const lw_tensor *const *sources, void *packed) {
  packer p = *(const packer *)user;
  p.matrix.data = sources[0]->data;
  p.packed = packed;
  if (p.matrix.depth) lw_parallel_exact(p.env->pool, p.groups * p.panels, pack_task, &p);
}

lw_matrix lw_weight_matrix(const lw_graph *graph, lw_value weight, size_t groups) {
  const lw_tensor tensor = lw_tensor_of(lw_type_of(graph, weight), NULL);
  const size_t depth = lw_tensor_span(&tensor, 1, tensor.rank);
  return (lw_matrix){NULL, tensor.dtype, (ptrdiff_t)depth, 1, (size_t)tensor.dims[0] / groups,
                     depth};
}

lw_status lw_pack_panels(lw_step *step, lw_value weight, size_t groups, bool bf16_dot,
                         lw_weights *weights, lw_error *error) {
  const lw_float_kernels *kernels = lw_float_kernels_for(&step->env->target.cpu);
  *weights = (lw_weights){.matrix = lw_weight_matrix(step->env->graph, weight, groups)};
  if (bf16_dot) *weights = lw_bf16_dot_weights(weights->matrix);
  const size_t columns = weights->matrix.columns, depth = weights->matrix.depth;
  const packer p = {.env = step->env,
                    .kernels = kernels,
                    .matrix = weights->matrix,
                    .groups = groups,
                    .panels = lw_divide_up(columns, kernels->nr)};
  const lw_packing packing = {
      .layout = "panels",
      .parameters = {(int64_t)kernels->nr, (int64_t)groups, bf16_dot},
      .source_count = 1,
      .sources = {weight},
      .bytes = lw_dtype_bytes(p.matrix.dtype, groups * lw_packed_count(kernels, columns, depth)),
      .fill = fill_panels,
      .user = &p};
  return lw_pack(step, &packing, &weights->matrix.data, error);
}
