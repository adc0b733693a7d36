// Linear layers and embeddings with quantized weights. A tied pair shares one packed form.
#include "graph/quantized.h"

#include "backend/simd/engine.h"
#include "backend/simd/gemm.h"
#include "backend/weights/weights.h"
#include "base/quantized_values.h"
#include "simd/gemm/quantized_gemm.h"

// Weights.

static const char *refuse_weight(const lw_graph *graph, const lw_quantized_weight *weight) {
  if (!lw_computes_in_f32(lw_dtype_of(graph, weight->dequantize->outputs[0])))
    return "the quantized kernels take only fp32, fp16 and bf16";
  if (weight->zero == LW_NO_VALUE)
    return weight->format == LW_U8 ? "uint8 weights need uint8 zero points" : NULL;
  if (lw_is_fp6(weight->format)) return "FP6 weights must have no zero points";
  const lw_dtype zero = lw_dtype_of(graph, weight->zero);
  const bool fits = weight->format == LW_U8 ? zero == LW_U8 : zero == LW_I8 || zero == LW_I4;
  return fits ? NULL : "the zero points do not fit the type of the weights";
}

static lw_activations activations_of(const lw_target *target, const lw_quantized_linear *linear) {
  if (linear->weight.format == LW_FP6_E3M2) return LW_FLOAT_ACTIVATIONS;
  if (linear->input.kind == LW_PER_TOKEN_INPUT) return LW_SCALED_BY_ROW;
  if (linear->input.kind == LW_PER_TENSOR_INPUT) return LW_SCALED_AS_ONE;
  const bool requantizes = linear->input.kind == LW_STATIC_INPUT;
  return target->int8_activations && !requantizes ? LW_SCALED_BY_BLOCK : LW_FLOAT_ACTIVATIONS;
}

typedef struct packer {
  const lw_env *env;
  const lw_qpanel_layout *layout;
  lw_code_source source;
  char *packed;
} packer;

static void pack_task(void *user, size_t thread, size_t index) {
  (void)thread;
  const packer *p = user;
  lw_pack_qpanel(p->layout, &p->source, index, p->packed + index * p->layout->panel_bytes);
}

static void fill_panels(const void *user, const lw_tensor *const *sources, void *packed) {
  packer p = *(const packer *)user;
  p.source.codes = sources[0];
  p.source.scales = sources[1];
  p.source.zeros = sources[2];
  p.packed = packed;
  lw_parallel_exact(p.env->pool, p.layout->panels, pack_task, &p);
}

static lw_status pack_codes(lw_step *step, const lw_quantized_weight *weight,
                            lw_activations activations, lw_qpanels *codes, lw_error *error) {
  const lw_dtype scale = lw_dtype_of(step->env->graph, weight->scale);
  const lw_qpanel_layout *layout = &codes->layout;
  codes->layout = (lw_qpanel_layout){
      .format = weight->format == LW_U8 ? LW_I8 : weight->format,
      .scale_dtype = scale == LW_F64 || weight->levels != 1 ? LW_F32 : scale,
      .asymmetric = weight->zero != LW_NO_VALUE,
      .columns = weight->rows,
      .depth = weight->depth,
      .group = weight->group,
  };
  lw_plan_codes(codes, activations, &step->env->target.cpu);
  lw_packing packing = {
      .layout = "codes",
      .parameters = {[1] = (int64_t)layout->width,
                     (int64_t)layout->span_qblocks,
                     layout->bias,
                     (int64_t)weight->group,
                     (int64_t)weight->row_group},
      .source_count = 3,
      .sources = {weight->codes, weight->scale, weight->zero},
      .bytes = layout->panels * layout->panel_bytes,
      .fill = fill_panels,
      .user =
          &(packer){
              step->env, layout, {.row_group = weight->row_group, .levels = weight->levels}, NULL},
  };
  memcpy(&packing.parameters[0], &weight->levels, sizeof weight->levels);
  return lw_pack(step, &packing, &codes->panels, error);
}

