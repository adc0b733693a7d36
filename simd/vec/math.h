// Elementary functions on vectors. All keep NaN, and treat infinities as PyTorch does.
//
// Each polynomial is a minimax fit (Lawson's iteration on Chebyshev nodes, rounded to fp32) on the
// interval that its comment gives.
#ifndef LW_SIMD_VEC_MATH_H
#define LW_SIMD_VEC_MATH_H

#include <math.h>

#include "simd/vec/vec.h"

#define LW_LOG2_E 1.44269504f
// ln 2 in two parts; the first times any exponent is exact.
#define LW_LN2_HIGH 0.693359375f
#define LW_LN2_LOW (-2.12194440e-4f)
// Adding this rounds to an integer n and leaves n + 127, a biased exponent, in the low bits.
#define LW_EXPONENT_MAGIC 12583039.0f

// A polynomial's coefficient. NEON's multiply-add overwrites its addend, so one that stayed in a
// register would be copied for each use. Loading it afresh leaves the vector pipes free.
#ifdef LW_ISA_NEON
typedef vf32 lw_term;
#define LW_TERM(x) {x, x, x, x}
LW_INLINE vf32 vf32_term(const lw_term *term) { return *(const volatile lw_term *)term; }
#else
typedef float lw_term;
#define LW_TERM(x) x
LW_INLINE vf32 vf32_term(const lw_term *term) { return vf32_set(*term); }
#endif

// Horner's rule; the highest power comes first.
LW_INLINE vf32 vf32_polynomial(vf32 x, const lw_term *terms, int count) {
  vf32 sum = vf32_term(&terms[0]);
  LW_UNROLL
  for (int i = 1; i < count; i++) sum = vf32_fma(sum, x, vf32_term(&terms[i]));
  return sum;
}

// 2^n from n + LW_EXPONENT_MAGIC, for n in [-126, 127]; 0 for n = -127.
LW_INLINE vf32 vf32_power_of_two(vf32 biased) {
  return vf32_of_bits(vi32_shift_left(vf32_bits(biased), 23));
}

LW_INLINE vf32 vf32_minus_n_ln2(vf32 x, vf32 n) {
  return vf32_fnma(n, vf32_set(LW_LN2_LOW), vf32_fnma(n, vf32_set(LW_LN2_HIGH), x));
}

// 2^x = fraction * power.
typedef struct vf32_factors {
  vf32 fraction, power;
} vf32_factors;

// 2^r on [-1/2, 1/2].
LW_INLINE vf32 vf32_exp2_reduced(vf32 r) {
  static const lw_term fit[] = {LW_TERM(0.00132647261f), LW_TERM(0.00967151299f),
                                LW_TERM(0.0555073358f),  LW_TERM(0.240222424f),
                                LW_TERM(0.693147004f),   LW_TERM(1.0f)};
  return vf32_polynomial(r, fit, 6);
}

// For x in (-127.5, 127.5). The power is 0 below -126.5.
LW_INLINE vf32_factors vf32_exp2_factors(vf32 x) {
  const vf32 biased = vf32_add(x, vf32_set(LW_EXPONENT_MAGIC));
  const vf32 r = vf32_sub(x, vf32_sub(biased, vf32_set(LW_EXPONENT_MAGIC)));
  return (vf32_factors){vf32_exp2_reduced(r), vf32_power_of_two(biased)};
}

// 2^x for x < 127, to 2 ulp; exactly 0 below -126.5.
LW_INLINE vf32 vf32_exp2_bounded(vf32 x) {
  const vf32_factors f = vf32_exp2_factors(vf32_max_fast(vf32_set(-127.0f), x));
  return vf32_mul(f.fraction, f.power);
}

// e^r on [-ln 2 / 2, ln 2 / 2].
static const lw_term lw_exp_fit[] = {LW_TERM(0.00829031412f), LW_TERM(0.0418979302f),
                                     LW_TERM(0.166676357f),   LW_TERM(0.499991506f),
                                     LW_TERM(0.999999702f),   LW_TERM(1.0f)};
LW_INLINE vf32 vf32_exp_reduced(vf32 r) { return vf32_polynomial(r, lw_exp_fit, 6); }

// e^x for x < 89, to 2 ulp; exactly 0 below -87.7, and infinite above 88.4.
LW_INLINE vf32 vf32_exp_bounded(vf32 x) {
  x = vf32_max_fast(vf32_set(-88.0f), x);
  const vf32 biased = vf32_fma(x, vf32_set(LW_LOG2_E), vf32_set(LW_EXPONENT_MAGIC));
  const vf32 r = vf32_minus_n_ln2(x, vf32_sub(biased, vf32_set(LW_EXPONENT_MAGIC)));
  return vf32_mul(vf32_exp_reduced(r), vf32_power_of_two(biased));
}

