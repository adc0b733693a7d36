// Non-maximum suppression: each box against every box that was kept before it.
#include "fallback/fallback.h"
#include "fallback/wide.h"

typedef struct box {
  double low[2], high[2], area;
} box;

// A last bit may decide, so each operation is rounded as the boxes' type would round it.
static double rounded(double x, bool narrow) { return narrow ? (float)x : x; }

static double area_of(double width, double height, bool narrow) {
  return rounded(rounded(width, narrow) * rounded(height, narrow), narrow);
}

static double overlap(const box *a, const box *b, bool narrow) {
  double sides[2];
  for (int i = 0; i < 2; i++) {
    const double side = LW_MIN(a->high[i], b->high[i]) - LW_MAX(a->low[i], b->low[i]);
    sides[i] = side > 0 ? side : 0;
  }
  const double common = area_of(sides[0], sides[1], narrow);
  return rounded(common / rounded(rounded(a->area + b->area, narrow) - common, narrow), narrow);
}

static lw_work plan_suppress(const lw_call *call) {
  const size_t count = lw_tensor_count(call->outputs[0]);
  return (lw_work){.items = 1, .cycles = count, .scratch_bytes = count * sizeof(box)};
}

static void run_suppress(const lw_call *call, size_t begin, size_t end) {
  (void)begin, (void)end;
  const lw_tensor *boxes = call->inputs[0];
  const bool narrow = boxes->dtype == LW_F32;
  bool *stays = call->outputs[0]->data;
  box *kept = call->scratch;
  size_t kept_count = 0;
  for (int64_t i = 0; i < boxes->dims[0]; i++) {
    lw_wide at[4];
    lw_wide_load(boxes, i * boxes->strides[0], boxes->strides[1], 4, at);
    const box next = {{at[0].real, at[1].real},
                      {at[2].real, at[3].real},
                      area_of(at[2].real - at[0].real, at[3].real - at[1].real, narrow)};
    size_t k = 0;
    while (k < kept_count && !(overlap(&kept[k], &next, narrow) > call->attrs->threshold)) k++;
    stays[i] = k == kept_count;
    if (stays[i]) kept[kept_count++] = next;
  }
}

const lw_fallback lw_fallback_suppress = {.plan = plan_suppress, .run = run_suppress};
