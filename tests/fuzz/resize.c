// A mutation that changes a size everywhere at once, since one changed alone rarely fits the rest.
#include "tests/fuzz/exercise.h"
#include "tests/fuzz/guess.h"
#include "tests/fuzz/layout.h"

static int64_t number_at(const uint8_t *data, size_t at) {
  int64_t number;
  memcpy(&number, data + at, sizeof number);
  return number;
}

// Gives the bytes of a dense tensor of the type, which mean nothing if a dimension varies.
static uint64_t take_type(const uint8_t *data, size_t *at, size_t end) {
  const lw_dtype dtype = (lw_dtype)(take_count(data, at, end) % LW_DTYPE_COUNT);
  uint64_t count = 1;
  for (uint32_t rank = take_count(data, at, end); rank > 0 && *at + 8 <= end; rank--, *at += 8)
    count *= (uint64_t)number_at(data, *at);
  return lw_dtype_bytes(dtype, count);
}

static void fit_blobs_to_types(uint8_t *data, size_t end) {
  enum { INPUTS, CONSTANTS, STATES };
  size_t at = find_blobs(data, end);
  const size_t blob_count = enter_list(data, &at, end), blobs = at;
  at += blob_count * sizeof(blob_entry);
  for (int list = INPUTS; list <= STATES; list++) {
    for (uint32_t left = enter_list(data, &at, end); left > 0 && at < end; left--) {
      if (list != CONSTANTS) skip_text(data, &at, end);
      const uint64_t bytes = take_type(data, &at, end);
      const size_t index = list == INPUTS ? SIZE_MAX : take_count(data, &at, end);
      if (index >= blob_count) continue;
      blob_entry *blob = (blob_entry *)(data + blobs) + index;
      blob->bytes = bytes;
      if (bytes <= LW_SMALL_CONSTANT)
        blob->kind = LW_BLOB_EMBEDDED;
      else if (blob->kind == LW_BLOB_EMBEDDED)
        blob->kind = LW_BLOB_EXTERNAL;
    }
  }
}

void resize_stored(uint8_t *data, size_t bytes, uint64_t seed) {
  enum { FIRST = sizeof(lw_header), ATTEMPTS = 100 };
  if (bytes < FIRST + 8) return;
  guess g = {.random = seed};
  int64_t old = 0;
  for (int i = 0; i < ATTEMPTS && (old < 2 || old > 255); i++)
    old = number_at(data, FIRST + below(&g, bytes - FIRST - 7));
  if (old < 2 || old > 255) return;
  const int64_t size = one_in(&g, 3) ? old + PICK(&g, int, -1, 1) : guess_size(&g);
  for (size_t at = FIRST; at + 8 <= bytes; at++)
    if (number_at(data, at) == old) memcpy(data + at, &size, sizeof size);
  fit_blobs_to_types(data, bytes);
}
