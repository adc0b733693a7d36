#include <math.h>

#include "simd/rows.h"
#include "simd/vec.h"

enum {
  PAIR = 2 * LW_LANES,
  STEP = 32, // elements in a turn of the main loop: a cache line of 16-bit floats
  PREFETCH_BYTES = 4096,
  SUMMED_IN_F32 = 2048, // elements; longer rows add such blocks in float64
};

// Two vectors of a row. For bf16 they are its even and its odd elements, which takes no shuffles.
typedef struct pair {
  vf32 at[2];
} pair;

LW_INLINE pair load_pair(lw_dtype dtype, const void *row, size_t i) {
  if (dtype != LW_BF16)
    return (pair){{vf32_load_as(dtype, row, i), vf32_load_as(dtype, row, i + LW_LANES)}};
  vi32 bits;
  memcpy(&bits, (const uint16_t *)row + i, sizeof bits);
  return (pair){
      {vf32_of_bits(vi32_shift_left(bits, 16)), vf32_of_bits(vi32_and(bits, vi32_set(-0x10000)))}};
}

// A NaN must have a zero low half, as one that began as bf16 or arose in arithmetic does.
LW_INLINE void store_pair(lw_dtype dtype, void *row, size_t i, pair x) {
  if (dtype == LW_BF16) {
    const vi32 bits = vf32_interleave_bf16(x.at[0], x.at[1]);
    memcpy((uint16_t *)row + i, &bits, sizeof bits);
  } else {
    vf32_store_as(dtype, row, i, x.at[0]);
    vf32_store_as(dtype, row, i + LW_LANES, x.at[1]);
  }
}

LW_INLINE vf32 plain_nan(vf32 x) { return vf32_select(vf32_is_nan(x), vf32_set(NAN), x); }

LW_INLINE void arrange_from(lw_dtype from, lw_dtype dtype, const void *vector, size_t width,
                            float *arranged) {
  size_t i = 0;
  for (; dtype == LW_BF16 && i + PAIR <= width; i += PAIR) {
    if (from == LW_BF16) {
      store_pair(LW_F32, arranged, i, load_pair(from, vector, i));
      continue;
    }
    float plain[PAIR];
    const pair x = load_pair(from, vector, i);
    store_pair(LW_F32, plain, 0, (pair){{plain_nan(x.at[0]), plain_nan(x.at[1])}});
    for (size_t j = 0; j < LW_LANES; j++) {
      arranged[i + j] = plain[2 * j];
      arranged[i + LW_LANES + j] = plain[2 * j + 1];
    }
  }
  for (; i < width; i += LW_LANES)
    vf32_store_upto(LW_F32, arranged, i, vf32_load_upto(from, vector, i, width - i), width - i);
}

static void arrange_vector(lw_dtype dtype, const lw_tensor *vector, float *arranged) {
  LW_WITH_DTYPE(vector->dtype, arrange_from, dtype, vector->data, lw_tensor_count(vector),
                arranged);
}

LW_INLINE void add_row(lw_dtype dtype, const void *x, const void *addend, void *sum, size_t width) {
  size_t i = 0;
  for (; i + PAIR <= width; i += PAIR) {
    const pair a = load_pair(dtype, x, i), b = load_pair(dtype, addend, i);
    store_pair(dtype, sum, i, (pair){{vf32_add(a.at[0], b.at[0]), vf32_add(a.at[1], b.at[1])}});
  }
  for (; i < width; i += LW_LANES) {
    const vf32 a = vf32_load_upto(dtype, x, i, width - i),
               b = vf32_load_upto(dtype, addend, i, width - i);
    vf32_store_upto(dtype, sum, i, vf32_add(a, b), width - i);
  }
}

// A row's result, before weight and bias, is (x - shift) * scale + offset.
typedef struct scaling {
  const void *row;
  void *out;
  const float *weight, *bias;
  float shift, scale, offset;
} scaling;

