#include "simd/gemm/epilogue.h"

#include "base/assert.h"
#include "base/tensor.h"
#include "simd/gemm/ukernels/requantize.h"
#include "simd/vec/math.h"

// Vectors that go through the arithmetic side by side. Only a clamp leaves registers for the most.
enum { VECTORS = 2, MOST_VECTORS = LW_LANES < 8 ? 4 : 2 };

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
    return vf32_hardswish(x);
  case LW_UNARY_HARDSIGMOID:
    return vf32_hardsigmoid(x);
  case LW_UNARY_LEAKY_RELU:
    return vf32_select(vf32_lt(vf32_zero(), x), x, vf32_mul(x, alpha));
  default:
    return vf32_clamp(x, alpha, beta);
  }
}

// These test the type once for all the vectors, each of which holds `count` columns.
LW_INLINE void load(lw_dtype dtype, const void *base, size_t at, int vectors, size_t count,
                    vf32 *x) {
  base = lw_float_at(dtype, base, (ptrdiff_t)at);
  if (dtype == LW_F32) {
    for (int v = 0; v < vectors; v++) x[v] = vf32_load_upto(LW_F32, base, v * LW_LANES, count);
  } else if (dtype == LW_F16) {
    for (int v = 0; v < vectors; v++) x[v] = vf32_load_upto(LW_F16, base, v * LW_LANES, count);
  } else {
    for (int v = 0; v < vectors; v++) x[v] = vf32_load_upto(LW_BF16, base, v * LW_LANES, count);
  }
}

LW_INLINE void store(lw_dtype dtype, void *base, int vectors, size_t count, const vf32 *x) {
  if (dtype == LW_F32) {
    for (int v = 0; v < vectors; v++) vf32_store_upto(LW_F32, base, v * LW_LANES, x[v], count);
  } else if (dtype == LW_F16) {
    for (int v = 0; v < vectors; v++) vf32_store_upto(LW_F16, base, v * LW_LANES, x[v], count);
  } else {
    for (int v = 0; v < vectors; v++) vf32_store_upto(LW_BF16, base, v * LW_LANES, x[v], count);
  }
}

LW_INLINE void load_columns(const lw_by_column *numbers, float absent, size_t column, int vectors,
                            size_t count, vf32 *x) {
  if (numbers->data && !numbers->uniform) {
    load(numbers->dtype, numbers->data, column, vectors, count, x);
    return;
  }
  if (numbers->data) absent = vf32_first(vf32_load_upto(numbers->dtype, numbers->data, 0, 1));
  for (int v = 0; v < vectors; v++) x[v] = vf32_set(absent);
}

// What the loops below are specialized for, where these are constants.
typedef struct variant {
  lw_dtype dtype;
  lw_unary fn;
  lw_combine combine;
  bool bias_only;     // there is no scale or shift
  bool no_activation; // the clamp is to infinities
} variant;

LW_INLINE void combine(variant as, const void *operand, size_t at, int vectors, size_t count,
                       vf32 *x) {
  vf32 other[MOST_VECTORS];
  load(as.dtype, operand, at, vectors, count, other);
  for (int v = 0; v < vectors; v++)
    x[v] = as.combine == LW_MULTIPLY_AFTER ? vf32_mul(x[v], other[v]) : vf32_add(x[v], other[v]);
}

// Every row of `vectors` vectors, of `count` columns each, from column `first` of the accumulators
// on.
LW_INLINE void finish_columns(const lw_epilogue *epilogue, const lw_accumulators *acc, variant as,
                              size_t first, int vectors, size_t count) {
  const size_t column = acc->column + first, stride = acc->stride;
  const vf32 alpha = vf32_set(epilogue->activation.alpha);
  const vf32 beta = vf32_set(epilogue->activation.beta);
  const size_t size = lw_float_size(as.dtype);
  const void *operand = as.combine ? (const char *)epilogue->operand + column * size : NULL;
  void *output = (char *)epilogue->output + column * size;
  const float *from = acc->acc + first;

  vf32 bias[MOST_VECTORS], scale[MOST_VECTORS], shift[MOST_VECTORS];
  load_columns(&epilogue->bias, -0.0f, column, vectors, count, bias);
  load_columns(&epilogue->scale, 1.0f, column, vectors, count, scale);
  load_columns(&epilogue->shift, -0.0f, column, vectors, count, shift);
  for (const ptrdiff_t *row = acc->offsets, *end = row + acc->rows; row < end; row++) {
    const size_t at = (size_t)*row;
    vf32 x[MOST_VECTORS];
    LW_UNROLL
    for (int v = 0; v < vectors; v++) {
      x[v] = vf32_add(vf32_load_upto(LW_F32, from, v * LW_LANES, count), bias[v]);
      if (!as.bias_only) x[v] = vf32_fma(x[v], scale[v], shift[v]);
    }
    if (as.combine == LW_ADD_BEFORE) combine(as, operand, at, vectors, count, x);
    LW_UNROLL
    for (int v = 0; v < vectors; v++) {
      if (!as.no_activation) x[v] = activate(as.fn, x[v], alpha, beta);
#ifdef LW_ISA_NEON
      // Or GCC loads the next vector's terms early, and then copies them.
      __asm__ volatile("" : "+w"(x[v]));
#endif
    }
    if (as.combine && as.combine != LW_ADD_BEFORE) combine(as, operand, at, vectors, count, x);
    store(as.dtype, (char *)output + at * size, vectors, count, x);
    from += stride;
  }
}

