// Split-K attention for a few rows, with lanes along the head dimension. K and V come in blocks
// that stay in the first-level cache, and up to three rows share each load from those.
#include "simd/attention/ukernels/parts.h"
#include "simd/elementwise/elementwise.h"

enum { BLOCK_KEYS = 32, BLOCK_VECTORS = BLOCK_KEYS / LW_LANES, DOT_KEYS = 4, TEAM = 3 };

// A partial holds these, then the weighted sum of values, then the scaled query.
enum { MAXIMUM, TOTAL, VALUES = 16 };

static size_t query_offset(const lw_attention *job) {
  return VALUES + lw_round_up((size_t)job->v->dims[3], 16);
}

size_t lw_partial_floats(const lw_attention *job) {
  return query_offset(job) + lw_round_up((size_t)job->q->dims[3], 16);
}

size_t lw_row_scratch_floats(const lw_attention *job) {
  if (job->k->dtype == LW_F32) return 0;
  return BLOCK_KEYS * (size_t)(job->k->dims[3] + job->v->dims[3]) + (size_t)2 * LW_UPCAST_SLACK;
}

// Some consecutive keys of k or v, in fp32.
typedef struct block {
  const float *data;
  ptrdiff_t stride;
  size_t keys, width;
} block;

static block load_block(const lw_tensor *t, const place *at, size_t key, size_t keys,
                        float *scratch) {
  const size_t width = (size_t)t->dims[3];
  if (t->dtype == LW_F32 || width == 0)
    return (block){key_row(t, at, key), t->strides[1], keys, width};
  const size_t rows = t->strides[1] == t->dims[3] ? 1 : keys;
  LW_TIER_SYMBOL(lw_cast_kernels)
      .upcast(
          &(lw_slice2d){t->dtype, key_row(t, at, key), rows, keys / rows * width, t->strides[1], 1},
          scratch);
  return (block){scratch, (ptrdiff_t)width, keys, width};
}

// The rows that go through a block together.
typedef struct team {
  float *partials[TEAM];
  const float *queries[TEAM];
  vf32 acc[TEAM][BLOCK_KEYS]; // the lanes of each add up to a key's score
  struct weights {
    float of_key[BLOCK_KEYS];
    float bias[BLOCK_KEYS];
    float of_earlier; // what the accumulators are worth under the new maximum
    bool has_hidden;
  } weights[TEAM];
  prefetcher next_keys, next_values;
} team;

