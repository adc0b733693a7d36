#include "simd/elementwise/ukernels/map.h"

LW_INLINE vf32 copy_sign(vf32 a, vf32 b) { return vf32_xor(vf32_abs(a), vf32_sign_bit(b)); }
LW_INLINE vf32 prelu(vf32 a, vf32 b) {
  return vf32_select(vf32_lt(vf32_zero(), a), a, vf32_mul(a, b));
}
LW_INLINE vf32 equal(vf32 a, vf32 b) { return truth(vf32_eq(a, b)); }
LW_INLINE vf32 unequal(vf32 a, vf32 b) { return falsehood(vf32_eq(a, b)); }
LW_INLINE vf32 less(vf32 a, vf32 b) { return truth(vf32_lt(a, b)); }
LW_INLINE vf32 at_most(vf32 a, vf32 b) { return truth(vf32_le(a, b)); }
LW_INLINE vf32 greater(vf32 a, vf32 b) { return less(b, a); }
LW_INLINE vf32 at_least(vf32 a, vf32 b) { return at_most(b, a); }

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

// atan2. The angle is brought within an eighth of a turn, and then within a sixteenth of that
// octant's nearer edge, where the arctangent's series falls below 2^-26 in nine terms.
LW_INLINE vf32 angle_of(vf32 y, vf32 x) {
  const vf32 across = vf32_abs(x), up = vf32_abs(y), zero = vf32_zero(), one = vf32_set(1.0f);
  const vf32 larger = vf32_max(across, up);
  vf32 t = vf32_select(vf32_eq(across, up), one, vf32_div(vf32_min(across, up), larger));
  t = vf32_select(vf32_eq(larger, zero), zero, t);
  const vmask is_far = vf32_lt(vf32_set(0.41421356f), t);
  t = vf32_select(is_far, vf32_div(vf32_sub(t, one), vf32_add(t, one)), t);
  const vf32 square = vf32_mul(t, t);
  vf32 series = vf32_set(1.0f / 17);
  LW_UNROLL
  for (int k = 15; k > 1; k -= 2) series = vf32_fnma(series, square, vf32_set(1.0f / (float)k));
  vf32 angle = vf32_fnma(vf32_mul(t, square), series, t);
  angle = vf32_select(is_far, vf32_add(angle, vf32_set((float)M_PI_4)), angle);
  angle = vf32_select(vf32_lt(across, up), vf32_sub(vf32_set((float)M_PI_2), angle), angle);
  const vmask is_left = vi32_lt(vf32_bits(x), vi32_set(0));
  return copy_sign(vf32_select(is_left, vf32_sub(vf32_set((float)M_PI), angle), angle), y);
}

#define BINARY_KERNEL(enumerator, function) MAP_KERNEL(map_##function, 2, function(x[0], x[1]))
LW_SIMD_BINARY_FUNCTIONS(BINARY_KERNEL)
MAP_KERNEL(where, 3, vf32_select(vf32_eq(x[0], vf32_zero()), x[2], x[1]))
MAP_KERNEL(affine, 3, vf32_fma(x[0], x[1], x[2]))

const lw_binary_kernels LW_TIER_SYMBOL(lw_binary_kernels) = {
    .name = "binary_" LW_TIER_NAME,
    .of = {LW_SIMD_BINARY_FUNCTIONS(MAP_ENTRY)},
    .where = where,
    .affine = affine};
