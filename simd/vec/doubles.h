// The little of simd/vec/vec.h's vocabulary that products of float64 need.
#ifndef LW_SIMD_VEC_DOUBLES_H
#define LW_SIMD_VEC_DOUBLES_H

#include "simd/vec/vec.h"

enum { LW_DOUBLE_LANES = LW_LANES / 2 };

#ifdef LW_ISA_NEON
typedef float64x2_t vf64;
LW_INLINE vf64 vf64_set(double x) { return vdupq_n_f64(x); }
LW_INLINE vf64 vf64_load(const double *p) { return vld1q_f64(p); }
LW_INLINE void vf64_store(double *p, vf64 x) { vst1q_f64(p, x); }
LW_INLINE vf64 vf64_fma(vf64 a, vf64 b, vf64 c) { return vfmaq_f64(c, a, b); }
#else
#ifdef LW_ISA_AVX512
typedef __m512d vf64;
#else
typedef __m256d vf64;
#endif
LW_INLINE vf64 vf64_set(double x) { return LW_MM(set1_pd)(x); }
LW_INLINE vf64 vf64_load(const double *p) { return LW_MM(loadu_pd)(p); }
LW_INLINE void vf64_store(double *p, vf64 x) { LW_MM(storeu_pd)(p, x); }
LW_INLINE vf64 vf64_fma(vf64 a, vf64 b, vf64 c) { return LW_MM(fmadd_pd)(a, b, c); }
#endif

#endif
