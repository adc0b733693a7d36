// Attention for many rows, a row to a lane. Queries, scores and results are all held transposed, so
// both GEMMs broadcast K and V as they are, and the softmax never crosses lanes.
#include "simd/attention/ukernels/parts.h"

enum {
  TILE_VECTORS = 3, // or one fewer
  TILE_ROWS = TILE_VECTORS * LW_LANES,
  STRIP = LW_VECTOR_REGISTERS / 4,       // keys, or columns of V, that one GEMM keeps in registers
  BLOCK_KEYS = LW_LANES < 16 ? 128 : 64, // so that their scores take 12 KiB at most
  PANEL = 16,                            // columns of V that are stored together: one cache line
  PANEL_FLOATS = (BLOCK_KEYS + 1) * PANEL,
};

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
  float *keys, *values;
  size_t key_width, value_width, key_stride;
  tile *tiles;
  prefetcher next_keys, next_values;
} workspace;

// A pair of bf16 numbers is then moved as one fp32, and the scale waits until the scores are made.
static bool uses_bf16_dot(const lw_attention *job) {
#ifdef LW_ISA_AVX512
  return job->bf16_dot;
#else
  return (void)job, false;
#endif
}

static size_t count_vectors(const lw_attention *job) {
  return lw_divide_up(lw_attention_group_rows(job), LW_LANES);
}
static size_t count_tiles(const lw_attention *job) {
  return lw_divide_up(count_vectors(job), TILE_VECTORS);
}
static size_t padded_width(const lw_tensor *t) { return lw_round_up((size_t)t->dims[3], PANEL); }

static size_t tile_scratch_bytes(const lw_attention *job, size_t tiles) {
  const size_t width = padded_width(job->k) + padded_width(job->v);
  const size_t block_bytes = (BLOCK_KEYS + STRIP) * (width + PANEL) * sizeof(float);
  return lw_round_up(sizeof(workspace), 64) + block_bytes +
         lw_round_up(tiles * (sizeof(tile) + width * sizeof(line)), 64);
}

static workspace *lay_out(const lw_attention *job, size_t tiles, void *scratch) {
  workspace *w = scratch;
  w->key_width = (size_t)job->k->dims[3] / (uses_bf16_dot(job) ? 2 : 1);
  w->value_width = (size_t)job->v->dims[3];
  // The extra line keeps a strip's keys in different cache sets.
  w->key_stride = padded_width(job->k) + PANEL;
  w->keys = (float *)((char *)scratch + lw_round_up(sizeof *w, 64));
  w->values = w->keys + (BLOCK_KEYS + STRIP) * w->key_stride;
  w->tiles = (tile *)(w->values + (BLOCK_KEYS + STRIP) * padded_width(job->v));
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
  return t->rows > TILE_ROWS - LW_LANES ? TILE_VECTORS : TILE_VECTORS - 1;
}

// Calls `body` with that count as a constant first argument.
#define WITH_VECTORS(vectors, body, ...)                                                           \
  ((vectors) == TILE_VECTORS ? body(TILE_VECTORS, __VA_ARGS__)                                     \
                             : body(TILE_VECTORS - 1, __VA_ARGS__))

LW_INLINE void load_square(lw_dtype dtype, void *const *rows, size_t column, vf32 *square) {
  LW_UNROLL
  for (int i = 0; i < LW_LANES; i++) square[i] = vf32_load_as(dtype, rows[i], column);
}

LW_INLINE void store_square(lw_dtype dtype, void *const *rows, size_t column, const vf32 *square) {
  LW_UNROLL
  for (int i = 0; i < LW_LANES; i++) vf32_store_as(dtype, rows[i], column, square[i]);
}

static void load_queries(const lw_attention *job, size_t width, tile *t) {
  const bool bf16_dot = uses_bf16_dot(job);
  const lw_dtype dtype = bf16_dot ? LW_F32 : job->q->dtype;
  const vf32 scale = vf32_set(job->scale);
  line *const queries = t->queries;
  void *rows[TILE_ROWS];
  list_rows(job, t, job->q, rows);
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
    for (int i = 0; i < PANEL; i += LW_LANES) vf32_store(to + i, vf32_load_as(dtype, row, d + i));
  }
#pragma GCC unroll 1
  for (; d < lw_round_up(width, PANEL); d += LW_LANES, to += LW_LANES)
    vf32_store(to, d < width ? vf32_load_upto(dtype, row, d, width - d) : vf32_zero());
}

