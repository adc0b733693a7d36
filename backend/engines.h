// The three engines. Each one's claims carry the runners that do the rest.
#ifndef LW_BACKEND_ENGINES_H
#define LW_BACKEND_ENGINES_H

#include "backend/step.h"

lw_claim_function lw_xnnpack_claim, lw_simd_claim, lw_fallback_claim;

// Releases env->xnnpack, which may be NULL, after the model's steps are destroyed.
void lw_xnnpack_release(lw_env *env);

#endif
