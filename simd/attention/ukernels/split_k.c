// Split-K attention for a few rows, with lanes along the head dimension. K and V are read where
// they lie, a block of keys at a time, and a team of rows shares each load and its conversion.
// Each GEMM prefetches what the next one reads, as does the softmax, so memory is never idle.
#include "base/prefetch.h"
#include "simd/attention/ukernels/parts.h"
#include "simd/vec/sums.h"

enum {
  BLOCK_KEYS = LW_KEY_BLOCK,
  BLOCK_VECTORS = BLOCK_KEYS / LW_LANES,
  DOT_KEYS = 4,
  USUAL_WIDTH = 64, // of a head; with wider ones, the loops' own cost matters less
  TEAM = LW_LANES == 16 ? 4 : 3,
  CHUNK = LW_CACHE_BLOCK, // features between prefetches
  CHUNK_VECTORS = CHUNK / LW_LANES,
  STRIP_CHUNKS = LW_LANES == 16 ? 2 : 1, // of V, whose sums stay in registers
  SOFTMAX_LINES = 8,                     // prefetched as a row is weighed; on Zen 5, more gain less
};

// A partial holds these, then the weighted sum of values, then the scaled query. The lanes of
// TOTAL add up to the weights' sum.
enum { MAXIMUM, TOTAL = 16, VALUES = 32 };

static size_t query_offset(const lw_attention *job) {
  return VALUES + lw_round_up((size_t)job->v->dims[3], 16);
}

size_t lw_partial_floats(const lw_attention *job) {
  return query_offset(job) + lw_round_up((size_t)job->q->dims[3], 16);
}

// Some consecutive keys of k or v, and those to prefetch meanwhile, which may lie past the tensor.
typedef struct block {
  const char *data;
  ptrdiff_t stride; // in bytes
  size_t keys, width;
  uintptr_t ahead, ahead_stride;
} block;

static block block_of(const lw_attention *job, const lw_tensor *t, const place *at, size_t key,
                      size_t keys) {
  const char *data = key_row(job, t, at, key);
  const ptrdiff_t stride = t->strides[1] * (ptrdiff_t)lw_dtype_size(t->dtype);
  return (block){data, stride, keys, (size_t)t->dims[3], (uintptr_t)data, (uintptr_t)stride};
}

// The chunk from `column` on. In int8, the step of a line takes in the scales too.
LW_INLINE void prefetch_chunk(lw_dtype dtype, uintptr_t row, size_t column) {
  const size_t size = dtype == LW_I8 ? 1 : lw_float_size(dtype);
  // NOLINTBEGIN(performance-no-int-to-ptr)
  __builtin_prefetch((const void *)(row + column * size), 0, 3);
  if (dtype == LW_F32) __builtin_prefetch((const void *)(row + column * size + 64), 0, 3);
  // NOLINTEND(performance-no-int-to-ptr)
}

// The rows that go through a block together.
typedef struct team {
  float *partials[TEAM];
  const float *queries[TEAM];
  vf32 quads[TEAM][BLOCK_KEYS / DOT_KEYS]; // scores, for vf32_join_quads
  struct weights {
    float of_key[BLOCK_KEYS];
    float bias[BLOCK_KEYS];
    float of_earlier; // what the accumulators are worth under the new maximum
    bool has_hidden;
  } weights[TEAM];
} team;

LW_INLINE void add_products(int rows, const vf32 *x, const float *const *queries, size_t d,
                            vf32 acc[TEAM][DOT_KEYS], int first, int count) {
  LW_UNROLL
  for (int r = 0; r < rows; r++) {
    const vf32 query = vf32_load(queries[r] + d);
    LW_UNROLL
    for (int j = 0; j < count; j++) acc[r][first + j] = vf32_fma(x[j], query, acc[r][first + j]);
  }
}