// What a loop knows of a scaling when it is compiled. The usual two have no shift.
typedef enum form { NONE, ANY, WEIGHT_ONLY, WEIGHT_AND_BIAS } form;

LW_INLINE vf32 scale_vector(form known, vf32 x, const scaling *s, size_t i, size_t count) {
  const bool has_weight = known != ANY || s->weight;
  const bool has_bias = known == ANY ? s->bias != NULL : known == WEIGHT_AND_BIAS;
  if (known == ANY) x = vf32_sub(x, vf32_set(s->shift));
  x = vf32_fma(x, vf32_set(s->scale), vf32_set(s->offset));
  if (!has_weight) return has_bias ? vf32_add(x, vf32_load_upto(LW_F32, s->bias, i, count)) : x;
  const vf32 weight = vf32_load_upto(LW_F32, s->weight, i, count);
  return has_bias ? vf32_fma(x, weight, vf32_load_upto(LW_F32, s->bias, i, count))
                  : vf32_mul(x, weight);
}

// In bf16 a tie rounds away from zero. That halves the cost of a store, and a result lands on a tie
// only by the chance of its own last bit.
LW_INLINE void scale_pair(lw_dtype dtype, form known, const scaling *s, size_t i) {
  pair x = load_pair(dtype, s->row, i);
  LW_UNROLL
  for (int j = 0; j < 2; j++) x.at[j] = scale_vector(known, x.at[j], s, i + j * LW_LANES, LW_LANES);
  if (dtype != LW_BF16) {
    store_pair(dtype, s->out, i, x);
    return;
  }
  const vi32 half = vi32_set(0x8000);
  const vi32 bits =
      vi32_interleave_high(vi32_add(vf32_bits(x.at[0]), half), vi32_add(vf32_bits(x.at[1]), half));
  memcpy((uint16_t *)s->out + i, &bits, sizeof bits);
}

LW_INLINE void scale_from_as(lw_dtype dtype, const scaling *s, size_t i, size_t width) {
  for (; i + PAIR <= width; i += PAIR) scale_pair(dtype, ANY, s, i);
  for (; i < width; i += LW_LANES) {
    const vf32 x = vf32_load_upto(dtype, s->row, i, width - i);
    vf32_store_upto(dtype, s->out, i, scale_vector(ANY, x, s, i, width - i), width - i);
  }
}

__attribute__((noinline)) static void scale_from(lw_dtype dtype, scaling s, size_t i,
                                                 size_t width) {
  LW_WITH_DTYPE(dtype, scale_from_as, &s, i, width);
}

typedef struct moments {
  double sum, squares;
} moments;

__attribute__((noinline)) static moments measure_tail(lw_dtype dtype, const void *row, size_t width,
                                                      float shift) {
  vf32 sum = vf32_zero(), squares = vf32_zero();
  for (size_t i = width / STEP * STEP; i < width; i += LW_LANES) {
    const vf32 x =
        vf32_keep_first(vf32_sub(vf32_load_upto(dtype, row, i, width - i), vf32_set(shift)),
                        width - i, vf32_zero());
    sum = vf32_add(sum, x);
    squares = vf32_fma(x, x, squares);
  }
  return (moments){vf32_reduce_add(sum), vf32_reduce_add(squares)};
}

// It may lie past the tensor, which a prefetch allows and pointer arithmetic does not.
LW_INLINE const void *ahead_of(lw_dtype dtype, const void *row, size_t i) {
  return (const void *)((uintptr_t)row + i * lw_float_size(dtype) + PREFETCH_BYTES);
}

