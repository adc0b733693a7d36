// Attention's two GEMMs in vector registers.
#include "simd/attention/ukernels/parts.h"

enum {
  TILE_VECTORS = 3,
  FEWER_VECTORS = 2,
  STRIP = LW_VECTOR_REGISTERS / 4,
  BLOCK_KEYS = LW_LANES < 16 ? 128 : 64, // so that their scores take 12 KiB at most
  REDOES_NAN = false,
};

#include "simd/attention/ukernels/tiles.h"

static bool uses_bf16_dot(const lw_attention *job) {
#ifdef LW_ISA_AVX512
  return job->bf16_dot;
#else
  return (void)job, false;
#endif
}

static size_t spare_floats(const lw_attention *job) { return (void)job, 0; }

#ifdef LW_ISA_AVX512
enum { MAY_ROUND = true };
#else
enum { MAY_ROUND = false };
#endif

// Rounded values go in pairs of keys, each in the place of the even slot's.
static void prepare_block(size_t slot, size_t count, workspace *w) {
  if (!MAY_ROUND || !w->rounds) return;
  for (size_t d = 0; d < w->value_width; d += LW_LANES) {
    float *values = w->values + d / PANEL * PANEL_FLOATS + d % PANEL;
    for (size_t even = slot / 2 * 2; even < slot + count; even += 2) {
      float *at = values + even * PANEL;
      const vf32 first = even < slot ? vf32_zero() : vf32_load(at);
      const vf32 second = even + 1 < slot + count ? vf32_load(at + PANEL) : vf32_zero();
      vf32_store(at, vf32_of_bits(vi32_interleave_high(vf32_bits(vf32_round_as(LW_BF16, first)),
                                                       vf32_bits(vf32_round_as(LW_BF16, second)))));
    }
  }
}

// Makes the same pairs of the weights, in place, and returns how many. A NaN may be lost here, but
// not from the row's total.
LW_INLINE size_t pair_weights(int vectors, size_t slot, size_t count, line *weights) {
  const size_t odd = slot % 2, pairs = lw_divide_up(odd + count, 2);
  const vi32 half = vi32_set(0x8000);
  for (size_t pair = 0; pair < pairs; pair++) {
    const size_t key = 2 * pair + 1 - odd; // the second's
    LW_UNROLL
    for (int j = 0; j < vectors; j++) {
      const vf32 first = key > 0 ? weights[key - 1].at[j] : vf32_zero();
      const vf32 second = key < count ? weights[key].at[j] : vf32_zero();
      weights[pair].at[j] = vf32_of_bits(vi32_interleave_high(vi32_add(vf32_bits(first), half),
                                                              vi32_add(vf32_bits(second), half)));
    }
  }
  return pairs;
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

LW_INLINE void add_values(int vectors, bool bf16_dot, tile *t, size_t slot, size_t count,
                          const line *of_earlier, workspace *w) {
  if (bf16_dot) {
    count = pair_weights(vectors, slot, count, w->scores);
    slot -= slot % 2;
  }
  for (size_t d = 0; d < w->value_width; d += STRIP) {
    prefetch(&w->next_values, STRIP);
    line acc[STRIP], *values = t->values + d;
    multiply_strip(vectors, bf16_dot,
                   w->values + d / PANEL * PANEL_FLOATS + slot * PANEL + d % PANEL, 1,
                   bf16_dot ? 2 * PANEL : PANEL, w->scores, count, acc);
    LW_UNROLL
    for (int i = 0; i < STRIP; i++) {
      LW_UNROLL
      for (int j = 0; j < vectors; j++)
        values[i].at[j] = vf32_fma(values[i].at[j], of_earlier->at[j], acc[i].at[j]);
    }
  }
}

// Each GEMM is compiled on its own, since it needs every register.
__attribute__((noinline)) static void score_fp32_tile(int vectors, const tile *t, size_t slot,
                                                      size_t count, workspace *w) {
  WITH_VECTORS(vectors, score_keys, false, 1, t, slot, count, w);
}

__attribute__((noinline)) static void score_bf16_dot_tile(int vectors, float scale, const tile *t,
                                                          size_t slot, size_t count, workspace *w) {
  WITH_VECTORS(vectors, score_keys, true, scale, t, slot, count, w);
}

__attribute__((noinline)) static void add_fp32_values(int vectors, tile *t, size_t slot,
                                                      size_t count, const line *of_earlier,
                                                      workspace *w) {
  WITH_VECTORS(vectors, add_values, false, t, slot, count, of_earlier, w);
}

__attribute__((noinline)) static void add_bf16_values(int vectors, tile *t, size_t slot,
                                                      size_t count, const line *of_earlier,
                                                      workspace *w) {
  WITH_VECTORS(vectors, add_values, true, t, slot, count, of_earlier, w);
}

static void add_tile_values(int vectors, tile *t, size_t slot, size_t count, const line *of_earlier,
                            workspace *w) {
  if (MAY_ROUND && w->rounds)
    add_bf16_values(vectors, t, slot, count, of_earlier, w);
  else
    add_fp32_values(vectors, t, slot, count, of_earlier, w);
}

static void score_tile(const lw_attention *job, int vectors, const tile *t, size_t slot,
                       size_t count, workspace *w) {
  if (uses_bf16_dot(job))
    score_bf16_dot_tile(vectors, job->scale, t, slot, count, w);
  else
    score_fp32_tile(vectors, t, slot, count, w);
}

// Rounding moves a score by up to 2^-8 of its size, which must stay well under one.
static bool has_large_scores(const tile *t) {
  bool large = false;
  for (int j = 0; j < vectors_of(t); j++) {
    const vf32 size = vf32_abs(t->maximum.at[j]);
    large |= vmask_any(vmask_and(vf32_lt(vf32_set(32), size), vf32_lt(size, vf32_set(FLT_MAX))));
  }
  return large;
}

// Tiles with such scores are done again without rounding.
static void attend(const lw_attention *job, size_t group, size_t first, size_t tiles,
                   void *scratch) {
  if (!MAY_ROUND || !job->rounds || job->q->dtype == LW_BF16) {
    attend_tiles(job, group, first, tiles, scratch);
    return;
  }
  lw_attention exact = *job;
  exact.rounds = exact.bf16_dot = false;
  for (size_t count; tiles > 0; first += count, tiles -= count) {
    bool again[64];
    count = LW_MIN(tiles, LW_COUNT_OF(again));
    attend_tiles(job, group, first, count, scratch);
    for (size_t i = 0; i < count; i++)
      again[i] = has_large_scores(&((workspace *)scratch)->tiles[i]);
    for (size_t begin = 0, end; begin < count; begin = end + 1) {
      for (end = begin; end < count && again[end];) end++;
      if (end > begin) attend_tiles(&exact, group, first + begin, end - begin, scratch);
    }
  }
}

const lw_attention_kernels LW_TIER_SYMBOL(lw_attention_kernels) = ATTENTION_KERNELS("attention",
                                                                                    attend);
