// Conversions of FP6 codes in portable C.
#ifndef LW_FALLBACK_FP6_H
#define LW_FALLBACK_FP6_H

#include "base/fp6.h"

lw_fp6_conversion lw_fallback_fp6_encode, lw_fallback_fp6_decode, lw_fallback_fp6_pack,
    lw_fallback_fp6_unpack;

#endif
