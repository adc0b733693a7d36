#include "simd/recurrent/gates.h"

#include "base/assert.h"
#include "simd/vec/math.h"

// One vector of units.
typedef struct place {
  const lw_gates *job;
  lw_dtype dtype;
  const float *acc;
  size_t unit, count;
} place;

LW_INLINE vf32 load(place p, const void *line, size_t gate) {
  return vf32_load_upto(p.dtype, line, gate * p.job->units + p.unit, p.count);
}

LW_INLINE vf32 product(place p, size_t gate) {
  const vf32 sum = vf32_load_upto(LW_F32, p.acc, gate * p.job->panel, p.count);
  return p.job->bias ? vf32_add(sum, load(p, p.job->bias, gate)) : sum;
}

LW_INLINE vf32 total(place p, size_t gate) {
  return vf32_add(load(p, p.job->x, gate), product(p, gate));
}

LW_INLINE vf32 load_c(place p) { return vf32_load_upto(LW_F32, p.job->c, p.unit, p.count); }
LW_INLINE void store_c(place p, vf32 c) { vf32_store_upto(LW_F32, p.job->c, p.unit, c, p.count); }

LW_INLINE vf32 update(place p, vf32 z, vf32 candidate) {
  return vf32_fma(z, vf32_sub(load(p, p.job->h, 0), candidate), candidate);
}

LW_INLINE vf32 result_of(lw_gating gating, place p) {
  switch (gating) {
  case LW_GATE_LSTM: {
    const vf32 added = vf32_mul(vf32_sigmoid(total(p, 0)), vf32_tanh(total(p, 2)));
    const vf32 c = vf32_fma(vf32_sigmoid(total(p, 1)), load_c(p), added);
    store_c(p, c);
    return vf32_mul(vf32_sigmoid(total(p, 3)), vf32_tanh(c));
  }
  case LW_GATE_GRU: {
    const vf32 n = vf32_fma(vf32_sigmoid(total(p, 0)), product(p, 2), load(p, p.job->x, 2));
    return update(p, vf32_sigmoid(total(p, 1)), vf32_tanh(n));
  }
  case LW_GATE_RESET:
    store_c(p, vf32_sigmoid(total(p, 1)));
    return vf32_mul(vf32_sigmoid(total(p, 0)), load(p, p.job->h, 0));
  case LW_GATE_CANDIDATE:
    return update(p, load_c(p), vf32_tanh(total(p, 0)));
  case LW_GATE_TANH:
    return vf32_tanh(total(p, 0));
  case LW_GATE_RELU:
    return vf32_max_fast(vf32_zero(), total(p, 0));
  default:
    return product(p, 0);
  }
}

LW_INLINE void apply_as(lw_dtype dtype, const lw_gates *given) {
  const lw_gates job = *given; // which no store can change
  const float *acc = job.acc;
  for (size_t start = job.first; start < job.end;
       start += job.panel, acc += job.gates * job.panel) {
    const size_t end = LW_MIN(start + job.panel, job.end);
    for (size_t unit = start; unit < end; unit += LW_LANES) {
      const size_t count = end - unit;
      const vf32 result =
          result_of(job.gating, (place){&job, dtype, acc + (unit - start), unit, count});
      vf32_store_upto(dtype, job.result, unit, result, count);
      if (job.copy) vf32_store_upto(dtype, job.copy, unit, result, count);
    }
  }
}

static void apply(const lw_gates *job) {
  LW_ASSERT(lw_computes_in_f32(job->dtype));
  LW_WITH_DTYPE(job->dtype, apply_as, job);
}

const lw_gates_kernels LW_TIER_SYMBOL(lw_gates_kernels) = {.name = "gates_" LW_TIER_NAME,
                                                           .apply = apply};