#define FORMAT_NAME(before, format, after)                                                         \
  ((format) == LW_I4         ? before ".int4" after                                                \
   : (format) == LW_FP6_E2M3 ? before ".e2m3" after                                                \
   : (format) == LW_FP6_E3M2 ? before ".e3m2" after                                                \
                             : before ".int8" after)

// Linear layers.

typedef struct linear_detail {
  lw_projections projections;
  lw_activations activations;
  lw_value input;
} linear_detail;

typedef struct linear_state {
  lw_quantized_gemm product;
  bool expands; // many rows of float activations go to the float product instead
  lw_gemm floats;
} linear_state;

static const linear_detail *detail_of(const lw_step *step) {
  return LW_DETAIL(step->claim, const linear_detail);
}

static lw_status prepare_linear(lw_step *step, lw_error *error) {
  const linear_detail *detail = detail_of(step);
  linear_state *state = step->state;
  lw_quantized_gemm *product = &state->product;
  product->activations = detail->activations;
  product->dtype = lw_dtype_of(step->env->graph, detail->input);
  product->part_count = (size_t)detail->projections.count;
  product->gated = detail->projections.gated;
  for (size_t i = 0; i < product->part_count; i++) {
    lw_quantized_linear linear;
    lw_match_quantized_linear(step->env->graph, detail->projections.at[i].node, &linear);
    LW_TRY(pack_codes(step, &linear.weight, detail->activations, &product->weights[i], error));
    lw_measure_codes(&product->weights[i], detail->activations, &step->env->target.cpu);
    lw_use_codes(&state->floats, i, &product->weights[i]);
    if (!lw_input_is_dynamic(&linear.input)) continue;
    product->choose_scale = &linear.input.choose_scale->attrs;
    product->min = (int32_t)linear.input.quantize->attrs.quantize.min;
    product->max = (int32_t)linear.input.quantize->attrs.quantize.max;
  }
  return LW_OK;
}

static lw_status reshape_linear(lw_step *step, lw_error *error) {
  (void)error;
  const linear_detail *detail = detail_of(step);
  const lw_tensor *input = lw_step_tensor(step, detail->input);
  linear_state *state = step->state;
  lw_quantized_gemm *product = &state->product;
  product->rows = lw_tensor_span(input, 0, input->rank - 1);
  state->expands = detail->activations == LW_FLOAT_ACTIVATIONS && product->rows > LW_GEMV_ROWS;
  if (state->expands) {
    lw_reshape_linears(step, &state->floats, &detail->projections, input);
    return LW_OK;
  }
  const size_t threads = step->env->threads;
  lw_plan_quantized_gemm(product, &step->env->target.cpu, threads);
  step->scratch_bytes = product->plan.prepared_bytes + threads * product->plan.scratch_bytes;
  step->flops = 0;
  for (size_t i = 0; i < product->part_count; i++)
    step->flops += 2 * (uint64_t)lw_tensor_count(input) * product->weights[i].layout.columns;
  return LW_OK;
}

// The step's scratch holds the prepared input, and then each thread's share.
typedef struct running {
  const lw_quantized_gemm *product;
  char *scratch;
  size_t input_tasks;
} running;

static void *share_of(const running *r, size_t thread) {
  return r->scratch + r->product->plan.prepared_bytes + thread * r->product->plan.scratch_bytes;
}

static lw_range join_ranges(lw_range a, lw_range b) {
  return isnan(a.low) ? a : (lw_range){LW_MIN(a.low, b.low), LW_MAX(a.high, b.high)};
}

static void measure_task(void *user, size_t thread, size_t index) {
  const running *r = user;
  const lw_quantized_gemm *product = r->product;
  const size_t count = product->rows * product->weights[0].layout.depth;
  const size_t begin = lw_task_begin(count, r->input_tasks, index);
  const size_t end = lw_task_begin(count, r->input_tasks, index + 1);
  const char *first = (const char *)product->input + begin * lw_dtype_size(product->dtype);
  lw_range *range = share_of(r, thread);
  *range = join_ranges(*range, product->plan.quantize->range(first, product->dtype, end - begin));
}

