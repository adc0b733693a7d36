// Timings in the user's cache folder, one to a file. Nothing that goes wrong here is an error.
#ifndef LW_BACKEND_TUNING_CACHE_H
#define LW_BACKEND_TUNING_CACHE_H

#include "backend/tuning/timing.h"

// A hash of all that a timing depends on: the CPU and the features in use, the system, the thread
// count, our version and the choice.
uint64_t lw_timing_key(const lw_cpu *cpu, size_t threads, lw_choice choice);

// False if the file is missing or damaged.
bool lw_load_timing(uint64_t key, lw_timing *timing);
void lw_store_timing(uint64_t key, const lw_timing *timing);

#endif
