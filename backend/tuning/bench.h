// NOT PART OF THE API. The library exports these for `lanewise bench` alone, which ships with it.
// They may change or go in any release.
#ifndef LW_BACKEND_TUNING_BENCH_H
#define LW_BACKEND_TUNING_BENCH_H

#include "lanewise.h"

// Writes a line for each thing that the context may use, from the oldest to the best:
//   tier NAME ISA       where ISA is the option that leaves out later tiers, and may be empty
//   ceiling TYPE UNIT
LW_API void lw_private_list(const lw_context *context, char *buffer, size_t capacity);

// Runs such a ceiling on the context's threads, and gives its operations or bytes. The type `read`
// alone uses `memory`.
LW_API lw_status lw_private_run_ceiling(lw_context *context, const char *type, const char *unit,
                                        const void *memory, size_t bytes, double *work,
                                        lw_error *error);

#endif
