// Attention for many rows, a row to a lane. Queries, scores and results are all held transposed, so
// both GEMMs broadcast K and V as they are, and the softmax never crosses lanes.
//
// A tier's file first defines the shape of a tile, then includes this, and then defines the GEMMs:
//   TILE_VECTORS, FEWER_VECTORS  the two heights that a tile may have, in vectors of rows
//   STRIP                        the keys, or columns of V, that one GEMM keeps in accumulators
//   BLOCK_KEYS                   the keys whose scores are held at once
//   REDOES_NAN                   whether its GEMMs may make NaN of an infinity
#ifndef LW_SIMD_ATTENTION_UKERNELS_TILES_H
#define LW_SIMD_ATTENTION_UKERNELS_TILES_H

#include "simd/attention/ukernels/parts.h"

enum {
  TILE_ROWS = TILE_VECTORS * LW_LANES,
  PANEL = 16, // columns of V that are stored together: one cache line
  WEIGHED_KEYS = LW_LANES == 16 ? 3
  : LW_LANES == 8               ? 2
                                : 1, // side by side
  PANEL_FLOATS = (BLOCK_KEYS + 1) * PANEL,
};

_Static_assert(LW_RING_UNIT % BLOCK_KEYS == 0, "a block must not wrap around a ring");

// One number for each row of a tile.
typedef struct line {
  vf32 at[TILE_VECTORS];
} line;

typedef struct tile {
  line maximum, total;
  line *queries, *values; // a line for each column
  size_t first_row, rows;
  lw_key_range any, all; // the keys that some row sees, and those that every row sees
  bool has_mask;
  lw_key_span spans[TILE_ROWS];
} tile;

// A block of K and V in fp32. GEMMs may run past its last key, into results that
// nothing reads.
typedef struct workspace {
  line scores[BLOCK_KEYS + STRIP], bias[BLOCK_KEYS];
  float *keys, *values, *spare;
  size_t key_width, value_width, key_stride;
  bool rounds;
  tile *tiles;
  prefetcher next_keys, next_values;
} workspace;

// Then a pair of bf16 numbers moves as one fp32, and the scale waits until the scores are made.
static bool uses_bf16_dot(const lw_attention *job);
static size_t spare_floats(const lw_attention *job);
// Once a block's keys are in their slots.
static void prepare_block(size_t slot, size_t count, workspace *w);
// Sets the scores of `count` keys from `slot` on.
static void score_tile(const lw_attention *job, int vectors, const tile *t, size_t slot,
                       size_t count, workspace *w);
// values = values * of_earlier + the sum over those keys of their V times their weight, in
// `scores`.
static void add_tile_values(int vectors, tile *t, size_t slot, size_t count, const line *of_earlier,
                            workspace *w);

static size_t count_vectors(const lw_attention *job) {
  return lw_divide_up(lw_attention_group_rows(job), LW_LANES);
}
static size_t count_tiles(const lw_attention *job) {
  return lw_divide_up(count_vectors(job), TILE_VECTORS);
}
static size_t padded_width(const lw_tensor *t) {
  return lw_round_up((size_t)t->dims[3], LW_MAX((int)PANEL, STRIP));
}

static size_t tile_scratch_bytes(const lw_attention *job, size_t tiles) {
  const size_t width = padded_width(job->k) + padded_width(job->v);
  const size_t block_bytes =
      ((BLOCK_KEYS + STRIP) * (width + PANEL) + spare_floats(job)) * sizeof(float);
  return lw_round_up(sizeof(workspace), 64) + block_bytes +
         lw_round_up(tiles * (sizeof(tile) + width * sizeof(line)), 64);
}

