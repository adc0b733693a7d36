// Batched matrix products. The second operand is packed a block at a time, as it is needed.
#include "backend/simd/engine.h"
#include "backend/simd/gemm.h"

static const lw_tensor *input_of(const lw_step *step, int32_t index) {
  return lw_step_tensor(step, lw_step_node(step)->inputs[index]);
}

// The stride of a tensor along an axis of the result, which has `rank` axes.
static ptrdiff_t stride_along(const lw_tensor *tensor, int32_t rank, int32_t axis) {
  const int32_t own = axis - (rank - tensor->rank);
  return own >= 0 && tensor->dims[own] != 1 ? tensor->strides[own] : 0;
}

static lw_status reshape(lw_step *step, lw_error *error) {
  (void)error;
  const lw_tensor a = lw_upcast_layout(input_of(step, 0)), *b = input_of(step, 1);
  const lw_tensor *result = lw_step_tensor(step, step->writes[0]);
  const int32_t last = result->rank - 1;
  lw_gemm *product = step->state;
  *product = (lw_gemm){.batches = {.operands = 3},
                       .rows = {.operands = 2},
                       .run_length = (size_t)a.dims[a.rank - 1],
                       .part_count = 1};
  // Where `b` repeats, a batch is only more rows.
  for (int32_t axis = 0; axis < last; axis++) {
    const ptrdiff_t weights = axis < last - 1 ? stride_along(b, result->rank, axis) : 0;
    const ptrdiff_t rows = (ptrdiff_t)lw_tensor_span(result, axis + 1, last);
    lw_loops_add(
        weights ? &product->batches : &product->rows,
        &(lw_loop){result->dims[axis], {stride_along(&a, result->rank, axis), rows, weights}});
  }
  product->parts[0] = (lw_gemm_part){
      .weights = {.matrix = {NULL, b->dtype, b->strides[b->rank - 1], b->strides[b->rank - 2],
                             result->dims[last], product->run_length},
                  .expand = lw_expand_matrix},
      .output_stride = (size_t)result->dims[last]};
  lw_reshape_gemm(step, product, input_of(step, 0));
  return LW_OK;
}

static lw_status run(lw_step *step, lw_error *error) {
  (void)error;
  lw_gemm *product = step->state;
  product->parts[0].weights.matrix.data = input_of(step, 1)->data;
  product->parts[0].epilogue = lw_fusion_epilogue(step, LW_DETAIL(step->claim, const lw_fusion));
  lw_run_gemm(step, product, input_of(step, 0));
  return LW_OK;
}

const char *lw_simd_claim_matmul(const lw_offer *offer, lw_claim *claim) {
  static const lw_runner runner = {sizeof(lw_gemm), NULL, reshape, run, NULL};
  const lw_node *node = offer->node;
  const lw_dtype dtype = lw_dtype_of(offer->graph, node->inputs[0]);
  if (!lw_computes_in_f32(dtype)) return "the matrix kernels take only fp32, fp16 and bf16";
  claim->runner = &runner;
  claim->tier = lw_float_tier(&offer->target->cpu);
  claim->kernel = LW_TYPED_NAME("matmul", dtype);
  *LW_DETAIL(claim, lw_fusion) = lw_claim_fusion(offer, claim);
  lw_claim_read(claim, node->inputs[0], LW_NEED_ROWS);
  lw_claim_read(claim, node->inputs[1], LW_NEED_ANY);
  return NULL;
}
