// A stable sort that keeps only the first `count` elements of each line, and so is also top-k.
#include <math.h>

#include "fallback/fallback.h"
#include "fallback/wide.h"

enum { INSERTION_RUN = 8, LEAST_CAPACITY = 64, FEW_WANTED = 32, DIGITS = 256 };
enum { SHORT_LINE = 1024, LOOK = 16 };

typedef struct entry {
  uint64_t key; // ascends in the order that is wanted
  int64_t index;
} entry;

// The narrower the type, the fewer bits of its keys differ.
static inline uint64_t key_of(lw_wide value, lw_dtype dtype) {
  const uint64_t sign = UINT64_C(1) << 63;
  if (!lw_is_float(dtype)) return value.bits ^ sign;
  const bool narrow = dtype != LW_F64;
  const lw_wide number = {.real = value.real + 0.0}; // the two zeros are equal
  uint64_t bits = narrow ? (uint64_t)lw_f32_bits((float)number.real) << 32 : number.bits;
  bits ^= -(bits >> 63) | sign;
  if (isnan(value.real)) bits = UINT64_MAX;
  return bits >> (dtype == LW_BF16 ? 48 : narrow ? 32 : 0);
}

// Adds an entry to the `held` that are in order, after its equals.
static inline void insert(entry *entries, size_t held, entry added) {
  size_t place = held;
  for (; place && entries[place - 1].key > added.key; place--) entries[place] = entries[place - 1];
  entries[place] = added;
}

// `spare` has room for half of the entries.
static void merge_sort(entry *entries, size_t count, entry *spare) {
  if (count <= INSERTION_RUN) {
    for (size_t i = 1; i < count; i++) insert(entries, i, entries[i]);
    return;
  }
  const size_t half = count / 2;
  merge_sort(entries, half, spare);
  merge_sort(entries + half, count - half, spare);
  if (entries[half - 1].key <= entries[half].key) return;
  memcpy(spare, entries, half * sizeof *entries);
  size_t left = 0, right = half;
  while (left < half && right < count) {
    const bool take_right = entries[right].key < spare[left].key;
    entries[left + right - half] = *(take_right ? &entries[right] : &spare[left]);
    right += take_right;
    left += !take_right;
  }
  memcpy(entries + left + right - half, spare + left, (half - left) * sizeof *entries);
}

// By `passes` bytes of each key's distance from the least, from bit `low` up.
static void radix_sort(entry *entries, size_t count, entry *spare, uint64_t least, int low,
                       int passes) {
  entry *from = entries, *to = spare;
  size_t counts[DIGITS] = {0}, starts[DIGITS];
  for (size_t i = 0; i < count; i++) counts[(from[i].key - least) >> low & (DIGITS - 1)]++;
  for (int shift = low, last = low + 8 * (passes - 1); shift <= last; shift += 8) {
    for (size_t digit = 0, total = 0; digit < DIGITS; digit++) {
      starts[digit] = total;
      total += counts[digit];
      counts[digit] = 0;
    }
    // Each pass counts the next one's digits.
    for (size_t i = 0; i < count; i++) {
      const uint64_t digits = (from[i].key - least) >> shift;
      to[starts[digits % DIGITS]++] = from[i];
      if (shift < last) counts[digits / DIGITS % DIGITS]++;
    }
    entry *done = to;
    to = from;
    from = done;
  }
  if (from != entries) memcpy(entries, from, count * sizeof *entries);
}

// `spare` has room for all the entries. The two highest bytes tell most of a short line's keys
// apart, and the runs that they leave tied are sorted again.
static void sort_entries(entry *entries, size_t count, entry *spare) {
  uint64_t least = UINT64_MAX, greatest = 0;
  for (size_t i = 0; i < count; i++) {
    least = LW_MIN(least, entries[i].key);
    greatest = LW_MAX(greatest, entries[i].key);
  }
  if (least >= greatest) return;
  const int bits = 64 - __builtin_clzll(greatest - least);
  const int low = count <= SHORT_LINE ? LW_MAX(bits - 16, 0) : 0, passes = (bits - low + 7) / 8;
  if (count < 32 * (size_t)passes) {
    merge_sort(entries, count, spare);
    return;
  }
  radix_sort(entries, count, spare, least, low, passes);
  for (size_t first = 0, end = 1; low && end <= count; end++) {
    if (end < count && (entries[end].key - least) >> low == (entries[first].key - least) >> low)
      continue;
    if (end - first > 1) sort_entries(entries + first, end - first, spare);
    first = end;
  }
}

static size_t capacity_of(const lw_call *call) {
  return (size_t)LW_MIN(call->inputs[0]->dims[call->attrs->axis],
                        LW_MAX(2 * call->attrs->sort.count, LEAST_CAPACITY));
}