LW_INLINE int vectors_of(variant as) { return as.fn == LW_UNARY_CLAMP ? MOST_VECTORS : VECTORS; }

LW_INLINE void finish_whole(const lw_epilogue *epilogue, const lw_accumulators *acc, variant as) {
  const size_t step = (size_t)vectors_of(as) * LW_LANES;
  for (size_t first = 0; first + step <= acc->columns; first += step)
    finish_columns(epilogue, acc, as, first, vectors_of(as), LW_LANES);
}

LW_INLINE void finish_tail(const lw_epilogue *epilogue, const lw_accumulators *acc, variant as) {
  size_t first = acc->columns - acc->columns % ((size_t)vectors_of(as) * LW_LANES);
  for (; first + LW_LANES <= acc->columns; first += LW_LANES)
    finish_columns(epilogue, acc, as, first, 1, LW_LANES);
  if (first < acc->columns) finish_columns(epilogue, acc, as, first, 1, acc->columns - first);
}

LW_INLINE void finish_clamped(const lw_epilogue *epilogue, const lw_accumulators *acc, variant as) {
  if (epilogue->combine) {
    as.combine = LW_ADD_BEFORE;
    finish_whole(epilogue, acc, as);
  } else {
    finish_whole(epilogue, acc, as);
  }
}

// The usual epilogues get loops with no tests and no idle arithmetic. Returns false for the others.
LW_INLINE bool finish_usual(lw_dtype dtype, const lw_epilogue *epilogue,
                            const lw_accumulators *acc) {
  const lw_activation f = epilogue->activation;
  const bool bias_only = !epilogue->scale.data && !epilogue->shift.data;
  if (f.fn == LW_UNARY_CLAMP && (!epilogue->combine || epilogue->combine == LW_ADD_BEFORE)) {
    if (bias_only && f.alpha == -INFINITY && f.beta == INFINITY)
      finish_clamped(epilogue, acc,
                     (variant){dtype, LW_UNARY_CLAMP, .bias_only = true, .no_activation = true});
    else
      finish_clamped(epilogue, acc, (variant){dtype, .fn = LW_UNARY_CLAMP});
    return true;
  }
  if (!bias_only || epilogue->combine) return false;
  if (f.fn == LW_UNARY_GELU)
    finish_whole(epilogue, acc, (variant){dtype, LW_UNARY_GELU, .bias_only = true});
  else if (f.fn == LW_UNARY_GELU_TANH)
    finish_whole(epilogue, acc, (variant){dtype, LW_UNARY_GELU_TANH, .bias_only = true});
  else if (f.fn == LW_UNARY_SILU)
    finish_whole(epilogue, acc, (variant){dtype, LW_UNARY_SILU, .bias_only = true});
  else
    return false;
  return true;
}

static void finish(const lw_epilogue *epilogue, const lw_accumulators *acc) {
  LW_ASSERT(epilogue->combine == LW_NO_OPERAND || epilogue->operand);
  if (epilogue->dtype == LW_I8 || epilogue->combine == LW_ADD_REQUANTIZED) {
    requantize(epilogue, acc);
    return;
  }
  LW_ASSERT(lw_computes_in_f32(epilogue->dtype) && lw_is_activation(epilogue->activation.fn));
  const variant as = {epilogue->dtype, epilogue->activation.fn, .combine = epilogue->combine};
  if (!LW_WITH_DTYPE(as.dtype, finish_usual, epilogue, acc)) {
#define FINISH_WITH(function)                                                                      \
  if (as.fn == (function))                                                                         \
    finish_whole(epilogue, acc, (variant){as.dtype, function, .combine = as.combine});
    LW_ACTIVATIONS(FINISH_WITH)
  }
  finish_tail(epilogue, acc, as);
}

const lw_epilogue_kernels LW_TIER_SYMBOL(lw_epilogue_kernels) = {"epilogue_" LW_TIER_NAME, finish};
