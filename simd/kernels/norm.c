#include <math.h>

#include "simd/rows.h"
#include "simd/vec.h"

enum {
  PAIR = 2 * LW_LANES,
  SUMMED_IN_F32 = 4096, // elements; longer rows add such blocks in float64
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

typedef struct moments {
  double sum, squares;
} moments;

// Of elements [i, end), less `shift` if `shifted`.
LW_INLINE moments sum_block(lw_dtype dtype, const void *row, size_t i, size_t end, bool shifted,
                            vf32 shift) {
  vf32 sums[4], squares[4];
  LW_UNROLL
  for (int j = 0; j < 4; j++) sums[j] = squares[j] = vf32_zero();
  for (; i + 2 * PAIR <= end; i += 2 * PAIR) {
    LW_UNROLL
    for (int j = 0; j < 4; j++) {
      vf32 x = load_pair(dtype, row, i + j / 2 * PAIR).at[j % 2];
      if (shifted) x = vf32_sub(x, shift);
      sums[j] = vf32_add(sums[j], x);
      squares[j] = vf32_fma(x, x, squares[j]);
    }
  }
  vf32 sum = vf32_add(vf32_add(sums[0], sums[1]), vf32_add(sums[2], sums[3]));
  vf32 square = vf32_add(vf32_add(squares[0], squares[1]), vf32_add(squares[2], squares[3]));
  for (; i < end; i += LW_LANES) {
    vf32 x = vf32_load_upto(dtype, row, i, end - i);
    if (shifted) x = vf32_keep_first(vf32_sub(x, shift), end - i, vf32_zero());
    sum = vf32_add(sum, x);
    square = vf32_fma(x, x, square);
  }
  return (moments){vf32_reduce_add(sum), vf32_reduce_add(square)};
}

LW_INLINE moments mean_moments(lw_dtype dtype, const void *row, size_t width, bool shifted,
                               float shift) {
  moments total = {0, 0};
  for (size_t i = 0; i < width; i += SUMMED_IN_F32) {
    const moments block =
        sum_block(dtype, row, i, LW_MIN(width, i + SUMMED_IN_F32), shifted, vf32_set(shift));
    total.sum += block.sum;
    total.squares += block.squares;
  }
  return (moments){total.sum / (double)width, total.squares / (double)width};
}

// A row's result, before weight and bias, is (x - shift) * scale + offset.
typedef struct scaling {
  const void *row;
  float shift, scale, offset;
} scaling;

LW_INLINE scaling measure_row(lw_dtype dtype, const lw_norm *job, size_t index) {
  const void *row = lw_row(job->x, dtype, index);
  if (job->addend.data) {
    add_row(dtype, row, lw_row(job->addend, dtype, index), lw_row(job->sum, dtype, index),
            job->width);
    row = lw_row(job->sum, dtype, index);
  }
  moments m = mean_moments(dtype, row, job->width, false, 0);
  float shift = 0;
  if (!job->centered) {
    m.sum = 0;
  } else if (!(2 * m.sum * m.sum <= m.squares && m.squares < INFINITY)) {
    // The variance would cancel to noise, so it is measured again about the mean.
    shift = (float)m.sum;
    m = mean_moments(dtype, row, job->width, true, shift);
  }
  const double variance = m.squares - m.sum * m.sum;
  const float scale = 1.0f / sqrtf((variance < 0 ? 0.0f : (float)variance) + job->epsilon);
  return (scaling){row, shift, scale, job->centered ? (float)-m.sum * scale : -0.0f};
}

LW_INLINE vf32 scale_vector(vf32 x, const scaling *s, bool shifted, const float *weight,
                            const float *bias, size_t i, size_t count) {
  if (shifted) x = vf32_sub(x, vf32_set(s->shift));
  x = vf32_fma(x, vf32_set(s->scale), vf32_set(s->offset));
  if (weight && bias)
    return vf32_fma(x, vf32_load_upto(LW_F32, weight, i, count),
                    vf32_load_upto(LW_F32, bias, i, count));
  if (weight) return vf32_mul(x, vf32_load_upto(LW_F32, weight, i, count));
  return bias ? vf32_add(x, vf32_load_upto(LW_F32, bias, i, count)) : x;
}

// Meanwhile fetches a later row, so that memory works while the multipliers do.
LW_INLINE size_t scale_pairs(lw_dtype dtype, const lw_norm *job, size_t index, scaling s,
                             bool shifted, const float *weight, const float *bias) {
  const size_t width = job->width, later = LW_MIN(index + 2, job->rows - 1);
  const void *later_x = lw_row(job->x, dtype, later);
  void *out = lw_row(job->out, dtype, index);
  size_t i = 0;
#pragma GCC unroll 2
  for (; i + PAIR <= width; i += PAIR) {
    __builtin_prefetch(lw_float_at(dtype, later_x, i));
    pair x = load_pair(dtype, s.row, i);
    LW_UNROLL
    for (int j = 0; j < 2; j++)
      x.at[j] = scale_vector(x.at[j], &s, shifted, weight, bias, i + j * LW_LANES, LW_LANES);
    store_pair(dtype, out, i, x);
  }
  return i;
}

LW_INLINE void scale_row(lw_dtype dtype, const lw_norm *job, size_t index, scaling s) {
  const float *weight = job->weight, *bias = job->bias;
  size_t i;
  if (s.shift == 0 && weight && bias) {
    i = scale_pairs(dtype, job, index, s, false, weight, bias);
  } else if (s.shift == 0 && weight) {
    i = scale_pairs(dtype, job, index, s, false, weight, NULL);
  } else {
    i = scale_pairs(dtype, job, index, s, true, weight, bias);
  }
  for (; i < job->width; i += LW_LANES) {
    const size_t count = job->width - i;
    const vf32 x =
        scale_vector(vf32_load_upto(dtype, s.row, i, count), &s, true, weight, bias, i, count);
    vf32_store_upto(dtype, lw_row(job->out, dtype, index), i, x, count);
  }
}

// Each row is measured a turn early, which hides the latency of its root and division.
LW_INLINE void normalize_as(lw_dtype dtype, const lw_norm *job) {
  scaling last = {0};
  for (size_t index = 0; index <= job->rows; index++) {
    const scaling next = index < job->rows ? measure_row(dtype, job, index) : last;
    if (index > 0) scale_row(dtype, job, index - 1, last);
    last = next;
  }
}

static void normalize(const lw_norm *job) { LW_WITH_DTYPE(job->dtype, normalize_as, job); }

const lw_norm_kernels LW_ISA_SYMBOL(lw_norm_kernels) = {
    .name = "norm_" LW_ISA_NAME, .arrange_vector = arrange_vector, .normalize = normalize};
