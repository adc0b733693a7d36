// Checksums catch accidents, not a forger, so the fuzzer's changes must get past them.
#include <stdlib.h>

#include "tests/fuzz/exercise.h"
#include "tests/fuzz/layout.h"

enum { MAX_EMBEDDED_BYTES = 1 << 16, MAX_WEIGHT_BYTES = 1 << 18 };

// Bytes of 0x3C are a modest number in every float type. The first keeps equal sizes apart.
static lw_status make_up_weight(sealed_graph *sealed, blob_entry *blob) {
  if (sealed->weight_count == MAX_MADE_UP_WEIGHTS || !blob->bytes || blob->bytes > MAX_WEIGHT_BYTES)
    return LW_OK;
  uint8_t *data = malloc(blob->bytes);
  if (!data) return LW_NO_MEMORY;
  memset(data, 0x3C, blob->bytes);
  data[0] = (uint8_t)sealed->weight_count;
  lw_constant *weight = &sealed->weights[sealed->weight_count++];
  *weight = lw_constant_at(data, blob->bytes);
  weight->owned = data;
  blob->key = weight->key;
  return LW_OK;
}

static const void *find_weight(void *user, const char *key, size_t bytes) {
  const sealed_graph *sealed = user;
  for (const lw_constant *w = sealed->weights; w < sealed->weights + sealed->weight_count; w++)
    if (w->bytes == bytes && strcmp(lw_key_name(w->key).text, key) == 0) return w->data;
  return NULL;
}

lw_weight_source weights_of(sealed_graph *sealed) {
  return (lw_weight_source){sizeof(lw_weight_source), sealed, find_weight, NULL};
}

void release_sealed(sealed_graph *sealed) {
  for (size_t i = 0; i < sealed->weight_count; i++) free(sealed->weights[i].owned);
  free(sealed->stored.data);
}

// The header tells how many bytes of constants end the input; whatever is before is the structure.
// Constants that the structure has lengthened are filled with zeros.
lw_status reseal(const uint8_t *data, size_t bytes, sealed_graph *sealed) {
  *sealed = (sealed_graph){0};
  lw_status status = LW_OK;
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
  for (uint32_t left = enter_list(data, &at, end); left > 0 && at + sizeof(blob_entry) <= end;
       left--, at += sizeof(blob_entry)) {
    blob_entry *blob = (blob_entry *)(out + at);
    if (blob->kind == LW_BLOB_EXTERNAL && status == LW_OK) status = make_up_weight(sealed, blob);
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
  sealed->stored = (stored_graph){malloc(to), to};
  if (sealed->stored.data) memcpy(sealed->stored.data, out, to);
  free(out);
  return sealed->stored.data ? status : LW_NO_MEMORY;
}