// Of the next LOOK values.
static inline bool all_barred(const lw_wide *values, double direction, double bar) {
  typedef double pair __attribute__((vector_size(2 * sizeof(double)), aligned(8), may_alias));
  const pair *pairs = (const void *)values;
  __typeof__(*pairs > bar) barred = pairs[0] * direction > bar;
  for (int i = 1; i < LOOK / 2; i++) barred &= pairs[i] * direction > bar;
  return barred[0] & barred[1];
}

// Whenever `entries` fills up, only the best are kept, and the worst of them bars later elements.
static inline __attribute__((always_inline)) void rank_line(lw_dtype dtype, const lw_call *call,
                                                            ptrdiff_t from, entry *entries) {
  const lw_tensor *x = call->inputs[0];
  const int64_t length = x->dims[call->attrs->axis], stride = x->strides[call->attrs->axis];
  const size_t wanted = (size_t)call->attrs->sort.count, capacity = capacity_of(call);
  const uint64_t flip = call->attrs->sort.descending ? UINT64_MAX : 0;
  uint64_t bar = UINT64_MAX;
  // Most floats of a long line are barred before they need a key.
  const double direction = flip ? -1 : 1;
  double real_bar = INFINITY;
  size_t held = 0;
  for (int64_t at = 0; at < length; at += LW_CHUNK) {
    const int64_t count = LW_MIN(length - at, LW_CHUNK);
    lw_wide values[LW_CHUNK];
    lw_wide_load(x, from + at * stride, stride, (size_t)count, values);
    for (int64_t i = 0; i < count; i++) {
      while (lw_is_float(dtype) && real_bar < INFINITY && i % LOOK == 0 && i + LOOK < count &&
             all_barred(values + i, direction, real_bar))
        i += LOOK;
      if (lw_is_float(dtype) && values[i].real * direction > real_bar) continue;
      const entry added = {key_of(values[i], dtype) ^ flip, at + i};
      if (added.key > bar) continue;
      if (wanted <= FEW_WANTED) {
        insert(entries, held, added);
        held = LW_MIN(held + 1, wanted);
        if (held == wanted) bar = entries[held - 1].key;
        continue;
      }
      if (held == capacity) {
        sort_entries(entries, held, entries + capacity);
        held = wanted;
        bar = entries[held - 1].key;
        real_bar =
            direction * lw_load_number(x->data, x->dtype, from + entries[held - 1].index * stride);
      }
      entries[held++] = added;
    }
  }
  if (wanted > FEW_WANTED) sort_entries(entries, held, entries + capacity);
}

static inline __attribute__((always_inline)) void put_line(ptrdiff_t size, const entry *entries,
                                                           int64_t count, const char *from,
                                                           ptrdiff_t from_stride, char *values,
                                                           int64_t *indices, ptrdiff_t stride) {
  for (int64_t i = 0; i < count; i++) {
    indices[i * stride] = entries[i].index;
    memcpy(values + i * stride * size, from + entries[i].index * from_stride * size, (size_t)size);
  }
}

static lw_work plan_sort(const lw_call *call) {
  const size_t count = lw_tensor_count(call->inputs[0]), capacity = capacity_of(call);
  return (lw_work){.items = count / (size_t)call->inputs[0]->dims[call->attrs->axis],
                   .cycles = 4 * count + 80 * lw_tensor_count(call->outputs[0]),
                   .scratch_bytes = 2 * capacity * sizeof(entry)};
}

static void run_sort(const lw_call *call, size_t begin, size_t end) {
  const lw_tensor *x = call->inputs[0], *values = call->outputs[0];
  const int32_t axis = call->attrs->axis;
  const ptrdiff_t stride = (ptrdiff_t)lw_tensor_span(values, axis + 1, values->rank);
  int64_t *indices = call->outputs[1]->data;
  entry *entries = call->scratch;
  lw_walk from_lines, to_lines;
  lw_walk_start(&from_lines, x, ~(1U << axis), begin);
  lw_walk_start(&to_lines, values, ~(1U << axis), begin);
  for (size_t line = begin; line < end; line++) {
    const ptrdiff_t from = lw_walk_next(&from_lines), to = lw_walk_next(&to_lines);
    if (x->dtype == LW_F32 || x->dtype == LW_F16)
      rank_line(LW_F32, call, from, entries);
    else if (x->dtype == LW_BF16)
      rank_line(LW_BF16, call, from, entries);
    else
      rank_line(x->dtype, call, from, entries);
    LW_WITH_SIZE(lw_dtype_size(x->dtype), put_line, entries, values->dims[axis],
                 lw_tensor_at(x, from), x->strides[axis], lw_tensor_at(values, to), indices + to,
                 stride);
  }
}

const lw_fallback lw_fallback_sort = {.plan = plan_sort, .run = run_sort};
