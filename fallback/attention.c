// Attention as two GEMMs with a softmax between. An item is one block of one head's queries.
#include <inttypes.h>
#include <math.h>

#include "base/cache.h"
#include "base/packed.h"
#include "fallback/block.h"
#include "fallback/fallback.h"

enum { BATCH, SEQUENCE, HEAD, FEATURE };

typedef struct queries {
  int64_t batch, head;
  size_t block, first, count;
  size_t first_key, keys; // those that any of them may see
} queries;

static bool is_cached(const lw_call *call) { return call->op == LW_OP_CACHE_ATTENTION; }

static lw_tensor attended(const lw_call *call, size_t input) {
  return lw_attended(call->inputs[input], is_cached(call));
}

static const lw_tensor *mask_of(const lw_call *call) {
  return lw_optional_input(call, is_cached(call) ? LW_ATTEND_MASK : 3);
}

static int64_t position_of(const lw_call *call, size_t query) {
  return lw_position_at(call->inputs[LW_ATTEND_POSITIONS], (int64_t)query);
}

// The keys [begin, end) that a query sees, but for its mask.
static void find_reach(const lw_call *call, size_t query, size_t *begin, size_t *end) {
  if (is_cached(call)) {
    *begin = (size_t)lw_window_start(position_of(call, query), call->attrs->attention.window);
    *end = (size_t)position_of(call, query) + 1;
    return;
  }
  const size_t keys = (size_t)call->inputs[1]->dims[SEQUENCE];
  *begin = 0;
  *end = call->attrs->attention.causal ? LW_MIN(keys, query + 1) : keys;
}

static ptrdiff_t head_offset(const lw_call *call, const lw_tensor *tensor, const queries *q) {
  const int64_t sharing = call->inputs[0]->dims[HEAD] / tensor->dims[HEAD];
  return q->batch * tensor->strides[BATCH] + q->head / sharing * tensor->strides[HEAD];
}

// One head of K or V, from some key on.
typedef struct corner {
  lw_tensor tensor;
  ptrdiff_t offset;
  size_t key;
} corner;

static void load_features(const corner *c, size_t key, size_t feature, size_t count, lw_wide *to) {
  const lw_tensor *t = &c->tensor;
  const ptrdiff_t slot = (ptrdiff_t)(c->key + key) % t->dims[SEQUENCE]; // it may be a ring
  const ptrdiff_t row = c->offset + slot * t->strides[SEQUENCE];
  lw_wide_load(t, row + (ptrdiff_t)feature * t->strides[FEATURE], t->strides[FEATURE], count, to);
  for (size_t i = 0; t->dtype == LW_I8 && i < count; i++)
    to[i].real = (float)to[i].whole *
                 lw_cache_scale(lw_tensor_at(t, row), (size_t)t->dims[FEATURE], feature + i);
}

static void load_key(const lw_lines *lines, size_t line, size_t from, size_t count, lw_wide *to) {
  load_features(lines->user, line, from, count, to);
}

static void score(const lw_call *call, const queries *q, lw_wide_tile *block, lw_wide *scores) {
  const lw_tensor *query = call->inputs[0], key = attended(call, 1);
  const double scale = call->attrs->attention.scale, cap = call->attrs->attention.softcap;
  const lw_lines left =
      lw_lines_of(query, head_offset(call, query, q), SEQUENCE, q->block, FEATURE);
  for (size_t first = 0; first < q->keys; first += LW_BLOCK) {
    const corner c = {key, head_offset(call, &key, q), q->first_key + first};
    const lw_lines right = {
        .count = LW_MIN(q->keys - first, LW_BLOCK), .load = load_key, .user = &c, .tensor = query};
    lw_wide_tile_multiply(block, &left, &right, (size_t)key.dims[FEATURE]);
    for (size_t i = 0; i < left.count; i++) {
      for (size_t j = 0; j < right.count; j++) {
        const double scaled = block->acc[i][j].real * scale;
        scores[i * (q->keys + 1) + first + j].real = cap != 0 ? cap * tanh(scaled / cap) : scaled;
      }
    }
  }
}

