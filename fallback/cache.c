// Writing to an attention cache, and keeping account of what it holds.
#include "base/cache.h"

#include <inttypes.h>
#include <math.h>

#include "fallback/fallback.h"
#include "fallback/wide.h"

// cache_write. An item is one head, since sequences take each other's rows.

enum { SEQUENCES, HEADS, SLOTS, FEATURES };
enum { MOVED_BYTES = 4096 }; // of each sequence at a time

static lw_status check_write(const lw_call *call, lw_error *error) {
  const int64_t *cache = call->outputs[0]->dims, *rows = call->inputs[LW_WRITE_ROWS]->dims;
  const lw_tensor *sources = lw_optional_input(call, LW_WRITE_SOURCES);
  if (rows[0] > cache[SEQUENCES])
    return lw_fail(error, LW_BAD_DATA, "the cache holds %" PRId64 " sequences, not %" PRId64,
                   cache[SEQUENCES], rows[0]);
  for (int64_t i = 0; !call->attrs->attention.ring && i < rows[1]; i++) {
    const int64_t position = lw_position_at(call->inputs[LW_WRITE_POSITIONS], i);
    if (position < 0 || position >= cache[SLOTS])
      return lw_fail(error, LW_BAD_DATA,
                     "position %" PRId64 " is outside the context of %" PRId64 " tokens", position,
                     cache[SLOTS]);
  }
  for (int64_t i = 0; sources && i < rows[0]; i++) {
    const int64_t source = lw_position_at(sources, i);
    if (source < 0 || source >= rows[0])
      return lw_fail(error, LW_BAD_DATA, "source %" PRId64 " is outside the batch of %" PRId64,
                     source, rows[0]);
  }
  return LW_OK;
}

static lw_work plan_write(const lw_call *call) {
  const lw_tensor *rows = call->inputs[LW_WRITE_ROWS];
  const bool reorders = lw_optional_input(call, LW_WRITE_SOURCES) && rows->dims[0] > 1;
  return (lw_work){.items = (size_t)call->outputs[0]->dims[HEADS],
                   .cycles = lw_tensor_bytes(rows) / 4 +
                             (reorders ? lw_tensor_bytes(call->outputs[0]) / 64 : 0),
                   .scratch_bytes = reorders ? (size_t)rows->dims[0] * MOVED_BYTES : 0};
}

static char *slot_at(const lw_tensor *cache, int64_t sequence, size_t head, int64_t slot) {
  const int64_t *dims = cache->dims;
  return lw_tensor_at(cache, ((sequence * dims[HEADS] + (int64_t)head) * dims[SLOTS] + slot) *
                                 dims[FEATURES]);
}

static void reorder(const lw_call *call, const lw_tensor *sources, size_t head) {
  const lw_tensor *cache = call->outputs[0], *positions = call->inputs[LW_WRITE_POSITIONS];
  const int64_t start = positions->dims[0] ? lw_position_at(positions, 0) : INT64_MAX;
  const size_t bytes =
      lw_dtype_bytes(cache->dtype, (size_t)(LW_MIN(start, cache->dims[SLOTS]) * cache->dims[3]));
  bool moves = true;
  for (size_t at = 0; moves && at < bytes; at += MOVED_BYTES) {
    const size_t count = LW_MIN(bytes - at, MOVED_BYTES);
    moves = false;
    for (int64_t i = 0; i < sources->dims[0]; i++) {
      const int64_t source = lw_position_at(sources, i);
      if (source == i) continue;
      memcpy((char *)call->scratch + i * MOVED_BYTES, slot_at(cache, source, head, 0) + at, count);
      moves = true;
    }
    for (int64_t i = 0; i < sources->dims[0]; i++)
      if (lw_position_at(sources, i) != i)
        memcpy(slot_at(cache, i, head, 0) + at, (char *)call->scratch + i * MOVED_BYTES, count);
  }
}

static void run_write(const lw_call *call, size_t begin, size_t end) {
  const lw_tensor *cache = call->outputs[0], *rows = call->inputs[LW_WRITE_ROWS];
  const lw_tensor *sources = lw_optional_input(call, LW_WRITE_SOURCES);
  const size_t size = lw_dtype_size(rows->dtype);
  for (size_t head = begin; head < end; head++) {
    if (sources) reorder(call, sources, head);
    for (int64_t sequence = 0; sequence < rows->dims[0]; sequence++) {
      for (int64_t i = 0; i < rows->dims[1]; i++) {
        const int64_t position = lw_position_at(call->inputs[LW_WRITE_POSITIONS], i);
        char *to = slot_at(cache, sequence, head, position % cache->dims[SLOTS]);
        const char *from = lw_tensor_at(rows, sequence * rows->strides[0] + i * rows->strides[1] +
                                                  (int64_t)head * rows->strides[2]);
        if (rows->strides[3] == 1)
          memcpy(to, from, (size_t)rows->dims[3] * size);
        else
          LW_WITH_SIZE(size, lw_move_elements, to, 1, from, rows->strides[3], rows->dims[3]);
      }
    }
  }
}

const lw_fallback lw_fallback_cache_write = {
    .plan = plan_write, .run = run_write, .check = check_write, .updates = true};