LW_INLINE void load_block(lw_dtype dtype, const lw_attention *job, const place *at,
                          lw_key_range keys, workspace *w) {
  const size_t key_width = w->key_width, value_width = w->value_width, key_stride = w->key_stride;
  const ptrdiff_t k_stride = job->k->strides[1], v_stride = job->v->strides[1];
  const void *first_k = key_row(job->k, at, keys.begin), *first_v = key_row(job->v, at, keys.begin);
  const size_t slot = keys.begin % BLOCK_KEYS, count = keys.end - keys.begin;
  float *const to_keys = w->keys + slot * key_stride, *const to_values = w->values + slot * PANEL;
  for (size_t i = 0; i < count; i++) {
    const void *v = lw_float_at(dtype, first_v, (ptrdiff_t)i * v_stride);
    upcast_row(dtype, v, value_width, to_values + i * PANEL, PANEL_FLOATS);
  }
  for (size_t i = 0; i < count; i++) {
    const void *k = lw_float_at(dtype, first_k, (ptrdiff_t)i * k_stride);
    if (dtype == LW_BF16 && uses_bf16_dot(job))
      upcast_row(LW_F32, k, key_width, to_keys + i * key_stride, PANEL);
    else
      upcast_row(dtype, k, key_width, to_keys + i * key_stride, PANEL);
  }
}

LW_INLINE vf32 add_multiple(bool bf16_dot, vf32 sum, vf32 x, float scalar) {
  if (bf16_dot) return vf32_dot_bf16(sum, x, vf32_set(scalar));
#if defined(LW_ISA_NEON) && defined(__clang__)
  // Clang would load the scalar into every lane, which takes a turn from the multipliers.
  __asm__("fmla %0.4s, %1.4s, %2.s[0]" : "+w"(sum) : "w"(x), "w"(scalar));
  return sum;
#else
  return vf32_fma(x, vf32_set(scalar), sum);
#endif
}

// acc[i] = the sum over n of scalars[i * across + n * along] * lines[n].
LW_INLINE void multiply_strip(int vectors, bool bf16_dot, const float *scalars, size_t across,
                              size_t along, const line *lines, size_t count, line acc[STRIP]) {
  LW_UNROLL
  for (int i = 0; i < STRIP; i++) {
    LW_UNROLL
    for (int j = 0; j < vectors; j++) acc[i].at[j] = vf32_zero();
  }
  // Unrolled for NEON, compilers load several turns' scalars at once and run out of registers.
#ifdef LW_ISA_NEON
#pragma GCC unroll 1
#else
#pragma GCC unroll 4
#endif
  for (size_t n = 0; n < count; n++) {
    vf32 x[TILE_VECTORS];
    LW_UNROLL
    for (int j = 0; j < vectors; j++) x[j] = lines[n].at[j];
    LW_UNROLL
    for (int i = 0; i < STRIP; i++) {
#if defined(LW_ISA_NEON) && !defined(__clang__)
      if (i == STRIP / 2) __asm__ volatile(""); // or GCC loads all the scalars first, and spills
#endif
      const float scalar = scalars[i * across + n * along];
      LW_UNROLL
      for (int j = 0; j < vectors; j++)
        acc[i].at[j] = add_multiple(bf16_dot, acc[i].at[j], x[j], scalar);
    }
  }
}

LW_INLINE void score_keys(int vectors, bool bf16_dot, float scale, const tile *t, size_t slot,
                          size_t count, workspace *w) {
  for (size_t key = 0; key < count; key += STRIP) {
    prefetch(&w->next_keys, STRIP / 2);
    line acc[STRIP];
    multiply_strip(vectors, bf16_dot, w->keys + (slot + key) * w->key_stride, w->key_stride, 1,
                   t->queries, w->key_width, acc);
    LW_UNROLL
    for (int i = 0; i < STRIP; i++) {
      LW_UNROLL
      for (int j = 0; j < vectors; j++)
        w->scores[key + i].at[j] =
            bf16_dot ? vf32_mul(acc[i].at[j], vf32_set(scale)) : acc[i].at[j];
    }
  }
}

LW_INLINE void add_values(int vectors, tile *t, size_t slot, size_t count, const line *of_earlier,
                          workspace *w) {
  for (size_t d = 0; d < w->value_width; d += STRIP) {
    prefetch(&w->next_values, STRIP);
    line acc[STRIP], *values = t->values + d;
    multiply_strip(vectors, false, w->values + d / PANEL * PANEL_FLOATS + slot * PANEL + d % PANEL,
                   1, PANEL, w->scores, count, acc);
    LW_UNROLL
    for (int i = 0; i < STRIP; i++) {
      LW_UNROLL
      for (int j = 0; j < vectors; j++)
        values[i].at[j] = vf32_fma(values[i].at[j], of_earlier->at[j], acc[i].at[j]);
    }
  }
}

// Each GEMM is compiled on its own, since it needs every register.
__attribute__((noinline)) static void score_tile(int vectors, const tile *t, size_t slot,
                                                 size_t count, workspace *w) {
  WITH_VECTORS(vectors, score_keys, false, 1, t, slot, count, w);
}

__attribute__((noinline)) static void score_bf16_dot_tile(int vectors, float scale, const tile *t,
                                                          size_t slot, size_t count, workspace *w) {
  WITH_VECTORS(vectors, score_keys, true, scale, t, slot, count, w);
}

