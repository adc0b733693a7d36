// The loop around an elementwise function of floats.
#ifndef LW_SIMD_ELEMENTWISE_UKERNELS_MAP_H
#define LW_SIMD_ELEMENTWISE_UKERNELS_MAP_H

#include "base/assert.h"
#include "simd/elementwise/elementwise.h"
#include "simd/vec/math.h"

typedef vf32 map_function(const vf32 *x, const lw_map *job);

LW_INLINE size_t map_floats(const lw_map *job, int arity, map_function *function) {
  size_t i = 0;
  for (; i + LW_LANES <= job->count; i += LW_LANES) {
    vf32 x[3];
    LW_UNROLL
    for (int j = 0; j < arity; j++) x[j] = vf32_load_as(LW_F32, job->operands[j], i);
    vf32_store_as(LW_F32, job->result, i, function(x, job));
  }
  return i;
}

// A lane holds two neighbours, which a shift and a mask take apart: no element changes lanes. An
// operand of fp32 is one repeated number.
LW_INLINE size_t map_bf16_pairs(const lw_map *job, int arity, map_function *function) {
  vf32 repeated[3];
  LW_UNROLL
  for (int j = 0; j < arity; j++) {
    const float number = job->dtypes[j] == LW_F32 ? *(const float *)job->operands[j] : 0;
    repeated[j] = vf32_set(isnan(number) ? NAN : number);
  }
  size_t i = 0;
  for (; i + 2 * LW_LANES <= job->count; i += 2 * LW_LANES) {
    vf32 even[3], odd[3];
    LW_UNROLL
    for (int j = 0; j < arity; j++) {
      even[j] = odd[j] = repeated[j];
      if (arity > 1 && job->dtypes[j] == LW_F32) continue;
      vi32 pairs;
      memcpy(&pairs, (const uint16_t *)job->operands[j] + i, sizeof pairs);
      even[j] = vf32_of_bits(vi32_shift_left(pairs, 16));
      odd[j] = vf32_of_bits(vi32_and(pairs, vi32_set(-0x10000)));
    }
    const vi32 results = vf32_interleave_bf16(function(even, job), function(odd, job));
    memcpy((uint16_t *)job->result + i, &results, sizeof results);
  }
  return i;
}

LW_INLINE void map(const lw_map *shared, int arity, map_function *function) {
  LW_ASSERT(lw_map_is_valid(shared, arity));
  const lw_map job = *shared; // which no store can then change
  size_t i = 0;
  if (job.result_dtype == LW_F32) i = map_floats(&job, arity, function);
  if (job.result_dtype == LW_BF16 && arity < 3) i = map_bf16_pairs(&job, arity, function);
  for (; i < job.count; i += LW_LANES) {
    vf32 x[3];
    LW_UNROLL
    for (int j = 0; j < arity; j++)
      x[j] = vf32_load_upto(job.dtypes[j], job.operands[j], i, job.count - i);
    vf32_store_upto(job.result_dtype, job.result, i, function(x, &job), job.count - i);
  }
}

// Defines the kernel `name`. The expression sees the operands as x[0] and so on, and `job`.
#define MAP_KERNEL(name, arity, expression)                                                        \
  LW_INLINE vf32 name##_vector(const vf32 *x, const lw_map *job) {                                 \
    (void)job;                                                                                     \
    return expression;                                                                             \
  }                                                                                                \
  static void name(const lw_map *job) { map(job, arity, name##_vector); }

#define MAP_ENTRY(enumerator, function) [enumerator] = map_##function,

LW_INLINE vf32 one(void) { return vf32_set(1.0f); }
LW_INLINE vf32 truth(vmask m) { return vf32_select(m, one(), vf32_zero()); }
LW_INLINE vf32 copy_sign(vf32 a, vf32 b) { return vf32_xor(vf32_abs(a), vf32_sign_bit(b)); }

// The angle of the point (x, y), for y >= 0 and `ratio`, the lesser of |x| and y over the greater.
LW_INLINE vf32 angle_of(vf32 ratio, vf32 x, vf32 y) {
  // (atan(r) / r - 1) / r^2 in r^2, on [0, 1], fitted as in simd/vec/math.h.
  static const lw_term fit[] = {LW_TERM(0.00284985197f), LW_TERM(-0.016068479f),
                                LW_TERM(0.0426912755f),  LW_TERM(-0.0750427395f),
                                LW_TERM(0.106409244f),   LW_TERM(-0.142036423f),
                                LW_TERM(0.199926198f),   LW_TERM(-0.333330721f)};
  const vf32 square = vf32_mul(ratio, ratio);
  vf32 angle = vf32_fma(vf32_mul(vf32_polynomial(square, fit, 8), square), ratio, ratio);
  angle = vf32_select(vf32_lt(vf32_abs(x), y), vf32_sub(vf32_set((float)M_PI_2), angle), angle);
  return vf32_select(vi32_lt(vf32_bits(x), vi32_set(0)), vf32_sub(vf32_set((float)M_PI), angle),
                     angle);
}

LW_INLINE vf32 lesser_over_greater(vf32 a, vf32 b) {
  const vmask ordered = vf32_lt(a, b);
  return vf32_div(vf32_select(ordered, a, b), vf32_select(ordered, b, a));
}

#endif
