// What the attention kernels share: where a row lies, and what its mask adds to its scores.
#ifndef LW_SIMD_ATTENTION_UKERNELS_PARTS_H
#define LW_SIMD_ATTENTION_UKERNELS_PARTS_H

#include <float.h>

#include "base/assert.h"
#include "simd/attention/attention.h"
#include "simd/vec/math.h"

// A tier with matrix instructions takes these from the tier of its vectors.
#if defined(LW_ISA_AVX2)
#define SHARED(name) name##_avx2
#elif defined(LW_ISA_AVX512)
#define SHARED(name) name##_avx512
#else
#define SHARED(name) name##_neon
#endif
#define lw_find_spans SHARED(lw_find_spans)
#define lw_load_odd_mask SHARED(lw_load_odd_mask)
#define lw_partial_floats SHARED(lw_partial_floats)
#define lw_attend_split_k SHARED(lw_attend_split_k)
#define lw_merge_rows SHARED(lw_merge_rows)

void lw_find_spans(const lw_attention *job, size_t first, size_t count, lw_key_span *spans);
size_t lw_partial_floats(const lw_attention *job);
void lw_attend_split_k(const lw_attention *job, size_t first, size_t count,
                       const lw_key_span *spans, lw_key_range keys, float *partials);
void lw_merge_rows(const lw_attention *job, size_t first, size_t count, size_t parts,
                   float *partials);
// Up to a vector of entries, from a mask with any stride.
void lw_load_odd_mask(const lw_tensor *mask, const void *row, size_t key, size_t count,
                      float *entries);

// Not -inf, so that subtracting it from a hidden key's score gives -inf rather than NaN.
#define NO_MAXIMUM (-FLT_MAX)

typedef struct place {
  int64_t batch, key_head, query, head_in_group;
  int64_t share; // heads in a group
} place;

static inline place place_of(const lw_attention *job, size_t row) {
  const int64_t key_heads = job->k->dims[2], share = job->q->dims[2] / key_heads;
  const int64_t position = (int64_t)row / share, group = position / job->q->dims[1];
  return (place){group / key_heads, group % key_heads, position % job->q->dims[1],
                 (int64_t)row % share, share};
}

static inline void next_place(const lw_attention *job, place *at) {
  if (++at->head_in_group < at->share) return;
  at->head_in_group = 0;
  if (++at->query < job->q->dims[1]) return;
  at->query = 0;
  if (++at->key_head < job->k->dims[2]) return;
  at->key_head = 0;
  at->batch++;
}

static inline int64_t head_of(const place *at) {
  return at->key_head * at->share + at->head_in_group;
}

// In q or the result.
static inline void *query_row(const lw_tensor *t, const place *at) {
  return lw_float_at(t->dtype, t->data,
                     at->batch * t->strides[0] + at->query * t->strides[1] +
                         head_of(at) * t->strides[2]);
}

// In k or v.
static inline const void *key_row(const lw_attention *job, const lw_tensor *t, const place *at,
                                  size_t key) {
  const int64_t slot = (int64_t)(job->ring ? key % job->ring : key);
  return lw_tensor_at(t, at->batch * t->strides[0] + slot * t->strides[1] +
                             at->key_head * t->strides[2]);
}

// As LW_WITH_DTYPE, for the types of K and V.
#define WITH_KEY_DTYPE(dtype, body, ...)                                                           \
  ((dtype) == LW_I8 ? body(LW_I8, __VA_ARGS__) : LW_WITH_DTYPE(dtype, body, __VA_ARGS__))

// Up to a vector of a key's or a value's features, from `offset` on in the block that starts at
// feature `first`.
LW_INLINE vf32 load_in_block(lw_dtype dtype, const void *row, size_t width, size_t first,
                             size_t offset, size_t count) {
  if (dtype != LW_I8) return vf32_load_upto(dtype, row, first + offset, count);
  const int8_t *codes = (const int8_t *)row + first + offset;
  int8_t few[LW_LANES] = {0};
  if (count < LW_LANES) codes = memcpy(few, codes, count);
  return vf32_mul(vf32_from_i32(vi32_load_i8(codes)), vf32_set(lw_cache_scale(row, width, first)));
}