static lw_range measure_input(const lw_env *env, running *r) {
  lw_range range = {0, 0};
  for (size_t thread = 0; thread < env->threads; thread++) *(lw_range *)share_of(r, thread) = range;
  lw_parallel(env->pool, r->input_tasks, measure_task, r);
  for (size_t thread = 0; thread < env->threads; thread++)
    range = join_ranges(range, *(lw_range *)share_of(r, thread));
  return range;
}

static void prepare_task(void *user, size_t thread, size_t index) {
  (void)thread;
  const running *r = user;
  const size_t tiles = r->product->plan.tiles;
  const size_t end = lw_task_begin(tiles, r->input_tasks, index + 1);
  for (size_t tile = lw_task_begin(tiles, r->input_tasks, index); tile < end; tile++)
    lw_prepare_input_tile(r->product, tile, r->scratch);
}

static void multiply_task(void *user, size_t thread, size_t index) {
  const running *r = user;
  lw_run_quantized_task(r->product, index, r->scratch, share_of(r, thread));
}

static lw_status run_linear(lw_step *step, lw_error *error) {
  (void)error;
  const linear_detail *detail = detail_of(step);
  const lw_tensor *input = lw_step_tensor(step, detail->input);
  linear_state *state = step->state;
  if (state->expands) {
    lw_run_linears(step, &state->floats, &detail->projections, input);
    return LW_OK;
  }
  lw_quantized_gemm *product = &state->product;
  product->input = input->data;
  for (size_t i = 0; i < product->part_count; i++)
    product->epilogues[i] = lw_fusion_epilogue(step, &detail->projections.at[i]);
  running r = {product, step->scratch,
               lw_task_count(step->env->pool, product->plan.tiles, lw_tensor_count(input))};
  if (product->activations == LW_SCALED_AS_ONE) product->range = measure_input(step->env, &r);
  lw_parallel(step->env->pool, r.input_tasks, prepare_task, &r);
  lw_parallel(step->env->pool, product->plan.tasks, multiply_task, &r);
  return LW_OK;
}

// Siblings must be able to share the prepared input.
static bool is_like_offered(const lw_offer *offer, const lw_node *projection) {
  lw_quantized_weight own, other;
  return lw_match_quantized_weight(offer->graph, offer->node->inputs[1], &own) &&
         lw_match_quantized_weight(offer->graph, projection->inputs[1], &other) &&
         !refuse_weight(offer->graph, &other) && own.format == other.format &&
         own.group == other.group;
}

static const char *linear_name(lw_dtype format, lw_activations activations) {
  if (activations == LW_FLOAT_ACTIVATIONS) return FORMAT_NAME("linear", format, "");
  if (activations == LW_SCALED_BY_BLOCK) return FORMAT_NAME("linear", format, ".blocks");
  return FORMAT_NAME("linear", format, ".dynamic");
}

const char *lw_simd_claim_quantized_linear(const lw_offer *offer, lw_claim *claim) {
  static const lw_runner runner = {sizeof(linear_state), prepare_linear, reshape_linear, run_linear,
                                   NULL};
  lw_quantized_linear linear;
  if (!lw_match_quantized_linear(offer->graph, offer->node, &linear))
    return "the weight is not a quantized constant";
  const char *reason = refuse_weight(offer->graph, &linear.weight);
  if (reason) return reason;

  linear_detail *detail = LW_DETAIL(claim, linear_detail);
  detail->activations = activations_of(offer->target, &linear);
  detail->input = offer->node->inputs[0];
  if (detail->activations == LW_SCALED_BY_ROW || detail->activations == LW_SCALED_AS_ONE) {
    if (!lw_computes_in_f32(lw_dtype_of(offer->graph, linear.input.source)))
      return "the quantized kernels take only fp32, fp16 and bf16";
    detail->input = linear.input.source;
    lw_see_through_input(claim, &linear.input);
  }
  claim->runner = &runner;
  claim->tier = lw_integer_tier(&offer->target->cpu);
  claim->kernel = linear_name(linear.weight.format, detail->activations);
  detail->projections = lw_claim_projections(offer, claim, is_like_offered);
  for (int32_t i = 0; i < detail->projections.count; i++) {
    const lw_value weight = detail->projections.at[i].node->inputs[1];
    lw_claim_see_through(claim, lw_made_by(offer->graph, weight, LW_OP_DEQUANTIZE));
  }
  lw_claim_read(claim, detail->input, LW_NEED_DENSE);
  return NULL;
}