// Past the last key of a block that is not whole, it repeats that one.
LW_INLINE void multiply_keys(lw_dtype dtype, int rows, bool is_whole, block k, team *t) {
  enum { AT_ONCE = LW_VECTOR_REGISTERS == 16 ? 2 : DOT_KEYS };
  const float *queries[TEAM];
  LW_UNROLL
  for (int r = 0; r < rows; r++) queries[r] = t->queries[r];
  for (size_t key = 0; key < lw_round_up(k.keys, LW_LANES); key += DOT_KEYS) {
    const char *keys[DOT_KEYS];
    vf32 acc[TEAM][DOT_KEYS], x[DOT_KEYS];
    LW_UNROLL
    for (int j = 0; j < DOT_KEYS; j++) {
      keys[j] = k.data + (ptrdiff_t)(is_whole ? key + j : LW_MIN(key + j, k.keys - 1)) * k.stride;
      LW_UNROLL
      for (int r = 0; r < rows; r++) acc[r][j] = vf32_zero();
    }
    size_t d = 0;
    for (; d + CHUNK <= k.width; d += CHUNK) {
      LW_UNROLL
      for (int j = 0; j < DOT_KEYS; j++)
        prefetch_chunk(dtype, k.ahead + (key + j) * k.ahead_stride, d);
      LW_UNROLL
      for (int n = 0; n < CHUNK_VECTORS * DOT_KEYS / AT_ONCE; n++) {
        const int first = n / CHUNK_VECTORS * AT_ONCE, i = n % CHUNK_VECTORS * LW_LANES;
        LW_UNROLL
        for (int j = 0; j < AT_ONCE; j++)
          x[j] = load_in_block(dtype, keys[first + j], k.width, d, i, LW_LANES);
        add_products(rows, x, queries, d + i, acc, first, AT_ONCE);
      }
    }
    for (; d < k.width; d += LW_LANES) {
      LW_UNROLL
      for (int j = 0; j < DOT_KEYS; j++) {
        prefetch_chunk(dtype, k.ahead + (key + j) * k.ahead_stride, d);
        x[0] = load_features(dtype, keys[j], k.width, d);
        add_products(rows, x, queries, d, acc, j, 1);
      }
    }
    LW_UNROLL
    for (int r = 0; r < rows; r++)
      t->quads[r][key / DOT_KEYS] = vf32_add_quads(acc[r][0], acc[r][1], acc[r][2], acc[r][3]);
  }
}

// Nearly every block of a long cache is whole and dense, and then each address is a constant.
LW_INLINE void score_keys(lw_dtype dtype, int rows, block k, team *t) {
  const size_t bytes =
      (size_t)lw_cache_row_length(dtype, USUAL_WIDTH) * (dtype == LW_I8 ? 1 : lw_float_size(dtype));
  if (k.keys == BLOCK_KEYS && k.width == USUAL_WIDTH && k.stride == (ptrdiff_t)bytes &&
      k.ahead_stride == bytes)
    multiply_keys(dtype, rows, true,
                  (block){k.data, (ptrdiff_t)bytes, BLOCK_KEYS, USUAL_WIDTH, k.ahead, bytes}, t);
  else
    multiply_keys(dtype, rows, false, k, t);
}

LW_INLINE void weigh_keys(const lw_attention *job, const lw_key_span *span, size_t key,
                          size_t count, bool biased, const vf32 *quads, float *partial,
                          struct weights *w) {
  const vf32 hidden = vf32_set(-INFINITY), earlier = vf32_set(partial[MAXIMUM]);
  const size_t vectors = lw_divide_up(count, LW_LANES);
  vf32 scores[BLOCK_VECTORS], maximum = earlier, total = vf32_load(partial + TOTAL);
  w->has_hidden = false;
  for (size_t i = 0; i < vectors; i++) {
    const size_t lanes = count - i * LW_LANES;
    scores[i] = vf32_join_quads(quads + i * (LW_LANES / DOT_KEYS));
    if (job->softcap != 0) scores[i] = capped(scores[i], job->softcap);
    if (biased) {
      const vf32 bias =
          vf32_keep_first(load_bias(job, span, key + i * LW_LANES), lanes, vf32_zero());
      vf32_store(w->bias + i * LW_LANES, bias);
      w->has_hidden |= vmask_any(vf32_eq(bias, hidden));
      scores[i] = add_bias(scores[i], bias);
    }
    scores[i] = vf32_keep_first(scores[i], lanes, hidden);
    maximum = vf32_max_fast(scores[i], maximum);
  }
  w->of_earlier = 1;
  // Few blocks raise the maximum, and the others need not wait for a reduction.
  if (vmask_all(vf32_eq(maximum, earlier))) {
    maximum = earlier;
  } else {
    maximum = vf32_set(partial[MAXIMUM] = vf32_reduce_max(maximum));
    const vf32 of_earlier = weight_of(earlier, maximum);
    w->of_earlier = vf32_first(of_earlier);
    total = vf32_mul(total, of_earlier);
  }
  for (size_t i = 0; i < vectors; i++) {
    const vf32 weight = weight_of(scores[i], maximum);
    vf32_store(w->of_key + i * LW_LANES, weight);
    total = vf32_add(total, weight);
  }
  vf32_store(partial + TOTAL, total);
}

