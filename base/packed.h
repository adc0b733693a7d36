// A padded batch [B, S, ...] is packed as [1, T, ...]: one span of each sequence's rows, with
// nothing between them. `spans` is int64 [B, LW_SPAN_FIELDS].
#ifndef LW_BASE_PACKED_H
#define LW_BASE_PACKED_H

#include "base/attrs.h"

// Where a span starts in its sequence, its length, and where it starts among the packed rows.
enum { LW_SPAN_POSITION, LW_SPAN_LENGTH, LW_SPAN_ROW, LW_SPAN_FIELDS };

// One sequence of a packed_attention call, as the tensors of an attention with a batch of one.
typedef struct lw_sequence {
  lw_tensor q, k, v, mask, out;
} lw_sequence;

static inline size_t lw_sequence_count(const lw_call *call) {
  return (size_t)call->inputs[4]->dims[0];
}

// The shapes of a sequence with no padding. It reads no data.
lw_sequence lw_longest_sequence(const lw_call *call);
lw_sequence lw_sequence_at(const lw_call *call, size_t index);

#endif