// Embeddings.

typedef struct embedding_detail {
  lw_quantized_weight table;
  lw_activations activations; // of the tied linear layer, which decide the packed form
} embedding_detail;

static lw_status prepare_embedding(lw_step *step, lw_error *error) {
  const embedding_detail *detail = LW_DETAIL(step->claim, const embedding_detail);
  const lw_status status =
      pack_codes(step, &detail->table, detail->activations, step->state, error);
  step->packed_bytes = 0; // a call reads only the rows that it picks
  return status;
}

typedef struct gathering {
  const lw_qpanels *table;
  const lw_tensor *indices, *output;
  size_t count, tasks;
} gathering;

static int64_t index_at(const lw_tensor *indices, size_t position) {
  return indices->dtype == LW_I64 ? ((const int64_t *)indices->data)[position]
                                  : ((const int32_t *)indices->data)[position];
}

static void gather_task(void *user, size_t thread, size_t index) {
  (void)thread;
  const gathering *g = user;
  const lw_qpanel_layout *layout = &g->table->layout;
  const size_t end = lw_task_begin(g->count, g->tasks, index + 1);
  for (size_t i = lw_task_begin(g->count, g->tasks, index); i < end; i++) {
    const int64_t row = index_at(g->indices, i);
    lw_unpack_column(layout, g->table->panels, (size_t)row + (row < 0 ? layout->columns : 0),
                     g->output->dtype, lw_tensor_at(g->output, (int64_t)(i * layout->depth)));
  }
}

static lw_status run_embedding(lw_step *step, lw_error *error) {
  const lw_node *node = lw_step_node(step);
  gathering g = {.table = step->state,
                 .indices = lw_step_tensor(step, node->inputs[1]),
                 .output = lw_step_tensor(step, node->outputs[0])};
  g.count = lw_tensor_count(g.indices);
  const int64_t rows = (int64_t)g.table->layout.columns;
  for (size_t i = 0; i < g.count; i++) {
    const int64_t row = index_at(g.indices, i);
    if (row >= rows || row < (node->attrs.index.wrap ? -rows : 0))
      return lw_fail(error, LW_BAD_DATA, "index %lld is out of range for an axis of size %lld",
                     (long long)row, (long long)rows);
  }
  g.tasks = lw_task_count(step->env->pool, g.count, 5 * lw_tensor_count(g.output));
  lw_parallel_exact(step->env->pool, g.tasks, gather_task, &g);
  return LW_OK;
}

static lw_activations tied_activations(const lw_offer *offer) {
  const lw_value table = offer->node->inputs[0];
  const lw_node *user;
  for (size_t i = 0; (user = lw_user(offer, table, i)); i++) {
    lw_quantized_linear linear;
    if (lw_match_quantized_linear(offer->graph, user, &linear) && user->inputs[1] == table)
      return activations_of(offer->target, &linear);
  }
  return LW_FLOAT_ACTIVATIONS;
}

const char *lw_simd_claim_quantized_embedding(const lw_offer *offer, lw_claim *claim) {
  static const lw_runner runner = {sizeof(lw_qpanels), prepare_embedding, NULL, run_embedding,
                                   NULL};
  embedding_detail *detail = LW_DETAIL(claim, embedding_detail);
  if (!lw_match_quantized_embedding(offer->graph, offer->node, &detail->table))
    return "the table is not a quantized constant";
  const char *reason = refuse_weight(offer->graph, &detail->table);
  if (reason) return reason;
  detail->activations = tied_activations(offer);
  claim->runner = &runner;
  claim->tier = lw_integer_tier(&offer->target->cpu);
  claim->kernel = FORMAT_NAME("embedding", detail->table.format, "");
  lw_claim_see_through(claim, detail->table.dequantize);
  lw_claim_read(claim, offer->node->inputs[1], LW_NEED_DENSE);
  lw_claim_write(claim, offer->node->outputs[0]);
  return NULL;
}
