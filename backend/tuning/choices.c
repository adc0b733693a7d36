#include "backend/tuning/choices.h"

_Static_assert(LW_KIND_COUNT < 32 && LW_GEMM_FAMILY_COUNT <= 32, "a set has 32 bits");

const char *lw_choice_name(lw_choice choice) {
#define LIST_NAME(enumerator, name, ...) name,
  static const char *const kinds[] = {LW_LAYER_KINDS(LIST_NAME)};
  if (lw_is_engine_choice(choice)) return kinds[choice];
  const char *name = lw_gemm_family_name(lw_family_of(choice));
  return strstr(name, "_matrix") ? name : NULL;
}

const char *lw_pick_name(lw_choice choice, lw_pick pick) {
  if (pick == LW_PICK_FIRST) return lw_is_engine_choice(choice) ? "simd" : "on";
  if (pick == LW_PICK_SECOND) return lw_is_engine_choice(choice) ? "xnnpack" : "off";
  return "default";
}

void lw_describe_choices(const lw_choices *choices, lw_text *text) {
  const char *separator = "";
  for (lw_choice choice = 0; choice < LW_CHOICE_COUNT; choice++) {
    if (!choices->picks[choice]) continue;
    lw_text_add(text, "%s%s:%s", separator, lw_choice_name(choice),
                lw_pick_name(choice, choices->picks[choice]));
    separator = ",";
  }
  if (!*separator) lw_text_add(text, "none");
}

void lw_apply_choices(const lw_choices *choices, lw_target *target) {
  for (lw_choice choice = 0; choice < LW_CHOICE_COUNT; choice++) {
    const lw_pick pick = choices->picks[choice];
    if (pick < LW_PICK_FIRST) continue;
    if (lw_is_engine_choice(choice))
      target->chosen[lw_picked_engine(pick)] |= 1U << choice;
    else if (pick == LW_PICK_SECOND)
      target->cpu.withheld |= 1U << lw_family_of(choice);
  }
}
