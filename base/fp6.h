// A conversion of FP6 codes, as the fallback and the vector kernels both take it.
#ifndef LW_BASE_FP6_H
#define LW_BASE_FP6_H

#include "lanewise.h"

typedef struct lw_fp6_job {
  const void *from;
  void *to;
  lw_dtype format, dtype; // for encoding and decoding
  bool big;               // for packing and unpacking: the first code has the highest bits
} lw_fp6_job;

// Converts elements [begin, end), and returns where it stopped: at `end`, or at a NaN or a code
// above 63. `begin` is a multiple of four, and so is `end` unless it is the end of the data.
typedef size_t lw_fp6_conversion(const lw_fp6_job *job, size_t begin, size_t end);

#endif