// Whole chunks of columns from `column` on, or else one vector. Only a row alone can skip keys.
LW_INLINE void add_value_strip(lw_dtype dtype, int first, int rows, block v, size_t column,
                               int chunks, const team *t) {
  const struct weights *w = t->weights + first;
  const int vectors = chunks ? chunks * CHUNK_VECTORS : 1;
  const bool skips = rows == 1 && w->has_hidden;
  vf32 acc[STRIP_CHUNKS * CHUNK_VECTORS][TEAM];
  LW_UNROLL
  for (int i = 0; i < vectors; i++) {
    LW_UNROLL
    for (int r = 0; r < rows; r++) acc[i][r] = vf32_zero();
  }
  for (size_t key = 0; key < v.keys; key++) {
    if (skips && w->bias[key] == -INFINITY) continue;
    const char *row = v.data + (ptrdiff_t)key * v.stride;
    LW_UNROLL
    for (int i = 0; i < vectors; i++) {
      const size_t chunk = column + (size_t)(i / CHUNK_VECTORS * CHUNK);
      if (i % CHUNK_VECTORS == 0) prefetch_chunk(dtype, v.ahead + key * v.ahead_stride, chunk);
      const vf32 x =
          chunks ? load_in_block(dtype, row, v.width, chunk, i % CHUNK_VECTORS * LW_LANES, LW_LANES)
                 : load_features(dtype, row, v.width, column);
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

LW_INLINE void add_values(lw_dtype dtype, int rows, int first, block v, const team *t) {
  size_t d = 0;
  for (; d + STRIP_CHUNKS * CHUNK <= v.width; d += STRIP_CHUNKS * CHUNK)
    add_value_strip(dtype, first, rows, v, d, STRIP_CHUNKS, t);
  for (; STRIP_CHUNKS > 1 && d + CHUNK <= v.width; d += CHUNK)
    add_value_strip(dtype, first, rows, v, d, 1, t);
  for (; d < v.width; d += LW_LANES) add_value_strip(dtype, first, rows, v, d, 0, t);
}

// Calls `body` with the dtype and the count of rows as constant first arguments.
#define WITH_TEAM(dtype, rows, body, ...)                                                          \
  ((rows) == 1                ? WITH_KEY_DTYPE(dtype, body, 1, __VA_ARGS__)                        \
   : (rows) == 2              ? WITH_KEY_DTYPE(dtype, body, 2, __VA_ARGS__)                        \
   : TEAM == 3 || (rows) == 3 ? WITH_KEY_DTYPE(dtype, body, 3, __VA_ARGS__)                        \
                              : WITH_KEY_DTYPE(dtype, body, TEAM, __VA_ARGS__))

// Each GEMM is compiled on its own, since it needs every register.
__attribute__((noinline)) static void score_team(lw_dtype dtype, int rows, block k, team *t) {
  WITH_TEAM(dtype, rows, score_keys, k, t);
}

__attribute__((noinline)) static void add_team_values(lw_dtype dtype, int first, int rows, block v,
                                                      const team *t) {
  WITH_TEAM(dtype, rows, add_values, first, v, t);
}

// A row's share of the next block of K, if that is dense floats. In int8, arithmetic is the limit.
LW_INLINE void prefetch_in_softmax(lw_dtype dtype, block k, block v, int row) {
  if (dtype == LW_I8 || k.keys < BLOCK_KEYS || v.ahead_stride != k.width * lw_float_size(dtype))
    return;
  for (size_t line = 0; line < SOFTMAX_LINES; line++) // NOLINTNEXTLINE(performance-no-int-to-ptr)
    lw_prefetch((const void *)v.ahead, ((size_t)row * SOFTMAX_LINES + line) * LW_LINE_BYTES);
}

static void attend_team(const lw_attention *job, const lw_key_span *spans, int rows, size_t key,
                        block k, block v, team *t) {
  score_team(job->k->dtype, rows, k, t);
  bool has_hidden = false;
  for (int r = 0; r < rows; r++) {
    const lw_key_span *span = &spans[r];
    prefetch_in_softmax(job->k->dtype, k, v, r);
    const bool biased = span->mask || key < span->keys.begin || key + k.keys > span->keys.end;
    if (!biased && k.keys == BLOCK_KEYS)
      weigh_keys(job, span, key, BLOCK_KEYS, false, t->quads[r], t->partials[r], &t->weights[r]);
    else
      weigh_keys(job, span, key, k.keys, biased, t->quads[r], t->partials[r], &t->weights[r]);
    has_hidden |= t->weights[r].has_hidden;
  }
  for (int r = 0; r < rows; r += has_hidden ? 1 : rows)
    add_team_values(job->v->dtype, r, has_hidden ? 1 : rows, v, t);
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
                       const lw_key_span *spans, lw_key_range keys, float *partials) {
  LW_ASSERT(lw_attention_is_valid(job));
  LW_ASSERT(first % lw_attention_group_rows(job) + count <= lw_attention_group_rows(job));
  const size_t floats = lw_partial_floats(job), teams = lw_divide_up(count, TEAM);
  const place group = place_of(job, first);
  // No GEMM comes before the first block to prefetch it.
  prefetcher first_keys = prefetcher_of(job, job->k, &group, keys.begin, keys.end, BLOCK_KEYS);
  prefetch(&first_keys, job->ring ? job->ring - keys.begin % job->ring : BLOCK_KEYS);
  place at = group;
  for (size_t row = 0; row < count; row++, next_place(job, &at))
    start_partial(job, &at, partials + row * floats);
  team t;
  for (size_t key = keys.begin, size; key < keys.end; key += size) {
    size = LW_MIN(BLOCK_KEYS, keys.end - key);
    if (job->ring) size = LW_MIN(size, job->ring - key % job->ring);
    block k = block_of(job, job->k, &group, key, size);
    block v = block_of(job, job->v, &group, key, size);
    k.ahead = (uintptr_t)v.data, k.ahead_stride = (uintptr_t)v.stride;
    v.ahead = (uintptr_t)k.data + size * (uintptr_t)k.stride, v.ahead_stride = (uintptr_t)k.stride;
    for (size_t row = 0, index = 0, rows; index < teams; index++, row += rows) {
      rows = lw_divide_up(count - row, teams - index);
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
  for (size_t d = TOTAL; d < VALUES + width; d += LW_LANES) {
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
    vf32 total = vf32_set(vf32_reduce_add(vf32_load(partial + TOTAL))), worth = vf32_set(1);
    if (job->sinks)
      worth = add_sink(vf32_set(job->sinks[head_of(&at)]), vf32_set(partial[MAXIMUM]), &total);
    void *out = query_row(job->out, &at);
    for (size_t d = 0; d < width; d += LW_LANES) {
      const vf32 mean = vf32_div(vf32_mul(vf32_load(partial + VALUES + d), worth), total);
      vf32_store_upto(job->out->dtype, out, d, vf32_first(total) == 0 ? empty : mean, width - d);
    }
  }
}
