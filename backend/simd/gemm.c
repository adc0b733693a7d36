// Claims a GEMM with its epilogue, and turns that into the kernels' terms.
#include "backend/simd/gemm.h"

#include <math.h>

static lw_value bias_of(const lw_node *node) {
  return node->op == LW_OP_LINEAR || node->op == LW_OP_CONV ? node->inputs[2] : LW_NO_VALUE;
}

// There is one activation: before an operand, or after one that is added.
static bool float_test(const lw_offer *offer, const lw_claim *claim, const lw_fusion *so_far,
                       lw_epilogue_role role, const lw_node *next) {
  (void)offer, (void)claim;
  if (role != LW_ACTIVATES) return role == LW_SCALES || role == LW_COMBINES;
  return !so_far->first.activation && !so_far->multiplies && lw_is_activation(next->attrs.fn) &&
         !isnan((float)next->attrs.unary.alpha) && !isnan((float)next->attrs.unary.beta);
}

static void read_columns(lw_claim *claim, const lw_fusion *fusion) {
  const lw_value by_column[] = {bias_of(fusion->node), fusion->scale, fusion->shift};
  for (size_t i = 0; i < LW_COUNT_OF(by_column); i++)
    lw_claim_read(claim, by_column[i], LW_NEED_DENSE);
}

const char *lw_claim_gemm(const lw_offer *offer, lw_claim *claim, const lw_layer *layer,
                          lw_projection_test *joins, lw_need input_need) {
  const lw_graph *graph = offer->graph;
  if (!lw_computes_in_f32(lw_dtype_of(graph, offer->node->inputs[0])))
    return "the GEMM kernels take only fp32, fp16 and bf16";
  const bool is_static = lw_is_static(layer);
  lw_gemm_detail *detail = LW_DETAIL(claim, lw_gemm_detail);
  const lw_projections *all = &detail->projections;
  lw_see_through_input(claim, &layer->a);
  lw_see_through_input(claim, &layer->bias);
  *detail = (lw_gemm_detail){
      lw_cover_projections(offer, claim, is_static ? lw_requantization_test : float_test, joins),
      layer->a.source};
  // The result may take the operand's memory, since each element is finished only once.
  const lw_value operand = all->count == 1 ? all->at[0].operand : LW_NO_VALUE;
  lw_claim_read(claim, operand, LW_NEED_DENSE);
  claim->in_place = operand != LW_NO_VALUE && !is_static;
  for (const lw_fusion *f = all->at; f < all->at + all->count; f++) {
    if (layer->b.quant.kind)
      lw_claim_see_through(claim, lw_info(graph, f->node->inputs[1])->producer);
    if (!is_static) read_columns(claim, f);
    lw_claim_write(claim, f->output);
  }
  lw_claim_read(claim, detail->input, input_need);
  claim->type = lw_weight_type_name(graph, layer);
  claim->scheme = is_static               ? "static"
                  : layer->converted      ? lw_conversion_name(layer)
                  : layer->a.choose_scale ? "dynamic"
                  : layer->a.quant.kind   ? "blocks"
                                          : NULL;
  claim->tier =
      lw_layer_tier(graph, &offer->target->cpu, layer, lw_largest_gemm(graph, offer->node));
  return NULL;
}

static bool test_without_operand(const lw_offer *offer, const lw_claim *claim,
                                 const lw_fusion *so_far, lw_epilogue_role role,
                                 const lw_node *next) {
  return role != LW_COMBINES && float_test(offer, claim, so_far, role, next);
}

lw_fusion lw_cover_next_layer(const lw_offer *next, lw_claim *claim) {
  const lw_fusion fusion = lw_cover_epilogue(next, claim, test_without_operand);
  read_columns(claim, &fusion);
  claim->writes[0] = fusion.output;
  return fusion;
}

lw_status lw_prepare_epilogue(lw_step *step, const lw_layer *layer, const lw_fusion *fusion,
                              lw_epilogue *epilogue, lw_error *error) {
  *epilogue = (lw_epilogue){.activation = LW_NO_ACTIVATION,
                            .dtype = lw_dtype_of(step->env->graph, fusion->output)};
  if (lw_is_static(layer)) return lw_prepare_requantization(step, layer, fusion, epilogue, error);
  const lw_node *unary =
      fusion->first.activation ? fusion->first.activation : fusion->last.activation;
  if (unary)
    epilogue->activation = (lw_activation){unary->attrs.fn, (float)unary->attrs.unary.alpha,
                                           (float)unary->attrs.unary.beta};
  if (fusion->operand != LW_NO_VALUE)
    epilogue->combine = fusion->multiplies         ? LW_MULTIPLY_AFTER
                        : fusion->first.activation ? LW_ADD_AFTER
                                                   : LW_ADD_BEFORE;
  return LW_OK;
}

static lw_by_column by_column(const lw_step *step, lw_value value) {
  const lw_tensor *tensor = lw_step_tensor(step, value);
  if (!tensor) return (lw_by_column){0};
  return (lw_by_column){tensor->data, tensor->dtype, lw_tensor_count(tensor) == 1};
}

void lw_bind_epilogue(const lw_step *step, const lw_fusion *fusion, lw_epilogue *epilogue) {
  epilogue->output = lw_step_tensor(step, fusion->output)->data;
  if (epilogue->combine) epilogue->operand = lw_step_tensor(step, fusion->operand)->data;
  // A static layer's numbers are packed.
  if (lw_step_tensor(step, lw_gemm_detail_of(step)->input)->dtype == LW_I8) return;
  epilogue->bias = by_column(step, bias_of(fusion->node));
  epilogue->scale = by_column(step, fusion->scale);
  epilogue->shift = by_column(step, fusion->shift);
}