static workspace *lay_out(const lw_attention *job, size_t tiles, void *scratch) {
  workspace *w = scratch;
  w->key_width = (size_t)job->k->dims[3] / (uses_bf16_dot(job) ? 2 : 1);
  w->rounds = job->rounds;
  w->value_width = (size_t)job->v->dims[3];
  // The extra line keeps a strip's keys in different cache sets.
  w->key_stride = padded_width(job->k) + PANEL;
  w->keys = (float *)((char *)scratch + lw_round_up(sizeof *w, 64));
  w->values = w->keys + (BLOCK_KEYS + STRIP) * w->key_stride;
  w->spare = w->values + (BLOCK_KEYS + STRIP) * padded_width(job->v);
  w->tiles = (tile *)(w->spare + spare_floats(job));
  line *lines = (line *)(w->tiles + tiles);
  for (size_t i = 0; i < tiles; i++) {
    w->tiles[i].queries = lines;
    w->tiles[i].values = lines + padded_width(job->k);
    lines = w->tiles[i].values + padded_width(job->v);
  }
  return w;
}

// Lists a tile's rows in q or the result, repeating the last, and prefetches them all at once:
// their cache misses would otherwise come one after another.
static void list_rows(const lw_attention *job, const tile *t, const lw_tensor *tensor,
                      void *rows[TILE_ROWS]) {
  const size_t bytes = (size_t)tensor->dims[3] * lw_float_size(tensor->dtype);
  place at = place_of(job, t->first_row);
  rows[0] = query_row(tensor, &at);
  for (size_t row = 0; row < t->rows; row++, next_place(job, &at)) {
    rows[row] = query_row(tensor, &at);
    for (size_t i = 0; i < bytes; i += 64) __builtin_prefetch((char *)rows[row] + i);
  }
  for (size_t row = LW_MAX(1, t->rows); row < TILE_ROWS; row++) rows[row] = rows[row - 1];
}

static int vectors_of(const tile *t) {
  return t->rows > FEWER_VECTORS * LW_LANES ? TILE_VECTORS : FEWER_VECTORS;
}

// Calls `body` with that count as a constant first argument.
#define WITH_VECTORS(vectors, body, ...)                                                           \
  ((vectors) == TILE_VECTORS ? body(TILE_VECTORS, __VA_ARGS__) : body(FEWER_VECTORS, __VA_ARGS__))

LW_INLINE void load_square(lw_dtype dtype, void *const *rows, size_t column, vf32 *square) {
  LW_UNROLL
  for (int i = 0; i < LW_LANES; i++) square[i] = vf32_load_as(dtype, rows[i], column);
}

LW_INLINE void store_square(lw_dtype dtype, void *const *rows, size_t column, const vf32 *square) {
  LW_UNROLL
  for (int i = 0; i < LW_LANES; i++) vf32_store_as(dtype, rows[i], column, square[i]);
}

// It writes whole vectors.
LW_INLINE void round_row(lw_dtype dtype, const void *row, size_t width, float *pairs) {
  for (size_t d = 0; d < width; d += LW_LANES)
    vf32_store_as(LW_BF16, pairs, d, load_features(dtype, row, width, d));
}

static void load_queries(const lw_attention *job, const workspace *w, tile *t) {
  const size_t width = w->key_width;
  const bool bf16_dot = uses_bf16_dot(job);
  const lw_dtype dtype = bf16_dot ? LW_F32 : job->q->dtype;
  const vf32 scale = vf32_set(job->scale);
  line *const queries = t->queries;
  void *rows[TILE_ROWS];
  list_rows(job, t, job->q, rows);
  // The keys' room is still free.
  for (size_t row = 0; bf16_dot && job->q->dtype != LW_BF16 && row < TILE_ROWS; row++) {
    float *pairs = w->keys + row * w->key_stride;
    LW_WITH_DTYPE(job->q->dtype, round_row, rows[row], 2 * width, pairs);
    rows[row] = pairs;
  }
  for (int j = 0; j < vectors_of(t); j++) {
    for (size_t d = 0; d < width; d += LW_LANES) {
      vf32 square[LW_LANES], partial[LW_LANES];
      if (d + LW_LANES <= width) {
        LW_WITH_DTYPE(dtype, load_square, rows + j * LW_LANES, d, square);
      } else {
#pragma GCC unroll 1
        for (int i = 0; i < LW_LANES; i++)
          partial[i] = vf32_load_upto(dtype, rows[j * LW_LANES + i], d, width - d);
        LW_UNROLL
        for (int i = 0; i < LW_LANES; i++) square[i] = partial[i];
      }
      vf32_transpose(square);
      LW_UNROLL
      for (int i = 0; i < LW_LANES; i++)
        queries[d + i].at[j] = bf16_dot ? square[i] : vf32_mul(square[i], scale);
    }
  }
}

