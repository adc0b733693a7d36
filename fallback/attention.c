// Attention as two GEMMs with a softmax between. An item is one block of one head's queries.
#include <math.h>

#include "base/packed.h"
#include "fallback/block.h"
#include "fallback/fallback.h"

enum { BATCH, SEQUENCE, HEAD, FEATURE };

typedef struct queries {
  int64_t batch, head;
  size_t block, first, count;
} queries;

static ptrdiff_t head_offset(const lw_call *call, const lw_tensor *tensor, const queries *q) {
  const int64_t sharing = call->inputs[0]->dims[HEAD] / tensor->dims[HEAD];
  return q->batch * tensor->strides[BATCH] + q->head / sharing * tensor->strides[HEAD];
}

static void score(const lw_call *call, const queries *q, lw_wide_tile *block, lw_wide *scores) {
  const lw_tensor *query = call->inputs[0], *key = call->inputs[1];
  const size_t keys = (size_t)key->dims[SEQUENCE];
  const lw_lines left =
      lw_lines_of(query, head_offset(call, query, q), SEQUENCE, q->block, FEATURE);
  for (size_t first = 0; first < keys; first += LW_BLOCK) {
    const lw_lines right =
        lw_lines_of(key, head_offset(call, key, q), SEQUENCE, first / LW_BLOCK, FEATURE);
    lw_wide_tile_multiply(block, &left, &right, (size_t)key->dims[FEATURE]);
    for (size_t i = 0; i < left.count; i++)
      for (size_t j = 0; j < right.count; j++)
        scores[i * keys + first + j].real = block->acc[i][j].real * call->attrs->attention.scale;
  }
}

static void add_mask(const lw_call *call, const queries *q, size_t query, lw_wide *row) {
  const int64_t *dims = call->inputs[0]->dims;
  const int64_t keys = call->inputs[1]->dims[SEQUENCE];
  const lw_tensor mask = lw_tensor_broadcast(
      call->inputs[3], 4, (const int64_t[]){dims[BATCH], dims[HEAD], dims[SEQUENCE], keys});
  const ptrdiff_t start =
      q->batch * mask.strides[0] + q->head * mask.strides[1] + (ptrdiff_t)query * mask.strides[2];
  for (int64_t at = 0; at < keys; at += LW_CHUNK) {
    const int64_t count = LW_MIN(keys - at, LW_CHUNK);
    lw_wide values[LW_CHUNK];
    lw_wide_load(&mask, start + at * mask.strides[3], mask.strides[3], (size_t)count, values);
    // A hidden score is replaced, even NaN, as by the `where` that such a mask may come from.
    for (int64_t i = 0; i < count; i++)
      if (mask.dtype != LW_BOOL)
        row[at + i].real += values[i].real;
      else if (!values[i].whole)
        row[at + i].real = -INFINITY;
  }
  // In fp32 a mask near the least number swallows the score, so a row of them weighs keys evenly.
  if (call->inputs[0]->dtype != LW_F64)
    for (int64_t i = 0; i < keys; i++) row[i].real = (float)row[i].real;
}

static void weigh(const lw_call *call, const queries *q, size_t query, lw_wide *row) {
  const size_t keys = (size_t)call->inputs[1]->dims[SEQUENCE];
  if (lw_optional_input(call, 3)) add_mask(call, q, query, row);
  if (call->attrs->attention.causal)
    for (size_t i = query + 1; i < keys; i++) row[i].real = -INFINITY;
  size_t hidden = 0;
  while (hidden < keys && row[hidden].real == -INFINITY) hidden++;
  if (hidden < keys || call->attrs->attention.empty_is_nan)
    lw_wide_softmax(false, keys, row);
  else
    lw_wide_fill(row, keys, (lw_wide){.real = 0});
}

