// Attention for a few rows, with lanes along the head dimension. K and V are read where they lie,
// in blocks that stay in the first-level cache while each row takes its turn.
#include "simd/kernels/attention_parts.h"

enum { BLOCK_KEYS = 32, BLOCK_VECTORS = BLOCK_KEYS / LW_LANES, DOT_KEYS = 4, LINE_BYTES = 64 };

// A partial holds these, then the weighted sum of values, then the scaled query.
enum { MAXIMUM, TOTAL, VALUES = 16 };

static size_t query_offset(const lw_attention *job) {
  return VALUES + lw_round_up((size_t)job->v->dims[3], 16);
}

size_t lw_partial_floats(const lw_attention *job) {
  return query_offset(job) + lw_round_up((size_t)job->q->dims[3], 16);
}

// Some consecutive keys of k or v.
typedef struct block {
  const void *data;
  ptrdiff_t stride;
  size_t keys, width;
} block;

static block block_of(const lw_tensor *t, const place *at, size_t key, size_t end) {
  const size_t keys = keys_before(end, key, BLOCK_KEYS);
  return (block){keys > 0 ? key_row(t, at, key) : NULL, t->strides[1], keys, (size_t)t->dims[3]};
}

// Leaves in `sums` a vector for each key, whose lanes add up to its score.
LW_INLINE void multiply_keys(lw_dtype dtype, const block *k, const float *query, vf32 *sums) {
  const size_t whole = k->width / LW_LANES * LW_LANES;
  for (size_t key = 0; key < lw_round_up(k->keys, LW_LANES); key += DOT_KEYS) {
    const void *rows[DOT_KEYS];
    vf32 sum[DOT_KEYS];
    LW_UNROLL
    for (int j = 0; j < DOT_KEYS; j++) {
      rows[j] = lw_float_at(dtype, k->data, (ptrdiff_t)LW_MIN(key + j, k->keys - 1) * k->stride);
      sum[j] = vf32_zero();
    }
    for (size_t d = 0; d < whole; d += LW_LANES) {
      const vf32 q = vf32_load(query + d);
      LW_UNROLL
      for (int j = 0; j < DOT_KEYS; j++)
        sum[j] = vf32_fma(vf32_load_as(dtype, rows[j], d), q, sum[j]);
    }
    LW_UNROLL
    for (int j = 0; j < DOT_KEYS; j++) sums[key + j] = sum[j];
  }
  for (size_t key = 0; whole < k->width && key < k->keys; key++) {
    const vf32 tail = vf32_load_upto(dtype, lw_float_at(dtype, k->data, (ptrdiff_t)key * k->stride),
                                     whole, k->width - whole);
    sums[key] = vf32_fma(tail, vf32_load(query + whole), sums[key]);
  }
}

// Lane i of the result is the sum of the lanes of vector i.
LW_INLINE vf32 add_lanes(const vf32 *vectors) {
  vf32 square[LW_LANES];
  LW_UNROLL
  for (int i = 0; i < LW_LANES; i++) square[i] = vectors[i];
  vf32_transpose(square);
  LW_UNROLL
  for (int i = 1; i < LW_LANES; i++)
    square[i % 2] = i < 2 ? square[i] : vf32_add(square[i % 2], square[i]);
  return vf32_add(square[0], square[1]);
}

typedef struct weights {
  float of_key[BLOCK_KEYS];
  float bias[BLOCK_KEYS];
  float of_earlier; // what the sums so far are worth under the new maximum
  bool has_hidden;
} weights;

static void weigh_keys(const lw_attention *job, const lw_key_span *span, size_t key, size_t count,
                       const vf32 *sums, float *partial, weights *w) {
  vf32 scores[BLOCK_VECTORS], maximum = vf32_set(partial[MAXIMUM]), total = vf32_zero();
  const size_t vectors = lw_divide_up(count, LW_LANES);
  w->has_hidden = span->mask || key < span->keys.begin || key + count > span->keys.end;
  for (size_t i = 0; i < vectors; i++) {
    scores[i] = add_lanes(sums + i * LW_LANES);
    if (w->has_hidden) {
      const vf32 bias = load_bias(job, span, key + i * LW_LANES);
      vf32_store(w->bias + i * LW_LANES, bias);
      scores[i] = add_bias(scores[i], bias);
    }
    scores[i] = vf32_keep_first(scores[i], count - i * LW_LANES, vf32_set(-INFINITY));
    maximum = vf32_max_fast(scores[i], maximum);
  }
  maximum = vf32_set(vf32_reduce_max(maximum));
  for (size_t i = 0; i < vectors; i++) {
    const vf32 weight = weight_of(scores[i], maximum);
    vf32_store(w->of_key + i * LW_LANES, weight);
    total = vf32_add(total, weight);
  }
  w->of_earlier = vf32_first(weight_of(vf32_set(partial[MAXIMUM]), maximum));
  partial[MAXIMUM] = vf32_first(maximum);
  partial[TOTAL] = partial[TOTAL] * w->of_earlier + vf32_reduce_add(total);
}

// `vectors` of columns from `column` on, with `lanes` in each.
LW_INLINE void add_value_strip(lw_dtype dtype, const block *v, const weights *w, size_t column,
                               int vectors, size_t lanes, float *values) {
  vf32 sum[8];
  LW_UNROLL
  for (int i = 0; i < vectors; i++) sum[i] = vf32_zero();
  const bool has_hidden = w->has_hidden;
  for (size_t key = 0; key < v->keys; key++) {
    if (has_hidden && w->bias[key] == -INFINITY) continue;
    const void *row = lw_float_at(dtype, v->data, (ptrdiff_t)key * v->stride + (ptrdiff_t)column);
    const vf32 weight = vf32_set(w->of_key[key]);
    LW_UNROLL
    for (int i = 0; i < vectors; i++)
      sum[i] = vf32_fma(vf32_load_upto(dtype, row, i * LW_LANES, lanes), weight, sum[i]);
  }
  LW_UNROLL
  for (int i = 0; i < vectors; i++) {
    float *at = values + column + i * LW_LANES;
    vf32_store(at, vf32_fma(vf32_load(at), vf32_set(w->of_earlier), sum[i]));
  }
}

