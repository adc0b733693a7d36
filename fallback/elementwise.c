// The ops in which each element of the result depends on one element of each input.
#include "fallback/fallback.h"
#include "fallback/wide.h"

enum { MAX_OPERANDS = 3 };

typedef lw_wide chunk[LW_CHUNK];

static lw_work plan_elements(const lw_call *call) {
  const size_t count = lw_tensor_count(call->outputs[0]);
  return (lw_work){.items = count, .cycles = count * (call->op == LW_OP_UNARY ? 12 : 4)};
}

// Leaves the result in the first operand.
static void compute(const lw_call *call, size_t count, chunk *operands) {
  const lw_dtype dtype = call->inputs[0]->dtype;
  lw_wide *x = operands[0];
  switch (call->op) {
  case LW_OP_CAST:
    lw_wide_convert(dtype, call->outputs[0]->dtype, count, x);
    break;
  case LW_OP_UNARY:
    lw_wide_unary(call->attrs, dtype, count, x);
    break;
  case LW_OP_BINARY:
    lw_wide_binary(call->attrs->fn, dtype == call->inputs[1]->dtype ? dtype : LW_F32, count, x,
                   operands[1]);
    break;
  case LW_OP_WHERE:
    for (size_t i = 0; i < count; i++)
      x[i].bits = (operands[1][i].bits & -x[i].bits) | (operands[2][i].bits & (x[i].bits - 1));
    break;
  default:
    for (size_t i = 0; i < count; i++)
      x[i].real = x[i].real * operands[1][i].real + operands[2][i].real;
  }
}

static void run_elements(const lw_call *call, size_t begin, size_t end) {
  const lw_tensor *out = call->outputs[0];
  const size_t inputs = LW_MIN(call->input_count, MAX_OPERANDS);
  lw_walk walks[MAX_OPERANDS];
  chunk operands[MAX_OPERANDS];
  for (size_t i = 0; i < inputs; i++) {
    const lw_tensor stretched = lw_tensor_broadcast(call->inputs[i], out->rank, out->dims);
    lw_walk_start(&walks[i], &stretched, LW_ALL_AXES, begin);
  }
  for (size_t at = begin; at < end; at += LW_CHUNK) {
    const size_t count = LW_MIN(end - at, LW_CHUNK);
    for (size_t i = 0; i < inputs; i++)
      lw_wide_read(&walks[i], call->inputs[i], 0, count, operands[i]);
    compute(call, count, operands);
    lw_wide_store(out, (ptrdiff_t)at, count, operands[0]);
  }
}

// The position of the first zero among whole numbers or bools, or -1.
static ptrdiff_t find_zero(const lw_tensor *tensor) {
  lw_walk walk;
  lw_walk_start(&walk, tensor, LW_ALL_AXES, 0);
  for (size_t at = 0, total = lw_tensor_count(tensor); at < total; at += LW_CHUNK) {
    const size_t count = LW_MIN(total - at, LW_CHUNK);
    chunk values;
    lw_wide_read(&walk, tensor, 0, count, values);
    for (size_t i = 0; i < count; i++)
      if (values[i].whole == 0) return (ptrdiff_t)(at + i);
  }
  return -1;
}

static lw_status check_divisors(const lw_call *call, lw_error *error) {
  const lw_tensor *divisors = call->inputs[1];
  const bool divides = lw_binary_is(call->attrs->fn, LW_ROUNDS);
  const ptrdiff_t zero = divides && !lw_is_float(divisors->dtype) ? find_zero(divisors) : -1;
  if (zero < 0) return LW_OK;
  return lw_fail(error, LW_BAD_DATA, "integer division by zero (element %td of the divisor)", zero);
}

static lw_status check_condition(const lw_call *call, lw_error *error) {
  return find_zero(call->inputs[0]) < 0 ? LW_OK : lw_fail(error, LW_BAD_DATA, "it does not hold");
}

static void run_assert(const lw_call *call, size_t begin, size_t end) {
  memset((char *)call->outputs[0]->data + begin, true, end - begin);
}

static void run_iota(const lw_call *call, size_t begin, size_t end) {
  int64_t *out = call->outputs[0]->data;
  const int64_t first = call->op == LW_OP_SIZE ? call->attrs->size : 0;
#pragma GCC unroll 4
  for (size_t i = begin; i < end; i++) out[i] = first + (int64_t)i;
}

const lw_fallback lw_fallback_elementwise = {.plan = plan_elements, .run = run_elements};
const lw_fallback lw_fallback_binary = {
    .plan = plan_elements, .run = run_elements, .check = check_divisors};
const lw_fallback lw_fallback_iota = {.plan = plan_elements, .run = run_iota};
const lw_fallback lw_fallback_assert = {
    .plan = plan_elements, .run = run_assert, .check = check_condition};
