// Learns from the mask which keys each row can see, so that the rest are never read.
#include "simd/attention/ukernels/parts.h"

void lw_load_odd_mask(const lw_tensor *mask, const void *row, size_t key, size_t count,
                      float *entries) {
  vf32_store(entries, vf32_set(-INFINITY));
  for (size_t i = 0; i < LW_MIN(count, LW_LANES); i++) {
    const ptrdiff_t at = (ptrdiff_t)(key + i) * mask->strides[3];
    if (mask->dtype != LW_BOOL) {
      entries[i] = lw_load_f32(row, mask->dtype, at);
    } else if (((const uint8_t *)row)[at]) {
      entries[i] = 0;
    }
  }
}

LW_INLINE bool all_false(const uint8_t *flags, int vectors) {
  vi32 any = vi32_set(0);
  LW_UNROLL
  for (int i = 0; i < vectors; i++) {
    vi32 words;
    memcpy(&words, flags + i * sizeof words, sizeof words);
    any = vi32_or(any, words);
  }
  return vmask_all(vi32_eq(any, vi32_set(0)));
}

static lw_key_span span_of_flags(const uint8_t *row, size_t limit) {
  const size_t stride = sizeof(vi32);
  size_t begin = 0, end = limit;
  while (end >= 4 * stride && all_false(row + end - 4 * stride, 4)) end -= 4 * stride;
  while (end >= stride && all_false(row + end - stride, 1)) end -= stride;
  while (end >= 8 && memcmp(row + end - 8, &(uint64_t){0}, 8) == 0) end -= 8;
  while (end > 0 && !row[end - 1]) end--;
  while (begin + stride <= end && all_false(row + begin, 1)) begin += stride;
  while (begin < end && !row[begin]) begin++;
  const bool has_holes = memchr(row + begin, 0, end - begin) != NULL;
  return (lw_key_span){{begin, end}, has_holes ? row : NULL, -INFINITY};
}

LW_INLINE bool all_hidden(const lw_tensor *mask, const void *row, size_t key, size_t count,
                          float floor) {
  return vmask_all(vf32_le(load_mask(mask, row, key, count), vf32_set(floor)));
}

static lw_key_range trim_hidden(const lw_tensor *mask, const void *row, size_t limit, float floor) {
  size_t begin = 0, end = limit;
  while (end >= LW_LANES && all_hidden(mask, row, end - LW_LANES, LW_LANES, floor)) end -= LW_LANES;
  while (end > 0 && all_hidden(mask, row, end - 1, 1, floor)) end--;
  while (begin + LW_LANES <= end && all_hidden(mask, row, begin, LW_LANES, floor))
    begin += LW_LANES;
  while (begin < end && all_hidden(mask, row, begin, 1, floor)) begin++;
  return (lw_key_range){begin, end};
}

static bool any_above(const lw_tensor *mask, const void *row, lw_key_range keys, float level) {
  for (size_t key = keys.begin; key < keys.end; key += LW_LANES) {
    if (!all_hidden(mask, row, key, keys.end - key, level)) return true;
  }
  return false;
}

static bool all_zero(const lw_tensor *mask, const void *row, lw_key_range keys) {
  for (size_t key = keys.begin; key < keys.end; key += LW_LANES) {
    const vf32 entries =
        vf32_keep_first(load_mask(mask, row, key, keys.end - key), keys.end - key, vf32_zero());
    if (!vmask_all(vf32_eq(entries, vf32_zero()))) return false;
  }
  return true;
}

static lw_key_span span_of(const lw_tensor *mask, const void *row, size_t limit) {
  if (mask->dtype == LW_BOOL && mask->strides[3] == 1) return span_of_flags(row, limit);
  float floor = lw_lowest_mask(mask->dtype);
  lw_key_range keys = trim_hidden(mask, row, limit, floor);
  if (!any_above(mask, row, keys, floor / 64)) {
    // Nothing outweighs the lowest value, so those keys count like any other.
    floor = -INFINITY;
    keys = trim_hidden(mask, row, limit, floor);
  }
  return (lw_key_span){keys, all_zero(mask, row, keys) ? NULL : row, floor};
}

static lw_key_range reach_of(const lw_attention *job, int64_t query) {
  const size_t keys = (size_t)job->k->dims[1];
  if (!job->positions)
    return (lw_key_range){0, job->causal ? LW_MIN(keys, (size_t)query + 1) : keys};
  const int64_t position = job->positions[query];
  return (lw_key_range){(size_t)lw_window_start(position, job->window), (size_t)position + 1};
}

// Its entry for key 0.
static const char *mask_row(const lw_attention *job, const place *at) {
  const lw_tensor *mask = job->mask;
  if (!mask || job->k->dims[1] == 0) return NULL;
  const int64_t back = job->relative ? job->positions[at->query] : 0;
  return lw_tensor_at(mask, at->batch * mask->strides[0] + head_of(at) * mask->strides[1] +
                                at->query * mask->strides[2] - back * mask->strides[3]);
}

static lw_key_span span_within(const lw_tensor *mask, const char *row, lw_key_range reach) {
  if (!row) return (lw_key_span){reach, NULL, -INFINITY};
  const ptrdiff_t step = mask->strides[3] * (ptrdiff_t)lw_dtype_size(mask->dtype);
  const lw_key_span span =
      span_of(mask, row + (ptrdiff_t)reach.begin * step, reach.end - reach.begin);
  return (lw_key_span){{reach.begin + span.keys.begin, reach.begin + span.keys.end},
                       span.mask ? row : NULL,
                       span.floor};
}

void lw_find_spans(const lw_attention *job, size_t first, size_t count, lw_key_span *spans) {
  LW_ASSERT(lw_attention_is_valid(job));
  LW_ASSERT(first + count <= lw_attention_groups(job) * lw_attention_group_rows(job));
  const char *last_row = NULL;
  size_t last_end = 0;
  place at = place_of(job, first);
  for (size_t i = 0; i < count; i++, next_place(job, &at)) {
    const char *row = mask_row(job, &at);
    const lw_key_range reach = reach_of(job, at.query);
    spans[i] = i > 0 && row == last_row && reach.end == last_end
                   ? spans[i - 1]
                   : span_within(job->mask, row, reach);
    last_row = row;
    last_end = reach.end;
  }
}
