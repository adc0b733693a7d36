#include "simd/epilogue.h"

#include "simd/vec_math.h"

// Vectors that go through the arithmetic side by side.
enum { VECTORS = 2 };

LW_INLINE vf32 hardsigmoid(vf32 x) {
  const vf32 ramp = vf32_clamp(vf32_add(x, vf32_set(3.0f)), vf32_zero(), vf32_set(6.0f));
  return vf32_mul(ramp, vf32_set(1.0f / 6));
}

LW_INLINE vf32 activate(lw_unary fn, vf32 x, vf32 alpha, vf32 beta) {
  switch (fn) {
  case LW_UNARY_GELU:
    return vf32_gelu(x);
  case LW_UNARY_GELU_TANH:
    return vf32_gelu_tanh(x);
  case LW_UNARY_SILU:
    return vf32_silu(x);
  case LW_UNARY_SIGMOID:
    return vf32_sigmoid(x);
  case LW_UNARY_TANH:
    return vf32_tanh(x);
  case LW_UNARY_HARDSWISH:
    return vf32_mul(x, hardsigmoid(x));
  case LW_UNARY_HARDSIGMOID:
    return hardsigmoid(x);
  case LW_UNARY_LEAKY_RELU:
    return vf32_select(vf32_lt(vf32_zero(), x), x, vf32_mul(x, alpha));
  default:
    return vf32_clamp(x, alpha, beta);
  }
}

LW_INLINE vf32 load_columns(const lw_by_column *numbers, float absent, size_t column,
                            size_t count) {
  if (!numbers->data) return vf32_set(absent);
  if (!numbers->uniform) return vf32_load_upto(numbers->dtype, numbers->data, column, count);
  return vf32_set(vf32_first(vf32_load_upto(numbers->dtype, numbers->data, 0, 1)));
}

// Every row of `vectors` vectors, of `count` columns each, from column `first` of the sums on.
LW_INLINE void finish_columns(const lw_epilogue *epilogue, const lw_sums *sums, lw_dtype dtype,
                              lw_unary fn, size_t first, int vectors, size_t count) {
  const size_t column = sums->column + first, stride = sums->stride, rows = sums->rows;
  const vf32 alpha = vf32_set(epilogue->activation.alpha);
  const vf32 beta = vf32_set(epilogue->activation.beta);
  const lw_combine combine = epilogue->combine;
  const void *operand = epilogue->operand;
  void *output = epilogue->output;
  const ptrdiff_t *offsets = sums->offsets;
  const float *from = sums->sums + first;

  vf32 bias[VECTORS], scale[VECTORS], shift[VECTORS];
  for (int v = 0; v < vectors; v++) {
    bias[v] = load_columns(&epilogue->bias, -0.0f, column + v * LW_LANES, count);
    scale[v] = load_columns(&epilogue->scale, 1.0f, column + v * LW_LANES, count);
    shift[v] = load_columns(&epilogue->shift, -0.0f, column + v * LW_LANES, count);
  }
  for (size_t row = 0; row < rows; row++) {
    const size_t at = (size_t)offsets[row] + column;
    vf32 x[VECTORS], other[VECTORS];
    for (int v = 0; v < vectors; v++) {
      x[v] = vf32_load_upto(LW_F32, from, row * stride + v * LW_LANES, count);
      x[v] = vf32_fma(vf32_add(x[v], bias[v]), scale[v], shift[v]);
      other[v] = combine ? vf32_load_upto(dtype, operand, at + v * LW_LANES, count) : x[v];
      if (combine == LW_ADD_BEFORE) x[v] = vf32_add(x[v], other[v]);
    }
    for (int v = 0; v < vectors; v++) x[v] = activate(fn, x[v], alpha, beta);
    for (int v = 0; v < vectors; v++) {
      if (combine == LW_ADD_AFTER) x[v] = vf32_add(x[v], other[v]);
      if (combine == LW_MULTIPLY_AFTER) x[v] = vf32_mul(x[v], other[v]);
      vf32_store_upto(dtype, output, at + v * LW_LANES, x[v], count);
    }
  }
}

LW_INLINE void finish_whole(const lw_epilogue *epilogue, const lw_sums *sums, size_t columns,
                            lw_dtype dtype, lw_unary fn) {
  for (size_t first = 0; first < columns; first += VECTORS * LW_LANES)
    finish_columns(epilogue, sums, dtype, fn, first, VECTORS, LW_LANES);
}

// Beside the longer activations, a test of the type costs nothing.
static void finish(const lw_epilogue *epilogue, const lw_sums *sums) {
  const size_t whole = sums->columns - sums->columns % (VECTORS * LW_LANES);
  const lw_dtype dtype = epilogue->dtype;
  const lw_unary fn = epilogue->activation.fn;
  if (fn != LW_UNARY_CLAMP)
    finish_whole(epilogue, sums, whole, dtype, fn);
  else if (dtype == LW_F32)
    finish_whole(epilogue, sums, whole, LW_F32, LW_UNARY_CLAMP);
  else if (dtype == LW_F16)
    finish_whole(epilogue, sums, whole, LW_F16, LW_UNARY_CLAMP);
  else
    finish_whole(epilogue, sums, whole, LW_BF16, LW_UNARY_CLAMP);
  for (size_t first = whole; first < sums->columns; first += LW_LANES)
    finish_columns(epilogue, sums, dtype, fn, first, 1, sums->columns - first);
}

const lw_epilogue_kernels LW_ISA_SYMBOL(lw_epilogue_kernels) = {.name = "epilogue_" LW_ISA_NAME,
                                                                .finish = finish};
