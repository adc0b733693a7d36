#include <math.h>

#include "base/assert.h"
#include "simd/rows/rows.h"
#include "simd/vec/vec.h"

enum {
  PAIR = 2 * LW_LANES,
  TEAM = 3,             // rows that share each load of the weight and the bias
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
  return (pair){{vf32_unzip_bf16(bits, false), vf32_unzip_bf16(bits, true)}};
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

LW_INLINE void upcast_from(lw_dtype from, lw_dtype dtype, const void *vector, size_t width,
                           float *floats) {
  size_t i = 0;
  for (; dtype == LW_BF16 && i + PAIR <= width; i += PAIR) {
    if (from == LW_BF16) {
      store_pair(LW_F32, floats, i, load_pair(from, vector, i));
      continue;
    }
    float plain[PAIR];
    const pair x = load_pair(from, vector, i);
    store_pair(LW_F32, plain, 0, (pair){{plain_nan(x.at[0]), plain_nan(x.at[1])}});
    for (size_t j = 0; j < LW_LANES; j++) {
      floats[i + j] = plain[2 * j];
      floats[i + LW_LANES + j] = plain[2 * j + 1];
    }
  }
  for (; i < width; i += LW_LANES)
    vf32_store_upto(LW_F32, floats, i, vf32_load_upto(from, vector, i, width - i), width - i);
}

static void upcast_vector(lw_dtype dtype, const lw_tensor *vector, float *floats) {
  LW_ASSERT(lw_computes_in_f32(dtype) && lw_computes_in_f32(vector->dtype));
  LW_WITH_DTYPE(vector->dtype, upcast_from, dtype, vector->data, lw_tensor_count(vector), floats);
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

typedef struct moments {
  double sum, squares;
} moments;

__attribute__((noinline)) static moments measure_tail(lw_dtype dtype, const void *row, size_t width,
                                                      float shift) {
  vf32 sum = vf32_zero(), squares = vf32_zero();
  for (size_t i = width / PAIR * PAIR; i < width; i += LW_LANES) {
    const vf32 x =
        vf32_keep_first(vf32_sub(vf32_load_upto(dtype, row, i, width - i), vf32_set(shift)),
                        width - i, vf32_zero());
    sum = vf32_add(sum, x);
    squares = vf32_fma(x, x, squares);
  }
  return (moments){vf32_reduce_add(sum), vf32_reduce_add(squares)};
}

// The share of `count` rows that goes with their pairs at `i`. Rows are taken to be adjacent. If
// not, the address may lie outside the tensor, which does no harm.
LW_INLINE void prefetch(lw_dtype dtype, const void *rows, int count, size_t i) {
  const size_t size = count * lw_float_size(dtype);
  LW_UNROLL
  for (size_t at = 0; at < PAIR * size; at += 64)
    __builtin_prefetch((const void *)((uintptr_t)rows + i * size + at));
}

// Sums each row less `shift`, and its squares. Only a row alone can be shifted. A team meanwhile
// prefetches `out`, so that memory works in both passes.
LW_INLINE void measure(lw_dtype dtype, const void *const *rows, int count, size_t width,
                       float shift, const void *out, moments *totals) {
  for (int r = 0; r < count; r++)
    totals[r] = width % PAIR ? measure_tail(dtype, rows[r], width, shift) : (moments){0, 0};
  const size_t whole = width / PAIR * PAIR;
  for (size_t i = 0; i < whole;) {
    vf32 acc[TEAM] = {0}, squares[TEAM][2] = {0};
    for (const size_t end = LW_MIN(whole, i + SUMMED_IN_F32); i < end; i += PAIR) {
      if (count > 1) prefetch(dtype, out, count, i);
      LW_UNROLL
      for (int r = 0; r < count; r++) {
        pair x = load_pair(dtype, rows[r], i);
        LW_UNROLL
        for (int j = 0; j < 2; j++) {
          if (count == 1) x.at[j] = vf32_sub(x.at[j], vf32_set(shift));
          squares[r][j] = vf32_fma(x.at[j], x.at[j], squares[r][j]);
        }
        acc[r] = vf32_add(acc[r], vf32_add(x.at[0], x.at[1]));
      }
    }
    LW_UNROLL
    for (int r = 0; r < count; r++) {
      totals[r].sum += vf32_reduce_add(acc[r]);
      totals[r].squares += vf32_reduce_add(vf32_add(squares[r][0], squares[r][1]));
    }
  }
}

__attribute__((noinline)) static moments measure_alone(const lw_norm *job, const void *row,
                                                       float shift) {
  moments total;
  LW_WITH_DTYPE(job->dtype, measure, &row, 1, job->width, shift, NULL, &total);
  return total;
}

// A row's result, before weight and bias, is (x - shift) * scale + offset.
typedef struct scaling {
  float shift, scale, offset;
} scaling;

// `share` is one over the width.
LW_INLINE scaling scaling_of(const lw_norm *job, const void *row, moments m, double share) {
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
  return (scaling){shift, scale, job->centered ? (float)-mean * scale : -0.0f};
}

// In bf16 a tie rounds away from zero. That halves the cost of a store, and a result lands on a tie
// only by the chance of its own last bit.
LW_INLINE void store_result(lw_dtype dtype, void *row, size_t i, pair x) {
  if (dtype != LW_BF16) {
    store_pair(dtype, row, i, x);
    return;
  }
  const vi32 half = vi32_set(0x8000);
  const vi32 bits =
      vi32_interleave_high(vi32_add(vf32_bits(x.at[0]), half), vi32_add(vf32_bits(x.at[1]), half));
  memcpy((uint16_t *)row + i, &bits, sizeof bits);
}

LW_INLINE pair pair_of(float x) { return (pair){{vf32_set(x), vf32_set(x)}}; }

LW_INLINE vf32 load_or(const float *vector, float absent, size_t i, size_t count) {
  return vector ? vf32_load_upto(LW_F32, vector, i, count) : vf32_set(absent);
}

// A missing weight is 1 and a missing bias is -0, which change nothing.
LW_INLINE vf32 scale_vector(vf32 x, scaling s, bool shifted, vf32 weight, vf32 bias) {
  if (shifted) x = vf32_sub(x, vf32_set(s.shift));
  return vf32_fma(vf32_fma(x, vf32_set(s.scale), vf32_set(s.offset)), weight, bias);
}

// Does the whole pairs of rows from `index` on. Only a row alone can be shifted. Meanwhile it
// prefetches the next rows, so that memory works while the multipliers do.
LW_INLINE void scale_pairs(lw_dtype dtype, const lw_norm *job, size_t index,
                           const void *const *from, const scaling *scalings, int count,
                           bool has_both) {
  const float *weight = job->weight, *bias = job->bias;
  const size_t width = job->width;
  const void *rows[TEAM];
  const size_t next = LW_MIN(index + count, job->rows - count);
  const void *next_x = lw_row(job->x, dtype, next);
  void *outs[TEAM];
  scaling s[TEAM];
  LW_UNROLL
  for (int r = 0; r < count; r++) {
    s[r] = scalings[r];
    rows[r] = from[r];
    outs[r] = lw_row(job->out, dtype, index + r);
  }
  for (size_t i = 0; i + PAIR <= width; i += PAIR) {
    prefetch(dtype, next_x, count, i);
    // Loads come first: one that followed a store 4 KiB away would wait for it.
    pair x[TEAM];
    LW_UNROLL
    for (int r = 0; r < count; r++) x[r] = load_pair(dtype, rows[r], i);
    const pair w = has_both || weight ? load_pair(LW_F32, weight, i) : pair_of(1.0f);
    const pair b = has_both || bias ? load_pair(LW_F32, bias, i) : pair_of(-0.0f);
    LW_UNROLL
    for (int r = 0; r < count; r++) {
      LW_UNROLL
      for (int j = 0; j < 2; j++)
        x[r].at[j] = scale_vector(x[r].at[j], s[r], count == 1, w.at[j], b.at[j]);
      store_result(dtype, outs[r], i, x[r]);
    }
  }
}

__attribute__((noinline)) static void scale_alone(const lw_norm *job, size_t index, const void *row,
                                                  scaling s) {
  LW_WITH_DTYPE(job->dtype, scale_pairs, job, index, &row, &s, 1, false);
}

// Compiled on its own, since it needs every register.
__attribute__((noinline)) static void scale_team(const lw_norm *job, size_t index,
                                                 const void *const *rows, const scaling *s) {
  if (job->weight && job->bias) {
    LW_WITH_DTYPE(job->dtype, scale_pairs, job, index, rows, s, TEAM, true);
  } else {
    LW_WITH_DTYPE(job->dtype, scale_pairs, job, index, rows, s, TEAM, false);
  }
}

__attribute__((noinline)) static void scale_tail(const lw_norm *job, size_t index, const void *row,
                                                 scaling s) {
  for (size_t i = job->width / PAIR * PAIR; i < job->width; i += LW_LANES) {
    const size_t count = job->width - i;
    const vf32 x =
        scale_vector(vf32_load_upto(job->dtype, row, i, count), s, true,
                     load_or(job->weight, 1, i, count), load_or(job->bias, -0.0f, i, count));
    vf32_store_upto(job->dtype, lw_row(job->out, job->dtype, index), i, x, count);
  }
}

static const void *row_to_normalize(const lw_norm *job, size_t index) {
  const lw_dtype dtype = job->dtype;
  if (!job->addend.data) return lw_row(job->x, dtype, index);
  void *sum = lw_row(job->sum, dtype, index);
  LW_WITH_DTYPE(dtype, add_row, lw_row(job->x, dtype, index), lw_row(job->addend, dtype, index),
                sum, job->width);
  return sum;
}

// A row gets the same result in a team as alone, so it does not matter how threads divide them.
static void normalize(const lw_norm *job) {
  LW_ASSERT(lw_computes_in_f32(job->dtype));
  LW_ASSERT(!job->addend.data || job->sum.data);
  const double share = 1 / (double)job->width;
  for (size_t index = 0; index < job->rows; index += TEAM) {
    const size_t count = LW_MIN(TEAM, job->rows - index);
    const void *rows[TEAM];
    moments m[TEAM];
    scaling s[TEAM];
    for (size_t r = 0; r < count; r++) rows[r] = row_to_normalize(job, index + r);
    if (count == TEAM)
      LW_WITH_DTYPE(job->dtype, measure, rows, TEAM, job->width, 0,
                    lw_row(job->out, job->dtype, index), m);
    bool together = count == TEAM;
    for (size_t r = 0; r < count; r++) {
      s[r] = scaling_of(job, rows[r], count == TEAM ? m[r] : measure_alone(job, rows[r], 0), share);
      together &= s[r].shift == 0;
    }
    if (together) scale_team(job, index, rows, s);
    for (size_t r = 0; r < count; r++) {
      if (!together) scale_alone(job, index + r, rows[r], s[r]);
      if (job->width % PAIR) scale_tail(job, index + r, rows[r], s[r]);
    }
  }
}

const lw_norm_kernels LW_TIER_SYMBOL(lw_norm_kernels) = {
    .name = "norm_" LW_TIER_NAME, .upcast_vector = upcast_vector, .normalize = normalize};