// cache_rows. An item is one row.

static size_t count_rows(const lw_tensor *x) { return lw_tensor_span(x, 0, x->rank - 1); }

static float feature_of(const lw_tensor *x, int64_t row_offset, size_t feature) {
  return lw_load_f32(x->data, x->dtype, row_offset + (int64_t)feature * x->strides[x->rank - 1]);
}

static lw_status check_rows(const lw_call *call, lw_error *error) {
  const lw_tensor *x = call->inputs[0];
  for (size_t row = 0; call->attrs->dtype == LW_F16 && row < count_rows(x); row++) {
    const int64_t offset = lw_tensor_offset(x, x->rank - 1, row);
    for (size_t i = 0; i < lw_row_width(x); i++) {
      const float value = feature_of(x, offset, i);
      if (isfinite(value) && fabsf(value) >= LW_F16_OVERFLOW)
        return lw_fail(error, LW_BAD_DATA,
                       "%g is too large for a cache of fp16; load the model with kv_cache=model",
                       (double)value);
    }
  }
  return LW_OK;
}

static lw_work plan_rows(const lw_call *call) {
  return (lw_work){.items = count_rows(call->inputs[0]),
                   .cycles = 8 * lw_tensor_count(call->inputs[0])};
}

static void quantize_block(const lw_tensor *x, int64_t offset, size_t first, int8_t *row) {
  const size_t width = lw_row_width(x), end = LW_MIN(width, first + LW_CACHE_BLOCK);
  float largest = 0;
  for (size_t i = first; i < end && !isnan(largest); i++) {
    const float size = fabsf(feature_of(x, offset, i));
    if (!(size <= largest)) largest = size;
  }
  const float scale = lw_cache_set_scale(row, width, first, largest);
  for (size_t i = first; i < end; i++)
    row[i] = (int8_t)(scale == 0 ? 0 : nearbyintf(feature_of(x, offset, i) / scale));
}

static void run_rows(const lw_call *call, size_t begin, size_t end) {
  const lw_tensor *x = call->inputs[0], *out = call->outputs[0];
  for (size_t row = begin; row < end; row++) {
    const int64_t offset = lw_tensor_offset(x, x->rank - 1, row);
    void *to = lw_tensor_at(out, (int64_t)(row * lw_row_width(out)));
    for (size_t i = 0; i < lw_row_width(x); i++) {
      if (out->dtype != LW_I8)
        lw_store_f32(to, out->dtype, (ptrdiff_t)i, feature_of(x, offset, i));
      else if (i % LW_CACHE_BLOCK == 0)
        quantize_block(x, offset, i, to);
    }
  }
}

const lw_fallback lw_fallback_cache_rows = {
    .plan = plan_rows, .run = run_rows, .check = check_rows};

// cache_check.

static lw_status check_held(const lw_call *call, lw_error *error) {
  const lw_tensor *held = call->inputs[0], *positions = call->inputs[1];
  const int64_t context = call->attrs->held.context;
  if (positions->dims[0] == 0) return LW_OK;
  const int64_t start = lw_position_at(positions, 0);
  for (int64_t i = 0; i < positions->dims[0]; i++) {
    const int64_t position = lw_position_at(positions, i);
    if (position < 0 || position >= context)
      return lw_fail(error, LW_BAD_DATA,
                     "position %" PRId64 " is outside the context of %" PRId64
                     " tokens, which the `context` option sets",
                     position, context);
    if (position != start + i)
      return lw_fail(error, LW_BAD_DATA,
                     "positions must be consecutive, but %" PRId64 " follows %" PRId64, position,
                     start + i - 1);
  }
  if (start > lw_position_at(held, LW_HELD_END))
    return lw_fail(error, LW_BAD_DATA,
                   "the call starts at position %" PRId64 ", but the cache holds only %" PRId64
                   " tokens",
                   start, lw_position_at(held, LW_HELD_END));
  const int64_t oldest = lw_position_at(held, LW_HELD_OLDEST);
  if (start > 0 && lw_window_start(start, call->attrs->held.window) < oldest)
    return lw_fail(error, LW_BAD_DATA,
                   "cannot go back to position %" PRId64 ": a sliding window's cache has dropped "
                   "the tokens before %" PRId64 ". Start again from position 0",
                   start, oldest);
  return LW_OK;
}

static lw_work plan_held(const lw_call *call) {
  return (lw_work){.items = 1, .cycles = lw_tensor_count(call->inputs[1])};
}

static void run_held(const lw_call *call, size_t begin, size_t end) {
  (void)begin, (void)end;
  const int64_t count = call->inputs[1]->dims[0];
  if (count == 0) return;
  int64_t *held = call->outputs[0]->data, *positions = call->outputs[1]->data;
  const int64_t start = lw_position_at(call->inputs[1], 0);
  for (int64_t i = 0; i < count; i++) positions[i] = start + i;
  held[LW_HELD_END] = start + count;
  held[LW_HELD_OLDEST] =
      LW_MAX(start > 0 ? held[LW_HELD_OLDEST] : 0, start + count - call->attrs->held.slots);
}

const lw_fallback lw_fallback_cache_check = {
    .plan = plan_held, .run = run_held, .check = check_held, .updates = true};