// From feature `d` on, which is a multiple of LW_LANES. Lanes past the row are zero.
LW_INLINE vf32 load_features(lw_dtype dtype, const void *row, size_t width, size_t d) {
  return load_in_block(dtype, row, width, d, 0, width - d);
}

// A mask's entries as numbers to add. The row must have `count` of them from `key` on.
LW_INLINE vf32 load_mask(const lw_tensor *mask, const void *row, size_t key, size_t count) {
  if (mask->strides[3] != 1 || count < LW_LANES) {
    float entries[LW_LANES];
    lw_load_odd_mask(mask, row, key, count, entries);
    return vf32_load(entries);
  }
  if (mask->dtype != LW_BOOL) return vf32_load_as(mask->dtype, row, key);
  const vmask hidden = vi32_eq(vi32_load_u8((const uint8_t *)row + key), vi32_set(0));
  return vf32_select(hidden, vf32_set(-INFINITY), vf32_zero());
}

// How many of `count` keys from `key` on come before `limit`.
static inline size_t keys_before(size_t limit, size_t key, size_t count) {
  return limit <= key ? 0 : LW_MIN(limit - key, count);
}

// What to add to a row's scores for a vector of keys: -inf for those that it cannot see.
LW_INLINE vf32 load_bias(const lw_attention *job, const lw_key_span *span, size_t key) {
  const vf32 hidden = vf32_set(-INFINITY);
  vf32 bias = vf32_zero();
  if (span->mask) {
    const size_t entries = job->relative ? span->keys.end : (size_t)job->k->dims[1];
    bias = load_mask(job->mask, span->mask, key, keys_before(entries, key, LW_LANES));
    bias = vf32_select(vf32_le(bias, vf32_set(span->floor)), hidden, bias);
  }
  bias = vf32_keep_first(bias, keys_before(span->keys.end, key, LW_LANES), hidden);
  if (key >= span->keys.begin) return bias;
  return vf32_select(vmask_first(keys_before(span->keys.begin, key, LW_LANES)), hidden, bias);
}

// Rows of K or V that the next block will load. Prefetching a few between GEMMs hides the wait.
typedef struct prefetcher {
  const char *row;
  ptrdiff_t stride;
  size_t bytes, count;
} prefetcher;

static inline prefetcher prefetcher_of(const lw_attention *job, const lw_tensor *t, const place *at,
                                       size_t key, size_t end, size_t most) {
  const size_t size = lw_dtype_size(t->dtype), count = keys_before(end, key, most);
  return (prefetcher){count > 0 ? key_row(job, t, at, key) : NULL, t->strides[1] * (ptrdiff_t)size,
                      (size_t)lw_cache_row_length(t->dtype, t->dims[3]) * size, count};
}

LW_INLINE void prefetch(prefetcher *c, size_t rows) {
  for (; rows > 0 && c->count > 0; rows--) {
    for (size_t at = 0; at < c->bytes; at += 64) __builtin_prefetch(c->row + at, 0, 2);
    if (--c->count > 0) c->row += c->stride;
  }
}

// A plain sum would let a hidden key's NaN through.
LW_INLINE vf32 add_bias(vf32 score, vf32 bias) {
  return vf32_select(vf32_eq(bias, vf32_set(-INFINITY)), bias, vf32_add(score, bias));
}

LW_INLINE vf32 capped(vf32 score, float softcap) {
  return vf32_mul(vf32_tanh(vf32_mul(score, vf32_set(1 / softcap))), vf32_set(softcap));
}

LW_INLINE vf32 weight_of(vf32 score, vf32 maximum) {
  return vf32_exp2_bounded(vf32_mul(vf32_sub(score, maximum), vf32_set(LW_LOG2_E)));
}

// Takes in one more score, whose value is zero. Returns what the sums of values are then worth.
LW_INLINE vf32 add_sink(vf32 sink, vf32 maximum, vf32 *total) {
  const vf32 raised = vf32_max(sink, maximum), of_earlier = weight_of(maximum, raised);
  *total = vf32_fma(*total, of_earlier, weight_of(sink, raised));
  return of_earlier;
}

#endif
