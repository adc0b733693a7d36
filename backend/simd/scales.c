// choose_scale, and dequantize of int8 to fp32, where each block is one long run of elements: under
// a scale for each row, say. Most such nodes are seen through by a layer, and never run.
#include "base/scales.h"

#include "backend/simd/engine.h"
#include "backend/simd/rows.h"
#include "fallback/wide.h"
#include "simd/convert/quantize.h"
#include "simd/reduce/reduce.h"

enum { LEAST_RUN = 32, PIECE = 4096 }; // an item is a piece of a block

typedef struct extremes {
  double low, high;
} extremes;

// Whether blocks span whole axes from some axis on, and single positions before it.
static bool has_long_runs(const lw_graph *graph, const lw_node *node) {
  const lw_type *x = lw_type_of(graph, node->inputs[0]);
  const lw_list *block = &node->attrs.quantize.block;
  int32_t axis = x->rank - 1;
  int64_t run = 1;
  for (; axis >= 0 && (block->at[axis] == 0 || block->at[axis] == x->dims[axis]); axis--)
    run = LW_MIN(run * LW_MIN(lw_size_min(&graph->sizes, x->dims[axis]), LEAST_RUN), LEAST_RUN);
  for (; axis >= 0; axis--)
    if (block->at[axis] != 1 && x->dims[axis] != 1) return false;
  return run >= LEAST_RUN;
}

static const lw_tensor *input(const lw_step *step, int32_t index) {
  const lw_node *node = lw_step_node(step);
  return index < node->input_count ? lw_step_tensor(step, node->inputs[index]) : NULL;
}

typedef struct blocks {
  size_t count, length, pieces; // of each
} blocks;

static lw_status reshape(lw_step *step, lw_error *error) {
  (void)error;
  blocks *b = step->state;
  const bool chooses = lw_step_node(step)->op == LW_OP_CHOOSE_SCALE;
  b->count = lw_tensor_count(chooses ? lw_step_tensor(step, step->writes[0]) : input(step, 1));
  b->length = lw_tensor_count(input(step, 0)) / b->count;
  b->pieces = lw_divide_up(b->length, PIECE);
  step->scratch_bytes = chooses ? b->count * b->pieces * sizeof(extremes) : 0;
  return LW_OK;
}

static void dequantize_piece(const lw_step *step, size_t block, size_t first, size_t count) {
  const lw_tensor *zeros = input(step, 2), *out = lw_step_tensor(step, step->writes[0]);
  const lw_quant quant = {
      .kind = LW_QUANT_STATIC,
      .storage = LW_I8,
      .levels = 1,
      .scale = ((const float *)input(step, 1)->data)[block],
      .zero = zeros ? (int32_t)lw_load_number(zeros->data, zeros->dtype, (ptrdiff_t)block) : 0};
  lw_quantize_kernels_for(&step->env->target.cpu)
      ->dequantize(&quant, lw_tensor_at(input(step, 0), (int64_t)first),
                   lw_tensor_at(out, (int64_t)first), count);
}

static extremes extremes_of(const lw_step *step, size_t first, size_t count) {
  const lw_reduce_kernels *kernels = lw_reduce_kernels_for(&step->env->target.cpu);
  const void *x = lw_tensor_at(input(step, 0), (int64_t)first);
  lw_reduction job = {.fn = LW_REDUCE_MIN, .dtype = input(step, 0)->dtype, .run = {count, {1}}};
  const double low = kernels->summarize(&job, x).real;
  job.fn = LW_REDUCE_MAX;
  return (extremes){low, kernels->summarize(&job, x).real};
}

static void do_pieces(void *user, size_t thread, size_t begin, size_t end) {
  (void)thread;
  const lw_step *step = user;
  const blocks *b = step->state;
  for (size_t item = begin; item < end; item++) {
    const size_t block = item / b->pieces, skipped = item % b->pieces * PIECE;
    const size_t first = block * b->length + skipped, count = LW_MIN(b->length - skipped, PIECE);
    if (step->scratch_bytes)
      ((extremes *)step->scratch)[item] = extremes_of(step, first, count);
    else
      dequantize_piece(step, block, first, count);
  }
}

static void choose(const lw_step *step, size_t block, const extremes *pieces, size_t count) {
  const lw_node *node = lw_step_node(step);
  extremes all = {0, 0};
  for (size_t i = 0; i < count; i++) {
    if (pieces[i].low < all.low || isnan(pieces[i].low)) all.low = pieces[i].low;
    if (pieces[i].high > all.high) all.high = pieces[i].high;
  }
  const lw_scale chosen = lw_choose_scale(&node->attrs, input(step, 0)->dtype, all.low, all.high);
  lw_wide_store(lw_step_tensor(step, node->outputs[0]), (ptrdiff_t)block, 1,
                &(lw_wide){.real = chosen.scale});
  lw_wide_store(lw_step_tensor(step, node->outputs[1]), (ptrdiff_t)block, 1,
                &(lw_wide){.whole = chosen.zero});
}

static lw_status run(lw_step *step, lw_error *error) {
  (void)error;
  const blocks *b = step->state;
  lw_parallel_ranges_exact(step->env->pool, b->count * b->pieces, b->count * b->length / 3,
                           do_pieces, step);
  for (size_t block = 0; step->scratch_bytes && block < b->count; block++)
    choose(step, block, (const extremes *)step->scratch + block * b->pieces, b->pieces);
  return LW_OK;
}

static bool zeros_fit_int8(const lw_graph *graph, lw_value zeros) {
  const lw_node *choice = lw_made_by(graph, zeros, LW_OP_CHOOSE_SCALE);
  if (!choice) return lw_dtype_of(graph, zeros) == LW_I8;
  return zeros == choice->outputs[1] && choice->attrs.quantize.min >= INT8_MIN &&
         choice->attrs.quantize.max <= INT8_MAX;
}

static bool dequantizes_int8(const lw_graph *graph, const lw_node *node) {
  const bool has_zeros = node->input_count > 2 && node->inputs[2] != LW_NO_VALUE;
  return lw_dtype_of(graph, node->inputs[0]) == LW_I8 && node->attrs.dtype == LW_F32 &&
         lw_dtype_of(graph, node->inputs[1]) == LW_F32 && node->attrs.quantize.levels == 1 &&
         (!has_zeros || zeros_fit_int8(graph, node->inputs[2]));
}

const char *lw_simd_claim_scales(const lw_offer *offer, lw_claim *claim) {
  static const lw_runner runner = {.state_bytes = sizeof(blocks), .reshape = reshape, .run = run};
  const lw_node *node = offer->node;
  const lw_dtype dtype = lw_dtype_of(offer->graph, node->inputs[0]);
  const bool chooses = node->op == LW_OP_CHOOSE_SCALE;
  lw_quant quant;
  if (!chooses && !lw_match_static_int8(offer->graph, node, &quant))
    return "it has one constant scale";
  if (!(chooses ? lw_computes_in_f32(dtype) : dequantizes_int8(offer->graph, node)))
    return "no SIMD kernel has these types";
  if (!has_long_runs(offer->graph, node)) return "its blocks are not long runs";
  claim->runner = &runner;
  claim->kernel = chooses ? LW_KERNEL_NAME("choose_scale", dtype) : "dequantize.int8.rows";
  claim->tier = lw_quantize_tier(&offer->target->cpu);
  for (int32_t i = 0; i < node->input_count; i++)
    lw_claim_read(claim, node->inputs[i], LW_NEED_DENSE);
  for (int32_t i = 0; i < node->output_count; i++) lw_claim_write(claim, node->outputs[i]);
  return NULL;
}
