#include "base/arithmetic.h"
#include "base/quantized_values.h"
#include "simd/elementwise/ukernels/map.h"

LW_INLINE vf32 prelu(vf32 a, vf32 b) {
  return vf32_select(vf32_lt(vf32_zero(), a), a, vf32_mul(a, b));
}

// 2^(b * (exponent + log2 fraction)), for a fraction in [sqrt(1/2), sqrt(2)]. The exponential would
// magnify the error of an fp32 logarithm, so this works in float64, in loops that vectorize.
LW_INLINE vf32 raise_to(vf32 fraction, vf32 exponent, vf32 b) {
  float f[LW_LANES], e[LW_LANES], y[LW_LANES], whole[LW_LANES];
  double t[LW_LANES];
  vf32_store(f, fraction);
  vf32_store(e, exponent);
  vf32_store(y, b);
#pragma GCC unroll 1
  for (int i = 0; i < LW_LANES; i++) {
    // The series of ln f = 2 atanh z.
    const double z = ((double)f[i] - 1) / ((double)f[i] + 1);
    double series = 1.0 / 13;
    LW_UNROLL
    for (int k = 11; k > 0; k -= 2) series = fma(series, z * z, 1.0 / k);
    t[i] = y[i] * fma(series, z * (2 * M_LOG2E), e[i]);
    whole[i] = (float)t[i];
  }
  const vf32 n = vf32_round(vf32_load(whole));
  vf32_store(whole, n);
#pragma GCC unroll 1
  for (int i = 0; i < LW_LANES; i++) {
    static const double inverse_factorials[] = {1.0 / 5040, 1.0 / 720, 1.0 / 120, 1.0 / 24,
                                                1.0 / 6,    0.5,       1,         1};
    const double r = (t[i] - whole[i]) * M_LN2;
    double series = 1.0 / 40320;
    LW_UNROLL
    for (int k = 0; k < 8; k++) series = fma(series, r, inverse_factorials[k]);
    y[i] = (float)series;
  }
  const vf32 bounded = vf32_clamp(n, vf32_set(-200.0f), vf32_set(200.0f));
  return vf32_scale(vf32_select(vf32_eq(n, bounded), vf32_load(y), vf32_set(1.0f)), bounded);
}

__attribute__((noinline)) static vf32 redo_odd_powers(vf32 a, vf32 b, vf32 y, vf32 usual) {
  float bases[LW_LANES], exponents[LW_LANES], results[LW_LANES], done[LW_LANES];
  vf32_store(bases, a);
  vf32_store(exponents, b);
  vf32_store(results, y);
  vf32_store(done, usual);
  for (int i = 0; i < LW_LANES; i++) {
    if (done[i] == 0) results[i] = powf(bases[i], exponents[i]);
  }
  return vf32_load(results);
}

// Subnormals, infinities and NaN are left to the C library.
LW_INLINE vf32 power(vf32 a, vf32 b) {
  const vf32 size = vf32_abs(a), infinity = vf32_set(INFINITY), zero = vf32_zero();
  const vi32 exponent =
      vi32_shift_right(vi32_sub(vf32_bits(size), vf32_bits(vf32_set(0.707106781f))), 23);
  const vf32 fraction = vf32_of_bits(vi32_sub(vf32_bits(size), vi32_shift_left(exponent, 23)));
  vf32 y = raise_to(fraction, vf32_from_i32(exponent), b);

  const vmask zero_result = vmask_and(vf32_eq(a, zero), vf32_lt(zero, b));
  y = vf32_select(zero_result, zero, y);
  const vf32 half = vf32_mul(b, vf32_set(0.5f));
  const vf32 with_sign =
      vf32_select(vf32_eq(half, vf32_trunc(half)), y, vf32_xor(y, vf32_sign_bit(a)));
  y = vf32_select(vf32_eq(b, vf32_trunc(b)), with_sign,
                  vf32_select(vf32_lt(a, zero), vf32_set(NAN), y));

  const vmask normal = vmask_and(vf32_le(vf32_set(0x1p-126f), size), vf32_lt(size, infinity));
  const vmask usual = vmask_and(vmask_or(normal, zero_result), vf32_lt(vf32_abs(b), infinity));
  return vmask_all(usual) ? y : redo_odd_powers(a, b, y, truth(usual));
}

// Operands that are far from one are first scaled, so that their squares stay in range.
LW_INLINE vf32 magnitude_of(vf32 a, vf32 b) {
  const vf32 x = vf32_abs(a), y = vf32_abs(b), larger = vf32_max_fast(x, y);
  const vf32 down = vf32_set(0x1p-80f), up = vf32_set(0x1p80f), one = vf32_set(1.0f);
  const vmask huge = vf32_lt(vf32_set(0x1p40f), larger), tiny = vf32_lt(larger, vf32_set(0x1p-40f));
  const vf32 there = vf32_select(huge, down, vf32_select(tiny, up, one));
  const vf32 back = vf32_select(huge, up, vf32_select(tiny, down, one));
  const vf32 u = vf32_mul(x, there), v = vf32_mul(y, there), infinity = vf32_set(INFINITY);
  return vf32_select(vmask_or(vf32_eq(x, infinity), vf32_eq(y, infinity)), infinity,
                     vf32_mul(vf32_sqrt(vf32_fma(u, u, vf32_mul(v, v))), back));
}

