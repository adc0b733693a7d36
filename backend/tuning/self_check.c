#include "backend/tuning/self_check.h"

#define TIER(name) (1U << LW_TIER_INDEX_##name)

// The trusted tiers are those whose tests have passed on hardware, and not only under emulation.
lw_self_check lw_process_self_check = {.trusted = TIER(avx2) | TIER(avx2vnni) | TIER(avx512) |
                                                  TIER(avx512vnni) | TIER(avx512bf16),
                                       .run = lw_run_gemm};

enum { UNCHECKED, PASSED, FAILED };

// The features that set a tier apart from those that it builds on.
static lw_features own_features(int tier) {
  const lw_features needs = lw_tiers[tier].needs;
  lw_features own = needs;
  for (int i = 0; i < tier; i++) {
    const lw_features base = lw_tiers[i].needs;
    if (base != needs && !(base & ~needs) && own & ~base) own &= ~base;
  }
  return own;
}

static const char *name_of(int family) {
  if (family < LW_GEMM_FAMILY_COUNT) return lw_gemm_family_name(family);
  return family == LW_CHECK_ATTENTION ? "attention" : "attention_matrix";
}

static lw_status check_family(int family, const lw_cpu *cpu, bool *passed, lw_error *error) {
  if (family < LW_GEMM_FAMILY_COUNT)
    return lw_check_known_answers(family, cpu, lw_process_self_check.run, passed, error);
  const bool matrix = family == LW_CHECK_ATTENTION_MATRIX;
  return lw_check_known_attention(matrix ? lw_attention_matrix_kernels_for(cpu)
                                         : lw_attention_kernels_for(cpu),
                                  matrix, cpu, passed, error);
}

static bool is_chosen(int tier, int family, const lw_cpu *cpu) {
  const char *best = family < LW_GEMM_FAMILY_COUNT  ? lw_gemm_tier(family, cpu)
                     : family == LW_CHECK_ATTENTION ? lw_attention_tier(cpu)
                                                    : lw_attention_matrix_tier(cpu);
  return best && strcmp(best, lw_tiers[tier].name) == 0;
}

// Threads that race here reach the same verdict, so there is no lock for fork() to strand.
static lw_status check_tier(int tier, const lw_cpu *cpu, bool *passed, lw_error *error) {
  lw_self_check *check = &lw_process_self_check;
  *passed = true;
  if (check->trusted >> tier & 1 || !lw_cpu_uses(cpu, lw_tiers[tier].needs)) return LW_OK;
  // A later tier would take over some of this one's GEMMs.
  const lw_cpu capped = lw_cpu_up_to_tier(*cpu, tier);
  for (int family = 0; *passed && family < LW_CHECK_COUNT; family++) {
    if (!is_chosen(tier, family, cpu)) continue;
    _Atomic uint8_t *verdict = &check->verdicts[tier][family];
    if (*verdict == UNCHECKED) {
      LW_TRY(check_family(family, &capped, passed, error));
      *verdict = *passed ? PASSED : FAILED;
    }
    *passed = *verdict == PASSED;
  }
  return LW_OK;
}

lw_status lw_drop_wrong_tiers(lw_cpu *cpu, lw_error *error) {
  for (int tier = 0; tier < LW_TIER_COUNT;) {
    bool passed;
    LW_TRY(check_tier(tier, cpu, &passed, error));
    if (!passed) cpu->use &= ~own_features(tier);
    // Earlier tiers take a dropped one's place, with kernels that may not have been checked.
    tier = passed ? tier + 1 : 0;
  }
  return LW_OK;
}

void lw_describe_self_check(const lw_cpu *cpu, lw_text *text) {
  const char *separator = "";
  for (int tier = 0; tier < LW_TIER_COUNT; tier++) {
    if (!lw_cpu_uses(cpu, lw_tiers[tier].needs)) continue;
    const char *failed = NULL;
    bool checked = false;
    for (int family = 0; family < LW_CHECK_COUNT; family++) {
      const uint8_t verdict = lw_process_self_check.verdicts[tier][family];
      checked |= verdict != UNCHECKED;
      if (verdict == FAILED) failed = name_of(family);
    }
    if (!checked) continue;
    lw_text_add(text, "%s%s ", separator, lw_tiers[tier].name);
    if (failed)
      lw_text_add(text, "failed in %s and is dropped", failed);
    else
      lw_text_add(text, "passed");
    separator = ", ";
  }
  if (!*separator) lw_text_add(text, "not needed");
}
