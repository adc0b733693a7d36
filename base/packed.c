#include "base/packed.h"

lw_sequence lw_longest_sequence(const lw_call *call) {
  const lw_tensor *const *in = call->inputs;
  lw_sequence s = {.q = *in[0], .k = *in[1], .v = *in[2], .out = *call->outputs[0]};
  s.q.dims[0] = s.out.dims[0] = 1;
  s.k.dims[1] = s.v.dims[1] = in[3]->dims[3];
  if (call->attrs->attention.packed_queries) s.q.dims[1] = s.out.dims[1] = s.k.dims[1];
  s.mask =
      lw_tensor_broadcast(in[3], 4, (const int64_t[]){1, s.q.dims[2], s.q.dims[1], s.k.dims[1]});
  return s;
}

static void narrow(lw_tensor *tensor, int32_t axis, int64_t start, int64_t length) {
  tensor->data = lw_tensor_at(tensor, start * tensor->strides[axis]);
  tensor->dims[axis] = length;
}

lw_sequence lw_sequence_at(const lw_call *call, size_t index) {
  const lw_tensor *spans = call->inputs[4];
  const int64_t *span = lw_tensor_at(spans, (int64_t)index * spans->strides[0]);
  const int64_t length = span[LW_SPAN_LENGTH];
  lw_sequence s = lw_longest_sequence(call);
  narrow(&s.k, 1, span[LW_SPAN_ROW], length);
  narrow(&s.v, 1, span[LW_SPAN_ROW], length);
  narrow(&s.mask, 0, (int64_t)index, 1);
  narrow(&s.mask, 3, span[LW_SPAN_POSITION], length);
  if (call->attrs->attention.packed_queries) {
    narrow(&s.q, 1, span[LW_SPAN_ROW], length);
    narrow(&s.out, 1, span[LW_SPAN_ROW], length);
    narrow(&s.mask, 2, span[LW_SPAN_POSITION], length);
  } else {
    narrow(&s.q, 0, (int64_t)index, 1);
    narrow(&s.out, 0, (int64_t)index, 1);
  }
  return s;
}
