// Attention's two GEMMs on AMX, for bf16 of an even width. A key's weight is an fp32 number, so it
// goes in as three bf16 ones that add up to it exactly.
#include "simd/attention/ukernels/parts.h"
#include "simd/vec/amx.h"

enum {
  STRIP = 2 * AMX_ROWS,
  TILE_VECTORS = 2,
  FEWER_VECTORS = 2,
  BLOCK_KEYS = 64,
  REDOES_NAN = true, // a part of a weight may be zero
  WEIGHT_PARTS = 3,
  PAIRS = BLOCK_KEYS / 2,
};

#include "simd/attention/ukernels/tiles.h"

// A block's operands for the second GEMM, in pairs of keys.
typedef struct paired {
  line weights[WEIGHT_PARTS][PAIRS];
  float values[STRIP][PAIRS];
  line sums[]; // for each column of V
} paired;

static bool uses_bf16_dot(const lw_attention *job) { return (void)job, true; }

static size_t spare_floats(const lw_attention *job) {
  return (sizeof(paired) + padded_width(job->v) * sizeof(line)) / sizeof(float);
}

static void prepare_block(size_t slot, size_t count, workspace *w) {
  (void)slot, (void)count, (void)w;
}

// Tiles 0 to 3 accumulate a strip of lines. 4 and 5 hold its rows of sixteen pairs, and 6 and 7 the
// sixteen lines that these meet.

static void start_strip(void) {
  amx_zero(0);
  amx_zero(1);
  amx_zero(2);
  amx_zero(3);
}

static void load_rows(const float *rows, size_t stride) {
  amx_load(4, rows, stride * sizeof(float));
  amx_load(5, rows + AMX_ROWS * stride, stride * sizeof(float));
}

static void multiply_lines(const line *lines) {
  amx_load(6, &lines->at[0], sizeof(line));
  amx_dot_bf16(0, 4, 6);
  amx_dot_bf16(2, 5, 6);
  amx_load(7, &lines->at[1], sizeof(line));
  amx_dot_bf16(1, 4, 7);
  amx_dot_bf16(3, 5, 7);
}

static void store_strip(line *to) {
  amx_store(0, &to[0].at[0], sizeof(line));
  amx_store(1, &to[0].at[1], sizeof(line));
  amx_store(2, &to[AMX_ROWS].at[0], sizeof(line));
  amx_store(3, &to[AMX_ROWS].at[1], sizeof(line));
}

static void score_tile(const lw_attention *job, int vectors, const tile *t, size_t slot,
                       size_t count, workspace *w) {
  for (size_t key = 0; key < count; key += STRIP) {
    prefetch(&w->next_keys, STRIP / 2);
    start_strip();
    for (size_t d = 0; d < w->key_width; d += AMX_ROWS) {
      load_rows(w->keys + (slot + key) * w->key_stride + d, w->key_stride);
      multiply_lines(t->queries + d);
    }
    store_strip(w->scores + key);
  }
  for (size_t key = 0; key < count; key++) {
    for (int j = 0; j < vectors; j++)
      w->scores[key].at[j] = vf32_mul(w->scores[key].at[j], vf32_set(job->scale));
  }
}

LW_INLINE vf32 pair_of(vf32 even, vf32 odd) {
  return vf32_of_bits(vi32_interleave_high(vf32_bits(even), vf32_bits(odd)));
}

// What truncating to bf16 leaves over.
LW_INLINE vf32 rest_of(vf32 x) {
  return vf32_sub(x, vf32_and(x, vf32_of_bits(vi32_set(-0x10000))));
}

static void pair_weights(const line *weights, size_t count, paired *p) {
  for (size_t key = 0; key < lw_round_up(count, 2 * AMX_ROWS); key += 2) {
    for (int j = 0; j < TILE_VECTORS; j++) {
      vf32 even = key < count ? weights[key].at[j] : vf32_zero();
      vf32 odd = key + 1 < count ? weights[key + 1].at[j] : vf32_zero();
      for (int part = 0; part < WEIGHT_PARTS; part++, even = rest_of(even), odd = rest_of(odd))
        p->weights[part][key / 2].at[j] = pair_of(even, odd);
    }
  }
}

// Transposes one panel of V, with zeros past its last key.
static void pair_values(const float *panel, size_t count, float to[][PAIRS]) {
  for (size_t first = 0; first < count; first += 2 * LW_LANES) {
    vf32 square[LW_LANES];
    for (size_t i = 0, key = first; i < LW_LANES; i++, key += 2)
      square[i] = pair_of(key < count ? vf32_load(panel + key * PANEL) : vf32_zero(),
                          key + 1 < count ? vf32_load(panel + (key + 1) * PANEL) : vf32_zero());
    vf32_transpose(square);
    for (size_t i = 0; i < LW_LANES; i++) vf32_store(&to[i][first / 2], square[i]);
  }
}

static void add_tile_values(int vectors, tile *t, size_t slot, size_t count, const line *of_earlier,
                            workspace *w) {
  (void)vectors;
  paired *p = (paired *)w->spare;
  pair_weights(w->scores, count, p);
  for (size_t d = 0; d < w->value_width; d += STRIP) {
    prefetch(&w->next_values, STRIP);
    for (size_t i = 0; i < STRIP && d + i < w->value_width; i += PANEL)
      pair_values(w->values + (d + i) / PANEL * PANEL_FLOATS + slot * PANEL, count, p->values + i);
    start_strip();
    for (size_t pair = 0; 2 * pair < count; pair += AMX_ROWS) {
      load_rows(&p->values[0][pair], PAIRS);
      for (int part = WEIGHT_PARTS - 1; part >= 0; part--) multiply_lines(&p->weights[part][pair]);
    }
    store_strip(p->sums + d);
  }
  add_sums(TILE_VECTORS, t, w->value_width, *of_earlier, p->sums);
}

static void attend_on_amx(const lw_attention *job, size_t group, size_t first_tile, size_t tiles,
                          void *scratch) {
  LW_ASSERT(job->k->dtype == LW_BF16 && job->k->dims[3] % 2 == 0);
  amx_config config = {.palette = 1};
  for (int i = 0; i < AMX_TILES; i++)
    config.rows[i] = AMX_ROWS, config.row_bytes[i] = AMX_ROW_BYTES;
  amx_configure(&config);
  attend_tiles(job, group, first_tile, tiles, scratch);
  amx_release();
}

const lw_attention_kernels LW_TIER_SYMBOL(lw_attention_matrix_kernels) =
    ATTENTION_KERNELS("attention_matrix", attend_on_amx);