// Vectors are dealt out evenly, so that no tile is too narrow to keep the multipliers busy.
static size_t first_row_of(const lw_attention *job, size_t index) {
  const size_t vectors = count_vectors(job), tiles = count_tiles(job);
  const size_t vector = vectors / tiles * index + LW_MIN(index, vectors % tiles);
  return LW_MIN(vector * LW_LANES, lw_attention_group_rows(job));
}

static void start_tile(const lw_attention *job, size_t group, size_t index, tile *t) {
  const size_t first = first_row_of(job, index);
  t->first_row = group * lw_attention_group_rows(job) + first;
  t->rows = first_row_of(job, index + 1) - first;
  lw_find_spans(job, t->first_row, t->rows, t->spans);
  t->any = t->all = lw_key_spans_cover(t->spans, t->rows);
  t->has_mask = false;
  for (size_t row = 0; row < TILE_ROWS; row++) {
    if (row > 0 && row >= t->rows) t->spans[row] = t->spans[row - 1];
    t->all.begin = LW_MAX(t->all.begin, t->spans[row].keys.begin);
    t->all.end = LW_MIN(t->all.end, t->spans[row].keys.end);
    t->has_mask |= t->spans[row].mask != NULL;
  }
  for (int i = 0; i < TILE_VECTORS; i++) {
    t->maximum.at[i] = vf32_set(NO_MAXIMUM);
    t->total.at[i] = vf32_zero();
  }
  memset(t->values, 0, padded_width(job->v) * sizeof(line));
}

// Each PANEL of columns goes `panel_stride` after the last, and the last is filled up with zeros.
LW_INLINE void upcast_row(lw_dtype dtype, const void *row, size_t width, float *to,
                          size_t panel_stride) {
  size_t d = 0;
  for (; d + PANEL <= width; d += PANEL, to += panel_stride) {
    LW_UNROLL
    for (int i = 0; i < PANEL; i += LW_LANES)
      vf32_store(to + i, load_in_block(dtype, row, width, d, i, LW_LANES));
  }
#pragma GCC unroll 1
  for (; d < lw_round_up(width, PANEL); d += LW_LANES, to += LW_LANES)
    vf32_store(to, d < width ? load_features(dtype, row, width, d) : vf32_zero());
}

LW_INLINE void load_block(lw_dtype dtype, const lw_attention *job, const place *at,
                          lw_key_range keys, workspace *w) {
  const size_t key_width = w->key_width, value_width = w->value_width, key_stride = w->key_stride;
  const ptrdiff_t size = (ptrdiff_t)lw_dtype_size(dtype);
  const ptrdiff_t k_stride = job->k->strides[1] * size, v_stride = job->v->strides[1] * size;
  const char *first_k = key_row(job, job->k, at, keys.begin);
  const char *first_v = key_row(job, job->v, at, keys.begin);
  const size_t slot = keys.begin % BLOCK_KEYS, count = keys.end - keys.begin;
  float *const to_keys = w->keys + slot * key_stride, *const to_values = w->values + slot * PANEL;
  for (size_t i = 0; i < count; i++) {
    const void *v = first_v + (ptrdiff_t)i * v_stride;
    upcast_row(dtype, v, value_width, to_values + i * PANEL, PANEL_FLOATS);
  }
  for (size_t i = 0; i < count; i++) {
    const void *k = first_k + (ptrdiff_t)i * k_stride;
    if (dtype == LW_BF16 && uses_bf16_dot(job))
      upcast_row(LW_F32, k, key_width, to_keys + i * key_stride, PANEL);
    else if (uses_bf16_dot(job))
      round_row(dtype, k, 2 * key_width, to_keys + i * key_stride);
    else
      upcast_row(dtype, k, key_width, to_keys + i * key_stride, PANEL);
  }
}

