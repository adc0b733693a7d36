// The operands of embedding_bag, which the SIMD kernels take too.
#ifndef LW_FALLBACK_BAGS_H
#define LW_FALLBACK_BAGS_H

#include "base/bags.h"
#include "fallback/fallback.h"

lw_bags lw_bags_of(const lw_call *call);

#endif