LW_INLINE void add_values(lw_dtype dtype, const block *v, const weights *w, float *values) {
  size_t d = 0;
  for (; d + 8 * LW_LANES <= v->width; d += 8 * LW_LANES)
    add_value_strip(dtype, v, w, d, 8, LW_LANES, values);
  for (; d + 4 * LW_LANES <= v->width; d += 4 * LW_LANES)
    add_value_strip(dtype, v, w, d, 4, LW_LANES, values);
  for (; d + 2 * LW_LANES <= v->width; d += 2 * LW_LANES)
    add_value_strip(dtype, v, w, d, 2, LW_LANES, values);
  for (; d < v->width; d += LW_LANES) add_value_strip(dtype, v, w, d, 1, v->width - d, values);
}

// Asks for one of `shares` parts of a block that is needed soon.
LW_INLINE void prefetch(lw_dtype dtype, const block *b, size_t share, size_t shares) {
  const size_t keys = lw_divide_up(BLOCK_KEYS, shares);
  for (size_t key = share * keys; key < LW_MIN(b->keys, (share + 1) * keys); key++) {
    const char *row = lw_float_at(dtype, b->data, (ptrdiff_t)key * b->stride);
    for (size_t at = 0; at < b->width * lw_float_size(dtype); at += LINE_BYTES)
      __builtin_prefetch(row + at, 0, 2);
  }
}

static void start_partial(const lw_attention *job, const place *at, float *partial) {
  const size_t width = (size_t)job->q->dims[3];
  float *query = partial + query_offset(job);
  memset(partial, 0, query_offset(job) * sizeof *partial);
  partial[MAXIMUM] = NO_MAXIMUM;
  for (size_t d = 0; d < width; d += LW_LANES) {
    const vf32 q = vf32_load_upto(job->q->dtype, query_row(job->q, at), d, width - d);
    vf32_store(query + d, vf32_mul(q, vf32_set(job->scale)));
  }
}

LW_INLINE void attend_rows_as(lw_dtype dtype, const lw_attention *job, const place *at,
                              size_t count, const lw_key_span *spans, lw_key_range keys,
                              float *partials) {
  const size_t floats = lw_partial_floats(job), query = query_offset(job);
  for (size_t key = keys.begin; key < keys.end; key += BLOCK_KEYS) {
    const block k = block_of(job->k, at, key, keys.end), v = block_of(job->v, at, key, keys.end);
    const block next_k = block_of(job->k, at, key + BLOCK_KEYS, keys.end);
    const block next_v = block_of(job->v, at, key + BLOCK_KEYS, keys.end);
    for (size_t row = 0; row < count; row++) {
      if (key >= spans[row].keys.end || key + k.keys <= spans[row].keys.begin) continue;
      float *partial = partials + row * floats;
      vf32 sums[BLOCK_KEYS];
      weights w;
      multiply_keys(dtype, &k, partial + query, sums);
      prefetch(dtype, &next_k, row, count);
      weigh_keys(job, &spans[row], key, k.keys, sums, partial, &w);
      add_values(dtype, &v, &w, partial + VALUES);
      prefetch(dtype, &next_v, row, count);
    }
  }
}

void lw_attend_rows(const lw_attention *job, size_t first, size_t count, const lw_key_span *spans,
                    lw_key_range keys, float *partials) {
  const place group = place_of(job, first);
  place at = group;
  for (size_t row = 0; row < count; row++, next_place(job, &at))
    start_partial(job, &at, partials + row * lw_partial_floats(job));
  LW_WITH_DTYPE(job->q->dtype, attend_rows_as, job, &group, count, spans, keys, partials);
}

static void merge_partial(float *into, const float *from, size_t width) {
  const vf32 maximum = vf32_max_fast(vf32_set(into[MAXIMUM]), vf32_set(from[MAXIMUM]));
  const vf32 keep = weight_of(vf32_set(into[MAXIMUM]), maximum);
  const vf32 take = weight_of(vf32_set(from[MAXIMUM]), maximum);
  into[MAXIMUM] = vf32_first(maximum);
  into[TOTAL] = into[TOTAL] * vf32_first(keep) + from[TOTAL] * vf32_first(take);
  for (size_t d = VALUES; d < VALUES + width; d += LW_LANES) {
    vf32_store(into + d, vf32_fma(vf32_load(from + d), take, vf32_mul(vf32_load(into + d), keep)));
  }
}

void lw_merge_rows(const lw_attention *job, size_t first, size_t count, size_t parts,
                   float *partials) {
  const size_t floats = lw_partial_floats(job), width = (size_t)job->v->dims[3];
  const vf32 empty = vf32_set(job->empty_is_nan ? NAN : 0.0f);
  place at = place_of(job, first);
  for (size_t row = 0; row < count; row++, next_place(job, &at)) {
    float *partial = partials + row * floats;
    for (size_t part = 1; part < parts; part++)
      merge_partial(partial, partial + part * count * floats, width);
    const vf32 total = vf32_set(partial[TOTAL]);
    void *out = query_row(job->out, &at);
    for (size_t d = 0; d < width; d += LW_LANES) {
      const vf32 mean = vf32_div(vf32_load(partial + VALUES + d), total);
      vf32_store_upto(job->out->dtype, out, d, partial[TOTAL] == 0 ? empty : mean, width - d);
    }
  }
}
