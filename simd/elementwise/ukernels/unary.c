#include "simd/elementwise/ukernels/map.h"

LW_INLINE vmask is_positive(vf32 x) { return vf32_lt(vf32_zero(), x); }

LW_INLINE vf32 sign_of(vf32 x) {
  return vf32_sub(truth(is_positive(x)), truth(vf32_lt(x, vf32_zero())));
}
LW_INLINE vf32 square(vf32 x) { return vf32_mul(x, x); }
LW_INLINE vf32 reciprocal(vf32 x) { return vf32_div(one(), x); }
LW_INLINE vf32 reciprocal_root(vf32 x) { return reciprocal(vf32_sqrt(x)); }

LW_INLINE vf32 power_of_two(vf32 x) {
  x = vf32_clamp(x, vf32_set(-152.0f), vf32_set(129.0f));
  const vf32 n = vf32_round(x);
  return vf32_scale(vf32_exp2_reduced(vf32_sub(x, n)), n);
}

LW_INLINE vf32 exp_minus_one(vf32 x) {
  const vf32 large = vf32_set(20.0f);
  const vf32 y =
      vf32_select(vf32_lt(large, x), vf32_exp(x), vf32_expm1_bounded(vf32_min_fast(large, x)));
  return vf32_select(vf32_eq(x, vf32_zero()), x, y);
}

// Taking the exponent apart makes powers of two exact, which matters before a floor.
LW_INLINE vf32 binary_log(vf32 x) {
  const vmask normal = vmask_and(vf32_le(vf32_set(0x1p-126f), x), vf32_lt(x, vf32_set(INFINITY)));
  const vi32 exponent =
      vi32_shift_right(vi32_sub(vf32_bits(x), vf32_bits(vf32_set(0.707106781f))), 23);
  const vf32 fraction = vf32_of_bits(vi32_sub(vf32_bits(x), vi32_shift_left(exponent, 23)));
  const vf32 whole = vf32_select(normal, vf32_from_i32(exponent), vf32_zero());
  return vf32_fma(vf32_log(vf32_select(normal, fraction, x)), vf32_set(LW_LOG2_E), whole);
}

// A result within one place of a whole number is taken as that, so that powers of ten are exact.
LW_INLINE vf32 decimal_log(vf32 x) {
  const vf32 y = vf32_div(vf32_log(x), vf32_set(2.30258509f)), whole = vf32_round(y);
  const vmask near =
      vf32_le(vf32_abs(vf32_sub(y, whole)), vf32_mul(vf32_abs(whole), vf32_set(0x1p-23f)));
  return vf32_select(near, whole, y);
}

// The quotient makes up for the rounding of 1 + x.
LW_INLINE vf32 log_one_plus(vf32 x) {
  const vf32 sum = vf32_add(x, one()), kept = vf32_sub(sum, one());
  const vf32 y = vf32_log(sum);
  const vf32 corrected = vf32_select(vf32_eq(kept, x), y, vf32_mul(y, vf32_div(x, kept)));
  return vf32_select(vf32_eq(sum, one()), x, corrected);
}

// Beyond this, three terms of pi / 2 no longer reduce an angle to full precision.
#define LARGEST_ANGLE 0x1p20f

typedef enum circular { SINE, COSINE, TANGENT } circular;

__attribute__((noinline)) static vf32 redo_large_angles(vf32 x, vf32 y, circular which) {
  float angles[LW_LANES], results[LW_LANES];
  vf32_store(angles, x);
  vf32_store(results, y);
  for (int i = 0; i < LW_LANES; i++) {
    if (fabsf(angles[i]) > LARGEST_ANGLE)
      results[i] = (which == SINE ? sinf : which == COSINE ? cosf : tanf)(angles[i]);
  }
  return vf32_load(results);
}