// For GEMMs that leave their sums in memory: the rest of add_tile_values.
LW_INLINE void add_sums(int vectors, tile *t, size_t width, line of_earlier, const line *sums) {
  for (size_t d = 0; d < width; d++) {
    LW_UNROLL
    for (int j = 0; j < vectors; j++)
      t->values[d].at[j] = vf32_fma(t->values[d].at[j], of_earlier.at[j], sums[d].at[j]);
  }
}

// False if no row sees any of the keys.
static bool load_tile_bias(const lw_attention *job, int vectors, const tile *t, size_t first,
                           size_t count, line *bias) {
  vf32 highest = vf32_set(-INFINITY);
  for (int j = 0; j < vectors; j++) {
    for (size_t key = 0; key < count; key += LW_LANES) {
      vf32 square[LW_LANES];
#pragma GCC unroll 1
      for (int i = 0; i < LW_LANES; i++)
        square[i] = load_bias(job, &t->spans[j * LW_LANES + i], first + key);
      vf32_transpose(square);
      LW_UNROLL
      for (int i = 0; i < LW_LANES; i++) {
        bias[key + i].at[j] = square[i];
        highest = vf32_max(square[i], highest);
      }
    }
  }
  return vf32_reduce_max(highest) != -INFINITY;
}

// Causal, padding and sliding-window masks come down to each row's range.
static void hide_outside_spans(int vectors, const tile *t, size_t first, size_t count,
                               line *scores) {
  int32_t begins[TILE_ROWS], ends[TILE_ROWS];
  for (int row = 0; row < TILE_ROWS; row++) {
    begins[row] = (int32_t)keys_before(t->spans[row].keys.begin, first, count);
    ends[row] = (int32_t)keys_before(t->spans[row].keys.end, first, count);
  }
  for (size_t key = 0; key < count; key++) {
    if (first + key >= t->all.begin && first + key < t->all.end) continue;
    for (int j = 0; j < vectors; j++) {
      const vmask seen =
          vmask_and(vi32_lt(vi32_load(begins + j * LW_LANES), vi32_set((int32_t)key + 1)),
                    vi32_lt(vi32_set((int32_t)key), vi32_load(ends + j * LW_LANES)));
      scores[key].at[j] = vf32_select(seen, scores[key].at[j], vf32_set(-INFINITY));
    }
  }
}

LW_INLINE void weigh_lines(int vectors, int count, line *scores, const line *maximum, line *total) {
  LW_UNROLL
  for (int i = 0; i < count * vectors; i++) {
    const int key = i / vectors, j = i % vectors;
    const vf32 weight = weight_of(scores[key].at[j], maximum->at[j]);
    scores[key].at[j] = weight;
    total->at[j] = vf32_add(total->at[j], weight);
  }
}

