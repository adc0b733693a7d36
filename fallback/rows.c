// The ops that work on whole rows of the last axis: softmax, norms, rotary embedding and the
// Hadamard transform.
#include <math.h>

#include "fallback/fallback.h"
#include "fallback/wide.h"

enum { ROWS_OF_SCRATCH = 3 };

static lw_work plan_rows(const lw_call *call) {
  const size_t count = lw_tensor_count(call->outputs[0]), width = lw_row_width(call->outputs[0]);
  return (lw_work){.items = count / width,
                   .cycles = 16 * count,
                   .scratch_bytes = ROWS_OF_SCRATCH * width * sizeof(lw_wide)};
}

// Loads a row of an input, as it broadcasts to the result.
static void load_row(const lw_call *call, size_t input, size_t row, lw_wide *to) {
  const lw_tensor *out = call->outputs[0];
  const lw_tensor x = lw_tensor_broadcast(call->inputs[input], out->rank, out->dims);
  lw_wide_load(&x, lw_tensor_offset(&x, x.rank - 1, row), x.strides[x.rank - 1], lw_row_width(&x),
               to);
}

static void store_row(const lw_call *call, size_t row, const lw_wide *from) {
  const size_t width = lw_row_width(call->outputs[0]);
  lw_wide_store(call->outputs[0], (ptrdiff_t)(row * width), width, from);
}

void lw_wide_softmax(bool logarithm, size_t count, lw_wide *row) {
  double largest = -INFINITY, sum = 0;
  for (size_t i = 0; i < count; i++) largest = LW_MAX(row[i].real, largest);
  for (size_t i = 0; i < count; i++) {
    const double shifted = row[i].real - largest, weight = exp(shifted);
    row[i].real = logarithm ? shifted : weight;
    sum += weight;
  }
  const double log_sum = log(sum);
  for (size_t i = 0; i < count; i++)
    row[i].real = logarithm ? row[i].real - log_sum : row[i].real / sum;
}

static void run_softmax(const lw_call *call, size_t begin, size_t end) {
  for (size_t row = begin; row < end; row++) {
    load_row(call, 0, row, call->scratch);
    lw_wide_softmax(call->attrs->log, lw_row_width(call->outputs[0]), call->scratch);
    store_row(call, row, call->scratch);
  }
}

static void normalize(const lw_attrs *attrs, size_t width, lw_wide *x) {
  double mean = 0, squares = 0;
  if (attrs->fn == LW_NORM_LAYER)
    for (size_t i = 0; i < width; i++) mean += x[i].real;
  mean /= (double)width;
  for (size_t i = 0; i < width; i++) squares += (x[i].real - mean) * (x[i].real - mean);
  const double scale = 1 / sqrt(squares / (double)width + attrs->epsilon);
  for (size_t i = 0; i < width; i++) x[i].real = (x[i].real - mean) * scale;
}

static void run_norm(const lw_call *call, size_t begin, size_t end) {
  const size_t width = lw_row_width(call->outputs[0]);
  const bool weighted = lw_optional_input(call, 1), biased = lw_optional_input(call, 2);
  lw_wide *x = call->scratch, *weight = x + width, *bias = weight + width;
  if (weighted) load_row(call, 1, 0, weight);
  if (biased) load_row(call, 2, 0, bias);
  for (size_t row = begin; row < end; row++) {
    load_row(call, 0, row, x);
    normalize(call->attrs, width, x);
    if (weighted) lw_wide_binary(LW_BINARY_MUL, LW_F64, width, x, weight);
    if (biased) lw_wide_binary(LW_BINARY_ADD, LW_F64, width, x, bias);
    store_row(call, row, x);
  }
}

static void run_rope(const lw_call *call, size_t begin, size_t end) {
  const size_t width = lw_row_width(call->outputs[0]), half = width / 2;
  lw_wide *x = call->scratch, *cosines = x + width, *sines = cosines + width;
  for (size_t row = begin; row < end; row++) {
    for (size_t input = 0; input < 3; input++) load_row(call, input, row, x + input * width);
    for (size_t i = 0, j = half; i < half; i++, j++) {
      const double first = x[i].real, second = x[j].real;
      x[i].real = first * cosines[i].real - second * sines[i].real;
      x[j].real = second * cosines[j].real + first * sines[j].real;
    }
    store_row(call, row, x);
  }
}

static void transform_blocks(size_t width, lw_wide *x) {
  for (size_t half = 1; half < LW_HADAMARD_BLOCK; half *= 2) {
    for (size_t i = 0; i < width; i = (i + half + 1) & ~half) {
      const double low = x[i].real, high = x[i + half].real;
      x[i].real = low + high;
      x[i + half].real = low - high;
    }
  }
}

static void run_hadamard(const lw_call *call, size_t begin, size_t end) {
  const size_t width = lw_row_width(call->outputs[0]);
  lw_wide *x = call->scratch, *factors = x + width;
  load_row(call, 1, 0, factors);
  for (size_t row = begin; row < end; row++) {
    load_row(call, 0, row, x);
    if (call->attrs->transposed) transform_blocks(width, x);
    lw_wide_binary(LW_BINARY_MUL, LW_F64, width, x, factors);
    if (!call->attrs->transposed) transform_blocks(width, x);
    store_row(call, row, x);
  }
}

const lw_fallback lw_fallback_softmax = {.plan = plan_rows, .run = run_softmax};
const lw_fallback lw_fallback_norm = {.plan = plan_rows, .run = run_norm};
const lw_fallback lw_fallback_rope = {.plan = plan_rows, .run = run_rope};
const lw_fallback lw_fallback_hadamard = {.plan = plan_rows, .run = run_hadamard};