static void blend(const lw_call *call, const queries *q, lw_wide_tile *block, lw_wide *weights) {
  const lw_tensor *value = call->inputs[2], *out = call->outputs[0];
  const int64_t keys = value->dims[SEQUENCE];
  const lw_tensor matrix = {.data = weights, .dtype = LW_F64};
  const lw_lines left = {.count = q->count, .tensor = &matrix, .line_stride = keys, .stride = 1};
  for (size_t first = 0; first < (size_t)out->dims[FEATURE]; first += LW_BLOCK) {
    const lw_lines right =
        lw_lines_of(value, head_offset(call, value, q), FEATURE, first / LW_BLOCK, SEQUENCE);
    lw_wide_tile_multiply(block, &left, &right, (size_t)keys);
    const ptrdiff_t start = head_offset(call, out, q) + (ptrdiff_t)first;
    for (size_t i = 0; i < q->count; i++)
      lw_wide_store(out, start + (ptrdiff_t)(q->first + i) * out->strides[SEQUENCE], right.count,
                    block->acc[i]);
  }
}

static lw_work plan_attention(const lw_call *call) {
  const int64_t *dims = call->inputs[0]->dims;
  const size_t heads = (size_t)(dims[BATCH] * dims[HEAD]), length = (size_t)dims[SEQUENCE];
  const size_t keys = (size_t)call->inputs[1]->dims[SEQUENCE];
  const size_t features = (size_t)(dims[FEATURE] + call->outputs[0]->dims[FEATURE]);
  return (lw_work){.items = heads * lw_divide_up(length, LW_BLOCK),
                   .cycles = heads * length * keys * (features + 30),
                   .scratch_bytes =
                       sizeof(lw_wide_tile) + LW_MIN(length, LW_BLOCK) * keys * sizeof(lw_wide),
                   .flops = 2 * heads * length * keys * features};
}

static void run_attention(const lw_call *call, size_t begin, size_t end) {
  const int64_t *dims = call->inputs[0]->dims;
  const size_t length = (size_t)dims[SEQUENCE], blocks = lw_divide_up(length, LW_BLOCK);
  const size_t keys = (size_t)call->inputs[1]->dims[SEQUENCE];
  lw_wide_tile *block = call->scratch;
  lw_wide *scores = (void *)(block + 1);
  for (size_t item = begin; item < end; item++) {
    const int64_t head = (int64_t)(item / blocks);
    const size_t first = item % blocks * LW_BLOCK;
    const queries q = {head / dims[HEAD], head % dims[HEAD], item % blocks, first,
                       LW_MIN(length - first, LW_BLOCK)};
    score(call, &q, block, scores);
    for (size_t i = 0; i < q.count; i++) weigh(call, &q, first + i, scores + i * keys);
    blend(call, &q, block, scores);
  }
}

const lw_fallback lw_fallback_attention = {.plan = plan_attention, .run = run_attention};

// The attention of one sequence, as a call whose tensors are in `s`.
static lw_call call_of(const lw_call *packed, const lw_sequence *s, const lw_tensor *tensors[5]) {
  memcpy((void *)tensors, (const lw_tensor *[]){&s->q, &s->k, &s->v, &s->mask, &s->out},
         5 * sizeof *tensors);
  return (lw_call){LW_OP_ATTENTION, packed->attrs, tensors, 4, tensors + 4, packed->scratch};
}

// Each sequence has the items that a whole one needs.
static lw_work plan_packed_attention(const lw_call *call) {
  const lw_tensor *tensors[5];
  const lw_sequence longest = lw_longest_sequence(call);
  const lw_call one = call_of(call, &longest, tensors);
  const lw_work work = plan_attention(&one);
  const size_t count = lw_sequence_count(call);
  return (lw_work){count * work.items, count * work.cycles, work.scratch_bytes, count * work.flops};
}

static void run_packed_attention(const lw_call *call, size_t begin, size_t end) {
  const size_t most = plan_packed_attention(call).items / lw_sequence_count(call);
  for (size_t item = begin; item < end; item++) {
    const lw_tensor *tensors[5];
    const lw_sequence sequence = lw_sequence_at(call, item / most);
    const lw_call one = call_of(call, &sequence, tensors);
    if (item % most < plan_attention(&one).items) run_attention(&one, item % most, item % most + 1);
  }
}

const lw_fallback lw_fallback_packed_attention = {.plan = plan_packed_attention,
                                                  .run = run_packed_attention};