// Turns scores into weights, and returns what the accumulators are worth under the new maximum.
LW_INLINE line weigh_keys(int vectors, tile *t, size_t count, line *scores) {
  line maximum = t->maximum, total = {0}, of_earlier = {0};
  for (size_t key = 0; key < count; key++) {
    LW_UNROLL
    for (int j = 0; j < vectors; j++)
      maximum.at[j] = vf32_max_fast(scores[key].at[j], maximum.at[j]);
  }
  size_t key = 0;
  for (; WEIGHED_KEYS > 1 && key + WEIGHED_KEYS <= count; key += WEIGHED_KEYS)
    weigh_lines(vectors, WEIGHED_KEYS, scores + key, &maximum, &total);
  for (; key < count; key++) weigh_lines(vectors, 1, scores + key, &maximum, &total);
  LW_UNROLL
  for (int j = 0; j < vectors; j++) {
    of_earlier.at[j] = weight_of(t->maximum.at[j], maximum.at[j]);
    t->maximum.at[j] = maximum.at[j];
    t->total.at[j] = vf32_fma(t->total.at[j], of_earlier.at[j], total.at[j]);
  }
  return of_earlier;
}

// Unless the exponentials are interleaved, the CPU's window holds too few of them to keep its pipes
// busy, and on x86 GCC leaves instructions in the order of the source.
#if !defined(__clang__) && !defined(LW_ISA_NEON) && !defined(LW_SIMDE)
__attribute__((noinline, optimize("schedule-insns", "sched-pressure")))
#endif
static line weigh_tile(int vectors, tile *t, size_t count, line *scores) {
  return WITH_VECTORS(vectors, weigh_keys, t, count, scores);
}

static void attend_block(const lw_attention *job, tile *t, lw_key_range block, workspace *w) {
  const size_t first = LW_MAX(block.begin, t->any.begin), end = LW_MIN(block.end, t->any.end);
  if (first >= end) return;
  const size_t count = end - first, slot = first % BLOCK_KEYS;
  const int vectors = vectors_of(t);
  if (t->has_mask && !load_tile_bias(job, vectors, t, first, count, w->bias)) return;
  score_tile(job, vectors, t, slot, count, w);
  for (size_t key = 0; job->softcap != 0 && key < count; key++) {
    for (int j = 0; j < vectors; j++)
      w->scores[key].at[j] = capped(w->scores[key].at[j], job->softcap);
  }
  if (t->has_mask) {
    for (size_t key = 0; key < count; key++) {
      for (int j = 0; j < vectors; j++)
        w->scores[key].at[j] = add_bias(w->scores[key].at[j], w->bias[key].at[j]);
    }
  } else if (first < t->all.begin || end > t->all.end) {
    hide_outside_spans(vectors, t, first, count, w->scores);
  }
  const line of_earlier = weigh_tile(vectors, t, count, w->scores);
  add_tile_values(vectors, t, slot, count, &of_earlier, w);
}

// Stores one vector of rows, and returns NaN in the lanes of those that are not all finite. Lanes
// past the last row equal it, and go to the same place.
static vf32 store_rows(const lw_attention *job, const tile *t, size_t vector, void *const *rows) {
  const lw_dtype dtype = job->out->dtype;
  const size_t width = (size_t)job->v->dims[3];
  const line *const values = t->values;
  const vmask is_empty = vf32_eq(t->total.at[vector], vf32_zero());
  const vf32 scale = vf32_div(vf32_set(1.0f), t->total.at[vector]);
  const vf32 empty = vf32_set(job->empty_is_nan ? NAN : 0.0f);
  vf32 nans = vf32_zero();
  for (size_t d = 0; d < width; d += LW_LANES) {
    vf32 square[LW_LANES], partial[LW_LANES], sum = vf32_zero();
    LW_UNROLL
    for (int i = 0; i < LW_LANES; i++) {
      square[i] = vf32_select(is_empty, empty, vf32_mul(values[d + i].at[vector], scale));
      sum = vf32_add(sum, square[i]);
    }
    nans = vf32_fma(sum, vf32_zero(), nans);
    vf32_transpose(square);
    if (d + LW_LANES <= width) {
      LW_WITH_DTYPE(dtype, store_square, rows, d, square);
      continue;
    }
    LW_UNROLL
    for (int i = 0; i < LW_LANES; i++) partial[i] = square[i];
#pragma GCC unroll 1
    for (int i = 0; i < LW_LANES; i++) vf32_store_upto(dtype, rows[i], d, partial[i], width - d);
  }
  return nans;
}