LW_INLINE vf32 circular_function(vf32 x, circular which) {
  // sin(r) / r and cos(r) in r^2, on [0, 0.8], fitted as in simd/vec/math.h.
  static const lw_term sine_fit[] = {LW_TERM(-0.000195030691f), LW_TERM(0.00833207089f),
                                     LW_TERM(-0.166666538f), LW_TERM(1.0f)};
  static const lw_term cosine_fit[] = {LW_TERM(2.44191961e-05f), LW_TERM(-0.00138871942f),
                                       LW_TERM(0.0416666418f), LW_TERM(-0.5f), LW_TERM(1.0f)};
  static const float half_pi[] = {0x1.921fb6p+0f, -0x1.777a5cp-25f, -0x1.ee59dap-50f};
  const vf32 angle = vf32_abs(x), n = vf32_round(vf32_mul(angle, vf32_set(0.636619772f)));
  vf32 r = angle;
  LW_UNROLL
  for (int i = 0; i < 3; i++) r = vf32_fnma(n, vf32_set(half_pi[i]), r);
  const vi32 quadrant = vi32_add(vi32_round(n), vi32_set(which == COSINE));
  const vmask even = vi32_eq(vi32_and(quadrant, vi32_set(1)), vi32_set(0));
  const vf32 rise = vf32_mul(r, vf32_polynomial(square(r), sine_fit, 4));
  const vf32 run = vf32_polynomial(square(r), cosine_fit, 5);
  vf32 y = vf32_select(even, rise, run);
  if (which == TANGENT) y = vf32_div(y, vf32_select(even, run, rise));
  const vi32 sign = vi32_shift_left(quadrant, which == TANGENT ? 31 : 30);
  y = vf32_xor(y, vf32_sign_bit(vf32_of_bits(sign)));
  if (which != COSINE) y = vf32_xor(y, vf32_sign_bit(x));
  return vmask_any(vf32_lt(vf32_set(LARGEST_ANGLE), angle)) ? redo_large_angles(x, y, which) : y;
}

LW_INLINE vf32 sine(vf32 x) { return circular_function(x, SINE); }
LW_INLINE vf32 cosine(vf32 x) { return circular_function(x, COSINE); }
LW_INLINE vf32 tangent(vf32 x) { return circular_function(x, TANGENT); }

// The other leg of a right triangle whose hypotenuse is one.
LW_INLINE vf32 other_leg(vf32 x) { return vf32_sqrt(vf32_fnma(x, x, one())); }

LW_INLINE vf32 arc_sine(vf32 x) {
  const vf32 a = vf32_abs(x), leg = other_leg(x);
  return copy_sign(angle_of(lesser_over_greater(a, leg), leg, a), x);
}

LW_INLINE vf32 arc_cosine(vf32 x) {
  const vf32 leg = other_leg(x);
  return angle_of(lesser_over_greater(vf32_abs(x), leg), x, leg);
}

LW_INLINE vf32 arc_tangent(vf32 x) {
  const vf32 a = vf32_abs(x);
  return copy_sign(angle_of(lesser_over_greater(a, one()), one(), a), x);
}

// e^a / 2 for a >= 0, which is finite a little longer than e^a is.
LW_INLINE vf32 half_exp(vf32 a) {
  a = vf32_min_fast(vf32_set(90.0f), a);
  const vf32 n = vf32_round(vf32_mul(a, vf32_set(LW_LOG2_E)));
  return vf32_scale(vf32_exp_reduced(vf32_minus_n_ln2(a, n)), vf32_sub(n, one()));
}

LW_INLINE vf32 hyperbolic_cosine(vf32 x) {
  const vf32 half = half_exp(vf32_abs(x));
  return vf32_add(half, vf32_div(vf32_set(0.25f), half));
}

LW_INLINE vf32 hyperbolic_sine(vf32 x) {
  // (sinh(a) / a - 1) / a^2 by its series in a^2, which is good below 2.
  static const lw_term series[] = {LW_TERM(1 / 6227020800.0f), LW_TERM(1 / 39916800.0f),
                                   LW_TERM(1 / 362880.0f),     LW_TERM(1 / 5040.0f),
                                   LW_TERM(1 / 120.0f),        LW_TERM(1 / 6.0f)};
  const vf32 a = vf32_abs(x), half = half_exp(a);
  const vf32 near = vf32_fma(vf32_mul(vf32_polynomial(square(a), series, 6), square(a)), a, a);
  const vf32 far = vf32_sub(half, vf32_div(vf32_set(0.25f), half));
  return copy_sign(vf32_select(vf32_lt(a, vf32_set(2.0f)), near, far), x);
}

// ln(1 + excess), or ln 2a where a is so large that the excess may have overflowed.
LW_INLINE vf32 area(vf32 a, vf32 excess) {
  const vmask large = vf32_lt(vf32_set(0x1p26f), a);
  return vf32_add(log_one_plus(vf32_select(large, a, excess)),
                  vf32_select(large, vf32_set((float)M_LN2), vf32_zero()));
}

LW_INLINE vf32 area_sine(vf32 x) {
  const vf32 a = vf32_abs(x), root = vf32_sqrt(vf32_fma(a, a, one()));
  return copy_sign(area(a, vf32_fma(a, vf32_div(a, vf32_add(root, one())), a)), x);
}

