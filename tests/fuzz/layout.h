// Finding the way in a stored graph that may be damaged.
#ifndef LW_TESTS_FUZZ_LAYOUT_H
#define LW_TESTS_FUZZ_LAYOUT_H

#include "graph/format/stored.h"

typedef struct __attribute__((packed)) blob_entry {
  uint32_t kind;
  uint64_t bytes;
  lw_key key;
} blob_entry;

// Zero past the end.
static inline uint32_t take_count(const uint8_t *data, size_t *at, size_t end) {
  uint32_t count = 0;
  if (*at + sizeof count <= end) memcpy(&count, data + *at, sizeof count);
  *at += sizeof count;
  return count;
}

static inline void skip_text(const uint8_t *data, size_t *at, size_t end) {
  if (*at < end) *at += strnlen((const char *)data + *at, end - *at) + 1;
}

static inline bool has_tags(const uint8_t *data) { return data[offsetof(lw_header, version)] > 1; }

// Enters the next section, which is a list, and gives its count.
static inline uint32_t enter_list(const uint8_t *data, size_t *at, size_t end) {
  if (has_tags(data)) *at += sizeof(lw_section_header);
  return take_count(data, at, end);
}

// The blobs follow the varying sizes and the guards. Both have a text and two numbers, and a guard
// has two more texts.
static inline size_t find_blobs(const uint8_t *data, size_t end) {
  size_t at = sizeof(lw_header);
  for (int guards = 0; guards <= has_tags(data); guards++) {
    for (uint32_t left = enter_list(data, &at, end); left > 0 && at < end; left--) {
      skip_text(data, &at, end);
      at += 2 * sizeof(int64_t);
      for (int text = 0; text < 2 * guards; text++) skip_text(data, &at, end);
    }
  }
  return at;
}

#endif
