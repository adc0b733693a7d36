// Counting the cores that are worth a thread.
#ifndef LW_BASE_CORES_H
#define LW_BASE_CORES_H

#include <cpuinfo.h>

#include "base/machine.h"

#ifdef __linux__
#include <sched.h>

// lw_machine_cores, for any machine. `atoms` lists Intel's efficiency processors, such as
// "8-15,20".
size_t lw_count_cores(const struct cpuinfo_processor *processors, size_t count,
                      const cpu_set_t *allowed, const char *atoms);
#endif

#endif
