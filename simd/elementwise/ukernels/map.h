// The loop around an elementwise function of floats.
#ifndef LW_SIMD_ELEMENTWISE_UKERNELS_MAP_H
#define LW_SIMD_ELEMENTWISE_UKERNELS_MAP_H

#include "base/assert.h"
#include "base/prefetch.h"
#include "simd/elementwise/elementwise.h"
#include "simd/vec/math.h"

typedef vf32 map_function(const vf32 *x, const lw_map *job);

// Where result `i` finds its element of an operand.
LW_INLINE size_t place_in(const lw_map *job, int arity, int operand, size_t i) {
  return arity > 1 ? i & ((size_t)job->repeats[operand] - 1) : i;
}

// `dtype` is that of the result and the first operand.
LW_INLINE void prefetch_map(const lw_map *job, int arity, lw_dtype dtype, lw_dtype others,
                            size_t i) {
  if (!lw_map_prefetches(job)) return;
  LW_UNROLL
  for (int j = 0; j < arity; j++) {
    const size_t offset = place_in(job, arity, j, i) * lw_float_size(j ? others : dtype);
    if (arity == 1 || job->ahead[j]) lw_prefetch(job->operands[j], offset + job->ahead[j]);
  }
  lw_prefetch(job->result, i * lw_float_size(dtype) + job->result_ahead);
}

LW_INLINE size_t map_vectors(const lw_map *job, int arity, map_function *function, lw_dtype dtype,
                             lw_dtype others) {
  size_t i = 0;
  for (; i + LW_LANES <= job->count; i += LW_LANES) {
    prefetch_map(job, arity, dtype, others, i);
    vf32 x[3];
    LW_UNROLL
    for (int j = 0; j < arity; j++)
      x[j] = vf32_load_as(j ? others : dtype, job->operands[j], place_in(job, arity, j, i));
    vf32_store_as(dtype, job->result, i, function(x, job));
  }
  return i;
}

// A lane holds two neighbours. An operand of fp32 is one repeated number.
LW_INLINE vi32 map_pairs(const lw_map *job, int arity, map_function *function, const vf32 *repeated,
                         size_t i) {
  vf32 even[3], odd[3];
  LW_UNROLL
  for (int j = 0; j < arity; j++) {
    even[j] = odd[j] = repeated[j];
    if (arity == 3 ? j > 0 : arity == 2 && job->dtypes[j] == LW_F32) continue;
    vi32 pairs;
    memcpy(&pairs, (const uint16_t *)job->operands[j] + place_in(job, arity, j, i), sizeof pairs);
    even[j] = vf32_unzip_bf16(pairs, false);
    odd[j] = vf32_unzip_bf16(pairs, true);
  }
  return vf32_interleave_bf16(function(even, job), function(odd, job));
}

LW_INLINE size_t map_bf16(const lw_map *job, int arity, map_function *function, bool is_long) {
  enum { PAIRS = 2 * LW_LANES, TOGETHER = 4 };
  vf32 repeated[3];
  LW_UNROLL
  for (int j = 0; j < arity; j++) {
    const float number = job->dtypes[j] == LW_F32 ? *(const float *)job->operands[j] : 0;
    repeated[j] = vf32_set(isnan(number) ? NAN : number);
  }
  size_t i = 0;
  for (; is_long && i + TOGETHER * PAIRS <= job->count; i += TOGETHER * PAIRS) {
    vi32 results[TOGETHER];
    LW_UNROLL
    for (size_t k = 0; k < TOGETHER; k++)
      results[k] = map_pairs(job, arity, function, repeated, i + k * PAIRS);
    LW_UNROLL
    for (size_t k = 0; k < TOGETHER; k++)
      memcpy((uint16_t *)job->result + i + k * PAIRS, &results[k], sizeof results[k]);
  }
  for (; i + PAIRS <= job->count; i += PAIRS) {
    prefetch_map(job, arity, LW_BF16, LW_BF16, i);
    const vi32 results = map_pairs(job, arity, function, repeated, i);
    memcpy((uint16_t *)job->result + i, &results, sizeof results);
  }
  return i;
}

// A vector's worth of copies of one element.
LW_INLINE void fill_vector(lw_dtype dtype, const void *element, char *to) {
  uint32_t bits;
  uint16_t half;
  if (dtype == LW_F32) {
    memcpy(&bits, element, sizeof bits);
  } else {
    memcpy(&half, element, sizeof half);
    bits = half * UINT32_C(0x10001);
  }
  const vi32 copies = vi32_set((int32_t)bits);
  memcpy(to, &copies, sizeof copies);
}

// The common mixes of types have loops of their own. Returns how many results are done.
LW_INLINE size_t map_most(const lw_map *job, int arity, map_function *function, bool is_long) {
  const lw_dtype dtype = job->result_dtype;
  if (dtype == LW_F32) return map_vectors(job, arity, function, LW_F32, LW_F32);
  if (dtype == LW_BF16 && (arity < 3 || (job->repeats[1] && job->repeats[2])))
    return map_bf16(job, arity, function, is_long);
  if (arity == 3)
    return dtype == LW_F16 ? map_vectors(job, arity, function, LW_F16, LW_F32)
                           : map_vectors(job, arity, function, LW_BF16, LW_F32);
  if (arity == 2 && job->dtypes[0] == job->dtypes[1])
    return map_vectors(job, arity, function, LW_F16, LW_F16);
  return 0;
}

LW_INLINE void map_row(lw_map job, int arity, map_function *function, bool is_long) {
  _Alignas(vi32) char filled[3][sizeof(vi32)];
  LW_UNROLL
  for (int j = 0; j < arity; j++) {
    if (arity == 1 || !job.repeats[j]) continue;
    fill_vector(job.dtypes[j], job.operands[j], filled[j]);
    job.operands[j] = filled[j];
  }
  for (size_t i = map_most(&job, arity, function, is_long); i < job.count; i += LW_LANES) {
    vf32 x[3];
    LW_UNROLL
    for (int j = 0; j < arity; j++)
      x[j] = vf32_load_upto(job.dtypes[j], job.operands[j], place_in(&job, arity, j, i),
                            job.count - i);
    vf32_store_upto(job.result_dtype, job.result, i, function(x, &job), job.count - i);
  }
}

// A function that `is_long` waits on its own steps, so several vectors go through it together.
LW_INLINE void map(const lw_map *shared, int arity, map_function *function, bool is_long) {
  LW_ASSERT(lw_map_is_valid(shared, arity) && (arity > 1 || !shared->more_rows));
  lw_map job = *shared; // which no store can then change
  for (;; job.more_rows--) {
    map_row(job, arity, function, is_long);
    if (arity == 1 || !job.more_rows) return;
    LW_UNROLL
    for (int j = 0; j < arity; j++)
      job.operands[j] = (const char *)job.operands[j] + job.row_bytes[j];
    job.result = (char *)job.result + job.count * lw_float_size(job.result_dtype);
  }
}

// Defines the kernel `name`. The expression sees the operands as x[0] and so on, and `job`.
#define MAP_KERNEL(name, arity, expression) MAP_KERNEL_AS(name, arity, false, expression)
#define MAP_KERNEL_AS(name, arity, is_long, expression)                                            \
  LW_INLINE vf32 name##_vector(const vf32 *x, const lw_map *job) {                                 \
    (void)job;                                                                                     \
    return expression;                                                                             \
  }                                                                                                \
  static void name(const lw_map *job) { map(job, arity, name##_vector, is_long); }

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