static void add_sinks(const lw_attention *job, tile *t) {
  float sinks[TILE_ROWS] = {0};
  place at = place_of(job, t->first_row);
  for (size_t row = 0; row < TILE_ROWS; row++) {
    sinks[row] = job->sinks[head_of(&at)];
    if (row + 1 < t->rows) next_place(job, &at);
  }
  for (int j = 0; j < TILE_VECTORS; j++) {
    const vf32 worth = add_sink(vf32_load(sinks + j * LW_LANES), t->maximum.at[j], &t->total.at[j]);
    for (int64_t d = 0; d < job->v->dims[3]; d++)
      t->values[d].at[j] = vf32_mul(t->values[d].at[j], worth);
  }
}

// A hidden key's weight is zero, which still makes NaN of a value that is not finite. So under a
// mask, such a row is done again by the kernel that skips hidden keys.
static void finish_tile(const lw_attention *job, tile *t, float *partial) {
  if (job->sinks) add_sinks(job, t);
  const bool hides = job->mask || job->causal || job->positions;
  float nans[TILE_ROWS];
  void *rows[TILE_ROWS];
  list_rows(job, t, job->out, rows);
  for (size_t vector = 0; vector * LW_LANES < t->rows; vector++) {
    vf32_store(nans + vector * LW_LANES, store_rows(job, t, vector, rows + vector * LW_LANES));
  }
  for (size_t row = 0; (REDOES_NAN || hides) && row < t->rows; row++) {
    if (!isnan(nans[row])) continue;
    lw_attend_split_k(job, t->first_row + row, 1, &t->spans[row], t->spans[row].keys, partial);
    lw_merge_rows(job, t->first_row + row, 1, 1, partial);
  }
}

// Blocks start at fixed keys, so that a tile's results do not depend on its neighbours.
static void attend_tiles(const lw_attention *job, size_t group, size_t first_tile, size_t tiles,
                         void *scratch) {
  LW_ASSERT(lw_attention_is_valid(job) && group < lw_attention_groups(job));
  LW_ASSERT(first_tile + tiles <= count_tiles(job));
  workspace *w = lay_out(job, tiles, scratch);
  lw_key_range keys = {SIZE_MAX, 0};
  for (size_t i = 0; i < tiles; i++) {
    tile *t = &w->tiles[i];
    start_tile(job, group, first_tile + i, t);
    load_queries(job, w, t);
    if (t->any.begin < t->any.end)
      keys = (lw_key_range){LW_MIN(keys.begin, t->any.begin), LW_MAX(keys.end, t->any.end)};
  }
  const place at = place_of(job, w->tiles[0].first_row);
  for (size_t key = keys.begin; key < keys.end;) {
    const lw_key_range block = {key, LW_MIN(keys.end, lw_round_up(key + 1, BLOCK_KEYS))};
    WITH_KEY_DTYPE(job->k->dtype, load_block, job, &at, block, w);
    prepare_block(block.begin % BLOCK_KEYS, block.end - block.begin, w);
    w->next_keys = prefetcher_of(job, job->k, &at, block.end, keys.end, BLOCK_KEYS);
    w->next_values = prefetcher_of(job, job->v, &at, block.end, keys.end, BLOCK_KEYS);
    for (size_t i = 0; i < tiles; i++) attend_block(job, &w->tiles[i], block, w);
    key = block.end;
  }
  for (size_t i = 0; i < tiles; i++) finish_tile(job, &w->tiles[i], w->keys);
}

#define ATTENTION_KERNELS(family, attend)                                                          \
  {family "_" LW_TIER_NAME, LW_LANES,          count_tiles,       tile_scratch_bytes, attend,      \
   lw_find_spans,           lw_partial_floats, lw_attend_split_k, lw_merge_rows}

#endif
