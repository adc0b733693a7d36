// What this machine has.
#ifndef LW_BASE_MACHINE_H
#define LW_BASE_MACHINE_H

#include "base/cpu.h"
#include "base/error.h"

lw_status lw_machine_detect(lw_cpu *cpu, lw_error *error);

// Whether the system lists its CPUs, as Linux does in /proc and sysfs. If not, XNNPACK cannot
// start, and the cpuinfo_get_* functions must not be called.
bool lw_machine_is_listed(void);

// Asks the system to let this process use the features, and returns those that it refuses. Only AMX
// needs this. Once granted, it makes every signal frame of the process about 8 KiB larger.
lw_features lw_machine_request(lw_features wanted);

// The next two need lw_machine_detect to have succeeded.
const char *lw_machine_name(void);
// The performance cores that this thread may run on, or all such cores if none is one. Where
// they are not listed, each processor counts as a core.
size_t lw_machine_cores(void);

uint64_t lw_machine_nanoseconds(void);

// Differs between a process and any that it forks, and is never zero. Unlike getpid, it is not a
// system call, which would cost more than a small model's step.
uint32_t lw_machine_process(void);

#endif
