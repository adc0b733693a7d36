// Checksums catch accidents, not a forger, so the fuzzer's changes must get past them.
#include <stdlib.h>

#include "graph/stored.h"
#include "tests/fuzz/exercise.h"

enum { MAX_EMBEDDED_BYTES = 1 << 16 };

typedef struct __attribute__((packed)) blob_entry {
  uint32_t kind;
  uint64_t bytes;
  lw_key key;
} blob_entry;

static uint32_t take_count(const uint8_t *data, size_t *at, size_t end) {
  uint32_t count = 0;
  if (*at + sizeof count <= end) memcpy(&count, data + *at, sizeof count);
  *at += sizeof count;
  return count;
}

// The blob entries follow the varying sizes, each of which is a text and two numbers.
static size_t find_blobs(const uint8_t *data, size_t end) {
  size_t at = sizeof(lw_header);
  for (uint32_t left = take_count(data, &at, end); left > 0 && at < end; left--)
    at += strnlen((const char *)data + at, end - at) + 1 + 2 * sizeof(int64_t);
  return at;
}

// The header tells how many bytes of constants end the input; whatever is before is the structure.
// Constants that the structure has lengthened are filled with zeros.
lw_status reseal(const uint8_t *data, size_t bytes, stored_graph *sealed) {
  lw_header header;
  if (bytes < sizeof header) return LW_DAMAGED;
  memcpy(&header, data, sizeof header);
  const size_t old_end = sizeof header + header.structure_bytes;
  const size_t tail = header.total_bytes - old_end, end = bytes - tail;
  if (tail > bytes - sizeof header) return LW_DAMAGED;
  uint8_t *out = calloc(end + MAX_EMBEDDED_BYTES, 1);
  if (!out) return LW_NO_MEMORY;
  memcpy(out, data, end);

  size_t at = find_blobs(data, end), from = old_end, to = end;
  for (uint32_t left = take_count(data, &at, end); left > 0 && at + sizeof(blob_entry) <= end;
       left--, at += sizeof(blob_entry)) {
    blob_entry *blob = (blob_entry *)(out + at);
    if (blob->kind != LW_BLOB_EMBEDDED) continue;
    const size_t start = lw_blob_start(to, blob->bytes);
    if (blob->bytes > MAX_EMBEDDED_BYTES || start + blob->bytes > end + MAX_EMBEDDED_BYTES) break;
    const size_t skipped = lw_blob_start(from, blob->bytes) - old_end;
    if (skipped < tail)
      memcpy(out + start, data + end + skipped, LW_MIN(blob->bytes, tail - skipped));
    blob->key = lw_key_of(out + start, blob->bytes);
    from = old_end + skipped + blob->bytes;
    to = start + blob->bytes;
  }

  header.total_bytes = to;
  header.structure_bytes = end - sizeof header;
  header.structure_key = lw_key_of(out + sizeof header, header.structure_bytes);
  memcpy(out, &header, sizeof header);
  // An exact fit lets AddressSanitizer see a read past the end.
  *sealed = (stored_graph){malloc(to), to};
  if (sealed->data) memcpy(sealed->data, out, to);
  free(out);
  return sealed->data ? LW_OK : LW_NO_MEMORY;
}
