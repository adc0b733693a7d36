// A layer of few rows only waits for its weights. Where earlier steps have bandwidth to spare, they
// are each given some of those to bring into the cache, as late as there is still time.
#include "backend/model.h"

enum {
  MAX_WAITING = 8,
  FLOPS_PER_BYTE = 4,     // under this, a step waits for memory
  LEAST_BYTES = 16 << 10, // fewer are not worth a span
};

// The weights that are still to be given out, with those of the nearest step last.
typedef struct waiting {
  size_t count;
  lw_span spans[MAX_WAITING];
  size_t traffic[MAX_WAITING]; // the bytes that pass through the cache before each is used
} waiting;

static void drop_farthest(waiting *w) {
  w->count--;
  memmove(w->spans, w->spans + 1, w->count * sizeof *w->spans);
  memmove(w->traffic, w->traffic + 1, w->count * sizeof *w->traffic);
}

static void give(waiting *w, lw_step *step) {
  lw_read_ahead *ahead = &step->read_ahead;
  while (w->count && ahead->count < LW_MAX_SPANS &&
         ahead->bytes + LEAST_BYTES <= step->spare_bytes) {
    lw_span *rest = &w->spans[w->count - 1];
    const size_t bytes = LW_MIN(rest->bytes, step->spare_bytes - ahead->bytes);
    rest->bytes -= bytes;
    ahead->spans[ahead->count++] = (lw_span){rest->at + rest->bytes, bytes};
    ahead->bytes += bytes;
    if (rest->bytes < LEAST_BYTES) w->count--;
  }
}

void lw_plan_read_ahead(lw_model *model, size_t first) {
  const size_t room = model->env.target.cpu.l3_bytes * model->env.threads / 4;
  waiting w = {0};
  for (size_t i = model->plan.action_count; i-- > first;) {
    lw_step *step = model->plan.actions[i].step;
    step->read_ahead = (lw_read_ahead){0};
    while (w.count && w.traffic[0] >= room) drop_farthest(&w);
    give(&w, step);
    const lw_span own = step->weights;
    const bool waits = own.bytes >= LEAST_BYTES && step->flops < FLOPS_PER_BYTE * own.bytes;
    for (size_t k = 0; k < w.count; k++)
      w.traffic[k] += step->read_ahead.bytes + step->packed_bytes;
    if (!waits) continue;
    if (w.count == MAX_WAITING) drop_farthest(&w);
    w.spans[w.count] = own;
    w.traffic[w.count++] = 0;
  }
}