// `row` and `hidden` start at key `begin`.
static void add_mask(const lw_call *call, const queries *q, size_t query, size_t begin, size_t keys,
                     lw_wide *row, bool *hidden) {
  const int64_t *dims = call->inputs[0]->dims;
  const int64_t length = (int64_t)lw_row_width(mask_of(call));
  const lw_tensor mask = lw_tensor_broadcast(
      mask_of(call), 4, (const int64_t[]){dims[BATCH], dims[HEAD], dims[SEQUENCE], length});
  const int64_t shift = call->attrs->attention.relative ? length - 1 - position_of(call, query) : 0;
  const ptrdiff_t start = q->batch * mask.strides[0] + q->head * mask.strides[1] +
                          (ptrdiff_t)query * mask.strides[2] +
                          ((ptrdiff_t)begin + shift) * mask.strides[3];
  for (size_t at = 0; at < keys; at += LW_CHUNK) {
    const size_t count = LW_MIN(keys - at, LW_CHUNK);
    lw_wide values[LW_CHUNK];
    lw_wide_load(&mask, start + (ptrdiff_t)at * mask.strides[3], mask.strides[3], count, values);
    // A hidden score is replaced, even NaN, as by the `where` that such a mask may come from.
    for (size_t i = 0; i < count; i++) {
      const bool is_bool = mask.dtype == LW_BOOL;
      hidden[at + i] = is_bool ? !values[i].whole : values[i].real <= lw_lowest_mask(mask.dtype);
      if (!is_bool)
        row[at + i].real += values[i].real;
      else if (hidden[at + i])
        row[at + i].real = -INFINITY;
    }
  }
  // In fp32 a mask near the least number swallows the score, so a row of them weighs keys evenly.
  if (call->inputs[0]->dtype != LW_F64)
    for (size_t i = 0; i < keys; i++) row[i].real = (float)row[i].real;
}

// The row has one more place than there are keys, for a sink.
static void weigh(const lw_call *call, const queries *q, size_t query, lw_wide *row, bool *hidden) {
  size_t begin, end;
  find_reach(call, query, &begin, &end);
  for (size_t i = 0; i < q->keys; i++) {
    hidden[i] = q->first_key + i < begin || q->first_key + i >= end;
    if (hidden[i]) row[i].real = -INFINITY;
  }
  const size_t skipped = begin - q->first_key;
  if (mask_of(call)) add_mask(call, q, query, begin, end - begin, row + skipped, hidden + skipped);
  const lw_tensor *sinks = is_cached(call) ? lw_optional_input(call, LW_ATTEND_SINKS) : NULL;
  if (sinks) lw_wide_load(sinks, q->head * sinks->strides[0], 1, 1, row + q->keys);
  const size_t count = q->keys + (sinks != NULL);
  size_t first_seen = 0;
  while (first_seen < count && row[first_seen].real == -INFINITY) first_seen++;
  if (first_seen < count || call->attrs->attention.empty_is_nan)
    lw_wide_softmax(false, count, row);
  else
    lw_wide_fill(row, count, (lw_wide){.real = 0});
}

// A cache may hold anything at a hidden key.
static void blend(const lw_call *call, const queries *q, size_t query, const lw_wide *weights,
                  const bool *hidden) {
  const lw_tensor value = attended(call, 2), *out = call->outputs[0];
  const size_t width = (size_t)out->dims[FEATURE];
  const corner c = {value, q->keys ? head_offset(call, &value, q) : 0, q->first_key};
  const ptrdiff_t start = head_offset(call, out, q) + (ptrdiff_t)query * out->strides[SEQUENCE];
  for (size_t first = 0; first < width; first += LW_CHUNK) {
    const size_t count = LW_MIN(width - first, LW_CHUNK);
    lw_wide sums[LW_CHUNK], row[LW_CHUNK];
    lw_wide_fill(sums, count, (lw_wide){.real = 0});
    for (size_t key = 0; key < q->keys; key++) {
      if (is_cached(call) && hidden[key] && weights[key].real == 0) continue;
      load_features(&c, key, first, count, row);
      for (size_t i = 0; i < count; i++) sums[i].real += weights[key].real * row[i].real;
    }
    lw_wide_store(out, start + (ptrdiff_t)first, count, sums);
  }
}