// x * 2^n for a whole n in [-252, 254]. It can overflow and underflow.
LW_INLINE vf32 vf32_scale(vf32 x, vf32 n) {
#if defined(LW_ISA_AVX512) && !defined(LW_SIMDE)
  return _mm512_scalef_ps(x, n);
#else
  const vf32 magic = vf32_set(LW_EXPONENT_MAGIC);
  const vf32 half = vf32_fma(n, vf32_set(0.5f), magic);
  const vf32 rest = vf32_add(vf32_sub(n, vf32_sub(half, magic)), magic);
  return vf32_mul(vf32_mul(x, vf32_power_of_two(half)), vf32_power_of_two(rest));
#endif
}

LW_INLINE vf32 vf32_exp(vf32 x) {
  x = vf32_clamp(x, vf32_set(-105.0f), vf32_set(89.0f));
  const vf32 n = vf32_round(vf32_mul(x, vf32_set(LW_LOG2_E)));
  return vf32_scale(vf32_exp_reduced(vf32_minus_n_ln2(x, n)), n);
}

// e^x - 1 for x < 88.
LW_INLINE vf32 vf32_expm1_bounded(vf32 x) {
  // (e^r - 1 - r) / r^2 on [-ln 2 / 2, ln 2 / 2].
  static const lw_term fit[] = {LW_TERM(0.00138825225f), LW_TERM(0.008366514f),
                                LW_TERM(0.0416672006f), LW_TERM(0.166665435f),
                                LW_TERM(0.49999997f)};
  x = vf32_max_fast(vf32_set(-20.0f), x);
  const vf32 biased = vf32_fma(x, vf32_set(LW_LOG2_E), vf32_set(LW_EXPONENT_MAGIC));
  const vf32 r = vf32_minus_n_ln2(x, vf32_sub(biased, vf32_set(LW_EXPONENT_MAGIC)));
  const vf32 reduced = vf32_fma(vf32_polynomial(r, fit, 5), vf32_mul(r, r), r);
  const vf32 power = vf32_power_of_two(biased);
  return vf32_fma(reduced, power, vf32_sub(power, vf32_set(1.0f)));
}

LW_INLINE vf32 vf32_tanh(vf32 x) {
  const vf32 e = vf32_expm1_bounded(vf32_mul(vf32_abs(x), vf32_set(-2.0f)));
  return vf32_xor(vf32_abs(vf32_div(e, vf32_add(e, vf32_set(2.0f)))), vf32_sign_bit(x));
}

// 1 + e^-x, the denominator of the sigmoid. It follows vf32_exp_bounded, with the signs changed.
LW_INLINE vf32 vf32_one_plus_decay(vf32 x) {
  const vf32 magic = vf32_set(LW_EXPONENT_MAGIC);
  x = vf32_clamp(x, vf32_set(-88.75f), vf32_set(88.0f));
  const vf32 biased = vf32_fnma(x, vf32_set(LW_LOG2_E), magic);
  const vf32 r = vf32_minus_n_ln2(x, vf32_sub(magic, biased));
  vf32 decay = vf32_term(&lw_exp_fit[0]);
  LW_UNROLL
  for (int i = 1; i < 6; i++) decay = vf32_fnma(decay, r, vf32_term(&lw_exp_fit[i]));
  return vf32_fma(decay, vf32_power_of_two(biased), vf32_set(1.0f));
}

LW_INLINE vf32 vf32_sigmoid(vf32 x) { return vf32_div(vf32_set(1.0f), vf32_one_plus_decay(x)); }
LW_INLINE vf32 vf32_silu(vf32 x) { return vf32_div(x, vf32_one_plus_decay(x)); }

LW_INLINE vf32 vf32_hardsigmoid(vf32 x) {
  const vf32 ramp = vf32_clamp(vf32_add(x, vf32_set(3.0f)), vf32_zero(), vf32_set(6.0f));
  return vf32_mul(ramp, vf32_set(1.0f / 6));
}
LW_INLINE vf32 vf32_hardswish(vf32 x) { return vf32_mul(x, vf32_hardsigmoid(x)); }

// Where the fit below reaches -127, so that the tail is exactly 0.
#define LW_NORMAL_TAIL_END 10.23f

