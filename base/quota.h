// The CPU quota that a container, or any other cgroup, puts on this process.
#ifndef LW_BASE_QUOTA_H
#define LW_BASE_QUOTA_H

#include <stddef.h>

// The least quota of the process's groups and their ancestors, in CPUs and rounded up; or zero if
// there is none to be read. `root` goes before every path, and is "" except in tests.
size_t lw_cpu_quota(const char *root);

#endif
