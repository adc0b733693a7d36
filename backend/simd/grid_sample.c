// grid_sample. It takes in a factor for each point, as a deformable convolution's mask is, and then
// a sum over the grid's last axis, as in deformable attention.
#include "backend/simd/engine.h"
#include "backend/simd/rows.h"
#include "simd/sample/grid.h"

enum { FEW_PLANES = 4 }; // of a channels-first image, that are sampled where they lie

typedef struct detail {
  lw_value factors;
  size_t summed;
  bool is_planar;
} detail;

static lw_status reshape(lw_step *step, lw_error *error) {
  (void)error;
  const lw_node *node = lw_step_node(step);
  const lw_tensor *x = lw_step_tensor(step, step->reads[0]);
  const bool is_planar = LW_DETAIL(step->claim, const detail)->is_planar;
  lw_sampling *job = step->state;
  *job = (lw_sampling){.dtype = x->dtype,
                       .grid_dtype = lw_step_tensor(step, node->inputs[1])->dtype,
                       .fn = node->attrs.fn,
                       .padding = (int32_t)node->attrs.grid.padding,
                       .rank = x->rank - 2,
                       .align_corners = node->attrs.grid.align_corners,
                       .in_pixels = node->attrs.grid.in_pixels,
                       .channels = is_planar ? 1 : lw_row_width(x),
                       .summed = LW_DETAIL(step->claim, const detail)->summed};
  for (int32_t i = 0; i < job->rank; i++) {
    job->sides[i] = (size_t)x->dims[job->rank - i + is_planar];
    job->strides[i] = x->strides[job->rank - i + is_planar];
  }
  if (is_planar) {
    job->more_planes = (size_t)x->dims[1] - 1;
    job->image_spacing = x->strides[1];
    job->out_spacing = lw_step_tensor(step, step->writes[0])->strides[1];
  }
  step->scratch_bytes = job->channels * lw_dtype_size(x->dtype);
  return LW_OK;
}

static size_t results_of_image(const lw_step *step) {
  const lw_sampling *job = step->state;
  const lw_tensor *out = lw_step_tensor(step, step->writes[0]);
  return lw_tensor_span(out, 1, out->rank) / (job->channels * (job->more_planes + 1));
}

static void sample_results(void *user, size_t thread, size_t begin, size_t end) {
  (void)thread;
  const lw_step *step = user;
  const lw_node *node = lw_step_node(step);
  const lw_tensor *x = lw_step_tensor(step, step->reads[0]);
  const lw_tensor *out = lw_step_tensor(step, step->writes[0]);
  const lw_tensor *factors = lw_step_tensor(step, LW_DETAIL(step->claim, const detail)->factors);
  lw_sampling job = *(const lw_sampling *)step->state;
  const size_t each = results_of_image(step);
  job.zeros = step->scratch;
  for (; begin < end; begin += job.results) {
    const int64_t point = (int64_t)(begin * job.summed);
    job.results = LW_MIN(end - begin, each - begin % each);
    job.image = lw_tensor_at(x, (int64_t)(begin / each) * x->strides[0]);
    job.grid = lw_tensor_at(lw_step_tensor(step, node->inputs[1]), point * job.rank);
    job.factors = factors ? lw_tensor_at(factors, point) : NULL;
    job.out = lw_tensor_at(out, (int64_t)(begin / each) * out->strides[0] +
                                    (int64_t)(begin % each * job.channels));
    lw_grid_kernels_for(&step->env->target.cpu)->sample(&job);
  }
}

static lw_status run(lw_step *step, lw_error *error) {
  (void)error;
  const lw_sampling *job = step->state;
  const size_t results =
      (size_t)lw_step_tensor(step, step->writes[0])->dims[0] * results_of_image(step);
  memset(step->scratch, 0, step->scratch_bytes);
  lw_parallel_ranges(step->env->pool, results, results * job->summed * (12 + job->channels / 2),
                     sample_results, step);
  return LW_OK;
}

// The other operand, if the node multiplies each of the samples by one number.
static lw_value factors_of(const lw_graph *graph, const lw_node *node, lw_value samples) {
  if (!node || node->op != LW_OP_BINARY || node->attrs.fn != LW_BINARY_MUL) return LW_NO_VALUE;
  const lw_value other = lw_other_operand(node, samples);
  lw_type points = *lw_type_of(graph, samples);
  points.dims[points.rank - 1] = 1;
  const lw_type *type = lw_type_of(graph, other);
  return type->dtype == points.dtype && lw_same_dims(type, &points) ? other : LW_NO_VALUE;
}

// How many samples the node sums along the grid's last axis, or zero.
static size_t summed_by(const lw_graph *graph, const lw_node *node) {
  if (!node || node->op != LW_OP_REDUCE || node->attrs.fn != LW_REDUCE_SUM) return 0;
  const lw_type *type = lw_type_of(graph, node->inputs[0]);
  const lw_list *axes = &node->attrs.reduce.axes;
  const lw_size count = lw_dim_from_end(type, 2);
  const bool fits = lw_size_is_fixed(count) && count <= LW_MAX_SUMMED_POINTS;
  return axes->count == 1 && axes->at[0] == type->rank - 2 && fits ? (size_t)count : 0;
}

const char *lw_simd_claim_grid_sample(const lw_offer *offer, lw_claim *claim) {
  static const lw_runner runner = {
      .state_bytes = sizeof(lw_sampling), .reshape = reshape, .run = run};
  const lw_graph *graph = offer->graph;
  const lw_node *node = offer->node;
  const lw_type *x = lw_type_of(graph, node->inputs[0]);
  if (!lw_computes_in_f32(x->dtype)) return lw_not_computed_in_f32(x->dtype);
  if (!lw_grid_has_kernel(x->rank - 2, node->attrs.fn)) return "no SIMD kernel has this function";
  lw_value result = node->outputs[0];
  const lw_node *product = lw_sole_user(offer, result);
  detail *d = LW_DETAIL(claim, detail);
  *d = (detail){factors_of(graph, product, result), 1, false};
  if (d->factors != LW_NO_VALUE) {
    lw_claim_cover(claim, product);
    result = product->outputs[0];
    claim->method = "weighted";
    const lw_node *sum = lw_sole_user(offer, result);
    if (summed_by(graph, sum)) {
      lw_claim_cover(claim, sum);
      d->summed = summed_by(graph, sum);
      result = sum->outputs[0];
      claim->method = "weighted_sum";
    }
  }
  claim->runner = &runner;
  claim->kernel = LW_KERNEL_NAME("grid_sample", x->dtype);
  claim->tier = lw_grid_tier(&offer->target->cpu);
  // Cubic has so many taps that one cache line for all of a tap's channels repays the transposes.
  const lw_moved_axis moved = lw_find_moved_axis(offer);
  d->is_planar = moved.axis == 1 && x->dtype == LW_F32 && node->attrs.fn != LW_GRID_CUBIC &&
                 lw_size_max(&graph->sizes, lw_dim_from_end(x, 1)) <= FEW_PLANES;
  if (d->is_planar) {
    claim->method = "planes";
    lw_claim_unmoved(&moved, claim, &runner);
  } else {
    lw_claim_read(claim, node->inputs[0], LW_NEED_ROWS);
    lw_claim_write(claim, result);
  }
  lw_claim_read(claim, node->inputs[1], LW_NEED_DENSE);
  lw_claim_read(claim, d->factors, LW_NEED_DENSE);
  return NULL;
}