// The chance that a standard normal value exceeds a >= 0, to within 1e-7.
LW_INLINE vf32_factors vf32_normal_tail(vf32 a) {
  // Its base-2 logarithm on [0, 6], weighted by a times the tail. The fit keeps falling beyond.
  static const lw_term fit[] = {
      LW_TERM(-2.23416168e-06f), LW_TERM(3.24672837e-05f), LW_TERM(-0.000154963811f),
      LW_TERM(-0.000207607533f), LW_TERM(0.00714812288f),  LW_TERM(-0.0525481738f),
      LW_TERM(-0.459193856f),    LW_TERM(-1.15110648f),    LW_TERM(-1.0f)};
  return vf32_exp2_factors(vf32_polynomial(vf32_min_fast(vf32_set(LW_NORMAL_TAIL_END), a), fit, 9));
}

// max(x, 0) - |x| * tail(|x|), which loses nothing to cancellation.
LW_INLINE vf32 vf32_gelu(vf32 x) {
  const vf32_factors tail = vf32_normal_tail(vf32_abs(x));
  // Only -inf may meet the zero tail and give NaN.
  const vf32 size = vf32_abs(vf32_min_fast(vf32_set(LW_NORMAL_TAIL_END), x));
  return vf32_fnma(vf32_mul(size, tail.power), tail.fraction, vf32_max_fast(vf32_zero(), x));
}

// (1 + tanh u) / 2 is sigmoid(2u).
LW_INLINE vf32 vf32_gelu_tanh(vf32 x) {
  const vf32 slope = vf32_fma(vf32_mul(x, x), vf32_set(0.0713548163f), vf32_set(1.59576912f));
  return vf32_div(x, vf32_one_plus_decay(vf32_mul(x, slope)));
}

LW_INLINE vf32 vf32_erf(vf32 x) {
  // erf(x) / x in x^2, on [0, 1].
  static const lw_term fit[] = {LW_TERM(7.85391167e-05f), LW_TERM(-0.000801021f),
                                LW_TERM(0.00518832961f),  LW_TERM(-0.0268538129f),
                                LW_TERM(0.112835854f),    LW_TERM(-0.37612626f),
                                LW_TERM(1.12837911f)};
  const vf32 one = vf32_set(1.0f);
  const vf32 a = vf32_abs(x);
  const vf32 near = vf32_mul(a, vf32_polynomial(vf32_mul(a, a), fit, 7));
  const vf32_factors tail = vf32_normal_tail(vf32_mul(a, vf32_set(1.41421356f)));
  const vf32 far = vf32_fnma(tail.fraction, vf32_add(tail.power, tail.power), one);
  return vf32_xor(vf32_select(vf32_lt(a, one), near, far), vf32_sign_bit(x));
}

LW_INLINE vf32 vf32_log(vf32 x) {
  // (ln(1 + f) - f + f^2 / 2) / f^3 on [sqrt(1/2) - 1, sqrt(2) - 1].
  static const lw_term fit[] = {LW_TERM(-0.0763448775f), LW_TERM(0.127615735f),
                                LW_TERM(-0.13160184f),   LW_TERM(0.142017588f),
                                LW_TERM(-0.166233569f),  LW_TERM(0.200012267f),
                                LW_TERM(-0.250008196f),  LW_TERM(0.333333313f)};
  const vmask tiny = vf32_lt(x, vf32_set(0x1p-126f));
  const vi32 bits = vf32_bits(vf32_select(tiny, vf32_mul(x, vf32_set(0x1p24f)), x));
  const vi32 exponent = vi32_shift_right(vi32_sub(bits, vf32_bits(vf32_set(0.707106781f))), 23);
  const vf32 f =
      vf32_sub(vf32_of_bits(vi32_sub(bits, vi32_shift_left(exponent, 23))), vf32_set(1.0f));
  const vf32 n = vf32_sub(vf32_from_i32(exponent), vf32_select(tiny, vf32_set(24.0f), vf32_zero()));
  const vf32 curve = vf32_fma(vf32_polynomial(f, fit, 8), f, vf32_set(-0.5f));
  const vf32 y = vf32_minus_n_ln2(vf32_fma(curve, vf32_mul(f, f), f), vf32_neg(n));
  const vf32 edge = vf32_select(vf32_eq(x, vf32_zero()), vf32_set(-INFINITY), vf32_set(NAN));
  return vf32_select(vf32_lt(vf32_zero(), x), vf32_select(vf32_lt(x, vf32_set(INFINITY)), y, x),
                     edge);
}

#endif
