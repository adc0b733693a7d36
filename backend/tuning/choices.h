// What timing at load decides, and the `tuning` option pins. A choice is between two candidates:
// for a kind of layer, our kernels and XNNPACK; for a matrix family, on and off.
#ifndef LW_BACKEND_TUNING_CHOICES_H
#define LW_BACKEND_TUNING_CHOICES_H

#include "base/text.h"
#include "partitioner/kinds.h"
#include "simd/gemm/families.h"

// An lw_layer_kind, or LW_KIND_COUNT plus an lw_gemm_family.
typedef int lw_choice;
enum { LW_CHOICE_COUNT = LW_KIND_COUNT + LW_GEMM_FAMILY_COUNT };

typedef enum lw_pick { LW_UNDECIDED, LW_PICK_DEFAULT, LW_PICK_FIRST, LW_PICK_SECOND } lw_pick;

typedef struct lw_choices {
  uint8_t picks[LW_CHOICE_COUNT];
} lw_choices;

static inline bool lw_is_engine_choice(lw_choice choice) { return choice < LW_KIND_COUNT; }
static inline lw_gemm_family lw_family_of(lw_choice choice) { return choice - LW_KIND_COUNT; }
static inline lw_engine_id lw_picked_engine(lw_pick pick) {
  return pick == LW_PICK_FIRST ? LW_SIMD : LW_XNNPACK;
}

// NULL for a family that is not for matrix instructions, and so is no choice.
const char *lw_choice_name(lw_choice choice);
const char *lw_pick_name(lw_choice choice, lw_pick pick);

// As the option takes them: "linear.f32:simd,float_matrix:off", or "none".
void lw_describe_choices(const lw_choices *choices, lw_text *text);

void lw_apply_choices(const lw_choices *choices, lw_target *target);

#endif