LW_INLINE vf32 area_cosine(vf32 x) {
  const vf32 root = vf32_sqrt(vf32_fma(x, x, vf32_set(-1.0f)));
  return vf32_select(vf32_lt(x, one()), vf32_set(NAN), area(x, vf32_add(vf32_sub(x, one()), root)));
}

LW_INLINE vf32 area_tangent(vf32 x) {
  const vf32 a = vf32_abs(x), twice = vf32_add(a, a);
  const vf32 excess = vf32_fma(twice, vf32_div(a, vf32_sub(one(), a)), twice);
  const vf32 y = copy_sign(vf32_mul(log_one_plus(excess), vf32_set(0.5f)), x);
  return vf32_select(vf32_lt(one(), a), vf32_set(NAN), y);
}

LW_INLINE vf32 erf_complement(vf32 x) {
  // (1 + 2a) e^(a^2) erfc(a) in (a - 2) / (a + 2), for a on [0, 10.1], where erfc underflows.
  static const lw_term fit[] = {
      LW_TERM(2.64884784e-05f), LW_TERM(-0.000364628009f), LW_TERM(-0.00125338219f),
      LW_TERM(0.0012733913f),   LW_TERM(0.00863843225f),   LW_TERM(-0.00804460607f),
      LW_TERM(-0.0542051382f),  LW_TERM(0.164053157f),     LW_TERM(-0.166031361f),
      LW_TERM(-0.0927638933f),  LW_TERM(1.27697837f)};
  const vf32 two = vf32_set(2.0f), a = vf32_min_fast(vf32_set(10.3f), vf32_abs(x));
  const vf32 curve = vf32_polynomial(vf32_div(vf32_sub(a, two), vf32_add(a, two)), fit, 11);
  const vf32 scaled = vf32_div(curve, vf32_fma(a, two, one()));
  // The square is not rounded before the reduction, since the exponential would magnify that.
  const vf32 n = vf32_round(vf32_mul(square(a), vf32_set(-LW_LOG2_E)));
  const vf32 r =
      vf32_fnma(n, vf32_set(LW_LN2_LOW), vf32_fnma(a, a, vf32_mul(n, vf32_set(-LW_LN2_HIGH))));
  const vf32 tail = vf32_scale(vf32_fma(scaled, vf32_expm1_bounded(r), scaled), n);
  return vf32_select(vf32_lt(x, vf32_zero()), vf32_sub(two, tail), tail);
}

// A bound that is NaN makes the result NaN.
LW_INLINE vf32 clamp(vf32 x, vf32 low, vf32 high) {
  return vf32_select(vmask_or(vf32_is_nan(low), vf32_is_nan(high)), vf32_set(NAN),
                     vf32_clamp(x, low, high));
}

LW_INLINE vf32 leaky_relu(vf32 x, vf32 slope, vf32 unused) {
  (void)unused;
  return vf32_select(is_positive(x), x, vf32_mul(x, slope));
}

LW_INLINE vf32 elu(vf32 x, vf32 scale, vf32 input_scale) {
  return vf32_select(is_positive(x), x, vf32_mul(scale, exp_minus_one(vf32_mul(x, input_scale))));
}

LW_INLINE vf32 softplus(vf32 x, vf32 sharpness, vf32 threshold) {
  const vf32 scaled = vf32_mul(x, sharpness);
  return vf32_select(vf32_lt(threshold, scaled), x,
                     vf32_div(log_one_plus(vf32_exp(scaled)), sharpness));
}

#define UNARY_KERNEL(enumerator, function)                                                         \
  MAP_KERNEL_AS(map_##function, 1, (enumerator) == LW_UNARY_GELU && LW_LANES == 16, function(x[0]))
#define PARAMETRIC_KERNEL(enumerator, function)                                                    \
  MAP_KERNEL(map_##function, 1, function(x[0], vf32_set(job->alpha), vf32_set(job->beta)))
LW_SIMD_UNARY_FUNCTIONS(UNARY_KERNEL)
LW_SIMD_PARAMETRIC_FUNCTIONS(PARAMETRIC_KERNEL)

const lw_unary_kernels LW_TIER_SYMBOL(lw_unary_kernels) = {
    .name = "unary_" LW_TIER_NAME,
    .of = {LW_SIMD_UNARY_FUNCTIONS(MAP_ENTRY) LW_SIMD_PARAMETRIC_FUNCTIONS(MAP_ENTRY)}};