// Sums a row less `shift`, and its squares. Unless `known` is NONE, it scales the `other` row
// in the same loop, so that loads, stores and arithmetic all overlap.
LW_INLINE moments measure(lw_dtype dtype, const void *row, size_t width, float shift, form known,
                          const scaling *other) {
  moments total = width % STEP ? measure_tail(dtype, row, width, shift) : (moments){0, 0};
  const size_t whole = width / STEP * STEP;
  for (size_t i = 0; i < whole;) {
    vf32 sums[2] = {vf32_zero(), vf32_zero()}, squares[2] = {vf32_zero(), vf32_zero()};
    for (const size_t end = LW_MIN(whole, i + SUMMED_IN_F32); i < end; i += STEP) {
      LW_UNROLL
      for (size_t at = 0; at < STEP; at += PAIR) {
        const pair x = load_pair(dtype, row, i + at);
        LW_UNROLL
        for (int j = 0; j < 2; j++) {
          const vf32 deviation = known == NONE ? vf32_sub(x.at[j], vf32_set(shift)) : x.at[j];
          sums[j] = vf32_add(sums[j], deviation);
          squares[j] = vf32_fma(deviation, deviation, squares[j]);
        }
        if (known == NONE) continue;
        scale_pair(dtype, known, other, i + at);
        if (at * lw_float_size(dtype) % 64 != 0) continue;
        __builtin_prefetch(ahead_of(dtype, row, i + at), 0, 2);
        __builtin_prefetch(ahead_of(dtype, other->out, i + at), 1, 2);
      }
    }
    total.sum += vf32_reduce_add(vf32_add(sums[0], sums[1]));
    total.squares += vf32_reduce_add(vf32_add(squares[0], squares[1]));
  }
  if (known != NONE && whole < width) scale_from(dtype, *other, whole, width);
  return total;
}

__attribute__((noinline)) static moments measure_alone(const lw_norm *job, const void *row,
                                                       float shift) {
  return LW_WITH_DTYPE(job->dtype, measure, row, job->width, shift, NONE, NULL);
}

// `share` is one over the width.
LW_INLINE scaling scaling_of(const lw_norm *job, const void *row, void *out, moments m,
                             double share) {
  float shift = 0;
  if (!job->centered) m.sum = 0;
  // Where the variance would cancel to noise, it is measured again about the mean found so far.
  for (int tries = 0; job->centered && tries < 2; tries++) {
    if (2 * share * m.sum * m.sum <= m.squares && m.squares < INFINITY) break;
    shift = (float)(shift + m.sum * share);
    m = measure_alone(job, row, shift);
  }
  const double mean = m.sum * share, variance = m.squares * share - mean * mean;
  const float scale = 1.0f / sqrtf((variance < 0 ? 0.0f : (float)variance) + job->epsilon);
  return (scaling){
      row, out, job->weight, job->bias, shift, scale, job->centered ? (float)-mean * scale : -0.0f};
}

// Each row is measured two turns early, which hides the latency of its root and division.
LW_INLINE void normalize_as(lw_dtype dtype, const lw_norm *job) {
  const double share = 1 / (double)job->width;
  scaling waiting[2] = {0};
  for (size_t index = 0; index < job->rows + 2; index++) {
    scaling due = waiting[index % 2];
    const bool overlaps = index < job->rows && due.shift == 0 && due.weight;
    if (due.row && !overlaps) scale_from(dtype, due, 0, job->width);
    if (index >= job->rows) continue;
    const void *row = lw_row(job->x, dtype, index);
    if (job->addend.data) {
      add_row(dtype, row, lw_row(job->addend, dtype, index), lw_row(job->sum, dtype, index),
              job->width);
      row = lw_row(job->sum, dtype, index);
    }
    moments m;
    if (!overlaps) {
      m = measure_alone(job, row, 0);
    } else if (due.bias) {
      m = measure(dtype, row, job->width, 0, WEIGHT_AND_BIAS, &due);
    } else {
      m = measure(dtype, row, job->width, 0, WEIGHT_ONLY, &due);
    }
    waiting[index % 2] = scaling_of(job, row, lw_row(job->out, dtype, index), m, share);
  }
}

static void normalize(const lw_norm *job) { LW_WITH_DTYPE(job->dtype, normalize_as, job); }

const lw_norm_kernels LW_ISA_SYMBOL(lw_norm_kernels) = {
    .name = "norm_" LW_ISA_NAME, .arrange_vector = arrange_vector, .normalize = normalize};
