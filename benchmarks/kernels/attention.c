#include <math.h>

#include "benchmarks/kernels/bench.h"

typedef enum masking { NONE, CAUSAL, CACHE, BIAS } masking;

typedef struct shape {
  masking mask;
  lw_size heads, key_heads, queries, keys, width;
  lw_size filled; // keys of a cache, the queries' own included
} shape;

static lw_value cache(lw_dtype dtype, const shape *s) {
  const lw_value stored = BENCH_INPUT(dtype, 1, s->key_heads, s->keys, s->width);
  return BENCH_NODE(LW_OP_PERMUTE, ((lw_attrs){.order = {4, {0, 2, 1, 3}}}), stored);
}

static lw_value cache_mask(const shape *s) {
  const lw_value mask = BENCH_INPUT(LW_BOOL, s->queries, s->keys);
  bool *seen = bench_input_data(mask);
  for (lw_size i = 0; i < s->queries * s->keys; i++)
    seen[i] = i % s->keys <= s->filled - s->queries + i / s->keys;
  return mask;
}

// Only the scores that the mask lets through count as work.
static void time_attention(lw_dtype dtype, const shape *s) {
  const lw_value q = BENCH_INPUT(dtype, 1, s->queries, s->heads, s->width);
  lw_value kv[2], mask = LW_NO_VALUE;
  for (int i = 0; i < 2; i++)
    kv[i] =
        s->mask == CACHE ? cache(dtype, s) : BENCH_INPUT(dtype, 1, s->keys, s->key_heads, s->width);
  if (s->mask == CACHE) mask = cache_mask(s);
  if (s->mask == BIAS) mask = BENCH_INPUT(dtype, s->heads, s->queries, s->keys);
  const lw_attrs attrs = {
      .attention = {.scale = 1 / sqrt((double)s->width), .causal = s->mask == CAUSAL}};
  const double keys = (double)(s->mask == CACHE ? s->filled : s->keys);
  const double seen =
      s->mask == CACHE || s->mask == CAUSAL ? keys - (double)(s->queries - 1) / 2 : keys;
  const double row_bytes = (double)(2 * s->width * lw_dtype_size(dtype));
  const bench_work work = {
      4 * seen * (double)(s->heads * s->queries * s->width),
      row_bytes * (keys * (double)s->key_heads + (double)(s->queries * s->heads)), BENCH_FP32};
  bench_time_graph(BENCH_NODE(LW_OP_ATTENTION, attrs, q, kv[0], kv[1], mask), work);
}

BENCH_SUITE(attention) {
  static const char *const masks[] = {"plain", "causal", "cache", "bias"};
  static const shape shapes[] = {
      {NONE, 6, 6, 1500, 1500, 64, 0},    {NONE, 12, 12, 197, 197, 64, 0},
      {NONE, 12, 12, 128, 128, 32, 0},    {CAUSAL, 8, 2, 1024, 1024, 128, 0},
      {BIAS, 8, 8, 256, 256, 64, 0},      {CACHE, 9, 3, 128, 512, 64, 128},
      {CACHE, 9, 3, 1, 512, 64, 160},     {CACHE, 9, 3, 1, 4096, 64, 160},
      {CACHE, 32, 8, 1, 4096, 128, 2000}, {CACHE, 6, 6, 1, 1500, 64, 1500},
      {BIAS, 6, 6, 1, 512, 64, 0}};
  for (const shape *s = shapes; s < shapes + LW_COUNT_OF(shapes); s++) {
    FOR_EACH_FLOAT (dtype) {
      if (bench_case("%s/%s/%dx%dx%dx%d", lw_dtype_name(dtype), masks[s->mask], (int)s->heads,
                     (int)s->queries, (int)s->keys, (int)s->width))
        time_attention(dtype, s);
    }
  }
}
