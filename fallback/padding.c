// Finds, from a call's masks, the rows of a padded batch that must be computed.
#include <math.h>

#include "base/packed.h"
#include "fallback/fallback.h"
#include "fallback/wide.h"

// A key outweighs the hidden ones if its entry is above this part of the floor.
#define OUTWEIGHING (1.0 / 32)

// An item is a sequence.
static lw_work plan_seen_keys(const lw_call *call) {
  const lw_tensor *mask = call->inputs[0];
  return (lw_work){.items = (size_t)mask->dims[0], .cycles = lw_tensor_bytes(mask) / 16};
}

// Marks what a query sees among the first `keys`, and returns whether it is blind. With no key at
// all it gives zeros whatever the padding holds, or NaN, which must then be computed.
static bool look_along(const lw_call *call, ptrdiff_t row, size_t keys, uint8_t *restrict seen,
                       bool *gives_nan) {
  const lw_tensor *mask = call->inputs[0];
  const ptrdiff_t stride = mask->strides[3];
  uint8_t outweighs = 0, weighs = 0;
  if (mask->dtype == LW_BOOL) {
    const uint8_t *flags = lw_tensor_at(mask, row);
    for (size_t i = 0; i < keys; i++) {
      seen[i] |= flags[(ptrdiff_t)i * stride];
      outweighs |= flags[(ptrdiff_t)i * stride];
    }
  }
  const double floor = call->attrs->attention.floor;
  for (size_t at = 0; mask->dtype != LW_BOOL && at < keys; at += LW_CHUNK) {
    const size_t count = LW_MIN(keys - at, LW_CHUNK);
    lw_wide entries[LW_CHUNK];
    lw_wide_load(mask, row + (ptrdiff_t)at * stride, stride, count, entries);
    for (size_t i = 0; i < count; i++) {
      seen[at + i] |= !(entries[i].real <= floor);
      outweighs |= entries[i].real > floor * OUTWEIGHING;
      weighs |= entries[i].real != -INFINITY;
    }
  }
  *gives_nan |= !outweighs && !weighs && call->attrs->attention.empty_is_nan;
  return !outweighs && weighs;
}

static bool same_rows(const lw_tensor *mask, ptrdiff_t a, ptrdiff_t b) {
  return mask->strides[3] == 1 && memcmp(lw_tensor_at(mask, a), lw_tensor_at(mask, b),
                                         lw_dtype_bytes(mask->dtype, (size_t)mask->dims[3])) == 0;
}

// Once every key is seen nothing can be skipped, so the blind queries no longer matter. The last
// query goes first, since under a causal mask it sees the most.
static void find_seen_keys(const lw_call *call, int64_t sequence) {
  const lw_tensor *mask = call->inputs[0];
  const bool causal = call->attrs->attention.causal, packed = call->attrs->attention.packed_queries;
  const size_t keys = (size_t)mask->dims[3], queries = packed ? keys : (size_t)mask->dims[2];
  const ptrdiff_t stride = mask->dims[2] == 1 ? 0 : mask->strides[2];
  uint8_t *seen = lw_tensor_at(call->outputs[0], sequence * (int64_t)keys);
  uint8_t *blind = lw_tensor_at(call->outputs[1], sequence * (int64_t)keys);
  memset(seen, 0, keys);
  memset(blind, 0, keys);
  for (int64_t head = 0; head < mask->dims[1]; head++) {
    bool is_blind = false, gives_nan = false;
    for (size_t query = queries; query-- > 0;) {
      const ptrdiff_t row =
          sequence * mask->strides[0] + head * mask->strides[1] + (ptrdiff_t)query * stride;
      if (causal || query == queries - 1 || (stride && !same_rows(mask, row, row + stride))) {
        is_blind = look_along(call, row, causal ? query + 1 : keys, seen, &gives_nan);
        if (gives_nan || (is_blind && !packed)) memset(seen, 1, keys);
        if (!memchr(seen, 0, keys)) return;
      }
      if (is_blind) blind[query] = 1;
    }
  }
}

static void run_seen_keys(const lw_call *call, size_t begin, size_t end) {
  for (size_t sequence = begin; sequence < end; sequence++) find_seen_keys(call, (int64_t)sequence);
}

static lw_work plan_row_spans(const lw_call *call) {
  return (lw_work){.items = 1, .cycles = lw_tensor_count(call->inputs[0])};
}

static bool flag_at(const lw_tensor *flags, int64_t sequence, int64_t position) {
  return (
      (const uint8_t *)flags->data)[sequence * flags->strides[0] + position * flags->strides[1]];
}

static void run_row_spans(const lw_call *call, size_t begin, size_t end) {
  (void)begin, (void)end;
  const lw_tensor *wanted = call->inputs[0], *blind = call->inputs[1];
  const int64_t length = wanted->dims[1];
  for (int64_t sequence = 0, rows = 0; sequence < wanted->dims[0]; sequence++) {
    int64_t first = 0, last = length;
    while (last > 0 && !flag_at(wanted, sequence, last - 1)) last--;
    while (first < last && !flag_at(wanted, sequence, first)) first++;
    for (int64_t i = first; i < last && last - first < length; i++)
      if (flag_at(blind, sequence, i)) first = 0, last = length;
    int64_t *span = lw_tensor_at(call->outputs[0], sequence * LW_SPAN_FIELDS);
    span[LW_SPAN_POSITION] = first;
    span[LW_SPAN_LENGTH] = last - first;
    span[LW_SPAN_ROW] = rows;
    rows += last - first;
    uint8_t *inside = lw_tensor_at(call->outputs[1], sequence * length);
    memset(inside, 0, (size_t)length);
    memset(inside + first, 1, (size_t)(last - first));
  }
}

const lw_fallback lw_fallback_seen_keys = {.plan = plan_seen_keys, .run = run_seen_keys};
const lw_fallback lw_fallback_row_spans = {.plan = plan_row_spans, .run = run_row_spans};
