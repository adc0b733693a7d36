// Non-maximum suppression. The boxes that are kept lie in strips by their left edges, so a box
// meets only its neighbours. Classes that were moved apart by offsets thus cost what they would
// alone.
#include <float.h>
#include <math.h>

#include "backend/simd/engine.h"
#include "backend/simd/rows.h"
#include "simd/boxes/overlap.h"

enum { BOXES_PER_STRIP = 64 }; // the fewest, on average

typedef struct strip {
  size_t first, count; // of its boxes among the kept ones
  float reach;         // the rightmost edge of a box in this strip or in one to its left
} strip;

typedef struct strips {
  strip *at;
  size_t count;
  double left, per_unit;
} strips;

static size_t most_strips(size_t boxes) { return boxes / BOXES_PER_STRIP + 1; }

// False for a box whose ratio with any other is zero or NaN, so that it takes no part.
static bool load_box(const lw_tensor *boxes, size_t index, float box[LW_BOX_FIELDS]) {
  memcpy(box, lw_tensor_at(boxes, (int64_t)index * boxes->strides[0]), LW_BOX_AREA * sizeof *box);
  const float width = box[LW_BOX_X2] - box[LW_BOX_X1], height = box[LW_BOX_Y2] - box[LW_BOX_Y1];
  box[LW_BOX_AREA] = width * height;
  return width > 0 && height > 0 && isfinite(box[LW_BOX_AREA]);
}

static strip *strip_at(const strips *s, float x) {
  return &s->at[(size_t)LW_MIN((x - s->left) * s->per_unit, (double)(s->count - 1))];
}

// Strips are no narrower than the average box.
static strips measure(const lw_tensor *boxes, size_t count, strip *memory) {
  double left = INFINITY, right = -INFINITY, widths = 0, box_count = 0;
  float box[LW_BOX_FIELDS];
  for (size_t i = 0; i < count; i++) {
    if (!load_box(boxes, i, box)) continue;
    left = LW_MIN(left, box[LW_BOX_X1]);
    right = LW_MAX(right, box[LW_BOX_X2]);
    widths += box[LW_BOX_X2] - box[LW_BOX_X1];
    box_count++;
  }
  if (box_count == 0) return (strips){.at = memory};
  const double wanted = ceil((right - left) / widths * box_count);
  const double strip_count = LW_MIN(wanted, (double)most_strips(count));
  return (strips){memory, (size_t)strip_count, left, strip_count / (right - left)};
}

// Gives each strip room for all of its boxes, and its reach.
static void lay_out(const strips *s, const lw_tensor *boxes, size_t count) {
  for (size_t i = 0; i < s->count; i++) s->at[i] = (strip){.reach = -INFINITY};
  float box[LW_BOX_FIELDS], reach = -INFINITY;
  for (size_t i = 0; i < count; i++) {
    if (!load_box(boxes, i, box)) continue;
    strip *own = strip_at(s, box[LW_BOX_X1]);
    own->count++;
    own->reach = LW_MAX(own->reach, box[LW_BOX_X2]);
  }
  for (size_t i = 0, first = 0; i < s->count; i++) {
    const size_t room = s->at[i].count;
    reach = LW_MAX(reach, s->at[i].reach);
    s->at[i] = (strip){.first = first, .reach = reach};
    first += room;
  }
}

// The greatest float that is at most x. Other floats exceed both or neither.
static float rounded_down(double x) {
  const float nearest = (float)LW_MIN(x, FLT_MAX);
  return nearest > x ? nextafterf(nearest, 0) : nearest;
}

static lw_status run(lw_step *step, lw_error *error) {
  (void)error;
  const lw_node *node = lw_step_node(step);
  const lw_tensor *boxes = lw_step_tensor(step, node->inputs[0]);
  const lw_overlap_kernels *kernels = lw_overlap_kernels_for(&step->env->target.cpu);
  const size_t count = (size_t)boxes->dims[0];
  const float threshold = rounded_down(node->attrs.threshold);
  bool *stays = lw_step_tensor(step, node->outputs[0])->data;
  const strips s = measure(boxes, count, step->scratch);
  float *kept = (float *)(s.at + most_strips(count));
  lay_out(&s, boxes, count);
  for (size_t i = 0; i < count; i++) {
    float box[LW_BOX_FIELDS];
    stays[i] = true;
    if (!load_box(boxes, i, box)) continue;
    for (const strip *end = strip_at(&s, box[LW_BOX_X2]) + 1;
         stays[i] && end > s.at && end[-1].reach > box[LW_BOX_X1]; end--)
      stays[i] = !kernels->exceeds(box, kept + end[-1].first, count, end[-1].count, threshold);
    if (!stays[i]) continue;
    strip *own = strip_at(&s, box[LW_BOX_X1]);
    for (size_t f = 0; f < LW_BOX_FIELDS; f++) kept[f * count + own->first + own->count] = box[f];
    own->count++;
  }
  return LW_OK;
}

static lw_status reshape(lw_step *step, lw_error *error) {
  (void)error;
  const size_t count = lw_tensor_count(lw_step_tensor(step, lw_step_node(step)->outputs[0]));
  step->scratch_bytes = most_strips(count) * sizeof(strip) + count * LW_BOX_FIELDS * sizeof(float);
  return LW_OK;
}

static const lw_runner runner = {.reshape = reshape, .run = run};

const char *lw_simd_claim_suppress(const lw_offer *offer, lw_claim *claim) {
  const lw_node *node = offer->node;
  if (lw_dtype_of(offer->graph, node->inputs[0]) != LW_F32) return "no SIMD kernel has this type";
  if (!(node->attrs.threshold >= 0)) return "at this threshold, distant boxes matter too";
  claim->runner = &runner;
  claim->tier = lw_overlap_tier(&offer->target->cpu);
  claim->kernel = "suppress.f32";
  lw_claim_read(claim, node->inputs[0], LW_NEED_ROWS);
  lw_claim_write(claim, node->outputs[0]);
  return NULL;
}