// Two zeros or two infinities have no quotient, but do have an angle.
LW_INLINE vf32 angle(vf32 y, vf32 x) {
  const vf32 rise = vf32_abs(y), run = vf32_abs(x);
  const vf32 ratio = vf32_select(vf32_eq(rise, run), truth(vf32_lt(vf32_zero(), run)),
                                 lesser_over_greater(rise, run));
  return copy_sign(angle_of(ratio, x, rise), y);
}

__attribute__((noinline)) static vf32 redo_division(lw_binary fn, vf32 a, vf32 b) {
  float x[LW_LANES], y[LW_LANES];
  vf32_store(x, a);
  vf32_store(y, b);
  for (int i = 0; i < LW_LANES; i++) {
    x[i] = (float)(fn == LW_BINARY_DIV_FLOOR   ? lw_real_div_floor(x[i], y[i])
                   : fn == LW_BINARY_REMAINDER ? lw_real_remainder(x[i], y[i])
                                               : fmod(x[i], y[i]));
  }
  return vf32_load(x);
}

// While the quotient is a small whole number, one FMA gives the remainder exactly.
LW_INLINE vf32 divide(lw_binary fn, vf32 a, vf32 b) {
  const vf32 zero = vf32_zero(), dividend = vf32_abs(a), divisor = vf32_abs(b);
  const vf32 quotient = vf32_div(a, b);
  const vmask usual = vmask_and(
      vf32_lt(vf32_abs(quotient), vf32_set(0x1p23f)),
      vmask_and(vf32_lt(vf32_set(0x1p-100f), divisor), vf32_lt(divisor, vf32_set(INFINITY))));
  if (!vmask_all(usual)) return redo_division(fn, a, b);
  vf32 times = vf32_trunc(vf32_abs(quotient));
  times = vf32_sub(times, truth(vf32_lt(vf32_fnma(times, divisor, dividend), zero)));
  const vf32 left = vf32_fnma(times, divisor, dividend), rest = copy_sign(left, a);
  const vmask rounded_up =
      vmask_and(vf32_lt(zero, left), vi32_lt(vf32_bits(quotient), vi32_set(0)));
  if (fn == LW_BINARY_DIV_FLOOR) return copy_sign(vf32_add(times, truth(rounded_up)), quotient);
  return fn == LW_BINARY_FMOD ? rest : vf32_select(rounded_up, vf32_add(rest, b), rest);
}

LW_INLINE vf32 floor_quotient(vf32 a, vf32 b) { return divide(LW_BINARY_DIV_FLOOR, a, b); }
LW_INLINE vf32 floor_remainder(vf32 a, vf32 b) { return divide(LW_BINARY_REMAINDER, a, b); }
LW_INLINE vf32 trunc_remainder(vf32 a, vf32 b) { return divide(LW_BINARY_FMOD, a, b); }

// As in eager, the quotient is first rounded to its operands' type.
MAP_KERNEL(trunc_quotient, 2,
           vf32_trunc(vf32_round_as(lw_promoted(job->dtypes[0], job->dtypes[1]),
                                    vf32_div(x[0], x[1]))))

#define BINARY_KERNEL(enumerator, function) MAP_KERNEL(map_##function, 2, function(x[0], x[1]))
LW_SIMD_BINARY_FUNCTIONS(BINARY_KERNEL)
MAP_KERNEL(affine, 3, vf32_fma(x[0], x[1], x[2]))

// In bf16 this needs no upcasting or rounding, which would take longer than memory does.
static void copy_signs(const lw_map *shared) {
  lw_map job = *shared;
  const bool is_flat = !job.repeats[0] && !job.repeats[1] && !job.more_rows;
  if (job.dtypes[0] == LW_BF16 && job.dtypes[1] == LW_BF16 && is_flat) {
    const vi32 magnitudes = vi32_set(0x7FFF7FFF);
    for (; job.count >= 2 * LW_LANES; job.count -= 2 * LW_LANES) {
      prefetch_map(&job, 2, LW_BF16, LW_BF16, 0);
      vi32 a, b;
      memcpy(&a, job.operands[0], sizeof a);
      memcpy(&b, job.operands[1], sizeof b);
      const vi32 y = vi32_xor(b, vi32_and(vi32_xor(a, b), magnitudes));
      memcpy(job.result, &y, sizeof y);
      job.operands[0] = (const char *)job.operands[0] + sizeof a;
      job.operands[1] = (const char *)job.operands[1] + sizeof b;
      job.result = (char *)job.result + sizeof y;
    }
  }
  map_copy_sign(&job);
}

#define BINARY_ENTRY(enumerator, function)                                                         \
  [enumerator] = (enumerator) == LW_BINARY_COPYSIGN ? copy_signs : map_##function,

const lw_binary_kernels LW_TIER_SYMBOL(lw_binary_kernels) = {
    .name = "binary_" LW_TIER_NAME,
    .of = {LW_SIMD_BINARY_FUNCTIONS(BINARY_ENTRY)[LW_BINARY_DIV_TRUNC] = trunc_quotient},
    .affine = affine};