static lw_status check_attention(const lw_call *call, lw_error *error) {
  if (!is_cached(call)) return LW_OK;
  const int64_t *q = call->inputs[0]->dims, *k = call->inputs[1]->dims;
  const int64_t held = LW_MIN(k[0], call->inputs[2]->dims[0]);
  if (q[BATCH] > held)
    return lw_fail(error, LW_BAD_DATA, "the cache holds %" PRId64 " sequences, not %" PRId64, held,
                   q[BATCH]);
  const lw_tensor *mask = mask_of(call);
  for (size_t i = 0; i < (size_t)q[SEQUENCE]; i++) {
    const int64_t position = position_of(call, i);
    if (!call->attrs->attention.ring && (position < 0 || position >= k[2]))
      return lw_fail(error, LW_BAD_DATA,
                     "position %" PRId64 " is outside the context of %" PRId64 " tokens", position,
                     k[2]);
    if (mask && position >= mask->dims[3])
      return lw_fail(error, LW_BAD_DATA,
                     "position %" PRId64 " is outside the mask, which has %" PRId64 " keys",
                     position, mask->dims[3]);
  }
  return LW_OK;
}

static size_t count_scores(const lw_call *call) {
  const size_t keys = (size_t)attended(call, 1).dims[SEQUENCE];
  return LW_MIN((size_t)call->inputs[0]->dims[SEQUENCE], LW_BLOCK) * (keys + 1);
}

static lw_work plan_attention(const lw_call *call) {
  const int64_t *dims = call->inputs[0]->dims;
  const size_t heads = (size_t)(dims[BATCH] * dims[HEAD]), length = (size_t)dims[SEQUENCE];
  const size_t keys = (size_t)attended(call, 1).dims[SEQUENCE];
  const size_t features = (size_t)(dims[FEATURE] + call->outputs[0]->dims[FEATURE]);
  return (lw_work){.items = heads * lw_divide_up(length, LW_BLOCK),
                   .cycles = heads * length * keys * (features + 30),
                   .scratch_bytes = sizeof(lw_wide_tile) + count_scores(call) * sizeof(lw_wide) +
                                    keys * sizeof(bool),
                   .flops = 2 * heads * length * keys * features};
}

static void find_keys(const lw_call *call, queries *q) {
  q->keys = (size_t)call->inputs[1]->dims[SEQUENCE];
  if (!is_cached(call)) return;
  size_t least = SIZE_MAX, most = 0;
  for (size_t i = 0, begin, end; i < q->count; i++) {
    find_reach(call, q->first + i, &begin, &end);
    least = LW_MIN(least, begin);
    most = LW_MAX(most, end);
  }
  q->first_key = least;
  q->keys = most - least;
}

static void run_attention(const lw_call *call, size_t begin, size_t end) {
  const int64_t *dims = call->inputs[0]->dims;
  const size_t length = (size_t)dims[SEQUENCE], blocks = lw_divide_up(length, LW_BLOCK);
  lw_wide_tile *block = call->scratch;
  lw_wide *scores = (void *)(block + 1);
  bool *hidden = (void *)(scores + count_scores(call));
  for (size_t item = begin; item < end; item++) {
    const int64_t head = (int64_t)(item / blocks);
    const size_t first = item % blocks * LW_BLOCK;
    queries q = {.batch = head / dims[HEAD],
                 .head = head % dims[HEAD],
                 .block = item % blocks,
                 .first = first,
                 .count = LW_MIN(length - first, LW_BLOCK)};
    find_keys(call, &q);
    score(call, &q, block, scores);
    for (size_t i = 0; i < q.count; i++) {
      weigh(call, &q, first + i, scores + i * (q.keys + 1), hidden);
      blend(call, &q, first + i, scores + i * (q.keys + 1), hidden);
    }
  }
}

const lw_fallback lw_fallback_attention = {
    .plan = plan_attention, .run = run_attention, .check = check_attention};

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