__attribute__((noinline)) static void add_tile_values(int vectors, tile *t, size_t slot,
                                                      size_t count, const line *of_earlier,
                                                      workspace *w) {
  WITH_VECTORS(vectors, add_values, t, slot, count, of_earlier, w);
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

// Turns scores into weights, and returns what the accumulators are worth under the new maximum.
LW_INLINE line weigh_keys(int vectors, tile *t, size_t count, line *scores) {
  line maximum = t->maximum, total = {0}, of_earlier = {0};
  for (size_t key = 0; key < count; key++) {
    LW_UNROLL
    for (int j = 0; j < vectors; j++)
      maximum.at[j] = vf32_max_fast(scores[key].at[j], maximum.at[j]);
  }
  for (size_t key = 0; key < count; key++) {
    LW_UNROLL
    for (int j = 0; j < vectors; j++) {
      const vf32 weight = weight_of(scores[key].at[j], maximum.at[j]);
      scores[key].at[j] = weight;
      total.at[j] = vf32_add(total.at[j], weight);
    }
  }
  LW_UNROLL
  for (int j = 0; j < vectors; j++) {
    of_earlier.at[j] = weight_of(t->maximum.at[j], maximum.at[j]);
    t->maximum.at[j] = maximum.at[j];
    t->total.at[j] = vf32_fma(t->total.at[j], of_earlier.at[j], total.at[j]);
  }
  return of_earlier;
}

static void attend_block(const lw_attention *job, tile *t, lw_key_range block, workspace *w) {
  const size_t first = LW_MAX(block.begin, t->any.begin), end = LW_MIN(block.end, t->any.end);
  if (first >= end) return;
  const size_t count = end - first, slot = first % BLOCK_KEYS;
  const int vectors = vectors_of(t);
  if (t->has_mask && !load_tile_bias(job, vectors, t, first, count, w->bias)) return;
  if (uses_bf16_dot(job))
    score_bf16_dot_tile(vectors, job->scale, t, slot, count, w);
  else
    score_tile(vectors, t, slot, count, w);
  if (t->has_mask) {
    for (size_t key = 0; key < count; key++) {
      for (int j = 0; j < vectors; j++)
        w->scores[key].at[j] = add_bias(w->scores[key].at[j], w->bias[key].at[j]);
    }
  } else if (first < t->all.begin || end > t->all.end) {
    hide_outside_spans(vectors, t, first, count, w->scores);
  }
  const line of_earlier = WITH_VECTORS(vectors, weigh_keys, t, count, w->scores);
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

// A hidden key's weight is zero, which still makes NaN of a value that is not finite. So under a
// mask, such a row is done again by the kernel that skips hidden keys.
static void finish_tile(const lw_attention *job, const tile *t, float *partial) {
  float nans[TILE_ROWS];
  void *rows[TILE_ROWS];
  list_rows(job, t, job->out, rows);
  for (size_t vector = 0; vector * LW_LANES < t->rows; vector++) {
    vf32_store(nans + vector * LW_LANES, store_rows(job, t, vector, rows + vector * LW_LANES));
  }
  for (size_t row = 0; (job->mask || job->causal) && row < t->rows; row++) {
    if (!isnan(nans[row])) continue;
    lw_attend_split_k(job, t->first_row + row, 1, &t->spans[row], t->spans[row].keys, partial,
                      partial + lw_partial_floats(job));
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
    load_queries(job, w->key_width, t);
    if (t->any.begin < t->any.end)
      keys = (lw_key_range){LW_MIN(keys.begin, t->any.begin), LW_MAX(keys.end, t->any.end)};
  }
  const place at = place_of(job, w->tiles[0].first_row);
  for (size_t key = keys.begin; key < keys.end;) {
    const lw_key_range block = {key, LW_MIN(keys.end, lw_round_up(key + 1, BLOCK_KEYS))};
    LW_WITH_DTYPE(job->k->dtype, load_block, job, &at, block, w);
    w->next_keys = prefetcher_of(job->k, &at, block.end, keys.end, BLOCK_KEYS);
    w->next_values = prefetcher_of(job->v, &at, block.end, keys.end, BLOCK_KEYS);
    for (size_t i = 0; i < tiles; i++) attend_block(job, &w->tiles[i], block, w);
    key = block.end;
  }
  for (size_t i = 0; i < tiles; i++) finish_tile(job, &w->tiles[i], w->keys);
}

const lw_attention_kernels LW_TIER_SYMBOL(lw_attention_kernels) = {
    .name = "attention_" LW_TIER_NAME,
    .few_rows = LW_LANES,
    .count_tiles = count_tiles,
    .tile_scratch_bytes = tile_scratch_bytes,
    .attend_tiles = attend_tiles,
    .find_spans = lw_find_spans,
    .partial_floats = lw_partial_floats,
    .row_scratch_floats = lw_row_scratch_floats,
    .attend_split_k = lw_attend_split_k,
    .merge_rows = lw_merge_rows,
};