LW_INLINE void multiply_keys(int rows, block k, team *t) {
  const size_t whole = k.width / LW_LANES * LW_LANES;
  for (size_t key = 0; key < lw_round_up(k.keys, LW_LANES); key += DOT_KEYS) {
    prefetch(&t->next_keys, DOT_KEYS);
    const float *keys[DOT_KEYS];
    vf32 acc[DOT_KEYS][TEAM];
    LW_UNROLL
    for (int j = 0; j < DOT_KEYS; j++) {
      keys[j] = k.data + (ptrdiff_t)LW_MIN(key + j, k.keys - 1) * k.stride;
      LW_UNROLL
      for (int r = 0; r < rows; r++) acc[j][r] = vf32_zero();
    }
    for (size_t d = 0; d < whole; d += LW_LANES) {
      LW_UNROLL
      for (int j = 0; j < DOT_KEYS; j++) {
        const vf32 x = vf32_load(keys[j] + d);
        LW_UNROLL
        for (int r = 0; r < rows; r++)
          acc[j][r] = vf32_fma(x, vf32_load(t->queries[r] + d), acc[j][r]);
      }
    }
    LW_UNROLL
    for (int j = 0; j < DOT_KEYS; j++) {
      LW_UNROLL
      for (int r = 0; r < rows; r++) t->acc[r][key + j] = acc[j][r];
    }
  }
  for (size_t key = 0; whole < k.width && key < k.keys; key++) {
    const vf32 tail = vf32_load_part(k.data + (ptrdiff_t)key * k.stride + whole, k.width - whole);
    for (int r = 0; r < rows; r++)
      t->acc[r][key] = vf32_fma(tail, vf32_load(t->queries[r] + whole), t->acc[r][key]);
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

static void weigh_keys(const lw_attention *job, const lw_key_span *span, size_t key, size_t count,
                       const vf32 *acc, float *partial, struct weights *w) {
  vf32 scores[BLOCK_VECTORS], maximum = vf32_set(partial[MAXIMUM]), total = vf32_zero();
  const size_t vectors = lw_divide_up(count, LW_LANES);
  w->has_hidden = span->mask || key < span->keys.begin || key + count > span->keys.end;
  for (size_t i = 0; i < vectors; i++) {
    scores[i] = add_lanes(acc + i * LW_LANES);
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

// `vectors` of columns from `column` on, with `lanes` in each. Only a row alone can skip keys.
LW_INLINE void add_value_strip(int first, int rows, block v, size_t column, int vectors,
                               size_t lanes, const team *t) {
  const struct weights *w = t->weights + first;
  vf32 acc[8][TEAM];
  LW_UNROLL
  for (int i = 0; i < vectors; i++) {
    LW_UNROLL
    for (int r = 0; r < rows; r++) acc[i][r] = vf32_zero();
  }
  for (size_t key = 0; key < v.keys; key++) {
    if (rows == 1 && w->has_hidden && w->bias[key] == -INFINITY) continue;
    const float *row = v.data + (ptrdiff_t)key * v.stride + column;
    LW_UNROLL
    for (int i = 0; i < vectors; i++) {
      const vf32 x = vf32_load_upto(LW_F32, row, i * LW_LANES, lanes);
      LW_UNROLL
      for (int r = 0; r < rows; r++) acc[i][r] = vf32_fma(x, vf32_set(w[r].of_key[key]), acc[i][r]);
    }
  }
  LW_UNROLL
  for (int r = 0; r < rows; r++) {
    float *values = t->partials[first + r] + VALUES + column;
    LW_UNROLL
    for (int i = 0; i < vectors; i++)
      vf32_store(values + i * LW_LANES,
                 vf32_fma(vf32_load(values + i * LW_LANES), vf32_set(w[r].of_earlier), acc[i][r]));
  }
}

LW_INLINE void add_values(int first, int rows, block v, const team *t) {
  size_t d = 0;
  for (; rows == 1 && d + 8 * LW_LANES <= v.width; d += 8 * LW_LANES)
    add_value_strip(first, rows, v, d, 8, LW_LANES, t);
  for (; d + 4 * LW_LANES <= v.width; d += 4 * LW_LANES)
    add_value_strip(first, rows, v, d, 4, LW_LANES, t);
  for (; d < v.width; d += LW_LANES) add_value_strip(first, rows, v, d, 1, v.width - d, t);
}

// Each GEMM is compiled on its own, since it needs every register.
__attribute__((noinline)) static void score_team(int rows, block k, team *t) {
  if (rows == 1) multiply_keys(1, k, t);
  if (rows == 2) multiply_keys(2, k, t);
  if (rows == 3) multiply_keys(3, k, t);
}

__attribute__((noinline)) static void add_team_values(int first, int rows, block v, const team *t) {
  if (rows == 1) add_values(first, 1, v, t);
  if (rows == 2) add_values(0, 2, v, t);
  if (rows == 3) add_values(0, 3, v, t);
}

static void attend_team(const lw_attention *job, const lw_key_span *spans, int rows, size_t key,
                        block k, block v, team *t) {
  score_team(rows, k, t);
  bool has_hidden = false;
  for (int r = 0; r < rows; r++) {
    prefetch(&t->next_values, BLOCK_KEYS / 4);
    weigh_keys(job, &spans[r], key, k.keys, t->acc[r], t->partials[r], &t->weights[r]);
    has_hidden |= t->weights[r].has_hidden;
  }
  for (int r = 0; r < rows; r += has_hidden ? 1 : rows)
    add_team_values(r, has_hidden ? 1 : rows, v, t);
  prefetch(&t->next_values, BLOCK_KEYS);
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

void lw_attend_split_k(const lw_attention *job, size_t first, size_t count,
                       const lw_key_span *spans, lw_key_range keys, float *partials,
                       float *scratch) {
  LW_ASSERT(lw_attention_is_valid(job));
  LW_ASSERT(first % lw_attention_group_rows(job) + count <= lw_attention_group_rows(job));
  const size_t floats = lw_partial_floats(job);
  const place group = place_of(job, first);
  team t;
  t.next_values = prefetcher_of(job->v, &group, keys.begin, keys.end, BLOCK_KEYS);
  prefetch(&t.next_values, BLOCK_KEYS);
  place at = group;
  for (size_t row = 0; row < count; row++, next_place(job, &at))
    start_partial(job, &at, partials + row * floats);
  float *value_scratch =
      job->k->dtype == LW_F32 ? NULL : scratch + BLOCK_KEYS * job->k->dims[3] + LW_UPCAST_SLACK;
  for (size_t key = keys.begin; key < keys.end; key += BLOCK_KEYS) {
    const block k = load_block(job->k, &group, key, LW_MIN(BLOCK_KEYS, keys.end - key), scratch);
    const block v = load_block(job->v, &group, key, k.keys, value_scratch);
    t.next_keys = prefetcher_of(job->k, &group, key + BLOCK_KEYS, keys.end, BLOCK_KEYS);
    t.next_values = prefetcher_of(job->v, &group, key + BLOCK_KEYS, keys.end, BLOCK_KEYS);
    for (size_t row = 0, rows; row < count; row += rows) {
      rows = count - row == 4 ? 2 : LW_MIN(TEAM, count - row);
      for (size_t r = 0; r < rows; r++) {
        t.partials[r] = partials + (row + r) * floats;
        t.queries[r] = t.partials[r] + query_offset(job);
      }
      attend_team(job, spans + row, (int)rows, key, k, v, &t);
    }
  }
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
  LW_ASSERT(lw_attention_is_valid(job) && parts > 0);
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
