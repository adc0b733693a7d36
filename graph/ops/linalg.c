// Fourier transforms, and solves and factors of matrices: their shape inference, work and rows.
#include <math.h>

#include "graph/ops/define.h"

static lw_status infer_fft(lw_inference *inference) {
  const lw_fft_attrs *attrs = &inference->attrs->fft;
  const int32_t kind = inference->attrs->fn, axis = inference->attrs->axis;
  lw_type *out = &inference->out[0];
  if (attrs->norm < 0 || attrs->norm > 2) return lw_refuse(inference, "'norm' must be 0, 1 or 2");
  if (kind != LW_FFT_REAL) {
    if (axis == --out->rank) return lw_refuse(inference, "the last axis holds complex numbers");
    LW_TRY(lw_require_equal(inference, out->dims[out->rank], 2,
                            "complex numbers need a last axis of two"));
  }
  if (kind == LW_FFT_COMPLEX && inference->in[1])
    return lw_refuse(inference, "a complex transform takes no window");
  LW_TRY(lw_require_vector(inference, 1, lw_like_first(inference), attrs->length));
  LW_TRY(lw_require_at_most(inference, 1, lw_least(inference, attrs->length, out->dims[axis]),
                            "a Fourier transform needs at least one point"));
  LW_TRY(lw_require_at_most(inference, attrs->length, LW_MAX_FFT_LENGTH,
                            "a Fourier transform may have at most 2^28 points"));
  out->dims[axis] = kind == LW_FFT_REAL ? lw_add(inference, lw_div(inference, attrs->length, 2), 1)
                                        : attrs->length;
  if (kind == LW_FFT_HERMITIAN) return LW_OK;
  if (out->rank == LW_MAX_RANK)
    return lw_fail(inference->error, LW_UNSUPPORTED, "a tensor's rank may be at most %d",
                   LW_MAX_RANK);
  out->dims[out->rank++] = 2;
  return LW_OK;
}

// Gives the first result an element for each matrix.
static lw_status infer_matrices(lw_inference *inference, lw_dtype dtype) {
  const lw_type *a = inference->in[0];
  inference->out[0].dtype = dtype;
  inference->out[0].rank -= 2;
  return lw_require_equal(inference, lw_dim_from_end(a, 1), lw_dim_from_end(a, 2),
                          "the matrices must be square");
}

static lw_status infer_solve(lw_inference *inference) {
  const lw_type *a = inference->in[0], *b = inference->in[1];
  LW_TRY(lw_require_dtypes(inference, 1, lw_like_first(inference)));
  LW_TRY(lw_require_rank(inference, 1, a->rank, a->rank));
  for (int32_t axis = 0; axis < a->rank - 1; axis++)
    LW_TRY(lw_require_equal(inference, b->dims[axis], a->dims[axis],
                            "the right-hand sides must have a row for each of the matrices'"));
  inference->out[1] = *b;
  return infer_matrices(inference, LW_I32);
}

static lw_status infer_determinant(lw_inference *inference) {
  LW_TRY(infer_matrices(inference, inference->in[0]->dtype));
  inference->out[1] = inference->out[0];
  return LW_OK;
}

static lw_status infer_cholesky(lw_inference *inference) {
  return infer_matrices(inference, LW_I32);
}

// At worst, two transforms of four times the length.
static double fft_terms(const lw_sized_node *n) {
  const lw_value result = n->node->outputs[0];
  return 16 * lw_work_count(n, result) * (1 + log2(lw_work_dim(n, result, n->node->attrs.axis)));
}

static double matrix_terms(const lw_sized_node *n) {
  const lw_value a = n->node->inputs[0];
  return (lw_work_count(n, a) + lw_work_count(n, n->node->outputs[1])) *
         lw_work_dim(n, a, lw_work_rank(n, a) - 1);
}

#define MATRICES .min_rank = 2, .two_outputs = true, .terms = matrix_terms

DEFINE_OP(fft, 1, 1, .functions = FUNCTIONS(LW_FFT_FUNCTIONS), .terms = fft_terms,
          .infer = infer_fft,
          .attrs = ATTRS(FN, AXIS, REQUIRED("length", SIZE, fft.length),
                         OPTIONAL("inverse", FLAG, fft.inverse, 0),
                         OPTIONAL("norm", INT, fft.norm, 0)));
DEFINE_OP(solve, 2, MATRICES, .functions = FUNCTIONS(LW_SOLVE_FUNCTIONS), .infer = infer_solve,
          .attrs = ATTRS(OPTIONAL("fn", FN, fn, LW_SOLVE_GENERAL)));
DEFINE_OP(determinant, 1, MATRICES, .dtypes = LW_FLOATS, .infer = infer_determinant,
          .attrs = ATTRS(OPTIONAL("log", FLAG, log, 0)));
DEFINE_OP(cholesky, 1, MATRICES, .dtypes = LW_FLOATS, .infer = infer_cholesky);
